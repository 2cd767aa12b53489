"""The workflow as a graph of nodes, checked as far as it can be without the data's columns."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from etlcli.backends.files import HeldRows
from etlcli.errors import EtlError, suggestion
from etlcli.io.options import InputOptions
from etlcli.ops.base import Op
from etlcli.ops.registry import OPS, is_registered, op_named
from etlcli.validation import KeyPath
from etlcli.workflow.document import Document, parse_yaml

INPUT = "input"
"""The node that stands for the input files."""
OTHER_NODE = "node:"
"""In `exclude`, starts the name of a node whose columns to leave out."""

_Names = Annotated[list[str], Field(min_length=1)]


class NodeSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    sources: _Names = Field([INPUT], alias="from", description="The nodes whose columns this one takes.")
    columns: Annotated[list[str | _Names], Field(min_length=1)] | None = Field(
        None, description="Selectors among those columns; all by default. A nested list is a group."
    )
    exclude: list[str] = Field([], description="Selectors to leave out, or `node:NAME` for the columns of that node.")
    ops: list[Any] = Field([], description="Applied in order.")
    tags: list[str] = Field([], description="Added to every column of the result.")


class TableSpec(InputOptions):
    """A side table, and how its files are read."""

    path: str = Field(description="A file, folder, glob or URL, relative to the workflow file.")


class WorkflowSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    input: dict[str, Any] = Field({}, description="How files are read.")
    tables: dict[str, Any] = Field({}, description="Side tables, by name.")
    nodes: dict[str, Any] = Field(description="The nodes, by name.")
    output: _Names = Field(description="The nodes to write, in column order.")


@dataclass(frozen=True)
class Node:
    spec: NodeSpec
    ops: list[Op]

    @property
    def excluded_nodes(self) -> list[str]:
        return [selector.removeprefix(OTHER_NODE) for selector in self.spec.exclude if selector.startswith(OTHER_NODE)]

    @property
    def needs(self) -> list[str]:
        return [*self.spec.sources, *self.excluded_nodes]


@dataclass(frozen=True)
class Table:
    options: TableSpec
    rows: Sequence[str] | HeldRows


@dataclass(frozen=True)
class Graph:
    document: Document
    options: InputOptions
    tables: dict[str, Table]
    nodes: dict[str, Node]  # each after those it takes from
    output: list[str]

    @property
    def ops(self) -> list[Op]:
        return [op for node in self.nodes.values() for op in node.ops]

    @property
    def input_selectors(self) -> list[str]:
        entries = (x for node in self.nodes.values() if node.spec.sources == [INPUT] for x in node.spec.columns or ())
        return [selector for entry in entries for selector in (entry if isinstance(entry, list) else [entry])]

    @property
    def plug_ins(self) -> list[str]:
        return sorted(
            {kind.__name__ for kind in set(map(type, self.ops)) if kind not in OPS.values() and is_registered(kind)}
        )

    def restricted_to(self, names: Sequence[str]) -> "Graph":
        """Only what those nodes need, with them as the output. No names means all."""
        for name in names:
            if name not in self.nodes:
                raise EtlError(f'the workflow has no node "{name}"; {suggestion(name, self.nodes)}')
        used = _used(self.nodes, output := list(dict.fromkeys(names)) or self.output)
        return replace(self, nodes={name: node for name, node in self.nodes.items() if name in used}, output=output)

    def as_data(self) -> dict[str, Any]:
        """The workflow with every parameter spelt out, so that no later change of a default alters a stored fit."""
        nodes = {
            name: node.spec.model_dump(by_alias=True, exclude={"ops"})
            | {"ops": [{type(op).__name__: _without_functions(op.model_dump())} for op in node.ops]}
            for name, node in sorted(self.nodes.items())
        }
        tables = {
            name: table.options.model_dump() | {"path": posixpath.basename(table.options.path.rstrip("/"))}
            for name, table in self.tables.items()
        }
        return {"input": self.options.model_dump(), "tables": tables, "nodes": nodes, "output": self.output}


def _without_functions(settings: dict[str, Any]) -> dict[str, Any]:
    """Such a workflow lives only as long as its process, which holds the functions."""
    return {name: "a Python function" if callable(value) else value for name, value in settings.items()}


def build_graph(
    document: Document, input_settings: Sequence[str] = (), frames: Mapping[str, HeldRows] | None = None
) -> Graph:
    """`input_settings` are KEY=VALUE overrides of the `input` section, and `frames` take the place of tables' paths."""
    spec = document.validated(WorkflowSpec, document.data, (), "the workflow")
    document, options = _with_options(document, spec.input, input_settings)
    if INPUT in spec.nodes:
        raise document.error(("nodes", INPUT), f'"{INPUT}" stands for the input files, so no node can have that name')
    nodes = {name: _node(document, name, data) for name, data in spec.nodes.items()}
    tables = {name: _table(document, name, data, frames or {}) for name, data in spec.tables.items()}
    references: dict[KeyPath, list[str]] = {("nodes", name, "from"): node.needs for name, node in nodes.items()}
    for path, names in (references | {("output",): spec.output}).items():
        for i, name in enumerate(names):
            if name != INPUT and name not in nodes:
                raise document.error((*path, i), f'no node "{name}"; {suggestion(name, [*nodes, INPUT])}')
    nodes = {name: nodes[name] for name in _in_order(document, nodes)}
    used = _used(nodes, spec.output)
    for name in reversed(nodes):
        if name not in used:
            raise document.error(("nodes", name), f'the node "{name}" feeds no output; add it to output or remove it')
    return Graph(document, options, tables, nodes, spec.output)


