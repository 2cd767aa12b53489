"""Passes over the data, as Dask tasks."""
