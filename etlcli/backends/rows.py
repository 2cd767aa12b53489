"""Hashing and probing for one row, compiled into both the CPU's loops and the GPU's kernels.

Every key is a signed 64-bit *word*. A string of up to 8 bytes is packed into its word, first byte highest, so that
words sort as the strings do. Any other string is *long*: its word is a hash under a prefix that no packed string
has, and equal words are confirmed by comparing bytes.

The table is open-addressed. A slot holds 0 when free, or a key's position plus one. Positions are below half the
number of slots, and the bits that this leaves spare hold more of the key's hash, a *tag*, so that probing past another
key seldom has to fetch it.
"""

import zlib
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends.column import Array

_SOURCE_CHECKSUM = zlib.crc32(Path(__file__).read_bytes())

SIGN = uint64(1 << 63)
FIRST_LONG_WORD = 0x7F << 56  # a first byte of 0xFF, which UTF-8 never has

_P1 = uint64(0x9E3779B185EBCA87)
_P2 = uint64(0xC2B2AE3D27D4EB4F)
_P3 = uint64(0x165667B19E3779F9)
_P4 = uint64(0x85EBCA77C2B2AE63)
_P5 = uint64(0x27D4EB2F165667C5)


def tied_to_this_file(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's cache watches only a kernel's own file, so put this file's checksum in the name it caches under."""
    kernel.__qualname__ += f"_{_SOURCE_CHECKSUM:x}"
    return kernel


def named_for(step: Callable[..., Any], loop: Callable[..., Any]) -> Callable[..., Any]:
    """The same for a loop over `step`, which is in a file of its own."""
    loop.__qualname__ = f"{step.__name__}_{zlib.crc32(Path(step.__code__.co_filename).read_bytes()):x}"
    return loop


@register_jitable
def _rotate(x: int, bits: int) -> int:
    return (x << uint64(bits)) | (x >> uint64(64 - bits))


@register_jitable
def _little_endian(data: Array, at: int, count: int) -> int:
    # Unsigned indices skip Numba's wraparound test, which lets the compiler make this one load.
    value = uint64(0)
    for i in range(count):
        value |= uint64(data[uint64(at) + uint64(i)]) << uint64(8 * i)
    return value


@register_jitable
def _big_endian(data: Array, at: int, count: int) -> int:
    value = uint64(0)
    for i in range(count):
        value |= uint64(data[uint64(at) + uint64(i)]) << uint64(56 - 8 * i)
    return value


@register_jitable
def _round(state: int, lane: int, factor: int) -> int:
    return _rotate(state + lane * factor, 31) * _P1


@register_jitable
def _merge(state: int, lane: int) -> int:
    return (state ^ _round(uint64(0), lane, _P2)) * _P1 + _P4


@register_jitable
def _absorb(state: int, lane: int, factor: int) -> int:
    return _rotate(state ^ _round(uint64(0), lane, factor), 27) * _P1 + _P4


@register_jitable
def _avalanche(state: int) -> int:
    state = (state ^ (state >> uint64(33))) * _P2
    state = (state ^ (state >> uint64(29))) * _P3
    return state ^ (state >> uint64(32))


@register_jitable
def hash_integer(value: int) -> int:
    """XXH64, seed 0, of the 8 little-endian bytes."""
    return _avalanche(_absorb(_P5 + uint64(8), uint64(value), _P2))


def hash_words(words: list[Any]) -> Any:
    """XXH64, seed 0, of their little-endian bytes. They can be anything with uint64's operators, such as a trace."""
    state, whole = _P5, len(words) // 4 * 4
    if whole:
        lanes = [uint64(x % 2**64) for x in (int(_P1) + int(_P2), int(_P2), 0, -int(_P1))]
        for i, word in enumerate(words[:whole]):
            lanes[i % 4] = _round(lanes[i % 4], word, _P2)
        a, b, c, d = lanes
        state = reduce(_merge, lanes, _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18))
    return _avalanche(reduce(partial(_absorb, factor=_P2), words[whole:], state + uint64(8 * len(words))))


@register_jitable
def hash_bytes(data: Array, at: int, end: int, seed: int) -> int:
    """Of `data[at:end]`, and with seed 0 XXH64. Any other changes a factor too, or some keys would always collide."""
    length, factor = end - at, _P2 ^ (uint64(seed) << uint64(1))
    state = uint64(seed) + _P5
    if length >= 32:
        a, b, c, d = uint64(seed) + _P1 + _P2, uint64(seed) + _P2, uint64(seed), uint64(seed) - _P1
        while at + 32 <= end:
            a = _round(a, _little_endian(data, at, 8), factor)
            b = _round(b, _little_endian(data, at + 8, 8), factor)
            c = _round(c, _little_endian(data, at + 16, 8), factor)
            d = _round(d, _little_endian(data, at + 24, 8), factor)
            at += 32
        state = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
        state = _merge(_merge(_merge(_merge(state, a), b), c), d)
    state += uint64(length)
    while at + 8 <= end:
        state = _absorb(state, _little_endian(data, at, 8), factor)
        at += 8
    if at + 4 <= end:
        state = _rotate(state ^ (_little_endian(data, at, 4) * _P1), 23) * _P2 + _P3
        at += 4
    while at < end:
        state = _rotate(state ^ (uint64(data[at]) * _P5), 11) * _P1
        at += 1
    return _avalanche(state)


