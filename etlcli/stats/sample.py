"""An even sample of rows, which depends on their number alone."""

from functools import lru_cache
from hashlib import shake_128

import numpy as np

from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column


@lru_cache(8)
def sampled_rows(total: int, count: int) -> Array:
    """Rising, and one from anywhere in each of `count` equal stretches, so that no period in the rows biases it."""
    if total <= count:
        return np.arange(total)
    edges = np.linspace(0, total, count + 1).astype(np.int64)
    noise = np.frombuffer(shake_128(b"").digest(4 * count), "<u4")
    return edges[:-1] + noise % np.diff(edges)


def sampled_among(first_row: int, rows: int, total: int, count: int) -> Array:
    """As places within those consecutive rows."""
    chosen = sampled_rows(total, count)
    return chosen[slice(*np.searchsorted(chosen, [first_row, first_row + rows]))] - first_row


def sampled_places(backend: Backend, numbers: Column, total: int, count: int) -> Column:
    first_row = int(numbers.array[0]) if len(numbers.array) else 0
    return Column(backend.to_device(sampled_among(first_row, len(numbers.array), total, count)))
