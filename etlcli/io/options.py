"""The workflow's `input` section: how files are read."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeVar

import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.selectors import expand_range, select

_T = TypeVar("_T")


def declared_type(name: str) -> pa.DataType:
    if name == "hex":
        return pa.uint64()
    return pa.timestamp("us", "UTC") if name.startswith("timestamp:") else dtypes.from_name(name)


def _known_type(name: str) -> str:
    try:
        declared_type(name)
    except EtlError as error:
        raise ValueError(str(error)) from None
    return name


def _known_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f'unknown encoding "{name}"') from None


def _distinct_names(names: list[str]) -> list[str]:
    try:
        expanded = [name for selector in names for name in expand_range(selector)]
    except EtlError as error:
        raise ValueError(str(error)) from None
    if len(set(expanded)) < len(expanded):
        raise ValueError(f'"{next(name for name in expanded if expanded.count(name) > 1)}" is named twice')
    return expanded


class InputOptions(BaseModel):
    """How files are read. All but `types` concern text files alone."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    names: Annotated[list[str], Field(min_length=1), AfterValidator(_distinct_names)] | None = Field(
        None, description="Column names or ranges, for files without a header."
    )
    types: dict[str, Annotated[str, AfterValidator(_known_type)]] = Field(
        {}, description="Selectors and their types: Arrow's names, `hex` or `timestamp:FORMAT`."
    )
    delimiter: Annotated[str, Field(min_length=1, max_length=4)] | None = Field(
        None, description="What separates fields. By default it is found among tab, comma, `;`, `|` and `::`."
    )
    quote: Annotated[str, Field(max_length=1)] | None = Field(None, description='`"` by default; empty for none.')
    encoding: Annotated[str, AfterValidator(_known_encoding)] = Field("utf-8", description="A Python codec's name.")
    null_values: list[str] | dict[str, list[str]] = Field(
        [], description="What means missing, besides an empty field: for all columns, or by selector."
    )
    skip_rows: int = Field(0, ge=0, description="Lines above the header or the first row.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark.")
    short_rows: Literal["error", "pad"] = Field("error", description="`pad` reads absent trailing fields as missing.")


def by_column(settings: Mapping[str, _T], columns: Sequence[str], option: str, strict: bool) -> dict[str, _T]:
    """Resolve selectors. An exact name wins over a pattern, and a later pattern over an earlier one."""
    untagged = dict.fromkeys(columns, ())
    resolved: dict[str, _T] = {}
    for selector in sorted(settings, key=lambda selector: selector in untagged):
        try:
            resolved |= dict.fromkeys(select(selector, untagged), settings[selector])
        except EtlError as error:
            if strict:
                raise OptionError(str(error), option, selector) from None
            resolved |= {name: settings[selector] for name in expand_range(selector) if name in untagged}
    return resolved


class OptionError(EtlError):
    """A mistake in an option, at `path` within the `input` section."""

    def __init__(self, message: str, *path: str) -> None:
        super().__init__(message)
        self.path = path
