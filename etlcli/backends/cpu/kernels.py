"""The CPU's loops. They release the GIL, and compile once to a cache on disk."""

from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, njit, types, uint64
from numba.extending import intrinsic

from etlcli.backends import rows
from etlcli.backends.column import Array
from etlcli.backends.compiling import compiled
from etlcli.backends.kernels import Keys, Table

_AHEAD = 16
"""Rows between asking for a slot and using it: about one memory latency."""
_BLOCK = 1024
"""Rows whose slots stay in cache between the steps of a lookup."""


def _kernel(loop: Callable[..., Any]) -> Any:
    return compiled(rows.tied_to_this_file(loop))


@intrinsic
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(8).as_pointer())
        flag = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], function_type)
        builder.call(prefetch, [address, flag(0), flag(3), flag(1)])  # for reading, into every cache, as data

    return types.void(array, index), generate


def each(step: Callable[..., None], count: int, *arguments: Any) -> None:
    _loop_over(step, _loop)(count, arguments)


def each_looking_up(step: Callable[..., None], *arguments: Any) -> None:
    _loop_over(step, _loop_fetching_ahead)(arguments)


@cache
def _loop_over(step: Callable[..., None], loop: Callable[..., None]) -> Any:
    # The step must be inlined, or each row would pass it every array. It goes among the loop's globals, since Numba
    # would key its cache by a closure's contents, and a compiled function differs in each process.
    inlined = njit(forceinline=True, error_model="numpy", _nrt=False)(step)
    return _kernel(rows.named_for(step, FunctionType(loop.__code__, globals() | {"_step": inlined})))


_step: Any = None


def _loop(count: int, arguments: tuple[Any, ...]) -> None:
    for i in range(count):
        _step(i, *arguments)


def _loop_fetching_ahead(arguments: tuple[Any, ...]) -> None:
    table, positions, width = arguments[:3]
    for i in range(len(positions)):
        first = int64(positions[min(i + _AHEAD, len(positions) - 1)]) * width
        _prefetch(table, first)
        _prefetch(table, first + width - 1)
        _step(i, *arguments)


@_kernel
def add_at(totals: Array, positions: Array, values: Array, valid: Array) -> None:
    for i in range(len(positions)):
        value = values[i] if len(values) else 1
        totals[uint64(positions[i])] += value if not len(valid) or valid[i] else 0


@_kernel
def raise_at(highest: Array, positions: Array, words: Array, valid: Array) -> None:
    for i in range(len(positions)):
        at = uint64(positions[i])
        highest[at] = max(highest[at], words[i] if not len(valid) or valid[i] else -(2**63))


@_kernel
def fill(filled: Array, values: Array, valid: Array, filler: Array) -> None:
    """np.where branches on every row, and nulls are unpredictable."""
    otherwise = filler[0]
    for i in range(len(filled)):
        value = values[i]
        filled[i] = value if valid[i] else otherwise


@_kernel
def fill_runs(filled: Array, offsets: Array, firsts: Array, step: int) -> None:
    for run in range(len(firsts)):
        start = offsets[run]
        for j in range(offsets[run + 1] - start):
            filled[uint64(start + j)] = firsts[run] + step * j


@_kernel
def hash_integers(hashes: Array, values: Array) -> None:
    for i in range(len(hashes)):
        hashes[i] = rows.hash_integer(values[i])


@_kernel
def hash_strings(hashes: Array, offsets: Array, data: Array) -> None:
    for i in range(len(hashes)):
        hashes[i] = rows.hash_bytes(data, offsets[i], offsets[i + 1], 0)


@_kernel
def pack_strings(words: Array, offsets: Array, data: Array, seed: int) -> None:
    for i in range(len(words)):
        words[i] = rows.pack_string(data, offsets[i], offsets[i + 1], seed)


@_kernel
def string_lengths(lengths: Array, words: Array, offsets: Array) -> None:
    for i in range(len(lengths)):
        lengths[i] = rows.string_length(words[i], offsets, i)


@_kernel
def unpack_strings(words: Array, offsets: Array, data: Array, target_offsets: Array, target: Array) -> None:
    for i in range(len(words)):
        rows.unpack_string(words[i], offsets, data, i, target, target_offsets[i], target_offsets[i + 1])


@_kernel
def copy_strings(starts: Array, data: Array, target_offsets: Array, target: Array) -> None:
    for i in range(len(starts)):
        rows.copy_bytes(data, starts[i], target, target_offsets[i], target_offsets[i + 1])


