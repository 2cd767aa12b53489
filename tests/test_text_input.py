import bz2
import csv
import datetime
import gzip
import io
import lzma
import re
import zipfile

import pytest
from helpers import Job, Refused, etl, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli.engine.budget import Budget
from etlcli.io.raw import dialect

COPY = one_node()
CLEAN = "id,name\n1,café\n,b\n"
DAY, NOON = datetime.date(2024, 1, 31), datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC)


def zipped(text):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.csv"), text)
    return content.getvalue()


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
        (b"".join(gzip.compress(x.encode(), mtime=0) for x in CLEAN.splitlines(True)) + bytes(9), ".csv.gz", {}),
        (bz2.compress(CLEAN.encode()), ".csv.bz2", {}),
        (lzma.compress(CLEAN.encode()), ".CSV.XZ", {}),
        (zipped(CLEAN), ".zip", {}),
        (CLEAN, "[1]'.csv", {}),
        (CLEAN.replace("\n", "\r"), ".csv", {}),
        ("id,name\r\n1,café\n,b\r", ".csv", {}),
        ('id, name\n1, "café"\n, b\n', ".csv", {}),
        ("id,name\n 1 ,café\n  \n,\n\\N,b\n,\n,\n", ".csv", {}),
        ("id,name,\n1,café,\n,b,\n", ".csv", {}),
        ("id,name\n1,café,\n,b,,\n", ".csv", {}),
        ("id,name\n1,café\n\ufeffid,name\n,b\n", ".csv", {}),
        ("sep=;\n" + CLEAN.replace(",", ";"), ".csv", {}),
        ("Report\n\n# of 2024-01-01\n" + CLEAN, ".csv", {}),
        ("Report,\n,\n" + CLEAN, ".csv", {}),
        ("Report\nID,Name\n1,café\n,b\n", ".csv", {"names": ["id", "name"]}),
        ("no,title\n1,café\n,b\n", ".csv", {"names": ["id", "name"], "header": True}),
        (CLEAN + "Total,1\n\n", ".csv", {"skip_footer": 1}),
        ('{"id": 1, "name": "caf\\u00e9"}\r\n\n{"name": "b"}', ".json", {}),
        (gzip.compress('\ufeff{"id": 1, "name": "café"}\n{"name": "b", "id": null}\n'.encode(), mtime=0), ".gz", {}),
    ],
)
@pytest.mark.parametrize("block_bytes", [None, 2])
def test_a_table_as_people_save_it(one_job, monkeypatch, content, suffix, settings, block_bytes):
    if block_bytes:
        monkeypatch.setattr(Budget, "batch_bytes", block_bytes)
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
        ("-9223372036854775808 9223372036854775807", None, [-(2**63), 2**63 - 1]),
        ("1 -9223372036854775809", None, ["1", "-9223372036854775809"]),
        ("1 18446744073709551616", None, ["1", "18446744073709551616"]),
        ("1 36893488147419103233", None, ["1", "36893488147419103233"]),
        ("1 - 1-", None, ["1", "-", "1-"]),
        ("1 -0", None, [1.0, -0.0]),
        ("0.5 01.5", None, ["0.5", "01.5"]),
        ("1.50 2 x", None, ["1.50", "2", "x"]),
        ("1 NA 2.5 null", None, [1.0, None, 2.5, None]),
        ("1 NA US", None, ["1", "NA", "US"]),
        ("NA NA", None, ["NA", "NA"]),
        ("true FALSE", None, [True, False]),
        ("true FALSE 2", None, ["true", "FALSE", "2"]),
        ("2024-01-31", None, [DAY]),
        ("2024-01-31 2024-02-31", None, ["2024-01-31", "2024-02-31"]),
        ("2024-01-31T12:00 2024-01-31T14:00:00.000+02:00 2024-01-31", None, [NOON, NOON, NOON.replace(hour=0)]),
        ("01/02/2024 31/01/2024", None, [datetime.date(2024, 2, 1), DAY]),
        ("1/2/2024 1/31/2024", None, [datetime.date(2024, 1, 2), DAY]),
        ("31.01.2024", None, [DAY]),
        ("31-Jan-24", None, [DAY]),
        ("1/31/24", None, [DAY]),
        ("45322.5", "timestamp:serial", [NOON]),
        ("01/02/2024", "date:%m/%d/%Y", [datetime.date(2024, 1, 2)]),
        ("2024-01-31T14:00+0200", "timestamp:%Y-%m-%dT%H:%M%z", [NOON]),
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
        monkeypatch.setattr(dialect, "_SAMPLE_LINES", 1)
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
        ("a\nff\n10000000000000000\n", ".csv", one_node(types={"a": "hex"}), ".csv:3: "),
        ("a\n1e60\n", ".csv", one_node(types={"a": "float32"}), "which is not float32"),
        ("a\n310224\n", ".csv", one_node(types={"a": "timestamp:%d%m%y"}), ".csv:2: "),
        ("a\n310224+01\n", ".csv", one_node(types={"a": "timestamp:%d%m%y%z"}), ".csv:2: "),
        ("a\n1\n?\n", ".csv", one_node("Normalize"), ".csv:3; if that means missing, list it in input.null_values"),
        ("a;b\n1,5;2\n", ".csv", one_node("Normalize"), "see input.decimal, input.thousands"),
        ("a;b\n1,5;2\n", ".csv", COPY.replace("ops: []", "tags: [regression]"), "a regression column holds numbers"),
        ("a\n01/02/2024\n", ".csv", COPY, "declare it in input.types as 'date:%d/%m/%Y' or 'date:%m/%d/%Y'"),
        ('a,b\n1,"2" x\n', ".csv", COPY, ".csv:2: a field goes on after its closing quote"),
        (
            "a,b\n1,2\n3,4\nTotal,6\n,\n",
            ".csv",
            COPY,
            ".csv:4: the last row starts with 'Total'; set input.skip_footer",
        ),
        ("a,b\nkg,m\n1,2\n3,4\n", ".csv", COPY, ".csv:2: has 'kg' above numbers"),
        ("user,2019,2020\nann,4,1\n", ".csv", COPY, "set input.header"),
        ("u1,i7\nu2,i9\n", ".csv", COPY, "set input.header"),
        ("a,b\n1,2\n3,4\n", ".csv", one_node(names=["x", "y"]), "set input.header"),
        ("a b\n1 2\n3 4\n", ".csv", COPY, "set input.delimiter to ' '"),
        ("5,x\n7,y\n", ".csv", one_node(names=["y", "a", "b"], short_rows="pad"), "no row has all 3 fields"),
        (("a,b\n" + "1,x\n" * 9000).encode() + b"2,\xe9\n", ".csv", COPY, ".csv:9002: is not UTF-8"),
        (CLEAN.encode("utf-16-le"), ".csv", COPY, "set input.encoding"),
        (zipped(CLEAN), ".xlsx", COPY, "save the sheet as CSV"),
        (GZIPPED, ".csv", COPY, "its name must end in .gz"),
        ('a,b\n1,"2\n3,4\n', ".csv", COPY, "a quote is not closed"),
        ('a\tb\n1\t"x\n2\ty"\n', ".tsv", COPY, ".tsv:2: a quoted field runs over several lines"),
        ("Report\na;b\nx;y\n", ".csv", COPY, "set input.skip_rows"),
        ("a,b;c\n1,2;3\n", ".csv", COPY, "set input.delimiter"),
        ("1,1\n2,3\n", ".csv", COPY, "has no header; name its 2 columns in input.names"),
        (CLEAN.encode("cp1252"), ".csv", COPY, "set input.encoding"),
        (GZIPPED[:-8] + b"\0\0\0\0" + GZIPPED[-4:], ".gz", COPY, ".gz: cannot be read"),
        (GZIPPED[:-12], ".gz", COPY, ".gz: cannot be read"),
        (GZIPPED[:10] + b"\xff" + GZIPPED[11:], ".gz", COPY, ".gz: cannot be read"),
        (GZIPPED + b"stray bytes after the end", ".gz", COPY, ".gz: cannot be read"),
        ("", ".csv", COPY, ".csv: is empty"),
    ],
    ids=lambda value: repr(value)[:30],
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


