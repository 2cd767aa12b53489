"""One row for each key, with aggregates: what Groupby emits, and what the ops that learn by key store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.casts import cast
from etlcli.expr.functions import aggregates, basic
from etlcli.expr.nodes import Across, Expr, Grouping, Picked, Rows, Take, Unfitted, apply, call
from etlcli.expr.values import Checks, Value
from etlcli.fields import Field, Lengths, Tag
from etlcli.ops.base import Context, Feature
from etlcli.ops.keys import all_present, as_one_key
from etlcli.stats.table import Listing, Table

Aggregate = Literal["list", "first", "last", "count", "nunique", "sum", "mean", "median", "std", "var", "min", "max"]

NEED_WHOLE_GROUPS = {"list", "nunique", "median"}


def with_keys(rows: Rows, keys: Sequence[Feature], note: str = "") -> tuple[Rows, Callable[[Feature], Feature]]:
    """The rows in which no key is missing, and a function that takes a column there."""
    if (present := all_present(keys)) is None:
        return rows, lambda feature: feature
    kept, taken = Picked(rows, apply(basic.true_rows, present), note=note), dict[Expr, Expr]()
    return kept, lambda feature: Feature(feature.field, taken.setdefault(feature.expr, Take(feature.expr, kept)))


def summable(feature: Feature, checks: Checks) -> Value:
    field = feature.field.require_single().require_numeric()
    return cast(feature.value, pa.float64() if pa.types.is_floating(field.type) else pa.int64(), checks)


def measure_field(source: Field, name: str, dtype: pa.DataType, nullable: bool = True) -> Field:
    """A number about a column, which keeps only the tags that say whom the column describes."""
    tags = source.untagged(Tag.ID, Tag.LIST).tagged([Tag.CONTINUOUS]).tags
    return Field(name, dtype, nullable, tags)


def list_field(source: Field, name: str, lengths: Lengths) -> Field:
    if source.is_list:
        raise EtlError(f"cannot make lists of lists, and {source.described()}")
    return replace(source.require_computable(), name=name, type=pa.list_(source.type), lengths=lengths)


class Summary:
    def __init__(
        self,
        context: Context,
        name: str,
        rows: Rows,
        keys: Sequence[Feature],
        whole_groups: bool,
        order: Sequence[Expr] = (),
        descending: bool = False,
    ) -> None:
        """Unless the aggregates need `whole_groups`, each batch is summed up first, so a group may have any size."""
        self._context, self._name, self._order, self._descending = context, name, tuple(order), descending
        self._made: dict[str, Expr] = {}
        by, label = tuple(x for _, x in keys), f"{context.name}/{name}"
        self._first_step = None if whole_groups else Grouping(rows, by, label, context.subject, True, partial=True)
        if (first := self._first_step) is None:
            self.rows = Grouping(rows, by, label, context.subject, True, self._order, descending)
        else:
            by = tuple(Across(first, "", aggregates.any_value, (x,)) for x in by)
            self.rows = Grouping(first, by, label, context.subject, True)
        self.keys = [
            Feature(field, Across(self.rows, f"key {i}", aggregates.any_value, (x,)))
            for i, ((field, _), x) in enumerate(zip(keys, by, strict=True))
        ]

    def whole(self, name: str, function: Callable[..., Any], *arguments: Any, width: int = 0) -> Expr:
        assert self._first_step is None
        return self._made.setdefault(name, Across(self.rows, name, function, arguments, width=width))

    def folded(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        merge: Callable[..., Any],
        *more: Any,
        width: int = 0,
    ) -> Expr:
        """`merge` takes the results of `function` for parts of a group, and then `more`."""
        if self._first_step is None:
            return self.whole(name, function, *arguments, width=width)
        part = self._part(name, function, *arguments, width=width)
        return self._made.setdefault(name, Across(self.rows, name, merge, (part, *more), width=width))

    def _part(self, name: str, function: Callable[..., Any], *arguments: Any, width: int = 0) -> Expr:
        assert self._first_step is not None
        return self._made.setdefault(f"part {name}", Across(self._first_step, name, function, arguments, width=width))

    def size(self) -> Expr:
        return self.folded("size", aggregates.size, (), aggregates.total, "")

    def stored(
        self, columns: Mapping[str, Feature], scope: Literal["op", "table"] = "op", first_id: int = 0
    ) -> Table | Unfitted:
        key = as_one_key(self.keys)
        types = {name: _unnarrowed(field.type) for name, (field, _) in columns.items()}
        return self._context.learn(
            self._name, Listing(key.field.type, types, first_id), [key, *columns.values()], scope
        )

    def aggregate(self, kind: Aggregate, feature: Feature, name: str, checks: Checks) -> Feature:
        (field, x), of = feature, f"{kind} of {feature.field.name}"
        match kind:
            case "list":
                return Feature(list_field(field, name, Lengths(1)), self.whole(of, aggregates.as_list, x))
            case "first" | "last":
                return Feature(field.require_computable().renamed(name), self._end(of, x, kind == "last"))
            case "min" | "max":
                extreme = self.folded(of, aggregates.extreme, (x, kind == "max"), aggregates.extreme, kind == "max")
                return Feature(field.require_single().renamed(name), extreme)
            case "count":
                return self.counted(field.require_computable(), name, self._count(feature), checks)
            case "nunique":
                return self.counted(field.require_single(), name, self.whole(of, aggregates.count_distinct, x), checks)
            case "sum":
                dtype, x, *_ = summable(feature, checks)
                subject = f'{checks.subject} finds that the sum of "{field.name}"'
                total = self.folded(of, aggregates.total, (x, subject), aggregates.total, subject)
                return Feature(measure_field(field, name, dtype, False), _is_number(total, dtype, of, checks))
        field.require_single().require_numeric()
        result = self._statistic(kind, Feature(field, x.cast("float64")))
        return Feature(measure_field(field, name, pa.float64()), _is_number(result, pa.float64(), of, checks))

    @staticmethod
    def counted(source: Field, name: str, count: Expr, checks: Checks) -> Feature:
        field = measure_field(source.untagged(Tag.TARGET), name, pa.int32(), False)
        return Feature(field, cast(Value(pa.int64(), count), pa.int32(), checks).expr)

    def _count(self, feature: Feature) -> Expr:
        return self.folded(f"count of {feature.field.name}", aggregates.count, (feature.expr,), aggregates.total, "")

    def _end(self, name: str, x: Expr, last: bool) -> Expr:
        how = (last, self._descending)
        if self._first_step is None:
            return self.whole(name, aggregates.end, x, *how, *self._order)
        order = [
            self._part(f"{last} {i}", aggregates.end, key, *how, *self._order) for i, key in enumerate(self._order)
        ]
        return self.folded(name, aggregates.end, (x, *how, *self._order), aggregates.end, *how, *order)

    def _statistic(self, kind: str, feature: Feature) -> Expr:
        name, x = feature.field.name, self._made.setdefault(f"float {feature.field.name}", feature.expr)
        if kind == "median":
            return self.whole(f"median of {name}", aggregates.median, x)
        count = self._count(Feature(feature.field, x))
        total = self.folded(f"total of {name}", aggregates.total, (x, ""), aggregates.total, "")
        if kind == "mean":
            return apply(basic.keep_where, total / count, count >= 1)
        if self._first_step is None:
            squares = self.whole(f"squares of {name}", aggregates.squares, x)
        else:
            parts = (self._made[f"part total of {name}"], self._made[f"part count of {name}"])
            merged = (*parts, self._part(f"squares of {name}", aggregates.squares, x))
            squares = self._made.setdefault(
                f"squares of {name}", Across(self.rows, f"squares of {name}", aggregates.squares, merged)
            )
        variance = apply(basic.keep_where, squares / (count - 1), count >= 2)
        return variance if kind == "var" else call("sqrt", variance)


def _is_number(x: Expr, dtype: pa.DataType, of: str, checks: Checks) -> Expr:
    if not pa.types.is_floating(dtype):
        return x
    return checks.require(x, ~call("isnan", x), x, f"gets NaN as the {of}, from an infinity; Clip it first")


def _unnarrowed(dtype: pa.DataType) -> pa.DataType:
    return dtypes.with_element(dtype, pa.float64()) if dtypes.element(dtype) == pa.float32() else dtype
