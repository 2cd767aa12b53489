"""Writes the program that scans a schema's rows, and makes Arrow's arrays of what that notes."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from etlcli.backends.arrow import from_numpy
from etlcli.backends.column import Array
from etlcli.io.raw.avro import scan
from etlcli.io.raw.avro.scan import Encoded, Step
from etlcli.io.raw.avro.schema import Node, widest
from etlcli.io.raw.inference import text_array

type _Paths = Sequence[tuple[str, ...]]
"""The fields to read, from some value down. An empty path takes all of it, and no path takes nothing."""
type _Build = Callable[[Array, list[Array], int], pa.Array]
"""From the bytes, the steps' streams, and how often the value came."""

_NUMBER_BYTES = {"boolean": 1, "float": 4, "double": 8}
_MOST_STEPS = 1 << 18


class Decoder:
    def __init__(self, record: Node, paths: _Paths) -> None:
        self._steps = [Step(scan.ROW, 0, 0)]
        self._skipping: dict[Node, int] = {}
        first, self._build = self._fields(record, paths, 0)
        self._steps[0] = Step(scan.ROW, 0, first)
        self._program = np.array(self._steps, np.int64)
        self._noted = max(sum(step.is_noted for step in self._steps), 1)

    def weight_of(self, encoded: Encoded) -> int:
        """Its bytes and its values, since one byte can stand for a missing record of many fields."""
        return len(encoded.data) + encoded.rows * self._noted

    def bytes_of(self, encoded: Encoded) -> int:
        """Its data may go on beyond its rows."""
        return scan.scan(self._program, encoded)[1]

    def table(self, pieces: Sequence[Encoded]) -> pa.Table:
        data, rows = np.concatenate([piece.data for piece in pieces]), sum(piece.rows for piece in pieces)
        streams, taken = scan.scan(self._program, Encoded(data, pieces[0].first_row, rows))
        if taken < len(data):
            raise ValueError(f"a block has bytes left over, at or before row {pieces[0].first_row + rows:,}")
        return pa.Table.from_struct_array(self._build(data, streams, rows))

    def _add(self, step: Step) -> int:
        if len(self._steps) == _MOST_STEPS:
            raise ValueError(f"its schema has more parts than the limit of {_MOST_STEPS:,}")
        self._steps.append(step)
        return len(self._steps) - 1

    def _value(self, node: Node, paths: _Paths, then: int) -> tuple[int, _Build]:
        """Adds the steps that read it and go on at `then`. Returns the first."""
        match node.kind:
            case "null":
                return then, _nulls
            case "record" if not paths:
                return self._add(Step(scan.CALL, self._skipper(node), then)), _nulls
            case "record":
                return self._fields(node, paths, then)
            case "union":
                return self._union(node, paths, then)
            case "array" | "map":
                return self._items(node, paths, then)
            case "int" | "long" | "enum":
                step = Step(scan.INTEGER, 0, then, bool(paths))
            case "string" | "bytes" | "fixed":
                step = Step(scan.FIXED if node.kind == "fixed" else scan.TEXT, node.size, then, bool(paths))
            case _:
                step = Step(scan.NUMBER, _NUMBER_BYTES[node.kind], then, bool(paths))
        own = self._add(step)
        return own, lambda data, streams, count: _primitives(node, data, streams[own])

    def _skipper(self, record: Node) -> int:
        """Written once and called, since a record may hold itself."""
        if record not in self._skipping:
            self._skipping[record] = entry = self._add(Step(scan.RETURN, 0, 0))
            back = self._add(Step(scan.RETURN, 0, 0))
            self._steps[entry] = Step(scan.CALL, self._fields(record, [], back)[0], back)
        return self._skipping[record]

    def _fields(self, record: Node, paths: _Paths, then: int) -> tuple[int, _Build]:
        below, builds = dict[str, list[tuple[str, ...]]](), dict[str, _Build]()
        for name, *rest in [(name,) for name in record.names] if () in paths else paths:
            below.setdefault(name, []).append(tuple(rest))
        for name, field in reversed(list(zip(record.names, record.parts, strict=True))):
            then, builds[name] = self._value(field, below.get(name, []), then)

        def build(data: Array, streams: list[Array], count: int) -> pa.Array:
            return pa.StructArray.from_arrays([builds[name](data, streams, count) for name in below], list(below))

        return then, build

    def _union(self, union: Node, paths: _Paths, then: int) -> tuple[int, _Build]:
        branches = [self._value(branch, paths, then) for branch in union.parts]
        own = self._add(Step(scan.CHOICE, len(branches), 0, bool(paths)))
        for first, _ in branches:
            self._add(Step(scan.CHOICE, 0, first))

        def build(data: Array, streams: list[Array], count: int) -> pa.Array:
            chosen = [streams[own] == i for i in range(len(branches))]
            arrays = [x(data, streams, int(rows.sum())) for (_, x), rows in zip(branches, chosen, strict=True)]
            dtype = widest([array.type for array in arrays])
            present = [(x.cast(dtype), rows) for x, rows in zip(arrays, chosen, strict=True) if x.null_count < len(x)]
            if not present:
                return pa.nulls(count, dtype)
            if len(present[0][0]) == count:
                return present[0][0]
            places, at = np.full(count, -1), 0
            for array, rows in present:
                places[rows], at = np.arange(at, at + len(array)), at + len(array)
            return pa.concat_arrays([array for array, _ in present]).take(from_numpy(places, places >= 0))

        return own, build

    def _items(self, node: Node, paths: _Paths, then: int) -> tuple[int, _Build]:
        item = self._add(Step(scan.ITEM, 0, 0))
        own = self._add(Step(scan.BLOCK, item, then, bool(paths)))
        first, build_items = self._value(node.parts[0], paths, item)
        self._steps[item] = Step(scan.ITEM, first, own)

        def build(data: Array, streams: list[Array], count: int) -> pa.Array:
            ends = np.concatenate([[0], streams[own]])
            offsets, items = from_numpy(ends).cast(pa.int32()), build_items(data, streams, int(ends[-1]))
            if node.kind == "map":
                return pa.MapArray.from_arrays(offsets, *items.flatten())
            return pa.ListArray.from_arrays(offsets, items)

        return own, build


