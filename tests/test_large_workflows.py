"""Workflows far deeper than Python's stack, and so wide that planning must not take a walk for each column."""

import cProfile
import pstats
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from helpers import Refused, close, one_node

from etlcli import Workflow, ops
from etlcli.engine import engine

ADDING_300 = ", ".join([f"Compute: {{expr: '{{col}}{' + 1' * 60}'}}"] * 5)


def wide(count):
    return {f"c{i}": [i, i + 2, None if i == count // 2 else i + 4] for i in range(count)}


@pytest.mark.parametrize("flags", [[], ["--profile"]])
def test_the_longest_sum_that_sql_allows(one_job, flags):
    columns = wide(64)
    workflow = one_node(f"Compute: {{name: total, expr: {' + '.join(columns)}}}")
    assert one_job.run(workflow, columns, flags=flags)["total"] == [2016, 2144, None]


def test_deep_columns_are_fused_and_served(cpu):
    with mock.patch.object(engine, "_WORTH_FUSING_VALUES", 0):
        out = cpu.run(one_node("Clip: {min_value: 2}, " * 600), {"a": [1, 5], "b": [None, 3]})
    assert out.data == {"a": [2, 5], "b": [None, 3]}
    assert Workflow.load(out.folder).transform_rows([{"a": 0, "b": 7}]) == [{"a": 2, "b": 7}]


def test_deep_columns_feed_filters_groups_and_fits(job):
    grouping = "Groupby: {groupby_cols: [k], aggs: {x: [sum]}}"
    chain = f"{ADDING_300}, Filter: {{where: x > 301}}, {grouping}, Categorify"
    out = job.run(one_node(chain), {"k": [7, 8, 7, 7], "x": [1, 9, 2, 3]})
    assert out.data == {"k": [4, 3], "x_sum": [3, 4]}


def test_the_most_filters(one_job):
    filters = ", ".join(f"Filter: {{where: x <> {i}}}" for i in range(64))
    assert one_job.run(one_node(filters), np.arange(66))["x"] == [64, 65]
    with pytest.raises(Refused, match="row 66: LogOp"):
        one_job.run(one_node(f"{filters}, LogOp"), [*range(65), -5])


def test_an_error_at_the_end_of_a_deep_column_shows_its_value(one_job):
    with pytest.raises(Refused, match=r"row 2: LogOp .*-700"):
        one_job.run(one_node(f"{ADDING_300}, LogOp"), [1, -1000])


def test_a_loop_in_python_can_chain_many_nodes():
    node = ["a", "b"] >> ops.Clip(min_value=0)
    for _ in range(600):
        node = node[["a", "b"]]
    assert Workflow(node - ["b"]).fit_transform(pa.table({"a": [-1, 2], "b": [0, 0]})).to_pydict() == {"a": [0, 2]}


def test_dropna_of_many_columns(one_job):
    out = one_job.run(one_node("Dropna, NormalizeMinMax"), columns := wide(500))
    assert close(out.data, {name: [0.0, 1.0] for name in columns})


@pytest.mark.parametrize(
    "chain",
    ["Dropna, Normalize", "Dropna, Categorify", "Dropna, Groupby: {groupby_cols: [c0], aggs: [mean]}, Normalize"],
)
def test_planning_grows_as_the_columns_do(cpu, chain):
    def calls(count):
        with cProfile.Profile() as profile:
            cpu.transform(cpu.fit(one_node(chain), wide(count)), wide(count))
        return sum(x[1] for (_, _, name), x in pstats.Stats(profile).stats.items() if name == "walk_by")

    assert 0 < calls(160) < 5 * calls(40)
