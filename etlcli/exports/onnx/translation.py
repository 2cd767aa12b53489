"""Turns expressions into tensors. Every tensor is [rows, 1], or for lists and their elements [rows, longest]."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_, or_
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from onnx import numpy_helper

from etlcli import dtypes
from etlcli.backends import rows
from etlcli.backends.column import Batch, Column
from etlcli.backends.columns import layout_of
from etlcli.errors import RowError
from etlcli.exports.onnx.graph import BOOL, DOUBLE, INT, TEXT, UINT, Graph, Tensor
from etlcli.expr import nodes
from etlcli.expr.analysis import lineage, rows_of
from etlcli.expr.evaluate import Evaluation, uses_of
from etlcli.expr.functions import basic, calendar, lists, text
from etlcli.expr.nodes import Expr, walk
from etlcli.fields import Field
from etlcli.online.tables import Tables
from etlcli.serving.tensors import rectangle
from etlcli.stats.key_file import KEYS

_MOST_TABLE_VALUES = 1 << 27


class Unsupported(Exception):
    def __init__(self, node: Expr, reason: str) -> None:
        self.node, self.reason = node, reason


@dataclass(frozen=True)
class Traced:
    values: Tensor
    valid: Tensor | None = None
    lengths: Tensor | None = None  # -1 for a missing list
    is_list: bool = False  # and not a list's elements, as rows of their own


class Translation:
    def __init__(self, graph: Graph, inputs: Mapping[str, Traced], tables: Tables) -> None:
        self.graph, self._inputs, self._tables, self._backend = graph, inputs, tables, tables.workspace.backend
        self._one_a_row = graph.constant(0, INT).spread_like(self._first_column(next(iter(inputs.values())).values))
        self._traced: dict[Expr, Traced | Unsupported] = {}
        self.failures: list[tuple[Tensor, str]] = []
        """Where each check fails, as [rows, 1], with its message."""

    def output(self, node: Expr) -> Traced:
        for below in nodes.high_under(node):
            with suppress(Unsupported):  # What uses it may do without.
                self.traced(below)
        return self.traced(node)

    def traced(self, node: Expr) -> Traced:
        if node not in self._traced:
            try:
                self._traced[node] = self._translated(node)
            except Unsupported as refusal:
                self._traced[node] = self._of_one_key(node) or refusal
        if isinstance(result := self._traced[node], Unsupported):
            raise result
        return result

    def in_range(self, x: Traced) -> Tensor | None:
        """Which places of a list hold its elements."""
        return None if x.lengths is None else self._places(x.values) < x.lengths

    def _translated(self, node: Expr) -> Traced:
        graph = self.graph
        match node:
            case nodes.Input(name):
                x = self._inputs[name]
                return (
                    replace(x, valid=_all(x.valid, ~graph.call("isnan", x.values))) if x.values.dtype.kind == "f" else x
                )
            case nodes.Constant(value, dtype):
                return Traced(graph.constant(value, dtype or TEXT).spread_like(self._one_a_row))
            case nodes.Call("equal" | "not_equal" as function, (nodes.Apply(text.compare, compared), 0)):
                return self._call(function, compared)
            case nodes.Call(function, arguments):
                return self._call(function, arguments)
            case nodes.Cast(operand, dtype):
                return replace(x := self.traced(operand), values=x.values.astype(dtype))
            case nodes.Coalesce(operand, filler):
                x = self.traced(operand)
                filled = graph.constant(filler, TEXT if isinstance(filler, str) else x.values.dtype)
                return self._complete(x, x.values if x.valid is None else graph.where(x.valid, x.values, filled))
            case nodes.IsMissing(operand):
                return self._complete(x := self.traced(operand), ~self._valid(x))
            case nodes.Check():
                return self._checked(node)
            case nodes.Hash(key):
                if (x := self.traced(key)).values.dtype == TEXT:
                    raise Unsupported(node, "it hashes text")
                return replace(x, values=rows.hash_words([x.values.astype(INT).astype(UINT)]))
            case nodes.Lookup():
                return self._looked_up(node)
            case nodes.Probe(position, table) if not any(isinstance(x, Expr) for x in node.arguments):
                return self._tabulated(node, position, range(-2, table.rows))
            case nodes.Take(operand, nodes.Picked(indices=nodes.Apply(lists.owners))):
                return self.traced(operand)
            case nodes.Apply(function, arguments) if function in _FUNCTIONS:
                given = [self.traced(x) if isinstance(x, Expr) else x for x in arguments]
                if (result := _FUNCTIONS[function](self, *given)) is not None:
                    return result
        is_about_rows = isinstance(node, nodes.Across | nodes.Take | nodes.Rows)
        raise Unsupported(node, "it works across rows" if is_about_rows else "ONNX has no operators for what it does")

    def _call(self, function: str, arguments: Sequence[Any]) -> Traced:
        given = [self.traced(x) if isinstance(x, Expr) else x for x in arguments]
        traced, plain = [x for x in given if isinstance(x, Traced)], list[Any](getattr(x, "values", x) for x in given)
        if function == "log1p":
            plain[0] = plain[0].astype(DOUBLE)
        return _like(traced, self.graph.call(function, *plain), _all(*(x.valid for x in traced)))

    def _complete(self, x: Traced, values: Tensor) -> Traced:
        return replace(x, values=values, valid=None, lengths=x.lengths and self.graph.maximum(x.lengths, 0))

    def _valid(self, x: Traced) -> Tensor:
        return (x.valid or self.graph.constant(True, BOOL)).spread_like(x.values)

    def _first_column(self, x: Tensor) -> Tensor:
        count = self.graph.op("Shape", INT, x, end=1)
        shape = self.graph.op("Concat", INT, count, self.graph.constant([1], INT), axis=0)
        return self.graph.op("Expand", INT, self.graph.constant(0, INT), shape)

    def _places(self, x: Tensor) -> Tensor:
        graph = self.graph
        width = graph.op("Gather", INT, graph.op("Shape", INT, x), graph.constant(1, INT))
        return graph.op("Range", INT, graph.constant(0, INT), width, graph.constant(1, INT))

    def _checked(self, node: nodes.Check) -> Traced:
        condition = self.traced(node.condition)
        excused = None if node.excused is None else self.is_true(self.traced(node.excused)).values
        failed = _all(~condition.values, condition.valid, self.in_range(condition), excused and ~excused)
        assert failed is not None
        if condition.lengths is not None:
            failed = self.graph.op("ReduceSum", INT, failed.astype(INT), self.graph.constant([1], INT)) >= 1
        self.failures.append((failed, node.message.replace("{value}", "a value")))
        return self.traced(node.operand)

    def _looked_up(self, node: nodes.Lookup) -> Traced:
        x, table = self.traced(node.key), node.table
        key_type = dtypes.from_name(table.key_type)
        if table.size > _MOST_TABLE_VALUES or key_type == pa.binary():
            raise Unsupported(node, "its keys are bytes" if key_type == pa.binary() else "its keys are too many")
        [stored] = table.read_columns(self._tables.workspace, [KEYS], range(table.size))
        keys = rectangle(Field("", key_type), stored)[0].ravel()
        ids = self.encoded(x.values, keys, np.arange(table.size) + table.first_id, node.unknown).astype(
            np.dtype("int32")
        )
        return self._complete(x, ids if x.valid is None else self.graph.where(x.valid, ids, node.missing))

    def encoded(self, x: Tensor, keys: Any, values: Any, default: int) -> Tensor:
        if not len(keys):
            return self.graph.constant(default, INT).spread_like(x)
        if keys.dtype.kind == "f":  # -0 is 0.
            x, keys = self.graph.where(self.graph.call("equal", x, 0), 0.0, x.astype(DOUBLE)), keys.astype(DOUBLE) + 0.0
        elif keys.dtype != TEXT:
            x, keys = x.astype(INT), keys.astype(INT)
        arrays = {"keys_tensor": keys, "values_tensor": values.astype(INT), "default_tensor": np.array([default], INT)}
        return self.graph.op("LabelEncoder", INT, x, **{name: numpy_helper.from_array(a) for name, a in arrays.items()})

    def _of_one_key(self, node: Expr) -> Traced | None:
        """Whatever follows from one key's place in a table, as its joined columns do, can be worked out for each."""
        lookups = [x for x in walk([node]) if isinstance(x, nodes.Lookup)]
        first = [x for x in lookups if not any(isinstance(inner, nodes.Lookup) for inner in walk([x.key]))]
        if len(first) != 1 or first[0] is node or not isinstance(lineage(rows_of(node))[0], nodes.SourceRows):
            return None
        [key] = first
        if any(isinstance(x, nodes.Input | nodes.Grouping) for x in walk([node], first)) or self.traced(key).lengths:
            return None
        ends = key.unknown, key.missing, key.table.first_id, key.table.first_id + key.table.size - 1
        return self._tabulated(node, key, range(min(ends), max(ends) + 1))

    def _tabulated(self, node: Expr, position: Expr, domain: range) -> Traced:
        at, known = self.traced(position), {position: Column(np.arange(domain.start, domain.stop, dtype=np.int32))}
        try:
            results = Evaluation(self._backend, self._tables, uses_of([node], known), Batch(len(domain), {}), 0, known)
            column = results.column(node)
        except RowError as error:
            raise Unsupported(node, f"it fails for some keys: {error.message}") from None
        longest = 1 if column.lists is None else int(np.diff(column.lists.offsets).max())
        if longest * len(domain) > _MOST_TABLE_VALUES or (column.lists and at.lengths):
            raise Unsupported(node, "its table is too large")
        places = self.graph.minimum(self.graph.maximum(at.values, domain.start), domain.stop - 1) - domain.start

        def gathered(table: Any) -> Tensor:
            # From one dimension: of each row of strings, the runtime would copy only the first.
            graph, width = self.graph, table.shape[1]
            spread = places if width == 1 else places * width + graph.constant(np.arange(width), INT)
            return graph.op("Gather", table.dtype, graph.constant(table.ravel(), table.dtype), spread)

        values, missing, lengths = rectangle(Field("", layout_of(column)), column)
        valid = None if missing is None else gathered(~missing)
        return (
            _like([at], gathered(values), valid)
            if lengths is None
            else Traced(gathered(values), valid, gathered(lengths), True)
        )

    def is_true(self, x: Traced) -> Traced:
        return replace(x, values=_all(x.values, x.valid) or x.values, valid=None)

    def is_present(self, x: Traced) -> Traced:
        return Traced(x.lengths >= 0) if x.lengths and x.is_list else replace(x, values=self._valid(x), valid=None)

    def any_true(self, *conditions: Traced) -> Traced:
        return _like(conditions, reduce(or_, (self.is_true(x).values for x in conditions)), None)

    def keep_where(self, x: Traced, keep: Traced) -> Traced:
        kept = self.is_true(keep).values
        if x.lengths and x.is_list and not keep.is_list:
            return replace(x, lengths=self.graph.where(kept, x.lengths, -1))
        return _like([x, keep], x.values, _all(x.valid, kept))

    def both(self, a: Traced, b: Traced) -> Traced:
        false = (~a.values & self._valid(a)) | (~b.values & self._valid(b))
        return _like([a, b], ~false, None if a.valid is b.valid is None else false | _all(a.valid, b.valid))

    def choose(self, *arguments: Traced) -> Traced | None:
        if any(x.is_list for x in arguments):
            return None
        values, valid = arguments[-1].values, self._valid(arguments[-1])
        for condition, value in reversed(list(zip(arguments[:-1:2], arguments[1::2], strict=True))):
            chosen = self.is_true(condition).values
            values, valid = (
                self.graph.where(chosen, value.values, values),
                self.graph.where(chosen, self._valid(value), valid),
            )
        return _like(arguments, values, valid)

    def all_missing(self, like: Traced, dtype: pa.DataType) -> Traced | None:
        blank = self.graph.constant(
            *(("", TEXT) if dtypes.is_text(dtype) else (0, dtypes.storage(dtypes.element(dtype))))
        )
        missing = Traced(blank.spread_like(self._one_a_row), self.graph.constant(False, BOOL))
        return None if like.lengths or pa.types.is_list(dtype) else missing

    def is_in(self, x: Traced, options: Sequence[Any]) -> Traced:
        keys = np.array(options, x.values.dtype)
        return replace(x, values=self.encoded(x.values, keys, np.ones(len(keys)), 0) >= 1)

    def ranks(self, x: Traced, edges: Any) -> Traced:
        graph, last = self.graph, self.graph.constant([2], INT)
        reached = graph.op("Unsqueeze", edges.dtype, x.values.astype(edges.dtype), last) >= graph.constant(
            edges, edges.dtype
        )
        return replace(x, values=graph.op("ReduceSum", np.dtype("int32"), reached.astype(INT), last, keepdims=0))

    def hash_of_hashes(self, *hashes: Traced) -> Traced:
        return Traced(rows.hash_words([x.values for x in hashes]))

    def part(self, days: Traced, name: str) -> Traced:
        year, month, day = calendar.date_of(days.values)
        parts = {"year": year, "month": month, "day": day, "dayofyear": days.values - calendar.days_of(year, 1, 0)}
        return replace(days, values=parts[name])

    def length(self, x: Traced) -> Traced:
        assert x.lengths
        return Traced(self.graph.maximum(x.lengths, 0), x.lengths >= 0)

    def sliced(self, x: Traced, start: int, end: int | None) -> Traced:
        skipped, kept = self._slice(x, start, end)
        assert x.lengths
        return self._taken(x, skipped + self._places(x.values), self.graph.where(x.lengths < 0, -1, kept))

    def padded(self, x: Traced, start: int, end: int | None, width: int, filler: Any, left: bool) -> Traced:
        graph, (skipped, kept) = self.graph, self._slice(x, start, end)
        places = graph.constant(np.arange(width), INT) - ((width - kept) if left else 0 * kept)
        taken, is_own = self._taken(x, skipped + places, 0 * kept + width), (places >= 0) & (places < kept)
        values = graph.where(is_own, taken.values, graph.constant(filler, x.values.dtype))
        return replace(taken, values=values, valid=taken.valid and (taken.valid | ~is_own))

    def element_at(self, x: Traced, index: Traced | int) -> Traced:
        lengths, nth = self.length(x).values, index.values if isinstance(index, Traced) else index
        at = (lengths + 1) * (nth < 0) + nth - 1
        taken = self._taken(x, at, lengths)
        return Traced(taken.values, _all(taken.valid, (at >= 0) & (at < lengths), getattr(index, "valid", None)))

    def _slice(self, x: Traced, start: int, end: int | None) -> tuple[Tensor, Tensor]:
        tracing: Any = SimpleNamespace(xp=self.graph)
        return lists.python_slice(tracing, self.length(x).values, start, end)

    def _taken(self, x: Traced, places: Tensor, lengths: Tensor) -> Traced:
        graph = self.graph
        last = graph.op("Shape", INT, x.values, start=1) - 1
        places = graph.minimum(graph.maximum(places, 0), last)

        def taken(whole: Tensor) -> Tensor:
            return graph.op("GatherElements", whole.dtype, whole, places, axis=1)

        return Traced(taken(x.values), x.valid and taken(self._valid(x)), lengths, True)