@register_jitable
def pack_string(data: Array, at: int, end: int, seed: int) -> int:
    length = end - at
    if length <= 8:
        packed = _big_endian(data, at, 8) if length == 8 else _big_endian(data, at, length)
        word = int64(packed ^ SIGN)
        # A trailing zero byte would read as padding.
        if word < FIRST_LONG_WORD and (length == 0 or data[uint64(end - 1)] != 0):
            return word
    return FIRST_LONG_WORD | int64(hash_bytes(data, at, end, seed) >> uint64(8))


@register_jitable
def word_at(i: int, words: Array, rows: Array, offsets: Array, data: Array, start: int) -> None:
    """A string's 7 bytes from `start` on, the first highest, and below them how many it has left, up to 8."""
    at = offsets[rows[i]] + start
    left = max(min(offsets[rows[i] + 1] - at, 8), 0)
    leading = _big_endian(data, at, 8) if left == 8 else _big_endian(data, at, left)
    words[i] = (leading >> uint64(8) << uint64(4)) | uint64(left)


@register_jitable
def string_length(word: int, offsets: Array, i: int) -> int:
    if word >= FIRST_LONG_WORD:
        return offsets[i + 1] - offsets[i]
    packed, length = uint64(word) ^ SIGN, 0
    while packed != uint64(0):
        packed <<= uint64(8)
        length += 1
    return length


@register_jitable
def copy_bytes(source: Array, start: int, target: Array, at: int, end: int) -> None:
    for i in range(end - at):
        target[uint64(at + i)] = source[uint64(start + i)]


@register_jitable
def unpack_string(word: int, offsets: Array, data: Array, i: int, target: Array, at: int, end: int) -> None:
    if word >= FIRST_LONG_WORD:
        copy_bytes(data, offsets[i], target, at, end)
    else:
        for j in range(end - at):
            target[uint64(at + j)] = ((uint64(word) ^ SIGN) >> uint64(56 - 8 * j)) & uint64(255)


@register_jitable
def is_long(word: int, offsets: Array) -> bool:
    return len(offsets) > 0 and word >= FIRST_LONG_WORD


@register_jitable
def same_bytes(offsets: Array, data: Array, i: int, other_offsets: Array, other_data: Array, j: int) -> bool:
    at, other_at, length = offsets[i], other_offsets[j], offsets[i + 1] - offsets[i]
    if length != other_offsets[j + 1] - other_at:
        return False
    difference = uint64(0)
    whole = length & ~7
    for k in range(0, whole, 8):
        difference |= _little_endian(data, at + k, 8) ^ _little_endian(other_data, other_at + k, 8)
    for k in range(whole, length):
        difference |= uint64(data[uint64(at + k)] ^ other_data[uint64(other_at + k)])
    return difference == uint64(0)


@register_jitable
def _mixed(word: int, seed: int) -> int:
    """The seed is random, so keys cannot be chosen to collide."""
    mixed = uint64(word ^ seed) * _P1
    return (mixed ^ (mixed >> uint64(32))) * _P2


@register_jitable
def home_slot(word: int, seed: int, slots: Array) -> int:
    """Where probing starts."""
    return (_mixed(word, seed) >> uint64(32)) & uint64(len(slots) - 1)


@register_jitable
def tag_of(word: int, seed: int, slots: Array) -> int:
    return int64((_mixed(word, seed) >> uint64(1)) & uint64(0x7FFFFFFF)) & -len(slots)


@register_jitable
def position_in(held: int, slots: Array) -> int:
    """-1 for a free slot."""
    return (int64(held) & (len(slots) - 1)) - 1


@register_jitable
def has_tag(held: int, tag: int, slots: Array) -> bool:
    return int64(held) & -len(slots) == tag


@register_jitable
def next_slot(slot: int, slots: Array) -> int:
    return (slot + uint64(1)) & uint64(len(slots) - 1)


@register_jitable
def find_position(
    slots: Array,
    seed: int,
    stored_words: Array,
    stored_offsets: Array,
    stored_data: Array,
    word: int,
    offsets: Array,
    data: Array,
    i: int,
) -> int:
    """The position of key i, or -1."""
    slot, tag = home_slot(word, seed, slots), tag_of(word, seed, slots)
    while slots[slot] != 0:
        position = position_in(slots[slot], slots)
        if (
            has_tag(slots[slot], tag, slots)
            and stored_words[uint64(position)] == word
            and (not is_long(word, offsets) or same_bytes(offsets, data, i, stored_offsets, stored_data, position))
        ):
            return position
        slot = next_slot(slot, slots)
    return -1
