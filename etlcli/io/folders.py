"""Output folders that are complete or absent."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from etlcli.errors import EtlError

_CONTENTS = ".etl-contents.json"
"""Lists what etl wrote, so that --overwrite deletes nothing else."""


@dataclass(frozen=True)
class Draft:
    folder: Path  # becomes the output
    scratch: Path  # on the same disk, and always removed


def part_name(number: int) -> str:
    return f"part_{number:05}.parquet"


@contextmanager
def new_folder(path: Path, overwrite: bool, inputs: Iterable[str | Path] = ()) -> Iterator[Draft]:
    """Build a folder beside `path`, and rename it into place if the block succeeds."""
    target = path.resolve()
    for given in inputs:
        if target in Path(given).resolve().parents:
            raise EtlError(f"{path}: holds {given}, which this run reads; write somewhere else")
    _require_replaceable(path, overwrite)
    work = target.with_name(f".{target.name}.etl-partial")
    with _locked(work, path):
        draft, replaced = Draft(work / "new", work / "scratch"), work / "old"
        if replaced.exists() and (draft.folder / _CONTENTS).exists() and not target.exists():
            replaced.rename(target)  # A run was killed between its two renames.
            _require_replaceable(path, overwrite)
        for leftover in work.iterdir():
            shutil.rmtree(leftover)
        draft.folder.mkdir()
        draft.scratch.mkdir()
        yield draft
        (draft.folder / _CONTENTS).write_text(json.dumps(_contents(draft.folder)))
        _require_replaceable(path, overwrite)
        if target.exists():
            target.rename(replaced)
        try:
            draft.folder.rename(target)
        finally:
            if replaced.exists() and not target.exists():
                replaced.rename(target)


@contextmanager
def _locked(work: Path, path: Path) -> Iterator[None]:
    """The lock dies with the process, so what a killed run left is known to be free."""
    try:
        work.mkdir(parents=True, exist_ok=True)
        handle = os.open(work, os.O_RDONLY)
    except OSError as error:
        raise EtlError(f"{path}: cannot be created: {error.strerror}") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EtlError(f"{path}: another etl run is writing it") from None
        try:
            yield
        finally:
            shutil.rmtree(work, ignore_errors=True)
    finally:
        os.close(handle)


def _require_replaceable(path: Path, overwrite: bool) -> None:
    if os.path.ismount(path.resolve()) or path.resolve() == Path.cwd():
        raise EtlError(f"{path}: is a mount point or the current folder, so it cannot be replaced; name one inside it")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not (path / _CONTENTS).is_file():
        raise EtlError(f"{path}: exists and was not written by etl, so not even --overwrite replaces it")
    if not overwrite:
        raise EtlError(f"{path}: exists; pass --overwrite to replace it")
    if added := set(_contents(path)) - set(json.loads((path / _CONTENTS).read_text())):
        raise EtlError(f"{path}: holds {min(added)}, which etl did not write; move it away before --overwrite")


def _contents(folder: Path) -> list[str]:
    files = (file for file in folder.rglob("*") if file.is_symlink() or not file.is_dir())
    return sorted(str(file.relative_to(folder)) for file in files if file.name != _CONTENTS)
