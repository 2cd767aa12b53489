"""Column types: Arrow's, with their names and the rules for combining them."""

import re

import numpy as np
import pyarrow as pa

from etlcli.errors import EtlError, suggestion

_COMMON_NAMES = ["bool", "string", "binary", "float32", "float64", "date32", "timestamp[ms]", "hex"] + [
    f"{sign}int{bits}" for bits in (64, 32, 16, 8) for sign in ("", "u")
]


def is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def is_text(dtype: pa.DataType) -> bool:
    return pa.types.is_string(dtype) or pa.types.is_binary(dtype)


def is_time(dtype: pa.DataType) -> bool:
    return pa.types.is_timestamp(dtype) or pa.types.is_date32(dtype)


def key_kind(dtype: pa.DataType) -> str:
    """Keys of one kind can be compared exactly."""
    if pa.types.is_integer(dtype):
        return "integer"
    return "float" if pa.types.is_floating(dtype) else "text" if is_text(dtype) else str(dtype)


def element(dtype: pa.DataType) -> pa.DataType:
    """The type of a list's elements, or of a plain column's values."""
    return dtype.value_type if pa.types.is_list(dtype) else dtype


def with_element(dtype: pa.DataType, new: pa.DataType) -> pa.DataType:
    return pa.list_(new) if pa.types.is_list(dtype) else new


def is_computable(dtype: pa.DataType) -> bool:
    """Whether ops can work on this type. Every other type can only be passed through."""
    dtype = element(dtype)
    return any(test(dtype) for test in (is_number, is_text, is_time, pa.types.is_boolean, pa.types.is_null))


def storage(dtype: pa.DataType) -> np.dtype:
    """The array type that holds values of a fixed-width type."""
    if pa.types.is_null(dtype):
        return np.dtype("int8")
    if pa.types.is_temporal(dtype):
        return np.dtype(f"int{dtype.bit_width}")
    return np.dtype(name_of(dtype))


def canonical(dtype: pa.DataType) -> pa.DataType:
    """Drop what only says how a writer laid the values out."""
    if pa.types.is_dictionary(dtype):
        return canonical(dtype.value_type)
    if isinstance(dtype, pa.BaseExtensionType):
        return canonical(dtype.storage_type)
    if pa.types.is_date64(dtype):
        return pa.date32()
    if pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype):
        return pa.list_(canonical(dtype.value_type))
    if pa.types.is_large_string(dtype) or pa.types.is_string_view(dtype):
        return pa.string()
    if pa.types.is_large_binary(dtype) or pa.types.is_binary_view(dtype) or pa.types.is_fixed_size_binary(dtype):
        return pa.binary()
    return pa.float32() if pa.types.is_float16(dtype) else dtype


def number_storage(dtype: pa.DataType) -> np.dtype | None:
    """None for text, as key indexes and constants take it."""
    return None if is_text(dtype) else storage(dtype)


def widen(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both, if there is one."""
    if a == b or pa.types.is_null(b):
        return a
    if pa.types.is_null(a):
        return b
    if pa.types.is_list(a) and pa.types.is_list(b):
        inner = widen(a.value_type, b.value_type)
        return None if inner is None else pa.list_(inner)
    if is_number(a) and is_number(b):
        wide = np.promote_types(storage(a), storage(b))
        # NumPy answers float64 for int64 with uint64, which would merge ids.
        merges_ids = wide.kind == "f" and pa.types.is_integer(a) and pa.types.is_integer(b)
        return None if merges_ids else pa.from_numpy_dtype(wide)
    if pa.types.is_timestamp(a) and pa.types.is_timestamp(b) and bool(a.tz) == bool(b.tz):
        return pa.timestamp(max(a.unit, b.unit, key=["s", "ms", "us", "ns"].index), a.tz)
    if pa.types.is_decimal(a) and pa.types.is_decimal(b):
        scale = max(a.scale, b.scale)
        digits = max(a.precision - a.scale, b.precision - b.scale) + scale
        return pa.decimal128(digits, scale) if digits <= 38 else None
    return pa.binary() if is_text(a) and is_text(b) else None


def shared_key_type(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """As `widen`, but only within one kind."""
    return widen(a, b) if pa.null() in (a, b) or key_kind(a) == key_kind(b) else None


def name_of(dtype: pa.DataType) -> str:
    if pa.types.is_list(dtype):
        return f"list<{name_of(dtype.value_type)}>"
    if pa.types.is_floating(dtype):
        return f"float{dtype.bit_width}"
    return "date32" if pa.types.is_date32(dtype) else str(dtype)


def from_name(name: str) -> pa.DataType:
    if match := re.fullmatch(r"list<(.+)>", name):
        return pa.list_(from_name(match[1]))
    if match := re.fullmatch(r"timestamp\[(s|ms|us|ns), ?tz=(.+)\]", name):
        return pa.timestamp(match[1], match[2])
    try:
        return canonical(pa.type_for_alias(name))
    except ValueError:
        raise EtlError(f'unknown type "{name}"; {suggestion(name, _COMMON_NAMES)}') from None
