"""Stable sorting by several columns, through a sort of plain integers, which is what both devices do fastest."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.key_index import KeyIndex


def sort_words(backend: Backend, column: Column, descending: bool = False) -> list[Array]:
    """Integers that order as the column does, the most significant first. Missing values come last."""
    words = value_words(backend, column)
    words = ~words if descending else words
    if column.valid is None or not len(words):
        return [words]
    # Any one value that is present keeps the range, and so the sort, short.
    return [~column.valid, backend.xp.where(column.valid, words, words[backend.xp.argmax(column.valid)])]


def value_words(backend: Backend, column: Column) -> Array:
    """int64 that order as the values do, within this column."""
    packed = keys.to_keys(backend, column.values, seed=0)
    if not len(packed.offsets):
        return packed.words
    index, positions = KeyIndex(backend, None), backend.xp.empty(len(column.values), np.int32)
    index.add(Column(column.values), out=positions)
    distinct = index.values()
    assert isinstance(distinct, Strings)
    return inverse(backend.xp, backend.rank_strings(distinct, backend.xp.zeros(index.size, np.int64))).take(positions)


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
