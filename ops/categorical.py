"""Ops that turn keys into ids."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError, suggestion
from etlcli.expr.nodes import Coalesce, Expr, Hash, Lookup, Unfitted, call
from etlcli.fields import Field
from etlcli.ops.base import ColumnOp, Feature, Group, Learner, Op, parameter
from etlcli.stats.counts import Counts
from etlcli.stats.vocabulary import Vocabulary

MISSING_ID = 1
FIRST_UNKNOWN_ID = 2

_Count = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
_Buckets = Annotated[int, pydantic.Field(ge=1, le=2**31 - 3)]


class Categorify(Op):
    """Give each key an id: 0 padding, 1 missing, 2.. out of vocabulary, then by falling count and rising value.

    The columns of a group share one vocabulary. Lists are encoded by element, and a missing list becomes empty.
    """

    freq_threshold: _Count | dict[str, _Count] = parameter(
        "Keep the keys seen at least this often. One number, or one for each column or group.", 0
    )
    max_size: _Count | dict[str, _Count] = parameter(
        "The most ids, the reserved ones included; 0 for no limit. It excludes freq_threshold.", 0
    )
    num_buckets: _Buckets | dict[str, _Buckets] | None = parameter(
        "Spread out-of-vocabulary keys over this many ids, by their hash.", None
    )
    encode_type: Literal["joint"] = parameter("How a group is encoded.", "joint")
    name_sep: str = parameter("Joins a group's column names into the name of its vocabulary.", "_")
    dtype: Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"] = parameter(
        "The type of the ids. A vocabulary too large for it is an error.", "int32"
    )

    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        names = [name for group in groups for name in self._names(group)]
        for setting in ("freq_threshold", "max_size", "num_buckets"):
            _require_known_columns(setting, getattr(self, setting), names)
        return [self._encoded(group, learn) for group in groups]

    def _encoded(self, group: Group, learn: Learner) -> Group:
        name, buckets = self._names(group)[0], self._setting("num_buckets", group) or 1
        statistic = self._statistic(group, buckets)
        # Keys are told apart as the field's type has them, whatever precision they were computed in.
        keys = [Feature(field, x.cast("float32") if field.element == pa.float32() else x) for field, x in group]
        fit = learn(name, statistic, keys)
        if isinstance(fit, Unfitted):
            return [Feature(field.as_ids(self.dtype, None), fit) for field, _ in group]
        cardinality = fit.first_id + fit.size
        if cardinality - 1 > min(np.iinfo(self.dtype).max, 2**31 - 1):
            raise EtlError(f'needs {cardinality:,} ids for "{name}", too many for {self.dtype}; set max_size or dtype')
        if _key_kind(statistic.key_type) != _key_kind(dtypes.from_name(fit.key_type)) and fit.size:
            raise EtlError(f"was fitted on {fit.key_type} keys, but {group[0].field.described()}")
        return [
            Feature(replace(field.as_ids(self.dtype, cardinality), vocabulary=fit.file), self._ids(x, fit, buckets))
            for field, x in keys
        ]

    def _ids(self, x: Expr, vocabulary: Vocabulary, buckets: int) -> Expr:
        ids: Expr = Lookup(x, vocabulary, unknown=FIRST_UNKNOWN_ID, missing=MISSING_ID)
        if buckets > 1:
            bucket = Coalesce(_bucket(x, buckets), 0)
            ids = call("where", call("equal", ids, FIRST_UNKNOWN_ID), bucket + FIRST_UNKNOWN_ID, ids)
        return ids.cast(self.dtype)

    def _statistic(self, group: Group, buckets: int) -> Counts:
        threshold, max_size = self._setting("freq_threshold", group) or 0, self._setting("max_size", group)
        first_id, name = FIRST_UNKNOWN_ID + buckets, self._names(group)[0]
        if threshold and max_size:
            raise EtlError(f'takes freq_threshold or max_size, but "{name}" has both')
        if max_size and max_size < first_id:
            raise EtlError(f'reserves {first_id} ids, so the max_size of "{name}" cannot be {max_size}')
        if buckets > 1:
            for field, _ in group:
                _require_hashable(field)
        return Counts(_shared_key_type(group), first_id, threshold, max_size - first_id if max_size else None)

    def _names(self, group: Group) -> list[str]:
        """The vocabulary's name, then its columns'."""
        columns = [feature.field.name for feature in group]
        return [self.name_sep.join(columns), *columns]

    def _setting(self, parameter: str, group: Group) -> int | None:
        setting, names = getattr(self, parameter), self._names(group)
        if not isinstance(setting, dict):
            return setting
        values = {setting[name] for name in names if name in setting}
        if len(values) > 1:
            raise EtlError(f'shares the vocabulary "{names[0]}", so its columns cannot differ in {parameter}')
        return values.pop() if values else None


class HashBucket(ColumnOp):
    """XXH64 of the key, modulo the number of buckets, as int32. A missing key gives 0. It needs no fit."""

    num_buckets: _Buckets | dict[str, _Buckets] = parameter("One number, or one for each column.")
    reserve_ids: bool = parameter(
        "Keep 0 for padding and 1 for missing keys, as Categorify does. The buckets then start at 2.", False
    )

    def apply(self, groups: list[Group], learn: Learner) -> list[Group]:
        _require_known_columns("num_buckets", self.num_buckets, [field.name for group in groups for field, _ in group])
        return super().apply(groups, learn)

    def output_field(self, field: Field) -> Field:
        _require_hashable(field)
        return field.as_ids("int32", self._buckets(field) + (FIRST_UNKNOWN_ID if self.reserve_ids else 0))

    def expression(self, x: Expr, field: Field) -> Expr:
        bucket = _bucket(x, self._buckets(field))
        return Coalesce(bucket + FIRST_UNKNOWN_ID, MISSING_ID) if self.reserve_ids else Coalesce(bucket, 0)

    def _buckets(self, field: Field) -> int:
        if isinstance(self.num_buckets, int):
            return self.num_buckets
        if field.name not in self.num_buckets:
            raise EtlError(f'has no num_buckets for "{field.name}"')
        return self.num_buckets[field.name]


def _bucket(x: Expr, buckets: int) -> Expr:
    return (Hash(x) % buckets).cast("int32")


def _require_hashable(field: Field) -> None:
    if not dtypes.is_computable(field.type) or pa.types.is_floating(field.element):
        raise EtlError(f"hashes integers and strings, but {field.described()}; declare its type in input.types")


def _require_known_columns(parameter: str, setting: object, names: Iterable[str]) -> None:
    for name in setting if isinstance(setting, dict) else ():
        if name not in names:
            raise EtlError(f'has a {parameter} for "{name}", which is not among its columns; {suggestion(name, names)}')


def _key_kind(dtype: pa.DataType) -> str:
    """Keys of one kind can be compared exactly."""
    if pa.types.is_integer(dtype):
        return "integer"
    return "float" if pa.types.is_floating(dtype) else "text" if dtypes.is_text(dtype) else str(dtype)


def _shared_key_type(group: Group) -> pa.DataType:
    shared, first = pa.null(), group[0].field
    for field, _ in group:
        if not dtypes.is_computable(field.type):
            raise EtlError(f"needs keys or lists of keys, but {field.described()}")
        if pa.types.is_null(shared):
            shared, first = field.element, field
        elif not pa.types.is_null(field.element):
            wide = dtypes.widen(shared, field.element)
            if wide is None or _key_kind(shared) != _key_kind(field.element):
                raise EtlError(
                    f"cannot share a vocabulary: {first.described()} and {field.described()}; "
                    "give them one type in input.types"
                )
            shared = wide
    return shared
