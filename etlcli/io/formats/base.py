"""What every format does, and the two ways in which it can be written."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.column import Batch
from etlcli.backends.files import Encoding
from etlcli.errors import EtlError
from etlcli.expr.casts import cast
from etlcli.expr.functions import lists
from etlcli.expr.nodes import Coalesce, IsMissing, apply, call
from etlcli.expr.values import Checks, is_present
from etlcli.fields import Field
from etlcli.io.folders import Draft
from etlcli.io.schema import OutputSchema
from etlcli.ops.base import Feature
from etlcli.store.workspace import Workspace


@dataclass(frozen=True)
class Format(ABC):
    name: str

    flags: ClassVar[tuple[str, ...]] = ("files",)
    """The layout options that it takes, beside the shuffle."""
    codecs: ClassVar[tuple[str, ...]] = ("none",)
    default_files: ClassVar[int | Literal["per-input"] | None] = None

    @property
    def subject(self) -> str:
        return f"--format {self.name}"

    def adapted(self, outputs: Sequence[Feature]) -> list[Feature]:
        """In the types that it stores. Raises EtlError for a column that it has no place for."""
        return list(outputs)

    def warnings(self, fields: Sequence[Field]) -> list[str]:
        """About the columns as they were before that."""
        return []

    @abstractmethod
    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        """Write what its readers need beside the rows."""


class StreamedFormat(Format):
    """One task writes each file, from start to end."""

    suffix: ClassVar[str]
    takes_codes: ClassVar[bool] = False
    """Whether text may come as `Coded`."""

    def encoded(self, workspace: Workspace, schema: pa.Schema, first: Batch) -> pa.Schema:
        return schema

    def suffix_for(self, codec: str | None) -> str:
        return self.suffix

    @abstractmethod
    def write(
        self, workspace: Workspace, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding
    ) -> None: ...


class Matrix(NamedTuple):
    """A file with a fixed number of bytes a row: some columns side by side, all of one item size."""

    name: str
    columns: list[str]
    width: int  # in items
    dtype: np.dtype
    header: bytes = b""


class MatrixFormat(Format):
    """A row's place in its files is known, so any number of tasks write them at once."""

    @abstractmethod
    def matrices(self, fields: Sequence[Field], number: int, rows: int) -> list[Matrix]:
        """The files of one run of rows."""

    def width_of(self, fields: Sequence[Field]) -> int:
        for field in (field for field in fields if field.width is None):
            raise EtlError(
                f'{self.subject} has rows of one size, but the lists of "{field.name}" can differ in length; '
                "pad them with ListSlice, or if they never do, say so with ValueCount"
            )
        return sum(field.width or 0 for field in fields)


def converted(feature: Feature, element: pa.DataType, subject: str) -> Feature:
    """It is an error if a value does not fit. Ids stay ids."""
    field, x = feature
    if field.cardinality is not None and pa.types.is_integer(element) and element.bit_width >= 32:
        return Feature(replace(field, type=dtypes.with_element(field.type, element)), x.cast(dtypes.storage(element)))
    try:
        value = cast(feature.value, dtypes.with_element(field.type, element), checks_of(field, subject))
    except EtlError as error:
        raise EtlError(f'{subject} of "{field.name}" {error}') from None
    return Feature(replace(field, type=value.type), value.expr)


def as_tensor(feature: Feature, subject: str, nan: bool = False) -> Feature:
    """Without missing values, and with lists of their stated length. With `nan`, that stands for a missing float."""
    (field, x), checks = feature, checks_of(feature.field, subject)
    if field.is_list and field.width is not None:
        length = Coalesce(apply(lists.length, x), 0)
        problem = f"needs lists of {field.width} elements, and finds one of {{value}}"
        x = checks.require(x, call("equal", length, field.width), length, problem)
    if not field.nullable:
        return Feature(field, x)
    if nan and pa.types.is_floating(field.element):
        return Feature(replace(field, nullable=False), Coalesce(x, np.nan))
    present = ~IsMissing(x) if field.is_list else is_present(x)
    x = checks.require(x, present, x, "finds a missing value, which its readers cannot take; add FillMissing or Dropna")
    return Feature(replace(field, nullable=False), Coalesce(x, "" if dtypes.is_text(field.element) else 0))


def as_tensors(
    outputs: Sequence[Feature], types: Iterable[tuple[Sequence[Field], pa.DataType]], subject: str
) -> list[Feature]:
    """Those of the given columns, each with its type. The others stay as they are."""
    elements = {field.name: element for fields, element in types for field in fields}
    for field in (field for field, _ in outputs if field.name in elements):
        try:
            field.require_numeric()
        except EtlError as error:
            raise EtlError(f"{subject} {error}") from None
    return [
        as_tensor(converted(x, elements[x.field.name], subject), subject) if x.field.name in elements else x
        for x in outputs
    ]


def checks_of(field: Field, subject: str) -> Checks:
    return Checks(f'{subject} of "{field.name}"')


def rounding_warnings(fields: Sequence[Field], subject: str) -> list[str]:
    """For the columns that become float32 though no op has scaled them."""
    wide = [x.name for x in fields if x.element in (pa.float64(), pa.int64(), pa.uint64()) and not x.cardinality]
    problem = "as float32, which keeps 7 digits; scale large values such as timestamps first."
    return [f"{subject} stores {', '.join(wide)} {problem}"] if wide else []
