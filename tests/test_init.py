import decimal
import json

import jsonschema
import numpy as np
import pyarrow as pa
import pytest
from helpers import ROOT, Output, Refused, etl
from pyarrow import csv
from ruamel.yaml import YAML

ROWS = 600


def initialised(job, data, *flags):
    """The workflow's text, and the output of running it."""
    file, workflow = job.file(data), job.path(".yaml")
    etl("init", file, "-o", workflow, *job.flags, *flags)
    return workflow.read_text(), Output(job.command("run", workflow, [file]))


def click_log():
    random = np.random.default_rng(0)
    return {
        "id": np.arange(ROWS),
        "userId": random.integers(1, 50, ROWS),
        "item_id": [f"{x:05}" for x in random.integers(1, 90, ROWS)],
        "ts": np.sort(random.integers(1_700_000_000_000, 1_710_000_000_000, ROWS)),
        "day": [f"{x}/01/2024" for x in random.integers(1, 32, ROWS)],
        "device": random.choice(["phone", "tablet"], ROWS),
        "banner_pos": random.integers(0, 5, ROWS),
        "price": [None, *random.normal(size=ROWS - 1).round(2)],
        "views": random.geometric(0.05, ROWS),
        "genres": random.choice(["a|b", "b", "c|a|b"], ROWS),
        "history": [str(list(range(x))) for x in random.integers(0, 4, ROWS)],
        "words": random.choice(["['x y', 'z']", '["z"]'], ROWS),
        "review": [f"what I wrote on visit {i}" for i in range(ROWS)],
        "purchased": random.random(ROWS) < 0.1,
        "blank": [None] * ROWS,
        "clicked": random.random(ROWS) < 0.2,
    }


def test_a_click_log_becomes_trainable(one_job):
    log = click_log()
    csv.write_csv(pa.table(log), file := one_job.path(".csv"))
    text, out = initialised(one_job, file)
    assert {name: column["tags"] for name, column in out.columns.items()} == {
        "clicked": ["target", "binary"],
        "userId": ["categorical", "user", "id"],
        "item_id": ["categorical", "item", "id"],
        **{
            name: ["categorical"]
            for name in ("ts_hour", "ts_dayofweek", "day_dayofweek", "day_month", "device", "banner_pos")
        },
        "price": ["continuous"],
        "views": ["continuous"],
        **{name: ["categorical", "list"] for name in ("genres", "history", "words")},
    }
    assert (
        out["clicked"] == log["clicked"].astype(int).tolist()
        and out["ts_hour"] == (log["ts"] // 3_600_000 % 24).tolist()
    )
    assert all(column.null_count == 0 for column in out.table.columns) and "LogOp" in text
    decoded = Output(one_job.command("decode", out.folder, [out.folder]))
    assert decoded["item_id"] == log["item_id"] and decoded["genres"] == [x.split("|") for x in log["genres"]]
    assert decoded["history"] == [list(map(str, json.loads(x))) for x in log["history"]]
    assert {tuple(x) for x in decoded["words"]} == {("x y", "z"), ("z",)}
    assert all(f"# Left out [{name}]" in text for name in ("id", "review", "blank", "purchased"))
    workflow, schema = YAML(typ="safe").load(text), text.partition("$schema=")[2].partition("\n")[0]
    assert workflow["input"]["delimiter"] == "," and workflow["input"]["types"]["day"] == "date:%d/%m/%Y"
    jsonschema.validate(workflow, json.loads((one_job.folder / schema).read_text()))


def test_criteo_without_a_header(one_job):
    table = pa.parquet.read_table(ROOT / "sample_data/criteo")
    csv.write_csv(
        table,
        file := one_job.path(".tsv"),
        csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none"),
    )
    text, out = initialised(one_job, file)
    assert "names: [column_1..column_40]" in text and out.columns["column_1"]["tags"] == ["target", "binary"]
    assert out.schema["slots"] and set(out.schema["slots"]) == {f"column_{i}" for i in range(15, 41)}
    assert len(text.splitlines()) < 30


def test_typed_columns(one_job):
    table = {
        "price": [decimal.Decimal("1.50"), decimal.Decimal("2.50")],
        "vector": [[0.5, 1.5], [1.0, 2.0]],
        "items": [[7, 8], []],
        "score": [float("inf"), 1.0],
        "odd": [[[1]], []],
        "bought": ["yes", "no"],
    }
    _, out = initialised(one_job, table, "--target", "BOUGHT")
    assert out["bought"] == [1, 0] and out["vector"] == table["vector"] and out["items"] == [[3, 4], []]
    assert out["price"] == pytest.approx([-(0.5**0.5), 0.5**0.5]) and "odd" not in out.columns


def test_any_name_is_safe(one_job):
    names = ["a: b # c", "x*", "c1..c3", "null", "tag:x", "line\nbreak\x85", '"{q}"', "é😀", "node:x", "12"]
    _, out = initialised(one_job, dict.fromkeys(names, ("p", "q")) | {"gone\noutput: []": [None, None]})
    assert out.data == dict.fromkeys(names, [3, 4])  # noqa: RUF024


def test_values_that_differ_only_in_spaces_are_one_and_other_twins_are_reported(one_job):
    text, out = initialised(one_job, one_job.text("kind,colour\nhat,Red\n hat ,red\ncap,red\n"))
    assert out.data == {"kind": [3, 3, 4], "colour": [4, 3, 3]} and "has both 'red' and 'Red'" in text


@pytest.mark.parametrize(
    ("content", "message", "setting"),
    [
        ("user;price\n1;1,5\n2;2,25\n", "see input.decimal", "decimal=,"),
        ("user,price\n1,1.5\n2,#DIV/0!\n3,2.5\n", "input.null_values", "null_values=['#DIV/0!']"),
        ("user,day\n1,01/02/2024\n", "'date:%d/%m/%Y' or", "types={day: 'date:%d/%m/%Y'}"),
        ("user,day\n1,45322\n", "timestamp:serial", "types={day: 'timestamp:serial'}"),
        ("user_id,n\n1.23457E+17,1\n", "have lost digits", "types={user_id: string}"),
    ],
)
def test_a_doubtful_column_is_refused_with_the_setting_that_resolves_it(one_job, content, message, setting):
    file = one_job.text(content)
    with pytest.raises(Refused, match=message):
        initialised(one_job, file)
    _, out = initialised(one_job, file, "--input", setting)
    assert len(out.table) == content.count("\n") - 1 and "string" not in [x["dtype"] for x in out.columns.values()]


def test_it_overwrites_nothing_but_a_workflow(one_job):
    data, workflow = one_job.text("a,b\nx,1\n"), one_job.path(".yaml")
    etl("init", data, "-o", workflow)
    with pytest.raises(Refused, match="pass --overwrite"):
        etl("init", data, "-o", workflow)
    etl("init", data, "-o", workflow, "--overwrite")
    with pytest.raises(Refused, match="is not a workflow"):
        etl("init", data, "-o", data, "--overwrite")
    assert etl("init", data).stdout == workflow.read_text().partition("\n")[2]
