"""Trains a retriever like YouTube's with TFRS, and prints its recall. Every size comes from `etl export keras`."""

import argparse
import json
import os
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # TFRS needs Keras 2.

import tensorflow as tf
import tensorflow_recommenders as tfrs


def records(folder, batch_size):
    stored = json.loads(Path(folder, "_feature_spec.json").read_text())
    spec = {name: getattr(tf.io, kind)(**arguments) for name, (kind, arguments) in stored.items()}
    rows = tf.data.TFRecordDataset(sorted(map(str, Path(folder).glob("part_*"))))
    return rows.batch(batch_size).map(lambda batch: tf.io.parse_example(batch, spec))


class TwoTowers(tfrs.Model):
    def __init__(self, export, dimension=64):
        super().__init__()
        self.movies = tf.keras.layers.Embedding(export.size("movieId"), dimension)  # `watched` holds the same ids.
        self.tower = tf.keras.Sequential([tf.keras.layers.Dense(128, "relu"), tf.keras.layers.Dense(dimension)])
        self.frequencies, self.task = export.frequencies("movieId"), tfrs.tasks.Retrieval(remove_accidental_hits=True)

    def user(self, watched):
        counts = tf.cast(tf.maximum(watched.row_lengths(), 1), tf.float32)
        return self.tower(tf.reduce_sum(self.movies(watched), 1) / counts[:, None])

    def compute_loss(self, batch, training=False):
        # A batch's other movies are the negatives. Popular ones turn up more, and their frequencies make up for it.
        movies = batch["movieId"]
        return self.task(
            self.user(batch["watched"]),
            self.movies(movies),
            candidate_sampling_probability=tf.gather(self.frequencies, movies),
            candidate_ids=movies,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("export", "train", "valid"):
        parser.add_argument(folder)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--k", type=int, default=50)
    options = parser.parse_args()
    sys.path.insert(0, options.export)
    import etl_keras as export

    tf.keras.utils.set_random_seed(0)
    model = TwoTowers(export)
    model.compile(tf.keras.optimizers.Adam(0.005))
    model.fit(records(options.train, 512), epochs=options.epochs, verbose=0)

    ids = tf.range(export.SETTINGS["columns"]["movieId"]["first_id"], export.size("movieId"), dtype=tf.int64)
    index = tfrs.layers.factorized_top_k.BruteForce(k=options.k).index(model.movies(ids), ids)
    commonest, found, by_popularity = tf.cast(tf.math.top_k(model.frequencies, options.k).indices, tf.int64), [], []
    for batch in records(options.valid, 4096):
        _, best = index(model.user(batch["watched"]))
        found.append(tf.reduce_any(best == batch["movieId"][:, None], 1))
        by_popularity.append(tf.reduce_any(commonest == batch["movieId"][:, None], 1))
    recall, baseline = (tf.concat(hits, 0).numpy().mean() for hits in (found, by_popularity))
    print(f"recall at {options.k}: {recall:.4f}, and {baseline:.4f} for the most popular")


if __name__ == "__main__":
    main()
