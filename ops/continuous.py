"""Ops on numbers. Missing values stay missing, and lists are worked on by element."""

import math
from abc import abstractmethod
from dataclasses import replace
from fractions import Fraction
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pydantic
from pydantic import model_validator

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.nodes import Check, Expr, Number, call
from etlcli.fields import Field, Tag
from etlcli.ops.base import ColumnOp, Example, FittedOp, parameter
from etlcli.ops.numbers import constant_of, type_holding, widened, widest
from etlcli.ops.settings import AsTypeName
from etlcli.stats.base import Fit
from etlcli.stats.extremes import Extremes, ExtremesFit
from etlcli.stats.moments import Moments, MomentsFit
from etlcli.stats.quantiles import Quantiles, QuantilesFit

__all__ = ["Clip", "LogOp", "Normalize", "NormalizeMinMax", "RobustScale"]


class Clip(ColumnOp):
    """Hold values within bounds. A fractional bound turns integers into float64."""

    min_value: int | float | None = parameter("The lowest value.", None)
    max_value: int | float | None = parameter("The highest value. One of the two is required.", None)

    example = Example("min_value: 0, max_value: 10", {"x": [-1, 5, 20, None]}, {"x": [0, 5, 10, None]})

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.min_value is None and self.max_value is None:
            raise ValueError("needs min_value or max_value")
        if self.min_value is not None and self.max_value is not None and self.min_value > self.max_value:
            raise ValueError("has a min_value above its max_value")
        return self

    def output_field(self, field: Field) -> Field:
        low, high = self._bounds(field)
        dtype = type_holding(field, [bound for bound in (low, high) if bound is not None])
        clipped = field.with_element(dtype)
        if field.cardinality is None or not pa.types.is_integer(dtype) or (high or 0) < 0:
            return clipped
        largest = max(field.cardinality - 1, int(low or 0))
        return replace(clipped, cardinality=1 + (largest if high is None else min(largest, int(high))))

    def expression(self, x: Expr, field: Field) -> Expr:
        (low, high), dtype = self._bounds(field), self.output_field(field).element
        x = widened(x, field, dtype)
        x = x if low is None else call("maximum", x, constant_of(dtype, low))
        return x if high is None else call("minimum", x, constant_of(dtype, high))

    def _bounds(self, field: Field) -> tuple[Number | None, Number | None]:
        """Without those that an integer column can never reach."""
        low, high = self.min_value, self.max_value
        if not pa.types.is_integer(field.element):
            return low, high
        limits = np.iinfo(dtypes.storage(field.element))
        return (None if low is None or low < limits.min else low), (None if high is None or high > limits.max else high)


class LogOp(ColumnOp):
    """ln(1 + x), written as float32. A value of -1 or less, or an infinite one, is an error."""

    example = Example("", {"x": [0, 9, None]}, {"x": [0.0, 2.3026, None]})

    def output_field(self, field: Field) -> Field:
        return field.require_numeric().with_element(pa.float32()).tagged([Tag.CONTINUOUS])

    def expression(self, x: Expr, field: Field) -> Expr:
        log = call("log1p", x)
        message = f'LogOp needs finite values above -1, but "{field.name}" holds {{value}}; put Clip before it'
        return Check(log, call("isfinite", log), x, message)


FloatType = Annotated[Literal["float32", "float64"], AsTypeName]


class _Scaler[FitT: Fit](FittedOp[FitT]):
    """Lists pool their elements, and a column without values is an error."""

    out_dtype: FloatType = parameter("The type written.", "float32")

    @abstractmethod
    def centre_and_scale(self, fit: FitT) -> tuple[Number, float]:
        """A scale of 0 leaves the column only centred."""

    def output_field(self, field: Field) -> Field:
        return field.require_numeric().with_element(dtypes.from_name(self.out_dtype)).tagged([Tag.CONTINUOUS])

    def expression(self, x: Expr, field: Field, fit: FitT) -> Expr:
        centre, scale = self.centre_and_scale(fit)
        centred = x.cast("float64") - float(centre)
        scaled = centred / scale if scale else centred
        name = type(self).__name__
        message = f'{name} cannot fit {{value}} of "{field.name}" in {self.out_dtype}; put Clip before it'
        return Check(scaled, call("abs", scaled) <= float(np.finfo(self.out_dtype).max), x, message)


class Normalize(_Scaler[MomentsFit]):
    """Scale to zero mean and unit sample variance. A constant column becomes 0. Lists pool their elements."""

    example = Example("", {"x": [1, 2, 3, None]}, {"x": [-1.0, 0.0, 1.0, None]})

    def statistic(self, field: Field) -> Moments:
        return Moments()

    def centre_and_scale(self, fit: MomentsFit) -> tuple[Number, float]:
        # Rounding leaves a constant column a tiny variance, so ask the range.
        return (fit.min, 0) if fit.min == fit.max else (fit.mean, fit.std)


class NormalizeMinMax(_Scaler[ExtremesFit]):
    """(x - min) / (max - min), not clamped. A constant column becomes 0."""

    example = Example("", {"x": [10, 15, 30]}, {"x": [0.0, 0.25, 1.0]})

    def statistic(self, field: Field) -> Extremes:
        return Extremes()

    def centre_and_scale(self, fit: ExtremesFit) -> tuple[Number, float]:
        low, high = fit.bounds()
        if not math.isfinite(high - low):
            raise EtlError(f"cannot measure the spread of values from {low:g} to {high:g}; Clip them first")
        return low, float(high - low)


class RobustScale(_Scaler[QuantilesFit]):
    """(x - median) / the range between two exact quantiles, which outliers do not move. A range of 0 counts as 1."""

    quantile_range: Annotated[
        list[Annotated[float, pydantic.Field(ge=0, le=100)]], pydantic.Field(min_length=2, max_length=2)
    ] = parameter("The two quantiles, in percent.", [25.0, 75.0])

    example = Example("", {"x": [1, 2, 3, 4, 100]}, {"x": [-1.0, -0.5, 0.0, 0.5, 48.5]})

    def statistic(self, field: Field) -> Quantiles:
        return Quantiles(widest(field), tuple(Fraction(str(percent)) / 100 for percent in (50, *self.quantile_range)))

    def centre_and_scale(self, fit: QuantilesFit) -> tuple[Number, float]:
        median, low, high = fit.values
        return median, abs(high - low)
