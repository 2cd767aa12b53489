"""Answers the `Lookup` nodes of a pass, batch by batch.

Ids come from one of three places: positions that the fit kept, an index of the whole vocabulary, or an index of its
hot keys together with answers for the others that `cold_keys.py` has worked out on disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np

from etlcli.backends import keys
from etlcli.backends.column import Array, Batch, Column
from etlcli.engine import cold_keys, hot_keys
from etlcli.engine.cold_keys import Answers
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import Partition, Reading
from etlcli.errors import RowError
from etlcli.expr.evaluate import complete, evaluate
from etlcli.expr.nodes import Expr, Hash, Lookup, bare_keys, input_names, lookups_in_order, walk
from etlcli.progress import Advance
from etlcli.store.key_spill import spill_keys
from etlcli.store.spill import discard, spilling
from etlcli.store.workspace import Workspace

_T = TypeVar("_T")

_NOT_HOT = -1

Known = Mapping[Expr, Column]


class KeptRun(NamedTuple):
    """A key column's rows from `first_row` on, as the fit saw them. -1 is a missing row, or a key left out."""

    first_row: int
    positions: Array
    ranks: Array  # for each position, the key's place in the vocabulary


@dataclass(frozen=True)
class _Source:
    node: Lookup
    hot_size: int = 0
    kept: Sequence[tuple[int, Array, Array]] | None = None  # first row, positions, and the id of each position
    answers: Answers | None = None


@dataclass(frozen=True)
class Pass:
    """Reads partitions, and gives a function each batch with the lookups that its expressions need."""

    workspace: Workspace
    reading: Reading
    sources: Sequence[_Source]

    def map(self, partition: Partition, function: Callable[[int, Batch, Known], _T]) -> Iterator[_T]:
        """The function also gets the batch's first row."""
        readers = [
            source.answers.reader(self.workspace, partition.first_row) if source.answers else None
            for source in self.sources
        ]
        for first_row, batch in self.reading.batches(self.workspace, partition):
            known: dict[Expr, Column] = {}
            try:
                for source, next_answers in zip(self.sources, readers, strict=True):
                    if source.kept is None:
                        known[source.node] = self._looked_up(source, next_answers, batch, known)
                    else:
                        known[source.node] = self._gathered(source.kept, first_row, first_row + batch.rows)
                yield function(first_row, batch, known)
            except RowError as error:
                raise partition.located(error, first_row) from None

    def _looked_up(
        self, source: _Source, next_answers: Callable[[int], Array] | None, batch: Batch, known: Known
    ) -> Column:
        node, backend = source.node, self.workspace.backend
        key = evaluate(backend, node.key, batch.columns, known)
        ids = _hot_ids(self.workspace, source, key, node.unknown if next_answers is None else _NOT_HOT)
        if next_answers is not None:
            rows = backend.xp.flatnonzero(ids == _NOT_HOT)
            ids[rows] = backend.to_device(next_answers(len(rows)))
        return complete(ids, key)

    def _gathered(self, runs: Sequence[tuple[int, Array, Array]], start: int, end: int) -> Column:
        backend = self.workspace.backend
        parts = [
            backend.gather(ids, positions[max(start - first_row, 0) : end - first_row])
            for first_row, positions, ids in runs
            if first_row < end and start < first_row + len(positions)
        ]
        return Column(keys.concatenate(backend, parts))


class Lookups:
    """The client's side: what is known of each lookup so far."""

    def __init__(self, engine: Engine, sources: list[_Source]) -> None:
        self._engine, self.sources = engine, sources

    def pass_for(self, roots: Sequence[Expr], batch_rows: int, keys_among_roots: Sequence[Expr] = ()) -> Pass:
        """The keys are only counted or hashed, so their strings may stay dictionary codes."""
        kept = {source.node for source in self.sources if source.kept is not None}
        reached = list(walk(roots, kept))
        needed = {*roots, *reached, *(operand for node in reached for operand in node.operands)}
        as_keys = set(keys_among_roots)
        codable = bare_keys((Hash(root) if root in as_keys else root for root in roots), kept)
        reading = self._engine.reading(input_names(roots, kept), codable, batch_rows)
        return Pass(self._engine.workspace, reading, [source for source in self.sources if source.node in needed])


@contextmanager
def prepared(
    engine: Engine,
    name: str,
    roots: Sequence[Expr],
    partitions: Sequence[Partition],
    kept: Mapping[Expr, list[KeptRun]],
    kept_bytes: int,
) -> Iterator[Lookups]:
    """`kept` is by key expression. Passes must use these partitions, and read each from its start."""
    nodes, workspace = lookups_in_order(roots), engine.workspace
    loaded = [node.table for node in nodes if node.key not in kept]
    sizes = hot_keys.hot_sizes(loaded, engine.budget.shared_bytes - kept_bytes)
    lookups = Lookups(engine, [])
    try:
        for number, node in enumerate(nodes):
            if node.key in kept:
                lookups.sources.append(_Source(node, kept=_with_ids(workspace, node, kept[node.key])))
                continue
            source = _Source(node, sizes[node.table.file])
            if source.hot_size < node.table.size:
                # Spilled work depends on which keys were hot, so a resumed run holds the same ones.
                hot_size = engine.draft.spill_journal.decided(
                    f"{name} {node.table.file}", partial(int, source.hot_size)
                )
                source = _Source(node, hot_size)
                source = replace(source, answers=_resolve(engine, (name, number), lookups, source, partitions))
            lookups.sources.append(source)
        yield lookups
        discard([path for source in lookups.sources if source.answers for path in source.answers.paths])
    finally:
        engine.runner.in_each_process(partial(hot_keys.forget, workspace.spill))


