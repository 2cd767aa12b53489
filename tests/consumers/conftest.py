"""These tests run in the consumers' environments, and call etl as a program."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def call(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def etl(tmp_path, monkeypatch):
    """Runs a command line in an empty folder that sees the examples and the sample data."""
    monkeypatch.chdir(tmp_path)
    for name in ("examples", "sample_data"):
        Path(name).symlink_to(ROOT / name)
    return lambda line: call(os.environ["ETL"], *shlex.split(line))


@pytest.fixture
def from_manual():
    """Runs a page's first block of Python, on the CPU, and returns its names."""

    def run(page, **names):
        block = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())[1]
        exec(block.replace('"gpu"', '"cpu"'), names)
        return names

    return run


@pytest.fixture
def example(etl):
    """Runs one example's `etl` commands, and returns a function that runs its script with some words replaced."""
    call(sys.executable, "examples/generate.py", "data")

    def run(name):
        text = Path("examples/README.md").read_text()
        for line in re.findall(rf"^etl (.* out/{name}/.*)", text, re.MULTILINE):
            etl(line)
        script = "".join(re.findall(rf"^python (examples/{name}/.*)", text, re.MULTILINE)).split()
        return lambda **words: call(sys.executable, *(words.get(word, word) for word in script))

    return run
