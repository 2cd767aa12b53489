"""The bodies of the KServe v2 protocol over HTTP, with Triton's extension for binary tensors."""

import math
import struct
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from etlcli.backends.column import Array
from etlcli.errors import EtlError, suggestion
from etlcli.serving.tensors import DATATYPE_OF, DATATYPES

HEADER_LENGTH = "inference-header-content-length"
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "O": {str}, "f": {int, float}}


class InputTensor(BaseModel):
    name: str
    datatype: str
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=8)
    data: list[Any] | None = None
    parameters: dict[str, Any] = {}


class WantedTensor(BaseModel):
    name: str
    parameters: dict[str, Any] = {}


class InferenceRequest(BaseModel):
    id: str | None = None
    inputs: list[InputTensor]
    outputs: list[WantedTensor] | None = None
    parameters: dict[str, Any] = {}


class Body(NamedTuple):
    content: bytes
    json_length: int | None  # if binary tensors follow


def parsed(body: bytes, json_length: str | None) -> tuple[InferenceRequest, dict[str, Array]]:
    if json_length is not None and not (json_length.isascii() and json_length.isdecimal() and len(json_length) < 12):
        raise EtlError(f"the header {HEADER_LENGTH} is not a number")
    at = len(body) if json_length is None else int(json_length)
    try:
        request = InferenceRequest.model_validate_json(body[:at])
    except ValidationError as error:
        problem = error.errors()[0]
        raise EtlError(f"{'.'.join(map(str, problem['loc'])) or 'the body'}: {problem['msg']}") from None
    tensors = {}
    for tensor in request.inputs:
        if tensor.name in tensors:
            raise EtlError(f'the input "{tensor.name}" comes twice')
        if (dtype := DATATYPES.get(tensor.datatype)) is None:
            raise EtlError(f'the input "{tensor.name}" has no known datatype; {suggestion(tensor.datatype, DATATYPES)}')
        if type(size := tensor.parameters.get("binary_data_size")) is int and 0 <= size <= len(body) - at:
            values, at = _from_bytes(body[at : at + size], dtype), at + size
        else:
            values = _from_json(tensor.data or [], dtype)
        # Rows without values would cost memory that the request's size does not bound.
        if values is None or len(values) != math.prod(tensor.shape) or max(tensor.shape, default=0) > len(body):
            raise EtlError(f'the input "{tensor.name}" does not hold {tensor.datatype} in the shape {tensor.shape}')
        tensors[tensor.name] = values.reshape(tensor.shape)
    return request, tensors


def _from_bytes(content: bytes, dtype: np.dtype) -> Array | None:
    if dtype.kind == "b":
        return np.frombuffer(content, np.uint8) != 0
    if dtype.kind != "O":
        return None if len(content) % dtype.itemsize else np.frombuffer(bytearray(content), dtype)
    texts, at = [], 0
    while at + 4 <= len(content):
        [length] = struct.unpack_from("<I", content, at)
        texts.append(content[at + 4 : (at := at + 4 + length)])
    return np.array(texts, object) if at == len(content) else None


def _from_json(data: list[Any], dtype: np.dtype) -> Array | None:
    data = [value for row in data for value in row] if data and all(type(row) is list for row in data) else data
    allowed = _JSON_TYPES.get(dtype.kind, {int})
    try:
        with np.errstate(over="raise"):
            return np.array(data, dtype) if set(map(type, data)) <= allowed else None
    except (OverflowError, FloatingPointError):
        return None


def response(request: InferenceRequest, tensors: Mapping[str, Array], model: str, workflow_id: str) -> Body:
    outputs, chunks, all_binary = list[dict[str, Any]](), [], request.parameters.get("binary_data_output", False)
    for wanted in request.outputs or [WantedTensor.model_construct(name=name, parameters={}) for name in tensors]:
        if (values := tensors.get(wanted.name)) is None:
            raise EtlError(f'the workflow has no output "{wanted.name}"; {suggestion(wanted.name, tensors)}')
        if len(outputs) == len(tensors):
            raise EtlError("the request asks for an output twice")
        output: dict[str, Any] = {"name": wanted.name, "datatype": DATATYPE_OF[values.dtype], "shape": values.shape}
        if wanted.parameters.get("binary_data", all_binary):
            is_text = values.dtype.kind == "O"
            chunks.append(b"".join(struct.pack("<I", len(x)) + x for x in values.flat) if is_text else values.tobytes())
            output["parameters"] = {"binary_data_size": len(chunks[-1])}
        else:
            output["data"] = values.ravel().tolist()
        outputs.append(output)
    head = {"model_name": model, "model_version": "1", "parameters": {"workflow_id": workflow_id}, "outputs": outputs}
    content = to_json(head | ({} if request.id is None else {"id": request.id}))
    return Body(b"".join([content, *chunks]), len(content) if chunks else None)
