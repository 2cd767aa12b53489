"""How to run. None of it changes a result."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Literal

from etlcli import profiling
from etlcli.backends import Device, host, load_backend
from etlcli.engine.budget import Process, measure_process
from etlcli.engine.runner import Runner
from etlcli.errors import EtlError, how_to_install
from etlcli.progress import Progress

_VALUES_PER_CORE_DURING_GPU_START = 100_000_000
"""What one core gets through in the few seconds that loading CUDA takes."""
_SCALING = 0.66
"""More cores gain as this power of their number."""
_HOST_BYTES_FOR_CUDA = 4 << 30


@dataclass(frozen=True)
class Settings:
    device: Literal["auto", "cpu", "gpu"] = "auto"
    workers: int | None = None
    batch_rows: int | None = None
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    spill_dir: str | None = None
    scheduler: str | None = None
    gpus: str | None = None
    profile: bool = False
    progress: Progress = field(default_factory=Progress)

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        """Fails before anything is read if the device or the cluster is not to be had."""
        if self.gpus and (self.scheduler or self.device == "cpu"):
            raise EtlError(
                "--gpus starts a cluster on this machine's GPUs, so it excludes --scheduler and --device cpu"
            )
        with self._started() as runner:
            if self.device == "gpu" or self.gpus:
                runner.in_each_process(_require_gpu)
            with self._profiled(runner) if self.profile else nullcontext():
                yield runner

    @contextmanager
    def _profiled(self, runner: Runner) -> Iterator[None]:
        profiling.start()  # Here too, since the plan's nodes are to be labelled.
        runner.in_each_process(profiling.start)
        try:
            yield
        finally:
            processes = runner.in_each_process(profiling.stop)
            profiling.stop()
        self.progress.show(profiling.report(processes))

    @contextmanager
    def _started(self) -> Iterator[Runner]:
        if not (self.scheduler or self.gpus):
            yield Runner(self.progress)
            return
        try:
            from etlcli.engine import cluster
        except ImportError as error:
            extra = "gpu" if self.gpus else "cluster"
            raise EtlError(f"{error}; {how_to_install(extra)}") from None
        if self.gpus:
            with cluster.on_local_gpus(self.gpus, self.workers, self.progress) as runner:
                yield runner
        else:
            with cluster.joined(self.scheduler or "", self.progress) as runner:
                yield runner

    def processes(self, runner: Runner, device: Device) -> list[Process]:
        return runner.in_each_process(partial(measure_process, device, self.memory_limit, self.gpu_memory_limit))

    def device_for(self, runner: Runner, values: int) -> Device:
        if self.gpus or self.device != "auto":
            return "cpu" if self.device == "cpu" else "gpu"
        if not all(runner.in_each_process(_has_gpu_extra)):
            reason = "the gpu extra is not installed"
        elif runner.is_local and values < self._values_during_gpu_start():
            reason = "this input takes less time than starting a GPU"
        elif self.memory_limit and self.memory_limit < _HOST_BYTES_FOR_CUDA:
            reason = "CUDA alone would take most of --memory-limit"
        else:
            try:
                runner.in_each_process(_require_gpu)
            except EtlError as error:
                reason = str(error).partition(". It takes")[0]
            else:
                self.progress.note("Using the GPU.")
                return "gpu"
        self.progress.note(f"Using the CPU: {reason}.")
        return "cpu"

    def _values_during_gpu_start(self) -> int:
        if "etlcli.backends.gpu.backend" in sys.modules:
            return _VALUES_PER_CORE_DURING_GPU_START // 10
        return int(_VALUES_PER_CORE_DURING_GPU_START * min(self.workers or host.cores(), host.cores()) ** _SCALING)


def _has_gpu_extra() -> bool:
    return find_spec("pylibcudf") is not None


def _require_gpu() -> None:
    load_backend("gpu")
