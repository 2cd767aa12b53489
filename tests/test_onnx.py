import json
import re

import numpy as np
import onnx
import pyarrow as pa
import pytest
from helpers import Refused, close, etl, one_node
from onnx import TensorProto, helper, numpy_helper
from test_every_op import workflow_for
from test_large_workflows import ADDING_300
from test_sql import CASES, TABLE
from ways import by_onnx

from etlcli import Workflow, ops
from etlcli.ops.registry import OPS

pytestmark = pytest.mark.slow


def exported(job, fitted, *flags):
    etl("export", "onnx", fitted, "-o", folder := job.path(), *flags)
    for path in folder.glob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    return folder


def agrees(job, fitted, table, *flags):
    out = job.transform(fitted, table, flags=["--as", "serve"])
    expected = out.table.select([name for name, column in out.columns.items() if "target" not in column["tags"]])
    actual = by_onnx(exported(job, fitted, *flags), table, expected.schema)
    assert close(actual.to_pydict(), expected.to_pydict())


ACROSS_ROWS = {"DifferenceLag", "Dropna", "Filter", "Groupby", "Window"}
NO_OPERATORS = {
    "Cast",
    "ColumnSimilarity",
    "HashBucket",
    "SplitString",
}  # Their examples work on text, or on lists of it.


@pytest.mark.parametrize("name", OPS)
def test_every_op_agrees_or_is_refused_by_name(cpu, name):
    table = pa.table(OPS[name].example.given)
    fitted = cpu.fit(workflow_for(name, cpu), table)
    table = pa.concat_tables([table, pa.table({x.name: pa.nulls(1, x.type) for x in table.schema})])
    if name in ACROSS_ROWS | NO_OPERATORS:
        with pytest.raises(Refused, match=f"{name} (cannot be exported to ONNX|drops rows)"):
            exported(cpu, fitted)
    else:
        agrees(cpu, fitted, table)


BEYOND_ONNX = r"\b[sp]\b|digits|stamp\b|varchar|str[fp]time|list_(?!extract|element|slice|transform)|array_(?!extract|slice|length)|IN l|l, NULL|MONTH|YEAR|'(month|quarter|year)', [dt]\)"


@pytest.mark.parametrize("sql", CASES)
def test_sql_agrees_or_is_refused(cpu, sql):
    Workflow("*" >> ops.Compute(sql, "result")).fit(TABLE).save(fitted := cpu.path())
    try:
        agrees(cpu, fitted, TABLE)
    except Refused as refusal:
        assert "reads no column" in str(refusal) or (
            "Compute cannot be exported" in str(refusal) and re.search(BEYOND_ONNX, sql)
        )


@pytest.mark.parametrize(
    "ops",
    [
        "Categorify",
        "Categorify: {freq_threshold: 999}",
        "Categorify: {single_table: true, dtype: int16}, Cast: {dtype: int64}",
        "CountEncode",
    ],
)
def test_keys_of_every_type(cpu, ops):
    table = TABLE.select(["i", "u", "big", "x", "f", "b", "s", "l", "w", "t", "d"])
    agrees(cpu, cpu.fit(one_node(ops), table[:9]), table)


@pytest.mark.parametrize(
    ("ops", "columns"),
    [
        ("HashBucket: {num_buckets: 2147483629}", "[i, u, big, l, d]"),
        ("Categorify: {num_buckets: 7, freq_threshold: 9}", "[i, j, l]"),
        ("HashedCross: {num_buckets: 1000003}", "[[i, j], [i, j, u, big], [i, j, u, big, small, d, t, z, ms]]"),
        ("ListSlice: {start: -3, pad: true, pad_side: left}", "[l, w]"),
        ("ListSlice: {start: 1, end: 3, pad: true}", "[l]"),
        ("FillMissing, Normalize", "[l]"),
        (
            "TimeParts: {parts: [quarter, month, week, day, dayofyear, dayofweek, hour, minute, second, weekend]}",
            "[t, d]",
        ),
    ],
)
def test_ops_in_depth(cpu, ops, columns):
    agrees(cpu, cpu.fit(one_node(ops, columns), TABLE), TABLE)


