"""A job's means, as the client knows them. Tasks get only the small parts that they need."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial

import pyarrow as pa

from etlcli.backends import arrow_parquet
from etlcli.backends.arrow_parquet import ReadingCost
from etlcli.backends.files import Piece
from etlcli.engine.budget import share_out
from etlcli.engine.partitions import Reading, natural_edges
from etlcli.engine.runner import Runner, Stage
from etlcli.engine.settings import Settings
from etlcli.io.folders import Draft
from etlcli.io.inputs import Dataset
from etlcli.store import remote_parquet
from etlcli.store.workspace import Workspace

_SMALLEST_TASK_ROWS = 1 << 16
_SAMPLE_ROWS = 256
_SAMPLE_FILES = 3


class Engine:
    def __init__(self, settings: Settings, runner: Runner, dataset: Dataset, draft: Draft, fitted: str) -> None:
        """`fitted` is the folder of the fitted workflow, stored or in the making."""
        self.runner, self.dataset, self.draft = runner, dataset, draft
        self._batch_rows = settings.batch_rows
        device = settings.device_for(runner, dataset.rows * len(dataset.types))
        processes = settings.processes(runner, device)
        self._widths, reader_bytes = runner.in_one_process(
            partial(_reading_cost, _samples(dataset), dataset.schema(list(dataset.types)), draft.spill)
        )
        self.budget = share_out(processes, settings.workers, reader_bytes)
        self.threads = self.budget.threads
        self.workspace = Workspace(device, draft.spill, fitted, self.budget.batch_bytes, self.budget.table_bytes)

    def stage(self, name: str) -> AbstractContextManager[Stage]:
        return self.runner.stage(name, self.dataset.rows, self.threads, self.workspace.device)

    def row_bytes(self, columns: Collection[str]) -> int:
        return sum(self._widths[name] for name in columns)

    def best_batch_rows(self, columns: Collection[str], counted: Collection[str] = ()) -> int:
        """`counted` are the columns whose keys go into hash tables, which make room for a batch of new ones."""
        width, widest = max(self.row_bytes(columns), 1), max((self._widths[name] for name in columns), default=0)
        working = 3 * width + 16 * widest + 12 * self.row_bytes(counted)
        capacity = self.budget.capacity
        return max(min(capacity.batch_rows, capacity.batch_bytes // width, self.budget.streaming_bytes // working), 1)

    def batch_rows(self, columns: Collection[str], counted: Collection[str] = ()) -> int:
        """The user's choice, as far as memory allows."""
        if self._batch_rows is None:
            return self.best_batch_rows(columns, counted)
        return max(min(self._batch_rows, self.budget.streaming_bytes // (4 * max(self.row_bytes(columns), 1))), 1)

    def reading(self, columns: Sequence[str], codable: Collection[str], batch_rows: int) -> Reading:
        return Reading(self.dataset.schema(columns), codable, batch_rows)

    def edges(self, tasks: int, most_rows: int) -> list[int]:
        """Of at least one partition, and of `tasks` if the input is worth splitting."""
        least = min(self._batch_rows or _SMALLEST_TASK_ROWS, _SMALLEST_TASK_ROWS)
        return natural_edges(self.dataset, min(max(-(-self.dataset.rows // tasks), least), most_rows), self.threads)


def _samples(dataset: Dataset) -> list[Piece]:
    """From a few files spread over the input, and the one with the largest row group."""
    files = [file for file in dataset.files if file.rows]
    chosen = files[:: len(files) // _SAMPLE_FILES + 1] + sorted(files, key=lambda file: -max(file.row_groups))[:1]
    return [Piece(file, 0, min(file.rows, _SAMPLE_ROWS)) for file in {file.path: file for file in chosen}.values()]


def _reading_cost(samples: list[Piece], schema: pa.Schema, spill: str) -> ReadingCost:
    widths, reader_bytes = dict.fromkeys(schema.names, 4), 0
    for sample in samples:
        with remote_parquet.fetched([sample], schema.names, spill) as [local]:
            cost = arrow_parquet.reading_cost(local, schema)
        widths = {name: max(width, cost.row_bytes.get(name, 0)) for name, width in widths.items()}
        reader_bytes = max(reader_bytes, cost.reader_bytes)
    return ReadingCost(widths, reader_bytes)
