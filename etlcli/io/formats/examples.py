"""Encodes columns as framed tf.train.Example records, a column at a time.

    record   length: 8 bytes, its checksum: 4, Example, its checksum: 4
    Example  1: {1: entry, 1: entry, ...}
    entry    1: name, 2: {kind: list}
    list     1: bytes, 1: bytes, ...  or  1: packed numbers

Every field is a tag, a varint length and that many bytes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numba import int64, uint32, uint64
from numba.extending import register_jitable

from etlcli.backends import columns, load_backend
from etlcli.backends.column import Array, Column, Strings

_BYTES, _FLOATS, _INTEGERS = 0x0A, 0x12, 0x1A
"""The tags of a Feature's three kinds of list."""
_FIRST_FIELD, _SECOND_FIELD = 0x0A, 0x12
_LONGEST_PLAIN_NAME = 100
"""Up to here every length in a number's entry takes one byte."""
_BYTES_AT_ONCE = 2 << 20
"""Each column passes over the records, so they should stay in cache."""


def _crc32c_tables() -> Array:
    """For 16 bytes at a time."""
    tables = np.empty((16, 256), np.uint32)
    remainders = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            remainders = (remainders >> 1) ^ (remainders & 1) * np.uint32(0x82F63B78)
        table[:] = remainders
    return tables


_CRC = _crc32c_tables()


