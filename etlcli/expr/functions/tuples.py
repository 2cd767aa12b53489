"""Several keys as one: bytes that are equal where all members are, and that sort as the members do.

Each member is written in turn. Missing is 0x00. Text is 0x01, its bytes with 0xFF after each 0x00, and 0x00. An integer
of n bytes is 0x14 + n and those bytes, highest first; a negative one is 0x14 - n and the complement of its size.
A float is the integer that `keys.to_keys` makes of it.
"""

from functools import reduce
from operator import or_

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends import columns, keys
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Strings
from etlcli.expr.analysis import keeps_values


@keeps_values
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
