"""Runs stages on the workers of a Dask cluster."""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from distributed import Client, Event, KilledWorker, get_worker

import etlcli
from etlcli.backends import Device
from etlcli.engine.runner import Graph, Runner, Stage
from etlcli.errors import EtlError, how_to_install
from etlcli.progress import Progress
from etlcli.store import files

_WORKER_WAIT_SECONDS = 60
_REPORT_SECONDS = 0.5
_THREADS_PER_GPU = 8


@contextmanager
def joined(address: str, progress: Progress) -> Iterator[Runner]:
    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(address))
        except (OSError, ValueError) as error:
            raise EtlError(f"cannot reach a Dask scheduler: {error}") from None
        yield _ClusterRunner(client, progress)


@contextmanager
def on_local_gpus(gpus: str, threads: int | None, progress: Progress) -> Iterator[Runner]:
    """A worker process for each GPU, reachable on loopback alone."""
    try:
        from dask_cuda import LocalCUDACluster

        cluster = LocalCUDACluster(
            CUDA_VISIBLE_DEVICES=None if gpus == "all" else gpus,
            threads_per_worker=threads or _THREADS_PER_GPU,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            device_memory_limit=None,  # Tasks bound their own memory.
            silence_logs=logging.ERROR,
        )
    except Exception as error:  # A missing or mismatched CUDA library can raise anything.
        raise EtlError(
            f"cannot start workers on the GPUs {gpus} ({type(error).__name__}: {error}). It takes the gpu extra: "
            f"{how_to_install('gpu')}"
        ) from None
    with cluster, Client(cluster) as client:
        yield _ClusterRunner(client, progress)


class _ClusterRunner(Runner):
    is_local = False

    def __init__(self, client: Client, progress: Progress) -> None:
        super().__init__(progress)
        self._client = client
        if not client.nthreads():
            progress.note("Waiting for a worker to join the cluster.")
        try:
            client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except TimeoutError:
            raise EtlError(f"the scheduler has had no workers for {_WORKER_WAIT_SECONDS} s") from None

        def version() -> str:  # Local, so that it travels by value to a worker that lacks etl.
            try:
                return str(getattr(__import__("etlcli"), "__version__", "unknown"))
            except ImportError:
                return "none"

        for worker, theirs in client.run(version).items():
            if theirs != etlcli.__version__:
                raise EtlError(f"the worker {worker} has etl version {theirs}, not {etlcli.__version__}")
        threads = client.nthreads()
        progress.note(f"Using {len(threads)} workers with {sum(threads.values())} threads.")

    def in_each_process[T](self, function: Callable[[], T]) -> list[T]:
        results = self._client.run(partial(_attempted, function), on_error="ignore")  # A worker may have died.
        for worker, result in results.items():
            if isinstance(result, EtlError):
                raise EtlError(f"the worker {worker}: {result}")
            if isinstance(result, Exception):
                raise result
        return list(results.values())

    def in_one_process[T](self, function: Callable[[], T]) -> T:
        return self._client.submit(function, pure=False).result()

    def require(self, check: Callable[[], None]) -> None:
        if isinstance(error := self._client.run_on_scheduler(partial(_attempted, check)), Exception):
            raise EtlError(f"the scheduler: {error}")
        self.in_each_process(check)

    def require_shared(self, paths: Sequence[str], folders: Sequence[str]) -> None:
        # A folder of the same name on another disk would pass for this one, so each gets a file to look for.
        token = uuid.uuid4().hex
        for folder in folders:
            files.write_bytes(f"{folder}/{token}", b"")
        try:
            self.in_each_process(partial(_check_access, paths, folders, token))
        finally:
            for folder in folders:
                files.remove(folder, [token])

    @contextmanager
    def stage(self, name: str, rows: int | None, threads: int, device: Device | None = None) -> Iterator[Stage]:
        topic = f"etl-{name}-{uuid.uuid4().hex}"
        stopped = Event(topic, self._client)

        def run(graph: Graph, keys: list[Any]) -> Any:
            try:
                return self._client.get(graph, keys)
            except BaseException as error:
                stopped.set()
                if isinstance(error, KilledWorker):
                    raise OSError(
                        f"a task died with every worker that took it, perhaps of lack of memory: {error}"
                    ) from None
                raise

        with self.progress.stage(name, rows) as counter:
            self._client.subscribe_topic(topic, lambda event: counter.advance(event[1]))
            try:
                yield Stage(name, device, counter._replace(advance=_Reporter(topic)), run, topic)
            finally:
                self._client.unsubscribe_topic(topic)


class _Reporter:
    """Sends a task's progress to the client, and stops the task if its stage has failed."""

    def __init__(self, topic: str) -> None:
        self._topic, self._next_check = topic, 0.0

    def __call__(self, rows: float) -> None:
        get_worker().log_event(self._topic, rows)
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _REPORT_SECONDS
            if Event(self._topic).is_set():
                raise CancelledError


def _attempted[T](function: Callable[[], T]) -> T | Exception:
    try:
        return function()
    except Exception as error:
        return error


def _check_access(paths: Sequence[str], folders: Sequence[str], token: str) -> None:
    advice = "every worker must see the same files at the same paths, through a shared file system or a store"
    for path in paths:
        try:
            files.read_bytes(path, 0, 1)
        except OSError:
            raise EtlError(f"cannot read {path}; {advice}") from None
    for folder in folders:
        try:
            files.read_bytes(f"{folder}/{token}")
            files.write_bytes(f"{folder}/{(own := uuid.uuid4().hex)}", b"")
            files.remove(folder, [own])
        except OSError:
            raise EtlError(f"cannot write in {folder}; {advice}") from None
