"""Aggregates by key, over the whole input: no shuffle comes first."""

from dataclasses import replace
from typing import Annotated, Literal

import pydantic

from etlcli.errors import EtlError
from etlcli.expr.analysis import origins
from etlcli.expr.nodes import Expr
from etlcli.fields import Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, features_in, parameter
from etlcli.ops.keys import as_one_key, fetched, key_columns, position_in
from etlcli.ops.settings import Names, listed
from etlcli.ops.summary import NEED_WHOLE_GROUPS, Aggregate, Summary, with_keys

__all__ = ["Groupby", "JoinGroupby"]

_Aggregates = Aggregate | Annotated[list[Aggregate], pydantic.Field(min_length=1)]
_Stat = Literal["count", "sum", "mean", "std", "var", "min", "max"]


class Groupby(Op):
    """One row for each key, in order of first appearance: the keys, and then the columns `<column>_<aggregate>`.

    Rows with a missing key are left out, and the run says how many. `list`, `first` and `last` keep missing values, and
    the others skip them. Counts are int32, sums int64 or float64, and `mean`, `median`, `std` and `var` float64; the
    last two divide by n - 1.
    """

    groupby_cols: Names = parameter("The keys.")
    sort_cols: Names | None = parameter(
        "The order of `list`, `first` and `last`. Missing values come last, and ties keep the order of the input.", None
    )
    aggs: _Aggregates | dict[str, _Aggregates] = parameter(
        "For every selected column but the keys, or by column.", "list"
    )
    name_sep: str = parameter("Between a column's name and the aggregate's.", "_")
    ascending: bool = parameter("Of the order.", True)

    example = Example(
        "groupby_cols: user, sort_cols: time, aggs: {item: [list, last, count]}",
        {"user": ["u", "v", "u"], "time": [3, 1, 1], "item": ["c", "x", "a"]},
        {"user": ["u", "v"], "item_list": [["a", "c"], ["x"]], "item_last": ["c", "x"], "item_count": [2, 1]},
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        names = listed(self.groupby_cols)
        keys, order = (key_columns([context.column(x) for x in some]) for some in (names, listed(self.sort_cols)))
        aggs = self.aggs
        if not isinstance(aggs, dict):
            aggs = {field.name: aggs for field, _ in features_in(groups) if field.name not in names}
        wanted = [(context.column(name), kind) for name, kinds in aggs.items() for kind in listed(kinds)]
        note = f"{context.subject} left out {{count}} rows in which {' or '.join(names)} is missing."
        rows, there = with_keys(context.rows, keys, note)
        whole = any(kind in NEED_WHOLE_GROUPS for _, kind in wanted)
        summary = Summary(
            context, "", rows, list(map(there, keys)), whole, [there(x).expr for x in order], not self.ascending
        )
        context.move_to(summary.rows)
        return [[Feature(replace(field, nullable=False), x)] for field, x in summary.keys] + [
            [summary.aggregate(kind, there(x), f"{x.field.name}{self.name_sep}{kind}", self.checks)]
            for x, kind in wanted
        ]


class JoinGroupby(Op):
    """For each column or group, its key's statistics in the fit: `<keys>_count` and `<keys>_<column>_<statistic>`.

    It emits only those. Missing is a key as any other, and a key that the fit never saw gets missing values. A
    statistic of a target would leak each row's own label, so that is refused: use TargetEncoding.
    """

    cont_cols: Names | None = parameter("The columns to take statistics of. `count` needs none.", None)
    stats: _Stat | Annotated[list[_Stat], pydantic.Field(min_length=1)] = parameter("As in Groupby.", ["count"])
    name_sep: str = parameter("Joins the parts of the names.", "_")

    example = Example(
        "cont_cols: price, stats: [count, mean]",
        {"k": ["a", "a", "b"], "price": [4.0, None, 1.0]},
        {"k_count": [2, 2, 1], "k_price_mean": [4.0, 4.0, 1.0]},
        "[k]",
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        columns, stats = list(map(context.column, listed(self.cont_cols))), listed(self.stats)
        if not columns and stats != ["count"]:
            raise EtlError("needs cont_cols for every statistic but count")
        context.guard(lambda outputs, targets: _refuse_targets(columns if stats != ["count"] else [], origins(targets)))
        return [[feature] for group in groups for feature in self._joined(key_columns(group), columns, context)]

    def _joined(self, keys: Group, columns: list[Feature], context: Context) -> list[Feature]:
        prefix, stats = self.name_sep.join(field.name for field, _ in keys), listed(self.stats)
        summary, results = Summary(context, prefix, context.rows, keys, whole_groups=False), []
        if "count" in stats:
            results.append(summary.counted(keys[0].field, f"{prefix}{self.name_sep}count", summary.size(), self.checks))
        for column in columns:
            for stat in (stat for stat in stats if stat != "count"):
                name = self.name_sep.join([prefix, column.field.name, stat])
                results.append(summary.aggregate(stat, column, name, self.checks))
        table = summary.stored({result.field.name: result for result in results})
        position = position_in(table, as_one_key(keys).expr)
        return [Feature(replace(field, nullable=True), fetched(table, position, field.name)) for field, _ in results]


def _refuse_targets(columns: list[Feature], of_targets: set[Expr]) -> None:
    for field, x in columns:
        if Tag.TARGET in field.tags or origins([x]) & of_targets:
            raise EtlError(
                f'would leak the target "{field.name}", as a row\'s statistic holds its own label; use TargetEncoding'
            )
