"""Arithmetic on times."""

from typing import NamedTuple

import pyarrow as pa

from etlcli import dtypes
from etlcli.expr import times
from etlcli.expr.analysis import rows_of
from etlcli.expr.casts import cast
from etlcli.expr.functions import calendar
from etlcli.expr.nodes import apply
from etlcli.expr.sql.operators import INTEGER, Mismatch, arithmetic, is_whole, need, unified
from etlcli.expr.values import Checks, Value

UNITS = (*times.SECONDS, *times.MONTHS)


class Interval(NamedTuple):
    amount: Value
    unit: str


def as_timestamp(time: Value, checks: Checks) -> Value:
    time = need(time, "a time", checks)
    return time if pa.types.is_timestamp(time.type) else cast(time, pa.timestamp("us"), checks)


def shifted(symbol: str, time: Value, interval: Interval, checks: Checks) -> Value:
    time, count = as_timestamp(time, checks), need(interval.amount, "an integer", checks)
    ticks, per_day = Value(INTEGER, time.expr), times.ticks_per_day(time.type)
    step = times.MONTHS.get(interval.unit) or per_day * times.SECONDS[interval.unit] // times.DAY
    signed = Value.constant(step if symbol == "+" else -step, INTEGER, rows_of(time.expr))
    change = arithmetic("*", count, signed, checks)
    if interval.unit in times.MONTHS:
        days = times.whole(time, times.DAY)
        moved = apply(calendar.months_later, days, cast(change, pa.int32(), checks).expr.cast("int64")) - days
        change = arithmetic("*", Value(INTEGER, moved), Value.constant(per_day, INTEGER, rows_of(days)), checks)
    return Value(time.type, arithmetic("+", ticks, change, checks).expr)


def of_dates(symbol: str, a: Value, b: Value, checks: Checks) -> Value:
    """A date and a number of days, or the days between dates."""
    date, days = (b, a) if symbol == "+" and dtypes.is_time(b.type) else (a, b)
    if symbol in ("+", "-") and date.type == pa.date32() and is_whole(days):
        moved = arithmetic(symbol, Value(pa.int32(), date.expr), days, checks)
        return Value(pa.date32(), cast(moved, pa.int32(), checks).expr)
    a, b = unified([a, b], checks)
    if symbol == "-" and a.type == pa.date32():
        return Value(INTEGER, a.expr.cast("int64") - b.expr)
    raise Mismatch("does arithmetic on times; add an INTERVAL, or subtract epoch(a) - epoch(b), or use date_diff")
