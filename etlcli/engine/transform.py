"""The pass that computes the output and writes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.column import Batch, Column
from etlcli.backends.files import DELTA_ENCODED
from etlcli.engine import lookups, shuffle
from etlcli.engine.engine import Engine
from etlcli.engine.layout import Layout, choose_layout, task_edges
from etlcli.engine.lookups import KeptRun, Known, Pass
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.errors import EtlError
from etlcli.expr.evaluate import evaluate
from etlcli.expr.nodes import Expr, Input, input_names
from etlcli.fields import Field
from etlcli.io.parquet_output import OutputOptions, Part, Sink
from etlcli.ops.base import Feature
from etlcli.progress import Advance
from etlcli.store import files


@dataclass(frozen=True)
class _Transformer:
    reader: Pass
    outputs: Sequence[Feature]
    advance: Advance

    def batches(self, partition: Partition) -> Iterator[Batch]:
        return self.reader.map(partition, self._transformed)

    def _transformed(self, first_row: int, batch: Batch, known: Known) -> Batch:
        backend, columns = self.reader.workspace.backend, {}
        for field, expr in self.outputs:
            if isinstance(expr, Input):  # Untouched, so even a NaN stays a NaN.
                columns[field.name] = batch.columns[expr.name]
            else:
                columns[field.name] = _narrowed(evaluate(backend, expr, batch.columns, known), field)
        self.advance(batch.rows)
        return Batch(batch.rows, columns)


def transform_pass(
    engine: Engine,
    outputs: Sequence[Feature],
    options: OutputOptions,
    kept: Mapping[Expr, list[KeptRun]],
    kept_bytes: int,
) -> None:
    """`kept` holds what the fit saw of some key expressions, on these same rows."""
    roots, journal = [output.expr for output in outputs], engine.draft.journal
    columns = input_names(roots)
    batch_rows, row_bytes = engine.batch_rows(columns), engine.row_bytes(columns)
    if 2 * min(options.row_group_rows or 0, engine.dataset.rows) * row_bytes > engine.workspace.table_bytes:
        most = engine.workspace.table_bytes // (2 * row_bytes)
        raise EtlError(f"there is memory for row groups of {most:,} rows; lower --row-group-rows or --workers")
    layout = Layout(
        *journal.decided("transform layout", lambda: choose_layout(engine, options, engine.best_batch_rows(columns)))
    )
    partitions = partitions_at(engine.dataset, layout.read_edges)
    numbers = iter(range(sum(map(len, layout.tasks))))
    tasks = [[Part(next(numbers), rows) for rows in sizes] for sizes in layout.tasks]
    schema = pa.schema(
        pa.field(field.name, field.type, field.nullable, DELTA_ENCODED if field.cardinality else None)
        for field, _ in outputs
    )
    sink = Sink(engine.workspace, engine.draft.folder, schema, options, engine.best_batch_rows(columns))
    written = [journal.result(journal.note("write", parts[0].number)) for parts in tasks]
    if None in written:
        with ExitStack() as stack:
            known = stack.enter_context(lookups.prepared(engine, "transform", roots, partitions, kept, kept_bytes))
            reader = known.pass_for(roots, batch_rows)
            if not options.shuffle:
                written = _write_in_order(engine, reader, outputs, partitions, sink, tasks)
            else:
                order = shuffle.plan(engine, options.seed, task_edges(layout.tasks), row_bytes)
                spilled = _scatter_all(engine, reader, outputs, partitions, schema, order)
                stack.close()  # The vocabularies have done their part.
                written = _write_shuffled_all(engine, order, spilled, sink, tasks)
    if lost := {name for names in written for name in names} - set(files.names_under(engine.draft.folder)):
        raise EtlError(f"{engine.draft.folder}/{min(lost)}: was written, but has gone; run again without --resume")


def _write_in_order(
    engine: Engine,
    reader: Pass,
    outputs: Sequence[Feature],
    partitions: list[Partition],
    sink: Sink,
    tasks: list[list[Part]],
) -> list[list[str]]:
    with engine.stage("transform") as stage:
        transformer, writes = _Transformer(reader, outputs, stage.advance), []
        for parts, partition in zip(tasks, partitions, strict=True):
            write = partial(_write, sink, parts, transformer, partition)
            writes.append(stage.add_once(engine.draft.journal, ["write", parts[0].number], partition.rows, write))
        return stage.compute(writes)


def _scatter_all(
    engine: Engine,
    reader: Pass,
    outputs: Sequence[Feature],
    partitions: list[Partition],
    schema: pa.Schema,
    order: shuffle.Order,
) -> list[str]:
    with engine.stage("transform") as stage:
        transformer, scatters = _Transformer(reader, outputs, stage.advance), []
        for partition in partitions:
            scatter, name = partial(_scatter, order, schema, transformer, partition), ["scatter", partition.first_row]
            scatters.append(stage.add_once(engine.draft.spill_journal, name, partition.rows, scatter))
        return [path for paths in stage.compute(scatters) for path in paths]


def _write_shuffled_all(
    engine: Engine, order: shuffle.Order, spilled: list[str], sink: Sink, tasks: list[list[Part]]
) -> list[list[str]]:
    with engine.stage("shuffle") as stage:
        writes, start = [], 0
        for parts in tasks:
            rows = range(start, start := start + sum(part.rows for part in parts))
            write = partial(_write_shuffled, sink, parts, order, spilled, rows, stage.advance)
            writes.append(stage.add_once(engine.draft.journal, ["write", parts[0].number], len(rows), write))
        return stage.compute(writes)


def _write(sink: Sink, parts: list[Part], transformer: _Transformer, partition: Partition) -> list[str]:
    return sink.write(parts, transformer.batches(partition))


def _scatter(order: shuffle.Order, schema: pa.Schema, transformer: _Transformer, partition: Partition) -> list[str]:
    workspace = transformer.reader.workspace
    batches = (workspace.backend.to_record_batch(batch, schema) for batch in transformer.batches(partition))
    return order.scatter(workspace, batches, partition.first_row)


def _write_shuffled(
    sink: Sink, parts: list[Part], order: shuffle.Order, spilled: list[str], rows: range, advance: Advance
) -> list[str]:
    def batches() -> Iterator[Batch]:
        for batch in order.gather(sink.workspace, spilled, rows, sink.batch_rows):
            yield Batch.of(batch)
            advance(len(batch))

    return sink.write(parts, batches())


def _narrowed(column: Column, field: Field) -> Column:
    if column.is_text:
        return column
    with np.errstate(all="ignore"):  # Values under a null are arbitrary.
        return replace(column, values=column.array.astype(dtypes.storage(field.element), copy=False))
