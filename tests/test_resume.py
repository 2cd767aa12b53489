import errno
import itertools
import os
import shutil

import pytest
from click.testing import CliRunner
from helpers import Job, Output, Refused, contents, etl, etl_process, memory_for, one_node, wait_for

from etlcli.backends import load_backend
from etlcli.cli.commands import etl as command
from etlcli.engine import fit, folding
from etlcli.store import files

pytestmark = pytest.mark.slow

WORKFLOW = "nodes: {k: {columns: [k*], ops: [Categorify]}, v: {columns: [v], ops: [Normalize]}}\noutput: [k, v]"


class Case:
    def __init__(self, folder, device="cpu", rows=8):
        self.job, self.out = Job(folder, device), folder / "out"
        self.inputs = [
            self.job.file(
                {"k1": [i * j % 5 for j in range(rows)], "k2": [f"{i}{j}" for j in range(rows)], "v": range(rows)}
            )
            for i in range(3)
        ]
        self.workflow = self.job.text(WORKFLOW, ".yaml")

    def arguments(self, *flags):
        return ["run", self.workflow, *self.inputs, "-o", self.out, *self.job.flags, "--batch-rows", 8, *flags]

    def fail(self, *flags):
        return CliRunner().invoke(command, list(map(str, self.arguments(*flags))), catch_exceptions=False)


def full_disk_after(monkeypatch, renames):
    """Every finished file is renamed into place, so this stops a run between any two of its steps."""
    count = itertools.count()

    def failing(function):
        def rename(*arguments):
            if next(count) >= renames:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return rename

    monkeypatch.setattr(files.os, "replace", failing(os.replace))
    monkeypatch.setattr(files.os, "rename", failing(os.rename))


@pytest.mark.parametrize("flags", [[], ["--shuffle", "--files", 2]], ids=["in order", "shuffled"])
def test_a_fault_at_any_step_leaves_the_old_output_and_resumes(tmp_path, device, flags):
    case = Case(tmp_path, device)
    clean = case.job.run(WORKFLOW, *case.inputs, flags=flags)
    old = case.job.run(one_node(), [1]).folder
    for step in itertools.count():
        shutil.rmtree(case.out, ignore_errors=True)
        shutil.copytree(old, case.out)
        with pytest.MonkeyPatch.context() as patch:
            full_disk_after(patch, step)
            result = case.fail("--overwrite", "--workers", 2, *flags)
        if result.exit_code == 0:
            break
        assert result.exit_code == 1 and "No space left" in result.stderr
        [kept] = [case.out] if case.out.exists() else tmp_path.glob(".out*/*/old")
        assert contents(kept) == contents(old)
        etl(*case.arguments("--overwrite", "--resume", "--workers", 3, *flags))
        out = Output(case.out)
        assert (out.table, out.schema, list(tmp_path.glob(".out*"))) == (clean.table, clean.schema, [])
    assert step > 15


def test_only_unfinished_work_is_done_again(tmp_path, monkeypatch):
    case, backend, rows_read = Case(tmp_path), load_backend("cpu"), []
    read, write = backend.read, backend.write

    def failing(path, *rest):
        if "part_00001" in path:
            raise OSError("gone")
        write(path, *rest)

    monkeypatch.setattr(backend, "write", failing)
    assert case.fail("--workers", 1).exit_code == 1
    monkeypatch.setattr(backend, "write", write)
    finished = len(list(tmp_path.glob(".out*/*/new/part_*")))
    monkeypatch.setattr(
        backend,
        "read",
        lambda pieces, schema, *rest: (
            rows_read.extend(p.rows for p in pieces if "v" in schema.names) or read(pieces, schema, *rest)
        ),
    )
    etl(*case.arguments("--resume"))
    assert finished > 0 and sum(rows_read) == 24 - 8 * finished
    before = contents(case.out)
    assert "complete already" in etl(*case.arguments("--resume")).stderr and contents(case.out) == before


