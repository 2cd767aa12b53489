"""Several keys as one: bytes that are equal where all members are, and that sort as the members do.

Each member is written in turn. Missing is 0x00. Text is 0x01, its bytes with 0xFF after each 0x00, and 0x00. An integer
of n bytes is 0x14 + n and those bytes, highest first; a negative one is 0x14 - n and the complement of its size.
A float is the integer that `keys.to_keys` makes of it.
"""

from functools import reduce
from operator import or_

import numpy as np
import pyarrow as pa
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli import dtypes
from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.expr.analysis import keeps_values, takes_codes


@keeps_values
@takes_codes
def packed(backend: Backend, *members: Column) -> Column:
    """Missing where every member is."""
    xp, count = backend.xp, len(members[0].values)

    def write(ends: Array, target: Array) -> None:
        for member in members:
            values, valid = member.values, columns.for_kernel(backend, member.valid)
            if isinstance(values, Strings):
                backend.kernels.each(_text, count, ends, target, values.offsets, values.data, valid)
            else:
                unsigned = member.array.dtype == np.uint64
                words = member.array.view(np.int64) if unsigned else keys.to_keys(backend, values, 0).words
                backend.kernels.each(_integer, count, ends, target, words, int(unsigned), valid)

    write(lengths := xp.zeros(count, np.int64), xp.empty(0, np.uint8))
    result = keys.allocate_strings(backend, lengths)
    write(result.offsets[:-1].copy(), result.data)
    masks = [member.valid for member in members if member.valid is not None]
    return Column(result, reduce(or_, masks) if len(masks) == len(members) else None)


def member(backend: Backend, x: Column, number: int, dtype: pa.DataType) -> Column:
    """The inverse of `packed`, for one member."""
    xp, strings, count = backend.xp, x.values, len(x.values)
    assert isinstance(strings, Strings)
    starts, valid = strings.offsets[:-1].copy(), columns.spelt_out(backend, x.valid, count).copy()
    backend.kernels.each(_seek, count, starts, valid, strings.offsets, strings.data, number)
    if dtypes.is_text(dtype):
        backend.kernels.each(
            _read_text,
            count,
            lengths := xp.zeros(count, np.int64),
            xp.empty(0, np.uint8),
            starts,
            valid,
            strings.offsets,
            strings.data,
        )
        text = keys.allocate_strings(backend, lengths)
        backend.kernels.each(
            _read_text, count, text.offsets[:-1].copy(), text.data, starts, valid, strings.offsets, strings.data
        )
        return Column(text, valid)
    backend.kernels.each(_read_integer, count, words := xp.zeros(count, np.int64), starts, valid, strings.data)
    if dtype == pa.uint64():
        return Column(words.view(np.uint64), valid)
    return Column(keys.from_keys(backend, keys.to_keys(backend, words, 0), dtypes.storage(dtype)), valid)


@register_jitable
def _text_end(data: Array, at: int, end: int) -> int:
    while data[uint64(at)] != 0 or (at + 1 < end and data[uint64(at + 1)] == 0xFF):
        at += 1
    return at


@register_jitable
def _seek(i: int, starts: Array, valid: Array, offsets: Array, data: Array, number: int) -> None:
    if valid[i]:
        at = starts[i]
        for _ in range(number):
            tag = int64(data[uint64(at)])
            at = 1 + (at if tag == 0 else _text_end(data, at + 1, offsets[i + 1]) if tag == 1 else at + abs(tag - 0x14))
        starts[i], valid[i] = at, data[uint64(at)] != 0


@register_jitable
def _read_text(i: int, ends: Array, target: Array, starts: Array, valid: Array, offsets: Array, data: Array) -> None:
    if valid[i]:
        for j in range(starts[i] + 1, _text_end(data, starts[i] + 1, offsets[i + 1])):
            if data[uint64(j - 1)] != 0:
                ends[i] = _put(target, ends[i], int64(data[uint64(j)]))


@register_jitable
def _read_integer(i: int, words: Array, starts: Array, valid: Array, data: Array) -> None:
    if valid[i]:
        length, size = int64(data[uint64(starts[i])]) - 0x14, uint64(0)
        for j in range(abs(length)):
            size = (size << uint64(8)) | uint64(data[uint64(starts[i] + 1 + j)]) ^ uint64(255 if length < 0 else 0)
        words[i] = int64(uint64(0) - size if length < 0 else size)


@register_jitable
def _put(target: Array, at: int, byte: int) -> int:
    """With no target, the steps only measure."""
    if len(target):
        target[uint64(at)] = byte
    return at + 1


@register_jitable
def _text(i: int, ends: Array, target: Array, offsets: Array, data: Array, valid: Array) -> None:
    at = ends[i]
    if not len(valid) or valid[i]:
        at = _put(target, at, 1)
        for j in range(offsets[i], offsets[i + 1]):
            at = _put(target, at, int64(data[uint64(j)]))
            if data[uint64(j)] == 0:
                at = _put(target, at, 0xFF)
    ends[i] = _put(target, at, 0)


@register_jitable
def _integer(i: int, ends: Array, target: Array, words: Array, unsigned: int, valid: Array) -> None:
    if len(valid) and not valid[i]:
        ends[i] = _put(target, ends[i], 0)
        return
    negative = words[i] < 0 and not unsigned
    size, length = uint64(0) - uint64(words[i]) if negative else uint64(words[i]), 0
    for shift in range(0, 64, 8):
        length += (size >> uint64(shift)) != uint64(0)
    at, body = _put(target, ends[i], 0x14 - length if negative else 0x14 + length), ~size if negative else size
    for j in range(length):
        at = _put(target, at, int64((body >> uint64(8 * (length - 1 - j))) & uint64(255)))
    ends[i] = at
