"""Merlin Dataloader and Models, Transformers4Rec and NVTabular, on a CPU."""

import json
from pathlib import Path

import merlin.models.torch as mm
import numpy as np
import nvtabular as nvt
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers4rec.torch as tr
from merlin.dataloader.torch import Loader
from merlin.io import Dataset
from merlin.schema import Tags


def dataset(folder):
    return Dataset(folder, engine="parquet", cpu=True)


def fall_in_loss(model, batches, loss_of):
    """From the first epoch to the fifth, as a ratio."""
    loss_of(batches[0])  # Lazy layers take their shapes.
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for batch in batches * 5:
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return np.mean(losses[-len(batches) :]) / np.mean(losses[: len(batches)])


@pytest.mark.parametrize("kind", ["parquet", "merlin"])
def test_the_dataloader_takes_the_output_as_it_is(etl, kind):
    etl(f"run sample_data/movielens/_workflow.yaml sample_data/movielens -o out --files 3 --format {kind}")
    data, rows = dataset("out"), pq.read_table("out").to_pydict()
    sizes = json.loads(Path("out/_schema.json").read_text())["slot_size_array"]
    assert [column.int_domain.max + 1 for column in data.schema.select_by_tag(Tags.CATEGORICAL)] == sizes
    assert data.schema.select_by_tag(Tags.ITEM_ID).column_names == ["movieId"] and data.schema["genres"].is_ragged
    [(features, targets)] = Loader(data, 2000, shuffle=False)
    assert features["userId"].tolist() == rows["userId"] and targets["liked"].tolist() == rows["liked"]
    assert [
        x.tolist() for x in features["genres__values"].tensor_split(features["genres__offsets"][1:-1].long())
    ] == rows["genres"]


def test_the_schema_loads_for_every_type(etl):
    columns = {
        "flag": [True],
        "text": ["a"],
        "time": pa.array([1], pa.timestamp("ms")),
        "small": pa.array([1], "uint8"),
        "none": pa.array([[]], pa.list_(pa.int32())),
        "one": [[0.5]],
        "map": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    Path("w.yaml").write_text("nodes: {n: {ops: [AddMetadata: {properties: {unit: m}}]}}\noutput: [n]")
    etl("run w.yaml in.parquet -o out")
    schema = dataset("out").schema
    assert schema.column_names == list(columns) and schema["flag"].properties["unit"] == "m"
    assert [column.name for column in schema if column.is_ragged] == ["none", "one"]


def test_merlin_models_trains_dlrm(etl):
    etl("run sample_data/criteo/_workflow.yaml sample_data/criteo -o out")
    data = dataset("out")
    torch.manual_seed(0)
    model = mm.DLRMModel(data.schema, dim=8, bottom_block=mm.MLPBlock([16, 8]), top_block=mm.MLPBlock([16]))
    model.initialize(loader := Loader(data, 250))
    assert fall_in_loss(model, list(loader), lambda batch: model.training_step(batch, 0)) < 0.5


def test_transformers4rec_trains_on_sessions(etl, example):
    example("yoochoose")
    data = dataset("out/yoochoose/train")
    schema = data.schema.select_by_tag(Tags.LIST)
    torch.manual_seed(0)
    inputs = tr.TabularSequenceFeatures.from_schema(
        schema, max_sequence_length=20, continuous_projection=8, masking="mlm", d_output=32
    )
    model = tr.XLNetConfig.build(d_model=32, n_head=2, n_layer=1, total_seq_length=20).to_torch_model(
        inputs, tr.NextItemPredictionTask(weight_tying=True)
    )
    batches = [{name: features[name] for name in schema.column_names} for features, _ in Loader(data, 256)]
    assert batches[0]["ItemId_list"].shape == (256, 20)
    assert fall_in_loss(model, batches, lambda batch: model(batch, training=True)["loss"]) < 0.95


def frame(seed):
    rng = np.random.default_rng(seed)
    keys = {name: (size * rng.random(400) ** 2).astype(int) for name, size in [("a", 300), ("b", 200), ("c", 9)]}
    gaps = pd.Series(keys["b"]).where(rng.random(400) > 0.1)
    texts = pd.Series(keys["a"]).map("{:03}".format).where(rng.random(400) > 0.1, None)
    return pd.DataFrame(
        keys
        | {
            "gaps": gaps,
            "text": texts,
            "tags": [rng.integers(0, 90, n).tolist() for n in rng.integers(1, 4, 400)],
            "x": rng.random(400),
        }
    )


def both(etl, node, arguments="saved"):
    """NVTabular's result for new rows, and etl's after the import."""
    workflow, new = nvt.Workflow(node), frame(1)
    workflow.fit(Dataset(frame(0), cpu=True)).save("saved")
    frame(0).to_parquet("train.parquet")
    new.assign(gaps=new["gaps"].astype("Int64")).to_parquet("new.parquet")
    etl(f"import nvtabular {arguments} -o fitted")
    etl("transform fitted new.parquet -o out")
    return (
        pa.Table.from_pandas(workflow.transform(Dataset(new, cpu=True)).compute(), preserve_index=False).to_pydict(),
        pq.read_table("out").to_pydict(),
        workflow,
    )


@pytest.mark.parametrize("settings", [{}, {"freq_threshold": 3}, {"max_size": 20}, {"split_out": 3}])
def test_imported_ids_and_sizes_are_nvtabulars(etl, settings):
    node = ["a", "gaps", "text", "tags"] >> nvt.ops.Categorify(**settings)
    theirs, ours, workflow = both(etl, node + ([["b", "c"]] >> nvt.ops.Categorify(encode_type="combo")))
    assert ours == theirs
    sizes = {column["name"]: column["cardinality"] for column in json.loads(etl("schema fitted --json"))["columns"]}
    assert sizes == {column.name: column.int_domain.max + 1 for column in workflow.output_schema}


@pytest.mark.parametrize("settings", [{"num_buckets": 5}, {"single_table": True}])
def test_known_keys_keep_their_ids_where_unknown_ones_differ(etl, settings):
    theirs, ours, _ = both(
        etl, ["a", "b"] >> nvt.ops.Categorify(**settings), "categories"
    )  # `save` loses a single table's.
    for name in "ab":
        known = frame(1)[name].isin(frame(0)[name]).to_numpy()
        assert np.array_equal(np.array(ours[name])[known], np.array(theirs[name])[known]) and not known.all()
        assert np.array(ours[name])[~known].max() < np.array(theirs[name])[known].min()


def test_an_import_with_the_workflow(etl):
    Path("w.yaml").write_text(
        "nodes: {k: {columns: [[a, gaps]], ops: [Categorify]}, x: {columns: [x], ops: [Normalize]}}\noutput: [k, x]"
    )
    node = ([["a", "gaps"]] >> nvt.ops.Categorify()) + (["x"] >> nvt.ops.Normalize())
    theirs, ours, _ = both(etl, node, "saved train.parquet --workflow w.yaml --input 'types={gaps: int64}'")
    assert ours == {name: pytest.approx(values, abs=1e-5) for name, values in theirs.items()}
