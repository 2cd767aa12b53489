import json
from collections import Counter
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Job, Output, Refused, etl, memory_for, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli import Workflow, ops
from etlcli.loader import Loader


def updated(job, fitted, *inputs, flags=()):
    return job.command("update", fitted, inputs, flags)


def by_hand(days, threshold, capacity):
    ids, counts = {}, Counter()
    for day in days:
        counts.update(key for key in day if key is not None)
        for key in sorted(
            (key for key in counts if key not in ids and counts[key] >= threshold), key=lambda key: (-counts[key], key)
        ):
            if not capacity or len(ids) + 3 < capacity:
                ids[key] = len(ids) + 3
    return ids, counts


@given(
    days=st.lists(st.lists(st.none() | st.integers(0, 25), max_size=30), min_size=2, max_size=4),
    threshold=st.integers(0, 3),
    capacity=st.sampled_from([0, 3, 9]),
    as_text=st.booleans(),
    is_short_of_memory=st.booleans(),
)
def test_ids_and_counts_follow_the_days(
    tmp_path_factory, device, days, threshold, capacity, as_text, is_short_of_memory
):
    job, dtype = Job(tmp_path_factory.mktemp("days"), device), pa.string() if as_text else pa.int64()
    days = [[f"key number {x}"[-3 * (x % 2) :] if as_text and x is not None else x for x in day] for day in days]
    tables = [
        pa.table({"x": pa.array(day, dtype), "day": pa.array([i] * len(day), "int8")}) for i, day in enumerate(days)
    ]
    with memory_for(keys=2) if is_short_of_memory else nullcontext():
        fitted = job.fit(
            one_node(f"Categorify: {{freq_threshold: {threshold}, capacity: {capacity}}}", "[x]"), tables[0]
        )
        for table in tables[1:]:
            fitted = updated(job, fitted, table)
    ids, counts = by_hand(days, threshold, capacity)
    assert pq.read_table(fitted / "vocabularies/000-x.pqt").to_pylist() == [
        {"id": i, "value": key, "count": counts[key]} for key, i in ids.items()
    ]
    out = job.transform(fitted, pa.concat_tables(tables))
    assert out["x"] == [1 if key is None else ids.get(key, 2) for day in days for key in day] and out.sizes == [
        capacity or len(ids) + 3
    ]
    [vocabulary] = json.loads((fitted / "manifest.json").read_text())["statistics"].values()
    assert (vocabulary["missing_count"], vocabulary["rare_count"]) == (out["x"].count(1), out["x"].count(2))


WORKFLOW = """
nodes:
  ids: {columns: [[a, b]], ops: [Categorify]}
  dense: {columns: [x], ops: [NormalizeMinMax]}
  counts: {columns: [a], ops: [CountEncode]}
output: [ids, dense, counts]
"""
MONDAY, TUESDAY = (
    {"a": pa.array([1, 1], "int32"), "b": [[2], []], "x": [0, 10]},
    {"a": [2**40, 2], "b": [[2**40], [1]], "x": [10, 30]},
)


def test_other_statistics_stay_unless_they_are_named(job):
    monday = job.fit(WORKFLOW, MONDAY)
    frozen, refitted = (
        job.transform(updated(job, monday, TUESDAY, flags=flags), TUESDAY)
        for flags in ([], ["--refit", "dense,counts"])
    )
    assert frozen.data == {"a": [5, 4], "b": [[5], [3]], "x": [1, 3], "CE_a": [0, 0]}
    assert refitted.data == frozen.data | {"x": [0, 1], "CE_a": [1, 1]}
    assert frozen.schema["workflow_id"] != refitted.schema["workflow_id"]


def test_the_report_the_delta_and_earlier_outputs(one_job):
    monday = one_job.run(one_node("Categorify: {capacity: {b: 5}}"), {"a": [1], "b": [1]})
    result = etl("update", monday.folder, one_job.file({"a": [7, 8], "b": [7, 8]}), "-o", tuesday := one_job.path())
    assert [line.split() for line in result.stdout.splitlines() if line[:1] in ("a", "b")] == [
        ["a", "4", "2", "6", "6"],
        ["b", "4", "1", "5", "5"],
    ]
    assert "b is full" in result.stderr and "shifts HugeCTR's offsets" in result.stderr
    assert pq.read_table(tuesday / "delta/vocabularies/000-a.pqt").to_pydict() == {
        "id": [4, 5],
        "value": [7, 8],
        "count": [1, 1],
    }
    assert Output(one_job.command("decode", tuesday, [monday.folder])).data == {"a": [1], "b": [1]}
    later = one_job.transform(tuesday, {"a": [8], "b": [8]})
    loader = Loader([monday.folder, later.folder], 2)
    assert next(iter(loader))[0]["a"].tolist() == [3, 5] and loader.schema.slot_size_array == [6, 5]
    with pytest.raises(Refused, match="has the ids of the workflow"):
        one_job.command("decode", monday.folder, [later.folder])


