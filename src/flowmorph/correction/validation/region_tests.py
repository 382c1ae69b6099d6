"""Test each observable's mean, width and point masses in regions of the conditions, and describe the differences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.boxes import convert_box_to_region
from flowmorph.correction.model.coordinates import is_in_region
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.reweighting import compute_condition_terms
from flowmorph.correction.model.schema import Range, Region
from flowmorph.correction.validation.findings import FAMILYWISE_ERROR_RATE, SHIFT, WIDTH, Finding
from flowmorph.correction.validation.formatting import format_percentage_pair, format_region
from flowmorph.correction.validation.observables import BinnedObservable, Observable
from flowmorph.correction.validation.samples import Samples
from flowmorph.report.histograms import DATA
from flowmorph.stats.boxes import compute_box_mask
from flowmorph.stats.moments import compute_shift_and_width
from flowmorph.stats.region_tests import TEST_FAMILY_COUNT, RegionTests
from flowmorph.stats.regression import invert_gram

MAX_REGIONS_PER_STATISTIC = 3


class _Statistic(NamedTuple):
    """Pooled values whose mean measures an observable's shift, its width, or the probability of a discrete value."""

    name: str  # SHIFT, WIDTH, or the discrete value's label
    values: Array  # shape (n_rows,)


def run_region_tests(
    model: Correction, samples: Samples, stage: str, observables: Sequence[BinnedObservable]
) -> Iterator[Finding]:
    """Compare the statistics of each observable between simulation and data, in regions of the conditions.

    Args:
        model: The correction, whose tables give the conditions' normal scores.
        samples: The rows to test.
        stage: Simulation's stage, BEFORE or AFTER.
        observables: The observables at this stage.

    Yields:
        Each statistic's most significant region. While that is significant, the best among the remaining rows follows.
    """
    tester = _RegionTester(model, samples, stage)
    for binned in observables:
        statistics = _list_statistics(binned)
        for statistic in statistics:
            yield from tester.test_statistic(binned, statistic, len(observables) * len(statistics))


def compute_inclusive_trials_factor(observable_count: int) -> int:
    """Return the inclusive shift test's trials factor: 2 signs × families × 2 statistics × `observable_count`."""
    return 2 * TEST_FAMILY_COUNT * 2 * observable_count


def compute_region_mask(region: Region, columns: Mapping[str, Array], row_count: int) -> Array:
    """Return whether each of the `row_count` rows of `columns` is in `region`. The empty region contains all."""
    if not region:
        return np.ones(row_count, bool)
    mask: Array = is_in_region(region, columns)
    return mask


def _list_statistics(binned: BinnedObservable) -> list[_Statistic]:
    statistics = []
    if np.ptp(binned.normal_scores) > 0:
        shift, width = compute_shift_and_width(binned.normal_scores, binned.is_continuous)
        statistics += [_Statistic(SHIFT, shift), _Statistic(WIDTH, width)]
    return statistics + [_Statistic(label, mask.astype(np.float32)) for label, mask in binned.list_discrete_masks()]


class _RegionTester:
    """`RegionTests` on the pooled samples, with results in terms of the model's names."""

    def __init__(self, model: Correction, samples: Samples, stage: str) -> None:
        self.names = model.header.condition_names
        self.mc_count = len(samples.mc_weight)
        self.weights = np.concatenate(
            [samples.get_weights(key) / samples.get_weights(key).mean() for key in (stage, DATA)]
        )
        self.conditions = np.empty((len(self.names), len(self.weights)), np.float32)
        for index, name in enumerate(self.names):
            self.conditions[index] = np.concatenate([samples.mc[name], samples.data[name]])
        self.tests = RegionTests(
            self.conditions, self.mc_count, self.weights, samples.effective_sizes.min(), samples.variance_factor
        )
        self.design = np.stack(
            list(compute_condition_terms(model.tables.conditions, self.conditions)), dtype=np.float32
        )
        self.inverse_gram = invert_gram((self.design @ self.design.T).astype(float)).astype(np.float32)

    def test_statistic(self, binned: BinnedObservable, statistic: _Statistic, test_count: int) -> Iterator[Finding]:
        """Yield the best regions of `statistic`, which is one of `test_count` that share the significance level."""
        self.tests.add_candidate_boxes(statistic.values, FAMILYWISE_ERROR_RATE / test_count)
        # A dependence on the conditions that both samples share would add variance, and expose reweighting errors.
        residuals = statistic.values - self.inverse_gram @ (self.design @ statistic.values) @ self.design
        observable = binned.observable
        is_remaining = np.ones(len(residuals), bool)
        for _ in range(MAX_REGIONS_PER_STATISTIC):
            box, significance = self.tests.select_best_region(residuals, is_remaining)
            region = convert_box_to_region(box, self.names)
            mask = compute_box_mask(box, self.conditions) & is_remaining
            is_remaining &= ~mask
            if statistic.name in (SHIFT, WIDTH):
                mask &= binned.is_continuous
                values = binned.normal_scores
            else:
                values = statistic.values
            text = self._describe_difference(observable, statistic.name, region, values, mask)
            significance = significance.multiply_trials(test_count)
            finding = Finding("region", observable.quantity, text, significance, observable, region, statistic.name)
            yield finding
            if not (finding.is_significant and is_remaining.any()):
                break

    @np.errstate(divide="ignore", invalid="ignore")
    def _describe_difference(
        self, observable: Observable, statistic_name: str, region: Region, values: Array, mask: Array
    ) -> str:
        """Describe how the pooled `values` differ in the rows of `mask`."""

        def compute_moments(rows: slice) -> tuple[float, float]:
            selected, weights = values[rows][mask[rows]], self.weights[rows][mask[rows]]
            mean = weights @ selected / weights.sum()
            return mean, weights @ np.abs(selected - mean) / weights.sum()

        mc_mean, mc_width = compute_moments(slice(self.mc_count))
        data_mean, data_width = compute_moments(slice(self.mc_count, None))
        location = "overall"
        if region:
            location = f"for {format_region(tuple(map(self._collapse_range, region)))}"
        if statistic_name == SHIFT:
            direction = "high" if mc_mean > data_mean else "low"
            return f"{observable.name} is {abs(mc_mean - data_mean):.2g} sigma {direction} {location}"
        if statistic_name == WIDTH:
            direction = "wide" if mc_width > data_width else "narrow"
            return f"{observable.name} is {abs(mc_width / data_width - 1):.0%} too {direction} {location}"
        mc_text, data_text = format_percentage_pair(mc_mean, data_mean)
        return f"{mc_text} of objects have {observable.name} {statistic_name} {location}, against {data_text} in data"

    def _collapse_range(self, interval: Range) -> Range:
        """Replace a range that contains one value of a discrete condition, such as an era, with that value."""
        discrete_values = self.tests.slices[self.names.index(interval.column)].discrete_values
        if discrete_values is None:
            return interval
        inside = discrete_values[is_in_region((interval,), {interval.column: discrete_values})].tolist()
        if len(inside) != 1:
            return interval
        return Range(interval.column, inside[0], inside[0])
