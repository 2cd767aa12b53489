"""A task's side of a pass: reads partitions, and readies each batch for evaluating.

Ids come from one of three places: positions that the fit kept, an index of the whole vocabulary, or an index of its
hot keys together with answers for the others that `cold_keys.py` has worked out on disk.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import itemgetter

from etlcli import profiling
from etlcli.backends import columns, keys
from etlcli.backends.column import Array, Batch, Column
from etlcli.engine.cold_keys import Answers
from etlcli.engine.exchange import Stored
from etlcli.engine.partitions import Partition, Reading
from etlcli.engine.resident import Resident
from etlcli.engine.sampling import Sampler
from etlcli.expr.evaluate import Evaluation
from etlcli.expr.fusion import Fusion
from etlcli.expr.nodes import Expr, Lookup
from etlcli.expr.profiled import evaluation_of, op_of
from etlcli.store.spill import SpillReader
from etlcli.store.workspace import Workspace

NO_ID = -1

KeptIds = Sequence[tuple[int, Array, Array]]
"""Runs of rows: the first one, each row's position, and the id of each position."""
Runs = list[tuple[int, Column]]
"""An input column's batches, each with its first row."""


@dataclass(frozen=True)
class Cold:
    hot_size: int
    answers: Answers
    number: int  # among their lookups


@dataclass(frozen=True)
class Reader:
    workspace: Workspace
    reading: Reading
    uses: Mapping[Expr, int]
    fusions: Mapping[Expr, Fusion]
    cuts: Sequence[int]  # input rows where a batch must end, so that its stored results fit in memory
    stored: Sequence[tuple[Stored, Mapping[Expr, int]]]  # each with the nodes that its columns are
    kept: Mapping[Lookup, KeptIds]
    cold: Mapping[Lookup, Cold]
    remembered: Mapping[str, Runs]  # by an earlier pass, in order, and so not read again
    to_remember: Mapping[str, Runs]  # only in one process, where the client sees what is added
    sampler: Sampler | None

    def batches(self, partition: Partition) -> Iterator[Evaluation]:
        backend, tables = self.workspace.backend, _Tables(self.workspace, self.cold, partition.first_row)
        readers = [(stored.reader(self.workspace), nodes) for stored, nodes in self.stored]
        batches = self.reading.batches(self.workspace, partition)
        for start, batch in self._cut(self.sampler.watching(backend, batches) if self.sampler else batches):
            for name, earlier in self.to_remember.items():
                if not columns.is_coded(batch.columns[name]):  # Codes are quick to read again.
                    earlier.append((start, batch.columns[name]))
            for name, earlier in self.remembered.items():
                batch.columns[name] = self._recalled(earlier, start, start + batch.rows)
            known: dict[Expr, Column] = {}
            for node, runs in self.kept.items():
                with profiling.spent_on(op_of(node)):
                    known[node] = self._gathered(runs, start, start + batch.rows)
            for read, nodes in readers:
                block = read(start, start + batch.rows)
                known |= {node: block[i] for node, i in nodes.items()}
            evaluation = evaluation_of(self.fusions, backend, tables, self.uses, batch, start, known)
            for node in self.cold:  # Every batch must take its answers, whether or not it comes to need them.
                evaluation.column(node)
            yield evaluation
            del evaluation, batch, known  # before the next is read

    def _cut(self, batches: Iterator[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
        for first, batch in batches:
            inner = self.cuts[bisect_right(self.cuts, first) : bisect_left(self.cuts, first + batch.rows)]
            for start, end in pairwise([0, *(cut - first for cut in inner), batch.rows]):
                parts = {name: columns.between(column, start, end) for name, column in batch.columns.items()}
                yield first + start, Batch(end - start, parts)

    def _recalled(self, runs: Runs, start: int, end: int) -> Column:
        overlapping = runs[bisect_right(runs, start, key=itemgetter(0)) - 1 : bisect_left(runs, end, key=itemgetter(0))]
        parts = [columns.between(x, max(start - at, 0), min(end - at, columns.row_count(x))) for at, x in overlapping]
        return columns.concatenate(self.workspace.backend, parts)

    def _gathered(self, runs: KeptIds, start: int, end: int) -> Column:
        backend = self.workspace.backend
        parts = [
            backend.gather(ids, positions[max(start - first_row, 0) : end - first_row])
            for first_row, positions, ids in runs
            if first_row < end and start < first_row + len(positions)
        ]
        return Column(keys.concatenate(backend, parts))


class _Tables(Resident):
    def __init__(self, workspace: Workspace, cold: Mapping[Lookup, Cold], first_row: int) -> None:
        super().__init__(workspace)
        opened = cache(SpillReader)
        self._cold: dict[Lookup, tuple[int, Callable[[int], Array]]] = {
            node: (
                each.hot_size,
                each.answers.reader(workspace, opened(tuple(each.answers.paths)), first_row, each.number, node.unknown),
            )
            for node, each in cold.items()
        }

    def ids(self, node: Lookup, key: Column) -> Array:
        if node not in self._cold:
            return super().ids(node, key)
        backend, (hot_size, next_answers) = self.workspace.backend, self._cold[node]
        ids, rows = not_hot(self.workspace, node, key, hot_size)
        ids[rows] = backend.to_device(next_answers(len(rows)))
        return ids


def not_hot(workspace: Workspace, node: Lookup, key: Column, hot_size: int) -> tuple[Array, Array]:
    """The ids of the hot and the missing keys, and where the others are."""
    ids = Resident(workspace).hot_ids(node, key, hot_size, NO_ID)
    return ids, workspace.backend.xp.flatnonzero(columns.all_of(ids == NO_ID, key.valid))
