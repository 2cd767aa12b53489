"""Every shell command of the manual runs, on small data and on loopback. Python and the examples are tested elsewhere."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import ROOT, Job, etl
from test_import import saved
from test_onnx import model
from test_serve import topic  # noqa: F401
from ways import served

pytestmark = pytest.mark.slow

BLOCKS = {
    f"{page.stem}-{number}": block.splitlines()
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, block in enumerate(re.findall(r"(?s)```sh\n(.*?)```", page.read_text()))
}
WORKFLOW = """
nodes:
  label: {columns: [label], tags: [target]}
  dense: {columns: [I1..I3], ops: [FillMissing, Clip: {min_value: 0}, LogOp]}
  sparse: {columns: [C1, C2], ops: [Categorify]}
output: [label, dense, sparse]"""
RUN_BY_CI = re.compile(r"python3 -m venv |pip install \./examples|.*tests/consumers/run")
NEEDS_GPU = re.compile(r".*(--device gpu|--gpus all|dask cuda| gpu_)")
NEEDS_CONSUMERS = re.compile(r".*(envs/|/path/to/python)")
SMALLER = {
    "criteo.py": "--rows 20K --keys int",
    "suite.py": "--rows 20000 --repeats 1 --only Sessions transform csv UUID",
    "raw_files.py": "--rows 20000 --repeats 1",
    "serving.py": "--rows 20000 --requests 2000",
    "scale.py": "--rows 400K",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With all that the commands take for granted."""
    monkeypatch.chdir(tmp_path)
    job, sample = Job(tmp_path, "cpu"), pq.read_table(ROOT / "sample_data/criteo")
    for name in ("sample_data", "benchmarks"):
        Path(name).symlink_to(ROOT / name)
    shutil.copytree(ROOT / "docs", "docs")
    Path("workflow.yaml").write_text(WORKFLOW)
    for day, rows in {"monday": sample[:1000], "tuesday": sample[1000:]}.items():
        Path("logs", day).mkdir(parents=True)
        pq.write_table(rows, f"logs/{day}/rows.parquet")
    etl("fit", "workflow.yaml", "logs/monday", "-o", "fitted")
    shutil.copytree("fitted", "monday")
    shutil.copytree(ROOT / "examples/ensemble/scorer", "models/dlrm")
    model(job, ids="C1").rename("dlrm.onnx")
    saved(job, C1=(3, ["a"]), C2=(3, ["b"])).rename("saved_workflow")


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_of_commands(block, folder, device, request):
    lines = [" ".join(shlex.split(line, comments=True)) and line.partition("  #")[0].strip() for line in BLOCKS[block]]
    lines = [x for x in lines if x and not RUN_BY_CI.match(x) and (device == "gpu" or not NEEDS_GPU.match(x))]
    if not (lines := [line for line in lines if not NEEDS_CONSUMERS.match(line)]):
        pytest.skip(".ci/run runs these itself, or they need a GPU or a consumer's environment")
    if "import nvtabular" in lines[0]:
        Path("train").symlink_to("logs/monday")
    else:
        for name in ("train", "valid"):
            etl("transform", "fitted", "logs", "-o", name, "--format", "hugectr")
    with ExitStack() as servers:
        for line in lines:
            line = line.replace("/shared/", "").replace("--rows 8M", "--rows 8K")
            if "kafka://" in line:
                line = re.sub(r"kafka://\S+", request.getfixturevalue("topic"), line)
            if "tcp://HEAD" in line:
                line = re.sub(r"tcp://HEAD\S+", request.getfixturevalue("cluster").address, line)
            match words := shlex.split(line):
                case ["etl", "serve", fitted, *flags]:
                    port = servers.enter_context(
                        served(Path(fitted).absolute(), *flags[2 * ("--port" in flags) :])
                    ).port
                case ["etl", *arguments]:
                    etl(*arguments, *["--overwrite"] * ("-o" in arguments))
                case ["curl", address, *rest]:
                    answer = subprocess.check_output(
                        ["curl", "-sf", "--noproxy", "*", address.replace("8000", str(port)), *rest]
                    )
                    assert json.loads(answer)["rows"]
                case ["pip", "install", wanted]:
                    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                    assert set(re.fullmatch(r"\.\[(.*)\]", wanted)[1].split(",")) <= set(extras)
                case ["dask", *_]:  # The fixture starts these, on a free port.
                    assert request.getfixturevalue("cluster").client.nthreads()
                case ["python", script, *_]:
                    command, _, target = shlex.join(words[1:]).partition(" '>' ")
                    printed = subprocess.check_output(
                        [sys.executable, *shlex.split(f"{command} {SMALLER.get(Path(script).name, '')}")]
                    )
                    Path(target or "printed").write_bytes(printed)
                case _:
                    pytest.fail(f"no test runs `{line}`")
