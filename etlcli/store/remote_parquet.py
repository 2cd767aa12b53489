"""Parquet on a store, read through sparse local copies that hold only the wanted columns and row groups.

Both devices' readers then take a local path, and every request to the store can be retried on its own.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from etlcli.backends import arrow_parquet
from etlcli.backends.files import ArrowPart, ParquetFile, Piece
from etlcli.store import files

_TAIL_BYTES = 1 << 16
_REQUEST_BYTES = 8 << 20
_GAP_BYTES = 1 << 17
"""Fetching this much that is not needed is quicker than another request."""


def describe(entry: files.Entry) -> ParquetFile:
    if not files.is_remote(entry.path):
        return arrow_parquet.describe(files.absolute(entry.path), entry.path)
    with _footer_copy(entry.path, entry.size, None) as local:
        return replace(arrow_parquet.describe(local, entry.path), path=entry.path)


@contextmanager
def fetched(pieces: Sequence[Piece], columns: Collection[str], near: str) -> Iterator[list[Piece]]:
    """The same pieces, with their Parquet in local files."""
    with ExitStack() as stack:
        local_pieces = []
        for piece in pieces:
            if files.is_remote(path := piece.file.path) and not isinstance(piece.file, ArrowPart):
                local = stack.enter_context(_footer_copy(path, piece.file.size, near))
                piece = replace(piece, file=replace(piece.file, path=local))
                _fetch(path, local, arrow_parquet.byte_ranges(piece, columns))
            local_pieces.append(piece)
        yield local_pieces


@contextmanager
def _footer_copy(path: str, size: int, near: str | None) -> Iterator[str]:
    with files.temporary(near) as local:
        tail_start = max(size - _TAIL_BYTES, 0)
        tail = files.read_bytes(path, tail_start, size) if size else b""
        with open(local, "r+b") as copy:
            copy.write(b"PAR1")
            os.pwrite(copy.fileno(), tail, tail_start)
        footer_start = size - 8 - int.from_bytes(tail[-8:-4], "little")
        if tail.endswith(b"PAR1") and 0 <= footer_start < tail_start:
            _fetch(path, local, [(footer_start, tail_start)])
        yield local


def _fetch(path: str, local: str, ranges: list[tuple[int, int]]) -> None:
    joined: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if joined and start - joined[-1][1] <= _GAP_BYTES:
            start = joined.pop()[0]
        joined.append((start, end))
    with open(local, "r+b") as copy:
        for start, end in joined:
            copy.seek(start)
            for at in range(start, end, _REQUEST_BYTES):
                copy.write(files.read_bytes(path, at, min(at + _REQUEST_BYTES, end)))
