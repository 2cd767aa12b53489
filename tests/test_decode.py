import datetime

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Output, Refused, one_node

from etlcli import EtlError, Workflow, ops

CATEGORIFY = one_node("Categorify")
KEYS = {
    "text": ["b", "a long key, é", None, "", "b"],
    "bytes": [b"\0", b"\0\xff", None, b"\xff\0", b"\1"],
    "id": pa.array([2**64 - 1, 0, None, 5, 2**63], pa.uint64()),
    "small": pa.array([-128, 0, None, 127, -1], pa.int8()),
    "large": [-(2**63), 256, None, -256, 2**63 - 1],
    "number": pa.array([0.1, -2.5, None, 0.0, 1e30], pa.float32()),
    "flag": [True, False, None, True, None],
    "day": [datetime.date(1960, 1, 1), None, None, datetime.date(2024, 2, 29), None],
}


def there_and_back(job, workflow, data):
    fitted = job.fit(workflow, data)
    return decoded(job, fitted, job.transform(fitted, data).folder)


def decoded(job, fitted, *inputs, flags=()):
    return Output(job.command("decode", fitted, inputs or [fitted], flags))


@pytest.mark.parametrize("settings", ["", "single_table: true", "num_buckets: 1, dtype: int8"])
def test_every_kind_of_key_comes_back(job, settings):
    table = pa.table(KEYS | {"list": [["p", None], [], ["q"], ["q", "p"], []]})
    assert there_and_back(job, one_node(f"Categorify: {{{settings}}}"), table).table.equals(table)


def test_a_combination_becomes_its_members(job):
    out = there_and_back(job, one_node("Categorify: {encode_type: combo}, Rename: {name: all}", [list(KEYS)]), KEYS)
    assert out.table.equals(pa.table({f"all.{name}": x for name, x in KEYS.items()}))


def test_reserved_ids_become_missing_and_other_columns_are_copied(job):
    fitted = job.fit(one_node("Categorify: {num_buckets: 2}"), ["b", "a", "b"])
    given = {"x": [0, 1, 2, 3, 4, 5], "top": [[5, 4, 0]] * 5 + [None], "score": [0.5] * 6}
    assert decoded(job, fitted, given, flags=["--column", "top=x"]).data == {
        "x": [None, None, None, None, "b", "a"],
        "top": [["a", "b", None]] * 5 + [None],
        "score": [0.5] * 6,
    }


def test_sessions_and_a_supplied_vocabulary(job):
    ops = "Categorify: {vocabs: {item: t}}, Groupby: {groupby_cols: [s], aggs: {item: [list, count]}}"
    workflow = one_node(ops, tables={"t": job.file({"item": ["z", "y", "x"]})})
    out = there_and_back(job, workflow, {"s": [8, 9, 8], "item": ["x", "y", "z"]})
    assert out.data == {"s": [8, 9], "item_list": [["x", "z"], ["y"]], "item_count": [2, 1]}


def test_ids_that_are_not_this_workflows_are_refused(one_job):
    ours, theirs = one_job.run(CATEGORIFY, ["a", "b"]).folder, one_job.run(CATEGORIFY, ["c", "d"]).folder
    cases = {
        "has the ids of the workflow": theirs,
        'row 2: the column "x" holds 5, but "x" has ids from 0 to 4': [4, 5],
        "holds -1": [-1],
        "cannot hold 3.5": [3.5],
        "is it decoded already": decoded(one_job, ours).folder,
        "has no column that the workflow gives ids": {"y": [3]},
    }
    for message, given in cases.items():
        with pytest.raises(Refused, match=message):
            decoded(one_job, ours, given)
    [file] = (ours / "_workflow/vocabularies").iterdir()
    pq.write_table(pq.read_table(file).take([1, 0]), file)
    with pytest.raises(Refused, match="is not the file that was fitted"):
        decoded(one_job, ours)
    with pytest.raises(EtlError, match="is not the file that was fitted"):
        Workflow.load(ours).decode(pa.table({"x": [3]}))


def test_from_python(one_job, device):
    fitted = Workflow(["x"] >> ops.Categorify()).fit(pa.table({"x": ["b", "a", "b"]}))
    ids, values, how = (
        {"x": [4, 3], "top": [[3], [4, 3]]},
        {"x": ["a", "b"], "top": [["b"], ["a", "b"]]},
        {"columns": {"top": "x"}, "device": device},
    )
    assert fitted.decode(pa.table(ids), **how).to_pydict() == values

    assert fitted.decode(one_job.file(ids), **how).to_arrow().to_pydict() == values
    frame = pd.DataFrame({"x": [4, 3]}, index=[7, 8])
    assert fitted.decode(frame, device=device)["x"].to_dict() == {7: "a", 8: "b"}
    assert fitted.decode(dd.from_pandas(frame, 2), device=device).compute()["x"].to_dict() == {7: "a", 8: "b"}
    if device == "cpu":
        import polars

        assert fitted.decode(polars.DataFrame(ids).lazy(), **how).collect().to_dict(as_series=False) == values
