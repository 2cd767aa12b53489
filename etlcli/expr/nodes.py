"""The expression tree.

An expression works on each value, or each element of a list. A missing operand gives a missing result unless the
node says otherwise. Nodes compare by identity, so a shared node is computed once.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Number = int | float

Function = Literal[
    "add", "subtract", "divide", "remainder", "maximum", "minimum", "abs", "log1p",
    "equal", "less_equal", "isfinite", "where",
]  # fmt: skip
"""Named as in the array API standard."""


class Expr:
    @property
    def operands(self) -> list["Expr"]:
        values = (item for value in vars(self).values() for item in (value if isinstance(value, tuple) else [value]))
        return [value for value in values if isinstance(value, Expr)]

    def __add__(self, other: "Expr | Number") -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: "Expr | Number") -> "Expr":
        return call("subtract", self, other)

    def __truediv__(self, other: "Expr | Number") -> "Expr":
        return call("divide", self, other)

    def __mod__(self, other: "Expr | Number") -> "Expr":
        return call("remainder", self, other)

    def __le__(self, other: "Expr | Number") -> "Expr":
        return call("less_equal", self, other)

    def cast(self, dtype: str | np.dtype) -> "Expr":
        return Cast(self, np.dtype(dtype))


@dataclass(frozen=True, eq=False)
class Input(Expr):
    """A column as it was read."""

    name: str


@dataclass(frozen=True, eq=False)
class Call(Expr):
    function: Function
    arguments: tuple[Expr | Number, ...]


@dataclass(frozen=True, eq=False)
class Cast(Expr):
    """The op must know that the values fit."""

    operand: Expr
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Coalesce(Expr):
    """Never missing: a missing value becomes `filler`, and a missing list an empty one."""

    operand: Expr
    filler: Number | str


@dataclass(frozen=True, eq=False)
class IsMissing(Expr):
    operand: Expr


@dataclass(frozen=True, eq=False)
class Check(Expr):
    """`operand`, or an error that shows the first value of `shown` for which `condition` is false."""

    operand: Expr
    condition: Expr
    shown: Expr
    message: str


@dataclass(frozen=True, eq=False)
class Hash(Expr):
    """XXH64 with seed 0, as uint64."""

    key: Expr


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """The key's id in `table`, as int32. Never missing, as with `Coalesce`.

    Where the table lives is the caller's affair, so it hands the evaluator the result.
    """

    key: Expr
    table: Any
    unknown: int
    missing: int


@dataclass(frozen=True, eq=False)
class Unfitted(Expr):
    """Stands in for a result that needs a statistic not yet learnt. It cannot be evaluated."""

    statistic: str
    inputs: tuple[Expr, ...]


def call(function: Function, *arguments: Expr | Number) -> Expr:
    return Call(function, arguments)


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> Iterator[Expr]:
    """Each node once, leaving out the `known` ones and what only they need."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node not in seen and node not in known:
            seen.add(node)
            yield node
            stack += node.operands[::-1]


def input_names(roots: Iterable[Expr], known: Container[Expr] = ()) -> list[str]:
    return list(dict.fromkeys(node.name for node in walk(roots, known) if isinstance(node, Input)))


def bare_keys(roots: Iterable[Expr], known: Container[Expr] = ()) -> set[str]:
    """The inputs that nothing reads but `Hash` and `Lookup`."""
    roots = list(roots)
    nodes = list(walk(roots, known))
    others = [*roots, *(x for node in nodes if not isinstance(node, Hash | Lookup) for x in node.operands)]
    return {node.name for node in nodes if isinstance(node, Input)} - {x.name for x in others if isinstance(x, Input)}


def lookups_by_level(roots: Iterable[Expr]) -> list[list[Lookup]]:
    """Each in a later level than those that its key needs."""
    levels: dict[int, list[Lookup]] = {}
    for node in walk(roots):
        if isinstance(node, Lookup):
            levels.setdefault(sum(isinstance(inner, Lookup) for inner in walk([node.key])), []).append(node)
    return [levels[depth] for depth in sorted(levels)]
