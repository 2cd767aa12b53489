import json

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from helpers import Job, Refused, one_node
from pyarrow import csv
from scipy import stats

from etlcli.cli.commands import etl as command

WORKFLOW = """
nodes:
  label: {columns: [label], tags: [target]}
  dense: {columns: [price], ops: [LogOp, Normalize]}
  keys: {columns: [item, tags], ops: [Categorify]}
  rare: {columns: [user], ops: [Categorify: {freq_threshold: 3}]}
  hashed: {columns: [site], ops: [HashBucket: {num_buckets: 100}]}
  copied: {columns: [time, number]}
output: [label, dense, keys, rare, hashed, copied]
"""


def day(seed, rows=8000):
    random = np.random.default_rng(seed)
    return {
        "label": (random.random(rows) < 0.3).astype(int),
        "price": pa.array(random.exponential(size=rows), mask=random.random(rows) < 0.1),
        "item": random.zipf(1.1, rows),
        "user": random.zipf(1.2, rows),
        "site": [f"site {x}" for x in random.integers(0, 5000, rows)],
        "tags": [random.integers(0, 9, n) for n in random.integers(0, 4, rows)],
        "time": random.integers(0, 86_400, rows) + 1_700_000_000 + seed * 86_400,
        "number": np.arange(rows) + seed * rows,
    }


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("fit"), "cpu").run(WORKFLOW, day(0)).folder


def checked(job, fitted, data, *flags):
    """The findings that are drift, and all of them, by column and check."""
    arguments = ["check", fitted, job.file(data), "--json", *job.flags, *flags]
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code == 2:
        raise Refused(result.stderr)
    findings = {(x["column"], x["check"]): x for x in json.loads(result.stdout)["findings"]}
    drift = {key for key, finding in findings.items() if finding["drift"]}
    assert result.exit_code == (3 if drift else 0)
    return drift, findings


@pytest.mark.parametrize("rows", [5, 60, 8000])
def test_another_day_like_the_first_is_no_drift(one_job, fitted, rows):
    for seed in range(1, 5):
        drift, findings = checked(one_job, fitted, day(seed, rows))
        assert not drift and findings["item", "unknown"]["fitted"] > 0.3


@pytest.mark.parametrize("rows", [20, 200])
def test_a_small_fit_is_no_reason_for_an_alarm(one_job, rows):
    assert not checked(one_job, one_job.fit(WORKFLOW, day(5, rows)), day(6))[0]


def test_the_figures(one_job, fitted):
    old, new = day(0), day(1) | {"price": np.random.default_rng(1).exponential(2, 8000)}
    drift, findings = checked(one_job, fitted, new)
    assert drift == {("price", "missing"), ("price", "shift")}
    assert findings["item", "unknown"]["now"] == pytest.approx(np.mean(~np.isin(new["item"], old["item"])))
    assert (findings["price", "missing"]["fitted"], findings["price", "missing"]["now"]) == (
        old["price"].null_count / 8000,
        0,
    )
    distance = stats.ks_2samp(old["price"].drop_null(), new["price"]).statistic
    assert distance - 0.02 < findings["price", "shift"]["now"] <= distance + 1e-9


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"user": lambda x: x + 10**6}, {("user", "unknown"), ("user", "shift")}),
        ({"site": lambda x: ["unknown" if i % 3 else site for i, site in enumerate(x)]}, {("site", "shift")}),
        ({"label": np.zeros_like}, {("label", "shift")}),
        ({"tags": lambda x: [tags[:1] for tags in x]}, {("tags", "length_shift")}),
        ({"item": lambda x: x.astype(str), "user": lambda x: x + 0.5}, {("item", "schema"), ("user", "schema")}),
        ({"price": lambda x: [-5.0, *x.to_pylist()[1:]]}, {(None, "transform")}),
    ],
    ids=lambda x: ", ".join(x) if isinstance(x, dict) else "",
)
def test_each_kind_of_drift(one_job, fitted, change, expected):
    data = day(1)
    assert checked(one_job, fitted, data | {name: alter(data[name]) for name, alter in change.items()})[0] == expected


def test_columns_that_come_and_go(one_job, fitted):
    data = {name: x for name, x in day(1).items() if name not in ("label", "site")} | {"extra": [1] * 8000}
    drift, findings = checked(one_job, fitted, data)
    assert drift == {("site", "schema")} and {("label", "schema"), ("extra", "schema")} <= set(findings)
    assert checked(one_job, fitted, pa.table(day(1))[:0])[0] == {(None, "rows")}


def test_limits_for_all_columns_or_for_some(one_job, fitted):
    data = day(1) | {"label": np.zeros(8000, int), "user": np.zeros(8000, int)}
    flags = ["--max-shift", "lab*=0.2", "--max-shift", 1, "--max-unknown", 1]
    assert checked(one_job, fitted, data, *flags)[0] == {("label", "shift")}
    assert not checked(one_job, fitted, data, "--ignore", "label,user")[0]
    with pytest.raises(Refused, match='did you mean "user"'):
        checked(one_job, fitted, data, "--max-shift", "usr=1")


def test_a_bad_value_in_text_is_a_finding_with_its_place(one_job):
    fitted = one_job.fit(one_node("Normalize"), one_job.text("a,b\n1,1\n2,2\n"))
    csv.write_csv(pa.table({"a": ["1", "x"], "b": [1, 2]}), file := one_job.path(".csv"))
    drift, findings = checked(one_job, fitted, file)
    assert drift == {("a", "schema")} and ".csv:3" in findings["a", "schema"]["message"] and ("b", "shift") in findings
    result = CliRunner().invoke(command, ["check", str(fitted), str(file)])
    assert result.exit_code == 3 and "holds 'x'" in result.stdout and "Drift in 1 of" in result.stdout


def test_the_profile_is_the_same_however_the_fit_ran_and_holds_no_text(job, fitted):
    data = day(0, 40)
    plain = Job(job.folder / "plain", "cpu")
    plain.folder.mkdir()
    expected = (plain.fit(WORKFLOW, data) / "profile.json").read_text()
    halves = [pa.table(data)[:11], pa.table(data)[11:]]
    folder = job.fit(WORKFLOW, *halves) if job.reload else job.run(WORKFLOW, *halves).folder / "_workflow"
    assert (folder / "profile.json").read_text() == expected and "site " not in expected