CELLS = st.text(alphabet='ab ,;":\\\n\r\té', max_size=5).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=12), st.sampled_from(",;\t"), st.data())
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, data):
    job, text = Job(tmp_path_factory.mktemp("csv"), "cpu", ["--workers", 2]), io.StringIO()
    escape, ending = data.draw(st.sampled_from([None, "\\"])), data.draw(st.sampled_from(["\r\n", "\n\r"]))
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(
        text, delimiter=delimiter, quoting=quoting, escapechar=escape, doublequote=not escape, lineterminator=ending
    ).writerows([("p", "q"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "batch_bytes", data.draw(st.integers(1, 80)))
        workflow = one_node(delimiter=delimiter, quote='"', escape=escape or "", header=True)
        out = job.run(workflow, job.text(text.getvalue()))
    assert list(zip(out["p"], out["q"], strict=True)) == rows


def test_a_delimiter_of_two_characters_within_quotes_and_a_bare_quote(one_job):
    file = one_job.text('a::b\n"x::y"::5" disk\nz::"q"\n')
    assert one_job.run(COPY, file).data == {"a": ["x::y", "z"], "b": ['5" disk', "q"]}


@pytest.mark.parametrize(("decimal", "thousands"), [(".", ","), (",", "."), (",", " ")])
def test_thousands(one_job, decimal, thousands):
    file = one_job.text(f"a;b\n1{thousands}234{decimal}5;1{thousands}000\n2;1{thousands}0\n")
    out = one_job.run(one_node(decimal=decimal, thousands=thousands), file)
    assert out.data == {"a": [1234.5, 2.0], "b": [f"1{thousands}000", f"1{thousands}0"]}


def test_names_take_the_letter_case_of_the_workflow_or_of_the_first_file(job):
    files = [job.text("USERID,Kind\n7,a\n"), job.file({"userid": [8], "KIND": ["b"]})]
    workflow = "nodes: {u: {columns: [userId], ops: [Categorify]}, k: {columns: [K*]}}\noutput: [u, k]"
    assert job.run(workflow, *files).data == {"userId": [3, 4], "Kind": ["a", "b"]}
    assert job.run(one_node("", "[a]"), job.text("a,A\n1,2\n")).data == {"a": [1]}


def test_a_key_is_the_same_in_the_files_where_pandas_added_a_point(job):
    assert job.run(one_node("Categorify"), job.text("x\n7\n8\n"), job.text('x\n8.0\n""\n'))["x"] == [4, 3, 3, 1]


def test_transform_refuses_a_key_that_only_looks_like_a_fitted_one(one_job):
    fitted = one_job.fit(one_node("Categorify"), one_job.text("x\n7\n"))
    with pytest.raises(Refused, match=r"\.csv:3: column \"x\" holds '007', but it was a plain integer in the fit"):
        one_job.transform(fitted, one_job.text("x\n7\n007\n"))


def test_transform_reads_another_spelling_of_the_fitted_times(one_job):
    fitted = one_job.fit(COPY, {"t": [NOON.replace(tzinfo=None)]})
    assert one_job.transform(fitted, one_job.text("t\n1/31/2024 12:00 PM\n"))["t"] == [NOON.replace(tzinfo=None)]


def test_text_is_parsed_once_though_integers_widen_and_the_fit_has_two_passes(one_job):
    files = one_job.text("a,b\n" + "1,1\n" * 300), one_job.text("a,b\n2.5,x\n")
    workflow = one_job.text(
        one_node("FillMedian, Normalize", "[a]").replace("output: [n]", "  m: {columns: [b]}\noutput: [n, m]")
    )
    assert etl("run", workflow, *files, "-o", one_job.path()).stderr.count("parse:") == 1


def test_what_is_passed_over_is_reported(one_job):
    file = one_job.text("Report\na,b,c\n1,x,1\n,,\nNA,y,#REF!\n")
    said = etl("run", one_job.text(COPY), file, "-o", one_job.path()).stderr
    assert ".csv:2: the table starts here" in said and "left out 1 rows" in said and 'Read NA as missing in "a"' in said
    assert """Read "c" as text: it holds '#REF!'""" in said and '"b"' not in said
