"""Writes generated rows, a file for each task."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etlcli.backends import host
from etlcli.engine.runner import Stage, stage
from etlcli.errors import EtlError
from etlcli.generate.shapes import Shape
from etlcli.io.folders import new_folder, part_name
from etlcli.progress import Progress

_VALUES_PER_BLOCK = 10_000_000
_MOST_BLOCK_ROWS = 250_000


def write_data(
    shape: Shape,
    rows: int,
    seed: int,
    files: int | None,
    output: Path,
    overwrite: bool,
    workers: int | None,
    progress: Progress,
) -> None:
    files = files or -(-rows // 1_000_000)
    if files > rows:
        raise EtlError(f"{rows:,} rows cannot fill {files:,} files")
    edges = [rows * i // files for i in range(files + 1)]
    with new_folder(output, overwrite) as out, stage(progress, "generate", rows, nullcontext) as tasks:
        writes = [
            tasks.add(partial(_write, out.folder / part_name(i), _blocks(shape, rows, seed, start, end), tasks))
            for i, (start, end) in enumerate(pairwise(edges))
        ]
        tasks.compute(writes, workers or host.cores())
        (out.folder / "_workflow.yaml").write_text(shape.workflow())


def _blocks(shape: Shape, total: int, seed: int, start: int, end: int) -> Iterator[pa.RecordBatch]:
    """Each block has a seed of its own, so the rows do not depend on the files or the workers."""
    size = min(_VALUES_PER_BLOCK // shape.values_per_row, _MOST_BLOCK_ROWS)
    for first in range(start - start % size, end, size):
        block = pa.record_batch(shape.block(np.random.default_rng([seed, first]), first, min(size, total - first)))
        yield block[max(start - first, 0) : end - first]


def _write(path: Path, blocks: Iterator[pa.RecordBatch], tasks: Stage) -> None:
    first = next(blocks)
    with pa.OSFile(str(path), "wb") as sink, pq.ParquetWriter(sink, first.schema, write_statistics=False) as writer:
        for block in chain([first], blocks):
            writer.write_batch(block)
            tasks.advance(len(block))
