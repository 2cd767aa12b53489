"""The real Triton server, and its client against both that and `etl serve`."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import call
from tritonclient import grpc, http
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

sys.path.append(str(Path(__file__).parents[1]))

from example_requests import RAW_FILES, prepared
from ways import as_table, as_tensors, eventually, free_port, running, served

PACKAGES = Path(sysconfig.get_path("purelib"))
HOME = PACKAGES / "pytriton/tritonserver"


@pytest.fixture(autouse=True)
def _programs(monkeypatch):
    """`etl` has NumPy 2 and fits the workflows. The environment of this test is the backend's."""
    if not (stub := HOME / "backends/python/triton_python_backend_stub").exists():
        shutil.copy(HOME / "python_backend_stubs/3.12" / stub.name, stub)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def triton(repository, grpc_port=None):
    command = [HOME / "bin/tritonserver", "--model-repository", Path(repository).absolute()]
    command += ["--backend-directory", HOME / "backends", "--allow-metrics", "false", "--exit-timeout-secs", 1]
    command += ["--http-address", "127.0.0.1", "--http-port", port := free_port()]
    command += ["--grpc-address", "127.0.0.1", "--grpc-port", grpc_port or free_port()]
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{PACKAGES}/nvidia_pytriton.libs"
    return running(command, port, Path("triton.log"), env=os.environ | {"LD_LIBRARY_PATH": libraries})


def inputs_for(client, table, protocol=http):
    listed = client.get_model_metadata("etl", **({} if protocol is http else {"as_json": True}))["inputs"]
    tensors = as_tensors(table, {x["name"]: triton_to_np_dtype(x["datatype"]) for x in listed})
    return [
        protocol.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in tensors.items()
    ]


def rows_in(result, schema):
    names = [name + end for name in schema.names for end in ("", "__missing", "__length")]
    return as_table({name: x for name in names if (x := result.as_numpy(name)) is not None}, schema).to_pylist()


def answered(port, table, schema, protocol=http):
    client = protocol.InferenceServerClient(f"127.0.0.1:{port}")
    return rows_in(client.infer("etl", inputs_for(client, table, protocol)), schema)


@pytest.mark.parametrize("name", RAW_FILES)
def test_triton_and_etl_serve_agree_with_the_batch(etl, name):
    call(sys.executable, "examples/generate.py", "data")
    fitted, table, expected = prepared(name, etl)
    etl(f"export triton {fitted} -o repository")
    with triton("repository", grpc_port := free_port()) as server:
        assert answered(server.port, table, expected.schema) == expected.to_pylist()
        assert answered(grpc_port, table, expected.schema, grpc) == expected.to_pylist()
    with served(fitted, program=[os.environ["ETL"]]) as server:
        assert answered(server.port, table, expected.schema) == expected.to_pylist()


def test_requests_are_batched_and_a_bad_one_fails_alone(etl):
    table = pa.table({"n": list(range(300)), 'a "list"': [[f"k{i % 7}"] * (i % 4) for i in range(300)]})
    pq.write_table(table, "rows.parquet")
    Path("w.yaml").write_text(
        "nodes: {n: {columns: [n], ops: [LogOp]}, l: {columns: [a*], ops: [Categorify]}}\noutput: [n, l]"
    )
    etl("run w.yaml rows.parquet -o fitted")
    etl("export triton fitted -o repository")
    expected, bad = pq.read_table("fitted"), table[:1].set_column(0, "n", [[-5]])
    with triton("repository", port := free_port()):
        client, answers = grpc.InferenceServerClient(f"127.0.0.1:{port}"), {}
        requests = [inputs_for(client, bad if i == 150 else table[i : i + 1], grpc) for i in range(300)]
        for i, request in enumerate(requests):
            client.async_infer("etl", request, lambda result, error, i=i: answers.update({i: result or error}))
        eventually(lambda: len(answers) == 300)
        assert re.search(r'INVALID_ARGUMENT.*"n"', str(answers.pop(150)))
        for i, answer in answers.items():
            assert rows_in(answer, expected.schema) == expected[i : i + 1].to_pylist()
        assert client.get_inference_statistics("etl").model_stats[0].execution_count < 200


