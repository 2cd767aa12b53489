"""Runs each stretch of arithmetic as one loop, where the device has one. The plain evaluator decides all else."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from etlcli.backends.column import Column
from etlcli.backends.formula import FUNCTIONS, Formula, Step
from etlcli.expr.evaluate import Evaluation
from etlcli.expr.nodes import Call, Cast, Check, Coalesce, Expr, Input, IsMissing, Number, walk

_MOST_STEPS = 64
"""Longer loops take too long to compile."""


class Fusion(NamedTuple):
    columns: list[Expr]
    inner: list[Expr]
    formula: Formula
    plain_uses: Counter[Expr]  # of its columns and inner nodes, when it is run step by step


def fusions_in(roots: Iterable[Expr], known: Container[Expr], uses: Counter[Expr]) -> dict[Expr, Fusion]:
    """By the node that each gives. `uses` is brought up to date."""
    nodes = list(walk(roots := list(roots), known))
    steps = {node: step for node in nodes if (step := _step_of(node))}
    ends = dict.fromkeys([*roots, *(x for node in nodes if node not in steps for x in node.operands)])
    fusions = {}
    for end in (end for end in ends if end in steps):
        inner: list[Expr] = []
        _gather(end, ends, steps, inner)
        if 1 < len(inner) <= _MOST_STEPS:
            fusions[end] = _fusion_of(inner, steps)
    for node in {node for fusion in fusions.values() for node in fusion.inner}:
        uses.subtract(_operands(steps[node]))
    uses.update(column for fusion in fusions.values() for column in fusion.columns)
    return fusions


class _Raw(NamedTuple):
    function: str
    arguments: tuple[Expr | Number, ...]
    dtype: np.dtype | None = None


def _step_of(node: Expr) -> _Raw | None:
    match node:
        case Call(function, arguments) if function in FUNCTIONS:
            return _Raw(function, arguments)
        case Cast(operand, dtype):
            return _Raw("cast", (operand,), dtype)
        # In a longer loop this becomes a branch, and nulls are unpredictable. So an input is filled by itself.
        case Coalesce(operand, int() | float() as filler) if not isinstance(operand, Input):
            return _Raw("coalesce", (operand, filler))
        case IsMissing(operand):
            return _Raw("is_missing", (operand,))
        case Check(operand, condition, _, _, excused):
            return _Raw("check", (operand, condition, *([excused] if excused else [])))
    return None


def _operands(step: _Raw) -> list[Expr]:
    return [x for x in step.arguments if isinstance(x, Expr)]


def _gather(node: Expr, ends: Container[Expr], steps: Mapping[Expr, _Raw], inner: list[Expr], depth: int = 0) -> None:
    """Each node after its operands. One that something else needs too is computed by itself."""
    for x in _operands(steps[node]):
        if x in steps and x not in ends and x not in inner and max(len(inner), depth) <= _MOST_STEPS:
            _gather(x, ends, steps, inner, depth + 1)
    inner.append(node)


def _fusion_of(inner: list[Expr], steps: Mapping[Expr, _Raw]) -> Fusion:
    arguments = [x for node in inner for x in steps[node].arguments]
    plain_uses = Counter(x for x in arguments if isinstance(x, Expr))
    columns, constants = (
        [x for x in plain_uses if x not in inner],
        tuple(x for x in arguments if not isinstance(x, Expr)),
    )
    places = {x: i for i, x in enumerate(columns)} | {x: i for i, x in enumerate(inner, len(columns) + len(constants))}
    next_constant = iter(range(len(columns), len(columns) + len(constants)))

    def numbered(raw: _Raw) -> Step:
        operands = tuple(places[x] if isinstance(x, Expr) else next(next_constant) for x in raw.arguments)
        return Step(raw.function, operands, raw.dtype)

    return Fusion(columns, inner, Formula(tuple(numbered(steps[node]) for node in inner), constants), plain_uses)


class FusedEvaluation(Evaluation):
    def __init__(self, fusions: Mapping[Expr, Fusion], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fusions, self._stored = fusions, dict[Expr, np.dtype | None]()

    def column(self, node: Expr, stored: np.dtype | None = None, as_codes: bool = False) -> Column:
        if self._uses.get(node) == 1:  # Nothing else wants it in full precision.
            self._stored[node] = stored
        return super().column(node, stored, as_codes)

    def _needs(self, node: Expr) -> Sequence[Expr]:
        fusion = self._fusions.get(node)
        return fusion.columns if fusion and not self._has(node) else super()._needs(node)

    def _compute(self, node: Expr) -> Column:
        if fusion := self._fusions.get(node):
            given = list(map(self._column, fusion.columns))
            if (result := self.backend.computed(fusion.formula, given, self._stored.pop(node, None))) is not None:
                return result
            self._results.update(zip(fusion.columns, given, strict=True))
            for inner, count in fusion.plain_uses.items():
                self._uses[inner] = max(self._uses.get(inner, 0), 0) + count
        return super()._compute(node)
