"""Columns of any type as integers that sort as they do."""

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.backends.ordering import inverse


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
    order = keys.rank_order(backend, index.values(), backend.xp.zeros(index.size, np.int64))
    return inverse(backend.xp, order).take(positions)
