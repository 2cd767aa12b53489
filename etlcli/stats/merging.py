"""Merges a count's runs, in memory if they fit. Large ones go by shards of their hashes, which threads can share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.backends.key_index import KeyIndex
from etlcli.stats.counter import SHARDS, UNSHARDED, CountsRun, memory_of, spill_counted
from etlcli.stats.ranking import Counted
from etlcli.store.key_spill import read_keys, table_bytes_for, text_bytes_of
from etlcli.store.spill import SpillReader, discard
from etlcli.store.workspace import Workspace

_WORTH_SHARING_KEYS = 1 << 18


class Shard(NamedTuple):
    counted: Counted
    chosen: list[Array]  # for each run, those of its keys that are in this shard
    places: list[Array]  # and where they are in it


class Whole(NamedTuple):
    counted: Counted
    places: Sequence[Array] = ()  # for each run, where the keys that it held are; none if it was the only one

    def ranks(self, backend: Backend, order: Array) -> list[Array]:
        """For each run, where the keys that it held are in `order`, or -1."""
        ranks = backend.xp.full(len(self.counted[1]), -1, np.int32)
        ranks[order] = backend.xp.arange(len(order), dtype=np.int32)
        return [backend.gather(ranks, own) for own in self.places] or [ranks]


type Parts = Iterator[tuple[Counted, float]]
"""They share no key, and each comes with the share of all keys that it can be expected to hold."""


class Merging(NamedTuple):
    workspace: Workspace
    dtype: np.dtype | None  # of the keys; None means strings

    def shards_of(self, run: Sequence[Any], count: int) -> Array | None:
        """For each of its keys, unless some are on disk."""
        if (own := CountsRun(*run)).spilled:
            return None
        hashes = keys.salted_hash(self.workspace.backend, self._held(own)[0], self.workspace.salt) >> np.uint64(32)
        return (hashes * np.uint64(count) >> np.uint64(32)).astype(np.min_scalar_type(count))

    def shard(self, runs: Sequence[Sequence[Any]], shards: Sequence[Array | None], number: int) -> Shard | None:
        """None unless the runs are large and in memory, and the shard fits there too."""
        backend, places, known = self.workspace.backend, list[Array](), [x for x in shards if x is not None]
        if len(known) < len(runs) or sum(map(len, known)) < _WORTH_SHARING_KEYS:
            return None
        chosen = [backend.xp.flatnonzero(each == number).astype(np.int32) for each in known]
        parts = (
            (keys.take(backend, values, rows), backend.gather(counts, rows))
            for (values, counts), rows in zip((self._held(CountsRun(*run)) for run in runs), chosen, strict=True)
        )
        counted = self._in_memory(parts, list(map(len, chosen)), places)
        return counted and Shard(counted, chosen, places)

    def merged(self, runs: Sequence[CountsRun], shards: Sequence[Shard | None] = ()) -> Whole | Parts:
        """From the shards, if they were all merged."""
        if shards and all(shards):
            return self._joined([shard for shard in shards if shard])
        held, places = list(map(self._held, runs)), list[Array]()
        if not (spilled := [path for run in runs for path in run.spilled]) and len(held) == 1:
            return Whole(held[0])
        if not (reader := SpillReader(spilled)).size(SHARDS).rows:
            parts = chain(held, read_keys(self.workspace, reader, UNSHARDED))
            if counted := self._in_memory(parts, [len(counts) for _, counts in held], None if spilled else places):
                return Whole(counted, places)
        return self._on_disk([part for part in held if len(part[1])], spilled)

    def _held(self, run: CountsRun) -> Counted:
        if run.counts is not None:
            return run.values, run.counts
        empty = KeyIndex(self.workspace.backend, self.dtype)
        return empty.values(), empty.counts()

    def _joined(self, shards: Sequence[Shard]) -> Whole | Parts:
        backend, (values, counts) = self.workspace.backend, zip(*(shard.counted for shard in shards), strict=True)
        *starts, size = accumulate(map(len, counts), initial=0)
        if table_bytes_for(size, sum(map(text_bytes_of, values))) > self.workspace.table_bytes:
            return ((shard.counted, 1 / len(shards)) for shard in shards)
        places = []
        for run in range(len(shards[0].chosen)):
            places.append(backend.xp.empty(sum(len(shard.chosen[run]) for shard in shards), np.int32))
            for shard, start in zip(shards, starts, strict=True):
                places[run][shard.chosen[run]] = shard.places[run] + np.int32(start)
        return Whole((keys.concatenate(backend, list(values)), backend.xp.concatenate(counts)), places)

    def _in_memory(
        self, parts: Iterable[Counted], sizes: Sequence[int] = (), places: list[Array] | None = None
    ) -> Counted | None:
        """None if the distinct keys outgrow a task's memory.

        `sizes` are the parts', as far as they are known. `places` gets where each part's keys are in the result.
        """
        workspace, index = self.workspace, KeyIndex(self.workspace.backend, self.dtype)
        # The parts may all have the same keys, so this is at most twice what is needed.
        if table_bytes_for(expected := sum(sorted(sizes)[-2:])) <= workspace.table_bytes:
            index.reserve(expected)
        step = max(workspace.batch_bytes // 32, 1)
        for values, counts in parts:
            if places is not None:
                places.append(workspace.backend.xp.empty(len(counts), np.int32))
            for start in range(0, len(counts), step):
                end = min(start + step, len(counts))
                out = places[-1][start:end] if places else None
                index.add(Column(keys.between(values, start, end)), counts[start:end], out)
                if memory_of(index) > workspace.table_bytes and index.size > 1:
                    return None
        return index.values(), index.counts()

    def _on_disk(self, held: list[Counted], spilled: list[str]) -> Parts:
        workspace = self.workspace
        own = spill_counted(workspace, chain(held, read_keys(workspace, SpillReader(spilled), UNSHARDED)), SHARDS)
        try:
            yield from self._spilled_shards(SpillReader(spilled + own))
        finally:
            discard(own)

    def _spilled_shards(self, reader: SpillReader) -> Parts:
        workspace, size = self.workspace, reader.size(SHARDS)
        needed = table_bytes_for(size.rows, size.bytes - 12 * size.rows if self.dtype is None else 0)
        step = max(int(0.8 * len(SHARDS) * workspace.table_bytes / max(needed, 1)), 1)
        for first in range(0, len(SHARDS), step):
            shards = range(first, min(first + step, len(SHARDS)))
            # Shards that are too large all the same are halved by the next bit of the hash, and read again.
            pending = [(0, 1)]
            while pending:
                remainder, divisor = pending.pop()
                parts = (_of_hash(workspace, part, remainder, divisor) for part in read_keys(workspace, reader, shards))
                if (merged := self._in_memory(parts)) is None:
                    pending += [(remainder, 2 * divisor), (remainder + divisor, 2 * divisor)]
                else:
                    held = [merged]  # so that the caller can let go of it
                    del merged
                    yield held.pop(), len(shards) / len(SHARDS) / divisor


def _of_hash(workspace: Workspace, part: Counted, remainder: int, divisor: int) -> Counted:
    if divisor == 1:
        return part
    beyond_shard = keys.salted_hash(workspace.backend, part[0], workspace.salt) // np.uint64(len(SHARDS))
    return keys.where(workspace.backend, *part, beyond_shard % np.uint64(divisor) == remainder)
