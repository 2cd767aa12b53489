"""`_schema.json`: what trainers and servers need to know about the output."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import pyarrow as pa
import pydantic
from pydantic import BaseModel, ConfigDict

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.fields import Field, Lengths
from etlcli.store import files

SCHEMA_FILE = "_schema.json"
HEADINGS = ["column", "type", "size", "tags"]


class Lineage(NamedTuple):
    workflow_id: str
    ancestors: Sequence[str] = ()

    def require_ids_of(self, other: str, place: str) -> None:
        """An update moves no id, so those of an earlier version are this one's too."""
        if other != self.workflow_id and other not in self.ancestors:
            raise EtlError(f"{place}: has the ids of the workflow {other}, and not of {self.workflow_id}")


class ValueCount(BaseModel):
    """Bounds on the lengths of a column's lists. In an output they hold for every row."""

    model_config = ConfigDict(defer_build=True)

    min: int
    max: int | None = None


class ColumnSchema(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: str
    dtype: str = pydantic.Field(
        description="Arrow's name for the type, with float32 and float64 for its float and double."
    )
    nullable: bool = pydantic.Field(description="False if no value, list or element can be missing.")
    tags: list[str]
    cardinality: int | None = pydantic.Field(
        None, description="For ids: a bound above every id that the workflow can emit."
    )
    vocabulary: str | None = pydantic.Field(
        None, description="Its file in the fitted workflow. Columns with the same file can share an embedding table."
    )
    id_offset: int | None = pydantic.Field(None, description="Added to the vocabulary's ids, by `single_table`.")
    id_range: str | None = pydantic.Field(
        None, description="Equal for the columns that one `single_table` laid end to end."
    )
    value_count: ValueCount | None = None
    fixed_length: int | None = pydantic.Field(None, description="The length of its lists, if the workflow fixes that.")
    mean_length: float | None = pydantic.Field(None, description="Of the lists that were written.")
    properties: dict[str, Any] | None = pydantic.Field(None, description="What AddMetadata has set.")

    def as_field(self) -> Field:
        """A type that no op takes, such as a struct, comes back as `null`."""
        try:
            dtype = dtypes.from_name(self.dtype)
        except EtlError:
            dtype = pa.list_(pa.null()) if self.value_count else pa.null()
        return Field(
            self.name,
            dtype,
            self.nullable,
            tuple(self.tags),
            self.cardinality,
            self.vocabulary,
            self.id_offset or 0,
            self.id_range,
            lengths=Lengths(**dict(self.value_count or ())),
            properties=self.properties or {},
        )


class OutputSchema(BaseModel):
    """The columns of an output folder."""

    model_config = ConfigDict(defer_build=True)

    rows: int = pydantic.Field(description="The rows written. In a fitted workflow, the rows fitted.")
    workflow_id: str = pydantic.Field(description="Equal for fits of one workflow on the same rows.")
    ancestors: list[str] | None = pydantic.Field(None, description="The workflows that it updates, the first first.")
    columns: list[ColumnSchema]
    slots: list[str] = pydantic.Field(
        description="The categorical feature columns, in physical order. Targets are not slots."
    )
    slot_size_array: list[int] = pydantic.Field(description="The cardinality of each slot.")
    partition_by: list[str] | None = pydantic.Field(
        None, description="Columns that are in folder names, and not in the files."
    )
    format: str | None = pydantic.Field(None, description="Of the files, unless it is plain Parquet.")

    @classmethod
    def of(
        cls,
        outputs: Sequence[Field],
        rows: int,
        lineage: Lineage,
        partition_by: Sequence[str] = (),
        lengths: Mapping[str, Sequence[int]] | None = None,
        format: str = "parquet",
    ) -> "OutputSchema":
        """`lengths` has the shortest and the longest list that was written, and all their elements, by column."""
        outputs = [field for field in outputs if field.name not in partition_by]
        columns = [_column(field, (lengths or {}).get(field.name), rows) for field in outputs]
        slots = {field.name: field.cardinality or 0 for field in outputs if field.is_slot}
        return cls(
            rows=rows,
            workflow_id=lineage.workflow_id,
            ancestors=list(lineage.ancestors) or None,
            columns=columns,
            slots=list(slots),
            slot_size_array=list(slots.values()),
            partition_by=list(partition_by) or None,
            format=None if format == "parquet" else format,
        )

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.workflow_id, self.ancestors or ())

    @property
    def fields(self) -> list[Field]:
        return [column.as_field() for column in self.columns]

    def as_rows(self) -> list[tuple[str, str, str, str]]:
        """For a table of the HEADINGS."""
        return [
            (x.name, x.dtype, f"{x.cardinality:,}" if x.cardinality else "", ", ".join(x.tags)) for x in self.columns
        ]

    def _repr_html_(self) -> str:
        rows = [("th", HEADINGS), *(("td", row) for row in self.as_rows())]
        cells = "".join(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>" for tag, row in rows)
        return f"<table>{cells}</table><p>slot_size_array: {self.slot_size_array}</p>"

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True)

    def save(self, folder: str) -> None:
        files.write_bytes(f"{folder}/{SCHEMA_FILE}", f"{self.to_json()}\n".encode(), sync=True)


def _column(field: Field, written: Sequence[int] | None, rows: int) -> ColumnSchema:
    lengths = _value_count(field.lengths, written) if field.is_list else None
    return ColumnSchema(
        name=field.name,
        dtype=dtypes.name_of(field.type),
        nullable=field.nullable,
        tags=list(field.tags),
        cardinality=field.cardinality,
        vocabulary=field.vocabulary,
        id_offset=field.id_offset or None,
        id_range=field.id_range,
        value_count=lengths,
        fixed_length=field.width or None if lengths and lengths.min == lengths.max else None,
        mean_length=written[2] / rows if written else None,
        properties=dict(field.properties) or None,
    )


def _value_count(known: Lengths, written: Sequence[int] | None) -> ValueCount:
    if written is None:
        return ValueCount(min=known.min, max=known.max)
    if known.max is None:
        return ValueCount(min=written[0], max=written[1])
    return ValueCount(min=min(known.min, written[0]), max=max(known.max, written[1]))
