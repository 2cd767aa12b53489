"""JSON Lines. Arrow parses the fields that the first lines show, and never guesses a type: it would round large ids."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as arrow_json

from etlcli import dtypes
from etlcli.backends import structs
from etlcli.errors import EtlError
from etlcli.io.options import MAX_COLUMNS, InputOptions, Unsettled
from etlcli.io.raw.base import Block, RawFile
from etlcli.io.raw.inference import text_array
from etlcli.io.raw.streams import MAX_LINE_BYTES, Chunk, Source, chunks
from etlcli.io.spelling import Spelling

type _Shape = Any
"""A dict of shapes, a list of one, or a kind: one of _TYPES, or _ODD."""

_TYPES = {
    "null": pa.string(), "bool": pa.bool_(), "int64": pa.int64(), "uint64": pa.uint64(), "float64": pa.float64(),
    "mixed": pa.string(), "quoted": pa.string(),
}  # fmt: skip
_ODD = "odd"
_SAMPLE_BYTES, _SCAN_BYTES = 1 << 18, 1 << 22
_MOST_DEPTH = 32
_SCALAR = r'"((?:[^"\\\n]|\\.)*)"|(-?(?:\d[\d.eE+-]*|Infinity)|NaN|true|false)'
_LARGEST_EXACT = 1e15


class JsonLinesFile(RawFile):
    has_sparse_rows = True

    def __init__(self, source: Source, options: InputOptions, spelling: Spelling, previous: RawFile | None) -> None:
        self.origin, self._source, self._options = source.origin, source, options
        # Files are mostly alike, and Arrow confirms a shape far sooner than Python learns one.
        self._shape: _Shape = deepcopy(previous._shape) if isinstance(previous, JsonLinesFile) else {}
        self._learn(first := self._first_chunk())
        self._is_scanned = first.is_last
        if not self._is_scanned and (options.scan_json or spelling.misses(list(self._leaves()))):
            self._scan()
        found = self._leaves()
        self._paths = dict(zip(spelling.of(list(found)), (leaf.path for leaf in found.values()), strict=True))
        self.types = {name: _type_of(self._at(path)) for name, path in self._paths.items()}
        self.quoted = {name for name, path in self._paths.items() if _kind_of(self._at(path)) == "quoted"}
        lines = first.data.count(b"\n") + 1
        self.estimated_rows = None if source.is_compressed else source.size * lines // max(len(first.data), 1)

    def _first_chunk(self) -> Chunk:
        return next(self._chunks(_SAMPLE_BYTES), Chunk(self.origin, b"", 1, True))

    def sample(self) -> Block | None:
        names = [name for name, dtype in self.types.items() if dtypes.is_computable(dtype)]
        return self._block(self._first_chunk(), names, names) if names else None

    def blocks(
        self, columns: Sequence[str], verbatim: Collection[str], size: int, near: str
    ) -> Iterator[Callable[[], Block]]:
        for name in (name for name in columns if not dtypes.is_computable(self.types[name])):
            raise EtlError(
                f'{self.origin}: column "{name}" is neither a value nor a list of values in every line; leave it out'
            )
        return (partial(self._block, chunk, columns, verbatim) for chunk in self._chunks(size))

    def _chunks(self, size: int) -> Iterator[Chunk]:
        for chunk in chunks(self._source, 0, 1, size, 0, lambda _, end: end):
            skipped = max(self._options.skip_rows + 1 - chunk.line, 0)
            if skipped or chunk.data.startswith(b"\xef\xbb\xbf"):
                lines = chunk.data.removeprefix(b"\xef\xbb\xbf").splitlines(keepends=True)
                chunk = chunk._replace(data=b"".join(lines[skipped:]), line=chunk.line + skipped)
            yield chunk

    def _records(self, chunk: Chunk) -> Iterator[tuple[str, dict[str, Any]]]:
        """Slow, but it knows each one's place."""
        chunk.require_utf8()
        for number, line in enumerate(chunk.data.splitlines(), chunk.line):
            if line.strip():
                try:
                    record = json.loads(line.decode(), parse_int=lambda digits: int(digits[:40]))
                except json.JSONDecodeError as error:
                    raise _not_a_record(f"{self.origin}:{number}:{error.colno}", error.msg) from None
                except RecursionError:
                    raise _not_a_record(f"{self.origin}:{number}", "it is nested too deeply") from None
                if not isinstance(record, dict):
                    raise _not_a_record(f"{self.origin}:{number}", f"it holds a {type(record).__name__}")
                yield f"{self.origin}:{number}", record

    def _learn(self, chunk: Chunk) -> None:
        with suppress(pa.ArrowInvalid):
            # Text where only nulls have been would pass, and yet must be learnt.
            _parsed(chunk.data, _arrow_type(self._shape, (_TYPES | {"null": pa.null()}).__getitem__), strict=True)
            return
        for place, record in self._records(chunk):
            if (shape := _merged(self._shape, record, 0)) == _ODD:
                raise EtlError(f"{place}: brings the fields to more than the limit of {MAX_COLUMNS:,}")
            self._shape = shape

    def _scan(self) -> None:
        for chunk in self._chunks(_SCAN_BYTES):
            self._learn(chunk)
        self._is_scanned = True

    def _leaves(self) -> dict[str, structs.Leaf]:
        return structs.leaves(pa.schema(_arrow_type(self._shape, _TYPES.__getitem__)))

    def _at(self, path: Sequence[str]) -> _Shape:
        return _at(self._shape, path)

    def _block(self, chunk: Chunk, columns: Sequence[str], verbatim: Collection[str]) -> Block:
        paths = {name: self._paths[name] for name in columns}
        shape = _pruned(self._shape, list(paths.values()))
        # A job that takes every field must not pass over a new one.
        strict = not self._is_scanned and len(paths) == len(self._paths)

        def read(data: bytes | bytearray | pa.Buffer, dtype: Callable[[str], pa.DataType]) -> Block:
            table = _parsed(data, _arrow_type(shape, dtype), strict)
            arrays = {name: structs.leaf_of(structs.in_one_piece(table[x[0]]), x[1:]) for name, x in paths.items()}
            return Block(len(table), arrays, partial(self._place_of, chunk))

        floats = [name for name, path in paths.items() if _kind_of(self._at(path)) == "float64"]
        if not set(floats) & set(verbatim):
            with suppress(pa.ArrowInvalid):
                block = read(chunk.data, _TYPES.__getitem__)
                if all(_largest(block.columns[name]) < _LARGEST_EXACT for name in floats):
                    return self._checked(block, chunk)
        # Arrow reads no number as text, so put every value in quotes.
        quoted = pc.replace_substring_regex(text_array([bytes(chunk.data)]), _SCALAR, r'"\1\2"')[0].as_buffer()
        try:
            return self._checked(read(quoted, lambda kind: pa.string()), chunk)
        except pa.ArrowInvalid as error:
            raise self._explained(chunk, str(error)) from None

    def _checked(self, block: Block, chunk: Chunk) -> Block:
        try:
            for array in block.columns.values():
                array.validate(full=True)
        except pa.ArrowInvalid:
            chunk.require_utf8()
            raise
        return block

    def _place_of(self, chunk: Chunk, row: int) -> str:
        filled = [number for number, line in enumerate(chunk.data.splitlines(), chunk.line) if line.strip()]
        return f"{self.origin}:{filled[min(row, len(filled) - 1)]}"

    def _explained(self, chunk: Chunk, message: str) -> EtlError:
        for place, record in self._records(chunk):
            if not self._is_scanned and (new := _new_field(self._shape, record)):
                return Unsettled(
                    f'{place}: the field "{new}" is new, or of another shape than in the first lines; '
                    "set input.scan_json to true, so that all lines are looked at first",
                    {"scan_json": True},
                )
        problem, _, row = message.removeprefix("JSON parse error: ").rpartition(" in row ")
        return EtlError(f"{self._place_of(chunk, int(row) if row.isdecimal() else 0)}: {problem or message}")


