"""Batches for PyTorch, TorchRec, TensorFlow, JAX and NumPy."""

from etlcli.loader.loader import Loader

__all__ = ["Loader"]
