"""Files that know their own types, and those of them that Arrow reads: its own, and ORC."""

import shutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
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

Run = tuple[int, Callable[[], pa.Table]]
"""How many rows, and what reads them on any thread."""


class TypedFile(RawFile):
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
    def _runs(self, stream: Any, paths: Sequence[tuple[str, ...]], size: int) -> Iterator[Run]:
        """With at least those fields."""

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
        first_row = 0
        with self._named_failures(), self._opened(near) as stream:
            for rows, read in self._runs(stream, paths, size):
                yield partial(self._block, read, columns, first_row)
                first_row += rows

    def _block(self, read: Callable[[], pa.Table], columns: Sequence[str], first_row: int) -> Block:
        with self._named_failures():
            table = read()
            table.validate(full=True)  # Arrow trusts the offsets in a file.
            arrays = {name: structs.column_of(table, self._leaves[name]).cast(self.types[name]) for name in columns}
        return Block(len(table), arrays, lambda row: f"{self.origin}, row {first_row + row + 1:,}")


def _fits_parquet(dtype: pa.DataType) -> bool:
    try:
        pq.ParquetWriter(pa.MockOutputStream(), pa.schema([("", dtype)])).close()
    except pa.ArrowNotImplementedError:
        return False
    return True


def in_runs[T](pieces: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Each ends once it has that size."""
    held, held_size = list[T](), 0
    for piece in pieces:
        held.append(piece)
        if (held_size := held_size + size_of(piece)) >= size:
            yield held
            held, held_size = [], 0
    if held:
        yield held


class _BatchedFile(TypedFile):
    @abstractmethod
    def _batches(self, stream: Any, columns: list[str]) -> Iterator[pa.RecordBatch]: ...

    def _runs(self, stream: Any, paths: Sequence[tuple[str, ...]], size: int) -> Iterator[Run]:
        def pieces() -> Iterator[pa.RecordBatch]:
            for batch in self._batches(stream, list(dict.fromkeys(path[0] for path in paths))):
                step = max(len(batch) * size // max(batch.nbytes, 1), 1)
                yield from (batch[start : start + step] for start in range(0, len(batch), step))

        for run in in_runs(pieces(), attrgetter("nbytes"), size // 2):
            yield sum(map(len, run)), partial(pa.Table.from_batches, run)


class _SeekingFile(_BatchedFile):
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

    def _batches(self, stream: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        wanted = sorted(map(self._schema(stream).get_field_index, columns))
        reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(included_fields=wanted))
        return map(reader.get_batch, range(reader.num_record_batches))


class ArrowStreamFile(_BatchedFile):
    _format = "Arrow IPC"

    def _schema(self, stream: Any) -> pa.Schema:
        return pa.ipc.open_stream(stream).schema

    def _batches(self, stream: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        return (batch.select(columns) for batch in pa.ipc.open_stream(stream))


class OrcFile(_SeekingFile):
    _format = "ORC"

    def _schema(self, stream: Any) -> pa.Schema:
        from pyarrow import orc

        self.estimated_rows = (file := orc.ORCFile(stream)).nrows
        return file.schema

    def _batches(self, stream: Any, columns: list[str]) -> Iterator[pa.RecordBatch]:
        from pyarrow import orc

        file = orc.ORCFile(stream)
        # A name with a dot would be taken for a struct's field.
        named = None if any("." in name for name in columns) else columns
        return (file.read_stripe(i, named) for i in range(file.nstripes))
