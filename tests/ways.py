"""Rows to tensors and back, as docs/serving.md describes them, and a server to send them to."""

import http.client
import json
import math
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa


def as_tensors(table, dtypes):
    """Of those columns that `dtypes` has."""
    tensors = {}
    for name in (name for name in table.column_names if name in dtypes):
        column, dtype = table[name], np.dtype(dtypes[name])
        if pa.types.is_temporal(column.type):
            column = column.cast(f"int{column.type.bit_width}")
        rows = column.to_pylist()
        if pa.types.is_list(column.type):
            tensors[f"{name}__length"] = np.array([[-1 if row is None else len(row)] for row in rows])
            longest = max(len(row or [0]) for row in rows)
            rows = [[*(row or []), *["?" if dtype.kind == "O" else 9] * (longest - len(row or []))] for row in rows]
        else:
            rows = [[value] for value in rows]
        tensors[name] = np.array(
            [[("" if dtype.kind == "O" else 0) if x is None else x for x in row] for row in rows], dtype
        )
        if any(None in row for row in rows):
            tensors[f"{name}__missing"] = np.array([[x is None for x in row] for row in rows])
    return tensors


def as_table(tensors, schema):
    columns = {}
    for field in schema:
        values = tensors[field.name]
        missing = tensors.get(f"{field.name}__missing", np.zeros(values.shape, bool)).tolist()
        rows = [
            [
                None if gone or (isinstance(x, float) and math.isnan(x)) else x.decode() if isinstance(x, bytes) else x
                for x, gone in zip(*row, strict=True)
            ]
            for row in zip(values.tolist(), missing, strict=True)
        ]
        if (lengths := tensors.get(f"{field.name}__length")) is not None:
            rows = [None if n < 0 else row[:n] for row, [n] in zip(rows, lengths.tolist(), strict=True)]
        columns[field.name] = rows if pa.types.is_list(field.type) else [value for [value] in rows]
    return pa.table(columns, schema=pa.schema(field.with_nullable(True) for field in schema))


def by_onnx(folder, table, schema=None):
    """Runs model.onnx, or the two parts in turn."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    tensors = None
    for name in ("model.onnx", "lookups.onnx", "tensorrt.onnx"):
        if (folder / name).exists():
            session = onnxruntime.InferenceSession(folder / name)
            if tensors is None:
                kinds = {x.name.removeprefix("raw."): x.type[7:-1] for x in session.get_inputs()}
                dtypes = {name: {"string": object, "float": "float32"}.get(kind, kind) for name, kind in kinds.items()}
                feed, tensors = {f"raw.{name}": x for name, x in as_tensors(table, dtypes).items()}, {}
            else:
                feed = {x.name: tensors[x.name] for x in session.get_inputs()}
            tensors |= zip((x.name for x in session.get_outputs()), session.run(None, feed), strict=True)
    return tensors if schema is None else as_table(tensors, schema)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class Client:
    def __init__(self, port):
        self.port, self._connection = port, http.client.HTTPConnection("127.0.0.1", port, timeout=60)

    def send(self, path, body=None, **headers):
        content = body if body is None or isinstance(body, bytes) else json.dumps(body, default=str)
        self._connection.close()
        self._connection.request("GET" if body is None else "POST", path, content, headers)
        response = self._connection.getresponse()
        text = response.read()
        is_json = response.headers["content-type"] == "application/json" and text
        return response.status, json.loads(text) if is_json else text, response.headers

    def rows(self, rows):
        status, answer, _ = self.send("/transform", {"rows": rows})
        assert status == 200, answer
        return answer["rows"]

    def infer(self, table, schema, model="etl"):
        """By the KServe protocol, in JSON."""
        kinds = {x["name"]: x["datatype"] for x in self.send(f"/v2/models/{model}")[1]["inputs"]}
        dtypes = {
            name: object if kind == "BYTES" else kind.lower().replace("fp", "float") for name, kind in kinds.items()
        }
        inputs = [
            {"name": name, "datatype": kinds[name], "shape": x.shape, "data": x.ravel().tolist()}
            for name, x in as_tensors(table, dtypes).items()
        ]
        status, answer, _ = self.send(f"/v2/models/{model}/infer", {"inputs": inputs})
        assert status == 200, answer
        return as_table({x["name"]: np.array(x["data"], object).reshape(x["shape"]) for x in answer["outputs"]}, schema)

    def metric(self, name):
        lines = self.send("/metrics")[1].decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.rpartition(" ")[0] == name)


def eventually(condition, process=None):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.05)


@contextmanager
def running(command, port, log, **options):
    def is_ready():
        try:
            return client.send("/v2/health/ready")[0] == 200
        except ConnectionError:
            return False

    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as process,
    ):
        try:
            (client := Client(port)).log = log
            eventually(is_ready, process)
            yield client
        except BaseException:
            print(log.read_text()[-3000:])
            raise
        finally:
            process.terminate()


def served(fitted, *flags, program=(sys.executable, "-m", "etlcli")):
    command = [*program, "serve", fitted, "--port", port := free_port(), *flags]
    return running(command, port, fitted.with_name(f"serve-{port}.log"))
