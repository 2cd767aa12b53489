"""Text that repeats travels as dictionary codes, from files and side tables to the output. No result may show it."""

import json
import random
from collections import Counter
from operator import itemgetter
from unittest import mock

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Job, Refused, one_node

from etlcli.backends import arrow_parquet, coded, load_backend

ROWS = 2400
EXPRESSIONS = [
    "{col}",
    "upper({col})",
    "lower(trim({col})) = 'a|b'",
    "substring(upper({col}), 2, 3)",
    "right({col}, 2)",
    "left({col}, -1) || '-' || {col}",
    "regexp_extract({col}, '(b+)', 1)",
    "string_split(lower({col}), '|')",
    "try_cast({col} as bigint)",
    "coalesce(lower({col}), 'none')",
    "length({col}) + n",
    "case when {col} = 'a|b' then 'one' when n % 2 = 0 then upper({col}) when length({col}) > 2 then 'long' end",
    "concat_ws('/', {col}, joined, 'end')",
    "{col} < joined",
    "nullif({col}, 'bbb')",
    "list_slice(string_split({col}, '|'), 2, 3)",
]
FLAGS = [[], ["--batch-rows", 400], ["--files", 7, "--workers", 1], ["--row-group-rows", 100]]


@pytest.fixture(scope="module")
def tables():
    """Stretches that are all missing, all distinct and of few values, so that files differ in how they are stored."""
    rng, few = random.Random(0), [None, "", " A|b ", "a|B", "a|b", "Zürich|Éze", "12", "bbb"]
    side = pa.table({"k": range(40), "joined": [rng.choice(few) for _ in range(40)]})
    texts = rng.choices(few, k=ROWS) + [None] * ROWS + [f"b{i}|a" for i in range(ROWS)] + rng.choices(few[2:], k=ROWS)
    numbers = range(len(texts))
    return pa.table({"n": numbers, "k": [rng.randrange(45) for _ in numbers], "read": texts}), side


def pipeline(job, tables, ops, where="n % 3 > 0", columns=None):
    """The join and the filter come first, and leave entries in the dictionaries that no row has."""
    rows, side = tables
    nodes = {
        "rows": {"ops": [{"JoinExternal": {"df_ext": "side", "on": "k"}}, {"Filter": {"where": where}}]},
        "text": {"from": ["rows"], "columns": columns or ["read", "joined"], "ops": ops},
    }
    workflow = json.dumps({"tables": {"side": {"path": str(job.file(side))}}, "nodes": nodes, "output": ["text"]})
    return workflow, *(job.file(rows[at : at + ROWS], row_group_size=1500) for at in range(0, len(rows), ROWS))


def by_duckdb(tables, expression, where="n % 3 > 0"):
    rows, side = tables  # noqa: RUF059 - DuckDB finds them by name.
    columns = ", ".join(f"{expression.replace('{col}', name)} as {name}" for name in ("read", "joined"))
    query = f"select {columns} from (from rows left join side using (k) where {where}) t order by t.n"
    return duckdb.sql(query).to_arrow_table().to_pydict()


@pytest.mark.parametrize("flags", FLAGS, ids=str)
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_results_are_those_of_duckdb(tmp_path, device, tables, expression, flags):
    job = Job(tmp_path, device, flags)
    out = job.run(*pipeline(job, tables, [{"Compute": {"expr": expression}}]))
    assert out.data == by_duckdb(tables, expression)


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize("where", ["n >= 0", "n % 3 > 0", "n % 97 = 0"])
@pytest.mark.parametrize("cleaned", ["lower({col})", "string_split(lower({col}), '|')"])
def test_entries_that_become_equal_share_an_id(tmp_path, device, tables, cleaned, where, reload):
    job = Job(tmp_path, device, reload=reload)
    ops = [{"FillMissing": {"fill_val": "a|b"}}, {"Compute": {"expr": cleaned}}, "Categorify"]
    out = job.run(*pipeline(job, tables, ops, where))
    for name, values in by_duckdb(tables, cleaned.replace("{col}", "coalesce({col}, 'a|b')"), where).items():
        flat = [x for value in values for x in (value if isinstance(value, list) else [value])]
        counts = Counter(flat)
        ranked = sorted(counts, key=lambda x: (-counts[x], x.encode()))
        ids = {x: i for i, x in enumerate(ranked, 3)}
        assert out[name] == [[ids[x] for x in value] if isinstance(value, list) else ids[value] for value in values]


@pytest.mark.parametrize("ops", [[], [{"SplitString": {"sep": "|"}}]], ids=str)
def test_readers_get_plain_strings(one_job, tables, ops):
    path = one_job.run(*pipeline(one_job, tables, ops)).files[0]
    wanted = (pa.list_(pa.string()), pl.List(pl.String), "VARCHAR[]") if ops else (pa.string(), pl.String, "VARCHAR")
    assert pq.read_schema(path).types == [wanted[0]] * 2
    assert pl.read_parquet(path).dtypes == [wanted[1]] * 2
    assert list(map(str, duckdb.read_parquet(str(path)).types)) == [wanted[2]] * 2


