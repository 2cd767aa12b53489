"""Columns as plain arrays, laid out alike on every device."""

from dataclasses import dataclass
from typing import Any

type Array = Any
"""A one-dimensional, contiguous NumPy or CuPy array."""


@dataclass(frozen=True, slots=True)
class Strings:
    """String i is the bytes `data[offsets[i]:offsets[i + 1]]`."""

    offsets: Array  # int64
    data: Array  # uint8

    def __len__(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True, slots=True)
class Coded:
    """String i is `dictionary[codes[i]]`, or missing at -1. Only code that asks for this form is given it."""

    codes: Array  # int32
    dictionary: Strings

    def __len__(self) -> int:
        return len(self.codes)


@dataclass(frozen=True, slots=True)
class Lists:
    """Row i holds the elements `offsets[i]:offsets[i + 1]`. A missing list is empty."""

    offsets: Array  # int32, from 0
    valid: Array | None = None


@dataclass(slots=True)  # It is never changed, but a frozen one takes three times as long to make.
class Column:
    """Values, or the elements of lists end to end. Where `valid` is false, the value is arbitrary."""

    values: Array | Strings | Coded
    valid: Array | None = None  # bool; None when no value is missing
    lists: Lists | None = None

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, (Strings, Coded))

    @property
    def array(self) -> Array:
        """The values of a column that is known not to be text."""
        return self.values


@dataclass(frozen=True, slots=True)
class Batch:
    """Some rows. A column of a type that no op takes, such as a struct, stays an Arrow array on the host."""

    rows: int
    columns: dict[str, Any]

    @classmethod
    def of(cls, record_batch: Any) -> "Batch":
        """For writing: the columns stay Arrow arrays."""
        return cls(len(record_batch), dict(zip(record_batch.schema.names, record_batch.columns, strict=True)))
