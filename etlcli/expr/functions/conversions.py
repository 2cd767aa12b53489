"""Between text and other types, by Arrow on the host."""

from typing import Any

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_arrow
from etlcli.backends.base import Backend
from etlcli.backends.column import Column
from etlcli.expr.analysis import takes_codes
from etlcli.expr.evaluate import nan_as_missing

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = rf"^({_DATE})(?:[T ](\d\d:\d\d)(?:(:\d\d)(\.\d+)?)?)? ?(Z|[+-]\d\d(?::?\d\d)?)?$"
_NUMBER = r"^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_TRUE, _FALSE = ["true", "t", "yes", "y", "1"], ["false", "f", "no", "n", "0"]


@takes_codes
def from_text(backend: Backend, x: Column, dtype: pa.DataType) -> Column:
    """Missing where the text is not of that type."""
    return nan_as_missing(backend, backend.from_arrow(_parsed(backend.to_arrow(x, pa.string()), dtype)))


def constant(text: str, dtype: pa.DataType) -> Any:
    """As a plain number, or None."""
    column = from_arrow(_parsed(pa.array([text]), dtype))
    return column.array[0].item() if column.valid is None and not np.isnan(column.array[0]) else None


def _parsed(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    try:
        return text.cast(dtype)
    except pa.ArrowInvalid:
        distinct = text.dictionary_encode()
        return _tolerantly(distinct.dictionary, dtype).take(distinct.indices)


def _tolerantly(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    import pyarrow.compute as pc

    text = pc.utf8_trim_whitespace(text)
    if pa.types.is_boolean(dtype):
        return pc.less(pc.index_in(pc.ascii_lower(text), pa.array(_TRUE + _FALSE)), len(_TRUE))
    if pa.types.is_timestamp(dtype):
        day, minutes, seconds, fraction, zone = pc.extract_regex(text, _named(_TIME)).flatten()
        digits = {"s": 0, "ms": 4, "us": 7, "ns": 10}[dtype.unit]
        parts = [_or(minutes, "00:00"), _or(seconds, ":00"), pc.utf8_slice_codeunits(fraction, 0, digits)]
        text = pc.binary_join_element_wise(day, "T", *parts, _or(zone, "Z"), "")
        return _each_that_casts(text, pa.timestamp(dtype.unit, "UTC")).cast(dtype)
    if pa.types.is_date32(dtype):
        return _each_that_casts(pc.extract_regex(text, _named(_TIME)).flatten()[0], dtype)
    text = pc.replace_substring_regex(pc.ascii_lower(text), r"^\+([^-])", r"\1")
    plausible = pc.match_substring_regex(text, _NUMBER if pa.types.is_floating(dtype) else r"^-?\d+$")
    return _each_that_casts(pc.if_else(plausible, text, None), dtype)


def _named(pattern: str) -> str:
    """Arrow extracts only named groups."""
    first, *rest = pattern.split("(")
    return first + "".join(f"({part}" if part.startswith("?") else f"(?P<g{i}>{part}" for i, part in enumerate(rest))


def _or(text: pa.Array, default: str) -> pa.Array:
    import pyarrow.compute as pc

    return pc.if_else(pc.equal(text, ""), default, text)


def _each_that_casts(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    try:
        return text.cast(dtype)
    except pa.ArrowInvalid:
        if len(text) == 1:
            return pa.nulls(1, dtype)
        return pa.concat_arrays(
            [_each_that_casts(half, dtype) for half in (text[: len(text) // 2], text[len(text) // 2 :])]
        )


def to_text(backend: Backend, x: Column, dtype: pa.DataType) -> Column:
    """Floats, booleans and times, spelt as DuckDB spells them."""
    import pyarrow.compute as pc

    if pa.types.is_floating(dtype):
        spelt = backend.to_host(x.array).astype(f"float{dtype.bit_width}").astype(np.str_)
        return Column(backend.from_arrow(pa.array(spelt, pa.string())).values, x.valid)
    if not pa.types.is_timestamp(dtype):
        return backend.from_arrow(backend.to_arrow(x, dtype).cast(pa.string()))
    text = backend.to_arrow(x, pa.timestamp(dtype.unit)).cast(pa.string())
    text = pc.replace_substring_regex(text, r"(?:\.0+|(\.\d*[1-9])0*)$", r"\1")
    return backend.from_arrow(pc.binary_join_element_wise(text, "+00", "") if dtype.tz else text)
