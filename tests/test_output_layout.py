import json

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Job, Refused, memory_for, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli.engine import shuffle

COPY = one_node()
TEN = list(range(1, 11))


def rows_of(out):
    return [pq.read_metadata(file).num_rows for file in out.files]


@pytest.mark.parametrize(
    ("files", "rows"), [(1, [10]), (3, [4, 3, 3]), (12, [1] * 10 + [0, 0]), ("per-input", [7, 0, 3])]
)
@pytest.mark.parametrize("shuffled", [[], ["--shuffle"]])
def test_files(job, files, rows, shuffled):
    text = job.text("x\n8\n9\n10\n")
    out = job.run(COPY, TEN[:7], pa.array([], pa.int64()), text, flags=["--files", files, *shuffled])
    assert rows_of(out) == rows
    assert sorted(out["x"]) == TEN and (out["x"] == TEN) != bool(shuffled)


def test_a_shuffle_depends_on_the_seed_alone(tmp_path, device, monkeypatch):
    job, count = Job(tmp_path, device), 3000
    table = pa.table(
        {
            "i": range(count),
            "text": [str(10 * i) for i in range(count)],
            "list": [[i] * (i % 3) for i in range(count)],
            "nested": [[[i]] for i in range(count)],
        }
    )
    workflow = "nodes: {k: {columns: [i], ops: [Categorify]}, rest: {exclude: [i]}}\noutput: [k, rest]"
    first = job.run(workflow, table, flags=["--shuffle", "--device", "cpu"])
    order = [i - 3 for i in first["i"]]
    assert sorted(order) == list(range(count))
    assert first.table.drop_columns("i").to_pylist() == table.take(order).drop_columns("i").to_pylist()
    assert first.schema == job.run(workflow, table).schema
    assert first.table != job.run(workflow, table, flags=["--shuffle", "--seed", 1]).table
    assert (
        first.table
        == job.run(
            workflow, table[:7], table[7:], flags=["--shuffle", "--workers", 5, "--batch-rows", 99, "--files", 7]
        ).table
    )
    monkeypatch.setattr(shuffle, "MOST_SHARDS_AT_ONCE", 3)  # so that buckets are split again, and again
    with memory_for(keys=300):
        assert first.table == job.run(workflow, table, flags=["--shuffle"]).table


def test_shuffling_no_rows(job):
    assert job.run(COPY, pa.array([], pa.int8()), flags=["--shuffle"])["x"] == []


@given(st.integers(1, 5000), st.integers(0, 2**70))
def test_new_places_are_a_permutation(rows, seed):
    assert np.array_equal(np.sort(shuffle.new_places(np.arange(rows), rows, seed)), np.arange(rows))


def chi_square(table):
    expected = table.mean()
    return ((table - expected) ** 2 / expected).sum()


def test_a_shuffle_is_even():
    """With 361 or 399 degrees of freedom, chance passes 520 once in 20,000 times."""
    rows = 200_000
    places = shuffle.new_places(np.arange(rows), rows, 0)
    for a, b in [(np.arange(rows), places), (places[:-1], places[1:]), (places[:-512], places[512:])]:
        assert chi_square(np.histogram2d(a, b, 20)[0]) < 520
    by_seed = np.array([shuffle.new_places(np.arange(20), 20, seed) for seed in range(1000)])
    assert chi_square(np.array([np.bincount(column, minlength=20) for column in by_seed.T])) < 520


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip"])
def test_row_groups_and_codec(one_job, codec):
    values = [i % 7 for i in range(25_000)]
    out = one_job.run(
        one_node("HashBucket: {num_buckets: 9}"),
        values,
        flags=["--row-group-rows", 7001, "--codec", codec, "--batch-rows", 3000, "--files", 1],
    )
    footer = pq.read_metadata(out.files[0])
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    assert [group.num_rows for group in groups] == [7001, 7001, 7001, 3997]
    assert {group.column(0).compression for group in groups} == {"UNCOMPRESSED" if codec == "none" else codec.upper()}


@pytest.mark.parametrize("shuffled", [[], ["--shuffle"]])
def test_partition_by(job, shuffled):
    data = {"day": [1, 2, 1, None, 1], "_kind": ["a/b", "..", "a/b", "c", "é =%"], "x": [5, 6, 7, 8, 9]}
    folder = job.command("run", job.text(COPY), [data], ["--partition-by", "day,_kind", *shuffled])
    assert sorted(path.name for path in folder.glob("day=*")) == ["day=1", "day=2", "day=__HIVE_DEFAULT_PARTITION__"]
    assert job.run(one_node("", "[day, _kind, x]"), folder).table.sort_by("x").to_pydict() == data
    assert sorted(pq.read_table(folder)["_kind"].to_pylist()) == sorted(data["_kind"])
    by_duckdb = duckdb.sql(f"select day, x from read_parquet('{folder}/day=*/*/*.parquet') order by x").fetchall()
    assert by_duckdb == list(zip(data["day"], data["x"], strict=True))
    schema = json.loads((folder / "_schema.json").read_text())
    assert ([column["name"] for column in schema["columns"]], schema["partition_by"]) == (["x"], ["day", "_kind"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--partition-by", "dy"], 'no column "dy"; did you mean "day"'),
        (["--partition-by", "f"], "takes integers, strings and dates"),
        (["--partition-by", "day", "--files", 2], "excludes --files"),
        (["--partition-by", "day"], "more than the limit of 10,000 folders"),
        (["--files", 0], "not a count"),
        (["--memory-limit", "lots"], "not a size"),
    ],
)
def test_bad_flags(one_job, flags, message):
    with pytest.raises(Refused, match=message):
        one_job.run(COPY, {"day": range(10_001), "f": [0.5] * 10_001}, flags=flags)


@pytest.mark.parametrize("flags", [[], ["--partition-by", "day"]])
def test_readers_that_search_the_folder_find_only_its_rows(one_job, flags):
    import dask.dataframe as dd
    import duckdb

    workflow = one_job.text(
        "nodes: {k: {columns: [k], ops: [Categorify]}, d: {columns: [day]}}\noutput: [k, d]", ".yaml"
    )
    out = one_job.command("run", workflow, [{"k": [7, 7, 8], "day": [1, 1, 2]}], flags)
    assert dd.read_parquet(out)["k"].compute().tolist() == [3, 3, 4]
    assert duckdb.sql(f"select sum(k) from '{out}/**/*.parquet'").fetchall() == [(10,)]


def test_the_first_files_values_do_not_decide_the_encoding_of_the_rest(cpu):
    constant, distinct = [0.0] * 70_000, [i / 7 for i in range(70_000)]
    out = cpu.run(one_node(), constant, distinct, flags=["--workers", 1])
    assert out["x"] == constant + distinct
    assert [pq.read_metadata(file).row_group(0).column(0).has_dictionary_page for file in out.files] == [True, False]