def test_finished_folds_outlive_a_kill(tmp_path, monkeypatch):
    case, folded, fold = Case(tmp_path), [], folding.fold
    monkeypatch.setattr(fit, "_CHECKPOINT_ROWS", 8)

    def third_fails(*arguments):
        folded.append(arguments[1].first_row)
        if len(folded) == 3:
            raise OSError("killed")
        return fold(*arguments)

    monkeypatch.setattr(folding, "fold", third_fails)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "remove", lambda *arguments: None)  # A killed process clears nothing away.
        assert case.fail("--workers", 1).exit_code == 1
    etl(*case.arguments("--resume"))
    assert folded[3:] == folded[2:3]
    assert Output(case.out).table == case.job.run(WORKFLOW, *case.inputs).table


@pytest.mark.parametrize("changed", ["input", "workflow", "output flags"])
def test_a_changed_job_is_not_resumed(tmp_path, changed):
    case = Case(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        full_disk_after(patch, 12)
        assert case.fail().exit_code == 1
    if changed == "input":
        shutil.copy(case.inputs[1], case.inputs[0])
    if changed == "workflow":
        case.workflow.write_text(WORKFLOW.replace("Normalize", "LogOp"))
    flags = ["--shuffle"] if changed == "output flags" else []
    with pytest.raises(Refused, match=f"cannot resume, as the {changed} changed"):
        etl(*case.arguments("--resume", *flags))
    etl(*case.arguments(*flags))
    assert Output(case.out).table == case.job.run(case.workflow.read_text(), *case.inputs, flags=flags).table


def test_a_killed_process_resumes(tmp_path):
    case = Case(tmp_path, rows=6000)
    with etl_process(*case.arguments("--workers", 1, "--spill-dir", tmp_path / "spill")) as process:
        wait_for(lambda: list(tmp_path.glob(".out*/*/new/part_*.parquet")), process)
        process.kill()
    assert not case.out.exists() and list((tmp_path / "spill").iterdir())
    assert "Resuming" in etl(*case.arguments("--resume")).stderr
    assert Output(case.out).table == case.job.run(WORKFLOW, *case.inputs).table
    assert not list((tmp_path / "spill").iterdir())


ACROSS_ROWS = """
tables: {t: %s}
nodes:
  ids: {columns: [k2], ops: [Categorify]}
  rest: {exclude: [k2], ops: [JoinExternal: {df_ext: t, on: k1}]}
  groups: {from: [ids, rest], ops: [Groupby: {groupby_cols: k1, aggs: {k2: list, v: sum, w: first}}, Filter: {where: k1 > 0}]}
  rates: {from: [groups], columns: [w_first], ops: [TargetEncoding: {target: v_sum}]}
output: [groups, rates]
"""


@pytest.mark.parametrize("flags", [[], ["--files", 2]], ids=str)
def test_groups_and_tables_resume_after_any_step_even_with_their_spill_left_behind(tmp_path, flags):
    case = Case(tmp_path, rows=4)
    workflow = ACROSS_ROWS % case.job.file({"k1": [1, 2, 3], "w": [7, 7, 8]})
    case.workflow, clean, remove = case.job.text(workflow, ".yaml"), case.job.run(workflow, *case.inputs), files.remove
    with memory_for(keys=6):
        for step in itertools.count(0, 5):
            with pytest.MonkeyPatch.context() as patch:
                full_disk_after(patch, step)
                patch.setattr(
                    files, "remove", lambda folder, names=None: names is None or remove(folder, names)
                )  # as a kill
                if case.fail("--workers", 1, *flags).exit_code == 0:
                    break
            etl(*case.arguments("--resume", "--workers", 1, *flags))
            assert (Output(case.out).table, Output(case.out).schema) == (clean.table, clean.schema)
            shutil.rmtree(case.out)
    assert step > 40
