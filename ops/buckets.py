"""From numbers to ids."""

import math
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
import pydantic
from pydantic import model_validator

from etlcli.errors import EtlError
from etlcli.expr.functions import basic
from etlcli.expr.nodes import Coalesce, Expr, Number, Unfitted, apply
from etlcli.fields import Field
from etlcli.ops.base import Context, Example, Feature, Group, Op, each, features_in, parameter
from etlcli.ops.numbers import widest
from etlcli.ops.settings import PythonFunction, require_known, setting_for
from etlcli.stats.quantiles import Quantiles

__all__ = ["Bucketize"]

_Edges = list[int | float]


class Bucketize(Op):
    """The number of edges that are at most the value, as int32. Missing values get a last bucket of their own."""

    boundaries: _Edges | dict[str, _Edges] | PythonFunction | None = parameter(
        "Rising edges: one list, or one for each column.", None
    )
    quantiles: Annotated[int, pydantic.Field(ge=2, le=10_000)] | None = parameter(
        "In place of boundaries, learn the edges of this many equally full buckets. Each edge lies between two "
        "observed values, and equal values are never parted, so there may be fewer.",
        None,
    )

    example = Example("boundaries: [0, 5]", {"x": [-1, 0, 5, None]}, {"x": [0, 1, 2, 3]})

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if (self.boundaries is None) == (self.quantiles is None):
            raise ValueError("needs boundaries or quantiles, and not both")
        return self

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        require_known("boundaries", self.boundaries, [field.name for field, _ in features_in(groups)])
        return each(groups, lambda field, x: self._bucketed(field.require_numeric(), x, context))

    def _bucketed(self, field: Field, x: Expr, context: Context) -> Feature:
        if self.quantiles:
            fractions = tuple(Fraction(i, self.quantiles) for i in range(1, self.quantiles))
            fit = context.learn(field.name, Quantiles(widest(field), fractions), [Feature(field, x)])
            if isinstance(fit, Unfitted):
                return Feature(field.as_ids("int32", None), fit.of(x))
            edges = fit.edges
        else:
            given = self.boundaries(field.name) if callable(self.boundaries) else self.boundaries
            edges = list(setting_for("boundaries", given or [], field.name))
            if not edges or any(a >= b for a, b in pairwise(edges)):
                raise EtlError(f'needs rising boundaries, but those of "{field.name}" are {edges}')
        ranks = apply(basic.ranks, x, _comparable(edges, widest(field)))
        return Feature(field.as_ids("int32", len(edges) + 2), Coalesce(ranks, len(edges) + 1))


def _comparable(edges: list[Number], dtype: np.dtype) -> np.ndarray:
    """Integers beyond 2^53 would round as floats, so for them the edges become integers."""
    if dtype.kind == "f":
        return np.array(edges, dtype)
    limits = np.iinfo(dtype)
    return np.array([max(math.ceil(edge), limits.min) for edge in edges if edge <= limits.max], dtype)
