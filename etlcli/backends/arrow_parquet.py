"""Parquet through Arrow: all of it on the CPU, and on the GPU the types that cuDF would change."""

import base64
import math
import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from etlcli import dtypes
from etlcli.backends import structs
from etlcli.backends.arrow import drained, from_arrow
from etlcli.backends.files import CODED, DELTA_ENCODED, PLAIN_COMPRESSED, ArrowPart, Encoding, ParquetFile, Piece
from etlcli.errors import BadColumn, EtlError

_CODED = pa.dictionary(pa.int32(), pa.string())
_COLUMNS_MEASURED_AT_ONCE, _MEASURED_AT_ONCE_BYTES = 64, 64 << 20
_BUFFER_BYTES = 1 << 16
_WORTH_JOINING_ROWS = 1 << 16


@contextmanager
def _opened(
    path: str, origin: str, coded: Collection[str] = (), groups: Sequence[int] = ()
) -> Iterator[pq.ParquetFile]:
    """The `coded` columns come with dictionaries, if those row groups allow it."""
    # A read buffer streams pages, so a huge row group is never in memory whole.
    # Nanoseconds would silently wrap Spark's INT96 dates past the year 2262.
    reader = partial(pq.ParquetFile, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us")
    try:
        with pa.OSFile(path) as source:
            file = reader(source)
            if leaves := _readable_as_codes(file, coded, groups) if coded else []:
                file = reader(source, metadata=file.metadata, read_dictionary=leaves)
            with file:
                yield file
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise EtlError(f"{origin}: cannot be read as Parquet: {error}") from None


def _readable_as_codes(file: pq.ParquetFile, names: Collection[str], groups: Sequence[int]) -> list[int]:
    """Arrow cannot read delta pages so, and some writers turn to them wherever a dictionary grows too large."""
    own = list(map(file.metadata.row_group, groups))
    leaves = (i for i, path in enumerate(file.reader.column_paths) if path[0] in names)
    return [i for i in leaves if not any("DELTA" in x for group in own for x in group.column(i).encodings)]


def describe(path: str, origin: str) -> ParquetFile:
    """Read a file's footer."""
    with _opened(path, origin) as file:
        schema, footer = file.schema_arrow, file.metadata
    if len(set(schema.names)) < len(schema):
        repeated = next(name for name in schema.names if schema.names.count(name) > 1)
        raise EtlError(f'{origin}: two columns are named "{repeated}"')
    layout = zlib.crc32(str(footer.schema).partition("\n")[2].encode())  # The first line is the object's address.
    row_groups = tuple(footer.row_group(i).num_rows for i in range(footer.num_row_groups))
    chunks = map(footer.row_group(0).column, range(footer.num_columns)) if row_groups else ()
    has_gzip = any(chunk.compression == "GZIP" for chunk in chunks)
    types, nested = _columns_of(schema.remove_metadata())
    return ParquetFile(path, os.path.getsize(path), types, layout, row_groups, origin, leaves=nested, has_gzip=has_gzip)


@lru_cache(16)
def _columns_of(schema: pa.Schema) -> tuple[dict[str, pa.DataType], dict[str, structs.Leaf]]:
    """Cached, so that thousands of files share one copy."""
    leaves = structs.leaves(schema)
    return {name: x.type for name, x in leaves.items()}, {name: x for name, x in leaves.items() if len(x.path) > 1}


def _sources(file: ParquetFile, columns: Collection[str]) -> dict[str, str]:
    """What to ask Arrow for, and a column that comes from each."""
    return {file.leaves[x].source if x in file.leaves else x: x for x in columns if x in file.types}


def _chunks(
    file: pq.ParquetFile, group: int, sources: Mapping[str, str]
) -> Iterator[tuple[str, pq.ColumnChunkMetaData]]:
    chunks = file.metadata.row_group(group)
    for i, path in enumerate(file.reader.column_paths):
        for source in accumulate(path, lambda outer, inner: f"{outer}.{inner}"):
            if source in sources:
                yield sources[source], chunks.column(i)


def byte_ranges(piece: Piece, columns: Collection[str]) -> list[tuple[int, int]]:
    """Where the piece's pages of these columns are."""
    with _opened(piece.file.path, piece.file.origin) as file:
        chunks = [
            chunk for group in piece.row_groups() for _, chunk in _chunks(file, group, _sources(piece.file, columns))
        ]
        starts = [
            min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0) for chunk in chunks
        ]
        return [(start, start + chunk.total_compressed_size) for start, chunk in zip(starts, chunks, strict=True)]


class ReadingCost(NamedTuple):
    row_bytes: dict[str, int]  # for each column, once decoded
    reader_bytes: int  # the footer, and a page and a dictionary of each column
    encoded_bytes: dict[str, float]  # of a row in the file, which rises with the column's distinct values


