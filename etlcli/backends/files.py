"""What backends are asked to read and write."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import pyarrow as pa

from etlcli.backends.column import Batch
from etlcli.backends.structs import Leaf

DELTA_ENCODED = {b"encoding": b"delta"}
"""Field metadata for integers that are small or rising. Delta pages pack them without building a dictionary."""

PLAIN_ENCODED = {b"encoding": b"plain"}
"""Field metadata for values that never repeat, where a dictionary only costs time."""

PLAIN_COMPRESSED = {b"encoding": b"plain", b"codec": b"snappy"}
"""The same, for numbers with many bytes of zero."""

CODED = {b"encoding": b"codes"}
"""Field metadata for text that mostly comes as `Coded`, which saves Arrow's writer from looking up each value."""


class Encoding(NamedTuple):
    codec: str | None = None  # by default, only the columns that gain from one are compressed
    row_group_rows: int | None = None  # if set, the rows of every batch but the last, each of which is a row group


@dataclass(frozen=True)
class ParquetFile:
    path: str
    size: int  # bytes
    types: Mapping[str, pa.DataType]
    layout: int  # equal for files with the same Parquet schema
    row_groups: tuple[int, ...]  # rows in each
    origin: str  # the file to name in messages: for parsed text, the text file
    origin_row: int = 0  # rows of the origin before this file's first
    constants: Mapping[str, str | None] = field(default_factory=dict)  # from key=value folders
    leaves: Mapping[str, Leaf] = field(default_factory=dict)  # the columns that are not stored under their names
    has_gzip: bool = False

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each row group, and then the end."""
        return list(accumulate(self.row_groups, initial=0))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    def stores(self, name: str, dtype: pa.DataType) -> bool:
        """Whether the column is in Parquet, under just that name and type."""
        return self.types.get(name) == dtype and name not in self.leaves


@dataclass(frozen=True, kw_only=True)
class HeldRows(ParquetFile):
    """A frame in memory, which passes for the only file of an input."""

    batch: Callable[[Any, int, int, pa.Schema], Batch]  # for a backend, those rows as those types
    size_of: Callable[[str], int]  # a column's bytes
    content: Callable[[], str]  # equal for frames of the same rows


@dataclass(frozen=True, kw_only=True)
class ArrowPart(ParquetFile):
    """Some parsed rows of a raw file, which pass for a file of one row group."""

    load: Callable[[Sequence[str]], pa.RecordBatch]  # those columns

    def stores(self, name: str, dtype: pa.DataType) -> bool:
        return False


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file."""

    file: ParquetFile
    start: int
    rows: int

    def row_groups(self) -> list[int]:
        """Those that hold its rows."""
        starts = self.file.starts
        overlapping = range(bisect_right(starts, self.start) - 1, bisect_left(starts, self.start + self.rows))
        return [i for i in overlapping if self.rows and self.file.row_groups[i]]

    def by_row_group(self) -> list["Piece"]:
        edges = [self.start, *(self.file.starts[i] for i in self.row_groups()[1:]), self.start + self.rows]
        return [Piece(self.file, start, end - start) for start, end in pairwise(edges)]


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Consecutive pieces, as one for each file."""
    runs = (list(run) for _, run in groupby(pieces, key=lambda piece: id(piece.file)))
    return [Piece(run[0].file, run[0].start, sum(piece.rows for piece in run)) for run in runs]


def windows(pieces: Iterable[Piece], rows: int, most_pieces: int = 256) -> Iterator[list[Piece]]:
    """Regroup into runs of at most `rows` rows, cutting a piece only if it is longer than that.

    A run's files may all be open at once, hence `most_pieces`.
    """
    window: list[Piece] = []
    held = 0
    for piece in pieces:
        for skipped in range(0, piece.rows, rows):
            cut = Piece(piece.file, piece.start + skipped, min(rows, piece.rows - skipped))
            if held + cut.rows > rows or len(window) == most_pieces:
                yield window
                window, held = [], 0
            window.append(cut)
            held += cut.rows
    if window:
        yield window
