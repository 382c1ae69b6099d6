"""Sums of per-row terms over the cells of a grid, and over intervals of adjacent cells."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.target import kernel

MIN_EFFECTIVE_ROWS = 10  # of each sample, in a region that is tested


def sum_by_cell(cell_indices: Array, terms: Array, cell_count: int) -> Array:
    """Sum each column of `terms` over the rows of each cell.

    Args:
        cell_indices: Integers in [0, cell_count), shape (n_rows,). They are not checked.
        terms: Shape (n_rows, n_terms).
        cell_count: The number of cells, at most 65,536.

    Returns:
        The sums, shape (n_terms, cell_count).
    """
    sums = np.zeros((cell_count, terms.shape[1]))
    _accumulate_terms(cell_indices.astype(np.uint16, copy=False), np.ascontiguousarray(terms, np.float64), sums)
    return sums.T


@kernel
def _accumulate_terms(cell_indices: Array, terms: Array, sums: Array) -> None:
    """Compute sums[cell_indices[row]] += terms[row], as one `np.bincount` per column would, in a single pass."""
    for row in range(terms.shape[0]):
        cell = cell_indices[row]
        for column in range(terms.shape[1]):
            sums[cell, column] += terms[row, column]


def sum_by_sample_and_cell(cell_indices: Array, terms: Array, cell_count: int, first_count: int) -> Array:
    """Apply `sum_by_cell` to each of two pooled samples, of which the first has `first_count` rows.

    Returns:
        The sums, shape (n_terms, 2, cell_count).
    """
    first = sum_by_cell(cell_indices[:first_count], terms[:first_count], cell_count)
    second = sum_by_cell(cell_indices[first_count:], terms[first_count:], cell_count)
    return np.stack([first, second], axis=1)


def list_intervals(cell_count: int) -> tuple[Array, Array]:
    """Return `starts` and `stops` of all intervals of cells, 0 <= start < stop <= `cell_count`, in sorted order."""
    starts, stops = np.triu_indices(cell_count + 1, 1)
    return starts, stops


def count_interval_edges(cell_count: int) -> Array:
    """Return the number of finite edges of each of `list_intervals`: 0 for all cells, 1 for a tail, and else 2."""
    starts, stops = list_intervals(cell_count)
    edge_counts: Array = (starts > 0).astype(int) + (stops < cell_count)
    return edge_counts


def sum_intervals(cell_sums: Array, axis: int = -1) -> Array:
    """Replace the cells along `axis` of `cell_sums` with the sums over each of `list_intervals`."""
    starts, stops = list_intervals(cell_sums.shape[axis])
    cumulative = np.cumulative_sum(cell_sums, axis=axis, include_initial=True)
    sums: Array = cumulative.take(stops, axis=axis) - cumulative.take(starts, axis=axis)
    return sums