def _all(*masks: Tensor | None) -> Tensor | None:
    return reduce(and_, given) if (given := [mask for mask in masks if mask is not None]) else None


def _like(operands: Sequence[Traced], values: Tensor, valid: Tensor | None) -> Traced:
    return replace(next((x for x in operands if x.lengths), operands[0]), values=values, valid=valid)


_FUNCTIONS: dict[Callable[..., Column], Callable[..., Traced | None]] = {
    basic.is_true: Translation.is_true,
    basic.is_present: Translation.is_present,
    basic.any_true: Translation.any_true,
    basic.keep_where: Translation.keep_where,
    basic.both: Translation.both,
    basic.choose: Translation.choose,
    basic.all_missing: Translation.all_missing,
    basic.is_in: Translation.is_in,
    basic.ranks: Translation.ranks,
    basic.hash_of_hashes: Translation.hash_of_hashes,
    basic.elements: lambda _, x: replace(x, is_list=False),
    basic.in_lists: lambda _, like, x: replace(like, values=x.values.spread_like(like.values), valid=x.valid),
    basic.for_elements: lambda _, x, like: replace(like, values=x.values.spread_like(like.values), valid=x.valid),
    calendar.part: Translation.part,
    lists.length: Translation.length,
    lists.sliced: Translation.sliced,
    lists.padded: Translation.padded,
    lists.element_at: Translation.element_at,
}
