"""Fits a transform's input to a fitted workflow: its role, and the columns that can and must be read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from etlcli.backends.files import HeldRows
from etlcli.errors import EtlError, suggestion
from etlcli.expr.analysis import Finder, global_groupings, input_names, table_of
from etlcli.expr.functions.windows import Span
from etlcli.expr.nodes import Across, Expr, Input, Unfitted, walk, walk_by
from etlcli.fields import Tag
from etlcli.ops.base import Feature, Role
from etlcli.progress import Progress
from etlcli.stats.base import Fit
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import make_plan
from etlcli.workflow.roles import standing_of
from etlcli.workflow.sources import Rows, Sources, opened


@dataclass(frozen=True)
class Choices:
    role: Role | None = None
    only: Sequence[str] = ()
    history: Sequence[str] = ()
    tables: Mapping[str, Rows] = field(default_factory=dict)
    role_option: str = "--as {}"  # for messages

    def __post_init__(self) -> None:
        if self.role not in (None, "train", "eval", "serve"):
            raise EtlError(f"the role is train, eval or serve, not {self.role!r}")


class Application:
    """Selectors resolve against the fit's columns, so a new column in this input changes nothing."""

    def __init__(self, fitted: Fitted, rows: Rows, choices: Choices, progress: Progress) -> None:
        self.graph = graph = fitted.graph.restricted_to(choices.only)
        source = opened(graph, "", rows, fitted.read_columns(graph))
        self.standing = standing_of(fitted, graph, source.names, source.contents, choices.role, choices.role_option)
        if self.standing.reason:
            progress.note(f"The rows have the role {self.standing.role}, as {self.standing.reason}.")
        situation = self.standing.situation(fitted)
        self.fits: Mapping[str, Fit] = fitted.manifest.statistics
        self.first = fitted.plan(graph, situation)
        tables = {
            name: opened(graph, name, given, [x.name for x in fitted.columns.get(name, ())])
            for name, given in choices.tables.items()
        }
        if tables:
            outdated = self._outdated(fitted, list(tables))
            self.fits = {key: fit for key, fit in self.fits.items() if key not in outdated}
            self.first = make_plan(graph, fitted.columns, self.fits, situation)
        self._present = self._computable(source.names, source.paths[0], bool(choices.history), progress)
        roots = [x for _, x in self.outputs_of(self.first)]
        self.needed = {"": input_names(roots, table=""), **{name: self.first.input_columns(name) for name in tables}}
        if choices.history:
            assert not isinstance(rows, HeldRows)
            source = opened(graph, "", rows, fitted.read_columns(graph), choices.history)
            source.let_lack(self._unneeded_in_history(roots), set(self.needed[""]) - set(_own_inputs(roots)))
        self.sources = Sources({"": source, **tables})
        for name, each in self.sources.inputs.items():
            each.expect(fitted.columns[name])
            each.fields(self.needed[name])  # Files that disagree are refused before any work.

    def outputs_of(self, plan: Plan) -> list[Feature]:
        return [output for output in plan.outputs if output.field.name in self._present]

    def _computable(self, offered: Sequence[str], place: str, has_history: bool, progress: Progress) -> set[str]:
        """All the outputs, except targets whose columns the input lacks."""
        outputs, names = self.first.outputs, set(offered)

        def lacking(roots: Sequence[Expr]) -> list[str]:
            return [x for x in (_own_inputs(roots) if has_history else input_names(roots, table="")) if x not in names]

        for name in lacking([x for output, x in outputs if Tag.TARGET not in output.tags]):
            raise EtlError(f'{place}: has no column "{name}"; {suggestion(name, offered)}')
        present = {output.name for output, x in outputs if Tag.TARGET not in output.tags or not lacking([x])}
        if not present:
            raise EtlError(f"{place}: has none of the workflow's columns")
        if absent := [output.name for output, _ in outputs if output.name not in present]:
            progress.note(f"The input lacks the target {', '.join(absent)}, so the output does too.")
        return present

    def _outdated(self, fitted: Fitted, tables: list[str]) -> set[str]:
        """The statistics that newer side tables replace."""
        sources = {key: table_of(request.inputs) for key, request in self.first.requests.items() if request.refreshed}
        for table in set(tables) - set(sources.values()):
            raise EtlError(
                f'no join here reads the table "{table}"; a vocabulary keeps the ids that it was fitted with'
            )
        outdated = {key for key, table in sources.items() if table in tables}
        rest = {key: fit for key, fit in self.fits.items() if key not in outdated}
        requests = make_plan(self.graph, fitted.columns, rest, self.standing.situation(fitted)).requests
        unfitted_in = Finder(Unfitted)
        for key in sources.keys() - outdated:
            if unfitted_in(requests[key].inputs):
                raise EtlError(
                    f'{requests[key].subject} depends on a table that is new, so give "{sources[key]}" anew too'
                )
        return outdated

    def _unneeded_in_history(self, roots: Sequence[Expr]) -> set[str]:
        windows = [grouping for grouping in global_groupings(roots) if not grouping.regroups]
        if not windows:
            raise EtlError(
                "the history would change nothing: only Window, DifferenceLag and NegativeSample see past rows"
            )
        seeing = [node for node in walk(roots) if isinstance(node, Across) and node.grouping in windows]
        return set(self.needed[""]) - set(input_names(seeing))


def _own_inputs(roots: Sequence[Expr]) -> list[str]:
    """The columns that a row itself must have, as against its earlier rows."""

    def inner(node: Expr) -> Sequence[Expr]:
        sees_only_earlier = isinstance(node, Across) and any(isinstance(x, Span) for x in node.arguments)
        return [node.grouping] if sees_only_earlier else node.operands  # type: ignore[attr-defined]

    return [node.name for node in walk_by(roots, inner) if isinstance(node, Input) and not node.table]
