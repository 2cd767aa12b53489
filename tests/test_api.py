"""The Python API."""

import gc
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from events import events
from helpers import ROOT, Output, close, etl, one_node

from etlcli import ColumnSelector, EtlError, Workflow, ops
from etlcli.stats.key_file import KeyFile

DATA = pa.table(
    {"k": ["b", "a", "b", None], "n": [2**53 + 1, None, 3, 4], "l": [[1], [], [1, 2], None], "y": [1, 0, 0, 1]}
)
ROW_WISE = (["k", "l"] >> ops.Categorify()) + ["n"]
ROW_WISE_RESULT = {"k": [3, 4, 3, 1], "l": [[3], [], [3, 4], []], "n": [2**53 + 1, None, 3, 4]}
GROUPED = ["y", "n"] >> ops.Groupby("y", aggs={"n": ["list", "count"]})
GROUPED_RESULT = {"y": [1, 0], "n_list": [[2**53 + 1, 4], [None, 3]], "n_count": [2, 1]}


def frame_of(kind, table, device):
    if "cudf" in kind:
        if device != "gpu":
            pytest.skip("needs a GPU")
        frame = pytest.importorskip("cudf").DataFrame.from_arrow(table)
        return __import__("dask_cudf").from_cudf(frame, 2) if kind == "dask-cudf" else frame
    if "polars" in kind:
        frame = pytest.importorskip("polars").from_arrow(table)
        return frame.lazy() if kind == "lazy polars" else frame
    frame = table if kind == "arrow" else table.to_pandas(types_mapper=pd.ArrowDtype)
    return dd.from_pandas(frame, 2) if kind == "dask" else frame


def as_dict(frame):
    frame = frame.compute() if hasattr(frame, "compute") else frame.collect() if hasattr(frame, "collect") else frame
    table = pa.Table.from_pandas(frame, preserve_index=False) if isinstance(frame, pd.DataFrame) else frame
    table = table.reset_index(drop=True) if hasattr(table, "reset_index") else table
    return (table.to_arrow() if hasattr(table, "to_arrow") else table).to_pydict()


KINDS = ["arrow", "pandas", "polars", "lazy polars", "dask", "cudf", "dask-cudf"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("node", "expected"), [(ROW_WISE, ROW_WISE_RESULT), (GROUPED, GROUPED_RESULT)], ids=["row-wise", "grouped"]
)
def test_a_frame_gives_a_frame_of_its_kind(kind, node, expected, device):
    frame = frame_of(kind, DATA, device)
    result = Workflow(node).fit_transform(frame, device=device)
    gc.collect()  # The result must keep what it needs of the workflow.
    assert type(result) is type(frame)
    if kind == "pandas" and node is GROUPED:  # NumPy has no integers with missing values for the lists.
        result, expected = result.drop(columns="n_list"), {name: expected[name] for name in ("y", "n_count")}
    assert {name: values for name, values in as_dict(result).items() if name in expected} == expected


@pytest.mark.parametrize("kind", KINDS)
def test_train_rows_are_encoded_alike_in_every_kind_of_frame(kind, device, one_job):
    node = ["user"] >> ops.TargetEncoding("click")
    expected = one_job.run(Workflow(node).to_yaml(), events()).data
    frame, workflow = frame_of(kind, events(), device), Workflow(node)
    assert close(as_dict(workflow.fit_transform(frame, device=device)), expected)
    if "dask" in kind or "lazy" in kind:
        with pytest.raises(EtlError, match='pass role="eval"'):
            workflow.transform(frame)
    else:
        assert close(as_dict(workflow.transform(frame)), expected)


@pytest.mark.parametrize("node", [ROW_WISE, GROUPED], ids=["row-wise", "grouped"])
def test_lazy_frames_stay_lazy(node):
    computed, frame = [], frame_of("pandas", DATA, "cpu")
    lazy = dd.from_delayed([dask.delayed(lambda: computed.append(1) or frame)()], frame[:0], verify_meta=False)
    result = Workflow(node).fit(DATA).transform(lazy)
    assert not computed
    assert len(result.compute()) in (2, 4) and computed


