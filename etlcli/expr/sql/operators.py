"""SQL's operators. Integers are computed in 64 bits, and floats as float64."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.analysis import rows_of
from etlcli.expr.casts import cast
from etlcli.expr.functions import basic, text
from etlcli.expr.nodes import Expr, Function, apply, call
from etlcli.expr.values import Checks, Value, called, is_present, is_true, range_of

BOOL, INTEGER, UNSIGNED, FLOAT, TEXT = pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), pa.string()

_KINDS = {
    "a number": (FLOAT, lambda dtype: dtypes.is_number(dtype) or dtype == BOOL),
    "an integer": (INTEGER, lambda dtype: pa.types.is_integer(dtype) or dtype == BOOL),
    "a condition": (BOOL, lambda dtype: dtypes.is_number(dtype) or dtype == BOOL),
    "text": (TEXT, dtypes.is_text),
    "a time": (pa.timestamp("us"), dtypes.is_time),
    "a list": (pa.list_(pa.null()), pa.types.is_list),
}


class Mismatch(EtlError):
    """Types that do not go together. The compiler adds which part of the expression has them."""


def need(value: Value, kind: str, checks: Checks) -> Value:
    """`kind` is one of _KINDS. Only times and lists keep their own type."""
    dtype, accepts = _KINDS[kind]
    if accepts(value.type):
        return value if kind in ("a time", "a list", "text") else cast(value, dtype, checks)
    if value.is_untyped or (kind == "a time" and isinstance(value.literal, str)):
        return cast(value, dtype, checks)
    advice = "; see list_transform" if pa.types.is_list(value.type) else ""
    raise Mismatch(f"needs {kind}, not {dtypes.name_of(value.type)}{advice}")


def unified(values: Sequence[Value], checks: Checks) -> list[Value]:
    """In one type. As in DuckDB, a constant takes the others' type where it can."""
    typed = [value for value in values if not value.is_untyped]
    fixed = [value for value in typed if value.literal is None] or typed
    dtype = reduce(_shared, (value.type for value in fixed), pa.null())
    for value in typed:
        if isinstance(value.literal, str) and not pa.types.is_list(dtype):
            continue
        if pa.types.is_integer(value.type) and pa.types.is_integer(dtype):
            low, high = range_of(dtype)
            dtype = dtype if low <= value.range[0] and value.range[1] <= high else _shared(dtype, value.type)
        elif not (dtype == pa.float32() and value.literal is not None):
            dtype = _shared(dtype, value.type)
    # A float32 column may have been computed in more precision than its type shows.
    return [
        Value(dtype, value.expr.cast("float32")) if value.type == dtype == pa.float32() else cast(value, dtype, checks)
        for value in values
    ]


