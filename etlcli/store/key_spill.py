"""Spilling keys, each with one number: a count, an id or its place in the input."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.store.spill import SpillReader, SpillWriter, grouped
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
        columns = [part, numbers[start:end]]
        if 4 * len(part) < step:
            writer.add(_on_host(backend, columns), backend.to_host(chosen))
        else:  # Worth sorting by itself, and on the device.
            groups = grouped(backend.xp, chosen)
            writer.add_grouped(_on_host(backend, [keys.take(backend, x, groups.order) for x in columns]), groups)


def _on_host(backend: Backend, columns: list[Array | Strings]) -> pa.RecordBatch:
    types = [pa.binary() if isinstance(x, Strings) else pa.from_numpy_dtype(x.dtype) for x in columns]
    return pa.RecordBatch.from_arrays(list(map(backend.to_arrow, map(Column, columns), types)), ["key", "number"])


def read_keys(workspace: Workspace, reader: SpillReader, shards: range) -> Iterator[tuple[Array | Strings, Array]]:
    for batch in reader.read(shards, workspace.batch_bytes // 2):
        values, numbers = map(workspace.backend.from_arrow, batch.columns)
        yield values.values, numbers.values


def read_all_keys(workspace: Workspace, reader: SpillReader, shard: int) -> tuple[Array | Strings, Array]:
    """The shard must have rows."""
    values, numbers = zip(*read_keys(workspace, reader, range(shard, shard + 1)), strict=True)
    return keys.concatenate(workspace.backend, list(values)), workspace.backend.xp.concatenate(numbers)
