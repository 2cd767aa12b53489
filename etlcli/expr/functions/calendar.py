"""The Gregorian calendar, over days since 1970."""

from dataclasses import replace
from typing import Any

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.expr.analysis import takes_codes

PARTS = ("year", "month", "day", "dayofyear")
FORMAT_CODES = "YymdHMSf"


@register_jitable
def date_of(days: Any) -> tuple[Any, Any, Any]:
    # Years that start in March put the leap day last, and 400 of them have 146,097 days.
    era, day = divmod(days + 719_468, 146_097)
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    return era * 400 + year + (month >= 10), (month + 2) % 12 + 1, day - (153 * month + 2) // 5 + 1


@register_jitable
def days_of(year: int, month: int, day: int) -> int:
    """A month past December runs on into later years."""
    year, month = divmod(12 * year + month - 3, 12)
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469


def part(backend: Backend, days: Column, name: str) -> Column:
    xp, values = backend.xp, days.array
    first, last = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    few = last - first < len(values) // 4  # as in any log, and then each day is worked out once
    parts = xp.empty(last - first + 1 if few else len(values), np.int64)
    backend.kernels.each(_part, len(parts), parts, xp.arange(first, last + 1) if few else values, PARTS.index(name))
    return replace(days, values=parts.take(values - first) if few else parts)


@register_jitable
def _part(i: int, parts: Array, days: Array, which: int) -> None:
    year, month, day = date_of(days[i])
    parts[i] = year if which == 0 else month if which == 1 else day if which == 2 else days[i] - days_of(year, 1, 0)


def months_later(backend: Backend, days: Column, months: Column) -> Column:
    """A day that the month lacks becomes its last."""
    later = backend.xp.empty(len(days.array), np.int64)
    backend.kernels.each(_months_later, len(later), later, days.array, months.array)
    return Column(later, columns.all_of(days.valid, months.valid))


@register_jitable
def _months_later(i: int, later: Array, days: Array, months: Array) -> None:
    year, month, day = date_of(days[i])
    later[i] = min(days_of(year, month + months[i], day), days_of(year, month + months[i] + 1, 0))


@takes_codes
def parsed(backend: Backend, text: Column, layout: str) -> Column:
    """Microseconds, by strptime's FORMAT_CODES; missing where the text does not fit. Arrow's takes 31 February."""
    assert isinstance(text.values, Strings)
    times, valid = backend.xp.zeros(len(text.values), np.int64), backend.xp.zeros(len(text.values), bool)
    codes = columns.text(backend, layout).data
    backend.kernels.each(_parse, len(times), times, valid, text.values.offsets, text.values.data, codes)
    return Column(times, columns.all_of(valid, text.valid))


@register_jitable
def _parse(i: int, times: Array, valid: Array, offsets: Array, data: Array, layout: Array) -> None:
    at, end, j = offsets[i], offsets[i + 1], 0
    year, month, day, hour, minute, second, micro = 1900, 1, 1, 0, 0, 0, 0
    while j < len(layout):
        if layout[j] != 37:  # %
            if at == end or data[uint64(at)] != layout[j]:
                return
            at, j = at + 1, j + 1
            continue
        code, j = layout[j + 1], j + 2
        most, digits, number = 4 if code == 89 else 6 if code == 102 else 2, 0, 0  # Y, f
        while digits < most and at < end and 48 <= data[uint64(at)] <= 57:
            number, digits, at = 10 * number + int64(data[uint64(at)]) - 48, digits + 1, at + 1
        if not digits:
            return
        for _ in range(6 - digits if code == 102 else 0):
            number *= 10
        year = number if code == 89 else number + (1900 if number >= 69 else 2000) if code == 121 else year  # Y, y
        month, day = number if code == 109 else month, number if code == 100 else day  # m, d
        hour, minute = number if code == 72 else hour, number if code == 77 else minute  # H, M
        second, micro = number if code == 83 else second, number if code == 102 else micro  # S, f
    days = days_of(year, month, day)
    is_date = 1 <= month <= 12 and day >= 1 and days < days_of(year, month + 1, 1)
    valid[i] = at == end and is_date and hour < 24 and minute < 60 and second < 60
    times[i] = (((days * 24 + hour) * 60 + minute) * 60 + second) * 1_000_000 + micro
