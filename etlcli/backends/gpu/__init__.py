"""cuDF, CuPy and Numba CUDA."""
