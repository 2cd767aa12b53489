"""All that `etl inspect` says of a column's values.

It is worked out from exact counts for up to EXACT_UP_TO distinct values. Beyond that the counts would fill memory and
disk, so the distinct count is estimated from the highest hashes, and the quantiles and commonest values are a sample's.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Coded, Column, Strings
from etlcli.stats.base import Accumulator, Finished, Fit, Statistic
from etlcli.stats.counter import Counter, CountsRun
from etlcli.stats.counts import Counts
from etlcli.stats.ranking import Counted
from etlcli.stats.table import Collector, collected
from etlcli.store.workspace import Workspace

EXACT_UP_TO = 1_000_000
QUANTILES = (1, 5, 25, 50, 75, 95, 99)

_REGISTER_BITS = 14
_TOP, _EXAMPLES, _BINS = 10, 500, 20
_LONGEST_SHOWN = 300


class Described(Fit):
    """Times are in their ticks."""

    count: int
    missing: int
    distinct: int = 0
    exact: bool = True
    top: list[tuple[Any, int]] = []  # noqa: RUF012
    top_percent_share: float | None = None  # that the commonest 1% of the distinct values hold, if that is known
    examples: list[Any] = []  # noqa: RUF012 - distinct, from the commonest to the rarest
    min: int | float | None = None  # of the finite ones, as are the moments
    max: int | float | None = None
    infinite: int = 0
    mean: float | None = None
    std: float | None = None
    skewness: float | None = None
    quantiles: dict[int, int | float] = {}  # noqa: RUF012 - by percent
    edges: list[int | float] = []  # noqa: RUF012 - where each bin starts, and the last value
    histogram: list[int] = []  # noqa: RUF012

    def identity(self) -> object:
        return None


class _Moments(NamedTuple):
    """With sums of powers of the distances from the mean."""

    rows: int = 0
    mean: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0
    min: Any = math.inf
    max: Any = -math.inf
    infinite: int = 0

    @classmethod
    def of(cls, backend: Backend, values: Array, weights: Array | None) -> "_Moments":
        xp, infinite = backend.xp, 0
        if values.dtype.kind == "f" and not (finite := xp.isfinite(values)).all():
            infinite = int((~finite).sum() if weights is None else weights[~finite].sum())
            values, weights = values[finite], None if weights is None else weights[finite]
        if not len(values):
            return cls(infinite=infinite)
        rows, numbers = len(values) if weights is None else int(weights.sum()), values.astype(np.float64)
        with np.errstate(all="ignore"):
            mean = float((numbers if weights is None else numbers * weights).sum()) / rows
            numbers -= mean
            powers = numbers * numbers if weights is None else numbers * numbers * weights
            squares, cubes = float(powers.sum()), float((powers * numbers).sum())
        return cls(rows, mean, squares, cubes, values.min().item() + 0, values.max().item() + 0, infinite)

    def merged(self, other: "_Moments") -> "_Moments":
        a, b, shift, rows = self.rows, other.rows, other.mean - self.mean, max(self.rows + other.rows, 1)
        spread = shift * shift * a * b / rows if a and b else 0.0
        lean = (spread * (a - b) + 3 * (a * other.squares - b * self.squares)) * shift / rows
        return _Moments(
            a + b,
            self.mean + shift * (b / rows),
            self.squares + other.squares + spread,
            self.cubes + other.cubes + lean,
            min(self.min, other.min),
            max(self.max, other.max),
            self.infinite + other.infinite,
        )


class _Sketch:
    """What is kept of any number of values."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.moments = backend, _Moments()
        self.registers: Array | None = None
        """For each group of hashes, the highest."""

    def add(self, values: Array | Strings, weights: Array | None = None) -> None:
        backend, hashes = self._backend, keys.hash_by_value(self._backend, values)
        if self.registers is None:
            self.registers = backend.xp.zeros(1 << _REGISTER_BITS, np.int64)
        groups = (hashes & np.uint64((1 << _REGISTER_BITS) - 1)).astype(np.int32)
        words = (hashes >> np.uint64(_REGISTER_BITS)).view(np.int64)
        backend.kernels.raise_at(self.registers, groups, words, columns.for_kernel(backend, None))
        if not isinstance(values, Strings):
            self.moments = self.moments.merged(_Moments.of(backend, values, weights))

    def take_in(self, registers: Sequence[int], moments: Sequence[Any]) -> None:
        if len(registers):
            theirs = self._backend.to_device(np.array(registers, np.int64))
            self.registers = theirs if self.registers is None else self._backend.xp.maximum(self.registers, theirs)
            self.moments = self.moments.merged(_Moments(*moments))

    @property
    def distinct(self) -> float:
        """The more values a group has, the nearer its highest hash is to the top. Good to about 1%, for many."""
        if self.registers is None:
            return 0
        size, gaps = len(self.registers), 1 - self._backend.to_host(self.registers) / 2.0 ** (64 - _REGISTER_BITS)
        return float(size * (size - 1) / gaps.sum())


