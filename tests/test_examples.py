"""The commands of examples/README.md, checked against the same features written in DuckDB."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import duckdb
import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, Output, etl
from ruamel.yaml import YAML

from etlcli.workflow.json_schemas import json_schemas


@pytest.fixture
def example(tmp_path, device, monkeypatch):
    """Runs one example's commands, and returns a function that opens an output."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["generate.py", "data"])
    runpy.run_path("examples/generate.py", run_name="__main__")

    def run(name):
        jsonschema.validate(YAML().load(Path(f"examples/{name}/workflow.yaml")), json_schemas()["workflow.schema.json"])
        for command in re.findall(rf"^etl (.* out/{name}/.*)", Path("examples/README.md").read_text(), re.MULTILINE):
            etl(*shlex.split(command), "--device", device)
        return lambda part: Output(Path("out", name, part))

    return run


def sql(query):
    with duckdb.connect() as db:
        return db.sql(query).to_arrow_table().to_pydict()


def numbered(path, options=""):
    return f"(select *, row_number() over () n from read_csv('{path}'{options}))"


def check_criteo(train, path):
    rows = numbered(path, ", header = false, all_varchar = true, delim = '\t'")
    keys = f"(select n, coalesce(('0x' || column20)::bigint, 0) % 40000000 k, ln(greatest(column08::int, 0) + 1) x from {rows})"
    ids = f"(select k, row_number() over (order by count(*) desc, k) + 2 id from {keys} group by k)"
    expected = sql(f"select id, x from {keys} join {ids} using (k) order by n")
    assert train["C7"] == expected["id"]
    assert np.allclose(train["I8"], expected["x"])


def check_avazu(train, valid, train_path, valid_path):
    text = ", types = {'site_id': 'varchar'}"
    rates = f"(select site_id, sum(click) s, count(*) c from {numbered(train_path, text)} group by 1)"
    mean = f"(select avg(click) from {numbered(train_path)})"
    query = f"select (coalesce(s, 0) + 20 * {mean}) / (coalesce(c, 0) + 20) x, hour % 100 h from {numbered(valid_path, text)} left join {rates} using (site_id) order by n"
    assert np.allclose(valid["TE_site_id_click"], sql(query)["x"])
    assert valid["hour_hour"] == sql(query)["h"]
    assert {"site_id_X_app_id", "hour_hour", "C14"} <= set(train.schema["slots"])


def check_movielens(train, catalogue, ratings_path, movies_path):
    movies = sql(f"select movieId, len(string_split(genres, '|')) genres from {numbered(movies_path)} order by n")
    liked = sql(f"select movieId from {numbered(ratings_path)} where rating >= 3.5 order by n")["movieId"]
    assert [movies["movieId"][i - 3] for i in train["movieId"][::5]] == liked
    assert catalogue["movieId"] == list(range(3, len(movies["movieId"]) + 3))
    assert list(map(len, catalogue["genres"])) == movies["genres"]
    towers = catalogue.table.take(np.array(train["movieId"]) - 3)
    assert towers.to_pydict() == train.table.select(towers.column_names).to_pydict()
    rows = list(zip(train["userId"], train["movieId"], train["label"], strict=True))
    assert not {row[:2] for row in rows if row[2]} & {row[:2] for row in rows if not row[2]}


def check_yoochoose(train, path):
    ids = f"(select ItemId, row_number() over (order by count(*) desc, ItemId) + 2 id from {numbered(path)} group by 1 having count(*) > 1)"
    lists = f"select list(coalesce(id, 2) order by Time, n) x from {numbered(path)} left join {ids} using (ItemId) group by SessionId having count(*) > 1 order by min(n)"
    sessions = sql(lists)["x"]
    assert train["next_item"] == [session[-1] for session in sessions]
    assert train["ItemId_list"] == [([0] * 20 + session[:-1])[-20:] for session in sessions]


def check_history(output, paths):
    rows = f"(select *, row_number() over () n from read_csv({list(map(str, paths))}))"
    before = "over (partition by movieId order by timestamp range between unbounded preceding and 3600 preceding)"
    own = "over (partition by userId order by timestamp range between unbounded preceding and 1 preceding)"
    expected = {
        name: values[-len(output.table) :]
        for name, values in sql(
            f"select avg(rating) {before} x, least(count(*) {own}, 20) k from {rows} order by n"
        ).items()
    }
    assert output["rating_mean_of_movie_filled"] == [x is None for x in expected["x"]]
    assert all(
        x is None or x == pytest.approx(y) for x, y in zip(expected["x"], output["rating_mean_of_movie"], strict=True)
    )
    assert [np.count_nonzero(row) for row in output["movieId_list"]] == expected["k"]


def test_criteo(example):
    check_criteo(example("criteo")("train"), "data/criteo/day_0.tsv")


def test_avazu(example):
    output = example("avazu")
    check_avazu(output("train"), output("valid"), "data/avazu/train.csv", "data/avazu/valid.csv")


def test_movielens(example):
    output = example("movielens")
    check_movielens(output("train"), output("catalogue"), "data/movielens/ratings.csv", "data/movielens/movies.csv")


def test_yoochoose(example):
    check_yoochoose(example("yoochoose")("train"), "data/yoochoose/train.tsv")


def test_history(example):
    check_history(example("history")("valid"), ["data/movielens/ratings.csv", "data/movielens/later.csv"])


def test_the_commands_of_the_page_on_tools(tmp_path, monkeypatch):
    (tmp_path / "sample_data").symlink_to(ROOT / "sample_data")
    monkeypatch.chdir(tmp_path)
    commands = (ROOT / "docs/tools.md").read_text().partition("```sh\n")[2].partition("```")[0].splitlines()
    *_, checked = (etl(*command.split()[1:]) for command in commands)
    assert "No drift" in checked.stdout
    assert Output(tmp_path / "readable")["genres"] == pq.read_table("parts/train")["genres"].to_pylist()


def test_the_readme_shows_its_workflows_output(cpu):
    workflow, shown = re.findall(r"(?s)```(?:yaml|text)\n(.*?)```", (ROOT / "README.md").read_text())
    header, *rows, _, sizes = (line.replace("->", "").split() for line in shown.splitlines())
    given, out = pq.read_table(data := ROOT / "sample_data/criteo"), cpu.run(workflow, data)
    for i, row in enumerate(rows):
        assert row[:5] == [str(given[name][i]) for name in header[:5]]
        assert row[5:] == [str(round(out[name][i], 3)) for name in header[5:]]
    assert " ".join(sizes[1:-1]) in str(out.sizes)
