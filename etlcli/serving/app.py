"""The routes of `etl serve`."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import PydanticSerializationError, from_json, to_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from etlcli import __version__
from etlcli.errors import EtlError
from etlcli.serving import kserve, openapi
from etlcli.serving.live import Live, Version

WORKFLOW_HEADER = "etl-workflow-id"
_INLINE_BYTES = 64 << 10
"""A larger request goes to a thread, so that it holds up no others."""

Handler = Callable[[Version, Request, bytes], Response]


def _json(data: Any, status: int = 200) -> Response:
    return Response(to_json(data, inf_nan_mode="strings"), status, media_type="application/json")


def _transform(version: Version, request: Request, body: bytes) -> Response:
    try:
        data = from_json(body)
    except ValueError as error:
        raise EtlError(f"the body is not JSON: {error}") from None
    if not isinstance(data, dict) or "rows" not in data:
        raise EtlError('the body is an object with the field "rows"')
    rows = version.transformer.rows(data["rows"], version.tally)
    return _json({"workflow_id": version.transformer.workflow_id, "rows": rows})


def application(live: Live, model: str, most_bytes: int) -> Starlette:
    def infer(version: Version, request: Request, body: bytes) -> Response:
        asked, tensors = kserve.parsed(body, request.headers.get(kserve.HEADER_LENGTH))
        answer = version.tensors.answer(version.tensors.fields_of(tensors), version.tally)
        content, json_length = kserve.response(asked, answer, model, version.transformer.workflow_id)
        if json_length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {kserve.HEADER_LENGTH: str(json_length)}, "application/octet-stream")

    def metadata(version: Version, request: Request, body: bytes) -> Response:
        inputs, outputs = ([x.as_json() for x in specs] for specs in (version.tensors.inputs, version.tensors.outputs))
        return _json({"name": model, "versions": ["1"], "platform": "etl", "inputs": inputs, "outputs": outputs})

    def metrics(version: Version, request: Request, body: bytes) -> Response:
        live.flush()
        return Response(live.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def body_of(request: Request) -> bytes:
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HTTPException(415, "the body must not be compressed")
        body, is_too_large = bytearray(), int(request.headers.get("content-length", 0)) > most_bytes
        if not is_too_large:
            async for chunk in request.stream():
                if is_too_large := len(body) + len(chunk) > most_bytes:
                    break
                body += chunk
        if is_too_large:
            raise HTTPException(413, f"the body is over the limit of {most_bytes:,} bytes; see --max-request-size")
        return bytes(body)

    def route(path: str, handler: Handler, timed_as: str | None = None) -> Route:
        async def endpoint(request: Request) -> Response:
            body = await body_of(request) if timed_as else b""
            version, start = live.version, time.perf_counter()
            try:
                if len(body) <= _INLINE_BYTES:
                    response = handler(version, request, body)
                else:
                    response = await run_in_threadpool(handler, version, request, body)
            except EtlError as error:
                response = _json({"error": str(error).encode(errors="replace").decode()}, 400)
            except PydanticSerializationError:
                response = _json({"error": "the answer has bytes that are not text; ask for binary tensors"}, 400)
            response.raw_headers.append((WORKFLOW_HEADER.encode(), version.transformer.workflow_id.encode()))
            if timed_as:
                live.metrics.seconds.labels(timed_as, response.status_code).observe(time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=["POST" if timed_as else "GET"])

    async def refused(request: Request, error: Any) -> Response:
        status, detail = getattr(error, "status_code", 400), getattr(error, "detail", "the client left")
        response = _json({"error": f"{detail}; the model here is {model}" if status == 404 else detail}, status)
        response.headers.update(
            {**(getattr(error, "headers", None) or {}), WORKFLOW_HEADER: live.version.transformer.workflow_id}
        )
        return response

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        yield
        live.close()

    server = {"name": "etl", "version": __version__, "extensions": ["binary_tensor_data"]}
    routes = [route("/transform", _transform, "transform")]
    for base in (f"/v2/models/{model}", f"/v2/models/{model}/versions/1"):
        routes += [route(f"{base}/infer", infer, "infer"), route(base, metadata)]
        routes.append(route(f"{base}/ready", lambda *_: _json({"name": model, "ready": True})))
    routes += [
        route("/v2", lambda *_: _json(server)),
        route("/v2/health/live", lambda *_: _json({"live": True})),
        route("/v2/health/ready", lambda *_: _json({"ready": True})),
        route("/metrics", metrics),
        route("/openapi.json", lambda version, *_: _json(openapi.description(version.transformer, model))),
    ]
    handlers: dict[Any, Callable[[Request, Any], Awaitable[Response]]] = {
        HTTPException: refused,
        ClientDisconnect: refused,
    }
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)
