"""`_schema.json`: what trainers and servers need to know about the output."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from etlcli import dtypes, fields
from etlcli.store import files

SCHEMA_FILE = "_schema.json"
HEADINGS = ["column", "type", "size", "tags"]


class ValueCount(BaseModel):
    """Bounds on the lengths of a column's lists. In an output they hold for every row."""

    model_config = ConfigDict(defer_build=True)

    min: int
    max: int | None = None


class ColumnSchema(BaseModel):
    model_config = ConfigDict(defer_build=True)

    name: str
    dtype: str = Field(description="Arrow's name for the type, with float32 and float64 for its float and double.")
    nullable: bool = Field(description="False if no value, list or element can be missing.")
    tags: list[str]
    cardinality: int | None = Field(None, description="For ids: a bound above every id that the workflow can emit.")
    vocabulary: str | None = Field(
        None, description="Its file in the fitted workflow. Columns with the same file can share an embedding table."
    )
    id_offset: int | None = Field(None, description="Added to the vocabulary's ids, by `single_table`.")
    value_count: ValueCount | None = None
    properties: dict[str, Any] | None = Field(None, description="What AddMetadata has set.")


class OutputSchema(BaseModel):
    """The columns of an output folder."""

    model_config = ConfigDict(defer_build=True)

    rows: int = Field(description="The rows written. In a fitted workflow, the rows fitted.")
    workflow_id: str = Field(description="Equal for fits of one workflow on the same rows.")
    columns: list[ColumnSchema]
    slots: list[str] = Field(description="The categorical feature columns, in physical order. Targets are not slots.")
    slot_size_array: list[int] = Field(description="The cardinality of each slot.")
    partition_by: list[str] | None = Field(None, description="Columns that are in folder names, and not in the files.")

    @classmethod
    def of(
        cls,
        outputs: Sequence[fields.Field],
        rows: int,
        workflow_id: str,
        partition_by: Sequence[str] = (),
        lengths: Mapping[str, Sequence[int]] | None = None,
    ) -> "OutputSchema":
        """`lengths` has the shortest and the longest list that was written, by column."""
        outputs = [field for field in outputs if field.name not in partition_by]
        columns = [
            ColumnSchema(
                name=field.name,
                dtype=dtypes.name_of(field.type),
                nullable=field.nullable,
                tags=list(field.tags),
                cardinality=field.cardinality,
                vocabulary=field.vocabulary,
                id_offset=field.id_offset or None,
                value_count=_value_count(field.lengths, (lengths or {}).get(field.name)) if field.is_list else None,
                properties=dict(field.properties) or None,
            )
            for field in outputs
        ]
        slots = {field.name: field.cardinality or 0 for field in outputs if field.is_slot}
        return cls(
            rows=rows,
            workflow_id=workflow_id,
            columns=columns,
            slots=list(slots),
            slot_size_array=list(slots.values()),
            partition_by=list(partition_by) or None,
        )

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


def _value_count(known: fields.Lengths, written: Sequence[int] | None) -> ValueCount:
    if written is None:
        return ValueCount(min=known.min, max=known.max)
    if known.max is None:
        return ValueCount(min=written[0], max=written[1])
    return ValueCount(min=min(known.min, written[0]), max=max(known.max, written[1]))
