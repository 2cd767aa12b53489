"""One delimited text file, read as strings."""

import csv
import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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

MAX_LINE_BYTES = 2_000_000

_DELIMITERS = ["\t", ",", ";", "|", "::"]
_COMPRESSED = (".gz", ".bz2", ".zst", ".lz4")
_SAMPLE_ROWS = 200


class TextFile:
    def __init__(self, path: str, options: InputOptions) -> None:
        """Reads the first few rows, for the delimiter and the names."""
        self.path, self._options = path, options
        self._quote = '"' if options.quote is None else options.quote
        self._delimiter = options.delimiter or self._find_delimiter()
        head = list(islice(self._records(self._delimiter), _SAMPLE_ROWS + 1))
        first = head[0][1] if head else []
        self.names = options.names or [name.strip() or f"column_{i}" for i, name in enumerate(first)]
        if len(set(self.names)) < len(self.names):
            repeated = next(name for name in self.names if self.names.count(name) > 1)
            raise EtlError(f'{path}: the header has "{repeated}" twice; if it is not a header, declare input.names')
        if options.names and first != self.names and sorted(first) == sorted(self.names):
            self.names = first  # It has a header after all, in an order of its own.
        self._has_header = not options.names or first == self.names
        self._lines_above = head[0][0] - 1 if head else 0
        self.sample = [fields for _, fields in head[self._has_header :]]

    def estimated_rows(self) -> int | None:
        if self.path.endswith(_COMPRESSED):
            return None
        sampled = sum(len(self._delimiter.join(fields)) + 1 for fields in self.sample)
        return Path(self.path).stat().st_size * len(self.sample) // max(sampled, 1)

    def line_of(self, row: int) -> int:
        """Slow, and only for messages: blank lines and quoted line breaks put lines and rows out of step."""
        record = next(islice(self._records(self._delimiter), row + self._has_header, None), None)
        return record[0] if record else row + 1

    def batches(self, columns: list[str], scratch: Path, rows: int) -> Iterator[pa.RecordBatch]:
        if not self.sample:
            return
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
            "compression": "none",
            "auto_detect": False,
            "strict_mode": True,
            "hive_partitioning": False,
        }
        selected = ", ".join(f"c{self.names.index(name)}" for name in columns) or "c0"
        query = f"select {selected} from read_csv($path, {', '.join(f'{name} = ${name}' for name in settings)})"
        config: dict[str, str | bool | int | float | list[str]] = {"autoinstall_known_extensions": False}
        with self._as_plain_utf8(scratch) as path, duckdb.connect(config=config) as connection:
            connection.execute("set enable_progress_bar = false")
            pattern = re.sub(r"[*?\[]", r"[\g<0>]", str(Path(path).absolute()))
            done = 0
            try:
                for batch in connection.sql(query, params={"path": pattern, **settings}).to_arrow_reader(rows):
                    self._refuse_merged_rows(batch, done)
                    done += len(batch)
                    yield batch.rename_columns(columns) if columns else batch
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                raise self._explained(str(error)) from None

    @contextmanager
    def _text(self) -> Iterator[io.TextIOWrapper]:
        encoding = "utf-8-sig" if self._options.encoding == "utf-8" else self._options.encoding
        try:
            with pa.input_stream(self.path) as stream:
                yield io.TextIOWrapper(stream, encoding, newline="")
        except UnicodeError as error:
            raise EtlError(f"{self.path}: is not {self._options.encoding} text ({error}); set input.encoding") from None
        except (OSError, csv.Error) as error:
            raise EtlError(f"{self.path}: cannot be read: {error}") from None

    def _records(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not blank, with the line that it starts on."""
        csv.field_size_limit(MAX_LINE_BYTES)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self._quote else csv.QUOTE_NONE
        with self._text() as text:
            lines = islice(iter(lambda: text.readline(MAX_LINE_BYTES), ""), self._options.skip_rows, None)
            if len(delimiter) > 1:  # The csv module splits on one character.
                lines = islice((line.replace(delimiter, "\x1f") for line in lines), None)
            one_character = delimiter if len(delimiter) == 1 else "\x1f"
            reader = csv.reader(lines, delimiter=one_character, quotechar=self._quote or None, quoting=quoting)
            previous_end = 0
            for fields in reader:
                if fields:
                    yield self._options.skip_rows + previous_end + 1, fields
                previous_end = reader.line_num

    def _find_delimiter(self) -> str:
        widths = {d: [len(fields) for _, fields in islice(self._records(d), 20)] or [1] for d in _DELIMITERS}
        found = [d for d in _DELIMITERS if widths[d][0] > 1]
        expected = len(self._options.names or ())
        if len(found) > 1:
            found = [d for d in found if set(widths[d]) == {expected or widths[d][0]}] or found
        if len(found) > 1:
            raise EtlError(
                f"{self.path}: both {found[0]!r} and {found[1]!r} could separate fields; set input.delimiter"
            )
        if not found and expected != 1:
            for d in _DELIMITERS:
                if len(widths[d]) > 2 and min(widths[d][1:]) > 1:
                    raise EtlError(
                        f"{self.path}: the first line has one field, but {d!r} splits the next ones; "
                        "set input.skip_rows to pass a title, or input.delimiter"
                    )
        return found[0] if found else ","

    @contextmanager
    def _as_plain_utf8(self, scratch: Path) -> Iterator[str]:
        """DuckDB lacks most encodings, ignores gzip's checksum, and parses a compressed file on one core."""
        if self._options.encoding == "utf-8" and not self.path.endswith(_COMPRESSED):
            yield self.path
            return
        plain = scratch / "plain.txt"
        try:
            with self._text() as text, plain.open("w", encoding="utf-8", newline="") as copy:
                shutil.copyfileobj(text, copy, 1 << 20)
            yield str(plain)
        finally:
            plain.unlink(missing_ok=True)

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
                    f"{self.path}:{line}: a quoted field runs over several lines. Set input.quote to '' if quotes are "
                    "plain text in this file, or to '\"' if that is meant"
                )

    def _explained(self, message: str) -> EtlError:
        """DuckDB's advice names its own options, so give ours."""
        line = re.search(r"CSV Error on Line: (\d+)", message)
        place = f"{self.path}:{line[1]}" if line else self.path
        if counts := re.search(r"Expected Number of Columns: (\d+) Found: (\d+)", message):
            expected, found = int(counts[1]), int(counts[2])
            if found > expected:
                return EtlError(f"{place}: has more than the {expected} fields expected")
            return EtlError(f"{place}: has {found} fields, not {expected}; input.short_rows: pad fills the last ones")
        causes = {
            "unterminated quote": "a quote is not closed; set input.quote to '' if quotes are plain text in this file",
            "Invalid unicode": "is not UTF-8 text; set input.encoding",
            "Maximum line size": f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes",
            "invalid state": "mixes kinds of line ending, or has a stray quote",
            "quoted new lines": "has a line break inside quotes, which input.short_rows: pad cannot read",
        }
        cause = next((ours for theirs, ours in causes.items() if theirs in message), message.partition("\n")[0])
        return EtlError(f"{place}: {cause}")