def records(names: Sequence[str], block: Sequence[Column], rows: int) -> Iterator[Array]:
    """The bytes of the rows' records, in pieces. The columns are int64, float32 or text, with nothing missing."""
    each = load_backend("cpu").kernels.each
    features = [_writer(name.encode(), column) for name, column in zip(names, block, strict=True)]
    step = max(_BYTES_AT_ONCE * rows // max(columns.size_of(block), 1), 1)
    for first in range(0, rows, step):
        sizes = np.zeros(count := min(step, rows - first), np.int64)
        for measure, _, arguments in features:
            each(measure, count, sizes, first, *arguments)
        lengths = np.empty(count, np.int64)
        each(_measure_record, count, lengths, sizes)
        ends = np.cumsum(lengths)
        out, cursors = np.empty(ends[-1] + 8, np.uint8), ends - 4 - sizes
        for _, write, arguments in features:
            each(write, count, out, cursors, first, *arguments)
        each(_frame, count, out, ends, sizes)
        yield out[:-8]


def _writer(name: bytes, column: Column) -> tuple[Callable[..., None], Callable[..., None], tuple[Any, ...]]:
    """The steps that measure and write the column, and their arguments."""
    if column.is_text or column.lists is not None or len(name) > _LONGEST_PLAIN_NAME:
        return _measure, _write, _arguments(name, column)
    is_float = column.array.dtype == np.float32

    def head(size: int) -> bytes:
        outer = bytes([_FIRST_FIELD, len(name) + size + 8, _FIRST_FIELD, len(name)])
        return (
            outer
            + name
            + bytes([_SECOND_FIELD, size + 4, _FLOATS if is_float else _INTEGERS, size + 2, _FIRST_FIELD, size])
        )

    padding = bytes(-len(head(0)) % 8)
    heads = np.frombuffer(b"".join(head(size) + padding for size in range(11)), np.uint64).reshape(11, -1)
    words = (column.array.view(np.int32) if is_float else column.array).astype(np.int64)
    return _measure_plain, _write_plain, (heads, len(head(0)), is_float, words)


def _arguments(name: bytes, column: Column) -> tuple[Array, int, Array, Array, Array]:
    """The name, the kind, the lists' offsets if any, the integers or the strings' offsets, and the bytes if any."""
    values = column.values
    if isinstance(values, Strings):
        kind, numbers, data = _BYTES, values.offsets, values.data
    elif column.array.dtype == np.float32:
        kind, numbers, data = _FLOATS, np.empty(0, np.int64), column.array.view(np.uint8)
    else:
        kind, numbers, data = _INTEGERS, values, np.empty(0, np.uint8)
    offsets = np.empty(0, np.int32) if column.lists is None else column.lists.offsets
    arrays = [array.view() for array in (np.frombuffer(name, np.uint8), offsets, numbers, data)]
    for array in arrays:
        array.flags.writeable = False  # Numba would compile for each mix of the two.
    return arrays[0], kind, arrays[1], arrays[2], arrays[3]


@register_jitable
def _varint_size(value: int) -> int:
    bits = uint64(value)
    if bits < uint64(1 << 28):  # Ids differ in size from row to row, and a loop would mispredict.
        return 1 + int64(bits >= uint64(1 << 7)) + int64(bits >= uint64(1 << 14)) + int64(bits >= uint64(1 << 21))
    size, bits = 4, bits >> uint64(28)
    while bits:
        size, bits = size + 1, bits >> uint64(7)
    return size


@register_jitable
def _field_size(length: int) -> int:
    return 2 + length if length < 128 else 1 + _varint_size(length) + length


@register_jitable
def _put_varint(out: Array, at: int, value: int) -> int:
    bits = uint64(value)
    while bits >= uint64(128):
        out[uint64(at)] = bits | uint64(128)
        at, bits = at + 1, bits >> uint64(7)
    out[uint64(at)] = bits
    return at + 1


@register_jitable
def _put_head(out: Array, at: int, tag: int, length: int) -> int:
    out[uint64(at)] = tag
    return _put_varint(out, at + 1, length)


@register_jitable
def _put_bytes(out: Array, at: int, data: Array, start: int, end: int) -> int:
    for j in range(end - start):
        out[uint64(at + j)] = data[uint64(start + j)]
    return at + end - start


@register_jitable(inline="always")
def _shape(row: int, name: Array, kind: int, offsets: Array, numbers: Array) -> tuple[int, int, int, int, int]:
    """The row's first and last element, and the sizes of its values, its list and its entry."""
    start, end = (int64(offsets[row]), int64(offsets[row + 1])) if len(offsets) else (row, row + 1)
    values = 4 * (end - start) if kind == _FLOATS else 0
    for j in range(start, start if kind == _FLOATS else end):
        values += _field_size(numbers[j + 1] - numbers[j]) if kind == _BYTES else _varint_size(numbers[uint64(j)])
    listed = values if kind == _BYTES or start == end else _field_size(values)
    return start, end, values, listed, _field_size(len(name)) + _field_size(_field_size(listed))


@register_jitable
def _measure(
    i: int, sizes: Array, first: int, name: Array, kind: int, offsets: Array, numbers: Array, data: Array
) -> None:
    sizes[i] += _field_size(_shape(first + i, name, kind, offsets, numbers)[4])


@register_jitable
def _measure_record(i: int, lengths: Array, sizes: Array) -> None:
    lengths[i] = 16 + _field_size(sizes[i])


@register_jitable
def _write(
    i: int, out: Array, cursors: Array, first: int, name: Array, kind: int, offsets: Array, numbers: Array, data: Array
) -> None:
    start, end, values, listed, entry = _shape(first + i, name, kind, offsets, numbers)
    at = _put_head(out, cursors[i], _FIRST_FIELD, entry)
    at = _put_bytes(out, _put_head(out, at, _FIRST_FIELD, len(name)), name, 0, len(name))
    at = _put_head(out, _put_head(out, at, _SECOND_FIELD, _field_size(listed)), kind, listed)
    if kind == _BYTES:
        for j in range(start, end):
            at = _put_head(out, at, _FIRST_FIELD, numbers[j + 1] - numbers[j])
            at = _put_bytes(out, at, data, numbers[j], numbers[j + 1])
    elif start < end:
        at = _put_head(out, at, _FIRST_FIELD, values)
        if kind == _FLOATS:
            at = _put_bytes(out, at, data, 4 * start, 4 * end)
        else:
            for j in range(start, end):
                at = _put_varint(out, at, numbers[uint64(j)])
    cursors[i] = at


@register_jitable
def _measure_plain(i: int, sizes: Array, first: int, heads: Array, head: int, is_float: bool, words: Array) -> None:
    sizes[i] += head + (4 if is_float else _varint_size(words[uint64(first + i)]))


@register_jitable
def _write_plain(
    i: int, out: Array, cursors: Array, first: int, heads: Array, head: int, is_float: bool, words: Array
) -> None:
    """`_write` for a plain number, in whole words. What they cover past its end is yet to be written."""
    at, bits = cursors[i], uint64(words[uint64(first + i)])
    size = 4 if is_float else _varint_size(bits)
    for j in range(heads.shape[1]):
        _put_word(out, at + 8 * j, heads[uint64(size), j])
    if is_float:
        _put_word(out, at + head, bits)
    elif size <= 4:
        spread = uint64(0x808080) >> uint64(32 - 8 * size)
        for j in range(4):
            spread |= (bits >> uint64(7 * j) & uint64(127)) << uint64(8 * j)
        _put_word(out, at + head, spread)
    else:
        _put_varint(out, at + head, bits)
    cursors[i] = at + head + size


@register_jitable
def _put_word(out: Array, at: int, word: int) -> None:
    for j in range(8):
        out[uint64(at) + uint64(j)] = word >> uint64(8 * j)


@register_jitable
def _word_at(data: Array, at: int) -> int:
    word = uint64(0)
    for j in range(8):
        word |= uint64(data[at + uint64(j)]) << uint64(8 * j)
    return word


@register_jitable
def _put_checksum(out: Array, start: int, end: int) -> None:
    """After those bytes: their CRC-32C, masked as TFRecord has it."""
    crc, at = uint64(0xFFFFFFFF), uint64(start)
    for _ in range((end - start) >> 4):
        low, high = _word_at(out, at) ^ crc, _word_at(out, at + uint64(8))
        crc, at = uint64(0), at + uint64(16)
        for j in range(8):
            crc ^= uint64(_CRC[7 - j, (high >> uint64(8 * j)) & uint64(255)])
        for j in range(8):
            crc ^= uint64(_CRC[15 - j, (low >> uint64(8 * j)) & uint64(255)])
    for j in range((end - start) & 15):
        crc = uint64(_CRC[0, (crc ^ uint64(out[at + uint64(j)])) & uint64(255)]) ^ (crc >> uint64(8))
    crc ^= uint64(0xFFFFFFFF)
    masked = uint32(((crc >> uint64(15)) | (crc << uint64(17))) + uint64(0xA282EAD8))
    for j in range(4):
        out[end + j] = masked >> uint32(8 * j)


@register_jitable
def _frame(i: int, out: Array, ends: Array, sizes: Array) -> None:
    length, end = _field_size(sizes[i]), ends[i] - 4
    start = end - length - 12
    for j in range(8):
        out[start + j] = length >> (8 * j)
    _put_checksum(out, start, start + 8)
    _put_head(out, start + 12, _FIRST_FIELD, sizes[i])
    _put_checksum(out, start + 12, end)
