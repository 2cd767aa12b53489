"""A global shuffle. A row's new place depends on its old one, the number of rows and the seed, and on nothing else."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import shake_128
from itertools import pairwise

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_arrow, from_numpy
from etlcli.backends.column import Array
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import even_edges
from etlcli.store.spill import MOST_SHARDS_AT_ONCE, SpillReader, discard, spilling
from etlcli.store.workspace import Workspace

_ROUNDS = 6
_MOST_BUCKET_BYTES = 256 << 20
"""Larger buckets miss the cache on every row."""


def new_places(old: Array, rows: int, seed: int) -> Array:
    """A permutation of range(rows): a Feistel network, applied again to whatever lands past the end."""
    half = max(((rows - 1).bit_length() + 1) // 2, 4)
    mask = np.uint32((1 << half) - 1)
    round_keys = np.frombuffer(shake_128(str(seed).encode()).digest(4 * _ROUNDS), "<u4")

    def mixed(places: Array) -> Array:
        left, right = (places >> half).astype(np.uint32), places.astype(np.uint32) & mask
        for key in round_keys:
            noise = (right ^ key) * np.uint32(0x9E3779B1)
            noise ^= noise >> 15
            noise *= np.uint32(0x85EBCA77)
            left, right = right, left ^ (noise >> (32 - half))
        return (left.astype(np.int64) << half) | right

    places = mixed(old)
    beyond = np.flatnonzero(places >= rows)
    while len(beyond):
        places[beyond] = again = mixed(places[beyond])
        beyond = beyond[again >= rows]
    return places


@dataclass(frozen=True)
class Order:
    seed: int | None  # None keeps the order
    edges: list[int]  # of the buckets of new places, from 0 to the number of rows

    def scatter(self, workspace: Workspace, batches: Iterable[pa.RecordBatch], first_row: int) -> list[str]:
        """Spill rows by bucket, each with its new place in a last column."""

        def placed() -> Iterator[pa.RecordBatch]:
            at = first_row
            for batch in batches:
                places = np.arange(at, at + len(batch))
                places = places if self.seed is None else new_places(places, self.edges[-1], self.seed)
                yield batch.append_column("", from_numpy(places))
                at += len(batch)

        return _spill(workspace, placed(), self.edges)

    def gather(
        self, workspace: Workspace, spilled: Sequence[str], rows: range, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """The rows of these new places, in order. They must start and stop at edges."""
        buckets = range(bisect_left(self.edges, rows.start), bisect_left(self.edges, rows.stop))
        return _in_order(workspace, SpillReader(spilled), self.edges, buckets, batch_rows)


def plan(engine: Engine, seed: int | None, task_edges: list[int], row_bytes: int) -> Order:
    def edges() -> list[int]:
        rows = task_edges[-1]
        wanted = min(rows * (row_bytes + 8) // _bucket_bytes(engine.workspace) + 1, MOST_SHARDS_AT_ONCE)
        cuts = (_cut(start, end, -(-wanted * (end - start) // max(rows, 1))) for start, end in pairwise(task_edges))
        return sorted({0, *(edge for some in cuts for edge in some)})

    return Order(seed, engine.draft.spill_journal.decided("shuffle", edges))


def _bucket_bytes(workspace: Workspace) -> int:
    """What to aim for. A bucket is held twice while it is joined, and may be a third larger before it is split."""
    return min(workspace.table_bytes // 3, _MOST_BUCKET_BYTES)


def _cut(start: int, end: int, parts: int) -> list[int]:
    return sorted(set(even_edges(start, end, max(parts, 1))))


def _places(batch: pa.RecordBatch) -> Array:
    return from_arrow(batch.columns[-1]).array


def _spill(workspace: Workspace, batches: Iterable[pa.RecordBatch], edges: list[int]) -> list[str]:
    bounds = np.array(edges[1:])
    with spilling(workspace) as writer:
        for batch in batches:
            writer.add(batch, np.searchsorted(bounds, _places(batch), "right"))
    return writer.paths


def _in_order(
    workspace: Workspace, reader: SpillReader, edges: list[int], buckets: range, batch_rows: int
) -> Iterator[pa.RecordBatch]:
    for bucket in buckets:
        alone, start, end = range(bucket, bucket + 1), edges[bucket], edges[bucket + 1]
        size = reader.size(alone).bytes
        if 3 * size > 4 * _bucket_bytes(workspace) and end - start > 1:
            finer = _cut(start, end, min(size // _bucket_bytes(workspace) + 1, MOST_SHARDS_AT_ONCE))
            paths = _spill(workspace, reader.read(alone, workspace.batch_bytes // 2), finer)
            yield from _in_order(workspace, SpillReader(paths), finer, range(len(finer) - 1), batch_rows)
            discard(paths)
            continue
        [whole] = reader.read(alone, size)
        order = np.empty(end - start, np.int32)
        order[_places(whole) - start] = np.arange(end - start, dtype=np.int32)
        whole = whole.remove_column(whole.num_columns - 1)
        for at in range(0, len(order), batch_rows):
            yield whole.take(from_numpy(order[at : at + batch_rows]))
        del whole
