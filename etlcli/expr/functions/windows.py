"""For each row, a value from other rows of its group."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends import columns, keys
from etlcli.backends.column import Array, Column
from etlcli.backends.segments import LOWEST_WORD, Segments
from etlcli.errors import BadValue
from etlcli.expr.analysis import keeps_values
from etlcli.expr.functions.aggregates import may_overflow


class Span(NamedTuple):
    """The rows of strictly earlier times, no further back than `over`, at least `gap` back, the last `limit`."""

    over: float | None = None
    gap: float = 0
    limit: int | None = None


def difference(segments: Segments, x: Column, shift: int) -> Column:
    """From the row `shift` places before, as float64."""
    backend, xp = segments.backend, segments.backend.xp
    ordered, rows = segments.in_order(x), len(segments.groups)
    places = xp.arange(rows) - shift
    groups = segments.in_order(Column(segments.groups)).array
    other = columns.take(backend, ordered, places, (places >= 0) & (places < rows))
    valid = columns.all_of(other.valid, ordered.valid, groups.take(places * other.valid) == groups)
    a, b = ordered.array, other.array
    if a.dtype.kind == "f":
        result = a.astype(np.float64) - b
    else:  # Exact before it is rounded, since large integers differ by little. Unsigned, it cannot overflow.
        result = (xp.maximum(a, b).astype(np.uint64) - xp.minimum(a, b).astype(np.uint64)).astype(np.float64)
        result *= 1 - 2 * (a < b).view(np.int8)
    return Column(segments.as_they_came(result), segments.as_they_came(valid))


def _bounds(segments: Segments, time: Column, span: Span) -> tuple[Array, Array]:
    """For the rows in order, where each one's span starts and ends. The grouping must be ordered by the time."""
    if span not in segments.memo:
        backend, times = segments.backend, segments.in_order(Column(time.array)).array
        number = float if times.dtype.kind == "f" else int
        firsts = backend.runs(segments.offsets, segments.offsets[:-1], 0)
        low, high = backend.xp.empty(len(times), np.int64), backend.xp.empty(len(times), np.int64)
        over = number(-1 if span.over is None else span.over)
        backend.kernels.each(_bound, len(times), low, high, firsts, times, over, number(span.gap), span.limit or -1)
        segments.memo[span] = low, high
    return segments.memo[span]


@register_jitable
def _first_within(times: Array, first: int, at: int, now: float, distance: float, inclusive: bool) -> int:
    """The first row from `first` up to `at` that is that close to `now`. Doubling steps make a near one cheap."""
    step, doubling = 1, True
    while step:
        probe = at - step
        if probe >= first and (
            now - times[uint64(probe)] < distance
            or times[uint64(probe)] == now
            or (inclusive and now - times[uint64(probe)] == distance)
        ):
            at = probe
        else:
            doubling = False
        step = step << 1 if doubling else step >> 1
    return at


@register_jitable
def _bound(i: int, low: Array, high: Array, firsts: Array, times: Array, over: float, gap: float, limit: int) -> None:
    high[i] = end = _first_within(times, firsts[i], int64(i), times[i], gap, False)
    first = firsts[i] if limit < 0 else max(firsts[i], end - limit)
    low[i] = first if over < 0 else _first_within(times, first, end, times[i], over, True)


def _running(segments: Segments, ordered: Array) -> Array:
    sums = segments.backend.xp.zeros(len(ordered) + 1, np.int64)
    segments.backend.xp.cumsum(ordered, dtype=np.int64, out=sums[1:])
    return sums


def _counts(segments: Segments, x: Column, time: Column, span: Span) -> Array:
    low, high = _bounds(segments, time, span)
    if (mask := columns.row_mask(x)) is None:
        return high - low
    running = _running(segments, segments.in_order(Column(mask)).array)
    return running.take(high) - running.take(low)


def count(segments: Segments, x: Column, time: Column, span: Span) -> Column:
    return Column(segments.as_they_came(_counts(segments, x, time, span)))


