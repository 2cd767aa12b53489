"""JSON Schemas of etl's files. `python -m etlcli.workflow.json_schemas schemas` writes them."""

import json
import sys
from pathlib import Path
from typing import Any

from etlcli.io.options import InputOptions
from etlcli.io.schema import OutputSchema
from etlcli.ops.registry import OPS
from etlcli.stats.profile import Profile
from etlcli.workflow.fitted import Manifest
from etlcli.workflow.graph import NodeSpec, TableSpec, WorkflowSpec


def json_schemas() -> dict[str, dict[str, Any]]:
    schemas = {
        "workflow": _workflow(),
        "output": OutputSchema.model_json_schema(),
        "manifest": Manifest.model_json_schema(),
        "profile": Profile.model_json_schema(),
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {f"{name}.schema.json": dialect | schema for name, schema in schemas.items()}


def _workflow() -> dict[str, Any]:
    """The loader validates the parts one at a time, for the sake of its messages. Here they are put together."""
    settings = {name: op.model_json_schema() for name, op in OPS.items()}
    shared = {name: part for schema in settings.values() for name, part in schema.pop("$defs", {}).items()}
    bare = {"enum": [name for name, schema in settings.items() if "required" not in schema]}
    with_settings = {
        "type": "object",
        "properties": {name: schema | {"type": ["object", "null"]} for name, schema in settings.items()},
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }
    node: dict[str, Any] = NodeSpec.model_json_schema() | {"type": ["object", "null"]}
    node["properties"]["ops"]["items"] = {"anyOf": [bare, with_settings]}
    workflow: dict[str, Any] = WorkflowSpec.model_json_schema() | {"title": "etl workflow", "$defs": shared}
    workflow["properties"]["input"] = InputOptions.model_json_schema()
    workflow["properties"]["tables"]["additionalProperties"] = {
        "anyOf": [{"type": "string"}, TableSpec.model_json_schema()]
    }
    workflow["properties"]["nodes"]["additionalProperties"] = node
    return workflow


if __name__ == "__main__":
    for file_name, content in json_schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(content, indent=2) + "\n")
