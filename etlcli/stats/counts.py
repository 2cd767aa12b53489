"""Exact counts of distinct values, ranked into a vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.key_index import KeyIndex
from etlcli.stats.base import Accumulator, Statistic
from etlcli.stats.vocabulary import Vocabulary


class CountedRun(NamedTuple):
    values: Array | Strings
    counts: Array
    rows: int  # missing values too


class _Counter(Accumulator):
    def __init__(self, index: KeyIndex) -> None:
        self._index, self._rows = index, 0

    def add(self, column: Column, positions: Array | None) -> None:
        self._rows += len(column.values)
        self._index.add(column, out=positions)

    def run(self) -> CountedRun:
        return CountedRun(self._index.values(), self._index.counts(), self._rows)


@dataclass(frozen=True)
class Counts(Statistic[Vocabulary]):
    key_type: pa.DataType
    first_id: int
    min_count: int
    most_keys: int | None

    keyed = True

    def start(self, backend: Backend) -> Accumulator:
        return _Counter(self._new_index(backend))

    def finish(self, backend: Backend, runs: Sequence[CountedRun], folder: Path, file_stem: str) -> Vocabulary:
        values, counts = runs[0][:2] if len(runs) == 1 else self._merged(backend, runs)
        present = int(counts.sum())
        if self.min_count > 1:
            frequent = backend.xp.flatnonzero(counts >= self.min_count)
            values, counts = keys.take(backend, values, frequent), counts[frequent]
        values, counts = keys.by_falling_count(backend, values, counts)
        counts = counts[: self.most_keys]
        values = keys.between(values, 0, len(counts))
        vocabulary = Vocabulary(
            file=f"vocabularies/{file_stem}.parquet",
            key_type=dtypes.name_of(self.key_type),
            first_id=self.first_id,
            size=len(counts),
            missing_count=sum(run.rows for run in runs) - present,
            rare_count=present - int(counts.sum()),
            checksum=Vocabulary.checksum_of(backend, values),
        )
        vocabulary.save(backend, folder, values, counts)
        return vocabulary

    def _merged(self, backend: Backend, runs: Sequence[CountedRun]) -> tuple[Array | Strings, Array]:
        index = self._new_index(backend)
        for run in runs:
            index.add(Column(run.values), run.counts)
        return index.values(), index.counts()

    def _new_index(self, backend: Backend) -> KeyIndex:
        return KeyIndex(backend, None if dtypes.is_text(self.key_type) else dtypes.storage(self.key_type))
