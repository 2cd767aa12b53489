"""The pass that computes the output and writes it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.column import Batch, Column
from etlcli.engine import shuffle
from etlcli.engine.batching import growth
from etlcli.engine.engine import Engine
from etlcli.engine.layout import Layout, choose_layout, read_edges, task_edges
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.engine.passes import Passes
from etlcli.engine.reader import Reader
from etlcli.errors import EtlError
from etlcli.expr.analysis import input_names, rows_of
from etlcli.expr.evaluate import Evaluation
from etlcli.expr.nodes import Input, Rows, SourceRows
from etlcli.fields import Field
from etlcli.io.parquet_output import OutputOptions, Part, Sink
from etlcli.ops.base import Feature
from etlcli.progress import Advance
from etlcli.store import files
from etlcli.store.parcels import Block, coalesced, rows_in


class Written(NamedTuple):
    """JSON data."""

    paths: list[str]
    rows: int
    lengths: dict[str, list[int]]  # the shortest and the longest list of each list column

    @classmethod
    def total(cls, parts: Sequence[Sequence[Any]]) -> "Written":
        lengths: dict[str, list[int]] = {}
        for _, _, own in parts:
            for name, ends in own.items():
                _widen(lengths, name, ends)
        return cls([path for part in parts for path in part[0]], sum(part[1] for part in parts), lengths)


def _widen(lengths: dict[str, list[int]], name: str, more: list[int]) -> None:
    seen = lengths.get(name, []) + more
    lengths[name] = [min(seen), max(seen)]


def output_column(evaluation: Evaluation, feature: Feature) -> Column:
    field, expr = feature
    if isinstance(expr, Input):  # Untouched, so even a NaN stays a NaN.
        return evaluation.batch.columns[expr.name]
    return _narrowed(evaluation.column(expr), field)


@dataclass(frozen=True)
class _Transformer:
    reader: Reader
    outputs: Sequence[Feature]
    sink: Sink
    advance: Advance

    def write(self, parts: list[Part], partition: Partition) -> Written:
        return self._measured(partial(self.sink.write, parts), partition)

    def scatter(self, order: shuffle.Order, first_row: int, partition: Partition) -> Written:
        def scattered(batches: Iterator[Batch]) -> list[str]:
            workspace = self.sink.workspace
            on_host = (workspace.backend.to_record_batch(batch, self.sink.schema) for batch in batches)
            return order.scatter(workspace, on_host, first_row)

        return self._measured(scattered, partition)

    def _measured(self, consume: Any, partition: Partition) -> Written:
        workspace, rows, lengths = self.sink.workspace, 0, dict[str, list[int]]()

        def batches() -> Iterator[Batch]:
            nonlocal rows
            # A batch is a row group, so those that a filter has thinned are joined.
            least = self.sink.batch_rows // 2 if self.sink.rows_vary else 1
            for block in coalesced(workspace.backend, self._blocks(partition), least, workspace.batch_bytes // 2):
                rows += rows_in(block)
                for name, column in zip(self.sink.schema.names, block, strict=True):
                    if isinstance(column, Column) and column.lists is not None:
                        sizes = workspace.backend.xp.diff(column.lists.offsets)
                        _widen(lengths, name, [int(sizes.min()), int(sizes.max())])
                yield Batch(rows_in(block), dict(zip(self.sink.schema.names, block, strict=True)))

        paths = consume(batches())
        return Written(paths, rows, lengths)

    def _blocks(self, partition: Partition) -> Iterator[Block]:
        for evaluation in self.reader.batches(partition):
            block, rows = [output_column(evaluation, feature) for feature in self.outputs], evaluation.batch.rows
            del evaluation
            self.advance(rows)
            yield block
            del block


def transform_pass(
    passes: Passes, outputs: Sequence[Feature], options: OutputOptions, name: str = "transform"
) -> Written:
    engine, roots = passes.engine, [output.expr for output in outputs]
    journal, rows, columns = engine.draft.journal, rows_of(roots[0]), input_names(roots)
    gained, copies = growth(roots)
    batch_rows, row_bytes = engine.best_batch_rows(columns, (), gained), engine.row_bytes(columns) + gained
    if 2 * min(options.row_group_rows or 0, engine.dataset.rows * copies) * row_bytes > engine.workspace.table_bytes:
        most = engine.workspace.table_bytes // (2 * row_bytes)
        raise EtlError(f"there is memory for row groups of {most:,} rows; lower --row-group-rows or --workers")
    schema = pa.schema(field.as_arrow() for field, _ in outputs)
    rows_vary = not isinstance(rows, SourceRows) or engine.history_rows > 0
    sink = Sink(engine.workspace, engine.draft.folder, schema, options, batch_rows, rows_vary)

    def laid_out() -> Layout:
        edges = read_edges(passes, roots, options, batch_rows, rows_vary)
        counts = _counted(passes, rows, edges) if rows_vary and (options.files or options.shuffle) else None
        return choose_layout(engine, options, batch_rows, edges, rows_vary, counts)

    if (total := journal.result(note := journal.note("transformed"))) is None:
        layout = Layout(*journal.decided("transform layout", laid_out))
        note.write(total := _written(passes, name, outputs, layout, sink, row_bytes))
    if lost := set(Written(*total).paths) - set(files.names_under(engine.draft.folder)):
        raise EtlError(f"{engine.draft.folder}/{min(lost)}: was written, but has gone; run again without --resume")
    return Written(*total)


def _written(
    passes: Passes, name: str, outputs: Sequence[Feature], layout: Layout, sink: Sink, row_bytes: int
) -> Written:
    engine, roots = passes.engine, [output.expr for output in outputs]
    partitions = partitions_at(engine.dataset, layout.read_edges)
    numbers = iter(range(sum(map(len, layout.tasks))))
    tasks = [[Part(next(numbers), rows) for rows in sizes] for sizes in layout.tasks]
    with ExitStack() as stack:
        reader = stack.enter_context(passes.readers(name, roots, partitions)).of(roots)
        with engine.stage(name) as stage:
            transformer = _Transformer(reader, outputs, sink, stage.advance)
            if layout.first_rows is None:
                journal = engine.draft.journal
                work = [(parts[0].number, partial(transformer.write, parts)) for parts in tasks]
            else:
                seed = sink.options.seed if sink.options.shuffle else None
                journal, order = (
                    engine.draft.spill_journal,
                    shuffle.plan(engine, seed, task_edges(layout.tasks), row_bytes),
                )
                work = [(i, partial(transformer.scatter, order, first)) for i, first in enumerate(layout.first_rows)]
            steps = [
                stage.add_once(journal, ["write", number], partition.rows, partial(function, partition))
                for (number, function), partition in zip(work, partitions, strict=True)
            ]
            written = Written.total(stage.compute(steps))
        stack.close()  # The vocabularies have done their part.
    if layout.first_rows is not None:
        return written._replace(paths=_write_gathered(engine, order, written.paths, sink, tasks))
    if written.paths or sink.options.partition_by:
        return written
    return written._replace(paths=engine.runner.in_one_process(partial(sink.write, [Part(0, 0)], iter([]))))


def _counted(passes: Passes, rows: Rows, edges: list[int]) -> list[int]:
    """The output's rows from each partition."""
    partitions = partitions_at(passes.engine.dataset, edges)
    with passes.readers(None, [rows], partitions) as readers, passes.engine.stage("count") as stage:
        count = partial(_count, readers.of([rows]), rows, stage.advance)
        return stage.compute([stage.add(partial(count, partition)) for partition in partitions])


