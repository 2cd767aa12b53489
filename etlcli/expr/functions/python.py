"""Runs a user's Python function on a batch, as pandas or cuDF objects."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Batch, Column
from etlcli.errors import EtlError
from etlcli.expr.evaluate import nan_as_missing


def _frame(backend: Backend, schema: pa.Schema, inputs: tuple[Column, ...]) -> Any:
    return backend.to_frame(Batch(columns.row_count(inputs[0]), dict(zip(schema.names, inputs, strict=True))), schema)


def mapped(
    backend: Backend, function: Callable[[Any], Any], schema: pa.Schema, dtype: pa.DataType, *inputs: Column
) -> Column:
    """The function takes the frame, and returns a column."""
    if not (rows := columns.row_count(inputs[0])):
        return columns.all_missing(backend, dtype, 0)
    result = function(_frame(backend, schema, inputs))
    if len(result) != rows:
        raise EtlError(f'a function of "{schema.names[0]}" returned {len(result):,} rows for {rows:,}; use Filter')
    try:
        return nan_as_missing(backend, backend.from_series(result, dtype))
    except pa.ArrowException as error:
        raise EtlError(f'a function of "{schema.names[0]}" should return {dtype}, but {error}; set its dtype') from None


def kept_rows(backend: Backend, function: Callable[[Any], Any], schema: pa.Schema, *inputs: Column) -> Column:
    def mask(frame: Any) -> Any:
        result = function(frame)
        return frame.index.to_series().isin(result.index) if hasattr(result, "columns") else result

    return mapped(backend, mask, schema, pa.bool_(), *inputs)
