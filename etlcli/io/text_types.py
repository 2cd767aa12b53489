"""From text to typed values. An undeclared column becomes a number only if that changes none of its values."""

from bisect import bisect_left
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from etlcli.io.options import declared_type

_LADDER = ["null", "int64", "uint64", "float64", "string"]

# No leading zeros and no more digits than a float holds. An exponent needs a point or a sign: 12e45678 is a hex id.
_DECIMAL = r"(?i)^[-+]?((0|[1-9]\d{0,14})|((0|[1-9]\d*)\.\d*|\.\d+)(e[-+]?\d+)?|\d(e[-+]\d+)|nan|inf|infinity)$"


def parse(text: pa.Array, type_name: str, decimal: str) -> pa.Array | None:
    """The values as a declared type, or None if one of them is not."""
    dtype = declared_type(type_name)
    try:
        if type_name == "hex":
            bare = (
                pc.replace_substring_regex(text, "^0[xX]", "")
                if _any(pc.starts_with(text, "0x", ignore_case=True))
                else text
            )
            return pc.binary_replace_slice(bare, 0, 0, "0x").cast(dtype)
        if type_name.startswith("timestamp:"):
            return _parse_times(text, type_name.removeprefix("timestamp:"))
        if pa.types.is_floating(dtype):
            return _parse_floats(pc.utf8_trim_whitespace(text), dtype, decimal)
        if pa.types.is_integer(dtype):
            return _parse_integers(text, dtype)
        return pa.nulls(len(text)) if text.null_count == len(text) and type_name == "null" else text.cast(dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _parse_integers(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    try:
        return text.cast(dtype)
    except pa.ArrowInvalid:
        # pandas writes an integer column that has nulls as 12.0.
        return pc.replace_substring_regex(text, r"^\s*\+?(-?\d+)(\.0*)?\s*$", r"\1").cast(dtype)


def _parse_floats(text: pa.Array, dtype: pa.DataType, decimal: str) -> pa.Array | None:
    if decimal == ",":
        if _any(pc.match_substring(text, ".")):
            return None  # 1.234 would be a thousand and more.
        text = pc.replace_substring(text, ",", ".")
    values = text.cast(dtype)
    overflowed = pc.invert(pc.match_substring(text.filter(pc.is_inf(values)), "inf", ignore_case=True))
    return None if _any(overflowed) else values


def _parse_times(text: pa.Array, layout: str) -> pa.Array | None:
    # Arrow's strptime has no %f, and takes 31 February.
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("times", pa.table([text], ["text"]))
        try:
            query = connection.sql("select epoch_us(strptime(text, $layout)) from times", params={"layout": layout})
            return query.to_arrow_table()[0].combine_chunks().cast(pa.timestamp("us", "UTC"))
        except duckdb.Error:
            return None


def parse_exactly(text: pa.Array, type_name: str, decimal: str) -> pa.Array | None:
    """As `parse`, but None also if a value would be changed, as 007 would."""
    if type_name == "float64":
        pointed = pc.replace_substring(text, ",", ".") if decimal == "," else text
        if _any(pc.invert(pc.match_substring_regex(pointed, _DECIMAL))):
            return None
    values = parse(text, type_name, decimal)
    if values is not None and type_name in ("int64", "uint64") and not values.cast(pa.string()).equals(text):
        return None
    return values


def infer(text: pa.Array, at_least: str, is_key: bool, decimal: str) -> tuple[str, pa.Array]:
    """The first type from `at_least` on that reads every value exactly. Keys are never floats: 1.1 is not 1.10."""
    for type_name in _LADDER[_LADDER.index(at_least) : -1]:
        if not (is_key and type_name == "float64") and (values := parse_exactly(text, type_name, decimal)) is not None:
            return type_name, values
    return "string", text


def width(type_name: str) -> int:
    """Its place among the types that `infer` gives."""
    return _LADDER.index(type_name)


def first_failure(text: pa.Array, fails: Callable[[pa.Array], bool]) -> int:
    """The row at which a test that fails on the whole array starts to fail."""
    return bisect_left(range(len(text)), True, key=lambda row: fails(text[: row + 1]))


def _any(flags: pa.Array) -> bool:
    return flags.true_count > 0
