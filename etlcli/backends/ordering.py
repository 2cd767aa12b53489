"""Stable sorting by several columns of integers, through a sort of plain words, which both devices do fastest."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from etlcli.backends.column import Array


def inverse(xp: Any, order: Array) -> Array:
    places = xp.empty(len(order), np.int64)
    places[order] = xp.arange(len(order))
    return places


def stable_order(xp: Any, columns: Sequence[Array]) -> Array | None:
    """The rows in order of these integers, the most significant first. None if they are in order already."""
    sorter, columns = Sorter(xp), list(columns)
    while columns and (columns[-1][1:] >= columns[-1][:-1]).all():  # Logs mostly come in order of time.
        columns.pop()
    sorter.refine(columns, last=True)
    return sorter.order


class Sorter:
    """Sorts by the leading bits, and goes on to the others only for the rows that those leave tied."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self.order: Array = None
        self.tied: Array = None
        """Places in `order`, where None is all of them."""
        self.runs: Array = None
        """For each of those, a number that it shares with the rows that it is tied with."""

    @property
    def tied_rows(self) -> Array:
        return self.order.take(self.tied)

    def refine(self, columns: Sequence[Array], last: bool = False) -> None:
        """The columns have a value for each row at first, and later for each of `tied_rows`."""
        waiting = [digits for column in columns if len(column) and (digits := _from_zero(column))[1]]
        while waiting and (rows := len(waiting[0][0])):
            # A word holds the run, as many further bits as fit, and the row's place.
            row_bits, packed = (rows - 1).bit_length(), self.runs
            room = 64 - row_bits - (0 if packed is None else int(packed[-1]).bit_length())
            while waiting and room:
                values, bits = waiting.pop(0)
                if (left := bits - (taken := min(bits, room))) > 0:
                    waiting.insert(0, (values & np.uint64((1 << left) - 1), left))
                    values = values >> np.uint64(left)
                packed, room = values if packed is None else (packed << np.uint64(taken)) | values, room - taken
            packed = packed << np.uint64(row_bits)
            packed |= self._xp.arange(rows, dtype=np.uint64)
            packed.sort()
            moved = (packed & np.uint64((1 << row_bits) - 1)).view(np.int64)
            if self.order is None:
                self.order = moved
            else:
                self.order[self.tied] = self.order.take(self.tied.take(moved))
            if waiting or not last:
                still = moved.take(self._keep_ties(packed >> np.uint64(row_bits)))
                waiting = [(values.take(still), bits) for values, bits in waiting]

    def _keep_ties(self, ordered: Array) -> Array:
        xp = self._xp
        starts = xp.ones(len(ordered) + 1, bool)
        xp.not_equal(ordered[1:], ordered[:-1], out=starts[1:-1])
        still = xp.flatnonzero(~(starts[:-1] & starts[1:]))
        self.tied = still if self.tied is None else self.tied.take(still)
        self.runs = xp.cumsum(starts.take(still), dtype=np.int64).view(np.uint64)
        return still


def _from_zero(column: Array) -> tuple[Array, int]:
    """With the number of bits that then differ."""
    low, high = int(column.min()), int(column.max())
    return (column.astype(np.int64, copy=False) - np.int64(low)).view(np.uint64), (high - low).bit_length()
