"""Kinds of parameter that several ops have."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, PlainSerializer, PlainValidator, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from etlcli.errors import EtlError, suggestion

Names = str | Annotated[list[str], pydantic.Field(min_length=1)]
Buckets = Annotated[int, pydantic.Field(ge=1, le=2**31 - 3)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**63)]
PythonFunction = Annotated[SkipJsonSchema[Callable[..., Any]], PlainSerializer(lambda function: function)]


def listed(setting: Any) -> list[Any]:
    """A setting that may be one item or a list of them."""
    return [] if setting is None else list(dict.fromkeys(setting)) if isinstance(setting, list) else [setting]


def _type_name(given: Any) -> Any:
    """Python users give NumPy's types."""
    import numpy as np

    return np.dtype(given).name if isinstance(given, type | np.dtype) else given


AsTypeName = BeforeValidator(_type_name)


class Supplied(str):
    """In Python, a side table that is given in place of its name: a frame, a path or a sparse matrix."""

    source: Any


def _table(given: Any) -> str:
    if isinstance(given, str):
        return given
    if given is None or isinstance(given, bool | int | float | list | dict):
        raise ValueError("should be the name of a table")
    name = Supplied("supplied")
    name.source = given
    return name


TableName = Annotated[
    str, PlainValidator(_table), WithJsonSchema({"type": "string"}), PlainSerializer(lambda name: name)
]


def require_known(parameter: str, setting: object, names: Iterable[str]) -> None:
    for name in setting if isinstance(setting, dict) else ():
        if name not in names:
            raise EtlError(f'has a {parameter} for "{name}", which is not among its columns; {suggestion(name, names)}')


def setting_for[T](parameter: str, setting: T | Mapping[str, T], name: str) -> T:
    """Of a parameter that is one value, or one for each column."""
    if not isinstance(setting, Mapping):
        return setting
    if name not in setting:
        raise EtlError(f'has no {parameter} for "{name}"')
    return setting[name]
