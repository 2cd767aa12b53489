"""The input of a job: its columns and types at once, its rows when asked."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.files import HeldRows, ParquetFile
from etlcli.errors import EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.discovery import FoundFile, find_files
from etlcli.io.options import InputOptions, by_column, declared_type
from etlcli.store import files, remote_parquet

if TYPE_CHECKING:
    from etlcli.io.text_input import TextInput

_T = TypeVar("_T")

_REQUESTS_AT_ONCE = 16
_RECOGNISED_BY_BYTES = 1 << 18


@dataclass(frozen=True)
class Dataset:
    """Parquet files in row order, and the types that their columns are read as."""

    files: list[ParquetFile]
    types: Mapping[str, pa.DataType]
    rows_per_input: list[int]  # a text file may have become several files
    history_rows: int = 0  # those at the start that only windows see

    @cached_property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def place_of(self, row: int) -> str:
        """Names a row as its user would find it."""
        for file in self.files:
            if row < file.rows:
                break
            row -= file.rows
        return f"{file.origin}, row {file.origin_row + row + 1:,}"

    def schema(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema((name, self.types[name]) for name in columns)


class Input:
    def __init__(
        self, inputs: Sequence[str] | HeldRows, options: InputOptions, fitted: bool = False, history: Sequence[str] = ()
    ) -> None:
        """Reads footers, and the first lines of text files. After a fit, `types` may name columns that are absent."""
        self._held, self._history = isinstance(inputs, HeldRows), find_files(history)
        self._may_lack: dict[str, Collection[str]] = {}
        if isinstance(inputs, HeldRows):
            self._found = [FoundFile(files.Entry(inputs.origin, "file", 0, uuid.uuid4().hex), {})]
            self._parquet: dict[str, ParquetFile] = {inputs.origin: inputs}
        else:
            self._found = [*self._history, *find_files(inputs)]
            footers = self._of_each(lambda file: file.is_parquet() and remote_parquet.describe(file.entry))
            self._parquet = {file.path: footer for file, footer in zip(self._found, footers, strict=True) if footer}
        own = {files.absolute(path) for path in self.paths[len(self._history) :]} if history else ()
        for path in (file.path for file in self._history if files.absolute(file.path) in own):
            raise EtlError(f"{path}: is both history and input, so later rows would see each of its rows twice")
        self.text: TextInput | None = None
        if text_entries := [file.entry for file in self._found if file.path not in self._parquet]:
            from etlcli.io import text_input  # DuckDB is slow to import.

            self.text = text_input.TextInput(text_entries, options)
        # Thousands of files have a few shapes, and checking one file of each is enough.
        self._shapes = list({(self._shape(file.path), *file.constants): file for file in self._found[::-1]}.values())
        self._shapes.sort(key=self._found.index)
        self.names = list(dict.fromkeys(name for file in self._shapes for name in self._names_in(file.path)))
        self.names += dict.fromkeys(key for file in self._shapes for key in file.constants if key not in self.names)
        if not self.names:
            raise EtlError(f"{self._found[0].path}: is empty")
        self.declared = by_column(options.types, self.names, "types", strict=not fitted)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._found]

    @property
    def stored_paths(self) -> list[str]:
        return [] if self._held else self.paths

    def contents(self) -> list[str]:
        """A fingerprint of each file's content, whatever its name."""
        if isinstance(held := self._parquet.get(self.paths[0]), HeldRows):
            return [held.content()]
        return self._of_each(lambda file: files.fingerprint(file.entry, _RECOGNISED_BY_BYTES))

    def let_lack(self, in_history: Collection[str], in_input: Collection[str]) -> None:
        """A file without one of these columns has missing values there."""
        self._may_lack = dict.fromkeys(self.paths, in_input) | {file.path: in_history for file in self._history}
        # Files of one shape may now differ in what they must have.
        self._shapes = list(
            {
                (self._shape(file.path), *file.constants, id(self._may_lack[file.path])): file for file in self._found
            }.values()
        )

    def _of_each(self, function: Callable[[FoundFile], _T]) -> list[_T]:
        if not any(map(files.is_remote, self.paths)):
            return list(map(function, self._found))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(function, self._found))

    def expect(self, fitted: Sequence[Field], keys: Collection[str]) -> None:
        """Read text and folder names as the fit did, so that "12" stays a string if its column was one."""
        stored = {name for file in self._shapes if file.path in self._parquet for name in self._names_in(file.path)}
        for name, dtype in ((field.name, field.type) for field in fitted):
            may_widen = pa.types.is_null(dtype) or (pa.types.is_integer(dtype) and name not in keys)
            if name in self.names and name not in stored and not may_widen:
                wide = pa.int64() if pa.types.is_integer(dtype) and dtype != pa.uint64() else dtype
                self.declared.setdefault(name, dtypes.name_of(wide))

    def sampled_fields(self, columns: Sequence[str], keys: Collection[str], certain: bool) -> list[Field]:
        """`fields`, with the types that the first rows of text suggest. Only a string is `certain` not to widen."""
        sampled = self.text.sampled(self.declared, keys) if self.text else {}

        def typed(field: Field) -> Field:
            type_name, reason = sampled.get(field.name, ("null", ""))
            if not pa.types.is_null(field.type) or (certain and type_name != "string"):
                return field
            return Field(field.name, dtypes.from_name(type_name), type_reason=reason)

        return list(map(typed, self.fields(columns)))

    def fields(self, columns: Sequence[str] = ()) -> list[Field]:
        """Every column. Those in `columns` must be in every file, in types that widen to one.

        An undeclared column of a text file has the type `null` until parsing has seen its values.
        """
        needed = set(columns)
        reasons = {name: inferred.reason for name, inferred in self.text.inferred.items()} if self.text else {}
        return [
            Field(name, self._type_of(name, name in needed), type_reason=reasons.get(name, "")) for name in self.names
        ]

    def fields_as_fitted(self, fitted: Sequence[Field], columns: Sequence[str], keys: Collection[str]) -> list[Field]:
        """The fit's columns, those in `columns` with the types to read them as."""
        found = {field.name: field for field in self.fields(columns) if field.name in columns}
        return [
            _as_fitted(field, found[field.name], field.name in keys, self.paths[0]) if field.name in found else field
            for field in fitted
        ]

    def dataset(self, parsed: Mapping[str, list[str]], fields: Sequence[Field], columns: Sequence[str]) -> Dataset:
        """`parsed` has the Parquet files for each text file."""
        all_files, rows_per_input = [], []
        for found in self._found:
            rows, constants = 0, dict.fromkeys(self._may_lack.get(found.path, ())) | found.constants
            for part in parsed.get(found.path, [None]):
                file = self._parquet[found.path] if part is None else remote_parquet.describe(files.entry(part))
                all_files.append(replace(file, origin=found.path, origin_row=rows, constants=constants))
                rows += file.rows
            rows_per_input.append(rows)
        types = {field.name: field.type for field in fields}
        past = len(self._history)
        return Dataset(
            all_files, {name: types[name] for name in columns}, rows_per_input[past:], sum(rows_per_input[:past])
        )

    def fingerprint(self) -> list[tuple[str, int, str]]:
        described = [(files.absolute(entry.path), entry.size, entry.version) for entry, _ in self._found]
        return [*described, ("history", len(self._history), "")]

    def _shape(self, path: str) -> object:
        return id(self._parquet[path].types) if path in self._parquet else tuple(self._names_in(path))

    def _names_in(self, path: str) -> Collection[str]:
        return self.text.files[path].names if self.text and path not in self._parquet else self._parquet[path].types

    def _type_of(self, name: str, needed: bool) -> pa.DataType:
        dtype, source = pa.null(), ""
        for (path, *_), partition_values in self._shapes:
            names = self._names_in(path)
            if name in names:
                found = self._stored_type(path, name)
            elif name in partition_values:
                found = _type_of_constants([file.constants[name] for file in self._found if name in file.constants])
            elif needed and names and name not in self._may_lack.get(path, ()):
                raise EtlError(f'{path}: has no column "{name}"; {suggestion(name, names)}')
            else:
                continue
            if name in self.declared:
                continue
            if (wide := dtypes.widen(dtype, found)) is None and needed:
                raise EtlError(
                    f'{path}: column "{name}" is {dtypes.name_of(found)}, but {dtypes.name_of(dtype)} in {source}; '
                    "to read them as one, declare the type in input.types"
                )
            if wide is not None and wide != dtype:
                dtype, source = wide, path
        return declared_type(self.declared[name]) if name in self.declared else dtype

    def _stored_type(self, path: str, name: str) -> pa.DataType:
        if self.text and path not in self._parquet:
            return dtypes.from_name(self.text.inferred[name].type_name)
        stored, declared = self._parquet[path].types[name], self.declared.get(name, "")
        if dtypes.is_text(stored) and (declared == "hex" or declared.startswith("timestamp:")):
            raise EtlError(f'{path}: column "{name}" is declared as {declared}, which applies only to text files')
        return stored


