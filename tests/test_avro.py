"""Avro's decoder, against fastavro's, on random schemas and on damaged bytes."""

import decimal
import io
import random
import re

import fastavro
import pyarrow as pa
import pytest
from helpers import Refused, one_node

from etlcli.engine.budget import Budget
from etlcli.io.raw.avro.decoder import Decoder

TEXTS = ["", "a", "é€😀", "a\0", "long " * 40]
PRIMITIVES = {
    "boolean": [True, False],
    "int": [0, -1, 63, 64, -65, 2**31 - 1, -(2**31)],
    "long": [0, 1, 2**35, 2**63 - 1, -(2**63)],
    "float": [0.0, -1.5, 2.0**100, float("inf")],
    "double": [0.1, -1e308, 5e-324],
    "string": TEXTS,
    "bytes": [b"", b"\xff\x00", bytes(range(200))],
}


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": k, "type": v} for k, v in fields.items()]}


def some_type(rng, depth):
    """A schema, and a function that draws its values."""
    name = f"n{rng.getrandbits(60)}"
    kind = rng.choice([*PRIMITIVES, "enum", "fixed", "decimal", *["array", "map", "record", "union"] * 2 * depth])
    if kind in PRIMITIVES:
        return kind, lambda: rng.choice(PRIMITIVES[kind])
    if kind == "enum":
        return {"type": kind, "name": name, "symbols": ["x", "y", "z"]}, lambda: rng.choice("xyz")
    if kind == "fixed":
        return {"type": kind, "name": name, "size": (size := rng.choice([1, 3, 16]))}, lambda: rng.randbytes(size)
    if kind == "decimal":
        digits, base = rng.choice([3, 20, 38, 50]), rng.choice([{}, {"type": "fixed", "name": name, "size": 24}])
        schema = {"type": "bytes", "logicalType": kind, "precision": digits, "scale": 2} | base
        return schema, lambda: decimal.Decimal(f"{rng.choice([0, -1, 128, -129, 10**digits - 1, 1 - 10**digits])}e-2")
    inner, draw = some_type(rng, depth - 1)
    if kind == "array":
        return {"type": kind, "items": inner}, lambda: [draw() for _ in range(rng.choice([0, 1, 5]))]
    if kind == "map":
        return {"type": kind, "values": inner}, lambda: {key: draw() for key in rng.sample(TEXTS, rng.randrange(3))}
    if kind == "union" and not isinstance(inner, list):
        return rng.sample([inner, "null"], 2), lambda: draw() if rng.random() < 0.7 else None
    other, draw_other = some_type(rng, depth - 1)
    return record(name, a=inner, b=other), lambda: {"a": draw(), "b": draw_other()}


def written(schema, rows, **options):
    fastavro.writer(content := io.BytesIO(), schema, rows, **options)
    return content.getvalue()


def by_hand(schema, *blocks):
    """A file of these blocks, each a number of rows and their bytes."""
    header = written(schema, [])
    return header + b"".join(long(rows) + long(len(data)) + data + header[-16:] for rows, data in blocks)


def long(number):
    fastavro.schemaless_writer(content := io.BytesIO(), "long", number)
    return content.getvalue()


def at(value, path):
    if value is None or not path:
        return value
    return [at(item, path) for item in value] if isinstance(value, list) else at(value[path[0]], path[1:])


def some_file(rng):
    fields = {f"c{i}": some_type(rng, 3) for i in range(5)}
    rows = [{name: draw() for name, (_, draw) in fields.items()} for _ in range(rng.choice([1, 40]))]
    schema = record("row", **{name: schema for name, (schema, _) in fields.items()})
    return written(schema, rows, sync_interval=rng.choice([1, 300, 10**6]), sync_marker=bytes(range(16)))


