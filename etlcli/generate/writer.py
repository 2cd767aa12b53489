"""Writes generated rows, a file for each task."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etlcli.backends import host
from etlcli.engine.partitions import even_edges
from etlcli.engine.runner import Runner
from etlcli.errors import EtlError
from etlcli.generate.shapes import Shape
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.parquet_output import Part, RowStream, part_name
from etlcli.progress import Advance, Progress
from etlcli.store import files

_VALUES_PER_BLOCK = 10_000_000
_MOST_BLOCK_ROWS = 250_000
_FILE_ROWS = 1_000_000


def write_data(
    shape: Shape,
    rows: int,
    seed: int,
    file_count: int | None,
    output: Destination,
    workers: int | None,
    progress: Progress,
) -> None:
    file_count = file_count or -(-rows // _FILE_ROWS)
    if file_count > rows:
        raise EtlError(f"{rows:,} rows cannot fill {file_count:,} files")
    edges = even_edges(0, rows, file_count)

    def build(draft: Draft) -> None:
        with Runner(progress).stage("generate", rows, workers or host.cores()) as stage:
            writes = []
            # Small files share a task, so that a block is not made again for each.
            for _, run in groupby(range(file_count), key=lambda i: edges[i] // _FILE_ROWS):
                parts = [Part(i, edges[i + 1] - edges[i]) for i in run]
                start, end = edges[parts[0].number], edges[parts[-1].number + 1]
                write = partial(
                    _write,
                    draft.folder,
                    parts,
                    _blocks(shape, rows, seed, start, end),
                    _block_rows(shape),
                    stage.advance,
                )
                writes.append(stage.add_once(draft.journal, ["write", start], end - start, write))
            stage.compute(writes)
        files.write_bytes(f"{draft.folder}/_workflow.yaml", shape.workflow().encode())

    build_folder(output, {"flags": [repr(shape), edges, seed]}, build, progress)


def _block_rows(shape: Shape) -> int:
    return min(_VALUES_PER_BLOCK // shape.values_per_row, _MOST_BLOCK_ROWS)


def _blocks(shape: Shape, total: int, seed: int, start: int, end: int) -> Iterator[pa.RecordBatch]:
    """Each block has a seed of its own, so the rows do not depend on the files or the workers."""
    size = _block_rows(shape)
    for first in range(start - start % size, end, size):
        block = pa.record_batch(shape.block(np.random.default_rng([seed, first]), first, min(size, total - first)))
        yield block[max(start - first, 0) : end - first]


def _write(folder: str, parts: list[Part], blocks: Iterator[pa.RecordBatch], group_rows: int, advance: Advance) -> int:
    rows = RowStream(blocks)
    for part in parts:
        groups = rows.take(part.rows, group_rows)
        first = next(groups)
        with (
            files.writing(f"{folder}/{part_name(part.number)}", sync=True) as local,
            pa.OSFile(local, "wb") as sink,
            pq.ParquetWriter(sink, first.schema, write_statistics=False) as writer,
        ):
            for group in chain([first], groups):
                writer.write_batch(group)
                advance(len(group))
    return len(parts)
