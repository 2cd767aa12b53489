"""Ops that change a column's type. A value that the new type cannot hold is an error."""

from dataclasses import replace
from typing import Annotated

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.casts import cast, parsed_time
from etlcli.expr.nodes import Expr, Unfitted
from etlcli.expr.values import Value, by_element, range_of
from etlcli.fields import Field
from etlcli.ops.base import Context, Example, Feature, Group, Op, each, parameter
from etlcli.ops.continuous import FloatType
from etlcli.ops.settings import AsTypeName
from etlcli.stats.extremes import Extremes

__all__ = ["Cast", "ReduceDtypeSize"]


class Cast(Op):
    """Convert each column, or the elements of its lists. A float must be whole to become an integer."""

    dtype: Annotated[str, AsTypeName] = parameter(
        "Arrow's name for a type, or `timestamp:FORMAT` to read text by `%Y %y %m %d %H %M %S %f`."
    )

    example = Example("dtype: int32", {"x": ["12", " 7", None]}, {"x": [12, 7, None]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return each(groups, self._converted)

    def _converted(self, field: Field, x: Expr) -> Feature:
        if not self.dtype.startswith("timestamp:"):
            return _as(self, Feature(field, x), dtypes.element(dtypes.from_name(self.dtype)))
        if dtypes.is_time(field.element):  # as a text file's ISO times are already
            return _as(self, Feature(field, x), pa.timestamp("us", "UTC"))
        layout = self.dtype.removeprefix("timestamp:")
        times = by_element(Value(field.type, x), lambda text: parsed_time(text, layout, self.checks_of(field)))
        return Feature(field.with_element(pa.timestamp("us", "UTC")), times.expr)


class ReduceDtypeSize(Op):
    """Give signed integers the narrowest type that holds the fitted range, or for ids every possible one."""

    float_dtype: FloatType = parameter("The type for floats.", "float32")

    example = Example("", {"x": [1, 300]}, {"x": [1, 300]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def reduced(field: Field, x: Expr) -> Feature:
            feature = Feature(field, x)
            if pa.types.is_floating(field.element):
                return _as(self, feature, dtypes.from_name(self.float_dtype))
            if not pa.types.is_signed_integer(field.element):
                return feature
            if isinstance(fit := context.learn(field.name, Extremes(), [feature]), Unfitted):
                return Feature(field, fit.of(x))
            if fit.min is None or fit.max is None:
                return feature
            low, high = fit.min, max(fit.max, (field.cardinality or 0) - 1)
            sizes = (pa.int8(), pa.int16(), pa.int32(), pa.int64())
            return _as(
                self, feature, next(size for size in sizes if range_of(size)[0] <= low and high <= range_of(size)[1])
            )

        return each(groups, reduced)


def _as(op: Op, feature: Feature, element: pa.DataType) -> Feature:
    field = feature.field
    try:
        converted = cast(feature.value, dtypes.with_element(field.type, element), op.checks_of(field))
    except EtlError as error:
        raise EtlError(f'of "{field.name}" {error}') from None
    still_ids = pa.types.is_integer(field.element) and pa.types.is_integer(element)
    return Feature(replace(field, type=converted.type) if still_ids else field.with_element(element), converted.expr)
