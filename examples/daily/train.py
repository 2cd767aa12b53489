"""Trains a logistic regression with one weight for each id, from scratch or from an earlier day's weights."""

import argparse

import numpy as np

from etlcli import Workflow
from etlcli.loader import Loader


def scores(weights, features):
    return 1 / (1 + np.exp(-sum(table[features[slot]] for slot, table in weights.items())))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("fitted", "rows", "weights"):
        parser.add_argument(name)
    parser.add_argument("--warm-start", metavar="WEIGHTS")
    options = parser.parse_args()
    schema = Workflow.load(options.fitted).schema
    weights = {slot: np.zeros(size) for slot, size in zip(schema.slots, schema.slot_size_array, strict=True)}
    if options.warm_start:
        for slot, earlier in np.load(options.warm_start).items():
            weights[slot][: len(earlier)] = earlier  # No id has moved, and the new ones come last.
    losses = []
    for features, liked in Loader(options.rows, 64, framework="numpy", shuffle=True):
        errors = scores(weights, features) - liked
        losses.append(-np.log1p(-np.abs(errors)).mean())
        for slot, table in weights.items():
            np.subtract.at(table, features[slot], 0.1 * errors)
    np.savez(options.weights, **weights)
    print(f"log loss, each batch before it was learnt: {np.mean(losses):.4f}")


if __name__ == "__main__":
    main()
