"""A request's values as columns of the fitted types. Text is read as it would be in a file."""

import datetime
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import columns
from etlcli.backends.arrow import to_arrow
from etlcli.backends.column import Array, Column, Lists, Strings
from etlcli.errors import EtlError
from etlcli.io.options import InputOptions, by_column, is_for_text

_CODES = {pa.int64(): "q", pa.uint64(): "Q", pa.float64(): "d", pa.float32(): "d"}
_EXACT_FLOATS = 2**53


class Unreadable(Exception):
    def __init__(self, at: int, value: Any) -> None:
        self.at, self.value = at, value


class Widen(Exception):
    """The values need another type than the fit's, which a file of them would be read as too."""

    def __init__(self, at: int, dtype: pa.DataType) -> None:
        self.at, self.dtype = at, dtype


@dataclass(frozen=True)
class Coercion:
    """How one field is read. Fields that are read alike can be read together."""

    type: pa.DataType
    is_key: bool
    spelling: str  # the type to parse its text as
    null_values: frozenset[str]
    notation: tuple[str, str]

    @classmethod
    def for_fields(
        cls, types: Mapping[str, pa.DataType], keys: set[str], options: InputOptions, marks: Mapping[str, list[str]]
    ) -> dict[str, "Coercion"]:
        declared = by_column(options.types, names := list(types), "types", strict=False)

        def spelling(name: str) -> str:
            return (
                declared[name] if is_for_text(declared.get(name, "")) else dtypes.name_of(dtypes.element(types[name]))
            )

        notation = options.decimal, options.thousands
        return {x: cls(types[x], x in keys, spelling(x), frozenset(marks.get(x, ())), notation) for x in names}

    @property
    def described(self) -> str:
        return f"a list of {self.spelling}" if pa.types.is_list(self.type) else self.spelling

    @cached_property
    def marked(self) -> list[Any]:
        """The `null_values` as values of the type, since a request may give -1 where a file had "-1"."""
        if dtypes.is_text(dtype := dtypes.element(self.type)):
            return sorted(self.null_values)
        numbers = []
        for mark in sorted(self.null_values - {""}) if dtypes.is_number(dtype) or dtypes.is_time(dtype) else ():
            with suppress(Unreadable, Widen):
                numbers += [x for x in self._parsed([mark], [0], dtype) if x is not None]
        return numbers

    def unmarked(self, numbers: Column, spared: Sequence[int] = ()) -> Column:
        """Those at the `spared` places came as text, which only the same text matches."""
        if not self.marked:
            return numbers
        kept = ~np.isin(numbers.array, np.array(self.marked, numbers.array.dtype))
        kept[list(spared)] = True
        return Column(numbers.values, columns.all_of(numbers.valid, kept))

    @cached_property
    def column(self) -> Callable[[Sequence[Any]], Column]:
        """Reads values. It is chosen once, as asking Arrow about a type takes as long as reading a row."""
        if pa.types.is_null(self.type):
            return self._untyped
        if not dtypes.is_computable(self.type):  # It is only passed through, in the type that these values showed.
            return partial(pa.array, type=self.type)
        return self._lists if pa.types.is_list(self.type) else partial(self._plain, dtype=self.type)

    def _untyped(self, values: Sequence[Any]) -> Column:
        """The fit saw no value of it, it came from an import, or no op takes its type."""
        if (at := next((i for i, value in enumerate(values) if value is not None), None)) is None:
            return Column(np.zeros(len(values), np.int8), np.zeros(len(values), bool))
        raise Widen(at, _type_of(values, at))

    def _lists(self, values: Sequence[Any]) -> Column:
        for at, value in enumerate(values):
            if not (value is None or isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1):
                raise Unreadable(at, value)
        present = [value is not None for value in values]
        offsets = np.array([*accumulate((0 if x is None else len(x) for x in values), initial=0)], np.int32)
        items = [item for value in values if value is not None for item in value]
        try:
            flat = (
                self._untyped(items) if self.type.value_type == pa.null() else self._plain(items, self.type.value_type)
            )
        except Unreadable as error:
            raise Unreadable(int(offsets.searchsorted(error.at, "right")) - 1, error.value) from None
        except Widen as need:
            raise Widen(0, pa.list_(need.dtype)) from None
        return Column(flat.values, flat.valid, Lists(offsets, None if all(present) else np.array(present)))

    def _plain(self, values: Sequence[Any], dtype: pa.DataType) -> Column:
        try:
            if (column := _as_they_are(values, dtype, self.null_values)) is not None:
                return column if column.is_text else self.unmarked(column)
        except (TypeError, ValueError, OverflowError):
            pass
        values = [self._value(at, value, dtype) for at, value in enumerate(values)]
        if dtypes.is_text(dtype):
            return _strings([value or b"" for value in values], _present(values))
        if texts := [at for at, value in enumerate(values) if isinstance(value, str)]:
            for at, value in zip(texts, self._parsed(values, texts, dtype), strict=True):
                values[at] = value
        numbers = np.array([value or 0 for value in values], dtypes.storage(dtype))
        return self.unmarked(Column(numbers, _present(values)), texts)

    def _value(self, at: int, value: Any, dtype: pa.DataType) -> Any:
        """None, a number as the type stores it, bytes for a text, or a string that is yet to be parsed."""
        if isinstance(value, np.generic | Decimal):
            value = _native(value)
        if (
            value is None
            or (isinstance(value, float) and math.isnan(value))
            or type(value).__name__ in ("NAType", "NaTType")
        ):
            return None
        try:
            if isinstance(value, bytes) and dtype != pa.binary():
                value = value.decode()
            if isinstance(value, int) and type(value) is not bool and dtypes.is_text(dtype):
                value = str(value)
            if isinstance(value, str) and value in self.null_values:
                return None
            if dtypes.is_text(dtype) and isinstance(value, str | bytes):
                return value if isinstance(value, bytes) else value.encode()
            if isinstance(value, str):
                value.encode()
                return value
            if dtypes.is_time(dtype) and isinstance(value, datetime.date | np.datetime64):
                return _ticks(value, dtype)
            if isinstance(value, int | float) and (number := self._number(at, value, dtype)) is not None:
                return number
        except (ValueError, OverflowError, pa.ArrowException):
            pass
        raise Unreadable(at, value)

    def _number(self, at: int, value: int | float, dtype: pa.DataType) -> int | float | None:
        if pa.types.is_floating(dtype):
            return None if _overflows(float(value), dtype) else float(value)
        if dtypes.is_text(dtype) or (pa.types.is_boolean(dtype) and value not in (0, 1)):
            return None
        if pa.types.is_boolean(dtype):
            return bool(value)
        # A large float may be a rounded id.
        is_whole = isinstance(value, int) or (value.is_integer() and abs(value) <= _EXACT_FLOATS)
        if is_whole and (limits := np.iinfo(dtypes.storage(dtype))).min <= value <= limits.max:
            return int(value)
        if isinstance(value, float) and pa.types.is_integer(dtype) and not self.is_key:
            raise Widen(at, pa.float64())
        return None

    def _parsed(self, values: Sequence[Any], places: list[int], dtype: pa.DataType) -> list[Any]:
        from etlcli.io.raw import inference  # Arrow's compute module is slow to import.

        text, notation = inference.text_array([values[at] for at in places]), inference.Notation(*self.notation)
        parsed = inference.parse(text, self.spelling, notation)
        if parsed is None and dtypes.is_time(dtype):  # JSON's times are in ISO 8601, whatever the files had.
            parsed = inference.parse(text, dtypes.name_of(dtype), notation)
        if parsed is None:
            at = places[inference.first_failure(text, lambda x: inference.parse(x, self.spelling, notation) is None)]
            may_widen = pa.types.is_integer(dtype) and not self.is_key and not is_for_text(self.spelling)
            if may_widen and inference.parse(inference.text_array([values[at]]), "float64", notation) is not None:
                raise Widen(at, pa.float64())
            raise Unreadable(at, values[at])
        return parsed.cast(dtype).cast(pa.from_numpy_dtype(dtypes.storage(dtype))).to_pylist()