def test_values_that_no_output_row_has_are_not_in_the_file(one_job):
    rows = pa.table({"n": range(ROWS), "k": [1] * ROWS, "read": ["dropped secret", "kept", "kept"] * (ROWS // 3)})
    side = pa.table({"k": [1, 2], "joined": ["matched", "unmatched secret"]})
    [path] = one_job.run(*pipeline(one_job, (rows, side), []), flags=["--codec", "none"]).files
    assert b"kept" in (content := path.read_bytes()) and b"matched" in content
    assert b"secret" not in content


def test_broken_text_matters_only_in_rows_that_are_kept(one_job):
    texts = pa.array([b"\xff", "é".encode()] * ROWS).view(pa.string())
    data, ops = (
        {"n": range(2 * ROWS), "x": texts},
        "Filter: {where: 'n % 2 = KEPT'}, Compute: {name: y, expr: upper(x)}",
    )
    assert one_job.run(one_node(ops.replace("KEPT", "1")), data)["y"] == ["É"] * ROWS
    with pytest.raises(Refused, match="UTF8"):
        one_job.run(one_node(ops.replace("KEPT", "0")), data)


@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
@pytest.mark.parametrize("cleaned", ["{col}", "lower({col})"])
def test_groups_are_those_of_the_values(tmp_path, device, tables, cleaned, flags):
    job, clean = Job(tmp_path, device, flags), {"Compute": {"expr": cleaned}}
    columns = by_duckdb(tables, cleaned)
    pairs = list(zip(*columns.values(), strict=True))
    group = {"Groupby": {"groupby_cols": ["read", "joined"], "aggs": {"read": "count"}}}
    out = job.run(*pipeline(job, tables, [clean, group]))
    wanted = Counter(pair for pair in pairs if None not in pair)
    assert list(zip(*out.data.values(), strict=True)) == [(*pair, count) for pair, count in wanted.items()]

    out = job.run(*pipeline(job, tables, [clean, "JoinGroupby"]))
    assert out.data == {f"{name}_count": list(map(Counter(x).get, x)) for name, x in columns.items()}


@pytest.mark.parametrize("flags", FLAGS[:2], ids=str)
def test_pairs_are_counted_by_their_values(tmp_path, device, tables, flags):
    job, ops = Job(tmp_path, device, flags), [{"Compute": {"expr": "lower({col})"}}, "JoinGroupby"]
    pairs = list(zip(*by_duckdb(tables, "lower({col})").values(), strict=True))
    out = job.run(*pipeline(job, tables, ops, columns=[["read", "joined"]]))
    assert out["read_joined_count"] == list(map(Counter(pairs).get, pairs))


@pytest.mark.parametrize(
    "stored",
    [
        pa.list_(pa.string()),
        pa.large_list(pa.large_string()),
        pa.list_(pa.string(), 2),
        pa.list_(pa.dictionary(pa.int8(), pa.string())),
    ],
    ids=str,
)
def test_lists_of_text_from_any_writer(one_job, stored):
    """Writers name the elements of a list differently."""
    lists = [["b", None], ["a", "b"], ["b", "b"], *([] if pa.types.is_fixed_size_list(stored) else [None, []])] * 200
    table = pa.table({"a.b": pa.array(lists, pa.list_(pa.string())).cast(stored)})
    files = [one_job.file(table, use_compliant_nested_type=x, row_group_size=450) for x in (True, False)]
    assert one_job.run(one_node(), *files)["a.b"] == lists * 2
    ids = [[{None: 1, "b": 3, "a": 4}[x] for x in each or []] for each in lists]
    assert one_job.run(one_node("Categorify"), *files)["a.b"] == ids * 2


@pytest.mark.parametrize("length, is_combined", [(10, True), (100_000, False)])
def test_one_long_text_is_not_copied_for_every_combination(length, is_combined):
    backend, rows = load_backend("cpu"), range(20_000)
    arrays = [pa.array(["x" * length if i == 0 else "y" for i in rows]), pa.array([str(i % 500) for i in rows])]
    given = [backend.from_record_batch(pa.record_batch({"x": x.dictionary_encode()})).columns["x"] for x in arrays]
    assert (coded.mapped(backend, itemgetter(0), given) is not None) == is_combined


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY", "too many for it"])
def test_a_later_file_may_have_no_dictionary(one_job, encoding, as_list):
    """Spark's version 2 pages and DuckDB's turn to the delta encodings once a column has many values."""
    few, many = ([[x] if as_list else x for x in texts] for texts in (["a", "b"] * ROWS, map(str, range(ROWS))))
    options = {"use_dictionary": False, "column_encoding": encoding}
    options = options if encoding.isupper() else {"dictionary_pagesize_limit": 100, "write_batch_size": 50}
    files = one_job.file(few), one_job.file(many, **options), one_job.file(few)
    assert one_job.run(one_node(), *files)["x"] == few + many + few
    counts = [2 * ROWS] * len(few) + [1] * len(many) + [2 * ROWS] * len(few)
    assert one_job.run(one_node("CountEncode"), *files)["CE_x"] == [[x] if as_list else x for x in counts]


@pytest.mark.parametrize("kind", [int, str])
def test_keys_that_do_not_come_as_codes_are_read_only_once(cpu, kind):
    with mock.patch.object(arrow_parquet, "read", wraps=arrow_parquet.read) as read:
        out = cpu.run(one_node("JoinGroupby"), cpu.file(list(map(kind, [1, 2, 2])), use_dictionary=False))
    assert out["x_count"] == [1, 2, 2]
    assert [call.args[1].names for call in read.call_args_list].count(["x"]) == 1
