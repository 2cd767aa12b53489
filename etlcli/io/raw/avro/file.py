"""Cuts an Avro file into runs of rows, for any thread to decode."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import fastavro
import numpy as np
import pyarrow as pa

from etlcli.io.raw.avro.decoder import Decoder
from etlcli.io.raw.avro.scan import FREE_STEPS, Encoded, damaged
from etlcli.io.raw.avro.schema import tree_of
from etlcli.io.raw.typed import Run, TypedFile, in_runs

_GROWTH = 4
"""A value of a few bytes becomes a word, and then a place in an array."""


class AvroFile(TypedFile):
    _format = "Avro"
    _failures = (Exception,)  # fastavro lets through whatever the damage sets off.

    def _schema(self, stream: Any) -> pa.Schema:
        record = tree_of(fastavro.block_reader(stream).writer_schema, {})
        if record.kind != "record":
            raise ValueError("its rows are not records")
        return pa.schema(record.type)

    def _runs(self, stream: Any, paths: Sequence[tuple[str, ...]], size: int) -> Iterator[Run]:
        # fastavro asks where each block starts, which is of no use here and which a compressed stream cannot say.
        untold: Any = SimpleNamespace(read=stream.read, tell=lambda: 0)
        reader, size = fastavro.block_reader(untold), size // _GROWTH + 1
        decoder = Decoder(tree_of(reader.writer_schema, {}), paths)
        for run in in_runs(_pieces(reader, decoder, size), decoder.weight_of, size):
            yield sum(piece.rows for piece in run), partial(decoder.table, run)


def _pieces(blocks: Iterable[Any], decoder: Decoder, size: int) -> Iterator[Encoded]:
    """Blocks are mostly small, but some writers put all their rows in one."""
    first_row = 0
    for block in blocks:
        rest = Encoded(np.frombuffer(block.bytes_.getvalue(), np.uint8), first_row, block.num_records)
        if not 0 <= rest.rows <= len(rest.data) + FREE_STEPS:
            raise damaged(first_row)
        while (rows := rest.rows * size // max(decoder.weight_of(rest), 1) + 1) < rest.rows:
            end = decoder.bytes_of(rest._replace(rows=rows))
            yield Encoded(rest.data[:end], rest.first_row, rows)
            rest = Encoded(rest.data[end:], rest.first_row + rows, rest.rows - rows)
        yield rest
        first_row += block.num_records
