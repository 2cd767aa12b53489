"""Expressions over dates and timestamps, in UTC."""

import pyarrow as pa

from etlcli.errors import EtlError, suggestion
from etlcli.expr.functions import calendar
from etlcli.expr.nodes import Expr, apply
from etlcli.expr.values import Value

DAY = 86_400
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": DAY, "week": 7 * DAY}
MONTHS = {"month": 1, "quarter": 3, "year": 12}

PARTS = ("year", "quarter", "month", "week", "day", "dayofyear", "dayofweek", "isodow", "hour", "minute", "second")
_OTHER_NAMES = {
    "dow": "dayofweek",
    "weekday": "dayofweek",
    "doy": "dayofyear",
    "dayofmonth": "day",
    "weekofyear": "week",
}


def ticks_per_day(dtype: pa.DataType) -> int:
    return DAY * TICKS_PER_SECOND[dtype.unit] if pa.types.is_timestamp(dtype) else 1


def unit_named(name: str, known: tuple[str, ...]) -> str:
    unit = name.lower().removesuffix("s")
    if (unit := _OTHER_NAMES.get(unit, unit)) not in known:
        raise EtlError(f'has no unit of time "{name}" here; {suggestion(name, known)}')
    return unit


def whole(time: Value, seconds: int) -> Expr:
    """Periods of that length since 1970."""
    ticks, x = ticks_per_day(time.type) * seconds, time.expr.cast("int64")
    return x if ticks == DAY else x // (ticks // DAY) if ticks > DAY else x * (DAY // ticks)


def in_seconds(ticks: Expr, dtype: pa.DataType) -> Expr:
    per_day, x = ticks_per_day(dtype), ticks.cast("float64")
    return x * DAY if per_day == 1 else x / (per_day // DAY)


def part(time: Value, name: str) -> Expr:
    """One of PARTS, as int64. Sunday is dayofweek 0 and isodow 7, and weeks are ISO's."""
    if name in ("hour", "minute", "second"):
        return _modulo(whole(time, SECONDS[name]), 24 if name == "hour" else 60)
    days = whole(time, DAY)
    if name in calendar.PARTS:
        return apply(calendar.part, days, name)
    if name == "quarter":
        return (part(time, "month") + 2) // 3
    if name == "week":  # A week is in the year of its Thursday.
        return (apply(calendar.part, days - _modulo(days + 3, 7) + 3, "dayofyear") + 6) // 7
    return _modulo(days + 4, 7) if name == "dayofweek" else _modulo(days + 3, 7) + 1


def _modulo(x: Expr, divisor: int) -> Expr:
    return x - x // divisor * divisor  # NumPy vectorises division by a constant, and not the remainder.


def months(time: Value) -> Expr:
    """Since the year 0."""
    return part(time, "year") * 12 + part(time, "month") - 1


def truncated(time: Value, unit: str) -> Expr:
    """The start of the period, in seconds."""
    if unit in MONTHS:
        first = whole(time, DAY) - part(time, "day") + 1
        return apply(calendar.months_later, first, (part(time, "month") - 1) % MONTHS[unit] * -1) * DAY
    if unit == "week":
        return (whole(time, DAY) - part(time, "isodow") + 1) * DAY
    return whole(time, SECONDS[unit]) * SECONDS[unit]


def epoch_unit(low: float, high: float) -> str | None:
    """What numbers count since 1970, if in some unit they all fall between 1990 and 2100."""
    return next((unit for unit, ticks in TICKS_PER_SECOND.items() if 6.3e8 * ticks < low <= high < 4.1e9 * ticks), None)
