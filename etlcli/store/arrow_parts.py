"""Temporary pieces of input as Arrow files, which take no encoding or decoding."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from etlcli.backends.files import ArrowPart
from etlcli.store import files


class Stored(NamedTuple):
    """JSON data."""

    path: str
    size: int
    rows: int
    names: list[str]

    def as_file(self, types: Mapping[str, pa.DataType]) -> ArrowPart:
        """`types` are its columns'. One may be stored in a narrower type, which readers then cast."""
        return ArrowPart(self.path, self.size, types, 0, (self.rows,), self.path, load=partial(_load, self))


def store(folder: str, rows: int, columns: Mapping[str, pa.Array]) -> Stored:
    path, batch = f"{folder}/{uuid.uuid4().hex}.arrow", pa.RecordBatch.from_pydict(columns or {"": pa.nulls(rows)})
    with files.writing(path, folder) as local, pa.OSFile(local, "wb") as sink:
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return Stored(path, sink.tell(), rows, list(columns))


def _load(part: Stored, names: Sequence[str]) -> pa.RecordBatch:
    wanted = set(names)
    fields = [i for i, name in enumerate(part.names) if name in wanted]
    with files.open_stream(part.path, part.size) if files.is_remote(part.path) else pa.OSFile(part.path) as source:
        options = pa.ipc.IpcReadOptions(included_fields=fields or [0], use_threads=False)
        return pa.ipc.open_file(source, options=options).get_batch(0)
