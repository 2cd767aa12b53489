"""From the user's files, folders, globs and URLs to a list of files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from etlcli.errors import EtlError
from etlcli.io.schema import SCHEMA_FILE, OutputSchema
from etlcli.io.targets import require_complete
from etlcli.store import files
from etlcli.store.files import Entry

HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class FoundFile(NamedTuple):
    entry: Entry
    constants: dict[str, str | None]  # from the key=value folders that it is in

    @property
    def path(self) -> str:
        return self.entry.path

    def is_parquet(self) -> bool:
        return self.path.endswith(".parquet") or (self.entry.size > 4 and files.read_bytes(self.path, 0, 4) == b"PAR1")


def find_files(inputs: Sequence[str]) -> list[FoundFile]:
    """Inputs in the order given; within each, in natural order and without names that start with `_` or `.`."""
    found: list[FoundFile] = []
    for given in map(files.checked, inputs):
        if entry := files.describe(given):
            matches = [entry]
        elif not (matches := [match for match in files.glob(given) if not _matches_hidden(match.path, given)]):
            raise EtlError(f"{given}: no such file or folder")
        # `**` matches a folder and also the files in it.
        entries = {entry.path: entry for match in matches for entry in _files_under(match)}
        for folder in {given if entry else "", *(path.rpartition("/")[0] for path in entries)}:
            require_complete(folder)
        if not entries:
            raise EtlError(f"{given}: holds no files, except for names that start with _ or .")
        if entry and entry.kind == "directory":
            _require_readable(given)
        found += [FoundFile(entries[path], _partition_values(path)) for path in sorted(entries, key=_natural_order)]
    return found


def _require_readable(folder: str) -> None:
    """Bare records would be taken for text."""
    with suppress(OSError, ValueError):
        written = OutputSchema.model_validate_json(files.read_bytes(f"{folder}/{SCHEMA_FILE}")).format
        if written in ("hugectr-raw", "npy", "tfrecord"):
            raise EtlError(f"{folder}: has the format {written}, which only its trainer reads; etl reads Parquet")


def _files_under(entry: Entry) -> Iterator[Entry]:
    if entry.kind == "directory":
        for child in files.children(entry.path):
            if not _is_hidden(child.path.rpartition("/")[2]):
                yield from _files_under(child)
    elif entry.kind == "file":
        yield entry
    else:
        raise EtlError(
            f"{entry.path}: is a pipe or a broken link; etl reads its input more than once, so it needs a file"
        )


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def _matches_hidden(path: str, pattern: str) -> bool:
    return any(_is_hidden(part) and part not in pattern.split("/") for part in path.split("/"))


def _natural_order(path: str) -> tuple[list[list[str | int]], str]:
    return list(map(_words_and_numbers, path.split("/"))), path


@lru_cache(64)  # Thousands of files share their folders.
def _words_and_numbers(name: str) -> list[str | int]:
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"([0-9]+)", name))]


def _partition_values(path: str) -> dict[str, str | None]:
    folders = list(takewhile(lambda name: "=" in name[1:], reversed(path.split("/")[:-1])))
    pairs = (map(unquote, folder.split("=", 1)) for folder in reversed(folders))
    return {key: None if value == HIVE_NULL else value for key, value in pairs}
