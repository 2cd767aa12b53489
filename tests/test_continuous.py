import math

import oracle
import pyarrow as pa
import pytest
from helpers import Refused, one_node

NAN, INF, HALF_ROOT = float("nan"), float("inf"), 0.5**0.5


@pytest.mark.parametrize(
    ("ops", "values", "expected", "dtype"),
    [
        ("Normalize", [1, None, 3, NAN], [-HALF_ROOT, None, HALF_ROOT, None], "float32"),
        ("Normalize", [5, 5, 5], [0, 0, 0], "float32"),
        ("Normalize", [5], [0], "float32"),
        ("Normalize", pa.array([2_000_000_000, 2_100_000_000], pa.int32()), [-HALF_ROOT, HALF_ROOT], "float32"),
        ("Normalize", [1.7e9 + i for i in range(5)], oracle.normalize(range(5)), "float32"),
        ("Normalize: {out_dtype: float64}", [True, False], [HALF_ROOT, -HALF_ROOT], "float64"),
        ("LogOp", [0, 1, None, 4095, 4096], [0, math.log(2), None, math.log(4096), math.log(4097)], "float32"),
        ("LogOp", [1e-9, -0.5, NAN], [1e-9, math.log(0.5), None], "float32"),
        ("LogOp", pa.array([255], pa.uint8()), [math.log(256)], "float32"),
        # As float32, these three logarithms would be one value.
        ("LogOp, Clip: {min_value: 0}, Normalize", [1_700_000_000 + i for i in (0, 20, 40)], [-1, 0, 1], "float32"),
        ("FillMissing: {fill_val: -1}", [None, NAN, 0.0], [-1, -1, 0], "float64"),
        ("FillMissing", pa.array([None, 3], pa.int16()), [0, 3], "int16"),
        ("FillMissing: {fill_val: 7}", pa.array([None, 3], pa.uint64()), [7, 3], "uint64"),
        ("FillMissing: {fill_val: -1}", pa.array([None, 3], pa.uint8()), [-1, 3], "int64"),
        ("FillMissing: {fill_val: 0.5}", [None, 3], [0.5, 3], "float64"),
        ("FillMissing: {fill_val: true}", [None, False], [True, False], "bool"),
        ("FillMissing: {fill_val: 4}", [None, None], [4, 4], "int64"),
        ("FillMissing: {fill_val: é}", [None, "b", ""], ["é", "b", ""], "string"),
        ("FillMissing: {fill_val: none}", [None], ["none"], "string"),
        ("Clip: {min_value: 0, max_value: 5}", pa.array([-1, None, 9], pa.int32()), [0, None, 5], "int32"),
        ("Clip: {max_value: 1.5}", [1, 2], [1, 1.5], "float64"),
        ("Clip: {min_value: 0}", pa.array([NAN, -INF, 2.5], pa.float32()), [None, 0, 2.5], "float32"),
        ("Clip: {min_value: 300}", pa.array([1], pa.int8()), [300], "int64"),
        ("Clip: {min_value: -5, max_value: 300}", pa.array([1], pa.uint8()), [1], "uint8"),
    ],
)
def test_values_and_types(job, ops, values, expected, dtype):
    out = job.run(one_node(ops), values)
    tolerance = {"rel": 1e-6, "abs": 1e-7 if "Normalize" in ops else 0}
    assert out["x"] == [x if x is None or "float" not in dtype else pytest.approx(x, **tolerance) for x in expected]
    assert (out.columns["x"]["dtype"], out.table["x"].type) == (dtype, pa.type_for_alias(dtype))


def test_large_integers_stay_exact(job):
    out = job.run(one_node("FillMissing, Clip: {min_value: 0}"), [2**62 + 1, None])
    assert out["x"] == [2**62 + 1, 0]


def test_a_constant_that_rounding_gives_a_variance(one_job):
    assert one_job.run(one_node("Normalize"), [0.1] * 1000, flags=["--batch-rows", 77])["x"] == [0] * 1000


def test_new_rows_use_the_fit_and_leave_it_alone(job):
    fitted = job.fit(one_node("Normalize"), [1, 2, 3])
    before = (fitted / "manifest.json").read_bytes()
    assert (job.transform(fitted, [10])["x"], job.transform(fitted, [10.5])["x"]) == ([8], [8.5])
    assert (fitted / "manifest.json").read_bytes() == before


def test_lists_work_by_element(job):
    data = [[1.0, None], None, [], [3.0, 2.0]]
    assert job.run(one_node("Normalize"), data)["x"] == [[-1, None], None, [], [1, 0]]
    out = job.run(one_node("FillMissing: {fill_val: 9, add_binary_cols: true}, Clip: {max_value: 8}", "[x]"), data)
    assert (out["x"], out["x_filled"]) == ([[1, 8], [], [], [3, 2]], [[0, 1], [], [], [0, 0]])


def test_fill_flags(job):
    out = job.run(one_node("FillMissing: {add_binary_cols: true}"), {"a": [None, 1], "b": [2.0, NAN]})
    assert out.table.to_pydict() == {"a": [0, 1], "b": [2, 0], "a_filled": [True, False], "b_filled": [False, True]}
    assert out.table["a_filled"].type == pa.bool_()


@pytest.mark.parametrize(
    ("ops", "values", "message"),
    [
        ("LogOp", [0, -2], r'\.parquet, row 2: LogOp needs finite values above -1, but "x" holds -2'),
        ("LogOp, Normalize", [3, 0, -1], r"row 3: .* holds -1"),
        ("LogOp", [[1], [], [2, -3]], r"row 3: .* holds -3"),
        ("LogOp", [INF], "holds inf"),
        ("Normalize", pa.nulls(2, pa.float64()), r':3: Normalize of "x" has no values to learn from'),
        ("Normalize", [None, None], "has no values"),
        ("Normalize", [1, INF], 'Normalize of "x" cannot measure the spread of values from 1 to inf'),
    ],
)
def test_nothing_turns_into_nan_or_infinity(job, ops, values, message):
    with pytest.raises(Refused, match=message):
        job.run(one_node(ops), values)


def test_a_value_too_large_for_float32(job):
    with pytest.raises(Refused, match=r'row 2: Normalize cannot fit 1e\+300 of "x" in float32'):
        job.transform(job.fit(one_node("Normalize"), [1.0, 2.0]), [1.0, 1e300])


def test_ids_keep_a_true_bound_or_stop_being_slots(job):
    assert job.run(one_node("Categorify, Clip: {min_value: 50}"), [1, 2]).sizes == [51]
    assert job.run(one_node("Categorify, Clip: {max_value: 3}, FillMissing"), [1, 2]).sizes == [4]
    out = job.run(one_node("Categorify, Normalize"), ["a", "a", "b"])
    assert out["x"] == pytest.approx(oracle.normalize([3, 3, 4]))
    assert (out.sizes, out.columns["x"]["tags"]) == ([], ["continuous"])
