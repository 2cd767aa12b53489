"""The GPU backend. Each thread works on its own CUDA stream, so that reading, computing and writing overlap."""

import os
import socket
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cupy as cp
import pyarrow as pa
import pylibcudf as plc
import rmm
from rmm.allocators.cupy import rmm_cupy_allocator

from etlcli.backends import arrow_parquet, compiling, host
from etlcli.backends.base import Backend, Capacity
from etlcli.backends.column import Array, Batch, Column, Strings
from etlcli.backends.files import Encoding, Piece, windows
from etlcli.backends.gpu import cudf_parquet, kernels
from etlcli.backends.gpu.cudf_columns import STREAM, from_cudf, from_cudf_series, to_cudf, to_cudf_frame

_CONTEXT_BYTES = 800 << 20
"""What CUDA itself and the loaded kernels take."""
_LARGE_ROW_GROUP = 1 << 20


class GpuBackend(Backend):
    name = "gpu"
    xp = cp
    kernels = kernels
    encodes_cheaply = True

    def __init__(self) -> None:
        cp.cuda.runtime.free(0)  # Fails now, not in a task, if there is no device.
        self._device = cp.cuda.Device().id  # A trainer chooses its GPU in one thread, and others start on the first.
        os.environ.setdefault("KVIKIO_NTHREADS", str(min(8, host.cores())))
        warnings.filterwarnings("ignore", ".*Grid size .* low occupancy")  # Small inputs are not a fault.
        if not any(Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser().glob("*.cubin")):
            compiling.announce()
        self._free_at_start: int = cp.cuda.runtime.memGetInfo()[0]  # The pool keeps what it takes.
        # One pool for cuDF and CuPy, so that neither hoards memory that the other needs.
        self._pool = rmm.mr.CudaAsyncMemoryResource()
        rmm.mr.set_current_device_resource(self._pool)
        cp.cuda.set_allocator(rmm_cupy_allocator)

    def capacity(self, memory_limit: int | None) -> Capacity:
        free = self._free_at_start
        allocator: Any = self._pool
        if memory_limit is not None:
            free = min(free, memory_limit - _CONTEXT_BYTES)
            allocator = rmm.mr.LimitingResourceAdaptor(self._pool, max(free, 0))
        rmm.mr.set_current_device_resource(allocator)
        identity = f"{socket.gethostname()} {cp.cuda.Device().pci_bus_id}"
        return Capacity(
            min(8, host.cores()), 640 << 20, 1 << 25, 2, 128 << 20, 2, free, identity, remembered_batches=32
        )

    @contextmanager
    def task_scope(self) -> Iterator[None]:
        with cp.cuda.Device(self._device), cp.cuda.Stream.ptds as stream:
            try:
                yield
            finally:
                stream.synchronize()

    def finished(self) -> int:
        cp.cuda.Stream.ptds.synchronize()
        return self._free_at_start - cp.cuda.runtime.memGetInfo()[0]

    def to_device(self, array: Array) -> Array:
        return cp.asarray(array)

    def to_host(self, array: Array) -> Array:
        return cp.asnumpy(array)

    def lent(self, arrays: Sequence[Array]) -> list[Array]:
        loan = _Loan([array.copy() for array in arrays], self._device)  # Views may not be aligned as a framework needs.
        memory = (cp.cuda.UnownedMemory(x.data.ptr, x.nbytes, loan, self._device) for x in loan.arrays)
        return [
            cp.ndarray(x.shape, x.dtype, cp.cuda.MemoryPointer(held, 0))
            for x, held in zip(loan.arrays, memory, strict=True)
        ]

    def to_frame(self, batch: Batch, schema: pa.Schema) -> Any:
        return to_cudf_frame(batch, schema)

    def from_series(self, series: Any, dtype: pa.DataType) -> Column:
        if (column := from_cudf_series(series, dtype)) is not None:
            return column
        return super().from_series(series.to_arrow() if hasattr(series, "to_arrow") else cp.asnumpy(series), dtype)

    def rank_strings(self, strings: Strings, counts: Array) -> Array:
        table = plc.Table([to_cudf(Column(-counts), pa.int64()), to_cudf(Column(strings), pa.string())])
        order = plc.sorting.sorted_order(
            table, [plc.types.Order.ASCENDING] * 2, [plc.types.NullOrder.AFTER] * 2, STREAM
        )
        return from_cudf(order, pa.int32()).array

    def read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str] = ()
    ) -> Iterator[Batch]:
        largest = max((piece.file.row_groups[i] for piece in pieces for i in piece.row_groups()), default=0)
        if largest > max(4 * batch_rows, _LARGE_ROW_GROUP):
            # cuDF would load all of such a row group for each batch of it. Arrow streams its pages.
            yield from map(self.from_record_batch, arrow_parquet.read(pieces, schema, batch_rows))
            return
        for window in windows(pieces, batch_rows):
            rows = sum(piece.rows for piece in window)
            columns = cudf_parquet.read(window, schema)
            if rest := [field for field in schema if field.name not in columns]:
                whole = pa.concat_batches(list(arrow_parquet.read(window, pa.schema(rest), rows)))
                columns |= self.from_record_batch(whole).columns
            yield Batch(rows, columns)

    def write(self, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding) -> None:
        def uploaded(batch: Batch) -> Batch:
            columns = {name: x if isinstance(x, Column) else self.from_arrow(x) for name, x in batch.columns.items()}
            return Batch(batch.rows, columns)

        if not (
            cudf_parquet.can_write(schema, encoding)
            and cudf_parquet.write(path, schema, map(uploaded, batches), encoding)
        ):
            super().write(path, schema, batches, encoding)


class _Loan:
    """A framework lets go of a tensor once its kernels are queued, on streams that the pool knows nothing of."""

    def __init__(self, arrays: list[Array], device: int) -> None:
        self.arrays = arrays
        weakref.finalize(self, _release, arrays, device).atexit = False


def _release(arrays: list[Array], device: int) -> None:
    cp.cuda.Device(device).synchronize()
    arrays.clear()
