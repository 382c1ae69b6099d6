"""Mid-ranks and normal scores of weighted samples with ties."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from flowmorph.aliases import Array


def compute_mid_ranks(values: Array, weights: Array | None = None) -> Array:
    """Compute the mid-rank P(X < x) + P(X = x) / 2 of each value x in its empirical distribution.

    Negative weights can make the distribution function decrease. It is then replaced by the mean of its upper and
    lower monotone envelopes.

    Args:
        values: Shape (n_rows,), without NaN.
        weights: Shape (n_rows,), with a positive sum. None means equal weights.

    Returns:
        Mid-ranks in [0, 1], shape (n_rows,). Equal values have equal ranks.
    """
    _, value_indices = np.unique(values, return_inverse=True)
    cumulative = np.cumsum(np.bincount(value_indices, weights))
    upper_envelope = np.maximum.accumulate(cumulative)
    lower_envelope = np.minimum.accumulate(cumulative[::-1])[::-1]
    total = cumulative[-1]
    inner = ((upper_envelope + lower_envelope) / 2)[:-1].clip(0, total)
    bounds = np.concatenate([[0], inner, [total]])
    mid_ranks: Array = (bounds[:-1] + bounds[1:]) / (2 * total)
    return mid_ranks.take(value_indices)


def compute_normal_scores(values: Array, weights: Array | None = None, *, min_tail: float = 0.0) -> Array:
    """Compute the normal score Φ⁻¹(mid-rank) of each value.

    Args:
        values: Shape (n_rows,), without NaN.
        weights: As for `compute_mid_ranks`.
        min_tail: Mid-ranks are clipped to [min_tail, 1 − min_tail], which limits the influence of outliers.

    Returns:
        The scores, shape (n_rows,).
    """
    scores: Array = ndtri(compute_mid_ranks(values, weights).clip(min_tail, 1 - min_tail))
    return scores
