"""Quantile tables: piecewise-linear maps from a sample's values x to normal scores t = Φ⁻¹(F(x))."""

from __future__ import annotations

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from flowmorph.aliases import Array
from flowmorph.correction.model.header import MAX_SCORE, Table
from flowmorph.correction.samples.rows import compute_effective_size
from flowmorph.modelfile.limits import MAX_KNOTS
from flowmorph.stats.boxes import find_split_indices
from flowmorph.stats.ranks import compute_normal_scores

KNOT_FACTOR = 2.5  # a table starts with KNOT_FACTOR × n_rows^(1/5) knots, the optimal rate for a smooth density
SUBDIVISIONS = 6  # the linear segments in which each cubic segment is stored
CONDITION_KNOTS = 64
MAX_SPIKES = 100
MAX_REFINEMENT_ROUNDS = 12
TAIL_ROWS = 10  # a table ends where this many rows remain, since further quantiles are dominated by noise
KS_THRESHOLD = 1.7  # a cell is split at this Kolmogorov-Smirnov statistic (p = 0.6%)
AD_THRESHOLD, WEAK_AD_THRESHOLD = 6.0, 2.5  # the critical Anderson-Darling statistics for p = 0.1% and p = 5%


class EmpiricalDistribution:
    """The weighted empirical distribution of a sample.

    Args:
        values: Shape (n_rows,), not empty and without NaN.
        weights: Shape (n_rows,), signed and with a positive sum.

    Attributes:
        values: The distinct values in ascending order, of shape (n_values,).
        counts: The number of rows with each value.
        cdf_left: P(X < x) for each value x.
        cdf_right: P(X <= x) for each value x.
        effective_size: (Σw)² / Σw².
    """

    def __init__(self, values: Array, weights: Array) -> None:
        self.effective_size = compute_effective_size(weights)
        weight_sum = weights.sum()
        order = np.argsort(values, kind="stable")
        sorted_values, sorted_weights = values.take(order), weights.take(order)
        split_indices = find_split_indices(sorted_values)
        self.values = sorted_values.take(split_indices[:-1])
        self.counts = np.diff(split_indices)

        last_indices = split_indices[1:] - 1
        self._cumulative_variance = np.cumsum(np.square(sorted_weights / weight_sum)).take(last_indices)
        cdf = np.cumsum(sorted_weights).take(last_indices) / weight_sum
        if weights.min() < 0:  # the sum can then decrease, so take the mean of its two monotone envelopes
            cdf = (np.maximum.accumulate(cdf) + np.minimum.accumulate(cdf[::-1])[::-1]) / 2
        self.cdf_right = cdf.clip(0, 1)
        self.cdf_right[-1] = 1
        self.cdf_left = np.concatenate([[0], self.cdf_right[:-1]])

    def evaluate_cdf(self, x: Array) -> Array:
        """Return P(X <= x) for any values `x`."""
        return self._evaluate_step_function(self.cdf_right, x)

    def find_quantile_indices(self, probabilities: Array) -> Array:
        """Return the indices into `values` of the quantiles at `probabilities`."""
        return np.searchsorted(self.cdf_right, probabilities).clip(max=len(self.values) - 1)

    def compute_cell_variances(self, edges: Array) -> Array:
        """Return the variance Σw² / (Σw)² of the probability of each cell between consecutive `edges`."""
        variances: Array = np.diff(self._evaluate_step_function(self._cumulative_variance, edges))
        return variances

    def compute_score_range(self) -> tuple[float, float]:
        """Return the normal scores beyond which each tail has fewer than TAIL_ROWS effective rows."""

        def compute_tail_score(probabilities: Array, variances: Array) -> float:
            is_imprecise = (probabilities**2 < TAIL_ROWS * variances) & (probabilities < 0.1)
            score = float(-ndtri(probabilities[is_imprecise].max(initial=0)))
            return min(_compute_max_score(self.effective_size), score)

        variances = self._cumulative_variance
        low = -compute_tail_score(self.cdf_right, variances)
        high = compute_tail_score(1 - self.cdf_right, variances[-1] - variances)
        return low, high

    def _evaluate_step_function(self, cumulative_sums: Array, x: Array) -> Array:
        value_counts = np.searchsorted(self.values, x, side="right")
        return np.where(value_counts > 0, cumulative_sums[value_counts - 1], 0)


