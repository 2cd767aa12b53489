"""A Parquet file of the fitted workflow with a row for each key, in the column `value`."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from etlcli import dtypes
from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.files import Piece
from etlcli.errors import EtlError
from etlcli.stats.base import Fit
from etlcli.store import files, remote_parquet
from etlcli.store.workspace import Workspace

SUFFIX = ".pqt"
"""Dask, Merlin and `**` globs would take a file named .parquet, anywhere inside an output, for some of its rows."""

MISSING_ID = 1
FIRST_UNKNOWN_ID = 2

KEYS = ""
"""Stands for the column `value`, since a table may have another column of that name."""


class KeyFile(Fit):
    file: str
    key_type: str
    first_id: int = Field(ge=0, lt=2**31)
    size: int = Field(ge=0, lt=2**31, description="The number of keys.")
    text_bytes: int = Field(ge=0, lt=2**63, description="The length of all string keys together.")
    checksum: str = Field(description="The sum of XXH64(key) * (2 * position + 1), modulo 2^64, in hex.")
    file_bytes: int
    sha256: str = Field(description="Of the file.")

    @property
    def rows(self) -> int:
        return self.size

    @property
    def unknown_ids(self) -> int:
        """How many ids the keys that it lacks are spread over."""
        return self.first_id - FIRST_UNKNOWN_ID

    @property
    def with_others(self) -> list["KeyFile"]:
        """Itself, and any that go with it."""
        return [self]

    @property
    def stem(self) -> str:
        return PurePath(self.file).stem

    def stored(self, name: str) -> pa.Field:
        return pa.field("value", dtypes.from_name(self.key_type)) if name == KEYS else pa.field(name, pa.int64())

    def bytes_of(self, name: str) -> int:
        """What all of that column takes in memory."""
        return 8 * self.size + (self.text_bytes if name == KEYS else 0)

    def entry(self, folder: str) -> files.Entry:
        if (entry := files.describe(f"{folder}/{self.file}")) is None:
            raise EtlError(
                f"{folder}/{self.file}: this {getattr(self, 'kind', 'file')} of the fitted workflow is missing"
            )
        if entry.size != self.file_bytes:
            raise self.changed(folder)
        return entry

    def intact(self, folder: str) -> files.Entry:
        """Every byte is checked, once in each process."""
        if _sha256_of(entry := self.entry(folder)) != self.sha256:
            raise self.changed(folder)
        return entry

    def read(self, workspace: Workspace, rows: range) -> Iterator[Array | Strings]:
        """The keys at these positions, in order."""
        return (column.values for [column] in self.blocks(workspace, [KEYS], rows))

    def read_columns(self, workspace: Workspace, names: Sequence[str], rows: range) -> list[Column]:
        if not rows:
            return [columns.all_missing(workspace.backend, self.stored(name).type, 0) for name in names]
        blocks = self.blocks(workspace, names, rows)
        return [columns.concatenate(workspace.backend, parts) for parts in zip(*blocks, strict=True)]

    def blocks(self, workspace: Workspace, names: Sequence[str], rows: range) -> Iterator[list[Column]]:
        folder, fields, size = (
            workspace.folder_of(self.file),
            list(map(self.stored, names)),
            sum(map(self.bytes_of, names)),
        )
        file = remote_parquet.describe(self.intact(folder))
        if any(field.name not in file.types for field in fields) or file.rows != self.rows:
            raise self.changed(folder)
        pieces = [Piece(file, rows.start, len(rows))]
        for batch in workspace.read(pieces, pa.schema(fields), batch_rows_for(workspace, self.size, size)):
            yield [batch.columns[field.name] for field in fields]

    def changed(self, folder: str) -> EtlError:
        return EtlError(f"{folder}/{self.file}: is not the file that was fitted; it was changed")


def _sha256_of(entry: files.Entry) -> str:
    return _known_sha256(entry, None if files.is_remote(entry.path) else os.stat(entry.path).st_ctime_ns)


@lru_cache(1 << 12)
def _known_sha256(entry: files.Entry, changed_at: int | None) -> str:
    return files.sha256(entry)


def stamp_of(path: str) -> dict[str, Any]:
    """What a `KeyFile` records of its file's bytes."""
    return {"file_bytes": (entry := files.entry(path)).size, "sha256": _sha256_of(entry)}


def batch_rows_for(workspace: Workspace, rows: int, text_bytes: int) -> int:
    return max(min(workspace.batch_bytes, 1 << 27) // (32 + text_bytes // max(rows, 1)), 1)


def in_hex(checksum: int) -> str:
    return f"{checksum % 2**64:016x}"


class Checksum:
    """Depends on every key and its position, and not on how the file encodes them."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.total, self.next_position = backend, 0, 0

    def add(self, values: Array | Strings) -> None:
        start, self.next_position = self.next_position, self.next_position + len(values)
        hashes = keys.hash_by_value(self._backend, values)
        hashes *= self._backend.xp.arange(2 * start + 1, 2 * self.next_position + 1, 2, dtype=np.uint64)
        self.total += int(hashes.sum())
