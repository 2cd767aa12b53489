"""JSON Lines, Arrow IPC, ORC and Avro, and structs in any format."""

import datetime
import decimal
import gzip
import io
import json
import re
import uuid

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Refused, one_node
from pyarrow import orc

from etlcli import Workflow, ops
from etlcli.engine.budget import Budget
from etlcli.io.raw import json_lines

COPY = one_node()
ROWS = [
    {"id": 2**60 + 1, "user": {"zip": "007", "age": 1.5}, "tags": ["a", None], "events": [{"item": 4}, {"item": None}]},
    {"id": None, "user": None, "tags": None, "events": None},
    {"id": 3, "user": {"zip": "12", "age": None}, "tags": [], "events": [{"item": 5}]},
]
FLAT = {
    "id": [2**60 + 1, None, 3],
    "user.zip": ["007", None, "12"],
    "user.age": [1.5, None, None],
    "tags": [["a", None], None, []],
    "events.item": [[4, None], None, [5]],
}


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": k, "type": ["null", v]} for k, v in fields.items()]}


def avro(rows, codec="null", **fields):
    fastavro.writer(content := io.BytesIO(), record("row", **fields), rows, codec)
    return content.getvalue()


def in_format(kind):
    table, content = pa.Table.from_pylist(ROWS), io.BytesIO()
    if kind == "jsonl":
        return "\n".join(map(json.dumps, ROWS)).encode()
    if kind.startswith("avro"):
        events = {"type": "array", "items": record("event", item="int")}
        user, tags = record("user", zip="string", age="double"), {"type": "array", "items": ["null", "string"]}
        return avro(ROWS, kind.partition("-")[2], id="long", user=user, tags=tags, events=events)
    if kind in ("arrow", "arrows"):
        new = pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream
        with new(content, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table, max_chunksize=2)
    else:
        (orc if kind == "orc" else pq).write_table(table, content)
    return content.getvalue()


KINDS = ["jsonl", "arrow", "arrows", "orc", "avro-snappy", "avro-zstandard"]


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
def test_every_format_gives_the_same_columns(job, kind):
    file = job.text(in_format(kind), "")
    assert job.run(COPY, file).data == FLAT
    assert job.run(one_node("Categorify", "[user.zip, events]"), file).data == {
        "user.zip": [3, 1, 4],
        "events.item": [[3, 1], [], [4]],
    }


@pytest.mark.parametrize("kind", KINDS)
def test_compressed_and_beside_parquet(one_job, kind):
    out = one_job.run(COPY, one_job.text(gzip.compress(in_format(kind)), ".gz"), pa.Table.from_pylist(ROWS))
    assert out.data == {name: values * 2 for name, values in FLAT.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_was_cut_short_is_refused(one_job, kind):
    file = one_job.text(in_format(kind)[:-30], "")
    with pytest.raises(Refused, match=rf"{file}(: cannot be read|:3:\d+: is not a JSON object)"):
        one_job.run(COPY, file)


def test_frames_and_requests_may_hold_structs(one_job):
    fitted = Workflow(["user.zip", "events.item"] >> ops.Categorify()).fit(one_job.text(in_format("jsonl")))
    assert fitted.transform(pa.Table.from_pylist(ROWS)).to_pydict()["events.item"] == [[3, 1], [], [4]]
    assert fitted.transform_rows(ROWS[2:]) == [{"user.zip": 4, "events.item": [4]}]


def test_avro_logical_types_and_a_union_that_is_no_obstacle(one_job):
    row = {
        "t": datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC),
        "day": datetime.date(2024, 1, 31),
        "price": decimal.Decimal("1.50"),
        "key": str(uuid.UUID(int=7)),
        "kind": "buy",
    }
    fields = {
        "t": {"type": "long", "logicalType": "timestamp-millis"},
        "day": {"type": "int", "logicalType": "date"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 4, "scale": 2},
        "key": {"type": "string", "logicalType": "uuid"},
        "kind": {"type": "enum", "name": "kind", "symbols": ["view", "buy"]},
    }
    file = one_job.text(avro([row], **fields, odd={"type": "array", "items": ["int", "string"]}), ".avro")
    assert one_job.run(one_node("", list(row)), file).table.to_pylist() == [row]
    with pytest.raises(Refused, match='column "odd" is list<dense_union'):
        one_job.run(COPY, file)


