"""The input of a job: its columns and types at once, its rows when asked."""

import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends.files import HeldRows, ParquetFile
from etlcli.backends.structs import Leaf
from etlcli.errors import BadColumn, EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.discovery import FoundFile, find_files
from etlcli.io.options import MAX_COLUMNS, InputOptions, by_column, declared_type, is_for_text
from etlcli.io.spelling import Spelling
from etlcli.store import files, remote_parquet
from etlcli.store.arrow_parts import Stored

if TYPE_CHECKING:
    from etlcli.io.raw.conversion import RawInput


_REQUESTS_AT_ONCE = 16
_RECOGNISED_BY_BYTES = 1 << 18


@dataclass(frozen=True)
class Dataset:
    """Files in row order, and the types that their columns are read as."""

    files: list[ParquetFile]
    types: Mapping[str, pa.DataType]
    rows_per_input: list[int]  # a raw file may have become several files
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
        self,
        inputs: Sequence[str] | HeldRows,
        options: InputOptions,
        sought: Sequence[str] = (),
        fitted: bool = False,
        history: Sequence[str] = (),
    ) -> None:
        """Reads footers, and the first lines of text files. A column takes the letter case of a name that is `sought`.

        After a fit, `types` may name columns that are absent.
        """
        self._held, self._history = isinstance(inputs, HeldRows), find_files(history)
        self._may_lack: dict[str, Collection[str]] = {}
        self._expected: dict[str, pa.DataType] = {}
        footers: Sequence[ParquetFile | None]
        if isinstance(inputs, HeldRows):
            self._found = [FoundFile(files.Entry(inputs.origin, "file", 0, uuid.uuid4().hex), {})]
            footers = [inputs]
        else:
            self._found = [*self._history, *find_files(inputs)]
            footers = self._of_each(lambda file: remote_parquet.describe(file.entry) if file.is_parquet() else None)
        own = {files.absolute(path) for path in self.paths[len(self._history) :]} if history else ()
        for path in (file.path for file in self._history if files.absolute(file.path) in own):
            raise EtlError(f"{path}: is both history and input, so later rows would see each of its rows twice")
        self._parquet, self.raw = _opened(self._found, footers, options, Spelling(sought))
        # Thousands of files have a few shapes, and checking one file of each is enough.
        self._shapes = list({(self._shape(file.path), *file.constants): file for file in self._found[::-1]}.values())
        self._shapes.sort(key=self._found.index)
        self.names = list(dict.fromkeys(name for file in self._shapes for name in self._names_in(file.path)))
        self.names += dict.fromkeys(key for file in self._shapes for key in file.constants if key not in self.names)
        if not self.names:
            raise EtlError(f"{self._found[0].path}: is empty")
        if len(self.names) > MAX_COLUMNS:
            raise EtlError(f"{self._found[0].path}: has more columns than the limit of {MAX_COLUMNS:,}")
        self.declared = by_column(options.types, self.names, "types", strict=not fitted)
        if isinstance(options.null_values, dict):
            by_column(options.null_values, self.names, "null_values", strict=not fitted)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._found]

    @property
    def stored_paths(self) -> list[str]:
        return [] if self._held else self.paths

    @property
    def sizes(self) -> dict[str, int]:
        return {file.path: file.entry.size for file in self._found}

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

    def _of_each[T](self, function: Callable[[FoundFile], T]) -> list[T]:
        if not any(map(files.is_remote, self.paths)):
            return list(map(function, self._found))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(function, self._found))

    def expect(self, fitted: Sequence[Field]) -> None:
        """Read text and folder names as the fit did, so that "12" stays a string if its column was one."""
        typed = {x for file in self._shapes if not self._is_text(file.path) for x in self._names_in(file.path)}
        free = set(self.names) - typed - self.declared.keys()
        for field in (field for field in fitted if field.name in free and not pa.types.is_null(field.element)):
            if self.raw and field.name in self.raw.seen and self.raw.expect(field.name, field.element):
                self._expected[field.name] = field.type
            elif not pa.types.is_integer(field.type):
                self.declared[field.name] = dtypes.name_of(field.type)

    def sampled_fields(self, columns: Sequence[str], keys: Collection[str], certain: bool) -> list[Field]:
        """`fields`, with the types that the first rows of text suggest. Only a string is `certain` not to widen."""
        sampled = self.raw.sampled(columns if certain else self.names, self.declared, keys) if self.raw else {}

        def typed(field: Field) -> Field:
            seen = sampled.get(field.name)
            if seen is None or not pa.types.is_null(field.element) or (certain and seen.fits != ["string"]):
                return field
            return Field(
                field.name, dtypes.with_element(field.type, declared_type(seen.type_name)), type_reason=seen.reason
            )

        return list(map(typed, self.fields(columns)))

    def fields(self, columns: Sequence[str] = ()) -> list[Field]:
        """Every column. Those in `columns` must be in every file, in types that widen to one.

        An undeclared column of a text file has the type `null` until parsing has seen its values.
        """
        needed, seen = set(columns), self.raw.seen if self.raw else {}
        reasons = {name: each.reason for name, each in seen.items() if each.type_name == "string"}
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

    def dataset(self, parsed: Mapping[str, list[Stored]], fields: Sequence[Field], columns: Sequence[str]) -> Dataset:
        """`parsed` has the parts of each raw file."""
        all_files, rows_per_input, types = [], [], {field.name: field.type for field in fields}
        for found in self._found:
            lacking = columns if self._has_sparse_rows(found.path) else self._may_lack.get(found.path, ())
            rows, constants = 0, dict.fromkeys(lacking) | found.constants
            parts = parsed.get(found.path)
            own = {name: types[name] for name in parts[0].names} if parts else {}
            for file in [self._parquet[found.path]] if parts is None else [part.as_file(own) for part in parts]:
                all_files.append(replace(file, origin=found.path, origin_row=rows, constants=constants))
                rows += file.rows
            rows_per_input.append(rows)
        past = len(self._history)
        return Dataset(
            all_files, {name: types[name] for name in columns}, rows_per_input[past:], sum(rows_per_input[:past])
        )

    def fingerprint(self) -> list[tuple[str, int, str]]:
        described = [(files.absolute(entry.path), entry.size, entry.version) for entry, _ in self._found]
        return [*described, ("history", len(self._history), "")]

    def _shape(self, path: str) -> object:
        return (
            id(self._parquet[path].types)
            if path in self._parquet
            else (self._is_text(path), *self._names_in(path).items())
        )

    def _names_in(self, path: str) -> Mapping[str, pa.DataType]:
        return self.raw.files[path].types if self.raw and path not in self._parquet else self._parquet[path].types

    def _is_text(self, path: str) -> bool:
        return self.raw is not None and path in self.raw.files and self.raw.files[path].is_text

    def _has_sparse_rows(self, path: str) -> bool:
        return self.raw is not None and path in self.raw.files and self.raw.files[path].has_sparse_rows

    def _type_of(self, name: str, needed: bool) -> pa.DataType:
        dtype, source = pa.null(), ""
        for (path, *_), partition_values in self._shapes:
            names = self._names_in(path)
            if name in names:
                found = self._stored_type(path, name)
            elif name in partition_values:
                found = _type_of_constants([file.constants[name] for file in self._found if name in file.constants])
            elif needed and names and name not in self._may_lack.get(path, ()) and not self._has_sparse_rows(path):
                raise BadColumn(f'{path}: has no column "{name}"; {suggestion(name, names)}', name)
            else:
                continue
            if name in self.declared:
                dtype = found if pa.types.is_list(found) else dtype
                continue
            if (wide := dtypes.widen(dtype, found)) is None and needed:
                raise BadColumn(
                    f'{path}: column "{name}" is {dtypes.name_of(found)}, but {dtypes.name_of(dtype)} in {source}; '
                    "to read them as one, declare the type in input.types",
                    name,
                )
            if wide is not None and wide != dtype:
                dtype, source = wide, path
        if name not in self.declared:
            return dtype
        declared = declared_type(self.declared[name])
        return declared if pa.types.is_list(declared) else dtypes.with_element(dtype, declared)

    def _stored_type(self, path: str, name: str) -> pa.DataType:
        if self.raw and self._is_text(path):
            dtype, fitted = self.raw.type_of(path, name), dtypes.element(self._expected.get(name, pa.null()))
            # Text has no unit or time zone of its own.
            return dtypes.with_element(dtype, fitted) if pa.types.is_timestamp(fitted) else dtype
        stored, declared = self._names_in(path)[name], self.declared.get(name, "")
        if is_for_text(declared) and not (stored in (declared_type(declared), pa.null()) or dtypes.is_time(stored)):
            raise EtlError(
                f'{path}: column "{name}" is {dtypes.name_of(stored)}, and {declared} applies only to text files; '
                "Cast reads times from other files, and `etl split --workflow` writes them as times"
            )
        return stored


