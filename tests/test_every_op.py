"""Checks that every op must pass, each on the example that the reference shows for it."""

import shutil

import pyarrow as pa
import pytest
from helpers import ROOT, Job, Refused, close, memory_for, one_node

from etlcli import Workflow
from etlcli.ops.registry import OPS
from etlcli.workflow.reference import reference

pytestmark = pytest.mark.parametrize("name", OPS)


def workflow_for(name, job):
    example = OPS[name].example
    return one_node(
        f"{name}: {{{example.settings}}}", example.columns, example.table and {"t": job.file(example.table)}
    )


def given(name):
    return pa.table(OPS[name].example.given)


def test_the_example_gives_what_it_says(job, name):
    assert close(job.run(workflow_for(name, job), given(name)).data, OPS[name].example.gives, 1e-4)
    assert f"## {name}\n" in reference()
    assert reference() == (ROOT / "docs" / "ops.md").read_text()


def test_a_frame_gives_the_same(one_job, name, device):
    workflow = Workflow.from_yaml(workflow_for(name, one_job))
    workflow = Workflow.from_yaml(workflow.to_yaml()).fit(given(name), device=device)
    assert close(workflow.transform(given(name), device=device).to_pydict(), OPS[name].example.gives, 1e-4)


def test_no_rows_give_the_whole_schema(one_job, name, device):
    fitted = one_job.command("run", one_job.text(workflow_for(name, one_job), ".yaml"), [given(name)])
    full = one_job.transform(fitted, given(name))
    empty = one_job.transform(fitted, given(name)[:0], flags=["--as", "eval"])
    assert len(empty.table) == 0
    assert empty.table.schema == full.table.schema
    assert Workflow.load(fitted).transform(given(name)[:0], role="eval", device=device).schema == full.table.schema


@pytest.mark.parametrize("typed", [True, False])
def test_missing_values_alone(one_job, name, typed):
    """They give the same whether or not their column has a type, and any fit on them works or names the cause."""
    workflow, table = workflow_for(name, one_job), given(name)
    nulls = pa.table({field.name: pa.nulls(3, field.type) for field in table.schema})
    data = nulls if typed else pa.table({field.name: pa.nulls(3) for field in table.schema})
    fitted = one_job.fit(workflow, table)
    output = one_job.transform(fitted, data, flags=["--as", "eval"])
    assert output.data == Workflow.load(fitted).transform(nulls, role="eval").to_pydict()
    assert all(column["nullable"] or not output.table[column["name"]].null_count for column in output.schema["columns"])
    for rows in (data, data[:0]):
        try:
            assert one_job.run(workflow, rows).table.column_names == output.table.column_names or name.startswith(
                "DropLow"
            )
        except Refused as refusal:
            assert any(cause in str(refusal) for cause in ("every row is missing", "no item left", "list columns"))


def test_any_split_gives_one_answer(tmp_path, name, device, other_device):
    table = pa.concat_tables([given(name)] * 7).take([(5 * i) % (7 * len(given(name))) for i in range(19)])
    whole = Job(tmp_path, device, ["--workers", 1])
    expected = whole.run(workflow := workflow_for(name, whole), table)
    (tmp_path / "split").mkdir()
    split = Job(tmp_path / "split", other_device, ["--workers", 3, "--batch-rows", 2])
    with memory_for(keys=3):
        actual = split.run(workflow, table[:4], table[4:4], table[4:5], table[5:])
    assert close(actual.data, expected.data)
    assert actual.schema == expected.schema


def test_a_saved_fit_stands_alone(one_job, name, tmp_path):
    data = one_job.file(given(name))
    fitted = one_job.fit(workflow_for(name, one_job), data)
    (home := tmp_path / "elsewhere").mkdir()
    shutil.move(fitted, home / "fitted")
    shutil.move(data, home / "renamed.parquet")
    for left in tmp_path.glob("f*.*"):
        left.unlink()
    assert str(tmp_path) not in (home / "fitted" / "manifest.json").read_text()
    assert close(one_job.transform(home / "fitted", home / "renamed.parquet").data, OPS[name].example.gives, 1e-4)


def test_a_text_file_gives_the_same(one_job, name):
    table = given(name)
    if any(pa.types.is_list(dtype) for dtype in table.schema.types) or "" in table[0].to_pylist() or name == "Cast":
        return pytest.skip("a text file has no lists, and no empty text")
    rows = [[*table.column_names, "n"], *([*row.values(), 0] for row in table.to_pylist())]
    text = one_job.text("".join(",".join("" if x is None else str(x) for x in row) + "\n" for row in rows))
    workflow = workflow_for(name, one_job).replace("output:", "    exclude: [n]\noutput:")
    assert close(one_job.run(workflow, text).data, OPS[name].example.gives, 1e-4)
    return None
