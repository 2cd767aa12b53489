"""Transforms a frame in memory, with the fitted tables in memory too, and so with no passes and no files."""

import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa

from etlcli.backends import Device, load_backend
from etlcli.backends.column import Batch
from etlcli.backends.columns import row_count
from etlcli.backends.files import HeldRows
from etlcli.engine import resident
from etlcli.engine.batching import growth
from etlcli.engine.transform import output_column
from etlcli.errors import EtlError, RowError
from etlcli.expr.analysis import global_groupings, input_names, rows_of, uses_position
from etlcli.expr.evaluate import Evaluation, uses_of
from etlcli.expr.nodes import SourceRows
from etlcli.fields import Field
from etlcli.ops.base import Feature
from etlcli.progress import Progress
from etlcli.store.workspace import Workspace
from etlcli.workflow.applying import Application, Choices
from etlcli.workflow.fitted import Fitted
from etlcli.workflow.planner import make_plan

_WATCHED = weakref.WeakSet[Fitted]()


class Direct:
    def __init__(
        self, fitted: Fitted, frame: HeldRows, outputs: list[Feature], fields: Sequence[Field], progress: Progress
    ) -> None:
        """`fields` have the types to read the frame's columns as."""
        self._fitted, self._frame, self._progress, self._outputs = fitted, frame, progress, outputs
        self._roots, types = [x for _, x in outputs], {field.name: field.type for field in fields}
        self._read = pa.schema((name, types[name]) for name in input_names(self._roots, table=""))
        self._is_grouped = bool(global_groupings(self._roots))
        self.schema = pa.schema(field.as_arrow() for field, _ in self._outputs)
        self.keeps_rows = isinstance(rows_of(self._roots[0]), SourceRows)

    @classmethod
    def transform(cls, fitted: Fitted, frame: HeldRows, choices: Choices, progress: Progress) -> "Direct":
        application = Application(fitted, frame, choices, progress)
        situation = application.standing.situation(fitted, [frame.rows])
        fields = application.sources.inputs[""].fields_as_fitted(
            fitted.columns[""], application.needed[""], application.first.key_columns()
        )
        if fields == fitted.columns[""]:
            plan = fitted.plan(application.graph, situation)
        else:
            plan = make_plan(application.graph, {**fitted.columns, "": fields}, application.fits, situation)
        return cls(fitted, frame, application.outputs_of(plan), fields, progress)

    @property
    def is_row_wise(self) -> bool:
        """Whether any part of the rows gives its part of the result."""
        return not self._is_grouped and not uses_position(self._roots)

    def batches(self, device: Device, workers: int | None, batch_rows: int | None) -> list[Batch]:
        capacity, rows = load_backend(device).capacity(None), self._frame.rows
        cache = f"held://{self._fitted.manifest.output.workflow_id}/{self._fitted.folder}"
        if self._fitted not in _WATCHED:
            _WATCHED.add(self._fitted)
            weakref.finalize(self._fitted, resident.forget, cache)
        workspace = Workspace(device, cache, self._fitted.folder, capacity.batch_bytes, capacity.batch_bytes)
        gained, copies, _ = growth(self._roots)
        best = min(capacity.batch_rows, capacity.batch_bytes // (gained + 1)) // copies
        step = max(rows if self._is_grouped else batch_rows or best, 1)
        compute, starts = partial(self._batch, workspace, uses_of(self._roots), step), range(0, rows, step)
        if len(starts) <= 1:
            results = list(map(compute, starts))
        else:
            with ThreadPoolExecutor(workers or capacity.threads) as pool:
                results = list(pool.map(compute, starts))
        for note, count in sum((dropped for _, dropped in results), Counter[str]()).items():
            self._progress.warn(note.replace("{count}", f"{count:,}"))
        return [batch for batch, _ in results]

    def _batch(self, workspace: Workspace, uses: Counter[Any], step: int, start: int) -> tuple[Batch, Counter[str]]:
        with (backend := workspace.backend).task_scope():
            batch = self._frame.batch(backend, start, min(start + step, self._frame.rows), self._read)
            evaluation = Evaluation(backend, resident.Resident(workspace), uses, batch, start)
            try:
                columns = {output.field.name: output_column(evaluation, output) for output in self._outputs}
            except RowError as error:
                raise EtlError(f"{self._frame.origin}, row {error.row + 1:,}: {error.message}") from None
            return Batch(row_count(next(iter(columns.values()))), columns), evaluation.dropped
