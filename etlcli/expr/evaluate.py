"""Runs expressions over one batch, on either device."""

import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from etlcli.backends import coded, columns, keys, sorting
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Coded, Column, Lists, Strings
from etlcli.backends.segments import Segments
from etlcli.errors import BadValue, EtlError, RowError
from etlcli.expr.analysis import rows_of
from etlcli.expr.nodes import (
    SHALLOW,
    Across,
    Apply,
    Call,
    Cast,
    Check,
    Coalesce,
    Constant,
    Expr,
    Grouping,
    Hash,
    Input,
    IsMissing,
    Lookup,
    Number,
    Picked,
    Probe,
    Rows,
    SourceRows,
    Take,
    Whole,
    high_under,
    walk,
)


class Tables(Protocol):
    """Where fitted tables live is the caller's affair."""

    def ids(self, node: Lookup, key: Column) -> Array: ...

    def columns(self, node: Probe) -> list[Column]: ...

    def whole(self, node: Whole) -> Column: ...


def uses_of(roots: Iterable[Expr], known: Container[Expr] = ()) -> Counter[Expr]:
    """How often each node will be asked for, so that it can be dropped after the last time."""
    nodes = list(walk(roots := list(roots), known))
    uses = Counter([*roots, *(operand for node in nodes for operand in node.operands)])
    uses.subtract(node.shown for node in nodes if isinstance(node, Check))  # An error can compute it again.
    return uses


