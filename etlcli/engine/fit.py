"""One pass that learns statistics.

Tasks split the work by column first, as that needs no merging, and by rows only to occupy more workers or to keep
tasks short. Each column is read once.
"""

from collections.abc import Mapping
from functools import partial
from itertools import batched

from etlcli.engine import folding
from etlcli.engine.engine import Engine
from etlcli.engine.folding import Request
from etlcli.engine.partitions import partitions_at
from etlcli.engine.passes import KeptRun, Passes
from etlcli.expr.analysis import Finder, lookups_by_level, rows_of
from etlcli.expr.nodes import Input, SourceRows
from etlcli.stats.base import Fit
from etlcli.store.key_spill import table_bytes_for
from etlcli.store.spill import discard

_OPEN_MICROSECONDS, _FOOTER_MICROSECONDS = 12, 1.5
"""For each column, what a group pays to open a file and to parse the footer of a row group."""
_CHUNK_MICROSECONDS, _ROW_MICROSECONDS = 30, 0.01
"""What reading and counting a column costs, for each row group and each row."""
_CHECKPOINT_ROWS = 1 << 27
"""Longer inputs are folded in parts that end on disk, so that a killed run or a lost worker costs only a part."""
_MOST_FINISHING_TASKS = 128
_FEWEST_SHARDS, _MOST_SHARDS = 3, 16
"""Of a merge. Two save no more than cutting and joining them costs, and each one goes through every run."""
_KEPT_BYTES_PER_ROW = 6
"""A position, and a share of the ranks."""


Kept = dict[tuple[str, int], list[KeptRun]]
"""By request and input. With these, the transform need not read or hash the keys again."""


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
        finishing, shards = [], min(len(partitions), engine.merging_threads, _MOST_SHARDS)
        shards = 0 if with_checkpoints or shards < _FEWEST_SHARDS else shards
        for group in groups:
            members, share = {key: requests[key] for key in group}, len(group) / len(requests)
            inputs = [expr for request in members.values() for expr in request.inputs]
            counted = [expr for request in members.values() if request.statistic.keyed for expr in request.inputs]
            reader = readers.of(inputs, counted)
            folds = []
            for part in partitions:
                fold = partial(
                    folding.fold, reader, part, members, to_keep, with_checkpoints, shards, stage.advance, share
                )
                if with_checkpoints:
                    task_name = ["fold", group, part.first_row]
                    folds.append(stage.add_once(engine.draft.spill_journal, task_name, part.rows * share, fold))
                else:
                    folds.append(stage.add(fold))
            for keys in (keys for keys in batched(group, step) if keys[0] not in fits):
                own = {key: requests[key] for key in keys}
                merge, merges = partial(folding.merge_shard, workspace, own), []
                if shards and any(request.statistic.merging(workspace) for request in own.values()):
                    merges = [stage.add(partial(merge, number), folds) for number in range(shards)]
                finish = partial(folding.finish_each, workspace, own, note_for(keys), len(folds))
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
    """Requests that read the same column stay together. The largest vocabularies go first, as they finish slowest."""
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

    def weight(key: str) -> tuple[bool, float]:
        keyed = any(requests[member].statistic.keyed for member in clusters[key])
        return keyed, sum(engine.encoded_bytes.get(name, 0) for name in sorted(columns_of[key]))

    ordered = [clusters[key] for key in sorted(clusters, key=weight, reverse=True)]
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
