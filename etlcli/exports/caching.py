"""Predicts an embedding cache's hit rate on new rows that are like those counted."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from etlcli.backends.column import Array
from etlcli.exports.id_counts import IdCounts

_CROWD = 10
"""So many keys with one count say something about the keys with one fewer."""


class _Part(NamedTuple):
    counts: IdCounts
    key_offset: int
    newcomers: float  # the occurrences that each of the ids for unknown keys gains

    def blocks(self) -> Iterator[tuple[int, Array]]:
        """Each key's lookups a row, by which keys are ranked."""
        unknown = self.counts.unknown
        for first, counts in self.counts.blocks():
            scores = counts.astype(np.float64)
            scores[max(unknown.start - first, 0) : max(unknown.stop - first, 0)] += self.newcomers
            yield first + self.key_offset, scores * _weight(self.counts)


class Traffic:
    """One table's keys, in classes of those that were equally common."""

    def __init__(self, parts: Sequence[tuple[IdCounts, int]]) -> None:
        """Each with what is added to its ids."""
        self._parts, classes = [], []
        for counts, key_offset in parts:
            own, newcomers = _classes(counts)
            self._parts.append(_Part(counts, key_offset, newcomers))
            classes += [(count * _weight(counts), keys, mass * _weight(counts)) for count, keys, mass in own]
        self._scores, self._keys, self._masses = np.array(sorted(classes, key=lambda each: -each[0])).T
        self.keys, self.per_row = int(self._keys.sum()), float(self._masses.sum())

    def pinned_hits(self, size: int) -> float:
        """A row's lookups that find one of the hottest keys."""
        return float(np.interp(size, np.cumsum([0, *self._keys]), np.cumsum([0, *self._masses])))

    def recent_hits(self, size: int) -> float:
        """Those that find a key in a warm cache of the most recently used.

        Che's approximation: the cache holds just the keys that were used in some last stretch of rows.
        """
        rates = self._masses / self._keys

        def held(log_rows: float) -> Array:
            return -np.expm1(-rates * np.exp(log_rows))

        return float(self._masses @ held(least(lambda x: self._keys @ held(x) >= size, -20, 60)))

    def hottest(self, size: int) -> Array:
        """That many keys, the hottest first."""
        cut = self._scores[min(np.cumsum(self._keys).searchsorted(size), len(self._scores) - 1)]
        keys, scores, tied = [], [], size - int(self._keys[self._scores > cut].sum())
        for first, block in (block for part in self._parts for block in part.blocks()):
            at_cut = np.flatnonzero(block == cut)[:tied]
            chosen, tied = np.concatenate([np.flatnonzero(block > cut), at_cut]), tied - len(at_cut)
            keys.append(chosen + first)
            scores.append(block[chosen])
        return np.concatenate(keys)[np.argsort(-np.concatenate(scores), kind="stable")]


def least(is_enough: Callable[[float], bool], low: float, high: float) -> float:
    """`high`, if nothing below is enough."""
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _weight(counts: IdCounts) -> float:
    return counts.per_row / max(counts.total, 1)


def _classes(counts: IdCounts) -> tuple[list[tuple[float, int, float]], float]:
    """Each count, its keys and their occurrences in as many new rows; and what each id for unknown keys gains.

    The counts flatter the keys that were lucky. In new rows, the keys seen c times take about what those seen c + 1
    times took (Good-Turing), and what the rarest took goes to keys that the fit did not keep or did not see.
    """
    keys, unknown, of_unknown = Counter[int](), counts.unknown, list[int]()
    for first, block in counts.blocks():
        start, end = max(unknown.start - first, 0), max(unknown.stop - first, 0)
        of_unknown += block[start:end].tolist()
        distinct, sizes = np.unique(np.delete(block, slice(start, end)), return_counts=True)
        keys.update(dict(zip(distinct.tolist(), sizes.tolist(), strict=True)))
    masses, rarest, newcomers = dict.fromkeys(keys, 0), min(filter(None, keys), default=0), 0.0
    for count, how_many in keys.items():
        is_telling = counts.is_known and (count == 1 or how_many >= _CROWD)
        if is_telling and count == rarest and unknown:
            newcomers = count * how_many / len(unknown)
        else:
            masses[count - 1 if is_telling and count - 1 in keys else count] += count * how_many
    own = [(count + newcomers, n, n * (count + newcomers)) for count, n in Counter(of_unknown).items()]
    return [*own, *((count, keys[count], masses[count]) for count in keys)], newcomers