def _with_ids(workspace: Workspace, node: Lookup, runs: list[KeptRun]) -> list[tuple[int, Array, Array]]:
    xp = workspace.backend.xp

    def ids(ranks: Array) -> Array:
        found = xp.where(ranks < 0, np.int32(node.unknown), ranks + np.int32(node.table.first_id))
        return xp.concatenate([found, xp.full(1, node.missing, np.int32)])  # Position -1 selects the last.

    with workspace.backend.task_scope():
        return [(run.first_row, run.positions, ids(run.ranks)) for run in runs]


def _hot_ids(workspace: Workspace, source: _Source, key: Column, unknown: int) -> Array:
    index = hot_keys.hot_index(workspace, source.node.table, source.hot_size)
    return index.find(key, source.node.table.first_id, unknown, source.node.missing)


def _resolve(
    engine: Engine, name: tuple[str, int], earlier: Lookups, source: _Source, partitions: Sequence[Partition]
) -> Answers:
    """Spill the keys that are not hot, and the rest of the vocabulary, by hash. Then match them shard by shard."""
    workspace, journal, vocabulary = engine.workspace, engine.draft.spill_journal, source.node.table
    shards, task_count, block = journal.decided(
        f"{name} shards", lambda: cold_keys.layout_for(workspace, vocabulary, engine.threads)
    )
    columns = input_names([source.node.key])
    scan = earlier.pass_for([source.node.key], engine.batch_rows(columns, columns), [source.node.key])
    with engine.stage(f"look up {', '.join(columns)}") as stage:

        def once(kind: str, number: int, rows: float, function: Callable[..., Any], *arguments: Any) -> Any:
            return stage.add_once(journal, [*name, kind, number], rows, partial(function, *arguments))

        slices = [
            range(vocabulary.size * i // task_count, vocabulary.size * (i + 1) // task_count) for i in range(task_count)
        ]
        spilling_keys = [
            once(
                "keys",
                i,
                0,
                cold_keys.spill_vocabulary,
                workspace,
                vocabulary,
                rows,
                source.hot_size,
                shards,
                stage.advance,
            )
            for i, rows in enumerate(slices)
        ]
        asking = [
            once("ask", i, partition.rows / 2, _spill_questions, scan, source, partition, i, shards, stage.advance)
            for i, partition in enumerate(partitions)
        ]
        results = stage.compute(spilling_keys + asking)
        spilled_keys, asked = results[:task_count], results[task_count:]
        vocabulary.verify(workspace, sum(checksum for _, checksum in spilled_keys))
        key_files, question_files = ([path for paths, _ in part for path in paths] for part in (spilled_keys, asked))
        firsts = list(accumulate((count for _, count in asked), initial=0))
        rows_per_shard = engine.dataset.rows / 2 / shards
        advance = partial(_advance_by, stage.advance, rows_per_shard)
        answering = [
            once(
                "answer",
                own.start,
                rows_per_shard * len(own),
                cold_keys.answer,
                workspace,
                key_files,
                question_files,
                firsts,
                own,
                block,
                advance,
            )
            for own in (range(i, shards, task_count) for i in range(task_count))
        ]
        paths = [path for paths in stage.compute(answering) for path in paths]
    discard(key_files + question_files)
    first_questions = {partition.first_row: first for partition, first in zip(partitions, firsts, strict=False)}
    return Answers(paths, first_questions, block, source.node.unknown)


def _advance_by(advance: Advance, rows: float, steps: float) -> None:
    advance(rows * steps)


def _spill_questions(
    scan: Pass, source: _Source, partition: Partition, number: int, shards: int, advance: Advance
) -> tuple[list[str], int]:
    """Each key that is not hot is a question. They are numbered in row order, which is how answers find their rows."""
    workspace, backend, asked = scan.workspace, scan.workspace.backend, 0

    def ask(first_row: int, batch: Batch, known: Known) -> int:
        nonlocal asked
        key = evaluate(backend, source.node.key, batch.columns, known)
        rows = backend.xp.flatnonzero(_hot_ids(workspace, source, key, _NOT_HOT) == _NOT_HOT)
        numbers = backend.xp.arange(len(rows), dtype=np.int64) + cold_keys.question_number(number, asked)
        spill_keys(workspace, writer, keys.take(backend, key.values, rows), numbers, shards)
        asked += len(rows)
        return batch.rows

    with spilling(workspace) as writer:
        for rows in scan.map(partition, ask):
            advance(rows / 2)
    return writer.paths, asked
