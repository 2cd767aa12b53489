"""Stable sorting by several columns of integers, through a sort of plain words, which both devices do fastest."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from etlcli.backends.column import Array


def inverse(xp: Any, order: Array) -> Array:
    places = xp.empty(len(order), np.int64)
    places[order] = xp.arange(len(order))
    return places


def stable_order(xp: Any, columns: Sequence[Array]) -> Array | None:
    """The rows in order of these integers, the most significant first. None if they are in order already."""
    rows, columns = len(columns[0]), list(columns)
    while columns and (columns[-1][1:] >= columns[-1][:-1]).all():  # Logs mostly come in order of time.
        columns.pop()
    row_bits, order = (rows - 1).bit_length(), None
    # Each pass sorts as many bits as fit in a word above the row's number, the least significant first.
    for digits in _digits(columns, 64 - row_bits):
        packed = (digits if order is None else digits.take(order)) << np.uint64(row_bits)
        packed |= xp.arange(rows, dtype=np.uint64)
        packed.sort()
        packed &= np.uint64((1 << row_bits) - 1)
        order = packed.view(np.int64) if order is None else order.take(packed.view(np.int64))
    return order


def _digits(columns: Sequence[Array], room: int) -> Iterator[Array]:
    """The columns' bits end to end, `room` at a time. Bits above those may be set, and must be shifted out."""
    held: Array = None
    used = 0
    for column in reversed(columns):
        low, high = int(column.min()), int(column.max())
        rest, bits = (column.astype(np.int64, copy=False) - np.int64(low)).view(np.uint64), (high - low).bit_length()
        while bits:
            held = held | (rest << np.uint64(used)) if used else rest
            taken = min(bits, room - used)
            used, bits = used + taken, bits - taken
            if used == room:
                yield held
                used, rest = 0, rest >> np.uint64(taken)
    if used:
        yield held
