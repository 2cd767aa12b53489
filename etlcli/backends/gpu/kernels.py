"""The GPU's kernels: one thread for each element of the first argument."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda, int32, int64
from numba.extending import register_jitable

from etlcli.backends import rows
from etlcli.backends.column import Array
from etlcli.backends.kernels import Keys, Table

_BLOCK = 256
_HOT = 2048
"""Positions that a block counts in shared memory. The first keys seen are the common ones, and global atomics on one
address queue up."""
_ROWS_PER_COUNTING_THREAD = 16
_LOADING = threading.Lock()


class Kernel:
    """Compiles on first use, for its one signature, which lets a launch skip typing its arguments."""

    def __init__(self, function: Callable[..., None], signature: str, rows_per_thread: int) -> None:
        self.function, self.signature = rows.tied_to_this_file(function), signature
        self._rows_per_block = _BLOCK * rows_per_thread
        self._loaded: Any = None

    def __call__(self, *arguments: Any) -> None:
        self.launch(len(arguments[0]), arguments)

    def launch(self, rows: int, arguments: tuple[Any, ...]) -> None:
        if not rows:
            return
        grid = -(-rows // self._rows_per_block), _BLOCK, cuda.per_thread_default_stream()
        if self._loaded is None:
            # The first launch loads the kernel, which corrupts memory if two threads do it at once.
            with _LOADING:
                if self._loaded is None:
                    compiled = cuda.jit(self.signature, cache=True)(self.function)
                    compiled[grid](*arguments)
                    self._loaded = compiled
                    return
        self._loaded[grid](*arguments)


def _kernel(parameters: str, rows_per_thread: int = 1) -> Callable[[Callable[..., None]], Kernel]:
    signature = f"void({parameters.replace('[]', '[::1]')})"
    return lambda function: Kernel(function, signature, rows_per_thread)


_KEYS = "i8[], i8[], u1[]"


def each(step: Callable[..., None], count: int, *arguments: Any) -> None:
    kernel_over(step, signature_of(arguments)).launch(count, (count, arguments))


def each_looking_up(step: Callable[..., None], table: Array, positions: Array, width: int, *more: Any) -> None:
    each(step, len(positions), table, positions, width, *more)


def signature_of(arguments: tuple[Any, ...]) -> str:
    def code(argument: Any) -> str:
        if getattr(argument, "ndim", 0):
            return f"{argument.dtype.str[1:]}[]"
        return "f8" if isinstance(argument, float) else "i8"

    return f"i8, Tuple(({', '.join(map(code, arguments))},))"


@cache
def kernel_over(step: Callable[..., None], parameters: str) -> Kernel:
    def loop(count: int, arguments: tuple[Any, ...]) -> None:
        i = cuda.grid(1)
        if i < count:
            step(i, *arguments)

    return _kernel(parameters)(rows.named_for(step, loop))


@register_jitable
def _add_one(i: int, totals: Array, positions: Array, values: Array, valid: Array) -> None:
    if not len(valid) or valid[i]:
        cuda.atomic.add(totals, positions[i], values[i] if len(values) else 1)


@register_jitable
def _raise_one(i: int, highest: Array, positions: Array, words: Array, valid: Array) -> None:
    if (not len(valid) or valid[i]) and words[i] > highest[positions[i]]:  # Reading first saves most atomics.
        cuda.atomic.max(highest, positions[i], words[i])


def add_at(totals: Array, positions: Array, values: Array, valid: Array) -> None:
    each(_add_one, len(positions), totals, positions, values, valid)


def raise_at(highest: Array, positions: Array, words: Array, valid: Array) -> None:
    each(_raise_one, len(positions), highest, positions, words, valid)


@_kernel("u8[], i8[]")
def hash_integers(hashes: Array, values: Array) -> None:
    i = cuda.grid(1)
    if i < len(hashes):
        hashes[i] = rows.hash_integer(values[i])


@_kernel("u8[], i8[], u1[]")
def hash_strings(hashes: Array, offsets: Array, data: Array) -> None:
    i = cuda.grid(1)
    if i < len(hashes):
        hashes[i] = rows.hash_bytes(data, offsets[i], offsets[i + 1], 0)


@_kernel("i8[], i8[], u1[], i8")
def pack_strings(words: Array, offsets: Array, data: Array, seed: int) -> None:
    i = cuda.grid(1)
    if i < len(words):
        words[i] = rows.pack_string(data, offsets[i], offsets[i + 1], seed)


@_kernel("i8[], i8[], i8[]")
def string_lengths(lengths: Array, words: Array, offsets: Array) -> None:
    i = cuda.grid(1)
    if i < len(lengths):
        lengths[i] = rows.string_length(words[i], offsets, i)


@_kernel(f"{_KEYS}, i8[], u1[]")
def unpack_strings(words: Array, offsets: Array, data: Array, target_offsets: Array, target: Array) -> None:
    i = cuda.grid(1)
    if i < len(words):
        rows.unpack_string(words[i], offsets, data, i, target, target_offsets[i], target_offsets[i + 1])


@_kernel("i8[], u1[], i8[], u1[]")
def copy_strings(starts: Array, data: Array, target_offsets: Array, target: Array) -> None:
    i = cuda.grid(1)
    if i < len(starts):
        rows.copy_bytes(data, starts[i], target, target_offsets[i], target_offsets[i + 1])


@_kernel("i8[], i4[], i8")
def place(words: Array, slots: Array, seed: int) -> None:
    i = cuda.grid(1)
    if i < len(words):
        slot, tag = rows.home_slot(words[i], seed, slots), rows.tag_of(words[i], seed, slots)
        while cuda.atomic.cas(slots, slot, 0, int32(tag + i + 1)) != 0:
            slot = rows.next_slot(slot, slots)


@_kernel(f"i4[], i4[], i8, {_KEYS}, {_KEYS}, b1[], i8, i8, i8")
def _find(
    found: Array,
    slots: Array,
    seed: int,
    stored_words: Array,
    stored_offsets: Array,
    stored_data: Array,
    words: Array,
    offsets: Array,
    data: Array,
    valid: Array,
    first: int,
    unknown: int,
    missing: int,
) -> None:
    i = cuda.grid(1)
    if i >= len(found):
        return
    if len(valid) and not valid[i]:
        found[i] = missing
        return
    position = rows.find_position(slots, seed, stored_words, stored_offsets, stored_data, words[i], offsets, data, i)
    found[i] = unknown if position < 0 else first + position


@_kernel(f"u4[], b1[], i4[], i8, {_KEYS}, {_KEYS}, b1[]")
def _claim(
    slot_of_row: Array,
    is_new: Array,
    slots: Array,
    seed: int,
    stored_words: Array,
    stored_offsets: Array,
    stored_data: Array,
    words: Array,
    offsets: Array,
    data: Array,
    valid: Array,
) -> None:
    """Find each key's slot. A free one is claimed with minus the row's number, so rivals compare with that row."""
    i = cuda.grid(1)
    if i >= len(words) or (len(valid) and not valid[i]):
        return
    word = words[i]
    slot, tag = rows.home_slot(word, seed, slots), rows.tag_of(word, seed, slots)
    while True:
        held = int64(slots[slot])
        if held == 0:
            held = int64(cuda.atomic.cas(slots, slot, 0, int32(-1 - i)))
        if held == 0:
            is_new[i] = True
            break
        if held < 0:
            if words[-1 - held] == word and (
                not rows.is_long(word, offsets) or rows.same_bytes(offsets, data, i, offsets, data, -1 - held)
            ):
                break
        elif rows.has_tag(held, tag, slots):
            at = rows.position_in(held, slots)
            if stored_words[at] == word and (
                not rows.is_long(word, offsets) or rows.same_bytes(offsets, data, i, stored_offsets, stored_data, at)
            ):
                break
        slot = rows.next_slot(slot, slots)
    slot_of_row[i] = slot


@_kernel("i8[], u4[], i4[], i8, i8[], i8, i8[]")
def _settle(
    new_rows: Array, slot_of_row: Array, slots: Array, seed: int, stored_words: Array, size: int, words: Array
) -> None:
    i = cuda.grid(1)
    if i < len(new_rows):
        stored_words[size + i] = word = words[new_rows[i]]
        slots[slot_of_row[new_rows[i]]] = rows.tag_of(word, seed, slots) + size + i + 1


@_kernel("i4[], u4[], i4[], i8[], b1[], i8[]", _ROWS_PER_COUNTING_THREAD)
def _count(positions: Array, slot_of_row: Array, slots: Array, counts: Array, valid: Array, weights: Array) -> None:
    hot = cuda.shared.array(_HOT, int32)
    for j in range(cuda.threadIdx.x, _HOT, _BLOCK):
        hot[j] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), len(positions), cuda.gridsize(1)):
        if len(valid) and not valid[i]:
            positions[i] = -1
            continue
        position = rows.position_in(slots[slot_of_row[i]], slots)
        positions[i] = position
        if len(weights):
            cuda.atomic.add(counts, position, weights[i])
        elif position < _HOT:
            cuda.atomic.add(hot, position, 1)
        else:
            cuda.atomic.add(counts, position, 1)
    cuda.syncthreads()
    for j in range(cuda.threadIdx.x, _HOT, _BLOCK):
        if hot[j]:
            cuda.atomic.add(counts, j, hot[j])


def find(found: Array, table: Table, keys: Keys, valid: Array, first: int, unknown: int, missing: int) -> None:
    _find(found, table.slots, table.seed, *table.stored, *keys, valid, first, unknown, missing)


def insert(positions: Array, table: Table, counts: Array, keys: Keys, valid: Array, weights: Array) -> Array:
    """In three steps, because threads cannot agree on positions while they race for slots."""
    # NumPy hands these calls to CuPy, which this module then need not import to be simulated and compiled.
    slot_of_row, is_new = np.empty_like(positions, np.uint32), np.zeros_like(positions, bool)
    _claim(slot_of_row, is_new, table.slots, table.seed, *table.stored, *keys, valid)
    new_rows = np.flatnonzero(is_new)
    _settle(new_rows, slot_of_row, table.slots, table.seed, table.stored.words, table.size, keys.words)
    counts[table.size : table.size + len(new_rows)] = 0
    _count(positions, slot_of_row, table.slots, counts, valid, weights)
    return new_rows
