"""Holds new data against a fit: its columns, missing values, unknown keys and distributions."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from etlcli import dtypes
from etlcli.engine.engine import Engine
from etlcli.engine.fit import fit_pass
from etlcli.engine.folding import Request
from etlcli.engine.passes import Passes
from etlcli.engine.runner import Runner
from etlcli.engine.sampling import Sampler
from etlcli.engine.settings import Settings
from etlcli.errors import BadColumn, BadRow, suggestion
from etlcli.expr import nodes
from etlcli.expr.analysis import input_names, table_of
from etlcli.expr.nodes import Check, Expr, Lookup, call, walk
from etlcli.expr.times import epoch_unit
from etlcli.expr.values import is_present
from etlcli.io.folders import Draft
from etlcli.io.inputs import Input
from etlcli.selectors import select
from etlcli.stats.profile import ColumnProfile, Commonest, Sampled, Spread
from etlcli.stats.share import Share
from etlcli.stats.vocabulary import Vocabulary
from etlcli.tools.reading import scratch
from etlcli.tools.vocabulary_sizes import coverage_of
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.planner import Situation, make_plan
from etlcli.workflow.sources import Sources, opened

Measure = Literal["missing", "unknown", "shift"]

DEFAULT_LIMITS: dict[Measure, float] = {"missing": 0.05, "unknown": 0.05, "shift": 0.1}
_SURE = 3.3
"""Standard errors that a rate passes by chance once in a thousand times."""


@dataclass(frozen=True)
class Finding:
    column: str | None
    check: Literal["schema", "rows", "transform", "missing", "unknown", "shift", "length_shift"]
    drift: bool
    message: str
    fitted: float | None = None
    now: float | None = None
    limit: float | None = None


@dataclass
class Report:
    workflow_id: str
    rows: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def drift(self) -> bool:
        return any(finding.drift for finding in self.findings)

    def as_data(self) -> dict[str, Any]:
        return {"drift": self.drift, **asdict(self)}


class Limits(NamedTuple):
    given: Mapping[Measure, Sequence[tuple[str, float]]]  # selectors and their limits; a later one wins
    ignored: Sequence[str]


def check(fitted: Fitted, paths: Sequence[str], limits: Limits, settings: Settings) -> Report:
    with settings.runner() as runner:
        checker = _Checker(fitted, limits, settings, runner)
        while True:  # Each fault is noted, and the rest is checked without its column.
            source = opened(fitted.graph, "", paths, checker.columns)
            try:
                with scratch(settings, runner, source) as draft:
                    return checker.checked(source, draft)
            except BadColumn as error:
                if error.column in checker.faults or error.column not in checker.columns:
                    raise
                checker.faults[error.column] = str(error)


class _Checker:
    def __init__(self, fitted: Fitted, limits: Limits, settings: Settings, runner: Runner) -> None:
        self._fitted, self._settings, self._runner, self._profile = fitted, settings, runner, fitted.profile()
        self._plan = fitted.plan(fitted.graph, Situation("eval", False))
        self.faults: dict[str, str] = {}
        self._types = {x.name: x.type for x in fitted.columns[""]}
        untagged = dict.fromkeys(self._types, ())
        self._ignored = {name for selector in limits.ignored for name in select(selector, untagged)}
        self.columns = [name for name in self._profile.columns if name not in self._ignored]
        self._limits = {
            measure: {
                name: limit for selector, limit in limits.given.get(measure, ()) for name in select(selector, untagged)
            }
            for measure in DEFAULT_LIMITS
        }

    def checked(self, source: Input, draft: Draft) -> Report:
        fitted, names = self._fitted, [x for x in self.columns if x in source.names and x not in self.faults]
        source.expect(fitted.columns[""])
        source.fields(names)
        columns, datasets = Sources({"": source}).read(
            {"": names}, self._plan, fitted.columns, self._settings, self._runner, draft
        )
        report = Report(fitted.manifest.output.workflow_id, datasets[""].rows, list(self._schema(source.names)))
        if not report.rows:
            report.findings.append(Finding(None, "rows", True, "the input has no rows"))
            return report
        has_all = set(self._plan.input_columns()) <= set(source.names)
        plan = make_plan(
            fitted.graph, columns, fitted.manifest.statistics, Situation("eval" if has_all else "serve", False)
        )
        hashed = {
            name: isinstance(self._profile.columns[name].values, Commonest)
            or dtypes.is_text(dtypes.element(datasets[""].types[name]))
            for name in names
        }
        engine = Engine(self._settings, self._runner, datasets[""], draft, fitted.folder)
        passes = Passes(engine, Sampler.start(draft.journal, hashed, report.rows))
        report.findings += self._of_outputs(passes, plan.roots, set(names))
        for name, sampled in passes.samples().items():
            report.findings += self._of_column(name, self._profile.columns[name], sampled)
        order = {name: i for i, name in enumerate(self._types)}
        report.findings.sort(key=lambda finding: order.get((finding.column or "").partition(", ")[0], len(order)))
        return report

    def _schema(self, offered: Collection[str]) -> Iterator[Finding]:
        needed = self._fitted.plan(self._fitted.graph, Situation("serve", False)).request_columns()
        for name in (name for name in self.columns if name not in offered):
            if name in needed:
                yield Finding(
                    name,
                    "schema",
                    True,
                    f"is absent; {suggestion(name, set(offered) - set(self._types))}".removesuffix("; there are none"),
                )
            else:
                yield Finding(name, "schema", False, "is absent, and only training and evaluating need it")
        yield from (Finding(name, "schema", True, message) for name, message in self.faults.items())
        yield from (Finding(x, "schema", False, "is new, and not used") for x in offered if x not in self._types)

    def _of_outputs(self, passes: Passes, roots: Sequence[Expr], readable: set[str]) -> Iterator[Finding]:
        def can_compute(x: Expr) -> bool:
            return set(input_names([x])) <= readable

        lookups: dict[str, list[Lookup]] = {}
        for node in walk(roots):
            if isinstance(node, Lookup) and node.table.first_id and not table_of([node.key]) and can_compute(node):
                lookups.setdefault(node.table.file, []).append(node)
        asked = {file: [call("equal", x, x.unknown) for x in each] for file, each in lookups.items()}
        # Computing an output that checks its values shows whether a transform would stop at one.
        guarded = [x for x in roots if can_compute(x) and any(isinstance(node, Check) for node in walk([x]))]
        asked |= {f"output {i}": [is_present(x)] for i, x in enumerate(guarded)}
        # So that this pass also samples the columns that nothing above reads.
        unread = sorted(readable - set(input_names(x for inputs in asked.values() for x in inputs)))
        asked |= {f"column {name}": [is_present(nodes.Input(name))] for name in unread}
        try:
            fits = self._shares(passes, "check", asked)
        except BadRow as error:
            yield Finding(None, "transform", True, f"a transform would fail: {error}")
            unguarded = [file for file, each in lookups.items() if not any(isinstance(x, Check) for x in walk(each))]
            fits = self._shares(passes, "check keys", {file: asked[file] for file in unguarded})
        for file in (file for file in lookups if file in fits and fits[file].total):
            yield self._unknown(lookups[file], fits[file].true, fits[file].total)

    def _shares(self, passes: Passes, name: str, asked: Mapping[str, list[Expr]]) -> dict[str, Any]:
        requests = {
            f"{name} {key}": Request(Share(), tuple(x), (False,) * len(x), name, "") for key, x in asked.items()
        }
        passes.expect([x for inputs in asked.values() for x in inputs], {}, 0)
        return dict(zip(asked, fit_pass(passes, name, requests, keep=False)[0].values(), strict=True))

    def _unknown(self, lookups: Sequence[Lookup], unknown: int, total: int) -> Finding:
        names, vocabulary, now = input_names(lookups), lookups[0].table, unknown / total
        if not isinstance(vocabulary, Vocabulary):
            return self._rate(
                names, "unknown", 0.0, now, total, total, "of its keys are not in the supplied vocabulary"
            )
        coverage = coverage_of(self._fitted, vocabulary)
        expected = (1 - coverage.new_traffic(vocabulary.size)) * coverage.occurrences / max(vocabulary.counted, 1)
        return self._rate(
            names, "unknown", expected, now, vocabulary.counted, total, "of its keys are out of vocabulary"
        )

    def _rate(
        self, names: Sequence[str], measure: Measure, before: float, now: float, rows: int, new_rows: int, words: str
    ) -> Finding:
        limit, pooled = (
            max(self._limit(measure, name) for name in names),
            (before * rows + now * new_rows) / (rows + new_rows),
        )
        by_chance = _SURE * (pooled * (1 - pooled) * (1 / max(rows, 1) + 1 / new_rows)) ** 0.5
        # Fewer unknown keys do no harm, but a model has also learnt from how often a value is missing.
        change = now - before if measure == "unknown" else abs(now - before)
        message = f"{now:.1%} {words}, against {before:.1%} {'expected' if measure == 'unknown' else 'in the fit'}"
        return Finding(", ".join(names), measure, change > max(limit, by_chance), message, before, now, limit)

    def _limit(self, measure: Measure, name: str) -> float:
        return self._limits[measure].get(name, DEFAULT_LIMITS[measure])

    def _of_column(self, name: str, before: ColumnProfile, now: Sampled) -> Iterator[Finding]:
        rows, limit = self._profile.rows, self._limit("shift", name)
        yield self._rate(
            [name],
            "missing",
            before.missing / max(rows, 1),
            now.missing / now.rows,
            rows,
            now.rows,
            "of its rows are missing",
        )
        if before.lengths and len(now.lengths):
            shift = before.lengths.shift_to(now.lengths)
            message = f"its lengths shifted by {shift.distance:.2f}{_medians(before.lengths, now.lengths)}"
            yield Finding(
                name, "length_shift", shift.distance > max(limit, shift.by_chance), message, 0, shift.distance, limit
            )
        if before.values and len(now.values) and not self._moves_on(name, before):
            shift = before.values.shift_to(now.values)
            if isinstance(before.values, Spread):
                message = f"its values shifted by {shift.distance:.2f}{_medians(before.values, now.values)}"
            else:
                message = f"the shares of its commonest values shifted by {shift.distance:.2f}"
            yield Finding(
                name, "shift", shift.distance > max(limit, shift.by_chance), message, 0, shift.distance, limit
            )

    def _moves_on(self, name: str, before: ColumnProfile) -> bool:
        """Times and counters always shift."""
        points = before.values.points if isinstance(before.values, Spread) else []
        is_time = dtypes.is_time(dtypes.element(self._types[name])) or (points and epoch_unit(points[0], points[-1]))
        return before.rises or bool(is_time)


def _medians(before: Spread, now: Any) -> str:
    return f"; the median is {Spread.of(now).median:.6g}, against {before.median:.6g} in the fit"
