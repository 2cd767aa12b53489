"""How many of some conditions are true."""

from collections.abc import Mapping, Sequence
from typing import Any

from etlcli.backends.column import Array, Column
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic
from etlcli.store.workspace import Workspace


class ShareFit(Fit):
    true: int
    total: int

    def identity(self) -> object:
        return [self.true, self.total]


class _Tally(Accumulator):
    def __init__(self) -> None:
        self._true = self._total = 0

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        for column in inputs:
            self._true, self._total = self._true + int(column.array.sum()), self._total + len(column.array)

    def run(self) -> Sequence[Any]:
        return self._true, self._total


class Share(Statistic[ShareFit]):
    """Its inputs are never missing."""

    fit_type = ShareFit

    def start(self, workspace: Workspace) -> Accumulator:
        return _Tally()

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[ShareFit]:
        return Finished(ShareFit(true=sum(run[0] for run in runs), total=sum(run[1] for run in runs)))
