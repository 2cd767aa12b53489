"""The input of a job: its columns and types at once, its rows when asked."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from etlcli import dtypes
from etlcli.backends import arrow_parquet
from etlcli.backends.files import ParquetFile
from etlcli.errors import EtlError, suggestion
from etlcli.fields import Field
from etlcli.io.discovery import find_files
from etlcli.io.options import InputOptions, by_column, declared_type
from etlcli.progress import Progress

if TYPE_CHECKING:
    from etlcli.io.text_input import TextInput


@dataclass(frozen=True)
class Dataset:
    """Parquet files in row order, and the types that their columns are read as."""

    files: list[ParquetFile]
    types: Mapping[str, pa.DataType]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def schema(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema((name, self.types[name]) for name in columns)


class Input:
    def __init__(self, inputs: Sequence[str], options: InputOptions, fitted: bool = False) -> None:
        """Reads footers, and the first lines of text files. After a fit, `types` may name columns that are absent."""
        self._found = find_files(inputs)
        self._parquet = {file.path: arrow_parquet.describe(file.path) for file in self._found if file.is_parquet()}
        self._text: TextInput | None = None
        if text_paths := [file.path for file in self._found if file.path not in self._parquet]:
            from etlcli.io import text_input  # DuckDB is slow to import.

            self._text = text_input.TextInput(text_paths, options)
        self.names = list(dict.fromkeys(name for file in self._found for name in self._names_in(file.path)))
        self.names += dict.fromkeys(key for file in self._found for key in file.constants if key not in self.names)
        if not self.names:
            raise EtlError(f"{self._found[0].path}: is empty")
        self._declared = by_column(options.types, self.names, "types", strict=not fitted)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._found]

    def expect(self, fitted: Mapping[str, pa.DataType], keys: Collection[str]) -> None:
        """Read text and folder names as the fit did, so that "12" stays a string if its column was one."""
        stored = {name for file in self._parquet.values() for name in file.types}
        for name, dtype in fitted.items():
            may_widen = pa.types.is_null(dtype) or (pa.types.is_integer(dtype) and name not in keys)
            if name in self.names and name not in stored and not may_widen:
                wide = pa.int64() if pa.types.is_integer(dtype) and dtype != pa.uint64() else dtype
                self._declared.setdefault(name, dtypes.name_of(wide))

    def sample(self, keys: Collection[str]) -> None:
        """Give the undeclared columns of text files the types that their first rows suggest."""
        if self._text:
            self._text.infer_from_samples(self._declared, keys)

    def fields(self, columns: Sequence[str] = ()) -> list[Field]:
        """Every column. Those in `columns` must be in every file, in types that widen to one.

        An undeclared column of a text file has the type `null` until `sample` or `load` has seen its values.
        """
        needed, reasons = set(columns), self._text.reasons if self._text else {}
        return [
            Field(name, self._type_of(name, name in needed), type_reason=reasons.get(name, "")) for name in self.names
        ]

    def load(self, columns: list[str], keys: Collection[str], scratch: Path, progress: Progress) -> list[ParquetFile]:
        """Text files are parsed into `scratch`. Values of the `keys` columns are told apart exactly."""
        parsed = self._text.parse(columns, self._declared, keys, scratch, progress) if self._text else {}
        return [
            replace(file, constants=found.constants)
            for found in self._found
            for file in (parsed[found.path] if found.path in parsed else [self._parquet[found.path]])
        ]

    def _names_in(self, path: str) -> Collection[str]:
        return self._text.files[path].names if self._text and path not in self._parquet else self._parquet[path].types

    def _type_of(self, name: str, needed: bool) -> pa.DataType:
        dtype, source = pa.null(), ""
        constants = [file.constants[name] for file in self._found if name in file.constants]
        constant_type = _type_of_constants(constants) if constants else None
        for path, partition_values in self._found:
            names = self._names_in(path)
            if name in names:
                found = self._stored_type(path, name)
            elif name in partition_values:
                found = constant_type
            elif needed and names:
                raise EtlError(f'{path}: has no column "{name}"; {suggestion(name, names)}')
            else:
                continue
            if name in self._declared:
                continue
            if (wide := dtypes.widen(dtype, found)) is None and needed:
                raise EtlError(
                    f'{path}: column "{name}" is {dtypes.name_of(found)}, but {dtypes.name_of(dtype)} in {source}; '
                    "to read them as one, declare the type in input.types"
                )
            if wide is not None and wide != dtype:
                dtype, source = wide, path
        return declared_type(self._declared[name]) if name in self._declared else dtype

    def _stored_type(self, path: str, name: str) -> pa.DataType:
        if self._text and path not in self._parquet:
            return dtypes.from_name(self._text.inferred[name])
        stored, declared = self._parquet[path].types[name], self._declared.get(name, "")
        if dtypes.is_text(stored) and (declared == "hex" or declared.startswith("timestamp:")):
            raise EtlError(f'{path}: column "{name}" is declared as {declared}, which applies only to text files')
        return stored


def _type_of_constants(values: list[str | None]) -> pa.DataType:
    from etlcli.io import text_types  # Arrow's compute module is slow to import.

    return text_types.infer(pa.array(values, pa.string()), "null", True, ".")[1].type
