"""The class that training loops iterate over."""

import copy
import os
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from etlcli.api import frames
from etlcli.api.running import How, settings_of
from etlcli.api.workflow import Path, Paths, Workflow
from etlcli.backends import columns as arrays
from etlcli.errors import EtlError, suggestion
from etlcli.loader import source
from etlcli.loader.frameworks import FRAMEWORKS, FrameworkName
from etlcli.loader.order import Order, Window
from etlcli.loader.selection import chosen
from etlcli.ops.base import Feature, Role
from etlcli.store.parcels import Block
from etlcli.workflow.applying import Choices

_THREADS = 4
"""Each holds a buffer, and these outrun any model that one process trains."""


class _Loaded(NamedTuple):
    """A window's rows. Its first and last may belong to batches that it shares with its neighbours."""

    head: Block | None
    batches: Iterable[Any] | None  # None if no batch starts or ends here
    tail: Block | None


class Loader:
    """Batches from an output of etl, or from raw files through a fitted workflow. Each pass over it is an epoch.

    The order depends on the files, the seed, the epoch, the rank and `buffer_rows`, and not on device or threads.
    """

    def __init__(
        self,
        data: Paths,
        batch_size: int,
        *,
        framework: FrameworkName = "numpy",
        device: Literal["cpu", "gpu"] = "cpu",
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        columns: Sequence[str] = (),
        targets: Sequence[str] = (),
        workflow: Workflow | Path | None = None,
        role: Role | None = None,
        history: Paths = (),
        buffer_rows: int | None = None,
        **how: Any,
    ) -> None:
        """`rank` and `world_size` default to what torchrun puts in the environment, and else to one process."""
        if (rank is None) != (world_size is None):
            raise EtlError("give rank and world_size together")
        if rank is None or world_size is None:
            rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        _require_sense(batch_size, seed, rank, world_size, buffer_rows, framework, how)
        if (paths := frames.as_paths(data)) is None:
            raise EtlError(f"the loader reads files, folders, globs and URLs, not {type(data).__name__}")
        if workflow is None and (role or history):
            raise EtlError("role and history are for raw data, and go with workflow")
        settings = settings_of(How(device=device, **how))  # type: ignore[typeddict-item]

        def choose(offered: list[Feature]) -> list[Feature]:
            return chosen(offered, columns, targets, framework, settings.progress)

        with ExitStack() as stack:
            if workflow is None:
                passes, outputs, self.schema = source.of_output(stack, paths, settings, choose)
            else:
                # It may own the folder of its fit.
                self._workflow = copy.copy(workflow) if isinstance(workflow, Workflow) else Workflow.load(workflow)
                choices = Choices(role, history=frames.as_paths(history) or (), role_option='role="{}"')
                passes, outputs, self.schema = source.of_raw(
                    stack, paths, settings, choose, self._workflow.fitted, choices
                )
            self._backend = passes.engine.workspace.backend
            self._framework = FRAMEWORKS[framework](self._backend, [field for field, _ in outputs])
            self._partitions = partitions = source.Partitions(stack, passes, outputs, buffer_rows)
            self._order = Order(
                partitions.counts, batch_size, shuffle, seed, rank, world_size, drop_last, partitions.buffer_rows
            )
            self._edges = self._order.batch_edges
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        budget = passes.engine.budget
        affordable = budget.most_bytes // (3 * partitions.buffer_rows * partitions.row_bytes)
        self._threads = max(min(settings.workers or _THREADS, budget.threads, affordable), 1)
        self._epoch = self._done = self._resume_at = 0

    def __len__(self) -> int:
        """The batches of an epoch, which are as many on every rank."""
        return len(self._edges) - 1

    @property
    def epoch(self) -> int:
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """The epoch moves on by itself with its last batch. Setting the current one keeps a loaded state."""
        if epoch != self._epoch:
            self._epoch, self._done, self._resume_at = epoch, 0, 0

    def state_dict(self) -> dict[str, int]:
        """Where it is, counting the batches that were handed out. That is the same on every rank."""
        return {"epoch": self._epoch, "batch": self._done, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """The next pass goes on from there."""
        if changed := [name for name, value in self._settings().items() if state.get(name) != value]:
            raise EtlError(f"the state is of a loader with other {' and '.join(changed)}; use set_epoch to start anew")
        self._epoch, self._done, self._resume_at = state["epoch"], state["batch"], state["batch"]

    def _settings(self) -> dict[str, int]:
        order = asdict(self._order)
        del order["rank"]
        return {"data": zlib.crc32(np.array(order.pop("counts"), np.int64).tobytes()), **order}

    def __iter__(self) -> Iterator[Any]:
        if not self._finalizer.alive:
            raise EtlError("the loader is closed")
        epoch, first = self._epoch, self._resume_at
        self._done, self._resume_at = first, 0
        for done, batch in enumerate(self._batches(epoch, first), first + 1):
            self._epoch, self._done = (epoch + 1, 0) if done == len(self) else (epoch, done)
            yield batch

    def close(self) -> None:
        """Frees its vocabularies and its temporary files now, and not when it is collected."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        start = int(self._edges[first])
        windows = (window for window in self._order.windows(epoch) if window.end > start)
        pool, begun = ThreadPoolExecutor(self._threads, "etl-loader"), list[Block]()
        try:
            loads = (pool.submit(self._load, epoch, window, start) for window in windows)
            ahead = deque(islice(loads, self._threads))
            while ahead:
                head, batches, tail = ahead.popleft().result()
                ahead.extend(islice(loads, 1))
                begun += [head] if head else []
                if batches is not None:
                    yield from self._shared_batch(begun)
                    begun = [tail] if tail else []
                    yield from batches
        finally:
            pool.shutdown(cancel_futures=True)

    def _shared_batch(self, blocks: list[Block]) -> Iterable[Any]:
        if not blocks:
            return []
        with self._backend.task_scope():
            block = [arrays.concatenate(self._backend, parts) for parts in zip(*blocks, strict=True)]
            return self._framework.batches(block, [0, arrays.row_count(block[0])])

    def _load(self, epoch: int, window: Window, resumed_at: int) -> _Loaded:
        backend, start = self._backend, max(window.start, resumed_at)
        with backend.task_scope():
            blocks = [block for span in window.spans for block in self._partitions.read(*span)]
            order = backend.to_device(self._order.permutation(epoch, window)) if self._order.shuffle else None
            whole = []
            while blocks[0]:  # A column at a time, so that the rows are not in memory three times.
                parts = [block.pop(0) for block in blocks]
                whole.append(
                    arrays.concatenate(backend, parts) if order is None else arrays.permuted(backend, parts, order)
                )

            def between(first: int, last: int) -> Block | None:
                rows = first - window.start, last - window.start
                return [arrays.between(column, *rows) for column in whole] if first < last else None

            edges = self._edges[self._edges.searchsorted(start) : self._edges.searchsorted(window.end, "right")]
            if not len(edges):
                return _Loaded(between(start, window.end), None, None)
            first, last = int(edges[0]), int(edges[-1])
            inner = between(first, last)
            batches = self._framework.batches(inner, (edges - first).tolist()) if inner else []
            return _Loaded(between(start, first), batches, between(last, window.end))


def _require_sense(
    batch_size: int,
    seed: int,
    rank: int,
    world_size: int,
    buffer_rows: int | None,
    framework: str,
    how: Mapping[str, Any],
) -> None:
    numbers = {
        "batch_size": (batch_size, 1),
        "seed": (seed, 0),
        "rank": (rank, 0),
        "world_size": (world_size, rank + 1),
    }
    for name, (value, least) in (numbers | {"buffer_rows": (1 if buffer_rows is None else buffer_rows, 1)}).items():
        if not isinstance(value, int | np.integer) or value < least:
            raise EtlError(f"{name} is a whole number from {least}, not {value!r}")
    if framework not in FRAMEWORKS:
        raise EtlError(f'there is no framework "{framework}"; {suggestion(framework, FRAMEWORKS)}')
    for name in how.keys() & {"scheduler", "gpus"}:
        raise EtlError(f"the loader runs in the trainer's process, so it takes no {name}")
