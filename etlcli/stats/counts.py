"""Exact counts of distinct values, ranked into a vocabulary."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.column import Array
from etlcli.errors import EtlError
from etlcli.stats.base import Finished, Statistic
from etlcli.stats.counter import Counter, CountsRun
from etlcli.stats.merging import Merging, Parts, Shard, Whole
from etlcli.stats.ranking import Counted, rank_in_parts
from etlcli.stats.vocabulary import Rare, Vocabulary, write_vocabulary
from etlcli.store.workspace import Workspace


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

    def merging(self, workspace: Workspace) -> Merging:
        return Merging(workspace, self._dtype)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[Vocabulary]:
        return self.finish_from(workspace, runs, (), file_stem)

    def finish_from(
        self, workspace: Workspace, runs: Sequence[Sequence[Any]], shards: Sequence[Shard | None], file_stem: str
    ) -> Finished[Vocabulary]:
        backend, counted = workspace.backend, [CountsRun(*run) for run in runs]
        spilled = [path for run in counted for path in run.spilled]
        rows, present = sum(run.rows for run in counted), sum(run.present for run in counted)

        def written(parts: Iterator[Counted]) -> Vocabulary:
            ranked = self._first(parts, self.most_keys)
            vocabulary = write_vocabulary(workspace, file_stem, self.key_type, self.first_id, ranked, rows, present)
            return self._with_rare(workspace, vocabulary, rare)

        rare, merged = Rare(workspace), self.merging(workspace).merged(counted, shards)
        if not isinstance(merged, Whole):
            return Finished(written(self._ranked_in_parts(workspace, merged, rare)), spent=spilled)
        (values, counts), order = merged.counted, self._order_of(workspace, merged.counted, rare)
        vocabulary = written(iter([(keys.take(backend, values, order), counts.take(order))]))
        return Finished(vocabulary, partial(merged.ranks, backend, order[: vocabulary.size]), spilled)

    def ranked(
        self, workspace: Workspace, runs: Sequence[Sequence[Any]], rare: Rare | None = None
    ) -> Iterator[Counted]:
        """The keys by falling count and rising value, in parts that fit in memory. `rare` gets those left out."""
        merged = self.merging(workspace).merged([CountsRun(*run) for run in runs])
        if not isinstance(merged, Whole):
            return self._ranked_in_parts(workspace, merged, rare)
        frequent = self._frequent(workspace, merged.counted, rare, hold=True)
        return iter([keys.by_falling_count(workspace.backend, *frequent)])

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

    def _ranked_in_parts(self, workspace: Workspace, parts: Parts, rare: Rare | None) -> Iterator[Counted]:
        def frequent() -> Parts:
            for part, share in parts:
                part = self._frequent(workspace, part, rare, hold=False)
                yield part, share
                del part

        return rank_in_parts(workspace, frequent())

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
