"""A job's means, as the client knows them. Tasks get only the small parts that they need."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from etlcli.backends import arrow_parquet
from etlcli.backends.arrow_parquet import ReadingCost
from etlcli.backends.files import HeldRows, Piece
from etlcli.engine.budget import share_out
from etlcli.engine.partitions import Reading, natural_edges
from etlcli.engine.runner import Runner, Stage
from etlcli.engine.settings import Settings
from etlcli.errors import BadRow, RowError
from etlcli.io.folders import Draft
from etlcli.io.inputs import Dataset
from etlcli.store import remote_parquet
from etlcli.store.workspace import Workspace

_WORTH_A_TASK_ROWS, _WORTH_A_TASK_BYTES = 1 << 16, 128 << 20
"""Either is enough."""
_WORTH_A_CALL_ROWS, _WIDE_VALUE_BYTES = 1 << 15, 256
"""Each column costs some calls for each batch, so a batch of many narrow ones outgrows the cache if memory allows."""
_SUMMED_UP_ROWS = 1 << 20
"""A batch that is summed up sends on a row for each key, and a larger one has fewer keys for its rows."""
_SAMPLE_ROWS = 256
_SAMPLE_FILES = 3
_WORTH_FUSING_VALUES = 10_000_000
"""On fewer, compiling a loop the first time would take far longer than it saves."""


class Growth(NamedTuple):
    """Of a row, as it is computed on."""

    gained: int = 0  # bytes beyond the width of its inputs
    copies: int = 1
    aggregated: int = 0  # more bytes, if each batch is summed up by key and all its keys differ


_NONE = Growth()


class Engine:
    def __init__(self, settings: Settings, runner: Runner, dataset: Dataset, draft: Draft, fitted: str) -> None:
        """`fitted` is the folder of the fitted workflow, stored or in the making."""
        self.settings, self.runner, self.dataset, self.draft = settings, runner, dataset, draft
        self.history_rows = dataset.history_rows
        device = settings.device_for(runner, dataset.rows * len(dataset.types))
        processes = settings.processes(runner, device)
        self._widths, reader_bytes, self.encoded_bytes = runner.in_one_process(
            partial(_reading_cost, _samples(dataset), dataset.schema(list(dataset.types)), draft.spill)
        )
        self.budget = share_out(processes, settings.workers, reader_bytes, len(dataset.types))
        self.threads = self.budget.threads
        width = max(self.row_bytes(self._widths), 1)
        least = max(
            self.budget.capacity.least_task_bytes // width, min(_WORTH_A_TASK_BYTES // width, _WORTH_A_TASK_ROWS), 1
        )
        few = self.budget.capacity.grouping_threads
        self.grouping_threads = min(few * len(processes), self.threads) if few else self.threads
        self.fit_threads = min(2 * self.grouping_threads, self.threads)
        # A worker would have to fetch every run for each shard, and a GPU merges with all its cores anyway.
        self.merging_threads = self.threads if runner.is_local and not few else 1
        self.least_task_rows = min(settings.batch_rows or least, least)
        self.is_worth_fusing = device == "cpu" and dataset.rows * len(dataset.types) >= _WORTH_FUSING_VALUES
        self.workspace = Workspace(device, draft.spill, fitted, self.budget.batch_bytes, self.budget.table_bytes)

    def over(self, dataset: Dataset) -> "Engine":
        """For a side table."""
        settings = replace(self.settings, device=self.workspace.device)
        other = Engine(settings, self.runner, dataset, self.draft, self.workspace.fitted)
        other.workspace = replace(other.workspace, fresh=self.workspace.fresh)
        return other

    @contextmanager
    def stage(self, name: str, rows: int | None = None, threads: int | None = None) -> Iterator[Stage]:
        rows, threads = rows or self.dataset.rows, threads or self.threads
        with self.placing_errors(), self.runner.stage(name, rows, threads, self.workspace.device) as stage:
            yield stage

    @contextmanager
    def placing_errors(self) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise BadRow(f"{self.dataset.place_of(error.row)}: {error.message}") from None

    def row_bytes(self, columns: Collection[str]) -> int:
        return sum(self._widths[name] for name in columns)

    def best_batch_rows(self, columns: Collection[str], counted: Collection[str] = (), growth: Growth = _NONE) -> int:
        """`counted` are the columns whose keys go into hash tables, which make room for a batch of new ones."""
        gained = growth.gained + growth.aggregated
        width = max(self.row_bytes(columns) + gained, 1)
        widest = max([gained // 4, *(self._widths[name] for name in columns)])
        working = 3 * width + 16 * widest + 12 * self.row_bytes(counted)
        capacity = self.budget.capacity
        fastest = max(
            capacity.batch_bytes // width, _WORTH_A_CALL_ROWS if width < _WIDE_VALUE_BYTES * len(columns) else 0
        )
        rows = min(capacity.batch_rows, fastest)
        if growth.aggregated:
            rows = max(rows, min(_SUMMED_UP_ROWS, capacity.batch_bytes // max(self.row_bytes(columns), 1)))
        return max(min(rows, self.budget.streaming_bytes // working) // growth.copies, 1)

    def batch_rows(self, columns: Collection[str], counted: Collection[str] = (), growth: Growth = _NONE) -> int:
        """The user's choice, as far as memory allows."""
        if self.settings.batch_rows is None:
            return self.best_batch_rows(columns, counted, growth)
        width = max(self.row_bytes(columns) + growth.gained + growth.aggregated, 1) * growth.copies
        return max(min(self.settings.batch_rows, self.budget.streaming_bytes // (4 * width)), 1)

    def reading(self, columns: Sequence[str], codable: Collection[str], batch_rows: int) -> Reading:
        return Reading(self.dataset.schema(columns), codable, batch_rows)

    def edges(self, tasks: int, most_rows: int) -> list[int]:
        """Of at least one partition, and of `tasks` if the input is worth splitting."""
        rows = min(max(-(-self.dataset.rows // tasks), self.least_task_rows), most_rows)
        return natural_edges(self.dataset, rows, self.threads)


def _samples(dataset: Dataset) -> list[Piece]:
    """From the file with the largest row group, and then a few spread over the input."""
    files = [file for file in dataset.files if file.rows]
    chosen = sorted(files, key=lambda file: -max(file.row_groups))[:1] + files[:: len(files) // _SAMPLE_FILES + 1]
    return [Piece(file, 0, min(file.rows, _SAMPLE_ROWS)) for file in {file.path: file for file in chosen}.values()]


def _reading_cost(samples: list[Piece], schema: pa.Schema, spill: str) -> ReadingCost:
    widths, reader_bytes, encoded = dict.fromkeys(schema.names, 4), 0, dict[str, float]()
    for sample in samples:
        if not schema:
            break
        if isinstance(held := sample.file, HeldRows):
            return ReadingCost({name: max(held.size_of(name) // held.rows, 4) for name in widths}, 0, {})
        with remote_parquet.fetched([sample], schema.names, spill) as [local]:
            cost = arrow_parquet.reading_cost(local, schema)
        widths = {name: max(width, cost.row_bytes.get(name, 0)) for name, width in widths.items()}
        reader_bytes, encoded = max(reader_bytes, cost.reader_bytes), cost.encoded_bytes | encoded
        # Another file could tell nothing new about a column of fixed width that this one holds.
        schema = pa.schema(x for x in schema if not (pa.types.is_primitive(x.type) and x.name in held.types))
    return ReadingCost(widths, reader_bytes, encoded)
