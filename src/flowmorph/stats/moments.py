"""Statistics whose means measure a shift or a width, and the significance of a difference between two means."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.stats.cells import MIN_EFFECTIVE_ROWS

MAX_ABS_SCORE = 4
_MEAN_ABS_NORMAL = np.float32(np.sqrt(2 / np.pi))


def compute_shift_and_width(normal_scores: Array, is_continuous: Array) -> tuple[Array, Array]:
    """Compute the per-row statistics z and |z| − √(2/π), whose means respond to a shift and to a change of width.

    Both have a mean of 0 for a standard normal z.

    Args:
        normal_scores: z, shape (n_rows,). It is clipped to ±MAX_ABS_SCORE.
        is_continuous: Shape (n_rows,). Both statistics are 0 where this is False, as on a point mass.

    Returns:
        The shift statistic and the width statistic, each of shape (n_rows,).
    """
    clipped = normal_scores.clip(-MAX_ABS_SCORE, MAX_ABS_SCORE)
    return clipped * is_continuous, (np.abs(clipped) - _MEAN_ABS_NORMAL) * is_continuous


def compute_moment_terms(values: Array, weights: Array) -> Array:
    """Return (w, w², w x, w² x, w x², w² x²) for `values` x and `weights` w, with shape (n_rows, 6)."""
    weighted = weights * values
    return np.column_stack([weights, weights**2, weighted, weights * weighted, weighted * values, weighted**2])


@np.errstate(divide="ignore", invalid="ignore")
def compute_mean_pull(moment_sums: Array) -> Array:
    """Compute the difference between two samples' weighted means, in standard errors.

    The variance is the larger of the unpooled estimate, Σ_samples Σ w² (x − mean)² / (Σ w)², and the pooled one. With
    either alone, a few nearly equal rows or one outlier would be significant.

    Args:
        moment_sums: Sums of `compute_moment_terms` over each sample's rows, shape (6, 2, ...).

    Returns:
        (first mean − second mean) / standard error, shape (...). It is 0 where either sample has fewer than
        MIN_EFFECTIVE_ROWS effective rows.
    """
    sum_w, sum_w2, sum_wx, sum_w2x, sum_wx2, sum_w2x2 = moment_sums
    means = sum_wx / sum_w
    effective_rows = sum_w**2 / sum_w2
    unpooled_variance = ((sum_w2x2 - 2 * means * sum_w2x + means**2 * sum_w2) / sum_w**2).sum(axis=0)

    total_rows = effective_rows.sum(axis=0)
    pooled_mean = (effective_rows * means).sum(axis=0) / total_rows
    mean_square_deviations = sum_wx2 / sum_w - 2 * pooled_mean * means + pooled_mean**2
    row_variance = (effective_rows * mean_square_deviations).sum(axis=0) / total_rows
    pooled_variance = row_variance * (1 / effective_rows).sum(axis=0)

    standard_error = np.sqrt(np.maximum(unpooled_variance, pooled_variance).clip(1e-10))
    has_enough_rows = ((sum_w > 0) & (effective_rows >= MIN_EFFECTIVE_ROWS)).all(axis=0)
    return np.where(has_enough_rows, (means[0] - means[1]) / standard_error, 0.0)


def compute_fraction_pull(passing_sums: Array, total_sums: Array) -> Array:
    """Apply `compute_mean_pull` to the indicator of a selection.

    Args:
        passing_sums: (Σ w, Σ w²) over the selected rows of each sample, shape (2, 2, n_selections).
        total_sums: The same over all rows, shape (2, 2, 1).

    Returns:
        The difference between the selected fractions in standard errors, shape (n_selections,).
    """
    totals = np.broadcast_to(total_sums, passing_sums.shape)
    return compute_mean_pull(np.concatenate([totals, passing_sums, passing_sums]))  # x = x² for an indicator
