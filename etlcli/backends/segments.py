"""Rows grouped by key, and reductions over the groups."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from etlcli.backends import columns, keys, ordering
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex

LOWEST_WORD = -(2**63)
_DENSE_RANGE_PER_ROW = 2
"""Integer keys with no more gaps than this index an array, and need no hashing."""


class Segments:
    def __init__(self, backend: Backend, groups: Array, count: int, order_by: Sequence[Array] = ()) -> None:
        """`groups` has each row's group as int32, below `count`. `order_by` is sort words, for rows within a group."""
        self.backend, self.groups, self.count, self._order_by = backend, groups, count, order_by
        self.memo: dict[object, Any] = {}
        """For work that several functions over these groups share."""

    @classmethod
    def by(cls, backend: Backend, by: Sequence[Column], order_by: Sequence[Array], alone: Array | None) -> "Segments":
        """Groups in order of first appearance. Missing is a key as any other, but a row marked `alone` joins none."""
        xp = backend.xp
        groups, count = codes_of(backend, by[0])
        for column in by[1:]:
            codes, size = codes_of(backend, column)
            groups, count = codes_of(backend, Column(groups.astype(np.int64) * size + codes))
        if alone is not None:
            groups = xp.where(alone, xp.cumsum(alone, dtype=np.int32) + np.int32(count - 1), groups)
            count += int(alone.sum())
        first_rows = ~cls(backend, groups, count).highest(~xp.arange(len(groups), dtype=np.int64))
        is_first = xp.zeros(len(groups) + 1, bool)
        is_first[xp.minimum(first_rows, len(groups))] = True
        ordered = xp.flatnonzero(is_first[:-1])
        if len(ordered) < count or not (ordered == first_rows).all():
            renumbered = xp.empty(count, np.int32)
            renumbered[groups.take(ordered)] = xp.arange(len(ordered), dtype=np.int32)
            groups = backend.gather(renumbered, groups)
        segments = cls(backend, groups, len(ordered), order_by)
        segments.first_rows = ordered
        return segments

    @classmethod
    def of_lists(cls, backend: Backend, offsets: Array) -> "Segments":
        count = len(offsets) - 1
        return cls(backend, backend.runs(offsets, backend.xp.arange(count), 0).astype(np.int32), count)

    first_rows: Array

    @cached_property
    def order(self) -> Array | None:
        """The rows by group, then by `order_by`, then as they came. None if they are so already."""
        return ordering.stable_order(self.backend.xp, [self.groups, *self._order_by])

    @cached_property
    def places(self) -> Array | None:
        """Each row's place in `order`."""
        return None if self.order is None else ordering.inverse(self.backend.xp, self.order)

    @cached_property
    def sizes(self) -> Array:
        return self.total(self.backend.xp.empty(0, np.int64))

    @cached_property
    def offsets(self) -> Array:
        """Of the groups in `order`."""
        return columns.offsets_for(self.backend, self.sizes)

    def in_order(self, column: Column) -> Column:
        return column if self.order is None else columns.take(self.backend, column, self.order)

    def as_they_came(self, ordered: Array) -> Array:
        return ordered if self.places is None else ordered.take(self.places)

    def counts(self, valid: Array | None) -> Array:
        return self.sizes if valid is None else self.total(self.backend.xp.empty(0, np.int64), valid)

    def total(self, values: Array, valid: Array | None = None) -> Array:
        """Of int64 or float64."""
        totals = self.backend.xp.zeros(self.count, values.dtype)
        self.backend.kernels.add_at(totals, self.groups, values, columns.for_kernel(self.backend, valid))
        return totals

    def highest(self, words: Array, valid: Array | None = None) -> Array:
        """LOWEST_WORD for a group without values."""
        best = self.backend.xp.full(self.count, LOWEST_WORD, np.int64)
        self.backend.kernels.raise_at(best, self.groups, words, columns.for_kernel(self.backend, valid))
        return best

    def end_rows(self, order_by: Sequence[Array], last: bool, among: Array | None = None) -> Array:
        """Each group's first or last row in that order, found without sorting; below 0 if it has none `among`."""
        for words in order_by:
            words = words.astype(np.int64, copy=False) if last else ~words.astype(np.int64, copy=False)
            among = columns.all_of(among, words == self.backend.gather(self.highest(words, among), self.groups))
        rows = self.backend.xp.arange(len(self.groups), dtype=np.int64)
        if last:
            return self.highest(rows, among)
        best = self.highest(~rows, among)
        return self.backend.xp.where(best == LOWEST_WORD, -1, ~best)


def codes_of(backend: Backend, column: Column) -> tuple[Array, int]:
    """int32 that are equal where the values are, missing ones too, and a bound above them."""
    xp, rows = backend.xp, len(column.values)
    if rows and not column.is_text and column.array.dtype.kind in "bi":
        low, high = int(column.array.min()), int(column.array.max())
        if high - low < min(_DENSE_RANGE_PER_ROW * rows, 2**30):
            wide = column.array.astype(np.int64 if column.array.itemsize == 8 else np.int32, copy=False)
            codes, count = (wide - low).astype(np.int32, copy=False), high - low + 1
            return (codes, count) if column.valid is None else (backend.fill(codes, column.valid, count), count + 1)
    index, codes = KeyIndex(backend, None if column.is_text else column.array.dtype), xp.empty(rows, np.int32)
    index.add(column, out=codes)
    if column.valid is None:
        return codes, index.size
    return backend.fill(codes, column.valid, index.size), index.size + 1


def hash_rows(backend: Backend, by: Sequence[Column], salt: int) -> Array:
    """uint64 that are equal where the keys are."""

    def hashed(column: Column) -> Array:
        hashes = keys.salted_hash(backend, column.values, salt)
        return hashes if column.valid is None else hashes * column.valid

    return reduce(lambda mixed, hashes: mixed * np.uint64(0x9E3779B185EBCA87) + hashes, map(hashed, by))
