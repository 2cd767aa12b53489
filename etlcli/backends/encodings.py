"""Picks each column's Parquet encoding from a sample: the fastest that keeps the file about as small as any would.

Building a dictionary takes two to five times as long as delta or plain pages, and pays only if values repeat.
"""

import math

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.arrow import from_arrow
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.backends.columns import is_coded
from etlcli.backends.files import CODED, DELTA_ENCODED, PLAIN_COMPRESSED, PLAIN_ENCODED

_SAMPLE, _DELTA_BLOCK = 4096, 128


def with_encodings(backend: Backend, schema: pa.Schema, batch: Batch) -> pa.Schema:
    """A field without metadata gets a dictionary."""

    def encoded(field: pa.Field) -> pa.Field:
        element, column = dtypes.element(field.type), batch.columns[field.name]
        if is_coded(column):
            return field.with_metadata(CODED)
        if not (dtypes.is_number(element) or dtypes.is_time(element)):
            return field
        move = backend.to_host if isinstance(column, Column) else np.asarray
        column = column if isinstance(column, Column) else from_arrow(column[:_SAMPLE])
        sample = move(column.array[:_SAMPLE])
        sample = sample if column.valid is None else sample[move(column.valid[:_SAMPLE])]
        encoding = _encoding_for(sample, backend.encodes_cheaply, pa.types.is_list(field.type))
        return field.with_metadata(encoding) if encoding else field

    return pa.schema(map(encoded, schema))


def _encoding_for(sample: Array, cheaply: bool, is_list: bool) -> dict[bytes, bytes] | None:
    count = len(sample)
    if count < 2 * _DELTA_BLOCK or (changes := np.count_nonzero(sample[1:] != sample[:-1])) < count / 16:
        return None  # A dictionary's codes are run-length encoded.
    ordered = np.sort(sample)
    distinct = 1 + np.count_nonzero(ordered[1:] != ordered[:-1])
    is_sparse = (filled := np.count_nonzero(sample)) < count / 2 and distinct > filled / 4
    if is_sparse and not cheaply and (is_list or sample.dtype.kind == "f"):
        return PLAIN_COMPRESSED  # The codec passes over the zeros, such as padding, and a dictionary looks each one up.
    if sample.dtype.kind == "f":
        if changes < 2 * distinct and changes < count / 2:  # Values repeat only in short runs, which the codec finds.
            return PLAIN_COMPRESSED
        if distinct < count * (0.9 if sample.itemsize == 8 or cheaply else 0.4):
            return None
        compresses = distinct < 0.75 * count or np.count_nonzero(sample.view(np.uint8)) < 0.6 * sample.nbytes
        return PLAIN_COMPRESSED if compresses else PLAIN_ENCODED
    steps = np.diff(sample.astype(np.int64).astype(np.float64))[: (count - 1) // _DELTA_BLOCK * _DELTA_BLOCK]
    delta_bits = float(np.log2(np.ptp(steps.reshape(-1, _DELTA_BLOCK), axis=1) + 1).mean())
    # Narrower integers are mostly ids, which have far more values than a sample shows.
    code_bits = 1.4 * math.log2(distinct) if sample.itemsize == 8 and not cheaply else 1.5 * math.log2(distinct) + 3
    if distinct < count / 4 and code_bits < delta_bits:
        return None
    # On a CPU, delta pages take four times as long as plain ones. A list's time goes to its structure either way.
    most_bits = (7 if cheaply or is_list else 4.6) * max(sample.itemsize, 4)
    return DELTA_ENCODED if delta_bits < most_bits else PLAIN_ENCODED
