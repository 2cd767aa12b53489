"""The pass that computes the output and writes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count
from typing import Any, NamedTuple

import pyarrow as pa

from etlcli import profiling
from etlcli.backends.column import Batch, Column
from etlcli.engine import shuffle
from etlcli.engine.batching import growth
from etlcli.engine.engine import Engine, Growth
from etlcli.engine.layout import Layout, choose_layout, read_edges, task_edges
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.engine.passes import Passes
from etlcli.engine.reader import Reader
from etlcli.errors import EtlError
from etlcli.expr.analysis import input_names, rows_of
from etlcli.expr.evaluate import Evaluation
from etlcli.expr.nodes import Input, Rows, SourceRows
from etlcli.io.formats.base import MatrixFormat, StreamedFormat
from etlcli.io.matrix_sink import MatrixSink
from etlcli.io.output import OutputOptions, Part, Sink
from etlcli.io.schema import Lineage, OutputSchema
from etlcli.ops.base import Feature
from etlcli.progress import Advance
from etlcli.store import files
from etlcli.store.parcels import Block, coalesced, rows_in


class Written(NamedTuple):
    """JSON data."""

    files: dict[str, int]  # with their rows
    rows: int
    lengths: dict[str, list[int]]  # of each list column: the shortest list, the longest, and all elements

    @classmethod
    def total(cls, parts: Sequence[Sequence[Any]]) -> "Written":
        lengths: dict[str, list[int]] = {}
        for _, _, own in parts:
            for name, ends in own.items():
                _widen(lengths, name, ends)
        named = {name: rows for part in parts for name, rows in part[0].items()}
        return cls(named, sum(part[1] for part in parts), lengths)


def _widen(lengths: dict[str, list[int]], name: str, more: list[int]) -> None:
    least, most, total = lengths.get(name, [more[0], more[1], 0])
    lengths[name] = [min(least, more[0]), max(most, more[1]), total + more[2]]


def output_column(evaluation: Evaluation, feature: Feature, as_codes: bool = False) -> Column:
    field, expr = feature
    if isinstance(expr, Input):  # Untouched, so even a NaN stays a NaN.
        return evaluation.batch.columns[expr.name]
    return evaluation.column(expr, field.storage, as_codes)


@dataclass(frozen=True)
class _Shape:
    """Of the output's batches."""

    schema: pa.Schema
    batch_rows: int
    row_bytes: int
    rows_vary: bool  # whether they are other than the input's


