import re

import numpy as np
from helpers import etl, memory_for

from etlcli import Workflow, ops, profiling

WORKFLOW = """
nodes:
  ids: {columns: [k], ops: [Categorify]}
  past: {columns: [v], ops: [Window: {by: k, order: t, aggs: sum}, LogOp]}
output: [ids, past]"""
DATA = {"k": np.arange(4000) % 500, "v": np.arange(4000), "t": np.arange(4000)}


def test_a_profile_names_reading_each_op_spilling_and_writing(one_job):
    arguments = ["run", one_job.text(WORKFLOW, ".yaml"), one_job.file(DATA), *one_job.flags]
    with memory_for(300):
        printed = etl(*arguments, "-o", one_job.path(), "--profile").stderr
    lines = re.findall(r"^ +\d+\.\d\d +(\d+\.\d)% +[\d.]* +(.*)$", printed, re.MULTILINE)
    names = {name.partition(",")[0] for _, name in lines}
    assert names == {"read", "Categorify (ids)", "Window (past)", "LogOp (past)", "spill", "write", "the rest"}
    assert 99 < sum(float(share) for share, _ in lines) < 101
    assert re.search(r"^transform: up to [\d,]+ MB in a process", printed, re.MULTILINE)
    assert "Thread s" not in etl(*arguments, "-o", one_job.path()).stderr and not profiling.is_on()


def test_a_profile_of_a_cluster_has_its_workers_time(cpu, cluster):
    flags = ["-o", cpu.path(), "--scheduler", cluster.address, "--profile"]
    assert "Window (past)" in etl("run", cpu.text(WORKFLOW, ".yaml"), cpu.file(DATA), *flags).stderr


def test_a_profile_from_python(cpu, capsys):
    Workflow(["k"] >> ops.Categorify()).fit(cpu.file(DATA), device="cpu", profile=True)
    assert "Categorify (" in capsys.readouterr().err
