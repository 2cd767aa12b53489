"""Merges a count's runs in memory. Large ones go by shards of the keys' hashes, so that many threads can share them."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array
from etlcli.stats.counts import Counts, CountsRun
from etlcli.stats.ranking import Counted
from etlcli.store.key_spill import table_bytes_for, text_bytes_of
from etlcli.store.workspace import Workspace

_WORTH_SHARING_KEYS = 1 << 18


class Shard(NamedTuple):
    counted: Counted
    chosen: list[Array]  # for each run, those of its keys that are in this shard
    places: list[Array]  # and where they are in it


class Merged(NamedTuple):
    runs: Sequence[Sequence[Any]]
    """One, unless some of it is on disk or it outgrows a task's memory."""
    places: Sequence[Array] = ()
    """If several runs became one: for each, where its keys are in that."""

    def ranks(self, backend: Backend, order: Array) -> list[Array]:
        """For each of the runs that became one, where its keys are in `order`, or -1."""
        counts: Array = CountsRun(*self.runs[0]).counts
        ranks = backend.xp.full(len(counts), -1, np.int32)
        ranks[order] = backend.xp.arange(len(order), dtype=np.int32)
        return [backend.gather(ranks, own) for own in self.places] or [ranks]


class Merging(NamedTuple):
    workspace: Workspace
    statistic: Counts

    def shards_of(self, run: Sequence[Any], count: int) -> Array:
        """For each of its keys."""
        values, _ = self._counted(CountsRun(*run))
        hashes = keys.salted_hash(self.workspace.backend, values, self.workspace.salt) >> np.uint64(32)
        return (hashes * np.uint64(count) >> np.uint64(32)).astype(np.min_scalar_type(count))

    def shard(self, runs: Sequence[Sequence[Any]], shards: Sequence[Array], number: int) -> Shard | None:
        """None unless the runs are large and in memory, and the shard fits there too."""
        own, backend, places = [CountsRun(*run) for run in runs], self.workspace.backend, list[Array]()
        if any(run.spilled for run in own) or sum(map(len, shards)) < _WORTH_SHARING_KEYS:
            return None
        chosen = [backend.xp.flatnonzero(each == number).astype(np.int32) for each in shards]
        parts = (
            (keys.take(backend, values, rows), backend.gather(counts, rows))
            for (values, counts), rows in zip(map(self._counted, own), chosen, strict=True)
        )
        counted = self.statistic.merged(self.workspace, parts, places)
        return counted and Shard(counted, chosen, places)

    def whole(self, runs: Sequence[Sequence[Any]], shards: Sequence[Shard | None]) -> Merged:
        """From the shards, if they were all merged."""
        own, places = [CountsRun(*run) for run in runs], list[Array]()
        if any(run.spilled for run in own):
            return Merged(runs)
        totals = sum(run.rows for run in own), sum(run.present for run in own)
        if shards and all(shards):
            return self._joined([shard for shard in shards if shard], *totals)
        parts = map(self._counted, own)
        counted = next(parts) if len(own) == 1 else self.statistic.merged(self.workspace, parts, places)
        return Merged([CountsRun(*totals, [], *counted)], places) if counted else Merged(runs)

    def _joined(self, shards: Sequence[Shard], rows: int, present: int) -> Merged:
        backend, (values, counts) = self.workspace.backend, zip(*(shard.counted for shard in shards), strict=True)
        *starts, size = accumulate(map(len, counts), initial=0)
        if table_bytes_for(size, sum(map(text_bytes_of, values))) > self.workspace.table_bytes:
            first, *rest = (CountsRun(0, 0, [], *shard.counted, 1 / len(shards)) for shard in shards)
            return Merged([first._replace(rows=rows, present=present), *rest])
        places = []
        for run in range(len(shards[0].chosen)):
            places.append(backend.xp.empty(sum(len(shard.chosen[run]) for shard in shards), np.int32))
            for shard, start in zip(shards, starts, strict=True):
                places[run][shard.chosen[run]] = shard.places[run] + np.int32(start)
        whole = keys.concatenate(backend, list(values)), backend.xp.concatenate(counts)
        return Merged([CountsRun(rows, present, [], *whole)], places)

    def _counted(self, run: CountsRun) -> Counted:
        if run.counts is not None:
            return run.values, run.counts
        empty = self.statistic.start(self.workspace).index
        return empty.values(), empty.counts()
