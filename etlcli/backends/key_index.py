"""The hash table behind every keyed op: values to dense positions, with counts."""

import secrets
from collections.abc import Mapping

import numpy as np

from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Coded, Column, Strings
from etlcli.backends.kernels import Keys, Table
from etlcli.backends.keys import from_keys, spread, take, to_keys
from etlcli.errors import EtlError

MAX_KEYS = 2**31 - 2
"""Positions are int32."""


class KeyIndex:
    """Gives each distinct key the next position. One task adds; any number may then find."""

    def __init__(self, backend: Backend, dtype: np.dtype | None) -> None:
        """`dtype` holds every key that will be added. None means strings."""
        xp = backend.xp
        self._backend, self._dtype = backend, dtype
        self._seed = secrets.randbits(63)
        self._slots = xp.zeros(1, np.int32)
        self._stored = Keys(xp.empty(0, np.int64), xp.empty(0, np.int64), xp.empty(0, np.uint8))
        self._counts = xp.empty(0, np.int64)
        self._all_valid, self._unweighted = xp.empty(0, bool), xp.empty(0, np.int64)
        self.size = 0

    @classmethod
    def of(cls, backend: Backend, distinct: Array | Strings, sparse_to: int = 1 << 16) -> "KeyIndex":
        """An index for finding only, in which `distinct[i]` has position i."""
        index = cls(backend, None if isinstance(distinct, Strings) else distinct.dtype)
        index._stored, index.size = index._to_keys(distinct), len(distinct)
        # Collisions cost mispredicted branches, so a table that fits in cache anyway is kept sparse.
        index._reserve_slots(max(index.size, min(4 * index.size, sparse_to)))
        return index

    def as_arrays(self) -> dict[str, Array]:
        """Of an index for finding only."""
        like = {} if self._dtype is None else {"like": np.empty(0, self._dtype)}
        return {"slots": self._slots, "seed": np.array([self._seed]), **self._stored._asdict(), **like}

    @classmethod
    def from_arrays(cls, backend: Backend, arrays: Mapping[str, Array]) -> "KeyIndex":
        index = cls(backend, arrays["like"].dtype if "like" in arrays else None)
        index._slots, index._seed = arrays["slots"], int(arrays["seed"][0])
        index._stored, index.size = Keys(*(arrays[name] for name in Keys._fields)), len(arrays["words"])
        return index

    @property
    def text_bytes(self) -> int:
        """The length of the keys that are stored as bytes."""
        stored = self._stored
        return int(stored.offsets[self.size]) if len(stored.offsets) else 0

    def values(self) -> Array | Strings:
        """The keys, by position."""
        return from_keys(self._backend, self._stored._replace(words=self._stored.words[: self.size]), self._dtype)

    def counts(self) -> Array:
        return self._counts[: self.size].copy()

    def reserve(self, keys: int) -> None:
        """Room for that many in all. Growing moves every key."""
        self._reserve_slots(keys)
        self._stored = self._stored._replace(words=self._grown(self._stored.words, keys, zeroed=False))
        self._counts = self._grown(self._counts, keys, zeroed=False)

    def add(self, column: Column, weights: Array | None = None, out: Array | None = None) -> None:
        """Count each value once, or by its weight. `out` receives its position, or -1 where it is missing."""
        if isinstance(column.values, Coded):
            self._add_coded(column.values, out)
            return
        keys = self._to_keys(column.values)
        if (most := self.size + len(keys.words)) > MAX_KEYS:
            raise EtlError(f"a vocabulary holds at most {MAX_KEYS:,} distinct values; use HashBucket")
        self.reserve(most)
        valid = self._all_valid if column.valid is None else column.valid
        weights = self._unweighted if weights is None else weights
        positions = self._backend.xp.empty(len(keys.words), np.int32) if out is None else out
        new_rows = self._backend.kernels.insert(positions, self.table, self._counts, keys, valid, weights)
        if len(new_rows) and (len(keys.offsets) or len(self._stored.offsets)):
            self._store_bytes(take(self._backend, column.values, new_rows))
        self.size += len(new_rows)

    def find(self, column: Column, first: int, unknown: int, missing: int) -> Array:
        """For each value, `first` plus its position, or else `unknown` or `missing`, as int32."""
        xp, values = self._backend.xp, column.values
        if isinstance(values, Coded):
            return spread(
                self._backend, self.find(Column(values.dictionary), first, unknown, missing), values.codes, missing
            )
        valid = self._all_valid if column.valid is None else column.valid
        found = xp.empty(len(values), np.int32)
        if not self.size:  # Its keys may have had no type, so it takes values of any.
            found[:] = unknown if column.valid is None else xp.where(valid, unknown, missing)
            return found
        keys = self._to_keys(values)
        self._backend.kernels.find(found, self.table, keys, valid, first, unknown, missing)
        if self._dtype is not None and (column.array.dtype == np.uint64) != (self._dtype == np.uint64):
            # -1 and 2**64 - 1 have the same bits, and are different keys.
            foreign = column.array.astype(np.int64) < 0
            found[foreign if column.valid is None else foreign & valid] = unknown
        return found

    def _add_coded(self, values: Coded, out: Array | None) -> None:
        xp, entries = self._backend.xp, len(values.dictionary)
        uses, positions = xp.zeros(entries + 1, np.int64), xp.empty(entries, np.int32)
        self._backend.kernels.add_at(uses, values.codes + np.int32(1), self._unweighted, self._all_valid)
        uses = uses[1:]
        self.add(Column(values.dictionary, uses > 0), uses, positions)
        if out is not None:
            out[:] = spread(self._backend, positions, values.codes, -1)

    @property
    def table(self) -> Table:
        return Table(self._slots, self._seed, self._stored, self.size)

    def _to_keys(self, values: Array | Strings) -> Keys:
        if self._dtype is not None and not isinstance(values, Strings):
            wide = np.float64 if self._dtype.kind == "f" else np.uint64 if self._dtype == np.uint64 else np.int64
            values = values.astype(wide, copy=False)
        return to_keys(self._backend, values, self._seed)

    def _reserve_slots(self, keys: int) -> None:
        if 2 * keys > len(self._slots):
            self._slots = self._backend.xp.zeros(min(1 << (2 * keys - 1).bit_length(), 2**32), np.int32)
            self._backend.kernels.place(self._stored.words[: self.size], self._slots, self._seed)

    def _store_bytes(self, new: Strings) -> None:
        # Keys stored before the first long one keep the zero offsets that growing gives them.
        offsets = self._grown(self._stored.offsets, self.size + len(new) + 1)
        used = int(offsets[self.size])
        offsets[self.size : self.size + len(new) + 1] = new.offsets + used
        data = self._grown(self._stored.data, used + len(new.data), zeroed=False)
        data[used : used + len(new.data)] = new.data
        self._stored = Keys(self._stored.words, offsets, data)

    def _grown(self, array: Array, length: int, zeroed: bool = True) -> Array:
        if length <= len(array):
            return array
        xp = self._backend.xp
        grown = (xp.zeros if zeroed else xp.empty)(max(length, 2 * len(array)), array.dtype)
        grown[: len(array)] = array
        return grown
