"""One delimited text file, read as strings."""

import csv
import io
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

import duckdb
import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_arrow
from etlcli.backends.column import Strings
from etlcli.errors import EtlError
from etlcli.io.options import InputOptions
from etlcli.store import files

MAX_LINE_BYTES = 2_000_000

_DELIMITERS = ["\t", ",", ";", "|", "::"]
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_COMPRESSED = tuple(_CODECS)
_SAMPLE_LINES = 200


class TextFile:
    def __init__(self, entry: files.Entry, options: InputOptions) -> None:
        """Reads the first few lines, for the delimiter and the names."""
        self.origin, self._path, self._options = entry.path, files.absolute(entry.path), options
        self._quote = '"' if options.quote is None else options.quote
        lines = self._first_lines()
        self._delimiter = options.delimiter or self._find_delimiter(lines)
        head = list(self._records(lines, self._delimiter))
        first = head[0][1] if head else []
        self.names = options.names or [name.strip() or f"column_{i}" for i, name in enumerate(first)]
        if len(set(self.names)) < len(self.names):
            repeated = next(name for name in self.names if self.names.count(name) > 1)
            raise EtlError(f'{self.origin}: the header has "{repeated}" twice; if it is no header, declare input.names')
        if options.names and first != self.names and sorted(first) == sorted(self.names):
            self.names = first  # It has a header after all, in an order of its own.
        self._has_header = not options.names or first == self.names
        self._lines_above = head[0][0] - 1 if head else 0
        self.has_rows = len(head) > self._has_header
        self._row_bytes = sum(map(len, lines)) / max(len(head), 1)
        self.estimated_rows = None if self.origin.endswith(_COMPRESSED) else int(entry.size / max(self._row_bytes, 1))

    def sample(self) -> list[list[str]]:
        return [fields for _, fields in self._records(self._first_lines(), self._delimiter)][self._has_header :]

    def line_of(self, row: int) -> int:
        """Slow, and only for messages: blank lines and quoted line breaks put lines and rows out of step."""
        with self._text(self._path) as text:
            record = next(islice(self._records(self._lines(text), self._delimiter), row + self._has_header, None), None)
        return record[0] if record else row + 1

    def batches(self, columns: list[str], near: str, batch_bytes: int, threads: int) -> Iterator[pa.RecordBatch]:
        if not self.has_rows:
            return
        rows = max(min(int(batch_bytes / (self._row_bytes + 4 * len(self.names))), 1 << 19), 1)
        settings = {
            "columns": {f"c{i}": "VARCHAR" for i in range(len(self.names))},
            "delim": self._delimiter,
            "quote": self._quote,
            "escape": self._quote,
            "comment": "",
            "skip": self._lines_above,
            "header": self._has_header,
            "null_padding": self._options.short_rows == "pad",
            "max_line_size": MAX_LINE_BYTES,
            "buffer_size": 4 * MAX_LINE_BYTES,
            "compression": "none",
            "auto_detect": False,
            "strict_mode": True,
            "hive_partitioning": False,
        }
        selected = ", ".join(f"c{self.names.index(name)}" for name in columns) or "c0"
        query = f"select {selected} from read_csv($path, {', '.join(f'{name} = ${name}' for name in settings)})"
        config: dict[str, str | bool | int | float | list[str]] = {
            "autoinstall_known_extensions": False,
            "threads": threads,
        }
        with self._as_plain_utf8(near) as path, duckdb.connect(config=config) as connection:
            connection.execute("set enable_progress_bar = false")
            pattern = re.sub(r"[*?\[]", r"[\g<0>]", path)
            done = 0
            try:
                for batch in connection.sql(query, params={"path": pattern, **settings}).to_arrow_reader(rows):
                    self._refuse_merged_rows(batch, done)
                    done += len(batch)
                    yield batch.rename_columns(columns) if columns else batch
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise self._explained(str(error)) from None

    @contextmanager
    def _text(self, path: str) -> Iterator[io.TextIOWrapper]:
        encoding = "utf-8-sig" if self._options.encoding == "utf-8" else self._options.encoding
        codec = _CODECS.get(Path(self.origin).suffix)
        try:
            with files.open_stream(path) as raw, pa.input_stream(pa.PythonFile(raw, "r"), codec) as stream:
                yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError as error:
            raise EtlError(
                f"{self.origin}: is not {self._options.encoding} text ({error}); set input.encoding"
            ) from None
        except OSError as error:
            if error.errno:  # The disk's fault, and not the file's.
                raise
            raise EtlError(f"{self.origin}: cannot be read: {error}") from None

    def _lines(self, text: io.TextIOWrapper) -> Iterator[str]:
        return islice(iter(lambda: text.readline(MAX_LINE_BYTES), ""), self._options.skip_rows, None)

    def _first_lines(self) -> list[str]:
        lines, filled, length = [], 0, 0
        with self._text(self._path) as text:
            for line in self._lines(text):
                lines.append(line)
                filled, length = filled + bool(line.strip("\r\n")), length + len(line)
                if filled > _SAMPLE_LINES or length > 2 * MAX_LINE_BYTES:
                    break
        return lines

    def _records(self, lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not blank, with the line that it starts on."""
        csv.field_size_limit(2**31 - 1)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE
        if len(delimiter) > 1:  # The csv module splits on one character.
            lines = (line.replace(delimiter, "\x1f") for line in lines)
        one_character = delimiter if len(delimiter) == 1 else "\x1f"
        reader = csv.reader(lines, delimiter=one_character, quotechar=self._quote or None, quoting=quoting)
        previous_end = 0
        for fields in reader:
            if fields:
                yield self._options.skip_rows + previous_end + 1, fields
            previous_end = reader.line_num

    def _find_delimiter(self, lines: list[str]) -> str:
        widths = {d: [len(fields) for _, fields in islice(self._records(lines, d), 20)] or [1] for d in _DELIMITERS}
        found = [d for d in _DELIMITERS if widths[d][0] > 1]
        expected = len(self._options.names or ())
        if len(found) > 1:
            found = [d for d in found if set(widths[d]) == {expected or widths[d][0]}] or found
        if len(found) > 1:
            raise EtlError(
                f"{self.origin}: both {found[0]!r} and {found[1]!r} could separate fields; set input.delimiter"
            )
        if not found and expected != 1:
            for d in _DELIMITERS:
                if len(widths[d]) > 2 and min(widths[d][1:]) > 1:
                    raise EtlError(
                        f"{self.origin}: the first line has one field, but {d!r} splits the next ones; "
                        "set input.skip_rows to pass a title, or input.delimiter"
                    )
        return found[0] if found else ","

    @contextmanager
    def _as_plain_utf8(self, near: str) -> Iterator[str]:
        """DuckDB lacks most encodings, ignores gzip's checksum, and parses a compressed file on one core."""
        with ExitStack() as stack:
            path = self._path
            if files.is_remote(path):
                files.download(self._path, path := stack.enter_context(files.temporary(near)))
            if self._options.encoding != "utf-8" or self.origin.endswith(_COMPRESSED):
                plain = stack.enter_context(files.temporary(near))
                with self._text(path) as text, open(plain, "w", encoding="utf-8", newline="") as copy:
                    shutil.copyfileobj(text, copy, 1 << 20)
                path = plain
            yield path

    def _refuse_merged_rows(self, batch: pa.RecordBatch, first_row: int) -> None:
        """Tab-separated logs often hold bare quotes, and two of them would swallow the rows between."""
        if self._delimiter != "\t" or self._options.quote is not None:
            return
        for array in batch.columns:
            strings = from_arrow(array).values
            assert isinstance(strings, Strings)
            breaks = np.flatnonzero(strings.data[: strings.offsets[-1]] == ord("\n"))
            if len(breaks):
                line = self.line_of(first_row + int(np.searchsorted(strings.offsets, breaks[0], "right")) - 1)
                raise EtlError(
                    f"{self.origin}:{line}: a quoted field runs over several lines. Set input.quote to '' if quotes "
                    "are plain text in this file, or to '\"' if that is meant"
                )

    def _explained(self, message: str) -> EtlError:
        """DuckDB's advice names its own options, so give ours."""
        line = re.search(r"CSV Error on Line: (\d+)", message)
        place = f"{self.origin}:{line[1]}" if line else self.origin
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            expected, found = int(counts[1]), int(counts[2])
            if found > expected:
                return EtlError(f"{place}: has more than the {expected} fields expected")
            return EtlError(f"{place}: has {found} fields, not {expected}; input.short_rows: pad fills the last ones")
        causes = {
            "unterminated quote": "a quote is not closed; set input.quote to '' if quotes are plain text",
            "Invalid unicode": "is not UTF-8 text; set input.encoding",
            "Maximum line size": f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes",
            "invalid state": "mixes kinds of line ending, or has a stray quote",
            "quoted new lines": "has a line break inside quotes, which input.short_rows: pad cannot read",
        }
        cause = next((ours for theirs, ours in causes.items() if theirs in message), message.partition("\n")[0])
        return EtlError(f"{place}: {cause}")
