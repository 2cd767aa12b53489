"""Synthetic data, for trying workflows and for benchmarks."""