@_kernel
def place(words: Array, slots: Array, seed: int) -> None:
    for i in range(len(words)):
        if i + _AHEAD < len(words):
            _prefetch(slots, rows.home_slot(words[i + _AHEAD], seed, slots))
        slot = rows.home_slot(words[i], seed, slots)
        while slots[slot] != 0:
            slot = rows.next_slot(slot, slots)
        slots[slot] = rows.tag_of(words[i], seed, slots) + i + 1


@_kernel
def _guess(
    positions: Array,
    misses: Array,
    slots: Array,
    seed: int,
    stored_words: Array,
    words: Array,
    valid: Array,
    long: bool,
) -> int:
    """Settle the rows that are missing (-1) or in their home slot, and list the others. Returns their number.

    Neither loop branches on the data, so the processor overlaps their cache misses and mispredicts nothing.
    """
    homes = positions.view(np.uint32)
    for i in range(len(words)):
        homes[i] = rows.home_slot(words[i], seed, slots)
        _prefetch(slots, uint64(homes[i]))
    for i in range(len(words)):
        positions[i] = rows.position_in(slots[homes[i]], slots)
        _prefetch(stored_words, int64(positions[i]))
    highest_exact_word = rows.FIRST_LONG_WORD - 1 if long else 2**63 - 1
    missed = uint64(0)
    for i in range(len(words)):
        position, present = positions[i], int64(valid[i]) if len(valid) else 1
        found = (
            (position >= 0) & (stored_words[uint64(max(position, 0))] == words[i]) & (words[i] <= highest_exact_word)
        )
        positions[i] = position | (present - 1)
        misses[missed] = i
        missed += uint64(present & (1 - found))
    return int64(missed)


@_kernel
def _fetch_long(
    positions: Array,
    misses: Array,
    slots: Array,
    seed: int,
    stored_words: Array,
    stored_offsets: Array,
    stored_data: Array,
    size: int,
    words: Array,
) -> None:
    """Asks for the bytes that these rows will be compared with, which are three cache misses away."""
    for i in misses:
        slot, tag = rows.home_slot(words[i], seed, slots), rows.tag_of(words[i], seed, slots)
        while slots[slot] != 0 and not rows.has_tag(slots[slot], tag, slots):
            slot = rows.next_slot(slot, slots)
        positions[i] = rows.position_in(slots[slot], slots)
        _prefetch(stored_words, int64(positions[i]))
        _prefetch(stored_offsets, int64(positions[i]))
    for i in misses:
        if 0 <= positions[i] < size:
            start, end = stored_offsets[positions[i]], stored_offsets[positions[i] + 1]
            for at in (start, (start + end) >> 1, end - 1):
                _prefetch(stored_data, at)


def find(found: Array, table: Table, keys: Keys, valid: Array, first: int, unknown: int, missing: int) -> None:
    misses = np.empty(_BLOCK, np.int32)
    _find(found, misses, table.slots, table.seed, *table.stored, *keys, valid, first, unknown, missing)


