"""Count, mean, standard deviation and range."""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column
from etlcli.errors import EtlError
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic
from etlcli.store.workspace import Workspace


class MomentsFit(Fit):
    kind: Literal["moments"] = "moments"
    count: int
    mean: float
    std: float  # divides by count - 1
    min: float
    max: float

    def identity(self) -> object:
        scale = max(abs(self.min), abs(self.max)) or 1.0
        shape = [round(value / scale, 9) + 0.0 for value in (self.mean, self.std, self.min, self.max)]  # -0 + 0 is 0
        return [self.count, f"{scale:.9g}", *shape]


class _Run(NamedTuple):
    rows: int = 0
    mean: float = 0.0
    squares: float = 0.0  # of distances from the mean: raw squares would cancel on timestamps
    min: float = math.inf
    max: float = -math.inf


def _merged(a: _Run, b: _Run) -> _Run:
    if not a.rows or not b.rows:
        return a if a.rows else b
    rows, shift = a.rows + b.rows, b.mean - a.mean
    squares = a.squares + b.squares + shift * shift * a.rows * b.rows / rows
    return _Run(rows, a.mean + shift * b.rows / rows, squares, min(a.min, b.min), max(a.max, b.max))


class _Sums(Accumulator):
    def __init__(self, backend: Backend) -> None:
        self._backend, self._run = backend, _Run()

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        for column in inputs:
            self._add(column)

    def _add(self, column: Column) -> None:
        xp, values = self._backend.xp, self._backend.present(column).astype(np.float64, copy=False)
        if not len(values):
            return
        with np.errstate(all="ignore"):  # `finish` reports infinities.
            mean = values.sum() / len(values)
            distances = values - mean
            sums = xp.stack([mean, xp.square(distances, out=distances).sum(), values.min(), values.max()])
        self._run = _merged(self._run, _Run(len(values), *sums.tolist()))

    def run(self) -> _Run:
        return self._run


class Moments(Statistic[MomentsFit]):
    fit_type = MomentsFit

    def start(self, workspace: Workspace) -> Accumulator:
        return _Sums(workspace.backend)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[MomentsFit]:
        total = reduce(_merged, (_Run(*run) for run in runs), _Run())
        if not total.rows:
            raise EtlError("has no values to learn from: every row is missing")
        if not all(map(math.isfinite, total)) or (total.squares == 0 and total.min < total.max):
            raise EtlError(f"cannot measure the spread of values from {total.min:g} to {total.max:g}; Clip them first")
        std = math.sqrt(total.squares / max(total.rows - 1, 1))
        return Finished(MomentsFit(count=total.rows, mean=total.mean, std=std, min=total.min, max=total.max))
