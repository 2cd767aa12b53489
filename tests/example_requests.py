"""For each example: its fit, raw rows with missing and unseen values among them, and what a batch job makes of those."""

import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

RAW_FILES = {
    "criteo": "criteo/day_1.tsv",
    "avazu": "avazu/valid.csv",
    "movielens": "movielens/later.csv",
    "yoochoose": "yoochoose/test.tsv",
    "history": "movielens/later.csv",
    "ranking": "movielens/later.csv",
    "retrieval": "movielens/later.csv",
}


def prepared(name, etl):
    """`etl` runs a command line, in a folder with the examples and their data."""
    for line in re.findall(
        rf"^etl ((?:split|run) .* out/{name}/.*)", Path("examples/README.md").read_text(), re.MULTILINE
    ):
        etl(line)
    Path("as_read.yaml").write_text(
        re.sub(r"(?s)\n(tables|nodes):.*", "", Path(f"examples/{name}/workflow.yaml").read_text())
        + "\nnodes: {n: {}}\noutput: [n]"
    )
    etl(f"run as_read.yaml {shlex.quote('data/' + RAW_FILES[name])} -o as_read")
    table = pq.read_table("as_read")[:150]

    def spoilt(i, column):
        values = column.to_pylist()
        values[i], values[i + 1] = (
            None,
            "never seen"
            if column.type == pa.string()
            else values[i + 1]
            if pa.types.is_temporal(column.type)
            else values[i + 1] + 98_765
            if values[i + 1]
            else None,
        )
        return pa.array(values, column.type)

    table = pa.table([spoilt(2 * i, column) for i, column in enumerate(table.columns)], table.column_names)
    pq.write_table(table, "request.parquet")
    etl(f"transform out/{name}/train request.parquet --as serve -o batch")
    fitted = Path(f"out/{name}/train").absolute()
    targets = {x["name"] for x in json.loads((fitted / "_schema.json").read_text())["columns"] if "target" in x["tags"]}
    expected = pq.read_table("batch")
    return fitted, table, expected.select([name for name in expected.column_names if name not in targets])
