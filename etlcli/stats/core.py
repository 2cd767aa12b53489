"""The keys that remain when rows with a rare key are dropped again and again: the k-core."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from etlcli.backends import columns, load_backend, ordering
from etlcli.backends.column import Array
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic
from etlcli.stats.table import Collector, collected
from etlcli.store.workspace import Workspace

BYTES_PER_VALUE = 24


class CoreFit(Fit):
    kept: list[str]  # for each input, a bit for each position, in hex

    def identity(self) -> object:
        return self.kept

    def flags(self) -> list[Array]:
        return [np.unpackbits(np.frombuffer(bytes.fromhex(bits), np.uint8)).view(bool) for bits in self.kept]


@dataclass(frozen=True)
class Core(Statistic[CoreFit]):
    """Its inputs are positions of keys, 0 for a missing one. All rows are held, and each is then visited once."""

    least: tuple[int, ...]

    fit_type = CoreFit

    def start(self, workspace: Workspace) -> Accumulator:
        return Collector(workspace)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[CoreFit]:
        cpu, blocks = load_backend("cpu"), collected(workspace, runs)
        keys = [
            np.concatenate([workspace.backend.to_host(x.array) for x in parts]) for parts in zip(*blocks, strict=True)
        ]
        sizes = [np.bincount(x, minlength=1) for x in keys]
        counts, starts = [x.copy() for x in sizes], [np.cumsum(x) - x for x in sizes]
        orders = [ordering.stable_order(np, [x]) for x in keys]
        kept, alive = [np.ones(len(x), bool) for x in sizes], np.ones(len(keys[0]), bool)
        suspects = [np.arange(len(x)) for x in sizes]
        while any(map(len, suspects)):
            dropped = []
            for i, among in enumerate(suspects):
                rare = among[(counts[i][among] < self.least[i]) & kept[i][among] & (among > 0)]
                kept[i][rare] = False
                rows = cpu.runs(columns.offsets_for(cpu, sizes[i][rare]), starts[i][rare], 1)
                rows = rows if (order := orders[i]) is None else order[rows]
                dropped.append(rows := rows[alive[rows]])
                alive[rows] = False
            for i, positions in enumerate(keys):
                suspects[i], lost = np.unique(positions[np.concatenate(dropped)], return_counts=True)
                counts[i][suspects[i]] -= lost
        return Finished(CoreFit(kept=[np.packbits(flags).tobytes().hex() for flags in kept]))
