"""Counts distinct values within one task, and spills them by hash when they outgrow it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.key_index import KeyIndex
from etlcli.stats.base import Accumulator
from etlcli.stats.ranking import Counted
from etlcli.store.key_spill import spilling_keys, table_bytes_for
from etlcli.store.spill import MOST_SHARDS_AT_ONCE
from etlcli.store.workspace import Workspace

SHARDS = range(MOST_SHARDS_AT_ONCE)
UNSHARDED = range(MOST_SHARDS_AT_ONCE, MOST_SHARDS_AT_ONCE + 1)
"""Where small tables go, since cutting them up would cost more than reading them twice."""
_WORTH_SHARDING = 1 << 17


class CountsRun(NamedTuple):
    rows: int  # missing values too
    present: int
    spilled: list[str]
    values: Array | Strings | None
    counts: Array | None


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
        return memory_of(self.index)

    def spill(self) -> None:
        values, counts = self._drained()
        self._spilled += spill_counted(
            self._workspace, [(values, counts)], SHARDS if len(counts) >= _WORTH_SHARDING else UNSHARDED
        )

    def run(self) -> CountsRun:
        values, counts = self._drained() if self.index.size else (None, None)
        return CountsRun(self._rows, self._present, self._spilled, values, counts)

    def _drained(self) -> Counted:
        values, counts = self.index.values(), self.index.counts()
        self.index = KeyIndex(self._workspace.backend, self._dtype)
        self._present += int(counts.sum())
        return values, counts


def memory_of(index: KeyIndex) -> int:
    return table_bytes_for(index.size, index.text_bytes)


def spill_counted(workspace: Workspace, parts: Iterable[Counted], shards: range) -> list[str]:
    with spilling_keys(workspace) as writer:
        for values, counts in parts:
            writer.add(values, counts, shards)
    return writer.paths