@pytest.fixture(params=["sampled", "late"])
def lines(request, one_job, monkeypatch):
    """Writes JSON Lines. If late, only the first line is looked at before parsing, and each is a block of its own."""
    if request.param == "late":
        monkeypatch.setattr(json_lines, "_SAMPLE_BYTES", 1)
        monkeypatch.setattr(Budget, "batch_bytes", 1)
    return lambda *texts: one_job.text("".join(f"{text}\n" for text in texts), ".jsonl")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "18446744073709551615"], [1, 2**64 - 1]),
        (["1", "1234567890123456789012345"], ["1", "1234567890123456789012345"]),
        (["0.50", "9007199254740993"], ["0.50", "9007199254740993"]),
        (["1", "2.5"], [1.0, 2.5]),
        (["1", '"a \\"1\\" true"'], ["1", 'a "1" true']),
        (['"12"', '"13"'], ["12", "13"]),
        (["null", "true"], [None, True]),
        (['"2024-01-31"'], [datetime.date(2024, 1, 31)]),
        (["[1]", "[18446744073709551616]"], [["1"], ["18446744073709551616"]]),
    ],
)
def test_json_values_survive(one_job, lines, values, expected):
    assert repr(one_job.run(COPY, lines(*(f'{{"x": {value}}}' for value in values)))["x"]) == repr(expected)


def test_a_late_field_is_read_if_named_and_never_passed_over_in_silence(one_job, monkeypatch):
    monkeypatch.setattr(json_lines, "_SAMPLE_BYTES", 1)
    file = one_job.text('{"a": 1}\n' * 9 + '{"a": 2, "b": {"c": [3]}}\n')
    expected = {"a": [1] * 9 + [2], "b.c": [None] * 9 + [[3]]}
    assert one_job.run(one_node("", "[a, b.c]"), file).data == expected
    assert one_job.run(one_node(scan_json=True), file).data == expected
    with pytest.raises(Refused, match=r':10: the field "b" is new.*input\.scan_json'):
        one_job.run(COPY, file)


def test_a_json_file_may_lack_a_field_and_an_unused_one_may_be_odd(job):
    files = job.text('{"a": 1, "odd": [1]}\n{"a": 2, "odd": 3}\n'), job.text('{"b": "x"}\n')
    assert job.run(one_node("", "[a, b]"), *files).data == {"a": [1, 2, None], "b": [None, None, "x"]}
    with pytest.raises(Refused, match='column "odd" is neither a value nor a list'):
        job.run(COPY, *files)


@pytest.mark.parametrize(
    ("texts", "workflow", "message"),
    [
        (['{"a": 1}', "", '{"a": 2 3}'], COPY, ".jsonl:3:9: is not a JSON object"),
        (['[{"a": 1}]'], COPY, "`jq -c '.[]'` turns an array into JSON Lines"),
        (['{"a": 1}', '{"a": 1, "a": 2}'], COPY, ".jsonl:2: Column(/a) was specified twice"),
        (['{"a": [1]}', '{"a": [2, "x"]}'], one_node(types={"a": "int8"}), ".jsonl:2: column \"a\" holds 'x'"),
        (['{"a": 1}', '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}"], COPY, ".jsonl:2: is not a JSON object"),
    ],
    ids=range(5),
)
def test_bad_json_is_refused_with_its_place(one_job, lines, texts, workflow, message):
    with pytest.raises(Refused, match=re.escape(message)):
        one_job.run(workflow, lines(*texts))
