import json

import numpy as np
import pytest
import readers
from helpers import Refused, etl, one_node


def exported(job, target, fitted, *flags):
    result = etl("export", target, fitted, "-o", folder := job.path(), *flags)
    return json.loads((folder / f"{target}.json").read_text()), folder, result


SHARED = {"a.b": [1, 2, 2, None], "past": [[2], [], [3, 3, 1], [2]], "tags": [["x"], ["x", "y"], None, []]}
SHARING = one_node("Categorify", '[["a.b", past], tags]')


def test_torchrec_shares_tables_and_measures_pooling(cpu):
    settings, _, _ = exported(cpu, "torchrec", cpu.run(SHARING, SHARED).folder, "--dimension", 8)
    assert settings["tables"] == [
        {
            "name": "a_b",
            "num_embeddings": 6,
            "embedding_dim": 8,
            "feature_names": ["a.b", "past"],
            "pooling_factors": [1, 1.25],
        },
        {"name": "tags", "num_embeddings": 5, "embedding_dim": 8, "feature_names": ["tags"], "pooling_factors": [0.75]},
    ]


def test_a_fit_alone_gives_the_pooling_that_it_knows(cpu):
    settings, _, result = exported(cpu, "torchrec", fitted := cpu.fit(SHARING, SHARED))
    assert [table["pooling_factors"] for table in settings["tables"]] == [[1, None], [0.75]] and "past" in result.stderr
    settings, _, _ = exported(cpu, "torchrec", fitted, "--data", cpu.transform(fitted, SHARED).folder)
    assert settings["tables"][0]["pooling_factors"] == [1, 1.25]


@pytest.mark.parametrize(
    "ops",
    [
        "Categorify: {freq_threshold: 2}",
        "Categorify: {single_table: true}",
        "HashBucket: {num_buckets: 5}",
        "Categorify, Filter: {where: 'past is not null and len(past) > 0'}",
    ],
)
def test_hkv_scores_are_the_outputs_counts(cpu, ops):
    out = cpu.run(one_node(ops, '[["a.b", past], tags]'), SHARED)
    settings, folder, _ = exported(cpu, "hkv", out.folder)
    entries = readers.hkv_entries(folder, settings["options"])
    keys = [
        offset + x
        for name, offset in settings["key_offsets"].items()
        for row in out[name]
        for x in np.ravel(row).tolist()
    ]
    assert set(keys) <= set(entries) and entries == {key: keys.count(key) for key in entries}
    assert settings["keys"] == len(entries)


def test_keras_names_what_it_leaves_out(cpu):
    workflow = """
nodes:
  plain: {columns: [a], ops: [Categorify]}
  filled: {columns: [b], ops: [FillMissing, Categorify]}
  buckets: {columns: [c], ops: [Categorify: {num_buckets: 3}]}
  combo: {columns: [[a, b]], ops: [Categorify: {encode_type: combo}]}
output: [plain, filled, buckets, combo]
"""
    settings, _, result = exported(cpu, "keras", cpu.fit(workflow, {"a": [1], "b": [1], "c": [1]}))
    assert list(settings["left_out"]) == ["c", "a_b"] and "lookups of b take the result of the ops" in result.stderr
    assert [settings["columns"][name]["input"] for name in "ab"] == ["a", None]


def keys(rng, rows, size, alpha):
    weights = np.arange(1, size + 1.0) ** -alpha
    return rng.choice(size, rows, p=weights / weights.sum())


@pytest.mark.parametrize("cache", ["dynamic", "uvm"])
@pytest.mark.parametrize(
    ("ops", "alpha", "wanted"),
    [
        ("Categorify", 1.1, 0.8),
        ("Categorify", 0.7, 0.5),
        ("Categorify", 0.0, 0.6),
        ("Categorify: {freq_threshold: 3}", 0.9, 0.9),
        ("HashBucket: {num_buckets: 20000}", 1.0, 0.75),
    ],
)
def test_the_hit_rate_is_that_of_a_replay_of_new_rows(cpu, ops, alpha, wanted, cache):
    rng = np.random.default_rng(0)
    train, new = ({"a": keys(rng, 40_000, 30_000, alpha), "b": keys(rng, 40_000, 3000, alpha)} for _ in range(2))
    out = cpu.run(one_node(ops), train)
    settings, folder, _ = exported(cpu, "hps", out.folder, "--hit-rate", wanted, "--cache", cache)
    held_out = cpu.transform(out.folder, new)
    lookups = np.column_stack([held_out["a"], np.add(held_out["b"], out.sizes[0])]).ravel()
    [size] = readers.hps_cache_sizes(json.loads((folder / "config.json").read_text()), [sum(out.sizes)])
    hot = np.fromfile(folder / "sparse_embedding.hot_keys", np.int64)
    pinned = np.isin(lookups, hot).mean()
    replayed = (
        pinned if cache == "uvm" else readers.lru_hit_rate(lookups[:50_000].tolist(), lookups[50_000:].tolist(), size)
    )
    assert len(set(hot)) == len(hot) == pytest.approx(size, abs=1)
    assert wanted <= settings["hit_rate"] < wanted + 0.01
    assert (replayed, pinned) == pytest.approx((settings["hit_rate"], settings["hot_key_hit_rate"]), abs=0.02)


