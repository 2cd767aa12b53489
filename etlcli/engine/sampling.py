"""Samples a job's input columns in whichever pass first reads them, so that a profile costs no pass of its own."""

import io
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from zipfile import BadZipFile

import numpy as np

from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Batch, Column
from etlcli.engine.partitions import Partition, Reading
from etlcli.expr.evaluate import nan_as_missing
from etlcli.progress import Advance
from etlcli.stats.profile import Sampled
from etlcli.stats.sample import sampled_among
from etlcli.store import files
from etlcli.store.journal import Journal
from etlcli.store.workspace import Workspace

_MOST_ROWS, _FEWEST_ROWS, _MOST_VALUES = 1 << 15, 1 << 10, 1 << 21


@dataclass(frozen=True)
class Sampler:
    folder: str
    hashed: Mapping[str, bool]  # by column: whether its values are told apart, and not measured
    total: int
    count: int

    @classmethod
    def start(cls, journal: Journal, hashed: Mapping[str, bool], total: int) -> "Sampler":
        """The samples go with the journal, so that a resumed run has them too."""
        count = min(max(_MOST_VALUES // max(len(hashed), 1), _FEWEST_ROWS), _MOST_ROWS)
        return cls(journal.within("samples").folder, hashed, total, count)

    def of(self, names: Iterable[str]) -> "Sampler":
        return replace(self, hashed={name: self.hashed[name] for name in names if name in self.hashed})

    def watching(self, backend: Backend, batches: Iterator[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
        """One partition's batches. What they show goes in a file, which any process can then read."""
        first_row, rows, taken = 0, 0, {name: list[tuple[Array, Array, Array]]() for name in self.hashed}
        for start, batch in batches:
            first_row, rows = first_row if rows else start, rows + batch.rows
            places = backend.to_device(sampled_among(start, batch.rows, self.total, self.count))
            for name, parts in taken.items():
                parts.append(_taken(backend, batch.columns[name], places, start, self.hashed[name]))
            yield start, batch
            del batch  # before the next is read
        if rows and taken:
            arrays = [backend.xp.concatenate(each) for parts in taken.values() for each in zip(*parts, strict=True)]
            words = [backend.to_host(array).view(np.int64) for array in arrays]
            names = np.frombuffer(json.dumps(list(taken)).encode(), np.uint8)
            np.savez(content := io.BytesIO(), names, [first_row, rows], list(map(len, words)), np.concatenate(words))
            files.write_bytes(f"{self.folder}/{uuid.uuid4().hex}.npz", content.getvalue())

    def read(self, workspace: Workspace, reading: Reading, advance: Advance, partition: Partition) -> None:
        for _, batch in self.watching(workspace.backend, reading.batches(workspace, partition)):
            advance(batch.rows)

    def gathered(self) -> dict[str, Sampled]:
        """The columns that some pass has read from end to end."""
        runs = {name: list[tuple[int, int, Sequence[Array]]]() for name in self.hashed}
        for entry in (entry for entry in files.children(self.folder) if entry.path.endswith(".npz")):
            with suppress(ValueError, EOFError, BadZipFile):  # A power cut emptied it.
                names, span, lengths, words = np.load(io.BytesIO(files.read_bytes(entry.path))).values()
                arrays = np.split(words, np.cumsum(lengths))
                for i, name in enumerate(json.loads(names.tobytes())):
                    runs[name].append((int(span[0]), int(span.sum()), arrays[3 * i : 3 * i + 3]))
        whole = {}
        for name, each in runs.items():
            if (parts := _end_to_end(each, self.total)) is not None:
                present, values, lengths = map(np.concatenate, zip([np.empty(0, np.int64)] * 3, *parts, strict=True))
                values = values.view(np.uint64 if self.hashed[name] else np.float64)
                whole[name] = Sampled(self.total, self.total - int(present.sum()), values, lengths.astype(np.float64))
        return whole


def _end_to_end(runs: list[tuple[int, int, Sequence[Array]]], total: int) -> list[Sequence[Array]] | None:
    """Runs may overlap, as a cluster may repeat a task, and a resumed job may cut the rows differently."""
    ending_at: dict[int, tuple[int, int, Sequence[Array]]] = {0: (0, 0, ())}
    for run in sorted(runs, key=itemgetter(0)):
        if run[0] in ending_at:
            ending_at.setdefault(run[1], run)
    parts = []
    while total in ending_at and total:
        total, _, arrays = ending_at[total]
        parts.append(arrays)
    return None if total else parts[::-1]


def _taken(backend: Backend, column: Column, places: Array, first_row: int, hashed: bool) -> tuple[Array, Array, Array]:
    """The number of rows that are present, and the sampled values and lengths."""
    xp, column = backend.xp, nan_as_missing(backend, column)
    mask, lengths = columns.row_mask(column), xp.empty(0, np.int64)
    present = xp.full(1, columns.row_count(column) if mask is None else xp.count_nonzero(mask), np.int64)
    places = places if mask is None else places[mask.take(places)]
    if column.lists is not None:
        starts = column.lists.offsets.take(places)
        lengths = (column.lists.offsets.take(places + 1) - starts).astype(np.int64)
        places = (starts + (places + first_row) % xp.maximum(lengths, 1))[lengths > 0]
        places = places if column.valid is None else places[column.valid.take(places)]
    values = keys.take(backend, column.values, places)
    numbers = keys.hash_by_value(backend, values) if hashed else Column(values).array.astype(np.float64)
    return present, numbers, lengths
