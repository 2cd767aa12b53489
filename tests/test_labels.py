"""NextItem and NegativeSample."""

from collections import Counter

import numpy as np
import pytest
from helpers import Job, Refused, memory_for, one_node

from etlcli import Workflow

CLICKS = {"session": [1, 1, 2, 1, 2], "time": [1, 3, 1, 2, 2], "item": list("abaca"), "price": [1.0, 2, 3, 4, 5]}
SESSIONS = """
nodes:
  item: {columns: [item], ops: [Categorify], tags: [item_id]}
  rest: {exclude: [item]}
  grouped:
    from: [item, rest]
    ops: [Groupby: {groupby_cols: session, sort_cols: time, aggs: {item: [list, count, first, last], price: list}}]
  held: {from: [grouped], columns: [session, item_list, price_list, item_first, %s], ops: [NextItem]}
output: [held]
"""
TOWERS = """
tables: {items: %s}
nodes:
  sampled: {ops: [NegativeSample: {user: user, item: item, n: 3}]}
  label: {from: [sampled], columns: [label]}
  user: {from: [sampled], columns: [user], ops: [Categorify]}
  item: {from: [sampled], columns: [item], ops: [JoinExternal: {df_ext: items, on: item}]}
output: [user, item, label]
"""


def test_the_last_item_is_the_label_offline_and_stays_when_serving(job):
    output = job.run(SESSIONS % "", CLICKS)
    assert output.data == {
        "session": [1, 2],
        "item_list": [[3, 5], [3]],
        "price_list": [[1, 4], [3]],
        "item_first": [3, 3],
        "next_item": [4, 3],
    }
    assert output.columns["next_item"]["cardinality"] == 6
    assert output.schema["slots"] == ["item_list", "item_first"]
    fitted = job.fit(SESSIONS % "", CLICKS)
    served = job.transform(fitted, CLICKS, flags=["--as", "serve"])
    assert served["item_list"] == [[3, 5, 4], [3, 3]]
    assert "next_item" not in served.data
    rows = [dict(zip(CLICKS, row, strict=True)) for row in zip(*CLICKS.values(), strict=True)]
    assert Workflow.load(fitted).transform_rows(rows) == served.table.to_pylist()


@pytest.mark.parametrize("column", ["item_last", "item_count"])
def test_outputs_that_show_the_held_out_event_are_refused(one_job, column):
    with pytest.raises(
        Refused, match=f'NextItem holds out the last event, but the output "{column}" would still show it'
    ):
        one_job.run(SESSIONS % column, CLICKS)


def test_padding_is_never_a_label(one_job):
    with pytest.raises(Refused, match="put it before ListSlice"):
        one_job.run(one_node("ListSlice: {start: 3, pad: true}, NextItem"), [[1]])


def interactions(rows=90, users=12, items=40, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "user": rng.integers(0, users, rows).tolist(),
        "item": [f"item number {i}" for i in (items * rng.random(rows) ** 2).astype(int)],
    }


def pairs(data, label=None):
    labels = data.get("label", [None] * len(data["user"]))
    return [(user, item) for user, item, own in zip(data["user"], data["item"], labels, strict=True) if own == label]


@pytest.mark.parametrize("strategy", ["uniform", "popularity"])
def test_negatives_are_never_items_that_the_user_had(job, strategy):
    train, valid = interactions(), interactions(30, 14, 50, seed=1)
    workflow = one_node(f"NegativeSample: {{user: user, item: item, n: 4, strategy: {strategy}}}")
    output = job.run(workflow, train).data
    assert pairs(output, 1) == pairs(train)
    assert output["label"] == [1, 0, 0, 0, 0] * 90
    assert output["user"] == np.repeat(train["user"], 5).tolist()
    assert not set(pairs(output, 0)) & set(pairs(train))
    later = job.transform(job.fit(workflow, train), valid).data
    assert not set(pairs(later, 0)) & {*pairs(train), *pairs(valid)}
    assert {item for _, item in pairs(later, 0)} <= set(train["item"])


