"""Groupby and JoinGroupby."""

import json

import oracle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from events import events
from helpers import Job, Refused, close, etl, memory_for, one_node

SESSIONS = """
nodes:
  item: {columns: [item_id], ops: [Categorify], tags: [item, id]}
  keys: {columns: [session_id, time]}
  sessions:
    from: [keys, item]
    ops:
      - Groupby: {groupby_cols: [session_id], sort_cols: [time], aggs: {item_id: [list, count]}}
      - Filter: {where: "item_id_count > 1", when: [train, eval]}
  recent: {from: [sessions], columns: [item_id_list], ops: [ListSlice: {start: -3, pad: true}]}
  rest: {from: [sessions], ops: [Rename: {postfix: _all}]}
output: [recent, rest]
"""
FOLDING = ["first", "last", "count", "sum", "mean", "std", "var", "min", "max"]


def groupby(**settings):
    return one_node(f"Groupby: {json.dumps(settings)}")


@pytest.mark.parametrize("more", [[], ["list", "nunique", "median"]], ids=["in parts", "whole"])
@pytest.mark.parametrize(
    ("keys", "order", "ascending"),
    [(["user"], [], True), (["shop", "user"], ["time"], True), (["price"], ["item", "time"], False)],
)
def test_aggregates_agree_with_plain_python(job, keys, order, ascending, more):
    aggs = {
        "count": FOLDING + more,
        "price": FOLDING + more,
        "item": ["first", "last", "min", "max", "count", *more[:2]],
    }
    table = events()
    output = job.run(
        groupby(groupby_cols=keys, sort_cols=order or None, aggs=aggs, ascending=ascending), table[:25], table[25:]
    )
    groups = oracle.groups(table.to_pylist(), keys)
    expected = {name: [key[i] for key in groups] for i, name in enumerate(keys)}
    for name, kinds in aggs.items():
        for kind in kinds:
            ordered = (oracle.in_order(rows, order, ascending) for rows in groups.values())
            expected[f"{name}_{kind}"] = [oracle.aggregate(kind, [row[name] for row in rows]) for rows in ordered]
    assert close(output.data, expected, 1e-9)


def test_groups_span_files(job):
    first, second = (
        {"user": ["u", "v"], "time": [3, 1], "item": ["c", "x"]},
        {"user": ["u"], "time": [1], "item": ["a"]},
    )
    output = job.run(groupby(groupby_cols="user", sort_cols="time", aggs={"item": ["list", "last"]}), first, second)
    assert output.data == {"user": ["u", "v"], "item_list": [["a", "c"], ["x"]], "item_last": ["c", "x"]}
    tied = [{"user": ["u"], "time": [1], "item": [item]} for item in "ba"]
    assert job.run(groupby(groupby_cols="user", sort_cols="time"), *tied)["item_list"] == [["b", "a"]]
    assert job.run(groupby(groupby_cols="k", aggs="mean"), {"k": [0, 0], "x": [1, 3]}, {"k": [0], "x": [8]})[
        "x_mean"
    ] == [4]
    assert job.run(groupby(groupby_cols="k", aggs="nunique"), *[{"k": [0], "x": ["a"]}] * 2)["x_nunique"] == [1]


def test_ids_keep_their_size_in_lists_and_counts_have_none(job):
    data = {"session_id": [1, 2, 1, 1, 3, 3, 1], "time": [4, 1, 2, 3, 1, 2, 1], "item_id": list("abcbaad")}
    output = job.run(SESSIONS, data)
    assert output["item_id_list"] == [[5, 4, 3], [3, 3, 0]]
    assert output["item_id_list_all"] == [[6, 5, 4, 3], [3, 3]]
    assert (output.schema["slots"], output.sizes) == (["item_id_list", "item_id_list_all"], [7, 7])
    assert output.columns["item_id_list"]["value_count"] == {"min": 3, "max": 3}
    assert output.columns["item_id_list_all"]["value_count"] == {"min": 2, "max": 4}
    assert "cardinality" not in output.columns["item_id_count_all"]
    assert output.columns["item_id_count_all"]["tags"] == ["item", "continuous"]


def test_fitted_ops_and_more_groups_follow_a_groupby(job):
    ops = "Groupby: {groupby_cols: [user, shop], aggs: {item: count}}, Groupby: {groupby_cols: user, aggs: {item_count: max}}, Categorify"
    inner = oracle.groups(events().to_pylist(), ["user", "shop"])
    counts = [{"user": key[0], "n": len(oracle.present(row["item"] for row in rows))} for key, rows in inner.items()]
    most = [max(row["n"] for row in rows) for rows in oracle.groups(counts, ["user"]).values()]
    assert job.run(one_node(ops), events())["item_count_max"] == oracle.categorify(most, oracle.vocabulary(most))


