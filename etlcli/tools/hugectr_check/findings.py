"""What the checks of both readers share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from etlcli.backends.column import Array
from etlcli.errors import EtlError
from etlcli.store import files

VALUES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Model:
    """What the trainer is told. Whatever is None comes from the data's `_schema.json`, if it has one."""

    slot_size_array: Sequence[int] | None
    nnz: Sequence[int] | None
    key_bytes: str | None
    labels: int | None
    dense: int | None


class Fault(NamedTuple):
    file: str
    problem: str
    slot: int | None = None
    column: str | None = None

    def __str__(self) -> str:
        where = [f"slot {self.slot}"] * (self.slot is not None) + [f'"{self.column}"'] * (self.column is not None)
        return ": ".join([self.file, *([" ".join(where)] if where else []), self.problem])


class Verdict(NamedTuple):
    rows: int
    faults: list[Fault]
    least_sizes: list[int]  # the smallest slot_size_array that holds these rows


class RowOf(NamedTuple):
    """From a value's place in a batch to its row in the file, counted from 1."""

    first: int
    offsets: Array | None = None
    width: int = 1

    def __call__(self, at: int) -> int:
        return self.first + (at // self.width + 1 if self.offsets is None else int((self.offsets <= at).sum()))


class Slot:
    """What one file has in a slot."""

    def __init__(self, file: str, number: int, name: str | None, size: int | None, nnz: int | None) -> None:
        self._fault, self._size, self._nnz = partial(Fault, file, slot=number, column=name), size, nnz
        self.largest, self.faults = -1, dict[str, Fault]()

    def add(self, keys: Array, lengths: Array | None, row_of: RowOf) -> None:
        self.largest = max(self.largest, int(keys.max(initial=0)))
        if (keys < 0).any():
            at = int(np.argmax(keys < 0))
            self._found("negative", f"has the key {keys[at]} in row {row_of(at):,}, which lands in another slot")
        if self._size is not None and self.largest >= self._size and "large" not in self.faults:
            at = int(np.argmax(keys >= self._size))
            self._found("large", f"has the key {keys[at]} in row {row_of(at):,}, but its size is {self._size}")
        if lengths is not None and self._nnz is not None and len(lengths):
            if lengths.max() > self._nnz:
                self._found("long", f"has a list of {lengths.max()} keys, but buffers are sized for {self._nnz}")
            elif self._nnz == 1 and not lengths.min():
                self._found("empty", "has an empty list, but an nnz of 1 means exactly one key; set it to 2")

    def _found(self, kind: str, problem: str) -> None:
        self.faults.setdefault(kind, self._fault(problem))


def file_in(path: str, *names: str) -> str:
    if (entry := files.describe(path)) is None:
        raise EtlError(f"{path}: no such file or folder")
    found = [path] if entry.kind != "directory" else [f"{path}/{x}" for x in names if files.exists(f"{path}/{x}")]
    if not found:
        raise EtlError(f"{path}: has no {names[0]}; name the file itself")
    return found[0]
