"""Writes generated rows, a file for each task."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etlcli
from etlcli.backends import host
from etlcli.engine.runner import Runner
from etlcli.errors import EtlError
from etlcli.generate.shapes import Shape
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.parquet_output import part_name
from etlcli.progress import Advance, Progress
from etlcli.store import files

_VALUES_PER_BLOCK = 10_000_000
_MOST_BLOCK_ROWS = 250_000


def write_data(
    shape: Shape,
    rows: int,
    seed: int,
    file_count: int | None,
    output: Destination,
    workers: int | None,
    progress: Progress,
) -> None:
    file_count = file_count or -(-rows // 1_000_000)
    if file_count > rows:
        raise EtlError(f"{rows:,} rows cannot fill {file_count:,} files")
    edges = [rows * i // file_count for i in range(file_count + 1)]

    def build(draft: Draft) -> None:
        with Runner(progress).stage("generate", rows, workers or host.cores()) as stage:
            writes = []
            for i, (start, end) in enumerate(pairwise(edges)):
                blocks = _blocks(shape, rows, seed, start, end)
                write = partial(_write, f"{draft.folder}/{part_name(i)}", blocks, stage.advance)
                writes.append(stage.add_once(draft.journal, ["write", i], end - start, write))
            stage.compute(writes)
        files.write_bytes(f"{draft.folder}/_workflow.yaml", shape.workflow().encode())

    build_folder(output, {"flags": [repr(shape), edges, seed], "version of etl": etlcli.__version__}, build, progress)


def _blocks(shape: Shape, total: int, seed: int, start: int, end: int) -> Iterator[pa.RecordBatch]:
    """Each block has a seed of its own, so the rows do not depend on the files or the workers."""
    size = min(_VALUES_PER_BLOCK // shape.values_per_row, _MOST_BLOCK_ROWS)
    for first in range(start - start % size, end, size):
        block = pa.record_batch(shape.block(np.random.default_rng([seed, first]), first, min(size, total - first)))
        yield block[max(start - first, 0) : end - first]


def _write(path: str, blocks: Iterator[pa.RecordBatch], advance: Advance) -> str:
    first = next(blocks)
    with (
        files.writing(path, sync=True) as local,
        pa.OSFile(local, "wb") as sink,
        pq.ParquetWriter(sink, first.schema, write_statistics=False) as writer,
    ):
        for block in chain([first], blocks):
            writer.write_batch(block)
            advance(len(block))
    return path
