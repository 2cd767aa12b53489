"""Arrow IPC, ORC and Avro, which know their own types."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from etlcli import dtypes
from etlcli.backends import structs
from etlcli.errors import BadColumn, EtlError
from etlcli.io.raw.base import Block, RawFile
from etlcli.io.raw.streams import Source
from etlcli.io.spelling import Spelling
from etlcli.store import files


class _TypedFile(RawFile):
    is_text = False
    _format: str
    _failures: tuple[type[Exception], ...] = (pa.ArrowException, OSError)

    def __init__(self, source: Source, spelling: Spelling) -> None:
        self.origin, self._source = source.origin, source
        with self._named_failures(), self._opened(None) as stream:
            schema = self._schema(stream)
        if len(set(schema.names)) < len(schema):
            raise EtlError(f"{self.origin}: has two columns of one name")
        leaves = structs.leaves(schema)
        self._leaves = dict(zip(spelling.of(list(leaves)), leaves.values(), strict=True))
        self.types = {name: leaf.type for name, leaf in self._leaves.items()}

    @abstractmethod
    def _schema(self, stream: Any) -> pa.Schema: ...

    @abstractmethod
    def _batches(self, stream: Any, columns: list[str], size: int) -> Iterator[pa.RecordBatch]: ...

    def _opened(self, near: str | None) -> AbstractContextManager[Any]:
        return self._source.opened()

    @contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except self._failures as error:
            if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                raise
            raise EtlError(f"{self.origin}: cannot be read as {self._format}: {error}") from None

    def blocks(
        self, columns: Sequence[str], verbatim: Collection[str], size: int, near: str
    ) -> Iterator[Callable[[], Block]]:
        for name in (name for name in columns if not _fits_parquet(self.types[name])):
            raise BadColumn(f'{self.origin}: column "{name}" is {dtypes.name_of(self.types[name])}; leave it out', name)
        paths = [self._leaves[name].path for name in columns or list(self._leaves)[:1]]
        held, held_bytes, first_row = list[pa.RecordBatch](), 0, 0
        with self._named_failures(), self._opened(near) as stream:
            for batch in self._batches(stream, list(dict.fromkeys(path[0] for path in paths)), size):
                step = max(len(batch) * size // max(batch.nbytes, 1), 1)
                for start in range(0, len(batch), step):
                    held.append(batch[start : start + step])
                    if (held_bytes := held_bytes + held[-1].nbytes) >= size // 2:
                        yield partial(self._block, held, columns, first_row)
                        held, held_bytes, first_row = [], 0, first_row + sum(map(len, held))
            if held:
                yield partial(self._block, held, columns, first_row)

    def _block(self, batches: list[pa.RecordBatch], columns: Sequence[str], first_row: int) -> Block:
        table = pa.Table.from_batches(batches)
        with self._named_failures():
            table.validate(full=True)  # Arrow trusts the offsets in a file.
            arrays = {name: structs.column_of(table, self._leaves[name]).cast(self.types[name]) for name in columns}
        return Block(len(table), arrays, lambda row: f"{self.origin}, row {first_row + row + 1:,}")


def _fits_parquet(dtype: pa.DataType) -> bool:
    try:
        pq.ParquetWriter(pa.MockOutputStream(), pa.schema([("", dtype)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


class _SeekingFile(_TypedFile):
    @contextmanager
    def _opened(self, near: str | None) -> Iterator[Any]:
        with self._source.opened() as stream:
            if not self._source.is_compressed:
                yield stream
                return
            with files.temporary(near) as path, open(path, "r+b") as plain:
                shutil.copyfileobj(stream, plain, 1 << 20)
                yield plain


class ArrowFile(_SeekingFile):
    _format = "Arrow IPC"

    def _schema(self, stream: Any) -> pa.Schema:
        return pa.ipc.open_file(stream).schema

    def _batches(self, stream: Any, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        wanted = sorted(map(self._schema(stream).get_field_index, columns))
        reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted))
        return map(reader.get_batch, range(reader.num_record_batches))


class ArrowStreamFile(_TypedFile):
    _format = "Arrow IPC"

    def _schema(self, stream: Any) -> pa.Schema:
        return pa.ipc.open_stream(stream).schema

    def _batches(self, stream: Any, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in pa.ipc.open_stream(stream))


class OrcFile(_SeekingFile):
    _format = "ORC"

    def _schema(self, stream: Any) -> pa.Schema:
        from pyarrow import orc

        self.estimated_rows = (file := orc.ORCFile(stream)).nrows
        return file.schema

    def _batches(self, stream: Any, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        from pyarrow import orc

        file = orc.ORCFile(stream)
        # A name with a dot would be taken for a struct's field.
        named = None if any("." in name for name in columns) else columns
        return (file.read_stripe(i, named) for i in range(file.nstripes))


_AVRO_TYPES = {
    "null": "null", "boolean": "bool", "int": "int32", "long": "int64", "float": "float32", "double": "float64",
    "bytes": "binary", "fixed": "binary", "string": "string", "enum": "string", "date": "date32",
    "time-millis": "time32[ms]", "time-micros": "time64[us]",
    "timestamp-millis": "timestamp[ms, tz=UTC]", "local-timestamp-millis": "timestamp[ms]",
    "timestamp-micros": "timestamp[us, tz=UTC]", "local-timestamp-micros": "timestamp[us]",
    "timestamp-nanos": "timestamp[ns, tz=UTC]", "local-timestamp-nanos": "timestamp[ns]",
}  # fmt: skip
_NO_TYPE = pa.dense_union([])
"""Stands for a union of several types, or a record that holds itself."""


class AvroFile(_TypedFile):
    _format = "Avro"
    _failures = (Exception,)  # Its reader lets through whatever the damage sets off.

    def _schema(self, stream: Any) -> pa.Schema:
        import fastavro

        record = _from_avro(fastavro.reader(stream).writer_schema, {})
        if not pa.types.is_struct(record):
            raise ValueError("its rows are not records")
        return pa.schema(record)

    def _batches(self, stream: Any, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        import fastavro

        reader: Any = fastavro.reader(stream)
        schema, rows = pa.schema(_from_avro(reader.writer_schema, {})), 16
        while records := list(islice(reader, rows)):
            arrays = [pa.array([x[name] for x in records], schema.field(name).type) for name in columns]
            yield (batch := pa.RecordBatch.from_arrays(arrays, columns))
            # Python's objects take far more room, and the unread fields take theirs too.
            rows = max(min(rows * size * len(columns) // (20 * len(schema) * max(batch.nbytes, 1)), 4 * rows), 1)


def _from_avro(schema: Any, named: dict[str, pa.DataType]) -> pa.DataType:
    """Also drops the logical types from the schema, so that the reader gives plain values for Arrow to type."""
    if isinstance(schema, str):
        return dtypes.from_name(_AVRO_TYPES[schema]) if schema in _AVRO_TYPES else named.get(schema, _NO_TYPE)
    if isinstance(schema, list):
        widest = pa.null()
        for dtype in [_from_avro(option, named) for option in schema]:
            widest = dtypes.widen(widest, dtype) or _NO_TYPE
        return widest
    kind = schema["type"]
    if schema.get("logicalType") == "decimal":
        dtype = (pa.decimal128 if schema["precision"] <= 38 else pa.decimal256)(
            schema["precision"], schema.get("scale", 0)
        )
    elif (logical := schema.pop("logicalType", None)) in _AVRO_TYPES:
        dtype = _from_avro(logical, named)
    elif kind == "record":
        dtype = pa.struct([(field["name"], _from_avro(field["type"], named)) for field in schema["fields"]])
    elif kind == "array":
        dtype = pa.list_(_from_avro(schema["items"], named))
    else:
        dtype = pa.map_(pa.string(), _from_avro(schema["values"], named)) if kind == "map" else _from_avro(kind, named)
    named[schema.get("name", "")] = dtype
    return dtype
