"""What a device provides. Everything above is array code over `xp`, written once."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import arrow_parquet
from etlcli.backends.arrow import from_arrow, from_pandas, to_arrow, to_pandas
from etlcli.backends.column import Array, Batch, Column, Lists, Strings
from etlcli.backends.files import Encoding, Piece
from etlcli.backends.formula import Formula
from etlcli.backends.kernels import Kernels


class Capacity(NamedTuple):
    threads: int  # that keep the device busy
    batch_bytes: int  # the size of batch that runs fastest
    batch_rows: int  # where narrow batches stop, before their columns outgrow the cache
    fit_tasks_per_thread: int
    least_task_bytes: int = 0  # below which a task's fixed costs outweigh its work
    grouping_threads: int | None = None  # where more only get in each other's way, having no files to wait for
    memory: int | None = None  # free on the device, if that is not the host's
    identity: str = ""  # equal for processes that share that memory
    remembered_batches: int = 7  # the most input to keep for a later pass, so that large inputs do not take more


class Backend(ABC):
    name: str
    xp: Any
    """The array namespace: NumPy or CuPy."""
    kernels: Kernels
    encodes_cheaply = False
    """Whether writing a file's bytes takes longer than building dictionaries for them."""
    has_codes = False
    """Whether its text may be `Coded`."""

    @abstractmethod
    def capacity(self, memory_limit: int | None) -> Capacity:
        """What the device offers now. `memory_limit` is for the device's own memory, if it has any."""

    def task_scope(self) -> AbstractContextManager[None]:
        """Surrounds each task. Arrays made inside are complete, and usable by other tasks, once it ends."""
        return nullcontext()

    def finished(self) -> int:
        """Waits for this thread's work. Returns the bytes in use on the device, if it has its own memory."""
        return 0

    @abstractmethod
    def to_device(self, array: Array) -> Array: ...

    @abstractmethod
    def to_host(self, array: Array) -> Array: ...

    @abstractmethod
    def rank_strings(self, strings: Strings, counts: Array) -> Array:
        """The order of falling count and then rising bytes."""

    def empty(self, count: int, dtype: np.dtype) -> Array:
        """For large arrays that come and go."""
        return self.xp.empty(count, dtype)

    def lent(self, arrays: Sequence[Array]) -> list[Array]:
        """For another library to keep, and to write to, for as long as it likes."""
        return [np.require(array, requirements=["C", "W"]) for array in arrays]

    def computed(self, formula: Formula, given: Sequence[Column], stored: np.dtype | None) -> Column | None:
        """As `stored`, if that is given. None if a check fails, or if the device has no loop for these columns."""
        return None

    def present(self, column: Column) -> Array:
        """The numbers that are not missing."""
        return column.array if column.valid is None else column.array[column.valid]

    def fill(self, values: Array, valid: Array, filler: float) -> Array:
        return self.xp.where(valid, values, values.dtype.type(filler))

    def gather(self, values: Array, rows: Array) -> Array:
        """`values[rows]`, where -1 is the last."""
        return values[rows]

    def runs(self, offsets: Array, firsts: Array, step: int) -> Array:
        """int64 that start again at `firsts[i]` at each `offsets[i]`, and rise by `step` in between."""
        places = self.xp.arange(int(offsets[-1]), dtype=np.int64)
        run = self.xp.searchsorted(offsets[1:].astype(np.int64), places, "right")
        return (firsts.astype(np.int64) - step * offsets[:-1])[run] + step * places

    @abstractmethod
    def read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str] = ()
    ) -> Iterator[Batch]:
        """The pieces' rows in order, as `schema`'s types, at most `batch_rows` at a time.

        The `codable` columns may come as `Coded`.
        """

    def write(self, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding) -> None:
        """Any column may be an Arrow array."""
        given = arrow_parquet.as_written(schema)
        arrow_parquet.write(path, schema, (self.to_record_batch(batch, given) for batch in batches), encoding)

    def to_frame(self, batch: Batch, schema: pa.Schema) -> Any:
        """As a user's function takes it: pandas here, and cuDF on a GPU."""
        return to_pandas(pa.Table.from_batches([self.to_record_batch(batch, schema)]))

    def from_series(self, series: Any, dtype: pa.DataType) -> Column:
        """What such a function returns. Raises ArrowException if the type would change a value."""
        return self.from_arrow(from_pandas(series).cast(dtype))

    def from_record_batch(self, batch: pa.RecordBatch) -> Batch:
        return Batch(len(batch), dict(zip(batch.schema.names, map(self.from_arrow, batch.columns), strict=True)))

    def to_record_batch(self, batch: Batch, schema: pa.Schema) -> pa.RecordBatch:
        arrays = [self.to_arrow(batch.columns[field.name], field.type) for field in schema]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    def from_arrow(self, array: pa.Array) -> Column | pa.Array:
        computable = dtypes.is_computable(dtypes.canonical(array.type))
        return _moved(from_arrow(array), self.to_device) if computable else array

    def to_arrow(self, column: Column | pa.Array, dtype: pa.DataType) -> pa.Array:
        return to_arrow(_moved(column, self.to_host), dtype) if isinstance(column, Column) else column


def _moved(column: Column, move: Any) -> Column:
    def mask(valid: Array | None) -> Array | None:
        return None if valid is None else move(valid)

    values, lists = column.values, column.lists
    return Column(
        Strings(move(values.offsets), move(values.data)) if isinstance(values, Strings) else move(values),
        mask(column.valid),
        lists and Lists(move(lists.offsets), mask(lists.valid)),
    )