def test_a_random_schema_gives_what_fastavro_reads(one_job, seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(Budget, "batch_bytes", rng.choice([4000, 1 << 20]))
    file = one_job.text(content := some_file(rng), ".avro")
    rows, names = list(fastavro.reader(io.BytesIO(content))), one_job.run(one_node(), file).table.column_names
    for chosen in (names, rng.sample(names, 2)):
        table = one_job.run(one_node("", chosen), file).table
        for name in chosen:
            assert table[name].to_pylist(maps_as_pydicts="strict") == [at(row, name.split(".")) for row in rows], name


def test_a_random_fault_is_refused_or_read_as_fastavro_reads_it(one_job, seed):
    rng = random.Random(seed)
    content = bytearray(some_file(rng))
    for _ in range(2):
        content[rng.randrange(content.index(bytes(range(16))) + 16, len(content))] = rng.choice([0, 1, 2, 127, 255])
    file = one_job.text(bytes(content), ".avro")
    try:
        table = one_job.run(one_node(), file).table
    except Refused as error:
        assert f"{file}: cannot be read as Avro" in str(error)
    else:
        rows = list(fastavro.reader(io.BytesIO(content)))
        for name in table.column_names:
            found, expected = table[name].to_pylist(maps_as_pydicts="strict"), [at(x, name.split(".")) for x in rows]
            assert repr(found) == repr(expected), name  # A NaN is not equal to itself.


def test_unions_widen_and_named_types_are_used_again(one_job):
    point = record("point", x="int")
    schema = record("row", n=["int", "null", "long"], t=["string", "bytes"], p=point, q=["null", "point"], none="null")
    rows = [
        {"n": 2**40, "t": "a", "p": {"x": 1}, "q": None, "none": None},
        {"n": None, "t": b"\xff", "p": {"x": 2}, "q": {"x": 4}, "none": None},
        {"n": 7, "t": "c", "p": {"x": 3}, "q": {"x": 5}, "none": None},
    ]
    assert one_job.run(one_node(), one_job.text(written(schema, rows), ".avro")).data == {
        "n": [2**40, None, 7],
        "t": [b"a", b"\xff", b"c"],
        "p.x": [1, 2, 3],
        "q.x": [None, 4, 5],
        "none": [None] * 3,
    }


def test_a_record_that_holds_itself_is_passed_over(one_job):
    schema = record("row", tree=record("tree", below={"type": "array", "items": "tree"}, n="int"), last="string")
    leaf = {"below": [], "n": 9}
    rows = [{"tree": {"below": [{"below": [leaf, leaf], "n": 8}, leaf], "n": n}, "last": str(n)} for n in (1, 2)]
    out = one_job.run(one_node("", "[tree.n, last]"), one_job.text(written(schema, rows), ".avro"))
    assert out.data == {"tree.n": [1, 2], "last": ["1", "2"]}


def test_missing_records_of_many_fields_are_decoded_a_few_at_a_time(one_job, monkeypatch):
    sizes, table = [], Decoder.table

    def measured(*arguments):
        sizes.append((decoded := table(*arguments)).nbytes)
        return decoded

    monkeypatch.setattr(Decoder, "table", measured)
    monkeypatch.setattr(Budget, "batch_bytes", 1 << 18)
    schema = record("row", x=["null", record("wide", **{f"f{i}": "long" for i in range(50)})])
    out = one_job.run(one_node(), one_job.text(by_hand(schema, (5000, bytes(5000))), ".avro"))
    assert out["x.f49"] == [None] * 5000 and max(sizes) < 1 << 19 < sum(sizes)


def test_an_array_may_come_in_blocks_that_give_their_sizes(one_job):
    array = long(-2) + long(2) + long(5) + long(6) + long(1) + long(7) + long(0)
    content = by_hand(record("row", x={"type": "array", "items": "int"}), (0, b""), (2, array + long(0)))
    assert one_job.run(one_node(), one_job.text(content, ".avro"))["x"] == [[5, 6, 7], []]


def test_a_logical_type_on_the_wrong_kind_of_value_is_ignored(one_job):
    content = by_hand(record("row", x={"type": "string", "logicalType": "date"}), (1, long(1) + b"a"))
    assert one_job.run(one_node(), one_job.text(content, ".avro")).table["x"] == pa.chunked_array([["a"]])


@pytest.mark.parametrize(
    ("schema", "blocks", "message"),
    [
        ("long", [(1, long(1)), (2, long(1) + b"\x80")], "row 3 is damaged"),
        ("long", [(1, b"\x80" * 11 + b"\0")], "row 1 is damaged"),
        ("long", [(-1, b"")], "row 1 is damaged"),
        ("long", [(2**20, long(1))], "row 2 is damaged"),
        ("null", [(2**60, b"")], "row 1 is damaged"),
        ("long", [(1, long(1) * 2)], "a block has bytes left over, at or before row 1"),
        ("int", [(1, long(2**31))], "2147483648 not in range"),
        ("double", [(1, bytes(7))], "row 1 is damaged"),
        ("string", [(1, long(-1))], "row 1 is damaged"),
        ("string", [(1, long(2**62) + b"a")], "row 1 is damaged"),
        ("string", [(1, long(1) + b"\xff")], "Invalid UTF8"),
        (["null", "int"], [(1, long(2))], "row 1 is damaged"),
        ({"type": "enum", "name": "e", "symbols": ["a"]}, [(1, long(-1))], "out of bounds"),
        ({"type": "array", "items": "null"}, [(1, long(2**62) + long(0))], "row 1 is damaged"),
        ({"type": "bytes", "logicalType": "decimal", "precision": 2}, [(1, long(1) + b"\x7f")], "precision"),
        ({"type": "bytes", "logicalType": "decimal", "precision": 2}, [(1, long(17) + b"\1" + bytes(16))], "2 digits"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_damage_is_refused(one_job, schema, blocks, message):
    with pytest.raises(Refused, match=f"cannot be read as Avro: .*{re.escape(message)}"):
        one_job.run(one_node(), one_job.text(by_hand(record("row", x=schema), *blocks), ".avro"))


def test_endless_nesting_is_refused(one_job):
    schema = record("row", x="int", link=record("link", next=["null", "link"]))
    content = by_hand(schema, (1, long(1) + long(1) * 5000 + long(0)))
    with pytest.raises(Refused, match="row 1 is damaged, or is nested over 500 deep"):
        one_job.run(one_node("", "[x]"), one_job.text(content, ".avro"))
