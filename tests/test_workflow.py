import json
import re

import jsonschema
import oracle
import pytest
from helpers import ROOT, Job, Refused, etl, one_node
from ruamel.yaml import YAML

from etlcli.backends import load_backend
from etlcli.workflow.json_schemas import json_schemas

DATA = {"I1": [1], "I2": [2], "I10": [3], "C1": ["a"], "C*": ["b"], "f09": [4], "f10": [5], "L": [[1]]}


@pytest.mark.parametrize(
    ("node", "columns"),
    [
        ("{}", list(DATA)),
        ("{columns: [I2, I1]}", ["I2", "I1"]),
        ("{columns: [I1..I2, f09..f10]}", ["I1", "I2", "f09", "f10"]),
        ("{columns: [I*]}", ["I1", "I2", "I10"]),
        ("{columns: ['I?', I10, I1]}", ["I1", "I2", "I10"]),
        ("{columns: [C*]}", ["C*"]),
        ("{columns: [I*], exclude: [I2]}", ["I1", "I10"]),
        ("{exclude: [I*, f*, 'tag:list']}", ["C1", "C*"]),
        ("{columns: [I*, [I2, f09]]}", ["I1", "I10", "I2", "f09"]),
    ],
)
def test_selectors(one_job, node, columns):
    assert one_job.run(f"nodes: {{n: {node}}}\noutput: [n]", DATA).table.column_names == columns


def test_tags_select_and_evict(job):
    workflow = """
nodes:
  last: {from: [ids, rest], columns: ["tag:item_id", "tag:continuous"]}
  ids: {columns: [C1], ops: [Categorify], tags: [item_id]}
  rest: {columns: [I1], tags: [categorical, mine, continuous]}
output: [last]"""
    tags = {name: column["tags"] for name, column in job.run(workflow, DATA).columns.items()}
    assert tags == {"C1": ["categorical", "item", "id"], "I1": ["mine", "continuous"]}


def test_branches_do_not_alter_each_other(job):
    workflow = """
nodes:
  clipped: {ops: [Clip: {max_value: 1}]}
  marked: {ops: [FillMissing: {fill_val: 7, add_binary_cols: true}]}
  flag: {from: [marked], columns: [x_filled]}
output: [flag, clipped]"""
    assert job.run(workflow, [0, 3, None]).table.to_pydict() == {"x_filled": [False, False, True], "x": [0, 1, None]}


def test_chained_fits(job):
    values = [5, 5, 7, 9, 9, 9]
    out = job.run(one_node("Categorify, Normalize, Categorify, Normalize"), values)
    assert out["x"] == pytest.approx(oracle.normalize([4, 4, 5, 3, 3, 3]))


def test_each_level_reads_each_column_once(one_job, device, monkeypatch):
    backend, values_read = load_backend(device), []
    read = backend.read

    def counted(pieces, schema, *rest):
        values_read.append(len(set(schema.names) & set(data)) * sum(piece.rows for piece in pieces))
        return read(pieces, schema, *rest)

    monkeypatch.setattr(backend, "read", counted)
    data = {f"{kind}{i}": [1, 2, 4] for kind in "ab" for i in range(250)} | {"unused": [1, 2, 3]}
    workflow = "nodes: {a: {columns: [a*], ops: [Normalize]}, b: {columns: [b*], ops: [Categorify%s]}}\noutput: [a, b]"
    one_job.fit(workflow % "", data)
    assert sum(values_read) == 3 * 500
    values_read.clear()
    one_job.fit(workflow % ", Normalize", data)
    assert sum(values_read) == 3 * 500  # The second level takes the ids from what the first has kept.
    values_read.clear()
    one_job.fit(workflow.replace("Categorify%s", "Normalize, Normalize"), data)
    assert sum(values_read) == 3 * 500  # or the values themselves
    values_read.clear()
    monkeypatch.setattr("etlcli.engine.passes.Passes._worth_remembering", lambda *_: {})
    one_job.fit(workflow.replace("Categorify%s", "Normalize, Normalize"), data)
    assert sum(values_read) == 3 * (500 + 250)


