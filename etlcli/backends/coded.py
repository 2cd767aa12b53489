"""Text that stays as codes and a dictionary, so that each distinct value is worked on once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from operator import add, mul

import numpy as np

from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Coded, Column, Strings
from etlcli.backends.key_index import KeyIndex

_ROWS_PER_COMBINATION, _BYTES_PER_COMBINATION = 8, 64
"""Most combinations may be in no row, and each further function multiplies them."""


def encoded(backend: Backend, x: Column) -> Column:
    """With a dictionary of just its values, each once. A file must not hold those of rows that were left out."""
    index, codes = KeyIndex(backend, None), backend.xp.empty(len(x.values), np.int32)
    index.add(x, out=codes)
    return replace(x, values=Coded(codes, index.values()))


def mapped(backend: Backend, function: Callable[[Sequence[Column]], Column], given: Sequence[Column]) -> Column | None:
    """The function of each row, from one call on every combination of the columns' values. None unless they are few."""
    sizes = list(map(_count_of_values, given))
    if not (count := math.prod(sizes)) or not _are_few(given, sizes, count):
        return None
    xp, strides = backend.xp, list(accumulate(sizes[:-1], mul, initial=1))
    each = list(zip(given, sizes, strides, strict=True))
    results = function([_values_at(backend, x, xp.arange(count) // stride % size) for x, size, stride in each])
    if isinstance(results.values, Strings):
        codes = xp.arange(len(results.values), dtype=np.int32)
        codes = codes if results.valid is None else backend.fill(codes, results.valid, -1)
        results = replace(results, values=Coded(codes, results.values))
    return columns.take(backend, results, reduce(add, (_places_of(x) * np.int32(stride) for x, _, stride in each)))


def _are_few(given: Sequence[Column], sizes: Sequence[int], count: int) -> bool:
    rows = len(given[0].values)
    texts = [(x.values.dictionary, size) for x, size in zip(given, sizes, strict=True) if isinstance(x.values, Coded)]
    if not texts or len(given) == 1:
        return bool(texts) and count <= rows
    # One long text would be copied for each value of the other columns.
    text_bytes = sum(len(entries.data) * count // size for entries, size in texts)
    return max(count, text_bytes // _BYTES_PER_COMBINATION) <= rows // _ROWS_PER_COMBINATION


def _count_of_values(x: Column) -> int:
    """That codes or booleans can have, of which the first is missing if any is. 0 for other columns."""
    if not isinstance(x, Column) or x.lists is not None:
        return 0
    if isinstance(x.values, Coded):
        return len(x.values.dictionary) + (x.valid is not None)
    return 2 + (x.valid is not None) if not x.is_text and x.array.dtype == bool else 0


def _places_of(x: Column) -> Array:
    if isinstance(x.values, Coded):
        return x.values.codes if x.valid is None else x.values.codes + np.int32(1)
    return x.array if x.valid is None else (x.array + np.int32(1)) * x.valid


def _values_at(backend: Backend, x: Column, places: Array) -> Column:
    values = Column(x.values.dictionary if isinstance(x.values, Coded) else backend.xp.arange(2) > 0)
    return columns.take(backend, values, *([places] if x.valid is None else [places - 1, places > 0]))


def filled(backend: Backend, x: Coded, filler: str) -> Coded:
    dictionary = keys.concatenate(backend, [columns.text(backend, filler), x.dictionary])
    return Coded(x.codes + np.int32(1), dictionary)
