"""How the output's rows are laid out in files."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Array, Batch
from etlcli.backends.files import Encoding
from etlcli.errors import EtlError, suggestion
from etlcli.expr.nodes import Unfitted, walk
from etlcli.fields import Tag
from etlcli.io.discovery import HIVE_NULL
from etlcli.io.formats import FormatName, format_named
from etlcli.io.formats.base import Format, MatrixFormat, StreamedFormat
from etlcli.ops.base import Feature
from etlcli.store import files
from etlcli.store.spill import SpillReader, discard, spilling
from etlcli.store.workspace import Workspace

MAX_PARTITION_FOLDERS = 10_000


@dataclass(frozen=True)
class OutputOptions:
    shuffle: bool = False
    seed: int = 0
    files: int | Literal["per-input"] | None = None
    partition_by: tuple[str, ...] = ()
    row_group_rows: int | None = None
    codec: str | None = None
    format: FormatName = "parquet"

    @property
    def kind(self) -> Format:
        return format_named(self.format)

    def check(self, outputs: Sequence[Feature], folder: str) -> None:
        """As far as the columns are known: before a fit, a later check may find more."""
        kind = self.kind
        for flag in ("files", "partition_by", "row_group_rows"):
            if getattr(self, flag) and flag not in kind.flags:
                raise EtlError(f"{kind.subject} excludes --{flag.replace('_', '-')}")
        if self.codec not in (None, *kind.codecs):
            raise EtlError(f"{kind.subject} takes --codec {' or '.join(kind.codecs)}, not {self.codec}")
        if isinstance(kind, MatrixFormat) and files.is_remote(folder):
            raise EtlError(f"{folder}: {kind.subject} is written in place, so it needs a folder on a disk")
        stored = kind.adapted(list(map(_as_if_fitted, outputs)))
        if isinstance(kind, MatrixFormat):
            kind.matrices([field for field, _ in stored], 0, 0)
        if self.partition_by and self.files:
            raise EtlError("--partition-by decides the files, so it excludes --files")
        fields = {field.name: field for field, _ in outputs}
        for name in self.partition_by:
            if name not in fields:
                raise EtlError(f'--partition-by: the output has no column "{name}"; {suggestion(name, fields)}')
            dtype = fields[name].type
            if not (pa.types.is_integer(dtype) or dtype in (pa.string(), pa.bool_(), pa.date32(), pa.null())):
                raise EtlError(f"--partition-by takes integers, strings and dates, but {fields[name].described()}")
        if set(fields) <= set(self.partition_by):
            raise EtlError("--partition-by leaves no column for the files")


def _as_if_fitted(feature: Feature) -> Feature:
    """Ids have no bound until their vocabulary is learnt."""
    field, x = feature
    awaits_bound = field.cardinality is None and Tag.CATEGORICAL in field.tags
    if awaits_bound and any(isinstance(node, Unfitted) for node in walk([x])):
        return Feature(replace(field, cardinality=1), x)
    return feature


class Part(NamedTuple):
    number: int
    rows: int | None  # None for all that come, and no file if none do
    first_row: int = 0  # in the output, if the earlier parts' rows are known


def part_name(number: int, suffix: str = ".parquet") -> str:
    return f"part_{number:05}{suffix}"


@dataclass(frozen=True)
class Sink:
    workspace: Workspace
    folder: str
    schema: pa.Schema
    options: OutputOptions
    kind: StreamedFormat
    batch_rows: int
    _encoded: dict[pa.Schema, pa.Schema] = field(default_factory=dict)
    _started: list[str] = field(default_factory=list)  # the files, in this process

    @property
    def takes_codes(self) -> bool:
        return self.kind.takes_codes and not self._cuts_batches

    @property
    def _cuts_batches(self) -> bool:
        return bool(self.options.row_group_rows or self.options.partition_by)

    def write(self, parts: Sequence[Part], batches: Iterator[Batch]) -> dict[str, int]:
        """Deal the rows out to consecutive parts. Returns the rows of each file."""
        if parts[0].rows is None:
            if (first := next(batches, None)) is None:
                return {}
            batches = _after(first, batches)
            del first
        names = [part_name(part.number, self.kind.suffix_for(self.options.codec)) for part in parts]
        if len(parts) == 1 and not self._cuts_batches:
            return self._write_file(names[0], self.schema, batches)  # never leaving the device
        rows = RowStream(self.workspace.backend.to_record_batch(batch, self.schema) for batch in batches)
        written: dict[str, int] = {}
        for part, name in zip(parts, names, strict=True):
            if self.options.partition_by:
                written |= self._write_folders(name, rows.take(part.rows, self.batch_rows))
            else:
                written |= self._write_rows(name, self.schema, rows, part.rows)
        rows.finish()
        return written

    def _write_file(self, name: str, schema: pa.Schema, batches: Iterable[Batch]) -> dict[str, int]:
        encoding, batches, written = Encoding(self.options.codec, self.options.row_group_rows), iter(batches), {name: 0}
        if (first := next(batches, None)) is not None:
            # Ever fewer files are sampled. The first cannot speak for all, since a log's first windows are empty.
            self._started.append(name)
            if len(self._started).bit_count() == 1 or schema not in self._encoded:
                self._encoded[schema] = self.kind.encoded(self.workspace, schema, first)
            schema, batches = self._encoded[schema], _after(first, batches)
            del first

        def counted(batch: Batch) -> Batch:
            written[name] += batch.rows
            return batch

        self.kind.write(self.workspace, f"{self.folder}/{name}", schema, map(counted, batches), encoding)
        return written

    def _write_rows(self, name: str, schema: pa.Schema, rows: "RowStream", count: int | None) -> dict[str, int]:
        return self._write_file(
            name, schema, map(Batch.of, rows.take(count, self.options.row_group_rows or self.batch_rows))
        )

    def _write_folders(self, name: str, batches: Iterator[pa.RecordBatch]) -> dict[str, int]:
        """Rows are spilled by folder first, so only one file is ever open."""
        by, folders = self.options.partition_by, dict[tuple[str, ...], int]()
        with spilling(self.workspace) as writer:
            for batch in batches:
                writer.add(batch.drop_columns(list(by)), _folder_numbers(batch, by, folders))
        reader, written = SpillReader(writer.paths), dict[str, int]()
        schema = pa.schema(field for field in self.schema if field.name not in by)
        for path, number in folders.items():
            for depth in range(len(path)):
                files.make_folder("/".join([self.folder, *path[: depth + 1]]))
            alone = range(number, number + 1)
            rows = RowStream(reader.read(alone, self.workspace.batch_bytes))
            written |= self._write_rows("/".join([*path, name]), schema, rows, reader.size(alone).rows)
        discard(writer.paths)
        return written


def _after(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    """`chain` would hold on to the first."""
    yield first
    del first
    yield from rest


def _folder_numbers(batch: pa.RecordBatch, by: Sequence[str], folders: dict[tuple[str, ...], int]) -> Array:
    """Each row's folder, as its number in `folders`, to which new ones are added."""
    groups = np.zeros(len(batch), np.int64)
    for name in by:
        column = batch[name].cast(pa.string()) if pa.types.is_null(batch[name].type) else batch[name]
        codes = from_arrow(column.dictionary_encode("encode").indices).array
        _, examples, groups = np.unique(groups * len(batch) + codes, return_index=True, return_inverse=True)
    texts = [batch[name].take(examples[: MAX_PARTITION_FOLDERS + 1]).cast(pa.string()).to_pylist() for name in by]
    numbers = [
        folders.setdefault(tuple(map(_folder_name, by, values)), len(folders)) for values in zip(*texts, strict=True)
    ]
    if len(folders) > MAX_PARTITION_FOLDERS:
        raise EtlError(f"--partition-by {','.join(by)} gives more than the limit of {MAX_PARTITION_FOLDERS:,} folders")
    return np.array(numbers)[groups]


