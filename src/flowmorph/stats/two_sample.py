"""The classifier two-sample test. An AUC of 0.5 means that simulation and data are indistinguishable."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.stats.boosting import fit_classifier

DEFAULT_SPLIT_COUNT = 3
ROC_GRID = np.linspace(0, 1, 101)  # false positive rates
MAX_MANTISSA_BITS = 10  # of the classifier's inputs
MIN_MANTISSA_BITS = 5
_FLOAT32_MANTISSA_BITS = 23
_PRECISION_ROWS = 20_000  # of each sample, from which its precision is inferred
_XGBOOST_SETTINGS = {"max_depth": 6, "eta": 0.1}


@dataclass(frozen=True)
class TwoSampleTest:
    """The means of the results over the splits.

    Attributes:
        auc: The area under the ROC curve, on held-out rows.
        auc_error: The standard error of one split's AUC, which is an upper bound on that of the mean.
        significance: The difference between the samples' mean classifier scores, in standard errors.
        feature_significance: The same for each feature's contribution to the score, shape (n_features,).
        roc: The true positive rate (data) at each false positive rate (simulation) of ROC_GRID.
    """

    auc: float
    auc_error: float
    significance: float
    feature_significance: Array
    roc: Array

    @property
    def p_value(self) -> float:
        """The one-sided local p-value of `significance`."""
        return float(ndtr(-self.significance))


def run_two_sample_test(
    mc: Array, data: Array, mc_weight: Array, data_weight: Array, *, splits: int = DEFAULT_SPLIT_COUNT
) -> TwoSampleTest:
    """Train a classifier to separate simulation from data, and evaluate it on held-out rows.

    Each split uses 50% of the rows for training, 10% for early stopping and 40% for evaluation. Both samples are first
    rounded to their common precision, which the classifier would otherwise detect.

    Args:
        mc: Simulation, shape (n_features, n_mc_rows).
        data: Data, shape (n_features, n_data_rows).
        mc_weight: Shape (n_mc_rows,). Weights may be negative.
        data_weight: Shape (n_data_rows,).
        splits: The number of random splits to average.

    Returns:
        The mean result.
    """
    columns = []
    for mc_values, data_values in zip(mc, data, strict=True):
        bit_count = infer_mantissa_bits(mc_values, data_values)
        columns.append(round_mantissa(np.concatenate([mc_values, data_values]), bit_count))
    inputs = np.stack(columns, axis=1)
    is_data = np.arange(len(inputs)) >= mc.shape[1]
    weights = np.concatenate([mc_weight / mc_weight.sum(), data_weight / data_weight.sum()])
    weights *= min(len(mc_weight), len(data_weight))

    results = [_test_split(inputs, is_data, weights, seed) for seed in range(splits)]
    return TwoSampleTest(
        auc=float(np.mean([result.auc for result in results])),
        auc_error=float(np.mean([result.auc_error for result in results])),
        significance=float(np.mean([result.significance for result in results])),
        feature_significance=np.mean([result.feature_significance for result in results], axis=0),
        roc=np.mean([result.roc for result in results], axis=0),
    )


def _test_split(inputs: Array, is_data: Array, weights: Array, seed: int) -> TwoSampleTest:
    rng = np.random.default_rng(seed)
    sample_splits = []
    for mask in (~is_data, is_data):
        indices = rng.permutation(np.flatnonzero(mask))
        sample_splits.append(np.split(indices, [len(indices) // 2, len(indices) * 6 // 10]))
    training_indices, validation_indices, test_indices = map(np.concatenate, zip(*sample_splits, strict=True))
    classifier = fit_classifier(inputs, is_data, weights, training_indices, validation_indices, _XGBOOST_SETTINGS)

    inputs, is_data, weights = inputs[test_indices], is_data[test_indices], weights[test_indices]
    log_odds = classifier(inputs)
    auc, auc_error, roc = compute_roc(log_odds, is_data, weights)
    # The mean score is more sensitive than the AUC to a large difference in a few rows.
    scores = np.column_stack([np.tanh(log_odds / 2), classifier.compute_contributions(inputs)])
    mc_mean, mc_variance = compute_weighted_mean(scores[~is_data], weights[~is_data])
    data_mean, data_variance = compute_weighted_mean(scores[is_data], weights[is_data])
    pulls = (data_mean - mc_mean) / np.sqrt(mc_variance + data_variance + 1e-18)
    return TwoSampleTest(auc, auc_error, float(pulls[0]), pulls[1:], roc)


def compute_roc(scores: Array, is_data: Array, weights: Array) -> tuple[float, float, Array]:
    """Compute the ROC curve of a classifier, with AUC = P(data score > simulated score) + P(tie) / 2.

    Args:
        scores: The classifier's scores, shape (n_rows,).
        is_data: The labels, shape (n_rows,).
        weights: Shape (n_rows,). They may be negative.

    Returns:
        The AUC, its DeLong standard error, and the true positive rate at each false positive rate of ROC_GRID.
    """
    _, score_indices = np.unique(scores, return_inverse=True)
    mc_weights = weights * ~is_data / weights[~is_data].sum()
    data_weights = weights * is_data / weights[is_data].sum()
    mc_fractions = np.bincount(score_indices, mc_weights)
    data_fractions = np.bincount(score_indices, data_weights)
    mc_below = np.cumsum(mc_fractions) - mc_fractions / 2
    data_above = 1 - np.cumsum(data_fractions) + data_fractions / 2
    auc = float(data_fractions @ mc_below)
    variance = np.square(data_weights * (mc_below[score_indices] - auc)).sum()
    variance += np.square(mc_weights * (data_above[score_indices] - auc)).sum()

    def compute_passing_rates(fractions: Array) -> Array:
        rates = np.cumulative_sum(fractions[::-1], include_initial=True)
        return np.maximum.accumulate(rates).clip(0, 1)  # negative weights can make the sum decrease

    roc = np.interp(ROC_GRID, compute_passing_rates(mc_fractions), compute_passing_rates(data_fractions))
    return auc, float(np.sqrt(variance)), roc


def compute_weighted_mean(values: Array, weights: Array) -> tuple[Array, Array]:
    """Compute the mean m = Σ w x / Σ w over the rows, and its variance Σ w² (x − m)² / (Σ w)².

    Args:
        values: x, shape (n_rows,) or (n_rows, n_columns).
        weights: w, shape (n_rows,).

    Returns:
        The mean and its variance, each a scalar or of shape (n_columns,).
    """
    fractions = weights / weights.sum()
    mean = fractions @ values
    return mean, np.square(fractions) @ np.square(values - mean)


def round_mantissa(values: Array, bits: int = MAX_MANTISSA_BITS) -> Array:
    """Round `values` to float32 with a mantissa of `bits` bits, as NanoAOD does. No value becomes infinite."""
    dropped_bits = _FLOAT32_MANTISSA_BITS - bits
    words = np.ascontiguousarray(values, np.float32).view(np.uint32)
    rounded: Array = ((words + np.uint32(1 << (dropped_bits - 1))) >> dropped_bits << dropped_bits).view(np.float32)
    return np.where(np.isfinite(rounded), rounded, words.view(np.float32))


def infer_mantissa_bits(mc: Array, data: Array, max_bits: int = MAX_MANTISSA_BITS) -> int:
    """Infer the precision with which the coarser of two samples of one column was stored.

    Args:
        mc: Simulation, shape (n_mc_rows,).
        data: Data, shape (n_data_rows,).
        max_bits: The largest result.

    Returns:
        The smallest number of mantissa bits that represents over 90% of either sample's distinct values exactly.
    """
    bit_count = max_bits
    for values in (mc, data):
        distinct_values = np.unique(values[:_PRECISION_ROWS])
        if len(distinct_values) < 10 or (distinct_values == np.rint(distinct_values)).all():
            continue  # a discrete column, which no rounding has made so
        for candidate in range(MIN_MANTISSA_BITS, bit_count):
            if np.mean(round_mantissa(distinct_values, candidate) == distinct_values) > 0.9:
                bit_count = candidate
                break
    return bit_count
