"""Runs an expression over one batch, on either device."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from operator import and_

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists, Strings
from etlcli.errors import RowError
from etlcli.expr.nodes import Call, Cast, Check, Coalesce, Expr, Hash, Input, IsMissing, Number


def evaluate(backend: Backend, root: Expr, inputs: Mapping[str, Column], known: Mapping[Expr, Column]) -> Column:
    """`known` holds results that need no computing, and must hold every `Lookup`."""
    with np.errstate(all="ignore"):  # Values under a null are arbitrary, and `Check` guards the others.
        return _Evaluation(backend, inputs, known).column(root)


class _Evaluation:
    def __init__(self, backend: Backend, inputs: Mapping[str, Column], known: Mapping[Expr, Column]) -> None:
        self._backend, self._xp, self._inputs, self._known = backend, backend.xp, inputs, known
        self._results: dict[Expr, Column] = {}

    def column(self, node: Expr) -> Column:
        if node not in self._results:
            self._results[node] = self._known.get(node) or self._compute(node)
        return self._results[node]

    def _compute(self, node: Expr) -> Column:
        match node:
            case Input(name):
                return self._nan_as_missing(self._inputs[name])
            case Call():
                return self._call(node)
            case Cast(operand, dtype):
                x = self.column(operand)
                return Column(x.array.astype(dtype, copy=False), x.valid, x.lists)
            case Coalesce(operand, filler):
                x = self.column(operand)
                return complete(x.values if x.valid is None else self._filled(x, filler), x)
            case IsMissing(operand):
                x = self.column(operand)
                return complete(self._xp.zeros(len(x.values), bool) if x.valid is None else ~x.valid, x)
            case Check():
                self._check(node)
                return self.column(node.operand)
            case Hash(key):
                x = self.column(key)
                return Column(keys.xxh64(self._backend, x.values), x.valid, x.lists)
        raise TypeError(f"cannot evaluate {type(node).__name__}")

    def _nan_as_missing(self, x: Column) -> Column:
        if x.is_text or x.array.dtype.kind != "f" or not (nan := self._xp.isnan(x.values)).any():
            return x
        return replace(x, valid=~nan if x.valid is None else x.valid & ~nan)

    def _call(self, node: Call) -> Column:
        arguments = [self.column(item) if isinstance(item, Expr) else item for item in node.arguments]
        columns = [item for item in arguments if isinstance(item, Column)]
        masks = [column.valid for column in columns if column.valid is not None]
        function = self._backend.log1p if node.function == "log1p" else getattr(self._xp, node.function)
        values = function(*(item.values if isinstance(item, Column) else item for item in arguments))
        return Column(values, reduce(and_, masks) if masks else None, columns[0].lists)

    def _filled(self, x: Column, filler: Number | str) -> Array | Strings:
        xp, values, valid = self._xp, x.values, x.valid
        if not isinstance(filler, str):
            return self._backend.fill(values, valid, filler)
        data = np.frombuffer(filler.encode(), np.uint8)
        text = Strings(xp.asarray(np.array([0, len(data)], np.int64)), xp.asarray(data))
        # A column of nothing but nulls has no type, and so no strings.
        choices = keys.concatenate(self._backend, [text, values]) if isinstance(values, Strings) else text
        return keys.take(self._backend, choices, xp.arange(1, len(values) + 1) * valid)

    def _check(self, node: Check) -> None:
        condition = self.column(node.condition)
        passed = condition.array if condition.valid is None else ~condition.valid | condition.array
        if passed.all():
            return
        at = int(self._xp.argmin(passed))
        shown = self.column(node.shown).array
        row = at if condition.lists is None else int((condition.lists.offsets <= at).sum()) - 1
        raise RowError(node.message.replace("{value}", str(shown[at].item())), row)


def complete(values: Array | Strings, like: Column) -> Column:
    """Values in the shape of another column, with nothing missing."""
    return Column(values, None, like.lists and Lists(like.lists.offsets))
