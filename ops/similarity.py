"""The similarity of two ids, by their sparse features."""

from typing import Literal

import numpy as np
import pyarrow as pa

from etlcli.errors import EtlError
from etlcli.expr.functions import aggregates, basic, lists
from etlcli.expr.nodes import Coalesce, Constant, Expr, Probe, Unfitted, apply, call
from etlcli.expr.values import Checks, is_present
from etlcli.fields import Field, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, SideTable, parameter, pending
from etlcli.ops.keys import fetched, key_columns, position_in, require_comparable
from etlcli.ops.settings import TableName
from etlcli.ops.summary import Summary, with_keys
from etlcli.stats.counts import Counts
from etlcli.stats.table import Table
from etlcli.stats.vocabulary import Vocabulary

__all__ = ["ColumnSimilarity"]


class ColumnSimilarity(Op):
    """For each pair of id columns, the similarity of the two ids' features, as the float64 column `a_b_sim`.

    A table has a row for each feature of an id. Its first column is the id, its second the feature, and its third, if
    it has one, the weight. In Python it may be a SciPy sparse matrix. An id without features has similarity 0, and a
    missing id a missing one.
    """

    left_features: TableName = parameter("The table for the first id.")
    right_features: TableName | None = parameter("The table for the second, if it differs.", None)
    metric: Literal["tfidf", "cosine", "inner"] = parameter(
        "`inner` is the dot product, and `cosine` that of unit vectors. `tfidf` is the cosine after weighting each "
        "feature by ln(ids in its table / ids that have it).",
        "tfidf",
    )

    example = Example(
        "left_features: t, metric: cosine",
        {"a": [1, 1, 9], "b": [1, 2, 1]},
        {"a_b_sim": [1.0, 0.7071, 0.0]},
        "[[a, b]]",
        {"id": [1, 1, 2], "word": ["p", "q", "q"]},
    )

    @property
    def tables(self) -> list[str]:
        return [self.left_features, self.right_features or self.left_features]

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        tables = list(map(context.table, self.tables))
        left = _Entries(tables[0], "left", context)
        sides = [left, left if self.right_features is None else _Entries(tables[1], "right", context)]
        require_comparable(left.feature.field, sides[1].feature.field, f'in the table "{tables[1].name}"')
        vectors = {side: side.vectors(self.metric, left.frequencies, context) for side in dict.fromkeys(sides)}
        first, second, parts = vectors[sides[0]], vectors[sides[1]], ("features", "weights")
        results = []
        for pair in [[group[0] for group in groups]] if all(len(group) == 1 for group in groups) else groups:
            if len(pair) != 2:
                raise EtlError(f"takes pairs of columns, as [[a, b]], not {[field.name for field, _ in pair]}")
            (a, x), (b, y) = key_columns(pair)
            for field, side, table in zip((a, b), sides, tables, strict=True):
                require_comparable(field, side.id.field, f'in the table "{table.name}"')
            position = position_in(first, x)
            own = tuple(fetched(first, position, part) for part in parts)
            similarity = Probe(position_in(second, y), second, parts, lists.similarity, own)
            field = Field(f"{a.name}_{b.name}_sim", pa.float64(), tags=(Tag.CONTINUOUS,))
            results.append([Feature(field, apply(basic.keep_where, similarity, is_present(x) & is_present(y)))])
        return results


class _Entries:
    """A table with one row for each id and feature. Repeated ones add up, as in a sparse matrix."""

    def __init__(self, table: SideTable, name: str, context: Context) -> None:
        if len(table.columns) not in (2, 3):
            raise EtlError(
                f'needs an id, a feature and perhaps a weight, but "{table.name}" has {len(table.columns)} columns'
            )
        own_id, feature, *weights = key_columns(list(table.columns.values()))
        weight = weights[0] if weights else Feature(Field("", pa.float64()), Constant(1.0, np.dtype(float), table.rows))
        weight = Feature(weight.field.require_numeric().with_element(pa.float64()), weight.expr.cast("float64"))
        rows, there = with_keys(table.rows, [own_id, feature])
        summary = Summary(context, f"{name} entries", rows, [there(own_id), there(feature)], whole_groups=False)
        self._name, self._rows, (self.id, self.feature) = name, summary.rows, summary.keys
        self._weight = summary.aggregate("sum", there(weight), "", Checks(context.subject)).expr
        self._ids = context.learn(f"{name} ids", Counts(own_id.field.type, 0, 0, None), [own_id], "table")
        self.frequencies = context.learn(
            f"{name} features", Counts(feature.field.type, 0, 0, None), [self.feature], "table"
        )

    def vectors(self, metric: str, numbering: Vocabulary | Unfitted, context: Context) -> Table | Unfitted:
        """Features are numbered as in the left table. One that it lacks gets -1, which matches nothing there."""
        weight, feature = self._weight, self.feature.expr
        if waiting := pending([self._ids, self.frequencies], [weight, feature]):
            weight = waiting
        elif metric == "tfidf":
            having = fetched(self.frequencies, position_in(self.frequencies, feature), "count")
            weight = weight * call("log", call("divide", float(getattr(self._ids, "size", 0)), having))
        number = position_in(numbering, feature)
        summary = Summary(context, self._name, self._rows, [self.id], True, [number])
        weights: Expr = summary.whole("weights", aggregates.as_list, weight)
        if metric != "inner":
            norm = call("sqrt", summary.whole("squares", aggregates.total, weight * weight, ""))
            weights = Coalesce(
                weights / apply(basic.for_elements, apply(basic.keep_where, norm, ~(norm <= 0)), weights), 0.0
            )
        columns = {
            "features": Feature(Field("", pa.list_(pa.int32())), summary.whole("features", aggregates.as_list, number)),
            "weights": Feature(Field("", pa.list_(pa.float64())), weights),
        }
        return summary.stored(columns, "table")
