"""Reweight simulation to the data's distribution of the conditions. Only training and validation use these weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.header import Table
from flowmorph.correction.model.reweighting import (
    MAX_FACTOR,
    compute_condition_terms,
    compute_slice_factors,
    compute_smooth_factors,
)
from flowmorph.correction.samples.rows import Rows, compute_effective_size
from flowmorph.correction.samples.weights import MIN_NET_FRACTION, fit_net_fraction
from flowmorph.runtime.threads import map_in_threads
from flowmorph.stats.boosting import fit_classifier

FOLD_COUNT = 3
MAX_FIT_ROWS = 300_000  # per sample and fold: more rows add time, and do not improve the flow
RAKING_ROUNDS = 4
APPROXIMATION_ROWS = 30_000
_CLASSIFIER_SETTINGS = {"max_depth": 3, "eta": 0.2, "min_child_weight": 10, "nthread": 1}  # each fold has a thread


def fit_reweighting_factors(mc: Rows, data: Rows, seed: int) -> Array:
    """Estimate the density ratio p_data(conditions) / p_mc(conditions) with a classifier, and refine it by raking.

    Args:
        mc: Simulation, with a mean weight of 1.
        data: Data, with a mean weight of 1.
        seed: Seeds the classifier.

    Returns:
        The ratio at each simulated row, capped at MAX_FACTOR. Shape (n_mc_rows,).
    """
    ratios = _estimate_density_ratios(mc, data, seed, MAX_FIT_ROWS, [mc])
    return _cap_and_rake(ratios, mc, data, MAX_FACTOR)


def fit_matching_factors(mc: Rows, data: Rows, seed: int, max_fit_rows: int) -> tuple[Array, Array]:
    """Compute factors for both samples, with which their conditions agree even where the ratio exceeds MAX_FACTOR.

    There, data are scaled by MAX_FACTOR / ratio. Otherwise validation would attribute the cap's effect to the model.

    Args:
        mc: Simulation, with a mean weight of 1.
        data: Data, with a mean weight of 1.
        seed: Seeds the classifier.
        max_fit_rows: The maximum number of each sample's rows on which a fold's classifier is fitted.

    Returns:
        The factors of simulation, of shape (n_mc_rows,), and those of data, of shape (n_data_rows,).
    """
    mc_ratios, data_ratios = np.split(_estimate_density_ratios(mc, data, seed, max_fit_rows, [mc, data]), [len(mc)])
    data_factors = MAX_FACTOR / np.maximum(data_ratios, MAX_FACTOR)
    return _cap_and_rake(mc_ratios, mc, data.scale_weights(data_factors), 2 * MAX_FACTOR), data_factors


def approximate_reweighting(tables: list[Table], factors: Array, mc: Rows, data: Rows) -> dict[str, Array]:
    """Approximate the reweighting for the model file, as a quadratic in the log factors followed by raking.

    Args:
        tables: The conditions' quantile tables. The quadratic is a function of their normal scores.
        factors: The result of `fit_reweighting_factors`.
        mc: Simulation, before the reweighting.
        data: Data.

    Returns:
        The arrays that `model/reweighting.py` evaluates, by their names in a model file.
    """
    design = np.stack(list(compute_condition_terms(tables, mc.conditions[:, :APPROXIMATION_ROWS])), axis=1)
    log_factors = np.log(np.maximum(factors[:APPROXIMATION_ROWS], 1 / MAX_FACTOR))
    coefficients = np.linalg.lstsq(design, log_factors, rcond=1e-6)[0].astype(np.float32)
    slices = _fit_raking_slices(compute_smooth_factors(coefficients, tables, mc.conditions), mc, data)
    return {"reweighting_terms": coefficients, "reweighting_slices": slices}


def _cap_and_rake(ratios: Array, mc: Rows, data: Rows, max_raked_factor: float) -> Array:
    factors = np.minimum(ratios, MAX_FACTOR)
    raking_factors = compute_slice_factors(_fit_raking_slices(factors, mc, data), mc.conditions)
    raked_factors: Array = np.minimum(factors * raking_factors, max_raked_factor)
    return raked_factors


def _estimate_density_ratios(mc: Rows, data: Rows, seed: int, max_fit_rows: int, queries: Sequence[Rows]) -> Array:
    """Return p_data / p_mc at the concatenated rows of `queries`, which is [mc] or [mc, data].

    The predictions are out of fold, since a classifier that was fitted on a row underestimates its weight. The
    classifier is fitted on |w|, because it diverges where signed weights cancel. The signs are corrected afterwards.
    """
    query_conditions = np.concatenate([sample.conditions for sample in queries], axis=1)
    query_count = query_conditions.shape[1]
    if not len(query_conditions):
        return np.ones(query_count)

    inputs = np.concatenate([mc.conditions, data.conditions], axis=1).T.copy()
    is_data = np.arange(len(inputs)) >= len(mc)
    index_in_sample = np.concatenate([np.arange(len(mc)), np.arange(len(data))])
    max_used_rows = max_fit_rows * FOLD_COUNT // (FOLD_COUNT - 1)
    is_used = index_in_sample < max_used_rows
    is_validation = index_in_sample // FOLD_COUNT % 5 == 0  # for early stopping

    # Both samples get the smaller one's total weight, so that the odds are a ratio of densities.
    weights = np.concatenate(
        [abs(sample.weight) / abs(sample.weight).mean() / min(len(sample), max_used_rows) for sample in (mc, data)]
    )
    weights *= min(len(mc), len(data), max_used_rows)
    weights[~is_used] = 0
    log_odds = np.empty(query_count)

    def predict_fold(fold: int) -> None:
        is_held_out = index_in_sample % FOLD_COUNT == fold
        training_rows = np.flatnonzero(is_used & ~is_held_out & ~is_validation)
        validation_rows = np.flatnonzero(is_used & ~is_held_out & is_validation)
        settings = _CLASSIFIER_SETTINGS | {"seed": seed}
        predict_log_odds = fit_classifier(inputs, is_data, weights, training_rows, validation_rows, settings)
        query_mask = is_held_out[:query_count]
        log_odds[query_mask] = predict_log_odds(inputs[:query_count].compress(query_mask, axis=0))

    map_in_threads(predict_fold, range(FOLD_COUNT))
    mc_net_fractions = np.maximum(fit_net_fraction(mc)(query_conditions), MIN_NET_FRACTION)
    data_net_fractions = np.maximum(fit_net_fraction(data)(query_conditions), MIN_NET_FRACTION)
    ratios: Array = np.exp(log_odds) * data_net_fractions / mc_net_fractions
    return ratios


def _fit_raking_slices(factors: Array, mc: Rows, data: Rows) -> Array:
    """Match a coarse histogram of each condition by raking (iterative proportional fitting), starting from `factors`.

    This removes the bias of the classifier's early stopping. The result has shape (2, n_conditions, n_slices): the
    lower edge of each slice, and its further factor.
    """
    effective_size = min(compute_effective_size(sample.weight) for sample in (mc, data))
    slice_count = max(int(effective_size ** (1 / 3) / 2), 2)
    slices = np.ones((2, len(mc.conditions), slice_count), np.float32)
    lower_edges, slice_factors = slices  # views

    mc_slice_indices, target_histograms = [], []
    for edges, mc_values, data_values in zip(lower_edges, mc.conditions, data.conditions, strict=True):
        edges[:] = np.quantile(np.sort(data_values), np.arange(slice_count) / slice_count)
        data_histogram = np.bincount(np.searchsorted(edges[1:], data_values), data.weight, slice_count)
        target_histograms.append(data_histogram * len(mc) / len(data))
        # All conditions' indices are in memory at once, so they get the smallest dtype.
        mc_slice_indices.append(np.searchsorted(edges[1:], mc_values).astype(np.min_scalar_type(slice_count)))

    weights = factors * mc.weight
    for _ in range(RAKING_ROUNDS):
        for condition_factors, indices, target in zip(slice_factors, mc_slice_indices, target_histograms, strict=True):
            histogram = np.bincount(indices, weights, slice_count)
            is_filled = (target > 0) & (histogram > 0)
            ratios = np.divide(target, histogram, out=np.ones(slice_count), where=is_filled).clip(0.8, 1.25)
            weights *= ratios[indices]
            condition_factors *= ratios
    return slices
