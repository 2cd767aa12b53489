"""The loop that walks through Avro's rows. It follows a program, so that one compiled form serves every schema."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint64
from numba.extending import register_jitable

from etlcli.backends.column import Array
from etlcli.backends.compiling import compiled

# These start by reading a zigzag integer. Each notes one word in its step's stream:
INTEGER = 0  # the value
CHOICE = 1  # which of `argument` branches; the steps after this one say where each goes on
TEXT = 2  # where the bytes start and end, as two int32
BLOCK = 3  # at an array's end, the items so far. Until then it goes to the step `argument`, the array's ITEM
# These take `argument` bytes:
NUMBER = 4  # and note them
FIXED = 5  # and note them as TEXT does
# These read and note nothing:
ITEM = 6  # goes to the step `argument` while the block has items left
ROW = 7  # goes on while there are rows left
CALL = 8  # goes to the step `argument`, and goes on after its RETURN
RETURN = 9

_MOST_DEPTH, _MOST_BYTES = 1000, 2**31 - 1
_STEPS_PER_BYTE, FREE_STEPS = 64, 1 << 24
"""A null takes no bytes, so a few bytes can claim an endless list of them."""


class Step(NamedTuple):
    action: int
    argument: int
    then: int
    is_noted: bool = False


class Encoded(NamedTuple):
    """Consecutive rows of a file."""

    data: Array
    first_row: int
    rows: int


def damaged(row: int) -> ValueError:
    return ValueError(f"row {row + 1:,} is damaged, or is nested over {_MOST_DEPTH // 2} deep")


def scan(program: Array, encoded: Encoded) -> tuple[list[Array], int]:
    """Each step's stream of words, and the bytes that the rows took. Step 0 must be the ROW."""
    data, first_row, rows = encoded.data[:_MOST_BYTES].view(), encoded.first_row, encoded.rows
    data.flags.writeable = False  # so that one compiled form serves
    room = program[:, 3] * min(rows, len(data))
    while True:  # Only steps within an array can need more room, and the first round counts it.
        edges = np.concatenate([[0], np.cumsum(room)])
        words, ends, items = np.empty(edges[-1], np.int64), edges[:-1].copy(), np.zeros(len(program), np.int64)
        steps = FREE_STEPS + _STEPS_PER_BYTE * len(data)
        taken = _walk(program, data, rows, steps, np.empty(_MOST_DEPTH, np.int64), items, words, ends, edges[1:])
        if taken < 0:
            raise damaged(first_row + ~taken)
        if (ends <= edges[1:]).all():
            return [words[start:end] for start, end in zip(edges, ends, strict=False)], taken
        room = ends - edges[:-1]


@compiled
def _walk(
    program: Array,
    data: Array,
    rows: int,
    steps: int,
    stack: Array,
    items: Array,
    words: Array,
    ends: Array,
    limits: Array,
) -> int:
    """Returns the bytes read, or `~row` for a damaged one. The stack has blocks' items left, and steps to return to."""
    at, row, depth, step = 0, -1, 0, uint64(0)
    while True:
        action, argument, then, word = program[step, 0], program[step, 1], program[step, 2], 0
        if action <= BLOCK:
            word, at = _zigzag(data, at)
            if at > len(data):
                return ~row
        if action == CHOICE:
            if not 0 <= word < argument:
                return ~row
            then = program[step + uint64(1 + word), 2]
        elif action == TEXT or action == FIXED:  # noqa: SIM109 - Numba would build the tuple.
            length = word if action == TEXT else argument
            if not 0 <= length <= len(data) - at:
                return ~row
            word, at = (at + length) << 32 | at, at + length
        elif action == NUMBER:
            if argument > len(data) - at:
                return ~row
            for i in range(argument):
                word |= int64(data[uint64(at + i)]) << 8 * i
            at += argument
        elif action == BLOCK and word:
            if word < 0:  # Its size in bytes follows.
                word, at = -word, _zigzag(data, at)[1]
            if at > len(data) or word < 0 or depth == len(stack):
                return ~row
            stack[depth], depth, step = word, depth + 1, uint64(argument)
            items[step] += word
            continue
        elif action == BLOCK:
            word = items[argument]
        elif action >= ITEM:
            if (steps := steps - 1) < 0:
                return ~row
            if action == ROW:
                if (row := row + 1) == rows:
                    return at
            elif action == ITEM and stack[depth - 1]:
                stack[depth - 1], then = stack[depth - 1] - 1, argument
            elif action == CALL:
                if depth == len(stack):
                    return ~row
                stack[depth], depth, then = then, depth + 1, argument
            else:
                depth -= 1
                then = stack[depth] if action == RETURN else then
        if program[step, 3]:
            if ends[step] < limits[step]:
                words[uint64(ends[step])] = word
            ends[step] += 1
        step = uint64(then)


@register_jitable(forceinline=True)
def _zigzag(data: Array, at: int) -> tuple[int, int]:
    """The integer, and where it ends: past the data, if it does not."""
    bits = uint64(0)
    for i in range(min(len(data) - at, 10)):
        byte = uint64(data[uint64(at + i)])
        bits |= (byte & uint64(127)) << uint64(7 * i)
        if byte < uint64(128):
            return int64(bits >> uint64(1)) ^ -int64(bits & uint64(1)), at + i + 1
    return 0, len(data) + 1
