"""What a model makes of an output's columns: labels, dense features, and slots with their embedding tables."""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.fields import Field, Tag


class ModelInputs(NamedTuple):
    """Each in the output's order."""

    labels: list[Field]
    dense: list[Field]
    slots: list[Field]
    others: list[Field]  # text, times, and keys that no op has made ids of

    @classmethod
    def of(cls, fields: Sequence[Field]) -> "ModelInputs":
        inputs = cls([], [], [], [])
        for field in fields:
            if Tag.TARGET in field.tags:
                inputs.labels.append(field)
            elif field.is_slot:
                inputs.slots.append(field)
            elif _is_quantity(field):
                inputs.dense.append(field)
            else:
                inputs.others.append(field)
        return inputs

    def require_no_others(self, consumer: str) -> None:
        for field in self.others:
            raise EtlError(
                f"{consumer} has a place for targets, numbers and slots, but {field.described()}"
                f"{' and a key' * dtypes.is_number(field.element)}; give it ids with Categorify, or leave it out"
            )


def _is_quantity(field: Field) -> bool:
    is_number = dtypes.is_number(field.element) or field.element in (pa.bool_(), pa.null())
    return is_number and not {Tag.CATEGORICAL, Tag.ID} & set(field.tags)


class EmbeddingTable(NamedTuple):
    name: str  # that of its first column
    rows: int
    columns: list[Field]

    @property
    def dimension(self) -> int:
        """NVTabular's rule of thumb."""
        return min(max(round(1.6 * self.rows**0.56), 16), 512)


def embedding_tables(fields: Sequence[Field]) -> list[EmbeddingTable]:
    """Columns share a table if an id means the same in each."""
    shared: dict[object, list[Field]] = {}
    for field in fields:
        if field.cardinality is not None:
            shared.setdefault((field.id_range, field.id_range or field.vocabulary or (field.name,)), []).append(field)
    return [EmbeddingTable(same[0].name, max(x.cardinality or 0 for x in same), same) for same in shared.values()]
