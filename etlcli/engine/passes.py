"""The client's side of a pass: first works out what a batch cannot find by itself, and then makes its readers."""

import math
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from etlcli.backends import keys
from etlcli.backends.column import Array
from etlcli.backends.columns import row_count
from etlcli.engine import cold_keys, resident
from etlcli.engine.batching import Readers, are_of_groups, cuts_at, marks_of
from etlcli.engine.cold_keys import Ask
from etlcli.engine.engine import Engine
from etlcli.engine.exchange import Limits, Ranges, Stored, exchange
from etlcli.engine.partitions import Partition, partitions_at
from etlcli.engine.reader import Cold, KeptIds, Reader, Runs, not_hot
from etlcli.engine.sampling import Sampler
from etlcli.engine.works import HASHES, REPEAT_BITS, Grouped, Probed, numbered
from etlcli.expr.analysis import Finder, copies_in, input_names, lookups_by_level, rows_of
from etlcli.expr.nodes import Across, Expr, Grouping, Lookup, Probe, Rows, Unfitted, Whole, apply, walk
from etlcli.progress import Advance
from etlcli.stats.profile import Sampled
from etlcli.store.parcels import Block, discard_all
from etlcli.store.spill import MOST_SHARDS_AT_ONCE, Size, discard

_GROUPING_ROW_BYTES = 80
_SCAN_TASKS_PER_THREAD = 4


class KeptRun(NamedTuple):
    """A key column's rows from `first_row` on, as the fit saw them. -1 is a missing row, or a key left out."""

    first_row: int
    positions: Array
    ranks: Array  # for each position, the key's place in the vocabulary


class _Result(NamedTuple):
    stored: Stored
    columns: list[object]  # names of `Across` nodes, or `Probe` nodes


