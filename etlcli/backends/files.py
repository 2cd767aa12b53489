"""What backends are asked to read and write."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import pyarrow as pa

DELTA_ENCODED = {b"encoding": b"delta"}
"""Field metadata for integers that are small or rising. Delta pages pack them without building a dictionary."""

PLAIN_ENCODED = {b"encoding": b"plain"}
"""Field metadata for values that never repeat, where a dictionary only costs time."""


@dataclass(frozen=True)
class ParquetFile:
    path: str
    types: Mapping[str, pa.DataType]
    layout: int  # equal for files with the same Parquet schema
    row_groups: tuple[int, ...]  # rows in each
    origin: str  # the file to name in messages: for parsed text, the text file
    origin_row: int = 0  # rows of the origin before this file's first
    constants: Mapping[str, str | None] = field(default_factory=dict)  # from key=value folders

    @property
    def rows(self) -> int:
        return sum(self.row_groups)


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of one file."""

    file: ParquetFile
    start: int
    rows: int


def windows(pieces: Iterable[Piece], rows: int) -> Iterator[list[Piece]]:
    """Regroup into runs of at most `rows` rows, cutting a piece only if it is longer than that."""
    window: list[Piece] = []
    held = 0
    for piece in pieces:
        for skipped in range(0, piece.rows, rows):
            cut = Piece(piece.file, piece.start + skipped, min(rows, piece.rows - skipped))
            if held + cut.rows > rows:
                yield window
                window, held = [], 0
            window.append(cut)
            held += cut.rows
    if window:
        yield window
