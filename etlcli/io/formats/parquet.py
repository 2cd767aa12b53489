"""Parquet, with the schema that the Merlin libraries read."""

from collections.abc import Iterable, Mapping
from typing import ClassVar

import pyarrow as pa

from etlcli.backends.column import Batch
from etlcli.backends.encodings import with_encodings
from etlcli.backends.files import DELTA_ENCODED, PLAIN_COMPRESSED, Encoding
from etlcli.io.folders import Draft
from etlcli.io.formats.base import StreamedFormat
from etlcli.io.merlin_schema import save_merlin_schema
from etlcli.io.schema import OutputSchema
from etlcli.store.workspace import Workspace


class Parquet(StreamedFormat):
    suffix = ".parquet"
    takes_codes = True
    flags: ClassVar[tuple[str, ...]] = ("files", "partition_by", "row_group_rows")
    codecs: ClassVar[tuple[str, ...]] = ("none", "snappy", "zstd", "gzip", "lz4")

    def encoded(self, workspace: Workspace, schema: pa.Schema, first: Batch) -> pa.Schema:
        return with_encodings(workspace.backend, schema, first)

    def write(
        self, workspace: Workspace, path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding
    ) -> None:
        workspace.write(path, schema, batches, encoding)

    def finish(self, draft: Draft, schema: OutputSchema, rows_by_file: Mapping[str, int]) -> None:
        save_merlin_schema(schema, draft.folder)


class ForOldCudf(Parquet):
    """Merlin and HugeCTR on a GPU read with the cuDF of their day, and before 23.10 that cannot decode delta pages."""

    codecs = ("none", "snappy", "zstd", "gzip")

    def encoded(self, workspace: Workspace, schema: pa.Schema, first: Batch) -> pa.Schema:
        chosen = super().encoded(workspace, schema, first)
        return pa.schema(x.with_metadata(PLAIN_COMPRESSED) if x.metadata == DELTA_ENCODED else x for x in chosen)
