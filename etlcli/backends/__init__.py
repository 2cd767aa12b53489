"""Column primitives for each device. Importing this package loads neither Numba nor CUDA."""

from functools import cache
from typing import Literal

from etlcli.backends.base import Backend
from etlcli.errors import EtlError, how_to_install

Device = Literal["cpu", "gpu"]


@cache
def load_backend(device: Device) -> Backend:
    if device == "cpu":
        from etlcli.backends.cpu.backend import CpuBackend

        return CpuBackend()
    try:
        from etlcli.backends.gpu.backend import GpuBackend

        return GpuBackend()
    except Exception as error:  # A missing or mismatched CUDA library can raise anything.
        raise EtlError(
            f"no usable GPU ({type(error).__name__}: {error}). It takes an NVIDIA driver for CUDA 13, Python 3.14 or "
            f"older, and the gpu extra: {how_to_install('gpu')}. Or use --device cpu."
        ) from error