@_kernel
def _find(
    found: Array,
    misses: Array,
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
    for start in range(0, len(words), _BLOCK):
        end = start + _BLOCK
        block = found[start:end]
        missed = _guess(block, misses, slots, seed, stored_words, words[start:end], valid[start:end], len(offsets) > 0)
        if len(offsets) and len(stored_offsets):
            stored, size = (stored_words, stored_offsets, stored_data), len(stored_offsets) - 1
            _fetch_long(block, misses[:missed], slots, seed, *stored, size, words[start:end])
        for j in range(len(block)):
            block[j] = missing if block[j] < 0 else first + block[j]
        for j in range(missed):
            i = start + misses[j]
            position = rows.find_position(
                slots, seed, stored_words, stored_offsets, stored_data, words[i], offsets, data, i
            )
            found[i] = unknown if position < 0 else first + position


def described(tables: Sequence[Table], firsts: Sequence[int]) -> Array:
    """Their arrays' addresses and lengths, since passing a hundred arrays takes longer than a hundred lookups."""
    arrays = ([(x.ctypes.data, len(x)) for x in (table.slots, *table.stored)] for table in tables)
    return np.array([[*own, (x.seed, first)] for own, x, first in zip(arrays, tables, firsts, strict=True)], np.int64)


@intrinsic
def _array_at(typing_context: Any, address: Any, length: Any, like: Any) -> Any:
    """Numba's `carray` needs reference counting."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(like)(context, builder)
        size = context.get_constant(types.intp, like.dtype.bitwidth // 8)
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return like(address, length, like), generate


def find_in_each(
    found: Array, tables: Array, words: Array, offsets: Array, data: Array, valid: Array, unknown: int, missing: int
) -> None:
    """The keys are an equal run for each of the `described` tables. For strings, `words` is only room to work in."""
    _find_in_each(found, np.empty(_BLOCK, np.int32), tables, words, offsets, data, valid, unknown, missing)


@_kernel
def _find_in_each(
    found: Array,
    misses: Array,
    tables: Array,
    words: Array,
    offsets: Array,
    data: Array,
    valid: Array,
    unknown: int,
    missing: int,
) -> None:
    count = len(found) // len(tables)
    for number in range(len(tables)):
        table, start, end = tables[number], number * count, (number + 1) * count
        seed, own_words, own_offsets = table[4, 0], words[start:end], offsets[start : end + 1]
        if len(offsets):
            pack_strings(own_words, own_offsets, data, seed)
        _find(
            found[start:end],
            misses,
            _array_at(table[0, 0], table[0, 1], found),
            seed,
            _array_at(table[1, 0], table[1, 1], words),
            _array_at(table[2, 0], table[2, 1], words),
            _array_at(table[3, 0], table[3, 1], data),
            own_words,
            own_offsets,
            data,
            valid[start:end],
            table[4, 1],
            unknown,
            missing,
        )


def insert(positions: Array, table: Table, counts: Array, keys: Keys, valid: Array, weights: Array) -> Array:
    new_rows, misses = np.empty(len(positions), np.int32), np.empty(_BLOCK, np.int32)
    added = _insert(positions, new_rows, misses, table.slots, table.seed, *table.stored, table.size, *keys, valid)
    counts[table.size : table.size + added] = 0
    _count(counts, positions, weights)
    return new_rows[:added]


@_kernel
def _insert(
    positions: Array,
    new_rows: Array,
    misses: Array,
    slots: Array,
    seed: int,
    stored_words: Array,
    stored_offsets: Array,
    stored_data: Array,
    old_size: int,
    words: Array,
    offsets: Array,
    data: Array,
    valid: Array,
) -> int:
    """Returns the number of new keys."""
    size = old_size
    for start in range(0, len(words), _BLOCK):
        end = start + _BLOCK
        block = positions[start:end]
        missed = _guess(block, misses, slots, seed, stored_words, words[start:end], valid[start:end], len(offsets) > 0)
        if len(offsets) and len(stored_offsets):
            stored = (stored_words, stored_offsets, stored_data)
            _fetch_long(block, misses[:missed], slots, seed, *stored, old_size, words[start:end])
        for j in range(missed):
            i = start + misses[j]
            word = words[i]
            slot, tag = rows.home_slot(word, seed, slots), rows.tag_of(word, seed, slots)
            while True:
                position = rows.position_in(slots[slot], slots)
                if position < 0:
                    position = size
                    stored_words[position], new_rows[position - old_size] = word, i
                    size += 1
                    slots[slot] = tag + size
                    break
                if rows.has_tag(slots[slot], tag, slots) and stored_words[uint64(position)] == word:
                    if not rows.is_long(word, offsets):
                        break
                    # The bytes of a key that this batch brought are still only in the batch.
                    if position >= old_size:
                        if rows.same_bytes(offsets, data, i, offsets, data, int64(new_rows[position - old_size])):
                            break
                    elif rows.same_bytes(offsets, data, i, stored_offsets, stored_data, position):
                        break
                slot = rows.next_slot(slot, slots)
            positions[i] = position
    return size - old_size


@_kernel
def _count(counts: Array, positions: Array, weights: Array) -> None:
    for i in range(len(positions)):
        position = int64(positions[i])
        if i + 4 * _AHEAD < len(positions):
            _prefetch(counts, int64(positions[i + 4 * _AHEAD]))
        # A missing row adds 0 to the first count, which is cheaper than a branch.
        counts[uint64(position & ~(position >> 63))] += (weights[i] if len(weights) else 1) & ~(position >> 63)


@_kernel
def gather(taken: Array, values: Array, positions: Array) -> None:
    for i in range(len(taken)):
        taken[i] = values[positions[i]]


@_kernel
def keep_valid(kept: Array, values: Array, valid: Array) -> int:
    """Returns their number. NumPy would branch on every row."""
    count = uint64(0)
    for i in range(len(values)):
        kept[count] = values[i]
        count += uint64(valid[i])
    return int64(count)