def reading_cost(piece: Piece, schema: pa.Schema) -> ReadingCost:
    """Measured by reading the piece, which should be a few rows: footers hide what dictionaries expand to."""
    if not schema:
        return ReadingCost({}, 0, {})
    if isinstance(piece.file, ArrowPart):
        [batch] = _read_piece(Piece(piece.file, 0, piece.file.rows), schema, piece.file.rows)
        return ReadingCost({name: batch[name].nbytes // len(batch) for name in schema.names}, piece.file.size, {})
    encoded: dict[str, float] = {}
    with _opened(piece.file.path, piece.file.origin) as file:
        reader_bytes = 8 * file.metadata.serialized_size
        for group in range(0, file.num_row_groups, file.num_row_groups // 4 + 1):
            for name, chunk in _chunks(file, group, _sources(piece.file, schema.names)):
                stored = chunk.total_uncompressed_size / max(piece.file.row_groups[group], 1)
                encoded[name] = max(encoded.get(name, 0), stored)
    row_bytes = {name: int(size) for name, size in encoded.items()}
    # An open column holds a page and a dictionary, and each opening parses the whole footer.
    most_held = _BUFFER_BYTES + 3 * max(row_bytes.values(), default=0) * max(piece.file.row_groups)
    fields, step = list(schema), max(_MEASURED_AT_ONCE_BYTES // most_held, _COLUMNS_MEASURED_AT_ONCE)
    for first in range(0, len(fields), step):
        some, before = pa.schema(fields[first : first + step]), pa.total_allocated_bytes()
        for batch in _read_piece(piece, some, piece.rows):
            reader_bytes += max(pa.total_allocated_bytes() - before, 0)
            for name, array in zip(some.names, batch.columns, strict=True):
                row_bytes[name] = max(row_bytes.get(name, 0), array.nbytes // len(batch))
    return ReadingCost(row_bytes, reader_bytes, encoded)


def with_codes(schema: pa.Schema, candidates: Collection[str], pieces: Sequence[Piece], batch_rows: int) -> pa.Schema:
    """Ask for a dictionary type where the files hold a small one. Arrow reads a large one slower than plain strings."""
    fields = (field for field in schema if field.name in candidates and dtypes.element(field.type) == pa.string())
    names = {x.name: x.name for x in fields if all(piece.file.stores(x.name, x.type) for piece in pieces)}
    if not names or not pieces or not pieces[0].rows:
        return schema
    with _opened(pieces[0].file.path, pieces[0].file.origin) as file:
        chunks = list(_chunks(file, pieces[0].row_groups()[0], names))
    small = {name for name, chunk in chunks if _has_small_dictionary(chunk, batch_rows)}
    return pa.schema(x.with_type(dtypes.with_element(x.type, _CODED)) if x.name in small else x for x in schema)


def _has_small_dictionary(chunk: pq.ColumnChunkMetaData, batch_rows: int) -> bool:
    """Beside a batch, which gets a copy. The footer does not count its entries, but the codes' width shows them."""
    if not (chunk.has_dictionary_page and chunk.num_values):
        return False
    size, rows = chunk.data_page_offset - chunk.dictionary_page_offset, min(chunk.num_values, batch_rows)
    code_bits = 8 * (chunk.total_compressed_size - size) / chunk.num_values
    return size < 4 * rows and code_bits < math.log2(rows / 3)


def read(pieces: Sequence[Piece], schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Batches of at most `batch_rows` rows, cast to `schema`. Small files share a batch."""
    held: list[pa.RecordBatch] = []
    rows, large = 0, min(batch_rows // 4 + 1, _WORTH_JOINING_ROWS)  # Joining copies them, so only small ones gain.
    for piece in pieces:
        for batch in _read_piece(piece, schema, batch_rows):
            if rows + len(batch) > batch_rows or min(rows, len(batch)) >= large:
                yield drained(held)
                rows = 0
            held.append(batch)
            rows += len(batch)
            if len(batch) >= large:  # It goes on while it is in the cache.
                del batch
                yield drained(held)
                rows = 0
    if held:
        yield drained(held)


def _read_piece(piece: Piece, schema: pa.Schema, batch_rows: int) -> Iterator[pa.RecordBatch]:
    end, groups = piece.start + piece.rows, piece.row_groups()
    if not groups:
        return
    at = piece.file.starts[groups[0]]
    for batch in _stored_batches(piece.file, groups, schema, batch_rows):
        for first in range(max(piece.start - at, 0), last := min(end - at, len(batch)), batch_rows):
            rows = batch[first : min(first + batch_rows, last)]
            yield pa.RecordBatch.from_arrays([_column(rows, field, piece.file) for field in schema], schema=schema)
        if (at := at + len(batch)) >= end:
            return


def _stored_batches(stored: ParquetFile, groups: list[int], schema: pa.Schema, rows: int) -> Iterator[pa.RecordBatch]:
    sources = list(_sources(stored, schema.names))
    if isinstance(stored, ArrowPart):
        yield stored.load(sources)
        return
    coded = {x.name for x in schema if dtypes.element(x.type) == _CODED}
    with _opened(stored.path, stored.origin, coded, groups) as file:
        times = [x.name for x in schema if pa.types.is_timestamp(dtypes.element(stored.types.get(x.name, pa.null())))]
        old_times = times if times and _has_int96(file) else []
        # Each row group has its own dictionaries, so a batch across two would come in two parts.
        runs = [[group] for group in groups] if coded else [groups]
        rows = min(rows, sum(stored.row_groups[group] for group in groups))  # Arrow makes room for that many.
        for batch in chain.from_iterable(file.iter_batches(rows, run, sources, use_threads=False) for run in runs):
            for name in old_times:
                _require_real_years(_column(batch, pa.field(name, stored.types[name]), stored), name, stored.origin)
            yield batch


def _has_int96(file: pq.ParquetFile) -> bool:
    return any(column.physical_type == "INT96" for column in file.schema)


def _require_real_years(times: pa.Array, name: str, origin: str) -> None:
    """Spark lets a far INT96 date overflow as it writes it, and Arrow reads what that leaves without a word."""
    column = from_arrow(times)
    ticks = column.array if column.valid is None else column.array[column.valid]
    years = ticks.astype(f"datetime64[{dtypes.element(times.type).unit}]").astype("datetime64[Y]").astype(int) + 1970
    if ((years < 0) | (years > 10_000)).any():
        raise BadColumn(f'{origin}: column "{name}" is an INT96 timestamp, and has a year outside 0 to 10,000', name)


def _column(batch: pa.RecordBatch, field: pa.Field, file: ParquetFile) -> pa.Array:
    if leaf := file.leaves.get(field.name):
        array = structs.leaf_of(batch.column(leaf.path[0]), leaf.path[1:])
    elif field.name in file.types:
        array = batch.column(field.name)
    elif file.constants[field.name] is None:
        return pa.nulls(len(batch), field.type)
    else:
        array = pa.repeat(pa.scalar(file.constants[field.name], pa.string()), len(batch))
    return as_type(array, field, file.origin)


def as_type(array: pa.Array, field: pa.Field, origin: str) -> pa.Array:
    if array.type == field.type:
        return array
    try:
        if pa.types.is_decimal(dtypes.element(array.type)) and pa.types.is_floating(dtypes.element(field.type)):
            array = array.cast(
                dtypes.with_element(array.type, pa.string())
            )  # The direct cast misses the nearest float.
        return array.cast(field.type)
    except pa.ArrowException as error:
        wanted = dtypes.name_of(field.type)
        raise BadColumn(f'{origin}: column "{field.name}" cannot be read as {wanted}: {error}', field.name) from None


def as_written(schema: pa.Schema) -> pa.Schema:
    """Of the batches that `write` takes."""

    def coded(dtype: pa.DataType) -> pa.DataType:
        return dtypes.with_element(dtype, pa.dictionary(pa.int32(), dtypes.element(dtype)))

    return pa.schema((x.with_type(coded(x.type)) if x.metadata == CODED else x).remove_metadata() for x in schema)


def write(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], encoding: Encoding) -> None:
    """Write each batch as a row group."""
    delta = [_leaf_path(field) for field in schema if field.metadata == DELTA_ENCODED]
    general = [field for field in schema if not field.metadata or field.metadata == CODED]
    # Dictionary pages of numbers barely compress, and a codec would cost a fifth of their time.
    compressed = [_leaf_path(field) for field in general if not pa.types.is_floating(field.type)]
    compressed += [_leaf_path(field) for field in schema if field.metadata == PLAIN_COMPRESSED]
    bare, given = pa.schema(field.remove_metadata() for field in schema), as_written(schema)
    with (
        pa.OSFile(path, "wb") as sink,
        pq.ParquetWriter(
            sink,
            given,
            use_dictionary=[_leaf_path(field) for field in general],
            column_encoding=dict.fromkeys(delta, "DELTA_BINARY_PACKED"),
            compression=encoding.codec or dict.fromkeys(compressed, "snappy"),
            write_statistics=False,
            write_batch_size=1 << 15,
            max_rows_per_page=1 << 17,
        ) as writer,
    ):
        if given != bare:  # Readers would otherwise give categories in place of strings.
            writer.add_key_value_metadata({"ARROW:schema": base64.b64encode(bare.serialize())})
        for batch in batches:
            writer.write_batch(batch, len(batch))


def _leaf_path(field: pa.Field) -> str:
    return f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
