"""How a job runs: the device, the workers, and the sizes of tasks and batches."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, islice
from typing import NamedTuple, TypeVar

import pyarrow as pa

from etlcli.backends import arrow_parquet
from etlcli.backends.base import Backend
from etlcli.backends.column import Batch
from etlcli.backends.files import Piece, windows
from etlcli.engine.runner import Stage, stage
from etlcli.errors import EtlError, RowError
from etlcli.io.inputs import Dataset
from etlcli.progress import Progress

_T = TypeVar("_T")

_SMALLEST_TASK_ROWS = 1 << 16
_SAMPLE_ROWS = 256
_SAMPLE_FILES = 3


class Partition(NamedTuple):
    """Consecutive rows of the dataset."""

    first_row: int
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def place_of(self, row: int) -> str:
        """Names a row of the dataset as its user would find it."""
        row -= self.first_row
        for piece in self.pieces:
            if row < piece.rows:
                return f"{piece.file.origin}, row {piece.file.origin_row + piece.start + row + 1:,}"
            row -= piece.rows
        raise IndexError(row)


class Engine:
    def __init__(
        self, backend: Backend, dataset: Dataset, workers: int | None, batch_rows: int | None, progress: Progress
    ) -> None:
        self.backend, self.dataset, self.progress = backend, dataset, progress
        self.workers = workers or backend.default_workers()
        self._batch_rows = batch_rows
        self._batch_bytes = backend.batch_bytes(self.workers)
        self._widths = _bytes_per_row(dataset)

    def stage(self, name: str) -> AbstractContextManager[Stage]:
        return stage(self.progress, name, self.dataset.rows, self.backend.task_scope)

    def batch_rows(self, columns: Sequence[str]) -> int:
        width = sum(self._widths[name] for name in columns)
        return self._batch_rows or max(min(self._batch_bytes // max(width, 1), self.backend.most_batch_rows), 1)

    def partitions(self, rows: int) -> list[Partition]:
        """Of about `rows` rows, and at least one. Reading into a row group decodes its start, so few are cut."""
        rows = max(rows, min(self._batch_rows or _SMALLEST_TASK_ROWS, _SMALLEST_TASK_ROWS))
        pieces: list[list[Piece]] = [[]]
        held = 0
        for file in self.dataset.files:
            for start, length in zip(accumulate(file.row_groups, initial=0), file.row_groups, strict=False):
                cuts = min(max(round(length / rows), 1), self.workers)
                for [piece] in windows([Piece(file, start, length)], max(-(-length // cuts), 1)):
                    if held and held + piece.rows / 2 > rows:
                        pieces.append([])
                        held = 0
                    _extend(pieces[-1], piece)
                    held += piece.rows
        starts = accumulate((sum(piece.rows for piece in run) for run in pieces), initial=0)
        return [Partition(start, run) for start, run in zip(starts, pieces, strict=False)]

    def map_batches(
        self,
        partition: Partition,
        columns: Sequence[str],
        codable: Collection[str],
        batch_rows: int,
        function: Callable[[Batch, int], _T],
    ) -> Iterator[_T]:
        """Call `function` with each batch and its first row in the dataset."""
        if columns:
            batches = self.backend.read(partition.pieces, self.dataset.schema(columns), batch_rows, codable)
        else:
            batches = (Batch(min(batch_rows, left), {}) for left in range(partition.rows, 0, -batch_rows))
        at = partition.first_row
        for batch in batches:
            try:
                yield function(batch, at)
            except RowError as error:
                raise EtlError(f"{partition.place_of(at + error.row)}: {error.message}") from None
            at += batch.rows
        if at != partition.first_row + partition.rows:
            raise EtlError(f"{partition.pieces[0].file.origin}: has other rows than its footer said; did it change?")


def _extend(run: list[Piece], piece: Piece) -> None:
    if run and run[-1].file is piece.file:
        run[-1] = Piece(piece.file, run[-1].start, run[-1].rows + piece.rows)
    else:
        run.append(piece)


def _bytes_per_row(dataset: Dataset) -> dict[str, int]:
    """Footers hide the size of dictionary-encoded strings, so those and lists are measured on a few rows."""
    fixed = {name for name, dtype in dataset.types.items() if pa.types.is_primitive(dtype) and dtype != pa.null()}
    widths = {name: max(dtype.bit_width // 8, 4) if name in fixed else 4 for name, dtype in dataset.types.items()}
    files = [file for file in dataset.files if file.rows]
    if schema := dataset.schema([name for name in dataset.types if name not in fixed]):
        for file in islice(files, 0, None, len(files) // _SAMPLE_FILES + 1):
            for batch in arrow_parquet.read([Piece(file, 0, min(file.rows, _SAMPLE_ROWS))], schema, _SAMPLE_ROWS):
                for name in schema.names:
                    widths[name] = max(widths[name], batch[name].get_total_buffer_size() // len(batch))
    return widths
