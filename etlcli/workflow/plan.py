"""A plan: one expression for each output column, and the statistics that they wait for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter

from etlcli.engine.folding import Request
from etlcli.errors import EtlError
from etlcli.expr.analysis import Finder, input_names, key_names
from etlcli.expr.nodes import Across, Expr, Grouping, Unfitted, walk
from etlcli.fields import Tag
from etlcli.ops.base import Feature, Group, Op
from etlcli.validation import KeyPath


@dataclass(frozen=True)
class Plan:
    nodes: dict[str, list[Feature]]
    outputs: list[Feature]
    requests: dict[str, Request]  # learnt or not
    targets: list[Expr]  # outputs so tagged, and what ops use as one
    depends_on_role: bool
    steps: Sequence[tuple[KeyPath, Op, list[Group]]]  # each use of an op, with its result
    for_other_roles: Sequence[str] = ()  # statistics that their outputs wait for

    @property
    def roots(self) -> list[Expr]:
        return [output.expr for output in self.outputs]

    @cached_property
    def waiting(self) -> dict[str, Request]:
        """What the output needs and has not got, directly or for the sake of another statistic."""
        unfitted_in, waiting = Finder(Unfitted), {}
        needed = [*(x.statistic for x in unfitted_in(self.roots)), *self.for_other_roles]
        for key in needed:
            if key not in waiting:
                waiting[key] = self.requests[key]
                needed += [x.statistic for x in unfitted_in(waiting[key].inputs) if x.statistic not in waiting]
        return waiting

    @property
    def wanted(self) -> list[Expr]:
        """All that is yet to be computed."""
        return [*self.roots, *(x for request in self.waiting.values() for x in request.inputs)]

    def passes(self) -> list[dict[str, Request]]:
        """What is waiting, by level: a statistic comes one pass after those that feed it."""
        aggregates: dict[Grouping, list[Expr]] = {}
        for node in walk(self.wanted):
            if isinstance(node, Across):
                aggregates.setdefault(node.grouping, []).append(node)
        # So that rows are grouped once, that waits for all that is aggregated over them, where it can.
        with suppress(CycleError):
            return self._levels(aggregates)
        try:
            return self._levels({})
        except CycleError as error:
            subject = self.requests[min(error.args[1], key=lambda key: not key.startswith("/"))].subject
            raise EtlError(
                f"{subject} would count keys that depend on its own ids; share it only among raw keys"
            ) from None

    def _levels(self, aggregates: dict[Grouping, list[Expr]]) -> list[dict[str, Request]]:
        sorter, groupings_in, unfitted_in = TopologicalSorter[str](), Finder(Grouping), Finder(Unfitted)
        waits_of = {grouping: unfitted_in(nodes) for grouping, nodes in aggregates.items() if not grouping.partial}
        for key, request in self.waiting.items():
            grouped = (x for grouping in groupings_in(request.inputs) for x in waits_of.get(grouping, ()))
            sorter.add(key, *(x.statistic for x in (*unfitted_in(request.inputs), *grouped)))
        sorter.prepare()
        levels = []
        while ready := set(sorter.get_ready()):
            levels.append({key: request for key, request in self.waiting.items() if key in ready})
            sorter.done(*ready)
        return levels

    def input_columns(self, table: str = "") -> list[str]:
        """Those that the outputs and their statistics read, of the input or of a side table."""
        return input_names(self.wanted, table=table)

    def request_columns(self) -> list[str]:
        """The input's columns without those that feed only targets or statistics."""
        return input_names((expr for field, expr in self.outputs if Tag.TARGET not in field.tags), table="")

    def key_columns(self, table: str = "") -> set[str]:
        """The columns whose values are told apart exactly."""
        inputs = [(request.statistic.keyed, x) for request in self.requests.values() for x in request.inputs]
        return key_names((x for keyed, x in inputs if keyed), [*self.roots, *(x for _, x in inputs)], table)
