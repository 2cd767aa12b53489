"""Charges each node's time to the op that made it."""

from collections.abc import Iterable, Mapping
from typing import Any

from etlcli import profiling
from etlcli.backends.column import Column
from etlcli.backends.columns import size_of
from etlcli.expr.fusion import FusedEvaluation, Fusion
from etlcli.expr.nodes import Expr, Input, SourceRows, walk_by


def label(roots: Iterable[Expr], op: str) -> None:
    """The nodes that no earlier op has made. Their labels travel with them to a cluster."""
    if profiling.is_on():
        for node in list(walk_by(roots, lambda node: [] if "op" in vars(node) else node.operands)):
            vars(node).setdefault("op", profiling.READ if isinstance(node, Input | SourceRows) else op)


def op_of(node: Expr) -> str:
    return vars(node).get("op", profiling.READ if isinstance(node, Input) else profiling.OTHER)


class _Profiled(FusedEvaluation):
    def _compute(self, node: Expr) -> Column:
        fusion = self._fusions.get(node)
        ops = " + ".join(dict.fromkeys(map(op_of, fusion.inner if fusion else [node])))
        with profiling.spent_on(ops):
            result = super()._compute(node)
        profiling.held(ops, size_of, [result])
        return result


def evaluation_of(fusions: Mapping[Expr, Fusion], *arguments: Any) -> FusedEvaluation:
    return (_Profiled if profiling.is_on() else FusedEvaluation)(fusions, *arguments)
