"""Ops for missing values: nulls and NaNs."""

from dataclasses import replace
from fractions import Fraction

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.functions import basic
from etlcli.expr.nodes import Coalesce, Expr, IsMissing, Picked, apply, call
from etlcli.fields import Field
from etlcli.ops.base import ColumnOp, Context, Example, Feature, FittedOp, Group, Op, features_in, parameter, picked
from etlcli.ops.keys import all_present
from etlcli.ops.numbers import constant_of, type_holding, widened, widest
from etlcli.stats.quantiles import Quantiles, QuantilesFit

__all__ = ["Dropna", "FillMedian", "FillMissing"]


class FillMissing(ColumnOp):
    """Replace missing values. A missing list becomes an empty one."""

    fill_val: bool | int | float | str = parameter(
        "Text for a string column, otherwise a number. The column widens only if it cannot hold the number.", 0
    )
    add_binary_cols: bool = parameter("Also emit the boolean `<column>_filled`.", False)

    example = Example("fill_val: -1", {"x": [3, None]}, {"x": [3, -1]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return super().apply(groups, context) + (_flags(groups) if self.add_binary_cols else [])

    def output_field(self, field: Field) -> Field:
        return replace(field.with_element(self._type(field)), nullable=False) if field.nullable else field

    def expression(self, x: Expr, field: Field) -> Expr:
        dtype = self._type(field)
        if not field.nullable:
            return x
        if isinstance(self.fill_val, str):
            return Coalesce(x, self.fill_val)
        return Coalesce(widened(x, field, dtype), constant_of(dtype, self.fill_val))

    def _type(self, field: Field) -> pa.DataType:
        if not isinstance(self.fill_val, str):
            if dtypes.is_text(field.element):
                raise EtlError(f"needs text as its fill_val, not {self.fill_val}: {field.described()}")
            return type_holding(field, [self.fill_val])
        if dtype := dtypes.widen(field.element, pa.string()):
            return dtype
        raise EtlError(f'cannot fill with the text "{self.fill_val}": {field.described()}')


class FillMedian(FittedOp[QuantilesFit]):
    """Replace missing values with the exact median. Integers become float64. A column without values is an error."""

    add_binary_cols: bool = parameter("Also emit the boolean `<column>_filled`.", False)

    example = Example("", {"x": [1, 2, 4, 100, None]}, {"x": [1.0, 2.0, 4.0, 100.0, 3.0]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return super().apply(groups, context) + (_flags(groups) if self.add_binary_cols else [])

    def output_field(self, field: Field) -> Field:
        dtype = field.element if pa.types.is_floating(field.require_numeric().element) else pa.float64()
        return replace(field.with_element(dtype), nullable=False)

    def statistic(self, field: Field) -> Quantiles:
        return Quantiles(widest(field), (Fraction(1, 2),))

    def expression(self, x: Expr, field: Field, fit: QuantilesFit) -> Expr:
        wide = x.cast("float64")
        if field.element in (pa.int64(), pa.uint64()):
            same = call("equal", wide.cast(widest(field)), x)
            wide = self.checks_of(field).require(wide, same, x, "cannot hold {value} in float64; use FillMissing")
        return Coalesce(wide, fit.values[0])


class Dropna(Op):
    """Drop the rows in which any of the columns is missing. A list with missing elements stays."""

    example = Example("", {"a": [1, None, 3], "b": ["p", "q", None]}, {"a": [1], "b": ["p"]})

    @property
    def drops_rows(self) -> bool:
        return True

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        present = all_present([Feature(replace(field, nullable=True), x) for field, x in features_in(groups)])
        kept = picked(groups, context, Picked(context.rows, apply(basic.true_rows, present)))
        return [[Feature(replace(f, nullable=f.nullable and f.is_list), x) for f, x in group] for group in kept]


def _flags(groups: list[Group]) -> list[Group]:
    return [
        [Feature(Field(f"{field.name}_filled", dtypes.with_element(field.type, pa.bool_()), False), IsMissing(x))]
        for field, x in features_in(groups)
    ]
