"""Functions of UTF-8 text. Positions count characters. A second text may be a column or a constant."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends import columns, keys, rows
from etlcli.backends.base import Backend
from etlcli.backends.column import Array, Column, Lists, Strings
from etlcli.errors import EtlError
from etlcli.expr.analysis import takes_codes
from etlcli.expr.functions.lists import python_slice

Text = Column | str


def _bytes(backend: Backend, x: Text) -> tuple[Array, Array, int]:
    """Offsets, data, and how far to move among them for each row."""
    values = columns.text(backend, x) if isinstance(x, str) else x.values
    assert isinstance(values, Strings)
    return values.offsets, values.data, int(not isinstance(x, str))


def _valid(*arguments: object) -> Array | None:
    return columns.all_of(*(x.valid for x in arguments if isinstance(x, Column)))


def _of_pairs(backend: Backend, step: Any, dtype: type, a: Column, b: Text, *options: int) -> Column:
    results = backend.xp.empty(len(a.values), dtype)
    backend.kernels.each(step, len(results), results, *_bytes(backend, a)[:2], *_bytes(backend, b), *options)
    return Column(results, _valid(a, b))


@register_jitable
def _holds(data: Array, at: int, other: Array, start: int, length: int) -> bool:
    for j in range(length):  # noqa: SIM110
        if data[uint64(at + j)] != other[uint64(start + j)]:
            return False
    return True


@register_jitable
def _characters(data: Array, start: int, end: int) -> int:
    count = 0
    for j in range(start, end):
        count += (data[uint64(j)] & 0xC0) != 0x80
    return count


@takes_codes
def compare(backend: Backend, a: Column, b: Text) -> Column:
    """-1, 0 or 1, by bytes."""
    return _of_pairs(backend, _compare, np.int8, a, b)


@register_jitable
def _compare(i: int, signs: Array, offsets: Array, data: Array, b_offsets: Array, b_data: Array, step: int) -> None:
    at, b_at = offsets[i], b_offsets[i * step]
    length, b_length = offsets[i + 1] - at, b_offsets[i * step + 1] - b_at
    difference = length - b_length
    for j in range(min(length, b_length)):
        if data[uint64(at + j)] != b_data[uint64(b_at + j)]:
            difference = int64(data[uint64(at + j)]) - int64(b_data[uint64(b_at + j)])
            break
    signs[i] = int64(difference > 0) - int64(difference < 0)


@takes_codes
def position(backend: Backend, a: Column, b: Text) -> Column:
    """Of the first b in a, from 1; 0 if there is none."""
    return _of_pairs(backend, _position, np.int64, a, b)


@register_jitable
def _position(i: int, found: Array, offsets: Array, data: Array, b_offsets: Array, b_data: Array, step: int) -> None:
    start, length = b_offsets[i * step], b_offsets[i * step + 1] - b_offsets[i * step]
    found[i] = 0
    for at in range(offsets[i], offsets[i + 1] - length + 1):
        if _holds(data, at, b_data, start, length):
            found[i] = _characters(data, offsets[i], at) + 1
            return


@takes_codes
def has_affix(backend: Backend, a: Column, b: Text, at_end: bool) -> Column:
    return _of_pairs(backend, _has_affix, bool, a, b, int(at_end))


@register_jitable
def _has_affix(
    i: int, found: Array, offsets: Array, data: Array, b_offsets: Array, b_data: Array, step: int, at_end: int
) -> None:
    start, length = b_offsets[i * step], b_offsets[i * step + 1] - b_offsets[i * step]
    spare = offsets[i + 1] - offsets[i] - length
    found[i] = spare >= 0 and _holds(data, offsets[i] + spare * at_end, b_data, start, length)


@takes_codes
def length(backend: Backend, x: Column) -> Column:
    offsets, data, _ = _bytes(backend, x)
    lengths = backend.xp.empty(len(x.values), np.int64)
    backend.kernels.each(_length, len(lengths), lengths, offsets, data)
    return Column(lengths, x.valid)


@register_jitable
def _length(i: int, lengths: Array, offsets: Array, data: Array) -> None:
    lengths[i] = _characters(data, offsets[i], offsets[i + 1])


@takes_codes
def sliced(backend: Backend, x: Column, *ends: Column | int) -> Column:
    """As Python's `x[start:end]`."""
    offsets, data, _ = _bytes(backend, x)
    start, end = (at if isinstance(at, Column) else Column(backend.xp.full(len(x.values), at, np.int64)) for at in ends)
    if (start.array < 0).any() or (end.array < 0).any():
        starts, lengths = python_slice(backend, length(backend, x).array, start.array, end.array)
    else:  # Counting from the front stops at the end by itself.
        starts, lengths = start.array.copy(), end.array - start.array
    backend.kernels.each(_to_bytes, len(starts), starts, lengths, offsets, data)
    return Column(keys.spans(backend, data, starts, lengths), _valid(x, start, end))


@register_jitable
def _skip(data: Array, at: int, end: int, characters: int) -> int:
    while characters > 0 and at < end:
        at, characters = at + 1, characters - 1
        while at < end and (data[uint64(at)] & 0xC0) == 0x80:
            at += 1
    return at


@register_jitable
def _to_bytes(i: int, starts: Array, lengths: Array, offsets: Array, data: Array) -> None:
    starts[i] = _skip(data, offsets[i], offsets[i + 1], starts[i])
    lengths[i] = _skip(data, starts[i], offsets[i + 1], lengths[i]) - starts[i]


