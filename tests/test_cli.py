import json
import os
import pty
import re
import subprocess
import sys

import pytest
from helpers import ROOT, Output, etl

from etlcli.cli import progress
from etlcli.cli.commands import etl as command

CRITEO = ROOT / "sample_data" / "criteo"
RUN = ["run", CRITEO / "_workflow.yaml", CRITEO]


def in_new_process(*arguments, before="", **options):
    script = f"import sys\n{before}\nfrom etlcli.cli import main\ntry: main()\nfinally: print(*sys.modules)"
    options = {"stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE, text=True, **options)


def test_help_loads_click_alone():
    modules = set(in_new_process("--help").stdout.split())
    assert "click" in modules and not modules & {"numpy", "pyarrow", "pydantic", "rich", "dask"}


def test_a_cpu_run_loads_nothing_it_does_not_need(tmp_path):
    result = in_new_process(*RUN, "-o", tmp_path / "out")
    assert result.returncode == 0 and "Using the CPU" in result.stderr
    assert not set(result.stdout.split()) & {"cupy", "pylibcudf", "numba.cuda", "pandas", "duckdb"}


def test_a_broken_gpu_fails_at_once_and_spares_the_cpu(tmp_path):
    for name in ("cupy", "pylibcudf"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libcuda.so: cannot open')")
    broken = f"sys.path.insert(0, {str(tmp_path)!r})"
    result = in_new_process(*RUN[:2], "no such input", "-o", tmp_path / "out", "--device", "gpu", before=broken)
    assert result.returncode == 2 and "libcuda.so" in result.stderr and "pip install 'etlcli[gpu]'" in result.stderr
    any_input_is_large = "\nfrom etlcli.engine import settings\nsettings._VALUES_PER_CORE_DURING_GPU_START = 0"
    result = in_new_process(*RUN, "-o", tmp_path / "out", before=broken + any_input_is_large)
    assert result.returncode == 0 and "Using the CPU: no usable GPU (OSError: libcuda.so" in result.stderr


def test_results_go_to_stdout_and_messages_to_stderr(tmp_path, device):
    result = etl(*RUN, "-o", tmp_path / "out", "--device", device)
    out = Output(tmp_path / "out")
    assert result.stdout == "" and "\x1b" not in result.stderr
    assert re.search(rf"Wrote 2,000 rows in [\d.]+ s on the {device.upper()}", result.stderr)
    assert f"slot_size_array: {out.sizes}" in result.stderr
    for folder in (out.folder, out.folder / "_workflow"):
        assert json.loads(etl("schema", folder, "--slot-size-array").stdout) == out.sizes
        assert json.loads(etl("schema", folder, "--json").stdout) == out.schema
        assert re.search(rf"C26 +int32 +{out.sizes[-1]} +categorical", etl("schema", folder).stdout)


def test_redirected_progress_is_a_few_plain_lines(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.ConsoleProgress().stage("fit", 70_000) as (advance, skip):
        skip(10_000)
        for now[0] in range(1, 601):
            advance(100)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "fit: 500 of 60,000 rows, 100 rows/s, 0:09:55 left"
    assert lines[-1] == "fit: 60,000 rows in 600.0 s, 100 rows/s" and len(lines) < 20


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    assert in_new_process(*RUN, "-o", tmp_path / "o", stderr=theirs, env=os.environ | {"TERM": "xterm"}).returncode == 0
    shown = os.read(ours, 1 << 16).decode()
    assert "━" in shown and "rows/s" in shown and "left" in shown


@pytest.mark.parametrize("arguments", [["run"], ["schema", "nowhere"], ["generate", "-o", "x", "--rows", "many"]])
def test_mistakes_exit_with_2_and_no_traceback(tmp_path, arguments):
    result = in_new_process(*arguments, cwd=tmp_path)
    assert result.returncode == 2 and "Error: " in result.stderr and "Traceback" not in result.stderr


COMMANDS = command.commands | {
    f"{outer} {name}": inner
    for outer, group in command.commands.items()
    for name, inner in getattr(group, "commands", {}).items()
}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_shows_an_example_and_is_in_the_manual(name):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert f"  etl {name} " in etl(*name.split(), "--help").stdout and f"etl {name} " in manual
    for option in COMMANDS[name].params:
        assert option.param_type_name == "argument" or any(flag in manual for flag in option.opts), option.opts


def test_bash_completes_commands_flags_and_settings():
    script = (
        etl("completion", "bash").stdout
        + """
        offer() { COMP_WORDS=(etl "$@"); COMP_CWORD=$#; COMPREPLY=(); _etl_completion etl; echo "${COMPREPLY[@]}"; }
        offer ins; offer split --keep; offer run --device g; offer init --input deli
    """
    )
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    result = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert result.stdout.split() == ["inspect", "--keep-together", "gpu", "delimiter="]
