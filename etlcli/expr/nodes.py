"""The expression tree.

An expression gives a column for some `Rows`. Most work on each value, or each element of a list, and a missing operand
gives a missing result unless the node says otherwise. Nodes compare by identity, so a shared node is computed once.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from etlcli.backends.column import Column

Number = int | float

Function = Literal[
    "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "fmod", "power", "negative",
    "maximum", "minimum", "abs", "sign", "floor", "ceil", "trunc", "rint",
    "exp", "log", "log1p", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh",
    "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isfinite", "isinf", "isnan",
    "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor", "where",
]  # fmt: skip
"""Named as in NumPy and CuPy."""


SHALLOW = 32
"""Python's stack holds about 150 nodes. Whatever recurses starts from the bottom on those higher than this."""


class Expr:
    operands: Sequence["Expr"] = ()
    height = 1  # the nodes on the longest path down

    def __post_init__(self) -> None:
        operands = []
        for value in vars(self).values():
            if isinstance(value, Expr):
                operands.append(value)
            elif isinstance(value, tuple):
                operands += [item for item in value if isinstance(item, Expr)]
        vars(self).update(operands=operands, height=1 + max([x.height for x in operands], default=0))

    def __getstate__(self) -> tuple[list["Expr"], dict[str, Any]]:
        """Pickle recurses too, but not into what it has met. So it first meets a node of each stretch below."""
        below = [x for x in high_under(self) if x._starts_a_stretch] if self._starts_a_stretch else []
        return below, vars(self)

    def __setstate__(self, state: tuple[list["Expr"], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    @property
    def _starts_a_stretch(self) -> bool:
        return any(0 < x.height // SHALLOW < self.height // SHALLOW for x in self.operands)

    def __add__(self, other: "Expr | Number") -> "Expr":
        return call("add", self, other)

    def __sub__(self, other: "Expr | Number") -> "Expr":
        return call("subtract", self, other)

    def __mul__(self, other: "Expr | Number") -> "Expr":
        return call("multiply", self, other)

    def __truediv__(self, other: "Expr | Number") -> "Expr":
        return call("divide", self, other)

    def __floordiv__(self, other: "Expr | Number") -> "Expr":
        return call("floor_divide", self, other)

    def __mod__(self, other: "Expr | Number") -> "Expr":
        return call("remainder", self, other)

    def __le__(self, other: "Expr | Number") -> "Expr":
        return call("less_equal", self, other)

    def __ge__(self, other: "Expr | Number") -> "Expr":
        return call("greater_equal", self, other)

    def __and__(self, other: "Expr") -> "Expr":
        return call("logical_and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return call("logical_or", self, other)

    def __invert__(self) -> "Expr":
        return call("logical_not", self)

    def cast(self, dtype: str | np.dtype) -> "Expr":
        return Cast(self, np.dtype(dtype))


class Rows(Expr):
    """A set of rows. As a column, it gives the number of the input row that each came from, which never falls."""


@dataclass(frozen=True, eq=False)
class SourceRows(Rows):
    table: str = ""  # a side table, or else the input


@dataclass(frozen=True, eq=False)
class Picked(Rows):
    """Some of the parent's rows, in order."""

    parent: Rows
    indices: Expr
    copies: int = 1  # if a row can be picked more than once, about how often
    note: str = ""  # tells the user how many rows were left out, as {count}


@dataclass(frozen=True, eq=False)
class Grouping(Rows):
    """The parent's rows by key. Its own rows are one for each group if it `regroups`, and else the parent's."""

    parent: Rows
    by: tuple[Expr, ...]
    name: str  # the same in every plan of a job
    subject: str  # what to put before an error
    regroups: bool = False
    order: tuple[Expr, ...] = ()
    descending: bool = False
    alone: Expr | None = None  # true for the rows that join no group
    partial: bool = False  # whether each batch may be grouped by itself


@dataclass(frozen=True, eq=False)
class Input(Expr):
    """A column as it was read."""

    name: str
    table: str = ""


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    value: Number | str | bytes
    dtype: np.dtype | None  # None for text
    rows: Rows


@dataclass(frozen=True, eq=False)
class Take(Expr):
    """A column of the parent's rows, for the picked ones."""

    operand: Expr
    rows: Picked


@dataclass(frozen=True, eq=False)
class Call(Expr):
    function: Function
    arguments: tuple[Expr | Number, ...]


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    """`function(backend, *arguments)`, with a column for each expression. The function sees to missing values."""

    function: Callable[..., Column]
    arguments: tuple[Any, ...]
    width: int = field(default=0, kw_only=True)  # the bytes of a row, where they can far exceed the operands'
    rows: Rows | None = field(default=None, kw_only=True)  # where they are not the first operand's


@dataclass(frozen=True, eq=False)
class Across(Expr):
    """`function(segments, *arguments)`, from columns of the grouping's parent to one of the grouping's own rows."""

    grouping: Grouping
    name: str  # unique within the grouping
    function: Callable[..., Column]
    arguments: tuple[Any, ...]
    width: int = field(default=0, kw_only=True)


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
    excused: Expr | None = None  # true where a failure does not count; computed only after one


@dataclass(frozen=True, eq=False)
class Hash(Expr):
    """XXH64 with seed 0, as uint64."""

    key: Expr


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """The key's id in `table`, as int32. Never missing, as with `Coalesce`."""

    key: Expr
    table: Any
    unknown: int
    missing: int


@dataclass(frozen=True, eq=False)
class Probe(Expr):
    """`function(backend, columns, position, *arguments)`, where `position` is a row of those columns, or below 0.

    The function reads no other row, so a table too large for memory can be probed a slice at a time.
    """

    position: Expr
    table: Any
    columns: tuple[str, ...]
    function: Callable[..., Column]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Whole(Expr):
    """`function(backend, column)` of all of a table's column, held in memory. It is no column of any rows."""

    table: Any
    column: str
    function: Callable[..., Column]
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Unfitted(Expr):
    """Stands in for a statistic not yet learnt, or for a result that needs it. It cannot be evaluated."""

    statistic: str
    inputs: tuple[Expr, ...] = ()

    def of(self, *inputs: Expr) -> "Unfitted":
        """The result that will be computed from the statistic and these."""
        return Unfitted(self.statistic, inputs)


def call(function: Function, *arguments: Expr | Number) -> Expr:
    return Call(function, arguments)


def apply(function: Callable[..., Column], *arguments: Any, width: int = 0, rows: Rows | None = None) -> Expr:
    return Apply(function, arguments, width=width, rows=rows)


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> Iterator[Expr]:
    """Each node once, leaving out the `known` ones and what only they need."""
    return walk_by(roots, attrgetter("operands"), known)


def high_under(node: Expr, inner: Callable[[Expr], Sequence[Expr]] = attrgetter("operands")) -> list[Expr]:
    """What it needs that is not shallow, each after its own operands."""

    def high(parent: Expr) -> list[Expr]:
        return [x for x in inner(parent) if x.height > SHALLOW]

    return sorted(walk_by(high(node), high), key=attrgetter("height"))


def walk_by(
    roots: Iterable[Expr], inner: Callable[[Expr], Sequence[Expr]], known: Container[Expr] = ()
) -> Iterator[Expr]:
    """As `walk`, going on from each node to those that `inner` gives."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node not in seen and node not in known:
            seen.add(node)
            yield node
            stack += inner(node)[::-1]
