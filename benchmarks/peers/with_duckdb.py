"""The Criteo job in DuckDB. Rows may come out in any order, which spares it buffering."""

import sys

import duckdb
from job import DENSE, KEYS, paths

files, output = paths()
db = duckdb.connect(config={"preserve_insertion_order": False})
db.execute("set enable_progress_bar = false")
if files[0].endswith(".tsv"):  # It is read 28 times, so parse it once. Keys in hex are faster as integers.
    types = dict.fromkeys(["label", *DENSE], "int") | dict.fromkeys(KEYS, "varchar")
    as_numbers = "replace (" + ", ".join(f"('0x' || {key})::uinteger as {key}" for key in KEYS) + ")"
    text = f"read_csv({files}, auto_detect = false, header = false, delim = '\\t', quote = '', columns = {types})"
    db.execute(f"create table clicks as select * {as_numbers * ('hex' in sys.argv[3:])} from {text}")
else:
    db.read_parquet(files).create_view("clicks")

logs = {name: f"ln(1 + greatest(coalesce({name}, 0), 0))" for name in DENSE}
moments = db.sql(f"select {', '.join(f'[avg({x}), stddev({x})]' for x in logs.values())} from clicks").fetchall()[0]
for key in KEYS:
    counts = f"select {key} as value, count(*) as n from clicks where {key} is not null group by 1"
    rank = "(2 + row_number() over (order by n desc, value))::int"
    db.execute(f"create table {key}_ids as select *, {rank} as id from ({counts})")
    db.execute(f"copy {key}_ids to '{output}/vocabulary_{key}.parquet'")

scaled = [
    f"(({x} - {mean}) / {std})::float as {name}" for (name, x), (mean, std) in zip(logs.items(), moments, strict=True)
]
ids = [f"if({key} is null, 1, coalesce({key}_ids.id, 2)) as {key}" for key in KEYS]
joins = " ".join(f"left join {key}_ids on {key} = {key}_ids.value" for key in KEYS)
db.execute(
    f"copy (select label, {', '.join(scaled + ids)} from clicks {joins}) to '{output}/part.parquet' (codec snappy)"
)
