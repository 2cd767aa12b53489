"""Ops that give each row a value from other rows of its key, over the whole input."""

import math
from dataclasses import replace
from typing import Annotated, Any, Literal

import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr import times
from etlcli.expr.analysis import lineage
from etlcli.expr.functions import basic, windows
from etlcli.expr.nodes import Across, Coalesce, Expr, Grouping, Picked, apply, call
from etlcli.expr.values import Checks, Value
from etlcli.fields import Field, Lengths, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, features_in, parameter
from etlcli.ops.keys import all_present, key_columns
from etlcli.ops.settings import Names, listed
from etlcli.ops.summary import Summary, list_field, measure_field, summable
from etlcli.ops.times import Duration, TimeUnit, seconds_in

__all__ = ["DifferenceLag", "Window"]

_Aggregate = Literal["count", "sum", "mean", "min", "max", "first", "last", "time_since", "list"]
_Aggregates = _Aggregate | Annotated[list[_Aggregate], pydantic.Field(min_length=1)]
_Shift = Annotated[int, pydantic.Field(gt=-(2**31), lt=2**31)]


class Sampled(Picked):
    """Rows among which some are made up, and so are nobody's history."""


def time_values(feature: Feature, checks: Checks) -> Value:
    """As int64 or float64."""
    if dtypes.is_time(feature.field.type):
        return Value(pa.int64(), feature.expr.cast("int64"))
    if dtypes.is_text(feature.field.type):
        raise EtlError(
            f"needs a time or a number, but {feature.field.described()}; declare it in input.types, or Cast it"
        )
    return summable(feature, checks)


def in_time_order(context: Context, keys: Group, time: Expr, name: str, needs_keys: bool = True) -> Grouping:
    """A row without a time, or without a key if it `needs_keys`, has no earlier rows and is earlier than none."""
    present = all_present([*keys[: None if needs_keys else 0], Feature(Field("", pa.null()), time)])
    return _grouping(context, keys, [time], name, present)


def _grouping(context: Context, keys: Group, order: list[Expr], name: str, present: Expr | None) -> Grouping:
    if any(isinstance(rows, Sampled) for rows in lineage(context.rows)):
        raise EtlError("would take negative samples for events; put it before NegativeSample")
    by, label = tuple(x for _, x in keys), f"{context.name}/{name}"
    return Grouping(context.rows, by, label, context.subject, order=tuple(order), alone=present and ~present)


