import json
import os
import shutil
import socket
import struct
import threading

import jsonschema
import psutil
import pytest
from confluent_kafka import Producer
from helpers import Job, Refused, etl, one_node
from hypothesis import given
from hypothesis import strategies as st
from ways import Client, eventually, served

from etlcli.serving import kafka

pytestmark = pytest.mark.slow

WORKFLOW = """
nodes:
  ids: {columns: [k, n, tags], ops: [Categorify]}
  x: {columns: [x], ops: [LogOp]}
  y: {columns: [y], tags: [target]}
output: [ids, x, y]
"""
ROW = {"k": "a", "n": 1, "tags": [5, 6], "x": 0}
INFER = "/v2/models/etl/infer"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    fitted = Job(tmp_path_factory.mktemp("serve"), "cpu").fit(
        WORKFLOW, {"k": ["a"], "n": [1], "tags": [[5]], "x": [1.0], "y": [1]}
    )
    with served(fitted, "--max-request-size", "1MB") as client:
        client.workflow_id = json.loads((fitted / "manifest.json").read_text())["output"]["workflow_id"]
        yield client


def tensor(name, datatype, data, shape=None):
    return {"name": name, "datatype": datatype, "data": data, "shape": shape or [len(data)]}


TENSORS = [
    tensor("k", "BYTES", ["a"]),
    tensor("n", "INT32", [1]),
    tensor("tags", "INT64", [[5, 6]], [1, 2]),
    tensor("x", "FP32", [0]),
]


def test_rows_and_their_description(client):
    status, answer, headers = client.send("/transform", {"rows": [ROW] * 5000})
    assert (status, answer) == (
        200,
        {"workflow_id": client.workflow_id, "rows": [{"k": 3, "n": 3, "tags": [3, 2], "x": 0}] * 5000},
    )
    assert headers["etl-workflow-id"] == client.workflow_id
    post = client.send("/openapi.json")[1]["paths"]["/transform"]["post"]
    takes, gives = (x["content"]["application/json"]["schema"] for x in (post["requestBody"], post["responses"]["200"]))
    jsonschema.validate({"rows": [ROW]}, takes)
    jsonschema.validate(answer | {"rows": answer["rows"][:1]}, gives)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"rows": [ROW | {"n": []}]}, takes)


def test_binary_tensors(client):
    sizes = {"k": struct.pack("<I", 1) + b"a", "n": struct.pack("<i", 7)}
    inputs = [
        {**x, "data": None, "parameters": {"binary_data_size": len(sizes[x["name"]])}} if x["name"] in sizes else x
        for x in TENSORS
    ]
    head = json.dumps(
        {"id": "r1", "inputs": inputs, "outputs": [{"name": "k", "parameters": {"binary_data": True}}, {"name": "n"}]}
    ).encode()
    status, body, headers = client.send(
        INFER, head + b"".join(sizes.values()), **{"Inference-Header-Content-Length": len(head)}
    )
    answer = json.loads(body[: int(headers["Inference-Header-Content-Length"])])
    assert (status, body[-4:], answer["outputs"][1]["data"], answer["id"]) == (200, struct.pack("<i", 3), [2], "r1")
    assert answer["parameters"] == {"workflow_id": client.workflow_id}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/transform", b"{", 400, "not JSON"),
        ("/transform", b"[" * 100_000, 400, "not JSON"),
        ("/transform", [ROW], 400, '"rows"'),
        ("/transform", {"rows": [ROW, ROW | {"n": "one"}]}, 400, 'row 2: the field "n"'),
        ("/transform", {"rows": [ROW | {"tags": 5}]}, 400, 'the field "tags" cannot be read as a list'),
        ("/transform", {"rows": [ROW | {"x": -2}]}, 400, '"x" holds -2'),
        ("/transform", {"rows": [{"k": "a"}]}, 400, "have no field"),
        (INFER, {"inputs": TENSORS[1:]}, 400, 'no field "k"'),
        (INFER, {"inputs": [*TENSORS, tensor("K", "BOOL", [True])]}, 400, 'did you mean "k"'),
        (INFER, {"inputs": [*TENSORS, TENSORS[0]]}, 400, '"k" comes twice'),
        (INFER, {"inputs": [tensor("k", "BYTES", ["a", "b"]), *TENSORS[1:]]}, 400, '"k" 2'),
        (INFER, {"inputs": [tensor("n", "INT8", [300])]}, 400, '"n" does not hold INT8'),
        (INFER, {"inputs": [tensor("n", "INT64", [1.5])]}, 400, '"n" does not hold INT64'),
        (INFER, {"inputs": [tensor("tags", "INT64", [], [2**31 - 1, 0])]}, 400, '"tags" does not hold'),
        (INFER, {"inputs": [*TENSORS, tensor("tags__length", "INT64", [3])]}, 400, "from -1 to 2"),
        (INFER, {"inputs": [*TENSORS, tensor("k__missing", "INT64", [1])]}, 400, '"k__missing" is BOOL'),
        (INFER, {"inputs": TENSORS, "outputs": [{"name": "y"}]}, 400, 'no output "y"'),
        (INFER, {"inputs": [{"name": "k"}]}, 400, "inputs.0.datatype"),
        ("/v2/models/other/infer", {}, 404, "the model here is etl"),
        ("/transform", None, 405, "Method"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_fault(client, path, body, status, message):
    got, answer, headers = client.send(path, body)
    assert got == status and message in answer["error"] and headers["etl-workflow-id"] == client.workflow_id


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "rows"]), inner),
    max_leaves=4,
)


