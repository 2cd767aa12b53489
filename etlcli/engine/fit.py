"""One pass that learns statistics.

Tasks split the work by column first, as that needs no merging, and by rows only to occupy more workers. Each column
is read once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from etlcli.backends.column import Array, Batch, Strings
from etlcli.engine.engine import Engine, Partition
from etlcli.engine.runner import Stage
from etlcli.errors import EtlError
from etlcli.expr.evaluate import evaluate
from etlcli.expr.nodes import Expr, Hash, bare_keys, input_names, lookups_by_table
from etlcli.stats.base import Fit, Statistic

_ROWS_PER_FOOTER_READ = 6000
"""Every group of columns parses the footers again. That costs a tenth of its reading at this many rows a row group."""


@dataclass(frozen=True)
class Request:
    """A statistic of the pooled values of some expressions."""

    statistic: Statistic[Any]
    inputs: tuple[Expr, ...]
    keepable: tuple[bool, ...]  # for each input, whether it has one value a row
    subject: str  # what to put before an error
    file_stem: str


class Positions(NamedTuple):
    """A key column's rows from `first_row` on, as positions among its distinct values; -1 is missing."""

    first_row: int
    positions: Array
    distinct: Array | Strings


Kept = dict[tuple[str, int], list[Positions]]
"""By request and input. With these, the transform need not read or hash the keys again."""


class _Folded(NamedTuple):
    run: Any
    kept: dict[int, Positions]


def fit_pass(
    engine: Engine, name: str, requests: Mapping[str, Request], folder: Path, keep_bytes: int
) -> tuple[dict[str, Fit], Kept]:
    """Keeps the positions of as many key columns as fit in `keep_bytes`."""
    keepable = [(key, i) for key, request in requests.items() for i, can in enumerate(request.keepable) if can]
    keep = set(keepable[: max(keep_bytes, 0) // max(4 * engine.dataset.rows, 1)])
    groups = _column_groups(engine, requests)
    partitions = engine.partitions(-(-engine.dataset.rows // -(-engine.workers // len(groups))))
    with engine.stage(name) as stage:
        lookups = lookups_by_table(expr for request in requests.values() for expr in request.inputs)
        loads = [stage.add(partial(nodes[0].table.load, engine.backend)) for nodes in lookups]
        finished = {}
        for group in groups:
            members = {key: requests[key] for key in group}
            share = len(group) / len(requests)
            folds = [stage.add(partial(_fold, engine, stage, part, members, keep, share), loads) for part in partitions]
            for key in group:
                finished[key] = stage.add(partial(_finish, engine, key, requests[key], folder), after=folds)
        results = dict(zip(finished, stage.compute(list(finished.values()), engine.workers), strict=True))
    kept: Kept = {(key, i): [folded[i] for folded in results[key][1]] for key, i in keep}
    return {key: results[key][0] for key in requests}, kept


def _column_groups(engine: Engine, requests: Mapping[str, Request]) -> list[list[str]]:
    """Requests that read the same column stay together."""
    clusters: dict[str, list[str]] = {}
    cluster_of_column: dict[str, str] = {}
    for key, request in requests.items():
        columns = input_names(request.inputs)
        joined = dict.fromkeys(cluster_of_column[name] for name in columns if name in cluster_of_column)
        clusters[key] = [member for other in joined for member in clusters.pop(other)] + [key]
        for member in clusters[key]:
            cluster_of_column |= dict.fromkeys(input_names(requests[member].inputs), key)
    row_groups = max(sum(len(file.row_groups) for file in engine.dataset.files), 1)
    affordable = max(engine.dataset.rows // row_groups // _ROWS_PER_FOOTER_READ, 1)
    count = min(len(clusters), affordable, engine.backend.fit_tasks_per_worker * engine.workers)
    ordered = list(clusters.values())
    return [[key for cluster in ordered[i::count] for key in cluster] for i in range(count)]


def _fold(
    engine: Engine,
    stage: Stage,
    partition: Partition,
    requests: Mapping[str, Request],
    keep: set[tuple[str, int]],
    share: float,
    _loaded_tables: object,
) -> dict[str, _Folded]:
    backend = engine.backend
    accumulators = {key: request.statistic.start(backend) for key, request in requests.items()}
    kept = {(key, i): backend.xp.empty(partition.rows, np.int32) for key, i in keep if key in requests}

    def add(batch: Batch, first_row: int) -> int:
        at = first_row - partition.first_row
        for key, request in requests.items():
            for i, expr in enumerate(request.inputs):
                positions = kept[key, i][at : at + batch.rows] if (key, i) in kept else None
                accumulators[key].add(evaluate(backend, expr, batch.columns, {}), positions)
        return batch.rows

    columns = input_names(expr for request in requests.values() for expr in request.inputs)
    # Counting takes a key in any form that hashing does.
    codable = bare_keys(Hash(x) if r.statistic.keyed else x for r in requests.values() for x in r.inputs)
    for rows in engine.map_batches(partition, columns, codable, engine.batch_rows(columns), add):
        stage.advance(rows * share)
    folded = {key: _Folded(accumulators.pop(key).run(), {}) for key in requests}
    for key, i in list(kept):
        distinct = folded[key].run.values
        narrow = kept.pop((key, i)).astype(np.min_scalar_type(-max(len(distinct), 1)), copy=False)
        folded[key].kept[i] = Positions(partition.first_row, narrow, distinct)
    return folded


def _finish(
    engine: Engine, key: str, request: Request, folder: Path, folds: Sequence[dict[str, _Folded]]
) -> tuple[Fit, list[dict[int, Positions]]]:
    try:
        fit = request.statistic.finish(engine.backend, [fold[key].run for fold in folds], folder, request.file_stem)
    except EtlError as error:
        raise EtlError(f"{request.subject} {error}") from None
    return fit, [fold[key].kept for fold in folds]
