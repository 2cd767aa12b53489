"""TargetEncoding, CountEncode, and the roles that keep labels out of features."""

import json
import shutil

import numpy as np
import oracle
import pytest
from events import events
from helpers import Refused, close, etl, one_node

TRAIN = {"k": list("aabb"), "y": [1, 1, 0, 0]}


def encoding(columns="[k]", **settings):
    return one_node(f"TargetEncoding: {json.dumps({'target': 'y', 'p_smooth': 2} | settings)}", columns)


@pytest.mark.parametrize("kfold", [1, 3, 7])
def test_new_rows_use_the_whole_fit_and_need_no_target(job, kfold):
    output = job.transform(job.fit(encoding(kfold=kfold), TRAIN), {"k": list("abz")})
    assert output.data == {"TE_k_y": [0.75, 0.25, 0.5]}
    assert output.columns["TE_k_y"]["tags"] == ["continuous"]


def test_a_rows_own_label_stays_out(job):
    assert close(job.run(encoding(), {"k": list("aabbc"), "y": [1, 1, 0, 0, 1]})["TE_k_y"][-1], 0.6)


def test_missing_targets_are_not_counted_and_missing_keys_are(job):
    fitted = job.fit(encoding(), {"k": [*"aabba", None, None], "y": [1, 1, 0, 0, None, 1, 0]})
    assert job.transform(fitted, {"k": ["a", "b", None]})["TE_k_y"] == [0.75, 0.25, 0.5]


@pytest.mark.parametrize("settings", [{"kfold": 4}, {"fold_seed": None}, {"fold_by": ["shop", "item"]}], ids=str)
def test_train_rows_leave_out_their_fold(job, settings):
    workflow = encoding(
        "[user, [user, shop]]", target=["click", "count"], drop_folds=False, out_dtype="float64", **settings
    )
    output = job.run(workflow, events()[:20], events()[20:])
    rows = [row | {"fold": fold} for row, fold in zip(events().to_pylist(), output["__fold__"], strict=True)]
    assert set(output["__fold__"]) == set(range(settings.get("kfold", 3)))
    if "fold_seed" in settings:
        assert output["__fold__"] == [i % 3 for i in range(len(rows))]
    if "fold_by" in settings:
        assert all(
            len({x["fold"] for x in group}) == 1 for group in oracle.groups(rows, ["shop", "item"], True).values()
        )
    for keys, target in ((keys, target) for keys in (["user"], ["user", "shop"]) for target in ("click", "count")):
        mean = oracle.aggregate("mean", [row[target] for row in rows])
        others = [
            oracle.present(x[target] for x in rows if all(x[k] == row[k] for k in keys) and x["fold"] != row["fold"])
            for row in rows
        ]
        assert close(
            output[f"TE_{'_'.join(keys)}_{target}"], [(sum(x) + 2 * mean) / (len(x) + 2) for x in others], 1e-9
        )


def test_train_rows_can_use_only_earlier_times(job):
    data = {"k": list("aaaab"), "y": [1, 0, 1, 1, 0], "t": [3, 1, 2, 2, 9]}
    workflow = encoding(time="t", target_mean=0.5, out_col="te")
    assert close(job.run(workflow, data)["te"], [3 / 5, 0.5, 1 / 3, 1 / 3, 0.5])
    assert close(job.transform(job.fit(workflow, data), {"k": ["a"]})["te"], [4 / 6])


@pytest.mark.parametrize("reload", [False, True], ids=["run", "fit and transform"])
def test_a_random_label_cannot_be_told_from_near_unique_keys(one_job, reload):
    rng, rows = np.random.default_rng(0), 40_000
    data = {"k": rng.integers(0, 2 * rows, rows), "y": rng.integers(0, 2, rows)}
    one_job.reload = reload
    honest, leaking = (one_job.run(encoding(kfold=kfold), data)["TE_k_y"] for kfold in (5, 1))
    assert oracle.auc(honest, data["y"].tolist()) == pytest.approx(0.5, abs=0.01)
    assert oracle.auc(leaking, data["y"].tolist()) > 0.9


