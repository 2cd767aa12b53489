"""Ops that turn keys into ids by their hash, with no fit."""

import pyarrow as pa

from etlcli.errors import EtlError
from etlcli.expr.functions import basic
from etlcli.expr.nodes import Coalesce, Expr, Hash, apply
from etlcli.fields import Field
from etlcli.ops.base import ColumnOp, Context, Example, Feature, Group, Op, features_in, parameter
from etlcli.ops.keys import require_hashable
from etlcli.ops.settings import Buckets, require_known, setting_for
from etlcli.stats.key_file import FIRST_UNKNOWN_ID, MISSING_ID

__all__ = ["HashBucket", "HashedCross"]


class HashBucket(ColumnOp):
    """The key's hash modulo the number of buckets, as int32. A missing key gives 0, and a missing list an empty one.

    The hash is XXH64 with seed 0, unsigned, of a string's UTF-8 or of an integer's 8 little-endian bytes, whatever its
    stored width. Floats cannot be hashed.
    """

    num_buckets: Buckets | dict[str, Buckets] = parameter("One number, or one for each column.")
    reserve_ids: bool = parameter(
        "Keep 0 for padding and 1 for missing keys, as Categorify does. The buckets then start at 2.", False
    )

    example = Example("num_buckets: 1000", {"x": ["a", "", None]}, {"x": [955, 921, 0]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        require_known("num_buckets", self.num_buckets, [field.name for field, _ in features_in(groups)])
        return super().apply(groups, context)

    def output_field(self, field: Field) -> Field:
        require_hashable(field)
        return field.as_ids("int32", self._buckets(field) + (FIRST_UNKNOWN_ID if self.reserve_ids else 0))

    def expression(self, x: Expr, field: Field) -> Expr:
        bucket = bucket_of(x, self._buckets(field))
        return Coalesce(bucket + FIRST_UNKNOWN_ID, MISSING_ID) if self.reserve_ids else Coalesce(bucket, 0)

    def _buckets(self, field: Field) -> int:
        return setting_for("num_buckets", self.num_buckets, field.name)


class HashedCross(Op):
    """One bucket for several columns together, as the int32 column `a_X_b`.

    Each group is a cross, and the columns outside groups make one more. The hash is XXH64 of the members' hashes, 8
    little-endian bytes each, in order. A missing member's hash is 0.
    """

    num_buckets: Buckets | dict[str, Buckets] = parameter("One number, or one for each cross by its name.")

    example = Example("num_buckets: 1000", {"a": [1, 2, 2], "b": [2, 1, None]}, {"a_X_b": [561, 260, 524]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        loose = [group[0] for group in groups if len(group) == 1]
        if len(loose) == 1:
            raise EtlError(f'crosses two or more columns, but "{loose[0].field.name}" is alone')
        crosses = [group for group in [loose, *groups] if len(group) > 1]
        names = ["_X_".join(field.name for field, _ in cross) for cross in crosses]
        require_known("num_buckets", self.num_buckets, names)
        hashes = {}
        for field, x in features_in(groups):
            require_hashable(field.require_single())
            hashes[field.name] = Coalesce(Hash(x), 0)
        return [
            [self._cross(name, [hashes[field.name] for field, _ in cross])]
            for name, cross in zip(names, crosses, strict=True)
        ]

    def _cross(self, name: str, hashes: list[Expr]) -> Feature:
        buckets = setting_for("num_buckets", self.num_buckets, name)
        return Feature(
            Field(name, pa.int32()).as_ids("int32", buckets), modulo(apply(basic.hash_of_hashes, *hashes), buckets)
        )


def bucket_of(x: Expr, buckets: int) -> Expr:
    return modulo(Hash(x), buckets)


def modulo(hashes: Expr, buckets: int) -> Expr:
    return (hashes - hashes // buckets * buckets).cast("int32")  # NumPy vectorises this division, and not `%`.