def _type_of_constants(values: list[str | None]) -> pa.DataType:
    from etlcli.io import text_types  # Arrow's compute module is slow to import.

    return text_types.infer(pa.array(values, pa.string()), "null", True, ".")[1].type


def _as_fitted(fitted: Field, found: Field, is_key: bool, path: str) -> Field:
    """The type to read a column as: the fit's, or a wider one that gives the same results."""
    was, now = fitted.element, found.element
    if pa.types.is_null(now):
        return found if pa.types.is_null(fitted.type) else fitted
    if pa.types.is_list(fitted.type) == pa.types.is_list(found.type) or pa.types.is_null(fitted.type):
        if pa.types.is_integer(was) and pa.types.is_integer(now):
            return replace(found, type=dtypes.widen(fitted.type, found.type) or found.type)
        if wide := dtypes.widen(fitted.type, found.type):
            # A key must compare and hash as it did in the fit. The reader refuses a value that the cast would change.
            exact = is_key and not pa.types.is_null(was)
            return fitted if exact else replace(found, type=wide)
    raise EtlError(
        f"{path}: {found.described()}, but it was {dtypes.name_of(fitted.type)} in the fit; "
        f"to convert it, pass --input 'types={{{fitted.name}: {dtypes.name_of(fitted.type)}}}'"
    )
