"""Writes generated rows: raw ones for a workflow to read, or ids in a trainer's format."""

import hashlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etlcli.backends import host
from etlcli.backends.base import Backend
from etlcli.backends.column import Batch
from etlcli.backends.files import HeldRows
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import even_edges
from etlcli.engine.passes import Passes
from etlcli.engine.runner import Runner
from etlcli.engine.settings import Settings
from etlcli.engine.transform import write_output
from etlcli.errors import EtlError
from etlcli.expr.nodes import Input
from etlcli.generate.shapes import ClickLog, Shape
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.formats import FormatName, format_named
from etlcli.io.formats.base import MatrixFormat
from etlcli.io.inputs import Dataset
from etlcli.io.output import OutputOptions, Part, RowStream, part_name
from etlcli.io.schema import Lineage
from etlcli.ops.base import Feature
from etlcli.progress import Advance, Progress
from etlcli.store import files

_VALUES_PER_BLOCK = 10_000_000
_MOST_BLOCK_ROWS = 250_000
_FILE_ROWS = 1_000_000


class _Rows:
    """Each block has a seed of its own, so the rows do not depend on the files or the workers."""

    def __init__(self, shape: Shape, count: int, seed: int, first: int = 0) -> None:
        self.shape, self.count, self._seed, self._first = shape, count, seed, first
        self.block_rows = min(_VALUES_PER_BLOCK // shape.values_per_row, _MOST_BLOCK_ROWS)
        self._last = threading.local()  # A task's batches need not end where the blocks do.

    def blocks(self, start: int, end: int) -> Iterator[pa.RecordBatch]:
        for at in range(start - start % self.block_rows, end, self.block_rows):
            if getattr(self._last, "at", None) != at:
                rng, rows = np.random.default_rng([self._seed, self._first + at]), min(self.block_rows, self.count - at)
                self._last.at, self._last.block = at, pa.record_batch(self.shape.block(rng, self._first + at, rows))
            yield self._last.block[max(start - at, 0) : end - at]

    def batch(self, backend: Backend, start: int, end: int, schema: pa.Schema) -> Batch:
        return backend.from_record_batch(pa.concat_batches(list(self.blocks(start, end))))


@dataclass(frozen=True)
class Generation:
    rows: int
    valid_rows: int | None
    seed: int
    files: int | None
    format: FormatName
    workers: int | None

    def write(self, shape: Shape, output: Destination, progress: Progress) -> dict[str, int]:
        """Returns the rows in each folder."""
        is_raw = self.format == "parquet"
        shape = shape if is_raw else self._for_trainer(shape)
        valid_rows = self.valid_rows if is_raw or self.valid_rows is not None else max(self.rows // 4, 1)
        sets = {"train" if valid_rows else "": _Rows(shape, self.rows, self.seed)}
        sets |= {"valid": _Rows(shape, valid_rows, self.seed, self.rows)} if valid_rows else {}
        if (self.files or 0) > self.rows:
            raise EtlError(f"{self.rows:,} rows cannot fill {self.files:,} files")

        def build(draft: Draft) -> None:
            for name, rows in sets.items():
                write = self._write_raw if is_raw else self._write_ids
                write(rows, self.files and min(self.files, rows.count), draft.within(name) if name else draft, progress)
            if is_raw:
                files.write_bytes(f"{draft.folder}/_workflow.yaml", shape.workflow().encode())

        build_folder(output, {"flags": [repr(shape), repr(replace(self, workers=None))]}, build, progress)
        return {f"{output.path}/{name}" if name else output.path: rows.count for name, rows in sets.items()}

    def _for_trainer(self, shape: Shape) -> ClickLog:
        if not isinstance(shape, ClickLog) or shape.text_keys:
            raise EtlError(
                f"--format {self.format} takes --slot-sizes or --preset criteo, with integer keys; for other data, "
                "generate Parquet and give the format to `etl run`"
            )
        if max(shape.slot_sizes) >= 2**31:
            raise EtlError("a slot has at most 2^31 - 1 ids")
        is_fixed = isinstance(format_named(self.format), MatrixFormat)
        return replace(shape, with_nulls=False, as_ids=True, fixed_lengths=is_fixed)

    def _write_raw(self, rows: _Rows, file_count: int | None, draft: Draft, progress: Progress) -> None:
        edges = even_edges(0, rows.count, file_count := file_count or -(-rows.count // _FILE_ROWS))
        with Runner(progress).stage("generate", rows.count, self.workers or host.cores()) as stage:
            writes = []
            # Small files share a task, so that a block is not made again for each.
            for _, run in groupby(range(file_count), key=lambda i: edges[i] // _FILE_ROWS):
                parts = [Part(i, edges[i + 1] - edges[i]) for i in run]
                start, end = edges[parts[0].number], edges[parts[-1].number + 1]
                write = partial(_write, draft.folder, parts, rows.blocks(start, end), rows.block_rows, stage.advance)
                writes.append(stage.add_once(draft.journal, ["write", start], end - start, write))
            stage.compute(writes)

    def _write_ids(self, rows: _Rows, file_count: int | None, draft: Draft, progress: Progress) -> None:
        shape = rows.shape
        assert isinstance(shape, ClickLog)
        outputs = [Feature(field, Input(field.name)) for field in shape.id_fields()]
        types = {field.name: field.type for field, _ in outputs}
        groups = tuple(min(rows.block_rows, rows.count - at) for at in range(0, rows.count, rows.block_rows))
        widths = {field.name: 4 * (field.lengths.max or 1) for field, _ in outputs}
        held = HeldRows(
            "",
            0,
            types,
            0,
            groups,
            "generated",
            batch=rows.batch,
            size_of=lambda x: widths[x] * rows.count,
            content=str,
        )
        settings = Settings("cpu", self.workers, progress=progress)
        passes = Passes(Engine(settings, Runner(progress), Dataset([held], types, [rows.count]), draft, draft.spill))
        passes.expect([x for _, x in outputs], {}, 0)
        # Sets of one shape go together, whatever their seeds.
        identity = Lineage(hashlib.sha256(repr(shape).encode()).hexdigest()[:16])
        write_output(passes, outputs, OutputOptions(files=file_count, format=self.format), identity, "generate")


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
