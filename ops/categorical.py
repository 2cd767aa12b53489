"""Ops that turn keys into ids by a vocabulary."""

from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.nodes import Coalesce, Expr, Lookup, Unfitted, call
from etlcli.ops.base import Context, Example, Feature, Group, Op, parameter, pending
from etlcli.ops.hashing import bucket_of
from etlcli.ops.keys import as_one_key, exact, key_columns, require_comparable, require_hashable
from etlcli.ops.settings import AsTypeName, Buckets, TableName, require_known
from etlcli.ops.summary import Summary, with_keys
from etlcli.stats.counts import Counts
from etlcli.stats.key_file import FIRST_UNKNOWN_ID, MISSING_ID, KeyFile

__all__ = ["Categorify"]

_Count = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
_IdType = Annotated[Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"], AsTypeName]


class Categorify(Op):
    """Give each key an id: 0 padding, 1 missing, 2.. out of vocabulary, then by falling count and rising value.

    Keys can be integers, strings of any length, floats, booleans, dates or timestamps, and are compared exactly.
    Strings rise by their bytes. Lists are encoded by element, and a missing list becomes empty.
    """

    freq_threshold: _Count | dict[str, _Count] = parameter(
        "Keep the keys seen at least this often. One number, or one for each column or group.", 0
    )
    max_size: _Count | dict[str, _Count] = parameter(
        "The most ids, the reserved ones included; 0 for no limit. It excludes freq_threshold.", 0
    )
    num_buckets: Buckets | dict[str, Buckets] | None = parameter(
        "Spread out-of-vocabulary keys over this many ids, as 2 + hash mod num_buckets.", None
    )
    encode_type: Literal["joint", "combo"] = parameter(
        "`joint`: a group's columns share one vocabulary. `combo`: they become one column, with an id for each "
        "combination, which is missing only if every member is.",
        "joint",
    )
    name_sep: str = parameter("Joins a group's column names into the name of its vocabulary.", "_")
    dtype: _IdType = parameter("The type of the ids. A vocabulary too large for it is an error.", "int32")
    vocabs: dict[str, TableName] | None = parameter(
        "For a column or group, a side table that lists its keys in id order. They are in the table's columns of the "
        "same names, or in its only column.",
        None,
    )
    single_table: bool = parameter(
        "Lay the vocabularies end to end in one id range. Each keeps reserved ids of its own.", False
    )
    vocabulary: str | None = parameter(
        "A name for one vocabulary of all the columns. Every Categorify that gives the name counts into it.", None
    )

    capacity: _Count | dict[str, _Count] = parameter(
        "The slot's size, fixed ahead so that `etl update` never shifts a later slot's offset; 0 to let it grow. Once "
        "it is full, further keys are out of vocabulary. It excludes max_size.",
        0,
    )

    example = Example("", {"x": ["b", "a", "b", None, "c"]}, {"x": [3, 4, 3, 1, 5]})

    @property
    def tables(self) -> list[str]:
        return list((self.vocabs or {}).values())

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        names = [name for group in groups for name in self._names(group)]
        for setting in ("freq_threshold", "max_size", "num_buckets", "vocabs", "capacity"):
            require_known(setting, getattr(self, setting), names)
        fitted = [(*self._fitted(group, context), self._setting("capacity", group) or 0) for group in groups]
        if not self.single_table:
            return [self._encoded(keys, fit, total=capacity) for keys, fit, capacity in fitted]
        if waiting := pending([fit for _, fit, _ in fitted], []):
            return [self._encoded(keys, waiting.of(waiting)) for keys, _, _ in fitted]
        sizes = {x.file: capacity or x.first_id + x.size for _, x, capacity in fitted if not isinstance(x, Unfitted)}
        *starts, total = accumulate(sizes.values(), initial=0)
        offsets = dict(zip(sizes, starts, strict=True))
        return [self._encoded(keys, x, offsets[getattr(x, "file", "")], total, context.name) for keys, x, _ in fitted]

    def _fitted(self, group: Group, context: Context) -> tuple[Group, KeyFile | Unfitted]:
        """The keys to look up, and their vocabulary."""
        name, first_id = self._names(group)[0], FIRST_UNKNOWN_ID + (self._setting("num_buckets", group) or 1)
        combined = self.encode_type == "combo" and len(group) > 1
        keys = [as_one_key(key_columns(group), name)] if combined else list(map(exact, group))
        if first_id > FIRST_UNKNOWN_ID + 1:
            for field, _ in keys:
                require_hashable(field)
        statistic = self._statistic(group, _shared_key_type(keys), first_id)
        if (table := self._setting("vocabs", group)) is not None:
            if statistic.min_count or self._setting("max_size", group) or self.vocabulary:
                raise EtlError(f'has vocabs for "{name}", which excludes freq_threshold, max_size and vocabulary')
            supplied, room = self._supplied(table, group, combined, first_id, context), statistic.most_keys
            if not isinstance(supplied, Unfitted) and room is not None and supplied.size > room:
                raise EtlError(f'has {supplied.size:,} keys for "{name}" in vocabs, and the capacity for {room:,}')
            return keys, supplied
        statistic = replace(statistic, members=tuple(dtype for _, dtype in keys[0].field.members))
        fit = context.learn(self.vocabulary or name, statistic, keys, "workflow" if self.vocabulary else "op")
        if not isinstance(fit, Unfitted) and fit.size:
            kinds = {dtypes.key_kind(dtypes.from_name(fit.key_type)), "null"}
            if dtypes.key_kind(statistic.key_type) not in kinds:
                raise EtlError(f"was fitted on {fit.key_type} keys, but {keys[0].field.described()}")
        return keys, fit

    def _supplied(self, name: str, group: Group, combined: bool, first_id: int, context: Context) -> KeyFile | Unfitted:
        table, names = context.table(name), self._names(group)
        if combined:
            members = list(map(table.column, names[1:]))
        else:
            found = [name for name in names if name in table.columns] or list(table.columns)[: len(table.columns) == 1]
            members = [table.column((found or names)[0])]
        for i, (field, _) in enumerate(group):
            require_comparable(field, members[i if combined else 0].field, f'in the table "{table.name}"')
        rows, there = with_keys(table.rows, members := key_columns(members))
        summary = Summary(context, names[0], rows, list(map(there, members)), whole_groups=True)
        field, key = summary.keys[0]
        problem = f'finds the key {{value}} twice in the vocabulary of "{names[0]}"'
        summary.keys[0] = Feature(field, self.checks.require(key, summary.size() <= 1, key, problem))
        return summary.stored({}, first_id=first_id)

    def _encoded(
        self, keys: Group, fit: KeyFile | Unfitted, offset: int = 0, total: int = 0, id_range: str | None = None
    ) -> Group:
        if isinstance(fit, Unfitted):
            return [Feature(field.as_ids(self.dtype, None), fit.of(*fit.inputs, x)) for field, x in keys]
        cardinality, name = total or fit.first_id + fit.size, keys[0].field.name
        if cardinality - 1 > min(np.iinfo(self.dtype).max, 2**31 - 1):
            raise EtlError(f'needs {cardinality:,} ids for "{name}", too many for {self.dtype}; set max_size or dtype')
        return [
            Feature(
                replace(
                    field.as_ids(self.dtype, cardinality),
                    vocabulary=fit.file,
                    id_offset=offset,
                    id_range=id_range,
                    members=field.members,
                ),
                self._ids(x, fit, offset),
            )
            for field, x in keys
        ]

    def _ids(self, x: Expr, vocabulary: KeyFile, offset: int) -> Expr:
        ids: Expr = Lookup(x, vocabulary, unknown=FIRST_UNKNOWN_ID, missing=MISSING_ID)
        if (buckets := vocabulary.unknown_ids) > 1:
            bucket = Coalesce(bucket_of(x, buckets), 0)
            ids = call("where", call("equal", ids, FIRST_UNKNOWN_ID), bucket + FIRST_UNKNOWN_ID, ids)
        return (ids + offset if offset else ids).cast(self.dtype)

    def _statistic(self, group: Group, key_type: pa.DataType, first_id: int) -> Counts:
        threshold, max_size = self._setting("freq_threshold", group) or 0, self._setting("max_size", group)
        name = self._names(group)[0]
        if threshold and max_size:
            raise EtlError(f'takes freq_threshold or max_size, but "{name}" has both')
        if (capacity := self._setting("capacity", group)) and max_size:
            raise EtlError(f'takes capacity or max_size, but "{name}" has both')
        if (most := capacity or max_size) and most < first_id:
            setting = "capacity" if capacity else "max_size"
            raise EtlError(f'reserves {first_id} ids, so the {setting} of "{name}" cannot be {most}')
        return Counts(key_type, first_id, threshold, most - first_id if most else None)

    def _names(self, group: Group) -> list[str]:
        """The vocabulary's name, then its columns'."""
        columns = [feature.field.name for feature in group]
        return [self.name_sep.join(columns), *columns]

    def _setting(self, parameter: str, group: Group) -> Any:
        setting, names = getattr(self, parameter), self._names(group)
        if not isinstance(setting, dict):
            return setting
        if self.encode_type == "combo" and names[0] in setting:
            return setting[names[0]]
        values = {setting[name] for name in names if name in setting}
        if len(values) > 1:
            raise EtlError(f'shares the vocabulary "{names[0]}", so its columns cannot differ in {parameter}')
        return values.pop() if values else None


def _shared_key_type(group: Group) -> pa.DataType:
    shared, first = pa.null(), group[0].field
    for field, _ in group:
        if not dtypes.is_computable(field.type):
            raise EtlError(f"needs keys or lists of keys, but {field.described()}")
        first = field if pa.types.is_null(shared) else first
        if (shared := dtypes.shared_key_type(shared, field.element)) is None:
            raise EtlError(
                f"cannot share a vocabulary: {first.described()} and {field.described()}; "
                "give them one type in input.types"
            )
    return shared