def _count(reader: Reader, rows: Rows, advance: Advance, partition: Partition) -> int:
    total = 0
    for evaluation in reader.batches(partition):
        total += evaluation.count(rows)
        advance(evaluation.batch.rows)
    return total


def _write_gathered(
    engine: Engine, order: shuffle.Order, spilled: list[str], sink: Sink, tasks: list[list[Part]]
) -> list[str]:
    edges = list(accumulate((sum(part.rows or 0 for part in parts) for parts in tasks), initial=0))
    with engine.stage("shuffle" if sink.options.shuffle else "write", edges[-1]) as stage:
        writes = []
        for parts, start, end in zip(tasks, edges, edges[1:], strict=False):
            write = partial(_write_rows, sink, parts, order, spilled, range(start, end), stage.advance)
            writes.append(stage.add_once(engine.draft.journal, ["write", parts[0].number], end - start, write))
        return [name for names in stage.compute(writes) for name in names]


def _write_rows(
    sink: Sink, parts: list[Part], order: shuffle.Order, spilled: list[str], rows: range, advance: Advance
) -> list[str]:
    def batches() -> Iterator[Batch]:
        for batch in order.gather(sink.workspace, spilled, rows, sink.batch_rows):
            yield Batch.of(batch)
            advance(len(batch))

    return sink.write(parts, batches())


def _narrowed(column: Column, field: Field) -> Column:
    if not isinstance(column, Column) or column.is_text:
        return column
    with np.errstate(all="ignore"):  # Values under a null are arbitrary.
        return replace(column, values=column.array.astype(dtypes.storage(field.element), copy=False))
