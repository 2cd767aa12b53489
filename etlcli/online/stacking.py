"""Rewrites outputs whose expressions have one shape as a single expression, over their inputs end to end.

A call into NumPy takes about a microsecond however few the values, so for a few rows, 13 columns then cost as one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import columns, load_backend
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.errors import RowError
from etlcli.expr.evaluate import Evaluation
from etlcli.expr.nodes import SHALLOW, Call, Cast, Check, Coalesce, Expr, Hash, Input, IsMissing, Lookup, apply, walk
from etlcli.online.coercion import Coercion
from etlcli.online.tables import Stacked, Tables
from etlcli.ops.base import Feature

_WIDEST = 64
"""Wider stacks gain nothing more on one row, and outgrow the cache on thousands."""


@dataclass(frozen=True, eq=False)
class Repeated(Expr):
    """A constant for each column of a stack. Whoever evaluates it supplies it, for the request's number of rows."""

    values: Array


class StackedEvaluation(Evaluation):
    def _error(self, message: str, node: Expr, row: int) -> RowError:
        """Neither is right. Evaluating the columns one by one will tell."""
        return RowError(message, row)


@dataclass
class Stacks:
    outputs: list[tuple[Feature, list[str]]] = field(default_factory=list)  # with the columns that each stands for
    inputs: dict[tuple[str, ...], Input] = field(default_factory=dict)  # by the columns to put end to end
    constants: list[Repeated] = field(default_factory=list)

    def input_for(self, names: tuple[str, ...]) -> Input:
        """Alone, a column keeps its name. No column has a line break and a NUL in its own."""
        return self.inputs.setdefault(names, Input(names[0] if len(names) == 1 else f"\n\0{len(self.inputs)}"))


def unstacked(outputs: Sequence[Feature]) -> Stacks:
    stacks = Stacks([(output, [output.field.name]) for output in outputs])
    for node in walk(x for _, x in outputs):
        if isinstance(node, Input):
            stacks.input_for((node.name,))
    return stacks


def stacked(outputs: Sequence[Feature], inputs: Mapping[str, Coercion], tables: Tables) -> Stacks:
    backend, alike = load_backend("cpu"), dict[object, list[Feature]]()
    empty = Batch(0, {name: columns.all_missing(backend, x.type, 0) for name, x in inputs.items() if _is_flat(x.type)})
    probe = Evaluation(backend, tables, dict.fromkeys(walk(x for _, x in outputs), 1 << 30), empty)
    for output in outputs:
        shape = _shape(output.expr, inputs)
        alike.setdefault((shape, output.field.type) if shape else output.field.name, []).append(output)
    groups = [some for group in alike.values() for some in batched(group, _WIDEST)]
    stacks = unstacked([group[0] for group in groups if len(group) == 1])
    for group in (group for group in groups if len(group) > 1):
        merged = _Merger(stacks, tables, probe).merged(tuple(x for _, x in group))
        stacks.outputs.append((Feature(group[0].field, merged), [field.name for field, _ in group]))
    return stacks


def _shape(root: Expr, inputs: Mapping[str, Coercion]) -> tuple[object, ...] | None:
    """Equal for expressions that differ only in inputs, constants and vocabularies. None if it cannot be stacked."""
    if root.height > SHALLOW:
        return None
    numbers = {node: number for number, node in enumerate(walk([root]))}
    shape: list[object] = []
    for node in numbers:
        match node:
            case Input(name) if _is_flat(inputs[name].type):
                own: object = inputs[name]
            case Call(function, arguments):
                own = function, *(_kind(argument) for argument in arguments)
            case Cast():
                own = node.dtype
            case Coalesce(_, filler):
                own = filler if isinstance(filler, str) else _kind(filler)
            case Lookup(_, table) if table.size and (kind := _key_kind(dtypes.from_name(table.key_type))):
                own = kind, node.unknown, node.missing
            case Check() | Hash() | IsMissing():
                own = None
            case _:
                return None
        shape.append((type(node), own, *(numbers[operand] for operand in node.operands)))
    return tuple(shape)


def _is_flat(dtype: pa.DataType) -> bool:
    return dtypes.is_computable(dtype) and not (pa.types.is_list(dtype) or pa.types.is_null(dtype))


def _kind(argument: Any) -> type | None:
    return None if isinstance(argument, Expr) else type(argument)


def _key_kind(dtype: pa.DataType) -> str | None:
    return "text" if dtypes.is_text(dtype) else "signed" if pa.types.is_signed_integer(dtype) else None


class _Merger:
    def __init__(self, stacks: Stacks, tables: Tables, probe: Evaluation) -> None:
        self._stacks, self._tables, self._probe = stacks, tables, probe
        self._merged: dict[Expr, Expr] = {}

    def merged(self, nodes: tuple[Any, ...]) -> Expr:
        if nodes[0] not in self._merged:
            self._merged[nodes[0]] = self._new(nodes)
        return self._merged[nodes[0]]

    def _new(self, nodes: tuple[Any, ...]) -> Expr:
        first = nodes[0]
        if isinstance(first, Input):
            return self._stacks.input_for(tuple(node.name for node in nodes))
        if isinstance(first, Call):
            each = zip(*(node.arguments for node in nodes), strict=True)
            return Call(first.function, tuple(self._argument(first, arguments) for arguments in each))
        inner = {
            name: self.merged(tuple(getattr(node, name) for node in nodes))
            for name, value in vars(first).items()
            if isinstance(value, Expr)
        }
        if isinstance(first, Coalesce) and len({node.filler for node in nodes}) > 1:
            return apply(_filled, inner["operand"], self._repeated([node.filler for node in nodes], self._type(first)))
        if isinstance(first, Lookup):
            indexes = [self._tables.index(node.table) for node in nodes]
            return replace(first, key=inner["key"], table=Stacked(indexes, [node.table.first_id for node in nodes]))
        return replace(first, **inner)

    def _argument(self, first: Call, arguments: tuple[Any, ...]) -> Any:
        if isinstance(arguments[0], Expr):
            return self.merged(arguments)
        if len(set(map(repr, arguments))) == 1:
            return arguments[0]
        # A plain number takes the type of the arrays beside it.
        beside = first.arguments[first.function == "where" :]
        dtype = np.result_type(*(self._type(x) if isinstance(x, Expr) else x for x in beside))
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= min(arguments) <= max(arguments) <= np.iinfo(dtype).max:
            dtype = np.dtype(object)  # as a comparison allows
        return self._repeated(arguments, dtype)

    def _type(self, node: Expr) -> np.dtype:
        return self._probe.column(node).array.dtype

    def _repeated(self, values: Sequence[Any], dtype: np.dtype) -> Expr:
        with np.errstate(over="ignore"):
            self._stacks.constants.append(node := Repeated(np.array(values, dtype)))
        return node


def _filled(backend: Backend, x: Column, fillers: Column) -> Column:
    return x if x.valid is None else Column(np.where(x.valid, x.array, fillers.array))
