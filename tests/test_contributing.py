"""The guide's new op needs only the two files that it names."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_an_op_touches_one_source_file_and_its_test(tmp_path):
    for name in ("etlcli", "ops", "tests", "docs", "schemas"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    guide = (ROOT / "CONTRIBUTING.md").read_text()
    op, test = re.findall(r"(?s)```python\n(.*?)```", guide)
    source, tests = tmp_path / "ops/continuous.py", tmp_path / "tests/test_continuous.py"
    source.write_text(source.read_text().replace("__all__ = [", '__all__ = ["Sqrt", ') + f"\n\n{op}")
    tests.write_text(f"{tests.read_text()}\n\n{test}")

    def run(command):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(tmp_path)}
        result = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    run(" && ".join(re.search(r"(?s)```sh\n(.*?)```", guide)[1].splitlines()))
    assert "## Sqrt" in (tmp_path / "docs/ops.md").read_text()
    assert "Sqrt" in (tmp_path / "schemas/workflow.schema.json").read_text()
    passed = run("python -m pytest -v -m '' -k sqrt tests/test_continuous.py tests/test_every_op.py tests/test_onnx.py")
    assert all(f"test_{name}.py::" in passed for name in ("continuous", "every_op", "onnx"))
