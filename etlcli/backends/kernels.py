"""The loops over `rows.py` that each device compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from etlcli.backends.column import Array


class Keys(NamedTuple):
    """Keys as kernels take them: a word each, and bytes for those too long to fit in it (see `rows.py`)."""

    words: Array  # int64
    offsets: Array  # int64; empty when no key is long
    data: Array  # uint8


class Table(NamedTuple):
    slots: Array  # int32, a power of two of them
    seed: int
    stored: Keys  # by position; the arrays may be longer than `size`
    size: int


class Kernels(Protocol):
    """Results go into arrays that the caller allocates. An empty `valid` stands for all true."""

    def each(self, step: Callable[..., None], count: int, /, *arguments: Any) -> None:
        """`step(i, *arguments)` for each i below `count`, in any order. `step` is marked `register_jitable`."""

    def each_looking_up(
        self, step: Callable[..., None], table: Array, positions: Array, width: int, /, *more: Any
    ) -> None:
        """`each` with these arguments, for a step that reads the `width` values of the table's row `positions[i]`."""

    def add_at(self, totals: Array, positions: Array, values: Array, valid: Array, /) -> None:
        """Add each value, int64 or float64 as `totals` is, to the total at its position. No values means ones."""

    def raise_at(self, highest: Array, positions: Array, words: Array, valid: Array, /) -> None:
        """Keep the highest word for each position."""

    def hash_integers(self, hashes: Array, values: Array, /) -> None: ...

    def hash_strings(self, hashes: Array, offsets: Array, data: Array, /) -> None: ...

    def pack_strings(self, words: Array, offsets: Array, data: Array, seed: int, /) -> None: ...

    def string_lengths(self, lengths: Array, words: Array, offsets: Array, /) -> None: ...

    def unpack_strings(self, words: Array, offsets: Array, data: Array, to_offsets: Array, to: Array, /) -> None: ...

    def copy_strings(self, starts: Array, data: Array, to_offsets: Array, to: Array, /) -> None: ...

    def place(self, words: Array, slots: Array, seed: int, /) -> None:
        """Enter distinct words, each at the position of its index, into empty slots."""

    def find(
        self, found: Array, table: Table, keys: Keys, valid: Array, first: int, unknown: int, missing: int
    ) -> None:
        """`first` plus each key's position, or else `unknown` or `missing`. The table must not be empty."""

    def insert(self, positions: Array, table: Table, counts: Array, keys: Keys, valid: Array, weights: Array) -> Array:
        """Give new keys the next positions, and add each key's weight (1 if there are none) to `counts`.

        The table and `counts` must have room for every key to be new. Their counts start at 0 here. A row that is
        not valid gets the position -1. Returns the rows that brought the new keys: their words are stored, and their
        bytes are left to the caller.
        """
