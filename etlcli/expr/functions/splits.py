"""Places rows in the parts of a split."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.backends.segments import Segments


def is_flagged(backend: Backend, positions: Column, flags: Array) -> Column:
    """False for a position that has no flag."""
    within = (positions.array >= 0) & (positions.array < len(flags))
    return Column(within & backend.to_device(flags).take(positions.array * within))


def for_each_row(segments: Segments, aggregate: Callable[..., Column], *arguments: Any) -> Column:
    """Its group's aggregate."""
    return columns.take(segments.backend, aggregate(segments, *arguments), segments.groups)


def part_in_group(segments: Segments, unit: Column, held_out: Sequence[int | Fraction]) -> Column:
    """How many of the `held_out` tails of its group each row is in. Each is a number of units, or a share of them.

    Rows with equal `unit` count as one, and the grouping's order must bring them together. The first is in no tail.
    """
    xp, units = segments.backend.xp, segments.in_order(unit).array
    if not len(units):
        return Column(xp.zeros(0, np.int8))
    numbers = xp.cumsum(xp.concatenate([xp.ones(1, bool), units[1:] != units[:-1]]), dtype=np.int64)
    lasts = numbers.take(segments.offsets[1:] - 1)
    sizes = lasts - numbers.take(segments.offsets[:-1]) + 1
    later, parts = lasts.take(segments.groups) - segments.as_they_came(numbers), xp.zeros(len(units), np.int8)
    for tail in held_out:
        length = (
            tail if isinstance(tail, int) else (2 * sizes * tail.numerator + tail.denominator) // (2 * tail.denominator)
        )
        parts += later < xp.minimum(sizes - 1, length).take(segments.groups)
    return Column(parts)
