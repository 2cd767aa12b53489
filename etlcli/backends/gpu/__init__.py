"""cuDF, CuPy and Numba CUDA."""

import os

# Precompiled headers halve the time that CuPy takes to compile its kernels.
os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