def total(segments: Segments, x: Column, time: Column, span: Span, subject: str) -> Column:
    """Of int64 or float64."""
    backend, (low, high) = segments.backend, _bounds(segments, time, span)
    values = segments.in_order(Column(x.array if x.valid is None else backend.fill(x.array, x.valid, 0))).array
    if values.dtype.kind == "f":
        return Column(segments.as_they_came(_over_spans(segments, values, low, high, highest=False)))
    if may_overflow(values):
        rough = segments.as_they_came(_over_spans(segments, values.astype(np.float64), low, high, highest=False))
        if (too_large := backend.xp.abs(rough) >= 2.0**63).any():
            raise BadValue(f"{subject} is too large for int64", int(too_large.argmax()))
    running = _running(segments, values)  # It may wrap, and the differences are exact all the same.
    return Column(segments.as_they_came(running.take(high) - running.take(low)))


def extreme(segments: Segments, x: Column, time: Column, span: Span, largest: bool) -> Column:
    backend = segments.backend
    words = keys.to_keys(backend, x.values, 0).words
    words = words if largest else ~words
    words = words if x.valid is None else backend.fill(words, x.valid, LOWEST_WORD)
    best = _over_spans(segments, segments.in_order(Column(words)).array, *_bounds(segments, time, span), highest=True)
    best = keys.to_keys(backend, segments.as_they_came(best if largest else ~best), 0)
    return Column(keys.from_keys(backend, best, x.array.dtype), count(segments, x, time, span).array > 0)


def _over_spans(segments: Segments, values: Array, low: Array, high: Array, highest: bool) -> Array:
    """By a segment tree. With running sums, one huge float would swamp every later window, of any key."""
    xp, rows = segments.backend.xp, len(values)
    tree = xp.empty(2 * rows, values.dtype)
    tree[rows:], end = values, rows
    while end > 1:
        start = (end + 1) // 2
        children = tree[2 * start : 2 * end]
        (xp.maximum if highest else xp.add)(children[::2], children[1::2], out=tree[start:end])
        end = start
    results = xp.full(rows, LOWEST_WORD if highest else 0, values.dtype)
    segments.backend.kernels.each(_climb, rows, results, tree, low, high, int(highest))
    return results


@register_jitable
def _climb(i: int, results: Array, tree: Array, low: Array, high: Array, highest: int) -> None:
    left, right, nothing = low[i] + len(results), high[i] + len(results), results[i]
    result = nothing
    while left < right:
        a, b = tree[uint64(left)], tree[uint64(right - 1)]
        a, b = a if left & 1 else nothing, b if right & 1 else nothing
        result = max(result, max(a, b)) if highest else result + (a + b)
        left, right = (left + 1) >> 1, right >> 1
    results[i] = result


@keeps_values
def end(segments: Segments, x: Column, time: Column, span: Span, last: bool) -> Column:
    low, high = _bounds(segments, time, span)
    places, present = segments.as_they_came(high - 1 if last else low), segments.as_they_came(high > low)
    return columns.take(segments.backend, segments.in_order(x), places, present)


def time_since(segments: Segments, x: Column, time: Column, span: Span) -> Column:
    """Since the span's last row in which x is not missing."""
    backend, (low, high) = segments.backend, _bounds(segments, time, span)
    times = segments.in_order(Column(time.array))
    if (mask := columns.row_mask(x)) is None:
        then = columns.take(backend, times, high - 1, high > low)
    else:
        mask = segments.in_order(Column(mask)).array
        running = _running(segments, mask)
        seen = running.take(high)
        then = columns.take(backend, Column(times.array[mask]), seen - 1, seen > running.take(low))
    return Column(segments.as_they_came(times.array - then.array), segments.as_they_came(then.valid))


@keeps_values
def as_list(segments: Segments, x: Column, time: Column, span: Span) -> Column:
    low, high = map(segments.as_they_came, _bounds(segments, time, span))
    return columns.lists_of(segments.backend, segments.in_order(x), low, high - low)
