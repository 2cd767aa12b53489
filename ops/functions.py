"""A Python function as an op."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.arrow import from_pandas, to_pandas
from etlcli.errors import EtlError
from etlcli.expr.functions import python
from etlcli.expr.nodes import Expr, apply
from etlcli.fields import Field, Lengths, Tag
from etlcli.ops.base import Context, Feature, Group, Op, each, features_in, parameter
from etlcli.ops.settings import AsTypeName, Names, PythonFunction, listed

__all__ = ["LambdaOp"]


class LambdaOp(Op):
    """Rewrite each column by a Python function, a batch at a time. A function after `>>` means the same.

    It gets a pandas series, or a cuDF one on a GPU, and must work on each row alone. It exists only in Python, and a
    workflow that has it cannot be saved.
    """

    f: PythonFunction = parameter("`f(column)`, or `f(column, frame)` with a frame of the selected columns.")
    dependency: Names | None = parameter("More columns for the frame.", None)
    label: str | None = parameter("Its name in a drawing of the graph.", None)
    dtype: Annotated[str, AsTypeName] | None = parameter("The result's type; by default that of a trial call.", None)
    tags: list[str] = parameter("Added to the results.", [])
    properties: dict[str, Any] = parameter("Added to the results.", {})

    def apply(self, groups: list[Group], context: Context) -> list[Group]:
        others = (
            features_in([*groups, list(map(context.column, listed(self.dependency)))]) if self._takes_frame() else []
        )

        def rewritten(field: Field, x: Expr) -> Feature:
            inputs = features_in([[Feature(field, x), *others]])
            schema = pa.schema((field.name, field.type) for field, _ in inputs)
            function = partial(_called, self.f, field.name, bool(others))
            dtype = dtypes.from_name(self.dtype) if self.dtype else _type_of(function, schema)
            if field.is_list and self.dtype and not pa.types.is_list(dtype):
                dtype = dtypes.with_element(_type_of(function, schema), dtype)
            output = replace(field.with_element(dtype).untagged(Tag.LIST), type=dtype, nullable=True, lengths=Lengths())
            output = replace(output.tagged(self.tags), properties={**field.properties, **self.properties})
            return Feature(output, apply(python.mapped, function, schema, dtype, *(x for _, x in inputs)))

        return each(groups, rewritten)

    def _takes_frame(self) -> bool:
        try:
            parameters = inspect.signature(self.f).parameters.values()
        except ValueError:  # A function written in C may have none.
            return False
        return (
            sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) > 1
        )


def _called(function: Callable[..., Any], name: str, with_frame: bool, frame: Any) -> Any:
    return function(frame[name], frame) if with_frame else function(frame[name])


def _type_of(function: Callable[[Any], Any], schema: pa.Schema) -> pa.DataType:
    if any(pa.types.is_null(dtypes.element(dtype)) for dtype in schema.types):
        return pa.null()
    ones = [
        pa.array(
            [[1] if pa.types.is_list(dtype) else 1],
            dtypes.with_element(dtype, pa.int32() if dtype == pa.date32() else pa.int64()),
        )
        for dtype in schema.types
    ]
    try:
        return dtypes.canonical(from_pandas(function(to_pandas(pa.table(ones, schema.names).cast(schema)))).type)
    except Exception as error:  # The user's function can raise anything.
        raise EtlError(
            f'cannot tell what its function returns for "{schema.names[0]}", as a trial on the value 1 raised '
            f"{type(error).__name__}: {error}; set dtype"
        ) from error
