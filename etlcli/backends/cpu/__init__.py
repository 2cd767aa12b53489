"""Arrow, NumPy and Numba."""
