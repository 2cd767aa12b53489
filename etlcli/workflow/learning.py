"""The passes of a fit, each followed by a new plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from etlcli.engine.engine import Engine
from etlcli.engine.fit import Kept, bytes_of, fit_pass
from etlcli.engine.folding import Request
from etlcli.engine.passes import Passes
from etlcli.engine.sampling import Sampler
from etlcli.expr.analysis import table_of
from etlcli.io.inputs import Dataset
from etlcli.ops.base import Feature
from etlcli.stats.base import Fit
from etlcli.stats.profile import ColumnProfile, Profile
from etlcli.store.workspace import Workspace
from etlcli.workflow.graph import Graph
from etlcli.workflow.plan import Plan


class Takeover(Protocol):
    """Statistics that were learnt elsewhere."""

    paths: list[str]

    def check(self, graph: Graph, requests: Mapping[str, Request]) -> None: ...

    def fits(self, requests: Mapping[str, Request], workspace: Workspace) -> dict[str, Fit]:
        """For those of the requests that it can answer."""


class Learning:
    def __init__(
        self,
        engine: Engine,
        datasets: Mapping[str, Dataset],
        planned: Callable[[Mapping[str, Fit]], Plan],
        fits: Mapping[str, Fit],
        sampler: Sampler | None = None,
    ) -> None:
        self._engine, self._datasets, self._planned = engine, datasets, planned
        self._passes = {"": Passes(engine, sampler)}
        self._kept: Kept = {}
        self.fits, self.plan = dict(fits), planned(fits)

    def learn(self, then_transform: bool, takeover: Takeover | None = None) -> None:
        """All that the plan waits for."""
        number = 0
        while levels := self.plan.passes():
            if takeover and (given := takeover.fits(levels[0], self._engine.workspace)):
                self.fits |= given
                self.plan = self._planned(self.fits)
                continue
            number, total = number + 1, number + len(levels)
            tables = {key: table_of(request.inputs) for key, request in levels[0].items()}
            for table in dict.fromkeys(tables.values()):
                name = f"table {table}" if table else "fit"
                name += f" {number}/{total}" if total > 1 else ""
                requests = {key: request for key, request in levels[0].items() if tables[key] == table}
                keep = not table and (then_transform or len(levels) > 1)
                learnt, kept = fit_pass(self._ready(table, self.plan.outputs * then_transform), name, requests, keep)
                self.fits, self._kept = self.fits | learnt, self._kept | kept
            self.plan = self._planned(self.fits)

    def for_transform(self, outputs: Sequence[Feature]) -> Passes:
        for table in [table for table in self._passes if table]:
            self._passes.pop(table).expect([], {}, 0)
        return self._ready("", outputs)

    def profile(self) -> Profile:
        samples = self._passes[""].samples()
        return Profile(
            rows=self._engine.dataset.rows, columns={name: ColumnProfile.of(x) for name, x in samples.items()}
        )

    def _ready(self, table: str, outputs: Sequence[Feature]) -> Passes:
        if table not in self._passes:
            self._passes[table] = Passes(self._engine.over(self._datasets[table]))
        requests = self.plan.requests
        wanted = [*(x for _, x in outputs), *(x for each in self.plan.waiting.values() for x in each.inputs)]
        kept = {
            (requests[key].inputs[i], getattr(self.fits[key], "file", "")): runs
            for (key, i), runs in self._kept.items()
            if key in requests and key not in self.plan.waiting
        }
        self._passes[table].expect(wanted, kept, bytes_of(self._kept))
        return self._passes[table]
