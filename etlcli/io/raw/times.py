"""Dates and times from text."""

import re
from functools import cache
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

_DAYS = {
    "%Y/%m/%d": r"\d{4}/\d\d?/\d\d?",
    "%d/%m/%Y": r"\d\d?/\d\d?/\d{4}",
    "%m/%d/%Y": r"\d\d?/\d\d?/\d{4}",
    "%d/%m/%y": r"\d\d?/\d\d?/\d\d",
    "%m/%d/%y": r"\d\d?/\d\d?/\d\d",
    "%y/%m/%d": r"\d\d/\d\d/\d\d",
    "%d-%m-%Y": r"\d\d?-\d\d?-\d{4}",
    "%m-%d-%Y": r"\d\d?-\d\d?-\d{4}",
    "%d.%m.%Y": r"\d\d?\.\d\d?\.\d{4}",
    "%d %b %Y": r"\d\d? [A-Za-z]{3} \d{4}",
    "%d-%b-%Y": r"\d\d?-[A-Za-z]{3}-\d{4}",
    "%d-%b-%y": r"\d\d?-[A-Za-z]{3}-\d\d",
    "%b %d, %Y": r"[A-Za-z]{3} \d\d?, \d{4}",
}
_ISO_DAY = r"\d{4}-\d\d-\d\d"
_CLOCKS = ["", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p"]

_SERIAL_OF_1970 = 25_569

ISO_TYPES = ["date32", "timestamp[us, tz=UTC]", "timestamp[ns, tz=UTC]"]
LAYOUT_TYPES = [f"{kind}:{day}" for kind in ("date", "timestamp") for day in _DAYS]


def has_shape(text: pa.Array, type_name: str) -> bool:
    """Stricter than strptime, which would take 24 for the year 24."""
    pattern = f"^{_DAYS.get(type_name.partition(':')[2], _ISO_DAY)}($|[T ])"
    if not re.match(pattern, text.drop_null()[0].as_py()):
        return False
    return type_name in ISO_TYPES or pc.match_substring_regex(text.unique(), pattern).false_count == 0


def from_iso(text: pa.Array, dtype: pa.DataType) -> pa.Array:
    """A time without an offset is in UTC. Raises ArrowInvalid."""
    if pa.types.is_date32(dtype):
        return text.cast(dtype)
    for zone in (None, "UTC"):
        try:
            text[:64].cast(pa.timestamp(dtype.unit, zone))  # Failing on every row is slow.
            return text.cast(pa.timestamp(dtype.unit, zone)).cast(dtype)
        except pa.ArrowInvalid:
            continue
    text = pc.replace_substring_regex(text, r"^(\d{4}-\d\d-\d\d)$", r"\1T00")
    text = pc.replace_substring_regex(text, r"^(.{11}[\d:.]+)(?: ?(?:UTC|GMT))?$", r"\1Z")
    return pc.replace_substring_regex(text, r" ([-+][\d:]+)$", r"\1").cast(pa.timestamp(dtype.unit, "UTC")).cast(dtype)


def from_layout(text: pa.Array, layout: str, dtype: pa.DataType) -> pa.Array | None:
    """By strptime's codes, or as a spreadsheet's `serial` days.

    A timestamp's layout that has no hour lets a time of day follow.
    """
    if layout == "serial":
        millis = pc.round(pc.multiply(pc.subtract(text.cast(pa.float64()), _SERIAL_OF_1970), 86_400_000))
        return millis.cast(pa.int64()).cast(pa.timestamp("ms")).cast(dtype)
    import duckdb  # Arrow's strptime has no %f, and takes 31 February.

    if "%z" in layout:  # With an offset DuckDB takes 31 February too, so first try without.
        local = pc.replace_substring_regex(text, r"([^-+]*)(Z|[-+]\d\d(:?\d\d)?)([^-+]*)$", r"\1\4")
        if from_layout(local, layout.replace("%z", ""), dtype) is None:
            return None
    takes_clock = pa.types.is_timestamp(dtype) and not re.search("%-?[HIcTXs]", layout)
    layouts, distinct = [layout + clock for clock in _CLOCKS] if takes_clock else [layout], text.dictionary_encode()
    with _database().cursor() as cursor:
        cursor.register("times", pa.Table.from_arrays([distinct.dictionary], ["text"]))
        try:
            query = cursor.sql("select epoch_us(strptime(text, $layouts)) from times", params={"layouts": layouts})
            micros = query.to_arrow_table()[0].combine_chunks()
        except duckdb.Error:
            return None
    return micros.cast(pa.timestamp("us")).cast(dtype).take(distinct.indices)


@cache
def _database() -> Any:
    import duckdb

    database = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
    database.execute("set global TimeZone = 'UTC'")
    return database
