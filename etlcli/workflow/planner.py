"""From a graph and its sources' columns to a plan.

Planning reads no rows. It is repeated after each pass of a fit, with the statistics learnt so far.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from etlcli.engine.folding import Request
from etlcli.errors import EtlError, suggestion
from etlcli.expr.analysis import lineage
from etlcli.expr.functions import basic
from etlcli.expr.nodes import Expr, Grouping, Input, Picked, Rows, SourceRows, Take, Unfitted, apply
from etlcli.expr.profiled import label
from etlcli.fields import Field, Tag
from etlcli.ops.base import Feature, Group, Op, Role, SideTable, features_in
from etlcli.selectors import select
from etlcli.stats.base import Fit, Statistic
from etlcli.stats.key_file import KeyFile
from etlcli.validation import KeyPath
from etlcli.workflow.graph import INPUT, OTHER_NODE, Graph, Node
from etlcli.workflow.plan import Plan

_NUMERIC_TAGS = ("binary", "regression", Tag.CONTINUOUS)
_MOST_STEPS, _MOST_CHANGES_OF_ROWS = 2000, 64

Columns = Mapping[str, Sequence[Field]]
"""Of each side table, and of the input under the name ""."""


@dataclass(frozen=True)
class Situation:
    """What the rows are to the fit."""

    role: Role = "train"
    is_fit_input: bool = True
    starts: tuple[int, ...] = (0,)  # of runs of rows
    shifts: tuple[int, ...] = (0,)  # from their numbers to their positions


def make_plan(
    graph: Graph, columns: Columns, fits: Mapping[str, Fit], situation: Situation | None = None, is_fit: bool = False
) -> Plan:
    """With no `situation`, or `is_fit`, it is the plan of a fit, which also sees to what the other roles will need."""
    plan = _Planner(graph, columns, fits, situation or Situation()).plan()
    if not (situation is None or is_fit) or not plan.depends_on_role:
        return plan
    others: dict[str, Request] = {}
    for role in ("eval", "serve"):
        try:
            others |= make_plan(graph, columns, fits, Situation(role, False)).waiting
        except EtlError as error:
            raise EtlError(f"{error} (for rows of the role {role})") from None
    for key in others.keys() - plan.requests.keys():
        raise EtlError(f"{others[key].subject} learns from train rows, so its `when` must include train")
    return replace(plan, for_other_roles=list(others))


class _Result(NamedTuple):
    rows: Rows
    groups: list[Group]
    features: list[Feature]
    visible: dict[str, Feature]  # its own columns, and those of earlier nodes that they do not hide


class _Planner:
    def __init__(self, graph: Graph, columns: Columns, fits: Mapping[str, Fit], situation: Situation) -> None:
        self.graph, self.document, self.fits, self.situation = graph, graph.document, fits, situation
        self.sources = {
            table: SideTable(
                table, SourceRows(table), {x.name: Feature(_with_list_tag(x), Input(x.name, table)) for x in fields}
            )
            for table, fields in columns.items()
        }
        self.requests: dict[str, Request] = {}
        self.targets: list[Expr] = []
        self.guards: list[tuple[KeyPath, Op, Callable[..., None]]] = []
        self.steps: list[tuple[KeyPath, Op, list[Group]]] = []
        self.depends_on_role = False
        self.stems = {fit.stem for fit in fits.values() if isinstance(fit, KeyFile)}
        inputs = list(self.sources[""].columns.values())
        self._results = {
            INPUT: _Result(self.sources[""].rows, [[x] for x in inputs], inputs, dict(self.sources[""].columns))
        }

    def plan(self) -> Plan:
        for name, node in self.graph.nodes.items():
            self._results[name] = self._planned(name, node)
        outputs = list(self._side_by_side(self.graph.output, ("output",)).values())
        if not outputs:
            raise self.document.error(("output",), "the output has no columns left")
        self.targets += [x for field, x in outputs if Tag.TARGET in field.tags]
        for path, op, check in self.guards:
            try:
                check(outputs, self.targets)
            except EtlError as error:
                raise self.document.error(path, f"{type(op).__name__} {error}") from None
        nodes = {name: result.features for name, result in self._results.items()}
        return Plan(nodes, outputs, self.requests, self.targets, self.depends_on_role, self.steps)

    def _side_by_side(self, names: list[str], path: KeyPath) -> dict[str, Feature]:
        owners: dict[str, str] = {}
        for i, name in enumerate(names):
            if self._results[name].rows is not self._results[names[0]].rows:
                raise self.document.error(
                    (*path, i),
                    f'the nodes "{names[0]}" and "{name}" have different rows, as one was filtered, grouped or '
                    "sampled; bring their columns together before the op that does it",
                )
            for field, _ in self._results[name].features:
                if field.name in owners:
                    message = f'the column "{field.name}" comes from both "{owners[field.name]}" and "{name}"'
                    raise self.document.error((*path, i), message)
                owners[field.name] = name
        return {feature.field.name: feature for name in names for feature in self._results[name].features}

    def _planned(self, name: str, node: Node) -> _Result:
        path: KeyPath = ("nodes", name)
        offered, sources = (
            self._side_by_side(node.spec.sources, (*path, "from")),
            [self._results[x] for x in node.spec.sources],
        )
        groups = self._selected(node, path, offered, sources)
        context = _Context(
            self, sources[0].rows, {k: v for x in reversed(sources) for k, v in x.visible.items()} | offered
        )
        for i, op in enumerate(node.ops):
            self.depends_on_role |= op.when is not None
            if op.when is None or self.situation.role in op.when:
                context.begin(op, (*path, "ops", i), groups)
                try:
                    groups = op.apply(groups, context) if groups else groups
                    _require_few_steps(groups)
                except EtlError as error:
                    raise self.document.error((*path, "ops", i), f"{type(op).__name__} {error}") from None
                label((x for group in groups for _, x in group), context.op_name)
                self.steps.append(((*path, "ops", i), op, groups))
        result: dict[str, Feature] = {}
        for field, expr in (feature for group in groups for feature in group):
            if field.name in result and node.ops:  # A bare selection may have a column in several groups.
                raise self.document.error(path, f'the node "{name}" emits the column "{field.name}" twice')
            if field.type_reason and (tags := [tag for tag in node.spec.tags if tag in _NUMERIC_TAGS]):
                raise self.document.error((*path, "tags"), f"a {tags[0]} column holds numbers, but {field.described()}")
            result[field.name] = Feature(_with_list_tag(field).tagged(node.spec.tags), expr)
        kept = (
            [[x] for x in result.values()] if node.ops else [[result[x.field.name] for x in group] for group in groups]
        )
        return _Result(context.rows, kept, list(result.values()), context.visible | result)

    def _selected(self, node: Node, path: KeyPath, offered: dict[str, Feature], sources: list[_Result]) -> list[Group]:
        tags = {name: feature.field.tags for name, feature in offered.items()}

        def matching(selector: str, *steps: str | int) -> list[str]:
            try:
                return select(selector, tags)
            except EtlError as error:
                raise self.document.error((*path, *steps), str(error)) from None

        excluded = {x.field.name for other in node.excluded_nodes for x in self._results[other].features}
        for i, selector in enumerate(node.spec.exclude):
            excluded.update([] if selector.startswith(OTHER_NODE) else matching(selector, "exclude", i))
        entries = list(enumerate(node.spec.columns or ()))
        members = {
            i: [name for j, selector in enumerate(entry) for name in matching(selector, "columns", i, j)]
            for i, entry in entries
            if isinstance(entry, list)
        }
        groups = [] if entries else [[x.field.name for x in group] for source in sources for group in source.groups]
        # Overlapping selectors pick a column once, and patterns leave the members of groups to their groups.
        grouped, taken = set[str]().union(*members.values()), set[str]()
        for i, entry in entries:
            if isinstance(entry, list):
                groups.append(list(dict.fromkeys(members[i])))
            else:
                names = [
                    x for x in matching(entry, "columns", i) if x not in taken and (x == entry or x not in grouped)
                ]
                groups += [[name] for name in names]
                taken.update(names)
        chosen = list(filter(None, ([offered[name] for name in group if name not in excluded] for group in groups)))
        if groups and not chosen:
            raise self.document.error((*path, "exclude"), "exclude leaves this node no columns")
        return chosen


class _Context:
    """One node's, as it goes from op to op."""

    def __init__(self, planner: _Planner, rows: Rows, visible: dict[str, Feature]) -> None:
        self._planner, self.rows, self.visible = planner, rows, visible

    def begin(self, op: Op, path: KeyPath, groups: list[Group]) -> None:
        self._op, self._path, self.name = op, path, f"{path[1]}/{path[3]}"
        self._previous = {feature.field.name: feature for feature in features_in(groups)}

    @property
    def role(self) -> Role:
        self._planner.depends_on_role = True
        return self._planner.situation.role

    @property
    def is_fit_input(self) -> bool:
        self._planner.depends_on_role = True
        return self._planner.situation.is_fit_input

    @property
    def subject(self) -> str:
        return f"{self._planner.document.place(self._path)}: {type(self._op).__name__}"

    @property
    def op_name(self) -> str:
        return f"{type(self._op).__name__} ({self._path[1]})"

    def column(self, name: str) -> Feature:
        if found := self._previous.get(name) or self.visible.get(name):
            return found
        known = self.visible | self._previous
        if len(alike := [other for other in known if other.lower() == name.lower()]) == 1:
            return known[alike[0]]
        raise EtlError(f'finds no column "{name}"; {suggestion(name, known)}')

    def table(self, name: str) -> SideTable:
        if not name or name not in self._planner.sources:
            raise EtlError(f'finds no table "{name}" under `tables`; {suggestion(name, self._planner.graph.tables)}')
        return self._planner.sources[name]

    def position(self) -> Expr:
        self._planner.depends_on_role, situation = True, self._planner.situation
        return (
            apply(basic.shifted_in_ranges, self.rows, situation.starts, situation.shifts)
            if any(situation.shifts)
            else self.rows
        )

    def learn[FitT: Fit](
        self,
        name: str,
        statistic: Statistic[FitT],
        inputs: Sequence[Feature],
        scope: Literal["op", "workflow", "table"] = "op",
    ) -> FitT | Unfitted:
        requests, key = self._planner.requests, f"/{name}" if scope == "workflow" else f"{self.name}/{name}"
        request = Request(
            statistic,
            tuple(expr for _, expr in inputs),
            keepable=tuple(statistic.keyed and not field.is_list for field, _ in inputs),
            subject=f'{self.subject} of "{name}"',
            file_stem=self._stem(name),
            refreshed=scope == "table",
            op=self.op_name,
        )
        label(request.inputs, request.op)
        if key in requests:
            if scope != "workflow":
                raise EtlError(f'has two statistics named "{name}"; set name_sep, or move one to another node')
            try:
                request = requests[key].pooled_with(request)
            except EtlError as error:
                raise EtlError(f'cannot share "{name}": {error}') from None
        requests[key] = request
        fit: Any = self._planner.fits.get(key)
        if fit is None:
            return Unfitted(key)
        with suppress(ValueError):  # The manifest holds a plug-in's own kind of statistic as plain data.
            fit = fit if isinstance(fit, statistic.fit_type) else statistic.fit_type.model_validate(fit.model_dump())
            if statistic.could_give(fit):
                return fit
        raise EtlError(f'finds its statistic "{key}" damaged')

    def _stem(self, name: str) -> str:
        """The number keeps apart names that differ only in case or in what a file name cannot hold."""
        number, safe = len(self._planner.requests), re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
        while f"{number:03}-{safe}" in self._planner.stems:
            number += 100_000
        return f"{number:03}-{safe}"

    def move_to(self, rows: Picked | Grouping) -> None:
        if len(lineage(rows)) > _MOST_CHANGES_OF_ROWS + 1:
            raise EtlError(f"is past the limit of {_MOST_CHANGES_OF_ROWS} ops that change the rows, one after another")
        self.rows = rows
        self.visible = (
            {k: Feature(x.field, Take(x.expr, rows)) for k, x in self.visible.items()}
            if isinstance(rows, Picked)
            else {}
        )

    def use_as_target(self, feature: Feature) -> None:
        self._planner.targets.append(feature.expr)

    def guard(self, check: Callable[[Sequence[Feature], Sequence[Expr]], None]) -> None:
        self._planner.guards.append((self._path, self._op, check))


def _require_few_steps(groups: list[Group]) -> None:
    for field, x in features_in(groups):
        if x.height > _MOST_STEPS:
            raise EtlError(f'takes "{field.name}" past the limit of {_MOST_STEPS:,} steps from the input')


def _with_list_tag(field: Field) -> Field:
    return field.tagged([Tag.LIST]) if field.is_list else field