class Window(Op):
    """For each row, aggregates of its key's strictly earlier rows, as `<column>_<aggregate>`. It emits only those.

    No row sees itself or a row of the same time, so a target may be aggregated. A row with a missing key or time has no
    earlier rows. `count`, `sum`, `mean`, `min` and `max` skip missing values; `first`, `last` and `list` keep them,
    with ties in the order of the input. Ids that are not there are 0, their padding. `time_since` is the time since the
    last row in which the column is not missing, in seconds for dates and timestamps. Of no rows, the count and sum are
    0, the list is empty, and the rest are missing.
    """

    by: Names = parameter("The keys.")
    order: str = parameter("The column of times or numbers.")
    aggs: _Aggregates | dict[str, _Aggregates] = parameter(
        "For every selected column but the keys and the order, or by column.", "count"
    )
    over: Duration | None = parameter(
        "Only rows at most this far back: `500ms`, `30s`, `15m`, `6h`, `7d`, `2w`, or a number in the column's own "
        "unit (seconds, for dates and timestamps).",
        None,
    )
    gap: Duration | None = parameter("Only rows at least this far back, as when labels come late.", None)
    limit: Annotated[int, pydantic.Field(ge=1, le=100_000)] | None = parameter(
        "Only the last so many of those rows. `list` needs it.", None
    )
    unit: TimeUnit | None = parameter("What an order of numbers counts, if `over` or `gap` has a unit.", None)
    suffix: str = parameter("Ends each name, to tell several windows apart.", "")

    example = Example(
        "by: user, order: time, limit: 2, aggs: {item: [count, list, time_since]}",
        {"user": ["u", "u", "v", "u"], "time": [10, 30, 20, 15], "item": ["a", "c", "x", "b"]},
        {
            "item_count": [0, 2, 0, 1],
            "item_list": [[], ["a", "b"], [], ["a"]],
            "item_time_since": [None, 15.0, None, 5.0],
        },
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        keys, order = key_columns([context.column(name) for name in listed(self.by)]), context.column(self.order)
        time, aggs = time_values(order, self.checks), self.aggs
        if not isinstance(aggs, dict):
            names = [field.name for field, _ in features_in(groups)]
            aggs = dict.fromkeys([x for x in names if x not in (*listed(self.by), self.order)] or names, aggs)
        over, gap = (self._ticks(duration, order.field, time.type) for duration in (self.over, self.gap))
        if time.type == pa.int64():
            over, gap = over and min(math.floor(over), 2**63 - 1), gap and min(math.ceil(gap), 2**63 - 1)
        if over is not None and (gap or 0) > over:
            raise EtlError("has a gap that is longer than its over, so it would never see a row")
        grouping, span = in_time_order(context, keys, time.expr, ""), windows.Span(over, gap or 0, self.limit)
        made: dict[str, Expr] = {}
        return [
            [self._aggregate(kind, context.column(name), order.field, grouping, span, made)]
            for name, kinds in aggs.items()
            for kind in listed(kinds)
        ]

    def _ticks(self, duration: float | str | None, order: Field, dtype: pa.DataType) -> float | None:
        if duration is None:
            return None
        if dtypes.is_time(order.type):
            seconds = seconds_in(duration) if isinstance(duration, str) else duration
            return round(seconds * times.ticks_per_day(order.type) / times.DAY, 6)
        if not isinstance(duration, str):
            return duration
        if self.unit is None and not pa.types.is_null(order.type):
            raise EtlError(f"cannot go back {duration}, as {order.described()}; give its unit: s, ms, us or ns")
        return round(seconds_in(duration) * times.TICKS_PER_SECOND[self.unit or "s"], 6)

    def _aggregate(
        self, kind: str, feature: Feature, order: Field, grouping: Grouping, span: windows.Span, made: dict[str, Expr]
    ) -> Feature:
        field, x = feature.field.require_computable().untagged(Tag.TARGET), feature.expr
        name, checks = f"{field.name}_{kind}{self.suffix}", self.checks

        def across(label: str, function: Any, x: Expr, *more: Any, width: int = 0) -> Expr:
            label, arguments = f"{label} of {field.name}", (x, grouping.order[0], span, *more)
            return made.setdefault(label, Across(grouping, label, function, arguments, width=width))

        match kind:
            case "count":
                return Summary.counted(field, name, across(kind, windows.count, x), checks)
            case "sum" | "mean":
                dtype, values, *_ = summable(feature, checks)
                values = made.setdefault(f"values of {field.name}", x if dtype == field.type else values)
                total = across("sum", windows.total, values, f'Window finds that a sum of "{field.name}"')
                if dtype == pa.float64():
                    total = checks.require(
                        total, ~call("isnan", total), total, f'gets NaN from infinities in "{field.name}"'
                    )
                if kind == "sum":
                    return Feature(measure_field(field, name, dtype, False), total)
                count = across("count", windows.count, x)
                return Feature(
                    measure_field(field, name, pa.float64()), apply(basic.keep_where, total / count, count >= 1)
                )
            case "time_since":
                ticks = across(kind, windows.time_since, x)
                elapsed = times.in_seconds(ticks, order.type) if dtypes.is_time(order.type) else ticks.cast("float64")
                return Feature(measure_field(field, name, pa.float64()), elapsed)
            case "list":
                if self.limit is None:
                    raise EtlError(
                        "needs a limit for lists, which would otherwise grow with the square of a key's rows"
                    )
                lists = across(kind, windows.as_list, x, width=16 * self.limit)
                return Feature(list_field(field, name, Lengths(0, self.limit)), lists)
            case "min" | "max":
                if dtypes.is_text(field.require_single().type):
                    raise EtlError(f"takes the {kind} of numbers and times, but {field.described()}")
                result = across(kind, windows.extreme, x, kind == "max")
            case _:
                result = across(kind, windows.end, x, kind == "last")
        if field.cardinality is not None and not field.is_list:  # Ids are never missing, and 0 is their padding.
            return Feature(field.renamed(name), Coalesce(result, 0))
        return Feature(replace(field, name=name, nullable=True), result)


class DifferenceLag(Op):
    """A value minus the one so many rows before it within its key, as `<column>_difference_lag_<shift>`, in float64.

    It emits only those. The result is missing where there is no such row, or the key is missing. Dates and timestamps
    give seconds.
    """

    partition_cols: Names = parameter("The keys.")
    shift: _Shift | Annotated[list[_Shift], pydantic.Field(min_length=1)] = parameter("A negative one looks ahead.", 1)
    sort_cols: Names | None = parameter("The order within a key; by default, and for ties, that of the input.", None)

    example = Example(
        "partition_cols: user, sort_cols: time",
        {"user": ["u", "v", "u"], "time": [25, 5, 10]},
        {"time_difference_lag_1": [15.0, None, None]},
        "[time]",
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        names = listed(self.partition_cols)
        keys, order = (key_columns([context.column(x) for x in some]) for some in (names, listed(self.sort_cols)))
        grouping = _grouping(context, keys, [x for _, x in order], "", all_present(keys))
        features = [feature for feature in features_in(groups) if feature.field.name not in names]
        if not features:
            raise EtlError("has no column but its keys")
        return [[self._difference(feature, shift, grouping)] for feature in features for shift in listed(self.shift)]

    def _difference(self, feature: Feature, shift: int, grouping: Grouping) -> Feature:
        field, name = feature.field, f"{feature.field.name}_difference_lag_{shift}"
        dtype = time_values(feature, self.checks).type
        difference: Expr = Across(grouping, name, windows.difference, (feature.expr, shift))
        if dtype == pa.float64():
            problem = f'gets NaN from infinities in "{field.name}"'
            difference = self.checks.require(difference, ~call("isnan", difference), difference, problem)
        seconds = times.in_seconds(difference, field.type) if dtypes.is_time(field.type) else difference
        return Feature(measure_field(field.untagged(Tag.TARGET), name, pa.float64()), seconds)
