"""Numbers as they are spelt. Arrow's cast is slower, and takes 007, -0 and 0x1F, which as ids are not 7, 0, 31."""

import numpy as np
import pyarrow as pa
from numba import uint64

from etlcli.backends.arrow import from_arrow, from_numpy
from etlcli.backends.column import Array, Strings
from etlcli.backends.compiling import compiled

_DIGITS = np.full(256, 16, np.uint8)
_DIGITS[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LARGEST = np.frombuffer(str(2**64 - 1).encode(), np.uint8)
_NEGATIVE, _ABOVE_INT64, _OTHER = 1, 2, 4


def plain_integers(text: pa.Array) -> pa.Array | None:
    """As int64, or uint64 if they need it. None unless each is spelt as it would be printed."""
    found = _read_decimal(values := np.empty(len(text), np.uint64), *_parts(text))
    return None if found > _ABOVE_INT64 else _like(text, values, pa.uint64() if found == _ABOVE_INT64 else pa.int64())


def hex_integers(text: pa.Array) -> pa.Array | None:
    return (
        _like(text, values, pa.uint64()) if _read_hex(values := np.empty(len(text), np.uint64), *_parts(text)) else None
    )


def without_point(text: pa.Array) -> pa.Array | None:
    """The values that have no decimal point. None if any has a leading zero, as 007 and -01.5 have, and 0.5 has not."""
    chosen = np.empty(len(text), bool)
    return text.filter(from_numpy(chosen)) if _find_pointless(chosen, *_parts(text)) else None


def _parts(text: pa.Array) -> tuple[Array, Array, Array]:
    column = from_arrow(text)
    assert isinstance(column.values, Strings)
    data = column.values.data.view()
    data.flags.writeable = False  # so that one compiled form serves
    return column.values.offsets, data, np.ones(len(text), bool) if column.valid is None else column.valid


def _like(text: pa.Array, values: Array, dtype: pa.DataType) -> pa.Array:
    valid = text.is_valid().buffers()[1] if text.offset else text.buffers()[0]
    return pa.Array.from_buffers(dtype, len(text), [valid, pa.py_buffer(values)])


@compiled
def _read_decimal(values: Array, offsets: Array, data: Array, valid: Array) -> int:
    """Returns the kinds that it found."""
    found = 0
    for i in range(len(values)):
        at, end, size, highest = offsets[i], offsets[i + 1], uint64(0), uint64(0)
        if not valid[i]:
            values[i] = 0
            continue
        negative = end - at > 1 and data[uint64(at)] == 45
        at += negative
        if not 0 < end - at <= len(_LARGEST) or (data[uint64(at)] == 48 and end - at + negative > 1):
            return _OTHER
        for j in range(at, end):
            digit = uint64(data[uint64(j)]) - uint64(48)
            size, highest = size * uint64(10) + digit, max(highest, digit)
        if highest > uint64(9) or (negative and size > uint64(1 << 63)):
            return _OTHER
        for j in range(len(_LARGEST) if end - at == len(_LARGEST) else 0):
            if data[uint64(at + j)] != _LARGEST[j]:
                if data[uint64(at + j)] > _LARGEST[j]:
                    return _OTHER
                break
        found |= _NEGATIVE if negative else _ABOVE_INT64 * (size >= uint64(1 << 63))
        values[i] = uint64(0) - size if negative else size
    return found


@compiled
def _find_pointless(chosen: Array, offsets: Array, data: Array, valid: Array) -> bool:
    for i in range(len(chosen)):
        at, end, points = offsets[i], offsets[i + 1] if valid[i] else offsets[i], 0
        at += at < end and (data[uint64(at)] == 45 or data[uint64(at)] == 43)  # - or +
        if at + 1 < end and data[uint64(at)] == 48 and 48 <= data[uint64(at + 1)] <= 57:
            return False
        for j in range(at, end):
            points += data[uint64(j)] == 46
        chosen[i] = valid[i] and not points
    return True


@compiled
def _read_hex(values: Array, offsets: Array, data: Array, valid: Array) -> bool:
    for i in range(len(values)):
        at, end, value, seen = offsets[i], offsets[i + 1], uint64(0), uint64(0)
        if end - at > 2 and data[uint64(at + 1)] | 32 == 120 and data[uint64(at)] == 48:  # 0x
            at += 2
        for j in range(at, end):
            digit = uint64(_DIGITS[data[uint64(j)]])
            value, seen = (value << uint64(4)) | digit, seen | digit
        if valid[i] and (seen > uint64(15) or not 0 < end - at <= 16):
            return False
        values[i] = value
    return True
