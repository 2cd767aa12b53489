"""One pass that learns statistics.

Tasks split the work by column first, as that needs no merging, and by rows only to occupy more workers or to keep
tasks short. Each column is read once.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from etlcli import profiling
from etlcli.backends.column import Array
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.engine.passes import KeptRun, Passes
from etlcli.engine.reader import Reader
from etlcli.errors import EtlError
from etlcli.expr.analysis import Finder, lookups_by_level, rows_of
from etlcli.expr.nodes import Expr, Input, SourceRows
from etlcli.progress import Advance
from etlcli.stats.base import Accumulator, Fit, Statistic
from etlcli.stats.counts import Counts
from etlcli.stats.merging import Merging, Shard
from etlcli.store.journal import Note
from etlcli.store.key_spill import table_bytes_for
from etlcli.store.spill import discard
from etlcli.store.workspace import Workspace

_OPEN_MICROSECONDS, _FOOTER_MICROSECONDS = 12, 1.5
"""For each column, what a group pays to open a file and to parse the footer of a row group."""
_CHUNK_MICROSECONDS, _ROW_MICROSECONDS = 30, 0.01
"""What reading and counting a column costs, for each row group and each row."""
_CHECKPOINT_ROWS = 1 << 27
"""Longer inputs are folded in parts that end on disk, so that a killed run or a lost worker costs only a part."""
_MOST_FINISHING_TASKS = 128
_KEPT_BYTES_PER_ROW = 6
"""A position, and a share of the ranks."""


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


Kept = dict[tuple[str, int], list[KeptRun]]
"""By request and input. With these, the transform need not read or hash the keys again."""


class _Folded(NamedTuple):
    run: Sequence[Any]
    first_row: int
    positions: dict[int, Array]  # by input
    shards: Array | None  # of its keys, if they are to be merged so


_Learnt = tuple[Fit, dict[int, list[KeptRun]], Sequence[str]]
"""With what was kept of each input, and the spill files that are now spent."""


def bytes_of(kept: Kept) -> int:
    return sum(run.positions.nbytes + 2 * run.ranks.nbytes for runs in kept.values() for run in runs)


def fit_pass(passes: Passes, name: str, requests: Mapping[str, Request], keep: bool) -> tuple[dict[str, Fit], Kept]:
    if not requests:
        return {}, {}
    engine, workspace = passes.engine, passes.engine.workspace
    journal = engine.draft.spill_journal if workspace.fresh else engine.draft.journal  # It goes where the files go.
    all_groups, edges = journal.decided(f"{name} layout", lambda: _layout(passes, requests))
    # A task and its note cost more than finishing a small statistic, so thousands of them share some.
    step = -(-len(requests) // _MOST_FINISHING_TASKS)
    note_for = partial(journal.note, "statistics")
    fits = {
        key: requests[key].statistic.fit_type.model_validate(earlier)
        for group in all_groups
        for keys in batched(group, step)
        for key, earlier in (journal.result(note_for(keys)) or {}).items()
    }
    if not (groups := [group for group in all_groups if not set(group) <= set(fits)]):
        return {key: fits[key] for key in requests}, {}
    partitions = partitions_at(engine.dataset, edges)
    with_checkpoints = engine.dataset.rows > _CHECKPOINT_ROWS
    roots = [expr for group in groups for key in group for expr in requests[key].inputs]
    # Vocabularies that feed this pass need the memory more than the next pass does.
    keep = keep and engine.runner.is_local and not with_checkpoints and not lookups_by_level(roots)
    keepable = [
        (key, i)
        for key, request in requests.items()
        for i, x in enumerate(request.inputs)
        if keep and request.keepable[i] and isinstance(rows_of(x), SourceRows)
    ]
    with (
        passes.readers(name, roots, partitions, [requests[key].inputs[i] for key, i in keepable]) as readers,
        engine.stage(name, threads=engine.fit_threads) as stage,
    ):
        to_keep = set(keepable[: passes.room // max(_KEPT_BYTES_PER_ROW * engine.dataset.rows, 1)])
        stage.skip(engine.dataset.rows * (1 - sum(map(len, groups)) / len(requests)))
        finishing, shards = [], 1 if with_checkpoints else min(len(partitions), engine.merging_threads)
        for group in groups:
            members, share = {key: requests[key] for key in group}, len(group) / len(requests)
            inputs = [expr for request in members.values() for expr in request.inputs]
            counted = [expr for request in members.values() if request.statistic.keyed for expr in request.inputs]
            reader = readers.of(inputs, counted)
            folds = []
            for part in partitions:
                fold = partial(_fold, reader, part, members, to_keep, with_checkpoints, shards, stage.advance, share)
                if with_checkpoints:
                    task_name = ["fold", group, part.first_row]
                    folds.append(stage.add_once(engine.draft.spill_journal, task_name, part.rows * share, fold))
                else:
                    folds.append(stage.add(fold))
            for keys in (keys for keys in batched(group, step) if keys[0] not in fits):
                own = {key: requests[key] for key in keys}
                numbers = range(
                    shards if shards > 1 and any(isinstance(x.statistic, Counts) for x in own.values()) else 0
                )
                merges = [stage.add(partial(_merge_shard, workspace, own, number), folds) for number in numbers]
                finish = partial(_finish_each, workspace, own, note_for(keys), len(folds))
                finishing.append(stage.add(finish, folds + merges))
        finished = {key: each for results in stage.compute(finishing) for key, each in results.items()}
    discard([path for _, _, spent in finished.values() for path in spent])
    fits |= {key: fit for key, (fit, _, _) in finished.items()}
    kept = {(key, i): runs for key, (_, inputs, _) in finished.items() for i, runs in inputs.items()}
    return {key: fits[key] for key in requests}, kept


def _layout(passes: Passes, requests: Mapping[str, Request]) -> tuple[list[list[str]], list[int]]:
    groups, roots = _column_groups(passes.engine, requests), [x for each in requests.values() for x in each.inputs]
    # A few columns hold nearly all the keys, so with many threads even those that have a group each are cut up.
    threads = passes.engine.fit_threads
    return groups, passes.edges(roots, max(-(-threads // len(groups)), threads // 4), _CHECKPOINT_ROWS, 0)


def _column_groups(engine: Engine, requests: Mapping[str, Request]) -> list[list[str]]:
    """Requests that read the same column stay together."""
    clusters: dict[str, list[str]] = {}
    columns_of: dict[str, set[str]] = {}
    cluster_of_column: dict[str, str] = {}
    inputs_in = Finder(Input)
    for key, request in requests.items():
        columns = dict.fromkeys(node.name for node in inputs_in(request.inputs))
        joined = dict.fromkeys(cluster_of_column[name] for name in columns if name in cluster_of_column)
        clusters[key] = [member for other in joined for member in clusters.pop(other)] + [key]
        columns_of[key] = set(columns).union(*map(columns_of.pop, joined))
        cluster_of_column |= dict.fromkeys(columns_of[key], key)
    count = min(len(clusters), _group_count(engine, sum(request.statistic.keyed for request in requests.values())))
    ordered = list(clusters.values())
    return [[key for cluster in ordered[i::count] for key in cluster] for i in range(count)]


def _group_count(engine: Engine, keyed: int) -> int:
    """Every group opens the files again. That may add a seventh for balance, and double the time to avoid spilling."""
    dataset = engine.dataset
    row_groups = sum(len(file.row_groups) for file in dataset.files)
    opening = _OPEN_MICROSECONDS * len(dataset.files) + _FOOTER_MICROSECONDS * row_groups
    doubling = (_CHUNK_MICROSECONDS * row_groups + _ROW_MICROSECONDS * dataset.rows) / max(opening, 1)
    to_balance = min(engine.budget.capacity.fit_tasks_per_thread * engine.fit_threads, doubling / 7)
    to_fit = min(table_bytes_for(keyed * dataset.rows) / engine.workspace.table_bytes, doubling)
    return int(max(to_balance, to_fit, 1))


def _fold(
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
                accumulators[key].add(list(map(evaluation.column, request.inputs)), positions)
                for i, each in kept[key].items():
                    each.keep(at, positions[i])
            profiling.held(request.op, accumulators[key].memory)
        del evaluation  # before the next is read
        for key in _too_large(accumulators, workspace.table_bytes):
            accumulators[key].spill()
            kept[key].clear()
        advance(rows * share)
    for accumulator in accumulators.values() if end_on_disk else ():
        accumulator.spill()
    folded = {}
    for key, request in requests.items():
        run, statistic = accumulators.pop(key).run(), request.statistic
        of_keys = (
            Merging(workspace, statistic).shards_of(run, shards)
            if shards > 1 and isinstance(statistic, Counts)
            else None
        )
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


def _merge_shard(
    workspace: Workspace, requests: Mapping[str, Request], number: int, folds: Sequence[Mapping[str, _Folded]]
) -> dict[str, Shard | None]:
    shards = {}
    for key, request in requests.items():
        if isinstance(request.statistic, Counts):
            runs, of_keys = [fold[key].run for fold in folds], [fold[key].shards for fold in folds]
            with profiling.spent_on(request.op):
                shards[key] = Merging(workspace, request.statistic).shard(runs, of_keys, number)
    return shards


def _finish_each(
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


def _finish(
    workspace: Workspace, request: Request, folded: Sequence[_Folded], shards: Sequence[Shard | None]
) -> _Learnt:
    statistic, runs = request.statistic, [part.run for part in folded]
    kept_inputs = set.intersection(*(set(part.positions) for part in folded))
    with profiling.spent_on(request.op):
        try:
            merged = Merging(workspace, statistic).whole(runs, shards) if isinstance(statistic, Counts) else None
            fit, order, spent = statistic.finish(workspace, [merged.run] if merged else runs, request.file_stem)
        except EtlError as error:
            raise EtlError(f"{request.subject} {error}") from None
        if not kept_inputs or not merged or order is None:
            return fit, {}, spent
        ranked = list(zip(folded, merged.ranks(workspace, order), strict=True))
    return fit, {i: [KeptRun(x.first_row, x.positions[i], ranks) for x, ranks in ranked] for i in kept_inputs}, spent
