"""The workflow as a graph of nodes, checked as far as it can be without the data's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from etlcli.errors import EtlError, suggestion
from etlcli.io.options import InputOptions
from etlcli.ops import OPS
from etlcli.ops.base import Op
from etlcli.workflow.document import Document, KeyPath, parse_yaml

INPUT = "input"
"""The node that stands for the input files."""

_Names = Annotated[list[str], Field(min_length=1)]


class NodeSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    sources: _Names = Field([INPUT], alias="from", description="The nodes whose columns this one takes.")
    columns: Annotated[list[str | _Names], Field(min_length=1)] | None = Field(
        None, description="Selectors among those columns; all by default. A nested list is a group."
    )
    exclude: list[str] = Field([], description="Selectors to leave out.")
    ops: list[Any] = Field([], description="Applied in order.")
    tags: list[str] = Field([], description="Added to every column of the result.")


class WorkflowSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    input: dict[str, Any] = Field({}, description="How files are read.")
    nodes: dict[str, Any] = Field(description="The nodes, by name.")
    output: _Names = Field(description="The nodes to write, in column order.")


@dataclass(frozen=True)
class Node:
    spec: NodeSpec
    ops: list[Op]


@dataclass(frozen=True)
class Graph:
    document: Document
    options: InputOptions
    nodes: dict[str, Node]  # each after those it takes from
    output: list[str]

    def as_data(self) -> dict[str, Any]:
        """The workflow with every parameter spelt out, so that no later change of a default alters a stored fit."""
        nodes = {
            name: node.spec.model_dump(by_alias=True)
            | {"ops": [{type(op).__name__: op.model_dump()} for op in node.ops]}
            for name, node in sorted(self.nodes.items())
        }
        return {"input": self.options.model_dump(), "nodes": nodes, "output": self.output}


def build_graph(document: Document, input_settings: Sequence[str] = ()) -> Graph:
    """`input_settings` are KEY=VALUE overrides of the `input` section."""
    spec = document.validated(WorkflowSpec, document.data, (), "the workflow")
    overrides = dict(map(_parse_setting, input_settings))
    document = replace(document, flags={(INPUT, key): f"--input {key}" for key in overrides})
    options = document.validated(InputOptions, spec.input | overrides, (INPUT,), INPUT)
    if INPUT in spec.nodes:
        raise document.error(("nodes", INPUT), f'"{INPUT}" stands for the input files, so no node can have that name')
    nodes = {name: _node(document, name, data) for name, data in spec.nodes.items()}
    references: dict[KeyPath, list[str]] = {("nodes", name, "from"): node.spec.sources for name, node in nodes.items()}
    for path, names in (references | {("output",): spec.output}).items():
        for i, name in enumerate(names):
            if name != INPUT and name not in nodes:
                raise document.error((*path, i), f'no node "{name}"; {suggestion(name, [*nodes, INPUT])}')
    order = _in_order(document, nodes)
    used = set(spec.output)
    for name in reversed(order):
        if name not in used:
            raise document.error(("nodes", name), f'the node "{name}" feeds no output; add it to output or remove it')
        used.update(nodes[name].spec.sources)
    return Graph(document, options, {name: nodes[name] for name in order}, spec.output)


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, text = setting.partition("=")
    if not equals:
        raise EtlError(f'--input takes KEY=VALUE, not "{setting}"')
    # Punctuation is these settings' value, and would be YAML's syntax.
    if key in ("delimiter", "quote", "decimal"):
        return key, text.replace("\\t", "\t")
    value = parse_yaml(text, f"--input {key}")
    return key, text.split(",") if key in ("names", "null_values") and not isinstance(value, list | dict) else value


def _node(document: Document, name: str, data: Any) -> Node:
    spec = document.validated(NodeSpec, {} if data is None else data, ("nodes", name), f'the node "{name}"')
    return Node(spec, [_op(document, ("nodes", name, "ops", i), entry) for i, entry in enumerate(spec.ops)])


def _op(document: Document, path: KeyPath, entry: Any) -> Op:
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise document.error(path, "an op is a name, or a name and its settings, as in `Clip: {min_value: 0}`")
    [(name, settings)] = entry.items()
    if name not in OPS:
        raise document.error(path, f'no op "{name}"; {suggestion(str(name), OPS)}')
    return document.validated(OPS[name], {} if settings is None else settings, (*path, name), name)


def _in_order(document: Document, nodes: dict[str, Node]) -> list[str]:
    try:
        order = TopologicalSorter({name: node.spec.sources for name, node in nodes.items()}).static_order()
        return [name for name in order if name != INPUT]
    except CycleError as error:
        cycle = error.args[1]
        raise document.error(("nodes", cycle[0], "from"), f"nodes feed each other: {' -> '.join(cycle)}") from None
