"""PyTorch, TorchRec and JAX."""

import runpy
from types import SimpleNamespace

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torchrec import EmbeddingBagCollection
from torchrec.datasets.criteo import InMemoryBinaryCriteoIterDataPipe
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain

from etlcli import EtlError
from etlcli.loader import Loader

MOVIES = "run sample_data/movielens/_workflow.yaml sample_data/movielens -o rows"


def exported(etl, flags):
    etl(f"export torchrec {flags} -o tables")
    return SimpleNamespace(**runpy.run_path("tables/etl_torchrec.py"))


def test_the_four_rankers_learn(example):
    train = example("ranking")
    for model in ("dlrm", "dcn", "deepfm", "wide-and-deep"):
        assert float(train(dlrm=model).split()[-1]) > 0.75, model


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_tensors_hold_the_rows(etl, framework):
    etl(MOVIES)
    rows, batches = pq.read_table("rows"), list(Loader("rows", 300, framework=framework, buffer_rows=700))
    assert isinstance(batches[0][0]["userId"], torch.Tensor if framework == "torch" else jax.Array)
    assert [x for _, targets in batches for x in targets["rating"].tolist()] == rows["rating"].to_pylist()
    lists = [np.split(np.asarray(x["genres__values"]), np.asarray(x["genres__offsets"][1:-1])) for x, _ in batches]
    assert [row.tolist() for batch in lists for row in batch] == rows["genres"].to_pylist()


def test_the_manuals_loop(etl, from_manual):
    etl("run sample_data/criteo/_workflow.yaml sample_data/criteo -o train")
    last_batch = from_manual("loader.md")["labels"]
    assert sorted(last_batch.tolist()) == sorted(pq.read_table("train")["label"].to_pylist())


def test_jax_never_wraps_an_integer(tmp_path):
    pq.write_table(pa.table({"small": [1], "large": [2**40]}), path := tmp_path / "x.parquet")
    assert next(iter(Loader(path, 1, framework="jax", columns="small")))[0]["small"].tolist() == [1]
    with pytest.raises(EtlError, match='"large" has values beyond 32 bits'):
        list(Loader(path, 1, framework="jax"))


def test_keyed_jagged_tensors_hold_the_rows(etl):
    etl(MOVIES)
    rows, batches = pq.read_table("rows").to_pydict(), list(Loader("rows", 300, framework="torchrec", buffer_rows=700))
    for name in ("userId", "movieId", "genres"):
        jagged = [row.tolist() for batch in batches for row in batch.sparse_features[name].to_dense()]
        assert jagged == [row if name == "genres" else [row] for row in rows[name]]
    assert torch.cat([batch.dense_features for batch in batches]).tolist() == [[x] for x in rows["timestamp"]]
    assert torch.cat([batch.labels for batch in batches]).tolist() == list(
        map(list, zip(rows["rating"], rows["liked"], strict=True))
    )


def test_the_planner_shards_the_tables_over_eight_gpus(etl):
    etl(MOVIES)
    export, lengths = exported(etl, "rows"), list(map(len, pq.read_table("rows")["genres"].to_pylist()))
    model = torch.nn.ModuleDict({"bags": EmbeddingBagCollection(export.tables(), device=torch.device("meta"))})
    planner = EmbeddingShardingPlanner(Topology(8, "cuda"), 4096, constraints=export.constraints())
    assert set(planner.plan(model, [EmbeddingBagCollectionSharder()]).plan["bags"]) == {"userId", "movieId", "genres"}
    assert export.constraints()["genres"].pooling_factors == [pytest.approx(np.mean(lengths))]


def test_dlrm_learns_from_the_criteo_arrays(etl):
    run = "run sample_data/criteo/_workflow.yaml sample_data/criteo"
    etl(f"{run} --format npy --files 2 -o arrays")
    etl(f"{run} -o rows")
    export, rows = exported(etl, "arrays --dimension 8"), pq.read_table("rows")
    paths = [[f"arrays/day_{day}_{kind}.npy" for day in range(2)] for kind in ("dense", "sparse", "labels")]
    sizes = list(map(int, export.SETTINGS["num_embeddings_per_feature"].split(",")))
    batches = list(
        InMemoryBinaryCriteoIterDataPipe("train", *paths, batch_size=250, rank=0, world_size=1, hashes=sizes)
    )
    assert (
        torch.cat([batch.sparse_features["cat_25"].values() for batch in batches]).tolist() == rows["C26"].to_pylist()
    )
    assert torch.cat([batch.dense_features[:, 12] for batch in batches]).tolist() == rows["I13"].to_pylist()
    torch.manual_seed(0)
    model = DLRMTrain(DLRM(EmbeddingBagCollection(export.tables()), export.SETTINGS["dense_in_features"], [8], [16, 1]))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for batch in batches * 5:
        optimizer.zero_grad()
        (loss := model(batch)[0]).backward()
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-8:]) < 0.5 * np.mean(losses[:8])
