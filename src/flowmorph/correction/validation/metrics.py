"""Compute the histograms and the metrics of a report."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.schema import Feature
from flowmorph.correction.validation import binning
from flowmorph.correction.validation.binning import WeightedStages
from flowmorph.correction.validation.derived import Quantity
from flowmorph.correction.validation.findings import TITLE_BY_KIND, Finding
from flowmorph.correction.validation.samples import Samples, ValidationSamples
from flowmorph.correction.validation.verdict import CLOSES, Verdict
from flowmorph.report.histograms import AFTER, BEFORE, DATA, REPLICA, Comparison, replica_error
from flowmorph.stats.ranks import compute_mid_ranks
from flowmorph.stats.two_sample import DEFAULT_SPLIT_COUNT, TwoSampleTest, compute_weighted_mean, run_two_sample_test

MAX_TEST_ROWS = 300_000  # of each sample, for the classifier test after the correction
MAX_REFERENCE_ROWS = 50_000  # of each sample, for the other classifier tests and the correlations
MIN_SINGLE_SPLIT_ROWS = 15_000  # effective. Above this, one split of the classifier test is precise enough.
WORST_FEATURE_COUNT = 3


def fill_input_histograms(validation: ValidationSamples) -> dict[str, Comparison]:
    """Fill the histograms of each feature and condition with the rows of `validation.tested`."""
    tested = validation.tested
    comparisons = binning.make_empty_comparisons(validation.model, validation.corrected, {})
    binning.fill_data(comparisons, tested.data, tested.data_weight)
    binning.fill_simulation(comparisons, tested.mc, validation.corrected, validation.original_weights, tested.mc_weight)
    return comparisons


def measure_derived_quantity(
    validation: ValidationSamples, quantity: Quantity
) -> tuple[Comparison, list[dict[str, Any]]]:
    """Return the histograms of `quantity` in the tested rows, and the result of `compute_efficiency` for each cut."""
    tested = validation.tested
    stages = {DATA: (quantity.compute_values(tested.data), tested.data_weight)}
    stages |= evaluate_simulated_stages(quantity.compute_values, tested.mc, validation.corrected, tested.mc_weight)
    efficiencies = [compute_efficiency(stages, cut) for cut in quantity.cuts]
    return fill_histograms(stages, binning.get_model_bin_count(validation.model)), efficiencies


def evaluate_simulated_stages(
    compute: Callable[[Mapping[str, Array]], Array],
    columns: dict[str, Array],
    corrected: Mapping[str, dict[str, Array]],
    weights: Array,
) -> dict[str, tuple[Array, Array]]:
    """Evaluate a quantity before the correction, and after each of its variants.

    Args:
        compute: Maps columns to the quantity's values.
        columns: Simulation's uncorrected columns.
        corrected: {suffix: {feature: values}}.
        weights: Shape (n_rows,).

    Returns:
        {stage: (values, weights)}.
    """
    stages = {BEFORE: (compute(columns), weights)}
    for suffix, features in corrected.items():
        stages[binning.get_stage_name(suffix)] = compute(columns | features), weights
    return stages


def fill_histograms(stages: WeightedStages, bin_count: int) -> Comparison:
    """Fill histograms of `stages` with `bin_count` bins, and with the point masses of the first two stages."""
    finite_values = [values[np.isfinite(values)].astype(np.float32) for values, _ in list(stages.values())[:2]]
    return binning.fill_comparison(stages, find_point_masses(*finite_values), bin_count)


def compute_efficiency(stages: WeightedStages, cut: float) -> dict[str, Any]:
    """Compute the weighted fraction of objects above `cut`.

    Args:
        stages: The quantity at BEFORE, AFTER and any other stages.
        cut: The threshold.

    Returns:
        The value and error at each stage other than a replica, the "change" from BEFORE to AFTER with the error of a
        paired difference, and the "replica_error", which is None without replicas.
    """

    def estimate_mean(values: Array, weights: Array) -> dict[str, float]:
        mean, variance = compute_weighted_mean(values.astype(float), weights)
        return {"value": float(mean), "error": float(np.sqrt(variance))}

    result: dict[str, Any] = {"cut": cut}
    replica_values = []
    for stage, (values, weights) in stages.items():
        estimate = estimate_mean(values > cut, weights)
        if stage.startswith(REPLICA):
            replica_values.append(estimate["value"])
        else:
            result[stage] = estimate
    before, weights = stages[BEFORE]
    after, _ = stages[AFTER]
    result["change"] = estimate_mean((after > cut).astype(float) - (before > cut), weights)
    result["replica_error"] = None
    if replica_values:
        result["replica_error"] = float(replica_error(result[AFTER]["value"], replica_values))
    return result


def run_classifier_tests(samples: Samples) -> dict[str, TwoSampleTest]:
    """Run the classifier test at BEFORE, at AFTER, and on the "conditions" alone, which checks the reweighting."""

    def run_test(stage: str, max_rows: int, first_input: int = 0) -> TwoSampleTest:
        subsample = samples.truncate(max_rows)
        splits = 1 if subsample.effective_sizes.min() > MIN_SINGLE_SPLIT_ROWS else DEFAULT_SPLIT_COUNT
        mc, data = subsample.stack_inputs(stage)[first_input:], subsample.stack_inputs(DATA)[first_input:]
        return run_two_sample_test(mc, data, subsample.mc_weight, subsample.data_weight, splits=splits)

    tests = {BEFORE: run_test(BEFORE, MAX_REFERENCE_ROWS), AFTER: run_test(AFTER, MAX_TEST_ROWS)}
    if samples.header.conditions:
        tests["conditions"] = run_test(BEFORE, MAX_REFERENCE_ROWS, first_input=len(samples.header.features))
    return tests


def compute_correlation_differences(samples: Samples) -> dict[str, Array]:
    """Compute simulation's weighted Spearman correlations minus data's. Ranks are robust to outliers and sentinels.

    Returns:
        For BEFORE and AFTER, a matrix of shape (n_inputs, n_inputs).
    """
    subsample = samples.truncate(MAX_REFERENCE_ROWS)
    correlations = {}
    for stage in (DATA, BEFORE, AFTER):
        weights = subsample.get_weights(stage)
        ranks = np.stack([compute_mid_ranks(values, weights) - 0.5 for values in subsample.stack_inputs(stage)])
        covariance = (ranks * weights) @ ranks.T / weights.sum()
        standard_deviations = np.sqrt(np.diag(covariance).clip(1e-12))
        correlations[stage] = covariance / np.outer(standard_deviations, standard_deviations)
        np.fill_diagonal(correlations[stage], 0)
    return {stage: correlations[stage] - correlations[DATA] for stage in (BEFORE, AFTER)}


def compute_displacements(header: Header, before: Mapping[str, Array], after: Mapping[str, Array]) -> dict[str, Array]:
    """Compute each object's displacement (after − before) / σ, where σ is the width of a feature's continuous part.

    Args:
        header: The model's header.
        before: The uncorrected features, each of shape (n_rows,).
        after: The corrected features.

    Returns:
        The displacements of each feature. A change to or from a sentinel value, such as −999, counts as 0.
    """
    displacements = {}
    for feature in header.features:
        old_values, new_values = before[feature.name], after[feature.name]
        sentinels = _list_sentinels(feature)
        has_sentinel = np.isin(old_values, sentinels) | np.isin(new_values, sentinels)
        displacement = (new_values.astype(np.float64) - old_values) / feature.sigma
        displacements[feature.name] = np.where(has_sentinel, 0.0, displacement)
    return displacements


def _list_sentinels(feature: Feature) -> Array:
    """Return the point masses beyond the feature's bounds, or beyond its outermost quantile on an unbounded side."""
    low, high = feature.bounds
    if low is None:
        low = float(np.min(feature.quantiles))
    if high is None:
        high = float(np.max(feature.quantiles))
    return np.array([value for value in feature.masses if not low <= value <= high], np.float32)


