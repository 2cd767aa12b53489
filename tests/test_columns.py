"""Ops on lists, times, types and the schema, and those that drop rows."""

import datetime
import json
import math

import pyarrow as pa
import pytest
from helpers import Refused, close, one_node

LISTS = [[3, 4, 5, 6, 7], [6], [], None, [1, None]]


@pytest.mark.parametrize(
    ("start", "end"), [(2, None), (-2, None), (1, -1), (1, 3), (-3, -1), (0, None), (-3, 2), (4, 2)]
)
def test_slices_are_pythons(job, start, end):
    wanted = slice(0, start) if end is None and start > 0 else slice(start, end)
    expected = [None if row is None else row[wanted] for row in LISTS]
    assert job.run(one_node(f"ListSlice: {json.dumps({'start': start, 'end': end})}"), LISTS)["x"] == expected


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("start: -2", [[98, None], [7, 0], [0, 0]]),
        ("start: 1, end: 3, pad_side: left", [[1, 2], [0, 0], [0, 0]]),
        ("start: -3, end: -1", [[97, 98], [0, 0], [0, 0]]),
    ],
)
def test_padding_a_little_of_long_lists(one_job, how, expected):
    assert one_job.run(one_node(f"ListSlice: {{{how}, pad: true}}"), [[*range(99), None], [7], None])["x"] == expected


def test_padding(job):
    output = job.run(one_node("ListSlice: {start: -2, pad: true, pad_side: left, pad_value: -1}"), LISTS)
    assert output["x"] == [[6, 7], [-1, 6], [-1, -1], [-1, -1], [1, None]]
    assert output.columns["x"]["value_count"] == {"min": 2, "max": 2}
    assert job.run(one_node("ListSlice: {start: 2, pad: true}"), [["a"], None])["x"] == [["a", ""], ["", ""]]
    with pytest.raises(Refused, match="can have more"):
        job.run(one_node("ListSlice: {start: 1, end: -1, pad: true}"), LISTS)


def test_splitting_is_pythons(job):
    texts = ["a::b", "::", "a:::b::", "é::本", "none", None]
    assert job.run(one_node('SplitString: {sep: "::"}'), texts)["x"] == [text and text.split("::") for text in texts]


def test_value_counts_cover_the_fit_and_the_rows_and_mark_no_plain_column(one_job):
    fitted = one_job.fit(one_node("ValueCount"), {"x": [[1], [1, 2, 3]], "n": [1, 2]})
    output = one_job.transform(fitted, {"x": [[], [1]], "n": [1, 2]})
    assert output.columns["x"]["value_count"] == {"min": 0, "max": 3}
    assert output.columns["n"] == {"name": "n", "dtype": "int64", "nullable": True, "tags": []}


TIMES = [
    datetime.datetime(1969, 12, 31, 23, 59, 59),
    datetime.datetime(2024, 2, 29, 6, 30, 15),
    datetime.datetime(2021, 1, 3),
]


@pytest.mark.parametrize("form", ["timestamp", "ms", "float"])
def test_time_parts_agree_with_datetime(job, form):
    parts = {
        "quarter": lambda t: (t.month + 2) // 3, "month": lambda t: t.month, "week": lambda t: t.isocalendar().week,
        "day": lambda t: t.day, "dayofyear": lambda t: t.timetuple().tm_yday, "dayofweek": lambda t: t.isoweekday() % 7,
        "hour": lambda t: t.hour, "minute": lambda t: t.minute, "second": lambda t: t.second,
        "weekend": lambda t: int(t.weekday() > 4),
    }  # fmt: skip
    seconds = [time.replace(tzinfo=datetime.UTC).timestamp() for time in TIMES]
    data = {"timestamp": TIMES, "ms": [int(1000 * x) for x in seconds], "float": [x + 0.5 for x in seconds]}[form]
    output = job.run(
        one_node(f"TimeParts: {{parts: {list(parts)}, unit: {'ms' if form == 'ms' else 's'}}}"), [*data, None]
    )
    for (name, part), size in zip(parts.items(), output.sizes, strict=True):
        assert output[f"x_{name}"] == [*map(part, TIMES), size - 1]


def test_cycles_start_on_monday_and_work_on_lists(one_job):
    output = one_job.run(one_node("TimeCycles: {periods: week}"), [TIMES])
    turns = [(t.weekday() + (t - t.replace(hour=0, minute=0, second=0)).seconds / 86400) / 7 for t in TIMES]
    assert close(
        output.data, {f"x_week_{f.__name__}": [[f(2 * math.pi * turn) for turn in turns]] for f in (math.sin, math.cos)}
    )


def test_recency(job):
    fitted = job.fit(one_node("Recency: {per: second, unit: s}"), [1_700_000_000, 1_700_000_100])
    assert job.transform(fitted, [1_700_000_099, 1_700_000_101, None])["x_recency"] == [1, -1, None]
    data = {"times": [[0, 43200], [], None], "now": [86400, 5, 5]}
    assert job.run(one_node("Recency: {reference: now, unit: s}"), data).data == {"times_recency": [[1, 0.5], [], None]}
    with pytest.raises(Refused, match="give its unit"):
        job.run(one_node("Recency"), [1])


