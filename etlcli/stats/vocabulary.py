"""A fitted vocabulary and its file."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from etlcli import dtypes
from etlcli.backends import keys
from etlcli.backends.column import Batch, Column
from etlcli.backends.files import DELTA_ENCODED, PLAIN_ENCODED, Encoding
from etlcli.stats.key_file import SUFFIX, Checksum, KeyFile, batch_rows_for, in_hex, stamp_of
from etlcli.stats.ranking import Counted
from etlcli.store import files
from etlcli.store.key_spill import read_keys, spilling_keys, text_bytes_of
from etlcli.store.spill import SpillReader, discard
from etlcli.store.workspace import Workspace

_File = Annotated[str, Field(pattern=r"^vocabularies/[A-Za-z0-9_-]+\.pqt$")]


class RareKeys(KeyFile):
    """Those below freq_threshold, with their counts so far, in no order."""

    file: _File

    def identity(self) -> object:
        return self.size


class Vocabulary(KeyFile):
    kind: Literal["vocabulary"] = "vocabulary"
    file: _File
    counted: int = Field(description="All occurrences, the missing ones too.")
    missing_count: int
    rare_count: int = Field(description="Occurrences of the keys that freq_threshold or max_size left out.")
    unused_ids: int = Field(0, description="Those before `first_id` that nothing gets. Only an import leaves any.")
    is_full: bool = Field(False, description="Whether it has reached its max_size or capacity.")
    rare: RareKeys | None = None

    @property
    def gives_ids(self) -> bool:
        """As Categorify's does. Other ops count keys too, for themselves."""
        return self.first_id > 0

    @property
    def with_others(self) -> list[KeyFile]:
        return [self, self.rare] if self.rare else [self]

    @property
    def unknown_ids(self) -> int:
        return super().unknown_ids - self.unused_ids

    def identity(self) -> object:
        return [self.size, self.missing_count, self.rare_count, self.checksum, self.first_id]


class Rare:
    """Gathers the keys that a threshold leaves out."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._held, self._paths = workspace, list[Counted](), list[str]()

    def add(self, part: Counted, hold: bool) -> None:
        if hold and len(part[1]):
            self._held.append(part)
        elif len(part[1]):
            with spilling_keys(self._workspace) as writer:
                writer.add(*part, range(1))
            self._paths += writer.paths

    def written(self, stem: str, key_type: pa.DataType) -> RareKeys | None:
        if not self._held and not self._paths:
            return None
        parts = chain(self._held, read_keys(self._workspace, SpillReader(self._paths), range(1)))
        written = write_vocabulary(self._workspace, f"rare-{stem}", key_type, 0, parts, 0, 0)
        return RareKeys(**{name: getattr(written, name) for name in RareKeys.model_fields})

    def discard(self) -> None:
        discard(self._paths)
        self._held, self._paths = [], []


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
            step = batch_rows_for(workspace, len(counts), text_bytes_of(values))
            for start in range(0, len(counts), step):
                end = min(start + step, len(counts))
                ids = workspace.backend.xp.arange(end - start, dtype=np.int64) + (first_id + checksum.next_position)
                arrays = (ids, keys.between(values, start, end), counts[start:end])
                checksum.add(arrays[1])
                yield Batch(end - start, dict(zip(schema.names, map(Column, arrays), strict=True)))
            del values, counts

    file = f"vocabularies/{file_stem}{SUFFIX}"
    files.make_folder(f"{workspace.folder_of(file)}/vocabularies")
    workspace.write(f"{workspace.folder_of(file)}/{file}", schema, batches(), Encoding())
    return Vocabulary(
        file=file,
        key_type=dtypes.name_of(key_type),
        first_id=first_id,
        size=checksum.next_position,
        text_bytes=text_bytes,
        counted=rows,
        missing_count=rows - present,
        rare_count=present - occurrences,
        checksum=in_hex(checksum.total),
        **stamp_of(f"{workspace.folder_of(file)}/{file}"),
    )
