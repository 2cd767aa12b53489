"""What is known about a column before any row is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError


class Tag(StrEnum):
    """The tags that etl acts on. A workflow may use any other."""

    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    EMBEDDING = "embedding"
    ID = "id"
    ITEM = "item"
    LIST = "list"
    TARGET = "target"


_COMPOUND_TAGS = {"user_id", "item_id", "session_id", "text_tokenized"}
_CONFLICTS = [{Tag.CATEGORICAL, Tag.CONTINUOUS, Tag.EMBEDDING}, {Tag.ID, Tag.CONTINUOUS}, {Tag.ID, Tag.EMBEDDING}]


def expand_tag(tag: str) -> list[str]:
    """As in Merlin, `item_id` stands for `item` and `id`."""
    return tag.split("_") if tag in _COMPOUND_TAGS else [str(tag)]


class Lengths(NamedTuple):
    """Bounds on the lengths of a column's lists."""

    min: int = 0
    max: int | None = None
    padded: bool = False


@dataclass(frozen=True)
class Field:
    name: str
    type: pa.DataType
    nullable: bool = True
    tags: tuple[str, ...] = ()
    cardinality: int | None = None  # for ids: one more than the largest possible
    vocabulary: str | None = None  # columns with the same vocabulary can share an embedding table
    id_offset: int = 0  # added to the vocabulary's ids, where several share one range
    id_range: str | None = None  # names that range
    members: tuple[tuple[str, pa.DataType], ...] = ()  # of a key of several columns, or of ids that stand for one
    type_reason: str = ""  # why a column of a text file was given its type
    lengths: Lengths = field(default_factory=Lengths)
    properties: Mapping[str, Any] = field(default_factory=dict)

    @property
    def element(self) -> pa.DataType:
        return dtypes.element(self.type)

    @cached_property
    def storage(self) -> np.dtype | None:
        """The array type of its values, if they have a fixed width."""
        return dtypes.number_storage(self.element) if dtypes.is_computable(self.type) else None

    @property
    def is_list(self) -> bool:
        return pa.types.is_list(self.type)

    @property
    def width(self) -> int | None:
        """The values that each row has, if that is fixed."""
        if not self.is_list:
            return 1
        return self.lengths.max if self.lengths.min == self.lengths.max else None

    @property
    def is_slot(self) -> bool:
        return self.cardinality is not None and Tag.CATEGORICAL in self.tags and Tag.TARGET not in self.tags

    def as_arrow(self) -> pa.Field:
        return pa.field(self.name, self.type, self.nullable or pa.types.is_null(self.type))

    def described(self) -> str:
        reason = (
            "declare it as float64 or int64 in input.types" if pa.types.is_decimal(self.element) else self.type_reason
        )
        return f'"{self.name}" is {dtypes.name_of(self.type)}' + (f" ({reason})" if reason else "")

    def require_numeric(self) -> "Field":
        element = self.element
        if not (dtypes.is_number(element) or pa.types.is_boolean(element) or pa.types.is_null(element)):
            raise EtlError(f"needs a number, but {self.described()}")
        return self

    def require_computable(self) -> "Field":
        if not dtypes.is_computable(self.type):
            raise EtlError(f"takes numbers, text, times and lists of those, but {self.described()}")
        return self

    def require_single(self) -> "Field":
        if self.is_list:
            raise EtlError(f"needs one value a row, but {self.described()}")
        return self.require_computable()

    def renamed(self, name: str) -> "Field":
        return replace(self, name=name)

    def untagged(self, *tags: str) -> "Field":
        return replace(self, tags=tuple(tag for tag in self.tags if tag not in tags))

    def with_element(self, element: pa.DataType) -> "Field":
        """The field with new values, which are no longer ids."""
        new_type = dtypes.with_element(self.type, element)
        return Field(self.name, new_type, self.nullable, self.tags, lengths=self.lengths, properties=self.properties)

    def as_ids(self, dtype: str, cardinality: int | None) -> "Field":
        ids = self.with_element(dtypes.from_name(dtype)).tagged([Tag.CATEGORICAL])
        return replace(ids, nullable=False, cardinality=cardinality)

    def tagged(self, tags: Iterable[str]) -> "Field":
        """A new tag evicts those that it conflicts with."""
        held = list(self.tags)
        for tag in (part for compound in tags for part in expand_tag(compound)):
            evicted = {other for group in _CONFLICTS if tag in group for other in group} - {tag}
            held = [other for other in held if other not in evicted] + ([] if tag in held else [tag])
        return replace(self, tags=tuple(held))
