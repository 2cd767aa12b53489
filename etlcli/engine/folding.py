"""The tasks of a fit: fold each partition, merge the shards of large vocabularies, and finish each statistic."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from etlcli import profiling
from etlcli.backends.column import Array
from etlcli.engine.partitions import Partition
from etlcli.engine.passes import KeptRun
from etlcli.engine.reader import Reader
from etlcli.errors import EtlError
from etlcli.expr.nodes import Expr
from etlcli.progress import Advance
from etlcli.stats.base import Accumulator, Fit, Statistic
from etlcli.store.journal import Note
from etlcli.store.workspace import Workspace


@dataclass(frozen=True)
class Request:
    """A statistic of the pooled values of some expressions."""

    statistic: Statistic[Any]
    inputs: tuple[Expr, ...]
    keepable: tuple[bool, ...]  # for each input, whether it has one value a row
    subject: str  # what to put before an error
    file_stem: str
    refreshed: bool = False  # whether a newer side table replaces it at transform
    op: str = profiling.OTHER

    def pooled_with(self, other: "Request") -> "Request":
        statistic = self.statistic.pooled_with(other.statistic)
        return replace(
            self, statistic=statistic, inputs=self.inputs + other.inputs, keepable=self.keepable + other.keepable
        )


class _Folded(NamedTuple):
    run: Sequence[Any]
    first_row: int
    positions: dict[int, Array]  # by input
    shards: Array | None  # of its keys, if they are to be merged so


_Learnt = tuple[Fit, dict[int, list[KeptRun]], Sequence[str]]
"""With what was kept of each input, and the spill files that are now spent."""


def fold(
    reader: Reader,
    partition: Partition,
    requests: Mapping[str, Request],
    keep: Collection[tuple[str, int]],
    end_on_disk: bool,
    shards: int,
    advance: Advance,
    share: float,
) -> dict[str, _Folded]:
    workspace, backend = reader.workspace, reader.workspace.backend
    accumulators = {key: request.statistic.start(workspace) for key, request in requests.items()}
    kept = {
        key: {i: _Positions(backend.xp, partition.rows) for i in range(len(request.inputs)) if (key, i) in keep}
        for key, request in requests.items()
    }
    for evaluation in reader.batches(partition):
        at, rows = evaluation.first_row - partition.first_row, evaluation.batch.rows
        for key, request in requests.items():
            positions = {i: each.room_for(at, rows) for i, each in kept[key].items()}
            with profiling.spent_on(request.op):
                inputs = [evaluation.column(x, as_codes=request.statistic.keyed) for x in request.inputs]
                accumulators[key].add(inputs, positions)
                for i, each in kept[key].items():
                    each.keep(at, positions[i])
            profiling.held(request.op, accumulators[key].memory)
        del evaluation, inputs  # before the next is read
        for key in _too_large(accumulators, workspace.table_bytes):
            accumulators[key].spill()
            kept[key].clear()
        advance(rows * share)
    for accumulator in accumulators.values() if end_on_disk else ():
        accumulator.spill()
    folded = {}
    for key, request in requests.items():
        run, merging = accumulators.pop(key).run(), request.statistic.merging(workspace)
        of_keys = merging.shards_of(run, shards) if shards and merging else None
        folded[key] = _Folded(run, partition.first_row, {i: x.whole for i, x in kept.pop(key).items()}, of_keys)
    return folded


def _too_large(accumulators: Mapping[str, Accumulator], room: int) -> list[str]:
    """The largest ones, without which the others take half the room, if together they take more than all of it."""
    sizes = {key: accumulator.memory() for key, accumulator in accumulators.items()}
    chosen, total = [], sum(sizes.values())
    if total > room:
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if total > room // 2:
                chosen.append(key)
                total -= sizes[key]
    return chosen


class _Positions:
    """Of a partition's rows, in the narrowest type that has held them so far."""

    def __init__(self, xp: Any, rows: int) -> None:
        self._xp, self.whole = xp, xp.empty(rows, np.int8)

    def room_for(self, at: int, rows: int) -> Array:
        return self.whole[at : at + rows] if self.whole.dtype == np.int32 else self._xp.empty(rows, np.int32)

    def keep(self, at: int, positions: Array) -> None:
        if self.whole.dtype == np.int32 or not len(positions):
            return
        if (largest := int(positions.max())) > np.iinfo(self.whole.dtype).max:
            earlier, self.whole = self.whole[:at], self._xp.empty(len(self.whole), np.min_scalar_type(-largest - 1))
            self.whole[:at] = earlier
        self.whole[at : at + len(positions)] = positions


def merge_shard(
    workspace: Workspace, requests: Mapping[str, Request], number: int, folds: Sequence[Mapping[str, _Folded]]
) -> dict[str, Any]:
    shards = {}
    for key, request in requests.items():
        if merging := request.statistic.merging(workspace):
            runs, of_keys = [each[key].run for each in folds], [each[key].shards for each in folds]
            with profiling.spent_on(request.op):
                shards[key] = merging.shard(runs, of_keys, number)
    return shards


def finish_each(
    workspace: Workspace, requests: Mapping[str, Request], note: Note, folds: int, results: Sequence[Mapping[str, Any]]
) -> dict[str, _Learnt]:
    """The results are those of the folds, and then of any shards."""
    learnt = {
        key: _finish(
            workspace, request, [_Folded(*x[key]) for x in results[:folds]], [x.get(key) for x in results[folds:]]
        )
        for key, request in requests.items()
    }
    note.write({key: fit.model_dump() for key, (fit, _, _) in learnt.items()})
    return learnt


def _finish(workspace: Workspace, request: Request, folded: Sequence[_Folded], shards: Sequence[Any]) -> _Learnt:
    runs, kept_inputs = [part.run for part in folded], set.intersection(*(set(part.positions) for part in folded))
    with profiling.spent_on(request.op):
        try:
            fit, ranks, spent = request.statistic.finish_from(workspace, runs, shards, request.file_stem)
        except EtlError as error:
            raise EtlError(f"{request.subject} {error}") from None
        if not kept_inputs or ranks is None:
            return fit, {}, spent
        ranked = list(zip(folded, ranks(), strict=True))
    return fit, {i: [KeptRun(x.first_row, x.positions[i], own) for x, own in ranked] for i in kept_inputs}, spent