def _opened(
    found: Sequence[FoundFile], footers: Sequence[ParquetFile | None], options: InputOptions, spelling: Spelling
) -> tuple[dict[str, ParquetFile], "RawInput | None"]:
    parquet, raw_files, respelt = {}, list[Any](), dict[int, dict[str, Any]]()
    for file, footer in zip(found, footers, strict=True):
        if footer is None:
            from etlcli.io.raw.formats import open_raw  # Arrow's compute module is slow to import.

            raw_files.append(open_raw(file.entry, options, spelling, raw_files[-1] if raw_files else None))
            continue
        if id(footer.types) not in respelt:  # Files of one schema go on sharing their types.
            respelt[id(footer.types)] = {} if isinstance(footer, HeldRows) else _respelt(footer, spelling)
        parquet[file.path] = replace(footer, **changes) if (changes := respelt[id(footer.types)]) else footer
    if not raw_files:
        return parquet, None
    from etlcli.io.raw.conversion import RawInput

    return parquet, RawInput(raw_files, options)


def _respelt(file: ParquetFile, spelling: Spelling) -> dict[str, Any]:
    stored = dict(zip(spelling.of(list(file.types)), file.types, strict=True))
    leaves = {
        name: file.leaves.get(old) or Leaf((old,), file.types[old], old)
        for name, old in stored.items()
        if name != old or old in file.leaves
    }
    types = {name: file.types[old] for name, old in stored.items()}
    return {} if types.keys() == file.types.keys() else {"types": types, "leaves": leaves}


def _type_of_constants(values: list[str | None]) -> pa.DataType:
    from etlcli.io.raw import inference

    text = inference.text_array(values)
    # Readers get a folder's name as text, and only cast it.
    inferred = inference.infer(text, ["null", "int64", "string"], True, inference.Notation())
    return inferred.values.type if inferred.is_verbatim else pa.string()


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
    raise BadColumn(
        f"{path}: {found.described()}, but it was {dtypes.name_of(fitted.type)} in the fit; "
        f"to convert it, pass --input 'types={{{fitted.name}: {dtypes.name_of(fitted.type)}}}'",
        fitted.name,
    )
