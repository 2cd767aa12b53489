"""Functions of list columns."""

from collections.abc import Callable, Sequence

import numpy as np
from numba.extending import register_jitable

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists
from etlcli.backends.segments import Segments
from etlcli.expr.analysis import keeps_values, leaves_codes

_WORTH_SLICING_FIRST = 8


def _shape(backend: Backend, x: Column) -> tuple[Array, Array, Array | None]:
    """Starts, lengths, and which lists are present."""
    assert x.lists is not None
    offsets = x.lists.offsets.astype(np.int64)
    return offsets[:-1], backend.xp.diff(offsets), x.lists.valid


@leaves_codes
def length(backend: Backend, x: Column) -> Column:
    return Column(*_shape(backend, x)[1:])


def element_at(backend: Backend, x: Column, index: Column | int) -> Column:
    """From 1, or from -1 for the last. Missing past either end."""
    starts, lengths, valid = _shape(backend, x)
    nth, given = (index.array, index.valid) if isinstance(index, Column) else (index, None)
    at = nth - 1 + (lengths + 1) * (nth < 0)
    present = columns.all_of((at >= 0) & (at < lengths), valid, given)
    return columns.take(backend, Column(x.values, x.valid), starts + at, present)


def python_slice(backend: Backend, lengths: Array, start: Array | int, end: Array | int | None) -> tuple[Array, Array]:
    """The start and length of `[start:end]` in each sequence."""
    xp = backend.xp

    def place(index: Array | int) -> Array:
        return xp.minimum(xp.maximum(index + lengths * (index < 0), 0), lengths)

    first = place(start)
    return first, xp.maximum((lengths if end is None else place(end)) - first, 0)


@keeps_values
@leaves_codes
def sliced(backend: Backend, x: Column, start: int, end: int | None) -> Column:
    starts, lengths, valid = _shape(backend, x)
    skipped, kept = python_slice(backend, lengths, start, end)
    return columns.lists_of(backend, x, starts + skipped, kept, valid)


def padded(
    backend: Backend, x: Column, start: int, end: int | None, width: int, filler: float | str, left: bool
) -> Column:
    """The slice, filled up to `width`. A missing list is all padding."""
    xp = backend.xp
    starts, lengths, _ = _shape(backend, x)
    skipped, kept = python_slice(backend, lengths, start, end)
    offsets = columns.offsets_for(backend, xp.full(len(kept), width, np.int64))
    if len(x.values) > _WORTH_SLICING_FIRST * width * len(kept):  # Adding the filler copies every element.
        return padded(backend, sliced(backend, x, start, end), 0, None, width, filler, left)
    pad = columns.text(backend, filler) if isinstance(filler, str) else xp.full(1, filler, x.array.dtype)
    choices = columns.concatenate(backend, [Column(pad), Column(x.values, x.valid)])
    rows = xp.zeros(len(kept) * width, np.int64)
    backend.kernels.each(_place, len(kept), rows, starts + skipped + 1, kept, width, int(left))
    taken = columns.take(backend, choices, rows)
    return Column(taken.values, taken.valid, Lists(offsets))


@register_jitable
def _place(i: int, rows: Array, starts: Array, lengths: Array, width: int, left: int) -> None:
    at = i * width + left * (width - lengths[i])
    for j in range(lengths[i]):
        rows[np.uint64(at + j)] = starts[i] + j


def reverse(backend: Backend, x: Column) -> Column:
    starts, lengths, valid = _shape(backend, x)
    return columns.lists_of(backend, x, starts + lengths - 1, lengths, valid, step=-1)


def filtered(backend: Backend, x: Column, keep: Column) -> Column:
    """`keep` has a row for each element."""
    assert x.lists is not None
    kept = columns.all_of(keep.array, keep.valid)
    taken = columns.take(backend, Column(x.values, x.valid), backend.xp.flatnonzero(kept))
    return Column(taken.values, taken.valid, Lists(columns.offsets_for(backend, kept)[x.lists.offsets], x.lists.valid))


def reduced(backend: Backend, x: Column, aggregate: Callable[..., Column], *arguments: object) -> Column:
    """An aggregate of each list's elements."""
    assert x.lists is not None
    result = aggregate(Segments.of_lists(backend, x.lists.offsets), Column(x.values, x.valid), *arguments)
    if result.lists is not None:
        return Column(result.values, result.valid, Lists(result.lists.offsets, x.lists.valid))
    return Column(result.values, columns.all_of(result.valid, x.lists.valid))


def similarity(
    backend: Backend, table: Sequence[Column], position: Column, features: Column, weights: Column
) -> Column:
    """Dot products with the table's sparse vectors. A vector is a list of rising features and one of their weights."""
    assert features.lists is not None and table[0].lists is not None
    products = backend.xp.zeros(len(position.array), np.float64)
    own, stored = (
        (features.lists.offsets, features.array, weights.array),
        (table[0].lists.offsets, table[0].array, table[1].array),
    )
    backend.kernels.each(_dot, len(products), products, position.array, *own, *stored)
    return Column(products)


@register_jitable
def _dot(
    i: int,
    products: Array,
    rows: Array,
    a_offsets: Array,
    a: Array,
    a_weights: Array,
    b_offsets: Array,
    b: Array,
    b_weights: Array,
) -> None:
    if rows[i] < 0:
        return
    j, k, total = np.int64(a_offsets[i]), np.int64(b_offsets[rows[i]]), 0.0
    while j < a_offsets[i + 1] and k < b_offsets[rows[i] + 1]:
        x, y = a[np.uint64(j)], b[np.uint64(k)]
        total += a_weights[np.uint64(j)] * b_weights[np.uint64(k)] if x == y else 0.0
        j, k = j + (x <= y), k + (y <= x)
    products[i] = total


def owners(backend: Backend, x: Column) -> Column:
    """The row of each element."""
    assert x.lists is not None
    return Column(backend.runs(x.lists.offsets, backend.xp.arange(columns.row_count(x)), 0))


def or_one(backend: Backend, x: Column, filler: int) -> Column:
    """An empty or missing list becomes one of the filler alone."""
    starts, lengths, _ = _shape(backend, x)
    choices = Column(backend.xp.concatenate([x.array, backend.xp.full(1, filler, x.array.dtype)]))
    return columns.lists_of(
        backend, choices, backend.xp.where(lengths > 0, starts, len(x.array)), backend.xp.maximum(lengths, 1)
    )
