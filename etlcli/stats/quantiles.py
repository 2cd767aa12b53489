"""Exact quantiles, of any number of values.

Values are kept as sorted runs. Nothing merges them: the value of a rank is found by narrowing a range of candidates,
counting in each run how many values are at most each candidate.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from etlcli.backends import keys
from etlcli.backends.column import Array, Column
from etlcli.errors import EtlError
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic, rounded
from etlcli.store.parcels import Block, Delivery, Parcel, packing
from etlcli.store.workspace import Workspace

_CANDIDATES_PER_ROUND = 4096


class QuantilesFit(Fit):
    kind: Literal["quantiles"] = "quantiles"
    count: int
    values: list[float] = Field(description="At each fraction, interpolated between the two nearest values.")
    edges: list[int | float] = Field(
        description="For each fraction, a number between the value there and the next higher one, if there is one."
    )

    def identity(self) -> object:
        return [self.count, *map(rounded, self.values)]


class _Sorter(Accumulator):
    """A run is rising distinct words, and how many values are at most each."""

    def __init__(self, workspace: Workspace, dtype: np.dtype) -> None:
        self._workspace, self._dtype = workspace, dtype
        self._waiting: list[Array] = []
        self._runs: list[Block] = []
        self._spilled: list[tuple[list[str], int]] = []

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        for column in inputs:
            self._waiting.append(
                column.array.copy() if column.valid is None else self._workspace.backend.present(column)
            )
        if 16 * sum(map(len, self._waiting)) >= self._workspace.batch_bytes:
            self._sort()

    def _sort(self) -> None:
        backend, xp = self._workspace.backend, self._workspace.backend.xp
        if any(map(len, self._waiting)):
            values = keys.concatenate(backend, self._waiting)
            values.sort()  # type: ignore[union-attr]
            ends = xp.flatnonzero(xp.concatenate([values[1:] != values[:-1], xp.ones(1, bool)]))  # type: ignore[index]
            distinct = keys.take(backend, values, ends).astype(self._dtype, copy=False)  # type: ignore[union-attr]
            self._runs.append([Column(keys.to_keys(backend, distinct, 0).words), Column(ends + 1)])
        self._waiting = []

    def memory(self) -> int:
        return sum(16 * len(words.values) for words, _ in self._runs) + 16 * sum(map(len, self._waiting))

    def spill(self) -> None:
        self._sort()
        with packing(self._workspace, 0) as packer:
            for number, run in enumerate(self._runs):
                packer.add(run, number)
        self._spilled.append((packer.parcel.paths, len(self._runs)))
        self._runs = []

    def run(self) -> Sequence[Any]:
        self._sort()
        return self._runs, self._spilled


class _Ranked:
    def __init__(self, workspace: Workspace, runs: Sequence[Sequence[Any]], dtype: np.dtype) -> None:
        self._workspace, self._dtype = workspace, dtype
        self._held = [run for held, _ in runs for run in held]
        self._spilled = [part for _, parts in runs for part in parts]
        self.spent = [path for paths, _ in self._spilled for path in paths]
        self.count = int(self.at_most(np.array([2**63 - 1]))[0])

    def _runs(self) -> Iterator[Block]:
        yield from self._held
        for paths, count in self._spilled:
            yield from map(Delivery(self._workspace, [Parcel({}, 0, paths)]).whole, range(count))

    def at_most(self, candidates: Array) -> Array:
        backend = self._workspace.backend
        on_device, totals = backend.to_device(candidates), backend.xp.zeros(len(candidates), np.int64)
        for words, counts in self._runs():
            places = backend.xp.searchsorted(words.array, on_device, "right")
            totals += counts.array.take(places - 1) * (places > 0)
        return backend.to_host(totals)

    def values_of(self, words: Array) -> list[Any]:
        backend = self._workspace.backend
        return keys.from_keys(backend, keys.to_keys(backend, backend.to_device(words), 0), self._dtype).tolist()  # type: ignore[union-attr]


@dataclass(frozen=True)
class Quantiles(Statistic[QuantilesFit]):
    dtype: np.dtype  # int64, uint64 or float64
    fractions: tuple[Fraction, ...]

    fit_type = QuantilesFit

    def could_give(self, fit: QuantilesFit) -> bool:
        return len(fit.values) == len(self.fractions) and fit.edges == sorted(fit.edges)

    def start(self, workspace: Workspace) -> Accumulator:
        return _Sorter(workspace, self.dtype)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[QuantilesFit]:
        ranked = _Ranked(workspace, runs, self.dtype)
        at_most, values_of = ranked.at_most, ranked.values_of
        if not (count := ranked.count):
            raise EtlError("has no values to learn from: every row is missing")
        places = [(count - 1) * fraction for fraction in self.fractions]
        ranks = np.array([math.floor(place) for place in places])
        below = at_most(words := _words_at(at_most, ranks))
        own, following = values_of(words), values_of(_words_at(at_most, np.minimum(below, count - 1)))
        values = [
            low + (high - low) * float(place % 1) if rank + 1 == last and place % 1 else low
            for low, high, place, rank, last in zip(own, following, places, ranks, below, strict=True)
        ]
        if not all(map(math.isfinite, values)):
            raise EtlError("has an infinite quantile; Clip it first")
        edges = sorted({_between(low, high) for low, high in zip(own, following, strict=True) if low < high})
        return Finished(QuantilesFit(count=count, values=values, edges=edges), spent=ranked.spent)


class Cut(NamedTuple):
    value: int | float
    ties: int  # the values equal to it
    ties_before: int  # those of them that are before the cut


class CutsFit(Fit):
    cuts: list[Cut | None]  # None where all values are before it

    def identity(self) -> object:
        return self.cuts


@dataclass(frozen=True)
class Cuts(Statistic[CutsFit]):
    """Where to cut the sorted values so that each fraction of them, to the nearest one, comes before."""

    dtype: np.dtype
    fractions: tuple[Fraction, ...]

    fit_type = CutsFit

    def start(self, workspace: Workspace) -> Accumulator:
        return _Sorter(workspace, self.dtype)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[CutsFit]:
        ranked = _Ranked(workspace, runs, self.dtype)
        ranks = np.array([math.floor(ranked.count * fraction + Fraction(1, 2)) for fraction in self.fractions])
        words = _words_at(ranked.at_most, np.minimum(ranks, ranked.count - 1))
        below = ranked.at_most(words - 1) * (words > -(2**63))
        found = zip(
            ranked.values_of(words), (ranked.at_most(words) - below).tolist(), (ranks - below).tolist(), strict=True
        )
        cuts = [Cut(*cut) if rank < ranked.count else None for rank, cut in zip(ranks, found, strict=True)]
        return Finished(CutsFit(cuts=cuts), spent=ranked.spent)


def _words_at(at_most: Callable[[Array], Array], ranks: Array) -> Array:
    """For each rank, from 0, the lowest word that more values than that are at most."""
    steps = max(_CANDIDATES_PER_ROUND // len(ranks), 16).bit_length() - 1
    found = np.zeros(len(ranks), np.uint64)  # the leading bits, of words with the sign turned over
    for high in range(64, 0, -steps):
        low = max(high - steps, 0)
        tops = (np.arange(1 << (high - low), dtype=np.uint64) << np.uint64(low)) | np.uint64((1 << low) - 1)
        candidates = ((found[:, None] | tops) ^ np.uint64(1 << 63)).view(np.int64)
        digits = (at_most(candidates.reshape(-1)).reshape(candidates.shape) <= ranks[:, None]).sum(axis=1)
        found |= digits.astype(np.uint64) << np.uint64(low)
    return (found ^ np.uint64(1 << 63)).view(np.int64)


def _between(low: Any, high: Any) -> int | float:
    """Above `low`, and at most `high`."""
    if isinstance(low, int):
        return (low + high + 1) // 2
    middle = min(low / 2 + high / 2, np.finfo(float).max)
    return float(middle if middle > low else high)
