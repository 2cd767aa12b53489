import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, Output, Refused, etl


def generate(folder, *flags):
    etl("generate", "-o", folder, *flags)
    return pq.read_table(folder)


@pytest.mark.parametrize("preset", ["criteo", "movielens", "sessions"])
@pytest.mark.parametrize("keys", ["int", "string"])
def test_each_preset_runs_its_own_workflow(tmp_path, device, preset, keys):
    data = generate(tmp_path / "data", "--preset", preset, "--keys", keys, "--rows", "2K")
    etl("run", tmp_path / "data" / "_workflow.yaml", tmp_path / "data", "-o", tmp_path / "out", "--device", device)
    out = Output(tmp_path / "out")
    slot = out.schema["slots"][0]
    assert data[slot].type == (pa.int32() if keys == "int" else pa.string())
    assert (len(out.table), out.sizes[0]) == (2000, 3 + len(set(data[slot].to_pylist())))
    assert (ROOT / "sample_data" / preset / "_workflow.yaml").read_text() == (
        tmp_path / "data/_workflow.yaml"
    ).read_text()


def test_rows_depend_on_the_seed_alone(tmp_path):
    flags = ["--slot-sizes", "1000,9", "--multi-hot", "1,3", "--dense", 1, "--rows", "600K"]
    first = generate(tmp_path / "a", *flags, "--workers", 1)
    assert first.equals(generate(tmp_path / "b", *flags, "--workers", 3, "--files", 7))
    assert not first.equals(generate(tmp_path / "c", *flags, "--seed", 1))
    assert len(list((tmp_path / "b").glob("*.parquet"))) == 7


def test_a_custom_shape(tmp_path):
    data = generate(
        tmp_path / "d", "--slot-sizes", "5,10B,40", "--multi-hot", "1,1,4", "--dense", 0, "--labels", 2, "--rows", 9000
    )
    assert data.column_names == ["label1", "label2", "C1", "C2", "C3"]
    assert data["C2"].type == pa.int64()
    assert {len(keys) for keys in data["C3"].to_pylist()} == {1, 2, 3, 4}
    etl("run", tmp_path / "d" / "_workflow.yaml", tmp_path / "d", "-o", tmp_path / "out")
    assert Output(tmp_path / "out").sizes[::2] == [5 + 3, 40 + 3]
    with pytest.raises(Refused, match="has 1 lengths, but --slot-sizes has 2"):
        generate(tmp_path / "e", "--slot-sizes", "5,6", "--multi-hot", "2")


@pytest.mark.parametrize("alpha", [0, 0.9, 1, 1.3])
def test_keys_follow_the_power_law(tmp_path, alpha):
    keys = generate(tmp_path / "d", "--slot-sizes", 50, "--dense", 0, "--alpha", alpha, "--rows", "200K")["C1"]
    shares = np.sort(np.unique(keys, return_counts=True)[1])[::-1] / len(keys)
    density = (np.linspace(1.0005, 50.9995, 50_000) ** -alpha).reshape(50, -1).sum(axis=1)
    assert shares == pytest.approx(density / density.sum(), abs=0.004)


@pytest.mark.parametrize(
    ("preset", "key", "label"),
    [("criteo", "C13", "label"), ("movielens", "movieId", "liked"), ("sessions", "item_id", "purchased")],
)
def test_what_one_seed_teaches_holds_for_another(tmp_path, preset, key, label):
    train, test = (
        generate(tmp_path / str(seed), "--preset", preset, "--rows", "50K", "--seed", seed) for seed in (0, 1)
    )
    rates = dict(zip(*train.group_by(key).aggregate([(label, "mean")]).to_pydict().values(), strict=True))
    prior = np.mean(train[label])
    scores, labels = np.array([rates.get(k, prior) for k in test[key].to_pylist()]), np.array(test[label])
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    ranks = (np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")) / 2
    assert ranks.mean() / len(negatives) > 0.53  # the AUC of one column; chance gives 0.5 +- 0.005