def test_draws_depend_on_the_seed_and_position_alone(tmp_path, device, other_device):
    data, workflow = (
        interactions(),
        one_node("NegativeSample: {user: user, item: item, n: 2, strategy: popularity, seed: %d}"),
    )
    job = Job(tmp_path, device)
    first, second = (
        job.file({name: values[part] for name, values in data.items()}) for part in (slice(50), slice(50, None))
    )
    expected = job.run(workflow % 1, data)["item"]
    assert job.run(workflow % 2, data)["item"] != expected
    fitted, job.flags = job.fit(workflow % 1, first, second), ["--device", other_device, "--batch-rows", 7]
    with memory_for(keys=5):
        assert job.transform(fitted, second)["item"] == expected[150:]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [("", [1, 1, 1]), (", strategy: popularity", [1, 4, 9]), (", strategy: popularity, power: 0.5", [1, 2, 3])],
)
def test_draws_follow_the_strategy(one_job, settings, weights):
    items = ["own"] * 5 + ["a"] + ["b"] * 4 + ["c"] * 9
    data = {"user": [0] * 5 + list(range(1, 15)), "item": items}
    output = one_job.run(one_node(f"NegativeSample: {{user: user, item: item, n: 4000{settings}}}"), data).data
    drawn = Counter(item for user, item in pairs(output, 0) if user == 0)
    assert [drawn[item] / 20_000 for item in "abc"] == pytest.approx(
        [weight / sum(weights) for weight in weights], abs=0.015
    )


def test_the_id_of_missing_items_is_never_drawn(one_job):
    workflow = one_node("Categorify, NegativeSample: {user: user, item: item, n: 20}")
    output = one_job.run(workflow, {"user": [1, 2, 3], "item": ["a", "b", None]})
    assert {item for _, item in pairs(output.data, 0)} == {3, 4}


def test_labels_and_other_targets_of_negatives(job):
    workflow = """
nodes:
  rating: {columns: [rating], tags: [target]}
  rest: {exclude: [rating]}
  n: {from: [rest, rating], ops: [NegativeSample: {user: user, item: item, label: liked}]}
output: [n]"""
    output = job.run(workflow, {"user": [1, None], "item": [7, 8], "liked": [True, False], "rating": [5.0, 2.0]})
    assert output.data == {
        "user": [1, 1, None, None],
        "item": [7, 8, 8, 7],
        "liked": [True, False, False, False],
        "rating": [5, None, 2, None],
    }


def test_negatives_get_their_own_features_and_a_catalogue_gets_no_negatives(job):
    data = interactions()
    catalogue = {"item": sorted(set(data["item"]))}
    catalogue["length"] = [int(item.split()[-1]) for item in catalogue["item"]]
    workflow = TOWERS % job.file(catalogue)
    output = job.run(workflow, data)
    assert output["length"] == [int(item.split()[-1]) for item in output["item"]]
    assert len(output.table) == 360
    assert (
        job.transform(job.fit(workflow, data), {"item": catalogue["item"]}, flags=["--only", "item"]).data == catalogue
    )


def test_windows_and_groups_keep_the_order_of_repeated_rows(job):
    ops = "NegativeSample: {user: user, item: item, n: 3}"
    sampled = job.run(one_node(ops), interactions(20))
    grouped = job.run(one_node(f"{ops}, Groupby: {{groupby_cols: item, aggs: {{user: list}}}}"), interactions(20))
    assert grouped["item"] == list(dict.fromkeys(sampled["item"]))
    assert grouped["user_list"][0] == [
        user for user, item in zip(sampled["user"], sampled["item"], strict=True) if item == grouped["item"][0]
    ]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ("JoinExternal: {df_ext: t, on: item}, NegativeSample: {user: user, item: item}", 'the real item\'s "v"'),
        ("NegativeSample: {user: user, item: item}, Window: {by: user, order: item}", "put it before NegativeSample"),
        (
            "NegativeSample: {user: user, item: item}",
            "row 1: NegativeSample has no item left for this row's user, who had all 2",
        ),
    ],
)
def test_mistakes_are_named(one_job, ops, message):
    with pytest.raises(Refused, match=message):
        one_job.run(one_node(ops, None, {"t": one_job.file({"item": [1], "v": [1]})}), {"user": [1, 1], "item": [1, 2]})
