"""How a function is declared. A parameter's annotation says what it takes, and the compiler sees to that."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.expr.analysis import rows_of
from etlcli.expr.functions import text
from etlcli.expr.nodes import apply
from etlcli.expr.sql.operators import INTEGER, TEXT, Mismatch
from etlcli.expr.values import Value

Number = Annotated[Value, "a number"]
Integer = Annotated[Value, "an integer"]
Text = Annotated[Value, "text"]
Time = Annotated[Value, "a time"]
List = Annotated[Value, "a list"]
# A plain `str` or `int` is a constant, and a plain `Value` is anything.

FUNCTIONS: dict[str, Callable[..., Value]] = {}


def named[Made: Callable[..., Value]](*names: str) -> Callable[[Made], Made]:
    def register(builder: Made) -> Made:
        FUNCTIONS.update(dict.fromkeys(names, builder))
        return builder

    return register


def for_each[Made: Callable[..., Value]](variants: dict[str, Any]) -> Callable[[Made], Made]:
    """One function for each name, with that first argument."""

    def register(builder: Made) -> Made:
        FUNCTIONS.update({name: partial(builder, variant) for name, variant in variants.items()})
        return builder

    return register


def integer(literal: int, like: Value) -> Value:
    return Value.constant(literal, INTEGER, rows_of(like.expr))


def by_arrow(x: Value, function: str, dtype: pa.DataType = TEXT, **options: Any) -> Value:
    """A bad pattern or layout is found now, and not in the first batch."""
    import pyarrow.compute as pc

    try:
        getattr(pc, function)(pa.array(["" if dtypes.is_text(x.type) else 0], x.type), **options)
    except pa.ArrowException as error:
        raise Mismatch(f"is refused: {error}") from None
    return Value(dtype, apply(text.by_arrow, x.expr, function, options, x.type))
