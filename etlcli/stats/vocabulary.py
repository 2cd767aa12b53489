"""A fitted vocabulary and its file."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column, Strings
from etlcli.backends.files import DELTA_ENCODED, PLAIN_ENCODED, Encoding, Piece
from etlcli.errors import EtlError
from etlcli.stats.base import Fit
from etlcli.stats.ranking import Counted
from etlcli.store import files, remote_parquet
from etlcli.store.key_spill import text_bytes_of
from etlcli.store.workspace import Workspace


class Vocabulary(Fit):
    kind: Literal["vocabulary"] = "vocabulary"
    file: Annotated[str, Field(pattern=r"^vocabularies/[A-Za-z0-9_-]+\.parquet$")]
    key_type: str
    first_id: int
    size: int
    text_bytes: int = Field(description="The length of all string keys together.")
    missing_count: int
    rare_count: int = Field(description="Occurrences of the keys that freq_threshold or max_size left out.")
    checksum: str = Field(description="The sum of XXH64(key) * (2 * position + 1), modulo 2^64, in hex.")

    def identity(self) -> object:
        return [self.size, self.missing_count, self.rare_count, self.checksum]

    def entry(self, folder: str) -> files.Entry:
        if (entry := files.describe(f"{folder}/{self.file}")) is None:
            raise EtlError(f"{folder}/{self.file}: this vocabulary of the fitted workflow is missing")
        return entry

    def read(self, workspace: Workspace, rows: range) -> Iterator[Array | Strings]:
        """The keys at these positions, in order."""
        file = remote_parquet.describe(self.entry(workspace.fitted))
        if "value" not in file.types or file.rows != self.size:
            raise self._changed(workspace)
        schema = pa.schema([("value", dtypes.from_name(self.key_type))])
        batch_rows = _batch_rows(workspace, self.size, self.text_bytes)
        for batch in workspace.read([Piece(file, rows.start, len(rows))], schema, batch_rows):
            yield batch.columns["value"].values

    def verify(self, workspace: Workspace, total: int) -> None:
        """`total` is the sum of the `Checksum`s of all the keys."""
        if _in_hex(total) != self.checksum:
            raise self._changed(workspace)

    def _changed(self, workspace: Workspace) -> EtlError:
        return EtlError(f"{workspace.fitted}/{self.file}: is not the vocabulary that was fitted; it was changed")


def write_vocabulary(
    workspace: Workspace,
    file_stem: str,
    key_type: pa.DataType,
    first_id: int,
    ranked: Iterator[Counted],
    rows: int,
    present: int,
) -> Vocabulary:
    """`present` of the `rows` values that were counted were not missing."""
    schema = pa.schema(
        [
            pa.field("id", pa.int64(), False, DELTA_ENCODED),
            pa.field("value", key_type, pa.types.is_null(key_type), PLAIN_ENCODED),
            pa.field("count", pa.int64(), False, DELTA_ENCODED),
        ]
    )
    checksum, text_bytes, occurrences = Checksum(workspace.backend), 0, 0

    def batches() -> Iterator[Batch]:
        nonlocal text_bytes, occurrences
        for values, counts in ranked:
            text_bytes += text_bytes_of(values)
            occurrences += int(counts.sum())
            step = _batch_rows(workspace, len(counts), text_bytes_of(values))
            for start in range(0, len(counts), step):
                end = min(start + step, len(counts))
                ids = workspace.backend.xp.arange(end - start, dtype=np.int64) + (first_id + checksum.next_position)
                arrays = (ids, keys.between(values, start, end), counts[start:end])
                checksum.add(arrays[1])
                yield Batch(end - start, dict(zip(schema.names, map(Column, arrays), strict=True)))
            del values, counts

    file = f"vocabularies/{file_stem}.parquet"
    files.make_folder(f"{workspace.fitted}/vocabularies")
    workspace.write(f"{workspace.fitted}/{file}", schema, batches(), Encoding())
    return Vocabulary(
        file=file,
        key_type=dtypes.name_of(key_type),
        first_id=first_id,
        size=checksum.next_position,
        text_bytes=text_bytes,
        missing_count=rows - present,
        rare_count=present - occurrences,
        checksum=_in_hex(checksum.total),
    )


def _batch_rows(workspace: Workspace, size: int, text_bytes: int) -> int:
    return max(min(workspace.batch_bytes, 1 << 27) // (32 + text_bytes // max(size, 1)), 1)


def _in_hex(checksum: int) -> str:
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
