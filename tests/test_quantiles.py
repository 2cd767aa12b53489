"""Ops that need ranks or ranges of the values."""

from bisect import bisect_right

import numpy as np
import pyarrow as pa
import pytest
from helpers import Job, Refused, close, memory_for, one_node
from hypothesis import given
from hypothesis import strategies as st


def test_the_median_is_exact_across_files(job):
    output = job.run(one_node("FillMedian: {add_binary_cols: true}"), [1, 2, 3], [100, 200, None])
    assert output.data == {"x": [1, 2, 3, 100, 200, 3], "x_filled": [False] * 5 + [True]}
    assert job.run(one_node("FillMedian"), [1, 2, 3, 4], [100, 200, 300, 400, None])["x"][-1] == 52


@pytest.mark.parametrize("op", ["FillMedian", "NormalizeMinMax", "RobustScale", "Bucketize: {quantiles: 2}"])
def test_a_column_without_values_is_named(job, op):
    with pytest.raises(Refused, match=r'of "x" has no values'):
        job.run(one_node(op), pa.table({"x": pa.nulls(2, pa.float64())}))


@pytest.mark.parametrize("op", ["NormalizeMinMax", "RobustScale"])
@pytest.mark.parametrize("value", [0, 0.1])
def test_a_constant_column_becomes_zero(job, op, value):
    assert job.run(one_node(op), [value] * 3)["x"] == [0, 0, 0]


def test_min_max_is_not_clamped(job):
    assert job.transform(job.fit(one_node("NormalizeMinMax"), [[10, None], [30]]), [[50, 0]])["x"] == [[2, -0.5]]


@given(
    values=st.lists(st.integers(-5, 5), min_size=1, max_size=40)
    | st.lists(st.floats(-1e6, 1e6, width=32), min_size=1, max_size=40),
    buckets=st.integers(2, 9),
    spill=st.booleans(),
)
def test_quantiles_agree_with_numpy(tmp_path_factory, device, values, buckets, spill):
    job = Job(tmp_path_factory.mktemp("job"), device, ["--workers", 2, "--batch-rows", 7])
    workflow = f"nodes: {{a: {{columns: [a], ops: [Bucketize: {{quantiles: {buckets}}}]}}, b: {{columns: [b], ops: [RobustScale]}}}}\noutput: [a, b]"
    values = [round(value, 3) for value in values]
    with memory_for(keys=1 if spill else 10**6):
        output = job.run(workflow, {"a": values, "b": values})
    ordered = sorted(values)
    cuts = {ordered[(len(values) - 1) * i // buckets] for i in range(1, buckets)} - {ordered[-1]}
    assert output["a"] == [sum(value > cut for cut in cuts) for value in values]
    assert output.sizes == [len(cuts) + 2]
    low, median, high = np.percentile(values, [25, 50, 75])
    assert close(output["b"], [float((value - median) / (high - low or 1)) for value in values], 1e-5)


def test_learnt_edges_lie_between_values(job):
    fitted = job.fit(one_node("Bucketize: {quantiles: 2}"), [1.0, 2.0, 4.0, 8.0])
    assert job.transform(fitted, [2.0000001, 2.999, 3.0, 3.9999999])["x"] == [0, 0, 1, 1]
    assert job.run(one_node("Bucketize: {quantiles: 2}"), [2**60, 2**60 + 1])["x"] == [0, 1]


@pytest.mark.parametrize(
    "edges", [[0], [0, 5], [x / 4 for x in range(-20, 50)], [-1.5, 0.5, 1, 2, 3, 7.25, 2**53 + 1]], ids=str
)
def test_given_edges(job, edges):
    values = [*range(-3, 9), 2**53, 2**53 + 1]
    output = job.run(one_node(f"Bucketize: {{boundaries: {{x: {edges}}}}}"), [*values, None])
    assert output["x"] == [*(bisect_right(edges, value) for value in values), len(edges) + 1]
    assert output.sizes == [len(edges) + 2]


def test_falling_edges_are_refused(one_job):
    with pytest.raises(Refused, match="needs rising boundaries"):
        one_job.run(one_node("Bucketize: {boundaries: [5, 0]}"), [1])
