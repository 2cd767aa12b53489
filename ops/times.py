"""Features of dates and timestamps, in UTC."""

import math
import re
from dataclasses import replace
from typing import Annotated, Literal

import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr import times
from etlcli.expr.casts import cast
from etlcli.expr.functions import basic
from etlcli.expr.nodes import Coalesce, Expr, Unfitted, apply, call
from etlcli.expr.values import Checks, Value
from etlcli.fields import Field, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, features_in, parameter
from etlcli.ops.settings import listed
from etlcli.stats.extremes import Extremes

__all__ = ["Recency", "TimeCycles", "TimeParts"]

TimeUnit = Literal["s", "ms", "us", "ns"]
UNIT_DESCRIPTION = "What a column of numbers counts since 1970."

_Part = Literal["quarter", "month", "week", "day", "dayofyear", "dayofweek", "hour", "minute", "second", "weekend"]
_Cycle = Literal["hour", "day", "week", "year"]
_HIGHEST = {
    "quarter": 4, "month": 12, "week": 53, "day": 31, "dayofyear": 366, "dayofweek": 6, "hour": 23, "minute": 59,
    "second": 59, "weekend": 1,
}  # fmt: skip
_YEAR_SECONDS = 31_556_952
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w)")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": times.DAY, "w": 7 * times.DAY}

Duration = (
    Annotated[int | float, pydantic.Field(ge=0)] | Annotated[str, pydantic.Field(pattern=f"^{_DURATION.pattern}$")]
)


def seconds_in(duration: str) -> float:
    match = _DURATION.fullmatch(duration)
    assert match
    return float(match[1]) * _SECONDS[match[2]]


def as_time(feature: Feature, unit: TimeUnit | None, checks: Checks) -> Value:
    """The elements' type, with the column's expression."""
    field, x = feature
    if dtypes.is_time(field.element):
        return Value(field.element, x)
    if pa.types.is_null(field.element):
        return Value(pa.timestamp("s"), x.cast("int64"))
    if not dtypes.is_number(field.element):
        raise EtlError(f"needs a time, but {field.described()}; declare it as a timestamp in input.types, or Cast it")
    if unit is None:
        raise EtlError(f"needs a time, but {field.described()}; if it counts from 1970, give its unit: s, ms, us or ns")
    if pa.types.is_integer(field.element):
        return Value(pa.timestamp(unit), cast(Value(field.element, x), pa.int64(), checks).expr)
    micros = Value(pa.float64(), x.cast("float64") * (1e6 / times.TICKS_PER_SECOND[unit]))
    return Value(pa.timestamp("us"), cast(micros, pa.int64(), checks, rounding=True).expr)


def _derived(source: Field, suffix: str, element: pa.DataType) -> Field:
    return source.with_element(element).renamed(f"{source.name}_{suffix}").untagged("time", Tag.TARGET)


class TimeParts(Op):
    """Parts of the calendar as int32 ids, in the columns `<column>_<part>`. A missing time gets a last id of its own.

    Sunday is `dayofweek` 0, and weeks are ISO's. For the year, which has no bound, use `year(x)` in Compute.
    """

    parts: _Part | Annotated[list[_Part], pydantic.Field(min_length=1)] = parameter("Which.", ["hour", "dayofweek"])
    unit: TimeUnit | None = parameter(UNIT_DESCRIPTION, None)

    example = Example(
        "parts: [hour, dayofweek], unit: s", {"t": [1700000000, None]}, {"t_hour": [22, 24], "t_dayofweek": [2, 7]}
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def of(field: Field, time: Value, part: str) -> Feature:
            x = times.part(time, "isodow") >= 6 if part == "weekend" else times.part(time, part)
            ids = _derived(field, part, pa.int32()).as_ids("int32", _HIGHEST[part] + 2)
            return Feature(ids, Coalesce(x.cast("int32"), _HIGHEST[part] + 1))

        columns = [(x.field, as_time(x, self.unit, self.checks_of(x.field))) for x in features_in(groups)]
        return [[of(field, time, part)] for field, time in columns for part in listed(self.parts)]


class TimeCycles(Op):
    """The place in a repeating period as a point on a circle, in `<column>_<period>_sin` and `_cos`, as float32.

    A week starts on Monday. A year is 365.2425 days, counted from 1970.
    """

    periods: _Cycle | Annotated[list[_Cycle], pydantic.Field(min_length=1)] = parameter("Which.", ["day", "week"])
    unit: TimeUnit | None = parameter(UNIT_DESCRIPTION, None)

    example = Example("periods: day, unit: s", {"t": [0, 21600]}, {"t_day_sin": [0.0, 1.0], "t_day_cos": [1.0, 0.0]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        results = []
        for feature in features_in(groups):
            seconds = times.whole(as_time(feature, self.unit, self.checks_of(feature.field)), 1)
            for period in listed(self.periods):
                length, since = times.SECONDS.get(period, _YEAR_SECONDS), seconds + 3 * times.DAY * (period == "week")
                # Within half a turn of 0, float32 is precise enough, and its sine is several times as fast.
                turned = since - (since + length // 2) // length * length
                angle = (turned * (2 * math.pi / length)).cast("float32")
                for function in ("sin", "cos"):
                    field = _derived(feature.field, f"{period}_{function}", pa.float32()).tagged([Tag.CONTINUOUS])
                    results.append([Feature(field, call(function, angle))])
        return results


class Recency(Op):
    """How long before a reference each time was, in `<column>_recency`, as float64. A later time is negative."""

    reference: str | None = parameter(
        "The column of the time to measure from, such as the request's. By default the newest time of the fit; for a "
        "list, that is the newest element of all.",
        None,
    )
    per: Literal["second", "minute", "hour", "day", "week"] = parameter("The result's unit.", "day")
    unit: TimeUnit | None = parameter(UNIT_DESCRIPTION, None)

    example = Example("per: hour, unit: s", {"t": [0, 5400, 7200]}, {"t_recency": [2.0, 0.5, 0.0]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        features = [feature for feature in features_in(groups) if feature.field.name != self.reference]
        if not features:
            raise EtlError("has no column but its reference")
        return [[self._recency(feature, context)] for feature in features]

    def _recency(self, feature: Feature, context: Context) -> Feature:
        field, checks = feature.field, self.checks_of(feature.field)
        time, result = as_time(feature, self.unit, checks), _derived(field, "recency", pa.float64())
        result = replace(result.tagged([Tag.CONTINUOUS]), nullable=True)
        if self.reference is None:
            micros = _micros(time)
            if isinstance(fit := context.learn(field.name, Extremes(), [Feature(field, micros)]), Unfitted):
                return Feature(result, fit.of(micros))
            elapsed = call("subtract", fit.bounds()[1], micros)
        else:
            reference = context.column(self.reference)
            reference.field.require_single()
            now = _micros(as_time(reference, self.unit, checks))
            elapsed = (apply(basic.for_elements, now, time.expr) if field.is_list else now) - _micros(time)
        return Feature(result, elapsed / (1e6 * times.SECONDS[self.per]))


def _micros(time: Value) -> Expr:
    """One unit whatever the column's, which may be finer in later data."""
    x, ticks, micros = time.expr.cast("int64"), times.ticks_per_day(time.type), times.DAY * 10**6
    return x * (micros // ticks) if ticks <= micros else x // (ticks // micros)
