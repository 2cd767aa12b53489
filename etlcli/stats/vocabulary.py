"""A fitted vocabulary: its file, and the index that answers lookups."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, PrivateAttr

from etlcli import dtypes
from etlcli.backends import arrow_parquet, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column, Strings
from etlcli.backends.files import DELTA_ENCODED, PLAIN_ENCODED, Piece
from etlcli.backends.key_index import KeyIndex
from etlcli.errors import EtlError
from etlcli.stats.base import Fit

_GROUP_BYTES = 1 << 27


class Vocabulary(Fit):
    kind: Literal["vocabulary"] = "vocabulary"
    file: Annotated[str, Field(pattern=r"^vocabularies/[A-Za-z0-9_-]+\.parquet$")]
    key_type: str
    first_id: int
    size: int
    missing_count: int
    rare_count: int  # occurrences of the values that freq_threshold or max_size left out
    checksum: str

    _folder: Path = PrivateAttr()
    _values: Array | Strings | None = PrivateAttr(None)  # spares a fresh fit from reading its own file
    _index: KeyIndex | None = PrivateAttr(None)

    def identity(self) -> object:
        return [self.size, self.missing_count, self.rare_count, self.checksum]

    @staticmethod
    def checksum_of(backend: Backend, values: Array | Strings) -> str:
        """Depends on every value and its place, and not on how the file encodes them."""
        if not isinstance(values, Strings) and values.dtype.kind == "f":
            values = values.astype(np.float64).view(np.int64)
        hashes = keys.xxh64(backend, values)
        hashes *= backend.xp.arange(1, 2 * len(values) + 1, 2, dtype=np.uint64)
        return f"{int(hashes.sum()):016x}"

    def save(self, backend: Backend, folder: Path, values: Array | Strings, counts: Array) -> None:
        self._folder, self._values = folder, values
        key_type = dtypes.from_name(self.key_type)
        schema = pa.schema(
            [
                pa.field("id", pa.int64(), False, DELTA_ENCODED),
                pa.field("value", key_type, pa.types.is_null(key_type), PLAIN_ENCODED),
                pa.field("count", pa.int64(), False, DELTA_ENCODED),
            ]
        )

        def batch(start: int, end: int) -> Batch:
            ids = backend.xp.arange(self.first_id + start, self.first_id + end, dtype=np.int64)
            arrays = (ids, keys.between(values, start, end), counts[start:end])
            return Batch(end - start, dict(zip(schema.names, map(Column, arrays), strict=True)))

        key_bytes = len(values.data) // max(self.size, 1) if isinstance(values, Strings) else 8
        step = max(_GROUP_BYTES // (key_bytes + 16), 1)
        path = folder / self.file
        path.parent.mkdir(exist_ok=True)
        backend.write(path, schema, (batch(at, min(at + step, self.size)) for at in range(0, self.size, step)))

    def attach(self, folder: Path) -> None:
        """Say where a stored vocabulary is."""
        if not (folder / self.file).is_file():
            raise EtlError(f"{folder / self.file}: this vocabulary of the fitted workflow is missing")
        self._folder = folder

    def load(self, backend: Backend) -> None:
        """Make ready for `ids`."""
        if self._index is None:
            self._index = KeyIndex.of(backend, self._read(backend) if self._values is None else self._values)
            self._values = None

    def ids(self, column: Column, unknown: int, missing: int) -> Array:
        assert self._index is not None, "load() comes first"
        return self._index.find(column, self.first_id, unknown, missing)

    def _read(self, backend: Backend) -> Array | Strings:
        path = self._folder / self.file
        file = arrow_parquet.describe(str(path))
        if "value" in file.types:
            schema = pa.schema([("value", dtypes.from_name(self.key_type))])
            batches = backend.read([Piece(file, 0, file.rows)], schema, max([1, *file.row_groups]))
            parts = [batch.columns["value"].values for batch in batches]
            values = keys.concatenate(backend, parts) if parts else backend.xp.empty(0, np.int64)
            if len(values) == self.size and self.checksum_of(backend, values) == self.checksum:
                return values
        raise EtlError(f"{path}: this is not the vocabulary that the workflow was fitted with; it has been changed")
