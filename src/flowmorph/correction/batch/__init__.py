"""Correct many files, on one machine or a dask cluster."""
