"""Typed expressions: what SQL and casts are built from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.expr.analysis import rows_of
from etlcli.expr.functions import basic, lists
from etlcli.expr.nodes import Check, Constant, Expr, Function, Picked, Rows, apply, call


class Value(NamedTuple):
    type: pa.DataType
    expr: Expr
    literal: Any = None  # the constant, if it is one
    known_range: tuple[int, int] | None = None  # of an integer, where it is narrower than its type's

    @classmethod
    def constant(cls, literal: Any, dtype: pa.DataType, rows: Rows) -> "Value":
        expr = Constant(literal, dtypes.number_storage(dtype), rows)
        return cls(dtype, expr, literal, (literal, literal) if pa.types.is_integer(dtype) else None)

    @property
    def operand(self) -> Any:
        """For a function that takes a constant in place of a column."""
        return self.expr if self.literal is None else self.literal

    @property
    def range(self) -> tuple[int, int]:
        return self.known_range or range_of(self.type)

    @property
    def is_untyped(self) -> bool:
        """NULL, a column without values, or one of a text file that is yet to be parsed. It passes for any type."""
        return pa.types.is_null(self.type)


def range_of(dtype: pa.DataType) -> tuple[int, int]:
    if pa.types.is_boolean(dtype):
        return 0, 1
    limits = np.iinfo(dtypes.storage(dtype))
    return int(limits.min), int(limits.max)


def called(function: Function, *values: Value) -> Expr:
    """Constants stay plain numbers, as long as one operand is a column."""
    if all(value.literal is not None for value in values):
        return call(function, *(value.expr for value in values))
    return call(function, *(value.operand for value in values))


def is_present(x: Expr) -> Expr:
    return apply(basic.is_present, x)


def is_true(x: Expr) -> Expr:
    return apply(basic.is_true, x)


def elements_of(value: Value) -> tuple[Value, Picked]:
    """A list's elements as rows of their own, so that any function can work on them."""
    rows = Picked(rows_of(value.expr), apply(lists.owners, value.expr), copies=2)
    return Value(value.type.value_type, apply(basic.elements, value.expr, rows=rows)), rows


def in_lists(like: Value, elements: Value) -> Value:
    return Value(pa.list_(elements.type), apply(basic.in_lists, like.expr, elements.expr))


def by_element(value: Value, function: Callable[[Value], Value]) -> Value:
    return in_lists(value, function(elements_of(value)[0])) if pa.types.is_list(value.type) else function(value)


@dataclass(frozen=True)
class Checks:
    """What becomes of a value that cannot be computed."""

    subject: str  # starts the error
    skipped: Expr | None = None  # true for the rows whose result will not be used, as in another branch of a CASE
    lenient: bool = False  # it becomes missing, and is no error

    def unless(self, skipped: Expr) -> "Checks":
        return replace(self, skipped=skipped if self.skipped is None else self.skipped | skipped)

    def require(self, x: Expr, condition: Expr, shown: Expr, problem: str, excused: Expr | None = None) -> Expr:
        if self.lenient:
            return apply(basic.keep_where, x, condition if excused is None else condition | excused)
        excused = self.skipped if excused is None else self.unless(excused).skipped
        return Check(x, condition, shown, f"{self.subject} {problem}", excused)
