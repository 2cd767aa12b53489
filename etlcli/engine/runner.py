"""Runs graphs of tasks with Dask: here on its threads, and in `cluster.py` on its workers."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from etlcli import profiling
from etlcli.backends import Device, load_backend
from etlcli.progress import Counter, Progress
from etlcli.store.journal import Journal, Note

if TYPE_CHECKING:  # Dask loads with the first task, as serving has none.
    from dask.task_spec import Task, TaskRef


Graph = Mapping[tuple[str, int], "Task"]


class Stage:
    """Tasks under one progress bar. They must be picklable, and safe to run twice."""

    def __init__(
        self,
        name: str,
        device: Device | None,
        counter: Counter,
        run: Callable[[Graph, list[Any]], Any],
        prefix: str = "",
    ) -> None:
        """`prefix` keeps its tasks' keys apart from those of other jobs on a cluster."""
        self.skip = counter.skip
        self.advance = counter.advance
        """Tasks call this after each batch, which is also where they stop once another has failed."""
        self._name, self._prefix, self._device, self._run = name, prefix or name, device, run
        self._graph: dict[tuple[str, int], Task] = {}

    def add(self, function: Callable[..., Any], after: "Sequence[TaskRef] | None" = None) -> "TaskRef":
        """With `after`, the function is called with the list of those tasks' results."""
        from dask.task_spec import List, Task, TaskRef

        # Of tasks that are otherwise alike, Dask starts the one whose key reads highest, and so the first one added.
        key = (self._prefix, 999_999_999 - len(self._graph))
        call = _Opaque(key, partial(_on_device, self._name, self._device, function))
        self._graph[key] = Task(key, call, *([] if after is None else [List(*after)]))
        return TaskRef(key)

    def add_once(self, journal: Journal, name: Sequence[object], rows: float, function: Callable[[], Any]) -> "TaskRef":
        """A task with a JSON result, which a resumed run takes from the journal."""
        note = journal.note(*name)
        if (earlier := journal.result(note)) is None:
            return self.add(partial(_recorded, note, function))
        self.skip(rows)
        return self.add(partial(_identity, earlier))

    def compute(self, wanted: "Sequence[TaskRef]") -> list[Any]:
        return list(self._run(self._graph, [task.key for task in wanted])) if wanted else []


class _Opaque:
    """Dask would fingerprint all that a task holds, and each shared expression again for each path to it."""

    def __init__(self, key: tuple[str, int], function: Callable[..., Any]) -> None:
        self._key, self._function = key, function

    def __call__(self, *results: Any) -> Any:
        return self._function(*results)

    def __dask_tokenize__(self) -> tuple[str, int]:
        return self._key


def _on_device[T](stage: str, device: Device | None, function: Callable[..., T], *results: Any) -> T:
    if device is None:  # Only parsing has none.
        with profiling.task(stage, profiling.READ, int):
            return function(*results)
    with (backend := load_backend(device)).task_scope(), profiling.task(stage, profiling.OTHER, backend.finished):
        return function(*results)


def _recorded[T](note: Note, function: Callable[[], T]) -> T:
    note.write(result := function())
    return result


def _identity[T](result: T) -> T:
    return result


class Runner:
    """Dask's threads, in this process."""

    is_local = True

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def in_each_process[T](self, function: Callable[[], T]) -> list[T]:
        return [function()]

    def in_one_process[T](self, function: Callable[[], T]) -> T:
        return function()

    def require(self, check: Callable[[], None]) -> None:
        """Runs the check in every other process that will load the tasks."""

    def require_shared(self, paths: Sequence[str], folders: Sequence[str]) -> None:
        """Every process must be able to read the paths, and to write in the folders."""

    @contextmanager
    def stage(self, name: str, rows: int | None, threads: int, device: Device | None = None) -> Iterator[Stage]:
        import dask.threaded

        stopped = threading.Event()

        def run(graph: Graph, keys: list[Any]) -> Any:
            # Leaving the pool waits for its threads, so none is still writing when a failed run is cleared away.
            with ThreadPoolExecutor(threads) as pool:
                try:
                    return dask.threaded.get(graph, keys, pool=pool)
                except BaseException:
                    stopped.set()
                    raise

        with self.progress.stage(name, rows) as counter:

            def advance(rows: float) -> None:
                if stopped.is_set():
                    raise CancelledError
                counter.advance(rows)

            yield Stage(name, device, counter._replace(advance=advance), run)
