"""How to run. None of it changes a result."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Literal

from etlcli.backends import host, load_backend
from etlcli.backends.base import Backend
from etlcli.engine.engine import Engine
from etlcli.errors import EtlError
from etlcli.io.inputs import Dataset
from etlcli.progress import Progress

_VALUES_PER_CORE_DURING_GPU_START = 100_000_000
"""What one core gets through in the few seconds that loading CUDA takes."""


@dataclass(frozen=True)
class Settings:
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: int | None = None
    batch_rows: int | None = None
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        if self.device == "gpu":
            load_backend("gpu")  # Fails before anything is read.

    def engine_for(self, dataset: Dataset) -> Engine:
        backend = self._best_backend(dataset) if self.device == "auto" else load_backend(self.device)
        return Engine(backend, dataset, self.workers, self.batch_rows, self.progress)

    def _best_backend(self, dataset: Dataset) -> Backend:
        if find_spec("pylibcudf") is None:
            reason = "the gpu extra is not installed"
        elif dataset.rows * len(dataset.types) < _VALUES_PER_CORE_DURING_GPU_START * (self.workers or host.cores()):
            reason = "this input takes less time than starting a GPU"
        else:
            try:
                backend = load_backend("gpu")
            except EtlError as error:
                reason = f"there is no usable GPU ({error.__cause__})"
            else:
                self.progress.note("Using the GPU.")
                return backend
        self.progress.note(f"Using the CPU: {reason}.")
        return load_backend("cpu")
