"""Conversions between types. None wraps or cuts a value in silence."""

from dataclasses import replace

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr import times
from etlcli.expr.analysis import rows_of
from etlcli.expr.functions import basic, calendar, conversions, text
from etlcli.expr.nodes import Expr, Take, apply, call
from etlcli.expr.values import Checks, Value, elements_of, in_lists, is_present, range_of


def cast(value: Value, to: pa.DataType, checks: Checks, rounding: bool = False) -> Value:
    """With `rounding`, a float becomes the nearest integer; without, it must be whole."""
    given, x = value.type, value.expr
    if given == to:
        return value
    if value.is_untyped:
        return Value(to, apply(basic.all_missing, x, to))
    if pa.types.is_list(given) and pa.types.is_list(to):
        elements, rows = elements_of(value)
        inner = replace(checks, skipped=checks.skipped and Take(checks.skipped, rows))
        return in_lists(value, cast(elements, to.value_type, inner, rounding))
    if pa.types.is_list(given) or pa.types.is_list(to) or not all(map(dtypes.is_computable, (given, to))):
        raise _impossible(given, to)
    if dtypes.is_text(to):
        if dtypes.is_text(given):
            return value._replace(type=to) if to == pa.binary() else Value(to, _as_utf8(x))
        return Value(
            to, apply(text.of_integers, x) if pa.types.is_integer(given) else apply(conversions.to_text, x, given)
        )
    if isinstance(value.literal, str) and (literal := conversions.constant(value.literal, to)) is not None:
        return Value.constant(literal, to, rows_of(x))
    if dtypes.is_text(given):
        return Value(to, _read(apply(conversions.from_text, x, to), x, checks, f"as {dtypes.name_of(to)}"))
    if dtypes.is_time(given) and dtypes.is_time(to):
        return _between_times(value, to, checks)
    if dtypes.is_time(given) or dtypes.is_time(to) or pa.types.is_null(to):
        raise _impossible(given, to)
    return _between_numbers(value, to, checks, rounding)


def parsed_time(value: Value, layout: str, checks: Checks) -> Value:
    for code in layout.split("%")[1:]:
        if not code or code[0] not in calendar.FORMAT_CODES:
            known = " ".join(f"%{known}" for known in calendar.FORMAT_CODES)
            raise EtlError(f'reads times by {known}, not "%{code[:1]}"; input.types takes other layouts')
    parsed = apply(calendar.parsed, x := cast(value, pa.string(), checks).expr, layout)
    return Value(pa.timestamp("us"), _read(parsed, x, checks, f'as a time like "{layout}"'))


def _as_utf8(x: Expr) -> Expr:
    return apply(text.by_arrow, x, "cast", {"target_type": pa.string()}, pa.binary())


def _read(parsed: Expr, x: Expr, checks: Checks, how: str) -> Expr:
    return checks.require(parsed, is_present(parsed) | ~is_present(x), x, f"cannot read {{value}} {how}")


def _impossible(given: pa.DataType, to: pa.DataType) -> EtlError:
    advice = "; see to_timestamp and epoch in Compute" if dtypes.is_time(given) or dtypes.is_time(to) else ""
    return EtlError(f"cannot turn {dtypes.name_of(given)} into {dtypes.name_of(to)}{advice}")


def _between_times(value: Value, to: pa.DataType, checks: Checks) -> Value:
    x, before, after = value.expr.cast("int64"), times.ticks_per_day(value.type), times.ticks_per_day(to)
    if after <= before:
        return Value(to, (x // (before // after)).cast(dtypes.storage(to)))
    fits = call("abs", x) <= (2**63 - 1) // (after // before)
    return Value(to, checks.require(x * (after // before), fits, x, f"cannot hold the time {{value}} in {to}"))


def _between_numbers(value: Value, to: pa.DataType, checks: Checks, rounding: bool) -> Value:
    x, storage, problem = value.expr, dtypes.storage(to), f"cannot hold {{value}} in {dtypes.name_of(to)}"
    if pa.types.is_boolean(to):
        return Value(to, call("not_equal", x, 0))
    if pa.types.is_floating(to):
        if value.literal is not None and abs(value.literal) < 1e38:
            return Value.constant(float(storage.type(value.literal)), to, rows_of(x))
        result = x.cast(storage)
        if to == pa.float32() and pa.types.is_floating(value.type):
            result = checks.require(result, call("isfinite", result), x, problem, call("isinf", x))
        return Value(to, result)
    low, high = range_of(to)
    if pa.types.is_floating(value.type):
        whole = call("rint", x := x.cast("float64"))
        fits = (whole >= float(low)) & call("less", whole, float(high + 1))
        fits = fits if rounding else fits & call("equal", whole, x)
        return Value(to, checks.require(whole.cast(storage), fits, x, problem))
    least, most = value.range
    if value.literal is not None and low <= least <= high:
        return Value.constant(int(value.literal), to, rows_of(x))
    result = x.cast(storage)
    if limits := [x >= low] * (least < low) + [x <= high] * (most > high):
        result = checks.require(result, limits[0] if len(limits) == 1 else limits[0] & limits[1], x, problem)
    return Value(to, result, known_range=(max(least, low), min(most, high)))
