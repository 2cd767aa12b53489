"""Compute and Filter, with DuckDB as the oracle."""

import datetime
import json
import re

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from helpers import ROOT, Refused, close, one_node
from hypothesis import given
from hypothesis import strategies as st

from etlcli import EtlError, Workflow, ops
from etlcli.expr.sql.compiler import FUNCTION_NAMES

ROWS = 120


def make_table():
    rng = np.random.default_rng(0)

    def some(options, dtype):
        return pa.array(
            [None if rng.random() < 0.12 else options[rng.integers(len(options))] for _ in range(ROWS)], dtype
        )

    micros = [int(x) for x in rng.integers(-3e15, 4e15, 60)] + [
        0,
        951782400_000000,
        1704067199_999999,
        1609459200_000000,
    ]
    texts = [
        "",
        "a",
        "abc",
        "Hello, World",
        "héllo ÀB",
        " pad ",
        "a|b||c",
        "|",
        "aXbXXc",
        "100%",
        "a_b",
        "日本語",
        "a\\b",
    ]
    return pa.table(
        {
            "i": some(range(-9, 10), pa.int32()),
            "j": some([-7, -2, 1, 2, 3, 50, 1234567], pa.int64()),
            "small": some(range(-4, 6), pa.int8()),
            "u": some([0, 5, 2**63, 2**64 - 1, 40_000_001], pa.uint64()),
            "big": some([2**53, 2**53 + 1, -(2**62), 3], pa.int64()),
            "x": some([-2.5, -0.5, 0.0, 0.1, 0.5, 1.5, 2.5, 1234.5678, 1e-7], pa.float64()),
            "f": some([0.1, 0.7, 2.5, -3.0], pa.float32()),
            "b": some([True, False], pa.bool_()),
            "s": some(texts, pa.string()),
            "p": some(["", "a", "b", "X", "l", "本"], pa.string()),
            "digits": some(["12", " 7 ", "-3", "+5", "x", "", "99999999999999999999", "1.5.2"], pa.string()),
            "stamp": some(
                ["2021-02-28", "2021-02-30", "2020-02-29 10:11:12", "2020-01-01T01:02:03.5", "2020-01-01 01:02", "no"],
                pa.string(),
            ),
            "l": some([[], [1], [3, 1, 2], [2, None, 2], [None], [5, 6, 7, 8]], pa.list_(pa.int32())),
            "w": some([[], ["a"], ["b", None, "abc"], ["héllo", "X"]], pa.list_(pa.string())),
            "t": some(micros, pa.timestamp("us")),
            "z": some(micros, pa.timestamp("us", "UTC")),
            "ms": some([x // 1000 for x in micros], pa.timestamp("ms")),
            "d": some([int(x) for x in rng.integers(-30000, 40000, 60)] + [11016, 19753], pa.date32()),
            "Odd Name": some([1, 2], pa.int16()),
        }
    )


TABLE = make_table()

EXPRESSIONS = """
i + j; i - j * 2; -i; i / j; i // j; i % j; i // 4; i % 4; i % -4; j // -2; x % 2; x // 2; i ** 2; 2 ^ small; -2 ** 2
u % 40000000; u // 3; u > i; i >= u; u = j; u <> 5; big + 1; big = 9007199254740993; big > x; i & 5; i | j; xor(i, 3)
x * f + 1; f = 0.1; f > 0.7; f < x; 1 + 2 * 3; 1 / 4; 7; 'text'; true; 1.5e3; "Odd Name" + I; pi() * x; mod(j, 3)
i < j AND b; i > 0 OR b; NOT b; b AND NULL; b OR NULL; i > 0 AND j > 0 AND x > 0 OR b; b IS TRUE; b IS NOT FALSE
i IS NULL; l IS NOT NULL; i IS DISTINCT FROM small; s IS NOT DISTINCT FROM p; i BETWEEN -2 AND j; x NOT BETWEEN 0 AND 1
i IN (1, 2); i IN (1, 2, 3, -9); i NOT IN (1, NULL); i IN (j, small, 3); s IN ('a', 'abc', 'Hello, World', ''); i IN l
x IN (0.5, 1.5, 0); f IN (0.1, 0.7, 9); small IN (1, 2, 1000); d IN ('2000-02-29', '2024-01-31', '1999-01-01')
CASE WHEN i > 0 THEN 'up' WHEN i < 0 THEN 'down' END; CASE i WHEN 1 THEN x WHEN 2 THEN j ELSE 0 END; if(b, l, NULL)
CASE WHEN x > 0 THEN ln(x) ELSE -1 END; CASE WHEN i = 0 THEN 0 ELSE j // i END; x > 0 AND ln(x) > 0; x <= 0 OR ln(x) > 0
coalesce(i, j, 0); ifnull(s, 'none'); coalesce(x, i); nullif(i, 3); j / nullif(i, 0); nullif(s, ''); try(j // i)
greatest(i, j, 0); least(x, f); greatest(s, p); abs(i); abs(x); sign(x); floor(x); ceil(x); ceiling(f); trunc(x)
round(x); round(x, 2); round(x, -2); round(j, -1); round(i); exp(small); sqrt(abs(x)); log(abs(j)); log2(abs(j))
log10(abs(j)); log(2, abs(j)); pow(abs(x), 0.5); power(2, i); sin(x); cos(x); tan(x); tanh(x); isnan(x); isinf(x); isfinite(x)
x::int; CAST(i AS double); i::varchar; big::varchar; u::varchar; x::varchar; f::varchar; b::varchar; b::int; i::boolean
TRY_CAST(j AS smallint); TRY_CAST(i AS utinyint); TRY_CAST(u AS bigint); TRY_CAST(digits AS int); TRY_CAST(digits AS double)
TRY_CAST(stamp AS timestamp); TRY_CAST(stamp AS date); TRY_CAST(p AS boolean); x::float; l::varchar[]; l::double[]
t::date; d::timestamp; t::varchar; z::varchar; d::varchar; z::timestamp
s = p; s < p; s >= 'abc'; 'b' > s; length(s); len(l); char_length(s); array_length(w); upper(s); lower(s); ucase(p); lcase(p)
trim(s); ltrim(s); rtrim(s); trim(s, 'ac'); trim(leading 'a' from s); lpad(s, 5, '*'); rpad(s, 2, '*'); replace(s, 'X', '--')
substring(s, 2); substr(s, 2, 3); substring(s, i, small); substring(s FROM 1 FOR 2); left(s, i); right(s, i); s[2]; s[2:4]; s[-2:]
strpos(s, p); instr(s, 'l'); position('b' IN s); contains(s, p); starts_with(s, p); prefix(s, 'a'); ends_with(s, 'c'); suffix(s, p)
s || p; s || '-' || i; concat(s, '-', i); concat_ws('_', s, p, i); s LIKE 'a%'; s LIKE '%c'; s NOT LIKE '%l%'; s LIKE 'a_b%'
s LIKE 'abc'; s LIKE '%'; s LIKE 'a\\%b'; s ILIKE 'HÉ%'; s ~ 'a.*'; regexp_matches(s, 'l+o'); regexp_full_match(s, '[a-c]+')
regexp_replace(s, '[aX]', '.'); regexp_replace(s, '(l)', '<\\1>', 'g'); regexp_extract(s, '[a-z]+'); regexp_extract(s, '(\\w)(\\w)', 2)
string_split(s, '|'); str_split(s, 'XX'); split(s, 'l'); string_to_array(s, 'a'); split_part(s, '|', 2); split_part(s, 'X', small)
l[1]; l[-1]; l[i]; w[2]; l[2:3]; l[:-2]; l[-2:]; l[0:2]; list_extract(l, 2); list_element(w, 1); array_extract(l, 9)
list_slice(w, 1, 2); array_slice(l, 2, -1); list_reverse(l); array_reverse(w); list_contains(l, 2); array_contains(w, p); list_has(l, i)
list_max(l); list_min(w); list_sum(l); list_avg(l); list_count(l); list_unique(l); array_unique(w)
list_transform(l, lambda e: e * 2 + i); array_transform(w, lambda e: upper(e) || s); list_filter(l, lambda e: e > 1)
array_filter(w, lambda e: e LIKE 'a%'); len(list_filter(l, lambda e: e IS NULL))
year(t); quarter(t); month(d); week(t); weekofyear(d); day(z); dayofmonth(ms); dayofyear(t); dayofweek(t); weekday(d); isodow(t)
hour(t); minute(z); second(t); hour(d); extract(year FROM t); date_part('dow', t); datepart('hours', t); extract(epoch FROM t)
epoch(t); epoch(d); epoch_ms(ms::timestamp); epoch_us(t); epoch_ns(t); epoch_ms(j); to_timestamp(j); to_timestamp(x)
date_trunc('day', t); date_trunc('hour', z); date_trunc('week', t); date_trunc('month', d); datetrunc('quarter', t); date_trunc('year', t)
date_diff('day', t, ms); date_diff('hour', d, t); datediff('month', t, d); date_diff('year', t, ms); date_diff('week', t, ms)
t + INTERVAL 1 DAY; t - INTERVAL '90 minutes'; d + INTERVAL 1 MONTH; t - INTERVAL (i) YEAR; d + i; d - 7; d - t::date
t > '2020-01-01'; t < d; ms >= t; z > TIMESTAMPTZ '2020-01-01 01:00:00+02'; d = DATE '2000-02-29'; coalesce(t, d)
try(strptime(stamp, '%Y-%m-%d')); try(strptime(stamp, '%Y-%m-%dT%H:%M:%S.%f')); strptime('14102109', '%y%m%d%H')
strftime(t, '%Y/%m/%d %H:%M:%S %a %j'); strftime(d, '%y%m')
"""
CASES = [case.strip() for line in EXPRESSIONS.strip().splitlines() for case in line.split("; ")]


def by_duckdb(sql):
    with duckdb.connect() as connection:
        connection.execute("set timezone = 'UTC'")
        connection.register("rows", TABLE)
        result = connection.sql(f"select {sql} from rows").to_arrow_table()[0]
    if pa.types.is_decimal(result.type):  # DuckDB's literals and 128-bit integers
        return [None if x is None else float(x) if result.type.scale else int(x) for x in result.to_pylist()]
    return result.to_pylist()


def by_etl(sql, device, table=TABLE):
    return Workflow("*" >> ops.Compute(sql, "result")).fit_transform(table, device=device)["result"].to_pylist()


@pytest.mark.parametrize("sql", CASES)
def test_expressions_agree_with_duckdb(sql, device):
    actual, expected = by_etl(sql, device), by_duckdb(sql)
    wrong = [
        (row, a, b) for row, a, b in zip(TABLE.to_pylist(), actual, expected, strict=True) if not close(a, b, 1e-9)
    ]
    names = set(re.findall(r"\w+", sql))
    assert not [({k: v for k, v in row.items() if k in names}, a, b) for row, a, b in wrong[:3]]


def test_every_function_is_tested_and_documented():
    manual = (ROOT / "docs" / "sql.md").read_text()
    assert [name for name in FUNCTION_NAMES if not re.search(rf"\b{name}\(", EXPRESSIONS)] == []
    assert [name for name in FUNCTION_NAMES if f"`{name}`" not in manual] == []


def test_columns_without_values_or_rows_pass_for_any_type(device):
    """So they do while a text file is yet to be parsed."""
    untyped = pa.table({name: pa.nulls(3) for name in TABLE.column_names})
    for sql in CASES:
        assert len(by_etl(sql, device, untyped)) == 3, sql


def test_batches_without_rows(one_job):
    nodes = "".join(
        f"  n{i}: {{from: [none], ops: [Compute: {{name: r{i}, expr: {json.dumps(sql)}}}]}}\n"
        for i, sql in enumerate(CASES)
    )
    output = ", ".join(f"n{i}" for i in range(len(CASES)))
    workflow = f"nodes:\n  none: {{ops: [Filter: {{where: 'i > 99'}}]}}\n{nodes}output: [{output}]"
    assert one_job.run(workflow, TABLE).table.shape == (0, len(CASES))


numbers = st.deferred(
    lambda: (
        st.sampled_from(["i", "small", "x", "2", "-3", "0.5", "NULL::int"])
        | st.builds("({} {} {})".format, numbers, st.sampled_from("+-*"), numbers)
        | st.builds("({} / nullif({}, 0))".format, numbers, numbers)
        | st.builds("{}({}, {})".format, st.sampled_from(["coalesce", "greatest", "least"]), numbers, numbers)
        | st.builds("CASE WHEN {} THEN {} ELSE {} END".format, conditions, numbers, numbers)
    )
)
conditions = st.deferred(
    lambda: (
        st.just("b")
        | st.builds("({} {} {})".format, numbers, st.sampled_from(["<", "=", ">=", "IS DISTINCT FROM"]), numbers)
        | st.builds("({} {} NOT {})".format, conditions, st.sampled_from(["AND", "OR"]), conditions)
    )
)


@given(sql=numbers | conditions)
def test_random_expressions(sql, device):
    assert close(
        by_etl(sql, device), by_duckdb(sql.replace("small", "small::bigint").replace("0.5", "0.5::double")), 1e-9
    )


def test_dictionary_codes_give_what_plain_text_gives(one_job):
    table = pa.concat_tables([TABLE] * 20)
    for sql in [
        "s = 'abc'",
        "s = p",
        "contains(s, p)",
        "string_split(s, '|')",
        "upper(s)",
        "s IN ('a', '', 'x')",
        "try_cast(digits AS int)",
    ]:
        workflow = one_node(f"Compute: {{name: r, expr: {json.dumps(sql)}}}")
        assert one_job.run(workflow, table)["r"] == by_duckdb(sql) * 20


def test_each_selected_column_is_rewritten(job):
    data = {"a": [7, 12], "b c": [5, None], "n": [1, 2]}
    assert job.run(one_node('Compute: {expr: "{col} % 5 + n"}', "[a, b c]"), data).data == {
        "a": [3, 4],
        "b c": [1, None],
    }
    assert job.run(one_node('Compute: {expr: "-{col}", name: "not_{col}"}', "[a]"), data).data == {"not_a": [-7, -12]}


def test_computed_columns_keep_their_precision(one_job):
    output = one_job.run(one_node('Compute: {expr: "x + 0.5"}'), [1_700_000_001])
    assert output["x"] == [1_700_000_001.5]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("10 / x", r"row 2: Compute .* divides by 0"),
        ("10 // x", "row 2: .* divides by 0"),
        ("ln(x)", "row 2: .* no finite log of 0"),
        ("x * 9223372036854775807", "row 1: .* overflows int64"),
        ("(x * 100)::tinyint", "row 1: .* cannot hold 200 in int8"),
        ("s::int", "row 2: .* cannot read 'two' as int32"),
        ("list_transform(l, lambda e: 1 // e)", "row 2: .* divides by 0"),
        ("x + s", r'yaml:3: Compute cannot compute "x \+ s": it needs a number, not string'),
        ("x = s", "mixes int64 with string"),
        ("l + 1", "see list_transform"),
        ("y", 'finds no column "y"'),
        ("lenght(s)", 'did you mean "length"'),
        ("left(s)", "wrong number of arguments"),
        ("x +", "cannot parse"),
        ("'open", "is a quote left open"),
        ("1; 2", "needs one expression"),
        ("(select 1)", "not among the SQL"),
        ("current_date", "has no clock"),
        ("__import__('os')", "has no function"),
        ("regexp_matches(s, '(')", "is refused"),
        ("(" * 2000 + "x" + ")" * 2000, "nested|cannot parse"),
        (" + ".join("x" * 200), "nested"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(one_job, sql, message):
    with pytest.raises(Refused, match=message):
        one_job.run(
            one_node(f"Compute: {{name: r, expr: {json.dumps(sql)}}}"),
            {"x": [2, 0], "s": ["1", "two"], "l": [[1, 2, 3], [0]]},
        )


def test_an_infinity_never_becomes_nan_in_silence(device):
    with pytest.raises(EtlError, match=r"row 1: .*gives NaN"):
        by_etl("x - x", device, pa.table({"x": [float("inf")]}))


def test_long_conditions_and_many_branches(device):
    table = pa.table({"x": [0, 499, 900]})
    assert by_etl(" OR ".join(f"x = {i}" for i in range(500)), device, table) == [True, True, False]
    assert by_etl(f"CASE x {' '.join(f'WHEN {i} THEN {-i}' for i in range(500))} END", device, table) == [0, -499, None]


def test_times_are_in_utc(device):
    zoned = pa.table(
        {"t": pa.array([datetime.datetime(2024, 1, 1, 23, tzinfo=datetime.UTC)], pa.timestamp("s", "Asia/Tokyo"))}
    )
    assert by_etl("hour(t)", device, zoned) == [23]