@takes_codes
def concatenated(backend: Backend, like: Column, separator: str, *parts: Text) -> Column:
    """Missing parts are left out, with their separators."""
    xp, count = backend.xp, len(like.values)
    pieces: list[tuple[tuple[Array, Array, int], Array]] = []
    begun = xp.zeros(count, bool)
    for part in parts:
        present = columns.spelt_out(backend, _valid(part), count)
        pieces += [(_bytes(backend, separator), present & begun)] * bool(separator) + [(_bytes(backend, part), present)]
        begun = begun | present
    joined = keys.allocate_strings(backend, sum(xp.diff(piece[0]) * present for piece, present in pieces))
    ends = joined.offsets[:-1].copy()
    for piece, present in pieces:
        backend.kernels.each(_append, count, ends, joined.data, *piece, present)
    return Column(joined)


@register_jitable
def _append(i: int, ends: Array, target: Array, offsets: Array, data: Array, step: int, present: Array) -> None:
    if present[i]:
        end = ends[i] + offsets[i * step + 1] - offsets[i * step]
        rows.copy_bytes(data, offsets[i * step], target, ends[i], end)
        ends[i] = end


@takes_codes
def split(backend: Backend, x: Column, separator: str, empty_as_none: bool) -> Column:
    """An empty text is one empty piece, or with `empty_as_none` no piece."""
    xp, (offsets, data, _), mark = backend.xp, _bytes(backend, x), columns.text(backend, separator).data
    present = columns.spelt_out(backend, x.valid, len(x.values))
    present = present & (xp.diff(offsets) > 0) if empty_as_none else present
    counts, nothing = xp.zeros(len(present), np.int64), xp.empty(0, np.int64)
    backend.kernels.each(_split, len(counts), counts, nothing, nothing, offsets, data, mark, present)
    lists = columns.offsets_for(backend, counts)
    starts, lengths = xp.empty(int(lists[-1]), np.int64), xp.empty(int(lists[-1]), np.int64)
    backend.kernels.each(
        _split, len(counts), lists[:-1].astype(np.int64), starts, lengths, offsets, data, mark, present
    )
    return Column(keys.spans(backend, data, starts, lengths), None, Lists(lists, x.valid))


@register_jitable
def _split(
    i: int, pieces: Array, starts: Array, lengths: Array, offsets: Array, data: Array, mark: Array, present: Array
) -> None:
    """Moves `pieces[i]` on by one for each piece, and records the piece there if there is room for any."""
    piece, start, at, end = pieces[i], offsets[i], offsets[i], offsets[i + 1]
    while present[i] and at <= end:
        if at == end or (
            data[uint64(at)] == mark[0] and at + len(mark) <= end and _holds(data, at, mark, 0, len(mark))
        ):
            if len(starts):
                starts[uint64(piece)], lengths[uint64(piece)] = start, at - start
            piece, start = piece + 1, at + len(mark)
            at = start
        else:
            at += 1
    pieces[i] = piece


@takes_codes
def with_case(backend: Backend, x: Column, upper: bool) -> Column:
    offsets, data, _ = _bytes(backend, x)
    if len(data) and data.max() >= 0x80:
        return by_arrow(backend, x, "utf8_upper" if upper else "utf8_lower", {})
    is_letter = (data - np.uint8(ord("a" if upper else "A"))) < 26
    return replace(x, values=Strings(offsets, data ^ (is_letter.view(np.uint8) << np.uint8(5))))


@takes_codes
def by_arrow(
    backend: Backend, x: Column, function: str, options: dict[str, Any], dtype: pa.DataType | None = None
) -> Column:
    """On the host. Arrow has the regular expressions and Unicode tables that DuckDB has, and cuDF has others."""
    import pyarrow.compute as pc

    try:
        result = getattr(pc, function)(backend.to_arrow(x, dtype or pa.string()), **options)
    except pa.ArrowInvalid as error:
        raise EtlError(str(error)) from None
    return backend.from_arrow(pc.struct_field(result, 0) if pa.types.is_struct(result.type) else result)


def of_integers(backend: Backend, x: Column) -> Column:
    xp = backend.xp
    negative = x.array < 0
    wide = x.array.astype(np.int64)
    sizes = (xp.abs(wide) if x.array.dtype.kind == "i" else wide).view(np.uint64)
    lengths = xp.empty(len(sizes), np.int64)
    backend.kernels.each(_count_digits, len(sizes), lengths, sizes)
    digits = keys.allocate_strings(backend, lengths + negative)
    backend.kernels.each(_write_digits, len(sizes), digits.offsets, digits.data, sizes, negative)
    return replace(x, values=digits)


@register_jitable
def _count_digits(i: int, lengths: Array, sizes: Array) -> None:
    count, rest = 1, sizes[i]
    while rest >= uint64(10):
        count, rest = count + 1, rest // uint64(10)
    lengths[i] = count


@register_jitable
def _write_digits(i: int, offsets: Array, data: Array, sizes: Array, negative: Array) -> None:
    rest = sizes[i]
    for at in range(offsets[i + 1] - 1, offsets[i] - 1, -1):
        data[uint64(at)], rest = uint64(48) + rest % uint64(10), rest // uint64(10)
    if negative[i]:
        data[offsets[i]] = 45
