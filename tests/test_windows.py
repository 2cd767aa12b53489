"""Window and DifferenceLag."""

import datetime
import json

import oracle
import pyarrow as pa
import pytest
from events import events
from helpers import Refused, close, one_node

KINDS = ["count", "sum", "mean", "min", "max", "first", "last"]
HISTORY = """
nodes:
  label: {columns: [click], tags: [target]}
  past: {ops: [Window: {by: user, order: time, aggs: {click: [sum, count]}}]}
  other: {columns: [price]}
output: [label, past, other]
"""


def window(**settings):
    return one_node(f"Window: {json.dumps(settings)}")


@pytest.mark.parametrize(
    ("by", "order", "span"),
    [
        (["user"], "time", {}),
        (["user", "shop"], "time", {"over": 5, "limit": 3}),
        (["shop"], "time", {"over": 9, "gap": 2, "limit": 50}),
        (["shop"], "price", {"over": 2.4, "limit": 4}),
    ],
)
def test_windows_agree_with_plain_python(job, by, order, span):
    aggs = {"count": KINDS, "price": KINDS, "item": ["first", "last", "count", "time_since", *["list"] * bool(span)]}
    table, rows = events(), events().to_pylist()
    seen = [oracle.earlier_rows(rows, row, by, order, **span) for row in rows]

    def result(name, kind, row, earlier):
        if kind != "time_since":
            return oracle.aggregate(kind, [other[name] for other in earlier])
        return next((float(row[order] - other[order]) for other in earlier[::-1] if other[name] is not None), None)

    expected = {
        f"{name}_{kind}": [result(name, kind, *each) for each in zip(rows, seen, strict=True)]
        for name, kinds in aggs.items()
        for kind in kinds
    }
    assert close(job.run(window(by=by, order=order, aggs=aggs, **span), table[:30], table[30:]).data, expected, 1e-9)


def test_a_window_follows_a_filter_and_feeds_fitted_ops(job):
    ops = "Filter: {where: click = 0}, Window: {by: user, order: time, limit: 2, aggs: {item: last}}, Categorify"
    rows = [row for row in events().to_pylist() if row["click"] == 0]
    last = [
        oracle.aggregate("last", [x["item"] for x in oracle.earlier_rows(rows, row, ["user"], "time")]) for row in rows
    ]
    assert job.run(one_node(ops), events())["item_last"] == oracle.categorify(last, oracle.vocabulary(last))


def test_one_huge_value_spoils_no_other_window(job):
    data = {"k": [0] * 4, "t": [1, 2, 3, 4], "x": [1e30, 0.25, 0.5, 0.0]}
    assert job.run(window(by="k", order="t", limit=1, aggs="sum"), data)["x_sum"] == [0, 1e30, 0.25, 0.5]


@pytest.mark.parametrize("dtype", [pa.timestamp("s"), pa.timestamp("ns", "UTC"), pa.date32()], ids=str)
def test_durations(one_job, dtype):
    days = pa.array([datetime.datetime(2024, 1, day) for day in (1, 2, 8, 9)]).cast(dtype)
    output = one_job.run(
        window(by="k", order="t", over="1w", gap="25h", aggs=["count", "time_since"]),
        {"k": [0] * 4, "t": days, "x": [1] * 4},
    )
    assert output.data == {"x_count": [0, 0, 2, 1], "x_time_since": [None, None, 6 * 86400, 7 * 86400]}


def test_a_duration_on_numbers_needs_their_unit(one_job):
    data = {"k": [0, 0], "t": [0, 1500], "x": [1, 1]}
    with pytest.raises(Refused, match='cannot go back 2s, as "t" is int64; give its unit'):
        one_job.run(window(by="k", order="t", over="2s"), data)
    assert [
        one_job.run(window(by="k", order="t", over="2s", unit=unit), data)["x_count"][1] for unit in ("s", "ms")
    ] == [0, 1]


@pytest.mark.parametrize("flags", [[], ["--files", 2], ["--files", "per-input"]], ids=str)
def test_history_is_seen_and_not_written(job, flags):
    table = events()
    whole = job.run(HISTORY, table)
    past = job.file(table[:40].drop_columns(["price"]))
    output = job.transform(job.fit(HISTORY, table), table[40:50], table[50:], flags=["--history", past, *flags])
    assert output.table.drop_columns("price") == whole.table[40:].drop_columns("price")
    assert len(output.table) == 20


def test_history_supplies_the_labels_that_new_rows_lack(job):
    past = job.text("user,time,click,price\nu,1,1,0\nu,2,1,0\nv,1,0,0\n")
    output = job.transform(
        job.fit(HISTORY, past), job.text("user,time,price\nu,3,5\nv,1,6\n"), flags=["--history", past]
    )
    assert output.data == {"click_sum": [2, 0], "click_count": [2, 0], "price": [5, 6]}


def test_history_joins_no_group(job):
    workflow = """
nodes:
  past: {ops: [Window: {by: user, order: time, aggs: {time: count}}]}
  users: {from: [input, past], ops: [Groupby: {groupby_cols: user, aggs: {time_count: list}}]}
output: [users]"""
    past, new = job.file({"user": ["u", "w"], "time": [1, 1]}), {"user": ["v", "u", "u"], "time": [2, 2, 3]}
    output = job.transform(job.fit(workflow, past), new, flags=["--history", past])
    assert output.data == {"user": ["v", "u"], "time_count_list": [[0], [1, 2]]}


def test_history_that_would_mislead_is_refused(one_job):
    data = one_job.file(events())
    with pytest.raises(Refused, match="is both history and input"):
        one_job.transform(one_job.fit(HISTORY, data), data, flags=["--history", data])
    with pytest.raises(Refused, match="the history would change nothing"):
        one_job.transform(one_job.fit(one_node(), data), events(), flags=["--history", data])


@pytest.mark.parametrize("order", [[], ["time"]])
def test_lags_group_and_sort_over_the_whole_input(job, order):
    settings = {"partition_cols": "user", "shift": [1, -2], "sort_cols": order or None}
    rows = [row | {"row": i} for i, row in enumerate(events().to_pylist())]
    expected = {f"{name}_difference_lag_{shift}": [None] * len(rows) for name in ("shop", "price") for shift in (1, -2)}
    for group in oracle.groups(rows, ["user"]).values():
        for i, row in enumerate(group := oracle.in_order(group, order)):
            for name, shift in (
                (name, shift) for name in ("shop", "price") for shift in (1, -2) if 0 <= i - shift < len(group)
            ):
                if len(pair := oracle.present([row[name], group[i - shift][name]])) == 2:
                    expected[f"{name}_difference_lag_{shift}"][row["row"]] = float(pair[0] - pair[1])
    output = job.run(one_node(f"DifferenceLag: {json.dumps(settings)}", "[shop, price]"), events()[:30], events()[30:])
    assert output.data == expected