def _folder_name(column: str, value: str | None) -> str:
    name = f"{quote(column, safe='')}={HIVE_NULL if value is None else quote(value, safe='')}"
    if value == HIVE_NULL or len(name) > 255:
        raise EtlError(f'--partition-by: "{column}" holds {value!r:.60}, which cannot name a folder')
    return f"%{ord(name[0]):02X}{name[1:]}" if name[0] in "_." else name  # Readers skip such folders.


class RowStream:
    """A stream of rows that can be cut anywhere."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._rest: pa.RecordBatch | None = None

    def take(self, count: int | None, batch_rows: int) -> Iterator[pa.RecordBatch]:
        """None takes all that are left."""
        for left in range(sys.maxsize if count is None else count, 0, -batch_rows):
            if not (pieces := self._next(min(left, batch_rows))):
                return
            yield pieces[0] if len(pieces) == 1 else pa.concat_batches(pieces)

    def finish(self) -> None:
        """Lets the source run its last checks."""
        extra = next(self._batches, None)
        assert extra is None and not self._rest, "the parts must hold every row"

    def _next(self, count: int) -> list[pa.RecordBatch]:
        pieces = []
        while count and (batch := self._rest or next(self._batches, None)) is not None:
            pieces.append(batch[:count])
            self._rest, count = batch[count:] or None, count - len(pieces[-1])
        return pieces
