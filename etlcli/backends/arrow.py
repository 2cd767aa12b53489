"""Columns to and from Arrow, without copying the values."""

from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.column import Array, Coded, Column, Lists, Strings
from etlcli.errors import EtlError


def from_arrow(array: pa.Array) -> Column:
    dtype, rows, start = array.type, len(array), array.offset
    if pa.types.is_null(dtype):
        return Column(np.zeros(rows, dtypes.storage(dtype)), np.zeros(rows, bool))
    if pa.types.is_dictionary(dtype):
        indices = from_arrow(array.indices)
        codes = indices.array if indices.valid is None else indices.array | (indices.valid.view(np.int8) - 1)
        return Column(Coded(codes, from_arrow(array.dictionary).array), indices.valid)
    buffers = [b"" if buffer is None else buffer for buffer in array.buffers()]
    valid = _unpack(buffers[0], start, rows) if array.null_count else None
    if pa.types.is_boolean(dtype):
        return Column(_unpack(buffers[1], start, rows), valid)
    if pa.types.is_primitive(dtype):
        return Column(_view(buffers[1], dtypes.storage(dtype), start, rows), valid)
    offsets = _view(buffers[1], np.dtype("int32"), start, rows + 1) if rows else np.zeros(1, np.int32)
    if dtypes.is_text(dtype):
        return Column(Strings(offsets.astype(np.int64), np.frombuffer(buffers[2], np.uint8)), valid)
    elements = from_arrow(array.values[int(offsets[0]) : int(offsets[-1])])
    return Column(elements.values, elements.valid, Lists(offsets - offsets[0], valid))


def to_arrow(column: Column, dtype: pa.DataType) -> pa.Array:
    """`column` must be on the host."""
    values = column.values
    if column.lists is not None:
        offsets = column.lists.offsets
        elements = to_arrow(Column(values, column.valid), dtype.value_type)
        buffers = [_pack(column.lists.valid), pa.py_buffer(offsets)]
        return pa.Array.from_buffers(dtype, len(offsets) - 1, buffers, children=[elements])
    if pa.types.is_null(dtype):
        return pa.nulls(len(values))
    if isinstance(values, Coded):
        entries = to_arrow(Column(values.dictionary), dtype.value_type)
        return pa.DictionaryArray.from_arrays(from_numpy(values.codes, column.valid), entries, safe=False)
    if isinstance(values, Strings):
        if dtypes.is_text(dtype) and values.offsets[-1] >= 2**31:
            raise EtlError("a batch holds over 2 GiB of text in one column; lower --batch-rows")
        offsets = values.offsets.astype(np.int32) if dtypes.is_text(dtype) else values.offsets
        data = [pa.py_buffer(offsets), pa.py_buffer(values.data)]
    else:
        data = [_pack(values) if pa.types.is_boolean(dtype) else pa.py_buffer(values)]
    return pa.Array.from_buffers(dtype, len(values), [_pack(column.valid), *data])


def from_numpy(values: Array, valid: Array | None = None) -> pa.Array:
    """`pa.array` would do, but it imports pandas."""
    return to_arrow(Column(values, valid), pa.from_numpy_dtype(values.dtype))


def drained(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """The batches as one. The list is emptied, so that they are not held twice."""
    whole = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
    batches.clear()
    return whole


def to_pandas(table: pa.Table, steady: bool = False) -> Any:
    """Integers with nulls get pandas' nullable types, since floats would merge large ids.

    With `steady` the types follow from the schema alone, and lists keep Arrow's, which Dask would not turn into text.
    """
    import pandas as pd

    frame = table.to_pandas(ignore_metadata=True)
    for field, column in zip(table.schema, table.columns, strict=True):
        if pa.types.is_integer(field.type) and (field.nullable if steady else column.null_count):
            nullable = pd.api.types.pandas_dtype(str(field.type).replace("u", "U").replace("int", "Int"))
            frame[field.name] = column.to_pandas(types_mapper={field.type: nullable}.get)
        elif steady and (frame[field.name].dtype == object or (field.nullable and field.type == pa.bool_())):
            frame[field.name] = column.to_pandas(types_mapper=pd.ArrowDtype)
    return frame


def from_pandas(series: Any) -> pa.Array:
    array = pa.array(series, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _view(buffer: pa.Buffer, dtype: np.dtype, start: int, count: int) -> Array:
    return np.frombuffer(buffer, dtype, count, start * dtype.itemsize if count else 0)


def _unpack(bits: pa.Buffer, start: int, count: int) -> Array:
    skipped = start % 8
    whole = np.unpackbits(np.frombuffer(bits, np.uint8)[start // 8 :], count=skipped + count, bitorder="little")
    return whole[skipped:].view(bool)


def _pack(flags: Array | None) -> pa.Buffer | None:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))
