import datetime
import decimal
import gzip
import math
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Refused, one_node

COPY = one_node()


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def test_folders_and_globs_are_read_in_natural_order(job):
    logs = job.folder / "logs"
    for name, value in {"day_10": 10, "day_2": 2, "day_3/a": 3, "_skip": 0, ".skip": 0, "_tmp/a": 0}.items():
        write(logs / f"{name}.parquet", x=[value])
    assert job.run(COPY, logs)["x"] == [2, 3, 10]
    assert job.run(COPY, f"{logs}/*.parquet")["x"] == [2, 10]
    assert job.run(COPY, f"{logs}/**")["x"] == [2, 3, 10]
    assert job.run(COPY, logs / "day_10.parquet", logs / "_skip.parquet", logs / "day_3")["x"] == [10, 0, 3]


def test_hive_partitions(job):
    logs = job.folder / "logs"
    write(logs / "day=10/zip=007/a.parquet", x=[3])
    write(logs / "day=9/zip=12/a.parquet", x=[1, 2])
    write(logs / "day=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb/a.parquet", x=[4])
    expected = {"x": [1, 2, 3, 4], "day": [9, 9, 10, None], "zip": ["12", "12", "007", "a/b"]}
    assert job.run(COPY, logs).table.to_pydict() == expected
    fitted = job.fit(one_node("Categorify", "[zip]"), logs)
    assert job.transform(fitted, logs / "day=9")["zip"] == [3, 3]


def test_columns_match_by_name_and_widen(job):
    required = pa.table({"a": [1], "b": ["p"]}, pa.schema([pa.field("a", pa.int32(), False), ("b", pa.string())]))
    out = job.run(COPY, required, {"b": ["q", None], "a": [2**40, None]})
    assert out.table.to_pydict() == {"a": [1, 2**40, None], "b": ["p", "q", None]}


def test_files_that_disagree_are_named_unless_the_column_is_unused(job):
    files = [job.file({"x": [1], "day": ["monday"]}), job.file({"x": [2], "day": [datetime.date(2024, 1, 1)]})]
    with pytest.raises(Refused, match=f'{files[1]}: column "day" is date32, but string in {files[0]}'):
        job.run(COPY, *files)
    with pytest.raises(Refused, match=r'\.parquet: has no column "day"'):
        job.run(COPY, files[0], [3])
    assert job.run(one_node("", "[x]"), *files)["x"] == [1, 2]


def test_widening_never_changes_a_value(job):
    with pytest.raises(Refused, match="is uint64, but int64"):
        job.run(COPY, [-1], pa.array([2**63], pa.uint64()))
    with pytest.raises(Refused, match="cannot be read as float64"):
        job.run(COPY, [2**53 + 1], [0.5])


def test_declared_types_apply_to_parquet(job):
    assert job.run(one_node(types={"x": "int32"}), [1.0, None], ["7"]).table["x"].to_pylist() == [1, None, 7]
    with pytest.raises(Refused, match='column "x" cannot be read as int8'):
        job.run(one_node(types={"x": "int8"}), [300])


MOMENT = datetime.datetime(2024, 2, 29, 1, 2, 3, 4000)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([1, None, 255], pa.uint8()),
        pa.array([True, None, False]),
        pa.array(["é", None, ""]),
        pa.array([None, None], pa.string()),
        pa.array([b"\xff", None]),
        pa.array([MOMENT, None], pa.timestamp("ns")),
        pa.array([MOMENT, None], pa.timestamp("ms", "UTC")),
        pa.array([MOMENT, None], pa.timestamp("us", "Asia/Tokyo")),
        pa.array([MOMENT.date(), None]),
        pa.array([datetime.timedelta(days=1), None]),
        pa.array([decimal.Decimal("1.50"), None]),
        pa.array([["a", None], None, []]),
        pa.array([[], []], pa.list_(pa.string())),
        pa.array([[[1], []], None]),
        pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
        pa.nulls(2),
    ],
    ids=lambda array: str(array.type),
)
def test_any_type_passes_through(job, array):
    column = job.run(COPY, array).table["x"]
    assert (column.type, column.to_pylist()) == (array.type, array.to_pylist())


