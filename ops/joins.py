"""Joins with side tables."""

from typing import Literal, Self

import pyarrow as pa
from pydantic import model_validator

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.casts import cast
from etlcli.expr.functions import aggregates, basic, lists
from etlcli.expr.nodes import Expr, Picked, Probe, Take, Unfitted, apply
from etlcli.fields import Field
from etlcli.ops.base import Context, Example, Feature, Group, Op, SideTable, parameter, picked
from etlcli.ops.keys import as_one_key, fetched, key_columns, position_in, require_comparable
from etlcli.ops.settings import Names, TableName, listed
from etlcli.ops.summary import Summary, with_keys
from etlcli.ops.windows import time_values
from etlcli.stats.table import Listing, Table

__all__ = ["JoinExternal"]


class JoinExternal(Op):
    """Add a side table's columns to the selected ones, by key. Rows keep their order, and types stay as they are.

    A missing key matches nothing. The fit stores what it needs of the table, and `--table` supplies a newer one.
    """

    df_ext: TableName = parameter("The table's name. In Python it may be a frame or a path.")
    on: Names = parameter("The keys.")
    how: Literal["left", "inner"] = parameter("A row without a match gets missing values, or is dropped.", "left")
    on_ext: Names | None = parameter("The keys' names in the table, if they differ.", None)
    columns_ext: Names | None = parameter("The table's columns to add; all by default.", None)
    drop_duplicates_ext: bool | None = parameter(
        "First drop the table's rows that repeat another in every column.", None
    )
    duplicates: Literal["error", "first", "last", "all"] = parameter(
        "If a key is in the table twice: stop, take one of its rows, or repeat the row for each.", "error"
    )
    asof: str | None = parameter(
        "A column of times or numbers: take the key's latest row that is not after it. Of equal times, the last.", None
    )
    asof_ext: str | None = parameter("That column's name in the table, if it differs.", None)
    asof_strict: bool = parameter("Take only rows of strictly earlier times.", False)

    example = Example(
        "df_ext: t, on: k",
        {"k": [2, 1, 9]},
        {"k": [2, 1, 9], "v": ["q", "p", None]},
        "",
        {"k": [1, 2], "v": ["p", "q"]},
    )

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if self.on_ext is not None and len(listed(self.on_ext)) != len(listed(self.on)):
            raise ValueError("needs as many on_ext as on")
        if self.asof is None and (self.asof_ext or self.asof_strict):
            raise ValueError("has asof_ext or asof_strict, but no asof")
        if self.asof and self.duplicates != "error":
            raise ValueError("has asof, which picks among a key's rows, so it excludes duplicates")
        return self

    @property
    def tables(self) -> list[str]:
        return [self.df_ext]

    @property
    def drops_rows(self) -> bool:
        return self.how == "inner"

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        table, own = context.table(self.df_ext), key_columns([context.column(name) for name in listed(self.on)])
        theirs = key_columns([table.column(name) for name in listed(self.on_ext or self.on)])
        for (field, _), (other, _) in zip(own, theirs, strict=True):
            if field.vocabulary:
                raise EtlError(f'would match the ids of "{field.name}" with the table\'s keys; join before Categorify')
            require_comparable(field, other, f'in the table "{table.name}"')
        repeated = {*listed(self.on), *listed(self.asof)} & {
            *listed(self.on_ext or self.on),
            *listed(self.asof_ext or self.asof),
        }
        names = listed(self.columns_ext) or [name for name in table.columns if name != self.asof_ext]
        added = [table.column(name) for name in names if name not in repeated]
        for field, _ in added:
            field.require_computable()
        key = as_one_key(own).expr
        if self.drop_duplicates_ext:
            table = self._distinct(table, [*theirs, *added], context)
            theirs, added = ([table.column(field.name) for field, _ in some] for some in (theirs, added))
        if self.asof or self.duplicates == "all":
            stored, position, groups = self._by_row(table, theirs, added, key, groups, context)
        else:
            position = position_in(stored := self._by_key(table, theirs, added, context), key)
        if self.how == "inner":
            groups = picked(groups, context, rows := Picked(context.rows, apply(basic.true_rows, position >= 0)))
            position = Take(position, rows)
        return groups + [[Feature(field, fetched(stored, position, field.name))] for field, _ in added]

    def _distinct(self, table: SideTable, used: list[Feature], context: Context) -> SideTable:
        names = dict.fromkeys([*(field.name for field, _ in used), *listed(self.asof_ext or self.asof)])
        summary = Summary(
            context, f"{table.name} without repeats", table.rows, key_columns(list(map(table.column, names))), True
        )
        return SideTable(table.name, summary.rows, dict(zip(names, summary.keys, strict=True)))

    def _by_key(self, table: SideTable, keys: Group, added: list[Feature], context: Context) -> Table | Unfitted:
        rows, there = with_keys(table.rows, keys)
        summary = Summary(context, table.name, rows, list(map(there, keys)), whole_groups=self.duplicates == "error")
        if self.duplicates == "error":
            field, key = summary.keys[0]
            problem = (
                f"finds {'the key' if len(keys) == 1 else 'a key that starts with'} {{value}} more than once "
                f'in the table "{table.name}"; set duplicates to first, last or all'
            )
            summary.keys[0] = Feature(field, self.checks.require(key, summary.size() <= 1, key, problem))
        which: Literal["first", "last"] = "last" if self.duplicates == "last" else "first"
        columns = {x.field.name: summary.aggregate(which, there(x), x.field.name, self.checks) for x in added}
        return summary.stored(columns, "table")

    def _by_row(
        self, table: SideTable, keys: Group, added: list[Feature], key: Expr, groups: list[Group], context: Context
    ) -> tuple[Table | Unfitted, Expr, list[Group]]:
        """The table is stored as it is, with a second one that lists each key's rows."""
        number = Feature(Field("row", pa.int64()), table.rows)
        listing = Listing(pa.int64(), {field.name: field.type for field, _ in added})
        stored = context.learn(f"{table.name} rows", listing, [number, *added], "table")
        if self.asof is None:
            rows, there = with_keys(table.rows, keys)
            summary = Summary(context, table.name, rows, list(map(there, keys)), whole_groups=True)
            index = summary.stored({"rows": summary.aggregate("list", there(number), "rows", self.checks)}, "table")
            matches = apply(lists.or_one, fetched(index, position_in(index, key), "rows"), -1)
            copies = 2 if isinstance(index, Unfitted) else max(index.bytes_of("rows") // 8 // max(index.size, 1), 2)
            groups = picked(groups, context, repeats := Picked(context.rows, apply(lists.owners, matches), copies))
            row = apply(basic.elements, matches, rows=repeats)
        else:
            own, theirs = self._times(context.column(self.asof), table.column(self.asof_ext or self.asof))
            rows, there = with_keys(table.rows, [*keys, theirs])
            summary = Summary(context, table.name, rows, list(map(there, keys)), True, [there(theirs).expr])
            columns = {"times": theirs, "rows": number}
            index = summary.stored(
                {name: summary.aggregate("list", there(x), name, self.checks) for name, x in columns.items()}, "table"
            )
            row = Probe(position_in(index, key), index, tuple(columns), aggregates.latest_at, (own, self.asof_strict))
        # Without duplicates the rows' numbers have gaps, and are no longer their places.
        return stored, position_in(stored, row) if self.drop_duplicates_ext else row, groups

    def _times(self, own: Feature, theirs: Feature) -> tuple[Expr, Feature]:
        """Both in one type, which follows the table's: what it stored must stay comparable with any later input."""
        types = [x.field.type for x in (own, theirs) if not pa.types.is_null(x.field.type)]
        if len(set(map(dtypes.is_time, types))) > 1:
            raise EtlError(
                f"cannot compare times: {own.field.described()}, but in the table {theirs.field.described()}"
            )
        if any(map(dtypes.is_time, types)):
            common = pa.timestamp("ns" if getattr(theirs.field.type, "unit", "") == "ns" else "us")
            values = [cast(x.value, common, self.checks).expr for x in (own, theirs)]
            return values[0], Feature(Field("time", pa.int64()), values[1])
        a, b = time_values(own, self.checks), time_values(theirs, self.checks)
        return a.expr, Feature(Field("time", b.type), b.expr)
