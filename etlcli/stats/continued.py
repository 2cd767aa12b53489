"""Goes on counting into a vocabulary. Its keys stay where they are, and new ones are ranked after them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.column import Column
from etlcli.backends.key_index import KeyIndex
from etlcli.stats.base import Finished
from etlcli.stats.counter import Counter, CountsRun
from etlcli.stats.counts import Counts
from etlcli.stats.key_file import KEYS, KeyFile, batch_rows_for
from etlcli.stats.merging import Shard, Whole
from etlcli.stats.ranking import Counted
from etlcli.stats.vocabulary import Rare, Vocabulary, write_vocabulary
from etlcli.store.key_spill import KeyWriter, read_keys, spilling_keys
from etlcli.store.spill import MOST_SHARDS_AT_ONCE, SpillReader, discard
from etlcli.store.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Continued(Counts):
    """Only the new keys are indexed. The old ones stream past them, so the vocabulary need not fit in memory."""

    earlier: Vocabulary
    earlier_folder: str

    def finish_from(
        self, workspace: Workspace, runs: Sequence[Sequence[Any]], shards: Sequence[Shard | None], file_stem: str
    ) -> Finished[Vocabulary]:
        earlier, counted = self.earlier, [CountsRun(*run) for run in runs]
        candidates, room = self.start(workspace), None if self.most_keys is None else self.most_keys - earlier.size
        merged = self.merging(workspace).merged(counted, shards)
        parts = iter([merged.counted]) if isinstance(merged, Whole) else (part for part, _ in merged)
        del merged
        with spilling_keys(workspace) as gains:
            for part in parts:
                self._match(workspace, part, gains, candidates if room is None or room > 0 else None)
                del part
        for values, counts in self._blocks(workspace, earlier.rare) if earlier.rare else ():
            candidates.add_counted(values, counts)
        run, rare = candidates.run(), Rare(workspace)
        added = self._first(self.ranked(workspace, [run], rare), room if room is None else max(room, 0))
        rows = earlier.counted + sum(each.rows for each in counted)
        present = earlier.counted - earlier.missing_count + sum(each.present for each in counted)
        ranked = chain(self._with_gains(workspace, SpillReader(gains.paths)), added)
        vocabulary = write_vocabulary(workspace, file_stem, self.key_type, earlier.first_id, ranked, rows, present)
        vocabulary = self._with_rare(workspace, vocabulary.model_copy(update={"unused_ids": earlier.unused_ids}), rare)
        discard([*gains.paths, *run.spilled])
        return Finished(vocabulary, spent=[path for each in counted for path in each.spilled])

    def _blocks(self, workspace: Workspace, stored: KeyFile, counts: bool = True) -> Iterator[Any]:
        """In the new keys' type, which may be wider."""
        widened = stored.model_copy(update={"key_type": dtypes.name_of(self.key_type)})
        names = [KEYS, "count"] if counts else [KEYS]
        for block in widened.blocks(replace(workspace, fitted=self.earlier_folder), names, range(stored.size)):
            yield [column.values for column in block]

    def _shard_rows(self, workspace: Workspace) -> int:
        return max(batch_rows_for(workspace, 1, 0), -(-self.earlier.size // MOST_SHARDS_AT_ONCE))

    def _match(self, workspace: Workspace, part: Counted, gains: KeyWriter, candidates: Counter | None) -> None:
        """The counts of the keys that have an id are spilled by their places, and the others become candidates."""
        backend, xp, (values, counts), at = workspace.backend, workspace.backend.xp, part, 0
        # Most old keys are absent, and a sparse table tells so from one slot.
        index, is_new = KeyIndex.of(backend, values, sparse_to=1 << 21), xp.ones(len(counts), bool)
        for [old] in self._blocks(workspace, self.earlier, counts=False) if len(counts) else ():
            found = index.find(Column(old), 0, -1, -1)
            places = xp.flatnonzero(found >= 0)
            found, places = found[places], places + at
            is_new[found] = False
            gains.add(places, counts[found], (places // self._shard_rows(workspace)).astype(np.int32))
            at += len(old)
        del index
        if candidates:
            candidates.add_counted(*keys.where(backend, values, counts, is_new))

    def _with_gains(self, workspace: Workspace, reader: SpillReader) -> Iterator[Counted]:
        xp, size, at = workspace.backend.xp, self._shard_rows(workspace), 0
        gains = xp.empty(0, np.int64)  # of the keys from `at` on
        for values, counts in self._blocks(workspace, self.earlier):
            while len(gains) < len(counts):
                shard = (at + len(gains)) // size
                more = xp.zeros(min(size, self.earlier.size - shard * size), np.int64)
                for places, gained in read_keys(workspace, reader, range(shard, shard + 1)):
                    more[Column(places).array - shard * size] = gained
                gains = xp.concatenate([gains, more]) if len(gains) else more
            yield values, counts + gains[: len(counts)]
            gains, at = gains[len(counts) :], at + len(counts)
