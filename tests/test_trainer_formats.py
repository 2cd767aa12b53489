import gzip
import json
import math
import runpy
import shutil
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import readers
from helpers import Refused, etl, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli import Workflow

# The label comes last and the slots first, so that physical order differs from a reader's.
WORKFLOW = """
nodes:
  user: {columns: [user], ops: [Categorify: {dtype: int8}]}
  age: {columns: [age], ops: [FillMissing]}
  tags: {columns: [tags], ops: [Categorify: {dtype: int64}%s]}
  vector: {columns: [vector], ops: [ValueCount]}
  y: {columns: [y], tags: [target, binary]}
output: [user, age, tags, vector, y]
"""
RAGGED, PADDED = WORKFLOW % "", WORKFLOW % ", ListSlice: {start: 2, pad: true}"
DATA = {
    "y": [True, False, False, True],
    "user": ["b", "a", "b", None],
    "age": [30, None, 5, 7],
    "tags": [[7, 8], [], [8], None],
    "vector": [[0.5, 1.0], [2.0, 3.0], [4.0, 5.0], [6.0, 7.0]],
}
LABELS, DENSE = [[1], [0], [0], [1]], [[30, 0.5, 1], [0, 2, 3], [5, 4, 5], [7, 6, 7]]
USERS, TAGS, PADDED_TAGS = [3, 4, 3, 1], [[4, 3], [], [3], []], [[4, 3], [0, 0], [3, 0], [0, 0]]


def written(job, workflow, kind, *inputs, flags=()):
    inputs, flags = inputs or [DATA], ["--format", kind, *flags]
    if job.reload:
        return job.command("transform", job.fit(workflow, *inputs), inputs, flags)
    return job.command("run", job.text(workflow, ".yaml"), inputs, flags)


def hugectr_model(job, data, *flags):
    etl("export", "hugectr", data, "-o", folder := job.path(), "--eval-data", data, *flags)
    with mock.patch.dict(sys.modules, hugectr=readers.Hugectr):
        module = SimpleNamespace(**runpy.run_path(str(folder / "etl_hugectr.py")))
    module.rows = lambda *source: readers.hugectr_rows(
        module.solver(batchsize=8), module.reader(), module.input_layer(), *source
    )
    return module


def faults(*arguments, reader="hugectr"):
    return etl("check", "--format", reader, *arguments, exits_with=3).stdout


def test_hugectr_gets_each_slots_keys_once_offset(job):
    out = written(job, RAGGED, "hugectr")
    keys = [[[user], [5 + tag for tag in tags]] for user, tags in zip(USERS, TAGS, strict=True)]
    assert hugectr_model(job, out).rows() == list(zip(LABELS, DENSE, keys, strict=True))
    assert (out / "_file_list.txt").read_text().split("\n")[1] == str(out / "part_00000.parquet")
    assert "No faults in 4 rows" in etl("check", "--format", "hugectr", out).stdout


def test_an_embedding_collection_gets_local_ids_and_shared_tables(one_job):
    workflow = (
        "nodes: {k: {columns: [[a, b], c], ops: [Categorify]}, y: {columns: [y], tags: [target]}}\noutput: [k, y]"
    )
    out = written(one_job, workflow, "hugectr", {"a": [1, 2], "b": [2, 2], "c": [9, 9], "y": [0, 1]})
    model = hugectr_model(one_job, out, "--collection")
    assert [keys for _, _, keys in model.rows()] == [[[4], [3], [3]], [[3], [3], [3]]]
    a, b, c = model.lookups()["table_config"]
    assert a is b and (a.max_vocabulary_size, c.max_vocabulary_size) == (5, 4)


def test_a_single_table_is_not_offset_twice(one_job):
    workflow = "nodes: {k: {columns: [a, b], ops: [Categorify: {single_table: true}]}, y: {columns: [y], tags: [target]}}\noutput: [k, y]"
    out = written(one_job, workflow, "hugectr", {"a": [1], "b": [1], "y": [0]})
    assert hugectr_model(one_job, out).rows() == [([0], [], [[3], [7]])]


def test_keys_widen_when_the_offsets_need_it(one_job):
    workflow = "nodes: {k: {columns: [a, b, c], ops: [HashBucket: {num_buckets: 2000000000}]}, y: {columns: [y], tags: [target]}}\noutput: [k, y]"
    data = {"a": [1], "b": [1], "c": [1], "y": [0]}
    [(_, _, [[a], [b], [c]])] = hugectr_model(one_job, written(one_job, workflow, "hugectr", data)).rows()
    assert (b - a, c - b) == (2_000_000_000, 2_000_000_000)