def test_rows_without_a_key_are_counted_for_the_user(one_job):
    workflow, data = one_job.text(groupby(groupby_cols="x"), ".yaml"), one_job.file([1, None, None])
    assert (
        "yaml:3: Groupby left out 2 rows in which x is missing"
        in etl("run", workflow, data, "-o", one_job.path()).stderr
    )


def test_sums_are_exact_and_never_wrap(job):
    assert job.run(groupby(groupby_cols="k", aggs="sum"), {"k": [0, 0], "x": [2**60, 1]})["x_sum"] == [2**60 + 1]
    with pytest.raises(Refused, match=r'row \d: Groupby finds that the sum of "x" is too large'):
        job.run(groupby(groupby_cols="k", aggs="sum"), {"k": [1, 0, 0], "x": [1, 2**62, 2**62]})


def test_the_spread_of_timestamps_does_not_cancel(job):
    data = {"k": [0] * 5 + [1] * 3, "x": [1.7e9 + i for i in range(5)] + [0.1] * 3}
    assert close(job.run(groupby(groupby_cols="k", aggs="var"), data)["x_var"], [2.5, 0.0], 1e-9)


def test_one_group_may_exceed_memory_unless_it_must_be_whole(tmp_path, device):
    data, job = {"k": pa.repeat(1, 400_000), "x": pa.repeat(2, 400_000)}, Job(tmp_path, device, ["--workers", 1])
    with memory_for(keys=10_000, most_bytes=1):
        assert job.run(groupby(groupby_cols="k", aggs=["sum", "last"]), data).data == {
            "k": [1],
            "x_sum": [800_000],
            "x_last": [2],
        }
        with pytest.raises(Refused, match=r"yaml:3: Groupby needs \d+ MB for the 400,000 rows of one key"):
            job.run(groupby(groupby_cols="k"), data)


@pytest.mark.parametrize(
    "flags",
    [["--files", 3], ["--files", "per-input"], ["--shuffle"], ["--row-group-rows", 1], ["--partition-by", "odd"]],
    ids=str,
)
@pytest.mark.parametrize(
    "ops", ["Filter: {where: 'x % 3 > 0'}", "Filter: {where: 'x % 3 > 0'}, Groupby: {groupby_cols: [x, odd]}"]
)
def test_output_flags_count_the_rows_that_are_left(job, ops, flags):
    files = [{"x": list(rows), "odd": [x % 2 for x in rows]} for rows in (range(9), range(9, 10), range(10, 16))]
    kept = [x for x in range(16) if x % 3]
    if "--partition-by" in flags:
        folder = job.command("run", job.text(one_node(ops), ".yaml"), files, flags)
        found = pq.read_table(folder).sort_by("x").to_pydict()
        assert found == {"x": kept, "odd": [x % 2 for x in kept]}
        return
    output = job.run(one_node(ops), *files, flags=flags)
    if flags == ["--shuffle"]:
        assert output["x"] == job.run(one_node(), {"x": kept}, flags=flags)["x"] != kept
    else:
        assert output["x"] == kept
    sizes = [pq.read_metadata(file).num_rows for file in output.files]
    assert sizes == {3: [4, 3, 3], "per-input": [6, 0, 4]}.get(flags[-1], sizes)


def test_statistics_by_key_agree_with_plain_python(job):
    stats = ["count", "sum", "mean", "std", "var", "min", "max"]
    workflow = one_node(f"JoinGroupby: {{cont_cols: [price, count], stats: {stats}}}", "[user, [user, shop]]")
    output, rows = job.transform(job.fit(workflow, events()), events(seed=1)), events(seed=1).to_pylist()
    for keys in (["user"], ["user", "shop"]):
        groups, prefix = oracle.groups(events().to_pylist(), keys, keep_missing=True), "_".join(keys)
        matches = [groups.get(tuple(row[key] for key in keys)) for row in rows]
        assert output[f"{prefix}_count"] == [group and len(group) for group in matches]
        for name, stat in ((name, stat) for name in ("price", "count") for stat in stats[1:]):
            expected = [group and oracle.aggregate(stat, [row[name] for row in group]) for group in matches]
            assert close(output[f"{prefix}_{name}_{stat}"], expected, 1e-9)
    assert None in output["user_shop_count"]


def test_counts_need_no_other_column(job):
    assert job.transform(job.fit(one_node("JoinGroupby"), ["a", "a", None]), ["a", None, "z"]).data == {
        "x_count": [2, 1, None]
    }


@pytest.mark.parametrize(
    "label", ["{columns: [y], tags: [target]}", "{ops: [Compute: {name: z, expr: y > 0}], tags: [target]}"]
)
def test_statistics_of_a_target_are_refused(one_job, label):
    workflow = f"nodes:\n  label: {label}\n  n: {{columns: [k], ops: [JoinGroupby: {{cont_cols: y, stats: mean}}]}}\noutput: [label, n]"
    with pytest.raises(Refused, match=r'yaml:3: JoinGroupby would leak the target "y".*use TargetEncoding'):
        one_job.run(workflow, {"k": [1], "y": [1]})
