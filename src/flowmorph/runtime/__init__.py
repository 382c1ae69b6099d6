"""Devices, threads, dask clusters and random numbers, for both the correction and the jets."""
