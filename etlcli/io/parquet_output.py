"""How the output's rows are laid out in Parquet files."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Array, Batch
from etlcli.backends.encodings import with_encodings
from etlcli.backends.files import Encoding
from etlcli.errors import EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.discovery import HIVE_NULL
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

    def check(self, outputs: Sequence[Field]) -> None:
        if self.partition_by and self.files:
            raise EtlError("--partition-by decides the files, so it excludes --files")
        fields = {field.name: field for field in outputs}
        for name in self.partition_by:
            if name not in fields:
                raise EtlError(f'--partition-by: the output has no column "{name}"; {suggestion(name, fields)}')
            dtype = fields[name].type
            if not (pa.types.is_integer(dtype) or dtype in (pa.string(), pa.bool_(), pa.date32(), pa.null())):
                raise EtlError(f"--partition-by takes integers, strings and dates, but {fields[name].described()}")
        if set(fields) <= set(self.partition_by):
            raise EtlError("--partition-by leaves no column for the files")


class Part(NamedTuple):
    number: int
    rows: int | None  # None for all that come, and no file if none do


def part_name(number: int) -> str:
    return f"part_{number:05}.parquet"


@dataclass(frozen=True)
class Sink:
    workspace: Workspace
    folder: str
    schema: pa.Schema
    options: OutputOptions
    batch_rows: int
    rows_vary: bool  # whether they are other than the input's
    _encoded: dict[pa.Schema, pa.Schema] = field(
        default_factory=dict
    )  # a cache: a process samples only its first files

    def write(self, parts: Sequence[Part], batches: Iterator[Batch]) -> list[str]:
        """Deal the rows out to consecutive parts. Returns the names of the files."""
        if parts[0].rows is None:
            if (first := next(batches, None)) is None:
                return []
            batches = _after(first, batches)
            del first
        if len(parts) == 1 and not (self.options.row_group_rows or self.options.partition_by):
            return [self._write_file(part_name(parts[0].number), self.schema, batches)]  # never leaving the device
        rows = RowStream(self.workspace.backend.to_record_batch(batch, self.schema) for batch in batches)
        names = []
        for part in parts:
            if self.options.partition_by:
                names += self._write_folders(part_name(part.number), rows.take(part.rows, self.batch_rows))
            else:
                names.append(self._write_rows(part_name(part.number), self.schema, rows, part.rows))
        rows.finish()
        return names

    def _write_file(self, name: str, schema: pa.Schema, batches: Iterable[Batch]) -> str:
        encoding, batches = Encoding(self.options.codec, self.options.row_group_rows), iter(batches)
        if (first := next(batches, None)) is not None:
            if schema not in self._encoded:
                self._encoded[schema] = with_encodings(self.workspace.backend, schema, first)
            schema, batches = self._encoded[schema], _after(first, batches)
            del first
        self.workspace.write(f"{self.folder}/{name}", schema, batches, encoding)
        return name

    def _write_rows(self, name: str, schema: pa.Schema, rows: "RowStream", count: int | None) -> str:
        return self._write_file(
            name, schema, map(Batch.of, rows.take(count, self.options.row_group_rows or self.batch_rows))
        )

    def _write_folders(self, name: str, batches: Iterator[pa.RecordBatch]) -> list[str]:
        """Rows are spilled by folder first, so only one file is ever open."""
        by, folders = self.options.partition_by, dict[tuple[str, ...], int]()
        with spilling(self.workspace) as writer:
            for batch in batches:
                writer.add(batch.drop_columns(list(by)), _folder_numbers(batch, by, folders))
        reader, names = SpillReader(writer.paths), []
        schema = pa.schema(field for field in self.schema if field.name not in by)
        for path, number in folders.items():
            for depth in range(len(path)):
                files.make_folder("/".join([self.folder, *path[: depth + 1]]))
            alone = range(number, number + 1)
            rows = RowStream(reader.read(alone, self.workspace.batch_bytes))
            names.append(self._write_rows("/".join([*path, name]), schema, rows, reader.size(alone).rows))
        discard(writer.paths)
        return names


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
