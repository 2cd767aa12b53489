"""Folders laid out as NVTabular 23.08 saves them. tests/consumers imports from the real one."""

import pickle

import pandas as pd
import pytest
from helpers import Output, Refused, etl, one_node


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was loaded",)


def saved(job, **vocabularies):
    (folder := job.path() / "categories").mkdir(parents=True)
    (folder.parent / "workflow.pkl").write_bytes(pickle.dumps(Trap()))
    for name, (first, columns) in vocabularies.items():
        frame = pd.DataFrame(columns if isinstance(columns, dict) else {name: columns, f"{name}_size": 2})
        frame.set_axis(pd.RangeIndex(first, first + len(frame))).to_parquet(folder / f"unique.{name}.parquet")
    return folder.parent


def imported(job, folder, *arguments):
    etl("import", "nvtabular", folder, *arguments, "-o", fitted := job.path(), *job.flags)
    return fitted


def test_ids_stay_for_keys_lists_combinations_and_floats_that_were_integers(job):
    combo = {"s": ["z", "a"], "n": [7.0, None], "s_n_size": [2, 1]}
    fitted = imported(job, saved(job, s=(3, ["z", "007", "a"]), n=(3, [9.0, 7.0]), tags=(3, [5, 4]), s_n=(3, combo)))
    out = job.transform(fitted, {"s": ["a", "z", None, "new"], "n": [None, 7, 9, 1], "tags": [[4, 5], [], [6], [None]]})
    assert out.data == {"n": [1, 4, 3, 2], "s": [5, 3, 1, 2], "s_n": [4, 3, 2, 2], "tags": [[4, 3], [], [2], [1]]}
    assert out.sizes == [5, 6, 5, 5]
    assert job.transform(fitted, job.text("s,n,tags\n007,7,4\n"))["s"] == [4]
    assert Output(job.command("decode", fitted, [out.folder]))["s"] == ["a", "z", None, None]


def test_buckets_and_single_tables_keep_their_known_ids(one_job):
    fitted = imported(one_job, saved(one_job, a=(3, [1, 2]), b=(5, [1]), c=(12, [1])))
    out = one_job.transform(fitted, {name: [1, *range(50, 99)] for name in "abc"})
    assert [(out[name][0], set(out[name][1:])) for name in "abc"] == [(3, {2}), (5, {2}), (12, set(range(2, 12)))]


def test_a_workflow_takes_joint_groups_and_fits_the_rest(job):
    workflow = "nodes: {k: {columns: [[a, b], c], ops: [FillMissing, Categorify]}, x: {columns: [x], ops: [NormalizeMinMax]}}\noutput: [k, x]"
    data = job.file({"a": [5, 5, None], "b": [5, 6, 8], "c": [1, 2, 2], "x": [2, 4, 6]})
    fitted = imported(job, saved(job, a_b=(3, [6.0, 0.0, 5.0])), data, "--workflow", job.text(workflow, ".yaml"))
    assert job.transform(fitted, data).data == {"a": [5, 5, 4], "b": [5, 3, 2], "c": [4, 3, 3], "x": [0, 0.5, 1]}


def test_a_vocabulary_in_parts(one_job):
    (parts := one_job.path() / "unique.x.parquet").mkdir(parents=True)
    for part in range(11):
        pd.DataFrame({"x": [-part], "x_size": [1]}, index=pd.Index([3 + part])).to_parquet(
            parts / f"part.{part}.parquet"
        )
    fitted = imported(one_job, parts.parent)
    assert one_job.transform(fitted, [-10, -2])["x"] == [13, 5]
    assert "No drift" in etl("check", fitted, one_job.file([-1, -2])).stdout
    (parts / "part.4.parquet").unlink()
    with pytest.raises(Refused, match="lacks a part"):
        imported(one_job, parts.parent)


@pytest.mark.parametrize(
    ("vocabulary", "ops", "message"),
    [
        ({}, None, "has no categories"),
        ({"x": (0, [None, "a"])}, None, "before 23.06"),
        ({"x": (3, {"x": ["a", "a"]})}, None, "has a key twice"),
        ({"x": (3, ["a"])}, "Categorify", "has string keys, but the workflow gives it int64"),
        ({"x": (3, [1.5])}, "Categorify", "keys that int64 cannot hold"),
        ({"y": (3, [1])}, "Categorify", "no vocabulary to take over, and these are unused: y"),
        ({"x": (3, [1])}, "Categorify: {num_buckets: 4}", "more num_buckets"),
        ({"x": (3, [1])}, "Categorify: {single_table: true}", "leave that setting out"),
    ],
)
def test_what_would_change_an_id_is_refused(one_job, vocabulary, ops, message):
    arguments = [one_job.file([1]), "--workflow", one_job.text(one_node(ops), ".yaml")] if ops else []
    with pytest.raises(Refused, match=message):
        imported(one_job, saved(one_job, **vocabulary), *arguments)
