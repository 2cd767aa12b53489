"""Draws items that a user never had.

Items lie end to end on a line, each as long as its weight. A point is drawn on the line without the user's own items,
and then moved past those of them that lie before it. So no draw is ever rejected.
"""

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends import columns, rows
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists
from etlcli.backends.segments import Segments
from etlcli.errors import BadValue

_WEIGHT_STEPS = 1024
"""Weights are integers, so that every device adds them up alike."""


def line(backend: Backend, counts: Column, power: float) -> Column:
    """Where each item starts, and then the end."""
    weights = np.rint(backend.to_host(counts.array) ** float(power) * _WEIGHT_STEPS).astype(np.int64)
    return Column(backend.to_device(np.concatenate([[0], np.cumsum(weights)])))


def is_first(segments: Segments) -> Column:
    flags = segments.backend.xp.zeros(len(segments.groups), bool)
    flags[segments.first_rows] = True
    return Column(flags)


def distinct(segments: Segments, items: Column, more: Column | None = None) -> Column:
    """Each group's items as a rising list, without those below 0. `more` holds lists of further ones."""
    backend, xp = segments.backend, segments.backend.xp
    groups, values = segments.groups, items.array
    if more is not None and more.lists is not None:
        groups = xp.concatenate([groups, backend.runs(more.lists.offsets, groups, 0).astype(np.int32)])
        values = xp.concatenate([values, more.array])
    pairs = (groups.astype(np.int64) << 32 | values)[values >= 0]
    pairs.sort()
    pairs = pairs[xp.concatenate([xp.ones(min(len(pairs), 1), bool), pairs[1:] != pairs[:-1]])]
    owners = Segments(backend, (pairs >> 32).astype(np.int32), segments.count)
    return Column(pairs.astype(np.int32), None, Lists(owners.offsets))


def draws(
    segments: Segments,
    items: Column,
    earlier: Column | None,
    seeds: Column,
    starts: Column | None,
    size: int,
    count: int,
    subject: str,
) -> Column:
    """For each row, a list of `count` items below `size`. Without `starts`, all have the same weight."""
    backend, xp = segments.backend, segments.backend.xp
    had = distinct(segments, items, earlier)
    assert had.lists is not None
    line = xp.empty(0, np.int64) if starts is None else starts.array
    begins = had.array.astype(np.int64) if starts is None else line.take(had.array)
    skipped = xp.zeros(len(begins) + 1, np.int64)
    xp.cumsum(xp.ones(len(begins), np.int64) if starts is None else line.take(had.array + 1) - begins, out=skipped[1:])
    length = size if starts is None else int(line[-1])
    if (exhausted := xp.diff(skipped.take(had.lists.offsets)) == length).any():
        message = f"{subject} has no item left for this row's user, who had all {size:,}"
        raise BadValue(message, int(exhausted[segments.groups].argmax()))
    offsets = columns.offsets_for(backend, xp.full(len(segments.groups), count, np.int64))
    drawn = xp.empty(int(offsets[-1]), np.int32)
    user = (segments.groups, had.lists.offsets, begins - skipped[:-1], skipped)
    backend.kernels.each(_draw, len(segments.groups), drawn, count, seeds.array, *user, line, length)
    return Column(drawn, None, Lists(offsets))


@register_jitable
def _past_those_up_to(values: Array, low: int, high: int, point: int) -> int:
    size = high - low
    while size > 0:
        half = (size + 1) >> 1
        low += half * (values[uint64(low + half - 1)] <= point)
        size -= half
    return low


@register_jitable
def _draw(
    i: int,
    drawn: Array,
    count: int,
    seeds: Array,
    groups: Array,
    offsets: Array,
    free_before: Array,
    skipped: Array,
    line: Array,
    length: int,
) -> None:
    first, end = int64(offsets[groups[i]]), int64(offsets[groups[i] + 1])
    free = length - (skipped[end] - skipped[first])
    for j in range(count):
        point = int64(rows.hash_integer(int64(seeds[i]) + j) % uint64(free)) - skipped[first]
        point += skipped[_past_those_up_to(free_before, first, end, point)]
        drawn[i * count + j] = _past_those_up_to(line, 1, len(line), point) - 1 if len(line) else point


def interleaved(backend: Backend, own: Column, drawn: Column, count: int) -> Column:
    """Each row's own value, and then the `count` drawn for it."""
    xp, rows = backend.xp, len(own.values)
    order = xp.concatenate([xp.arange(rows)[:, None], xp.arange(rows, rows * (count + 1)).reshape(rows, count)], axis=1)
    return columns.take(backend, columns.concatenate(backend, [own, drawn]), order.reshape(-1))


def is_own(backend: Backend, like: Column, count: int) -> Column:
    """For those rows."""
    flags = backend.xp.zeros(len(like.values), bool)
    flags[:: count + 1] = True
    return Column(flags)
