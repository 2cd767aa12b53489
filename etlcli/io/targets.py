"""Puts a finished draft in the output's place: by renaming on a disk, and under a marker on an object store."""

import fcntl
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from etlcli.errors import EtlError
from etlcli.store import files

CONTENTS_FILE = ".etl-contents.json"
"""Lists what etl wrote, so that --overwrite deletes nothing else."""
INCOMPLETE_FILE = "_INCOMPLETE"
"""On a store, there while files are being moved in. Creating it is also the lock."""
_WRITTEN_LAST = ("manifest.json", "_schema.json")


def target_at(path: str) -> "Target":
    return _StoreTarget(path, path) if files.is_remote(path) else _DiskTarget(path, os.path.realpath(path))


def require_complete(folder: str) -> None:
    if files.is_remote(folder) and files.exists(f"{folder}/{INCOMPLETE_FILE}"):
        raise EtlError(f"{folder}: is incomplete: a run is writing it, or was killed and needs --resume")


class Target(ABC):
    is_exclusive: bool
    """Whether `locked` shuts out other runs, so that any other draft is a dead one."""

    def __init__(self, given: str, path: str) -> None:
        self.given, self.path = given, path
        parent, _, name = path.rpartition("/")
        if parent.endswith("/") or os.path.ismount(path) or path == os.getcwd():
            raise EtlError(f"{given}: is a bucket, a mount point or the current folder; name a folder inside it")
        self.work = f"{parent}/.{name}{files.PARTIAL_SUFFIX}"

    def refuse_to_hold(self, inputs: Iterable[str]) -> None:
        for given in inputs if files.exists(self.path) else ():  # Resolving thousands of paths takes a while.
            if (given if files.is_remote(given) else os.path.realpath(given)).startswith(f"{self.path}/"):
                raise EtlError(f"{self.given}: holds {given}, which this run reads; write somewhere else")

    def job(self) -> str | None:
        """The digest of the job whose complete output is here."""
        return self._contents().get("job")

    def _contents(self) -> dict[str, Any]:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            if isinstance(contents := json.loads(files.read_bytes(f"{self.path}/{CONTENTS_FILE}")), dict):
                return contents
        return {}

    def require_replaceable(self, overwrite: bool) -> None:
        require_complete(self.path)
        self._require_own(overwrite)

    def _require_own(self, overwrite: bool) -> list[str]:
        """Returns the files that are here."""
        entry = files.describe(self.path)
        top = (
            {child.path.rpartition("/")[2] for child in files.children(self.path)} - {INCOMPLETE_FILE}
            if entry
            else set()
        )
        if entry is None or (entry.kind == "directory" and not top):
            return []
        if CONTENTS_FILE not in top:
            raise EtlError(f"{self.given}: exists and was not written by etl, so not even --overwrite replaces it")
        if not overwrite:
            raise EtlError(f"{self.given}: exists; pass --overwrite to replace it")
        names = [name for name in files.names_under(self.path) if name not in (CONTENTS_FILE, INCOMPLETE_FILE)]
        # Python leaves a cache beside the module of an export.
        if added := {x for x in names if "__pycache__" not in x.split("/")} - set(self._contents().get("files", ())):
            raise EtlError(
                f"{self.given}: holds {min(added)}, which etl did not write; move it away before --overwrite"
            )
        return names

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]: ...

    def recover(self) -> None:  # noqa: B027
        """Undo what a run that was killed while publishing left half done."""

    @abstractmethod
    def publish(self, attempt: str, names: list[str], job: str, overwrite: bool) -> None: ...


def _listing(names: Iterable[str], job: str | None) -> bytes:
    return json.dumps({"job": job, "files": sorted(names)}).encode()


class _DiskTarget(Target):
    is_exclusive = True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock dies with the process, so what a killed run left is known to be free."""
        try:
            os.makedirs(self.work, exist_ok=True)
            handle = os.open(f"{self.work}/lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise EtlError(f"{self.given}: cannot be created: {error.strerror}") from None
        with os.fdopen(handle):
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise EtlError(f"{self.given}: another etl run is writing it") from None
            if not os.fstat(handle).st_nlink:  # That run ended, and removed this file, just now.
                raise EtlError(f"{self.given}: another etl run is writing it")
            try:
                yield
            finally:
                with suppress(OSError):
                    if os.listdir(self.work) == ["lock"]:
                        os.remove(f"{self.work}/lock")
                        os.rmdir(self.work)

    def recover(self) -> None:
        for replaced in Path(self.work).glob("*/old"):
            if replaced.with_name("new").exists() and not os.path.exists(self.path):
                replaced.rename(self.path)

    def publish(self, attempt: str, names: list[str], job: str, overwrite: bool) -> None:
        new, replaced = f"{self.work}/{attempt}/new", f"{self.work}/{attempt}/old"
        files.write_bytes(f"{new}/{CONTENTS_FILE}", _listing(names, job), sync=True)
        self._require_own(overwrite)
        try:
            if os.path.exists(self.path):
                os.rename(self.path, replaced)
            os.rename(new, self.path)
        finally:
            self.recover()


class _StoreTarget(Target):
    """Runs do not shut each other out. Each builds its own draft, and one at a time moves it in."""

    is_exclusive = False

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def job(self) -> str | None:
        return None if files.exists(f"{self.path}/{INCOMPLETE_FILE}") else super().job()

    def publish(self, attempt: str, names: list[str], job: str, overwrite: bool) -> None:
        new, marker = f"{self.work}/{attempt}/new", f"{self.path}/{INCOMPLETE_FILE}"
        created = files.create_exclusively(marker, attempt.encode())
        if not created and files.read_bytes(marker) != attempt.encode():
            require_complete(self.path)
        try:
            # A run that published first has removed every other draft, the record of it first.
            if not files.exists(f"{self.work}/{attempt}/job.json") or not set(names) <= set(files.names_under(new)):
                raise EtlError(f"{self.given}: another etl run has written it meanwhile")
            old = self._require_own(overwrite or not created)
        except EtlError:
            if created:
                files.remove(self.path, [INCOMPLETE_FILE])
            raise
        files.write_bytes(f"{self.path}/{CONTENTS_FILE}", _listing({*old, *names}, None))
        files.remove(self.path, sorted(old, key=lambda name: not name.endswith(_WRITTEN_LAST)))
        last = sorted((name for name in names if name.endswith(_WRITTEN_LAST)), key=lambda name: "/" not in name)
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda name: files.copy(f"{new}/{name}", f"{self.path}/{name}"), set(names) - set(last)))
        for name in last:
            files.copy(f"{new}/{name}", f"{self.path}/{name}")
        files.write_bytes(f"{self.path}/{CONTENTS_FILE}", _listing(names, job))
        for entry in files.children(self.work):
            if entry.path != f"{self.work}/{attempt}":
                files.remove(entry.path, ["job.json"])
        files.remove(self.path, [INCOMPLETE_FILE])
