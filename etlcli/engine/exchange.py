"""Brings together the rows that share a key, computes on them, and puts the results back in the order of the input.

Rows travel with a number, in their last column, that rises in input order. They are sent by ranges: first of their
key, and then of that number. A range too large for a task is cut into finer ones.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from itertools import chain, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from etlcli.backends import columns, ordering
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import even_edges
from etlcli.errors import EtlError
from etlcli.progress import Advance, advance_by
from etlcli.store.parcels import Block, Delivery, Parcel, between, coalesced, discard_all, joined, packing, rows_in
from etlcli.store.spill import MOST_SHARDS_AT_ONCE, Size
from etlcli.store.workspace import Workspace

_WORTH_SENDING_ROWS = 1 << 16
_TASKS_PER_THREAD = 4
_MARKS_PER_CHUNK = 32
_ALWAYS_AFFORDABLE_BYTES = 16 << 20

Scan = Callable[[Counter[str], Advance], Iterable[Block]]
"""Reads one partition, and counts the rows that it leaves out, by the note for the user."""


class Ranges(NamedTuple):
    """`range(start, stop)` in `parts` shards."""

    start: int
    stop: int
    parts: int

    @property
    def width(self) -> int:
        return max(-(-(self.stop - self.start) // self.parts), 1)

    def shards(self, keys: Array) -> Array | int:
        return (keys - self.start) // self.width if self.parts > 1 else 0

    def span(self, shard: int) -> range:
        return range(
            min(self.start + shard * self.width, self.stop), min(self.start + (shard + 1) * self.width, self.stop)
        )


class Work(Protocol):
    """What is done with the rows. Results end with their numbers too."""

    @property
    def ranges(self) -> Ranges: ...

    def keys(self, backend: Backend, block: Block) -> Array: ...

    def results(self, workspace: Workspace, delivery: Delivery, shard: int) -> Iterator[Block]: ...

    def of_no_rows(self, workspace: Workspace, block: Block) -> Block:
        """Shows the results' types, which a reader needs even if there are none."""


class Limits(NamedTuple):
    subject: str
    row_bytes: int  # that working on a row takes, besides a few copies of it
    most_bytes: int  # for rows that cannot be parted, while other tasks make do with less

    @classmethod
    def of(cls, engine: Engine, subject: str, row_bytes: int) -> "Limits":
        return cls(subject, row_bytes, max(engine.budget.most_bytes, _ALWAYS_AFFORDABLE_BYTES))

    def cost(self, size: Size) -> int:
        return 3 * size.bytes + self.row_bytes * size.rows


