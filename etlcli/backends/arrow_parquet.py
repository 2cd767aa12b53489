"""Parquet through Arrow: all of it on the CPU, and on the GPU the types that cuDF would change."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from etlcli import dtypes
from etlcli.backends.files import DELTA_ENCODED, ParquetFile, Piece
from etlcli.errors import EtlError

_CODED = pa.dictionary(pa.int32(), pa.string())
_SMALL_DICTIONARY_BYTES = 400_000


@contextmanager
def _opened(path: str, coded: Sequence[str] = ()) -> Iterator[pq.ParquetFile]:
    try:
        # A read buffer streams pages, so a huge row group is never in memory whole.
        # Nanoseconds would silently wrap Spark's INT96 dates past the year 2262.
        with (
            pa.OSFile(path) as source,
            pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us", read_dictionary=coded
            ) as file,
        ):
            yield file
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise EtlError(f"{path}: cannot be read as Parquet: {error}") from None


def describe(path: str) -> ParquetFile:
    """Read a file's footer."""
    with _opened(path) as file:
        schema, footer = file.schema_arrow, file.metadata
    types = {field.name: dtypes.canonical(field.type) for field in schema}
    if len(types) < len(schema):
        repeated = next(name for name in schema.names if schema.names.count(name) > 1)
        raise EtlError(f'{path}: two columns are named "{repeated}"')
    layout = zlib.crc32(str(footer.schema).partition("\n")[2].encode())  # The first line is the object's address.
    row_groups = tuple(footer.row_group(i).num_rows for i in range(footer.num_row_groups))
    return ParquetFile(path, types, layout, row_groups, origin=path)


def with_codes(schema: pa.Schema, candidates: Collection[str], pieces: Sequence[Piece]) -> pa.Schema:
    """Ask for a dictionary type where the files hold a small one. Arrow reads a large one slower than plain strings."""
    names = {name for name in candidates if schema.field(name).type == pa.string()}
    names = {name for name in names if all(piece.file.types.get(name) == pa.string() for piece in pieces)}
    if not names or not pieces:
        return schema
    with _opened(pieces[0].file.path) as file:
        group = file.metadata.row_group(0)
    small = {
        chunk.path_in_schema
        for chunk in map(group.column, range(group.num_columns))
        if chunk.has_dictionary_page
        and chunk.data_page_offset - chunk.dictionary_page_offset < min(group.num_rows // 2, _SMALL_DICTIONARY_BYTES)
    }
    return pa.schema(field.with_type(_CODED) if field.name in names & small else field for field in schema)


def read(pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Batches of at most `batch_rows` rows, cast to `schema`. Small files share a batch."""
    held: list[pa.RecordBatch] = []
    rows = 0
    for piece in pieces:
        for batch in _read_piece(piece, schema, batch_rows):
            if rows + len(batch) > batch_rows:
                yield _joined(held)
                held, rows = [], 0
            held.append(batch)
            rows += len(batch)
    if held:
        yield _joined(held)


def _joined(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def _read_piece(piece: Piece, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    starts = [0, *accumulate(piece.file.row_groups)]
    end = piece.start + piece.rows
    groups = [i for i in range(len(starts) - 1) if starts[i] < end and starts[i + 1] > piece.start]
    if not groups:
        return
    stored = [name for name in schema.names if name in piece.file.types]
    at = starts[groups[0]]
    with _opened(piece.file.path, [field.name for field in schema if field.type == _CODED]) as file:
        for batch in file.iter_batches(batch_rows, groups, stored, use_threads=False):
            first, last = max(piece.start - at, 0), min(end - at, len(batch))
            at += len(batch)
            if first < last:
                arrays = [_column(batch, field, piece.file)[first:last] for field in schema]
                yield pa.RecordBatch.from_arrays(arrays, schema=schema)
            if at >= end:
                return


def _column(batch: pa.RecordBatch, field: pa.Field, file: ParquetFile) -> pa.Array:
    if field.name in file.types:
        array = batch.column(field.name)
    else:
        array = pa.repeat(pa.scalar(file.constants[field.name], pa.string()), len(batch))
    if array.type == field.type:
        return array
    try:
        return array.cast(field.type)
    except pa.ArrowException as error:
        wanted = dtypes.name_of(field.type)
        raise EtlError(f'{file.origin}: column "{field.name}" cannot be read as {wanted}: {error}') from None


def write(path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write each batch as a row group."""
    delta = [_leaf_path(field) for field in schema if field.metadata == DELTA_ENCODED]
    general = [field for field in schema if not field.metadata]
    # Dictionary pages of numbers barely compress, and a codec would cost a fifth of their time.
    compressed = [_leaf_path(field) for field in general if not pa.types.is_floating(field.type)]
    bare = pa.schema(field.remove_metadata() for field in schema)
    with (
        pa.OSFile(str(path), "wb") as sink,
        pq.ParquetWriter(
            sink,
            bare,
            use_dictionary=[_leaf_path(field) for field in general],
            column_encoding=dict.fromkeys(delta, "DELTA_BINARY_PACKED"),
            compression=dict.fromkeys(compressed, "snappy"),
            write_statistics=False,
            write_batch_size=8192,
        ) as writer,
    ):
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_arrays(batch.columns, schema=bare))


def _leaf_path(field: pa.Field) -> str:
    return f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
