"""Text files, parsed into temporary Parquet so that every pass and both devices read one format."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from etlcli.backends import arrow_parquet
from etlcli.backends.files import PLAIN_ENCODED, ParquetFile
from etlcli.errors import EtlError
from etlcli.io import text_types
from etlcli.io.options import InputOptions, by_column
from etlcli.io.text_file import TextFile
from etlcli.progress import Advance, Progress

_VALUES_PER_BATCH = 8_000_000


class TextInput:
    def __init__(self, paths: list[str], options: InputOptions) -> None:
        self.files = {path: TextFile(path, options) for path in paths}
        self.names = list(dict.fromkeys(name for file in self.files.values() for name in file.names))
        self._decimal = options.decimal
        nulls = options.null_values if isinstance(options.null_values, dict) else {"*": options.null_values}
        self._null_values = by_column(nulls, self.names, "null_values", strict=bool(self.names))
        self.inferred = dict.fromkeys(self.names, "null")
        self.reasons: dict[str, str] = {}
        """For each column inferred to be a string, the value that made it so."""

    def infer_from_samples(self, declared: Collection[str], keys: Collection[str]) -> None:
        """A first idea of the types, from the top of the first file."""
        file = next((file for file in self.files.values() if file.sample), None)
        for i, name in enumerate(file.names if file else ()):
            if file and name not in declared:
                text = _strings([fields[i] if i < len(fields) else "" for fields in file.sample])
                self._inferred_column(self._with_nulls(text, name, [""]), name, name in keys, file, 0)

    def parse(
        self, columns: list[str], declared: Mapping[str, str], keys: Collection[str], scratch: Path, progress: Progress
    ) -> dict[str, list[ParquetFile]]:
        """The Parquet files for each text file."""
        estimates = [file.estimated_rows() for file in self.files.values()]
        rows = None if None in estimates else sum(filter(None, estimates))
        while True:
            with progress.stage("parse", rows) as advance:
                parsed = {
                    file.path: self._parse_file(file, columns, declared, keys, scratch / str(number), advance)
                    for number, file in enumerate(self.files.values())
                }
            # A late odd value widens its column, and what came before must then be read again as the new type.
            if all(
                name in declared or pa.types.is_null(dtype) or dtype == pa.type_for_alias(self.inferred[name])
                for files in parsed.values()
                for file in files
                for name, dtype in file.types.items()
                if name in columns
            ):
                return parsed

    def _parse_file(
        self,
        file: TextFile,
        columns: list[str],
        declared: Mapping[str, str],
        keys: Collection[str],
        folder: Path,
        advance: Advance,
    ) -> list[ParquetFile]:
        folder.mkdir(parents=True, exist_ok=True)
        names = [name for name in columns if name in file.names]
        parts: list[ParquetFile] = []
        done = 0
        for batch in file.batches(names, folder, min(_VALUES_PER_BATCH // max(len(names), 1) + 1, 1 << 19)):
            arrays = {}
            for name in names:
                text = self._with_nulls(batch[name], name, [])
                if name in declared:
                    arrays[name] = self._declared_column(text, name, declared[name], file, done)
                else:
                    arrays[name] = self._inferred_column(text, name, name in keys, file, done)
            typed = pa.RecordBatch.from_arrays(list(arrays.values()), names=names) if names else batch
            path = folder / f"{len(parts)}.parquet"
            arrow_parquet.write(path, pa.schema(field.with_metadata(PLAIN_ENCODED) for field in typed.schema), [typed])
            parts.append(replace(arrow_parquet.describe(str(path)), origin=file.path, origin_row=done))
            done += len(batch)
            advance(len(batch))
        return parts

    def _with_nulls(self, text: pa.Array, name: str, also: list[str]) -> pa.Array:
        if spellings := self._null_values.get(name, []) + also:
            return pc.if_else(pc.is_in(text, _strings(spellings)), pa.nulls(len(text), pa.string()), text)
        return text

    def _declared_column(self, text: pa.Array, name: str, type_name: str, file: TextFile, first_row: int) -> pa.Array:
        values = text_types.parse(text, type_name, self._decimal)
        if values is None:
            row = text_types.first_failure(text, lambda part: text_types.parse(part, type_name, self._decimal) is None)
            raise EtlError(
                f'{file.path}:{file.line_of(first_row + row)}: column "{name}" holds {_quoted(text, row)}, which is '
                f"not {type_name}; if it means missing, list it in input.null_values"
            )
        return values

    def _inferred_column(self, text: pa.Array, name: str, is_key: bool, file: TextFile, first_row: int) -> pa.Array:
        before = self.inferred[name]
        self.inferred[name], values = text_types.infer(text, before, is_key, self._decimal)
        if self.inferred[name] == "string" and before != "string":
            row = text_types.first_failure(
                text, lambda part: text_types.infer(part, before, is_key, self._decimal)[0] == "string"
            )
            place = f"{file.path}, row {first_row + row + 1:,}"
            self.reasons[name] = f"it holds {_quoted(text, row)} at {place}; see input.types and input.null_values"
        return values


def _quoted(text: pa.Array, row: int) -> str:
    value: str = text[row].as_py()
    return repr(value if len(value) <= 60 else value[:57] + "...")


def _strings(values: list[str]) -> pa.Array:
    return pa.array(values, pa.string())
