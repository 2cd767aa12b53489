"""From Python's `>>` and `+` to the graph that a workflow file gives, and from that graph to YAML."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from ruamel.yaml import YAML

from etlcli.api import frames
from etlcli.backends.files import HeldRows
from etlcli.errors import EtlError
from etlcli.ops.base import Op
from etlcli.ops.chain import Node
from etlcli.ops.registry import ENTRY_POINTS, is_registered
from etlcli.ops.settings import Supplied
from etlcli.workflow.document import Document
from etlcli.workflow.graph import INPUT, OTHER_NODE, Graph, build_graph

_IN_MEMORY = "a frame in memory"


def graph_of(output: Node, input_options: Mapping[str, Any], tables: Mapping[str, Any]) -> Graph:
    builder = _Builder(output)
    for name, source in tables.items():
        builder.add_table(name, source)
    names = builder.add_nodes(output)
    data = {"input": dict(input_options), "tables": builder.tables, "nodes": builder.nodes, "output": names}
    return build_graph(Document("the workflow", data), frames=builder.frames)


class _Builder:
    def __init__(self, output: Node) -> None:
        self.nodes: dict[str, Any] = {}
        self.tables: dict[str, Any] = {}
        self.frames: dict[str, HeldRows] = {}
        self._names: dict[Node, str] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))
        self._table_names: dict[object, str] = {}
        self._users, waiting = Counter[Node](), [output]
        for node in waiting:
            for source in [*node.sources, *(x for x in node.exclude if isinstance(x, Node))]:
                waiting += [] if source in self._users else [source]
                self._users[source] += 1
        self._given = {node.name for node in waiting}

    def add_table(self, name: str, source: Any) -> None:
        if isinstance(source, dict):
            self.tables[name] = source | ({"path": os.fspath(source["path"])} if "path" in source else {})
        elif isinstance(source, str | os.PathLike):
            self.tables[name] = os.fspath(source)
        else:
            self.tables[name], self.frames[name] = _IN_MEMORY, frames.as_side_table(source, name)

    def add_nodes(self, output: Node) -> list[str]:
        """Each after those that it takes from, without recursing, as a loop can chain thousands. Names the output's."""
        waiting = _parts_of(output)[::-1]
        while waiting:
            if (node := waiting.pop()) in self._names:
                continue
            ops, start = self._run_to(node)
            sources = [part for source in start.sources for part in _parts_of(source)]
            if unnamed := [x for x in (*sources, *start.exclude) if isinstance(x, Node) and x not in self._names]:
                waiting += [node, *unnamed[::-1]]
                continue
            self._names[node] = name = node.name or self._free_name(type(ops[0]).__name__.lower() if ops else "columns")
            if name in self.nodes:
                raise EtlError(f'two nodes are named "{name}"')
            self.nodes[name] = {
                "from": [self._names[source] for source in sources] or [INPUT],
                "columns": start.columns and [x if isinstance(x, str) else list(x) for x in start.columns],
                "exclude": [x if isinstance(x, str) else OTHER_NODE + self._names[x] for x in start.exclude],
                "ops": list(map(self._with_table_names, ops)),
            }
        return [self._names[part] for part in _parts_of(output)]

    def _run_to(self, node: Node) -> tuple[list[Op], Node]:
        """A run of ops that nothing else takes from becomes one node, with the selection that it starts from."""
        ops: list[Op] = []
        while node.op is not None:
            ops.insert(0, node.op)
            [node] = node.sources
            if node.name is not None or (node.op is not None and self._users[node] > 1):
                return ops, Node((node,))
        return ops, node

    def _free_name(self, stem: str) -> str:
        names = (stem if i == 1 else f"{stem}_{i}" for i in self._numbers[stem])
        return next(name for name in names if name not in self._given and name not in self.nodes)

    def _with_table_names(self, op: Op) -> Op:
        """A frame or a path in place of a table's name becomes a table."""

        def named(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: named(item) for key, item in value.items()}
            if not any(value is table for table in op.tables) or (
                value in self.tables and not isinstance(value, Supplied)
            ):
                return value
            source = value.source if isinstance(value, Supplied) else value
            if (key := value if source is value else id(source)) not in self._table_names:
                self._table_names[key] = name = next(x for i in count(1) if (x := f"table_{i}") not in self.tables)
                self.add_table(name, source)
            return self._table_names[key]

        return (
            op.model_copy(update={name: named(value) for name, value in op if name in op.model_fields_set})
            if op.tables
            else op
        )


def _parts_of(node: Node) -> list[Node]:
    return list(node.sources) if node.is_sum else [node]


def require_portable(graph: Graph, action: str) -> None:
    for name, node in graph.nodes.items():
        for op in node.ops:
            kind = type(op).__name__
            if (has_function := any(callable(value) for _, value in op)) or not is_registered(type(op)):
                problem = f"{kind} holds a Python function" if has_function else f"{kind} is not an installed op"
                raise EtlError(
                    f'cannot {action}: in the node "{name}", {problem}, and a stored workflow holds no code. '
                    "Write it in SQL with Compute or Filter, or make it a plug-in: subclass etlcli.ops.base.ColumnOp "
                    f'in a package, add `MyOp = "my_package:MyOp"` under `[project.entry-points."{ENTRY_POINTS}"]` '
                    "in its pyproject.toml, and install it. docs/plug-ins.md has an example"
                )


def as_yaml(graph: Graph) -> str:
    """With only the settings that differ from their defaults."""
    require_portable(graph, "write the workflow as YAML")
    for name in (name for name, table in graph.tables.items() if table.options.path == _IN_MEMORY):
        raise EtlError(f'cannot write the workflow as YAML: the table "{name}" is {_IN_MEMORY}; give it as a path')

    def entry(op: Op) -> Any:
        return {type(op).__name__: given} if (given := op.model_dump(exclude_defaults=True)) else type(op).__name__

    data = {
        "input": graph.options.model_dump(exclude_defaults=True),
        "tables": {
            name: x.options.model_dump(exclude_defaults=True) | {"path": graph.document.path_to(x.options.path)}
            for name, x in graph.tables.items()
        },
        "nodes": {
            name: node.spec.model_dump(by_alias=True, exclude_defaults=True, exclude={"ops"})
            | ({"ops": list(map(entry, node.ops))} if node.ops else {})
            for name, node in graph.nodes.items()
        },
        "output": graph.output,
    }
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None, 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({key: value for key, value in data.items() if value}, text)
    return text.getvalue()
