"""Array code over keys: packing, hashing, gathering and ranking."""

import numpy as np

from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Coded, Strings
from etlcli.backends.kernels import Keys
from etlcli.backends.ordering import Sorter, stable_order
from etlcli.backends.rows import FIRST_LONG_WORD, word_at

_SIGN = np.int64(-(2**63))
_LONGEST_SORTED_AS_WORDS = 140
"""Strings that agree for longer are compared whole, since each pass settles 7 bytes."""
_FEW = 255
"""Most keys come less often, and so small a count leaves the room in a word to the key."""


def to_keys(backend: Backend, values: Array | Strings, seed: int) -> Keys:
    """Words rise with the values, except for long strings."""
    xp = backend.xp
    if isinstance(values, Strings):
        words = xp.empty(len(values), np.int64)
        backend.kernels.pack_strings(words, values.offsets, values.data, seed)
        if len(words) and words.max() >= FIRST_LONG_WORD:
            return Keys(words, values.offsets, values.data)
    elif values.dtype.kind == "f":
        words = _flip_negatives(_float_bits(values))
    elif values.dtype == np.uint64:
        words = values.view(np.int64) ^ _SIGN
    else:
        words = values.astype(np.int64, copy=False)
    return Keys(words, xp.empty(0, np.int64), xp.empty(0, np.uint8))


def from_keys(backend: Backend, keys: Keys, dtype: np.dtype | None) -> Array | Strings:
    """The inverse of `to_keys`. No `dtype` means strings."""
    if dtype is None:
        lengths = backend.xp.empty(len(keys.words), np.int64)
        backend.kernels.string_lengths(lengths, keys.words, keys.offsets)
        strings = allocate_strings(backend, lengths)
        backend.kernels.unpack_strings(*keys, strings.offsets, strings.data)
        return strings
    if dtype.kind == "f":
        return _flip_negatives(keys.words).view(np.float64).astype(dtype)
    return (keys.words ^ _SIGN).view(dtype) if dtype == np.uint64 else keys.words.astype(dtype)


def _float_bits(values: Array) -> Array:
    return (values.astype(np.float64, copy=False) + 0.0).view(np.int64)  # -0 + 0 is 0


def _flip_negatives(bits: Array) -> Array:
    return bits ^ ((bits >> 63) & ~_SIGN)


def allocate_strings(backend: Backend, lengths: Array) -> Strings:
    offsets = backend.xp.zeros(len(lengths) + 1, np.int64)
    backend.xp.cumsum(lengths, out=offsets[1:])
    return Strings(offsets, backend.xp.empty(int(offsets[-1]), np.uint8))


def take(backend: Backend, values: Array | Strings | Coded, rows: Array) -> Array | Strings:
    if isinstance(values, Coded):
        return take(backend, values.dictionary, values.codes[rows])
    if not isinstance(values, Strings):
        return backend.gather(values, rows)
    starts = values.offsets[:-1].take(rows)
    return spans(backend, values.data, starts, values.offsets[1:].take(rows) - starts)


def spans(backend: Backend, data: Array, starts: Array, lengths: Array) -> Strings:
    """Those stretches of the bytes, copied end to end."""
    taken = allocate_strings(backend, lengths)
    backend.kernels.copy_strings(starts, data, taken.offsets, taken.data)
    return taken


def where(backend: Backend, values: Array | Strings, numbers: Array, chosen: Array) -> tuple[Array | Strings, Array]:
    rows = backend.xp.flatnonzero(chosen)
    return take(backend, values, rows), numbers[rows]


def between(values: Array | Strings, start: int, end: int) -> Array | Strings:
    """`values[start:end]`, without copying."""
    if not isinstance(values, Strings):
        return values[start:end]
    offsets = values.offsets[start : end + 1]
    first = int(offsets[0])
    return Strings(offsets - first if first else offsets, values.data[first : int(offsets[-1])])