def test_a_gpu_frame_stays_on_the_gpu(device, monkeypatch):
    frame = frame_of("cudf", DATA, device)
    fitted = Workflow(ROW_WISE + (["y"] >> ops.LambdaOp(lambda x: x * 2))).fit(frame)
    fitted.transform(frame)
    monkeypatch.setattr("etlcli.backends.base.Backend.to_arrow", None)
    monkeypatch.setattr("etlcli.backends.base.Backend.from_arrow", None)
    assert as_dict(fitted.transform(frame)) == ROW_WISE_RESULT | {"y": [2, 0, 0, 2]}


def test_pandas_keeps_its_index_and_large_ids():
    frame = pd.DataFrame({"k": pd.Categorical(["a", "b"]), "id": [1.0, np.nan]}, index=[7, 5])
    table = pd.DataFrame({"k": ["a"], "big": [2**53 + 1]})
    result = Workflow(["k", "id"] >> ops.JoinExternal(table, on="k")).fit_transform(frame)
    assert result.index.tolist() == [7, 5]
    assert result["big"].tolist() == [2**53 + 1, pd.NA]


def test_paths_give_files_or_any_frame(one_job, tmp_path, device):
    path = one_job.file(DATA)
    transformed = Workflow(ROW_WISE).fit(path, device=device).transform([path, str(path)], device=device)
    assert transformed.to_parquet(tmp_path / "out", files=2).rows == 8
    twice = {name: 2 * values for name, values in ROW_WISE_RESULT.items()}
    assert Output(tmp_path / "out").data == twice
    for collect in (
        transformed.to_arrow,
        transformed.to_pandas,
        transformed.to_dask,
        *[transformed.to_polars] * bool(find_spec("polars")),
        *[transformed.to_cudf] * (device == "gpu"),
    ):
        assert as_dict(collect()) == twice


def test_a_run_is_the_commands(one_job, tmp_path, device):
    fitted = Workflow(ROW_WISE).run(DATA, tmp_path / "out", device=device, shuffle=True, seed=3, memory_limit="20GB")
    expected = one_job.run(fitted.to_yaml(), DATA, flags=["--shuffle", "--seed", 3])
    assert (Output(tmp_path / "out").data, Output(tmp_path / "out").schema) == (expected.data, expected.schema)
    assert fitted.slot_size_array == [5, 5]


def test_saving_and_loading(one_job, tmp_path):
    workflow = Workflow(["k"] >> ops.Categorify(vocabs={"k": pd.Series(["a", "b"])}))
    workflow.fit(DATA).save(tmp_path / "fitted")
    assert Workflow.load(tmp_path / "fitted").transform_rows([{"k": "b"}, {"k": None}, {"k": "z"}]) == [
        {"k": 4},
        {"k": 1},
        {"k": 2},
    ]
    assert one_job.transform(tmp_path / "fitted", DATA)["k"] == [4, 3, 4, 1]
    with pytest.raises(EtlError, match="exists"):
        workflow.save(tmp_path / "fitted")


def test_a_fit_replaces_the_last_and_leaves_its_copy_alone():
    workflow = Workflow(["k"] >> ops.Categorify)
    first, again, other = workflow.fit(DATA), workflow.fit(DATA), workflow.fit(pa.table({"k": ["z"]}))
    assert first.schema == again.schema != other.schema == workflow.schema
    folder = Path(first._fitted.folder)
    assert first.transform(DATA)["k"].to_pylist() == [3, 4, 3, 1]
    del first
    gc.collect()
    assert not folder.exists()


def test_single_rows_load_the_vocabularies_once(monkeypatch):
    fitted, reads, read = Workflow(["k"] >> ops.Categorify()).fit(DATA), [], KeyFile.read
    monkeypatch.setattr(KeyFile, "read", lambda *arguments: reads.append(1) or read(*arguments))
    assert [fitted.transform_rows([{"k": "a"}]) for _ in range(100)] == [[{"k": 4}]] * 100
    assert len(reads) == 1


