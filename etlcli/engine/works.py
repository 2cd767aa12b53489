"""What an exchange does with its rows: groups them, or probes a table that is too large to hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.backends.segments import hash_rows
from etlcli.engine.exchange import Limits, Ranges, in_memory_sizes
from etlcli.engine.resident import Resident
from etlcli.errors import BadValue
from etlcli.expr.evaluate import uses_of
from etlcli.expr.functions import aggregates
from etlcli.expr.nodes import Across, Expr, Grouping, Probe, Whole
from etlcli.expr.profiled import evaluation_of
from etlcli.store.parcels import Block, Delivery, coalesced
from etlcli.store.workspace import Workspace

HASHES = 1 << 62
REPEAT_BITS = 20
"""Tell apart the rows that came from one input row."""


def numbered(backend: Backend, rows: Column) -> Column:
    xp, numbers = backend.xp, rows.array
    firsts = xp.flatnonzero(xp.concatenate([xp.ones(min(len(numbers), 1), bool), numbers[1:] != numbers[:-1]]))
    nth = backend.runs(xp.concatenate([firsts, xp.full(1, len(numbers))]), xp.zeros(len(firsts), np.int64), 1)
    if (too_many := nth >> REPEAT_BITS > 0).any():
        raise BadValue(
            f"this row has become over {1 << REPEAT_BITS:,} rows, which is the limit", int(too_many.argmax())
        )
    return Column(numbers << REPEAT_BITS | nth)


def _sent(nodes: Sequence[Expr | None]) -> list[Expr]:
    return list(dict.fromkeys(node for node in nodes if isinstance(node, Expr) and not isinstance(node, Whole)))


@dataclass(frozen=True)
class Grouped:
    grouping: Grouping
    outputs: Sequence[Across]
    number_bits: int
    ranges: Ranges
    limits: Limits
    salt: int

    @cached_property
    def operands(self) -> list[Expr]:
        """The columns that are sent, before the numbers."""
        grouping, arguments = self.grouping, (x for output in self.outputs for x in output.arguments)
        return _sent([*grouping.by, *grouping.order, grouping.alone, *arguments])

    def keys(self, backend: Backend, block: Block) -> Array:
        hashes = hash_rows(backend, [block[self.operands.index(key)] for key in self.grouping.by], self.salt)
        if self.grouping.alone is not None and (alone := block[self.operands.index(self.grouping.alone)].array).any():
            hashes = backend.xp.where(alone, keys.xxh64(backend, block[-1].array), hashes)
        return (hashes >> np.uint64(2)).view(np.int64)

    def results(self, workspace: Workspace, delivery: Delivery, shard: int) -> Iterator[Block]:
        blocks = in_memory_sizes(workspace, delivery, self.ranges, shard, self.keys, self.limits)
        return map(partial(self._computed, workspace), blocks)

    def of_no_rows(self, workspace: Workspace, block: Block) -> Block:
        return self._computed(workspace, block)

    def _computed(self, workspace: Workspace, block: Block) -> Block:
        numbers, grouping = Expr(), self.grouping
        known = dict(zip([*self.operands, numbers], block, strict=True))
        known[grouping.parent] = Column(block[-1].array >> self.number_bits) if self.number_bits else block[-1]
        roots = [
            *self.outputs,
            Across(grouping, "", aggregates.any_value, (numbers,)) if grouping.regroups else numbers,
        ]
        evaluation = evaluation_of(
            {}, workspace.backend, Resident(workspace), uses_of(roots, known), Batch(0, {}), 0, known
        )
        return list(map(evaluation.column, roots))


@dataclass(frozen=True)
class Probed:
    """Probes of one table, at the same positions."""

    outputs: Sequence[Probe]
    ranges: Ranges

    @cached_property
    def operands(self) -> list[Expr]:
        return _sent([self.outputs[0].position, *(x for output in self.outputs for x in output.arguments)])

    def keys(self, backend: Backend, block: Block) -> Array:
        return backend.xp.maximum(block[0].array, 0).astype(np.int64)

    def results(self, workspace: Workspace, delivery: Delivery, shard: int) -> Iterator[Block]:
        if delivery.size(shard).rows:
            table = self._slice(workspace, span := self.ranges.span(shard))
            for block in coalesced(workspace.backend, delivery.read(shard), 1 << 16, workspace.batch_bytes // 4):
                yield self._probed(workspace.backend, table, span.start, block)

    def of_no_rows(self, workspace: Workspace, block: Block) -> Block:
        return self._probed(workspace.backend, self._slice(workspace, range(0)), 0, block)

    def _slice(self, workspace: Workspace, rows: range) -> dict[str, Column]:
        names = list(dict.fromkeys(name for output in self.outputs for name in output.columns))
        return dict(zip(names, self.outputs[0].table.read_columns(workspace, names, rows), strict=True))

    def _probed(self, backend: Backend, table: dict[str, Column], first: int, block: Block) -> Block:
        given, position = dict(zip(self.operands, block, strict=False)), Column(block[0].array - first)
        results = [
            output.function(
                backend,
                [table[name] for name in output.columns],
                position,
                *(given[x] if isinstance(x, Expr) else x for x in output.arguments),
            )
            for output in self.outputs
        ]
        return [*results, block[-1]]
