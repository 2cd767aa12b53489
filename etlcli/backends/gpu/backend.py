"""The GPU backend. Each thread works on its own CUDA stream, so that reading, computing and writing overlap."""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cupy as cp
import pyarrow as pa
import pylibcudf as plc
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator

from etlcli.backends import arrow_parquet, host
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column, Strings
from etlcli.backends.files import Piece, windows
from etlcli.backends.gpu import cudf_parquet, kernels
from etlcli.backends.gpu.cudf_columns import STREAM, from_cudf, to_cudf


class GpuBackend(Backend):
    name = "gpu"
    xp = cp
    kernels = kernels
    most_batch_rows = 1 << 25
    fit_tasks_per_worker = 2

    def __init__(self) -> None:
        cp.cuda.runtime.free(0)  # Fails now, not in a task, if there is no device.
        os.environ.setdefault("KVIKIO_NTHREADS", str(min(8, host.cores())))
        warnings.filterwarnings("ignore", ".*Grid size .* low occupancy")  # Small inputs are not a fault.
        # One pool for cuDF and CuPy, so that neither hoards memory that the other needs.
        rmm.mr.set_current_device_resource(rmm.mr.CudaAsyncMemoryResource())
        cp.cuda.set_allocator(rmm_cupy_allocator)
        self._memory: int = cp.cuda.runtime.memGetInfo()[0]

    def default_workers(self) -> int:
        return min(8, host.cores())

    def free_memory(self) -> int:
        return self._memory

    def batch_bytes(self, workers: int) -> int:
        return min(640 << 20, self._memory // (12 * workers))

    @contextmanager
    def task_scope(self) -> Iterator[None]:
        with cp.cuda.Stream.ptds as stream:
            try:
                yield
            finally:
                stream.synchronize()

    def to_device(self, array: Array) -> Array:
        return cp.asarray(array)

    def to_host(self, array: Array) -> Array:
        return cp.asnumpy(array)

    def rank_words(self, words: Array, counts: Array) -> tuple[Array, Array]:
        # Two stable radix sorts beat one sort that compares both columns.
        order = _sorted_order([to_cudf(Column(words), pa.int64())])
        order = order[_sorted_order([to_cudf(Column(-counts[order]), pa.int64())])]
        return words[order], counts[order]

    def rank_strings(self, strings: Strings, counts: Array) -> Array:
        return _sorted_order([to_cudf(Column(-counts), pa.int64()), to_cudf(Column(strings), pa.string())])

    def read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str] = ()
    ) -> Iterator[Batch]:
        for window in windows(pieces, batch_rows):
            rows = sum(piece.rows for piece in window)
            columns = cudf_parquet.read(window, schema)
            if rest := [field for field in schema if field.name not in columns]:
                whole = pa.concat_batches(list(arrow_parquet.read(window, pa.schema(rest), rows)))
                columns |= {field.name: self.from_arrow(whole[field.name]) for field in rest}
            yield Batch(rows, columns)

    def write(self, path: Path, schema: pa.Schema, batches: Iterable[Batch]) -> None:
        if not (all(map(cudf_parquet.is_writable, schema.types)) and cudf_parquet.write(path, schema, batches)):
            super().write(path, schema, batches)


def _sorted_order(columns: list[plc.Column]) -> Array:
    ascending, nulls = [plc.types.Order.ASCENDING] * len(columns), [plc.types.NullOrder.AFTER] * len(columns)
    order = plc.sorting.stable_sorted_order(plc.Table(columns), ascending, nulls, STREAM)
    return from_cudf(order, pa.int32()).array
