"""Ops for missing values: nulls and NaNs."""

from dataclasses import replace

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.nodes import Coalesce, Expr, IsMissing
from etlcli.fields import Field
from etlcli.ops.base import ColumnOp, Feature, Group, Learner, constant_of, parameter, type_holding, widened


class FillMissing(ColumnOp):
    """Replace missing values. A missing list becomes an empty one."""

    fill_val: bool | int | float | str = parameter(
        "Text for a string column, otherwise a number. The column widens only if it cannot hold the number.", 0
    )
    add_binary_cols: bool = parameter("Also emit the boolean `<column>_filled`.", False)

    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        filled = super().apply(groups, learn)
        if not self.add_binary_cols:
            return filled
        return filled + [[_flag(field, x)] for group in groups for field, x in group]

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


def _flag(field: Field, x: Expr) -> Feature:
    flag = Field(f"{field.name}_filled", dtypes.with_element(field.type, pa.bool_()), nullable=False)
    return Feature(flag, IsMissing(x))
