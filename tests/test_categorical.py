import datetime
import json
import struct
from collections import Counter

import oracle
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from events import events
from helpers import Refused, one_node

CATEGORIFY = one_node("Categorify")


def test_ids_follow_counts_and_the_stored_table_decodes_them(job):
    fitted = job.fit(CATEGORIFY, ["b", "a", "b", None, "c"])
    out = job.transform(fitted, ["b", "a", "c", None, "z"])
    assert (out["x"], out.sizes, out.table["x"].type) == ([3, 4, 5, 1, 2], [6], pa.int32())
    stored = pq.read_table(fitted / out.columns["x"]["vocabulary"]).to_pydict()
    assert stored == {"id": [3, 4, 5], "value": ["b", "a", "c"], "count": [2, 1, 1]}
    assert json.loads((fitted / "manifest.json").read_text())["statistics"]["n/0/x"]["missing_count"] == 1


@pytest.mark.parametrize(
    ("op", "files", "ids", "size"),
    [
        ("Categorify", [[7, 7, 9]], [3, 3, 4], 5),
        ("Categorify", [["y", "x"]], [4, 3], 5),
        ("Categorify", [["x", "y"]], [3, 4], 5),
        ("Categorify: {freq_threshold: 2}", [["a", "b"], ["a", "c"]], [3, 2, 3, 2], 4),
        ("Categorify: {freq_threshold: 9}", [["a", None]], [2, 1], 3),
        ("Categorify: {max_size: 4}", [["a", "a", "b", None]], [3, 3, 2, 1], 4),
        ("Categorify: {max_size: 3}", [[5, 6]], [2, 2], 3),
        ("Categorify", [[2**53 + 1, None, 2**53]], [4, 1, 3], 5),
        ("Categorify", [[2**63 - 1, 0, -1, -(2**63)]], [6, 5, 4, 3], 7),
        ("Categorify", [pa.array([2**64 - 1, 1, 2**63], pa.uint64())], [5, 3, 4], 6),
        ("Categorify", [[0.5, float("nan"), -0.0, 0.0, -2.5, None]], [5, 1, 3, 3, 4, 1], 6),
        ("Categorify", [[True, False, True]], [3, 4, 3], 5),
        ("Categorify", [[datetime.date(2024, 1, 2), datetime.date(1960, 1, 1)]], [4, 3], 5),
        ("Categorify", [[datetime.datetime(2024, 1, 2), datetime.datetime(1960, 1, 1)]], [4, 3], 5),
        ("Categorify", [["a\0", "a", "", "\0", "é", "a" * 9, "a" * 8]], [6, 5, 3, 4, 9, 8, 7], 10),
        ("Categorify", [[b"\xff", b"\xfe", b"\xff\x01"]], [4, 3, 5], 6),
        ("Categorify", [["short"], ["a rather long key", "short"], ["tiny"]], [3, 4, 3, 5], 6),
        ("Categorify", [[None, None], ["a"]], [1, 1, 3], 4),
        ("Categorify", [pa.array(["q", "p", "q"]).dictionary_encode()], [3, 4, 3], 5),
        ("Categorify", [pa.array(["q", "p"], pa.large_string())], [4, 3], 5),
        ("Categorify", [[["a", None], [], None, ["b", "a"]]], [[3, 1], [], [], [4, 3]], 5),
        ("Categorify", [pa.array([[9, 8], [8, 7]], pa.list_(pa.int16(), 2))], [[5, 3], [3, 4]], 6),
        ("Categorify", [pa.array([], pa.string())], [], 3),
    ],
)
def test_categorify(job, op, files, ids, size):
    out = job.run(one_node(op), *files)
    assert (out["x"], out.sizes) == (ids, [size])


def test_unknown_keys_spread_over_buckets(job):
    fitted = job.fit(one_node("Categorify: {num_buckets: 2}"), ["a"])
    out = job.transform(fitted, ["a", "z", None, "y"])
    assert (out["x"], out.sizes) == ([4, 2 + oracle.xxh64("z") % 2, 1, 2 + oracle.xxh64("y") % 2], [5])


def test_rare_list_elements_spread_over_buckets(job):
    out = job.run(one_node("Categorify: {num_buckets: 50, freq_threshold: 2}"), [[1, 1, 2], [None, 3]])
    assert out["x"] == [[52, 52, 2 + oracle.xxh64(2) % 50], [1, 2 + oracle.xxh64(3) % 50]]


@pytest.mark.parametrize("nulls", [pa.nulls(2), pa.nulls(2, pa.string())])
def test_a_fit_on_nothing_but_nulls(job, nulls):
    out = job.transform(job.fit(CATEGORIFY, nulls), ["q", None])
    assert (out["x"], out.sizes) == ([2, 1], [3])