def input_options(workflow: str | None, input_settings: Sequence[str]) -> InputOptions:
    """Those of the flags, over those of a workflow file."""
    if workflow is None:
        return _with_options(Document("--input", {}), {}, input_settings)[1]
    return build_graph(Document.read(workflow), input_settings).options


def _with_options(
    document: Document, section: dict[str, Any], settings: Sequence[str]
) -> tuple[Document, InputOptions]:
    overrides = dict(map(_parse_setting, settings))
    document = replace(document, flags={(INPUT, key): f"--input {key}" for key in overrides})
    return document, document.validated(InputOptions, section | overrides, (INPUT,), INPUT)


def _used(nodes: dict[str, Node], output: Sequence[str]) -> set[str]:
    used = set(output)
    for name, node in reversed(nodes.items()):
        used.update(node.needs if name in used else ())
    return used


def _table(document: Document, name: str, data: Any, frames: Mapping[str, HeldRows]) -> Table:
    data = {"path": data} if isinstance(data, str) else data
    spec = document.validated(TableSpec, data, ("tables", name), f'the table "{name}"')
    if not name:
        raise document.error(("tables", name), "a table needs a name")
    return Table(spec, frames.get(name) or [document.path_to(spec.path)])


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise EtlError(f'--input takes KEY=VALUE, not "{setting}"')
    # Punctuation is these settings' value, and would be YAML's syntax.
    if key in ("delimiter", "quote", "escape", "decimal", "thousands"):
        return key, text.replace("\\t", "\t")
    value = parse_yaml(text, f"--input {key}")
    return key, text.split(",") if key in ("names", "null_values") and not isinstance(value, list | dict) else value


def _node(document: Document, name: str, data: Any) -> Node:
    spec = document.validated(NodeSpec, {} if data is None else data, ("nodes", name), f'the node "{name}"')
    return Node(spec, [_op(document, ("nodes", name, "ops", i), entry) for i, entry in enumerate(spec.ops)])


def _op(document: Document, path: KeyPath, entry: Any) -> Op:
    if isinstance(entry, Op):
        return entry
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise document.error(path, "an op is a name, or a name and its settings, as in `Clip: {min_value: 0}`")
    [(name, settings)] = entry.items()
    try:
        kind = op_named(str(name))
    except EtlError as error:
        raise document.error(path, str(error)) from None
    return document.validated(kind, {} if settings is None else settings, (*path, name), name)


def _in_order(document: Document, nodes: dict[str, Node]) -> list[str]:
    try:
        order = TopologicalSorter({name: node.needs for name, node in nodes.items()}).static_order()
        return [name for name in order if name != INPUT]
    except CycleError as error:
        cycle = error.args[1]
        raise document.error(("nodes", cycle[0], "from"), f"nodes feed each other: {' -> '.join(cycle)}") from None