class _Describer(Accumulator):
    def __init__(self, workspace: Workspace, counts: Counts) -> None:
        self._backend, self._sample, self._sketch = workspace.backend, Collector(workspace), _Sketch(workspace.backend)
        self._counter: Counter | None = counts.start(workspace)
        self._rows = self._present = 0

    def add(self, inputs: Sequence[Column], positions: Mapping[int, Array]) -> None:
        backend, (column, places) = self._backend, inputs
        valid = columns.row_mask(column)
        sampled = columns.take(
            backend, column, places.array if valid is None else places.array[valid.take(places.array)]
        )
        self._sample.add([Column(_present(backend, sampled))], {})
        self._rows += len(column.values)
        self._present += len(column.values) if column.valid is None else int(backend.xp.count_nonzero(column.valid))
        if self._counter is None:
            self._sketch.add(_present(backend, column))
            return
        self._counter.add([column], {})
        if self._counter.index.size > EXACT_UP_TO:
            self._sketch.add(self._counter.index.values(), self._counter.index.counts())
            self._counter = None

    def memory(self) -> int:
        return self._sample.memory() + (self._counter.memory() if self._counter else 0)

    def spill(self) -> None:
        self._sample.spill()
        if self._counter:
            self._sketch.add(self._counter.index.values(), self._counter.index.counts())
            if self._sketch.distinct > 1.2 * EXACT_UP_TO:
                self._counter = None
            else:
                self._counter.spill()

    def run(self) -> Sequence[Any]:
        """The sketch has all but the counts that are still in memory."""
        registers = [] if self._sketch.registers is None else self._sketch.registers.tolist()
        counted = self._counter and self._counter.run()
        return self._rows, self._present, registers, self._sketch.moments, counted, self._sample.run()


def _present(backend: Backend, column: Column) -> Array | Strings:
    if column.valid is None and not isinstance(column.values, Coded):
        return column.values
    return keys.take(
        backend, column.values, backend.xp.flatnonzero(columns.spelt_out(backend, column.valid, len(column.values)))
    )


