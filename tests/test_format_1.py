"""`format_1/fitted` was stored by version 0.1.0, from the files beside it. Never write it or its output again."""

import json
import shutil

from helpers import ROOT, close, etl

from etlcli import Workflow

FOLDER = ROOT / "tests/format_1"
RECORDED = [json.loads(line) for line in (FOLDER / "output.jsonl").read_text().splitlines()]
FITTED_OPS = [
    "Bucketize",
    "Categorify",
    "ColumnSimilarity",
    "CountEncode",
    "DropLowCardinality",
    "FillMedian",
    "JoinExternal",
    "JoinGroupby",
    "NegativeSample",
    "Normalize",
    "NormalizeMinMax",
    "Recency",
    "ReduceDtypeSize",
    "RobustScale",
    "TargetEncoding",
    "ValueCount",
]


def test_it_holds_every_fitted_op():
    manifest = json.loads((FOLDER / "fitted/manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert {name for node in manifest["workflow"]["nodes"].values() for op in node["ops"] for name in op} >= set(
        FITTED_OPS
    )


def test_it_gives_its_recorded_output_without_its_side_tables(one_job):
    moved = shutil.copytree(FOLDER / "fitted", one_job.path())
    assert close(one_job.transform(moved, FOLDER / "later.csv", flags=["--as", "eval"]).table.to_pylist(), RECORDED)


def test_it_serves_and_is_checked_and_updated(cpu):
    header, *lines = (line.split(",") for line in (FOLDER / "later.csv").read_text().splitlines())
    served = Workflow.load(FOLDER / "fitted").transform_rows([dict(zip(header, x, strict=True)) for x in lines])
    assert close(served, [{name: row[name] for name in served[0]} for row in RECORDED[::2]]) and len(served[0]) > 15
    assert (
        "not in the supplied vocabulary" in etl("check", FOLDER / "fitted", FOLDER / "train.csv", exits_with=3).stdout
    )
    updated = cpu.transform(
        cpu.command("update", FOLDER / "fitted", [FOLDER / "later.csv"]), FOLDER / "later.csv", flags=["--as", "eval"]
    )
    assert updated["tags"] == [row["tags"] for row in RECORDED]
