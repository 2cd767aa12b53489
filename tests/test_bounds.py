"""The CPU's kernels stay within their arrays, fused too. The GPU's run in a simulator that checks too: see test_kernels.py."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow
OVERRUN = "import numpy as np; from etlcli.backends.cpu import kernels; kernels.gather(np.empty(1), np.empty(1), np.ones(1, int))"


def test_with_bounds_checks_on(tmp_path):
    def run(*arguments):
        environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
        return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)

    assert "IndexError" in run("-c", OVERRUN).stderr
    names = "random_workflows one_answer sql columns labels joins windows text_input online decode fusion trainer_formats avro"
    files = [f"tests/test_{name}.py" for name in names.split()]
    result = run(
        "-m", "pytest", "-qx", "--fused", f"--basetemp={tmp_path}/inner", "-k", "not by-row and not reloaded", *files
    )
    assert result.returncode == 0, result.stdout[-5000:]