@dataclass(frozen=True)
class _Transformer:
    reader: Reader
    outputs: Sequence[Feature]
    shape: _Shape
    advance: Advance
    as_codes: bool

    def write(self, sink: Sink | MatrixSink, parts: list[Part], partition: Partition) -> Written:
        with profiling.spent_on(profiling.WRITE):
            return self._measured(partial(sink.write, parts), partition)

    def scatter(self, order: shuffle.Order, first_row: int, partition: Partition) -> Written:
        def scattered(batches: Iterator[Batch]) -> dict[str, int]:
            workspace = self.reader.workspace
            on_host = (workspace.backend.to_record_batch(batch, self.shape.schema) for batch in batches)
            return dict.fromkeys(order.scatter(workspace, on_host, first_row), 0)

        with profiling.spent_on(profiling.SPILL):
            return self._measured(scattered, partition)

    def _measured(self, consume: Any, partition: Partition) -> Written:
        workspace, names, rows, lengths = self.reader.workspace, self.shape.schema.names, 0, dict[str, list[int]]()

        def batches() -> Iterator[Batch]:
            nonlocal rows
            # A batch is a row group, so those that a filter has thinned are joined.
            least = self.shape.batch_rows // 2 if self.shape.rows_vary else 1
            for block in coalesced(workspace.backend, self._blocks(partition), least, workspace.batch_bytes // 2):
                rows += rows_in(block)
                for name, column in zip(names, block, strict=True):
                    if isinstance(column, Column) and column.lists is not None:
                        sizes = workspace.backend.xp.diff(column.lists.offsets)
                        _widen(lengths, name, [int(sizes.min()), int(sizes.max()), len(column.values)])
                yield Batch(rows_in(block), dict(zip(names, block, strict=True)))

        named = consume(profiling.each_spent_on(profiling.OTHER, batches()))
        return Written(named, rows, lengths)

    def _blocks(self, partition: Partition) -> Iterator[Block]:
        for evaluation in self.reader.batches(partition):
            block = [output_column(evaluation, feature, self.as_codes) for feature in self.outputs]
            rows = evaluation.batch.rows
            del evaluation
            self.advance(rows)
            yield block
            del block


def write_output(
    passes: Passes, outputs: Sequence[Feature], options: OutputOptions, lineage: Lineage, name: str = "transform"
) -> None:
    """The rows in their format, with the schema and all else that readers need."""
    draft, kind = passes.engine.draft, options.kind
    options.check(outputs, draft.final)
    stored = kind.adapted(outputs)
    for warning in kind.warnings([field for field, _ in outputs]):
        passes.engine.settings.progress.warn(warning)
    written = _transform_pass(passes, stored, replace(options, files=options.files or kind.default_files), name)
    fields = [field for field, _ in stored]
    schema = OutputSchema.of(fields, written.rows, lineage, options.partition_by, written.lengths, options.format)
    kind.finish(draft, schema, written.files)
    schema.save(draft.folder)


def _transform_pass(passes: Passes, outputs: Sequence[Feature], options: OutputOptions, name: str) -> Written:
    engine, roots = passes.engine, [output.expr for output in outputs]
    journal, rows, columns = engine.draft.journal, rows_of(roots[0]), input_names(roots)
    gained, copies, _ = growth(roots)
    batch_rows, row_bytes = engine.best_batch_rows(columns, (), Growth(gained)), engine.row_bytes(columns) + gained
    if 2 * min(options.row_group_rows or 0, engine.dataset.rows * copies) * row_bytes > engine.workspace.table_bytes:
        most = engine.workspace.table_bytes // (2 * row_bytes)
        raise EtlError(f"there is memory for row groups of {most:,} rows; lower --row-group-rows or --workers")
    schema = pa.schema(field.as_arrow() for field, _ in outputs)
    rows_vary = not isinstance(rows, SourceRows) or engine.history_rows > 0
    shape = _Shape(schema, batch_rows, row_bytes, rows_vary)

    def laid_out() -> Layout:
        edges = read_edges(passes, roots, options, batch_rows, rows_vary)
        counts = counted(passes, rows, edges) if rows_vary and (options.files or options.shuffle) else None
        return choose_layout(engine, options, batch_rows, edges, rows_vary, counts)

    if (total := journal.result(note := journal.note("transformed"))) is None:
        layout = Layout(*journal.decided("transform layout", laid_out))
        note.write(total := _written(passes, name, outputs, layout, shape, options))
    require_written(engine.draft.folder, Written(*total).files)
    return Written(*total)


def require_written(folder: str, names: Iterable[str]) -> None:
    if lost := set(names) - set(files.names_under(folder)):
        raise EtlError(f"{folder}/{min(lost)}: was written, but has gone; run again without --resume")


def _written(
    passes: Passes, name: str, outputs: Sequence[Feature], layout: Layout, shape: _Shape, options: OutputOptions
) -> Written:
    engine, roots, kind = passes.engine, [output.expr for output in outputs], options.kind
    partitions = partitions_at(engine.dataset, layout.read_edges)
    numbers, firsts = count(), accumulate((rows or 0 for sizes in layout.tasks for rows in sizes), initial=0)
    tasks = [[Part(next(numbers), rows, next(firsts)) for rows in sizes] for sizes in layout.tasks]
    sink: Sink | MatrixSink
    if isinstance(kind, MatrixFormat):
        fields = [field for field, _ in outputs]
        sink = MatrixSink.of(engine.workspace, engine.draft.folder, kind, fields, layout.file_rows or [])
        shared = sink.create()
    else:
        assert isinstance(kind, StreamedFormat)
        sink, shared = Sink(engine.workspace, engine.draft.folder, shape.schema, options, kind, shape.batch_rows), {}
    as_codes = isinstance(sink, Sink) and sink.takes_codes and layout.first_rows is None
    with ExitStack() as stack:
        reader = stack.enter_context(passes.readers(name, roots, partitions)).of(roots, (), roots * as_codes)
        with engine.stage(name) as stage:
            transformer = _Transformer(reader, outputs, shape, stage.advance, as_codes)
            if layout.first_rows is None:
                journal = engine.draft.journal
                work = [(parts[0].number, partial(transformer.write, sink, parts)) for parts in tasks]
            else:
                seed, journal = options.seed if options.shuffle else None, engine.draft.spill_journal
                order = shuffle.plan(engine, seed, task_edges(layout.tasks), shape.row_bytes)
                work = [(i, partial(transformer.scatter, order, first)) for i, first in enumerate(layout.first_rows)]
            steps = [
                stage.add_once(journal, ["write", number], partition.rows, partial(function, partition))
                for (number, function), partition in zip(work, partitions, strict=True)
            ]
            written = Written.total(stage.compute(steps))
        stack.close()  # The vocabularies have done their part.
    named = written.files
    if layout.first_rows is not None:
        named = _write_gathered(engine, order, list(named), sink, tasks, shape.batch_rows)
    elif not (named or shared or options.partition_by):
        named = engine.runner.in_one_process(partial(sink.write, [Part(0, 0)], iter([])))
    return written._replace(files=shared | named)


def counted(passes: Passes, rows: Rows, edges: list[int]) -> list[int]:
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
    engine: Engine,
    order: shuffle.Order,
    spilled: list[str],
    sink: Sink | MatrixSink,
    tasks: list[list[Part]],
    batch_rows: int,
) -> dict[str, int]:
    edges = list(accumulate((sum(part.rows or 0 for part in parts) for parts in tasks), initial=0))
    with engine.stage("write" if order.seed is None else "shuffle", edges[-1]) as stage:
        writes = []
        for parts, start, end in zip(tasks, edges, edges[1:], strict=False):
            gather = partial(order.gather, sink.workspace, spilled, range(start, end), batch_rows)
            write = partial(_write_rows, sink, parts, gather, stage.advance)
            writes.append(stage.add_once(engine.draft.journal, ["write", parts[0].number], end - start, write))
        return {name: rows for named in stage.compute(writes) for name, rows in named.items()}


def _write_rows(
    sink: Sink | MatrixSink, parts: list[Part], gather: Callable[[], Iterator[pa.RecordBatch]], advance: Advance
) -> dict[str, int]:
    def batches() -> Iterator[Batch]:
        for batch in gather():
            yield Batch.of(batch)
            advance(len(batch))

    with profiling.spent_on(profiling.WRITE):
        return sink.write(parts, profiling.each_spent_on(profiling.SPILL, batches()))
