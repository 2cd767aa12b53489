"""Looks up the keys of a vocabulary that does not fit in memory, and returns their ids in row order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from etlcli.backends import keys
from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.progress import Advance
from etlcli.stats.vocabulary import Checksum, Vocabulary
from etlcli.store.key_spill import read_all_keys, read_keys, spill_keys, table_bytes_for
from etlcli.store.spill import SpillReader, spilling
from etlcli.store.workspace import Workspace

_PARTITION_SHIFT = 40


class Layout(NamedTuple):
    shards: int  # of the keys, by hash
    tasks: int  # that spill the vocabulary, and that match shards
    block: int  # answers that come back from disk together


def layout_for(workspace: Workspace, vocabulary: Vocabulary, threads: int) -> Layout:
    shards = max(table_bytes_for(vocabulary.size, vocabulary.text_bytes) // workspace.table_bytes + 1, threads)
    return Layout(shards, threads, max(workspace.batch_bytes // 64, 1))


def question_number(partition: int, earlier_in_partition: int) -> int:
    """Until every partition has been read, none knows how many questions come before its own."""
    return (partition << _PARTITION_SHIFT) + earlier_in_partition


def spill_vocabulary(
    workspace: Workspace, vocabulary: Vocabulary, rows: range, hot_size: int, shards: int, advance: Advance
) -> tuple[list[str], int]:
    """Spill these keys, except the hot ones, with their ids. Also returns their part of the checksum."""
    checksum = Checksum(workspace.backend, rows.start)
    with spilling(workspace) as writer:
        for values in vocabulary.read(workspace, rows):
            hot = min(max(hot_size - checksum.next_position, 0), len(values))
            ids = workspace.backend.xp.arange(hot, len(values), dtype=np.int32)
            ids += vocabulary.first_id + checksum.next_position
            spill_keys(workspace, writer, keys.between(values, hot, len(values)), ids, shards)
            checksum.add(values)
            advance(0)
    return writer.paths, checksum.total


def answer(
    workspace: Workspace,
    vocabulary_files: Sequence[str],
    question_files: Sequence[str],
    first_questions: Sequence[int],
    shards: range,
    block: int,
    advance: Advance,
) -> list[str]:
    """Spill the id of each key that is found, by the block of its question. `advance` counts shards."""
    backend = workspace.backend
    vocabulary, questions = SpillReader(vocabulary_files), SpillReader(question_files)
    firsts = backend.to_device(np.array(first_questions, np.int64))
    with spilling(workspace) as writer:
        for shard in shards:
            alone = range(shard, shard + 1)
            if vocabulary.size(alone).rows and questions.size(alone).rows:
                values, ids = read_all_keys(workspace, vocabulary, shard)
                index = KeyIndex.of(backend, values)
                del values
                for asked, numbers in read_keys(workspace, questions, alone):
                    positions = index.find(Column(asked), 0, -1, -1)
                    positions, numbers = keys.where(backend, positions, numbers, positions >= 0)
                    numbers = firsts[numbers >> _PARTITION_SHIFT] + (numbers & ((1 << _PARTITION_SHIFT) - 1))
                    blocks = numbers // block
                    places = (numbers - blocks * block).astype(np.int32)
                    spill_keys(workspace, writer, places, backend.gather(ids, positions), blocks)
                del index, ids
            advance(1)
    return writer.paths


@dataclass(frozen=True)
class Answers:
    paths: Sequence[str]
    first_questions: Mapping[int, int]  # by the first row of a partition
    block: int
    unknown: int  # the id where there is no answer

    def reader(self, workspace: Workspace, first_row: int) -> Callable[[int], Array]:
        """A function that returns the partition's next so many ids, on the host."""
        spill, at = SpillReader(self.paths), self.first_questions[first_row]
        held_block, held = -1, np.empty(0, np.int32)

        def next_ids(count: int) -> Array:
            nonlocal at, held_block, held
            ids, done = np.empty(count, np.int32), 0
            while done < count:
                block, place = divmod(at, self.block)
                if block != held_block:
                    held_block, held = block, np.full(self.block, self.unknown, np.int32)
                    for batch in spill.read(range(block, block + 1), workspace.batch_bytes):
                        places, found = (from_arrow(column).array for column in batch.columns)
                        held[places] = found
                part = held[place : place + count - done]
                ids[done : done + len(part)] = part
                done, at = done + len(part), at + len(part)
            return ids

        return next_ids
