"""The OpenAPI description of the server, with the fields of the workflow that it serves."""

from typing import Any

import pyarrow as pa

from etlcli import __version__, dtypes
from etlcli.fields import Field
from etlcli.online.transformer import Transformer
from etlcli.serving.kserve import InferenceRequest


def _values(dtype: pa.DataType) -> dict[str, Any]:
    if pa.types.is_list(dtype):
        return {"type": ["array", "null"], "items": _values(dtype.value_type)}
    if dtypes.is_time(dtype):
        return {"type": ["string", "integer", "null"], "description": f"ISO 8601, or ticks of {dtypes.name_of(dtype)}"}
    kinds = {
        "integer": pa.types.is_integer,
        "number": dtypes.is_number,
        "boolean": pa.types.is_boolean,
        "string": dtypes.is_text,
    }
    return next(({"type": [kind, "null"]} for kind, fits in kinds.items() if fits(dtype)), {})


def _rows(fields: list[Field], **more: Any) -> dict[str, Any]:
    properties = {field.name: _values(field.type) for field in fields}
    row = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "object", "properties": {"rows": {"type": "array", "items": row}, **more}, "required": ["rows"]}


def _json(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def description(transformer: Transformer, model: str) -> dict[str, Any]:
    error = {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]}
    refusals = {"400": _json("A mistake, with the field that has it", error), "413": _json("Too large", error)}
    request = InferenceRequest.model_json_schema(ref_template="#/components/schemas/{model}")

    def post(summary: str, takes: dict[str, Any], gives: dict[str, Any]) -> dict[str, Any]:
        body = _json("The request", takes) | {"required": True}
        return {
            "post": {
                "summary": summary,
                "requestBody": body,
                "responses": {"200": _json("The features", gives), **refusals},
            }
        }

    def get(summary: str) -> dict[str, Any]:
        return {"get": {"summary": summary, "responses": {"200": {"description": summary}}}}

    return {
        "openapi": "3.1.0",
        "info": {"title": f"etl {__version__}", "version": transformer.workflow_id},
        "components": {"schemas": request.pop("$defs")},
        "paths": {
            "/transform": post(
                "Transform rows", _rows(transformer.inputs), _rows(transformer.fields, workflow_id={"type": "string"})
            ),
            f"/v2/models/{model}/infer": post(
                "Transform tensors, by the KServe v2 protocol", request, {"type": "object"}
            ),
            f"/v2/models/{model}": get("The tensors' names, types and shapes"),
            "/v2/health/live": get("The process runs"),
            "/v2/health/ready": get("A workflow is loaded"),
            "/metrics": get("For Prometheus"),
        },
    }