def test_rows_are_never_counted_twice(one_job):
    first, second, empty = one_job.file([1]), one_job.file([2]), one_job.file(pa.table({"x": pa.array([], "int64")}))
    tuesday = updated(one_job, monday := one_job.fit(one_node("Categorify"), first, empty), second, empty)
    for fitted, inputs in [(monday, [[1]]), (tuesday, [[3], first]), (tuesday, [second]), (monday, [second, [2]])]:
        with pytest.raises(Refused, match="would be counted twice"):
            updated(one_job, fitted, *inputs)


def test_a_single_table_grows_only_within_capacities(one_job):
    data, new = {"a": [1], "b": [1]}, {"a": [2, 1], "b": [2, 1]}
    with pytest.raises(Refused, match=r'"a" is in a single_table, so it needs a capacity'):
        updated(one_job, one_job.fit(one_node("Categorify: {single_table: true}"), data), new)
    fitted = updated(one_job, one_job.fit(one_node("Categorify: {single_table: true, capacity: {a: 10}}"), data), new)
    assert one_job.transform(fitted, new).data == {"a": [4, 3], "b": [14, 13]}


def test_a_new_side_table_brings_its_keys(one_job):
    workflow = one_node(
        "JoinExternal: {df_ext: t, on: x}, Categorify", tables={"t": one_job.file({"x": [1], "kind": ["old"]})}
    )
    newer = one_job.file({"x": [1, 2], "kind": ["old", "new"]})
    monday = one_job.fit(workflow, [1])
    assert one_job.transform(updated(one_job, monday, [2]), [2])["kind"] == [1]
    assert one_job.transform(updated(one_job, monday, [2], flags=["--table", f"t={newer}"]), [2, 1])["kind"] == [4, 3]


def test_a_refitted_target_encoding_still_leaks_nothing(one_job):
    workflow = "nodes: {k: {columns: [k], ops: [TargetEncoding: {target: y, p_smooth: 1}]}}\noutput: [k]"
    monday, tuesday = ({"k": list(range(start, start + 200)), "y": [i % 2 for i in range(200)]} for start in (0, 500))
    fitted = updated(one_job, one_job.fit(workflow, monday), tuesday, flags=["--refit", "k"])
    assert set(one_job.transform(fitted, tuesday)["TE_k_y"]) == {0.5}
    assert set(one_job.transform(fitted, tuesday, flags=["--as", "eval"])["TE_k_y"]) == {0.25, 0.75}


@pytest.mark.parametrize(
    ("ops", "flags", "new", "message"),
    [
        ("Normalize", [], [5], "no vocabulary to go on with"),
        ("Categorify", ["--refit", "n"], [5], "learns nothing from the rows but ids"),
        ("Categorify", ["--refit", "m"], [5], 'no node "m"'),
        ("Categorify", [], ["a"], "but it was int64 in the fit"),
        ("Categorify", [], {"y": [1]}, 'has no column "x"'),
        ("Categorify: {dtype: int8}", [], list(range(200)), "too many for int8"),
    ],
)
def test_mistakes(one_job, ops, flags, new, message):
    with pytest.raises(Refused, match=message):
        updated(one_job, one_job.fit(one_node(ops), [1, 2]), new, flags=flags)


def test_an_altered_vocabulary_is_not_carried_on(one_job):
    fitted = one_job.fit(one_node("Categorify"), [1, 2])
    pq.write_table(pa.table({"value": [2, 1], "count": [1, 1]}), fitted / "vocabularies/000-x.pqt")
    with pytest.raises(Refused, match="was changed"):
        updated(one_job, fitted, [3])


def test_from_python(tmp_path):
    monday = Workflow(["x"] >> ops.Categorify(freq_threshold=2)).fit(pa.table({"x": ["a", "a", "b"]}))
    monday.save(tmp_path / "monday")
    tuesday = Workflow.load(tmp_path / "monday").update(pa.table({"x": ["b", "c"]}))
    assert [x.transform_rows([{"x": "b"}]) for x in (monday, tuesday)] == [[{"x": 2}], [{"x": 4}]]
