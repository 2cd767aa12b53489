"""`.merlin/schema.json`: the output's schema as the Merlin libraries read it, in TensorFlow Metadata's JSON."""

import json
from typing import Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.fields import Tag
from etlcli.io.model_inputs import EmbeddingTable, embedding_tables
from etlcli.io.schema import ColumnSchema, OutputSchema
from etlcli.store import files


def save_merlin_schema(schema: OutputSchema, folder: str) -> None:
    tables = {field.name: table for table in embedding_tables(schema.fields) for field in table.columns}
    files.make_folder(f"{folder}/.merlin")
    features = [_feature(column, tables.get(column.name)) for column in schema.columns]
    files.write_bytes(f"{folder}/.merlin/schema.json", json.dumps({"feature": features}).encode(), sync=True)


def _feature(column: ColumnSchema, table: EmbeddingTable | None) -> dict[str, Any]:
    element, lengths = column.as_field().element, column.value_count
    feature: dict[str, Any] = {"name": column.name}
    extra: dict[str, Any] = {**(column.properties or {}), "_dims": [[0, None]]}
    if dtypes.is_text(element):
        feature["type"] = "BYTES"
    elif dtypes.is_number(element) or element == pa.bool_():
        feature["type"] = "FLOAT" if pa.types.is_floating(element) else "INT"
        extra["dtype_item_size"] = max(element.bit_width, 8)
    if table:
        feature["intDomain"] = {
            "name": table.name,
            "max": str(table.rows - 1),
            "isCategorical": Tag.CATEGORICAL in column.tags,
        }
        extra.setdefault("embedding_sizes", {"cardinality": table.rows, "dimension": table.dimension})
    if lengths:
        # Merlin takes equal bounds for a fixed length. Where they are equal by chance, other rows would not fit.
        least = lengths.min if column.fixed_length or lengths.min != lengths.max else 0
        extra["_dims"].append(column.fixed_length or [least, lengths.max or None])
        feature["valueCount"] = {"min": str(least), "max": str(lengths.max or 0)}
    return feature | {"annotation": {"tag": column.tags, "extraMetadata": [extra]}}