@pytest.mark.parametrize(
    ("fit", "new", "ids"),
    [
        (pa.array([1], pa.int32()), pa.array([2**32 + 1, 1]), [2, 3]),
        (pa.array([1, -1]), pa.array([2**64 - 1, 1, None], pa.uint64()), [2, 4, 1]),
        (pa.array([2**64 - 1, 1], pa.uint64()), pa.array([-1, 1, None], pa.int8()), [2, 3, 1]),
        (pa.array([1]), pa.array([1.0, None]), [3, 1]),
        (pa.array(["a"]), pa.nulls(1), [1]),
    ],
)
def test_keys_of_another_width_compare_by_value(job, fit, new, ids):
    assert job.transform(job.fit(CATEGORIFY, fit), new)["x"] == ids


@pytest.mark.parametrize("op", ["Categorify", "HashBucket: {num_buckets: 9}"])
@pytest.mark.parametrize(("new", "message"), [([1.7], "cannot be read as int64"), (["1"], "was int64 in the fit")])
def test_keys_of_another_kind_are_refused(one_job, op, new, message):
    with pytest.raises(Refused, match=message):
        one_job.transform(one_job.fit(one_node(op), [1]), new)


def test_a_group_shares_its_vocabulary(job):
    out = job.run(one_node("Categorify", "[[item, history]]"), {"item": ["p", "q"], "history": [["q", "r"], []]})
    assert (out["item"], out["history"], out.sizes) == ([4, 3], [[3, 5], []], [6, 6])
    assert out.columns["item"]["vocabulary"] == out.columns["history"]["vocabulary"]
    assert out.columns["history"]["tags"] == ["list", "categorical"]


def test_a_group_mixes_widths_and_empty_columns(job):
    data = {"a": pa.array([1, 2], pa.int8()), "b": [2**40, 2], "c": pa.nulls(2)}
    out = job.run(one_node("Categorify", "[[a, b, c]]"), data)
    assert (out["a"], out["b"], out["c"]) == ([4, 3], [5, 3], [1, 1])


def test_settings_by_column(job):
    op = "Categorify: {freq_threshold: {a: 2}, max_size: {b_c: 4}, dtype: int64}"
    out = job.run(one_node(op, "[a, [b, c], d]"), {name: [1, 1, 2] for name in "abcd"})
    assert [out[name] for name in "abcd"] == [[3, 3, 2]] * 3 + [[3, 3, 4]]
    assert out.table["a"].type == pa.int64()


def test_ids_never_wrap(one_job):
    op = one_node("Categorify: {dtype: int8}")
    assert max(one_job.run(op, list(range(125)))["x"]) == 127
    with pytest.raises(Refused, match=r':3: Categorify needs 129 ids for "x", too many for int8'):
        one_job.run(op, list(range(126)))


def test_slots_follow_the_columns_and_not_the_rows_transformed(job):
    workflow = """
nodes:
  y: {columns: [y], ops: [Categorify], tags: [target]}
  keys: {columns: [user, item], ops: [Categorify]}
  hashed: {columns: [h], ops: [HashBucket: {num_buckets: 10}]}
output: [y, keys, hashed]"""
    data = pa.table({"item": ["i"] * 3, "h": [1, 2, 3], "user": ["u", "v", "w"], "y": [0, 1, 1]})
    out = job.transform(job.fit(workflow, data), data[:1])
    assert (out.schema["slots"], out.sizes) == (["user", "item", "h"], [6, 4, 10])


def test_hash_buckets_are_fixed_for_ever(job):
    # The published XXH64 of "a" and of "".
    expected = [0xD24EC4F1A98C6E5B % 1000, 0xEF46DB3751D8E999 % 1000, oracle.xxh64("é") % 1000, 0]
    out = job.run(one_node("HashBucket: {num_buckets: 1000}"), ["a", "", "é", None])
    assert (out["x"], out.sizes) == (expected, [1000])


def test_hashes_of_every_length(one_job):
    keys = ["".join(chr(33 + (7 * i + length) % 90) for i in range(length)) for length in range(140)]
    out = one_job.run(one_node("HashBucket: {num_buckets: 2000000011}"), keys)
    assert out["x"] == [oracle.xxh64(key) % 2000000011 for key in keys]


def test_an_integer_hashes_alike_at_any_width(job):
    data = {"a": pa.array([-7], pa.int32()), "b": [-7], "c": [[-7, None]]}
    out = job.run(one_node("HashBucket: {num_buckets: 97, reserve_ids: true}"), data)
    bucket = 2 + oracle.xxh64(-7) % 97
    assert (out["a"], out["b"], out["c"], out.sizes) == ([bucket], [bucket], [[bucket, 1]], [99] * 3)


