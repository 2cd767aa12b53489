"""`_schema.json`: what trainers and servers need to know about the output."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

from etlcli import dtypes, fields
from etlcli.store import files

SCHEMA_FILE = "_schema.json"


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
        cls, outputs: Sequence[fields.Field], rows: int, workflow_id: str, partition_by: Sequence[str] = ()
    ) -> "OutputSchema":
        outputs = [field for field in outputs if field.name not in partition_by]
        columns = [
            ColumnSchema(
                name=field.name,
                dtype=dtypes.name_of(field.type),
                nullable=field.nullable,
                tags=list(field.tags),
                cardinality=field.cardinality,
                vocabulary=field.vocabulary,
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

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude_none=True)

    def save(self, folder: str) -> None:
        files.write_bytes(f"{folder}/{SCHEMA_FILE}", f"{self.to_json()}\n".encode(), sync=True)
