"""Answers the `Lookup` nodes of a pass, batch by batch.

Ids come from one of three places: positions that the fit kept, an index of the whole vocabulary, or an index of its
hot keys together with answers for the others that `cold_keys.py` has worked out on disk.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from etlcli.backends import keys
from etlcli.backends.column import Array, Batch, Column
from etlcli.engine import cold_keys, hot_keys
from etlcli.engine.cold_keys import Answers, Ask, Cold
from etlcli.engine.engine import Engine
from etlcli.engine.partitions import Partition, Reading
from etlcli.errors import RowError
from etlcli.expr.evaluate import complete, evaluate
from etlcli.expr.nodes import Expr, Hash, Lookup, bare_keys, input_names, lookups_by_level, walk
from etlcli.progress import Advance
from etlcli.store.spill import SpillReader, discard
from etlcli.store.workspace import Workspace

_T = TypeVar("_T")

_NO_ID = -1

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
    answers: tuple[Answers, int] | None = None  # and its number among their lookups

    def hot_ids(self, workspace: Workspace, key: Column, unknown: int) -> Array:
        index = hot_keys.hot_index(workspace, self.node.table, self.hot_size)
        return index.find(key, self.node.table.first_id, unknown, self.node.missing)


@dataclass(frozen=True)
class Pass:
    """Reads partitions, and gives a function each batch with the lookups that its expressions need."""

    workspace: Workspace
    reading: Reading
    sources: Sequence[_Source]

    def map(self, partition: Partition, function: Callable[[int, Batch, Known], _T]) -> Iterator[_T]:
        """The function also gets the batch's first row."""
        opened = cache(SpillReader)

        def answers_for(source: _Source) -> Callable[[int], Array] | None:
            if source.answers is None:
                return None
            answers, number = source.answers
            spill = opened(tuple(answers.paths))
            return answers.reader(self.workspace, spill, partition.first_row, number, source.node.unknown)

        readers = list(map(answers_for, self.sources))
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
        backend = self.workspace.backend
        key = evaluate(backend, source.node.key, batch.columns, known)
        ids = source.hot_ids(self.workspace, key, source.node.unknown if next_answers is None else _NO_ID)
        if next_answers is not None:
            rows = backend.xp.flatnonzero(ids == _NO_ID)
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


@dataclass
class Lookups:
    """The client's side: what is known of each lookup so far."""

    engine: Engine
    sources: list[_Source] = field(default_factory=list)

    def pass_for(self, roots: Sequence[Expr], batch_rows: int, keys_among_roots: Sequence[Expr] = ()) -> Pass:
        """The keys are only counted or hashed, so their strings may stay dictionary codes."""
        kept = {source.node for source in self.sources if source.kept is not None}
        reached = list(walk(roots, kept))
        needed = {*roots, *reached, *(operand for node in reached for operand in node.operands)}
        as_keys = set(keys_among_roots)
        codable = bare_keys((Hash(root) if root in as_keys else root for root in roots), kept)
        reading = self.engine.reading(input_names(roots, kept), codable, batch_rows)
        return Pass(self.engine.workspace, reading, [source for source in self.sources if source.node in needed])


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
    levels, workspace, lookups = lookups_by_level(roots), engine.workspace, Lookups(engine)
    tables = [node.table for level in levels for node in level if node.key not in kept]
    room = engine.budget.shared_bytes - kept_bytes
    # Spilled work depends on which keys were hot, so a resumed run holds the same ones if it has about the same room.
    name = f"{name} {[table.file for table in tables]} {math.log(max(room, 1), 1.2):.0f}"
    sizes = engine.draft.spill_journal.decided(f"{name} hot", lambda: hot_keys.hot_sizes(tables, room))
    spilled: list[str] = []
    try:
        for depth, level in enumerate(levels):
            loaded = [_Source(node, sizes[node.table.file]) for node in level if node.key not in kept]
            if cold := [source for source in loaded if source.hot_size < source.node.table.size]:
                answers = _resolved(lookups, f"{name} {depth}", cold, partitions)
                spilled += answers.paths
                lookups.sources += [replace(source, answers=(answers, i)) for i, source in enumerate(cold)]
            lookups.sources += [source for source in loaded if source.hot_size == source.node.table.size]
            lookups.sources += [_with_ids(workspace, node, kept[node.key]) for node in level if node.key in kept]
        yield lookups
        discard(spilled)
    finally:
        engine.runner.in_each_process(partial(hot_keys.forget, workspace.spill))


def _with_ids(workspace: Workspace, node: Lookup, runs: list[KeptRun]) -> _Source:
    xp = workspace.backend.xp

    def ids(ranks: Array) -> Array:
        found = xp.where(ranks < 0, np.int32(node.unknown), ranks + np.int32(node.table.first_id))
        return xp.concatenate([found, xp.full(1, node.missing, np.int32)])  # Position -1 selects the last.

    with workspace.backend.task_scope():
        return _Source(node, kept=[(run.first_row, run.positions, ids(run.ranks)) for run in runs])


def _resolved(earlier: Lookups, name: str, sources: list[_Source], partitions: Sequence[Partition]) -> Answers:
    engine, roots = earlier.engine, [source.node.key for source in sources]
    scan = partial(_scan, earlier.pass_for(roots, engine.batch_rows(input_names(roots)), roots), sources)
    colds = [Cold(source.node.table, source.hot_size) for source in sources]
    return cold_keys.resolve(engine, name, colds, scan, partitions)


def _scan(reader: Pass, sources: Sequence[_Source], partition: Partition, ask: Ask, advance: Advance) -> None:
    workspace, backend = reader.workspace, reader.workspace.backend

    def ask_all(first_row: int, batch: Batch, known: Known) -> int:
        for number, source in enumerate(sources):
            key = evaluate(backend, source.node.key, batch.columns, known)
            rows = backend.xp.flatnonzero(source.hot_ids(workspace, key, _NO_ID) == _NO_ID)
            ask(number, keys.take(backend, key.values, rows))
        return batch.rows

    for rows in reader.map(partition, ask_all):
        advance(rows)
