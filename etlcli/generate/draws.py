"""Random columns. What a key means for a label depends on the key alone, so data of any seed teaches one model."""

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import to_arrow
from etlcli.backends.column import Array, Column, Lists, Strings

_HEX_OF_OCTET = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


def power_law(rng: np.random.Generator, size: int, count: int, alpha: float) -> Array:
    """Ranks in [0, size), with density falling as (rank + 1) ** -alpha."""
    uniform, power = rng.random(count), 1 - alpha
    ranks = (size + 1.0) ** uniform if abs(power) < 1e-9 else (((size + 1.0) ** power - 1) * uniform + 1) ** (1 / power)
    return np.minimum(ranks.astype(np.int64), size) - 1


def scrambled(ranks: Array, salt: int, size: int) -> Array:
    """One-to-one, so that a key says nothing of its frequency. 32 bits wide if `size` keys fit."""
    unsigned, multiplier = (np.uint32, 0x9E3779B1) if size <= 2**32 else (np.uint64, 0x9E3779B97F4A7C15)
    keys = (ranks.astype(unsigned) + unsigned(salt * 7919 + 1)) * unsigned(multiplier)
    return keys ^ (keys >> 15)


def effect(ranks: Array, salt: int) -> Array:
    """A fixed number for each rank, spread evenly over [-1, 1)."""
    mixed = scrambled(scrambled(ranks, salt, 2**32), salt, 2**32)
    return mixed.astype(np.float32) / 2**31 - 1


def coin_flips(rng: np.random.Generator, logits: Array) -> Array:
    return (rng.random(len(logits), np.float32) * (1 + np.exp(-logits)) < 1).astype(np.int32)


def key_column(keys: Array, as_text: bool, valid: Array | None = None, lengths: Array | None = None) -> pa.Array:
    """Unsigned keys as signed integers or as hex strings; with `lengths`, in lists."""
    if as_text:
        present = keys if valid is None else keys[valid]
        octets = present.astype(keys.dtype.newbyteorder(">")).view(np.uint8)
        digits = _HEX_OF_OCTET.take(octets).view(np.uint8)
        before = np.arange(len(keys) + 1) if valid is None else _offsets(valid)
        values, dtype = Strings(before * 2 * keys.itemsize, digits), pa.string()
    else:
        values = keys.view(f"int{8 * keys.itemsize}")
        dtype = pa.from_numpy_dtype(values.dtype)
    if lengths is None:
        return to_arrow(Column(values, valid), dtype)
    return to_arrow(Column(values, valid, Lists(_offsets(lengths).astype(np.int32))), pa.list_(dtype))


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths)])
