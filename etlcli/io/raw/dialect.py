"""From the first lines of delimited text: what separates its fields, and where its header and its rows start."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Literal, NamedTuple

from etlcli.errors import EtlError
from etlcli.io.options import MAX_COLUMNS, InputOptions, Unsettled, by_column
from etlcli.io.raw.inference import MISSING_MARKS
from etlcli.io.raw.streams import MAX_LINE_BYTES, Chunk, Source, too_long

_DELIMITERS = ["\t", ",", ";", "|", "::", ", ", "; "]
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 20
_VALUE = re.compile(
    r"(?P<time>\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([T ].*)?|\d\d? [A-Za-z]{3} \d{4}.*)"
    r"|(?P<number>[-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?|(?=.*\d)[0-9a-fA-F][0-9a-fA-F-]{7,})"
)


class Record(NamedTuple):
    line: int
    next_line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Head:
    """Raises EtlError where it would have to guess."""

    def __init__(self, source: Source, options: InputOptions) -> None:
        self._origin, self._options = source.origin, options
        self._skipped, self._lines, self.is_whole = _first_lines(source, options.skip_rows)
        self.quote = '"' if options.quote is None else options.quote
        self.delimiter = options.delimiter or self._find_delimiter()
        records = [record for record in self.records(self._lines) if record.filled or record.cells == [""]]
        if records and len(records[0].cells) > MAX_COLUMNS:
            raise EtlError(f"{self._origin}: has more columns than the limit of {MAX_COLUMNS:,}")
        start, has_header = self._find_header(records) if records else (0, False)
        self.header, self._rows = records[start] if has_header else None, records[start + has_header :]
        self.names = self._names()
        self.notes = [f"{self._origin}:{records[start].line}: the table starts here, below a title."] if start else []
        self.first_line = self.header.next_line if self.header else self._rows[0].line if self._rows else 1
        above = self._lines[: max(self.first_line - 1 - options.skip_rows, 0)]
        self.first_byte = self._skipped + len("".join(above).encode())
        self.header_text = above[-1].rstrip("\r\n") if self.header else ""
        self.row_bytes = sum(map(len, self._lines[len(above) :])) / max(len(self._rows), 1)
        if has_header and options.header is None:
            self._refuse_second_header()
        # The last row may be cut short, or be a footer.
        last = self._rows[-min(max(options.skip_footer or 0, 1), len(self._rows))].line if self._rows else 0
        end = None if self.is_whole else max(last - 1 - options.skip_rows, 0)
        self.sample_bytes = len("".join(self._lines[len(above) : end]).encode())
        del self._lines, self._rows  # There may be thousands of files.

    def records(self, lines: Iterable[str], delimiter: str = "") -> Iterator[Record]:
        csv.field_size_limit(2**31 - 1)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        if len(delimiter := delimiter or self.delimiter) > 1:  # The csv module splits on one character.
            lines = (line.replace(delimiter, "\x1f") for line in lines)
        reader = csv.reader(
            lines,
            delimiter=delimiter if len(delimiter) == 1 else "\x1f",
            quotechar=self.quote or None,
            escapechar=self._options.escape or None,
            quoting=quoting,
        )
        line = first = self._options.skip_rows + 1
        for cells in reader:
            cells = cells if len(delimiter) == 1 else [cell.replace("\x1f", delimiter) for cell in cells]
            yield Record(line, line := first + reader.line_num, cells)

    def _find_delimiter(self) -> str:
        if self._lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', self._lines[0])):  # Excel's
            self._skipped += len(self._lines[0].encode()) - 1
            self._lines[0] = "\n"
            return stated[1]
        ranks, expected = {}, len(self._options.names or ())
        for delimiter in [*_DELIMITERS, " "]:
            if not any(delimiter in line for line in self._lines[:50]):
                continue
            widths = [len(x.cells) for x in islice((x for x in self.records(self._lines, delimiter) if x.filled), 50)]
            usual = _usual(widths)
            if widths and max(usual, widths[0]) > 1 and expected != 1:
                start = next(i for i, width in enumerate(widths) if width > 1)
                ranks[delimiter] = (usual > 1, usual == expected, -start, set(widths[start:]) == {usual})
        spaced = ranks.pop(" ", None)
        if not ranks and spaced and spaced[2:] == (0, True) and len(self._lines) > 2:
            raise EtlError(
                f"{self._origin}: each line has as many spaces; set input.delimiter to ' ' if they separate fields, "
                "or to ',' if there is one column"
            )
        best = [delimiter for delimiter, rank in ranks.items() if rank == max(ranks.values())]
        best = [delimiter for delimiter in best if f"{delimiter} " not in best]
        if len(best) > 1:
            raise EtlError(
                f"{self._origin}: both {best[0]!r} and {best[1]!r} could separate fields; set input.delimiter"
            )
        return best[0] if best else ","

    def _find_header(self, records: list[Record]) -> tuple[int, bool]:
        """The table's first record, and whether that is a header."""
        options, width = self._options, _usual([len(record.cells) for record in records])
        if options.header is not None:
            return 0, options.header
        named = sorted(name.casefold() for name in options.names or ())
        for i, record in enumerate(records[:_MOST_TITLE_ROWS]):
            if named and sorted(cell.strip().casefold() for cell in record.cells if cell.strip()) == named:
                return i, True
            if i and not named and record.filled > max(records[i - 1].filled, width - 2):
                words, values = self._evidence(record, records[i + 1 :])
                if words and not values:
                    return i, True
            if len(record.cells) == width and record.filled > width // 2:  # It is no title.
                break
        return 0, self._starts_with_header(records, width)

    def _starts_with_header(self, records: list[Record], width: int) -> bool:
        first, place = records[0], f"{self._origin}:{records[0].line}"
        words, values = self._evidence(first, records[1:], self._options.names or ())
        if self._options.names:
            if words and not values and len(records) > 2:
                raise EtlError(
                    f"{place}: has {words[0]!r} above numbers, as a header would, but not input.names; "
                    "set input.header to true to pass over this line, or to false if it is a row"
                )
            return False
        if len(first.cells) == 1 < width or (first.filled == 1 < width - 1 and not values):
            raise EtlError(
                f"{place}: has one field, but {self.delimiter!r} splits the next lines; "
                "set input.skip_rows to pass a title, or input.delimiter"
            )
        numbers = [int(cell) for cell in values if cell.isdecimal() and len(cell) < 19]
        are_counted_off = len(numbers) == len(values) > 1 and all(a + 1 == b for a, b in pairwise(numbers))
        if values and not words and not are_counted_off:
            return False
        if doubtful := values or ([] if words else _like_those_below(first, records[1:])):
            raise EtlError(
                f"{place}: could be a header or a row, as it holds {doubtful[0][:60]!r}; "
                "set input.header to true or false"
            )
        return True

    def _evidence(self, record: Record, below: list[Record], names: Sequence[str] = ()) -> tuple[list[str], list[str]]:
        """The cells that stand out from a column of numbers or times below them, and those that look like values."""
        nulls = self._options.null_values
        missing = {
            "",
            *MISSING_MARKS,
            *(x for each in (nulls.values() if isinstance(nulls, dict) else [nulls]) for x in each),
        }
        types = by_column(self._options.types, names, "types", strict=False)
        texts = {i for i, name in enumerate(names) if types.get(name) == "string"}
        words, values = [], []
        for i, cell in enumerate(map(str.strip, record.cells)):
            if cell not in missing:
                column = (x.cells[i].strip() for x in below[:30] if i < len(x.cells))
                kinds = {_kind(other) for other in column if other not in missing}
                if len(kinds) == 1 and not kinds & {None, _kind(cell)} and i not in texts:
                    words.append(cell)
                elif _kind(cell):
                    values.append(cell)
        return words, values

    def _names(self) -> list[str]:
        given, widths = self._options.names, [len(row.cells) for row in self._rows]
        if self.header is None:
            if given or not widths:
                return given or []
            width = max(widths) if self._options.short_rows == "pad" else widths[0]
            raise Unsettled(
                f"{self._origin}: has no header; name its {width} columns in input.names",
                {"names": [f"column_1..column_{width}"]},
            )
        cells = [cell.strip() for cell in self.header.cells]
        while len(cells) > 1 and not cells[-1] and not any("".join(x.cells[len(cells) - 1 :]) for x in self._rows):
            cells.pop()  # A delimiter ends each line.
        if given:
            by_case = {name.casefold(): name for name in given}
            in_own_order = sorted(cell.casefold() for cell in cells) == sorted(by_case)
            return [by_case[cell.casefold()] for cell in cells] if in_own_order else given
        names = [cell or f"column_{i}" for i, cell in enumerate(cells, 1)]
        if (commonest := Counter(names).most_common(1)[0])[1] > 1:
            raise EtlError(
                f'{self._origin}:{self.header.line}: the header has "{commonest[0]}" twice; '
                "name the columns in input.names, and say in input.header whether this line is a header"
            )
        return names

    def _refuse_second_header(self) -> None:
        if len(self._rows) > 2 and len(self.names) > 1 and self.header:
            first = self._rows[0]
            words, values = self._evidence(first, self._rows[1:], self.names)
            if not values and (len(words) > 1 or len(words) == first.filled) and first.cells != self.header.cells:
                raise EtlError(
                    f"{self._origin}:{first.line}: has {words[0]!r} above numbers, as a row of units would; "
                    f"set input.skip_rows to {first.next_line - 1} and give input.names, "
                    "or input.header to true if it is data"
                )


