import bz2
import datetime
import gzip
import re

import pytest
from helpers import Refused, one_node

from etlcli.engine.budget import Budget

COPY = one_node()
CLEAN = "id,name\n1,café\n,b\n"


@pytest.mark.parametrize(
    ("content", "suffix", "settings"),
    [
        (CLEAN, ".csv", {}),
        (CLEAN.strip(), "", {}),
        (CLEAN.replace(",", "\t"), ".tsv", {}),
        (CLEAN.replace(",", ";"), ".csv", {}),
        (CLEAN.replace(",", "::"), ".dat", {}),
        (CLEAN.replace(",", " "), ".txt", {"delimiter": " "}),
        (CLEAN.replace("\n", "\r\n"), ".csv", {}),
        ("\ufeff" + CLEAN, ".csv", {}),
        ("\n\n" + CLEAN.replace("\n", "\n\n"), ".csv", {}),
        ('"id","name"\n"1","café"\n,"b"\n', ".csv", {}),
        ("Report\n" + CLEAN, ".csv", {"skip_rows": 1}),
        (CLEAN.partition("\n")[2], ".csv", {"names": ["id", "name"]}),
        (CLEAN, ".csv", {"names": ["id", "name"]}),
        (CLEAN.replace("\n,", "\nNA,"), ".csv", {"null_values": ["NA"]}),
        (CLEAN.replace("\n,", "\nb,"), ".csv", {"null_values": {"id": ["b"]}}),
        (CLEAN.encode("cp1252"), ".csv", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), ".csv", {"encoding": "utf-16"}),
        (gzip.compress(CLEAN.encode(), mtime=0), ".csv.gz", {}),
        (bz2.compress(CLEAN.encode()), ".csv.bz2", {}),
        (CLEAN, "[1]'.csv", {}),
    ],
)
def test_a_table_as_people_save_it(one_job, content, suffix, settings):
    out = one_job.run(one_node(**settings), one_job.text(content, suffix))
    assert out.table.to_pydict() == {"id": [1, None], "name": ["café", "b"]}