def in_memory_sizes(
    workspace: Workspace,
    delivery: Delivery,
    ranges: Ranges,
    shard: int,
    keys: Callable[[Backend, Block], Array],
    limits: Limits,
    parent_rows: int = 0,
) -> Iterator[Block]:
    """A shard's rows, as blocks of rising ranges."""
    size, span = delivery.size(shard), ranges.span(shard)
    cost = limits.cost(size)
    # If cutting took little away, nearly all the rows have one key.
    stubborn = 0 < 0.9 * parent_rows < size.rows and cost <= limits.most_bytes
    if cost <= workspace.table_bytes or size.rows == 1 or stubborn:
        yield from [delivery.whole(shard)] if size.rows else []
        return
    if len(span) == 1:
        raise EtlError(
            f"{limits.subject} needs {cost / 1e6:,.0f} MB for the {size.rows:,} rows of one key, and may use "
            f"{limits.most_bytes / 1e6:,.0f} MB; filter out that key, or allow more memory"
        )
    finer = Ranges(span.start, span.stop, min(max(2 * cost // max(workspace.table_bytes, 1), 16), MOST_SHARDS_AT_ONCE))
    with packing(workspace, 0) as packer:
        for block in coalesced(
            workspace.backend, delivery.read(shard), _WORTH_SENDING_ROWS, workspace.batch_bytes // 4
        ):
            packer.add(block, finer.shards(keys(workspace.backend, block)))
    parts = Delivery(workspace, [packer.parcel])
    for part in parts.shards():
        yield from in_memory_sizes(workspace, parts, finer, part, keys, limits, size.rows)
    discard_all([packer.parcel])


class Chunk(NamedTuple):
    marks: list[int]  # the input rows of some evenly spaced ones of its rows, from the first
    last: int
    size: Size
    parcel: int
    shard: int


@dataclass(frozen=True)
class Stored:
    """Results in input order. The last column has the input row that each belongs to."""

    layouts: Sequence[pa.DataType]
    chunks: Sequence[Chunk]
    parcels: Sequence[Parcel]

    @property
    def held_bytes(self) -> int:
        return sum(parcel.held_bytes for parcel in self.parcels)

    def reader(self, workspace: Workspace) -> Callable[[int, int], Block]:
        """A function that gives the results for a range of input rows. It is fastest with rising ranges."""
        backend = workspace.backend
        opened = cache(lambda parcel: Delivery(workspace, [self.parcels[parcel]]))
        loaded = lru_cache(1)(lambda i: opened(self.chunks[i].parcel).whole(self.chunks[i].shard))
        firsts, lasts = [chunk.marks[0] for chunk in self.chunks], [chunk.last for chunk in self.chunks]

        def read(start: int, end: int) -> Block:
            parts = []
            for block in map(loaded, range(bisect_left(lasts, start), bisect_right(firsts, end - 1))):
                bounds = backend.xp.searchsorted(block[-1].array, backend.to_device(np.array([start, end])))
                parts.append(between(block, *bounds.tolist()))
            return joined(backend, parts) if parts else _no_rows(backend, self.layouts)

        return read

    def marks(self) -> Iterator[tuple[int, float, float]]:
        """Input rows, each with the results and their bytes from there to the next."""
        for chunk in self.chunks:
            for row in chunk.marks:
                yield row, chunk.size.rows / len(chunk.marks), chunk.size.bytes / len(chunk.marks)


def exchange(engine: Engine, name: str, scans: Sequence[Scan], work: Work, number_bits: int, room: int) -> Stored:
    """A row's number is its input row, shifted up by `number_bits`. `room` is the memory that rows may be held in."""
    workspace, room = engine.workspace, room // 3 if engine.runner.is_local else 0
    numbers = Ranges(0, engine.dataset.rows << number_bits, min(work.ranges.parts, MOST_SHARDS_AT_ONCE))
    tasks = _TASKS_PER_THREAD * engine.grouping_threads
    with engine.stage(name, threads=engine.grouping_threads) as stage:
        half = partial(advance_by, stage.advance, 0.5)
        sends = [stage.add(partial(_send, workspace, scan, work, room // len(scans), half)) for scan in scans]
        sent, layouts, dropped = zip(*stage.compute(sends), strict=True)
        shares = _shared_out(work.ranges.parts, tasks)
        step = partial(advance_by, stage.advance, engine.dataset.rows / 4 / work.ranges.parts)
        works = [
            stage.add(partial(_work, workspace, sent, work, numbers, room // len(shares), step, own)) for own in shares
        ]
        *results, layout = stage.compute([*works, stage.add(partial(_layouts, workspace, work, max(layouts, key=len)))])
        discard_all(sent)
        del sent
        shares = _shared_out(numbers.parts, tasks)
        step = partial(advance_by, stage.advance, engine.dataset.rows / 4 / numbers.parts)
        # What was held can be held again, wherever it has gathered.
        room = room // len(shares) if any(parcel.paths for parcel in results) else 2 * room
        limits, batch_rows = Limits.of(engine, name, 32), engine.budget.capacity.batch_rows
        settle = partial(_settle, workspace, results, numbers, limits, number_bits, room, batch_rows, step)
        settled = stage.compute([stage.add(partial(settle, i, own)) for i, own in enumerate(shares)])
    discard_all(results)
    for note, count in sum(dropped, Counter[str]()).items():
        engine.runner.progress.warn(note.replace("{count}", f"{count:,}"))
    return Stored(layout, [chunk for _, chunks in settled for chunk in chunks], [parcel for parcel, _ in settled])


def _shared_out(shards: int, tasks: int) -> list[range]:
    """Each task opens every parcel, so there are few."""
    return [range(start, end) for start, end in pairwise(even_edges(0, shards, min(tasks, shards)))]


def _no_rows(backend: Backend, layouts: Sequence[pa.DataType]) -> Block:
    return [columns.all_missing(backend, layout, 0) for layout in layouts]


def _send(
    workspace: Workspace, scan: Scan, work: Work, room: int, advance: Advance
) -> tuple[Parcel, list[pa.DataType], Counter[str]]:
    backend, layouts, dropped = workspace.backend, list[pa.DataType](), Counter[str]()

    def blocks() -> Iterator[Block]:
        for block in scan(dropped, advance):
            layouts[:] = map(columns.layout_of, block)
            yield block

    with packing(workspace, room) as packer:
        for block in coalesced(backend, blocks(), _WORTH_SENDING_ROWS, workspace.batch_bytes // 4):
            packer.add(block, work.ranges.shards(work.keys(backend, block)) if work.ranges.parts > 1 else 0)
    return packer.parcel, layouts, dropped


def _layouts(workspace: Workspace, work: Work, sent: list[pa.DataType]) -> list[pa.DataType]:
    return list(map(columns.layout_of, work.of_no_rows(workspace, _no_rows(workspace.backend, sent)))) if sent else []


def _numbers(backend: Backend, block: Block) -> Array:
    return block[-1].array


def _work(
    workspace: Workspace,
    sent: Sequence[Parcel],
    work: Work,
    numbers: Ranges,
    room: int,
    advance: Advance,
    shards: range,
) -> Parcel:
    delivery = Delivery(workspace, sent)
    with packing(workspace, room) as packer:
        for shard in shards:
            for block in work.results(workspace, delivery, shard):
                packer.add(block, numbers.shards(block[-1].array))
                del block  # before the next is made
            advance(1)
    return packer.parcel


def _settle(
    workspace: Workspace,
    results: Sequence[Parcel],
    numbers: Ranges,
    limits: Limits,
    number_bits: int,
    room: int,
    batch_rows: int,
    advance: Advance,
    number: int,
    shards: range,
) -> tuple[Parcel, list[Chunk]]:
    backend, delivery, chunks = workspace.backend, Delivery(workspace, results), list[Chunk]()
    blocks = chain.from_iterable(in_memory_sizes(workspace, delivery, numbers, x, _numbers, limits) for x in shards)
    with packing(workspace, room) as packer:
        for block in blocks:
            rows, order = rows_in(block), _order_of(backend, block[-1].array)
            block[-1] = Column(block[-1].array >> number_bits) if number_bits else block[-1]
            step = max(min(batch_rows, rows * workspace.batch_bytes // 2 // columns.size_of(block)), 1)
            for start in range(0, rows, step):
                if order is None:
                    part = between(block, start, min(start + step, rows))
                else:
                    part = [columns.take(backend, column, order[start : start + step]) for column in block]
                own, size = part[-1].array, Size(rows_in(part), columns.size_of(part))
                marks = own[:: max(size.rows // _MARKS_PER_CHUNK, 1)].tolist()
                packer.add(part, len(chunks))
                chunks.append(Chunk(marks, int(own[-1]), size, number, len(chunks)))
            del block, order, part, own  # before the next is read
            advance(0)
    advance(len(shards))
    return packer.parcel, chunks


def _order_of(backend: Backend, numbers: Array) -> Array | None:
    if int(numbers.max()) - (lowest := int(numbers.min())) == len(numbers) - 1:  # No gaps, so each says its place.
        return ordering.inverse(backend.xp, numbers - lowest)
    return ordering.stable_order(backend.xp, [numbers])
