"""An exhaustive scan over all boxes on a grid in one or two conditions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.target import kernel
from flowmorph.stats.boxes import Axis, Box, Interval, compute_threshold, find_split_indices, make_box
from flowmorph.stats.cells import MIN_EFFECTIVE_ROWS, list_intervals, sum_by_cell, sum_by_sample_and_cell, sum_intervals

_MIN_TAIL_CELL_ROWS = 4 * MIN_EFFECTIVE_ROWS


class SortedAxis:
    """The rows sorted along `axis` of `conditions`, which has shape (n_conditions, n_rows).

    Attributes:
        axis: The axis.
        order: The row indices in ascending order of their values.
        values: The values in that order.
    """

    def __init__(self, axis: Axis, conditions: Array) -> None:
        values = axis.get_values(conditions)
        self.axis = axis
        self.order = np.argsort(values)
        self.values = values.take(self.order)


class AxisGrid:
    """About `cell_count` cells with equal row counts along an axis, and geometrically smaller ones in both tails.

    An axis with at most `cell_count` distinct values has one cell for each.

    Attributes:
        axis: The axis.
        edges: From −inf to inf, shape (n_cells + 1,).
        cell_indices: The cell of each row, shape (n_rows,).
    """

    def __init__(self, sorted_axis: SortedAxis, cell_count: int) -> None:
        values = sorted_axis.values
        row_count = len(values)
        splits = find_split_indices(values)
        if len(splits) - 1 > cell_count:
            bulk = np.arange(1, cell_count) * row_count / cell_count
            tail_end = max(row_count / cell_count, _MIN_TAIL_CELL_ROWS)
            tail = np.geomspace(_MIN_TAIL_CELL_ROWS, tail_end, max(cell_count // 20, 3))
            ranks = np.concatenate([tail, bulk, row_count - tail]).clip(0, row_count - 1).astype(int)
            splits = np.union1d(np.searchsorted(values, values[ranks], "right"), [0, row_count])
        self.axis = sorted_axis.axis
        self.edges = [compute_threshold(values, split) for split in splits]
        self.cell_indices = np.empty(row_count, np.uint16)
        self.cell_indices[sorted_axis.order] = np.repeat(np.arange(len(splits) - 1, dtype=np.uint16), np.diff(splits))


class BoxScan:
    """All boxes on one or two grids that hold more than MIN_EFFECTIVE_ROWS effective rows of each sample.

    Args:
        grids: The grids, along different conditions.
        weight_terms: (w, w²) of the pooled rows, shape (n_rows, 2).
        first_count: The number of rows of the first sample.

    Attributes:
        box_count: The number of boxes on the grids, whatever their rows.
    """

    def __init__(self, grids: Sequence[AxisGrid], weight_terms: Array, first_count: int) -> None:
        self.grids = grids
        self._shape = [len(grid.edges) - 1 for grid in grids]
        self._intervals = [list_intervals(cell_count) for cell_count in self._shape]
        self._cell_indices = np.ravel_multi_index([grid.cell_indices for grid in grids], self._shape).astype(np.uint16)

        sums = sum_by_sample_and_cell(self._cell_indices, weight_terms, math.prod(self._shape), first_count)
        sums = sums.reshape(2, 2, *self._shape)
        for dimension in range(2, sums.ndim):
            sums = sum_intervals(sums, dimension)
        sum_w, sum_w2 = sums
        has_enough_rows = (sum_w > np.sqrt(MIN_EFFECTIVE_ROWS * sum_w2.clip(0)) + 1e-12).all(axis=0)
        inverse_variances = np.divide(1, sum_w2.sum(axis=0), out=np.zeros(sum_w.shape[1:]), where=has_enough_rows)
        self._inverse_variances = inverse_variances.astype(np.float32)
        self.box_count = inverse_variances.size

    def find_best_boxes(self, terms: Array) -> list[tuple[Box, float]]:
        """Maximise (Σ terms)² / Σ w² over the boxes, where both sums are over the rows inside.

        Args:
            terms: Shape (n_rows, n_terms).

        Returns:
            The best box and its value for each column of `terms`.
        """
        results = []
        for flat_sums in sum_by_cell(self._cell_indices, terms, math.prod(self._shape)):
            sums = flat_sums.reshape(-1, self._shape[-1])
            if len(self.grids) == 2:
                sums = sum_intervals(sums, axis=0)
            cumulative = np.ascontiguousarray(np.cumulative_sum(sums, axis=1, include_initial=True))
            box_index, value = _maximise_over_intervals(cumulative, self._inverse_variances.ravel())
            results.append((self._get_box(box_index), value))
        return results

    def _get_box(self, box_index: int) -> Box:
        indices = np.unravel_index(box_index, self._inverse_variances.shape)
        return make_box(
            Interval(grid.axis, grid.edges[starts[index]], grid.edges[stops[index]])
            for grid, (starts, stops), index in zip(self.grids, self._intervals, indices, strict=True)
        )


@kernel
def _maximise_over_intervals(cumulative: Array, factors: Array) -> tuple[int, float]:
    """Return the first argmax and the maximum of (cumulative[i, stop] − cumulative[i, start])² × factor.

    `factors` is flat, in the order of i, start and stop, for start < stop. Unsigned indices spare numba the test for
    negative ones.
    """
    index, best_index, best_value = 0, 0, 0.0
    for i in range(cumulative.shape[0]):
        for start in range(cumulative.shape[1]):
            for stop in range(start + 1, cumulative.shape[1]):
                total = cumulative[i, np.uintp(stop)] - cumulative[i, start]
                value = total * total * factors[np.uintp(index)]
                if value > best_value:
                    best_index, best_value = index, value
                index += 1
    return best_index, best_value
