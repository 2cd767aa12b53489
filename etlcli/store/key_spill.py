"""Spilling keys, each with one number: a count, an id or its place in the input."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa

from etlcli.backends import keys
from etlcli.backends.column import Array, Column, Strings
from etlcli.store.spill import SpillReader, SpillWriter, grouped, spilling
from etlcli.store.workspace import Workspace


def table_bytes_for(count: int, text_bytes: int = 0) -> int:
    """The most memory that counting, ranking or indexing this many keys takes, copies while growing included."""
    return 80 * count + 4 * text_bytes


def text_bytes_of(values: Array | Strings) -> int:
    return len(values.data) if isinstance(values, Strings) else 0


class KeyWriter:
    """A file for each type of key. All the keys of one shard must have one type."""

    def __init__(self, workspace: Workspace, stack: ExitStack) -> None:
        self._workspace, self._stack = workspace, stack
        self._writers: dict[pa.DataType, SpillWriter] = {}

    @property
    def paths(self) -> list[str]:
        return [path for writer in self._writers.values() for path in writer.paths]

    def add(self, values: Array | Strings, numbers: Array, shards: range | Array) -> None:
        """`shards` is each key's shard, or the shards to spread them over by hash."""
        backend = self._workspace.backend
        if (dtype := _arrow_type(values)) not in self._writers:
            self._writers[dtype] = self._stack.enter_context(spilling(self._workspace))
        writer = self._writers[dtype]
        step = max(self._workspace.batch_bytes // (24 + text_bytes_of(values) // max(len(values), 1)), 1)
        for start in range(0, len(values), step):
            end = min(start + step, len(values))
            part = keys.between(values, start, end)
            if isinstance(shards, range):
                hashes = keys.salted_hash(backend, part, self._workspace.salt)
                chosen = (hashes % np.uint64(len(shards))).astype(np.int32) + shards.start
            else:
                chosen = shards[start:end]
            columns = [part, numbers[start:end]]
            if 4 * len(part) < step:
                writer.add(self._on_host(columns), backend.to_host(chosen))
            else:  # Worth sorting by itself, and on the device.
                groups = grouped(backend.xp, chosen)
                ordered = columns if groups.order is None else [keys.take(backend, x, groups.order) for x in columns]
                writer.add_grouped(self._on_host(ordered), groups)

    def _on_host(self, columns: list[Array | Strings]) -> pa.RecordBatch:
        arrays = [self._workspace.backend.to_arrow(Column(x), _arrow_type(x)) for x in columns]
        return pa.RecordBatch.from_arrays(arrays, ["key", "number"])


@contextmanager
def spilling_keys(workspace: Workspace) -> Iterator[KeyWriter]:
    with ExitStack() as stack:
        yield KeyWriter(workspace, stack)


def _arrow_type(values: Array | Strings) -> pa.DataType:
    return pa.binary() if isinstance(values, Strings) else pa.from_numpy_dtype(values.dtype)


def read_keys(workspace: Workspace, reader: SpillReader, shards: range) -> Iterator[tuple[Array | Strings, Array]]:
    for batch in reader.read(shards, workspace.batch_bytes // 2):
        values, numbers = map(workspace.backend.from_arrow, batch.columns)
        yield values.values, numbers.values


def read_all_keys(workspace: Workspace, reader: SpillReader, shard: int) -> tuple[Array | Strings, Array]:
    """The shard must have rows."""
    values, numbers = zip(*read_keys(workspace, reader, range(shard, shard + 1)), strict=True)
    return keys.concatenate(workspace.backend, list(values)), workspace.backend.xp.concatenate(numbers)
