"""Real `dask scheduler` and `dask worker` processes, on loopback."""

import json
import os

import numpy as np
import pyarrow as pa
import pytest
from clusters import Cluster
from distributed import Client
from events import events
from helpers import Job, Output, Refused, close, etl, etl_process, memory_for, one_node, wait_for
from test_large_workflows import ADDING_300

pytestmark = pytest.mark.slow

WORKFLOW = "nodes: {k: {columns: [k*], ops: [Categorify]}, v: {columns: [v], ops: [LogOp, Normalize]}}\noutput: [k, v]"


def clicks(rows):
    rng = np.random.default_rng(0)
    keys = rng.zipf(1.2, rows) % 10**6
    return pa.table(
        {"k1": keys, "k2": [f"a long key, number {key % 999}" for key in keys], "v": rng.integers(0, 99, rows)}
    )


def assert_same(a, b):
    assert a.schema == b.schema and a.table.drop_columns("v") == b.table.drop_columns("v")
    assert np.allclose(a.table["v"], b.table["v"], atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["--shuffle", "--files", 3]], ids=["in order", "shuffled"])
@pytest.mark.parametrize("keys", [400, 10**6], ids=["spilled", "in memory"])
def test_a_cluster_gives_the_local_result(cluster, tmp_path, device, monkeypatch, flags, keys):
    monkeypatch.chdir(tmp_path)  # Relative paths must mean the same to the workers.
    job = Job(tmp_path.relative_to(tmp_path), device, ["--scheduler", cluster.address, "--batch-rows", 500])
    inputs = [job.file(clicks(4000), row_group_size=1000), job.text("k1,k2,v\n1,x,2\n7,,3\n")]
    with memory_for(keys):
        out = job.run(WORKFLOW, *inputs, flags=flags)
        again = job.transform(out.folder, *inputs, flags=flags)
    (tmp_path / "local").mkdir()
    local = Job(tmp_path / "local", "cpu").run(WORKFLOW, *inputs, flags=flags)
    assert_same(out, local)
    assert_same(again, local)


def test_neither_rows_nor_vocabularies_reach_the_client(cluster, tmp_path, monkeypatch):
    job, returned, get = Job(tmp_path, "cpu", ["--scheduler", cluster.address]), [], Client.get
    monkeypatch.setattr(Client, "get", lambda *arguments: returned.append(get(*arguments)) or returned[-1])
    assert job.run(one_node("Categorify"), np.arange(300_000)).sizes == [300_003]
    assert returned and len(repr(returned)) < 2000 and "array" not in repr(returned)


def test_a_deep_workflow_reaches_the_workers(cluster, tmp_path):
    job = Job(tmp_path, "cpu", ["--scheduler", cluster.address])
    assert job.run(one_node(ADDING_300), [1, None])["x"] == [301, None]


def test_a_bad_row_is_reported_from_a_worker(cluster, tmp_path):
    with pytest.raises(Refused, match="row 2: LogOp needs"):
        Job(tmp_path, "cpu", ["--scheduler", cluster.address]).run(one_node("LogOp"), [1, -2])
    assert not list(tmp_path.glob(".*"))


def test_a_worker_that_cannot_see_the_files_is_named(cluster, tmp_path):
    job = Job(tmp_path, "cpu", ["--scheduler", cluster.address])
    with open(job.file([1]), "rb") as file:
        only_here = f"/proc/self/fd/{os.dup2(file.fileno(), 900)}"
        with pytest.raises(Refused, match=f"the worker tcp://127.0.0.1:.*: cannot read {only_here}"):
            job.run(one_node(), only_here)
    os.close(900)


def test_a_worker_with_another_version_is_named(tmp_path):
    (tmp_path / "etlcli").mkdir()
    (tmp_path / "etlcli" / "__init__.py").write_text("__version__ = '0.0.1'")
    with Cluster() as other, pytest.raises(Refused, match=r"the worker tcp://.* has etl version 0\.0\.1"):
        other.add_worker(path=tmp_path)
        Job(tmp_path, "cpu", ["--scheduler", other.address]).run(one_node(), [1])


