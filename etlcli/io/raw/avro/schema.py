"""An Avro schema as a tree, with Arrow's type for each part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa

from etlcli import dtypes

_PRIMITIVES = {
    "null": "null", "boolean": "bool", "int": "int32", "long": "int64", "float": "float32", "double": "float64",
    "bytes": "binary", "fixed": "binary", "string": "string", "enum": "string",
}  # fmt: skip
_TIMES = {
    "date": "date32", "time-millis": "time32[ms]", "time-micros": "time64[us]",
    "timestamp-millis": "timestamp[ms, tz=UTC]", "local-timestamp-millis": "timestamp[ms]",
    "timestamp-micros": "timestamp[us, tz=UTC]", "local-timestamp-micros": "timestamp[us]",
    "timestamp-nanos": "timestamp[ns, tz=UTC]", "local-timestamp-nanos": "timestamp[ns]",
}  # fmt: skip
_NO_TYPE = pa.dense_union([])
"""Stands for a union of several types, or a record that holds itself."""


@dataclass(eq=False)
class Node:
    kind: str  # Avro's name for it, or "union"
    type: pa.DataType
    parts: Sequence["Node"] = ()  # fields, branches, or the one kind of item
    names: Sequence[str] = ()  # of fields, or an enum's symbols
    size: int = 0  # of a `fixed`


def tree_of(schema: Any, named: dict[str, Node]) -> Node:
    """`schema` is as fastavro parses it."""
    if isinstance(schema, list):
        branches = [tree_of(branch, named) for branch in schema]
        return Node("union", widest([branch.type for branch in branches]), branches)
    schema = {"type": schema} if isinstance(schema, str) else schema
    match kind := schema["type"]:
        case "record" | "error":
            named[schema["name"]] = node = Node("record", _NO_TYPE, names=[x["name"] for x in schema["fields"]])
            node.parts = [tree_of(field["type"], named) for field in schema["fields"]]
            node.type = pa.struct(zip(node.names, (part.type for part in node.parts), strict=True))
            return node
        case "array":
            return Node(kind, pa.list_((item := tree_of(schema["items"], named)).type), [item])
        case "map":
            value = tree_of(schema["values"], named)
            entry = Node("record", _NO_TYPE, [Node("string", pa.string()), value], ["key", "value"])
            return Node(kind, pa.map_(pa.string(), value.type), [entry])
        case "fixed" | "enum":
            named[schema["name"]] = Node(kind, _type_of(schema), (), schema.get("symbols", ()), schema.get("size", 0))
            return named[schema["name"]]
    return Node(kind, _type_of(schema)) if kind in _PRIMITIVES else named[kind]


def widest(types: Sequence[pa.DataType]) -> pa.DataType:
    return reduce(lambda a, b: dtypes.widen(a, b) or _NO_TYPE, types, pa.null())


def _type_of(schema: dict[str, Any]) -> pa.DataType:
    """The specification says to ignore a logical type that is unknown, or is on the wrong kind of value."""
    kind, logical = schema["type"], schema.get("logicalType")
    if logical == "decimal" and kind in ("bytes", "fixed"):
        decimal = pa.decimal128 if schema["precision"] <= 38 else pa.decimal256
        return decimal(schema["precision"], schema.get("scale", 0))
    return dtypes.from_name(_TIMES[logical] if logical in _TIMES and kind in ("int", "long") else _PRIMITIVES[kind])
