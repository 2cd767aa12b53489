"""Answers requests. After it is made, nothing in it changes but its caches, so any number of threads may call it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import columns, load_backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.engine.transform import output_column
from etlcli.errors import EtlError, RowError
from etlcli.expr.analysis import global_groupings, input_names, rows_of, uses_position
from etlcli.expr.casts import cast
from etlcli.expr.evaluate import Evaluation, uses_of
from etlcli.expr.nodes import Expr, SourceRows
from etlcli.expr.values import Checks
from etlcli.fields import Field, Tag
from etlcli.io.options import by_column, declared_type
from etlcli.online import coercion
from etlcli.online.coercion import Coercion, Unreadable, Widen
from etlcli.online.stacking import StackedEvaluation, Stacks, stacked, unstacked
from etlcli.online.tables import Tables
from etlcli.ops.base import Feature
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.plan import Plan
from etlcli.workflow.planner import Situation, make_plan

_SERVING = Situation("serve", False)

Read = Callable[[tuple[str, ...], Coercion], Column]
"""Gives those fields of a request, end to end."""


class Run(NamedTuple):
    """Some columns of one type and length, end to end."""

    names: Sequence[str]
    field: Field
    column: Column

    def each(self) -> Iterator[tuple[str, Column]]:
        rows = columns.row_count(self.column) // len(self.names)
        return ((name, columns.between(self.column, i * rows, (i + 1) * rows)) for i, name in enumerate(self.names))


class Watcher(Protocol):
    def saw(self, inputs: Mapping[tuple[str, ...], Column], outputs: Sequence[Run]) -> None: ...


@dataclass(frozen=True)
class _Program:
    stacks: Stacks
    uses: Counter[Expr]
    reading: list[tuple[tuple[str, ...], str, Coercion]]
    evaluation: type[Evaluation]

    @classmethod
    def of(cls, stacks: Stacks, coercions: Mapping[str, Coercion]) -> "_Program":
        reading = [(names, node.name, coercions[names[0]]) for names, node in stacks.inputs.items()]
        is_stacked = any(len(names) > 1 for _, names in stacks.outputs)
        uses = uses_of(output.expr for output, _ in stacks.outputs)
        return cls(stacks, uses, reading, StackedEvaluation if is_stacked else Evaluation)


class Transformer:
    """The rows have the role `serve`, each group must be whole among them, and targets are left out."""

    def __init__(self, fitted: Fitted, only: Sequence[str] = ()) -> None:
        self.fitted, self._graph = fitted, fitted.graph.restricted_to(only)
        for op in (op for op in self._graph.ops if op.drops_rows and op.when is None):
            raise EtlError(
                f"{type(op).__name__} drops rows, so a request could go without its answer; say which roles it is for, "
                "as in `when: [train, eval]`"
            )
        self._backend, self.tables = load_backend("cpu"), Tables(fitted.folder)
        as_fitted = fitted.plan(self._graph, _SERVING)
        self.fields = [field for field, _ in _features(as_fitted)]
        self._names, roots = [field.name for field in self.fields], [x for _, x in _features(as_fitted)]
        self._blank_row = dict.fromkeys(self._names)
        self._plain = {x.type for x in self.fields if dtypes.is_number(x.type) or pa.types.is_boolean(x.type)}
        self.keeps_rows = isinstance(rows_of(roots[0]), SourceRows)
        self.is_row_wise = self.keeps_rows and not global_groupings(roots) and not uses_position(roots)
        self.tables.load(roots)
        # An id that has outgrown the fit's 32 bits is out of vocabulary, and no error.
        needed, self._keys = set(input_names(roots, table="")), as_fitted.key_columns()
        fields = [field for field in fitted.columns[""] if field.name in needed]
        self._untyped = {field.name for field in fields if pa.types.is_null(field.type)}
        declared = by_column(fitted.graph.options.types, [field.name for field in fields], "types", strict=False)
        self.inputs = [_widened(field, declared.get(field.name)) for field in fields]
        self._programs = lru_cache(16)(self._compiled)
        self._usual = self._programs(frozenset())

    @property
    def workflow_id(self) -> str:
        return self.fitted.manifest.output.workflow_id

    def warm_up(self) -> None:
        """Loads or compiles the kernels that a request needs, so that the first is as fast as any."""
        for row in ({x.name: _example(x.type) for x in self.inputs}, dict.fromkeys(x.name for x in self.inputs)):
            with suppress(EtlError):
                self.rows([row])

    def plan(self, changed: Mapping[str, pa.DataType] | None = None) -> tuple[Plan, list[Feature]]:
        """For the `inputs`, with the outputs in the types of the `fields` as far as those are not `changed`."""
        types = {field.name: field.type for field in self.inputs} | dict(changed or {})
        fields = [Field(field.name, types.get(field.name, field.type)) for field in self.fitted.columns[""]]
        plan = make_plan(self._graph, {**self.fitted.columns, "": fields}, self.fitted.manifest.statistics, _SERVING)

        def as_fitted(output: Feature, wanted: Field) -> Feature:
            if not all(map(pa.types.is_integer, (output.field.element, wanted.element))):
                return output
            return Feature(wanted, cast(output.value, wanted.type, Checks(f'the output "{wanted.name}"')).expr)

        return plan, list(map(as_fitted, _features(plan), self.fields))

    def coercions(self, changed: Mapping[str, pa.DataType] | None = None) -> dict[str, Coercion]:
        types = {field.name: field.type for field in self.inputs} | dict(changed or {})
        return Coercion.for_fields(types, self._keys, self.fitted.graph.options, self.fitted.manifest.missing_marks)

    def _compiled(self, changed: frozenset[tuple[str, pa.DataType]]) -> tuple[_Program, _Program]:
        """The fast program, and the plain one whose errors name the right column."""
        outputs, coercions = self.plan(dict(changed))[1], self.coercions(dict(changed))
        return _Program.of(stacked(outputs, coercions, self.tables), coercions), _Program.of(
            unstacked(outputs), coercions
        )

    def rows(self, rows: Sequence[Mapping[str, Any]], watcher: Watcher | None = None) -> list[dict[str, Any]]:
        def read(names: tuple[str, ...], coerce: Coercion) -> Column:
            try:
                if len(rows) == 1 or len(names) == 1:
                    values = [row[name] for row in rows for name in names]
                else:  # Each row is fetched from memory once.
                    values = list(chain.from_iterable(zip(*map(itemgetter(*names), rows), strict=True)))
            except (LookupError, TypeError):
                values = [value for name in names for value in coercion.from_rows(rows, name)]
            return coerce.column(values)

        if not isinstance(rows, list | tuple):
            raise EtlError(f"the rows must be a list of objects, not {type(rows).__name__}")
        answers: list[dict[str, Any]] = []
        for names, field, column in self.run(read, len(rows), watcher):
            if type(column) is Column and column.valid is None and column.lists is None and field.type in self._plain:
                by_row = column.array.reshape(len(names), -1).T.tolist() if len(column.array) else []
            else:
                each = Run(names, field, column).each()
                by_row = list(zip(*(self._backend.to_arrow(x, field.type).to_pylist() for _, x in each), strict=True))
            answers = answers or [self._blank_row.copy() for _ in by_row]  # It has the order, and needs no growing.
            for answer, values in zip(answers, by_row, strict=True):
                answer.update(zip(names, values, strict=True))
        return answers

    def columns(self, given: Mapping[str, Any], watcher: Watcher | None = None) -> dict[str, tuple[Field, Column]]:
        """From arrays or lists, each with a value or a list for every row."""
        for field in (field for field in self.inputs if field.name not in given):
            raise EtlError(f'the request has no field "{field.name}"')
        try:
            lengths = {field.name: len(given[field.name]) for field in self.inputs} or {
                "": len(next(iter(given.values()), ()))
            }
        except TypeError:
            raise EtlError("each field is an array or a list, with a value for every row") from None
        if len(counts := set(lengths.values())) > 1:
            short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
            raise EtlError(f'the field "{short}" has {lengths[short]:,} rows, and "{long}" {lengths[long]:,}')

        def read(names: tuple[str, ...], coerce: Coercion) -> Column:
            direct = [coercion.from_array(given[name], coerce.type) for name in names]
            if all(direct):
                return coerce.unmarked(columns.concatenate(self._backend, [column for column in direct if column]))
            return coerce.column([value for name in names for value in coercion.as_list(given[name])])

        results = self.run(read, counts.pop(), watcher)
        named = {name: (run.field, column) for run in results for name, column in run.each()}
        return {name: named[name] for name in self._names}

    def arrays(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """Missing values are masked. A list is a matrix if its length is fixed, and else values and offsets."""
        arrays = {}
        for name, (field, column) in self.columns(given).items():
            values = coercion.as_array(column, field.element)
            if not field.is_list:
                arrays[name] = values
            elif (width := field.width) is not None and column.lists and (np.diff(column.lists.offsets) == width).all():
                arrays[name] = values.reshape(columns.row_count(column), width)
            else:
                arrays |= {f"{name}__values": values, f"{name}__offsets": column.lists and column.lists.offsets}
        return arrays

    def run(self, read: Read, rows: int, watcher: Watcher | None) -> list[Run]:
        changed, (fast, plain) = dict[str, pa.DataType](), self._usual
        while True:
            try:
                return self._run(fast, read, rows, watcher)
            except RowError:
                return self._run_plainly(plain, read, rows)
            except _Retype as need:
                if changed.get(need.name) == need.dtype:
                    raise EtlError(f'the field "{need.name}" has values of no one type') from None
                changed[need.name] = need.dtype
                fast, plain = self._programs(frozenset(changed.items()))

    def _run_plainly(self, program: _Program, read: Read, rows: int) -> list[Run]:
        try:
            return self._run(program, read, rows, None)
        except RowError as error:
            raise EtlError(f"row {error.row + 1:,}: {error.message}") from None

    def _run(self, program: _Program, read: Read, rows: int, watcher: Watcher | None) -> list[Run]:
        inputs = {}
        for names, name, coerce in program.reading:
            try:
                inputs[name] = read(names, coerce)
            except Widen as need:
                raise _Retype(names[need.at // rows], need.dtype) from None
            except Unreadable as error:
                failed, is_list = names[error.at // rows], isinstance(error.value, list | tuple | np.ndarray)
                if is_list and failed in self._untyped and not pa.types.is_list(coerce.type):
                    raise _Retype(failed, pa.list_(coerce.type)) from None
                raise EtlError(
                    f'row {error.at % rows + 1:,}: the field "{failed}" cannot be read as '
                    f"{coerce.described}: it holds {error.value!r:.60}"
                ) from None
        stacks = program.stacks
        known: dict[Expr, Column] = {
            x: Column(x.values if rows == 1 else x.values.repeat(rows)) for x in stacks.constants
        }
        evaluation = program.evaluation(self._backend, self.tables, program.uses, Batch(rows, inputs), 0, known)
        results = [Run(names, output.field, output_column(evaluation, output)) for output, names in stacks.outputs]
        if watcher:
            watcher.saw({names: inputs[name] for names, name, _ in program.reading}, results)
        return results


class _Retype(Exception):
    def __init__(self, name: str, dtype: pa.DataType) -> None:
        self.name, self.dtype = name, dtype


def _features(plan: Plan) -> list[Feature]:
    if features := [output for output in plan.outputs if Tag.TARGET not in output.field.tags]:
        return features
    raise EtlError("the workflow's outputs are all targets, so there is nothing to serve")


def _widened(field: Field, declared: str | None) -> Field:
    if declared and pa.types.is_null(field.type):
        field = replace(field, type=declared_type(declared))
    is_narrow = pa.types.is_integer(field.element) and field.element.bit_width < 64
    return replace(field, type=dtypes.with_element(field.type, pa.int64())) if is_narrow else field


def _example(dtype: pa.DataType) -> Any:
    return [_example(dtype.value_type)] if pa.types.is_list(dtype) else None if pa.types.is_null(dtype) else 1
