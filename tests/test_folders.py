"""Fitted workflows and outputs on disk."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Job, Output, Refused, contents, etl, etl_process, one_node, reseal, wait_for

CATEGORIFY = one_node("Categorify")


def test_a_fitted_workflow_moves(tmp_path, device, monkeypatch):
    (tmp_path / "old").mkdir()
    fitted = Job(tmp_path / "old", device).fit(CATEGORIFY, ["a", "b"])
    assert not any(str(tmp_path).encode() in content for content in contents(fitted).values())
    shutil.move(fitted, tmp_path / "moved")
    shutil.rmtree(tmp_path / "old")
    monkeypatch.chdir(tmp_path)
    assert Job(tmp_path, device).transform("moved", ["b"])["x"] == [4]
    assert not (tmp_path / "old").exists()


def test_equal_fits_are_identical_and_others_differ(job):
    same = job.file(["a", "b"])
    first, again, other = (job.fit(CATEGORIFY, keys) for keys in (same, same, ["a", "c"]))
    assert contents(first) == contents(again)
    ids = [json.loads(etl("schema", fitted, "--json").stdout)["workflow_id"] for fitted in (first, other)]
    assert ids[0] != ids[1]


def test_selectors_resolve_as_in_the_fit(job):
    fitted = job.fit(one_node("Categorify", "[c*]"), {"c1": ["a"], "other": [1]})
    assert job.transform(fitted, {"c0": ["z"], "c1": ["a"]}).table.to_pydict() == {"c1": [3]}
    with pytest.raises(Refused, match='has no column "c1"'):
        job.transform(fitted, {"c0": ["z"]})


def test_a_target_may_be_absent(job):
    workflow = "nodes: {y: {columns: [y], tags: [target]}, x: {columns: [x], ops: [Categorify]}}\noutput: [y, x]"
    assert job.transform(job.fit(workflow, {"y": [1], "x": ["a"]}), ["a"]).table.to_pydict() == {"x": [3]}


def edit_manifest(fitted, **changes):
    manifest = json.loads((fitted / "manifest.json").read_text())
    (fitted / "manifest.json").write_text(json.dumps(manifest | changes))


VOCABULARY = "vocabularies/000-x.pqt"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda fitted: (fitted / VOCABULARY).unlink(), "000-x.pqt: this vocabulary .* is missing"),
        (lambda fitted: (fitted / VOCABULARY).write_bytes(b"PAR1"), "000-x.pqt: .* it was changed"),
        (lambda fitted: pq.write_table(pa.table({"value": ["b", "a"]}), fitted / VOCABULARY), "it was changed"),
        (lambda fitted: edit_manifest(fitted, format_version=2), "format version 2, .* upgrade etl"),
        (lambda fitted: edit_manifest(fitted, statistics={}), "manifest.json: is damaged: it was changed"),
        (lambda fitted: (edit_manifest(fitted, statistics={}), reseal(fitted)), 'lacks the statistic "n/0/x"'),
        (lambda fitted: (fitted / "manifest.json").write_text("{"), "manifest.json: is damaged"),
        (lambda fitted: (fitted / "manifest.json").unlink(), "is not a fitted workflow"),
    ],
)
def test_a_damaged_fit_is_never_applied(one_job, damage, message):
    fitted = one_job.fit(CATEGORIFY, ["a", "b"])
    damage(fitted)
    with pytest.raises(Refused, match=message):
        one_job.transform(fitted, ["a"])


def test_overwrite_replaces_only_what_etl_wrote(tmp_path):
    job, out = Job(tmp_path, "cpu"), tmp_path / "out"
    workflow = job.text(CATEGORIFY, ".yaml")
    etl("run", workflow, *map(job.file, [[1], [2], [3]]), "-o", out, "--batch-rows", 1)
    assert len(list(out.glob("part_*"))) == 3
    with pytest.raises(Refused, match="pass --overwrite"):
        etl("run", workflow, job.file([9]), "-o", out)
    etl("run", workflow, job.file([9]), "-o", out, "--overwrite")
    assert Output(out)["x"] == [3]

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "_schema.json").write_text("{}")
    (out / "notes.txt").write_text("keep")
    data = job.file([9])
    before = contents(tmp_path)
    refusals = {
        ("run", workflow, data, "-o", out): "holds notes.txt, which etl did not write",
        ("run", workflow, data, "-o", tmp_path / "mine"): "was not written by etl",
        ("run", workflow, data, "-o", data): "was not written by etl",
        ("run", workflow, out / "part_00000.parquet", "-o", out): "which this run reads",
        ("transform", out, data, "-o", out): "which this run reads",
    }
    for arguments, message in refusals.items():
        with pytest.raises(Refused, match=message):
            etl(*arguments, "--overwrite")
    assert contents(tmp_path) == before


def test_a_failed_run_leaves_the_earlier_output(one_job):
    workflow, out = one_job.text(one_node("LogOp"), ".yaml"), one_job.folder / "out"
    good, bad = one_job.file([0]), one_job.file([1] * 50 + [-5])
    etl("run", workflow, good, "-o", out)
    before = contents(one_job.folder)
    with pytest.raises(Refused):
        etl("run", workflow, bad, "-o", out, "--overwrite", "--batch-rows", 2, *one_job.flags)
    assert contents(one_job.folder) == before


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_leaves_nothing_complete_and_shuts_out_another(tmp_path, stop):
    job, out = Job(tmp_path, "cpu"), tmp_path / "out"
    arguments = ["run", job.text(one_node("LogOp"), ".yaml"), job.file(list(range(1_000_000))), "-o", out]
    with etl_process(*arguments, "--batch-rows", 1) as process:
        wait_for(lambda: list(tmp_path.glob(".out*/*/new/part_*")), process)
        try:
            with pytest.raises(Refused, match="another etl run is writing it"):
                etl(*arguments)
        finally:
            process.send_signal(stop)
    assert process.returncode != 0 and not out.exists()
    assert bool(list(tmp_path.glob(".out*/*/etl-*"))) == (stop == signal.SIGKILL)  # the spill folder
    etl(*arguments)
    assert len(Output(out).table) == 1_000_000 and not list(tmp_path.glob(".out*"))


def test_a_write_that_fails_leaves_nothing(one_job):
    workflow, data = one_job.text(one_node(), ".yaml"), one_job.file([i / 7 for i in range(2_000_000)])
    before = set(one_job.folder.iterdir())
    result = subprocess.run(
        [sys.executable, "-m", "etlcli", "run", workflow, data, "-o", one_job.folder / "out", *one_job.flags],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, set(one_job.folder.glob("[!.]*"))) == (1, before)
    assert "Error: " in result.stderr and "Traceback" not in result.stderr
