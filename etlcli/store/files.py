"""Files by path or fsspec URL. A failed call to a store is tried again."""

import hashlib
import io
import json
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from glob import iglob
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from etlcli.errors import EtlError, how_to_install

PARTIAL_SUFFIX = ".etl-partial"

_RETRY_SECONDS = (0.5, 2.0, 5.0)
_FINAL_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, NotADirectoryError, IsADirectoryError)
_SECRET = re.compile(r"://[^/:]*:(?!\d+/)[^@]*@|\?[^/]*=")  # A password may hold a slash, as AWS's do.
_SAMPLES = 16
_HASHED_AT_ONCE = 4 << 20
_LOCAL = LocalFileSystem()


class Entry(NamedTuple):
    path: str
    kind: str  # "file", "directory" or another
    size: int
    version: str  # changes when the content does


def is_remote(path: str) -> bool:
    return "://" in path


def checked(path: str) -> str:
    """A path from the user. Secrets are refused at the door, so no message or file can ever hold one."""
    path = path.removeprefix("file://")
    if not is_remote(path):
        return path
    if _SECRET.search(path):
        raise EtlError(
            "a URL holds a password or a query; give credentials in the environment or in fsspec's configuration"
        )
    return path.rstrip("/")


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def _call[T](path: str, action: Callable[[Any, str], T]) -> T:
    if not is_remote(path):
        return action(_LOCAL, path)
    try:
        store, inner = url_to_fs(path, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        advice = how_to_install("s3") if path.startswith("s3") else error
        raise EtlError(f"{path}: this kind of store is not installed: {advice}") from None
    waits = iter(_RETRY_SECONDS)
    while True:
        try:
            return action(store, inner)
        except _FINAL_ERRORS as error:
            raise type(error)(f"{path}: {error}") from None
        except Exception as error:  # Each store's client has exceptions of its own.
            if (wait := next(waits, None)) is None:
                raise OSError(f"{path}: {type(error).__name__}: {error}") from None
            time.sleep(wait)


def _entry(path: str, info: dict[str, Any]) -> Entry:
    stamps = (info.get(name) for name in ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified"))
    return Entry(path, info["type"], info.get("size") or 0, str(next(filter(None, stamps), "")))


def describe(path: str) -> Entry | None:
    try:
        return entry(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def entry(path: str) -> Entry:
    return _entry(path, _call(path, lambda store, inner: store.info(inner)))


def exists(path: str) -> bool:
    return describe(path) is not None


def children(folder: str) -> list[Entry]:
    """What is directly in the folder; nothing if there is no such folder."""

    def listed(store: Any, inner: str) -> list[Entry]:
        infos = [info for info in store.ls(inner, detail=True) if info["name"].rstrip("/") != inner]
        return [_entry(f"{folder.rstrip('/')}/{info['name'].rstrip('/').rpartition('/')[2]}", info) for info in infos]

    try:
        if is_remote(folder):
            return _call(folder, listed)
        paths = [os.path.join(folder, name) for name in os.listdir(folder)]  # fsspec's listing does not follow links.
        return [describe(path) or Entry(path, "link", 0, "") for path in paths]
    except (FileNotFoundError, NotADirectoryError):
        return []


def names_under(folder: str) -> list[str]:
    """Every file at any depth, relative to the folder."""

    def found(store: Any, inner: str) -> list[str]:
        prefix = absolute(inner) if store is _LOCAL else inner
        return sorted(name[len(prefix) + 1 :] for name in store.find(inner) if name.startswith(prefix + "/"))

    return _call(folder, found)


def glob(pattern: str) -> list[Entry]:
    if not is_remote(pattern):  # fsspec's would make the paths absolute, and pass over linked folders.
        return [describe(path) or Entry(path, "link", 0, "") for path in iglob(pattern, recursive=True)]

    def matched(store: Any, inner: str) -> list[Entry]:
        found = store.glob(inner, detail=True).items()
        return [_entry(pattern.removesuffix(inner) + name.rstrip("/"), info) for name, info in found]

    return _call(pattern, matched)


def read_bytes(path: str, start: int | None = None, end: int | None = None) -> bytes:
    return _call(path, lambda store, inner: store.cat_file(inner, start=start, end=end))


def fingerprint(entry: Entry, sampled_bytes: int) -> str:
    """Of a file's content: its size, and that many bytes from all over it, or all of them if it has no more."""
    length = sampled_bytes // _SAMPLES
    starts = [(entry.size - length) * i // (_SAMPLES - 1) for i in range(_SAMPLES)]
    spans = [(at, length) for at in starts] if entry.size > sampled_bytes else [(0, entry.size)]
    digest = hashlib.sha256(str(entry.size).encode())
    with open_stream(entry.path, entry.size, buffer_bytes=length) as stream:
        for start, count in spans:
            stream.seek(start)
            digest.update(stream.read(count))
    return digest.hexdigest()[:32]


def sha256(entry: Entry) -> str:
    digest = hashlib.sha256()
    for start in range(0, entry.size, _HASHED_AT_ONCE):
        digest.update(read_bytes(entry.path, start, min(start + _HASHED_AT_ONCE, entry.size)))
    return digest.hexdigest()


def open_stream(path: str, size: int, buffer_bytes: int = 1 << 18) -> IO[bytes]:
    return io.BufferedReader(_Requested(path, size), buffer_bytes) if is_remote(path) else open(path, "rb")


class _Requested(io.RawIOBase):
    """Each read is a request of its own, which can be tried again."""

    def __init__(self, path: str, size: int) -> None:
        self._path, self._size, self._at = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, target: Any) -> int:
        end = min(self._at + len(target), self._size)
        content = read_bytes(self._path, self._at, end) if self._at < end else b""
        target[: len(content)], self._at = content, self._at + len(content)
        return len(content)


def download(path: str, target: str) -> None:
    _call(path, lambda store, inner: store.get_file(inner, target))


def write_bytes(path: str, content: bytes, sync: bool = False) -> None:
    with writing(path, sync=sync) as local:
        Path(local).write_bytes(content)


def write_pieces(path: str, pieces: Iterable[Any]) -> None:
    """Of anything with a buffer, such as arrays."""
    with writing(path, sync=True) as local, open(local, "wb") as file:
        file.writelines(pieces)


def write_json(path: str, data: object) -> None:
    write_bytes(path, f"{json.dumps(data, indent=2)}\n".encode(), sync=True)


def create_exclusively(path: str, content: bytes) -> bool:
    def created(store: Any, inner: str) -> bool:
        try:
            store.pipe_file(inner, content, mode="create")
        except OSError:  # s3fs reports a failed precondition as an invalid argument.
            if not store.exists(inner):
                raise
            return False
        return True

    return _call(path, created)


def copy(path: str, target: str) -> None:
    """Within one store."""
    _call(path, lambda store, inner: store.cp_file(inner, url_to_fs(target)[1]))


def remove(folder: str, names: Sequence[str] | None = None) -> None:
    """The named files of a folder, or all of it. What is not there is no error."""
    if names is None and not is_remote(folder):
        with suppress(FileNotFoundError):
            _LOCAL.rm(folder, recursive=True)
        return
    for name in names_under(folder) if names is None else names:
        with suppress(FileNotFoundError):
            _call(f"{folder}/{name}", lambda store, inner: store.rm_file(inner))


def make_folder(path: str, parents: bool = False) -> None:
    """Tasks make only the last level, so one that outlives its run cannot bring a removed folder back."""
    if not is_remote(path):
        Path(path).mkdir(parents=parents, exist_ok=True)


@contextmanager
def temporary(near: str | None) -> Iterator[str]:
    """A local file, in the folder `near` if that is local."""
    with tempfile.NamedTemporaryFile(dir=near if near and not is_remote(near) else None) as file:
        yield file.name


@contextmanager
def writing(path: str, near: str | None = None, sync: bool = False) -> Iterator[str]:
    """A local file that becomes `path` if the block succeeds. With `sync`, that outlasts a power cut."""
    if is_remote(path):
        with temporary(near) as local:
            yield local
            _call(path, lambda store, inner: _upload(store, local, inner))
        return
    # The name is unique because a cluster may run one task twice at once.
    local = f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    try:
        yield local
        if sync:
            flush(local)
        os.replace(local, path)
    finally:
        Path(local).unlink(missing_ok=True)


def flush(local: str) -> None:
    with open(local, "rb") as file:
        os.fsync(file)


def _upload(store: Any, local: str, inner: str) -> None:
    if "s3" in store.protocol:
        store.put_file(local, inner, chunksize=16 << 20, max_concurrency=2)  # The defaults hold 500 MB.
    else:
        store.makedirs(inner.rpartition("/")[0], exist_ok=True)
        store.put_file(local, inner)
