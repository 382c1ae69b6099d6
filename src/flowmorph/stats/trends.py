"""Score tests for a smooth difference between the means of two weighted samples."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.special import chdtrc

from flowmorph.aliases import Array
from flowmorph.runtime.threads import map_blocks
from flowmorph.stats.regression import BLOCK_ROWS, invert_gram

MIN_RELATIVE_RESIDUAL = 1e-3  # below this, the regressors determine the statistic and only rounding errors remain


def run_score_tests(
    statistics: Sequence[Array],
    regressors: Sequence[Array],
    is_used: Array,
    groups: Sequence[Sequence[int]],
    signed_weights: Array,
    weights: Array,
) -> list[float]:
    """Test whether the samples' means differ along any group of regressors, in two passes over the rows.

    Each statistic is fitted to both samples together, which leaves the residuals r. For a group of regressors x, the
    score U = Σ s w r x has the covariance V = Σ (w r)² x xᵀ. If the samples agree, Uᵀ V⁻¹ U is chi-square distributed
    with one degree of freedom for each regressor of the group.

    Args:
        statistics: The pooled values to test, each of shape (n_rows,).
        regressors: Each of shape (n_rows,).
        is_used: Whether a statistic's fit and tests have a regressor, shape (n_statistics, n_regressors).
        groups: The indices of the regressors that are tested together.
        signed_weights: s w, where s is −1 for the first sample and 1 for the second. Shape (n_rows,).
        weights: w, shape (n_rows,).

    Returns:
        For each statistic, the smallest p-value of its groups, with the Bonferroni correction for their number.
    """
    row_count = len(weights)
    coefficients = _fit_pooled(statistics, regressors, is_used, weights)
    pairs = [pair for group in groups for pair in product(group, group)]
    (first, second), pair_indices = np.unique(np.sort(pairs).T, axis=1, return_inverse=True)
    group_pair_indices = np.split(pair_indices.ravel(), np.cumsum([len(group) ** 2 for group in groups])[:-1])

    def sum_block(rows: slice) -> tuple[Array, Array, Array]:
        design = _stack_block(regressors, rows)
        residuals = _stack_block(statistics, rows) - coefficients @ design
        terms = residuals * (signed_weights[rows] * row_count).astype(np.float32)  # scaled to the order of 1
        covariances = np.square(terms) @ (design[first] * design[second]).T
        return terms @ design.T, covariances, np.abs(residuals).max(axis=1)

    block_scores, block_covariances, block_maxima = zip(*map_blocks(sum_block, row_count, BLOCK_ROWS), strict=True)
    scores = np.sum(block_scores, axis=0, dtype=float)
    covariances = np.sum(block_covariances, axis=0, dtype=float)

    min_p_values = np.ones(len(statistics))
    test_counts = np.zeros(len(statistics))
    for group, indices in zip(groups, group_pair_indices, strict=True):
        score = scores[:, group]
        covariance = covariances[:, indices].reshape(-1, len(group), len(group))
        chi_square = np.einsum("qi,qij,qj->q", score, invert_gram(covariance), score)
        is_tested = is_used[:, group].all(axis=1)
        np.minimum(min_p_values, chdtrc(len(group), chi_square), out=min_p_values, where=is_tested)
        test_counts += is_tested

    scales = np.array([np.abs(statistic).max() for statistic in statistics])
    has_residuals = np.max(block_maxima, axis=0) > MIN_RELATIVE_RESIDUAL * scales
    p_values: list[float] = np.where(has_residuals, np.minimum(min_p_values * test_counts, 1), 1).tolist()
    return p_values


def _fit_pooled(statistics: Sequence[Array], regressors: Sequence[Array], is_used: Array, weights: Array) -> Array:
    """Return the weighted least-squares coefficients, shape (n_statistics, n_regressors), with 0 where not used."""

    def sum_block(rows: slice) -> Array:
        block = _stack_block([*regressors, *statistics], rows)
        products: Array = block[: len(regressors)] * weights[rows].astype(np.float32) @ block.T
        return products

    products = np.sum(map_blocks(sum_block, len(weights), BLOCK_ROWS), axis=0, dtype=float)
    gram, projections = np.hsplit(products, [len(regressors)])
    coefficients = np.zeros(is_used.shape, np.float32)
    for index, mask in enumerate(is_used):
        coefficients[index, mask] = invert_gram(gram[np.ix_(mask, mask)]) @ projections[mask, index]
    return coefficients


def _stack_block(arrays: Sequence[Array], rows: slice) -> Array:
    return np.stack([array[rows] for array in arrays], dtype=np.float32)
