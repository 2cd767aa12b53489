"""Columns to and from cuDF, on the device and without copying the values."""

from typing import Any

import cupy as cp
import numpy as np
import pyarrow as pa
import pylibcudf as plc
from rmm.pylibrmm.stream import PER_THREAD_DEFAULT_STREAM

from etlcli import dtypes
from etlcli.backends.column import Array, Batch, Column, Lists, Strings

STREAM = PER_THREAD_DEFAULT_STREAM


def cudf_type(dtype: pa.DataType) -> plc.DataType:
    if pa.types.is_timestamp(dtype):
        dtype = pa.timestamp(dtype.unit)  # cuDF has no time zones.
    return plc.DataType(plc.TypeId.STRING) if dtypes.is_text(dtype) else plc.DataType.from_arrow(dtype)


def has_type(column: plc.Column, dtype: pa.DataType) -> bool:
    if pa.types.is_list(dtype):
        return column.type().id() == plc.TypeId.LIST and has_type(column.child(1), dtype.value_type)
    return column.type() == cudf_type(dtype)


def from_cudf(column: plc.Column, dtype: pa.DataType) -> Column:
    """`column` must be whole, as the reader returns it, and not a slice."""
    rows, valid = column.size(), None
    if column.null_count() and (mask := column.null_mask()) is not None:
        valid = _view(plc.transform.mask_to_bools(mask.ptr, 0, rows, STREAM), np.dtype(bool), rows)
    if pa.types.is_list(dtype):
        elements = from_cudf(column.child(1), dtype.value_type)
        return Column(elements.values, elements.valid, Lists(_offsets(column), valid))
    if dtypes.is_text(dtype):
        data = column.data()
        characters = _view(column, np.dtype("uint8"), 0 if data is None else data.size)
        return Column(Strings(_offsets(column).astype(np.int64, copy=False), characters), valid)
    return Column(_view(column, dtypes.storage(dtype), rows), valid)


def to_cudf(column: Column, dtype: pa.DataType) -> plc.Column:
    values = column.values
    if column.lists is not None:
        offsets = column.lists.offsets
        elements = to_cudf(Column(values, column.valid), dtype.value_type)
        children = [to_cudf(Column(offsets), pa.int32()), elements]
        return _assembled(plc.DataType(plc.TypeId.LIST), len(offsets) - 1, None, column.lists.valid, children)
    if isinstance(values, Strings):
        width = pa.int32() if len(values.data) < 2**31 else pa.int64()
        children = [to_cudf(Column(values.offsets.astype(dtypes.storage(width), copy=False)), width)]
        return _assembled(cudf_type(dtype), len(values), values.data, column.valid, children)
    return _assembled(cudf_type(dtype), len(values), values, column.valid, [])


def to_cudf_frame(batch: Batch, schema: pa.Schema) -> Any:
    import cudf

    def series(column: Column | pa.Array, dtype: pa.DataType) -> Any:
        if not isinstance(column, Column):
            return cudf.Series.from_arrow(column)
        if pa.types.is_null(dtypes.element(dtype)):  # cuDF has no such type.
            dtype = dtypes.with_element(dtype, pa.int8())
        own = to_cudf(column, dtype).copy(STREAM)  # The frame's user may write to it, and works on another stream.
        STREAM.synchronize()
        plain = cudf.Series.from_pylibcudf(own)
        return plain.dt.tz_localize("UTC").dt.tz_convert(dtype.tz) if getattr(dtype, "tz", None) else plain

    return cudf.DataFrame({field.name: series(batch.columns[field.name], field.type) for field in schema})


def from_cudf_series(series: Any, dtype: pa.DataType) -> Column | None:
    """None unless it is a cuDF series of that type."""
    if (
        not hasattr(series, "to_pylibcudf")
        or not dtypes.is_computable(dtype)
        or pa.types.is_null(dtypes.element(dtype))
    ):
        return None
    if series.dtype.name == "category" or not has_type(column := series.to_pylibcudf()[0], dtype):
        return None
    cp.cuda.Stream.null.synchronize()
    return from_cudf(column.copy(STREAM), dtype)  # A copy is never a slice.


def _assembled(
    dtype: plc.DataType, rows: int, data: Array | None, valid: Array | None, children: list[plc.Column]
) -> plc.Column:
    mask, missing = None, 0
    if valid is not None and rows:
        mask, missing = plc.transform.bools_to_mask(to_cudf(Column(valid), pa.bool_()), STREAM)
    return plc.Column(dtype, rows, None if data is None else plc.gpumemoryview(data), mask, missing, 0, children)


def _offsets(column: plc.Column) -> Array:
    if not column.size():
        return cp.zeros(1, np.int32)
    offsets = column.child(0)
    return _view(offsets, np.dtype("int64" if offsets.type().id() == plc.TypeId.INT64 else "int32"), offsets.size())


def _view(column: plc.Column, dtype: np.dtype, count: int) -> Array:
    data: Any = column.data()
    if not count:
        return cp.empty(0, dtype)
    memory = cp.cuda.UnownedMemory(data.ptr, data.size, data, cp.cuda.runtime.getDevice())
    return cp.ndarray(count, dtype, cp.cuda.MemoryPointer(memory, 0))
