"""JoinExternal, ColumnSimilarity and side tables."""

import numpy as np
import oracle
import pyarrow as pa
import pytest
from events import events
from helpers import Refused, close, one_node


def join(job, table, settings, columns=None):
    return one_node(f"JoinExternal: {{df_ext: t, {settings}}}", columns, {"t": job.file(table)})


def test_types_and_tags_survive_and_missing_matches_nothing(job):
    table = {
        "k": [1, None, 2],
        "big": [2**53 + 1, 5, None],
        "genres": [["a", "b"], ["z"], []],
        "f": pa.array([0.1, 0, 1], pa.float32()),
    }
    workflow = join(job, table, "on: k").replace("ops: [", "ops: [AddMetadata: {tags: item}, ")
    output = job.run(workflow, {"k": pa.array([2, None, 1, 9], pa.int8())})
    assert output["big"] == [None, None, 2**53 + 1, None]
    assert output["genres"] == [[], None, ["a", "b"], None]
    assert [column["dtype"] for column in output.columns.values()] == ["int8", "int64", "list<string>", "float32"]
    assert output.columns["k"]["tags"] == ["item"]


@pytest.mark.parametrize("how", ["left", "inner"])
@pytest.mark.parametrize("duplicates", ["first", "last", "all"])
def test_joins_agree_with_plain_python(job, how, duplicates):
    table = events(25, seed=2).select(["user", "shop", "item", "count"]).rename_columns(["name", "shop", "v", "w"])
    settings = f"on: [user, shop], on_ext: [name, shop], columns_ext: [v, w], how: {how}, duplicates: {duplicates}"
    groups, expected = oracle.groups(table.to_pylist(), ["name", "shop"]), []
    for row in events().select(["user", "shop", "time"]).to_pylist():
        matches = groups.get((row["user"], row["shop"]), [])
        matches = {"first": matches[:1], "last": matches[-1:], "all": matches}[duplicates]
        expected += [row | {"v": x.get("v"), "w": x.get("w")} for x in matches or [{}] * (how == "left")]
    assert job.run(join(job, table, settings, "[user, shop, time]"), events()).table.to_pylist() == expected


def test_a_repeated_key_is_an_error_that_names_it(job):
    with pytest.raises(
        Refused, match=r"parquet, row 2: JoinExternal finds the key 'b' more than once in the table \"t\""
    ):
        job.run(join(job, {"x": ["a", "b", "b"], "v": [1, 2, 3]}, "on: x"), ["a"])


def test_rows_that_repeat_whole_can_be_dropped(job):
    table = {"x": [1, 1, 2, 2, 2], "v": ["p", "p", "q", None, None]}
    output = job.run(join(job, table, "on: x, drop_duplicates_ext: true, duplicates: all"), [2, 1])
    assert output.data == {"x": [2, 2, 1], "v": ["q", None, "p"]}
    with pytest.raises(Refused, match="finds the key 2 more than once"):
        job.run(join(job, table, "on: x, drop_duplicates_ext: true"), [1])


@pytest.mark.parametrize("strict", [False, True])
def test_asof_takes_the_latest_row_that_is_not_later(job, strict):
    table = events(30, seed=3).select(["user", "time", "count"]).rename_columns(["user", "since", "v"])
    output = job.run(
        join(job, table, f"on: user, asof: time, asof_ext: since, asof_strict: {strict}", "[time]"), events()
    )

    def latest(row):
        now = {"user": row["user"], "since": row["time"] and row["time"] + (0 if strict else 0.5)}
        return oracle.aggregate(
            "last", [x["v"] for x in oracle.earlier_rows(table.to_pylist(), now, ["user"], "since")]
        )

    assert output.data == {"time": events()["time"].to_pylist(), "v": list(map(latest, events().to_pylist()))}


def test_asof_compares_dates_with_timestamps(one_job):
    table = {"k": [1, 1], "t": pa.array([10, 11], pa.date32()), "v": ["old", "new"]}
    times = pa.array([11 * 86400_000 - 1, 11 * 86400_000, 0], pa.timestamp("ms"))
    assert one_job.run(join(one_job, table, "on: k, asof: t"), {"k": [1] * 3, "t": times})["v"] == ["old", "new", None]