def test_casts(job):
    assert job.run(one_node("Cast: {dtype: string}"), [[1, None], None])["x"] == [["1", None], None]
    assert job.run(one_node("Cast: {dtype: int8}"), [2.0, float("nan")])["x"] == [2, None]
    hour = datetime.datetime(2014, 10, 21, 9, tzinfo=datetime.UTC)
    assert job.run(one_node("Cast: {dtype: 'timestamp:%y%m%d%H'}"), [14102109])["x"] == [hour]
    assert job.run(one_node("Categorify, Cast: {dtype: int64}"), ["a"]).sizes == [4]


@pytest.mark.parametrize(
    ("dtype", "value"), [("int8", 300), ("uint8", -1), ("int32", 1.7), ("float32", 1e39), ("int64", 2.0**63)]
)
def test_a_cast_never_changes_a_value_in_silence(job, dtype, value):
    with pytest.raises(Refused, match=f'row 2: Cast of "x" cannot hold .* in {dtype}'):
        job.run(one_node(f"Cast: {{dtype: {dtype}}}"), [1, value])


def test_reduced_types_never_wrap(job):
    data = {"a": [1, -128], "b": [1, 128], "c": pa.array([1, 2], pa.uint64()), "d": [0.5, 1], "e": [2**62, 0]}
    fitted = job.fit(one_node("ReduceDtypeSize"), data)
    assert [x["dtype"] for x in job.transform(fitted, data).columns.values()] == [
        "int8",
        "int16",
        "uint64",
        "float32",
        "int64",
    ]
    with pytest.raises(Refused, match='row 1: ReduceDtypeSize of "a" cannot hold 300 in int8'):
        job.transform(fitted, data | {"a": [300, 0]})
    assert (
        job.run(
            one_node("HashBucket: {num_buckets: 200}, ReduceDtypeSize"), pa.table({"x": pa.nulls(1, pa.string())})
        ).columns["x"]["dtype"]
        == "int16"
    )


def test_renames_tags_and_properties(one_job):
    ops = "Rename: {f: {a: c}}, Rename: {f: 'log_{col}'}, AddMetadata: {tags: user_id, properties: {unit: [s]}}, Clip: {min_value: 0}"
    output = one_job.run(one_node(ops), {"a": [1], "b": [2]})
    assert output.data == {"log_c": [1], "log_b": [2]}
    assert (output.columns["log_b"]["tags"], output.columns["log_b"]["properties"]) == (["user", "id"], {"unit": ["s"]})


def test_columns_of_one_key_are_dropped_and_others_stay(job):
    workflow = "nodes: {ids: {columns: [one, two], ops: [Categorify]}, n: {columns: [n]}, all: {from: [ids, n], ops: [DropLowCardinality]}}\noutput: [all]"
    assert job.run(workflow, {"one": [1, 1], "two": [1, 2], "n": [0.5, 0.5]}).data == {"two": [3, 4], "n": [0.5, 0.5]}


def test_a_filter_can_leave_no_rows(job):
    output = job.run(one_node("Filter: {where: x > 5}, Categorify"), [1, 2])
    assert (len(output.table), len(output.files), output.sizes) == (0, 1, [3])


def test_rows_stay_whole_through_filters_whatever_their_types(job):
    data = {
        "x": [1.0, float("nan"), 3, 4, 5],
        "s": [[[i]] for i in range(4)] + [None],
        "l": [[None], [1], None, [], [2]],
    }
    output = job.run(one_node("Dropna, Filter: {where: x < 9}"), data)
    assert output.data == {"x": [1, 4], "s": [[[0]], [[3]]], "l": [[None], []]}


def test_statistics_after_a_filter_see_only_its_rows_and_errors_name_the_inputs_row(job):
    assert job.run(one_node("Filter: {where: x > 0}, Normalize"), [-100, 1, 2, 3])["x"] == [-1, 0, 1]
    with pytest.raises(Refused, match=r"row 4: LogOp"):
        job.run(one_node("Filter: {where: x <> -2}, LogOp"), [-2, 1, -2, -3])


def test_nodes_whose_rows_differ_cannot_be_joined(one_job):
    workflow = "nodes:\n  a: {columns: [a], ops: [Dropna]}\n  b: {columns: [b]}\noutput: [a, b]"
    with pytest.raises(Refused, match='yaml:4: the nodes "a" and "b" have different rows'):
        one_job.run(workflow, {"a": [1], "b": [1]})


def test_only_computes_nodes_from_just_their_inputs(job):
    workflow = "nodes: {a: {columns: [a], ops: [Categorify]}, b: {columns: [b], ops: [Categorify]}}\noutput: [a, b]"
    fitted = job.fit(workflow, {"a": [1, 2], "b": ["p", "p"]})
    output = job.transform(fitted, {"b": ["p", "z"]}, flags=["--only", "b"])
    assert (output.data, output.sizes) == ({"b": [3, 2]}, [4])
    with pytest.raises(Refused, match='has no node "c"'):
        job.transform(fitted, {"b": ["p"]}, flags=["--only", "c"])