def test_requests_are_coerced_and_never_dropped_unasked():
    label = ["y"] >> ops.AddTags("target")
    fitted = Workflow((["k", "n"] >> ops.Categorify()) + label >> ops.Filter("y > 0", when=["train", "eval"])).fit(DATA)
    assert fitted.transform_rows([{"k": "b", "n": "4"}]) == [{"k": 3, "n": 4}]
    with pytest.raises(EtlError, match='the field "n" cannot be read as int64'):
        fitted.transform_rows([{"k": "b", "n": "four"}])
    with pytest.raises(EtlError, match='no field "n"'):
        fitted.transform_rows([{"k": "b"}])
    with pytest.raises(EtlError, match="Dropna drops rows"):
        Workflow(["k"] >> ops.Dropna()).fit(DATA).transform_rows([{"k": "a"}])


def test_the_operators():
    data = pa.table({"a": [1, 2], "b": [3, 3], "c": [5, 6]})
    ids = ["a", "b"] >> ops.Categorify() >> ops.TagAsItemID()
    everything = ids + ["c"]

    def result(node):
        workflow = Workflow(node)
        assert Workflow.from_yaml(workflow.to_yaml()).fit_transform(data) == workflow.fit_transform(data)
        return workflow.transform(data).to_pydict()

    assert result(ids["b"] + "c") == {"b": [3, 3], "c": [5, 6]}
    assert result(everything - ["a"]) == {"b": [3, 3], "c": [5, 6]}
    assert result(everything - ids) == result("*" - ids) == {"c": [5, 6]}
    assert result(everything[ColumnSelector(tags=["item_id"])]) == {"a": [3, 4], "b": [3, 3]}
    assert result(["c"] + (ids >> ops.Rename(postfix="2"))["a2"] + ids["a"]) == {"c": [5, 6], "a2": [3, 4], "a": [3, 4]}
    assert list(result(ColumnSelector("a") + [["a", "b"]] >> ops.CountEncode())) == ["CE_a", "CE_a_b"]
    assert list(result(ids + (ids["a"] >> ops.TargetEncoding("c", kfold=1)))) == ["a", "b", "TE_a_c"]
    assert len(Workflow(ids["a"] + ids["b"]).fit(data)._fitted.manifest.statistics) == 2


def test_branches_do_not_alter_each_other():
    node = (["x"] >> ops.Clip(max_value=1)) + (["x"] >> ops.Rename(name="copy"))
    assert Workflow(node).fit_transform(pa.table({"x": [0, 3]})).to_pydict() == {"x": [0, 1], "copy": [0, 3]}


def test_named_nodes_history_and_newer_tables():
    past, new = pa.table({"u": [1], "t": [1]}), pa.table({"u": [1, 1], "t": [2, 3]})
    seen = (["t"] >> ops.Window("u", "t")).named("seen")
    fitted = Workflow(
        seen + (["u"] >> ops.JoinExternal("users", "u")), tables={"users": pa.table({"u": [1], "v": [5]})}
    ).fit(past)
    assert fitted.transform(new, only="seen", history=past).to_pydict() == {"t_count": [1, 2]}
    assert fitted.transform(new, tables={"users": pd.DataFrame({"u": [1], "v": [6]})})["v"].to_pylist() == [6, 6]


def test_sparse_matrices():
    matrix = pytest.importorskip("scipy.sparse").csr_matrix([[1.0, 2, 0], [0, 3, 4], [0, 0, 0]])
    vectors = matrix.toarray() * np.log(3 / np.array([1, 2, 1]))
    result = Workflow([["a", "b"]] >> ops.ColumnSimilarity(matrix)).fit_transform(
        pa.table({"a": [0, 2, 7], "b": [1, 1, 1]})
    )
    assert close(
        result["a_b_sim"].to_pylist(),
        [float(vectors[0] @ vectors[1] / np.linalg.norm(vectors[:2], axis=1).prod()), 0.0, 0.0],
    )


