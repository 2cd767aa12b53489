"""What a device provides. Everything above is array code over `xp`, written once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import arrow_parquet
from etlcli.backends.arrow import from_arrow, to_arrow
from etlcli.backends.column import Array, Batch, Column, Lists, Strings
from etlcli.backends.files import Piece


class Keys(NamedTuple):
    """Keys as kernels take them: a word each, and bytes for those too long to fit in it (see `rows.py`)."""

    words: Array  # int64
    offsets: Array  # int64; empty when no key is long
    data: Array  # uint8


class Backend(ABC):
    name: str
    xp: Any
    """The array namespace: NumPy or CuPy."""
    kernels: Any
    """The compiled loops over `rows.py`. Each takes the same arguments on every device."""
    most_batch_rows: int
    """Narrow batches stop here, before their columns outgrow the cache."""
    fit_tasks_per_worker: int

    @abstractmethod
    def default_workers(self) -> int: ...

    @abstractmethod
    def free_memory(self) -> int: ...

    @abstractmethod
    def batch_bytes(self, workers: int) -> int:
        """The size of batch that runs fastest here."""

    def task_scope(self) -> AbstractContextManager[None]:
        """Surrounds each task. Arrays made inside are complete, and usable by other tasks, once it ends."""
        return nullcontext()

    @abstractmethod
    def to_host(self, array: Array) -> Array: ...

    @abstractmethod
    def insert(
        self, slots: Array, seed: int, stored: Keys, size: int, counts: Array, keys: Keys, valid: Array, weights: Array
    ) -> tuple[Array, Array]:
        """Give new keys the positions from `size` on, and add to `counts`; `stored` and `slots` have room.

        Returns each row's position (-1 where not valid) and the rows that brought the new keys. Their words are
        stored, their bytes are left to the caller. Empty `valid` and `weights` stand for all true and all 1.
        """

    @abstractmethod
    def rank_words(self, words: Array, counts: Array) -> tuple[Array, Array]:
        """Both arrays, sorted by falling count and then rising word."""

    @abstractmethod
    def rank_strings(self, strings: Strings, counts: Array) -> Array:
        """The order of falling count and then rising bytes."""

    def log1p(self, values: Array) -> Array:
        return self.xp.log1p(values.astype(np.float64, copy=False))

    def fill(self, values: Array, valid: Array, filler: float) -> Array:
        return self.xp.where(valid, values, values.dtype.type(filler))

    def gather(self, values: Array, rows: Array) -> Array:
        """`values[rows]`, where -1 is the last."""
        return values[rows]

    def read(self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int) -> Iterator[Batch]:
        """The pieces' rows in order, as `schema`'s types, at most `batch_rows` at a time."""
        for batch in arrow_parquet.read(pieces, schema, batch_rows):
            yield Batch(len(batch), dict(zip(schema.names, map(self.from_arrow, batch.columns), strict=True)))

    def write(self, path: Path, schema: pa.Schema, batches: Iterable[Batch]) -> None:
        arrays = ([self.to_arrow(batch.columns[field.name], field.type) for field in schema] for batch in batches)
        arrow_parquet.write(path, schema, (pa.RecordBatch.from_arrays(columns, schema=schema) for columns in arrays))

    def from_arrow(self, array: pa.Array) -> Column | pa.Array:
        return _moved(from_arrow(array), self.xp.asarray) if dtypes.is_computable(array.type) else array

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