def _shared(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if dtypes.is_time(a) and dtypes.is_time(b) and a != b:
        stamps = [dtype for dtype in (a, b) if pa.types.is_timestamp(dtype)]
        unit = max((dtype.unit for dtype in stamps), key=["s", "ms", "us", "ns"].index)
        return pa.timestamp(unit, "UTC" if any(dtype.tz for dtype in stamps) else None)
    a, b = (pa.int8() if one == BOOL and dtypes.is_number(other) else one for one, other in ((a, b), (b, a)))
    if (wide := dtypes.widen(a, b)) is not None:
        return wide
    if pa.types.is_integer(a) and pa.types.is_integer(b):
        return INTEGER
    raise Mismatch(f"mixes {dtypes.name_of(a)} with {dtypes.name_of(b)}; cast one of them")


def compared(function: Function, a: Value, b: Value, checks: Checks) -> Value:
    if pa.types.is_integer(a.type) and pa.types.is_integer(b.type) and dtypes.widen(a.type, b.type) is None:
        # No type holds both. A negative number is below every unsigned one, and the others compare as unsigned.
        signed = b if a.type == UNSIGNED else a
        if signed.range[0] < 0:
            outcome = getattr(operator, _PYTHON_NAMES[function])(*((0, -1) if signed is b else (-1, 0)))
            plain, negative = call(function, a.expr.cast("uint64"), b.expr.cast("uint64")), call("less", signed.expr, 0)
            return Value(BOOL, plain | negative if outcome else plain & ~negative)
        a, b = cast(a, UNSIGNED, checks), cast(b, UNSIGNED, checks)
    a, b = unified([a, b], checks)
    if pa.types.is_list(a.type):
        raise Mismatch("compares lists")
    if not dtypes.is_text(a.type):
        return Value(BOOL, called(function, a, b))
    return Value(BOOL, call(function, apply(text.compare, a.expr, b.operand), 0))


_PYTHON_NAMES = {
    "equal": "eq", "not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
}  # fmt: skip


def is_distinct(a: Value, b: Value, checks: Checks) -> Value:
    differs = is_true(compared("not_equal", a, b, checks).expr)
    return Value(BOOL, differs | call("not_equal", is_present(a.expr), is_present(b.expr)))


def both(a: Expr, b: Expr) -> Expr:
    return apply(basic.both, a, b)


def either(a: Expr, b: Expr) -> Expr:
    return ~both(~a, ~b)


def balanced(combine: Any, items: Sequence[Any]) -> Any:
    """`reduce`, in a shallow tree."""
    half = len(items) // 2
    return combine(balanced(combine, items[:half]), balanced(combine, items[half:])) if half else items[0]


def is_in(x: Value, options: Sequence[Value], checks: Checks) -> Value:
    alike, *constants = unified([x, *options], checks)
    if len(options) > 2 and all(option.literal is not None for option in constants):
        return Value(BOOL, apply(basic.is_in, alike.expr, list(dict.fromkeys(option.literal for option in constants))))
    return Value(BOOL, balanced(either, [compared("equal", x, option, checks).expr for option in options]))


def chosen(conditions: Sequence[Expr], values: Sequence[Value], checks: Checks) -> Value:
    """The value of the first true condition, or else the last value."""
    values = unified(values, checks)
    pairs = [x for condition, value in zip(conditions, values, strict=False) for x in (condition, value.expr)]
    return Value(values[0].type, apply(basic.choose, *pairs, values[-1].expr)) if pairs else values[0]


def is_whole(*values: Value) -> bool:
    return all(pa.types.is_integer(value.type) or value.type == BOOL or value.is_untyped for value in values)


def finite(result: Expr, checks: Checks, problem: str, *operands: Value) -> Value:
    """DuckDB would give an infinity or NaN, which no model can take."""
    given = balanced(operator.and_, [call("isfinite", value.expr) for value in operands])
    problem = f"{problem}; guard it with CASE or nullif, or use try(...) for a missing value"
    return Value(FLOAT, checks.require(result, call("isfinite", result), operands[-1].expr, problem, ~given))


def arithmetic(symbol: str, a: Value, b: Value, checks: Checks) -> Value:
    if symbol not in ("/", "**") and is_whole(a, b):
        return _of_integers(symbol, a, b, checks)
    a, b = need(a, "a number", checks), need(b, "a number", checks)
    if symbol in _EXACT:
        return Value(FLOAT, called(_EXACT[symbol], a, b))
    if symbol == "**":
        return finite(called("power", a, b), checks, "has no finite result for the power {value}", a, b)
    result = called("fmod" if symbol == "%" else "divide", a, b)
    return Value(FLOAT, result) if b.literal else finite(result, checks, "divides by {value}", a, b)


_EXACT: dict[str, Function] = {"+": "add", "-": "subtract", "*": "multiply"}
_BITWISE: dict[str, Function] = {"&": "bitwise_and", "|": "bitwise_or", "xor": "bitwise_xor"}


def _of_integers(symbol: str, a: Value, b: Value, checks: Checks) -> Value:
    a, b = (cast(value, INTEGER, checks) if value.is_untyped else value for value in (a, b))
    natural = a.range[0] >= 0 and b.range[0] >= 0
    dtype = UNSIGNED if natural and UNSIGNED in (a.type, b.type) else INTEGER
    a, b = cast(a, dtype, checks), cast(b, dtype, checks)
    if symbol in _BITWISE:
        return Value(dtype, called(_BITWISE[symbol], a, b))
    if symbol in _EXACT:
        return _checked(symbol, a, b, checks)
    divisor = b.operand
    if not b.literal:
        nonzero = call("not_equal", b.expr, 0)
        divisor = checks.require(b.expr, nonzero, b.expr, "divides by 0; guard it with CASE or nullif, or use try(...)")
    # Rounding towards zero is flooring of the sizes. NumPy is fastest at flooring, and by a constant.
    if natural:
        quotient = a.expr // divisor
    elif b.literal and b.literal > 0:
        quotient = (a.expr + call("less", a.expr, 0).cast("int64") * (b.literal - 1)) // b.literal
    else:
        quotient = (a.expr - call("fmod", a.expr, divisor)) // divisor
    largest = max(map(abs, a.range if symbol == "//" else b.range))
    span = (0 if natural else -largest, largest)
    if symbol == "%":
        return Value(dtype, a.expr - quotient * divisor, known_range=span)
    if not natural and a.range[0] == -(2**63) and b.range[0] < 0:
        fits = call("not_equal", a.expr, -(2**63)) | call("not_equal", b.expr, -1)
        quotient = checks.require(quotient, fits, a.expr, "overflows int64 at {value}")
    return Value(dtype, quotient, known_range=span)


def _checked(symbol: str, a: Value, b: Value, checks: Checks) -> Value:
    function, (low, high) = _EXACT[symbol], range_of(a.type)
    ends = [{"+": x + y, "-": x - y, "*": x * y}[symbol] for x in a.range for y in b.range]
    result = called(function, a, b)
    if low <= min(ends) and max(ends) <= high:
        if a.literal is not None and b.literal is not None:
            return Value.constant(ends[0], a.type, rows_of(a.expr))
        return Value(a.type, result, known_range=(min(ends), max(ends)))
    # A result that wrapped is about 2^64 from the rough one, and any other is within its rounding.
    rough = call(function, a.expr.cast("float64"), b.expr.cast("float64"))
    fits = call("abs", rough - result.cast("float64")) <= 2.0**62
    return Value(a.type, checks.require(result, fits, rough, f"overflows {a.type} with {{value}}; cast it to double"))