RANKER = """
nodes:
  dense: {columns: [a, time], ops: [FillMissing, Normalize]}
  log: {columns: [b], ops: [FillMissing, LogOp]}
  ids: {columns: [k], ops: [Categorify]}
  buckets: {columns: [a], ops: [Bucketize: {boundaries: [2]}, Rename: {name: size}]}
output: [dense, log, ids, buckets]
"""
ROWS = pa.table(
    {
        "a": [1.0, None, 5],
        "time": [1_700_000_000, 1_700_000_001, 1_700_000_003],
        "b": [0, 7, None],
        "k": ["x", "y", None],
    }
)


def test_a_deep_workflow_agrees_or_is_refused(cpu):
    table = pa.table({"x": [1, None], "s": ["a", "b"]})
    agrees(cpu, cpu.fit(one_node(ADDING_300, "[x]"), table), table.select(["x"]))
    with pytest.raises(Refused, match="HashBucket cannot be exported"):
        exported(cpu, cpu.fit(one_node(f"HashBucket: {{num_buckets: 9}}, {ADDING_300}", "[s]"), table))


def test_a_failed_check_stops_the_graph_or_shows_in_the_cut_one(cpu):
    fitted, bad = cpu.fit(RANKER, ROWS), ROWS.set_column(2, "b", pa.array([0, -3, None]))
    with pytest.raises(Exception, match='LogOp needs finite values above -1, but "b" holds'):
        by_onnx(exported(cpu, fitted), bad)
    assert by_onnx(exported(cpu, fitted, "--split"), bad)["failed"].tolist() == [[False], [True], [False]]


# From the table in onnx-tensorrt's docs/operators.md for TensorRT 10.0: what it lacks, of all that the export uses.
NOT_IN_TENSORRT = {"LabelEncoder", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "StringConcat"}


def test_the_part_after_the_cut_is_arithmetic_that_survives_float32(cpu):
    agrees(cpu, fitted := cpu.fit(RANKER, ROWS), ROWS, "--split")
    graph = onnx.load(exported(cpu, fitted, "--split") / "tensorrt.onnx").graph
    kinds = {node.op_type for node in graph.node}
    assert {"Log", "Sub", "Div"} <= kinds and not kinds & NOT_IN_TENSORRT
    assert {x.type.tensor_type.elem_type for x in graph.input} <= {
        TensorProto.BOOL,
        TensorProto.INT64,
        TensorProto.DOUBLE,
    }
    assert not any(1e6 < abs(numpy_helper.to_array(x)).max() < 1e30 for x in graph.initializer)


def model(job, width=3, ids="k"):
    """score = dense . [1, 10, 100] + [0, 0, 0, 1000, 2000][k], in an old opset."""
    weights = [
        numpy_helper.from_array(np.array(x, "float32"), name)
        for name, x in [("w", [[1], [10], [100]]), ("e", [[0], [0], [0], [1000], [2000]])]
    ]
    nodes = [
        helper.make_node("MatMul", ["dense", "w"], ["a"]),
        helper.make_node("Gather", ["e", ids], ["b"]),
        helper.make_node("Add", ["a", "b"], ["score"]),
    ]
    inputs = [
        helper.make_tensor_value_info("dense", TensorProto.FLOAT, ["n", width]),
        helper.make_tensor_value_info(ids, TensorProto.INT64, ["n"]),
    ]
    graph = helper.make_graph(
        nodes, "m", inputs, [helper.make_tensor_value_info("score", TensorProto.FLOAT, ["n", 1])], weights
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7), path := job.path(".onnx")
    )
    return path


@pytest.mark.parametrize("flags", [[], ["--split"]])
def test_in_front_of_a_model(cpu, flags):
    out = cpu.run(RANKER, ROWS)
    expected = np.array([out[x] for x in ("a", "time", "b")]).T @ [1, 10, 100] + [1000, 2000, 0]
    folder = exported(cpu, out.folder, "--model", model(cpu), *flags)
    assert by_onnx(folder, ROWS)["score"].ravel() == pytest.approx(expected)
    assert json.loads((folder / "onnx.json").read_text())["workflow_id"] == out.schema["workflow_id"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"width": 4}, '4 values a row of "dense", and the workflow gives 3'),
        ({"ids": "kk"}, 'did you mean "k"'),
        ({"ids": "b"}, "cannot hold the float32"),
    ],
)
def test_a_model_that_takes_something_else(cpu, settings, message):
    with pytest.raises(Refused, match=message):
        exported(cpu, cpu.fit(RANKER, ROWS), "--model", model(cpu, **settings))
