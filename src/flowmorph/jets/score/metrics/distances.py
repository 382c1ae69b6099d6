"""Distances between two samples: Wasserstein, Fréchet, and the maximum mean discrepancy (MMD)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import curve_fit

from flowmorph.aliases import Array

# The batch sizes and counts are jetnet's defaults.
FPD_BATCH_SIZES = (1 / np.linspace(1 / 20_000, 1 / 50_000, 10)).astype(int)
FPD_BATCH_COUNT = 20  # for each size
KPD_BATCH_SIZE = 5000
KPD_BATCH_COUNT = 10

# The number of rows in one matrix product.
FPD_BLOCK_SIZE = 500
KPD_BLOCK_SIZE = 250


class Moments(NamedTuple):
    """The first two moments of a sample."""

    mean: Array  # (n_features,)
    covariance: Array  # (n_features, n_features)


class Measurement(NamedTuple):
    """A value with its statistical error."""

    value: float
    error: float

    @classmethod
    def from_batches(cls, values: Array | list[float]) -> Measurement:
        """Return the mean and the sample standard deviation of `values`."""
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)))


def compute_wasserstein(first: Array, second: Array) -> float:
    """Compute W1, the integral of |F(x) - G(x)| dx, for the empirical CDFs F and G of two 1D samples.

    `scipy.stats.wasserstein_distance` takes eight times as long, which would dominate a score of only the W1 metrics.
    """
    values = np.concatenate([np.sort(first), np.sort(second)])
    order = np.argsort(values, kind="stable")  # merges the two sorted runs in one pass
    cdf_difference = np.cumsum(np.where(order < len(first), 1 / len(first), -1 / len(second)))
    return float(np.abs(cdf_difference[:-1]) @ np.diff(values[order]))


def compute_moments(sample: Array) -> Moments:
    """Compute the mean and the unbiased covariance of a `sample` with shape `(n_rows, n_features)`, in float64."""
    mean = sample.mean(axis=0, dtype=np.float64)
    centred = sample - mean
    return Moments(mean, centred.T @ centred / (len(sample) - 1))


def compute_frechet_distance(first: Moments, second: Moments) -> float:
    """Compute the squared Fréchet distance between two Gaussians, |m1 - m2|^2 + tr(C1 + C2 - 2 sqrt(C1 C2)).

    With C1 = R R^T, the matrix C1 C2 has the eigenvalues of the symmetric R^T C2 R, so the trace of its root is real.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(first.covariance)
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    root_trace = np.sqrt(np.linalg.eigvalsh(root.T @ second.covariance @ root).clip(0)).sum()
    squared_mean_distance = np.square(first.mean - second.mean).sum()
    return float(squared_mean_distance + np.trace(first.covariance + second.covariance) - 2 * root_trace)


def compute_fpd(reference: Array, generated: Array, seed: int) -> Measurement:
    """Compute the Fréchet physics distance (Kansal et al., arXiv:2211.10295).

    It is the Fréchet distance extrapolated to an infinite batch size: the intercept a of a fit of a + b / n to the
    mean distance at each batch size n.

    Args:
        reference: `(n_reference_jets, n_features)`.
        generated: `(n_generated_jets, n_features)`.
        seed: the random seed, which gives the same batches as in jetnet.

    Returns:
        The intercept, and its error from the fit.
    """
    reference, generated = _scale_features(reference, generated)
    rng = np.random.default_rng(seed)
    batch_sizes = np.repeat(FPD_BATCH_SIZES, FPD_BATCH_COUNT)
    # The number of times that each row is drawn into each batch.
    reference_counts = np.empty((len(batch_sizes), len(reference)), np.uint16)
    generated_counts = np.empty((len(batch_sizes), len(generated)), np.uint16)
    for batch_index, batch_size in enumerate(batch_sizes):
        reference_counts[batch_index] = np.bincount(rng.choice(len(reference), batch_size), minlength=len(reference))
        generated_counts[batch_index] = np.bincount(rng.choice(len(generated), batch_size), minlength=len(generated))
    reference_moments = _compute_batch_moments(reference, reference_counts)
    generated_moments = _compute_batch_moments(generated, generated_counts)
    batch_distances = list(map(compute_frechet_distance, reference_moments, generated_moments))
    mean_distances = np.reshape(batch_distances, (len(FPD_BATCH_SIZES), -1)).mean(axis=1)
    # This is jetnet's fit, so that results are comparable with published ones. Its tolerances are absolute, so for a
    # good generator it stops early and retains the finite-batch bias of about 1e-4. The floor has the same bias.
    (intercept, _), covariance = curve_fit(
        lambda x, a, b: a + b * x, 1 / FPD_BATCH_SIZES, mean_distances, bounds=(0, np.inf)
    )
    return Measurement(float(intercept), float(np.sqrt(covariance[0, 0])))


