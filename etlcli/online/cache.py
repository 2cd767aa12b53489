"""Arrays that are worked out once on a machine, and then mapped into every process that needs them.

They are kept apart from the fitted workflow, which may be read-only, and whose every byte is checked before it is used.
"""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from etlcli import __version__
from etlcli.backends.column import Array
from etlcli.store import files

_KEPT_SECONDS = 7 * 86_400


def cached_folder(identity: str, build: Callable[[Path], None]) -> Path:
    """`build` fills the folder unless it is there already. Raises OSError if the cache cannot be written."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "etl")
    home = Path(os.environ.get("ETL_CACHE_DIR") or home).absolute()
    folder = home / f"etl-{hashlib.sha256(f'{__version__} {identity}'.encode()).hexdigest()[:32]}"
    if not folder.exists():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the vocabularies' keys.
        with open(folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Workers start together, and one builds for all.
            if not folder.exists():
                _remove_unused(home)
                _build(folder, build)
    with suppress(OSError):
        folder.touch()
    return folder


def _build(folder: Path, build: Callable[[Path], None]) -> None:
    shutil.rmtree(draft := folder.with_suffix(files.PARTIAL_SUFFIX), ignore_errors=True)
    try:
        draft.mkdir()
        build(draft)
        for path in draft.rglob("*.*"):
            files.flush(str(path))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _remove_unused(home: Path) -> None:
    """A process that has one mapped keeps it."""
    for entry in home.glob(f"etl-{'[0-9a-f]' * 32}*"):
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - _KEPT_SECONDS:
                if entry.is_dir():  # Renamed first, so that nobody finds half of it.
                    shutil.rmtree(entry.rename(entry.with_suffix(".old")))
                else:
                    entry.unlink()


def mapped(identity: str, compute: Callable[[], Mapping[str, Array]]) -> dict[str, Array]:
    def save(folder: Path) -> None:
        for name, array in compute().items():
            np.save(folder / name, array)

    # Copy-on-write pages are shared all the same, and read-only arrays would make Numba compile every kernel again.
    return {path.stem: np.asarray(np.load(path, "c")) for path in cached_folder(identity, save).glob("*.npy")}
