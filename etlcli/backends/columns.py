"""Array code over whole columns, with their missing values and lists."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import and_
from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.arrow import from_numpy
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Coded, Column, Lists, Strings
from etlcli.errors import EtlError


def row_count(column: Column) -> int:
    if not isinstance(column, Column):
        return len(column)
    return len(column.values) if column.lists is None else len(column.lists.offsets) - 1


def size_of(columns: Iterable[Column]) -> int:
    """In bytes."""

    def size(column: Column) -> int:
        values = column.values.codes if isinstance(column.values, Coded) else column.values
        own = values.offsets.nbytes + values.data.nbytes if isinstance(values, Strings) else values.nbytes
        return own + (0 if column.lists is None else column.lists.offsets.nbytes)

    return sum(size(column) if isinstance(column, Column) else column.nbytes for column in columns)


def is_coded(column: Column) -> bool:
    return isinstance(column, Column) and isinstance(column.values, Coded)


def row_mask(column: Column) -> Array | None:
    """Which rows are not missing: for lists, the lists themselves."""
    return column.valid if column.lists is None else column.lists.valid


def all_of(*masks: Array | None) -> Array:
    """None if they all are, which stands for all true."""
    given = [mask for mask in masks if mask is not None]
    return reduce(and_, given) if given else None


def for_kernel(backend: Backend, mask: Array | None) -> Array:
    return backend.xp.empty(0, bool) if mask is None else mask


def spelt_out(backend: Backend, mask: Array | None, length: int) -> Array:
    return backend.xp.ones(length, bool) if mask is None else mask


def offsets_for(backend: Backend, lengths: Array) -> Array:
    """Of lists with these lengths."""
    offsets = backend.xp.zeros(len(lengths) + 1, np.int64)
    backend.xp.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    if int(offsets[-1]) >= 2**31:
        raise EtlError("a batch holds over 2^31 list elements in one column; lower --batch-rows")
    return offsets.astype(np.int32)


def lists_of(
    backend: Backend, elements: Column, starts: Array, lengths: Array, valid: Array | None = None, step: int = 1
) -> Column:
    """Each row is a stretch of the elements."""
    offsets = offsets_for(backend, lengths if valid is None else lengths * valid)
    taken = take(backend, Column(elements.values, elements.valid), backend.runs(offsets, starts, step))
    return Column(taken.values, taken.valid, Lists(offsets, valid))


def take(backend: Backend, column: Column, rows: Array, present: Array | None = None) -> Column:
    """Where `present` is false the result is missing, whatever the row. Codes stay, unless entries outnumber them."""
    if not isinstance(column, Column):
        return column.take(from_numpy(backend.to_host(rows), None if present is None else backend.to_host(present)))
    if present is not None:
        if not row_count(column):
            return missing_like(backend, column, len(rows))
        rows = rows * present
    valid = all_of(None if (mask := row_mask(column)) is None else mask.take(rows), present)
    if column.lists is None and isinstance(coded := column.values, Coded):
        codes = backend.gather(coded.codes, rows)
        taken = Column(Coded(codes if present is None else backend.fill(codes, present, -1), coded.dictionary), valid)
        return taken if len(coded.dictionary) <= len(rows) else decoded(backend, taken)
    if column.lists is None:
        return Column(keys.take(backend, column.values, rows), valid)
    starts = column.lists.offsets[:-1].take(rows)
    return lists_of(backend, column, starts, column.lists.offsets[1:].take(rows) - starts, valid)


def decoded(backend: Backend, column: Column) -> Column:
    """With any codes replaced by their strings."""
    if not (isinstance(column, Column) and isinstance(coded := column.values, Coded)):
        return column
    return replace(take(backend, Column(coded.dictionary), coded.codes, column.valid), lists=column.lists)


def between(column: Column, start: int, end: int) -> Column:
    """Those rows, without copying."""
    if not isinstance(column, Column):
        return column[start:end]
    if start == 0 and end == row_count(column):
        return column
    lists = None
    if column.lists is not None:
        offsets, valid = column.lists.offsets[start : end + 1], column.lists.valid
        lists = Lists(offsets - offsets[0], None if valid is None else valid[start:end])
        start, end = int(offsets[0]), int(offsets[-1])
    return Column(
        keys.between(column.values, start, end), None if column.valid is None else column.valid[start:end], lists
    )


def concatenate(backend: Backend, parts: Sequence[Column]) -> Column:
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Column):
        return pa.concat_arrays(parts)
    xp = backend.xp

    def joined(masks: list[Array | None], lengths: Iterable[int]) -> Array | None:
        if all(mask is None for mask in masks):
            return None
        return xp.concatenate([spelt_out(backend, *each) for each in zip(masks, lengths, strict=True)])

    lists = None
    if shapes := [part.lists for part in parts if part.lists is not None]:
        offsets = offsets_for(backend, xp.concatenate([xp.diff(shape.offsets) for shape in shapes]))
        lists = Lists(offsets, joined([shape.valid for shape in shapes], map(row_count, parts)))
    valid = joined([part.valid for part in parts], (len(part.values) for part in parts))
    if len(coded := [part.values for part in parts if isinstance(part.values, Coded)]) < len(parts):
        return Column(keys.concatenate(backend, [decoded(backend, part).values for part in parts]), valid, lists)
    firsts = accumulate((len(x.dictionary) for x in coded), initial=0)
    codes = xp.concatenate([x.codes + np.int32(first) for x, first in zip(coded, firsts, strict=False)])
    dictionary = keys.concatenate(backend, [x.dictionary for x in coded])
    return Column(Coded(codes if valid is None else backend.fill(codes, valid, -1), dictionary), valid, lists)


def permuted(backend: Backend, parts: Sequence[Column], order: Array) -> Column:
    """`take` of the parts end to end. `order` is int64, and has each row once."""
    if any(part.is_text or part.valid is not None or part.lists for part in parts):
        return take(backend, concatenate(backend, parts), order)
    whole, taken = (backend.empty(len(order), parts[0].array.dtype) for _ in range(2))
    backend.xp.concatenate([part.array for part in parts], out=whole)
    # NumPy would otherwise write to a copy first, in case a row were out of range.
    return Column(whole.take(order, out=taken, **({"mode": "wrap"} if backend.xp is np else {})))


def side_by_side(backend: Backend, arrays: Sequence[Array], rows: int, dtype: np.dtype) -> Array:
    """A row-major matrix, from arrays that each have a fixed number of values a row."""
    total = sum(widths := [len(array) // rows for array in arrays])
    # Copying whole columns and turning the result beats writing each with a stride. The padding keeps the columns from
    # sharing cache sets, as they would a power of two apart.
    turned = backend.empty(total * (rows + 16), dtype).reshape(total, rows + 16)[:, :rows]
    for array, end, width in zip(arrays, accumulate(widths), widths, strict=True):
        turned[end - width : end] = array.reshape(rows, width).T
    matrix = backend.empty(total * rows, dtype).reshape(rows, total)
    matrix[:] = turned.T
    return matrix


def missing_like(backend: Backend, column: Column, rows: int) -> Column:
    return all_missing(backend, layout_of(column), rows)


def all_missing(backend: Backend, dtype: pa.DataType, rows: int) -> Column:
    xp = backend.xp
    if pa.types.is_list(dtype):
        elements = all_missing(backend, dtype.value_type, 0)
        return Column(elements.values, None, Lists(xp.zeros(rows + 1, np.int32), xp.zeros(rows, bool)))
    if dtypes.is_text(dtype):
        return Column(Strings(xp.zeros(rows + 1, np.int64), xp.empty(0, np.uint8)), xp.zeros(rows, bool))
    return Column(xp.zeros(rows, dtypes.storage(dtype)), xp.zeros(rows, bool))


def layout_of(column: Column) -> pa.DataType:
    """An Arrow type that holds the column as it is, whatever its values stand for."""
    element = pa.binary() if column.is_text else pa.from_numpy_dtype(column.array.dtype)
    return element if column.lists is None else pa.list_(element)


def text(backend: Backend, *texts: str | bytes) -> Strings:
    encoded = [item.encode() if isinstance(item, str) else item for item in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return Strings(backend.to_device(offsets), backend.to_device(np.frombuffer(b"".join(encoded), np.uint8)))


def shown(backend: Backend, column: Column, at: int) -> Any:
    """One value or element, for a message."""
    if column.valid is not None and not column.valid[at]:
        return "null"
    if not column.is_text:
        return column.array[at].item()
    one = keys.take(backend, column.values, backend.xp.full(1, at, np.int64))
    return repr(backend.to_host(one.data[:80]).tobytes().decode(errors="replace"))