def distributions_differ(
    first: EmpiricalDistribution, second: EmpiricalDistribution, threshold: float = AD_THRESHOLD
) -> bool:
    """Run the two-sample Anderson-Darling test, on 1,000 quantiles of the larger sample.

    Args:
        first: One sample, with the effective size n and the distribution function F.
        second: The other, with m and G.
        threshold: The critical value.

    Returns:
        Whether n m / (n + m) × mean((F - G)² / (H (1 - H))) exceeds `threshold`, where H = (n F + m G) / (n + m).
    """
    n, m = first.effective_size, second.effective_size
    larger = first if n > m else second
    grid = larger.values[larger.find_quantile_indices((np.arange(1000) + 0.5) / 1000)]
    first_cdf, second_cdf = first.evaluate_cdf(grid), second.evaluate_cdf(grid)
    pooled_cdf = (n * first_cdf + m * second_cdf) / (n + m)
    distance = np.mean((first_cdf - second_cdf) ** 2 / np.maximum(pooled_cdf * (1 - pooled_cdf), 1e-9))
    return bool(distance * n * m / (n + m) > threshold)


def compute_centered_scores(values: Array) -> Array:
    """Compute Φ⁻¹(mid-rank) of `values`, of shape (n_rows,), minus its mean, which ties can make nonzero."""
    scores = compute_normal_scores(values)
    return scores - float(scores.mean())


def build_condition_table(values: Array) -> Table:
    """Build the table that normalises a condition for the networks.

    Args:
        values: The condition in both samples, of shape (n_rows,).

    Returns:
        A table without ties from the minimum to the maximum, with knots at equally spaced normal scores.
    """
    scores = np.linspace(-1, 1, CONDITION_KNOTS) * _compute_max_score(len(values))
    levels = np.concatenate([[0], ndtr(scores[1:-1]), [1]])
    x, knot_indices = np.unique(np.quantile(np.sort(values), levels, method="nearest"), return_inverse=True)
    mean_scores = np.bincount(knot_indices, scores) / np.bincount(knot_indices)
    return Table(x, mean_scores.astype(np.float32))


