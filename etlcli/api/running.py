"""How the API's calls run: the command line's flags as keyword arguments, and folders that clear themselves away."""

import logging
import shutil
import sys
import tempfile
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from pydantic import TypeAdapter, ValidationError

from etlcli.engine.settings import Settings
from etlcli.errors import EtlError, suggestion
from etlcli.io.formats import FormatName
from etlcli.io.output import OutputOptions
from etlcli.progress import Progress


class How(TypedDict, total=False):
    device: Literal["auto", "cpu", "gpu"]
    workers: int
    batch_rows: int
    memory_limit: int | str
    gpu_memory_limit: int | str
    spill_dir: str
    scheduler: str
    gpus: str
    profile: bool


class Layout(TypedDict, total=False):
    format: FormatName
    shuffle: bool
    seed: int
    files: int | Literal["per-input"]
    partition_by: Sequence[str]
    row_group_rows: int
    codec: Literal["none", "snappy", "zstd", "gzip", "lz4"]


class HowAndLayout(How, Layout, total=False):
    pass


class _Logged(Progress):
    def note(self, message: str) -> None:
        logging.getLogger("etlcli").info("%s", message)

    def show(self, lines: list[str]) -> None:
        print(*lines, sep="\n", file=sys.stderr)

    def warn(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def _checked(given: Any, kind: Any) -> dict[str, Any]:
    for name, value in given.items():
        if name not in kind.__annotations__:
            raise EtlError(f'there is no setting "{name}" here; {suggestion(name, kind.__annotations__)}')
        try:
            TypeAdapter(kind.__annotations__[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise EtlError(f"{name} {error.errors()[0]['msg'].removeprefix('Input ')}, not {value!r}") from None
        if type(value) is int and value < (name != "seed"):
            raise EtlError(f"{name} cannot be {value}")
    return dict(given)


def settings_of(how: How) -> Settings:
    from dask.utils import parse_bytes  # Serving needs no Dask.

    given = _checked(how, How)
    try:
        given |= {name: parse_bytes(size) for name, size in given.items() if name.endswith("memory_limit")}
    except ValueError as error:
        raise EtlError(f"a memory limit is a size such as 800MB or 2GiB: {error}") from None
    return Settings(**given, progress=_Logged())


def options_of(layout: Layout) -> OutputOptions:
    by = layout.get("partition_by", ())
    by = (by,) if isinstance(by, str) else tuple(by)
    return OutputOptions(**_checked({**layout, "partition_by": by}, Layout))


class Scratch:
    """A folder that lasts as long as this object. A copy in another process leaves it be."""

    def __init__(self, inside: str | None) -> None:
        self.path = tempfile.mkdtemp(prefix="etl-", dir=inside)
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
