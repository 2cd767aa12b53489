"""What Prometheus scrapes. With several workers its client keeps them in files, so any worker reports for all."""

import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from etlcli.backends import columns
from etlcli.backends.column import Array, Column
from etlcli.online.transformer import Run, Transformer
from etlcli.stats.key_file import FIRST_UNKNOWN_ID
from etlcli.workflow.fitted import key_files

_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


class Metrics:
    def __init__(self) -> None:
        self._registry = own = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"etl_{name}", text, labels, registry=own)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"etl_{name}", text, labels, registry=own, multiprocess_mode="livemax")

        labels = ["route", "status"]
        self.seconds = Histogram(
            "etl_request_seconds", "From the body to the answer.", labels, registry=own, buckets=_SECONDS
        )
        self.values = counter("values", "Values of an input field.", "column")
        self.missing = counter("missing", "Those that were missing.", "column")
        self.lookups = counter("lookups", "Ids of an output column.", "column")
        self.unknown = counter("out_of_vocabulary", "Those for keys that its vocabulary lacks.", "column")
        self.reloads = counter("reloads", "New workflows, by whether they were swapped in or rejected.", "result")
        self.workflow = gauge("workflow", "1 for the workflow that is served.", "workflow_id")
        self.gap = gauge("delta_gap", "1 while a delta waits for an earlier one that has not come.")

    def text(self) -> bytes:
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        multiprocess.MultiProcessCollector(registry := CollectorRegistry())
        return generate_latest(registry)


class Tally:
    """Counts with a few array operations for each request, and tells Prometheus now and then."""

    def __init__(self, transformer: Transformer, metrics: Metrics) -> None:
        self._metrics, self._lock = metrics, threading.Lock()
        stored = {each.file: each for each in key_files(transformer.fitted.manifest.statistics)}
        self._unknown = {
            field.name: (first := field.id_offset + FIRST_UNKNOWN_ID, first + stored[field.vocabulary].unknown_ids)
            for field in transformer.fields
            if field.vocabulary in stored
        }
        self._bounds: dict[tuple[str, ...], Array] = {}
        self._counts: dict[tuple[bool, tuple[str, ...]], Array] = {}  # of outputs or inputs: all, and the special ones

    def saw(self, inputs: Mapping[tuple[str, ...], Column], outputs: Sequence[Run]) -> None:
        with self._lock:
            for names, column in inputs.items():
                if isinstance(column, Column):
                    valid = columns.row_mask(column)
                    if valid is None and column.lists is None and not column.is_text and column.array.dtype.kind == "f":
                        valid = ~np.isnan(column.array)
                    flags = None if valid is None else ~valid.reshape(len(names), -1) if len(valid) else None
                    self._add(False, names, columns.row_count(column), flags)
            for listed, field, column in outputs:
                if field.name in self._unknown and len(column.values):
                    low, high = self._bounds_of(names := tuple(listed))
                    ids = column.array.reshape(len(names), -1)
                    self._add(True, names, ids.size, (ids >= low) & (ids < high))

    def _bounds_of(self, names: tuple[str, ...]) -> Array:
        if names not in self._bounds:
            self._bounds[names] = np.array([self._unknown.get(name, (0, 0)) for name in names]).T[:, :, None]
        return self._bounds[names]

    def _add(self, is_output: bool, names: tuple[str, ...], total: int, flags: Array | None) -> None:
        if (counts := self._counts.get((is_output, names))) is None:
            counts = self._counts[is_output, names] = np.zeros((2, len(names)), np.int64)
        counts[0] += total // len(names)
        if flags is not None:
            counts[1] += flags.sum(axis=1)

    def flush(self) -> None:
        with self._lock:
            counted, self._counts = self._counts, {}
        for (is_output, names), counts in counted.items():
            metrics = self._metrics
            counters = (metrics.lookups, metrics.unknown) if is_output else (metrics.values, metrics.missing)
            for counter, own in zip(counters, counts.tolist(), strict=True):
                for name, count in zip(names, own, strict=True):
                    counter.labels(name).inc(count)
