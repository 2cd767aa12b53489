"""Ops that take a SQL expression."""

from dataclasses import replace

import pyarrow as pa
from pydantic import AliasChoices

from etlcli.errors import EtlError
from etlcli.expr.casts import cast
from etlcli.expr.functions import basic, python
from etlcli.expr.nodes import Picked, apply
from etlcli.expr.values import Value
from etlcli.fields import Field, Lengths, Tag
from etlcli.ops.base import Context, Example, Feature, Group, Op, each, features_in, parameter, picked
from etlcli.ops.settings import PythonFunction

__all__ = ["Compute", "Filter"]

_EACH = "{col}"


class Compute(Op):
    """Compute a column by a [SQL expression](sql.md).

    With a `name` it emits that one column. Without, it rewrites each selected column, which `{col}` stands for.
    """

    expr: str = parameter("The expression.")
    name: str | None = parameter(
        "The new column. If this holds `{col}` too, there is one for each selected column.", None
    )

    example = Example(
        'name: ratio, expr: "clicks / views"', {"clicks": [1, 3], "views": [4, None]}, {"ratio": [0.25, None]}
    )

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        from etlcli.expr.sql.parse import quoted

        def computed(field: Field) -> Feature:
            dtype, x, *_ = _compiled(self, self.expr.replace(_EACH, quoted(field.name)), context)
            name = (self.name or _EACH).replace(_EACH, field.name)
            rewritten = replace(field.with_element(dtype).untagged(Tag.LIST), lengths=Lengths(), nullable=True)
            return Feature(replace(rewritten, name=name, type=dtype), x)

        is_for_each = _EACH in self.expr and (self.name is None or _EACH in self.name)
        if not is_for_each and len(selected := features_in(groups)) > 1:
            if _EACH in self.expr:
                raise EtlError(f'would give {len(selected)} columns the name "{self.name}"; put {_EACH} in it')
            if self.name is None:
                raise EtlError(f"needs a name, or {_EACH} in its expression")
        if self.name is None or _EACH in self.expr:
            return each(groups, lambda field, x: computed(field))
        return [[computed(Field(self.name, pa.null()))]]


class Filter(Op):
    """Keep the rows for which a [SQL condition](sql.md) is true."""

    where: str | PythonFunction = parameter(
        "The condition. In Python it may be a function from a frame of the selected columns to a mask or to its rows.",
        validation_alias=AliasChoices("where", "f"),
    )

    example = Example(
        "where: \"kind = 'buy'\"", {"kind": ["view", "buy", None], "x": [1, 2, 3]}, {"kind": ["buy"], "x": [2]}
    )

    @property
    def drops_rows(self) -> bool:
        return True

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        if isinstance(self.where, str):
            condition = _compiled(self, self.where, context)
            if condition.type != pa.bool_() and not condition.is_untyped:
                raise EtlError(f'needs a condition, but "{self.where}" is {condition.type}')
            mask = cast(condition, pa.bool_(), self.checks).expr
        else:
            features = features_in(groups)
            schema = pa.schema((field.name, field.type) for field, _ in features)
            mask = apply(python.kept_rows, self.where, schema, *(x for _, x in features))
        return picked(groups, context, Picked(context.rows, apply(basic.true_rows, mask)))


def _compiled(op: Op, sql: str, context: Context) -> Value:
    from etlcli.expr.sql.compiler import compile_sql

    return compile_sql(sql, lambda name: context.column(name).value, context.rows, type(op).__name__)
