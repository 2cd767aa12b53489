"""The pass that computes the output and writes it, one file for each partition."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.backends.files import DELTA_ENCODED
from etlcli.engine.engine import Engine, Partition
from etlcli.engine.fit import Positions
from etlcli.engine.runner import Stage
from etlcli.expr.evaluate import evaluate
from etlcli.expr.nodes import Expr, Input, Lookup, bare_keys, input_names, lookups_by_table
from etlcli.fields import Field
from etlcli.io.folders import part_name
from etlcli.ops.base import Feature

_FILES_PER_WORKER = 4
"""More and smaller tasks leave fewer workers idle at the end."""
_MOST_BATCHES_PER_FILE = 16


class _Encoded(NamedTuple):
    """Rows from `first_row` on, whose ids are `ids[positions]`."""

    first_row: int
    positions: Array
    ids: Array


def transform_pass(
    engine: Engine, outputs: Sequence[Feature], folder: Path, kept: Mapping[Expr, list[Positions]]
) -> None:
    """`kept` holds what the fit saw of some key expressions, on these same rows."""
    lookups = lookups_by_table(output.expr for output in outputs)
    batch_rows = engine.batch_rows(input_names(output.expr for output in outputs))
    balanced = -(-engine.dataset.rows // (_FILES_PER_WORKER * engine.workers))
    most = max(_MOST_BATCHES_PER_FILE * batch_rows, 1 << 20)
    with engine.stage("transform") as stage:
        tables = [stage.add(partial(_load, engine.backend, nodes, kept)) for nodes in lookups]
        writes = [
            stage.add(partial(_write, engine, stage, outputs, partition, batch_rows, folder / part_name(i)), tables)
            for i, partition in enumerate(engine.partitions(min(balanced, most)))
        ]
        stage.compute(writes, engine.workers)


def _load(backend: Backend, lookups: list[Lookup], kept: Mapping[Expr, list[Positions]]) -> dict[Expr, list[_Encoded]]:
    table = lookups[0].table
    table.load(backend)

    def encoded(node: Lookup, seen: Positions) -> _Encoded:
        ids = table.ids(Column(seen.distinct), node.unknown, node.missing)
        last = backend.xp.full(1, node.missing, np.int32)  # which position -1 selects
        return _Encoded(seen.first_row, seen.positions, backend.xp.concatenate([ids, last]))

    return {node: [encoded(node, seen) for seen in kept[node.key]] for node in lookups if node.key in kept}


def _write(
    engine: Engine,
    stage: Stage,
    outputs: Sequence[Feature],
    partition: Partition,
    batch_rows: int,
    path: Path,
    tables: Sequence[Mapping[Expr, list[_Encoded]]],
) -> None:
    backend = engine.backend
    encoded = {node: runs for table in tables for node, runs in table.items()}

    def transformed(batch: Batch, first_row: int) -> Batch:
        known = {node: _ids(backend, runs, first_row, first_row + batch.rows) for node, runs in encoded.items()}
        columns = {}
        for field, expr in outputs:
            if isinstance(expr, Input):  # Untouched, so even a NaN stays a NaN.
                columns[field.name] = batch.columns[expr.name]
            else:
                columns[field.name] = _narrowed(evaluate(backend, expr, batch.columns, known), field)
        stage.advance(batch.rows)
        return Batch(batch.rows, columns)

    roots = [output.expr for output in outputs]
    columns, codable = input_names(roots, encoded), bare_keys(roots, encoded)
    schema = pa.schema(
        pa.field(field.name, field.type, field.nullable, DELTA_ENCODED if field.cardinality else None)
        for field, _ in outputs
    )
    backend.write(path, schema, engine.map_batches(partition, columns, codable, batch_rows, transformed))


def _ids(backend: Backend, runs: list[_Encoded], start: int, end: int) -> Column:
    parts = [
        backend.gather(run.ids, run.positions[max(start - run.first_row, 0) : end - run.first_row])
        for run in runs
        if run.first_row < end and start < run.first_row + len(run.positions)
    ]
    return Column(parts[0] if len(parts) == 1 else backend.xp.concatenate(parts))


def _narrowed(column: Column, field: Field) -> Column:
    if column.is_text:
        return column
    with np.errstate(all="ignore"):  # Values under a null are arbitrary.
        return replace(column, values=column.array.astype(dtypes.storage(field.element), copy=False))