def test_hps_for_a_collection_has_a_table_for_each_vocabulary(cpu):
    settings, folder, _ = exported(cpu, "hps", cpu.run(SHARING, SHARED).folder, "--collection", "--model", "a b")
    [model] = json.loads((folder / "config.json").read_text())["models"]
    assert model["maxnum_catfeature_query_per_table_per_sample"] == [4, 2] and model["model"] == "a_b"
    assert np.fromfile(folder / "a_b.hot_keys", np.int64)[0] == 3 and [x["keys"] for x in settings["tables"]] == [6, 5]


SIZES = [227_605_432, 39_060, 3, 130_229_467, 3_067_956]


@pytest.mark.parametrize(
    ("gpus", "optimizer", "floats"),
    [
        (1, "sgd", 64),
        (2, "sgd", 64),
        (3, "adagrad", 128),
        (8, "adam", 192),
        (16, "rowwise-adagrad", 65),
        (2, "adam", 192),
    ],
)
def test_the_plan_fits_as_tfde_and_sok_would_place_it(cpu, gpus, optimizer, floats):
    buckets = json.dumps({f"c{i}": size for i, size in enumerate(SIZES)})
    fitted = cpu.fit(one_node(f"HashBucket: {{num_buckets: {buckets}}}"), {f"c{i}": [1] for i in range(5)})
    plan, _, result = exported(
        cpu, "embeddings", fitted, "--gpus", gpus, "--gpu-memory", "80GB", "--optimizer", optimizer
    )
    total = 4 * floats * sum(SIZES)
    assert [table["bytes"] for table in plan["tables"]] == [4 * floats * size for size in SIZES]
    assert plan["fits"] == (total <= gpus * 64e9) == ("they fit" in result.stdout)
    assert plan["gpus_needed"] == -(-total // (64 * 10**9))
    weights = readers.tfde_weights(plan["tfde"]["embeddings"], gpus, **plan["tfde"]["distributed_embedding"])
    assert max(weights) * 4 * floats / 64 <= 64e9 and plan["tfde"]["fits"] == (sum(weights) == 64 * sum(SIZES))
    static = [table["shape"][0] for table in plan["sok"] if table["class"] == "Variable"]
    assert sum(len(range(0, rows, gpus)) for rows in static) * 4 * floats <= 64e9 and plan["fits"] == (len(static) == 5)
    for table in (table["arguments"] for table in plan["sok"] if table["class"] == "DynamicVariable"):
        assert table["max_capacity"].bit_count() == 1 and table["max_capacity"] * gpus > SIZES[3]


def test_a_plan_that_does_not_fit_names_a_threshold(cpu):
    fitted = cpu.fit(one_node("Categorify"), [*range(1000), *list(range(100)) * 2, *list(range(10)) * 20])
    plan, _, result = exported(
        cpu, "embeddings", fitted, "--gpu-memory", 4 * 64 * 50, "--reserve", 0, "--optimizer", "sgd"
    )
    assert plan["smaller"] == {"freq_threshold": 5, "bytes": 13 * 4 * 64, "traffic": pytest.approx(230 / 1400)}
    assert "freq_threshold: 5" in result.stdout


@pytest.mark.parametrize("target", ["hugectr", "torchrec", "embeddings", "hkv", "hps"])
def test_no_slots_is_a_clear_error(cpu, target):
    with pytest.raises(Refused, match="has no slots"):
        exported(cpu, target, cpu.fit(one_node("Normalize"), [1.0]))


def test_an_export_replaces_only_its_own_folder(cpu):
    _, folder, _ = exported(cpu, "torchrec", out := cpu.run(SHARING, SHARED).folder)
    (folder / "__pycache__").mkdir()
    (folder / "__pycache__/etl_torchrec.pyc").touch()
    etl("export", "keras", out, "-o", folder, "--overwrite")
    assert not (folder / "torchrec.json").exists()
    with pytest.raises(Refused, match="which this run reads"):
        etl("export", "keras", out, "-o", out, "--overwrite")
