"""Delimited text, read as strings by Arrow's parser a chunk at a time."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from etlcli.backends.arrow import from_arrow, from_numpy, to_arrow
from etlcli.backends.column import Array, Column, Strings
from etlcli.backends.structs import in_one_piece
from etlcli.errors import EtlError
from etlcli.io.options import InputOptions
from etlcli.io.raw.base import Block, RawFile
from etlcli.io.raw.dialect import Head
from etlcli.io.raw.inference import text_array
from etlcli.io.raw.quotes import Quoted, find_quoted
from etlcli.io.raw.streams import MAX_LINE_BYTES, Chunk, Source, chunks, last_line_end
from etlcli.io.spelling import Spelling

_FOOTER_BYTES = 1 << 16
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_STAND_INS = [bytes([code]) for code in [*range(31, 13, -1), *range(1, 9)]]


class _Records(NamedTuple):
    """A chunk's, without the blank ones and the repeated headers."""

    starts: Array
    text: pa.Array
    fields: Array
    left_out: int  # of those, the ones that are more than an empty line


class DelimitedFile(RawFile):
    reads_empty_as_missing = True

    def __init__(self, source: Source, options: InputOptions, spelling: Spelling) -> None:
        self.origin, self._source, self._options = source.origin, source, options
        self._head = head = Head(source, options)
        self._names, self.notes = spelling.of(head.names), head.notes
        self.types = dict.fromkeys(self._names, pa.null())
        self.estimated_rows = None if source.is_compressed else int(source.size / max(head.row_bytes, 1))
        self._delimiter, self._quote = head.delimiter.encode(), head.quote.encode()
        self.delimiter, self._escape = head.delimiter, options.escape.encode()

    def sample(self) -> Block | None:
        head = self._head
        if not head.sample_bytes:
            return None
        with self._source.opened(as_text=True, skipped=head.first_byte) as stream:
            chunk = Chunk(self.origin, stream.read(head.sample_bytes), head.first_line, head.is_whole)
        self._cut(chunk, 0)
        return self._block(chunk, self._names)

    def blocks(
        self, columns: Sequence[str], verbatim: Collection[str], size: int, near: str
    ) -> Iterator[Callable[[], Block]]:
        if self._names:
            kept = _FOOTER_BYTES if self._options.skip_footer else min(size // 4, _FOOTER_BYTES)
            for chunk in chunks(self._source, self._head.first_byte, self._head.first_line, size, kept, self._cut):
                yield partial(self._block, chunk, columns)

    def reviewed(self, tally: Counter[str]) -> list[str]:
        if tally["padded"] and tally["padded"] == tally["rows"] and self._head.header is None:
            raise EtlError(
                f"{self.origin}: no row has all {len(self._names)} fields, so it may lack a column other than the last "
                "ones; give just its own columns in input.names"
            )
        count = tally["left out"]
        return [f"{self.origin}: left out {count:,} rows that are blank or repeat the header."] if count else []

    def _cut(self, chunk: Chunk, end: int) -> int:
        """Also refuses what Arrow would quietly make something of."""
        quoted = self._quoted(chunk.data, self._delimiter)
        if not len(quoted.starts):
            return end
        data, advice = chunk.bytes, "set input.quote to '' if quotes are plain text in this file"
        fields = Quoted(*(places[data[quoted.starts] != (self._escape or b"\0")[0]] for places in quoted))
        unclosed = (fields.ends - fields.starts > MAX_LINE_BYTES) | ((fields.ends == len(data)) & chunk.is_last)
        after = data[fields.ends[fields.ends + 1 < len(data)] + 1]
        stray = np.flatnonzero((after != self._delimiter[0]) & (after != 10) & (after != 13))
        if len(stray):
            raise EtlError(
                f"{chunk.place_of(fields.starts[stray[0]])}: a field goes on after its closing quote; {advice}, "
                "or input.escape to '\\' if they are written \\\""
            )
        if unclosed.any():
            raise EtlError(f"{chunk.place_of(fields.starts[unclosed.argmax()])}: a quote is not closed; {advice}")
        if self._delimiter in (b"\t", b"::") and self._options.quote is None:
            # Such logs often hold bare quotes, and two of them would swallow the rows between.
            breaks = np.flatnonzero(chunk.line_ends())
            for at in breaks[fields.holds(breaks)][:1]:
                raise EtlError(
                    f"{chunk.place_of(at)}: a quoted field runs over several lines; {advice}, "
                    "or to '\"' if that is meant"
                )
        while end and not chunk.is_last and quoted.holds(end - 1):
            end = last_line_end(chunk.data, quoted.starts[np.searchsorted(quoted.starts, end - 1) - 1])
        return end

    def _quoted(self, data: bytes | bytearray, delimiter: bytes) -> Quoted:
        return find_quoted(data, delimiter, self._quote, self._escape)

    def _block(self, chunk: Chunk, columns: Sequence[str]) -> Block:
        chunk, delimiter = self._without_footer(chunk) if chunk.is_last else chunk, self._delimiter
        if len(delimiter) > 1:  # Arrow splits on one byte.
            delimiter = next((byte for byte in _STAND_INS if byte not in chunk.data), b"")
            if not delimiter:
                raise EtlError(f"{chunk.place_of(0)}: is followed by control characters of every kind; is it text?")
            chunk = chunk._replace(data=chunk.data.replace(self._delimiter, delimiter))
        wanted, tally = list(columns) or self._names[:1], dict[str, int]()
        try:
            table = self._parsed(chunk.data, delimiter, wanted)
        except pa.ArrowInvalid:
            table = None
        if table is None or self._may_have_non_rows(table, chunk.data, delimiter):
            table, tally = self._parsed_after_tidying(chunk, delimiter, wanted)
        arrays = {name: in_one_piece(table[name]) for name in columns}
        if delimiter != self._delimiter and self._quote and self._quote in chunk.data:
            arrays = {name: pc.replace_substring(x, delimiter, self._delimiter) for name, x in arrays.items()}
        return Block(
            len(table),
            arrays,
            lambda row: chunk.place_of(self._records(chunk, delimiter).starts[row]),
            {**tally, "rows": len(table)},
        )

    def _parsed(self, data: bytes | bytearray | Array, delimiter: bytes, columns: list[str]) -> pa.Table:
        if not len(data):
            return pa.table({name: text_array([]) for name in columns})
        quote = self._head.quote if isinstance(data, np.ndarray) or (self._quote and self._quote in data) else ""
        return csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)),
            csv.ReadOptions(use_threads=False, block_size=MAX_LINE_BYTES + 2, column_names=self._names),
            csv.ParseOptions(
                delimiter=delimiter.decode(),
                quote_char=quote or False,
                escape_char=self._options.escape or False,
                newlines_in_values=bool(quote or self._escape),
            ),
            csv.ConvertOptions(
                check_utf8=isinstance(data, np.ndarray) or not data.isascii(),  # It adds a seventh.
                include_columns=columns,
                column_types=dict.fromkeys(columns, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )

    def _may_have_non_rows(self, table: pa.Table, data: bytes | bytearray, delimiter: bytes) -> bool:
        """Looks at the table first, since searching the bytes would add a tenth to the time."""
        if len(self._names) == 1:
            return b" " in data and pc.any(pc.utf8_is_space(table[0])).as_py()
        if all(column.null_count for column in table.columns) and delimiter * (len(self._names) - 1) in data:
            return True
        if self._head.header is None or not len(table):
            return False
        cells, at = self._head.header.cells, self._names.index(table.column_names[0])
        return at < len(cells) and bool(pc.any(pc.ends_with(table[0], cells[at])).as_py())

    def _records(self, chunk: Chunk, delimiter: bytes) -> _Records:
        data, quoted, mark = chunk.bytes, self._quoted(chunk.data, delimiter), delimiter.decode()
        ends, marks = (x[~quoted.holds(x)] for x in map(np.flatnonzero, (chunk.line_ends(), data == delimiter[0])))
        offsets = np.concatenate([[0], ends + 1, [len(data)]])
        text = pc.ascii_rtrim(to_arrow(Column(Strings(offsets, data)), pa.string()), "\r\n")
        is_row = _lengths(pc.ascii_trim(text, f"{mark} \t")) > 0
        if (header := self._head.header_text.replace(self._head.delimiter, mark)) and len(self._names) > 1:
            is_row &= ~from_arrow(pc.is_in(text, text_array([header, f"\ufeff{header}"]))).array
        fields = np.diff(np.searchsorted(marks, offsets)) + 1
        left_out = int(np.count_nonzero(~is_row & (fields > 1)))
        return _Records(offsets[:-1][is_row], text.filter(from_numpy(is_row)), fields[is_row], left_out)

    def _parsed_after_tidying(
        self, chunk: Chunk, delimiter: bytes, columns: list[str]
    ) -> tuple[pa.Table, dict[str, int]]:
        (starts, text, fields, left_out), width, mark = (
            self._records(chunk, delimiter),
            len(self._names),
            delimiter.decode(),
        )
        bare = pc.ascii_rtrim(text, mark)
        filled = fields - (_lengths(text) - _lengths(bare))
        for row in np.flatnonzero((filled > width) | ((fields < width) & (self._options.short_rows != "pad")))[:1]:
            place = chunk.place_of(starts[row])
            if filled[row] > width:
                raise EtlError(
                    f'{place}: has more than the {width} fields expected; after column "{self._names[-1]}" come '
                    f"{filled[row] - width} more. A value that holds {self._head.delimiter!r} needs quotes"
                )
            or_footer = ", and input.skip_footer drops last lines"
            is_footer = chunk.is_last and row == len(fields) - 1
            raise EtlError(
                f'{place}: has {fields[row]} fields, not {width}, and ends before column "{self._names[fields[row]]}"; '
                f"input.short_rows: pad fills the last ones{or_footer if is_footer else ''}"
            )
        endings = text_array([mark * count + "\n" for count in range(width)]).take(from_numpy(width - filled))
        tidy = from_arrow(pc.binary_join_element_wise(bare, endings, text_array([""])[0])).values
        assert isinstance(tidy, Strings)
        try:
            table = self._parsed(tidy.data[: tidy.offsets[-1]], delimiter, columns)
        except pa.ArrowInvalid as error:
            chunk.require_utf8()
            raise EtlError(f"{chunk.place_of(0)}: from here on it cannot be read: {error}") from None
        return table, {"left out": left_out, "padded": int(np.count_nonzero(fields < width))}

    def _without_footer(self, chunk: Chunk) -> Chunk:
        start, blank = max(len(chunk.data) - _FOOTER_BYTES, 0), self._delimiter + b" \t\r\n"
        lines = bytes(chunk.data[start:]).splitlines(keepends=True)
        filled = [i for i, line in enumerate(lines) if line.strip(blank)]
        if (count := self._options.skip_footer) is None and len(filled) > 1 and len(self._names) > 1:
            last, *others = (
                next((cell.strip() for cell in record.cells if cell.strip()), "")
                for i in filled[:-50:-1]
                for record in self._head.records([lines[i].decode(errors="replace")])
            )
            if _TOTAL.fullmatch(last) and last not in others:
                raise EtlError(
                    f"{chunk.place_of(start + sum(map(len, lines[: filled[-1]])))}: the last row starts with {last!r}; "
                    "set input.skip_footer to 1 if it holds totals, or to 0 if it is data"
                )
        if not count or not filled:
            return chunk
        return chunk._replace(data=chunk.data[: start + sum(map(len, lines[: filled[-count:][0]]))])


def _lengths(text: pa.Array) -> Array:
    return from_arrow(pc.binary_length(text)).array
