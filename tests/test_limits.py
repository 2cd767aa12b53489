"""Past a stated limit the answer is a refusal, in a process that has little memory to spare."""

import gzip
import subprocess
import sys

import pytest
from helpers import one_node

CAPPED = """
import os
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # The default reserves a gigabyte that it never touches.
import resource, psutil, etlcli.io.raw.formats, etlcli.workflow.jobs
from etlcli.cli import main
cap = psutil.Process().memory_info().data + (600 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
main()
"""
SMALL = b"a,b\n1,2\n"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


def endless(start, byte):
    """2 GB of one line."""
    return gzip.compress(start) + gzip.compress(byte * (1 << 24)) * 128


CASES = {
    "first line": (one_node(), lambda: endless(b"", b"x"), ":1: the line is longer than the limit of 4,000,000"),
    "later line": (one_node(), lambda: endless(SMALL + b"3,4\n" * 500, b"x"), ":503: the line is longer"),
    "open quote": (one_node(), lambda: endless(SMALL + b"3,4\n" * 500 + b'5,"', b"\n"), ":503: a quote is not closed"),
    "JSON line": (one_node(), lambda: endless(b'{"a": "', b"x"), ":1: the line is longer"),
    "columns": (one_node(), lambda: gzip.compress(b"a," * 1_000_000), "more columns than the limit of 20,000"),
    "names": (one_node(names=["c1..c99999"] * 9000), None, "has more than the limit of 20,000"),
    "YAML size": ("#" * 2_000_000, None, "longer than a workflow's limit of 1,048,576 bytes"),
    "YAML depth": ("a: " + "[" * 500_000, None, ":1: is nested deeper than the limit of 64"),
    "YAML aliases": (ALIASES, None, "aliases make more than the limit of 1,000,000 values"),
    "YAML loop": ("nodes: &x {a: *x}", None, "is nested deeper"),
    "steps": (one_node("LogOp, " * 50_000), None, 'LogOp takes "a" past the limit of 2,000 steps'),
    "filters": (one_node("Dropna, " * 50_000), None, "Dropna is past the limit of 64 ops that change the rows"),
    "SQL size": (one_node(f"Filter: {{where: {'a + ' * 30_000}a}}"), None, "over 100,000 characters"),
    "SQL depth": (one_node(f"Filter: {{where: {'(' * 40_000}a{')' * 40_000}}}"), None, "nested too deeply"),
}


@pytest.mark.parametrize("case", CASES)
def test_refusal(tmp_path, case):
    workflow, content, message = CASES[case]
    (tmp_path / "w.yaml").write_text(workflow)
    (tmp_path / "in.gz").write_bytes(content() if content else gzip.compress(SMALL))
    command = [sys.executable, "-c", CAPPED, "run", "w.yaml", "in.gz", "-o", "out", "--device", "cpu", "--workers", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and message in result.stderr, result.stderr[-1000:]
