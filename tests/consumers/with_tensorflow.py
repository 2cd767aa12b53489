"""TensorFlow, Keras and TFRS."""

import json
import re
import runpy
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from etlcli.loader import Loader

KEYS = {
    "text": ["", "a\nb", "a\nb", "é\0", None, " "],
    "whole": [0, -1, 2**63 - 1, None, 0, -(2**63)],
    "real": pa.array([0.1, -0.0, None, 0.1, float("inf"), 2], "float32"),
    "lists": [["a"], [], ["b", "a"], ["c"], [], ["a"]],
}


def ran(etl, table, ops, flags=""):
    pq.write_table(pa.table(table), "in.parquet")
    Path("w.yaml").write_text(f"nodes: {{n: {{ops: [{ops}]}}}}\noutput: [n]")
    etl(f"run w.yaml in.parquet -o out --overwrite {flags}")


class Served(tf.Module):
    def __init__(self, layer, dtype):
        self.layer, signature = layer, [tf.TensorSpec([None], dtype), tf.TensorSpec([None], tf.bool)]
        self.ids = tf.function(lambda keys, missing: layer(keys, missing=missing), signature)


def test_the_retriever_beats_popularity(example):
    recall, baseline = map(float, re.findall(r"0\.\d+", example("retrieval")()))
    assert recall > 1.3 * baseline


@pytest.mark.parametrize("codec", ["none", "gzip"])
def test_records_parse_with_their_spec(etl, codec, from_manual):
    table = {
        "text": ["", "é" * 200, "x"],
        "whole": [-1, 2**63 - 1, 0],
        "real": [0.5, -2.0, 3.0],
        "lists": [["a", ""], [], ["b"]],
        "ids": [[300, 1], [], [-5]],
    }
    ran(etl, table, "", f"--format tfrecord --codec {codec}")
    Path("train").symlink_to("out")
    spec = from_manual("trainers.md", json=json, tf=tf)["spec"]
    [batch] = tf.data.TFRecordDataset(list(map(str, Path("out").glob("part_*"))), "GZIP" * (codec == "gzip")).batch(9)
    parsed = {
        name: x.to_list() if isinstance(x, tf.RaggedTensor) else x.numpy().tolist()
        for name, x in tf.io.parse_example(batch, spec).items()
    }
    assert parsed == table | {"text": [x.encode() for x in table["text"]], "lists": [[b"a", b""], [], [b"b"]]}


@pytest.mark.parametrize("ops", ["Categorify", "Categorify: {single_table: true}", "Categorify: {freq_threshold: 9}"])
def test_lookups_give_the_same_ids_also_when_saved(etl, ops):
    ran(etl, pa.table(KEYS).slice(0, 5), ops)
    pq.write_table(pa.table(KEYS), "new.parquet")
    etl("transform out new.parquet -o new")
    etl("export keras out -o lookups")
    export, expected = SimpleNamespace(**runpy.run_path("lookups/etl_keras.py")), pq.read_table("new").to_pydict()
    for name, filler, dtype in [("text", "", tf.string), ("whole", 0, tf.int64)]:
        keys, missing = [filler if x is None else x for x in KEYS[name]], [x is None for x in KEYS[name]]
        tf.saved_model.save(Served(export.Lookup(name), dtype), name)
        assert (
            tf.saved_model.load(name).ids(tf.constant(keys, dtype), tf.constant(missing)).numpy().tolist()
            == expected[name]
        )
    assert (
        export.Lookup("real")(tf.constant([0.1, 0.0, np.nan, 0.1, np.inf, 2], tf.float64)).numpy().tolist()
        == expected["real"]
    )
    assert export.Lookup("lists")(tf.ragged.constant(KEYS["lists"])).to_list() == expected["lists"]
    counts = np.bincount(expected["text"][:5], minlength=export.size("text"))
    assert export.frequencies("text").numpy() == pytest.approx(counts / 5)


def test_keras_learns_from_the_loader(etl):
    etl("generate -o data --slot-sizes 30,30 --multi-hot 1,3 --dense 1 --rows 20K --format merlin")
    train, valid = (
        Loader(f"data/{part}", 256, framework="tensorflow", shuffle=True, columns=["C1", "I1"])
        for part in ("train", "valid")
    )
    tf.keras.utils.set_random_seed(0)
    ids, number = tf.keras.Input((), name="C1", dtype="int64"), tf.keras.Input((), name="I1")
    vector = tf.keras.layers.Concatenate()(
        [tf.keras.layers.Embedding(train.schema.slot_size_array[0], 4)(ids), tf.keras.layers.Reshape((1,))(number)]
    )
    model = tf.keras.Model({"C1": ids, "I1": number}, tf.keras.layers.Dense(1, "sigmoid")(vector))
    model.compile(tf.keras.optimizers.Adam(0.03), "binary_crossentropy", metrics=["auc"])
    model.fit(
        (batch for _ in repeat(None) for batch in train), steps_per_epoch=len(train), epochs=3, shuffle=False, verbose=0
    )
    assert model.evaluate(iter(valid), steps=len(valid), verbose=0)[1] > 0.65
    [(features, _)] = Loader("data/valid", 10_000, framework="tensorflow")
    assert (
        tf.RaggedTensor.from_row_splits(features["C2__values"], features["C2__offsets"]).to_list()
        == pq.read_table("data/valid")["C2"].to_pylist()
    )
