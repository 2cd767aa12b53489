"""Text that stays as codes and a dictionary, so that each distinct value is worked on once."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Coded, Column, Strings
from etlcli.backends.key_index import KeyIndex


def encoded(backend: Backend, x: Column) -> Column:
    """With a dictionary of just its values, each once. A file must not hold those of rows that were left out."""
    index, codes = KeyIndex(backend, None), backend.xp.empty(len(x.values), np.int32)
    index.add(x, out=codes)
    return replace(x, values=Coded(codes, index.values()))


def mapped(backend: Backend, function: Callable[[Column], Column], x: Coded, like: Column) -> Column:
    """What the function would give for `like`, whose values are `x`."""
    results = function(Column(x.dictionary))
    if isinstance(results.values, Strings):
        codes = backend.xp.arange(len(results.values), dtype=np.int32)
        codes = codes if results.valid is None else backend.fill(codes, results.valid, -1)
        results = replace(results, values=Coded(codes, results.values))
    return columns.take(backend, results, x.codes, like.valid)


def filled(backend: Backend, x: Coded, filler: str) -> Coded:
    dictionary = keys.concatenate(backend, [columns.text(backend, filler), x.dictionary])
    return Coded(x.codes + np.int32(1), dictionary)
