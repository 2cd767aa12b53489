"""The one spill primitive: rows go to disk under shard numbers, and come back a few shards at a time.

A file holds Arrow record batches of one shard each, then their schema, an index, and the lengths of those two.
"""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import profiling
from etlcli.backends.arrow import drained, from_numpy
from etlcli.backends.column import Array
from etlcli.store import files
from etlcli.store.workspace import Workspace

MOST_SHARDS_AT_ONCE = 256
"""With more, the pieces of a buffer get so small that handling them costs more than their rows."""

_INDEX = np.dtype([("shard", "<i8"), ("start", "<i8"), ("bytes", "<i8"), ("rows", "<i8")])


class Groups(NamedTuple):
    order: Array | None  # of the rows, by shard; None if they are so already
    shards: list[int]
    starts: list[int]  # of each shard in that order


def grouped(xp: Any, shards: Array) -> Groups:
    lowest = int(shards.min())
    # NumPy sorts 16 bits by radix, ten times as fast as it sorts 64.
    narrow = (shards - lowest).astype(np.min_scalar_type(int(shards.max()) - lowest))
    order = None if (narrow[1:] >= narrow[:-1]).all() else xp.argsort(narrow, kind="stable")
    narrow = narrow if order is None else narrow.take(order)
    starts = xp.concatenate([xp.zeros(1, np.int64), xp.flatnonzero(narrow[1:] != narrow[:-1]) + 1])
    return Groups(order, [lowest + shard for shard in narrow[starts].tolist()], starts.tolist())


class SpillWriter:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._stack = workspace, ExitStack()
        self._path = f"{workspace.spill}/{uuid.uuid4().hex}.spill"
        self._held: list[tuple[pa.RecordBatch, Array]] = []
        self._held_bytes = 0
        self._index: list[tuple[int, int, int, int]] = []
        self.paths: list[str] = []
        """After the block: the file, or none if there were no rows."""

    def add(self, batch: pa.RecordBatch, shards: Array) -> None:
        """Within a shard, rows keep their order."""
        if len(batch):
            self._held.append((batch, shards))
            self._held_bytes += batch.nbytes + shards.nbytes
            if 2 * self._held_bytes >= self._workspace.batch_bytes:
                self._flush()
            else:  # Copies, since a small slice would keep the whole of a large array alive, uncounted.
                self._held[-1] = (pa.concat_batches([batch]), shards.copy())

    def add_grouped(self, batch: pa.RecordBatch, groups: Groups) -> None:
        """For a large batch that is in the order of `groups` already. It is written at once."""
        profiling.held(profiling.SPILL, lambda: batch.nbytes)
        if not self._index:
            local = self._stack.enter_context(files.writing(self._path, self._workspace.spill))
            self._schema, self._file = batch.schema, self._stack.enter_context(pa.OSFile(local, "wb"))
            self._stream = pa.ipc.new_stream(self._file, batch.schema)
            self._stream.write_batch(batch[:0])  # puts the schema out of the way
        for shard, (start, end) in zip(groups.shards, pairwise([*groups.starts, len(batch)]), strict=True):
            at = self._file.tell()
            with profiling.spent_on(profiling.SPILL):
                self._stream.write_batch(batch[start:end])
            self._index.append((shard, at, self._file.tell() - at, end - start))

    def _flush(self) -> None:
        batches, shard_arrays = zip(*self._held, strict=True)
        batch = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        groups = grouped(np, np.concatenate(shard_arrays))
        self._held, self._held_bytes = [], 0
        del batches, shard_arrays
        self.add_grouped(batch if groups.order is None else batch.take(from_numpy(groups.order)), groups)

    def _finish(self) -> None:
        if self._held:
            self._flush()
        if self._index:
            index = np.array(self._index, _INDEX)
            trailer = [self._schema.serialize(), index[np.argsort(index["shard"], kind="stable")].tobytes()]
            for part in [*trailer, np.array([len(part) for part in trailer], "<i8").tobytes()]:
                self._file.write(part)
            self.paths.append(self._path)


@contextmanager
def spilling(workspace: Workspace) -> Iterator[SpillWriter]:
    writer = SpillWriter(workspace)
    with writer._stack:
        yield writer
        writer._finish()


class Size(NamedTuple):
    rows: int
    bytes: int


class SpillReader:
    def __init__(self, paths: Sequence[str]) -> None:
        self._files = [(path, *_read_trailer(path)) for path in paths]

    def shards(self) -> list[int]:
        """Those that have rows."""
        return sorted({shard for _, _, index in self._files for shard in index["shard"].tolist()})

    def size(self, shards: range) -> Size:
        entries = [_entries(index, shards) for _, _, index in self._files]
        return Size(*(sum(int(entry[measure].sum()) for entry in entries) for measure in Size._fields))

    def read(self, shards: range, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """In batches of about `batch_bytes`. One shard's rows come file by file, in the order written."""
        held: list[pa.RecordBatch] = []
        held_bytes = 0
        for path, schema, index in self._files:
            for _, start, length, _ in _entries(index, shards).tolist():
                if held and held_bytes + length > batch_bytes:
                    yield drained(held)
                    held_bytes = 0
                with profiling.spent_on(profiling.SPILL):
                    message = pa.py_buffer(files.read_bytes(path, start, start + length))
                held.append(pa.ipc.read_record_batch(message, schema))
                held_bytes += length
        if held:
            yield drained(held)


def discard(paths: Sequence[str]) -> None:
    """Only once no task that may still run, or run again, reads them."""
    for path in paths:
        folder, _, name = path.rpartition("/")
        files.remove(folder, [name])


def _entries(index: Array, shards: range) -> Array:
    first, last = np.searchsorted(index["shard"], [shards.start, shards.stop])
    return index[first:last]


def _read_trailer(path: str) -> tuple[pa.Schema, Array]:
    schema_bytes, index_bytes = np.frombuffer(files.read_bytes(path, -16), "<i8").tolist()
    trailer = files.read_bytes(path, -16 - schema_bytes - index_bytes)
    schema = pa.ipc.read_schema(pa.py_buffer(trailer[:schema_bytes]))
    return schema, np.frombuffer(trailer[schema_bytes:-16], _INDEX)