def test_files_of_the_fit_are_known_by_their_content_and_keep_their_folds(job):
    table, workflow = events(), encoding("[user]", target="click")
    first, second = job.file(table[:20]), job.file(table[20:])
    expected, fitted = job.run(workflow, table)["TE_user_click"], job.fit(workflow, first, second)
    copy = shutil.copy(second, job.path(".parquet"))
    assert job.transform(fitted, copy, first)["TE_user_click"] == expected[20:] + expected[:20]
    assert job.transform(fitted, table, flags=["--as", "train"])["TE_user_click"] == expected
    assert job.transform(fitted, second, flags=["--as", "eval"])["TE_user_click"] != expected[20:]


def test_other_files_with_the_target_need_a_role(one_job):
    train, other = one_job.file(TRAIN), {"k": ["a"], "y": [0]}
    fitted = one_job.fit(encoding(), train)
    with pytest.raises(Refused, match="not known as part of the fit; pass --as eval"):
        one_job.transform(fitted, other)
    with pytest.raises(Refused, match="only some of these files"):
        one_job.transform(fitted, train, other)
    assert one_job.transform(fitted, other, flags=["--as", "eval"])["TE_k_y"] == [0.75]
    assert "role train, as they were part of the fit" in etl("transform", fitted, train, "-o", one_job.path()).stderr


def test_folds_follow_the_input_through_a_filter(job):
    workflow = one_node(
        "Filter: {where: y >= 0}, TargetEncoding: {target: y, fold_seed: null, drop_folds: false}", "[k]"
    )
    assert job.run(workflow, {"k": [1] * 5, "y": [0, -1, 1, 0, 1]})["__fold__"] == [0, 2, 0, 1]


def test_when_limits_an_op_to_roles(one_job):
    workflow = "nodes:\n  y: {columns: [y], tags: [target]}\n  n: {from: [y, x], ops: [Filter: {where: y > 0, when: [train]}]}\n  x: {columns: [x]}\noutput: [n]"
    train, other = one_job.file({"x": [1, 2], "y": [0, 1]}), {"x": [3, 4], "y": [0, 1]}
    fitted = one_job.fit(workflow, train)
    assert one_job.transform(fitted, train)["x"] == [2]
    assert one_job.transform(fitted, other, flags=["--as", "eval"])["x"] == [3, 4]
    assert one_job.transform(fitted, {"x": [5]}).data == {"x": [5]}
    with pytest.raises(Refused, match="Filter treats training rows differently"):
        one_job.transform(fitted, other)


def test_a_statistic_that_only_another_role_needs_is_fitted(one_job):
    workflow = """
nodes:
  id: {columns: [x], ops: [Categorify, Rename: {name: id}]}
  known: {from: [input, id], columns: [x], ops: [Filter: {where: id > 2, when: [eval]}]}
output: [known]"""
    assert one_job.transform(one_job.fit(workflow, ["a"]), ["z", "a"])["x"] == ["a"]
    with pytest.raises(Refused, match="must include train"):
        one_job.fit(one_node("Normalize: {when: [serve]}"), [1, 2])


def test_counts_agree_with_plain_python(job):
    fitted = job.fit(one_node("CountEncode", "[user, [user, shop]]"), events())
    output = job.transform(fitted, events(seed=1))
    for keys in (["user"], ["user", "shop"]):
        groups = oracle.groups(events().to_pylist(), keys, keep_missing=True)
        assert output[f"CE_{'_'.join(keys)}"] == [
            len(groups.get(tuple(row[k] for k in keys), ())) for row in events(seed=1).to_pylist()
        ]


def test_lists_are_counted_by_element(job):
    output = job.run(one_node("CountEncode: {normalize: true}"), [["a", "b"], [], ["a", None], None])
    assert output["CE_x"] == [[0.5, 0.25], [], [0.5, 0.25], []]