def test_workers_killed_in_the_fit_and_in_the_transform(tmp_path):
    job = Job(tmp_path, "cpu")
    data, workflow = job.file(clicks(80_000), row_group_size=5000), job.text(WORKFLOW, ".yaml")
    with Cluster() as other:
        workers = [other.add_worker() for _ in range(3)]

        def kill_one_that_is_running(stage):
            def busy():
                running = other.client.run(
                    lambda dask_worker: (os.getpid(), [task.key[0] for task in dask_worker.state.executing]),
                    on_error="ignore",
                )
                pids = [pid for pid, keys in running.values() if any(key.startswith(f"etl-{stage}") for key in keys)]
                return [worker.kill() for worker in workers if worker.pid in pids[:1]]

            wait_for(busy, process)

        with etl_process(
            "run",
            workflow,
            data,
            "-o",
            tmp_path / "out",
            "--scheduler",
            other.address,
            "--batch-rows",
            50,
            "--device",
            "cpu",
        ) as process:
            kill_one_that_is_running("fit")
            kill_one_that_is_running("transform")
        assert process.returncode == 0 and sum(worker.poll() is None for worker in workers) == 1
    assert_same(Output(tmp_path / "out"), job.run(WORKFLOW, data))
    assert not list((tmp_path / "out").rglob("*partial*"))


def test_a_worker_for_each_gpu(tmp_path, device):
    job = Job(tmp_path, "auto")
    data = job.file(clicks(20_000))
    if device == "gpu":
        assert_same(
            job.run(WORKFLOW, data, flags=["--gpus", "all"]), job.run(WORKFLOW, data, flags=["--device", "cpu"])
        )
    else:
        with pytest.raises(Refused, match="excludes --scheduler and --device cpu"):
            etl("run", job.text(WORKFLOW), data, "-o", job.path(), "--gpus", "0,1", "--device", "cpu")


@pytest.mark.parametrize("keys", [150, 10**6], ids=["spilled", "in memory"])
def test_ops_across_rows_give_the_local_result(cluster, tmp_path, device, keys):
    local = Job(tmp_path, "cpu")
    workflow = f"""
tables: {{t: {local.file(events(20, seed=1).select(["item", "time", "count"]).rename_columns(["item", "time", "n"]))}}}
nodes:
  rate: {{columns: [[user, shop]], ops: [TargetEncoding: {{target: click}}, Bucketize: {{quantiles: 3}}]}}
  past: {{ops: [Window: {{by: user, order: time, aggs: {{price: mean}}}}, FillMedian]}}
  users:
    from: [input, rate, past]
    ops:
      - Filter: {{where: "user <> 'u' or item like 'a%'"}}
      - JoinExternal: {{df_ext: t, on: item, asof: time}}
      - Groupby: {{groupby_cols: [key, item], sort_cols: time, aggs: {{n: list, TE_user_shop_click: list, price_mean: sum}}}}
      - NegativeSample: {{user: key, item: item}}
output: [users]"""
    table = events(200).append_column("key", pa.array([i // 3 for i in range(200)]))
    expected = local.run(workflow, table)
    (tmp_path / "cluster").mkdir()
    job = Job(tmp_path / "cluster", device, ["--scheduler", cluster.address, "--batch-rows", 70])
    with memory_for(keys):
        output = job.run(workflow, table[:90], table[90:], flags=["--files", 2])
    assert close(output.data, expected.data)
    assert output.schema == expected.schema


def test_the_jobs_around_a_fit_give_the_local_results(cluster, tmp_path, device):
    def results(job):
        lines = job.text("".join(f"{json.dumps(row)}\n" for row in clicks(900).to_pylist()), ".jsonl")
        etl("split", lines, "-o", parts := job.path(), "--last", 1, "--by", "k2", "--min-count", "k1=2", *job.flags)
        out = job.run(WORKFLOW, parts / "train")
        findings = etl("check", out.folder, parts / "train", "--json", *job.flags).stdout
        decoded = Output(job.command("decode", out.folder, [out.folder]))
        return [json.loads(etl("inspect", lines, "--json", *job.flags).stdout), json.loads(findings), decoded.data]

    (tmp_path / "local").mkdir()
    on_cluster = Job(tmp_path, device, ["--scheduler", cluster.address, "--batch-rows", 100])
    assert close(results(on_cluster), results(Job(tmp_path / "local", "cpu")))
