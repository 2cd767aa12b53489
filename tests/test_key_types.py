"""Every type as a key, an order and a value, in the ops that work by key."""

import datetime

import pyarrow as pa
import pytest
from helpers import close, one_node

DAYS = [datetime.datetime(1969, 12, 31), datetime.datetime(2024, 2, 29)]
PAIRS = {
    "bool": pa.array([False, True]),
    "int8": pa.array([-128, 127], pa.int8()),
    "uint32": pa.array([7, 2**32 - 1], pa.uint32()),
    "int64": pa.array([-(2**63), 2**63 - 1]),
    "uint64": pa.array([5, 2**64 - 1], pa.uint64()),
    "float32": pa.array([-0.1, 0.1], pa.float32()),
    "float64": pa.array([float("-inf"), 0.0]),
    "string": pa.array(["a long text, and its end\0", "a long text, and its end\0\0"]),
    "binary": pa.array([b"", b"\xff\x00"]),
    "date": pa.array(DAYS).cast(pa.date32()),
    "seconds": pa.array(DAYS, pa.timestamp("s")),
    "zoned": pa.array(DAYS, pa.timestamp("ns", "Asia/Tokyo")),
}

pytestmark = pytest.mark.parametrize("pair", PAIRS.values(), ids=PAIRS)


def test_groups(job, pair):
    low, high = pair.to_pylist()
    data = {"a.b": pair.take([1, 0, 1, 1]), "v/w": pair.take([1, None, 0, 1])}
    aggs = "[list, first, min, max, nunique]"
    output = job.run(one_node(f"Groupby: {{groupby_cols: a.b, sort_cols: v/w, aggs: {aggs}}}"), data)
    assert list(output.data.values()) == [
        [high, low],
        [[low, high, high], [None]],
        [low, None],
        [low, None],
        [high, None],
        [2, 0],
    ]


def test_joins(job, pair):
    low, high = pair.to_pylist()
    table = job.file({"k": pair, "j": pair, "value": pair[::-1], "lists": pa.ListArray.from_arrays([0, 2, 2], pair)})
    for settings in ("on: k, columns_ext: [value, lists]", "on: [k, j]"):
        keys = pair.take([1, None, 0])
        output = job.run(
            one_node(f"JoinExternal: {{df_ext: t, {settings}}}", None, {"t": table}), {"k": keys, "j": keys}
        )
        assert (output["value"], output["lists"]) == ([low, None, high], [[], None, [low, high]])


def test_windows_encodings_and_samples(job, pair):
    low, high = pair.to_pylist()
    data = {"k": pair.take([0, 1, 0]), "v": pair.take([1, 0, 1]), "t": [1, 2, 3]}
    assert job.run(one_node("Window: {by: k, order: t, limit: 1, aggs: [last, list]}"), data).data == {
        "v_last": [None, None, high],
        "v_list": [[], [], [high]],
    }
    encoded = job.run(
        one_node("TargetEncoding: {target: t, kfold: 1, p_smooth: 0}", "[k, [k, v]]"), data | {"t": [1, 5, 3]}
    )
    assert close(encoded.data, {"TE_k_t": [2.0, 5.0, 2.0], "TE_k_v_t": [2.0, 5.0, 2.0]})
    assert job.run(one_node("NegativeSample: {user: k, item: v}"), data)["v"] == [high, low, low, high, high, low]
