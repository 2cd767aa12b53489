"""Describes each column of an input, in one pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.engine.fit import fit_pass
from etlcli.engine.folding import Request
from etlcli.engine.passes import Passes
from etlcli.engine.settings import Settings
from etlcli.expr.functions import lists
from etlcli.expr.nodes import Expr, Input, SourceRows, apply
from etlcli.fields import Field
from etlcli.io import inputs
from etlcli.io.options import InputOptions
from etlcli.selectors import plain_names, select
from etlcli.stats.description import Described, Description
from etlcli.stats.sample import sampled_places
from etlcli.tools.reading import engine_over, scratch, settled

_SAMPLE_ROWS, _SAMPLE_BYTES = 1 << 17, 1 << 25


@dataclass(frozen=True)
class InspectedColumn:
    field: Field
    values: Described | None  # None for a type that no op takes
    lengths: Described | None  # of lists
    declared: str | None  # the type to declare, so that a workflow reads it like this
    is_from_text: bool

    def as_data(self, rows: int) -> dict[str, Any]:
        data: dict[str, Any] = {"name": self.field.name, "type": dtypes.name_of(self.field.type)}
        if self.values is None:
            return data
        missing = (self.lengths or self.values).missing
        data |= {"missing": missing, "missing_share": missing / rows if rows else 0.0}
        data |= _as_data(self.values, self.field.element)
        if self.lengths:
            data |= {"missing_elements": self.values.missing, "lengths": _as_data(self.lengths, pa.int64())}
        return data


@dataclass(frozen=True)
class Inspection:
    rows: int
    columns: list[InspectedColumn]
    options: InputOptions  # with what the files turned out to need
    delimiters: set[str]

    def as_data(self) -> dict[str, Any]:
        return {"rows": self.rows, "columns": [column.as_data(self.rows) for column in self.columns]}


def inspect(paths: Sequence[str], options: InputOptions, selectors: Sequence[str], settings: Settings) -> Inspection:
    return settled(options, partial(_inspect, paths, selectors, settings))


def _inspect(paths: Sequence[str], selectors: Sequence[str], settings: Settings, options: InputOptions) -> Inspection:
    with settings.runner() as runner:
        source = inputs.Input(paths, options, plain_names([*options.types, *selectors]))
        untagged = dict.fromkeys(source.names, ())
        chosen = list(dict.fromkeys(name for x in selectors for name in select(x, untagged))) or source.names
        # A column that only some files have is missing in the others, which is worth seeing.
        source.let_lack((), chosen)
        for field in (field for field in source.fields() if pa.types.is_decimal(field.element)):
            source.declared[field.name] = "float64" if field.element.scale else "int64"
        readable = {field.name for field in source.fields() if dtypes.is_computable(field.type)}
        names = [name for name in chosen if name in readable]
        with scratch(settings, runner, source) as draft:
            fields, engine = engine_over(source, names, (), settings, runner, draft)
            requests, rows, places = {}, engine.dataset.rows, dict[int, Expr]()
            for name in names:
                # A power of two, so that the sample seldom depends on the rows that the width was measured on.
                count = min(1 << int(math.log2(max(_SAMPLE_BYTES // engine.row_bytes([name]), 16))), _SAMPLE_ROWS)
                sampled = places.setdefault(count, apply(sampled_places, SourceRows(), rows, count))
                requests[f"values {name}"] = _request(name, fields[name].element, x := Input(name), sampled)
                if fields[name].is_list:
                    requests[f"lengths {name}"] = _request(name, pa.int64(), apply(lists.length, x), sampled)
            fits: dict[str, Any] = fit_pass(Passes(engine), "inspect", requests, keep=False)[0]
    seen = source.raw.seen if source.raw else {}
    columns = [
        InspectedColumn(
            fields[name],
            fits.get(f"values {name}"),
            fits.get(f"lengths {name}"),
            source.declared.get(name)
            or (seen[name].type_name if name in seen and ":" in seen[name].type_name else None),
            name in seen,
        )
        for name in chosen
    ]
    delimiters = {getattr(file, "delimiter", "") for file in source.raw.files.values()} if source.raw else set()
    return Inspection(rows, columns, options, delimiters - {""})


def _request(name: str, dtype: pa.DataType, x: Expr, sampled: Expr) -> Request:
    return Request(Description(dtype), (x, sampled), (False, False), f'the column "{name}"', "")


def _as_data(described: Described, dtype: pa.DataType) -> dict[str, Any]:
    def shown(value: Any) -> Any:
        if value is None or not dtypes.is_time(dtype):
            return bool(value) if pa.types.is_boolean(dtype) else value
        moment = np.datetime64(int(value), getattr(dtype, "unit", "D"))
        whole = moment.astype("datetime64[s]") if pa.types.is_timestamp(dtype) else moment
        return str(whole if whole == moment else moment)

    data = {
        "count": described.count,
        "distinct": described.distinct,
        "exact": described.exact,
        "top": [{"value": shown(value), "count": count} for value, count in described.top],
        "top_share": sum(count for _, count in described.top) / max(described.count, 1),
        "top_percent_share": described.top_percent_share,
    }
    if described.min is None or pa.types.is_boolean(dtype):
        return data
    moments = {} if dtypes.is_time(dtype) else described.model_dump(include={"mean", "std", "skewness", "infinite"})
    return data | {
        "min": shown(described.min),
        "max": shown(described.max),
        **moments,
        "quantiles": {f"{percent / 100:g}": shown(value) for percent, value in described.quantiles.items()},
        "histogram": {"edges": list(map(shown, described.edges)), "counts": described.histogram},
    }
