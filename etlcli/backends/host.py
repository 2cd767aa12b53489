"""What this machine, or its container, really offers."""

from pathlib import Path

import psutil
from dask.system import CPU_COUNT

_CGROUP_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def cores() -> int:
    return CPU_COUNT


def used_memory() -> int:
    return psutil.Process().memory_info().rss


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for file in _CGROUP_LIMITS:
        if file.exists() and (limit := file.read_text().strip()).isdigit():
            free = min(free, int(limit) - used_memory())
    return max(free, 0)
