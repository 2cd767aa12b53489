import datetime
import pickle
import runpy
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from example_requests import RAW_FILES, prepared
from helpers import ROOT, Refused, close, etl, one_node
from hypothesis import given
from hypothesis import strategies as st
from test_every_op import workflow_for
from test_sql import CASES, TABLE
from ways import by_onnx, served

from etlcli import EtlError, Workflow, ops
from etlcli.online import tables
from etlcli.ops.registry import OPS
from etlcli.stats.key_file import KeyFile


def fitted_on(data, *chain, **settings):
    node = list(data)
    for op in chain:
        node = node >> op
    return Workflow(node, **settings).fit(pa.table(data))


@pytest.mark.slow
@pytest.mark.parametrize("name", RAW_FILES)
def test_every_way_agrees_on_the_examples(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["generate.py", "data"])
    runpy.run_path("examples/generate.py", run_name="__main__")
    fitted, table, expected = prepared(name, lambda line: etl(*shlex.split(line)))
    rows = expected.to_pylist()
    assert Workflow.load(fitted).transform_rows(table.to_pylist()) == rows
    with served(fitted) as client:
        assert client.rows(table.to_pylist()) == rows == client.infer(table, expected.schema).to_pylist()
    refused = {"avazu": "HashedCross", "yoochoose": "Groupby|DifferenceLag", "history": "Window", "retrieval": "Window"}
    if name in refused:
        with pytest.raises(Refused, match=f"({refused[name]}) cannot be exported to ONNX"):
            etl("export", "onnx", fitted, "-o", "graph")
        return
    etl("export", "onnx", fitted, "-o", "graph")
    assert close(by_onnx(Path("graph"), table, expected.schema).to_pylist(), rows)


@pytest.mark.parametrize("name", OPS)
def test_every_op_gives_rows_what_it_gives_a_file(cpu, name):
    table, text = pa.table(OPS[name].example.given), workflow_for(name, cpu)
    text = text.replace(f"{name}: {{", f"{name}: {{when: [train, eval, serve], ")
    fitted = cpu.fit(text, table)
    table = pa.concat_tables([table, pa.table({x.name: pa.nulls(1, x.type) for x in table.schema})])
    out, workflow = cpu.transform(fitted, table, flags=["--as", "serve"]), Workflow.load(fitted)
    expected = out.table.select([name for name, column in out.columns.items() if "target" not in column["tags"]])
    assert workflow.transform_rows(table.to_pylist()) == expected.to_pylist() and workflow.transform_rows([]) == []


def test_sql_gives_rows_what_it_gives_a_frame():
    nodes = ["*" >> ops.Compute(sql, f"r{i}") for i, sql in enumerate(CASES)]
    workflow = Workflow(sum(nodes[1:], nodes[0])).fit(TABLE)
    assert workflow.transform_rows(TABLE.to_pylist()) == workflow.transform(TABLE).to_pylist()


CHAINS = [
    [ops.FillMissing(), ops.Clip(min_value=0), ops.LogOp(), ops.Normalize()],
    [ops.FillMedian(add_binary_cols=True)],
    [ops.RobustScale()],
    [ops.Categorify(freq_threshold=2, num_buckets={"a": 3, "b": 4, "c": 5})],
    [ops.Categorify(single_table=True, dtype="int16")],
    [ops.HashBucket({"a": 3, "b": 2**31 - 9, "c": 1000})],
    [ops.Cast("float32"), ops.FillMedian(), ops.NormalizeMinMax(), ops.Categorify()],
    [ops.Cast("string"), ops.Categorify()],
]
NUMBERS = st.none() | st.integers(-3, 9) | st.integers(-(2**31), 2**31 - 1)


@given(st.sampled_from(CHAINS), st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS), min_size=1, max_size=5))
def test_stacked_columns_give_what_each_gives_alone(chain, rows):
    workflow = fitted_on(
        {"a": pa.array([1, 1, 5, None], "int32"), "b": pa.array([0, 7, 7, 8], "int32"), "c": [2, 3, 3, 3]}, *chain
    )
    rows = [dict(zip("abc", row, strict=True)) for row in rows]
    expected = workflow.transform(pa.Table.from_pylist(rows, pa.schema(dict.fromkeys("abc", pa.int64())))).to_pylist()
    assert workflow.transform_rows(rows) == expected == [workflow.transform_rows([row])[0] for row in rows]


@given(st.lists(st.tuples(*[st.none() | st.text("aé\0", max_size=10)] * 2), min_size=1, max_size=6))
def test_stacked_strings(rows):
    workflow = fitted_on({"a": ["", "a", "é" * 5, "a\0"], "b": ["a", "a", "aa", "é"]}, ops.Categorify())
    ids = [{"": 3, "a": 4, "a\0": 5, "é" * 5: 6, None: 1}, {"a": 3, "aa": 4, "é": 5, None: 1}]
    assert workflow.transform_rows([{"a": a, "b": b} for a, b in rows]) == [
        {"a": ids[0].get(a, 2), "b": ids[1].get(b, 2)} for a, b in rows
    ]


