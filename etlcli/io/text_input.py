"""Text files, parsed into temporary Parquet so that every pass and both devices read one format."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from etlcli.backends import arrow_parquet
from etlcli.backends.files import PLAIN_ENCODED, Encoding
from etlcli.errors import EtlError
from etlcli.io import text_types
from etlcli.io.options import InputOptions, by_column
from etlcli.io.text_file import TextFile
from etlcli.progress import Advance
from etlcli.store import files


class Inferred(NamedTuple):
    type_name: str = "null"
    reason: str = ""  # for a string, the value that made it one


class ParsedFile(NamedTuple):
    """JSON data."""

    parts: list[str]
    inferred: dict[str, Inferred]  # at the end of the file
    narrowest: dict[str, str]  # the first type other than null that each undeclared column was written in


@dataclass(frozen=True)
class TextParser:
    columns: Sequence[str]
    declared: Mapping[str, str]
    keys: Collection[str]  # columns whose values are told apart exactly
    inferred: Mapping[str, Inferred]  # so far
    null_values: Mapping[str, list[str]]
    decimal: str

    def parse(self, file: TextFile, folder: str, batch_bytes: int, threads: int, advance: Advance) -> ParsedFile:
        names = [name for name in self.columns if name in file.names]
        parsed = ParsedFile([], {name: self.inferred[name] for name in names if name not in self.declared}, {})
        done = 0
        for batch in file.batches(names, folder, batch_bytes, threads):
            arrays = [self.column(batch[name], name, parsed.inferred, file, done) for name in names]
            for name, (type_name, _) in parsed.inferred.items():
                if type_name != "null":
                    parsed.narrowest.setdefault(name, type_name)
            typed = pa.RecordBatch.from_arrays(arrays, names=names) if names else batch
            parsed.parts.append(f"{folder}/{uuid.uuid4().hex}.parquet")
            with files.writing(parsed.parts[-1], folder) as local:
                schema = pa.schema(field.with_metadata(PLAIN_ENCODED) for field in typed.schema)
                arrow_parquet.write(local, schema, [typed], Encoding())
            done += len(batch)
            advance(len(batch))
        return parsed

    def column(
        self, text: pa.Array, name: str, inferred: dict[str, Inferred], file: TextFile, first_row: int
    ) -> pa.Array:
        """The typed values. An undeclared column's entry in `inferred` widens as they need."""
        if spellings := self.null_values.get(name):
            text = pc.if_else(pc.is_in(text, pa.array(spellings)), pa.nulls(len(text), pa.string()), text)
        if name in self.declared:
            return self._declared_column(text, name, file, first_row)
        before = inferred[name].type_name

        def infer(part: pa.Array) -> tuple[str, pa.Array]:
            return text_types.infer(part, before, name in self.keys, self.decimal)

        type_name, values = infer(text)
        if type_name == "string" != before:
            row = text_types.first_failure(text, lambda part: infer(part)[0] == "string")
            place = f"{file.origin}, row {first_row + row + 1:,}"
            reason = f"it holds {_quoted(text, row)} at {place}; see input.types and input.null_values"
            inferred[name] = Inferred(type_name, reason)
        elif type_name != before:
            inferred[name] = Inferred(type_name)
        return values

    def _declared_column(self, text: pa.Array, name: str, file: TextFile, first_row: int) -> pa.Array:
        type_name = self.declared[name]
        values = text_types.parse(text, type_name, self.decimal)
        if values is None:
            row = text_types.first_failure(text, lambda part: text_types.parse(part, type_name, self.decimal) is None)
            raise EtlError(
                f'{file.origin}:{file.line_of(first_row + row)}: column "{name}" holds {_quoted(text, row)}, which is '
                f"not {type_name}; if it means missing, list it in input.null_values"
            )
        return values


class TextInput:
    """The text files of one input. They share their columns' types."""

    def __init__(self, entries: Sequence[files.Entry], options: InputOptions) -> None:
        self.files = {entry.path: TextFile(entry, options) for entry in entries}
        names = list(dict.fromkeys(name for file in self.files.values() for name in file.names))
        self._decimal = options.decimal
        nulls = options.null_values if isinstance(options.null_values, dict) else {"*": options.null_values}
        self._null_values = by_column(nulls, names, "null_values", strict=bool(names))
        self.inferred = dict.fromkeys(names, Inferred())

    def parser(self, columns: Sequence[str], declared: Mapping[str, str], keys: Collection[str]) -> TextParser:
        return TextParser(columns, declared, keys, dict(self.inferred), self._null_values, self._decimal)

    def sampled(self, declared: Mapping[str, str], keys: Collection[str]) -> dict[str, Inferred]:
        """A first idea of the undeclared types, from the top of the first file."""
        inferred = {name: Inferred() for name in self.inferred if name not in declared}
        if file := next((file for file in self.files.values() if file.has_rows), None):
            parser, rows = self.parser(file.names, declared, keys), file.sample()
            for i, name in enumerate(file.names):
                if name in inferred:
                    text = [(row[i] or None) if i < len(row) <= len(file.names) else None for row in rows]
                    parser.column(pa.array(text, pa.string()), name, inferred, file, 0)
        return inferred

    def stale(self, parsed: Mapping[str, ParsedFile]) -> list[str]:
        """Take in what the files showed. Returns those that must be parsed again, as a column has since widened."""
        for file in parsed.values():
            for name, found in file.inferred.items():
                self.inferred[name] = max(self.inferred[name], Inferred(*found), key=lambda x: text_types.width(x[0]))
        return [
            path
            for path, file in parsed.items()
            if any(type_name != self.inferred[name].type_name for name, type_name in file.narrowest.items())
        ]


def _quoted(text: pa.Array, row: int) -> str:
    value: str = text[row].as_py()
    return repr(value if len(value) <= 60 else value[:57] + "...")