def build_quantile_table(sample: EmpiricalDistribution) -> Table:
    """Build a sample's quantile table, with adaptive knots.

    Args:
        sample: The sample.

    Returns:
        A monotone cubic through the sample's quantiles, stored as linear segments. It has further knots at spikes, and
        in each cell that fails a Kolmogorov-Smirnov test, as at gaps and sharp edges.
    """
    low, high = sample.compute_score_range()
    knot_count = max(int(KNOT_FACTOR * sample.effective_size**0.2), 8)
    # The knots' density is the square root of the normal density: between uniform in probability and in score.
    scores = np.sqrt(2) * ndtri(np.arange(1, knot_count + 1) / (knot_count + 1))
    inner_scores = scores[(scores > low + 0.1) & (scores < high - 0.1)]
    knot_indices = np.unique(sample.find_quantile_indices(ndtr(np.concatenate([[low, high], inner_scores]))))

    # With its two neighbours as knots, a small spike becomes a tie.
    spike_indices = np.flatnonzero(sample.counts >= TAIL_ROWS * np.median(sample.counts))
    spike_indices = spike_indices[np.argsort(-sample.counts[spike_indices], kind="stable")[:MAX_SPIKES]]
    knot_indices = np.union1d(knot_indices, (spike_indices[:, None] + np.arange(-1, 2)).clip(0, len(sample.values) - 1))

    for _ in range(MAX_REFINEMENT_ROUNDS):
        new_indices = _find_new_knots(sample, knot_indices)[: MAX_KNOTS // (4 * SUBDIVISIONS) - len(knot_indices)]
        if not len(new_indices):
            break
        knot_indices = np.union1d(knot_indices, new_indices)
    return _build_table(sample, knot_indices)


def _compute_max_score(row_count: float) -> float:
    """Return the normal score beyond which TAIL_ROWS rows remain, or at most 10% of the rows."""
    return float(-ndtri(min(0.1, TAIL_ROWS / row_count)))


def _build_table(sample: EmpiricalDistribution, knot_indices: Array) -> Table:
    """Build the table with knots at `sample.values[knot_indices]`."""
    cdf_left, cdf_right = sample.cdf_left[knot_indices], sample.cdf_right[knot_indices]
    mid_ranks = (cdf_left + cdf_right) / 2
    padded_ranks = np.pad(mid_ranks, 1, "edge")
    adjacent_probabilities = padded_ranks[2:] - padded_ranks[:-2]
    probabilities = cdf_right - cdf_left
    # A value with over 1/8 of the probability of its two cells is a tie: it has a knot at each end of its step.
    is_tie = (probabilities * sample.effective_size > 2.5) & (probabilities > adjacent_probabilities / 8)
    levels = np.stack([np.where(is_tie, cdf_left, mid_ranks), cdf_right], axis=1)
    is_knot = np.stack([np.ones_like(is_tie), is_tie], axis=1)
    scores = np.clip(ndtri(levels[is_knot]), -MAX_SCORE, MAX_SCORE)
    return _smooth_table(Table(np.repeat(sample.values[knot_indices], is_knot.sum(axis=1)), scores.astype(np.float32)))


def _smooth_table(table: Table) -> Table:
    """Subdivide the cells along a monotone cubic x(t), so that the density has no large steps. Ties are preserved."""
    x, t = table.x.astype(np.float64), table.t.astype(np.float64)
    break_indices = 1 + np.flatnonzero((np.diff(x) <= 0) | (np.diff(t) <= 0))
    segments = []
    for segment_x, segment_t in zip(np.split(x, break_indices), np.split(t, break_indices), strict=True):
        knot_count = len(segment_x)
        if knot_count <= 2:
            segments.append([segment_x, segment_t])
            continue
        positions = np.arange(SUBDIVISIONS * (knot_count - 1) + 1) / SUBDIVISIONS
        fine_t = np.interp(positions, np.arange(knot_count), segment_t)
        fine_x = PchipInterpolator(segment_t, segment_x)(fine_t).astype(np.float32)
        _, distinct_indices = np.unique(fine_x, return_index=True)
        segments.append([fine_x[distinct_indices], fine_t[distinct_indices]])
    return Table(*np.concatenate(segments, axis=1).astype(np.float32))


def _find_new_knots(sample: EmpiricalDistribution, knot_indices: Array) -> Array:
    """Return the index of the worst-fitted value of each cell whose Kolmogorov-Smirnov statistic is too large."""
    if len(knot_indices) < 2:
        return knot_indices[:0]
    table = _build_table(sample, knot_indices)
    table_range = slice(knot_indices[0], knot_indices[-1])
    fitted_cdf = ndtr(np.interp(sample.values[table_range], table.x, table.t))
    distances = np.maximum(fitted_cdf - sample.cdf_left[table_range], sample.cdf_right[table_range] - fitted_cdf)
    cell_starts = knot_indices - knot_indices[0]
    distances[cell_starts[:-1]] = 0
    variances = sample.compute_cell_variances(sample.values[knot_indices]).clip(4 / sample.effective_size**2)
    fails_test = np.maximum.reduceat(distances, cell_starts[:-1]) > KS_THRESHOLD * np.sqrt(variances)
    new_indices = [
        knot_indices[cell] + distances[cell_starts[cell] : cell_starts[cell + 1]].argmax()
        for cell in np.flatnonzero(fails_test)
    ]
    return np.array(new_indices, int)
