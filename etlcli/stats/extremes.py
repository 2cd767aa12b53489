"""The exact lowest and highest value."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from etlcli.backends.column import Array, Column
from etlcli.errors import EtlError
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic, rounded
from etlcli.store.workspace import Workspace


class ExtremesFit(Fit):
    kind: Literal["extremes"] = "extremes"
    min: int | float | None  # None if there were no values
    max: int | float | None

    def identity(self) -> object:
        return [rounded(self.min), rounded(self.max)]

    def bounds(self) -> tuple[int | float, int | float]:
        if self.min is None or self.max is None:
            raise EtlError("has no values to learn from: every row is missing")
        return self.min, self.max


class _Ends(Accumulator):
    def __init__(self) -> None:
        self._ends: list[Any] = []

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        for column in inputs:
            if len(values := column.array if column.valid is None else column.array[column.valid]):
                seen = [*self._ends, values.min().item() + 0, values.max().item() + 0]
                self._ends = [min(seen), max(seen)]

    def run(self) -> Sequence[Any]:
        return self._ends


class Extremes(Statistic[ExtremesFit]):
    fit_type = ExtremesFit

    def start(self, workspace: Workspace) -> Accumulator:
        return _Ends()

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[ExtremesFit]:
        ends = [end for run in runs for end in run]
        if any(np.isinf(float(end)) for end in ends):
            raise EtlError("holds an infinity; Clip it first")
        return Finished(ExtremesFit(min=min(ends, default=None), max=max(ends, default=None)))
