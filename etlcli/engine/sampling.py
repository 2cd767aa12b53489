"""Samples a job's input columns in whichever pass first reads them, so that a profile costs no pass of its own."""

import io
import json
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple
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


class _Taken(NamedTuple):
    """From one batch of one column."""

    missing: list[Array]  # the number of such rows, if there can be any
    values: Column
    lengths: Column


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
        first_row, rows, taken = 0, 0, {name: list[_Taken]() for name in self.hashed}
        for start, batch in batches:
            first_row, rows = first_row if rows else start, rows + batch.rows
            places = backend.to_device(sampled_among(start, batch.rows, self.total, self.count))
            for name, parts in taken.items():
                parts.append(_taken(backend, batch.columns[name], places, start))
            yield start, batch
            del batch  # before the next is read
        if rows and taken:
            words = [x for name, parts in taken.items() for x in _on_host(backend, parts, self.hashed[name])]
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
                missing, values, lengths = map(np.concatenate, zip([np.empty(0, np.int64)] * 3, *parts, strict=True))
                values = values.view(np.uint64 if self.hashed[name] else np.float64)
                whole[name] = Sampled(self.total, int(missing.sum()), values, lengths.astype(np.float64))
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


def _taken(backend: Backend, column: Column, places: Array, first_row: int) -> _Taken:
    """It waits for no result on a GPU, unless the column holds floats, text or lists."""
    xp, column = backend.xp, nan_as_missing(backend, column)
    mask, lengths = columns.row_mask(column), Column(xp.empty(0, np.int64))
    missing = [] if mask is None else [len(mask) - xp.count_nonzero(mask)]
    if column.lists is None:
        return _Taken(missing, columns.decoded(backend, columns.take(backend, column, places)), lengths)
    starts = column.lists.offsets.take(places)
    sizes = (column.lists.offsets.take(places + 1) - starts).astype(np.int64)
    elements = starts + (places + first_row) % xp.maximum(sizes, 1)
    chosen = columns.take(backend, Column(column.values, column.valid), elements, sizes > 0)
    return _Taken(missing, columns.decoded(backend, chosen), Column(sizes, None if mask is None else mask.take(places)))


def _on_host(backend: Backend, parts: Sequence[_Taken], hashed: bool) -> list[Array]:
    """As 8-byte words."""

    def present(column: Column, numbers: Array) -> Array:
        return backend.to_host(numbers)[slice(None) if column.valid is None else backend.to_host(column.valid)]

    values, lengths = (columns.concatenate(backend, [part[i] for part in parts]) for i in (1, 2))  # type: ignore[misc]
    numbers = present(values, keys.hash_by_value(backend, values.values) if hashed else values.array)
    missing = np.array([sum(int(count) for part in parts for count in part.missing)])
    return [
        missing,
        (numbers if hashed else numbers.astype(np.float64)).view(np.int64),
        present(lengths, lengths.array),
    ]
