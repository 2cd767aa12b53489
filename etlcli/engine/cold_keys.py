"""Looks up the keys of a vocabulary that does not fit in memory, and returns their ids in row order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etlcli.backends import keys
from etlcli.backends.arrow import from_arrow, from_numpy
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.progress import Advance
from etlcli.stats.vocabulary import Vocabulary
from etlcli.store.key_spill import read_all_keys, read_keys, spill_keys, table_bytes_for
from etlcli.store.spill import SpillReader, spilling
from etlcli.store.workspace import Workspace

_PARTITION_SHIFT = 40


class Layout(NamedTuple):
    shards: int  # of the keys, by hash
    tasks: int  # that match them
    block: int  # answers that come back from disk together


def layout_for(workspace: Workspace, vocabulary: Vocabulary, threads: int) -> Layout:
    shards = max(table_bytes_for(vocabulary.size, vocabulary.text_bytes) // workspace.table_bytes + 1, threads)
    return Layout(shards, threads, max(workspace.batch_bytes // 64, 1))


def question_number(partition: int, earlier_in_partition: int) -> int:
    """Until every partition has been read, none knows how many questions come before its own."""
    return (partition << _PARTITION_SHIFT) + earlier_in_partition


def spill_vocabulary(
    workspace: Workspace, vocabulary: Vocabulary, hot_size: int, shards: int, advance: Advance
) -> list[str]:
    at = 0
    with spilling(workspace) as writer:
        for values in vocabulary.read(workspace, vocabulary.size):
            hot = min(max(hot_size - at, 0), len(values))
            ids = workspace.backend.xp.arange(hot, len(values), dtype=np.int64) + (vocabulary.first_id + at)
            spill_keys(workspace, writer, keys.between(values, hot, len(values)), ids, shards)
            at += len(values)
            advance(0)
    return writer.paths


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
                index, ids = KeyIndex.of(backend, values), ids.astype(np.int32)
                del values
                for asked, numbers in read_keys(workspace, questions, alone):
                    positions = index.find(Column(asked), 0, -1, -1)
                    positions, numbers = keys.where(backend, positions, numbers, positions >= 0)
                    numbers = firsts[numbers >> _PARTITION_SHIFT] + (numbers & ((1 << _PARTITION_SHIFT) - 1))
                    blocks = numbers // block
                    found = [(numbers - blocks * block).astype(np.int32), backend.gather(ids, positions)]
                    arrays = [from_numpy(backend.to_host(array)) for array in found]
                    writer.add(pa.RecordBatch.from_arrays(arrays, ["place", "id"]), backend.to_host(blocks))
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
