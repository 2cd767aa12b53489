"""Functions of columns of any type: missing values, choosing, and picking rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pyarrow as pa
from numba.extending import register_jitable

from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists, Strings
from etlcli.backends.key_index import KeyIndex
from etlcli.expr.analysis import keeps_values, leaves_codes, takes_codes


@leaves_codes
def is_present(backend: Backend, x: Column) -> Column:
    """Of each row: a list with missing elements is present."""
    if not isinstance(x, Column):
        return backend.from_arrow(x.is_valid())
    return Column(columns.spelt_out(backend, columns.row_mask(x), columns.row_count(x)))


def is_true(backend: Backend, x: Column) -> Column:
    return Column(columns.all_of(x.array, x.valid))


def any_true(backend: Backend, *conditions: Column) -> Column:
    return Column(reduce(or_, (is_true(backend, x).array for x in conditions)))


def true_rows(backend: Backend, x: Column) -> Column:
    return Column(backend.xp.flatnonzero(is_true(backend, x).array))


def repeated_rows(backend: Backend, counts: Column) -> Column:
    """Each row's index, as often as its count."""
    offsets = columns.offsets_for(backend, counts.array)
    return Column(backend.runs(offsets, backend.xp.arange(len(counts.array)), 0))


def all_missing(backend: Backend, like: Column, dtype: pa.DataType) -> Column:
    """Of that type, in the shape of another column."""
    if like.lists is None:
        return columns.all_missing(backend, dtype, len(like.values))
    if not pa.types.is_list(dtype):
        return columns.all_missing(backend, dtype, columns.row_count(like))
    return replace(columns.all_missing(backend, dtype.value_type, len(like.values)), lists=like.lists)


@takes_codes
def keep_where(backend: Backend, x: Column, keep: Column) -> Column:
    """Missing elsewhere."""
    kept = is_true(backend, keep).array
    if x.lists is None or keep.lists is not None:
        return replace(x, valid=columns.all_of(x.valid, kept))
    return columns.take(backend, x, backend.xp.arange(len(kept)), kept)


def both(backend: Backend, a: Column, b: Column) -> Column:
    """SQL's AND: false beats missing."""
    if a.valid is None and b.valid is None:
        return Column(a.array & b.array)
    false = columns.all_of(~a.array, a.valid) | columns.all_of(~b.array, b.valid)
    return Column(~false, false | columns.all_of(a.valid, b.valid))


@takes_codes
def choose(backend: Backend, *arguments: Column) -> Column:
    """Conditions and their values in turn, and then the value where none is true. The values have one type."""
    xp, conditions, values = backend.xp, arguments[:-1:2], [*arguments[1::2], arguments[-1]]
    rows = columns.row_count(values[0])
    masks = [is_true(backend, condition).array for condition in conditions]
    if values[0].is_text or values[0].lists is not None:
        starts = xp.full(rows, len(masks) * rows, np.int64)
        for i, mask in reversed(list(enumerate(masks))):
            starts = xp.where(mask, i * rows, starts)
        return columns.take(backend, columns.concatenate(backend, values), starts + xp.arange(rows))
    result, valid = values[-1].array, values[-1].valid
    for mask, value in zip(masks[::-1], values[-2::-1], strict=True):
        chosen = xp.empty(rows, np.result_type(result.dtype, value.array.dtype))
        options = (option.astype(chosen.dtype, copy=False) for option in (value.array, result))
        backend.kernels.each(_select, rows, chosen, mask, *options)
        result = chosen
        if valid is not None or value.valid is not None:
            valid = columns.all_of(mask, value.valid) | columns.all_of(~mask, valid)
    return Column(result, valid)


@register_jitable
def _select(i: int, chosen: Array, mask: Array, if_true: Array, otherwise: Array) -> None:
    a, b = if_true[i], otherwise[i]  # Reading both lets the compiler avoid a branch, which `where` takes.
    chosen[i] = a if mask[i] else b


@takes_codes
def is_in(backend: Backend, x: Column, options: Sequence[Any]) -> Column:
    """The options are distinct, and of the column's kind."""
    values = columns.text(backend, *options) if x.is_text else backend.to_device(np.array(options, x.array.dtype))
    return Column(KeyIndex.of(backend, values).find(Column(x.values), 0, -1, -1) >= 0, x.valid)


def fetch(backend: Backend, table: Sequence[Column], position: Column) -> Column:
    found = position.array >= 0
    return columns.take(backend, table[0], position.array, None if found.all() else found)


def ranks(backend: Backend, x: Column, edges: Array) -> Column:
    """How many of the rising edges are at most each value."""
    counts = backend.xp.empty(len(x.values), np.int32)
    values = x.array.astype(edges.dtype, copy=False)
    backend.kernels.each(_rank, len(counts), counts, values, backend.to_device(edges))
    return Column(counts, x.valid, x.lists)


@register_jitable
def _rank(i: int, counts: Array, values: Array, edges: Array) -> None:
    low, size, value = 0, len(edges), values[i]
    while size > 16:
        half = size >> 1
        low += half * (edges[np.uint64(low + half - 1)] <= value)
        size -= half
    count = low
    for j in range(low, low + size):  # A few are counted faster than searched, with no branch to mispredict.
        count += edges[np.uint64(j)] <= value
    counts[i] = count


def hash_of_hashes(backend: Backend, *hashes: Column) -> Column:
    """XXH64 of the hashes' little-endian bytes, in order."""
    xp, width = backend.xp, 8 * len(hashes)
    data = xp.stack([column.array for column in hashes], axis=1).reshape(-1).view(np.uint8)
    return Column(keys.xxh64(backend, Strings(xp.arange(0, len(data) + 1, width, dtype=np.int64), data)))


def mixed(backend: Backend, numbers: Column, salt: int) -> Column:
    """A random uint64 for each integer, which depends on it and the salt alone."""
    return Column(keys.xxh64(backend, keys.xxh64(backend, numbers.array) + np.uint64(salt % 2**64)))


def shifted_in_ranges(backend: Backend, numbers: Column, starts: Sequence[int], shifts: Sequence[int]) -> Column:
    """Each number plus the shift of the last start that is not above it."""
    ranges = ranks(backend, numbers, np.array(starts[1:], np.int64)).array
    return Column(numbers.array + backend.to_device(np.array(shifts, np.int64)).take(ranges))


@keeps_values
def elements(backend: Backend, x: Column) -> Column:
    """A list column's elements, end to end, as rows."""
    return Column(x.values, x.valid)


def in_lists(backend: Backend, like: Column, values: Column) -> Column:
    """The inverse of `elements`."""
    assert like.lists is not None
    return Column(values.values, values.valid, Lists(like.lists.offsets, like.lists.valid))


def for_elements(backend: Backend, x: Column, like: Column) -> Column:
    """Each row's value for each element of its list."""
    assert like.lists is not None
    return in_lists(
        backend, like, columns.take(backend, x, backend.runs(like.lists.offsets, backend.xp.arange(len(x.values)), 0))
    )