def test_the_training_rows_are_not_evaluated_on_by_default(cpu):
    etl("generate", "-o", data := cpu.path(), "--slot-sizes", "5", "--rows", 9, "--format", "hugectr")
    with pytest.raises(Refused, match="pass --eval-data"):
        etl("export", "hugectr", data / "train", "-o", cpu.path())


def test_settings_hold_for_the_evaluation_rows_and_after_a_move(one_job):
    train = written(one_job, RAGGED, "hugectr", DATA | {"tags": [[7], [], [7], [7]]}, flags=["--files", 6])
    assert len(hugectr_model(one_job, train).rows()) == 4
    valid = one_job.command("transform", train, [DATA | {"tags": [[7] * 5] * 4}], ["--format", "hugectr"])
    model = hugectr_model(one_job, shutil.move(train, one_job.path()), "--eval-data", valid)
    assert len(model.rows()) == 4 and [len(keys[1]) for _, _, keys in model.rows("eval_source")] == [5] * 4
    other = written(one_job, RAGGED, "hugectr", DATA | {"user": list("wxyz")})
    with pytest.raises(Refused, match="has the ids of the workflow"):
        hugectr_model(one_job, other, "--eval-data", valid)


@pytest.mark.parametrize("shuffle", [[], ["--shuffle"]])
def test_raw_records(job, shuffle):
    out = written(job, PADDED, "hugectr-raw", flags=shuffle)
    keys = [[[user], tags] for user, tags in zip(USERS, PADDED_TAGS, strict=True)]
    expected = list(zip(LABELS, DENSE, keys, strict=True))
    if shuffle:
        ages = job.run(PADDED, DATA, flags=shuffle)["age"]
        expected.sort(key=lambda row: ages.index(row[1][0]))
    assert hugectr_model(job, out).rows() == expected
    assert "No faults in 4 rows" in etl("check", "--format", "hugectr-raw", out).stdout