def test_nan_passes_through(job):
    nan, null = job.run(COPY, [math.nan, None])["x"]
    assert math.isnan(nan) and null is None


def test_names_with_dots_and_slashes(job):
    out = job.run(one_node("Categorify", "[a.b, ../price/day]"), {"a": [{"b": 1}], "a.b": ["k"], "../price/day": [1]})
    assert out.table.to_pydict() == {"a.b": [3], "../price/day": [3]}


@pytest.mark.parametrize("codec", ["gzip", "zstd", "brotli", "lz4", "none"])
def test_codecs(one_job, codec):
    assert one_job.run(COPY, one_job.file([1, None, 3], compression=codec))["x"] == [1, None, 3]


def test_a_page_of_two_gzip_members(one_job):
    values = [i % 700 for i in range(20_000)]
    content = one_job.file(values, compression="gzip", compression_level=1, use_dictionary=False).read_bytes()
    start, unpacker = content.index(b"\x1f\x8b"), zlib.decompressobj(31)
    page = unpacker.decompress(content[start:])
    end = len(content) - len(unpacker.unused_data)
    first, second = gzip.compress(page[:-800]), gzip.compress(page[-800:])
    name = b"x" * (end - start - len(first) - len(second) - 1) + b"\0"  # fills the page up to its old length
    two = content[:start] + first + second[:3] + b"\x08" + second[4:10] + name + second[10:] + content[end:]
    assert len(two) == len(content) and one_job.run(COPY, one_job.text(two, ".parquet"))["x"] == values


def test_spark_times_do_not_wrap(one_job):
    times = [datetime.datetime(9999, 12, 31), MOMENT]
    assert (
        one_job.run(COPY, one_job.file(times, use_deprecated_int96_timestamps=True, store_schema=False))["x"] == times
    )


def test_no_rows_give_a_file_with_the_full_schema(job):
    out = job.transform(job.fit(one_node("Normalize"), [1, 2]), pa.array([], pa.int64()))
    assert (len(out.table), out.table.schema.types) == (0, [pa.float32()])


def test_unreadable_inputs_are_named(one_job):
    whole = one_job.file(list(range(1000)), compression="snappy").read_bytes()
    (one_job.folder / "empty").mkdir()
    cases = {
        one_job.text(whole[:-20], ".parquet"): "cannot be read as Parquet",
        one_job.text(whole[:4] + b"\xff" * 60 + whole[64:], ".parquet"): "cannot be read as Parquet",
        one_job.folder / "nowhere": "no such file",
        one_job.folder / "empty": "holds no files",
    }
    for path, message in cases.items():
        with pytest.raises(Refused, match=f"{path}: {message}"):
            one_job.run(COPY, path)


def test_a_row_group_of_many_batches(one_job):
    values = np.arange(1_200_000)
    out = one_job.run(
        COPY, one_job.file(values, row_group_size=len(values)), flags=["--batch-rows", "50K", "--files", 5]
    )
    assert np.array_equal(out.table["x"], values)


def test_an_int96_time_that_overflowed_is_refused_unless_it_is_unused(one_job):
    far = pa.table({"t": pa.array([2**63 - 1], pa.timestamp("ms")), "x": [1]})
    file = one_job.file(far, use_deprecated_int96_timestamps=True, store_schema=False)
    with pytest.raises(Refused, match='column "t" is an INT96 timestamp'):
        one_job.run(COPY, file)
    assert one_job.run(one_node("", "[x]"), file)["x"] == [1]


def test_decimals_and_time_zones_widen(job):
    moment = MOMENT.replace(tzinfo=datetime.UTC)
    first = {"d": [decimal.Decimal("0.35")], "t": pa.array([moment], pa.timestamp("ms", "UTC"))}
    second = {"d": [decimal.Decimal("123.4")], "t": pa.array([moment], pa.timestamp("us", "Asia/Tokyo"))}
    assert job.run(COPY, first, second).data == {"d": first["d"] + second["d"], "t": [moment, moment]}
    assert job.run(one_node("", "[d]", types={"d": "float64"}), first, second)["d"] == [0.35, 123.4]
