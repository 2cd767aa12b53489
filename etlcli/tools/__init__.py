"""The jobs around a fit: inspect, init, split, decode and check."""