def _not_a_record(place: str, problem: str) -> EtlError:
    return EtlError(
        f"{place}: is not a JSON object on one line: {problem}. `jq -c '.[]'` turns an array into JSON Lines; "
        "for delimited text, set input.format to csv"
    )


def _parsed(data: bytes | bytearray | pa.Buffer, record: pa.DataType, strict: bool) -> pa.Table:
    return arrow_json.read_json(
        pa.BufferReader(pa.py_buffer(data) if len(data) else b"\n"),
        arrow_json.ReadOptions(use_threads=False, block_size=max(len(data), MAX_LINE_BYTES)),
        arrow_json.ParseOptions(pa.schema(record), unexpected_field_behavior="error" if strict else "ignore"),
    )


def _largest(array: pa.Array) -> float:
    return pc.max(pc.abs(array.values if pa.types.is_list(array.type) else array)).as_py() or 0


def _merged(shape: _Shape, value: Any, depth: int) -> _Shape:
    """The shape that also holds the value. It may change the one given."""
    if value is None or shape == _ODD:
        return shape
    if isinstance(value, dict | list) or isinstance(shape, dict | list):
        if shape == "null":
            shape = {} if isinstance(value, dict) else ["null"]
        if type(shape) is not type(value) or depth > _MOST_DEPTH:
            return _ODD
        if isinstance(value, list):
            for item in value:
                shape[0] = _merged(shape[0], item, depth + 1)
            return shape
        for name, item in value.items():
            shape[name] = _merged(shape.get(name, "null"), item, depth + 1)
        # So many keys are data, such as ids, and not names.
        return shape if len(shape) <= (MAX_COLUMNS // 10 if depth else MAX_COLUMNS) else _ODD
    kind = {str: "quoted", bool: "bool", float: "float64"}.get(type(value)) or ("uint64" if value >= 2**63 else "int64")
    kinds = sorted({shape, kind} - {"null"}, key=list(_TYPES).index)
    return "mixed" if kinds[0] == "bool" and kinds[-1] not in ("bool", "quoted") else kinds[-1]


def _new_field(shape: _Shape, value: Any) -> str | None:
    """A name in the value that the shape has no place for; empty if that is the value itself."""
    if value is None or shape == _ODD or not (isinstance(value, dict | list) or isinstance(shape, dict | list)):
        return None
    if type(shape) is not type(value):
        return ""
    if isinstance(value, list):
        return next((new for item in value if (new := _new_field(shape[0], item)) is not None), None)
    for name, item in value.items():
        if (new := _new_field(shape[name], item) if name in shape else "") is not None:
            return f"{name}.{new}" if new else name
    return None


def _arrow_type(shape: _Shape, dtype: Callable[[str], pa.DataType]) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct([(name, _arrow_type(inner, dtype)) for name, inner in shape.items()])
    if isinstance(shape, list):
        return pa.list_(_arrow_type(shape[0], dtype))
    return pa.struct([]) if shape == _ODD else dtype(shape)


def _type_of(shape: _Shape) -> pa.DataType:
    return _arrow_type(shape, lambda kind: pa.null())


def _kind_of(shape: _Shape) -> _Shape:
    return shape[0] if isinstance(shape, list) else shape


def _at(shape: _Shape, path: Sequence[str]) -> _Shape:
    if not path:
        return shape
    return [_at(shape[0], path)] if isinstance(shape, list) else _at(shape[path[0]], path[1:])


def _pruned(shape: _Shape, paths: Sequence[Sequence[str]]) -> _Shape:
    if not isinstance(shape, dict):
        return [_pruned(shape[0], paths)] if isinstance(shape, list) else shape
    below: dict[str, list[Sequence[str]]] = {}
    for first, *rest in filter(None, paths):
        below.setdefault(first, []).append(rest)
    return {name: _pruned(shape[name], rest) for name, rest in below.items()}
