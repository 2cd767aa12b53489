"""From text to typed values. An undeclared column gets a type only if that keeps all its values apart."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etlcli.backends.arrow import from_arrow, to_arrow
from etlcli.backends.column import Column, Strings
from etlcli.io.options import declared_type
from etlcli.io.raw import times
from etlcli.io.raw.digits import hex_integers, plain_integers, without_point

TIME_TYPES = [*times.ISO_TYPES, *times.LAYOUT_TYPES]
TYPES = ["null", "bool", "int64", "uint64", "float64", *TIME_TYPES, "string"]
"""A column gets the first of these that all its values fit."""
MISSING_MARKS = ["NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None", "NaN", "nan", "NaT", "\\N"]
"""Mean missing among numbers, booleans and times. In text they are text: NA is Namibia."""

# No more digits than a float holds. An exponent needs a sign: 12e45678 is a hex id.
_FLOAT_WITHOUT_POINT = r"(?i)^[-+]?(\d{1,15}|\d(e[-+]\d+)|inf|infinity)$"
_PROBE_ROWS = 32


class Notation(NamedTuple):
    decimal: str = "."
    thousands: str = ""


class Inferred(NamedTuple):
    fits: list[str]  # the candidates that hold every value
    values: pa.Array  # as the first of them
    is_verbatim: bool  # whether casting them to strings gives back the text
    marks: list[str]  # the MISSING_MARKS that were read as missing


def text_array(values: Sequence[str | bytes | None]) -> pa.Array:
    """`pa.array` would do, but it imports pandas."""
    encoded = [value.encode() if isinstance(value, str) else value or b"" for value in values]
    strings = Strings(np.cumsum([0, *map(len, encoded)]), np.frombuffer(b"".join(encoded), np.uint8))
    return to_arrow(Column(strings, np.array([value is not None for value in values], bool)), pa.string())


def without(text: pa.Array, spellings: Sequence[str]) -> pa.Array:
    return pc.if_else(pc.is_in(text, text_array(spellings)), pa.nulls(len(text), pa.string()), text)


def infer(text: pa.Array, candidates: Sequence[str], is_key: bool, notation: Notation) -> Inferred:
    """Keys are never floats, as 1.1 is not 1.10. `text` may also hold what JSON wrote as numbers or booleans."""
    candidates = [name for name in candidates if not (is_key and name == "float64")]
    if text.null_count == len(text):
        return Inferred(candidates, pa.nulls(len(text)), True, [])
    if pa.types.is_floating(text.type):
        return Inferred([name for name in candidates if name in ("float64", "string")], text, False, [])
    if text.type != pa.int64():
        text = text.cast(pa.string())
    if candidates == ["string"]:
        return Inferred(candidates, text, True, [])
    if (integers := text if text.type == pa.int64() else plain_integers(text)) is not None:
        return Inferred(_holding(integers, candidates), integers, True, [])
    # Floats are mostly written plainly, and then there are no spaces or marks to look for.
    is_plain = "float64" in candidates and notation == Notation()
    if is_plain and (floats := _probed(text, "float64", is_key, notation)) is not None:
        return Inferred([name for name in candidates if name in ("float64", "string")], floats, False, [])
    bare, marks = _bare(text)
    if bare.null_count == len(bare):
        return Inferred(candidates, pa.nulls(len(text)), False, marks)
    fits, values = list[str](), text
    for name in (name for name in candidates if name not in ("null", "string")):
        if (parsed := _probed(bare, name, is_key, notation)) is None:
            continue
        if pa.types.is_integer(parsed.type):
            return Inferred(_holding(parsed, candidates), parsed, False, marks)
        fits, values = [*fits, name], values if fits else parsed
    return Inferred(fits + ["string"] * ("string" in candidates), values, not fits, marks if fits else [])


def _bare(text: pa.Array) -> tuple[pa.Array, list[str]]:
    """Without the spaces around its values, and without the marks for missing, which are returned."""
    text, marks = pc.ascii_trim_whitespace(text), text_array(["", *MISSING_MARKS])
    if not (is_mark := pc.is_in(text, marks)).true_count:
        return text, []
    found = pc.unique(text.filter(is_mark)).to_pylist()
    return without(text, found), sorted(filter(None, found))


def _holding(integers: pa.Array, candidates: Sequence[str]) -> list[str]:
    column = from_arrow(integers)
    numbers = column.array if column.valid is None else column.array * column.valid
    low, high = int(numbers.min()), int(numbers.max())
    holds = {"int64": high < 2**63, "uint64": low >= 0, "float64": max(-low, high) < 1e15, "string": True}
    return [name for name in candidates if holds.get(name)]


def _probed(text: pa.Array, type_name: str, is_key: bool, notation: Notation) -> pa.Array | None:
    """As `_exactly`, trying a few values first, since Arrow fails slowly."""
    probe = text.slice(int(np.argmax(from_arrow(text.is_valid()).array)), _PROBE_ROWS)
    return None if _exactly(probe, type_name, is_key, notation) is None else _exactly(text, type_name, is_key, notation)


def _exactly(text: pa.Array, type_name: str, is_key: bool, notation: Notation) -> pa.Array | None:
    if type_name in TIME_TYPES:
        return _parsed(text, type_name, notation) if times.has_shape(text, type_name) else None
    if type_name == "bool":
        is_word = pc.is_in(pc.ascii_lower(text.drop_null()), text_array(["true", "false"]))
        return None if is_word.false_count else text.cast(pa.bool_())
    if (plain := _in_plain_notation(text, notation)) is None:
        return None
    if type_name != "float64":
        # pandas writes 12.0 in just those files where the column has a missing value.
        has_points = is_key and pc.ends_with(plain, ".0").true_count
        return plain_integers(pc.replace_substring_regex(plain, r"\.0$", "") if has_points else plain)
    pointless = without_point(plain)
    if pointless is None or pc.match_substring_regex(pointless, _FLOAT_WITHOUT_POINT).false_count:
        return None
    return _parsed(plain, type_name, Notation())


def _in_plain_notation(text: pa.Array, notation: Notation) -> pa.Array | None:
    if notation.thousands:
        mark = "[ \u00a0\u202f]" if notation.thousands == " " else f"[{notation.thousands}]"
        marked = text.filter(pc.match_substring_regex(text, mark))
        if pc.match_substring_regex(marked, rf"^[-+]?\d{{1,3}}({mark}\d{{3}})+([{notation.decimal}]\d*)?$").false_count:
            return None
        text = pc.replace_substring_regex(text, mark, "")
    if notation.decimal == ",":  # 1.234 would be a thousand and more.
        return None if pc.match_substring(text, ".").true_count else pc.replace_substring(text, ",", ".")
    return text


def parse(text: pa.Array, type_name: str, notation: Notation) -> pa.Array | None:
    """The values as a declared type, or None if one of them is not."""
    if text.type == (dtype := declared_type(type_name)):
        return text
    if dtype in (pa.string(), pa.binary()):
        return text.cast(pa.string()).cast(dtype)
    text = text.cast(pa.string())
    if type_name == "hex" and (values := hex_integers(text)) is not None:
        return values
    if pa.types.is_integer(dtype) and type_name != "hex" and (values := plain_integers(text)) is not None:
        with suppress(pa.ArrowInvalid):
            return values.cast(dtype)
    return _parsed(_bare(text)[0], type_name, notation)


def _parsed(text: pa.Array, type_name: str, notation: Notation) -> pa.Array | None:
    dtype, (kind, _, layout) = declared_type(type_name), type_name.partition(":")
    try:
        if type_name == "hex":
            return hex_integers(text)
        if kind in ("date", "timestamp"):
            return times.from_layout(text, layout, dtype)
        if pa.types.is_timestamp(dtype) or pa.types.is_date32(dtype):
            return times.from_iso(text, dtype)
        if not (pa.types.is_floating(dtype) or pa.types.is_integer(dtype)):
            return pa.nulls(len(text)) if text.null_count == len(text) and type_name == "null" else text.cast(dtype)
        if (plain := _in_plain_notation(text, notation)) is None:
            return None
        return _floats(plain, dtype) if pa.types.is_floating(dtype) else _integers(plain, dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _integers(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    try:
        text[:_PROBE_ROWS].cast(dtype)
        return text.cast(dtype)
    except pa.ArrowInvalid:
        return pc.replace_substring_regex(text, r"^\+?(-?\d+)(\.0*)?$", r"\1").cast(dtype)


def _floats(text: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    values = text.cast(dtype)
    if not (infinite := pc.is_inf(values)).true_count:
        return values
    return None if pc.match_substring(text.filter(infinite), "inf", ignore_case=True).false_count else values


def first_failure(text: pa.Array, fails: Callable[[pa.Array], bool]) -> int:
    """The row at which a test that fails on the whole array starts to fail."""
    end = 1
    while end < len(text) and not fails(text[:end]):
        end *= 16
    return bisect_left(range(min(end, len(text)) - 1), True, end // 16, key=lambda row: fails(text[: row + 1]))
