"""Dequantisation of features on a fine grid, such as integers and NanoAOD's reduced-precision floats.

The count of one grid value is dominated by Poisson noise, and a table that reproduced it would put spikes into the
result. So the table is built from dequantised values, and each grid value then gets its cell's probability as a tie.
"""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
from scipy.ndimage import minimum_filter1d
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.correction.model.header import Table
from flowmorph.modelfile.limits import MAX_KNOTS

MIN_GRID_VALUES = 30  # with fewer distinct values, each one's count is the best estimate of its probability
MIN_TIE_PROBABILITY = 5e-4  # a smaller tie is invisible in a histogram, and each tie slows the engine
_STEP_WINDOW = 10  # the local step is the minimum of this many spacings, since a sample misses some grid values


class Grid(NamedTuple):
    """The distinct values of a sample in ascending order, and the width of each one's cell."""

    values: Array
    steps: Array

    @classmethod
    def from_sample(cls, sample: Array) -> Self | None:
        """Infer the grid. Return None if there are few distinct values, or if over half of the rows are unique."""
        values, counts = np.unique(sample, return_counts=True)
        if len(values) < MIN_GRID_VALUES or 2 * np.count_nonzero(counts == 1) > len(sample):
            return None
        spacings = np.diff(values.astype(np.float64), prepend=-np.inf)
        return cls(values, minimum_filter1d(spacings, _STEP_WINDOW, mode="nearest"))

    def dequantize_values(self, sample: Array) -> Array:
        """Move each value of `sample` to a uniformly random position in its cell."""
        offsets = np.random.default_rng(0).uniform(-0.5, 0.5, len(sample))
        dequantized: Array = (sample + offsets * self.steps[np.searchsorted(self.values, sample)]).astype(np.float32)
        return dequantized

    def insert_ties(self, table: Table) -> Table:
        """Replace each cell of `table` with over MIN_TIE_PROBABILITY by a tie, as far as MAX_KNOTS allows."""
        cell_edges = self.values + self.steps * np.array([[-0.5], [0.5]])  # (2, n_values)
        edge_scores = np.interp(cell_edges, table.x, table.t)
        probabilities = ndtr(edge_scores[1]) - ndtr(edge_scores[0])
        tie_count = min((probabilities > MIN_TIE_PROBABILITY).sum(), (MAX_KNOTS - len(table.x)) // 2)
        tie_indices = np.sort(np.argsort(-probabilities)[:tie_count])

        # The original knots remain where they are outside the ties' cells.
        lower_edges, upper_edges = cell_edges[:, tie_indices]
        is_outside = np.searchsorted(lower_edges, table.x, "right") == np.searchsorted(upper_edges, table.x)
        x = np.concatenate([table.x[is_outside], np.repeat(self.values[tie_indices], 2)])
        t = np.concatenate([table.t[is_outside], edge_scores[:, tie_indices].T.ravel()]).astype(np.float32)
        return Table(np.sort(x), np.sort(t))
