"""A Parquet file of the fitted workflow with a row for each key, in the column `value`."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import PurePath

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


class KeyFile(Fit):
    file: str
    key_type: str
    first_id: int
    size: int = Field(description="The number of keys.")
    text_bytes: int = Field(description="The length of all string keys together.")
    checksum: str = Field(description="The sum of XXH64(key) * (2 * position + 1), modulo 2^64, in hex.")

    @property
    def rows(self) -> int:
        return self.size

    @property
    def stem(self) -> str:
        return PurePath(self.file).stem

    @abstractmethod
    def stored(self, name: str) -> pa.Field:
        """One of its other columns."""

    @abstractmethod
    def bytes_of(self, name: str) -> int:
        """What all of that column takes in memory."""

    def entry(self, folder: str) -> files.Entry:
        if (entry := files.describe(f"{folder}/{self.file}")) is None:
            raise EtlError(
                f"{folder}/{self.file}: this {getattr(self, 'kind', 'file')} of the fitted workflow is missing"
            )
        return entry

    def read(self, workspace: Workspace, rows: range) -> Iterator[Array | Strings]:
        """The keys at these positions, in order."""
        for [column] in self._blocks(
            workspace, [pa.field("value", dtypes.from_name(self.key_type))], self.text_bytes, rows
        ):
            yield column.values

    def read_columns(self, workspace: Workspace, names: Sequence[str], rows: range) -> list[Column]:
        fields = list(map(self.stored, names))
        if not rows:
            return [columns.all_missing(workspace.backend, field.type, 0) for field in fields]
        blocks = self._blocks(workspace, fields, sum(map(self.bytes_of, names)), rows)
        return [columns.concatenate(workspace.backend, parts) for parts in zip(*blocks, strict=True)]

    def _blocks(self, workspace: Workspace, fields: list[pa.Field], size: int, rows: range) -> Iterator[list[Column]]:
        folder = workspace.folder_of(self.file)
        file = remote_parquet.describe(KeyFile.entry(self, folder))
        if any(field.name not in file.types for field in fields) or file.rows != self.rows:
            raise self.changed(folder)
        pieces = [Piece(file, rows.start, len(rows))]
        for batch in workspace.read(pieces, pa.schema(fields), batch_rows_for(workspace, self.size, size)):
            yield [batch.columns[field.name] for field in fields]

    def verify(self, workspace: Workspace, total: int) -> None:
        """`total` is the sum of the `Checksum`s of all the keys."""
        if in_hex(total) != self.checksum:
            raise self.changed(workspace.folder_of(self.file))

    def changed(self, folder: str) -> EtlError:
        return EtlError(f"{folder}/{self.file}: is not the file that was fitted; it was changed")


def batch_rows_for(workspace: Workspace, rows: int, text_bytes: int) -> int:
    return max(min(workspace.batch_bytes, 1 << 27) // (32 + text_bytes // max(rows, 1)), 1)


def in_hex(checksum: int) -> str:
    return f"{checksum % 2**64:016x}"


class Checksum:
    """Depends on every key and its position, and not on how the file encodes them."""

    def __init__(self, backend: Backend, first_position: int = 0) -> None:
        self._backend, self.total, self.next_position = backend, 0, first_position

    def add(self, values: Array | Strings) -> None:
        start, self.next_position = self.next_position, self.next_position + len(values)
        hashes = keys.hash_by_value(self._backend, values)
        hashes *= self._backend.xp.arange(2 * start + 1, 2 * self.next_position + 1, 2, dtype=np.uint64)
        self.total += int(hashes.sum())