def test_a_text_table_lies_beside_its_workflow_and_a_newer_one_can_replace_it(job):
    job.text("1::Heat::Crime|Drama\n2::Up::Kids\n", ".dat").rename(job.folder / "movies.dat")
    workflow = """
tables: {movies: {path: movies.dat, names: [movie, title, genres]}}
nodes:
  joined: {ops: [JoinExternal: {df_ext: movies, on: movie, columns_ext: [genres]}]}
  genres: {from: [joined], columns: [genres], ops: [SplitString: {sep: "|"}, Categorify]}
output: [genres]"""
    fitted = job.fit(workflow, {"movie": [1, 2, 2]})
    (job.folder / "movies.dat").unlink()
    assert job.transform(fitted, {"movie": [3, 1]})["genres"] == [[], [4, 5]]
    newer = job.text("3::New::Kids|War\n1::Heat::Crime\n")
    assert job.transform(fitted, {"movie": [3, 1]}, flags=["--table", f"movies={newer}"])["genres"] == [[3, 2], [4]]
    assert job.transform(fitted, {"movie": [3]})["genres"] == [[]]


def test_a_changed_table_is_never_applied(one_job):
    fitted = one_job.fit(join(one_job, {"x": [1], "v": [1234567]}, "on: x"), [1])
    [file] = (fitted / "tables").iterdir()
    file.write_bytes(file.read_bytes().replace((1234567).to_bytes(4, "little"), bytes(4)))
    with pytest.raises(Refused, match="it was changed"):
        one_job.transform(fitted, [1])


def test_the_workflow_id_follows_the_table(one_job):
    ids = [
        one_job.run(join(one_job, {"x": [1, 2], "v": v}, "on: x"), [1]).schema["workflow_id"]
        for v in ([1.0, 2], [2.0, 1], [1.0, 2])
    ]
    assert ids[0] == ids[2] != ids[1]


@pytest.mark.parametrize(
    ("ops", "message"),
    [
        ("JoinExternal: {df_ext: u, on: x}", 'no table "u" under `tables`'),
        (
            "JoinExternal: {df_ext: t, on: x, on_ext: v}",
            'cannot match keys: "x" is int64, but in the table "t" "v" is string',
        ),
        ("JoinExternal: {df_ext: t, on: x, columns_ext: [w]}", 'no column "w" in the table "t"'),
        ("Categorify, JoinExternal: {df_ext: t, on: x}", "join before Categorify"),
    ],
)
def test_mistakes_are_named(one_job, ops, message):
    with pytest.raises(Refused, match=f"yaml:3: .*{message}"):
        one_job.run(one_node(ops, None, {"t": one_job.file({"x": [1], "v": ["p"]})}), [1])


@pytest.mark.parametrize("metric", ["inner", "cosine", "tfidf"])
def test_similarities_agree_with_dense_algebra(job, metric):
    rng = np.random.default_rng(0)
    left, right = (rng.integers(1, 4, (rows, 7)) * (rng.random((rows, 7)) < 0.5) for rows in (5, 4))
    left[:, 0], left[:, 1], right[:, 1] = 0, np.maximum(left[:, 1], 1), 1

    def table(matrix):
        ids, features = np.nonzero(matrix)
        return job.file({"id": ids, "word": [f"w{i}" for i in features], "weight": matrix[ids, features]})

    def weighted(matrix):
        if metric == "tfidf":
            matrix = matrix * np.log(len(matrix) / np.maximum((matrix > 0).sum(axis=0), 1))
        return (
            matrix if metric == "inner" else matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-300)
        )

    pairs = [(a, b) for a in range(5) for b in range(4)]
    data = {"a": [a for a, _ in pairs] + [99, None], "b": [b for _, b in pairs] + [0, 0]}
    ops = f"ColumnSimilarity: {{left_features: l, right_features: r, metric: {metric}}}"
    output = job.run(one_node(ops, "[[a, b]]", {"l": table(left), "r": table(right)}), data)
    assert close(output["a_b_sim"], [*(weighted(left) @ weighted(right).T).ravel().astype(float).tolist(), 0.0, None])