def _nulls(data: Array, streams: list[Array], count: int) -> pa.Array:
    return pa.nulls(count)


def _primitives(node: Node, data: Array, words: Array) -> pa.Array:
    match node.kind:
        case "boolean":
            return from_numpy(words != 0)
        case "float" | "double":
            return from_numpy(words.astype(f"u{_NUMBER_BYTES[node.kind]}", copy=False)).view(node.type)
        case "int" | "long":
            return from_numpy(words).cast(f"int{node.type.bit_width}").view(node.type)
        case "enum":
            return text_array(node.names).take(from_numpy(words))
    edges = words.view(np.int32)
    if pa.types.is_decimal(node.type):
        return _decimals(node.type, data, edges[::2], edges[1::2])
    # Every other one of these strings is what lay between two values.
    all_bytes = pa.Array.from_buffers(pa.binary(), max(len(edges) - 1, 0), [None, *map(pa.py_buffer, (edges, data))])
    return all_bytes.take(from_numpy(np.arange(0, len(edges), 2))).view(node.type)


def _decimals(dtype: pa.DataType, data: Array, starts: Array, ends: Array) -> pa.Array:
    """From two's complement of any length, highest byte first, to Arrow's fixed width, lowest first."""
    width = max(int((ends - starts).max(initial=0)), dtype.byte_width)
    if width > 2 * dtype.byte_width:
        raise ValueError(f"a decimal of {dtype.precision} digits takes {width:,} bytes")
    signs = np.where((starts < ends) & (data.take(starts, mode="clip") > 127), np.uint8(255), np.uint8(0))[:, None]
    places = ends[:, None] - np.arange(1, width + 1, dtype=np.int32)
    digits = np.where(places >= starts[:, None], data.take(places, mode="clip"), signs)
    kept = np.ascontiguousarray(digits[:, : dtype.byte_width])
    if (digits[:, dtype.byte_width :] != signs).any() or ((kept[:, -1:] ^ signs) > 127).any():
        raise ValueError(f"a decimal has more than its {dtype.precision} digits")
    return pa.Array.from_buffers(dtype, len(starts), [None, pa.py_buffer(kept)])
