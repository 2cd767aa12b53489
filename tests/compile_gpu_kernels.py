"""Compiles every GPU kernel to PTX. It needs the gpu extra, and no GPU."""

from types import SimpleNamespace

from numba import cuda
from numba.cuda import dispatcher

from etlcli.backends.gpu import kernels

# Compiling a helper function asks the device for its architecture.
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(8, 0))

found = [kernel for kernel in vars(kernels).values() if isinstance(kernel, kernels.Kernel)]
assert found
for kernel in found:
    ptx, _ = cuda.compile_ptx(kernel.function, kernel.signature, device=False, cc=(8, 0))
    # Numba turns arithmetic on mixed signed and unsigned integers into floats, which would lose bits of keys.
    assert ".entry" in ptx and ".f64" not in ptx, kernel.function.__name__
print(f"{len(found)} GPU kernels compile")
