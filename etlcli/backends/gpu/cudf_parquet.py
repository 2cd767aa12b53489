"""Parquet through cuDF, decoded and encoded on the device."""

import io
from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any, BinaryIO

import pyarrow as pa
import pylibcudf as plc

from etlcli import dtypes
from etlcli.backends.column import Batch, Column
from etlcli.backends.files import DELTA_ENCODED, PLAIN_COMPRESSED, PLAIN_ENCODED, Encoding, Piece
from etlcli.backends.gpu.cudf_columns import STREAM, from_cudf, has_type, to_cudf

_Encoding = plc.io.types.ColumnEncoding


def read(pieces: Sequence[Piece], schema: pa.Schema) -> dict[str, Column]:
    """Those columns that cuDF reads as the wanted type. The pieces must be consecutive."""
    fields = [field for field in schema if _is_readable(field, pieces)]
    # Of a page of several gzip members, cuDF unpacks the first and leaves the rest as whatever was in memory.
    if not fields or any(piece.file.has_gzip for piece in pieces):
        return {}
    # One call decodes many files at once, if they have one schema.
    runs = groupby(pieces, key=lambda piece: piece.file.layout)
    try:
        tables = [_read_alike(list(run), [field.name for field in fields]) for _, run in runs]
    except (RuntimeError, ValueError):
        return {}  # A codec that cuDF lacks, or a damaged file: Arrow reads the one and names the other.
    columns = {}
    for field in fields:
        parts = [table[field.name] for table in tables if field.name in table]
        if len(parts) == len(tables) and all(has_type(part, field.type) for part in parts):
            whole = parts[0] if len(parts) == 1 else plc.concatenate.concatenate(parts, STREAM)
            columns[field.name] = from_cudf(whole, field.type)
    return columns


def _is_readable(field: pa.Field, pieces: Sequence[Piece]) -> bool:
    if not dtypes.is_computable(field.type) or pa.types.is_null(dtypes.element(field.type)):
        return False
    return all(piece.file.stores(field.name, field.type) for piece in pieces)


def _read_alike(pieces: list[Piece], names: list[str]) -> dict[str, plc.Column]:
    source = plc.io.SourceInfo([piece.file.path for piece in pieces])
    options = plc.io.parquet.ParquetReaderOptions.builder(source).use_pandas_metadata(False).column_names(names).build()
    rows = sum(piece.rows for piece in pieces)
    if rows < sum(piece.file.rows for piece in pieces):
        options.set_skip_rows(pieces[0].start)
        options.set_num_rows(rows)
    table = plc.io.parquet.read_parquet(options, STREAM)
    return dict(zip(table.column_names(False), table.columns, strict=True))


def can_write(schema: pa.Schema, encoding: Encoding) -> bool:
    return encoding.codec in (None, *_CODECS) and all(map(_is_writable, schema.types))


def _is_writable(dtype: pa.DataType) -> bool:
    """Whether cuDF writes this type as Arrow would. It marks every timestamp as UTC, for one."""
    dtype = dtypes.element(dtype)
    if pa.types.is_timestamp(dtype):
        return dtype.tz == "UTC" and dtype.unit != "s"
    return dtypes.is_number(dtype) or dtype in (pa.string(), pa.binary(), pa.bool_(), pa.date32())


def write(path: str, schema: pa.Schema, batches: Iterable[Batch], encoding: Encoding) -> bool:
    """Returns false, with nothing written, if there is no batch."""
    tables = (plc.Table([to_cudf(batch.columns[field.name], field.type) for field in schema]) for batch in batches)
    first = next(tables, None)
    if first is None:
        return False
    metadata = plc.io.types.TableInputMetadata(first)
    for field, column in zip(schema, metadata.column_metadata, strict=True):
        leaf = column.set_name(field.name).set_nullability(field.nullable)
        if pa.types.is_list(field.type):
            leaf = column.child(1).set_nullability(True)
        if dtypes.element(field.type) == pa.binary():
            leaf.set_output_as_binary(True)
        if field.metadata:
            leaf.set_encoding(_ENCODINGS[field.metadata[b"encoding"]])
        leaf.set_skip_compression(encoding.codec is None and not _gains_from_codec(field))
    codec = encoding.codec or ("snappy" if any(map(_gains_from_codec, schema)) else "none")
    with open(path, "wb") as file:
        sink: Any = _Sink(file)  # cuDF takes any IOBase, though its stubs list only some.
        options = (
            plc.io.parquet.ChunkedParquetWriterOptions.builder(plc.io.SinkInfo([sink]))
            .metadata(metadata)
            .compression(plc.io.types.CompressionType[codec.upper()])
            .row_group_size_rows(encoding.row_group_rows or _ROW_GROUP_ROWS)
            .stats_level(plc.io.types.StatisticsFreq.STATISTICS_NONE)
            .build()
        )
        writer = plc.io.parquet.ChunkedParquetWriter.from_options(options, STREAM)
        try:
            for table in chain([first], tables):
                writer.write(table)
                sink.raise_failure()
        finally:
            writer.close([])  # Its destructor would, when the sink may be gone.
        sink.raise_failure()
    return True


class _Sink(io.IOBase):
    """Each thread writes its own file. Given a path, cuDF's shared threads all queue for one file's lock."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._offered = file, 0
        self._failure: BaseException | None = None

    def write(self, data: memoryview) -> None:
        self._offered += len(data)
        try:
            self._file.write(data)
        except BaseException as failure:  # cuDF would print it, and go on.
            self._failure = self._failure or failure

    def tell(self) -> int:
        return self._offered

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure


def _gains_from_codec(field: pa.Field) -> bool:
    return field.metadata == PLAIN_COMPRESSED or (dtypes.is_text(dtypes.element(field.type)) and not field.metadata)


_ROW_GROUP_ROWS = 1_000_000
_CODECS = ("none", "snappy", "zstd")
_ENCODINGS = {DELTA_ENCODED[b"encoding"]: _Encoding.DELTA_BINARY_PACKED, PLAIN_ENCODED[b"encoding"]: _Encoding.PLAIN}