def _usual(widths: list[int]) -> int:
    return max(Counter(widths).items(), key=lambda item: item[::-1], default=(0, 0))[0]


def _kind(cell: str) -> str | None:
    return match.lastgroup if len(cell) < 200 and (match := _VALUE.fullmatch(cell)) else None


def _like_those_below(record: Record, below: list[Record]) -> list[str]:
    """Its cells that recur in their columns, or differ from the values there only in their digits, as u1 and u2 do."""
    others = [x for x in below if [x.cells[0].lstrip("\ufeff"), *x.cells[1:]] != record.cells]
    own, *shapes = ([re.sub(r"\d+", "0", cell) for cell in x.cells] for x in [record, *others])
    return [cell for i, cell in enumerate(record.cells) if cell and any(x[i : i + 1] == [own[i]] for x in shapes)]


def _first_lines(source: Source, skip_rows: int) -> tuple[int, list[str], bool]:
    """The bytes of a BOM and of the rows to skip, the lines after those, and whether they are all."""
    skipped, filled, length, lines = 0, 0, 0, list[str]()
    with source.opened(as_text=True) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_BYTES + 3), ""), 1):
            encoded = line.encode(errors="surrogateescape")
            if len(encoded) > MAX_LINE_BYTES + 2:
                raise too_long(f"{source.origin}:{number}")
            if number <= skip_rows:
                skipped += len(encoded)
                continue
            Chunk(source.origin, encoded, number).require_utf8()
            if number == 1 and line.startswith("\ufeff"):
                skipped, line = 3, line[1:]
            if not filled and "\0" in line:
                raise EtlError(f"{source.origin}:{number}: holds NUL bytes; if it is text, set input.encoding")
            lines.append(line)
            filled, length = filled + bool(line.strip()), length + len(line) + 8
            if filled > _SAMPLE_LINES or (length > MAX_LINE_BYTES and filled != 1):
                return skipped, lines, False
    return skipped, lines, True