def test_the_daily_and_ensemble_examples(etl):
    """Their commands in order, with each server on a port that is free."""
    call(sys.executable, "examples/generate.py", "data")
    text = Path("examples/README.md").read_text().partition("## Daily")[2]
    lines, printed = iter("".join(re.findall(r"(?s)```sh\n(.*?)```", text)).splitlines()), []
    for line in lines:
        program, *words = shlex.split(line)
        if program == "tritonserver" or words[0] == "serve":
            folder = Path(words[1])
            with served(folder, program=[os.environ["ETL"]]) if program == "etl" else triton(folder) as server:
                printed.append(call(*shlex.split(next(lines).replace("8000", str(server.port)))))
        elif program == "python":  # The loader needs NumPy 2.
            printed.append(call(Path(os.environ["ETL"]).with_name("python"), *words))
        else:
            call(os.environ["ETL"] if program == "etl" else program, *words)
    _, warm, by_http, by_triton = (float(text.split()[-1]) for text in printed)
    script = ["examples/daily/train.py", "out/daily/tuesday", "out/daily/rows", "cold.npz"]
    assert warm < 0.9 * float(call(Path(os.environ["ETL"]).with_name("python"), *script).split()[-1])
    Path("row.csv").write_text("userId,movieId\n2,385\n")
    etl("transform out/daily/tuesday row.csv -o row")
    [ids], weights = pq.read_table("row").to_pylist(), np.load("out/daily/tuesday.npz")
    logit = weights["userId"][ids["userId"]] + weights["movieId"][ids["movieId"]]
    assert min(ids.values()) > 2 and by_http == by_triton == round(1 / (1 + np.exp(-logit)), 4)


ECHO = """
import triton_python_backend_utils as triton

class TritonPythonModel:
    def execute(self, requests):
        return [
            triton.InferenceResponse([triton.Tensor("got_" + x.name(), x.as_numpy()) for x in request.inputs()])
            for request in requests
        ]
"""


def model(batch, **inputs):
    """It gives its inputs back."""
    Path("model/1").mkdir(parents=True, exist_ok=True)
    Path("model/1/model.py").write_text(ECHO)
    lines = [
        f'{side} {{name: "{prefix}{name}" data_type: TYPE_{kind} dims: {dims}}}'
        for side, prefix in (("input", ""), ("output", "got_"))
        for name, (kind, dims) in inputs.items()
    ]
    Path("model/config.pbtxt").write_text("\n".join([f'backend: "python" max_batch_size: {batch}', *lines]))


@pytest.mark.parametrize("batch", [0, 8])
def test_an_ensemble_gives_a_model_its_shapes_and_types(etl, batch):
    table = pa.table({"k": ["a", None, "a"], "x": [1.5, 2, 3], "y": [4, 5, 6.5], "tags": [[7, 8], [], [8]]})
    pq.write_table(table, "rows.parquet")
    Path("w.yaml").write_text(
        "nodes: {i: {columns: [k, tags], ops: [Categorify]}, d: {columns: [x, y], tags: [continuous]}}\noutput: [i, d]"
    )
    etl("run w.yaml rows.parquet -o fitted")
    rows = [] if batch else [-1]
    model(batch, k=("INT64", [1] if batch else [-1]), dense=("FP32", [*rows, 2]), tags=("INT32", [*rows, -1]))
    etl("export triton fitted --model model -o repository")
    with triton("repository") as server:
        client = http.InferenceServerClient(f"127.0.0.1:{server.port}")
        result = client.infer("ensemble", inputs_for(client, table))
    assert result.as_numpy("got_k").tolist() == ([[3], [1], [3]] if batch else [3, 1, 3])
    assert result.as_numpy("got_dense").tolist() == [[1.5, 4], [2, 5], [3, 6.5]]
    assert result.as_numpy("got_tags").tolist() == [[4, 3], [0, 0], [3, 0]]
    for inputs, cause in (({"kk": ("INT64", [1])}, 'takes "kk"'), ({"dense": ("FP32", [3])}, "takes 3 values a row")):
        model(8, **inputs)
        with pytest.raises(AssertionError, match=cause):
            etl("export triton fitted --model model -o refused")