class Passes:
    """Lasts through a job, so that what one pass has grouped or kept serves the later ones."""

    def __init__(self, engine: Engine, sampler: Sampler | None = None) -> None:
        self.engine, self._sampler = engine, sampler
        self._unsampled = set(sampler.hashed if sampler else ())
        self.kept_bytes = 0
        self._kept: Mapping[tuple[Expr, str], list[KeptRun]] = {}
        self._roots: list[Expr] = []
        self._by_exchange: dict[object, list[Expr]] = {}  # all that the job will ask of each
        self._remembered: dict[str, Runs] = {}
        self._results: dict[object, _Result] = {}  # by a grouping's name, or by a table's file and positions
        self._held: dict[tuple[str, str], int] = {}  # the bytes of the tables' columns that stay in memory

    def expect(self, wanted: Iterable[Expr], kept: Mapping[tuple[Expr, str], list[KeptRun]], kept_bytes: int) -> None:
        """`wanted` is all that the job has yet to compute, and `kept` is by key and vocabulary file."""
        self._roots, self._kept, self.kept_bytes = list(wanted), kept, kept_bytes
        nodes, needed = list(walk(self._roots)), set(input_names(self._roots))
        self._remembered = {name: runs for name, runs in self._remembered.items() if name in needed}
        names = {node.name for node in nodes if isinstance(node, Grouping)}
        for key in [key for key in self._results if key not in names]:
            discard_all(self._results.pop(key).stored.parcels)
        ready = [x for x in nodes if isinstance(x, Whole | Probe) and not isinstance(x.table, Unfitted)]
        self._held = {(x.table.file, x.column): 2 * x.table.bytes_of(x.column) for x in ready if isinstance(x, Whole)}
        sizes = {
            (x.table.file, name): x.table.bytes_of(name) for x in ready if isinstance(x, Probe) for name in x.columns
        }
        room = self.room // 2
        for column in sorted(sizes, key=sizes.__getitem__):
            if (room := room - 2 * sizes[column]) >= 0:  # It is held twice while it is read.
                self._held[column] = sizes[column]
        self._by_exchange = self._grouped_by_exchange(nodes)

    @property
    def room(self) -> int:
        held = self.kept_bytes + sum(self._held.values()) + sum(x.stored.held_bytes for x in self._results.values())
        return max(self.engine.budget.shared_bytes - held - self._bytes_of(self._remembered), 0)

    def _bytes_of(self, columns: Collection[str]) -> int:
        return self.engine.row_bytes(columns) * self.engine.dataset.rows

    def _worth_remembering(self, roots: Sequence[Expr], done: Collection[Expr], known: set[Expr]) -> dict[str, Runs]:
        """The columns that this pass and a later one both read, if all fit. A few of many would save little."""
        engine, own = self.engine, set(roots)
        later = set(input_names((x for x in self._roots if x not in own), {*done, *known})) - self._remembered.keys()
        names = [name for name in input_names(roots, known) if name in later]
        most = engine.budget.capacity.remembered_batches * engine.workspace.batch_bytes
        most -= self._bytes_of(self._remembered)
        fits = engine.runner.is_local and self._bytes_of(names) <= min(self.room // 2, most)
        return {name: [] for name in names} if fits else {}

    def _sampler_for(self, columns: Sequence[str]) -> Sampler | None:
        names = [name for name in columns if name in self._unsampled]
        self._unsampled.difference_update(names)
        return self._sampler.of(names) if self._sampler and names else None

    def samples(self) -> dict[str, Sampled]:
        """Once the job is done. The columns that it did not read get a pass now."""
        engine, sampler = self.engine, self._sampler
        assert sampler is not None
        samples = engine.runner.in_one_process(sampler.gathered)
        if lacking := [name for name in sampler.hashed if name not in samples]:
            reading = engine.reading(lacking, lacking, engine.batch_rows(lacking))
            edges = engine.edges(_SCAN_TASKS_PER_THREAD * engine.threads, 64 * engine.budget.capacity.batch_rows)
            with engine.stage("profile") as stage:
                watch = partial(sampler.of(lacking).read, engine.workspace, reading, stage.advance)
                stage.compute([stage.add(partial(watch, part)) for part in partitions_at(engine.dataset, edges)])
            samples = engine.runner.in_one_process(sampler.gathered)
        return samples

    def edges(self, roots: Sequence[Expr], tasks: int, most_rows: int, start: int) -> list[int]:
        """Of partitions of the input's rows from `start` on."""
        edges = self.engine.edges(tasks, most_rows)
        if are_of_groups(roots):
            marks = marks_of(stored for stored, _ in self.settled(roots))
            rows = min(max(int(sum(mark[1] for mark in marks)) // tasks + 1, self.engine.least_task_rows), most_rows)
            edges = [0, *cuts_at(marks, rows, 16 * self.engine.workspace.batch_bytes), edges[-1]]
        return [start, *(edge for edge in edges[1:-1] if edge > start), edges[-1]]

    @contextmanager
    def readers(
        self, name: str | None, roots: Sequence[Expr], partitions: Sequence[Partition], done: Collection[Expr] = ()
    ) -> Iterator[Readers]:
        """They must be given these partitions, and read each from its start.

        Under its `name`, a resumed run finds the lookups that were spilled. A pass that it would repeat has none.
        `done` are the nodes that later passes need not compute again.
        """
        engine, readers = (
            self.engine,
            Readers(self.engine, self.settled(roots), dict(self._remembered), self._sampler_for),
        )
        levels = lookups_by_level(roots, readers.known)
        kept = {node: runs for node in chain(*levels) if (runs := self._kept.get((node.key, node.table.file)))}
        with ThreadPoolExecutor(engine.merging_threads) as pool:  # They are in this process, and may be large.
            readers.kept = dict(zip(kept, pool.map(self._with_ids, kept, kept.values()), strict=True))
        tables, room = [node.table for node in chain(*levels) if node not in readers.kept], self.room
        # Spilled work depends on which keys were hot, so a resumed run with about the same room holds the same ones.
        name = f"{name or uuid.uuid4().hex} {[table.file for table in tables]} {math.log(max(room, 1), 1.2):.0f}"
        sizes = engine.draft.spill_journal.decided(f"{name} hot", lambda: resident.hot_sizes(tables, room))
        try:
            for depth, level in enumerate(levels):
                if cold := [x for x in level if x not in readers.kept and sizes[x.table.file] < x.table.size]:
                    hot = [sizes[node.table.file] for node in cold]
                    scan = partial(_ask, readers.of(asked := [x.key for x in cold], as_codes=asked), cold, hot)
                    colds = [cold_keys.Cold(node.table, size) for node, size in zip(cold, hot, strict=True)]
                    answers = cold_keys.resolve(engine, f"{name} {depth}", colds, scan, partitions)
                    readers.cold |= {node: Cold(hot[i], answers, i) for i, node in enumerate(cold)}
            readers.to_remember = self._worth_remembering(roots, done, readers.known)
            self._remembered |= (filling := dict(readers.to_remember))
            yield readers
            for column, runs_read in filling.items():
                runs_read.sort(key=itemgetter(0))
                if sum(row_count(run) for _, run in runs_read) < engine.dataset.rows:
                    del self._remembered[column]
            discard(sorted({path for each in readers.cold.values() for path in each.answers.paths}))
        finally:
            engine.runner.in_each_process(partial(resident.forget, engine.workspace.spill))

    def settled(self, roots: Sequence[Expr]) -> list[tuple[Stored, dict[Expr, int]]]:
        """Runs the exchanges that the roots need, and gives their results with the nodes that they answer."""
        apart = {node for node in walk(roots) if self._exchange_of(node) is not None}
        reached = [*roots, *(operand for node in walk(roots, apart) for operand in node.operands)]
        answers = []
        for key, nodes in self._grouped_by_exchange(dict.fromkeys(reached)).items():
            labels = {x: x.name if isinstance(x, Across) else x for x in nodes if not isinstance(x, Grouping)}
            if key not in self._results or not set(labels.values()) <= set(self._results[key].columns):
                discard_all(self._results.pop(key).stored.parcels if key in self._results else ())
                self._results[key] = self._exchanged(key, nodes)
            stored, columns = self._results[key]
            rows = {x if isinstance(x, Grouping) else x.grouping: -1 for x in nodes if isinstance(x, Grouping | Across)}
            answers.append((stored, {node: columns.index(label) for node, label in labels.items()} | rows))
        return answers

    def _grouped_by_exchange(self, nodes: Iterable[Expr]) -> dict[object, list[Expr]]:
        grouped: dict[object, list[Expr]] = {}
        for node in nodes:
            if (key := self._exchange_of(node)) is not None:
                grouped.setdefault(key, []).append(node)
        return grouped

    def _exchange_of(self, node: Expr) -> object:
        """None for a node that a batch computes by itself."""
        grouping = node.grouping if isinstance(node, Across) else node
        if isinstance(grouping, Grouping):
            return None if grouping.partial else grouping.name
        if isinstance(node, Probe) and not isinstance(node.table, Unfitted):
            held = all((node.table.file, name) in self._held for name in node.columns)
            return None if held else (node.table.file, node.position)
        return None

    def _exchanged(self, key: object, asked: list[Expr]) -> _Result:
        """It answers all that the job will ask of it, as far as that has been fitted."""
        engine, first, unfitted_in = self.engine, asked[0], Finder(Unfitted)
        later = [x for x in self._by_exchange.get(key, ()) if not unfitted_in([x])]
        nodes = list(dict.fromkeys([*asked, *later]))
        work: Grouped | Probed
        if isinstance(first, Probe):
            work, rows = self._probed([x for x in nodes if isinstance(x, Probe)]), rows_of(first)
            stage, start, labels = "look up", 0, list[object](work.outputs)
        else:
            grouping = first.grouping if isinstance(first, Across) else first
            assert isinstance(grouping, Grouping)
            work, rows = self._grouped(grouping, [x for x in nodes if isinstance(x, Across)]), grouping.parent
            stage, start = "group", engine.history_rows if grouping.regroups else 0
            labels = [x.name for x in work.outputs]
        roots = [*work.operands, apply(numbered, rows) if _number_bits(rows) else rows]
        tasks, most_rows = _SCAN_TASKS_PER_THREAD * engine.grouping_threads, 64 * engine.budget.capacity.batch_rows
        partitions = partitions_at(engine.dataset, self.edges(roots, tasks, most_rows, start))
        with self.readers(None, roots, partitions, nodes) as readers:
            reader = readers.of(roots)
            scans = [partial(_scan, reader, roots, partition) for partition in partitions]
            return _Result(exchange(engine, stage, scans, work, _number_bits(rows), self.room), labels)

    def _probed(self, probes: list[Probe]) -> Probed:
        table = probes[0].table
        size = sum(map(table.bytes_of, {name for probe in probes for name in probe.columns}))
        parts = max(3 * size // max(self.engine.workspace.table_bytes, 1) + 1, self.engine.threads)
        return Probed(probes, Ranges(0, table.rows, max(min(parts, table.rows), 1)))

    def _grouped(self, grouping: Grouping, outputs: list[Across]) -> Grouped:
        engine, rows = self.engine, self.engine.dataset.rows * copies_in(grouping.parent)
        limits = Limits.of(engine, grouping.subject, _GROUPING_ROW_BYTES + sum(2 * (x.width or 8) for x in outputs))
        work = Grouped(
            grouping, outputs, _number_bits(grouping.parent), Ranges(0, HASHES, 1), limits, engine.workspace.salt
        )
        width = engine.row_bytes(input_names(work.operands)) + sum(getattr(x, "width", 0) or 8 for x in work.operands)
        to_fit = 5 * limits.cost(Size(rows, rows * width)) // (4 * max(engine.workspace.table_bytes, 1))
        to_share = min(engine.grouping_threads, rows // engine.least_task_rows)
        parts = max(to_fit, to_share, rows // (2 * engine.budget.capacity.batch_rows), 1)
        return replace(work, ranges=Ranges(0, HASHES, min(parts, MOST_SHARDS_AT_ONCE, max(rows, 1))))

    def _with_ids(self, node: Lookup, runs: list[KeptRun]) -> KeptIds:
        backend = self.engine.workspace.backend

        def ids(ranks: Array) -> Array:
            found = backend.xp.empty(len(ranks) + 1, np.int32)
            backend.xp.add(ranks, np.int32(node.table.first_id), out=found[:-1])
            if len(ranks) and ranks.min() < 0:
                found[:-1][ranks < 0] = node.unknown
            found[-1] = node.missing  # -1 selects the last.
            return found

        with backend.task_scope():
            return [(run.first_row, run.positions, ids(run.ranks)) for run in runs]


def _number_bits(rows: Rows) -> int:
    return REPEAT_BITS if copies_in(rows) > 1 else 0


def _scan(
    reader: Reader, roots: Sequence[Expr], partition: Partition, dropped: Counter[str], advance: Advance
) -> Iterator[Block]:
    for evaluation in reader.batches(partition):
        yield list(map(evaluation.column, roots))
        dropped += evaluation.dropped
        advance(evaluation.batch.rows)


def _ask(
    reader: Reader, nodes: Sequence[Lookup], hot_sizes: Sequence[int], partition: Partition, ask: Ask, advance: Advance
) -> None:
    for evaluation in reader.batches(partition):
        for number, (node, hot_size) in enumerate(zip(nodes, hot_sizes, strict=True)):
            _, rows = not_hot(reader.workspace, node, key := evaluation.column(node.key, as_codes=True), hot_size)
            ask(number, keys.take(reader.workspace.backend, key.values, rows))
        advance(evaluation.batch.rows)
        del evaluation  # before the next is read