def test_an_error_names_its_own_column_and_row():
    workflow = fitted_on({"a": [1], "b": [1]}, ops.LogOp())
    with pytest.raises(EtlError, match=r'row 2: LogOp .* "b" holds -5'):
        workflow.transform_rows([{"a": 1, "b": 1}, {"a": 1, "b": -5}])


UTC_NOON = datetime.datetime(2020, 1, 2, 12, tzinfo=datetime.UTC)
TIMES = pa.array([UTC_NOON], pa.timestamp("ms", "UTC"))


@pytest.mark.parametrize(
    ("fitted", "spellings", "wrong"),
    [
        (
            pa.array([7], "int32"),
            [7, 7.0, "7", " 7", np.int8(7), np.float32(7), Decimal(7), b"7"],
            [7.5, "seven", [7], {}, 2**63, 2.0**60, "\ud800"],
        ),
        (["007"], ["007", b"007", np.str_("007")], [7.0, True, ["007"], b"\xff", "\ud800"]),
        (["12"], [12], []),
        (pa.array([2**64 - 1], "uint64"), [2**64 - 1, str(2**64 - 1)], [-1, 2**64]),
        (pa.array([0.1], "float32"), [0.1, "0.1", np.float32(0.1)], [1e300, 10**400, "x"]),
        ([True], [True, 1, "true", np.True_], [2, "maybe"]),
        (
            TIMES,
            [
                UTC_NOON,
                UTC_NOON.replace(tzinfo=None),
                "2020-01-02T14:00:00+02:00",
                "2020-01-02 12:00:00",
                1577966400000,
                np.datetime64("2020-01-02T12:00", "ns"),
            ],
            ["noon", UTC_NOON.replace(microsecond=1), 0.5],
        ),
        ([datetime.date(2020, 1, 2)], [datetime.date(2020, 1, 2), "2020-01-02", 18263], ["2020-02-30", 2**40]),
    ],
)
def test_a_key_in_any_spelling_of_its_type(fitted, spellings, wrong):
    workflow = fitted_on({"k": fitted}, ops.Categorify())
    assert (
        workflow.transform_rows([{"k": x} for x in [*spellings, None, float("nan")]])
        == [{"k": 3}] * len(spellings) + [{"k": 1}] * 2
    )
    assert all(workflow.transform_rows([{"k": x}]) == [{"k": 3}] for x in spellings)
    for value in wrong:
        with pytest.raises(EtlError, match='row 2: the field "k" cannot be read as'):
            workflow.transform_rows([{"k": None}, {"k": value}])


def test_text_is_read_as_the_files_were(cpu):
    settings = {
        "types": {"h": "hex", "t": "timestamp:%y%m%d", "x": "float64"},
        "null_values": {"s": ["?"]},
        "decimal": ",",
        "delimiter": ";",
    }
    workflow = Workflow.load(cpu.fit(one_node("Categorify", **settings), cpu.text("h;t;s;x\n0a;200102;a;1,5\n")))
    assert workflow.transform_rows(
        [{"h": "0a", "t": "200102", "s": "?", "x": "1,5"}, {"h": 10, "t": "", "s": "a", "x": "NA"}]
    ) == [
        {"h": 3, "t": 3, "s": 1, "x": 3},
        {"h": 3, "t": 1, "s": 3, "x": 1},
    ]


def test_values_may_outgrow_the_fitted_type_as_a_files_may():
    keys = fitted_on({"k": pa.array([1], "int8")}, ops.Categorify())
    assert keys.transform_rows([{"k": 2**40}]) == [{"k": 2}]
    prices = fitted_on({"a": [0, 2], "b": [0, 4]}, ops.NormalizeMinMax())
    assert prices.transform_rows([{"a": 1, "b": 0.5}, {"a": "0.5", "b": 1}]) == [
        {"a": 0.5, "b": 0.125},
        {"a": 0.25, "b": 0.25},
    ]
    with pytest.raises(EtlError, match='the output "k" cannot hold 300 in int8'):
        fitted_on({"k": pa.array([1], "int8")}).transform_rows([{"k": 300}])


@pytest.mark.parametrize(
    ("rows", "message"), [({"a": 1}, "must be a list"), ([[1]], "row 1 is"), ([{"b": 1}], 'no field "a"')]
)
def test_rows_of_the_wrong_shape(rows, message):
    with pytest.raises(EtlError, match=message):
        fitted_on({"a": [1]}).transform_rows(rows)


