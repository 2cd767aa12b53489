"""Functions of numbers and missing values."""

import pyarrow as pa

from etlcli.expr.functions import basic
from etlcli.expr.nodes import Function, apply, call
from etlcli.expr.sql import operators
from etlcli.expr.sql.library.base import Integer, Number, for_each, integer, named
from etlcli.expr.sql.operators import BOOL, FLOAT, INTEGER, Mismatch, finite, is_whole, need
from etlcli.expr.values import Checks, Value, is_present, is_true


@named("nullif")
def _nullif(checks: Checks, a: Value, b: Value) -> Value:
    return Value(a.type, apply(basic.keep_where, a.expr, ~is_true(operators.compared("equal", a, b, checks).expr)))


@for_each({"greatest": "greater", "least": "less"})
def _extreme(beats: Function, checks: Checks, first: Value, *others: Value) -> Value:
    def better(a: Value, b: Value) -> Value:
        wins = is_true(operators.compared(beats, a, b, checks).expr) | ~is_present(b.expr)
        return operators.chosen([wins], [a, b], checks)

    return operators.balanced(better, [first, *others])


@for_each({name: name for name in ("floor", "ceil", "trunc")} | {"ceiling": "ceil"})
def _whole(function: Function, checks: Checks, x: Number) -> Value:
    return Value(FLOAT, call(function, x.expr))


@for_each({name: name for name in ("exp", "log2", "log10", "sqrt", "sin", "cos", "tan", "tanh")} | {"ln": "log"})
def _real(function: Function, checks: Checks, x: Number) -> Value:
    return finite(call(function, x.expr), checks, f"has no finite {function} of {{value}}", x)


@named("log")
def _log(checks: Checks, x: Number, y: Number | None = None) -> Value:
    if y is None:
        return _real("log10", checks, x)
    return operators.arithmetic("/", _real("log10", checks, y), _real("log10", checks, x), checks)


@for_each({"pow": "**", "power": "**", "mod": "%"})
def _operator(symbol: str, checks: Checks, a: Value, b: Value) -> Value:
    return operators.arithmetic(symbol, a, b, checks)


@named("xor")
def _xor(checks: Checks, a: Integer, b: Integer) -> Value:
    return operators.arithmetic("xor", a, b, checks)


@for_each({name: name for name in ("isnan", "isinf", "isfinite")})
def _test(function: Function, checks: Checks, x: Number) -> Value:
    return Value(BOOL, call(function, x.expr))


@named("sign")
def _sign(checks: Checks, x: Number) -> Value:
    return Value(pa.int8(), call("sign", x.expr).cast("int8"))


@named("abs")
def _abs(checks: Checks, x: Value) -> Value:
    if not is_whole(x):
        return Value(FLOAT, call("abs", need(x, "a number", checks).expr))
    if pa.types.is_unsigned_integer(x.type):
        return x
    size = call("abs", need(x, "an integer", checks).expr)
    return Value(INTEGER, checks.require(size, size >= 0, size, "overflows int64 at {value}"))


@named("round")
def _round(checks: Checks, x: Value, digits: int = 0) -> Value:
    """Halves go away from zero."""
    if abs(digits) > 18:
        raise Mismatch("rounds to at most 18 digits")
    if is_whole(x):
        if digits >= 0:
            return x
        x, step = need(x, "an integer", checks), integer(10**-digits, x)
        nudged = operators.arithmetic("+", x, Value(INTEGER, call("sign", x.expr) * (step.literal // 2)), checks)
        return operators.arithmetic("*", operators.arithmetic("//", nudged, step, checks), step, checks)
    plain, scale = need(x, "a number", checks).expr, 10.0 ** abs(digits)
    scaled = plain * scale if digits >= 0 else plain / scale
    cut = call("trunc", scaled)
    rounded = cut + call("trunc", (scaled - cut) * 2)
    return Value(
        FLOAT, call("where", call("isfinite", scaled), rounded / scale if digits >= 0 else rounded * scale, plain)
    )
