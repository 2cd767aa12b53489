"""Rows on their way from one task to another, by shard: on the device while there is room, and spilled beyond that."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from etlcli.backends import columns
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.store.spill import Groups, Size, SpillReader, SpillWriter, discard, grouped, spilling
from etlcli.store.workspace import Workspace

Block = list[Column]
"""Columns of the same rows."""


class Parcel(NamedTuple):
    """What one task sends. With nothing held, it is JSON data."""

    held: dict[int, list[Block]]
    held_bytes: int
    paths: list[str]


def rows_in(block: Block) -> int:
    return columns.row_count(block[0])


def joined(backend: Backend, blocks: Iterable[Block]) -> Block:
    return [columns.concatenate(backend, parts) for parts in zip(*blocks, strict=True)]


def between(block: Block, start: int, end: int) -> Block:
    return [columns.between(column, start, end) for column in block]


def coalesced(backend: Backend, blocks: Iterable[Block], rows: int, size: int) -> Iterator[Block]:
    """Without empty blocks, and with small ones joined until they have that many rows or bytes."""
    held: list[Block] = []
    held_rows = held_size = 0
    for block in filter(rows_in, blocks):
        held.append(block)
        held_rows, held_size = held_rows + rows_in(block), held_size + columns.size_of(block)
        if held_rows >= rows or held_size >= size:
            whole, held, held_rows, held_size = [joined(backend, held)], [], 0, 0
            del block
            yield whole.pop()  # so that only the caller holds it
    if held:
        yield joined(backend, held)


class Packer:
    def __init__(self, workspace: Workspace, room: int, writer: SpillWriter) -> None:
        self._backend, self._room, self._writer = workspace.backend, room, writer
        self._held: dict[int, list[Block]] = {}
        self._held_bytes = 0

    @property
    def parcel(self) -> Parcel:
        """After the block."""
        return Parcel(self._held, self._held_bytes, self._writer.paths)

    def add(self, block: Block, shards: Array | int) -> None:
        """Within a shard, rows keep their order."""
        backend, rows = self._backend, rows_in(block)
        if not rows:
            return
        groups = Groups(None, [shards], [0]) if isinstance(shards, int) else grouped(backend.xp, shards)
        if groups.order is not None:
            block = [columns.take(backend, column, groups.order) for column in block]
        if self._held_bytes + (size := columns.size_of(block)) <= self._room:
            self._held_bytes += size
            for shard, (start, end) in zip(groups.shards, pairwise([*groups.starts, rows]), strict=True):
                self._held.setdefault(shard, []).append(between(block, start, end))
        else:
            self._room = 0  # Later rows must not overtake these.
            arrays = [backend.to_arrow(column, columns.layout_of(column)) for column in block]
            self._writer.add_grouped(pa.RecordBatch.from_arrays(arrays, [""] * len(arrays)), groups)


@contextmanager
def packing(workspace: Workspace, room: int) -> Iterator[Packer]:
    with spilling(workspace) as writer:
        yield Packer(workspace, room, writer)


class Delivery:
    """Reads parcels. A shard's rows come parcel by parcel, in the order packed."""

    def __init__(self, workspace: Workspace, parcels: Sequence[Parcel]) -> None:
        self._workspace = workspace
        # Files that follow one another share a reader, which joins their small pieces before they go to the device.
        runs: list[tuple[dict[int, list[Block]], list[str]]] = []
        for parcel in parcels:
            if parcel.held or not runs:
                runs.append((parcel.held, []))
            runs[-1][1].extend(parcel.paths)
        self._parts = [(held, SpillReader(paths)) for held, paths in runs]

    def shards(self) -> list[int]:
        """Those that have rows."""
        return sorted({shard for held, spilled in self._parts for shard in [*held, *spilled.shards()]})

    def size(self, shard: int) -> Size:
        sizes = [spilled.size(range(shard, shard + 1)) for _, spilled in self._parts]
        sizes += [Size(rows_in(b), columns.size_of(b)) for held, _ in self._parts for b in held.get(shard, ())]
        return Size(sum(size.rows for size in sizes), sum(size.bytes for size in sizes))

    def read(self, shard: int) -> Iterator[Block]:
        for held, spilled in self._parts:
            yield from held.get(shard, ())
            for batch in spilled.read(range(shard, shard + 1), self._workspace.batch_bytes):
                yield list(map(self._workspace.backend.from_arrow, batch.columns))

    def whole(self, shard: int) -> Block:
        return joined(self._workspace.backend, self.read(shard))


def discard_all(parcels: Iterable[Parcel]) -> None:
    discard(sorted({path for parcel in parcels for path in parcel.paths}))
