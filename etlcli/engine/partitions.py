"""Cuts a dataset's rows into the runs that tasks read."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyarrow as pa

from etlcli.backends.column import Batch
from etlcli.backends.files import Piece, windows
from etlcli.errors import EtlError
from etlcli.io.inputs import Dataset
from etlcli.store.workspace import Workspace


class Partition(NamedTuple):
    """Consecutive rows of the dataset."""

    first_row: int
    pieces: list[Piece]

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


@dataclass(frozen=True)
class Reading:
    """What a task reads of each partition."""

    schema: pa.Schema
    codable: Collection[str]
    batch_rows: int

    def batches(self, workspace: Workspace, partition: Partition) -> Iterator[tuple[int, Batch]]:
        """Each with its first row in the dataset."""
        if self.schema:
            batches = workspace.read(partition.pieces, self.schema, self.batch_rows, self.codable)
        else:  # Cut as reading would, so that columns kept from an earlier pass seldom have to be joined.
            runs = windows(partition.pieces, self.batch_rows, most_pieces=partition.rows)
            batches = (Batch(sum(piece.rows for piece in run), {}) for run in runs)
        at = partition.first_row
        for batch in batches:
            yield at, batch
            at += batch.rows
        if at != partition.first_row + partition.rows:
            raise EtlError(f"{partition.pieces[0].file.origin}: has other rows than its footer said; did it change?")


def even_edges(start: int, end: int, parts: int) -> list[int]:
    """Of parts whose sizes differ by at most one, the larger first."""
    size, larger = divmod(end - start, parts)
    return [start + i * size + min(i, larger) for i in range(parts + 1)]


def natural_edges(dataset: Dataset, rows: int, most_cuts: int) -> list[int]:
    """Edges about `rows` apart. Reading into a row group decodes its start, so each is cut few times if at all."""
    edges, at = [0], 0
    for length in (length for file in dataset.files for length in file.row_groups if length):
        cuts = min(max(round(length / rows), 1), most_cuts)
        for start, end in pairwise(even_edges(at, at + length, cuts)):
            if start > edges[-1] and (start + end) / 2 - edges[-1] > rows:
                edges.append(start)
        at += length
    return [*edges, at]


def partitions_at(dataset: Dataset, edges: Sequence[int]) -> list[Partition]:
    starts = list(accumulate((file.rows for file in dataset.files), initial=0))

    def pieces(start: int, end: int) -> Iterator[Piece]:
        while start < end:
            i = bisect_right(starts, start) - 1
            rows = min(end, starts[i + 1]) - start
            yield Piece(dataset.files[i], start - starts[i], rows)
            start += rows

    return [Partition(start, list(pieces(start, end))) for start, end in pairwise(edges)]
