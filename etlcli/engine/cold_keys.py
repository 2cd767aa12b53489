"""Looks up keys in vocabularies that do not fit in memory, and returns their ids in row order.

Each occurrence of a key that is not hot is a *question*. Questions are numbered by lookup, then partition, then row.
They and the vocabularies are spilled by hash, matched a shard at a time, and the answers spilled again by number.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from etlcli.backends import keys
from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import Partition, even_edges
from etlcli.progress import Advance, advance_by
from etlcli.stats.key_file import KeyFile
from etlcli.store.key_spill import read_all_keys, read_keys, spilling_keys, table_bytes_for
from etlcli.store.spill import SpillReader, discard
from etlcli.store.workspace import Workspace

_STREAM_SHIFT = 40

Ask = Callable[[int, Any], None]
"""Takes a lookup's number and its next keys that are not hot."""
Scan = Callable[[Partition, Ask, Advance], None]
"""Reads a partition, and asks all its questions."""


class Cold(NamedTuple):
    vocabulary: KeyFile
    hot_size: int


@dataclass(frozen=True)
class Answers:
    paths: Sequence[str]
    first_questions: Mapping[int, Sequence[int]]  # by the first row of a partition, for each lookup
    block: int  # answers that come back from disk together

    def reader(
        self, workspace: Workspace, spill: SpillReader, first_row: int, lookup: int, unknown: int
    ) -> Callable[[int], Array]:
        """A function that returns the partition's next so many ids, on the host. `spill` reads `paths`.

        `unknown` is the id where there is no answer.
        """
        at = self.first_questions[first_row][lookup]
        held_block, held = -1, np.empty(0, np.int32)

        def next_ids(count: int) -> Array:
            nonlocal at, held_block, held
            ids, done = np.empty(count, np.int32), 0
            while done < count:
                block, place = divmod(at, self.block)
                if block != held_block:
                    held_block, held = block, np.full(self.block, unknown, np.int32)
                    for batch in spill.read(range(block, block + 1), workspace.batch_bytes):
                        places, found = (from_arrow(column).array for column in batch.columns)
                        held[places] = found
                part = held[place : place + count - done]
                ids[done : done + len(part)] = part
                done, at = done + len(part), at + len(part)
            return ids

        return next_ids


def resolve(engine: Engine, name: str, colds: Sequence[Cold], scan: Scan, partitions: Sequence[Partition]) -> Answers:
    workspace, journal = engine.workspace, engine.draft.spill_journal
    edges, task_count, block = journal.decided(f"{name} shards", lambda: _layout(workspace, colds, engine.threads))
    shards = [range(start, end) for start, end in pairwise(edges)]
    with engine.stage("look up") as stage:

        def once(kind: str, number: int, rows: float, function: Callable[..., Any], *arguments: Any) -> Any:
            return stage.add_once(journal, [name, kind, number], rows, partial(function, workspace, *arguments))

        spilling = [
            once("keys", i, 0, _spill_vocabularies, colds, shards, slices, stage.advance)
            for i, slices in enumerate(_vocabulary_slices(colds, task_count))
        ]
        halves = partial(advance_by, stage.advance, 0.5)
        asking = [
            once("ask", i, partition.rows / 2, _spill_questions, scan, partition, i, len(partitions), shards, halves)
            for i, partition in enumerate(partitions)
        ]
        results = stage.compute(spilling + asking)
        spilled, asked = results[:task_count], results[task_count:]
        key_files, question_files = list(chain(*spilled)), [path for paths, _ in asked for path in paths]
        firsts = list(accumulate((counts[i] for i in range(len(colds)) for _, counts in asked), initial=0))
        rows_per_shard = engine.dataset.rows / 2 / edges[-1]
        by_shard = partial(advance_by, stage.advance, rows_per_shard)
        answering = [
            once(
                "answer", i, rows_per_shard * len(own), _answer, key_files, question_files, firsts, own, block, by_shard
            )
            for i, own in enumerate(range(start, end) for start, end in pairwise(even_edges(0, edges[-1], task_count)))
        ]
        paths = [path for paths in stage.compute(answering) for path in paths]
    discard(key_files + question_files)
    return Answers(paths, {part.first_row: firsts[i :: len(partitions)] for i, part in enumerate(partitions)}, block)