@dataclass(frozen=True)
class Description(Statistic[Described]):
    """Its inputs are the column, and the places of the rows to sample."""

    dtype: pa.DataType

    fit_type = Described
    keyed = True

    @property
    def _counts(self) -> Counts:
        return Counts(self.dtype, 0, 0, None)

    def start(self, workspace: Workspace) -> Accumulator:
        return _Describer(workspace, self._counts)

    def finish(self, workspace: Workspace, runs: Sequence[Sequence[Any]], file_stem: str) -> Finished[Described]:
        backend, sketch = workspace.backend, _Sketch(workspace.backend)
        rows, present, all_registers, all_moments, counted, samples = zip(*runs, strict=True)
        described = Described(count=sum(present), missing=sum(rows) - sum(present))
        if not described.count:
            return Finished(described)
        for registers, moments in zip(all_registers, all_moments, strict=True):
            sketch.take_in(registers, moments)
        if all(counted) and (whole := self._on_host(backend, self._counts.ranked(workspace, counted))):
            values, counts = whole
            moments = _Moments() if dtypes.is_text(self.dtype) else _Moments.of(backend, *map(backend.to_device, whole))
            described.distinct = len(counts)
            described.top_percent_share = int(counts[: math.ceil(len(counts) / 100)].sum()) / described.count
        else:
            for run in (CountsRun(*run) for run in counted if run):
                if run.counts is not None:
                    sketch.add(run.values, run.counts)
            (counter := self._counts.start(workspace)).add([x for [x] in collected(workspace, samples)], {})
            values, counts = self._on_host(backend, self._counts.ranked(workspace, [counter.run()]), 2**63) or (
                [],
                np.ones(0),
            )
            described.distinct, described.exact = (
                min(max(round(sketch.distinct), EXACT_UP_TO + 1), described.count),
                False,
            )
            moments = sketch.moments
        return Finished(self._completed(described, values, counts, moments))

    def _on_host(self, backend: Backend, ranked: Iterable[Counted], most: int = 0) -> tuple[Any, Array] | None:
        """None if there are too many. Text is cut short."""
        parts, size = [], 0
        for values, counts in ranked:
            if (size := size + len(counts)) > (most or EXACT_UP_TO):
                return None
            if isinstance(values, Strings):
                lengths = backend.xp.diff(values.offsets)
                if len(lengths) and int(lengths.max()) > _LONGEST_SHOWN:
                    values = keys.spans(
                        backend, values.data, values.offsets[:-1], backend.xp.minimum(lengths, _LONGEST_SHOWN)
                    )
                values = backend.to_arrow(Column(values), pa.large_binary())
            parts.append((values if isinstance(values, pa.Array) else backend.to_host(values), backend.to_host(counts)))
        if not size:
            return None
        join = pa.concat_arrays if dtypes.is_text(self.dtype) else np.concatenate
        return join([values for values, _ in parts]), np.concatenate([counts for _, counts in parts])

    def _completed(self, described: Described, values: Any, counts: Array, moments: _Moments) -> Described:
        scale = 1 if described.exact else described.count / max(int(counts.sum()), 1)

        def shown(i: int) -> Any:
            if not dtypes.is_text(self.dtype):
                return number if math.isfinite(number := values[i].item()) else str(number)
            return values[i].as_py().decode(errors="ignore" if self.dtype == pa.string() else "backslashreplace")

        # In a sample, a value that is there once or twice may be no commoner than any other.
        described.top = [
            (shown(i), round(n * scale)) for i, n in enumerate(counts[:_TOP].tolist()) if described.exact or n > 2
        ]
        places = np.unique(np.linspace(0, len(counts) - 1, min(_EXAMPLES, len(counts))).astype(int))
        described.examples, described.infinite = [shown(i) for i in places.tolist()], moments.infinite
        if not moments.rows:
            return described
        described.min, described.max = moments.min, moments.max
        variance = moments.squares / moments.rows if moments.min < moments.max else 0.0
        skewness = moments.cubes / moments.rows / variance / math.sqrt(variance) if variance else 0.0
        std = math.sqrt(variance * moments.rows / max(moments.rows - 1, 1))
        described.mean, described.std, described.skewness = (
            x if math.isfinite(x) else None for x in (moments.mean, std, skewness)
        )
        if len(values) and (finite := np.isfinite(values)).any():
            order = np.argsort(values := values[finite])
            values, at_most = (
                values[order].astype(np.int8) if values.dtype == bool else values[order],
                np.cumsum(counts[finite][order]),
            )
            ranks = [-(-int(at_most[-1]) * percent // 100) for percent in QUANTILES]
            described.quantiles = dict(zip(QUANTILES, values[np.searchsorted(at_most, ranks)].tolist(), strict=True))
            starts = _bin_starts(moments.min, moments.max, values.dtype.kind != "f")
            below = np.concatenate([[0], at_most])[
                [*np.searchsorted(values, np.array(starts, values.dtype)), len(values)]
            ]
            described.edges, described.histogram = (
                [*starts, moments.max],
                np.rint(np.diff(below) * scale).astype(int).tolist(),
            )
        return described


def _bin_starts(low: Any, high: Any, are_whole: bool) -> list[Any]:
    if are_whole:
        return list(range(low, high + 1, (high - low) // _BINS + 1))
    return [low * (1 - i / _BINS) + high * (i / _BINS) for i in range(_BINS if low < high else 1)]
