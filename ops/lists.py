"""Ops that make, cut and measure lists."""

from dataclasses import replace
from typing import Annotated, Literal

import pyarrow as pa
import pydantic

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.expr.casts import cast
from etlcli.expr.functions import lists, text
from etlcli.expr.nodes import Expr, Unfitted, apply
from etlcli.expr.values import Checks, Value
from etlcli.fields import Field, Lengths
from etlcli.ops.base import Context, Example, Feature, Group, Op, each, parameter
from etlcli.ops.numbers import constant_of, type_holding, widened
from etlcli.stats.extremes import Extremes

__all__ = ["ListSlice", "SplitString", "ValueCount"]

MAX_PADDED_LENGTH = 100_000

_Index = Annotated[int, pydantic.Field(gt=-(2**31), lt=2**31)]


def as_list(field: Field, x: Expr) -> Feature:
    """A column without values has no type, and may as well be of lists."""
    if pa.types.is_null(field.type):
        return Feature(
            replace(field, type=pa.list_(pa.null())), cast(Value(field.type, x), pa.list_(pa.null()), Checks("")).expr
        )
    if not field.is_list:
        raise EtlError(f"needs lists, but {field.described()}")
    return Feature(field.require_computable(), x)


class SplitString(Op):
    """Cut text into a list at each separator. An empty text gives an empty list."""

    sep: Annotated[str, pydantic.Field(min_length=1)] = parameter("The separator, taken literally.")

    example = Example('sep: "|"', {"x": ["Drama|War", "", None]}, {"x": [["Drama", "War"], [], None]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def split(field: Field, x: Expr) -> Feature:
            if not (dtypes.is_text(field.type) or pa.types.is_null(field.type)):
                raise EtlError(f"needs text, but {field.described()}; declare it as a string in input.types")
            dtype = field.type if dtypes.is_text(field.type) else pa.string()
            pieces = apply(text.split, cast(Value(field.type, x), dtype, self.checks).expr, self.sep, True)
            return Feature(field.with_element(pa.list_(dtype)), pieces)

        return each(groups, split)


class ListSlice(Op):
    """Python's `list[start:end]`. With no end, a start of n > 0 means the first n, and -n the last n."""

    start: _Index = parameter("The first element kept.")
    end: _Index | None = parameter("The element after the last.", None)
    pad: bool = parameter("Fill every list, a missing one too, up to the most elements that the slice can have.", False)
    pad_value: int | float | str = parameter("The filler. For text, 0 means the empty text.", 0)
    pad_side: Literal["right", "left"] = parameter("Where the filler goes.", "right")

    example = Example("start: -2, pad: true", {"x": [[3, 4, 5], [6], []]}, {"x": [[4, 5], [6, 0], [0, 0]]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        return each(groups, lambda field, x: self._sliced(*as_list(field, x)))

    def _sliced(self, field: Field, x: Expr) -> Feature:
        start, end = (0, self.start) if self.end is None and self.start > 0 else (self.start, self.end)
        if start < 0:
            width: int | None = max(min(end or 0, 0) - start, 0) if end is None or end < 0 else min(end, -start)
        else:
            width = None if end is None or end < 0 else max(end - start, 0)
        if not self.pad:
            most = min((length for length in (width, field.lengths.max) if length is not None), default=None)
            exact = len(range(most or 0)) if field.lengths.min == field.lengths.max == most else 0
            lengths = Lengths(len(range(exact)[start:end]), most, field.lengths.padded)
            return Feature(replace(field, lengths=lengths), apply(lists.sliced, x, start, end))
        if width is None or width > MAX_PADDED_LENGTH:
            raise EtlError(f"pads to at most {MAX_PADDED_LENGTH:,} elements, and [{start}:{end or ''}] can have more")
        field, x, filler = self._with_filler(field, x)
        result = apply(lists.padded, x, start, end, width, filler, self.pad_side == "left", width=24 * width)
        return Feature(replace(field, lengths=Lengths(width, width, padded=True)), result)

    def _with_filler(self, field: Field, x: Expr) -> tuple[Field, Expr, float | str]:
        filler = self.pad_value
        if dtypes.is_text(field.element) or isinstance(filler, str):
            if not isinstance(filler := filler or "", str) or dtypes.widen(field.element, pa.string()) is None:
                raise EtlError(f"cannot pad with {self.pad_value!r}: {field.described()}")
            dtype = field.type if dtypes.is_text(field.element) else pa.list_(pa.string())
            return replace(field, type=dtype), cast(Value(field.type, x), dtype, self.checks).expr, filler
        if dtypes.is_time(field.element):
            return field, x, int(filler)
        dtype = type_holding(field, [filler])
        if field.cardinality is not None and (filler < 0 or dtype != field.element):
            raise EtlError(f'cannot pad the ids of "{field.name}" with {filler}; 0 is their padding')
        cardinality = field.cardinality and max(field.cardinality, int(filler) + 1)
        padded = replace(field, type=pa.list_(dtype), cardinality=cardinality)
        return padded, widened(x, field, dtype), constant_of(dtype, filler)


class ValueCount(Op):
    """Record the fitted shortest and longest length of each list column in the schema's `value_count`.

    An output's schema has the lengths of its own rows anyway. This widens them to those of the fit.
    """

    example = Example("", {"x": [[1], [2, 3]]}, {"x": [[1], [2, 3]]})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        def measured(field: Field, x: Expr) -> Feature:
            if not field.is_list:
                return Feature(field, x)
            lengths = Feature(Field(field.name, pa.int64()), apply(lists.length, as_list(field, x).expr))
            if isinstance(fit := context.learn(field.name, Extremes(), [lengths]), Unfitted):
                # They may turn out to have one length, so nothing that needs that is refused yet.
                return Feature(replace(field, lengths=field.lengths._replace(min=1, max=1)), fit.of(x))
            return Feature(
                replace(field, lengths=field.lengths._replace(min=int(fit.min or 0), max=int(fit.max or 0))), x
            )

        return each(groups, measured)