def test_arrays_in_and_out():
    data = {"k": ["a", "b"], "n": [1, 2], "x": [0.5, 1], "l": [[1], [1, 2]], "t": pa.array([1, 2], pa.timestamp("ns"))}
    node = (
        (["k", "n", "l"] >> ops.Categorify())
        + ["x", "t"]
        + (["l"] >> ops.ListSlice(2, pad=True) >> ops.Rename(name="two"))
    )
    times = np.array([5, "NaT"], "datetime64[ns]")
    given = {
        "k": np.array(["b", "z"]),
        "n": np.ma.masked_array([2, 1], [False, True]),
        "x": np.array([np.nan, 2], "float32"),
        "l": [np.array([2, 9]), None],
        "t": times,
    }
    result = Workflow(node).fit(pa.table(data)).transform_arrays(given)
    assert (
        np.isnan(result.pop("x")).tolist() == [True, False]
        and result["k"].dtype == np.int32
        and result["t"].dtype == times.dtype
    )
    assert {name: x.tolist() for name, x in result.items()} == {
        "k": [4, 2],
        "n": [4, 1],
        "l__values": [4, 2],
        "l__offsets": [0, 2, 2],
        "t": [5, None],
        "two": [[2, 9], [0, 0]],
    }
    with pytest.raises(EtlError, match='"n" has 1 rows, and "k" 2'):
        Workflow(node).fit(pa.table(data)).transform_arrays(given | {"n": [1]})


def test_threads_share_one_workflow():
    workflow = fitted_on({"a": list(range(999)), "b": list(map(str, range(999)))}, ops.Categorify())
    expected = workflow.transform(pa.table({"a": range(999), "b": list(map(str, range(999)))})).to_pylist()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda i: workflow.transform_rows([{"a": i, "b": str(i)}])[0], range(999))) == expected
    assert pickle.loads(pickle.dumps(workflow)).transform_rows([{"a": 0, "b": "0"}]) == expected[:1]


def test_large_tables_are_built_once_and_mapped(cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ETL_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(tables, "_MAPPED_FROM_BYTES", 0)
    side = cpu.file({"k": ["a long key", "b"], "tags": [["x", None], None]})
    fitted = cpu.fit(
        one_node("JoinExternal: {df_ext: t, on: k}, Categorify", tables={"t": side}), {"k": ["a long key", "b"]}
    )
    expected = [{"k": 3, "tags": [3, 1]}]
    assert Workflow.load(fitted).transform_rows([{"k": "a long key"}]) == expected
    with monkeypatch.context() as patch:
        patch.setattr(KeyFile, "blocks", None)
        (workflow := Workflow.load(fitted)).transform_rows([])
    assert str(cache) in Path("/proc/self/maps").read_text()
    shutil.rmtree(fitted)
    assert workflow.transform_rows([{"k": "a long key"}]) == expected


def test_an_altered_vocabulary_never_enters_the_cache(cpu, monkeypatch, tmp_path):
    monkeypatch.setenv("ETL_CACHE_DIR", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(tables, "_MAPPED_FROM_BYTES", 0)
    fitted = cpu.fit(one_node("Categorify"), [1, 2])
    pq.write_table(pa.table({"value": [2, 1]}), fitted / "vocabularies/000-x.pqt")
    with pytest.raises(EtlError, match="was changed"):
        Workflow.load(fitted).transform_rows([{"x": 1}])
    assert not list(cache.rglob("*.npy"))


def test_a_request_needs_no_dask(cpu):
    fitted = cpu.fit(one_node("Categorify"), {"x": ["a"]})
    script = f"import sys, etlcli; print(etlcli.Workflow.load({str(fitted)!r}).transform_rows([{{'x': 'a'}}]), 'dask' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[{'x': 3}] False\n"


@pytest.mark.slow
def test_what_the_files_read_as_missing_is_missing_in_every_way(cpu):
    text = "s,digits,n,x,other\na,07,1,0.5,1\n,-1,-1,-99.9,1\n?,,,,1\n"
    marks = {"s": ["?"], "digits": ["-1"], "n": ["-1", "none"], "x": ["-99.9"]}
    fitted = cpu.fit(one_node("Categorify", null_values=marks, types={"x": "float32"}), cpu.text(text))
    request = {"s": ["a", "", "?"], "digits": ["07", "-1", ""], "n": [1, -1, -1], "x": [0.5, -99.9, -99.9]}
    table, ids = pa.table(request | {"other": [1] * 3}), {name: [3, 1, 1] for name in request} | {"other": [3] * 3}
    workflow = Workflow.load(fitted)
    assert cpu.transform(fitted, cpu.text(text)).table.to_pydict() == ids
    assert workflow.transform_rows(table.to_pylist()) == pa.table(ids).to_pylist()
    arrays = {name: table[name].to_numpy() for name in ids} | {"x": np.float32(request["x"])}
    assert {name: x.tolist() for name, x in workflow.transform_arrays(arrays).items()} == ids
    [odd] = workflow.transform_rows([{"s": b"", "digits": -1, "n": "none", "x": "-99.90", "other": -1}])
    assert odd == {"s": 1, "digits": 1, "n": 1, "x": 2, "other": 2}
    etl("export", "onnx", fitted, "-o", graph := cpu.path())
    assert by_onnx(graph, table, pa.table(ids).schema).to_pydict() == ids


def test_a_request_keeps_the_text_that_parquet_kept(cpu):
    workflow = Workflow.load(cpu.fit(one_node("Categorify", null_values=["?"]), {"x": ["", "?"]}))
    assert workflow.transform_rows([{"x": ""}, {"x": "?"}]) == [{"x": 3}, {"x": 4}]