def summarise_displacements(
    header: Header, before: Mapping[str, Array], after: Mapping[str, Array]
) -> dict[str, dict[str, float]]:
    """Return each feature's mean absolute displacement, and the fractions that leave and that enter a point mass."""
    displacements = compute_displacements(header, before, after)
    summaries = {}
    for feature in header.features:
        old_values, new_values = before[feature.name], after[feature.name]
        point_masses = np.array(feature.masses, np.float32)
        is_changed = old_values != new_values
        summaries[feature.name] = {
            "mean_move_sigma": float(np.abs(displacements[feature.name]).mean()),
            "share_leaving_a_mass": float(np.mean(np.isin(old_values, point_masses) & is_changed)),
            "share_entering_a_mass": float(np.mean(np.isin(new_values, point_masses) & is_changed)),
        }
    return summaries


def serialise_counts(counts: Counts) -> dict[str, int]:
    """Return the object counts of `counts` as a dict."""
    return {name: count for name, count in asdict(counts).items() if name != "evidence"}


def _serialise_finding(finding: Finding) -> dict[str, Any]:
    significance = finding.global_significance
    return {
        "text": finding.text,
        "test": finding.kind,
        "quantity": finding.quantity,
        "region": [asdict(interval) for interval in finding.region],
        "sigma": significance.sigma,
        "trials_factor": significance.trials_factor,
        "p_value": significance.global_p_value,
    }


