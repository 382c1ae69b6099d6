"""Handle weights that would destabilise a fit: signed weights that cancel at some conditions, and outliers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.samples.rows import Rows
from flowmorph.stats.boosting import fit_classifier

MIN_NET_FRACTION = 0.1  # where `fit_net_fraction` estimates less, a sample counts as empty
MAX_OUTLIERS = 5  # so few rows cannot describe a process, whatever their weights
_MAX_FIT_ROWS = 200_000
_CLASSIFIER_SETTINGS = {"max_depth": 3, "eta": 0.3, "min_child_weight": 10}


def fit_net_fraction(rows: Rows) -> Callable[[Array], Array]:
    """Estimate Σw / Σ|w| as a function of the conditions, with a classifier of positive against negative weights.

    Args:
        rows: The sample.

    Returns:
        A function from conditions of shape (n_conditions, n_rows) to the estimates, of shape (n_rows,). They are
        relative to Σw / Σ|w| of the whole sample.
    """
    conditions = rows.conditions[:, :_MAX_FIT_ROWS].T
    weights = rows.weight[:_MAX_FIT_ROWS]
    if not (len(rows.conditions) and weights.min() < 0 < weights.max()):
        return lambda query: np.ones(query.shape[1])

    abs_weights = np.abs(weights)
    is_validation = np.arange(len(weights)) % 5 == 0
    predict_log_odds = fit_classifier(
        conditions,
        weights > 0,
        abs_weights / abs_weights.mean(),
        np.flatnonzero(~is_validation),
        np.flatnonzero(is_validation),
        _CLASSIFIER_SETTINGS,
    )
    overall_fraction = rows.weight.sum() / np.abs(rows.weight).sum()
    # P(w > 0) - P(w < 0) = tanh(log_odds / 2)
    return lambda query: np.tanh(predict_log_odds(query.T) / 2) / overall_fraction


def compute_capping_factors(weights: Array) -> Array:
    """Compute the factors that cap |w| at √Σw², summed over all but the MAX_OUTLIERS largest weights.

    No row can then shift a distribution by more than the statistical error of the others.

    Args:
        weights: Signed weights, of shape (n_rows,).

    Returns:
        Factors of at most 1, of shape (n_rows,).
    """
    abs_weights = np.abs(weights) / np.abs(weights).max()
    cap = np.linalg.norm(np.partition(abs_weights, -MAX_OUTLIERS)[:-MAX_OUTLIERS])
    factors: Array = cap / np.maximum(abs_weights, cap)
    return factors
