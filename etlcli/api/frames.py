"""Frames in memory: Arrow's, pandas', Polars' and cuDF's. None of those libraries is imported unless it is in use."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa

from etlcli.backends import arrow_parquet, load_backend, structs
from etlcli.backends.arrow import to_pandas
from etlcli.backends.base import Backend
from etlcli.backends.column import Batch
from etlcli.backends.files import HeldRows
from etlcli.errors import EtlError

Library = Literal["pyarrow", "pandas", "polars", "cudf"]

_SAMPLES, _SAMPLE_ROWS, _SAMPLE_COLUMNS = 16, 256, 64


def as_paths(data: Any) -> list[str] | None:
    items = data if isinstance(data, list | tuple) else [data]
    return (
        [os.fspath(item) for item in items] if items and all(isinstance(x, str | os.PathLike) for x in items) else None
    )


def library_of(frame: Any) -> Library:
    for kind in type(frame).__mro__:
        library = kind.__module__.partition(".")[0]
        if library in ("pyarrow", "pandas", "polars", "cudf") and kind.__name__ in (
            "Table",
            "RecordBatch",
            "DataFrame",
        ):
            return library  # type: ignore[return-value]
    raise EtlError(
        f"the data must be paths, or an Arrow, pandas, Polars, cuDF or Dask frame, not {type(frame).__name__}"
    )


def as_arrow(frame: Any) -> pa.Table:
    try:
        if library_of(frame) == "pandas":
            return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()
        if library_of(frame) == "cudf":
            return frame.to_arrow(preserve_index=False).replace_schema_metadata()
    except (pa.ArrowException, ValueError) as error:
        raise EtlError(f"the frame cannot be read: {'; '.join(map(str, error.args))}") from None
    return frame.to_arrow() if library_of(frame) == "polars" else pa.table(frame)


def held(frame: Any, origin: str = "the frame") -> HeldRows:
    rows = _OnGpu(frame, origin) if library_of(frame) == "cudf" else _OnHost(as_arrow(frame), origin)
    schema = rows.on_host(0, 0).schema
    if len(set(schema.names)) < len(schema):
        raise EtlError(f"{origin}: has two columns of one name")
    types = {name: leaf.type for name, leaf in rows.leaves.items()}
    # Any row can be reached at no cost, and partitions end at row groups.
    groups = tuple(min(1 << 18, left) for left in range(len(frame), 0, -(1 << 18)))
    return HeldRows(origin, 0, types, 0, groups, origin, batch=rows.batch, size_of=rows.size_of, content=rows.content)


class _OnHost:
    def __init__(self, frame: Any, origin: str) -> None:
        self._frame, self._origin = frame, origin

    @cached_property
    def leaves(self) -> dict[str, structs.Leaf]:
        return structs.leaves(self.on_host(0, 0).schema)

    def on_host(self, start: int, end: int) -> pa.Table:
        return self._frame[start:end]

    def size_of(self, name: str) -> int:
        return self._frame[self.leaves[name].path[0]].nbytes

    def batch(self, backend: Backend, start: int, end: int, schema: pa.Schema) -> Batch:
        part = self.on_host(start, end)
        arrays = {
            x.name: arrow_parquet.as_type(structs.column_of(part, self.leaves[x.name]), x, self._origin) for x in schema
        }
        return Batch(end - start, {name: backend.from_arrow(array) for name, array in arrays.items()})

    def content(self) -> str:
        rows = len(self._frame)
        digest = hashlib.sha256(str(rows).encode())
        for start in range(0, rows, max(rows // _SAMPLES, _SAMPLE_ROWS)):
            sample = self.on_host(start, start + _SAMPLE_ROWS)
            digest.update(repr([column.to_pylist() for column in sample.columns[:_SAMPLE_COLUMNS]]).encode())
        return digest.hexdigest()[:32]


class _OnGpu(_OnHost):
    def on_host(self, start: int, end: int) -> pa.Table:
        # A slice without rows can lose the types of its lists.
        return as_arrow(self._frame.iloc[start : max(end, start + 1)])[: end - start]

    def size_of(self, name: str) -> int:
        return int(self._frame[self.leaves[name].path[0]].memory_usage(index=False))

    def batch(self, backend: Backend, start: int, end: int, schema: pa.Schema) -> Batch:
        if backend.name != "gpu" or any(len(self.leaves[name].path) > 1 for name in schema.names):
            return super().batch(backend, start, end, schema)
        try:
            return Batch(
                end - start, {x.name: backend.from_series(self._frame[x.name].iloc[start:end], x.type) for x in schema}
            )
        except pa.ArrowException:
            return super().batch(backend, start, end, schema)  # which names the column


def from_batches(
    library: Library, backend: Backend, batches: Sequence[Batch], schema: pa.Schema, steady: bool = False
) -> Any:
    if library == "cudf" and backend.name == "gpu" and batches:
        import cudf

        with backend.task_scope():
            parts = [backend.to_frame(batch, schema) for batch in batches]
        return parts[0] if len(parts) == 1 else cudf.concat(parts, ignore_index=True)
    return from_arrow(
        library, pa.Table.from_batches([backend.to_record_batch(x, schema) for x in batches], schema), steady
    )


def from_arrow(library: Library, table: pa.Table, steady: bool = False) -> Any:
    """With `steady`, pandas' types follow from the schema alone, as the partitions of a Dask frame need."""
    if library == "polars":
        import polars

        return polars.from_arrow(table)
    if library == "cudf":
        load_backend("gpu")
        import cudf

        return cudf.DataFrame.from_arrow(table)
    return to_pandas(table, steady) if library == "pandas" else table


def as_side_table(source: Any, name: str) -> HeldRows:
    if hasattr(source, "tocoo"):  # A SciPy matrix. An entry without a feature makes each of its rows count.
        import numpy as np

        matrix = source.tocoo()
        ids = np.concatenate([matrix.row, np.arange(matrix.shape[0])])
        blanks = np.arange(len(ids)) >= len(matrix.row)
        features, weights = (pa.array(np.pad(x, (0, matrix.shape[0])), mask=blanks) for x in (matrix.col, matrix.data))
        source = pa.table({"id": ids, "feature": features, "weight": weights})
    elif hasattr(source, "to_frame"):
        source = source.to_frame()
    if hasattr(source, "collect") or hasattr(source, "compute"):
        source = source.collect() if hasattr(source, "collect") else source.compute()
    return held(source, f'the table "{name}"')