def compute_scaled_frechet_distance(reference: Array, generated: Array) -> float:
    """Compute the distance that `compute_fpd` extrapolates, on all rows of the two samples."""
    reference, generated = _scale_features(reference, generated)
    return compute_frechet_distance(compute_moments(reference), compute_moments(generated))


def compute_kpd(reference: Array, generated: Array, seed: int, batch_count: int = KPD_BATCH_COUNT) -> Measurement:
    """Compute the kernel physics distance (Kansal et al., arXiv:2211.10295).

    It is the unbiased estimate MMD^2 = mean k(x, x') + mean k(y, y') - 2 mean k(x, y), with the polynomial kernel
    k(x, y) = (x · y / n_features + 1)^4.

    Args:
        reference: `(n_reference_jets, n_features)`.
        generated: `(n_generated_jets, n_features)`.
        seed: the random seed, which gives the same batches as in jetnet.
        batch_count: the number of batches.

    Returns:
        The median over the batches, and half the width of their central 67.45% interval.
    """
    reference, generated = _scale_features(reference, generated)
    values = []
    for batch_index in range(batch_count):
        rng = np.random.default_rng(seed + 1000 * batch_index)
        x = _draw_kpd_batch(reference, rng)
        y = _draw_kpd_batch(generated, rng)
        values.append(_average_self_kernel(x) + _average_self_kernel(y) - 2 * _sum_kernel(x, y) / KPD_BATCH_SIZE**2)
    low, median, high = np.percentile(values, [16.275, 50, 83.725])
    return Measurement(float(median), float(high - low) / 2)


def _scale_features(reference: Array, generated: Array) -> tuple[Array, Array]:
    """Divide each feature of both samples by its largest magnitude in `reference`."""
    scales = np.abs(reference).max(axis=0)
    scales[scales == 0] = 1
    return reference / scales, generated / scales


def _compute_batch_moments(sample: Array, row_counts: Array) -> list[Moments]:
    """Compute the moments of all batches with one matrix product for each block of rows.

    Args:
        sample: `(n_rows, n_features)`.
        row_counts: `(n_batches, n_rows)`, the number of times that each row occurs in each batch.
    """
    centre = sample.mean(axis=0)
    # For z = (1, row - centre), the sum of z z^T holds the batch size, the sums and the sums of products.
    dimension = sample.shape[1] + 1
    i, j = np.triu_indices(dimension)
    upper_triangles = np.zeros((len(row_counts), len(i)))
    for start in range(0, len(sample), FPD_BLOCK_SIZE):
        block = slice(start, start + FPD_BLOCK_SIZE)
        z = np.pad((sample[block] - centre).T, ((1, 0), (0, 0)), constant_values=1).copy()
        upper_triangles += row_counts[:, block].astype(np.float64) @ (z[i] * z[j]).T
    gram_matrices = np.empty((len(row_counts), dimension, dimension))
    gram_matrices[:, i, j] = upper_triangles
    gram_matrices[:, j, i] = upper_triangles

    moments = []
    for gram in gram_matrices:
        batch_size = gram[0, 0]
        sums = gram[0, 1:]
        covariance = (gram[1:, 1:] - np.outer(sums, sums) / batch_size) / (batch_size - 1)
        moments.append(Moments(centre + sums / batch_size, covariance))
    return moments


def _draw_kpd_batch(sample: Array, rng: np.random.Generator) -> Array:
    """Draw rows with replacement, scaled and extended by a column of ones so that the kernel is (x · y)^4."""
    rows = sample[rng.choice(len(sample), KPD_BATCH_SIZE)]
    return np.column_stack([rows / np.sqrt(sample.shape[1]), np.ones(KPD_BATCH_SIZE)])


def _sum_kernel(x: Array, y: Array) -> float:
    """Return the sum of (x_i · y_j)^4 over all i and j."""
    total = 0.0
    for x_block in np.split(x, range(KPD_BLOCK_SIZE, len(x), KPD_BLOCK_SIZE)):
        for y_block in np.split(y, range(KPD_BLOCK_SIZE, len(y), KPD_BLOCK_SIZE)):
            squared_products = np.square(x_block @ y_block.T).ravel()
            total += float(squared_products @ squared_products)
    return total


def _average_self_kernel(x: Array) -> float:
    """Return the mean of (x_i · x_j)^4 over i != j. By symmetry, each pair of blocks is computed once."""
    total = -float((np.square(x).sum(axis=1) ** 4).sum())  # cancels the diagonal
    for start in range(0, len(x), KPD_BLOCK_SIZE):
        block = x[start : start + KPD_BLOCK_SIZE]
        total += _sum_kernel(block, block) + 2 * _sum_kernel(block, x[start + KPD_BLOCK_SIZE :])
    return total / (len(x) * (len(x) - 1))