class Evaluation:
    def __init__(
        self,
        backend: Backend,
        tables: Tables,
        uses: Mapping[Expr, int],
        batch: Batch,
        first_row: int = 0,
        known: Mapping[Expr, Column] | None = None,
    ) -> None:
        """`known` holds results that need no computing. Any other grouping finds its groups within the batch."""
        self.backend, self.batch, self.first_row = backend, batch, first_row
        self.dropped: Counter[str] = Counter()
        """By the `note` of the rows that were picked."""
        self._xp, self._tables, self._uses, self._known = backend.xp, tables, dict(uses), known or {}
        self._results: dict[Expr, Column] = {}
        self._indices: dict[Picked, Array | None] = {}
        self._segments: dict[Grouping, Segments] = {}

    @np.errstate(all="ignore")  # Values under a null are arbitrary, and `Check` guards the others.
    def column(self, node: Expr, stored: np.dtype | None = None, as_codes: bool = False) -> Column:
        """`stored` is the type to narrow any numbers to. With `as_codes`, text may come as `Coded`."""
        if node.height > SHALLOW:
            for below in high_under(node, self._needs):
                if not self._has(below):
                    self._results[below] = self._compute(below)
        x = self._column(node, as_codes)
        if stored is None or not isinstance(x, Column) or x.is_text or x.array.dtype == stored:
            return x
        return Column(x.array.astype(stored), x.valid, x.lists)

    def count(self, rows: Rows) -> int:
        if rows in self._known:
            return len(self._known[rows].values)
        if isinstance(rows, Picked):
            indices = self._picked(rows)
            return self.count(rows.parent) if indices is None else len(indices)
        if isinstance(rows, Grouping):
            return self._grouped(rows).count if rows.regroups else self.count(rows.parent)
        return self.batch.rows

    def _has(self, node: Expr) -> bool:
        return node in self._known or node in self._results

    def _needs(self, node: Expr) -> Sequence[Expr]:
        """Rows are mostly not wanted as a column, and compute their own operands once."""
        if self._has(node) or isinstance(node, Rows):
            return ()
        return [x for x in node.operands if not isinstance(x, Rows)]

    def _column(self, node: Expr, as_codes: bool = False) -> Column:
        if node in self._known:
            return self._known[node]
        result = self._results.pop(node) if node in self._results else self._compute(node)
        if not as_codes and columns.is_coded(result):
            result = columns.decoded(self.backend, result)
        self._uses[node] = left = self._uses.get(node, 1) - 1
        if left > 0 or isinstance(node, Lookup):  # Ids that were spilled can be read only once.
            self._results[node] = result
        return result

    def _compute(self, node: Expr) -> Column:
        backend = self.backend
        match node:
            case Call():
                return self._call(node)
            case Input():
                return nan_as_missing(backend, self.batch.columns[node.name])
            case Cast():
                x = self._column(node.operand)
                return Column(x.array.astype(node.dtype, copy=False), x.valid, x.lists)
            case Coalesce():
                x = self._column(node.operand, True)
                return complete(x.values if x.valid is None else self._filled(x, node.filler), x)
            case IsMissing(operand):
                x = self._column(operand, True)
                return complete(self._xp.zeros(len(x.values), bool) if x.valid is None else ~x.valid, x)
            case Check():
                self._check(node)
                return self._column(node.operand)
            case Hash(key):
                x = self._column(key, True)
                return Column(keys.xxh64(backend, x.values), x.valid, x.lists)
            case Lookup():
                x = self._column(node.key, True)
                return complete(self._tables.ids(node, x), x)
            case Constant(str() | bytes() as value, _, rows):
                text, firsts = columns.text(backend, value), self._xp.zeros(self.count(rows), np.int32)
                return Column(Coded(firsts, text) if backend.has_codes else keys.take(backend, text, firsts))
            case Constant(value, dtype, rows):
                return Column(self._xp.full(self.count(rows), value, dtype))
            case Take(operand, rows):
                x, indices = self._column(operand, True), self._picked(rows)
                return x if indices is None else columns.take(backend, x, indices)
            case Rows():
                return Column(self._numbers(node))
            case Apply():
                return self._applied(node)
            case Across(grouping):
                return self._run(node.function, [self._grouped(grouping)], node.arguments, grouping.parent)
            case Probe():
                leading = [backend, self._tables.columns(node), self._column(node.position)]
                return self._run(node.function, leading, node.arguments, node)
            case Whole():
                return self._tables.whole(node)
        raise TypeError(f"cannot evaluate {type(node).__name__}")

    def _call(self, node: Call) -> Column:
        """One plain loop, since on a few rows this costs more than the arithmetic."""
        arguments: list[Any] = []
        valid, lists = None, None
        for item in node.arguments:
            if isinstance(item, Expr):
                x = self._column(item)
                arguments.append(x.values)
                lists = lists or x.lists
                if x.valid is not None:
                    valid = x.valid if valid is None else valid & x.valid
            else:
                arguments.append(item)
        if node.function == "log1p":  # Of a narrow integer it would be a narrow float.
            arguments[0] = arguments[0].astype(np.float64, copy=False)
        return Column(getattr(self._xp, node.function)(*arguments), valid, lists)

    def _applied(self, node: Apply) -> Column:
        if not hasattr(node.function, "takes_codes"):
            return self._run(node.function, [self.backend], node.arguments, node)
        backend, given = self.backend, {x: self._column(x, True) for x in node.operands}

        def arguments_from(own: Iterable[Column]) -> list[Any]:
            by_node = dict(zip(given, own, strict=True))
            return [by_node[item] if isinstance(item, Expr) else item for item in node.arguments]

        with suppress(EtlError):  # The fault may be in values that no row has.
            if result := coded.mapped(backend, lambda x: node.function(backend, *arguments_from(x)), [*given.values()]):
                return result
        return self._run(
            node.function, [backend], arguments_from(columns.decoded(backend, x) for x in given.values()), node
        )

    def _run(self, function: Callable[..., Column], leading: list[Any], rest: Sequence[Any], located: Expr) -> Column:
        as_codes = hasattr(function, "leaves_codes")
        arguments = [self._column(item, as_codes) if isinstance(item, Expr) else item for item in rest]
        try:
            return function(*leading, *arguments)
        except BadValue as error:
            raise self._error(error.message, located, error.row) from None

    def _picked(self, rows: Picked) -> Array | None:
        """None if they are just the parent's."""
        if rows not in self._indices:
            indices, before = self.column(rows.indices).array, self.count(rows.parent)
            self._indices[rows] = None if rows.copies == 1 and len(indices) == before else indices
            if rows.note and len(indices) < before:
                self.dropped[rows.note] += before - len(indices)
        return self._indices[rows]

    def _grouped(self, grouping: Grouping) -> Segments:
        if grouping not in self._segments:
            backend, by = self.backend, [self.column(x, as_codes=True) for x in grouping.by]
            order = [*map(self.column, grouping.order)]
            words = [part for column in order for part in sorting.sort_words(backend, column, grouping.descending)]
            alone = None if grouping.alone is None else self.column(grouping.alone).array
            self._segments[grouping] = Segments.by(backend, by, words, alone if alone is None or alone.any() else None)
        return self._segments[grouping]

    def _numbers(self, rows: Rows) -> Array:
        if isinstance(rows, SourceRows):
            return self._xp.arange(self.first_row, self.first_row + self.batch.rows, dtype=np.int64)
        assert isinstance(rows, Picked | Grouping)
        if isinstance(rows, Picked):
            indices = self._picked(rows)
        else:
            indices = self._grouped(rows).first_rows if rows.regroups else None
        if indices is not None and isinstance(rows.parent, SourceRows) and rows.parent not in self._known:
            return indices + self.first_row
        numbers = self._column(rows.parent).array
        return numbers if indices is None else numbers.take(indices)

    def _filled(self, x: Column, filler: Number | str) -> Array | Strings | Coded:
        backend, values, valid = self.backend, x.values, x.valid
        if not isinstance(filler, str):
            return backend.fill(values, valid, filler)
        if isinstance(values, Coded):
            return coded.filled(backend, values, filler)
        text = columns.text(backend, filler)
        # A column of nothing but nulls has no type, and so no strings.
        choices = keys.concatenate(backend, [text, values]) if isinstance(values, Strings) else text
        return keys.take(backend, choices, self._xp.arange(1, len(values) + 1) * valid)

    def _check(self, node: Check) -> None:
        condition = self._column(node.condition)
        passed = condition.array if condition.valid is None else ~condition.valid | condition.array
        if self._xp.count_nonzero(passed) == len(passed):  # A third of the time of `all`, on a few rows.
            return
        if node.excused is not None:
            excused = self._column(node.excused)
            passed = passed | columns.all_of(excused.array, excused.valid)
            if passed.all():
                return
        at = int(self._xp.argmin(passed))
        # What was dropped is computed again, and kept: each of its users would otherwise repeat all below it.
        self._uses = dict.fromkeys(walk([node.shown]), sys.maxsize)
        shown = columns.shown(self.backend, self.column(node.shown), at)
        row = at if condition.lists is None else int((condition.lists.offsets <= at).sum()) - 1
        raise self._error(node.message.replace("{value}", str(shown)), node.condition, row)

    def _error(self, message: str, node: Expr, row: int) -> RowError:
        rows = node if node in self._known and isinstance(node, Rows) else rows_of(node)
        return RowError(message, int(self._column(rows).array[row]))


def nan_as_missing(backend: Backend, x: Column) -> Column:
    if not isinstance(x, Column) or x.is_text or x.array.dtype.kind != "f":
        return x
    nan = backend.xp.isnan(x.values)
    return replace(x, valid=columns.all_of(x.valid, ~nan)) if nan.any() else x


def complete(values: Array | Strings | Coded, like: Column) -> Column:
    """Values in the shape of another column, with nothing missing."""
    return Column(values, None, like.lists and Lists(like.lists.offsets))
