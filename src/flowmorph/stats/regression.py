"""Weighted least squares of each of two pooled samples on a common design matrix."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtri

from flowmorph.aliases import Array
from flowmorph.runtime.threads import map_blocks
from flowmorph.stats.ranks import compute_mid_ranks

MAX_DEGREE = 5  # of the polynomials in each condition
DISTINCT_VALUES_PER_DEGREE = 12  # a condition with fewer values may be a label, such as an era, and gets no polynomial
ROWS_PER_DEGREE = 500
BLOCK_ROWS = 4096  # a block of the design matrix stays in the CPU's cache


def build_smooth_basis(values: Array, distinct_count: int, effective_rows: float) -> list[Array]:
    """Build the regressors for a smooth dependence on one condition.

    Args:
        values: The condition, shape (n_rows,).
        distinct_count: The number of distinct `values`.
        effective_rows: The effective size of the smaller sample.

    Returns:
        The Legendre polynomials P_1 to P_d of 2u − 1 for the mid-rank u, followed by Φ⁻¹(u) if d > 2. Each has shape
        (n_rows,). The degree d is as high as the distinct values and the rows support, and may be 0.
    """
    degree = int(min(MAX_DEGREE, distinct_count // DISTINCT_VALUES_PER_DEGREE, 1 + effective_rows / ROWS_PER_DEGREE))
    if degree == 0:
        return []
    ranks = compute_mid_ranks(values).astype(np.float32)
    basis = list(np.polynomial.legendre.legvander(2 * ranks - 1, degree).T[1:].astype(np.float32, copy=False))
    if degree > 2:
        basis.append(ndtri(ranks))
    return basis


def invert_gram(gram: Array) -> Array:
    """Return the pseudo-inverse of symmetric matrices, without the directions that float32 sums do not resolve."""
    inverse: Array = np.linalg.pinv(gram, 1e-5, hermitian=True)
    return inverse


class SampleRegression:
    """A separate weighted least-squares fit for each of two pooled samples.

    Args:
        design: The regressors in float32, shape (n_regressors, n_rows).
        weights: Shape (n_rows,).
        sample_slices: The rows of each sample.
    """

    def __init__(self, design: Array, weights: Array, sample_slices: tuple[slice, slice]) -> None:
        self.design = design
        self.weights = weights.astype(np.float32)
        self.sample_slices = sample_slices
        self._inverse_grams = [
            invert_gram(_compute_gram(design[:, rows], self.weights[rows])) for rows in sample_slices
        ]

    def add_regressor(self, regressor: Array) -> SampleRegression:
        """Return a new regression whose design also has `regressor`, of shape (n_rows,)."""
        return SampleRegression(np.vstack([self.design, regressor]), self.weights, self.sample_slices)

    def fit_coefficients(self, values: Array) -> Array:
        """Fit `values`, of shape (n_rows,), and return the coefficients with shape (2, n_regressors)."""
        weighted = self.weights * values
        coefficients = np.empty((2, len(self.design)), np.float32)
        for sample, rows in enumerate(self.sample_slices):
            coefficients[sample] = self._inverse_grams[sample] @ (self.design[:, rows] @ weighted[rows])
        return coefficients

    def compute_residuals(self, values: Array, coefficients: Array) -> Array:
        """Return `values` minus each sample's fit with its row of `coefficients`."""
        residuals = values.astype(np.float32)
        for sample, rows in enumerate(self.sample_slices):
            residuals[rows] -= coefficients[sample] @ self.design[:, rows]
        return residuals

    def compute_pooled_residuals(self, values: Array, coefficients: Array) -> Array:
        """Return `values` minus the mean of both samples' fits, which leaves the difference between the samples."""
        return self.compute_residuals(values, np.tile(coefficients.mean(axis=0), (2, 1)))


def _compute_gram(design: Array, weights: Array) -> Array:
    """Return X W Xᵀ. The blocks' float32 products are added in float64."""

    def compute_block(rows: slice) -> Array:
        product: Array = design[:, rows] * weights[rows] @ design[:, rows].T
        return product

    gram: Array = np.sum(map_blocks(compute_block, len(weights), BLOCK_ROWS), axis=0, dtype=np.float64)
    return gram
