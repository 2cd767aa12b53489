"""From the user's files, folders and globs to a list of files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from etlcli.errors import EtlError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class FoundFile(NamedTuple):
    path: str
    constants: dict[str, str | None]  # from the key=value folders that it is in

    def is_parquet(self) -> bool:
        with open(self.path, "rb") as file:
            return self.path.endswith(".parquet") or file.read(4) == b"PAR1"


def find_files(inputs: Sequence[str]) -> list[FoundFile]:
    """Inputs in the order given; within each, in natural order and without names that start with `_` or `.`."""
    found: list[FoundFile] = []
    for given in inputs:
        if "://" in given:
            raise EtlError(f"{given.partition('://')[0]}:// inputs cannot be read; give a local path")
        if os.path.exists(given):
            matches = [given]
        else:
            matches = [path for path in glob.glob(given, recursive=True) if not _matches_hidden(path, given)]
            if not matches:
                raise EtlError(f"{given}: no such file or folder")
        # `**` matches a folder and also the files in it.
        paths = sorted({path for match in matches for path in _files_under(match)}, key=_natural_order)
        if not paths:
            raise EtlError(f"{given}: holds no files, except for names that start with _ or .")
        found += [FoundFile(path, _partition_values(path)) for path in paths]
    return found


def _files_under(path: str) -> Iterator[str]:
    if os.path.isdir(path):
        for name in os.listdir(path):
            if not _is_hidden(name):
                yield from _files_under(os.path.join(path, name))
    elif os.path.isfile(path):
        yield os.path.normpath(path)
    else:
        raise EtlError(f"{path}: is a pipe or a broken link; etl reads its input more than once, so it needs a file")


def _is_hidden(name: str) -> bool:
    return name.startswith(("_", "."))


def _matches_hidden(path: str, pattern: str) -> bool:
    return any(_is_hidden(part) and part not in Path(pattern).parts for part in Path(path).parts)


def _natural_order(path: str) -> tuple[list[list[str | int]], str]:
    split = (re.split(r"([0-9]+)", part) for part in Path(path).parts)
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(pieces)] for pieces in split], path


def _partition_values(path: str) -> dict[str, str | None]:
    folders = list(takewhile(lambda name: "=" in name[1:], reversed(Path(path).parent.parts)))
    pairs = (map(unquote, folder.split("=", 1)) for folder in reversed(folders))
    return {key: None if value in (_HIVE_NULL, "") else value for key, value in pairs}
