"""What a task works with, wherever it runs."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow as pa

from etlcli import profiling
from etlcli.backends import Device, load_backend
from etlcli.backends.base import Backend
from etlcli.backends.column import Batch
from etlcli.backends.columns import size_of
from etlcli.backends.files import Encoding, HeldRows, Piece, joined, windows
from etlcli.store import files, remote_parquet


@dataclass(frozen=True)
class Workspace:
    device: Device
    spill: str  # a folder that every task of the run can read
    fitted: str  # the folder of the fitted workflow
    batch_bytes: int  # a task holds a few pieces of data of this size
    table_bytes: int  # and hash tables, or rows being put in order, up to this size
    fresh: tuple[str, ...] = ()  # the stems of tables that were learnt for this run alone, and are in the spill folder

    @classmethod
    def for_reading(cls, fitted: str) -> "Workspace":
        """On the host, outside any job."""
        return cls("cpu", "", fitted, 32 << 20, 32 << 20)

    @property
    def backend(self) -> Backend:
        return load_backend(self.device)

    @property
    def salt(self) -> int:
        """The spill folder's name is random, and the same for all tasks of a run, and once it is resumed."""
        return int.from_bytes(hashlib.sha256(self.spill.encode(errors="replace")).digest()[:8]) >> 1

    def folder_of(self, file: str) -> str:
        return self.spill if PurePath(file).stem in self.fresh else self.fitted

    def read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str] = ()
    ) -> Iterator[Batch]:
        """`Backend.read`, from a disk or a store."""
        batches = self._read(pieces, schema, batch_rows, codable)
        return profiling.each_spent_on(profiling.READ, batches, lambda batch: size_of(batch.columns.values()))

    def _read(
        self, pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int, codable: Collection[str]
    ) -> Iterator[Batch]:
        if pieces and isinstance(held := pieces[0].file, HeldRows):
            for [piece] in windows(pieces, batch_rows, most_pieces=1):
                yield held.batch(self.backend, piece.start, piece.start + piece.rows, schema)
            return
        if not any(files.is_remote(piece.file.path) for piece in pieces):
            yield from self.backend.read(pieces, schema, batch_rows, codable)
            return
        groups = [group for piece in pieces for group in piece.by_row_group()]
        for window in windows(groups, max(batch_rows, *(group.rows for group in groups)), most_pieces=64):
            with remote_parquet.fetched(joined(window), schema.names, self.spill) as local:
                yield from self.backend.read(local, schema, batch_rows, codable)

    def write(self, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding) -> None:
        """The file appears whole or not at all."""
        with profiling.spent_on(profiling.WRITE), files.writing(path, self.spill, sync=True) as local:
            self.backend.write(local, schema, batches, encoding)
