"""Exact counts of distinct values, ranked into a vocabulary."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.key_index import KeyIndex
from etlcli.errors import EtlError
from etlcli.stats.base import Accumulator, Finished, Statistic
from etlcli.stats.ranking import Counted, rank_in_parts
from etlcli.stats.vocabulary import Rare, Vocabulary, write_vocabulary
from etlcli.store.key_spill import read_keys, spilling_keys, table_bytes_for
from etlcli.store.spill import MOST_SHARDS_AT_ONCE, SpillReader, discard
from etlcli.store.workspace import Workspace

_SHARDS = range(MOST_SHARDS_AT_ONCE)
_UNSHARDED = range(MOST_SHARDS_AT_ONCE, MOST_SHARDS_AT_ONCE + 1)
"""Where small tables go, since cutting them up would cost more than reading them twice."""
_WORTH_SHARDING = 1 << 17


class CountsRun(NamedTuple):
    rows: int  # missing values too
    present: int
    spilled: list[str]
    values: Array | Strings | None
    counts: Array | None
    share: float = 0  # of all hashes, if it is a merged shard and the other runs are the rest


class Counter(Accumulator):
    def __init__(self, workspace: Workspace, dtype: np.dtype | None) -> None:
        self._workspace, self._dtype = workspace, dtype
        self.index = KeyIndex(workspace.backend, dtype)
        self._rows = self._present = 0
        self._spilled: list[str] = []

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        for i, column in enumerate(inputs):
            self._rows += len(column.values)
            self.index.add(column, out=positions.get(i))

    def add_counted(self, values: Array | Strings, counts: Array) -> None:
        self.index.add(Column(values), counts)
        if self.memory() > self._workspace.table_bytes // 2:
            self.spill()

    def memory(self) -> int:
        return _memory_of(self.index)

    def spill(self) -> None:
        values, counts = self._drained()
        self._spilled += _spill(
            self._workspace, [(values, counts)], _SHARDS if len(counts) >= _WORTH_SHARDING else _UNSHARDED
        )

    def run(self) -> CountsRun:
        values, counts = self._drained() if self.index.size else (None, None)
        return CountsRun(self._rows, self._present, self._spilled, values, counts)

    def _drained(self) -> Counted:
        values, counts = self.index.values(), self.index.counts()
        self.index = KeyIndex(self._workspace.backend, self._dtype)
        self._present += int(counts.sum())
        return values, counts


@dataclass(frozen=True)
class Counts(Statistic[Vocabulary]):
    key_type: pa.DataType
    first_id: int
    min_count: int
    most_keys: int | None
    members: tuple[pa.DataType, ...] = field(default=(), compare=False)  # of a key that combines several

    fit_type = Vocabulary
    keyed = True

    @property
    def _dtype(self) -> np.dtype | None:
        return dtypes.number_storage(self.key_type)

    def pooled_with(self, other: Any) -> Self:
        if replace(other, key_type=self.key_type) != self:
            raise EtlError("the nodes that share it differ in freq_threshold, max_size or num_buckets, or in capacity")
        if (shared := dtypes.shared_key_type(self.key_type, other.key_type)) is None:
            raise EtlError(f"it has {dtypes.name_of(self.key_type)} keys in one node and {other.key_type} in another")
        return replace(self, key_type=shared)

    def start(self, workspace: Workspace) -> Counter:
        return Counter(workspace, self._dtype)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[Vocabulary]:
        backend, counted = workspace.backend, [CountsRun(*run) for run in runs]
        spilled = [path for run in counted for path in run.spilled]
        rows, present = sum(run.rows for run in counted), sum(run.present for run in counted)

        def written(parts: Iterator[Counted]) -> Vocabulary:
            ranked = self._first(parts, self.most_keys)
            vocabulary = write_vocabulary(workspace, file_stem, self.key_type, self.first_id, ranked, rows, present)
            return self._with_rare(workspace, vocabulary, rare)

        rare = Rare(workspace)
        if (whole := self._merged_in_memory(workspace, counted)) is None:
            return Finished(written(self._ranked_on_disk(workspace, counted, rare)), spent=spilled)
        order = self._order_of(workspace, whole, rare)
        vocabulary = written(iter([(keys.take(backend, whole[0], order), whole[1].take(order))]))
        return Finished(vocabulary, order[: vocabulary.size], spilled)

    def ranked(
        self, workspace: Workspace, runs: Sequence[Sequence[Any]], rare: Rare | None = None
    ) -> Iterator[Counted]:
        """The keys by falling count and rising value, in parts that fit in memory. `rare` gets those left out."""
        if (whole := self._merged_in_memory(workspace, counted := [CountsRun(*run) for run in runs])) is None:
            return self._ranked_on_disk(workspace, counted, rare)
        return iter([keys.by_falling_count(workspace.backend, *self._frequent(workspace, whole, rare, hold=True))])

    def _with_rare(self, workspace: Workspace, vocabulary: Vocabulary, rare: Rare) -> Vocabulary:
        """An update needs their counts, unless there is no room for another key anyway."""
        is_full = vocabulary.size == self.most_keys
        stored = None if is_full or not self.first_id else rare.written(vocabulary.stem, self.key_type)
        rare.discard()
        return vocabulary.model_copy(update={"rare": stored, "is_full": is_full})

    def _order_of(self, workspace: Workspace, whole: Counted, rare: Rare) -> Array:
        """Where the frequent keys are, by rank."""
        order = keys.rank_order(workspace.backend, *self._frequent(workspace, whole, rare, hold=True))
        return (
            order if self.min_count <= 1 else workspace.backend.xp.flatnonzero(whole[1] >= self.min_count).take(order)
        )

    def _ranked_on_disk(self, workspace: Workspace, counted: list[CountsRun], rare: Rare | None) -> Iterator[Counted]:
        def frequent() -> Iterator[tuple[Counted, float]]:
            for part, share in self._merged_on_disk(workspace, counted):
                part = self._frequent(workspace, part, rare, hold=False)
                yield part, share
                del part

        return rank_in_parts(workspace, frequent())

    def _merged_in_memory(self, workspace: Workspace, counted: list[CountsRun]) -> Counted | None:
        if counted[0].share:  # Shards come apart only if they are too large together.
            return None
        held, spilled = _held_and_spilled(counted)
        if len(held) == 1 and not spilled:
            return held[0]
        if (reader := SpillReader(spilled)).size(_SHARDS).rows:
            return None
        return self.merged(workspace, chain(held, read_keys(workspace, reader, _UNSHARDED)))

    def _merged_on_disk(self, workspace: Workspace, counted: list[CountsRun]) -> Iterator[tuple[Counted, float]]:
        held, spilled = _held_and_spilled(counted)
        if share := counted[0].share:
            yield from ((part, share) for part in held)
            return
        own = _spill(workspace, chain(held, read_keys(workspace, SpillReader(spilled), _UNSHARDED)), _SHARDS)
        try:
            yield from self._merged_shards(workspace, SpillReader(spilled + own))
        finally:
            discard(own)

    def merged(
        self, workspace: Workspace, parts: Iterator[Counted], positions: list[Array] | None = None
    ) -> Counted | None:
        """None if the distinct keys outgrow a task's memory. `positions` gets where each part's keys are in it."""
        index = KeyIndex(workspace.backend, self._dtype)
        step = max(workspace.batch_bytes // 32, 1)
        for values, counts in parts:
            if positions is not None:
                positions.append(workspace.backend.xp.empty(len(counts), np.int32))
            for start in range(0, len(counts), step):
                end = min(start + step, len(counts))
                out = positions[-1][start:end] if positions else None
                index.add(Column(keys.between(values, start, end)), counts[start:end], out)
                if _memory_of(index) > workspace.table_bytes and index.size > 1:
                    return None
        return index.values(), index.counts()

    def _merged_shards(self, workspace: Workspace, reader: SpillReader) -> Iterator[tuple[Counted, float]]:
        """Parts that share no key, each with the share of all keys that it can be expected to hold."""
        size = reader.size(_SHARDS)
        needed = table_bytes_for(size.rows, size.bytes - 12 * size.rows if self._dtype is None else 0)
        step = max(int(0.8 * len(_SHARDS) * workspace.table_bytes / max(needed, 1)), 1)
        for first in range(0, len(_SHARDS), step):
            shards = range(first, min(first + step, len(_SHARDS)))
            # Shards that are too large all the same are halved by the next bit of the hash, and read again.
            pending = [(0, 1)]
            while pending:
                remainder, divisor = pending.pop()
                parts = (_of_hash(workspace, part, remainder, divisor) for part in read_keys(workspace, reader, shards))
                if (merged := self.merged(workspace, parts)) is None:
                    pending += [(remainder, 2 * divisor), (remainder + divisor, 2 * divisor)]
                else:
                    held = [merged]  # so that the caller can let go of it
                    del merged
                    yield held.pop(), len(shards) / len(_SHARDS) / divisor

    def _frequent(self, workspace: Workspace, part: Counted, rare: Rare | None, hold: bool) -> Counted:
        if self.min_count <= 1:
            return part
        if rare and self.first_id:
            rare.add(keys.where(workspace.backend, *part, part[1] < self.min_count), hold)
        return keys.where(workspace.backend, *part, part[1] >= self.min_count)

    def _first(self, parts: Iterator[Counted], left: int | None) -> Iterator[Counted]:
        for values, counts in parts:
            counts = counts[:left]
            yield keys.between(values, 0, len(counts)), counts
            if left is not None and (left := left - len(counts)) == 0:
                return
            del values, counts


def _held_and_spilled(counted: list[CountsRun]) -> tuple[list[Counted], list[str]]:
    held = [(run.values, run.counts) for run in counted if run.counts is not None]
    return held, [path for run in counted for path in run.spilled]


def _memory_of(index: KeyIndex) -> int:
    return table_bytes_for(index.size, index.text_bytes)


def _spill(workspace: Workspace, parts: Iterable[Counted], shards: range) -> list[str]:
    with spilling_keys(workspace) as writer:
        for values, counts in parts:
            writer.add(values, counts, shards)
    return writer.paths


def _of_hash(workspace: Workspace, part: Counted, remainder: int, divisor: int) -> Counted:
    if divisor == 1:
        return part
    beyond_shard = keys.salted_hash(workspace.backend, part[0], workspace.salt) // np.uint64(len(_SHARDS))
    return keys.where(workspace.backend, *part, beyond_shard % np.uint64(divisor) == remainder)
