"""What an input's columns were like, in a few numbers each: enough to tell later whether they have drifted."""

from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from etlcli.backends.column import Array

_POINTS = 50
_COMMON = 5
"""A value that a sample has less often may be no commoner than any other."""
_SURE = 1.95
"""Two samples of one distribution are further apart than this many standard errors once in a thousand times."""


class Sampled(NamedTuple):
    """One column. Numbers are float64, and the others are their uint64 hashes."""

    rows: int
    missing: int
    values: Array
    lengths: Array  # of lists


class Shift(NamedTuple):
    distance: float  # from 0 to 1
    by_chance: float  # how large it could be with no real change


class Spread(BaseModel):
    """Of numbers: some of their quantiles, and how many of the sample are below and at most each."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    kind: Literal["spread"] = "spread"
    count: int
    points: list[float]
    below: list[int]
    at_most: list[int]

    @classmethod
    def of(cls, numbers: Array) -> "Spread":
        ordered = np.sort(numbers)
        points = np.unique(ordered[np.linspace(0, len(ordered) - 1, _POINTS + 1).astype(int)])
        points = points[np.isfinite(points)]
        below, at_most = (np.searchsorted(ordered, points, side).tolist() for side in ("left", "right"))
        return cls(count=len(ordered), points=points.tolist(), below=below, at_most=at_most)

    @property
    def median(self) -> float:
        return next((x for x, count in zip(self.points, self.at_most, strict=True) if 2 * count >= self.count), np.inf)

    def shift_to(self, numbers: Array) -> Shift:
        """The Kolmogorov-Smirnov distance: the most that the share below any one point has changed."""
        ordered = np.sort(numbers)
        now = np.concatenate([np.searchsorted(ordered, self.points, side) for side in ("left", "right")])
        gaps = np.abs(now / len(ordered) - np.array([*self.below, *self.at_most]) / self.count)
        return Shift(float(gaps.max(initial=0)), _SURE * (1 / self.count + 1 / len(ordered)) ** 0.5)


class Commonest(BaseModel):
    """Of keys and text: how often the sample has its commonest values, by their XXH64 in hex."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    kind: Literal["commonest"] = "commonest"
    count: int
    counts: dict[str, int]

    @classmethod
    def of(cls, hashes: Array) -> "Commonest":
        distinct, counts = np.unique(hashes, return_counts=True)
        top = np.argsort(-counts, kind="stable")[:_POINTS]
        return cls(
            count=len(hashes), counts={f"{distinct[i]:016x}": int(counts[i]) for i in top if counts[i] >= _COMMON}
        )

    def shift_to(self, hashes: Array) -> Shift:
        """The total variation distance over the commonest values of either, with all others as one."""
        names, ordered = list({**self.counts, **Commonest.of(hashes).counts}), np.sort(hashes)
        sought = np.array([int(name, 16) for name in names], np.uint64)
        now = (np.searchsorted(ordered, sought, "right") - np.searchsorted(ordered, sought)) / len(hashes)
        before = np.array([self.counts.get(name, 0) for name in names]) / self.count
        # A value that was not recorded was at most as common as the last that was. Give it the benefit of the doubt.
        most = (min(self.counts.values()) if len(self.counts) == _POINTS else _COMMON - 1) / self.count
        rest, unrecorded = 1 - before.sum(), np.minimum(now, most) * (before == 0)
        before += unrecorded * min(max(rest, 0) / max(unrecorded.sum(), 1e-12), 1)
        distance = (np.abs(now - before).sum() + abs(now.sum() - before.sum())) / 2
        error = (1 / self.count + 1 / len(hashes)) ** 0.5
        return Shift(float(distance), float(error * (np.sqrt((now + before) / 2).sum() + _SURE) / 2))


class ColumnProfile(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    missing: int = Field(description="Rows, counted exactly.")
    values: Spread | Commonest | None = Field(description="Of a list, one element of each sampled row.")
    lengths: Spread | None
    rises: bool = Field(description="Whether its numbers grow with the row, as a counter's do.")

    @classmethod
    def of(cls, sampled: Sampled) -> "ColumnProfile":
        values, are_numbers = sampled.values, sampled.values.dtype.kind == "f"
        steps = min(max(len(values) // 2, _COMMON), _POINTS)  # Fewer, and it is just sorted.
        rises = are_numbers and (values[1:] >= values[:-1]).all() and np.unique(values).size > steps
        return cls(
            missing=sampled.missing,
            values=(Spread if are_numbers else Commonest).of(values) if len(values) else None,
            lengths=Spread.of(sampled.lengths) if len(sampled.lengths) else None,
            rises=bool(rises),
        )


class Profile(BaseModel):
    """The columns that a fit read."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    rows: int
    columns: dict[str, ColumnProfile]
    sha256: str = Field("", description="As in the manifest.")
