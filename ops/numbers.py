"""Constants in numeric columns."""

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.nodes import Expr, Number
from etlcli.fields import Field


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


def widest(field: Field) -> np.dtype:
    """The 64-bit type that holds the column's values exactly."""
    if pa.types.is_floating(field.element):
        return np.dtype("float64")
    return np.dtype("uint64" if field.element == pa.uint64() else "int64")
