"""The graph as Python writes it: `["a", "b"] >> op`, `+`, `-` and `[]`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etlcli.errors import EtlError
from etlcli.ops.base import Op
from etlcli.ops.functions import LambdaOp

type Selectors = str | Sequence[str | Sequence[str]]
type Selection = Node | Selectors


@dataclass(frozen=True, eq=False)
class Node:
    """One step. With no sources it takes from the input."""

    sources: tuple["Node", ...] = ()
    columns: tuple[str | tuple[str, ...], ...] | None = None
    exclude: tuple["str | Node", ...] = ()
    op: Op | None = None
    name: str | None = None

    @property
    def is_sum(self) -> bool:
        return bool(self.sources) and (self.columns, self.exclude, self.op, self.name) == (None, (), None, None)

    @property
    def is_selection(self) -> bool:
        return self.columns is not None and (self.sources, self.exclude, self.op, self.name) == ((), (), None, None)

    def __rshift__(self, op: Op | type[Op] | Callable[..., Any]) -> "Node":
        if isinstance(op, type) and issubclass(op, Op):
            op = op()
        if not isinstance(op, Op) and not callable(op):
            raise EtlError(f"an op or a function goes after >>, not {op!r:.60}")
        return Node((self,), op=op if isinstance(op, Op) else LambdaOp(op))

    def __add__(self, other: Selection) -> "Node":
        if isinstance(other, int) and other == 0:  # so that sum(nodes) works
            return self
        other = as_node(other)
        if self.is_selection and other.is_selection:
            return Node(columns=(*(self.columns or ()), *(other.columns or ())))
        return Node(tuple(part for node in (self, other) for part in (node.sources if node.is_sum else [node])))

    def __radd__(self, other: Selection) -> "Node":
        return self + other if isinstance(other, int) else as_node(other) + self

    def __sub__(self, other: Selection) -> "Node":
        other = as_node(other)
        names = [name for entry in other.columns or () for name in ([entry] if isinstance(entry, str) else entry)]
        return Node((self,), exclude=tuple(names) if other.is_selection else (other,))

    def __rsub__(self, other: Selection) -> "Node":
        return as_node(other) - self

    def __getitem__(self, columns: "Selectors | Node") -> "Node":
        if not (chosen := as_node(columns)).is_selection:
            raise EtlError("[] takes names and selectors, not another node")
        return Node((self,), chosen.columns)

    def named(self, name: str) -> "Node":
        """For `only=`, for messages and in YAML."""
        return replace(self, name=name)


def ColumnSelector(names: Selectors = (), tags: str | Sequence[str] = ()) -> Node:
    """Names, and the columns that have any of the tags."""
    tagged = [f"tag:{tag}" for tag in ([tags] if isinstance(tags, str) else tags)]
    return as_node([*([names] if isinstance(names, str) else names), *tagged])


def as_node(selection: Selection) -> Node:
    if isinstance(selection, Node):
        return selection
    entries = [selection] if isinstance(selection, str) else selection
    if isinstance(entries, list | tuple) and entries and any(isinstance(entry, Node) for entry in entries):
        return sum(
            (as_node(entry if isinstance(entry, Node) else [entry]) for entry in entries[1:]), as_node(entries[0])
        )
    if not isinstance(entries, list | tuple) or not entries or not all(map(_is_entry, entries)):
        raise EtlError(f"columns are a name, or a list of names and of groups of names, not {selection!r:.60}")
    return Node(columns=tuple(entry if isinstance(entry, str) else tuple(entry) for entry in entries))


def _is_entry(entry: object) -> bool:
    return isinstance(entry, str) or (isinstance(entry, list | tuple) and all(isinstance(name, str) for name in entry))