def test_combinations_rank_by_count_and_then_by_their_members(job):
    table = events(80).append_column("n", pa.array([[-(2**63), -256, -255, -1, 0, 255, 256][i % 7] for i in range(80)]))
    for names in (["user", "shop"], ["n", "item"], ["price", "click", "user"]):
        rows = [
            tuple(None if oracle.is_missing(row[name]) else row[name] for name in names) for row in table.to_pylist()
        ]
        counts = Counter(row for row in rows if set(row) != {None})
        ranked = sorted(counts, key=lambda row: (-counts[row], [(x is not None, oracle.raw(x)) for x in row]))
        output = job.run(one_node("Categorify: {encode_type: combo}", f"[{names}]"), table)
        assert output.data == {"_".join(names): [ranked.index(row) + 3 if row in counts else 1 for row in rows]}


def test_combinations_never_run_together(job):
    data = {"a": ["a", "ab", "a\0", "", None, None], "b": ["bc", "c", "bc", None, "", None]}
    fitted = job.fit(one_node("Categorify: {encode_type: combo}", "[[a, b]]"), data)
    assert job.transform(fitted, data)["a_b"] == [5, 7, 6, 4, 3, 1]
    assert job.transform(fitted, {"a": ["a"], "b": ["\0bc"]})["a_b"] == [2]


def test_a_supplied_vocabulary_keeps_its_order_and_its_ids(job):
    workflow = one_node("Categorify: {vocabs: {x: t}}", None, {"t": job.text("title,x\nC,30\nA,10\nB,20\n")})
    output = job.run(workflow, [10, 10, 30, 99, None])
    assert (output["x"], output.sizes) == ([4, 4, 3, 2, 1], [6])
    with pytest.raises(Refused, match="keeps the ids that it was fitted with"):
        job.transform(job.fit(workflow, [1]), [1], flags=["--table", f"t={job.file([1])}"])
    with pytest.raises(Refused, match="finds the key 'p' twice"):
        job.run(one_node("Categorify: {vocabs: {x: t}}", None, {"t": job.file({"only": ["p", "q", "p"]})}), ["p"])


def test_one_id_range_gives_each_column_its_own_reserved_ids(job):
    fitted = job.fit(one_node("Categorify: {single_table: true}"), {"a": ["p", "q"], "b": [7, 7]})
    output = job.transform(fitted, {"a": ["p", "q", None, "z"], "b": [7, 7, None, 0]})
    assert (output.data, output.sizes) == ({"a": [3, 4, 1, 2], "b": [8, 8, 6, 7]}, [9, 9])


SHARED = """
nodes:
  item: {columns: [item], ops: [Categorify: {vocabulary: items}]}
  history: {columns: [history], ops: [Categorify: {vocabulary: items%s}]}
output: [item, history]
"""


def test_a_vocabulary_is_shared_across_nodes(job):
    output = job.run(SHARED % "", {"item": ["p", "q"], "history": [["q", "r"], []]})
    assert (output.data, output.sizes) == ({"item": [4, 3], "history": [[3, 5], []]}, [6, 6])
    assert output.columns["item"]["vocabulary"] == output.columns["history"]["vocabulary"]
    with pytest.raises(Refused, match=r'yaml:4: Categorify cannot share "items": .* differ in freq_threshold'):
        job.run(SHARED % ", freq_threshold: 2", {"item": ["p"], "history": [["q"]]})


def test_a_vocabulary_is_shared_across_a_groupby(job):
    workflow = """
nodes:
  a: {columns: [a], ops: [Categorify: {vocabulary: v}]}
  rest: {exclude: [a]}
  grouped: {from: [a, rest], ops: [Groupby: {groupby_cols: k, aggs: {a: list, b: last}}]}
  b: {from: [grouped], columns: [b_last], ops: [Categorify: {vocabulary: v}]}
  list: {from: [grouped], columns: [a_list]}
output: [list, b]"""
    output = job.run(workflow, {"k": [1, 1, 2], "a": ["p", "q", "r"], "b": ["z", "r", "s"]})
    assert output.data == {"a_list": [[4, 5], [3]], "b_last": [3, 6]}
    with pytest.raises(Refused, match="depend on its own ids"):
        job.run(one_node("Categorify: {vocabulary: v}, Categorify: {vocabulary: v}"), [1])


def test_crosses_hash_their_members_hashes_in_order(job):
    table = events().append_column("same", events()["shop"])
    output = job.run(one_node("HashedCross: {num_buckets: 1009}", "[[user, shop], [shop, user], [shop, same]]"), table)
    for name in output.data:
        hashes = [
            [0 if row[member] is None else oracle.xxh64(row[member]) for member in name.split("_X_")]
            for row in table.to_pylist()
        ]
        assert output[name] == [oracle.xxh64(struct.pack("<QQ", *pair)) % 1009 for pair in hashes]
    assert output.schema["slots"] == ["user_X_shop", "shop_X_user", "shop_X_same"]
    assert output.sizes == [1009] * 3
