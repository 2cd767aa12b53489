"""A small log with every awkward value: missing ones, ties, long and short text, and integers that floats would merge."""

import numpy as np
import pyarrow as pa


def events(rows=60, seed=0):
    rng = np.random.default_rng(seed)

    def some(options, dtype, missing=0.1):
        drawn = [options[int(len(options) * rng.random() ** 2)] for _ in range(rows)]
        return pa.array([None if rng.random() < missing else value for value in drawn], dtype)

    return pa.table(
        {
            "user": some(["u", "a rather long user name", "", "é", "a rather long user name!", "w"], pa.string()),
            "shop": some([2**53, 2**53 + 1, -1], pa.int64()),
            "time": some(list(range(1_700_000_000, 1_700_000_020)), pa.int64()),
            "item": some(["a", "b", "an item with a long name", "c", "ab"], pa.string()),
            "count": some([0, 1, -5, 2**24 + 1, 7], pa.int32()),
            "price": some([0.1, 2.5, -1.0, float("nan"), 1e6 + 0.25], pa.float64()),
            "click": some([0, 1], pa.int8(), 0.05),
        }
    )
