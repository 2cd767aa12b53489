"""Runs a graph of tasks on Dask's threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask.threaded
from dask.task_spec import List, Task, TaskRef

from etlcli.progress import Advance, Progress


class Stage:
    """Tasks under one progress bar."""

    def __init__(self, advance: Advance, scope: Callable[[], Any]) -> None:
        self._advance, self._scope = advance, scope
        self._graph: dict[tuple[str, int], Task] = {}
        self._stopped = threading.Event()

    def advance(self, rows: float) -> None:
        """Tasks call this after each batch, which is also where they stop once another has failed."""
        if self._stopped.is_set():
            raise CancelledError
        self._advance(rows)

    def add(self, function: Callable[..., Any], after: Sequence[TaskRef] | None = None) -> TaskRef:
        """With `after`, the function is called with the list of those tasks' results."""
        key = ("task", len(self._graph))
        self._graph[key] = Task(key, partial(self._scoped, function), *([] if after is None else [List(*after)]))
        return TaskRef(key)

    def compute(self, wanted: Sequence[TaskRef], workers: int) -> list[Any]:
        # Leaving the pool waits for its threads, so none is still writing when a failed run's folder is removed.
        with ThreadPoolExecutor(workers) as pool:
            try:
                return list(dask.threaded.get(self._graph, [task.key for task in wanted], pool=pool))
            finally:
                self._stopped.set()

    def _scoped(self, function: Callable[..., Any], *results: Any) -> Any:
        with self._scope():
            return function(*results)


@contextmanager
def stage(progress: Progress, name: str, rows: int, scope: Callable[[], Any]) -> Iterator[Stage]:
    with progress.stage(name, rows) as advance:
        yield Stage(advance, scope)