def _as_they_are(values: Sequence[Any], dtype: pa.DataType, marks: frozenset[str]) -> Column | None:
    """The usual case, with no Python for each value. It raises on a value of another kind."""
    if code := _CODES.get(dtype):
        if (valid := _present(values)) is not None:
            values = [0 if value is None else value for value in values]
        numbers = np.frombuffer(array(code, values), code)
        if dtype.bit_width == 32:
            if np.abs(numbers).max(initial=0) > np.finfo(np.float32).max:
                return None
            numbers = numbers.astype(np.float32)
        return Column(numbers, valid)
    if not pa.types.is_string(dtype):
        return None
    if marks and not marks.isdisjoint(values):
        values = [None if value in marks else value for value in values]
    if (valid := _present(values)) is not None:
        values = ["" if value is None else value for value in values]
    text = "".join(values)
    return _strings(values, valid, text.encode()) if text.isascii() else _strings([x.encode() for x in values], valid)


def _strings(texts: Sequence[Any], valid: Array | None, joined: bytes | None = None) -> Column:
    offsets = np.fromiter(accumulate(map(len, texts), initial=0), np.int64, len(texts) + 1)
    data = np.frombuffer(bytearray(b"".join(texts) if joined is None else joined), np.uint8)
    return Column(Strings(offsets, data), valid)


