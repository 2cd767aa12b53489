"""Splits rows into train, valid and test, before any fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from functools import partial, reduce
from itertools import accumulate
from operator import add, and_
from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.engine.dividing import write_divided
from etlcli.engine.engine import Engine
from etlcli.engine.fit import fit_pass
from etlcli.engine.folding import Request
from etlcli.engine.passes import Passes
from etlcli.engine.settings import Settings
from etlcli.errors import EtlError, suggestion
from etlcli.expr import times
from etlcli.expr.casts import cast
from etlcli.expr.functions import aggregates, basic, conversions, splits
from etlcli.expr.nodes import Across, Expr, Grouping, Input, Lookup, Picked, Rows, SourceRows, Take, apply, call
from etlcli.expr.values import Checks, Value, is_present
from etlcli.fields import Field
from etlcli.io import inputs
from etlcli.io.folders import Destination, Draft, build_folder
from etlcli.io.options import InputOptions
from etlcli.ops.base import Feature
from etlcli.selectors import plain_names
from etlcli.stats import core
from etlcli.stats.base import Statistic
from etlcli.stats.counts import Counts
from etlcli.stats.extremes import Extremes
from etlcli.stats.quantiles import Cuts
from etlcli.store import files
from etlcli.tools.reading import engine_over, settled

PARTS = ("train", "valid", "test")


@dataclass(frozen=True)
class Split:
    """Exactly one of the first three is given. With one cut, the parts are train and test."""

    fraction: Sequence[str] = ()
    at: Sequence[str] = ()
    last: Sequence[int] = ()
    by: Sequence[str] = ()
    order: str | None = None
    keep_together: str | None = None
    min_count: Mapping[str, int] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.fraction, self.at, self.last))) != 1:
            raise EtlError("give one of --fraction, --at and --last")
        if self.at and (self.order is None or self.by or len(self.at) > 2):
            raise EtlError("--at takes one or two times, needs --order for their column, and excludes --by")
        if self.last and (not self.by or len(self.last) > 2 or not any(self.last)):
            raise EtlError("--last takes N for both valid and test, or N,M, and needs --by for whose rows to count")
        if self.fraction and (len(self.shares) not in (2, 3) or sum(self.shares) != 1 or min(self.shares) < 0):
            raise EtlError("--fraction takes the shares of train, valid and test, which add up to 1: 0.8,0.1,0.1")

    @property
    def shares(self) -> list[Fraction]:
        try:
            return [Fraction(float(x) if "/" not in x else x).limit_denominator(10**6) for x in self.fraction]
        except (ValueError, OverflowError, ZeroDivisionError):
            return []

    @property
    def sizes(self) -> list[Any]:
        """Of each part; None where only the rows can tell."""
        return self.shares or ([None, self.last[0], self.last[-1]] if self.last else [None] * (len(self.at) + 1))

    @property
    def keys(self) -> list[str]:
        return [*self.by, *filter(None, [self.keep_together]), *self.min_count]


def split(
    paths: Sequence[str], options: InputOptions, how: Split, output: Destination, settings: Settings
) -> dict[str, int]:
    """Returns the rows of each part."""
    return settled(options, partial(_split, paths, how, output, settings))


def _split(
    paths: Sequence[str], how: Split, output: Destination, settings: Settings, options: InputOptions
) -> dict[str, int]:
    named, counts = [*how.keys, *filter(None, [how.order])], dict[str, int]()
    with settings.runner() as runner:
        source = inputs.Input(paths, options, [*named, *plain_names(options.types)])
        for name in (name for name in named if name not in source.names):
            raise EtlError(f'{source.paths[0]}: has no column "{name}"; {suggestion(name, source.names)}')

        def build(draft: Draft) -> None:
            runner.require_shared([files.absolute(source.paths[0])], [draft.folder, draft.spill])
            # What it learns is in the spill folder, so the record of that must be too.
            learning = replace(draft, journal=draft.spill_journal)
            fields, engine = engine_over(source, source.names, how.keys, settings, runner, learning)
            counts.update(_Splitter(engine, fields, how).written(draft))

        job = {"split": asdict(how), "input settings": options.model_dump(), "input": source.fingerprint()}
        build_folder(output, job, build, settings.progress, source.paths, settings.spill_dir, not runner.is_local)
    return counts


class _Splitter:
    def __init__(self, engine: Engine, fields: Mapping[str, Field], how: Split) -> None:
        self._engine, self._passes, self._fields, self._how = engine, Passes(engine), fields, how
        self._note = engine.settings.progress.note
        self._rows: Rows = SourceRows()
        self._inputs = {name: Input(name) for name in fields}
        self._columns: dict[str, Expr] = dict(self._inputs)
        self._needed: list[Expr] = []
        for name in [*how.keys, *filter(None, [how.order])]:
            try:
                fields[name].require_single()
            except EtlError as error:
                raise EtlError(f"split {error}") from None

    def written(self, draft: Draft) -> dict[str, int]:
        self._keep_frequent()
        part, sizes, outputs = self._parts(), self._how.sizes, {}
        names = PARTS if len(sizes) == len(PARTS) else (PARTS[0], PARTS[-1])
        for number, name in enumerate(names):
            if sizes[number] != 0:
                rows = Picked(self._rows, apply(basic.true_rows, call("equal", part, number)))
                outputs[name] = [Feature(self._fields[column], Take(x, rows)) for column, x in self._columns.items()]
        self._engine.draft = draft
        counts = write_divided(self._passes, outputs)
        if dropped := self._engine.dataset.rows - sum(counts.values()):
            self._note(f"--min-count left out {dropped:,} of {self._engine.dataset.rows:,} rows.")
        return counts

    def _learnt(self, name: str, statistics: Sequence[tuple[Statistic[Any], list[Expr]]]) -> list[Any]:
        stem = name.replace(" ", "-")
        requests = {
            f"{name} {i}": Request(statistic, tuple(x), (False,) * len(x), "split", f"{stem}-{i}")
            for i, (statistic, x) in enumerate(statistics)
        }
        self._passes.expect([*self._needed, *(x for _, each in statistics for x in each)], {}, 0)
        return list(fit_pass(self._passes, name, requests, keep=False)[0].values())

    def _keep_frequent(self) -> None:
        """Dropping a user's rows can leave an item too few. Each round is a pass, until memory holds what is left."""
        limits, engine, number = self._how.min_count, self._engine, 0
        while limits:
            counts = [
                (Counts(self._fields[name].type, 1, least, None), [self._columns[name]])
                for name, least in limits.items()
            ]
            vocabularies = self._learnt(f"count {(number := number + 1)}", counts)
            if not any(vocabulary.rare_count for vocabulary in vocabularies):
                return
            positions = [Lookup(self._inputs[name], x, -1, 0) for name, x in zip(limits, vocabularies, strict=True)]
            self._keep([x >= 0 for x in positions])
            left = min(x.counted - x.rare_count for x in vocabularies)
            if number > 1 and 0 < left * len(limits) * core.BYTES_PER_VALUE < min(engine.budget.most_bytes, 2**31):
                assert isinstance(self._rows, Picked)
                [found] = self._learnt(
                    "core", [(core.Core(tuple(limits.values())), [Take(x, self._rows) for x in positions])]
                )
                self._keep([apply(splits.is_flagged, *each) for each in zip(positions, found.flags(), strict=True)])
                return

    def _keep(self, conditions: Sequence[Expr]) -> None:
        self._rows = rows = Picked(SourceRows(), apply(basic.true_rows, reduce(and_, conditions)))
        self._columns = {name: Take(x, rows) for name, x in self._inputs.items()}

    def _parts(self) -> Expr:
        """Each row's, as a number. Rows that must stay together take the order and the place of their last one."""
        how, place, by = self._how, self._rows, [self._columns[name] for name in self._how.by]
        order, unit = self._order(), place.cast("int64")
        if how.keep_together:
            key = self._columns[how.keep_together]
            groups = Grouping(self._rows, (key,), "together", "--keep-together", alone=~is_present(key))
            unit = Across(groups, "unit", splits.for_each_row, (aggregates.extreme, unit, True))
            by = [Across(groups, f"by {i}", splits.for_each_row, (aggregates.any_value, x)) for i, x in enumerate(by)]
            if order:
                order = order._replace(
                    expr=Across(groups, "order", splits.for_each_row, (aggregates.extreme, order.expr, True))
                )
        if order is None:
            drawn = apply(basic.mixed, unit, how.seed).cast("int64")
            order = Value(pa.int64(), unit if how.last else drawn)
        self._needed = [order.expr, unit]
        if by:
            keyless = ~reduce(and_, map(is_present, by))
            keys = Grouping(self._rows, tuple(by), "by", "--by", order=(order.expr, unit), alone=keyless)
            return Across(keys, "part", splits.part_in_group, (unit, list(accumulate(how.sizes[:0:-1]))))
        later = [order.expr >= cut for cut in self._times(order)] if how.at else self._beyond_shares(order, unit)
        return reduce(add, (x.cast("int8") for x in later))

    def _order(self) -> Value | None:
        if (name := self._how.order) is None:
            return None
        value, checks = Value(self._fields[name].type, self._columns[name]), Checks(f'--order "{name}"')
        if dtypes.is_text(value.type):  # Its bytes would put 10 before 9.
            value = cast(value, pa.timestamp("us"), checks)
        present = is_present(value.expr)
        x = checks.require(value.expr, present, value.expr, "is missing, so the row belongs to no part")
        return Value(value.type, x.cast(_widest(value.type)))

    def _times(self, order: Value) -> list[int | float]:
        cuts = [self._time(text, order) for text in self._how.at]
        if cuts != sorted(set(cuts)):
            raise EtlError("--at takes the start of valid, and then the later start of test")
        return cuts

    def _time(self, text: str, order: Value) -> int | float:
        """In the column's own numbers."""
        is_number = not dtypes.is_time(order.type)
        for dtype in [pa.int64(), pa.float64()] * is_number:
            if (number := conversions.constant(text, dtype)) is not None:
                return number
        if (micros := conversions.constant(text, pa.timestamp("us"))) is None:
            raise EtlError(
                f'--at takes a time such as 2024-01-31 or 2024-01-31T12:00{", or a number" * is_number}, not "{text}"'
            )
        dtype = order.type
        if is_number:
            [ends] = self._learnt("range", [(Extremes(), [order.expr])])
            if (unit := None if ends.min is None else times.epoch_unit(ends.min, ends.max)) is None:
                raise EtlError(f'the numbers in "{self._how.order}" are no times since 1970, so --at needs a number')
            self._note(f'Took "{self._how.order}" for {unit} since 1970, to compare it with {text}.')
            dtype = pa.timestamp(unit)
        ticks = Fraction(micros * times.ticks_per_day(dtype), times.DAY * 10**6)
        return float(ticks) if pa.types.is_floating(order.type) else math.ceil(ticks)

    def _beyond_shares(self, order: Value, unit: Expr) -> list[Expr]:
        """For each cut, whether a row is past it. Where rows tie at a cut, a second pass finds it among them."""
        x, dtype = order.expr, _widest(order.type)
        [found] = self._learnt("cut", [(Cuts(dtype, tuple(accumulate(self._how.shares[:-1]))), [x])])
        later = []
        for i, cut in enumerate(found.cuts):
            if cut is None or not cut.ties_before:
                later.append(x >= cut.value if cut else ~is_present(x))
                continue
            among_ties = Cuts(_widest(pa.int64()), (Fraction(cut.ties_before, cut.ties),))
            [places] = self._learnt(
                f"ties {i + 1}", [(among_ties, [apply(basic.keep_where, unit, call("equal", x, cut.value))])]
            )
            later.append(call("greater", x, cut.value) | (call("equal", x, cut.value) & (unit >= places.cuts[0].value)))
        return later


def _widest(dtype: pa.DataType) -> np.dtype:
    return np.dtype("float64" if pa.types.is_floating(dtype) else "uint64" if dtype == pa.uint64() else "int64")
