"""Writes the formats whose rows have a fixed size. Each task puts its rows straight in their places."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from etlcli.backends import columns
from etlcli.backends.column import Batch, Column
from etlcli.fields import Field
from etlcli.io.formats.base import Matrix, MatrixFormat
from etlcli.io.output import Part
from etlcli.store import files
from etlcli.store.workspace import Workspace


@dataclass(frozen=True)
class MatrixSink:
    workspace: Workspace
    folder: str
    edges: list[int]  # of the runs of rows
    matrices: list[list[Matrix]]  # for each run

    @classmethod
    def of(
        cls, workspace: Workspace, folder: str, kind: MatrixFormat, fields: Sequence[Field], file_rows: Sequence[int]
    ) -> "MatrixSink":
        matrices = [kind.matrices(fields, number, rows) for number, rows in enumerate(file_rows)]
        return cls(workspace, folder, list(accumulate(file_rows, initial=0)), matrices)

    def create(self) -> dict[str, int]:
        """Returns the rows of each file. What a stopped run wrote in them stays."""
        rows_by_file = {}
        for start, end, matrices in zip(self.edges, self.edges[1:], self.matrices, strict=False):
            for matrix in matrices:
                with open(os.open(f"{self.folder}/{matrix.name}", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.write(matrix.header)
                    file.truncate(_place(matrix, end - start))
                rows_by_file[matrix.name] = end - start
        return rows_by_file

    def write(self, parts: Sequence[Part], batches: Iterator[Batch]) -> dict[str, int]:
        backend, at, touched = self.workspace.backend, parts[0].first_row, set[str]()
        for batch in batches:
            held = {name: x if isinstance(x, Column) else backend.from_arrow(x) for name, x in batch.columns.items()}
            first, end = at, at + batch.rows
            while at < end:
                run = bisect_right(self.edges, at) - 1
                stop = min(end, self.edges[run + 1])
                for matrix in (matrix for matrix in self.matrices[run] if matrix.width):
                    chosen = [columns.between(held[name], at - first, stop - first) for name in matrix.columns]
                    rows = columns.side_by_side(
                        backend, [x.array.view(matrix.dtype) for x in chosen], stop - at, matrix.dtype
                    )
                    with open(f"{self.folder}/{matrix.name}", "r+b") as file:
                        file.seek(_place(matrix, at - self.edges[run]))
                        file.write(backend.to_host(rows))
                    touched.add(matrix.name)
                at = stop
        for name in touched:
            files.flush(f"{self.folder}/{name}")
        return {}


def _place(matrix: Matrix, row: int) -> int:
    return len(matrix.header) + row * matrix.width * matrix.dtype.itemsize
