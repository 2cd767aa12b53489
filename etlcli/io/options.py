"""The workflow's `input` section: how files are read."""

import codecs
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, Literal, Self

import pyarrow as pa
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from etlcli import dtypes
from etlcli.errors import EtlError
from etlcli.selectors import expand_range, select

MAX_COLUMNS = 20_000

_Mark = Annotated[str, Field(pattern=r"^[!-~]?$")]


def declared_type(name: str) -> pa.DataType:
    if name == "hex":
        return pa.uint64()
    if name.startswith("date:"):
        return pa.date32()
    return pa.timestamp("us", "UTC") if name.startswith("timestamp:") else dtypes.from_name(name)


def is_for_text(name: str) -> bool:
    """Whether a declared type says how its values are spelt."""
    return name == "hex" or name.startswith(("date:", "timestamp:"))


def _known_type(name: str) -> str:
    try:
        declared_type(name)
    except EtlError as error:
        raise ValueError(str(error)) from None
    return name


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)  # Some codecs, such as rot13, are not for text.
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f'unknown encoding "{name}"') from None


def _distinct_names(names: list[str]) -> list[str]:
    try:
        expanded = list(islice((name for selector in names for name in expand_range(selector)), MAX_COLUMNS + 1))
    except EtlError as error:
        raise ValueError(str(error)) from None
    if len(expanded) > MAX_COLUMNS:
        raise ValueError(f"has more than the limit of {MAX_COLUMNS:,}")
    if len(set(expanded)) < len(expanded):
        raise ValueError(f'"{Counter(expanded).most_common(1)[0][0]}" is named twice')
    return expanded


class InputOptions(BaseModel):
    """How files are read. All but `types` concern text files alone."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    format: Literal["csv", "jsonl"] | None = Field(None, description="By default JSON Lines, if it starts like that.")
    header: bool | None = Field(None, description="Whether the first line is a header. By default the rows show it.")
    names: Annotated[list[str], Field(min_length=1), AfterValidator(_distinct_names)] | None = Field(
        None, description="Column names or ranges, for files without a header."
    )
    types: dict[str, Annotated[str, AfterValidator(_known_type)]] = Field(
        {}, description="Selectors and their types: Arrow's names, `hex`, `date:FORMAT` or `timestamp:FORMAT`."
    )
    delimiter: Annotated[str, Field(pattern=r"^[^\r\n\x00]{1,4}$")] | None = Field(
        None, description="What separates fields. By default it is found among tab, comma, `;`, `|` and `::`."
    )
    quote: _Mark | None = Field(None, description='`"` by default; empty for none.')
    escape: _Mark = Field("", description="Makes the next character plain text. By default a quote is doubled.")
    encoding: Annotated[str, AfterValidator(_known_encoding)] = Field("utf-8", description="A Python codec's name.")
    null_values: list[str] | dict[str, list[str]] = Field(
        [], description="What means missing, besides an empty field: for all columns, or by selector."
    )
    skip_rows: int = Field(0, ge=0, description="Lines above the header or the first row.")
    skip_footer: int | None = Field(None, ge=0, le=100, description="Lines below the last row, blank ones aside.")
    decimal: Literal[".", ","] = Field(".", description="The decimal mark.")
    thousands: Literal["", ",", ".", " ", "'"] = Field("", description="The mark between groups of three digits.")
    short_rows: Literal["error", "pad"] = Field("error", description="`pad` reads absent trailing fields as missing.")
    scan_json: bool = Field(False, description="Look for fields in all of JSON Lines, and not just in the first lines.")

    @model_validator(mode="after")
    def _marks_differ(self) -> Self:
        marks = [self.delimiter, '"' if self.quote is None else self.quote, self.escape]
        if self.thousands == self.decimal or len(set(filter(None, marks))) < len(list(filter(None, marks))):
            raise ValueError("needs different marks for thousands and decimal, and for delimiter, quote and escape")
        return self


def by_column[T](settings: Mapping[str, T], columns: Sequence[str], option: str, strict: bool) -> dict[str, T]:
    """Resolve selectors. An exact name wins over a pattern, and a later pattern over an earlier one."""
    untagged = dict.fromkeys(columns, ())
    resolved: dict[str, T] = {}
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


class Unsettled(EtlError):
    """A file needs a setting, and there is a safe one for a command that has no workflow to follow."""

    def __init__(self, message: str, settings: Mapping[str, Any]) -> None:
        super().__init__(message, settings)
        self.settings = settings

    def __str__(self) -> str:
        return str(self.args[0])
