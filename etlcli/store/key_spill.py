"""Spilling keys, each with one number: a count, an id or its place in the input."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from etlcli.backends import keys
from etlcli.backends.column import Array, Column, Strings
from etlcli.store.spill import SpillReader, SpillWriter
from etlcli.store.workspace import Workspace


def table_bytes_for(count: int, text_bytes: int = 0) -> int:
    """The most memory that counting, ranking or indexing this many keys takes, copies while growing included."""
    return 80 * count + 4 * text_bytes


def text_bytes_of(values: Array | Strings) -> int:
    return len(values.data) if isinstance(values, Strings) else 0


def spill_keys(
    workspace: Workspace, writer: SpillWriter, values: Array | Strings, numbers: Array, shards: int | Array
) -> None:
    """`shards` is each key's shard, or the number of shards to spread them over by hash."""
    backend = workspace.backend
    step = max(workspace.batch_bytes // (24 + text_bytes_of(values) // max(len(values), 1)), 1)
    for start in range(0, len(values), step):
        end = min(start + step, len(values))
        part = keys.between(values, start, end)
        if isinstance(shards, int):
            chosen = (keys.hash_by_value(backend, part) % np.uint64(shards)).astype(np.int32)
        else:
            chosen = shards[start:end]
        dtype = pa.binary() if isinstance(part, Strings) else pa.from_numpy_dtype(part.dtype)
        arrays = [backend.to_arrow(Column(part), dtype), backend.to_arrow(Column(numbers[start:end]), pa.int64())]
        writer.add(pa.RecordBatch.from_arrays(arrays, ["key", "number"]), backend.to_host(chosen))


def read_keys(workspace: Workspace, reader: SpillReader, shards: range) -> Iterator[tuple[Array | Strings, Array]]:
    for batch in reader.read(shards, workspace.batch_bytes // 2):
        values, numbers = map(workspace.backend.from_arrow, batch.columns)
        yield values.values, numbers.values


def read_all_keys(workspace: Workspace, reader: SpillReader, shard: int) -> tuple[Array | Strings, Array]:
    """The shard must have rows."""
    values, numbers = zip(*read_keys(workspace, reader, range(shard, shard + 1)), strict=True)
    return keys.concatenate(workspace.backend, list(values)), workspace.backend.xp.concatenate(numbers)
