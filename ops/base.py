"""The kinds of op. An op's fields are its parameters: they drive validation and the JSON Schema."""

from abc import abstractmethod
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pydantic
from pydantic import BaseModel, ConfigDict

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.nodes import Expr, Number, Unfitted
from etlcli.fields import Field
from etlcli.stats.base import FitT, Statistic


class Feature(NamedTuple):
    """A column and how to compute it. A float32 field may be computed as float64; only the output narrows it."""

    field: Field
    expr: Expr


Group = list[Feature]
"""Columns that the workflow nested in one list. Any other column is a group of one."""


class Learner(Protocol):
    def __call__(self, name: str, statistic: Statistic[FitT], inputs: list[Feature]) -> FitT | Unfitted:
        """The statistic of the inputs' pooled values, or a stand-in until it has been learnt."""


def parameter(description: str, default: Any = ...) -> Any:
    return pydantic.Field(default, description=description)


class Op(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    @abstractmethod
    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        """Raises EtlError, worded to follow the op's name, for columns that it cannot take."""


class ColumnOp(Op):
    """Rewrites each column from its own values."""

    @abstractmethod
    def output_field(self, field: Field) -> Field: ...

    @abstractmethod
    def expression(self, x: Expr, field: Field) -> Expr: ...

    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        return [
            [Feature(self.output_field(field), self.expression(x, field)) for field, x in group] for group in groups
        ]


class FittedOp(Op, Generic[FitT]):
    """Rewrites each column from its own values and a statistic of them."""

    @abstractmethod
    def output_field(self, field: Field) -> Field: ...

    @abstractmethod
    def statistic(self) -> Statistic[FitT]: ...

    @abstractmethod
    def expression(self, x: Expr, field: Field, fit: FitT) -> Expr: ...

    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        def rewritten(feature: Feature) -> Feature:
            field, x = feature
            output = self.output_field(field)
            fit = learn(field.name, self.statistic(), [feature])
            return Feature(output, fit if isinstance(fit, Unfitted) else self.expression(x, field, fit))

        return [[rewritten(feature) for feature in group] for group in groups]


def type_holding(field: Field, constants: list[Number]) -> pa.DataType:
    """The column's own numeric type if the constants fit in it, or else the 64-bit one that holds them all."""
    element = field.require_numeric().element
    if pa.types.is_floating(element):
        largest = float(np.finfo(dtypes.storage(element)).max)
        return element if all(abs(constant) <= largest for constant in constants) else pa.float64()
    if any(constant != int(constant) for constant in constants):
        return pa.float64()
    if pa.types.is_boolean(element) and set(constants) <= {0, 1}:
        return element
    candidates = [element] if pa.types.is_integer(element) else []
    for candidate in candidates + ([] if element == pa.uint64() else [pa.int64()]):
        limits = np.iinfo(dtypes.storage(candidate))
        if all(limits.min <= constant <= limits.max for constant in constants):
            return candidate
    raise EtlError(f"cannot put {' or '.join(map(str, constants))} in an integer column: {field.described()}")


def widened(x: Expr, field: Field, dtype: pa.DataType) -> Expr:
    """No cast when the type stays, since it would narrow a float32 field that is computed as float64."""
    return x if dtype == field.element else x.cast(dtypes.storage(dtype))


def constant_of(dtype: pa.DataType, constant: Number) -> Number:
    if pa.types.is_floating(dtype):
        return float(constant)
    return bool(constant) if pa.types.is_boolean(dtype) else int(constant)
