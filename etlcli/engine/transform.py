"""The pass that computes the output and writes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.column import Batch, Column
from etlcli.backends.files import DELTA_ENCODED
from etlcli.engine import lookups, shuffle
from etlcli.engine.engine import Engine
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
from etlcli.store.spill import MOST_SHARDS_AT_ONCE

_TASKS_PER_THREAD = 4
"""More and smaller tasks leave fewer threads idle at the end."""
_BATCHES_PER_TASK = 16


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


class _Layout(NamedTuple):
    read_edges: list[int]
    tasks: list[list[int]]  # for each task that writes, the rows of each of its files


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
    layout = _Layout(
        *journal.decided("transform layout", lambda: _layout(engine, options, engine.best_batch_rows(columns)))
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
                order = shuffle.plan(engine, options.seed, _edges(layout.tasks), row_bytes)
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


def _edges(tasks: list[list[int]]) -> list[int]:
    return list(accumulate(map(sum, tasks), initial=0))


def _layout(engine: Engine, options: OutputOptions, batch_rows: int) -> _Layout:
    rows, most_rows = engine.dataset.rows, _BATCHES_PER_TASK * max(batch_rows, options.row_group_rows or 0)
    edges = engine.edges(_TASKS_PER_THREAD * engine.threads, most_rows)
    if options.files == "per-input":
        sizes = engine.dataset.rows_per_input
    elif options.files:
        sizes = _even(rows, options.files)
    elif options.shuffle:
        sizes = _even(rows, max(len(edges) - 1, rows // (2 * most_rows)))
    else:
        # A writer holds its footer in memory, so a task that must read a huge row group writes several files.
        return _Layout(
            edges, [_even(end - start, (end - start) // (2 * most_rows) + 1) for start, end in pairwise(edges)]
        )
    # Small files share a task, so that no row group is entered, and no shuffled row spilled, in too many places.
    least = rows // min(max(len(edges) - 1, engine.threads), MOST_SHARDS_AT_ONCE if options.shuffle else rows + 1)
    tasks: list[list[int]] = [[]]
    held = 0
    for size in sizes:
        if held and size and held + size / 2 > least:
            tasks.append([])
            held = 0
        tasks[-1].append(size)
        held += size
    return _Layout(edges if options.shuffle else _edges(tasks), tasks)


def _even(rows: int, parts: int) -> list[int]:
    return [rows // parts + (i < rows % parts) for i in range(parts)]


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