def _present(values: Sequence[Any]) -> Array | None:
    flags = bytearray([value is not None for value in values])
    return np.frombuffer(flags, bool) if 0 in flags else None


def _overflows(value: float, dtype: pa.DataType) -> bool:
    return math.isfinite(value) and abs(value) > float(np.finfo(dtypes.storage(dtype)).max)


def _native(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return None if np.isnat(value) else value
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value.adjusted() < 20 and value == int(value) else float(value)
    return value.item()


def _ticks(time: Any, dtype: pa.DataType) -> int:
    """A time without a zone is in UTC. One finer than the type is an error."""
    exact = pa.array(np.array([time])) if isinstance(time, np.datetime64) else pa.array([time])
    if pa.types.is_timestamp(exact.type):
        exact = exact.cast(pa.timestamp(exact.type.unit))
    return exact.cast(dtype).cast(pa.from_numpy_dtype(dtypes.storage(dtype)))[0].as_py()


def _type_of(values: Sequence[Any], at: int) -> pa.DataType:
    try:
        return dtypes.canonical(pa.array(values).type)
    except (pa.ArrowException, OverflowError, ValueError):
        raise Unreadable(at, values[at]) from None


def from_rows(rows: Sequence[Any], name: str) -> list[Any]:
    """The field's values. A row may leave it out, and `user.id` may come under that name or nested."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise EtlError(f"row {number:,} is {row!r:.60}, and not an object with fields")
    if rows and not any(name in row or name.partition(".")[0] in row for row in rows):
        raise EtlError(f'the rows have no field "{name}"; give it as null if it is missing')
    return [_field_of(row, name) for row in rows]


def _field_of(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_field_of(item, name) for item in value]
    if value is None:
        return None
    outer, _, inner = name.partition(".")
    if not isinstance(value, Mapping):
        raise EtlError(f'the rows have {value!r:.60} where an object with the field "{outer}" belongs')
    return value.get(name) if name in value or not inner else _field_of(value.get(outer), inner)


def from_array(values: Any, dtype: pa.DataType) -> Column | None:
    """None unless its own type shows that every value fits."""
    if not isinstance(values, np.ndarray) or values.ndim != 1 or dtype not in _CODES:
        return None
    kind, storage = values.dtype.kind, dtypes.storage(dtype)
    if kind not in "iuf" or not np.can_cast(values.dtype, storage):
        return None
    valid = ~np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else None
    return Column(np.ascontiguousarray(values, storage), valid)


def as_list(values: Any) -> list[Any]:
    """A masked value is None."""
    if isinstance(values, np.ndarray) and values.dtype.kind != "M":  # `tolist` would turn fine times into integers.
        return values.tolist()
    return [None if value is np.ma.masked else value for value in values]


def as_array(column: Column, dtype: pa.DataType) -> Array:
    """The values, or the elements of its lists. Text and structs are objects, and times datetime64."""
    if not isinstance(column, Column):
        return np.fromiter(column.to_pylist(), object, len(column))
    values = column.array
    if column.is_text:
        values = np.array(to_arrow(Column(column.values), dtype).to_pylist(), object)
    elif dtypes.is_time(dtype):
        values = values.astype(f"datetime64[{getattr(dtype, 'unit', 'D')}]")
    return values if column.valid is None or column.valid.all() else np.ma.masked_array(values, ~column.valid)
