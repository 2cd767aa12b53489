"""Where the quoted fields of delimited text are. Arrow's parser neither says so, nor objects to a broken one."""

from typing import NamedTuple

import numpy as np

from etlcli.backends.column import Array
from etlcli.backends.compiling import compiled


class Quoted(NamedTuple):
    """Stretches of bytes in which delimiters and line ends are text."""

    starts: Array
    ends: Array  # the closing quote; past the data if there is none

    def holds(self, places: Array) -> Array:
        return np.searchsorted(self.starts, places) > np.searchsorted(self.ends, places)


def find_quoted(data: bytes | bytearray, delimiter: bytes, quote: bytes, escape: bytes) -> Quoted:
    marks = [mark[0] if mark and mark in data else -1 for mark in (quote, escape)]
    if marks == [-1, -1]:
        return Quoted(np.empty(0, np.int64), np.empty(0, np.int64))
    values = np.frombuffer(data, np.uint8)
    values.flags.writeable = False  # so that one compiled form serves
    places = np.flatnonzero((values == marks[0]) | (values == marks[1]) if escape else values == marks[0])
    starts, ends = np.empty_like(places), np.empty_like(places)
    count = _pair_up(starts, ends, places, values, np.frombuffer(delimiter, np.uint8), marks[0])
    return Quoted(starts[:count], ends[:count])


@compiled
def _pair_up(starts: Array, ends: Array, places: Array, data: Array, delimiter: Array, quote: int) -> int:
    """A quote opens a field only at its start, so counting quotes would not do: 5" is plain text."""
    count, inside, literal = 0, False, -1
    for at in places:
        if at == literal:
            continue
        if data[at] != quote:  # an escape
            literal = at + 1
            if not inside:
                starts[count], ends[count], count = at, at + 1, count + 1
        elif inside:
            if at + 1 < len(data) and data[at + 1] == quote:
                literal = at + 1
            else:
                ends[count - 1], inside = at, False
        else:
            follows_delimiter = at >= len(delimiter)
            for i in range(min(len(delimiter), at)):
                follows_delimiter &= data[at - 1 - i] == delimiter[len(delimiter) - 1 - i]
            if at == 0 or follows_delimiter or data[at - 1] == 10 or data[at - 1] == 13:
                starts[count], ends[count], count, inside = at, len(data), count + 1, True
    return count