def collect_verdict_metrics(validation: ValidationSamples, verdict: Verdict) -> dict[str, Any]:
    """Return the entries of `metrics.json` that describe `verdict`."""
    best_by_kind = {finding.kind: finding for finding in reversed(verdict.findings)}
    return {
        "verdict": verdict.outcome,
        "closes": verdict.outcome == CLOSES,
        "inconclusive_because": verdict.inconclusive_reason,
        "p_value": verdict.findings[0].global_significance.global_p_value,
        "smallest_visible_shift_sigma": verdict.min_detectable_shift,
        "worst_places": [_serialise_finding(finding) for finding in verdict.reported_findings],
        "tests": {kind: _serialise_finding(best_by_kind[kind]) for kind in TITLE_BY_KIND if kind in best_by_kind},
        "relations": verdict.constraint_texts,
        "share_left_out": validation.excluded_fractions,
        "rows_are_unseen": validation.has_held_out_rows,
        "training_noise_factor": validation.tested.variance_factor,
    }


def collect_metrics(
    validation: ValidationSamples,
    comparisons: Mapping[str, Comparison],
    derived: Mapping[str, tuple[Comparison, list[dict[str, Any]]]],
    tests: Mapping[str, TwoSampleTest],
    correlations: Mapping[str, Array],
) -> dict[str, Any]:
    """Collect the other entries of `metrics.json`.

    Args:
        validation: The samples.
        comparisons: The result of `fill_input_histograms`.
        derived: The result of `measure_derived_quantity` for each derived quantity.
        tests: The result of `run_classifier_tests`.
        correlations: The result of `compute_correlation_differences`.

    Returns:
        The entries.
    """
    header, tested = validation.model.header, validation.tested

    def compute_chi_squares(comparison: Comparison) -> dict[str, Any]:
        return {stage: comparison.compute_chi_square(stage, tested.variance_factor) for stage in (BEFORE, AFTER)}

    displacements = summarise_displacements(header, tested.mc, tested.corrected)
    features = {}
    for index, name in enumerate(header.feature_names):
        features[name] = {
            **compute_chi_squares(comparisons[name]),
            "feature_significance": float(tests[AFTER].feature_significance[index]),
            **displacements[name],
        }
    ranking = sorted(features, key=lambda name: (features[name][AFTER]["p_value"], -features[name][AFTER]["chi2"]))

    result: dict[str, Any] = {}
    for stage, test in tests.items():
        result |= {f"auc_{stage}": test.auc, f"auc_{stage}_error": test.auc_error, f"p_value_{stage}": test.p_value}
    return result | {
        "worst_features": ranking[:WORST_FEATURE_COUNT],
        "worst_feature_p_value": min(features[ranking[0]][AFTER]["p_value"] * len(features), 1.0),
        "largest_correlation_difference": {
            stage: float(np.abs(matrix).max()) for stage, matrix in correlations.items()
        },
        "features": features,
        "conditions": {name: compute_chi_squares(comparisons[name]) for name in header.condition_names},
        "derived": {
            name: compute_chi_squares(comparison) | {"efficiencies": efficiencies}
            for name, (comparison, efficiencies) in derived.items()
        },
        "objects": serialise_counts(validation.counts),
        "samples": {name: asdict(cutflow) for name, cutflow in validation.cutflows.items()},
        "reweighted_effective_rows": float(tested.effective_sizes[0]),
        "model": validation.model.digest,
        "replicas": len(header.replicas),
    }
