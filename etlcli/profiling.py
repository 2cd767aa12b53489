"""Where a job's time and memory go, for `--profile`. Each process keeps its own accounts, and only when asked to."""

import resource
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

READ, WRITE, SPILL, OTHER = "read", "write", "spill", "the rest"


@dataclass
class Account:
    seconds: float = 0  # of all threads together, without what was spent on others meanwhile
    largest: int = 0  # the most bytes that one task held for it
    total: int = 0


@dataclass
class Stage:
    accounts: dict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    memory: int = 0  # the process's peak so far
    device_memory: int = 0


class _Task(threading.local):
    stage: Stage | None = None
    wait: Callable[[], int]
    inner_seconds = 0.0


_stages: dict[str, Stage] | None = None
_task, _lock = _Task(), threading.Lock()


def start() -> None:
    global _stages
    _stages = defaultdict(Stage)


def stop() -> dict[str, Stage]:
    global _stages
    stages, _stages = dict(_stages or {}), None
    return stages


def is_on() -> bool:
    return _stages is not None


@contextmanager
def task(stage: str, activity: str, wait: Callable[[], int]) -> Iterator[None]:
    """`wait` returns once the device has done this thread's work, with the bytes in use there."""
    own = None if _stages is None else _stages[stage]
    _task.stage, _task.wait = own, wait
    try:
        with spent_on(activity):
            yield
    finally:
        _task.stage = None
    if own:
        own.memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def spent_on(activity: str) -> AbstractContextManager[None]:
    return _timed(_task.stage, activity) if _task.stage else nullcontext()


@contextmanager
def _timed(stage: Stage, activity: str) -> Iterator[None]:
    outer_seconds, _task.inner_seconds, began = _task.inner_seconds, 0.0, time.perf_counter()
    try:
        yield
    finally:
        in_use = _task.wait()
        seconds = time.perf_counter() - began
        with _lock:
            stage.accounts[activity].seconds += seconds - _task.inner_seconds
            stage.device_memory = max(stage.device_memory, in_use)
        _task.inner_seconds = outer_seconds + seconds


def held(activity: str, size: Callable[..., int], *arguments: Any) -> None:
    if _task.stage:
        count = size(*arguments)
        with _lock:
            account = _task.stage.accounts[activity]
            account.largest, account.total = max(account.largest, count), account.total + count


def each_spent_on[T](activity: str, items: Iterable[T], size: Callable[[T], int] | None = None) -> Iterator[T]:
    """Counts the time that it takes to make the items, and not that of their use."""

    def timed(remaining: Iterator[T]) -> Iterator[T]:
        while True:
            with spent_on(activity):
                made = list(islice(remaining, 1))
            if not made:
                return
            if size:
                held(activity, size, made[0])
            yield made.pop()  # so that only the caller holds it

    return timed(iter(items)) if _task.stage else iter(items)


def report(processes: Iterable[dict[str, Stage]]) -> list[str]:
    """Lines of a table."""
    stages: dict[str, Stage] = defaultdict(Stage)
    for name, own in (item for process in processes for item in process.items()):
        stage = stages[name]
        stage.memory, stage.device_memory = max(stage.memory, own.memory), max(stage.device_memory, own.device_memory)
        for activity, x in own.accounts.items():
            y = stage.accounts[activity]
            stage.accounts[activity] = Account(x.seconds + y.seconds, max(x.largest, y.largest), x.total + y.total)
    whole = sum(account.seconds for stage in stages.values() for account in stage.accounts.values())
    lines = [f"{'Thread s':>9} {'Share':>6} {'Held, MB':>9}"]
    for name, stage in stages.items():
        on_device = f", and {stage.device_memory / 1e6:,.0f} MB on the GPU" if stage.device_memory else ""
        lines.append(f"{name}: up to {stage.memory / 1e6:,.0f} MB in a process{on_device}")
        for activity, x in sorted(stage.accounts.items(), key=lambda item: -item[1].seconds):
            size = f"{x.largest / 1e6:,.1f}" if x.largest else ""
            spilled = f", {x.total / 1e6:,.1f} MB written" if activity == SPILL and x.total else ""
            lines.append(f"{x.seconds:9.2f} {x.seconds / whole:6.1%} {size:>9}  {activity}{spilled}")
    return lines
