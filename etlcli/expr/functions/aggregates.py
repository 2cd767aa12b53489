"""From each group's rows to one row. Missing values are skipped, except by `as_list` and `end`."""

from collections.abc import Sequence

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from etlcli.backends import columns, keys, sorting
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists
from etlcli.backends.segments import Segments
from etlcli.errors import BadValue
from etlcli.expr.analysis import keeps_values, leaves_codes


@keeps_values
@leaves_codes
def any_value(segments: Segments, x: Column) -> Column:
    """The first to appear, as for a key."""
    return columns.take(segments.backend, x, segments.first_rows)


@keeps_values
def as_list(segments: Segments, x: Column) -> Column:
    ordered = segments.in_order(x)
    return Column(ordered.values, ordered.valid, Lists(segments.offsets))


@keeps_values
def end(segments: Segments, x: Column, last: bool, descending: bool, *order: Column) -> Column:
    """The first or last value in that order."""
    key = ("end", last, *map(id, order))
    if key not in segments.memo:
        words = [part for column in order for part in sorting.sort_words(segments.backend, column, descending)]
        segments.memo[key] = segments.end_rows(words, last), order  # Holding the columns keeps their ids unique.
    return columns.take(segments.backend, x, segments.memo[key][0])


def size(segments: Segments) -> Column:
    return Column(segments.sizes)


@leaves_codes
def count(segments: Segments, x: Column) -> Column:
    return Column(segments.counts(columns.row_mask(x)))


def count_distinct(segments: Segments, x: Column) -> Column:
    backend = segments.backend
    firsts = Segments.by(backend, [Column(segments.groups), x], (), None).first_rows
    pairs = Segments(backend, segments.groups.take(firsts), segments.count)
    return Column(pairs.counts(None if x.valid is None else x.valid.take(firsts)))


def total(segments: Segments, x: Column, subject: str) -> Column:
    """Of int64 or float64. 0 for a group without values."""
    values = x.array
    if values.dtype.kind == "i" and may_overflow(values):
        too_large = segments.backend.xp.abs(segments.total(values.astype(np.float64), x.valid)) >= 2.0**63
        if too_large.any():
            raise BadValue(f"{subject} is too large for int64", int(too_large[segments.groups].argmax()))
    return Column(segments.total(values, x.valid))


def may_overflow(integers: Array) -> bool:
    return len(integers) > 0 and max(-int(integers.min()), int(integers.max())) * len(integers) >= 2**62


def extreme(segments: Segments, x: Column, largest: bool) -> Column:
    backend = segments.backend
    words = sorting.value_words(backend, x)
    if x.is_text:
        rows = segments.end_rows([words], largest, x.valid)
        return columns.take(backend, x, rows, rows >= 0)
    best = segments.highest(words, x.valid) if largest else ~segments.highest(~words, x.valid)
    values = keys.from_keys(backend, keys.to_keys(backend, best, 0), x.array.dtype)
    return Column(values, segments.counts(x.valid) > 0)