def concatenate(backend: Backend, parts: list[Array | Strings]) -> Array | Strings:
    xp = backend.xp
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], Strings):
        return xp.concatenate(parts)
    lengths = xp.concatenate([xp.diff(part.offsets) for part in parts])
    offsets = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(lengths)])
    return Strings(offsets, xp.concatenate([between(part, 0, len(part)).data for part in parts]))


def spread(backend: Backend, results: Array, positions: Array, missing: int) -> Array:
    """From a result for each distinct value to one for each row. Position -1 gets `missing`."""
    xp = backend.xp
    return backend.gather(xp.concatenate([results, xp.full(1, missing, results.dtype)]), positions)


def xxh64(backend: Backend, values: Array | Strings | Coded) -> Array:
    """Seed 0, of a string's bytes or an integer's 8 little-endian bytes."""
    if isinstance(values, Coded):
        return spread(backend, xxh64(backend, values.dictionary), values.codes, 0)
    hashes = backend.xp.empty(len(values), np.uint64)
    if isinstance(values, Strings):
        backend.kernels.hash_strings(hashes, values.offsets, values.data)
    else:
        backend.kernels.hash_integers(hashes, values.astype(np.int64, copy=False))
    return hashes


def hash_by_value(backend: Backend, values: Array | Strings) -> Array:
    """As `xxh64`, and floats too: equal keys hash alike at any width."""
    if not isinstance(values, Strings) and values.dtype.kind == "f":
        values = _float_bits(values)
    return xxh64(backend, values)


def salted_hash(backend: Backend, values: Array | Strings, salt: int) -> Array:
    """As `hash_by_value`, for shards: whoever chose the keys cannot have sent them all to one."""
    if isinstance(values, Strings):
        backend.kernels.pack_strings(
            words := backend.xp.empty(len(values), np.int64), values.offsets, values.data, salt
        )
    else:
        words = _float_bits(values) if values.dtype.kind == "f" else values.astype(np.int64, copy=False)
    return xxh64(backend, words ^ np.int64(salt))


def by_falling_count(backend: Backend, values: Array | Strings, counts: Array) -> tuple[Array | Strings, Array]:
    """Distinct values and their counts, in `rank_order`."""
    order = rank_order(backend, values, counts)
    return take(backend, values, order), counts.take(order)


def rank_order(backend: Backend, values: Array | Strings, counts: Array) -> Array:
    """Of distinct values: by falling count, and then rising value."""
    xp, keys = backend.xp, to_keys(backend, values, seed=0)
    if isinstance(values, Strings) and len(keys.offsets):
        return _string_order(backend, values, counts)
    order = stable_order(xp, [-xp.minimum(counts, _FEW), keys.words])
    order = xp.arange(len(counts)) if order is None else order
    frequent = order[: int(xp.count_nonzero(counts >= _FEW))]
    if (by_count := stable_order(xp, [-counts.take(frequent)])) is not None:
        frequent[:] = frequent.take(by_count)
    return order


def _string_order(backend: Backend, strings: Strings, counts: Array) -> Array:
    xp, sorter, leading = backend.xp, Sorter(backend.xp), [-counts]
    for start in range(0, _LONGEST_SORTED_AS_WORDS, 7):
        rows = xp.arange(len(strings)) if sorter.order is None else sorter.tied_rows
        if len(rows) < 2:
            break
        backend.kernels.each(
            word_at, len(rows), words := xp.empty_like(rows), rows, strings.offsets, strings.data, start
        )
        if (words[1:] != words[:-1]).any():  # URLs mostly begin alike.
            sorter.refine([*leading, words])
            leading = []
    else:
        if sorter.order is None:
            return backend.rank_strings(strings, counts)
        if len(rows := sorter.tied_rows):
            order = backend.rank_strings(take(backend, strings, rows), -sorter.runs.view(np.int64))
            sorter.order[sorter.tied] = rows.take(order)
    return xp.arange(len(strings)) if sorter.order is None else sorter.order
