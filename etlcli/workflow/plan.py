"""From a graph and the input's columns to one expression for each output column.

Planning reads no rows. It is repeated after each pass of a fit, with the statistics learnt so far.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import cast

import pyarrow as pa

from etlcli.engine.fit import Request
from etlcli.errors import EtlError
from etlcli.expr.nodes import Cast, Coalesce, Expr, Hash, Input, Unfitted, input_names, walk
from etlcli.fields import Field, Tag
from etlcli.ops.base import Feature, Group
from etlcli.selectors import select
from etlcli.stats.base import Fit, FitT, Statistic
from etlcli.workflow.document import KeyPath
from etlcli.workflow.graph import INPUT, Graph, Node


@dataclass(frozen=True)
class Plan:
    nodes: dict[str, list[Feature]]
    outputs: list[Feature]
    requests: dict[str, Request]  # learnt or not

    def passes(self) -> list[dict[str, Request]]:
        """What the output still needs, by level: a statistic comes one pass after those that feed it."""

        @cache
        def level(key: str) -> int:
            return max((level(earlier) + 1 for earlier in _unfitted(self.requests[key].inputs)), default=0)

        needed = _unfitted(output.expr for output in self.outputs)
        levels = range(max(map(level, needed), default=-1) + 1)
        return [{key: self.requests[key] for key in needed if level(key) == at} for at in levels]

    def input_columns(self, with_targets: bool = True) -> list[str]:
        return input_names(expr for field, expr in self.outputs if with_targets or Tag.TARGET not in field.tags)

    def key_columns(self) -> set[str]:
        """The input columns whose values are counted or hashed as they are."""
        keys = [key for request in self.requests.values() if request.statistic.keyed for key in request.inputs]
        keys += [node.key for node in walk(output.expr for output in self.outputs) if isinstance(node, Hash)]
        names = set()
        for key in keys:
            while isinstance(key, Cast | Coalesce):
                key = key.operand
            if isinstance(key, Input):
                names.add(key.name)
        return names


def make_plan(graph: Graph, inputs: Sequence[Field], fits: Mapping[str, Fit]) -> Plan:
    planner = _Planner(graph, fits)
    planner.nodes[INPUT] = [Feature(_with_list_tag(field), Input(field.name)) for field in inputs]
    for name, node in graph.nodes.items():
        planner.nodes[name] = planner.plan_node(name, node)
    return Plan(planner.nodes, planner.side_by_side(graph.output, ("output",)), planner.requests)


class _Planner:
    def __init__(self, graph: Graph, fits: Mapping[str, Fit]) -> None:
        self._document, self._fits = graph.document, fits
        self.nodes: dict[str, list[Feature]] = {}
        self.requests: dict[str, Request] = {}

    def side_by_side(self, names: list[str], path: KeyPath) -> list[Feature]:
        owners: dict[str, str] = {}
        for i, name in enumerate(names):
            for field, _ in self.nodes[name]:
                if field.name in owners:
                    message = f'the column "{field.name}" comes from both "{owners[field.name]}" and "{name}"'
                    raise self._document.error((*path, i), message)
                owners[field.name] = name
        return [feature for name in names for feature in self.nodes[name]]

    def plan_node(self, name: str, node: Node) -> list[Feature]:
        path: KeyPath = ("nodes", name)
        groups = self._selected(node, path)
        for i, op in enumerate(node.ops):
            op_name = type(op).__name__
            try:
                groups = op.apply(groups, partial(self._learn, name, i, op_name))
            except EtlError as error:
                raise self._document.error((*path, "ops", i), f"{op_name} {error}") from None
        result: dict[str, Feature] = {}
        for field, expr in (feature for group in groups for feature in group):
            if field.name in result:
                raise self._document.error(path, f'the node "{name}" emits the column "{field.name}" twice')
            result[field.name] = Feature(_with_list_tag(field).tagged(node.spec.tags), expr)
        return list(result.values())

    def _selected(self, node: Node, path: KeyPath) -> list[Group]:
        offered = {feature.field.name: feature for feature in self.side_by_side(node.spec.sources, (*path, "from"))}
        tags = {name: feature.field.tags for name, feature in offered.items()}

        def matching(selector: str, *steps: str | int) -> list[str]:
            try:
                return select(selector, tags)
            except EtlError as error:
                raise self._document.error((*path, *steps), str(error)) from None

        excluded = {name for i, selector in enumerate(node.spec.exclude) for name in matching(selector, "exclude", i)}
        entries = list(enumerate(node.spec.columns or ["*"]))
        members = {
            i: [name for j, selector in enumerate(entry) for name in matching(selector, "columns", i, j)]
            for i, entry in entries
            if isinstance(entry, list)
        }
        # Overlapping selectors pick a column once, and leave the members of groups to their groups.
        taken = excluded.union(*members.values())
        groups: list[list[str]] = []
        for i, entry in entries:
            if isinstance(entry, list):
                groups.append([name for name in dict.fromkeys(members[i]) if name not in excluded])
            else:
                names = matching(entry, "columns", i) if node.spec.columns else offered
                groups += [[name] for name in names if name not in taken]
                taken.update(names)
        if not any(groups):
            raise self._document.error((*path, "exclude"), "exclude leaves this node no columns")
        return [[offered[name] for name in group] for group in groups if group]

    def _learn(
        self, node: str, op_number: int, op_name: str, name: str, statistic: Statistic[FitT], inputs: list[Feature]
    ) -> FitT | Unfitted:
        key = f"{node}/{op_number}/{name}"
        if key in self.requests:
            raise EtlError(f'has two statistics named "{name}"; set name_sep, or move one to another node')
        exprs = tuple(expr for _, expr in inputs)
        self.requests[key] = Request(
            statistic,
            exprs,
            keepable=tuple(statistic.keyed and not pa.types.is_list(field.type) for field, _ in inputs),
            subject=f'{self._document.place(("nodes", node, "ops", op_number))}: {op_name} of "{name}"',
            # The number keeps apart names that differ only in case or in what a file name cannot hold.
            file_stem=f"{len(self.requests):03}-{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:64]}",
        )
        return cast(FitT, self._fits[key]) if key in self._fits else Unfitted(key, exprs)


def _with_list_tag(field: Field) -> Field:
    return field.tagged([Tag.LIST]) if pa.types.is_list(field.type) else field


def _unfitted(roots: Iterable[Expr]) -> list[str]:
    return list(dict.fromkeys(node.statistic for node in walk(roots) if isinstance(node, Unfitted)))
