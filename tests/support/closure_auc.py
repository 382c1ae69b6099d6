"""The closure AUC of the benchmarks, with a reweighting that is independent of the one under test."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import expit

from flowmorph.aliases import Array
from flowmorph.correction.marginals.tables import compute_centered_scores
from flowmorph.runtime.arrays import compute_quadratic_terms
from flowmorph.stats.two_sample import DEFAULT_SPLIT_COUNT, run_two_sample_test


def fit_quadratic_odds(conditions: Array, is_data: Array, weight: Array | float = 1) -> Array:
    """Return the odds of data to simulation, from a logistic regression that is quadratic in `conditions`.

    `conditions` has the shape (n_conditions, n_rows).
    """
    standardised = [(values - values.mean()) / (values.std() or 1) for values in conditions.astype(np.float64)]
    terms = np.stack(list(compute_quadratic_terms(standardised, len(is_data))), axis=1)
    coefficients = np.zeros(terms.shape[1])
    for _ in range(12):  # Newton's method, with a unit ridge penalty
        p = expit(terms @ coefficients)
        hessian = (terms.T * (weight * p * (1 - p))) @ terms + np.eye(len(coefficients))
        coefficients -= np.linalg.solve(hessian, terms.T @ (weight * (p - is_data)) + coefficients)
    odds: Array = np.exp(terms @ coefficients)
    return odds


def compute_auc(
    mc: Mapping[str, Array],
    data: Mapping[str, Array],
    features: Sequence[str],
    conditions: Sequence[str],
    *,
    splits: int = DEFAULT_SPLIT_COUNT,
    by_score: bool = False,
) -> float:
    """Return the AUC of the report's classifier, with simulation reweighted by `fit_quadratic_odds`.

    A column `weight` gives the row weights. With `by_score`, the reweighting uses the conditions' normal scores, which
    suits long tails.
    """
    matrices, weights = [], []
    for sample in (mc, data):
        matrices.append(np.stack([sample[name] for name in (*features, *conditions)], dtype=np.float32))
        weights.append(sample.get("weight", np.ones(matrices[-1].shape[1])))
    is_data = np.repeat([False, True], [matrix.shape[1] for matrix in matrices])
    weight = np.concatenate(weights)
    regressors = np.concatenate(matrices, axis=1)[len(features) :]
    if by_score:
        regressors = np.stack([compute_centered_scores(values) for values in regressors])
    odds = fit_quadratic_odds(regressors, is_data, weight)
    return run_two_sample_test(*matrices, (odds * weight)[~is_data], weight[is_data], splits=splits).auc