def median(segments: Segments, x: Column) -> Column:
    backend, counts = segments.backend, segments.counts(x.valid)
    by_value = Segments(backend, segments.groups, segments.count, sorting.sort_words(backend, x))
    values, starts = by_value.in_order(Column(x.array)), segments.offsets[:-1]
    low, high = (columns.take(backend, values, starts + (counts - i) // 2, counts > 0) for i in (1, 0))
    return Column(low.array / 2 + high.array / 2, low.valid)


def squares(segments: Segments, x: Column, counts: Column | None = None, inner: Column | None = None) -> Column:
    """The sum of squared distances from the mean: of values, or of parts with those totals, counts and squares."""
    backend = segments.backend
    if counts is None or inner is None:
        means = segments.total(x.array, x.valid) / segments.counts(x.valid)
        # Rounding leaves a constant group a mean that is not quite its value, and a second step mends that.
        means += segments.total(x.array - backend.gather(means, segments.groups), x.valid) / segments.counts(x.valid)
        return Column(segments.total((x.array - backend.gather(means, segments.groups)) ** 2, x.valid))
    means = segments.total(x.array) / segments.total(counts.array)
    spread = counts.array * (x.array / counts.array - backend.gather(means, segments.groups)) ** 2
    return Column(segments.total(inner.array + spread, counts.array > 0))


def totals_by_fold(segments: Segments, x: Column, fold: Column, folds: int) -> Column:
    """For each group, a list of each fold's total and then each fold's count."""
    backend = segments.backend
    slots = segments.groups * np.int32(2 * folds) + fold.array
    columns.offsets_for(backend, backend.xp.full(1, 2 * folds * segments.count))  # refuses what would overflow
    sums = Segments(backend, slots, 2 * folds * segments.count).total(x.array, x.valid)
    valid = columns.for_kernel(backend, x.valid)
    backend.kernels.add_at(sums[folds:], slots, backend.xp.empty(0, np.float64), valid)
    return _in_lists_of(backend, sums, 2 * folds)


def totals_by_place(segments: Segments, x: Column, length: int) -> Column:
    """Adds up lists of one length."""
    backend = segments.backend
    slots = (segments.groups[:, None] * np.int32(length) + backend.xp.arange(length, dtype=np.int32)).reshape(-1)
    return _in_lists_of(backend, Segments(backend, slots, length * segments.count).total(x.array), length)


def _in_lists_of(backend: Backend, values: Array, length: int) -> Column:
    return Column(values, None, Lists(backend.xp.arange(0, len(values) + 1, length, dtype=np.int32)))


def smoothed_mean(
    backend: Backend,
    table: Sequence[Column],
    position: Column,
    fold: Column | None,
    folds: int,
    prior: float,
    weight: float,
) -> Column:
    """From `totals_by_fold`, without each row's own fold if that is given."""
    means = backend.xp.empty(len(position.array), np.float64)
    own = backend.xp.empty(0, np.int32) if fold is None else fold.array
    backend.kernels.each_looking_up(_smoothed, table[0].array, position.array, 2 * folds, means, own, prior, weight)
    return Column(means)


@register_jitable
def _smoothed(
    i: int, sums: Array, positions: Array, width: int, means: Array, own: Array, prior: float, weight: float
) -> None:
    total, count, folds = 0.0, 0.0, width >> 1
    if positions[i] >= 0:
        # Subtracting the row's fold from the whole would leave a trace of its label in the rounding.
        first, left_out = width * positions[i], own[i] if len(own) else folds
        for other in range(folds - (left_out < folds)):
            at = first + other + (other >= left_out)
            total += sums[uint64(at)]
            count += sums[uint64(at + folds)]
    means[i] = (total + weight * prior) / (count + weight) if count else prior


def latest_at(backend: Backend, table: Sequence[Column], position: Column, time: Column, strict: bool) -> Column:
    """From lists of rising times and of their rows, the last row at or before each time; -1 if there is none."""
    times, rows = table
    assert times.lists is not None
    found = backend.xp.empty(len(position.array), np.int64)
    positions = position.array if time.valid is None else backend.fill(position.array, time.valid, -1)
    arguments = (times.lists.offsets, times.array, rows.array, positions, time.array, int(strict))
    backend.kernels.each(_latest, len(found), found, *arguments)
    return Column(found)


@register_jitable
def _latest(
    i: int, found: Array, offsets: Array, times: Array, rows: Array, positions: Array, asked: Array, strict: int
) -> None:
    found[i] = -1
    if positions[i] >= 0:
        first = low = np.int64(offsets[positions[i]])
        high = np.int64(offsets[positions[i] + 1])
        while low < high:
            middle = (low + high) >> 1
            before = times[uint64(middle)] < asked[i] if strict else times[uint64(middle)] <= asked[i]
            low, high = (middle + 1, high) if before else (low, middle)
        if low > first:
            found[i] = rows[low - 1]
