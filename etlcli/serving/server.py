"""Starts Uvicorn."""

import gc
import logging
import os
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from etlcli.errors import EtlError, how_to_install

_SETTINGS = "ETL_SERVE_SETTINGS"
"""How workers, which are new processes, get them."""


@dataclass(frozen=True)
class Serving:
    fitted: str
    only: tuple[str, ...]
    host: str
    port: int
    workers: int
    name: str
    max_request_size: int
    follow: str | None


def serve(serving: Serving) -> None:
    with tempfile.TemporaryDirectory(prefix="etl-") as shared:
        if serving.workers > 1:
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared  # The client reads it as it is imported.
        try:
            import uvicorn

            from etlcli.serving import live
        except ImportError as error:
            raise EtlError(f"{error}; {how_to_install('serve')}") from None
        os.environ[_SETTINGS] = TypeAdapter(Serving).dump_json(serving).decode()
        app: Any = f"{__name__}:application"
        if serving.workers > 1:  # A mistake is then told once, and the workers find the indexes built.
            live.Live(serving.fitted, serving.only, serving.follow).close()
            for name in os.listdir(shared):
                os.remove(f"{shared}/{name}")
        else:
            app = application()
        uvicorn.run(
            app,
            factory=serving.workers > 1,
            host=serving.host,
            port=serving.port,
            workers=serving.workers,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=30,
            timeout_worker_healthcheck=60,
        )


def application() -> Any:
    from etlcli.serving import app, live

    logging.basicConfig(format="%(asctime)s %(message)s")
    live.log.setLevel(logging.INFO)
    serving = TypeAdapter(Serving).validate_json(os.environ[_SETTINGS])
    served = live.Live(serving.fitted, serving.only, serving.follow)
    live.log.info("Serving %s.", served.version.transformer.workflow_id)
    gc.collect()
    gc.freeze()  # A full collection would otherwise hold up a request for tens of milliseconds.
    gc.set_threshold(20_000)
    sys.setswitchinterval(0.0005)  # And so would a thread that loads the next workflow, 5 ms at a time.
    return app.application(served, serving.name, serving.max_request_size)
