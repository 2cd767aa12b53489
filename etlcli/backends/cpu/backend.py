"""The CPU backend."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import arrow_parquet, coded, columns, host
from etlcli.backends.arrow import from_arrow, to_arrow
from etlcli.backends.base import Backend, Capacity
from etlcli.backends.column import Array, Batch, Column, Strings
from etlcli.backends.cpu import formulas, kernels
from etlcli.backends.files import Piece
from etlcli.backends.formula import Formula


class CpuBackend(Backend):
    name = "cpu"
    xp = np
    kernels = kernels
    has_codes = True

    def capacity(self, memory_limit: int | None) -> Capacity:
        # Threads take turns at Python's share of the work, which comes with each batch. So many need larger ones.
        scale = min(max(host.cores() // 4, 1), 4)
        return Capacity(host.cores(), batch_bytes=scale * 48 << 20, batch_rows=scale << 18, fit_tasks_per_thread=8)

    def read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str] = ()
    ) -> Iterator[Batch]:
        schema = arrow_parquet.with_codes(schema, codable, pieces, batch_rows)
        return map(self.from_record_batch, arrow_parquet.read(pieces, schema, batch_rows))

    def to_arrow(self, column: Column | pa.Array, dtype: pa.DataType) -> pa.Array:
        if pa.types.is_dictionary(dtypes.element(dtype)):
            return to_arrow(coded.encoded(self, column if isinstance(column, Column) else from_arrow(column)), dtype)
        return to_arrow(columns.decoded(self, column), dtype) if isinstance(column, Column) else column

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def empty(self, count: int, dtype: np.dtype) -> Array:
        # Arrow's pool keeps its pages. The C library returns them, and faulting them in again costs more than a copy.
        return np.frombuffer(pa.allocate_buffer(count * dtype.itemsize), dtype, count)

    def rank_strings(self, strings: Strings, counts: Array) -> Array:
        import pyarrow.compute as pc

        both = {"count": to_arrow(Column(counts), pa.int64()), "key": to_arrow(Column(strings), pa.large_binary())}
        order = pc.sort_indices(pa.record_batch(both), [("count", "descending"), ("key", "ascending")])
        return np.from_dlpack(order).view(np.int64)

    def computed(self, formula: Formula, given: Sequence[Column], stored: np.dtype | None) -> Column | None:
        return formulas.computed(formula, given, stored)

    def present(self, column: Column) -> Array:
        if column.valid is None:
            return column.array
        kept = np.empty_like(column.array)
        return kept[: kernels.keep_valid(kept, column.array, column.valid)]

    def fill(self, values: Array, valid: Array, filler: float) -> Array:
        if values.dtype.kind in "iu" and not filler:
            return values * valid
        filled = np.empty_like(values)
        kernels.fill(filled, values, valid, np.full(1, filler, values.dtype))
        return filled

    def runs(self, offsets: Array, firsts: Array, step: int) -> Array:
        filled = np.empty(offsets[-1], np.int64)
        kernels.fill_runs(filled, offsets.astype(np.int64), firsts.astype(np.int64), step)
        return filled

    def gather(self, values: Array, rows: Array) -> Array:
        if rows.dtype == np.int64:  # NumPy would first convert any other type to this one.
            return values.take(rows)
        taken = np.empty(len(rows), values.dtype)
        kernels.gather(taken, values, rows)
        return taken
