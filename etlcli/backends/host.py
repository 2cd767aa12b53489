"""What this machine, or its container, really offers."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_CGROUP_VERSIONS = {"": ("", "memory.max", "anon"), "memory": ("memory", "memory.limit_in_bytes", "total_rss")}


def cores() -> int:
    from dask.system import CPU_COUNT  # Serving needs no Dask.

    return CPU_COUNT


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """Under each limit above this process: a container's, or a batch system's. Cached files do not count as used."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if version := _CGROUP_VERSIONS.get(controllers):
            root, limit_file, used_entry = version
            for group in [Path(name), *Path(name).parents]:
                folder = _CGROUPS / root / group.relative_to("/")
                if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()).isdigit():
                    used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield int(limit) - int(used.get(used_entry, 0))
