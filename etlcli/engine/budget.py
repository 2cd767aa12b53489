"""Shares out memory. Dask's threads have no byte limit, so every task is told how much it may hold."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from etlcli.backends import Device, host, load_backend
from etlcli.backends.base import Capacity
from etlcli.errors import EtlError

_COMPILER_BYTES = 110 << 20
"""What loading or compiling the kernels adds to a process."""
_USABLE_SHARE = 0.8
"""Allocators keep some of what is freed."""
_WORKER_SHARE = 0.75
"""A Dask worker pauses at 80% of its limit."""
_SHARED_SHARE = 0.35
_COMFORTABLE_TASK_BYTES = 96 << 20
_SMALLEST_TASK_BYTES = 16 << 20
_WRITER_BYTES_PER_COLUMN = 20 << 10
"""The footer and buffers of a file that is being written."""


class Process(NamedTuple):
    """What a process has to offer, before any work."""

    capacity: Capacity
    used: int
    free: int
    threads: int | None  # set by a cluster


def measure_process(device: Device, memory_limit: int | None, device_memory_limit: int | None) -> Process:
    capacity = load_backend(device).capacity(device_memory_limit)
    limits, threads = [memory_limit], None
    if distributed := sys.modules.get("distributed"):
        for worker in distributed.Worker._instances:
            limits.append(int(_WORKER_SHARE * (worker.memory_manager.memory_limit or 0)))
            threads = worker.state.nthreads
    used = host.used_memory() + _COMPILER_BYTES
    return Process(capacity, used, min([host.free_memory(), *(limit - used for limit in limits if limit)]), threads)


@dataclass(frozen=True)
class Budget:
    capacity: Capacity
    threads: int  # in all processes together
    task_bytes: int
    shared_bytes: int  # in each process, for vocabularies and for what a fit keeps for the transform
    most_bytes: int  # what all the tasks of a process have together

    @property
    def batch_bytes(self) -> int:
        return min(self.capacity.batch_bytes, self.task_bytes // 10)

    @property
    def table_bytes(self) -> int:
        return int(0.6 * self.task_bytes)

    @property
    def streaming_bytes(self) -> int:
        """For a batch and all that is computed from it."""
        return self.task_bytes - self.table_bytes


def share_out(processes: list[Process], threads: int | None, reader_bytes: int, columns: int = 0) -> Budget:
    """Tasks can run anywhere, so the smallest process decides. `reader_bytes` is what an open file holds."""
    sharers = Counter(process.capacity.identity for process in processes)
    budgets = [_budget(process, sharers[process.capacity.identity], threads, reader_bytes) for process in processes]
    writing = max(budget.threads for budget in budgets) * columns * _WRITER_BYTES_PER_COLUMN
    return Budget(
        budgets[0].capacity,
        sum(budget.threads for budget in budgets),
        min(budget.task_bytes for budget in budgets),
        max(min(budget.shared_bytes for budget in budgets) - writing, 0),
        min(budget.most_bytes for budget in budgets),
    )


def _budget(process: Process, sharers: int, threads: int | None, reader_bytes: int) -> Budget:
    capacity = process.capacity
    usable = int(_USABLE_SHARE * process.free)
    if on_device := capacity.memory is not None and capacity.memory // sharers < process.free:
        usable = int(_USABLE_SHARE * (capacity.memory or 0) / sharers)
    affordable = int(usable * (1 - _SHARED_SHARE)) // (_COMFORTABLE_TASK_BYTES + reader_bytes)
    threads = process.threads or max(min(threads or capacity.threads, affordable), 1)
    spare = usable - threads * reader_bytes
    task_bytes = int(spare * (1 - _SHARED_SHARE)) // threads
    if task_bytes < _SMALLEST_TASK_BYTES:
        lacking = (_SMALLEST_TASK_BYTES - task_bytes) * threads / (1 - _SHARED_SHARE) / _USABLE_SHARE
        flag = "--gpu-memory-limit" if on_device else "--memory-limit"
        raise EtlError(
            f"this job needs {lacking / 1e6 + 1:,.0f} MB more memory than it may use; raise {flag} or free some. "
            f"The program takes {process.used / 1e6:,.0f} MB, and each reader {reader_bytes / 1e6:,.0f} MB"
        )
    return Budget(capacity, threads, task_bytes, int(spare * _SHARED_SHARE), task_bytes * threads)
