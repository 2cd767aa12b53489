"""What `Apply`, `Across` and `Probe` nodes run: array code and row kernels, each written once for both devices."""
