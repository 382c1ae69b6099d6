"""Choose histogram bins from a model alone, so that the report and a processor on any fileset have the same ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import hist
import numpy as np
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.schema import QUANTILE_SCORES
from flowmorph.correction.model.suffixes import CORRECTED
from flowmorph.report.histograms import AFTER, BEFORE, DATA, Comparison

SCORES = np.array(QUANTILE_SCORES)  # ascending, and symmetric about 0
_MEDIAN_INDEX = len(SCORES) // 2

WeightedStages = Mapping[str, tuple[Array, Array]]  # {stage: (a quantity's values, their weights)}


def get_stage_name(suffix: str) -> str:
    """Return the stage of a field's `suffix`: "after" for "_corr", "up" for "_corrUp", and so on."""
    return suffix.removeprefix(CORRECTED).lower() or AFTER


def get_model_bin_count(model: Correction) -> int:
    """Return the number of bins for the size of the training of `model`."""
    return choose_bin_count(model.header.effective_rows)


def choose_bin_count(effective_rows: float) -> int:
    """Return 0.9 × `effective_rows`^(1/3), limited to between 10 and 40."""
    return int(np.clip(0.9 * effective_rows ** (1 / 3), 10, 40))


def build_axis(quantiles: Array, bins: int, *, integer: bool = False) -> Any:
    """Build a histogram axis: logarithmic for a positive and strongly skewed quantity, and otherwise linear.

    Args:
        quantiles: Each sample's quantiles at the normal scores SCORES, shape (n_samples, n_scores).
        bins: The number of bins, or its upper limit if `integer`.
        integer: Whether to centre the bins on integers.

    Returns:
        A `hist` axis named "value".
    """
    quantiles = quantiles.astype(np.float64)
    # The nested central intervals, from the widest to the narrowest.
    lows = quantiles.min(axis=0)[:_MEDIAN_INDEX]
    highs = quantiles.max(axis=0)[:_MEDIAN_INDEX:-1]
    widths = highs - lows
    median = quantiles[:, _MEDIAN_INDEX].mean()
    if not integer and lows[0] > 0 and highs[0] > 20 * lows[0] and median - lows[0] < 0.12 * widths[0]:
        low = max(lows[0], lows[-1] / 10)  # a tail towards 0 would occupy most of the axis
        return hist.axis.Regular(bins, low, highs[0], transform=hist.axis.transform.log, name="value")

    index = np.argmax(widths <= 10 * widths[-1]) if widths[-1] > 0 else 0  # truncates heavy tails
    low, high = lows[index], highs[index]
    if integer:
        bin_width = np.ceil((high - low + 1) / bins)
        low = np.rint(low) - 0.5
        bins = int(np.ceil((np.rint(high) - low) / bin_width))
        return hist.axis.Regular(bins, low, low + bins * bin_width, name="value")
    padding = 0
    if high <= low:
        padding = abs(low) / 10 or 1
    return hist.axis.Regular(bins, low - padding, high + padding, name="value")


def build_axis_from_values(values: Array, point_masses: Sequence[float], bins: int) -> Any:
    """Build an axis with `bins` bins for the continuous part of `values`, or for `point_masses` if there is none."""
    continuous = values[np.isfinite(values) & ~np.isin(values, np.array(point_masses, np.float32))]
    if len(continuous):
        quantiles = np.quantile(continuous, ndtr(SCORES))
    else:
        quantiles = np.quantile(point_masses or [0], ndtr(SCORES))
    return build_axis(quantiles[None], bins, integer=bool((continuous == np.rint(continuous)).all()))


def fill_comparison(stages: WeightedStages, point_masses: Sequence[float], bins: int) -> Comparison:
    """Fill histograms of `stages` with `point_masses`, on an axis with `bins` bins that suits the first two stages."""
    reference_values = np.concatenate([values for values, _ in list(stages.values())[:2]], dtype=np.float32)
    comparison = Comparison.empty(
        build_axis_from_values(reference_values, point_masses, bins), point_masses, list(stages)
    )
    for stage, (values, weights) in stages.items():
        comparison.fill(stage, values, weights)
    return comparison


def make_empty_comparisons(
    model: Correction, suffixes: Iterable[str], axes: Mapping[str, Any]
) -> dict[str, Comparison]:
    """Create empty histograms for each of a model's inputs.

    Args:
        model: The correction.
        suffixes: The suffixes of the corrected fields, each of which gives the features a stage.
        axes: `hist` axes that replace the default ones, by the input's name.

    Returns:
        The histograms by the input's name.
    """
    bins = get_model_bin_count(model)
    stages = [DATA, BEFORE, *map(get_stage_name, suffixes)]
    comparisons = {}
    for feature in model.header.features:
        axis = axes.get(feature.name) or build_axis(np.array(feature.quantiles), bins, integer=feature.integer)
        comparisons[feature.name] = Comparison.empty(axis, feature.masses, stages)
    for condition, (knots, _) in zip(model.header.conditions, model.tables.conditions, strict=True):
        is_integer = bool((knots == np.rint(knots)).all() and abs(knots).max() < 2**24)  # any larger float32 is one
        axis = axes.get(condition.name) or build_axis(np.array([condition.quantiles]), bins, integer=is_integer)
        comparisons[condition.name] = Comparison.empty(axis)
    return comparisons


def fill_data(comparisons: Mapping[str, Comparison], columns: Mapping[str, Array], weights: Array) -> None:
    """Add data's `columns` with `weights` to `comparisons`, which come from `make_empty_comparisons`."""
    for name, comparison in comparisons.items():
        comparison.fill(DATA, columns[name], weights)


def fill_simulation(
    comparisons: Mapping[str, Comparison],
    columns: Mapping[str, Array],
    corrected: Mapping[str, Mapping[str, Array]],
    original_weights: Array,
    matched_weights: Array,
) -> None:
    """Add simulation to the histograms.

    Args:
        comparisons: The result of `make_empty_comparisons`.
        columns: The uncorrected inputs, each of shape (n_rows,).
        corrected: {suffix: {feature: values}}.
        original_weights: The weights before reweighting, for the conditions at BEFORE.
        matched_weights: The weights after reweighting, for the conditions at AFTER and the features at every stage.
    """
    for name, comparison in comparisons.items():
        if name in corrected[CORRECTED]:
            comparison.fill(BEFORE, columns[name], matched_weights)
            for suffix, features in corrected.items():
                comparison.fill(get_stage_name(suffix), features[name], matched_weights)
        else:
            comparison.fill(BEFORE, columns[name], original_weights)
            comparison.fill(AFTER, columns[name], matched_weights)
