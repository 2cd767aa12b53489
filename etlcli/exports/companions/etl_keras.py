"""Keras layers that give the workflow's ids, for the columns that keras.json describes.

ids = Lookup("item_id")(tf.constant(["a17", "never seen"]))
vectors = tf.keras.layers.Embedding(size("item_id"), 64)(ids)
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

_FOLDER = Path(__file__).parent
SETTINGS = json.loads((_FOLDER / "keras.json").read_text())


def size(column: str) -> int:
    """The rows that its embedding table needs."""
    return SETTINGS["columns"][column]["size"]


def frequencies(column: str) -> Any:
    """Each id's share of the training rows' ids. `tf.gather` of it is TFRS's `candidate_sampling_probability`."""
    entry = SETTINGS["columns"][column]
    counts = np.fromfile(_FOLDER / entry["counts"], np.int64)
    shares = np.zeros(entry["size"], np.float32)
    shares[entry["id_offset"] : entry["id_offset"] + len(counts)] = counts / max(int(counts.sum()), 1)
    return tf.constant(shares)


class Lookup(tf.keras.layers.Layer):  # type: ignore[misc]
    """Dense or ragged keys to int64 ids. Times are given as ticks since 1970."""

    def __init__(self, column: str, **settings: Any) -> None:
        super().__init__(autocast=False, **settings)
        if column in SETTINGS["left_out"]:
            raise ValueError(f"there is no lookup for {column!r}: {SETTINGS['left_out'][column]}")
        self.column, entry = column, SETTINGS["columns"][column]
        if entry["key_type"] in ("string", "binary"):
            lengths = np.fromfile(_FOLDER / f"{entry['keys']}.lengths", np.int64)
            text = (_FOLDER / f"{entry['keys']}.text").read_bytes()
            keys = tf.strings.substr(text, lengths.cumsum() - lengths, lengths)
        else:
            keys = tf.constant(np.fromfile(_FOLDER / f"{entry['keys']}.keys", np.int64))
        ids = tf.range(len(keys), dtype=tf.int64) + entry["id_offset"] + entry["first_id"]
        if not len(keys):  # A table cannot be empty.
            keys, ids = tf.zeros(1, keys.dtype), tf.constant([entry["id_offset"] + entry["unknown_id"]], tf.int64)
        initializer = tf.lookup.KeyValueTensorInitializer(keys, ids)
        self.table = tf.lookup.StaticHashTable(initializer, entry["id_offset"] + entry["unknown_id"])

    def call(self, keys: Any, missing: Any = None) -> Any:
        """Tensors have no null, so `missing` is true where a key is missing. NaN is missing too."""
        if isinstance(keys, tf.RaggedTensor):
            return keys.with_flat_values(self.call(keys.flat_values, None if missing is None else missing.flat_values))
        entry = SETTINGS["columns"][self.column]
        missing = tf.zeros(tf.shape(keys), tf.bool) if missing is None else missing
        if entry["key_type"].startswith("float"):
            keys = tf.cast(tf.cast(keys, entry["key_type"]), tf.float64)
            missing |= tf.math.is_nan(keys)
            keys = tf.where(keys == 0, tf.zeros((), tf.int64), tf.bitcast(keys, tf.int64))  # -0 is 0.
        elif keys.dtype.is_floating:
            raise TypeError(f"{self.column!r} has {entry['key_type']} keys, and floats may have rounded them")
        elif keys.dtype != tf.string:
            keys = tf.cast(keys, tf.int64)
        ids = self.table.lookup(keys)
        return tf.where(missing, tf.constant(entry["id_offset"] + entry["missing_id"], tf.int64), ids)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "column": self.column}
