"""Functions of dates and timestamps."""

import re

import pyarrow as pa

from etlcli.expr import casts, times
from etlcli.expr.casts import cast
from etlcli.expr.sql import operators
from etlcli.expr.sql.intervals import UNITS, as_timestamp
from etlcli.expr.sql.library.base import Text, Time, by_arrow, for_each, integer, named
from etlcli.expr.sql.operators import FLOAT, INTEGER, Mismatch, is_whole, need
from etlcli.expr.values import Checks, Value


@for_each({name: name for name in (*times.PARTS, "dayofmonth", "weekofyear", "weekday")})
def _part(name: str, checks: Checks, time: Time) -> Value:
    return Value(INTEGER, times.part(time, times.unit_named(name, times.PARTS)), known_range=(-(2**40), 2**40))


@named("date_part", "datepart")
def _date_part(checks: Checks, name: str, time: Time) -> Value:
    return _epoch(checks, time) if name.lower() == "epoch" else _part(name, checks, time)


@named("epoch")
def _epoch(checks: Checks, time: Time) -> Value:
    return Value(FLOAT, times.in_seconds(time.expr, time.type))


@for_each({"epoch_ms": "ms", "epoch_us": "us", "epoch_ns": "ns"})
def _ticks(unit: str, checks: Checks, x: Value) -> Value:
    if x.is_untyped:
        return x
    if unit == "ms" and is_whole(x):
        return cast(Value(pa.timestamp("ms"), need(x, "an integer", checks).expr), pa.timestamp("us"), checks)
    return Value(INTEGER, cast(need(x, "a time", checks), pa.timestamp(unit), checks).expr)


@named("to_timestamp")
def _to_timestamp(checks: Checks, seconds: Value) -> Value:
    micros = operators.arithmetic("*", seconds, integer(10**6, seconds), checks)
    return Value(pa.timestamp("us", "UTC"), cast(micros, INTEGER, checks, rounding=True).expr)


@named("date_trunc", "datetrunc")
def _date_trunc(checks: Checks, unit: str, time: Time) -> Value:
    seconds = Value(pa.timestamp("s"), times.truncated(time, times.unit_named(unit, UNITS)))
    return cast(seconds, pa.timestamp("us", getattr(time.type, "tz", None) and "UTC"), checks)


@named("date_diff", "datediff")
def _date_diff(checks: Checks, unit: str, start: Time, end: Time) -> Value:
    """The boundaries crossed, or the whole weeks."""
    if (unit := times.unit_named(unit, UNITS)) == "week":
        return operators.arithmetic("//", _date_diff(checks, "day", start, end), integer(7, start), checks)
    a, b = (
        times.months(time) // times.MONTHS[unit] if unit in times.MONTHS else times.whole(time, times.SECONDS[unit])
        for time in (start, end)
    )
    return Value(INTEGER, b - a)


@named("strptime")
def _strptime(checks: Checks, x: Text, layout: str) -> Value:
    return casts.parsed_time(x, layout, checks)


@named("strftime")
def _strftime(checks: Checks, time: Time, layout: str) -> Value:
    if unknown := set(re.findall(r"%(.?)", layout)) - set("aAbBdHIjmMpSuUVwWyY%"):
        raise Mismatch(f'has no code "%{min(unknown)}"')
    return by_arrow(cast(as_timestamp(time, checks), pa.timestamp("s"), checks), "strftime", format=layout)
