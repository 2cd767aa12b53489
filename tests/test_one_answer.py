"""No device, batch size, worker count, memory limit or file split changes a result."""

import math
import tempfile
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import oracle
import pyarrow as pa
import pytest
from helpers import ROOT, Job, Output, etl, memory_for, merging_in_shards, one_node
from hypothesis import given
from hypothesis import strategies as st

KEYS = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.int8(): st.integers(-128, 127),
    pa.string(): st.text("ab\0é", max_size=12) | st.text(max_size=50),
    pa.binary(): st.binary(max_size=10),
}
LIMITS = st.sampled_from([{}, {"freq_threshold": 2}, {"max_size": 7}, {"num_buckets": 3, "freq_threshold": 3}])


@st.composite
def tables(draw):
    dtype = draw(st.sampled_from(list(KEYS)))
    key = st.sampled_from([None, *draw(st.lists(KEYS[dtype], min_size=1, max_size=12))])
    number = st.none() | st.integers(-5, 10**9)
    rows = draw(st.lists(st.tuples(key, st.lists(key, max_size=3), number), min_size=1, max_size=40))
    columns = zip(zip(*rows, strict=True), [dtype, pa.list_(dtype), pa.int64()], strict=True)
    return pa.table([pa.array(values, dtype) for values, dtype in columns], ["key", "history", "count"])


@given(table=tables(), limits=LIMITS, data=st.data())
def test_any_split_gives_the_oracles_result(device, table, limits, data):
    workflow = f"""
nodes:
  keys: {{columns: [[key, history]], ops: [Categorify: {limits}]}}
  dense: {{columns: [count], ops: [FillMissing, Clip: {{min_value: 0}}, LogOp, Normalize]}}
output: [keys, dense]"""
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(table)), max_size=3))), len(table)]
    flags = ["--batch-rows", data.draw(st.integers(1, 50)), "--workers", data.draw(st.integers(1, 5))]
    keys, sharding = data.draw(st.sampled_from([2, 8, 10**6])), merging_in_shards(data.draw(st.booleans()))
    with tempfile.TemporaryDirectory() as folder, memory_for(keys), sharding:
        job = Job(Path(folder), device, flags, reload=data.draw(st.booleans()))
        files = [job.file(table[a:b], row_group_size=data.draw(st.integers(1, 40))) for a, b in pairwise(cuts)]
        out = job.run(workflow, *files)

    keys, histories, counts = table.to_pydict().values()
    ids = oracle.vocabulary(keys + [key for history in histories for key in history], **limits)
    buckets = limits.get("num_buckets", 1)
    assert out["key"] == oracle.categorify(keys, ids, buckets)
    assert out["history"] == [oracle.categorify(history, ids, buckets) for history in histories]
    assert out["count"] == pytest.approx(oracle.normalize([math.log1p(max(n or 0, 0)) for n in counts]), abs=1e-5)
    assert out.sizes == [2 + buckets + len(ids)] * 2


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: n << 40,
        lambda n: f"{n:x}",
        lambda n: f"https://example.com/{n}" if n % 3 else str(n),
        lambda n: f"k{n % 50}",
    ],
    ids=["high bits", "short", "mixed", "few"],
)
@pytest.mark.parametrize("flags", [[], ["--batch-rows", 7001, "--workers", 4]], ids=["whole", "split"])
@pytest.mark.parametrize("reload", [False, True])
def test_many_keys(tmp_path, device, spell, flags, reload):
    draws = np.random.default_rng(1).zipf(1.15, 150_000) % 1_000_003
    keys = [None if i % 11 == 0 else spell(n) for i, n in enumerate(draws.tolist())]
    job = Job(tmp_path, device, flags, reload)
    out = job.run(one_node("Categorify: {num_buckets: 3, freq_threshold: 2}"), job.file(keys, row_group_size=40_000))
    assert out["x"] == oracle.categorify(keys, oracle.vocabulary(keys, 2, num_buckets=3), 3)
    assert job.run(one_node("Categorify"), keys)["x"] == oracle.categorify(keys, oracle.vocabulary(keys))


@pytest.mark.parametrize("room", [100_000, 500], ids=["fit together", "fit one by one"])
@pytest.mark.parametrize("threshold", [1, 2])
@pytest.mark.parametrize("spell", [int, "key number {}".format], ids=["integers", "text"])
def test_runs_that_are_merged_by_shards(tmp_path, spell, threshold, room):
    job = Job(tmp_path, "cpu", ["--workers", 4, "--batch-rows", 50])
    days = [[None, *map(spell, range(150 * day, 150 * day + 200))] for day in range(8)]
    first, later = [key for day in days[:4] for key in day], [key for day in days[4:] for key in day]
    with merging_in_shards(), memory_for(room):
        out = job.run(one_node(f"Categorify: {{freq_threshold: {threshold}}}"), *days[:4])
        updated = job.command("update", out.folder, days[4:])
    ids = oracle.vocabulary(first, threshold)
    assert out["x"] == oracle.categorify(first, ids)
    added = [key for key in oracle.vocabulary(first + later, threshold) if key not in ids]
    ids |= {key: 3 + len(ids) + i for i, key in enumerate(added)}
    assert job.transform(updated, later)["x"] == oracle.categorify(later, ids)


def test_counts_beyond_sixteen_bits_keep_their_order(one_job):
    keys = np.repeat([5, 4, 3, 2, 1], [70_000, 66_000, 66_000, 65_535, 65_534])
    assert np.array_equal(one_job.run(one_node("Categorify"), keys).table["x"], np.choose(keys - 1, [7, 6, 4, 5, 3]))


@pytest.mark.parametrize("sample", ["criteo", "movielens", "sessions"])
def test_a_fit_on_one_device_transforms_on_the_other(tmp_path, device, other_device, sample):
    data = ROOT / "sample_data" / sample
    etl("run", data / "_workflow.yaml", data, "-o", tmp_path / "a", "--device", device)
    etl("transform", tmp_path / "a", data, "-o", tmp_path / "b", "--device", other_device)
    etl("run", data / "_workflow.yaml", data, "-o", tmp_path / "c", "--device", other_device, "--batch-rows", 333)
    first, *others = (Output(tmp_path / name) for name in "abc")
    for other in others:
        assert (other.schema, other.table.schema) == (first.schema, first.table.schema)
        for field in first.table.schema:
            expected = first[field.name]
            assert other[field.name] == (pytest.approx(expected, abs=1e-6) if field.type == "float32" else expected)


def test_the_main_job_equals_duckdb(tmp_path, device):
    data = ROOT / "sample_data" / "criteo"
    etl("run", data / "_workflow.yaml", data, "-o", tmp_path / "out", "--device", device)
    out = Output(tmp_path / "out")
    clicks = f"(select *, row_number() over () as at_row from '{data}/*.parquet')"
    for name in (f"C{i}" for i in range(1, 27)):
        ranks = f"select {name}, 2 + row_number() over (order by count(*) desc, {name}) id from {clicks}"
        ranks += f" where {name} is not null group by 1"
        ids = f"select coalesce(id, 1) from {clicks} left join ({ranks}) using ({name})"
        assert out[name] == [value for (value,) in duckdb.sql(f"{ids} order by at_row").fetchall()]
    for name in (f"I{i}" for i in range(1, 14)):
        x = f"ln(1 + greatest(coalesce({name}, 0), 0))"
        scaled = duckdb.sql(f"select ({x} - avg({x}) over ()) / stddev({x}) over () from {clicks} order by at_row")
        assert out[name] == pytest.approx([value for (value,) in scaled.fetchall()], abs=1e-6)