@given(
    st.lists(
        st.tuples(st.sampled_from(list(ROW)), st.sampled_from(["data", "shape", "datatype", "parameters"]), JSON),
        min_size=8,
        max_size=8,
    )
)
def test_no_request_is_the_servers_fault(client, changes):
    for name, part, value in changes:
        assert client.send("/transform", {"rows": [ROW | {name: value}]})[0] in (200, 400)
        assert client.send(INFER, {"inputs": [x | {part: value} if x["name"] == name else x for x in TENSORS]})[0] in (
            200,
            400,
        )


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 99999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n100000\r\n" + b" " * 0x100000]
)
def test_a_large_body_is_refused_before_its_end(client, framing):
    with socket.create_connection(("127.0.0.1", client.port), 30) as connection:
        connection.sendall(b"POST /transform HTTP/1.1\r\nHost: x\r\n" + framing)
        assert connection.recv(20).startswith(b"HTTP/1.1 413")


def test_it_listens_on_loopback_alone(client):
    assert {x.laddr.ip for x in psutil.net_connections() if x.laddr.port == client.port and x.status == "LISTEN"} == {
        "127.0.0.1"
    }


@pytest.mark.parametrize("workers", [1, 2])
def test_metrics_by_column(cpu, workers):
    with served(cpu.fit(one_node("Categorify"), {"a": [1], "b": [1], "c": [[1]]}), "--workers", workers) as client:
        for _ in range(5):
            client.rows([{"a": 1, "b": 9, "c": [1, 8, 9]}, {"a": None, "b": 8, "c": None}])
        expected = {
            "out_of_vocabulary": [0, 10, 10],
            "lookups": [10, 10, 15],
            "missing": [5, 0, 5],
            "values": [10, 10, 10],
        }
        eventually(
            lambda: (
                {name: [client.metric(f'etl_{name}_total{{column="{x}"}}') for x in "abc"] for name in expected}
                == expected
            )
        )
        assert client.metric('etl_request_seconds_count{route="transform",status="200"}') == 5


