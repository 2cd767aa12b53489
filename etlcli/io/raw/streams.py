"""A file's bytes without their compression, and its text in chunks that end where records do."""

import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from isal import igzip, isal_zlib

from etlcli.backends.column import Array
from etlcli.errors import EtlError
from etlcli.store import files

type Bytes = Any
"""bytes or a bytearray."""

MAX_LINE_BYTES = 4_000_000

_ARROW_CODECS = {".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
COMPRESSED = (*_ARROW_CODECS, ".gz", ".xz", ".zip")


class Source(NamedTuple):
    origin: str  # as the user named it
    path: str
    size: int
    encoding: str = "utf-8"

    @property
    def is_compressed(self) -> bool:
        return self.origin.lower().endswith(COMPRESSED)

    @contextmanager
    def opened(self, as_text: bool = False, skipped: int = 0) -> Iterator[Any]:
        """Text comes as UTF-8."""
        suffix = PurePath(self.origin).suffix.lower()
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(files.open_stream(self.path, self.size))
                if suffix == ".zip":
                    stream = stack.enter_context(self._only_member(zipfile.ZipFile(stream)))
                elif suffix == ".gz":  # One thread unpacks a file, and this is 2.5 times as fast as Arrow's zlib.
                    stream = stack.enter_context(igzip.open(stream))
                elif suffix == ".xz":
                    stream = stack.enter_context(lzma.open(stream))
                elif suffix in _ARROW_CODECS:
                    stream = stack.enter_context(pa.input_stream(pa.PythonFile(stream, "r"), _ARROW_CODECS[suffix]))
                if as_text and self.encoding != "utf-8":
                    stream = stack.enter_context(
                        pa.transcoding_input_stream(pa.PythonFile(stream, "r"), self.encoding, "utf-8")
                    )
                for left in range(skipped, 0, -(1 << 20)):
                    stream.read(min(left, 1 << 20))
                yield stream
        except UnicodeError as error:
            raise EtlError(f"{self.origin}: is not {self.encoding} text ({error}); set input.encoding") from None
        except (OSError, EOFError, isal_zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:  # type: ignore[misc]
            if getattr(error, "errno", None):  # The disk's fault, and not the file's.
                raise
            raise EtlError(f"{self.origin}: cannot be read: {error}") from None

    def _only_member(self, archive: zipfile.ZipFile) -> Any:
        members = [x for x in archive.infolist() if not x.is_dir() and not x.filename.startswith("__MACOSX/")]
        if len(members) != 1:
            raise EtlError(f"{self.origin}: holds {len(members)} files, and not one; unpack it first")
        return archive.open(members[0])


class Chunk(NamedTuple):
    origin: str
    data: Bytes
    line: int  # the number of its first
    is_last: bool = False

    @property
    def bytes(self) -> Array:
        return np.frombuffer(self.data, np.uint8)

    def line_ends(self) -> Array:
        """True at the last byte of each LF, CRLF or CR."""
        data = self.bytes
        ends = data == 10
        if b"\r" in self.data:
            ends[:-1] |= (data[:-1] == 13) & ~ends[1:]
            ends[-1] |= data[-1] == 13
        return ends

    def count_lines(self) -> int:
        if b"\r" in self.data:
            return int(np.count_nonzero(self.line_ends()))
        step = 1 << 18  # The flags for so many bytes stay in the cache.
        return sum(int(np.count_nonzero(self.bytes[at : at + step] == 10)) for at in range(0, len(self.data), step))

    def place_of(self, byte: int) -> str:
        return f"{self.origin}:{self.line + np.count_nonzero(self.line_ends()[:byte])}"

    def require_utf8(self) -> None:
        try:
            self.data.decode()
        except UnicodeDecodeError as error:
            raise EtlError(
                f"{self.place_of(error.start)}: is not UTF-8 text; set input.encoding, such as cp1252 or utf-16"
            ) from None


def last_line_end(data: Bytes, end: int, start: int = 0) -> int:
    """Where the line that holds the byte `end` starts, or 0 if that is not after `start`."""
    newline = data.rfind(b"\n", start, end)
    return max(newline, data.rfind(b"\r", max(newline, start), end - (data[end : end + 1] == b"\n"))) + 1


def chunks(
    source: Source, skipped: int, line: int, size: int, kept: int, cut: Callable[[Chunk, int], int]
) -> Iterator[Chunk]:
    """From the byte `skipped` on, which starts `line`. The last has at least `kept` bytes, if the file does.

    `cut` gives the last end of a record that is not after some line's end.
    """
    with source.opened(as_text=True, skipped=skipped) as stream:
        rest = bytearray()
        while True:
            data = bytearray(len(rest) + max(size, len(rest)))  # Doubling keeps a long record from being quadratic.
            data[: len(rest)], filled = rest, len(rest)
            while filled < len(data) and (count := stream.readinto(memoryview(data)[filled:])):
                filled += count
            is_last = filled < len(data)
            del data[filled:]
            chunk = Chunk(source.origin, data, line, is_last)
            _require_short_lines(chunk)
            end = cut(chunk, filled if is_last else last_line_end(data, max(filled - max(kept, 1), 0)))
            rest = data[end:]
            del data[end:]
            if data:
                line += chunk.count_lines()
                yield chunk
            if is_last:
                return


def _require_short_lines(chunk: Chunk) -> None:
    at = 0
    while len(chunk.data) - at > MAX_LINE_BYTES + 1:
        if (start := last_line_end(chunk.data, at + MAX_LINE_BYTES + 2, at)) <= at:
            raise too_long(chunk.place_of(at))
        at = start


def too_long(place: str) -> EtlError:
    return EtlError(f"{place}: the line is longer than the limit of {MAX_LINE_BYTES:,} bytes")
