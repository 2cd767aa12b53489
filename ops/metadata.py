"""Ops that change the schema, and no value."""

from dataclasses import replace
from typing import Any, Self

from pydantic import JsonValue, model_validator

from etlcli.errors import EtlError
from etlcli.expr.nodes import Expr
from etlcli.fields import Field, Tag
from etlcli.ops.base import ColumnOp, Context, Example, Feature, Group, Op, each, features_in, parameter
from etlcli.ops.settings import Names, PythonFunction, listed, require_known

__all__ = [
    "AddMetadata",
    "AddProperties",
    "AddTags",
    "DropLowCardinality",
    "Rename",
    "TagAsItemFeatures",
    "TagAsItemID",
    "TagAsUserFeatures",
    "TagAsUserID",
]


class Rename(Op):
    """Rename columns, in one of these ways."""

    f: str | dict[str, str] | PythonFunction | None = parameter(
        "A pattern such as `log_{col}`, or new names by old ones. In Python it may be a function of the name.", None
    )
    postfix: str | None = parameter("Ends each name.", None)
    name: str | None = parameter("The name of the only column.", None)

    example = Example("postfix: _raw", {"x": [1, 2]}, {"x_raw": [1, 2]})

    @model_validator(mode="after")
    def _check_one_way(self) -> Self:
        if sum(way is not None for way in (self.f, self.postfix, self.name)) != 1:
            raise ValueError("needs one of f, postfix and name")
        return self

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        names = [field.name for field, _ in features_in(groups)]
        require_known("new name", self.f, names)
        if self.name is not None and len(names) > 1:
            raise EtlError(f'cannot give {len(names)} columns the name "{self.name}"')
        return each(groups, lambda field, x: Feature(field.renamed(self._new(field.name)), x))

    def _new(self, name: str) -> str:
        if self.f is None:
            return self.name or name + (self.postfix or "")
        if isinstance(self.f, dict):
            return self.f.get(name, name)
        return self.f.replace("{col}", name) if isinstance(self.f, str) else str(self.f(name))


class AddMetadata(ColumnOp):
    """Add tags and properties, which come out in the schema.

    In Python, `AddTags`, `AddProperties`, `TagAsUserID`, `TagAsItemID`, `TagAsUserFeatures` and `TagAsItemFeatures` are
    spellings of it.
    """

    tags: Names | None = parameter("As a node's `tags`.", None)
    properties: dict[str, JsonValue] = parameter("Any JSON data, by name.", {})

    example = Example("tags: [item], properties: {source: shop}", {"x": [1, 2]}, {"x": [1, 2]})

    def output_field(self, field: Field) -> Field:
        return replace(field.tagged(listed(self.tags)), properties={**field.properties, **self.properties})

    def expression(self, x: Expr, field: Field) -> Expr:
        return x


def AddTags(tags: Any) -> AddMetadata:
    return AddMetadata(tags)


def AddProperties(properties: dict[str, Any]) -> AddMetadata:
    return AddMetadata(properties=properties)


def TagAsUserID() -> AddMetadata:
    return AddMetadata(["user_id"])


def TagAsItemID() -> AddMetadata:
    return AddMetadata(["item_id"])


def TagAsUserFeatures() -> AddMetadata:
    return AddMetadata(["user"])


def TagAsItemFeatures() -> AddMetadata:
    return AddMetadata(["item"])


class DropLowCardinality(Op):
    """Drop the id columns whose largest id is below a minimum. Other columns stay."""

    min_cardinality: int = parameter("After Categorify, 4 keeps the columns of two or more keys.", 4)

    example = Example("", {"x": [1, 2]}, {"x": [1, 2]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def stays(field: Field) -> bool:
            return Tag.CATEGORICAL not in field.tags or (field.cardinality or 2**63) - 1 >= self.min_cardinality

        return list(filter(None, ([feature for feature in group if stays(feature.field)] for group in groups)))
