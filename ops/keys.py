"""What the ops that work by key share."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.functions import basic, tuples
from etlcli.expr.nodes import Expr, Lookup, Probe, apply
from etlcli.expr.values import is_present
from etlcli.fields import Field
from etlcli.ops.base import Feature
from etlcli.stats.table import Table


def exact(feature: Feature) -> Feature:
    """Keys are told apart as the field's type has them, whatever precision they were computed in."""
    field, x = feature
    return Feature(field, x.cast("float32")) if field.element == pa.float32() else feature


def key_columns(features: Sequence[Feature]) -> list[Feature]:
    return [exact(Feature(field.require_single(), x)) for field, x in features]


def as_one_key(members: Sequence[Feature], name: str = "") -> Feature:
    if len(members) == 1:
        return members[0]
    return Feature(
        Field(name, pa.binary(), members=tuple((x.name, x.type) for x, _ in members)),
        apply(tuples.packed, *(x for _, x in members)),
    )


def all_present(features: Sequence[Feature]) -> Expr | None:
    """None if no value can be missing."""
    flags = [is_present(x) for field, x in features if field.nullable]
    return _all_of(flags) if flags else None


def _all_of(flags: Sequence[Expr]) -> Expr:
    """By halves, since a chain of thousands would pass the limit on steps."""
    half = len(flags) // 2
    return _all_of(flags[:half]) & _all_of(flags[half:]) if half else flags[0]


def position_in(table: Any, key: Expr) -> Expr:
    """The key's row in a table or vocabulary that starts at id 0; -1 if it has none."""
    return Lookup(key, table, -1, table.size if isinstance(table, Table) and table.has_missing_key else -1)


def fetched(table: Any, position: Expr, column: str) -> Expr:
    return Probe(position, table, (column,), basic.fetch)


def require_comparable(own: Field, other: Field, where: str) -> None:
    kinds = {dtypes.key_kind(field.element) for field in (own, other) if not pa.types.is_null(field.element)}
    if len(kinds) > 1:
        raise EtlError(
            f"cannot match keys: {own.described()}, but {where} {other.described()}; declare one in its types"
        )


def require_hashable(field: Field) -> None:
    if not dtypes.is_computable(field.type) or pa.types.is_floating(field.element):
        raise EtlError(f"hashes integers and strings, but {field.described()}; declare its type in input.types")