def _layout(workspace: Workspace, colds: Sequence[Cold], threads: int) -> tuple[list[int], int, int]:
    """The edges of each lookup's shards, the tasks that share the work, and the size of a block of answers."""
    sizes = (table_bytes_for(cold.vocabulary.size, cold.vocabulary.text_bytes) for cold in colds)
    counts = (max(size // workspace.table_bytes + 1, threads // len(colds)) for size in sizes)
    return list(accumulate(counts, initial=0)), threads, max(min(workspace.batch_bytes // 8 // len(colds), 1 << 22), 1)


def _vocabulary_slices(colds: Sequence[Cold], tasks: int) -> list[list[range]]:
    """For each task, its positions in each vocabulary: an even cut of them all laid end to end."""
    starts = list(accumulate((cold.vocabulary.size for cold in colds), initial=0))
    return [
        [range(max(start, first) - first, max(min(end, last) - first, 0)) for first, last in pairwise(starts)]
        for start, end in pairwise(even_edges(0, starts[-1], tasks))
    ]


def _spill_vocabularies(
    workspace: Workspace, colds: Sequence[Cold], shards: Sequence[range], slices: Sequence[range], advance: Advance
) -> list[str]:
    with spilling_keys(workspace) as writer:
        for cold, own, rows in zip(colds, shards, slices, strict=True):
            at = max(rows.start, cold.hot_size)
            for values in cold.vocabulary.read(workspace, range(at, rows.stop)) if at < rows.stop else ():
                ids = workspace.backend.xp.arange(len(values), dtype=np.int32) + (cold.vocabulary.first_id + at)
                writer.add(values, ids, own)
                at += len(values)
                advance(0)
    return writer.paths


def _spill_questions(
    workspace: Workspace,
    scan: Scan,
    partition: Partition,
    number: int,
    partitions: int,
    shards: Sequence[range],
    advance: Advance,
) -> tuple[list[str], list[int]]:
    """Also returns how many each lookup asked."""
    asked = [0] * len(shards)

    def ask(lookup: int, values: Any) -> None:
        # No task knows how many questions come before its own, so for now it counts within its stream.
        first = ((lookup * partitions + number) << _STREAM_SHIFT) + asked[lookup]
        writer.add(values, workspace.backend.xp.arange(len(values), dtype=np.int64) + first, shards[lookup])
        asked[lookup] += len(values)

    with spilling_keys(workspace) as writer:
        scan(partition, ask, advance)
    return writer.paths, asked


def _answer(
    workspace: Workspace,
    key_files: Sequence[str],
    question_files: Sequence[str],
    first_of_stream: Sequence[int],
    shards: range,
    block: int,
    advance: Advance,
) -> list[str]:
    """Spill the id of each key that is found, by the block of its question. `advance` counts shards."""
    backend = workspace.backend
    vocabularies, questions = SpillReader(key_files), SpillReader(question_files)
    firsts = backend.to_device(np.array(first_of_stream, np.int64))
    with spilling_keys(workspace) as writer:
        for shard in shards:
            alone = range(shard, shard + 1)
            if vocabularies.size(alone).rows and questions.size(alone).rows:
                values, ids = read_all_keys(workspace, vocabularies, shard)
                index = KeyIndex.of(backend, values)
                del values
                for asked, numbers in read_keys(workspace, questions, alone):
                    positions = index.find(Column(asked), 0, -1, -1)
                    positions, numbers = keys.where(backend, positions, numbers, positions >= 0)
                    numbers = firsts[numbers >> _STREAM_SHIFT] + (numbers & ((1 << _STREAM_SHIFT) - 1))
                    blocks = numbers // block
                    writer.add((numbers - blocks * block).astype(np.int32), backend.gather(ids, positions), blocks)
                del index, ids
            advance(1)
    return writer.paths
