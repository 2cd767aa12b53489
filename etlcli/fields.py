"""What is known about a column before any row is read."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError


class Tag(StrEnum):
    """The tags that etl acts on. A workflow may use any other."""

    CATEGORICAL = "categorical"
    CONTINUOUS = "continuous"
    EMBEDDING = "embedding"
    ID = "id"
    LIST = "list"
    TARGET = "target"


_COMPOUND_TAGS = {"user_id", "item_id", "session_id", "text_tokenized"}
_CONFLICTS = [{Tag.CATEGORICAL, Tag.CONTINUOUS, Tag.EMBEDDING}, {Tag.ID, Tag.CONTINUOUS}, {Tag.ID, Tag.EMBEDDING}]


def expand_tag(tag: str) -> list[str]:
    """As in Merlin, `item_id` stands for `item` and `id`."""
    return tag.split("_") if tag in _COMPOUND_TAGS else [str(tag)]


@dataclass(frozen=True)
class Field:
    name: str
    type: pa.DataType
    nullable: bool = True
    tags: tuple[str, ...] = ()
    cardinality: int | None = None  # for ids: one more than the largest possible
    vocabulary: str | None = None  # columns with the same vocabulary can share an embedding table
    type_reason: str = ""  # why a column of a text file was given its type

    @property
    def element(self) -> pa.DataType:
        return dtypes.element(self.type)

    @property
    def is_slot(self) -> bool:
        return self.cardinality is not None and Tag.CATEGORICAL in self.tags and Tag.TARGET not in self.tags

    def described(self) -> str:
        return f'"{self.name}" is {dtypes.name_of(self.type)}' + (f" ({self.type_reason})" if self.type_reason else "")

    def require_numeric(self) -> "Field":
        element = self.element
        if not (dtypes.is_number(element) or pa.types.is_boolean(element) or pa.types.is_null(element)):
            raise EtlError(f"needs a number, but {self.described()}")
        return self

    def with_element(self, element: pa.DataType) -> "Field":
        """The field with new values, which are no longer ids."""
        new_type = dtypes.with_element(self.type, element)
        return replace(self, type=new_type, cardinality=None, vocabulary=None, type_reason="")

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