def test_statistics_that_feed_nothing_are_not_learnt(job):
    workflow = "nodes: {all: {ops: [Normalize]}, some: {from: [all], columns: [a]}}\noutput: [some]"
    assert job.run(workflow, {"a": [1, 2, 3], "empty": [None] * 3})["a"] == [-1, 0, 1]


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        (
            one_node("Categorify: {freq_treshold: 2}"),
            ':3: Categorify has no setting "freq_treshold"; did you mean "freq_threshold"',
        ),
        (one_node("Categorfy"), ':3: no op "Categorfy"; did you mean "Categorify"?'),
        (one_node("Categorify: {split_out: 4}"), "etl tunes itself"),
        (one_node("Categorify: {max_size: -1}"), ":3: max_size should be greater than or equal to 0"),
        (one_node("Categorify: {max_size: {C1: many}}"), ":3: C1 should be a valid integer, not 'many'"),
        (one_node("Categorify: {max_size: 2}"), ":3: Categorify reserves 3 ids"),
        (one_node("Categorify: {max_size: 9, freq_threshold: 2}"), "has both"),
        (one_node("Categorify: {max_size: {c1: 9}}"), 'not among its columns; did you mean "C1"?'),
        (one_node("Categorify", "[[I1, C1]]"), 'cannot share a vocabulary: "I1" is int64 and "C1" is string'),
        (one_node("Categorify", "[[I1, I2], [I1, I10]]"), ':2: the node "n" emits the column "I1" twice'),
        (one_node("HashBucket"), ":3: HashBucket needs num_buckets"),
        (one_node("HashBucket: {num_buckets: {I1: 3}}", "[I*]"), 'has no num_buckets for "I2"'),
        (one_node("LogOp, HashBucket: {num_buckets: 3}", "[I1]"), "hashes integers and strings"),
        (one_node("Clip"), ":3: Clip needs min_value or max_value"),
        (one_node("Clip: {min_value: 2, max_value: 1}"), "min_value above its max_value"),
        (one_node("Clip: 3"), ":3: Clip should be a mapping"),
        (one_node("Normalize", "[C1]"), ':3: Normalize needs a number, but "C1" is string'),
        (one_node("FillMissing", "[C1]"), "needs text as its fill_val"),
        (one_node("FillMissing: {fill_val: x}", "[I1]"), 'cannot fill with the text "x"'),
        (one_node("", "[I1, C_1]"), ':4: no column "C_1"; did you mean "C1"?'),
        (one_node("", "[I1..I3]"), ':4: no column "I3"'),
        (one_node("", "[I9..I1]"), "must count upwards"),
        (one_node("", "[Z*]"), ':4: no column matches "Z*"'),
        (one_node("", "['tag:lists']"), 'no column has the tag "lists"; did you mean "list"?'),
        (one_node("", "[2024]"), "put it in quotes"),
        (one_node(types={"I1": "integer"}), ':5: I1: unknown type "integer"'),
        (one_node(types={"J1": "int8"}), ':5: no column "J1"'),
        (one_node(delimeter=";"), ':5: input has no setting "delimeter"; did you mean "delimiter"?'),
        ("nodes:\n  a: {}\n  b: {columns: [I1]}\noutput:\n- a\n- b", ':6: the column "I1" comes from both "a" and "b"'),
        ("nodes:\n  a: {}\n  b: {}\noutput: [a]", ':3: the node "b" feeds no output'),
        ("nodes:\n  dense: {}\noutput: [dens]", ':3: no node "dens"; did you mean "dense"?'),
        ("nodes:\n  a: {from: [b]}\n  b: {from: [a]}\noutput: [a]", ":2: nodes feed each other: a -> b -> a"),
        (
            "nodes:\n  a:\n    colums: [I1]\noutput: [a]",
            ':3: the node "a" has no setting "colums"; did you mean "columns"?',
        ),
        ("nodes:\n  a: {exclude: ['*']}\noutput: [a]", ":2: exclude leaves this node no columns"),
        ("nodes:\n  input: {}\noutput: [input]", ":2: "),
        ("nodes:\n  a: {}\n  a: {}\noutput: [a]", ":3: found duplicate key"),
        ("nodes:\n  a: {columns: [I1}\noutput: [a]", ":2: expected ',' or ']'"),
        ("nodes: {a: {}}\noutputs: [a]", ':2: the workflow has no setting "outputs"; did you mean "output"?'),
        ("nodes: {a: {}}", "the workflow needs output"),
        ("", "the workflow should be a mapping"),
    ],
)
def test_mistakes_are_reported_before_any_row_is_read(tmp_path, workflow, message):
    job = Job(tmp_path, "cpu")
    data = job.file(DATA)
    content = data.read_bytes()
    footer = 8 + int.from_bytes(content[-8:-4], "little")
    data.write_bytes(content[:4] + b"\xff" * (len(content) - 4 - footer) + content[-footer:])
    with pytest.raises(Refused, match=re.escape(message)) as refusal:
        job.run(workflow, data)
    assert ".yaml" in str(refusal.value)
    assert {path.suffix for path in tmp_path.iterdir()} == {".yaml", ".parquet"}


def test_plan_shows_passes_and_schemas(tmp_path):
    job = Job(tmp_path, "cpu")
    workflow = """
nodes:
  y: {columns: [y], tags: [target]}
  k: {columns: ['[b]k'], ops: [Categorify, Normalize]}
output: [y, k]"""
    printed = etl("plan", job.text(workflow, ".yaml"), job.text("y,[b]k,unused\n1,a,2\n")).stdout
    graph, passes, output, request = (" ".join(section.split()) for section in printed.strip().split("\n\n"))
    assert "k input Categorify > Normalize [b]k" in graph
    assert passes.endswith("fit 1 1 [b]k fit 2 1 [b]k transform y, [b]k")
    assert output.endswith("y int64 target [b]k float32 continuous")
    assert request.endswith("─ [b]k string")


def test_json_schemas_are_current_and_describe_real_files(tmp_path):
    schemas = {path.name: json.loads(path.read_text()) for path in (ROOT / "schemas").iterdir()}
    assert schemas == json_schemas(), "run: python -m etlcli.workflow.json_schemas schemas"
    for workflow in (ROOT / "sample_data").glob("*/_workflow.yaml"):
        out = tmp_path / workflow.parent.name
        etl("run", workflow, workflow.parent, "-o", out)
        manifest = json.loads((out / "_workflow" / "manifest.json").read_text())
        jsonschema.validate(YAML().load(workflow), schemas["workflow.schema.json"])
        jsonschema.validate(manifest["workflow"], schemas["workflow.schema.json"])
        jsonschema.validate(manifest, schemas["manifest.schema.json"])
        jsonschema.validate(json.loads((out / "_schema.json").read_text()), schemas["output.schema.json"])
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(YAML().load(one_node("Clip: {min_valu: 0}")), schemas["workflow.schema.json"])