@pytest.mark.parametrize("flags", [[], ["--shuffle"], ["--files", 3]])
def test_arrays_for_each_day_with_a_filter(job, flags):
    workflow = """
nodes:
  kept: {ops: [Filter: {where: "x % 3 != 0"}]}
  y: {from: [kept], ops: [Compute: {name: y, expr: "x % 2"}], tags: [target]}
  k: {from: [kept], columns: [k], ops: [Categorify]}
  x: {from: [kept], columns: [x]}
output: [k, y, x]
"""
    days = [{"x": list(xs), "k": [x // 4 for x in xs]} for xs in (range(7), range(9, 10), range(10, 15))]
    out, parquet = written(job, workflow, "npy", *days, flags=flags), job.run(workflow, *days, flags=flags)
    arrays = {kind: [np.load(out / f"day_{d}_{kind}.npy") for d in range(3)] for kind in ("labels", "dense", "sparse")}
    assert list(map(len, arrays["dense"])) == ([3, 3, 2] if "--files" in flags else [4, 0, 4])
    for kind, name, dtype in [("labels", "y", "int32"), ("dense", "x", "float32"), ("sparse", "k", "int32")]:
        whole = np.concatenate(arrays[kind])
        assert whole.dtype == dtype and whole.tolist() == [[value] for value in parquet[name]]


def test_multi_hot_arrays_are_one_uncompressed_archive(one_job):
    out = written(one_job, PADDED, "npy")
    assert sorted(x.name for x in out.glob("day*")) == [
        "day_0_dense.npy",
        "day_0_labels.npy",
        "day_0_sparse_multi_hot.npz",
    ]
    with np.load(out / "day_0_sparse_multi_hot.npz") as slots:
        assert {name: slots[name].tolist() for name in slots} == {"0": [[x] for x in USERS], "1": PADDED_TAGS}
    with zipfile.ZipFile(out / "day_0_sparse_multi_hot.npz") as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}


def examples_in(folder):
    contents = [
        gzip.decompress(x.read_bytes()) if x.suffix == ".gz" else x.read_bytes() for x in sorted(folder.glob("part_*"))
    ]
    return list(readers.tfrecord_rows(b"".join(contents)))


@pytest.mark.parametrize("flags", [[], ["--codec", "gzip", "--files", 3]])
def test_tfrecord(job, flags):
    out = written(job, RAGGED, "tfrecord", flags=flags)
    rows = zip(USERS, DENSE, TAGS, LABELS, strict=True)
    assert examples_in(out) == [{"user": [u], "age": x[:1], "tags": t, "vector": x[1:], "y": y} for u, x, t, y in rows]
    spec = json.loads((out / "_feature_spec.json").read_text())
    assert spec["tags"] == ["RaggedFeature", {"dtype": "int64"}]
    assert spec["vector"] == ["FixedLenFeature", {"shape": [2], "dtype": "float32"}]


INTEGERS = (
    st.integers(-(2**63), 2**63 - 1)
    | st.integers(0, 9).map(lambda n: 2 ** (7 * n) - 1)
    | st.integers(0, 8).map(lambda n: 2 ** (7 * n))
)
TEXTS = st.binary(max_size=5) | st.integers(115, 130).map(bytes) | st.just(bytes(17_000))


@given(
    st.lists(
        st.tuples(
            st.lists(INTEGERS, max_size=20),
            st.lists(TEXTS, max_size=2),
            TEXTS,
            st.lists(st.floats(width=32, allow_nan=False), max_size=40),
            INTEGERS,
            INTEGERS,
            st.floats(width=32, allow_nan=False),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_any_values_survive_as_examples(tmp_path_factory, rows):
    types = {
        "i": pa.list_(pa.int64()),
        "é" * 70: pa.list_(pa.binary()),
        "s": pa.binary(),
        "f": pa.list_(pa.float32()),
        "n" * 100: pa.int64(),
        "n" * 101: pa.int64(),
        "": pa.float32(),
    }
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=pa.schema(types))
    Workflow(list(types)).run(table, out := tmp_path_factory.mktemp("tf") / "out", format="tfrecord")
    assert examples_in(out) == [
        {name: x if isinstance(x, list) else [x] for name, x in row.items()} for row in table.to_pylist()
    ]


def test_a_missing_float_is_nan_and_a_time_its_ticks(one_job):
    data = {"x": [None, 1.5], "t": pa.array([1, 2], pa.timestamp("ms"))}
    first, second = examples_in(written(one_job, one_node(), "tfrecord", data))
    assert math.isnan(first["x"][0]) and second == {"x": [1.5], "t": [2]}


PLAIN = "nodes: {y: {columns: [y], tags: [target]}, x: {columns: [x]}}\noutput: [y, x]"


@pytest.mark.parametrize(
    ("kind", "data", "flags", "message"),
    [
        *(
            (kind, {"y": [1, 0], "x": [1, None]}, [], 'row 2: .* of "x" finds a missing value')
            for kind in ("hugectr", "hugectr-raw", "npy", "tfrecord")
        ),
        ("hugectr", {"y": [1, math.nan], "x": [1, 2]}, [], 'row 2: .* of "y" finds a missing value'),
        ("hugectr", {"y": [1, 0], "x": [[1.0], [None]]}, [], 'row 2: .* of "x" finds a missing value'),
        ("hugectr", {"y": [1, 0], "x": [[1.0], [1.0, 2.0]]}, [], 'one length for the lists of "x", and finds 1 to 2'),
        ("hugectr", {"y": [1], "x": [1e300]}, [], 'of "x" cannot hold 1e.300 in float32'),
        ("hugectr", {"y": ["yes"], "x": [1]}, [], 'needs a number, but "y" is string'),
        ("hugectr", {"y": pa.array([], pa.int8()), "x": pa.array([], pa.int8())}, [], "at least one row"),
        ("hugectr", {"y": [1], "x": [1]}, ["--partition-by", "x"], "excludes --partition-by"),
        ("hugectr-raw", {"y": [3.5], "x": [1]}, [], 'of "y" cannot hold 3.5 in int32'),
        ("hugectr-raw", {"y": [1], "x": [1]}, ["--files", 2], "excludes --files"),
        ("npy", {"y": [1], "x": ["a"]}, [], 'but "x" is string; give it ids'),
        ("npy", {"y": [1], "x": [[1]]}, [], 'the lists of "x" can differ in length'),
        (
            "tfrecord",
            {"y": [1], "x": pa.array([2**63], pa.uint64())},
            [],
            'of "x" cannot hold 9223372036854775808 in int64',
        ),
        ("tfrecord", {"y": [1], "x": [1]}, ["--codec", "zstd"], "takes --codec none or gzip"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(one_job, kind, data, flags, message):
    with pytest.raises(Refused, match=message):
        written(one_job, PLAIN, kind, data, flags=flags)


def test_ragged_slots_are_refused_before_the_fit(one_job):
    with (
        mock.patch("etlcli.workflow.learning.fit_pass", side_effect=AssertionError),
        pytest.raises(Refused, match='"tags" can differ'),
    ):
        written(one_job, RAGGED, "hugectr-raw")


def test_a_list_of_another_length_than_fitted_is_refused(one_job):
    with pytest.raises(Refused, match=r'row 2: .*"vector" needs lists of 2 elements, and finds one of 1'):
        one_job.command(
            "transform",
            one_job.fit(PADDED, DATA),
            [DATA | {"vector": [[1.0, 2], [3.0], [1.0, 2, 3], [1.0, 2]]}],
            ["--format", "npy"],
        )


def test_etl_says_that_it_does_not_read_bare_records(one_job):
    with pytest.raises(Refused, match="has the format hugectr-raw"):
        etl("inspect", written(one_job, PADDED, "hugectr-raw"))


def test_merlins_schema_shares_domains_and_keeps_lists_ragged(one_job):
    out = one_job.run(one_node("Categorify", "[[a, b]]"), {"a": [1, 2], "b": [[2], [3]]})
    a, b = json.loads((out.folder / ".merlin/schema.json").read_text())["feature"]
    assert a["intDomain"] == b["intDomain"] == {"name": "a", "max": "5", "isCategorical": True}
    assert b["annotation"]["extraMetadata"][0]["_dims"] == [[0, None], [0, 1]]


@pytest.mark.parametrize("kind", ["hugectr", "hugectr-raw"])
def test_generated_sets_suit_hugectr_and_teach_a_model(one_job, kind):
    shape = ["--slot-sizes", "50,7", "--multi-hot", "1,3", "--dense", 2, "--rows", 24_000]
    etl("generate", "-o", data := one_job.path(), *shape, "--format", kind)
    model = hugectr_model(one_job, data / "train", "--eval-data", data / "valid")
    train, valid = model.rows(), model.rows("eval_source")
    assert model.SETTINGS["slot_size_array"] == [50, 7] and (len(train), len(valid)) == (24_000, 6000)
    assert {key for _, _, keys in train for key in keys[1]} == set(range(7) if kind == "hugectr-raw" else range(50, 57))
    rates = [[np.mean([y for [y], _, keys in rows if keys[0] == [key]]) for key in range(6)] for rows in (train, valid)]
    assert train[:10] != valid[:10] and np.corrcoef(rates)[0, 1] > 0.8


def test_generated_ids_do_not_depend_on_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr("etlcli.generate.writer._MOST_BLOCK_ROWS", 70)
    for files in (1, 3):
        etl(
            "generate",
            "-o",
            tmp_path / str(files),
            "--rows",
            500,
            "--format",
            "merlin",
            "--files",
            files,
            "--valid-rows",
            0,
        )
    assert pq.read_table(tmp_path / "1") == pq.read_table(tmp_path / "3") and len(list(tmp_path.glob("3/part*"))) == 3


class Foreign:
    """A dataset as another tool writes it, with relative paths and its metadata in any order."""

    def __init__(self):
        good = {
            "y": pa.array([1, 0], "float32"),
            "a": pa.array([0, 9], "int32"),
            "b": pa.array([[1], [2, 3]], pa.list_(pa.int32())),
        }
        self.tables, self.listing = {"one": good, "two": dict(good)}, "2\n./d/one.parquet\n./d/two.parquet\n"
        self.metadata = {
            "file_stats": [{"file_name": f"{name}.parquet", "num_rows": 2} for name in self.tables],
            "labels": [{"col_name": "y", "index": 0}],
            "conts": [],
            "cats": [{"col_name": "b", "index": 2}, {"col_name": "a", "index": 1}],
        }

    def saved(self, folder):
        (folder / "d").mkdir()
        for name, columns in self.tables.items():
            pq.write_table(pa.table(columns), folder / f"d/{name}.parquet")
        (folder / "d/_metadata.json").write_text(json.dumps(self.metadata))
        (folder / "list.txt").write_text(self.listing, newline="")
        return "list.txt"


def test_a_sound_foreign_dataset_gives_its_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = json.loads(
        etl("check", "--format", "hugectr", Foreign().saved(tmp_path), "--slot-size-array", "[10, 4]", "--json").stdout
    )
    assert report == {"rows": 4, "faults": [], "least_slot_size_array": [10, 4]}


def second(**columns):
    return lambda data: data.tables["two"].update(columns)


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (None, ["--slot-size-array", "4,10"], 'one.parquet: slot 0 "a": has the key 9 in row 2, but its size is 4'),
        (None, ["--slot-size-array", "10,3"], 'slot 1 "b": has the key 3 in row 2, but its size is 3'),
        (None, ["--slot-size-array", "10"], "has 2 slots, but --slot-size-array has 1"),
        (None, ["--slot-size-array", "4B,1B"], "slot 1: with its offset, it reaches 5,000,000,000"),
        (None, ["--key-bytes", "8"], 'slot 0 "a": has 4-byte keys, but the reader takes 8-byte'),
        (None, ["--nnz", "1,1"], 'slot 1 "b": has a list of 2 keys'),
        (None, ["--dense", "3"], "has 0 dense values a row, but --dense is 3"),
        (second(a=pa.array([0, 1], "int64")), [], 'two.parquet: slot 0 "a": has 8-byte keys'),
        (second(a=pa.array([0, -1], "int32")), [], 'two.parquet: slot 0 "a": has the key -1 in row 2'),
        (second(a=pa.array([None, 1], "int32")), [], 'two.parquet: slot 0 "a": has a null in row 1'),
        (second(b=pa.array([[1], None], pa.list_(pa.int32()))), [], 'slot 1 "b": has a null in row 2'),
        (second(a=["x", "y"]), [], 'slot 0 "a": is string'),
        (second(y=[1, 0]), [], 'two.parquet: "y": is int64, whose bytes would be read as float32'),
        (second(y=pa.array([1, math.inf], "float32")), [], '"y": has inf in row 2'),
        (second(y=pa.array([[1], [1, 2]], pa.list_(pa.float32()))), [], '"y": has lists of 1 and of 2 values'),
        (
            second(y=pa.array([[1, 2], [1, 2]], pa.list_(pa.float32()))),
            [],
            'two.parquet: "y": has 2 values a row, but 1 in an earlier file',
        ),
        (
            lambda data: data.tables.update(two={x: data.tables["one"][x] for x in "yba"}),
            [],
            'is at index 1, which _metadata.json gives to "a"',
        ),
        (
            lambda data: data.tables["two"].pop("b"),
            [],
            "two.parquet: has 2 columns, but _metadata.json names the index 2",
        ),
        (lambda data: data.tables.pop("two"), [], "line 3 names ./d/two.parquet, which is not to be found"),
        (
            lambda data: data.metadata["file_stats"][1].update(num_rows=3),
            [],
            "two.parquet: has 2 rows, but _metadata.json says 3",
        ),
        (lambda data: data.metadata["file_stats"].pop(), [], "two.parquet: is not among the file_stats"),
        (lambda data: data.metadata.pop("conts"), [], "_metadata.json: conts: Field required"),
        (lambda data: setattr(data, "listing", data.listing.replace("2", "1", 1)), [], "says 1 files and names 2"),
        (lambda data: setattr(data, "listing", data.listing.replace("\n", "\r\n")), [], "does not end in .parquet"),
        (lambda data: setattr(data, "listing", data.listing[2:]), [], "where the number of files belongs"),
    ],
)
def test_each_rule_of_the_parquet_reader(tmp_path, monkeypatch, spoil, flags, message):
    monkeypatch.chdir(tmp_path)
    data = Foreign()
    if spoil:
        spoil(data)
    assert message in faults(data.saved(tmp_path), *flags)


@pytest.mark.parametrize(
    ("label", "key", "extra", "message"),
    [
        (1, 5, b"", "slot 1: has the key 5 in row 2, but its size is 5"),
        (np.float32(1).view(np.int32), 4, b"", "huge label in row 2"),
        (1, 4, b"x", "2 records of 20 bytes and 1 bytes more"),
    ],
)
def test_each_rule_of_raw_async(tmp_path, label, key, extra, message):
    (tmp_path / "x.bin").write_bytes(np.array([[0] * 5, [label, 0, 2, 1, key]], np.int32).tobytes() + extra)
    assert message in faults(
        tmp_path / "x.bin",
        "--labels",
        1,
        "--dense",
        1,
        "--slot-size-array",
        "3,5",
        "--nnz",
        "1,2",
        reader="hugectr-raw",
    )
