"""Ops on numbers. Missing values stay missing."""

from dataclasses import replace
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import model_validator

from etlcli import dtypes
from etlcli.expr.nodes import Check, Expr, Number, call
from etlcli.fields import Field, Tag
from etlcli.ops.base import ColumnOp, FittedOp, constant_of, parameter, type_holding, widened
from etlcli.stats.moments import Moments, MomentsFit


class Clip(ColumnOp):
    """Hold values within bounds. A fractional bound turns integers into float64."""

    min_value: int | float | None = parameter("The lowest value.", None)
    max_value: int | float | None = parameter("The highest value. One of the two is required.", None)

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

    def output_field(self, field: Field) -> Field:
        return field.require_numeric().with_element(pa.float32()).tagged([Tag.CONTINUOUS])

    def expression(self, x: Expr, field: Field) -> Expr:
        log = call("log1p", x)
        message = f'LogOp needs finite values above -1, but "{field.name}" holds {{value}}; put Clip before it'
        return Check(log, call("isfinite", log), x, message)


class Normalize(FittedOp[MomentsFit]):
    """Scale to zero mean and unit sample variance. A constant column becomes 0. Lists pool their elements."""

    out_dtype: Literal["float32", "float64"] = parameter("The type written.", "float32")

    def output_field(self, field: Field) -> Field:
        return field.require_numeric().with_element(dtypes.from_name(self.out_dtype)).tagged([Tag.CONTINUOUS])

    def statistic(self) -> Moments:
        return Moments()

    def expression(self, x: Expr, field: Field, fit: MomentsFit) -> Expr:
        wide = x.cast("float64")
        # Rounding leaves a constant column a tiny variance, so ask the range.
        scaled = wide - fit.min if fit.min == fit.max else (wide - fit.mean) / fit.std
        message = f'Normalize cannot fit {{value}} of "{field.name}" in {self.out_dtype}; put Clip before it'
        return Check(scaled, call("abs", scaled) <= float(np.finfo(self.out_dtype).max), x, message)
