"""A fixed, coarse partition of one condition, and a test for a trend across its slices."""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.stats.cells import MIN_EFFECTIVE_ROWS
from flowmorph.stats.moments import compute_mean_pull
from flowmorph.stats.ranks import compute_mid_ranks
from flowmorph.stats.significance import convert_chi_square_to_sigma

EDGE_QUANTILES = np.r_[ndtr([-3.2, -2.8, -2.33, -1.8]), np.arange(1, 10) / 10, ndtr([1.8, 2.33, 2.8, 3.2])]
MAX_DISCRETE_VALUES = 32
TREND_DEGREE = 3


class Slices:
    """The deciles of a condition and smaller slices in its tails, or one slice for each value of a discrete one.

    Args:
        values: The condition, shape (n_rows,).
        effective_rows: The effective size of the smaller sample, which limits the reach into the tails.

    Attributes:
        edges: The inner edges. Slice k is edges[k − 1] < value <= edges[k].
        discrete_values: The distinct values, or None if there are more than MAX_DISCRETE_VALUES.
    """

    def __init__(self, values: Array, effective_rows: float) -> None:
        sorted_values = np.sort(values)
        distinct_values = np.unique(sorted_values)
        self.discrete_values: Array | None = None
        if len(distinct_values) <= MAX_DISCRETE_VALUES:
            self.discrete_values = edges = distinct_values
        else:
            tail_rows = np.minimum(EDGE_QUANTILES, 1 - EDGE_QUANTILES) * effective_rows
            quantiles = EDGE_QUANTILES[tail_rows > 1.5 * MIN_EFFECTIVE_ROWS]
            edges = np.unique(sorted_values[(quantiles * (len(values) - 1)).astype(int)])
        self.edges = edges[edges < distinct_values[-1]]

    def __len__(self) -> int:
        return len(self.edges) + 1

    def find_indices(self, values: Array) -> Array:
        """Return the index of the slice of each of `values`."""
        return np.searchsorted(self.edges, values).astype(np.uint16)

    def get_bounds(self, start: int, stop: int) -> tuple[float, float]:
        """Return the lower and the upper edge of the slices `start` to `stop` − 1. An open end is infinite."""
        edges = [-math.inf, *self.edges.tolist(), math.inf]
        return edges[start], edges[stop]


def compute_trend_sigma(moment_sums: Array, variance_factor: float) -> float:
    """Test the projection of the slices' pulls on the polynomials of their rank, up to TREND_DEGREE.

    Args:
        moment_sums: As for `compute_mean_pull`, shape (6, 2, n_slices).
        variance_factor: The variance of a pull under the null hypothesis.

    Returns:
        The one-sided significance of the projection's chi-square. It is 0 if too few slices have enough rows.
    """
    parameter_count = TREND_DEGREE + 1
    pulls = compute_mean_pull(moment_sums)
    is_tested = pulls != 0
    if is_tested.sum() <= parameter_count:
        return 0.0
    sum_w, sum_w2 = moment_sums[:2, :, is_tested]
    precisions = 1 / (sum_w2 / sum_w**2).sum(axis=0)
    ranks = compute_mid_ranks(np.arange(len(precisions)), precisions)
    basis, _ = np.linalg.qr(np.vander(ranks, parameter_count) * np.sqrt(precisions)[:, None])
    chi_square = float(np.square(pulls[is_tested] @ basis).sum())
    return convert_chi_square_to_sigma(chi_square / variance_factor, parameter_count)
