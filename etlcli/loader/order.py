"""Which rows a rank gets in an epoch, and where its batches end. Nothing here depends on the machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from etlcli.backends.column import Array
from etlcli.engine.partitions import even_edges
from etlcli.errors import EtlError


class Span(NamedTuple):
    partition: int
    start: int
    end: int


class Window(NamedTuple):
    """Rows that are in memory, and shuffled, together."""

    start: int  # among the rank's rows
    end: int
    spans: list[Span]


@dataclass(frozen=True)
class Order:
    counts: Sequence[int]  # the rows of each partition
    batch_size: int
    shuffle: bool
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    buffer_rows: int

    @cached_property
    def _share(self) -> range:
        """Of the partitions' rows, once those are in the epoch's order."""
        rows = sum(self.counts)
        rows -= rows % (self.world_size * self.batch_size) if self.drop_last else 0
        return range(*even_edges(0, rows, self.world_size)[self.rank : self.rank + 2])

    @cached_property
    def batch_edges(self) -> Array:
        """Every rank has as many, since one that ran out early would leave the others waiting for its gradients."""
        rows, total = len(self._share), sum(self.counts)
        edges = np.append(np.arange(0, rows, self.batch_size), rows)
        fewest, extra = divmod(total, self.world_size)
        if self.drop_last or not extra or fewest % self.batch_size:
            return edges
        if self.batch_size == 1 or not fewest:
            raise EtlError(f"{total:,} rows cannot give {self.world_size} ranks as many batches; set drop_last=True")
        # The ranks with one more row have one more batch, so the others split their last.
        return edges if rows > fewest else np.insert(edges, -1, rows - 1)

    def windows(self, epoch: int) -> list[Window]:
        numbers = np.arange(len(self.counts))
        numbers = np.random.default_rng([self.seed, epoch]).permutation(numbers) if self.shuffle else numbers
        windows, at = list[Window](), -self._share.start
        for number in numbers.tolist():
            start, end = max(at, 0), min(at + self.counts[number], len(self._share))
            if start < end:
                span = Span(number, start - at, end - at)
                if self.shuffle and windows and end - windows[-1].start <= self.buffer_rows:
                    windows[-1] = Window(windows[-1].start, end, [*windows[-1].spans, span])
                else:
                    windows.append(Window(start, end, [span]))
            at += self.counts[number]
        return windows

    def permutation(self, epoch: int, window: Window) -> Array:
        rng = np.random.default_rng([self.seed, epoch, 1 + self._share.start + window.start])
        return rng.permutation(window.end - window.start)