def test_a_new_workflow_is_swapped_in_and_a_broken_one_is_not(cpu):
    first, second, broken = (cpu.fit(one_node("Categorify"), keys) for keys in ([1], [0, 1], [-1, 0, 1]))
    (vocabulary := broken / "vocabularies/000-x.pqt").write_bytes(vocabulary.read_bytes()[:-9])
    (link := cpu.path()).symlink_to(first)
    answers, done = [], threading.Event()

    def point_at(folder):
        (new := cpu.path()).symlink_to(folder)
        os.replace(new, link)

    def ask(own):
        while not done.wait(0.002):
            answers.append(own.send("/transform", {"rows": [{"x": 1}]})[1])

    with served(link) as client:
        (asking := threading.Thread(target=ask, args=[Client(client.port)])).start()
        try:
            point_at(broken)
            eventually(lambda: client.metric('etl_reloads_total{result="rejected"}'))
            shutil.rmtree(first)
            point_at(second)
            eventually(lambda: answers and answers[-1]["rows"] == [{"x": 4}])
        finally:
            done.set()
            asking.join()
        assert "it was changed" in client.log.read_text()
    assert (
        len({(answer["workflow_id"], answer["rows"][0]["x"]) for answer in answers})
        == len({x["workflow_id"] for x in answers})
        == 2
    )


@pytest.fixture
def topic():
    """On librdkafka's mock cluster, which speaks the protocol and is not a real broker."""
    cluster = Producer({"test.mock.num.brokers": 1})
    [broker] = cluster.list_topics("deltas", timeout=30).brokers.values()
    yield f"kafka://127.0.0.1:{broker.port}/deltas"
    del cluster


def test_deltas_are_applied_in_order_once_and_never_across_a_gap(cpu, topic, monkeypatch):
    monkeypatch.setattr(kafka, "MESSAGE_BYTES", 500)
    workflow = "nodes: {k: {columns: [k], ops: [Categorify: {freq_threshold: 2}]}, c: {columns: [k], ops: [CountEncode]}}\noutput: [k, c]"
    days, commands = [cpu.fit(workflow, {"k": ["day 0"] * 2})], []
    for day in range(1, 5):
        data = cpu.file({"k": [f"day {day}"] * (day + 1) + ["rare"]})
        commands.append(["update", days[-1], data, "-o", folder := cpu.path(), *["--refit", "c"] * (day == 2)])
        etl(*commands[-1])
        days.append(folder)
    ids = [json.loads((folder / "manifest.json").read_text())["output"]["workflow_id"] for folder in days]

    def publish(*numbers):
        for day in numbers:
            etl(*commands[day - 1], "--resume", "--publish", topic)

    def serves(client, day):
        eventually(lambda: client.send("/v2/health/ready")[2]["etl-workflow-id"] == ids[day])
        keys = ["rare", *(f"day {i}" for i in range(5))]
        assert client.rows([{"k": key} for key in keys]) == cpu.transform(days[day], {"k": keys}).table.to_pylist()

    with served(days[0], "--follow", topic) as client:
        publish(1, 1, 3)
        eventually(lambda: client.metric("etl_delta_gap"))
        serves(client, 1)
        assert f"There is a gap: the delta to {ids[3]} follows {ids[2]}" in client.log.read_text()
        publish(2, 1)
        serves(client, 3)
        assert not client.metric("etl_delta_gap")
    publish(4)
    with served(days[1], "--follow", topic) as restarted:
        serves(restarted, 4)


def test_a_damaged_delta_is_rejected_and_can_be_sent_again(cpu, topic):
    monday = cpu.fit(one_node("Categorify"), [1])
    etl(*(command := ["update", monday, cpu.file([2]), "-o", tuesday := cpu.path()]))
    whole = (keys := tuesday / "delta/vocabularies/000-x.pqt").read_bytes()
    with served(monday, "--follow", topic) as client:
        shutil.copy(monday / "vocabularies/000-x.pqt", keys)
        etl(*command, "--resume", "--publish", topic)
        eventually(lambda: client.metric('etl_reloads_total{result="rejected"}'))
        assert client.rows([{"x": 2}]) == [{"x": 2}]
        keys.write_bytes(whole)
        etl(*command, "--resume", "--publish", topic)
        eventually(lambda: client.rows([{"x": 2}]) == [{"x": 4}])


def test_mistakes_stop_it_from_starting(cpu):
    with pytest.raises(Refused, match="Dropna drops rows"):
        etl("serve", cpu.fit(one_node("Dropna"), [1]))
    with pytest.raises(Refused, match="a topic is kafka://") as refusal:
        etl("serve", cpu.fit(one_node(), [1]), "--follow", "kafka://me:secret@127.0.0.1/t")
    assert "secret" not in str(refusal.value)