@pytest.mark.parametrize(
    ("fields", "declared", "expected"),
    [
        ("1 -2", None, [1, -2]),
        ("1 18446744073709551615", None, [1, 2**64 - 1]),
        ("-1 18446744073709551615", None, ["-1", "18446744073709551615"]),
        ("1 2.5 1e-05", None, [1.0, 2.5, 1e-5]),
        ("0.5 9007199254740993", None, ["0.5", "9007199254740993"]),
        ("7 007", None, ["7", "007"]),
        ("12345678 12e45678", None, ["12345678", "12e45678"]),
        ("1 0x1F", None, ["1", "0x1F"]),
        ("007 7", "string", ["007", "7"]),
        ("12.0 +3", "int8", [12, 3]),
        ("ff 0x10 ffffffffffffffff", "hex", [255, 16, 2**64 - 1]),
        ("true 0", "bool", [True, False]),
        ("2024-02-29", "date32", [datetime.date(2024, 2, 29)]),
        ("14102100", "timestamp:%y%m%d%H", [datetime.datetime(2014, 10, 21, tzinfo=datetime.UTC)]),
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_types(one_job, monkeypatch, fields, declared, expected, late):
    if late:
        monkeypatch.setattr(Budget, "batch_bytes", 1)
    file = one_job.text("\n".join(["x", *fields.split()]))
    values = one_job.run(one_node(types={"x": declared} if declared else {}), file)["x"]
    assert [(value, type(value)) for value in values] == [(value, type(value)) for value in expected]


def test_files_share_their_types_and_match_by_name(job):
    files = [job.text("a,b\n1,5\n2,6\n"), job.text(""), job.text("a,b\n"), job.text("b,a\n07,\n8,4\n")]
    assert job.run(COPY, *files).table.to_pydict() == {"a": [1, 2, None, 4], "b": ["5", "6", "07", "8"]}


def test_keys_are_never_read_as_floats(job):
    assert job.run(one_node("Categorify"), job.text("x\n1.1\n1.10\n"))["x"] == [3, 4]


def test_transform_reads_text_as_the_fit_did(job):
    workflow = "nodes: {k: {columns: [k], ops: [Categorify]}, v: {columns: [v], ops: [Normalize]}}\noutput: [k, v]"
    fitted = job.fit(workflow, job.text("k,v\n12,1\n12,2\nab,3\n"))
    assert job.transform(fitted, job.text("k,v\n12,2.5\n")).table.to_pydict() == {"k": [3], "v": [0.5]}


def test_ranges_in_names_padding_and_decimal_commas(job):
    workflow = one_node(names=["y", "c1..c2"], types={"c*": "float32"}, short_rows="pad", decimal=",", delimiter=";")
    out = job.run(workflow, job.text("0,5;1,5;2\n1;3\n"))
    assert out.table.to_pydict() == {"y": [0.5, 1], "c1": [1.5, 3], "c2": [2, None]}


def test_flags_override_the_workflow(one_job):
    flags = ["--input", "delimiter=\\t", "--input", "names=a,b", "--input", "types={a: string}", "--input", "quote="]
    out = one_job.run(one_node(delimiter=";"), one_job.text('1\t"x\n2\ty"\n'), flags=flags)
    assert out.table.to_pydict() == {"a": ["1", "2"], "b": ['"x', 'y"']}
    with pytest.raises(Refused, match="--input skip_rows: skip_rows should be a valid integer"):
        one_job.run(COPY, [1], flags=["--input", "skip_rows=two"])


GZIPPED = gzip.compress(CLEAN.encode() * 50, mtime=0)


@pytest.mark.parametrize(
    ("content", "suffix", "workflow", "message"),
    [
        ("a,b\n1,2\n3\n", ".csv", COPY, ".csv:3: has 1 fields, not 2"),
        ("a,b\n1,2\n3,4,5\n", ".csv", COPY, ".csv:3: has more than the 2 fields"),
        (
            'a,b\n"1\n1",2\n\n3,x\n',
            ".csv",
            one_node(types={"b": "int8"}),
            ".csv:5: column \"b\" holds 'x', which is not int8",
        ),
        ("a\n1e60\n", ".csv", one_node(types={"a": "float32"}), "which is not float32"),
        ("a\n310224\n", ".csv", one_node(types={"a": "timestamp:%d%m%y"}), ".csv:2: "),
        ("a\n1\nNA\n", ".csv", one_node("Normalize"), "is string (it holds 'NA' at "),
        ('a,b\n1,"2\n3,4\n', ".csv", COPY, "a quote is not closed"),
        ('a\tb\n1\t"x\n2\ty"\n', ".tsv", COPY, ".tsv:2: a quoted field runs over several lines"),
        ("Report\na;b\n1;2\n", ".csv", COPY, "set input.skip_rows"),
        ("a,b;c\n1,2;3\n", ".csv", COPY, "set input.delimiter"),
        ("1,1\n2,3\n", ".csv", COPY, "declare input.names"),
        (CLEAN.encode("cp1252"), ".csv", COPY, "set input.encoding"),
        (GZIPPED[:-8] + b"\0\0\0\0" + GZIPPED[-4:], ".gz", COPY, ".gz: cannot be read"),
        (GZIPPED[:-12], ".gz", COPY, ".gz: cannot be read"),
        ("", ".csv", COPY, ".csv: is empty"),
    ],
)
def test_bad_text_is_refused_with_its_cause(one_job, content, suffix, workflow, message):
    with pytest.raises(Refused, match=re.escape(message)):
        one_job.run(workflow, one_job.text(content, suffix))


def test_text_where_a_number_is_needed_is_refused_before_parsing(one_job):
    file = one_job.text("a,b\nx,1\n" + "1,1\n" * 1000 + "a bad line\n")
    with pytest.raises(Refused, match=":3: Normalize needs a number"):
        one_job.run(one_node("Normalize"), file)


def test_the_first_rows_do_not_decide_a_type(one_job):
    file = one_job.text("a,b\n,1\n" + "1,1\n" * 1000 + "x,1\n")
    assert one_job.run(one_node("FillMissing: {fill_val: none}", "[a]"), file)["a"] == ["none", *["1"] * 1000, "x"]