def test_python_functions(one_job, device, tmp_path):
    node = (
        (ColumnSelector("n") >> (lambda x: x + 1))
        + (["k"] >> ops.LambdaOp(lambda x: x.str.upper(), tags=["loud"]))
        + (
            ["y"]
            >> ops.LambdaOp(lambda x, frame: x * frame["n"].fillna(0), dependency=["n"], dtype=np.int64)
            >> ops.Rename(str.upper)
        )
    ) >> ops.Filter(f=lambda frame: frame[frame["k"].notna()])
    expected = {"n": [2**53 + 2, None, 4], "k": ["B", "A", "B"], "Y": [2**53 + 1, 0, 0]}
    fitted = Workflow(node).fit(DATA, device=device)
    assert fitted.transform(DATA, device=device).to_pydict() == expected
    assert fitted.transform(one_job.file(DATA), device=device, batch_rows=1).to_arrow().to_pydict() == expected
    for store in (lambda: fitted.save(tmp_path / "fitted"), fitted.to_yaml):
        with pytest.raises(EtlError, match=r"holds a Python function.*make it a plug-in.*entry-points"):
            store()
    assert not (tmp_path / "fitted").exists()


def test_a_functions_result_is_never_cut_in_silence():
    with pytest.raises(EtlError, match="should return int32"):
        Workflow(["y"] >> ops.LambdaOp(lambda x: x / 2, dtype="int32")).fit_transform(DATA)


def test_rows_left_out_are_a_warning():
    with pytest.warns(UserWarning, match="left out 1 rows"):
        Workflow(["k"] >> ops.Groupby("k")).fit_transform(DATA)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.Categorify(freq_treshold=2), 'did you mean "freq_threshold"'),
        (lambda: ops.Categorify(out_path="x"), "tunes itself"),
        (lambda: ops.Clip(1, 2, 3), "takes min_value, max_value"),
        (lambda: Workflow(["k"] >> ops.Normalize()).fit(DATA), 'node "normalize": Normalize needs a number'),
        (lambda: Workflow(["k"]).transform(DATA), "not fitted"),
        (lambda: Workflow(["k"]).fit({"k": [1]}), "must be paths, or"),
        (lambda: Workflow(["k"]).fit(DATA, device="tpu"), "device should be"),
        (lambda: Workflow(["k"]).fit(pd.DataFrame({"k": [1, "a"]})), "column k"),
        (lambda: Workflow(["y"] >> ops.Compute("1 / y")).fit_transform(DATA), "the frame, row 2: .* divides by 0"),
        (lambda: Workflow((["k"] >> ops.Dropna()) + ["y"]).fit(DATA), "different rows"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(EtlError, match=message):
        mistake()


def test_notebooks_and_drawings_keep_names_as_text(one_job):
    name = "</text><script>\"&'"
    workflow = Workflow(([name] >> ops.Categorify()).named(name))
    for shown in (workflow._repr_html_(), workflow.fit(pa.table({name: [1]}))._repr_html_()):
        page = ElementTree.fromstring(f"<body>{shown}</body>")
        assert {name, "> Categorify"} <= set(page.itertext())
    assert "int32" in set(page.itertext())
    files = one_job.text(one_node("Categorify", json.dumps([name])), ".yaml"), one_job.file({name: [1]})
    assert name in set(ElementTree.fromstring(etl("plan", *files, "--draw", "svg").stdout).itertext())
    for form, edge in {"dot": "n0 -> n1", "mermaid": "n0 --> n1"}.items():
        drawing = etl("plan", *files, "--draw", form).stdout
        assert edge in drawing and "<script" not in drawing


def test_the_manuals_python_runs(tmp_path):
    script = tmp_path / "manual.py"
    script.write_text(
        "\n".join(
            re.findall(
                r"(?s)```python\n(.*?)```",
                "".join((ROOT / "docs" / x).read_text() for x in ("python.md", "serving.md")),
            )
        )
    )
    (tmp_path / "sample_data").symlink_to(ROOT / "sample_data")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
    assert len(Output(tmp_path / "out").table) == 2000
