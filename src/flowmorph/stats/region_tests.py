"""Select the region in which the mean of a statistic differs most significantly between two weighted samples.

There are four families of tests, which share the significance level equally: the inclusive mean, intervals of one
condition's slices, trends across these slices, and the boxes of `RegionSearch`. A region with fewer free edges has a
smaller trials factor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from flowmorph.aliases import Array
from flowmorph.stats.boxes import Axis, Box, Interval, compute_box_mask
from flowmorph.stats.cells import count_interval_edges, list_intervals, sum_by_sample_and_cell, sum_intervals
from flowmorph.stats.moments import compute_mean_pull, compute_moment_terms
from flowmorph.stats.regions import RegionSearch
from flowmorph.stats.significance import Significance, compute_box_trials_factor
from flowmorph.stats.slices import Slices, compute_trend_sigma

TEST_FAMILY_COUNT = 4
MAX_BOXES_PER_STATISTIC = 2


class RegionTests:
    """The tests of all four families on two pooled samples.

    Args:
        conditions: The pooled conditions in float32, shape (n_conditions, n_rows). There may be none.
        first_count: The number of rows of the first sample.
        weights: The pooled weights, shape (n_rows,).
        effective_rows: The effective size of the smaller sample.
        variance_factor: The variance of a pull under the null hypothesis.

    Attributes:
        slices: The slices of each condition.
    """

    def __init__(
        self, conditions: Array, first_count: int, weights: Array, effective_rows: float, variance_factor: float
    ) -> None:
        self._conditions = conditions
        self._first_count = first_count
        self._weights = weights
        self._variance_factor = variance_factor
        self._search = RegionSearch(conditions, first_count, weights)
        self.slices = [Slices(values, effective_rows) for values in conditions]
        self._slice_indices = [
            slices.find_indices(values) for slices, values in zip(self.slices, conditions, strict=True)
        ]

    def add_candidate_boxes(self, statistic: Array, max_p_value: float) -> None:
        """Search for boxes in which `statistic`, of shape (n_rows,), differs with a p-value up to `max_p_value`.

        They remain candidates for later statistics, because the search does not find the same box twice.
        """
        self._search.find_boxes(statistic, max_p_value, MAX_BOXES_PER_STATISTIC)

    def select_best_region(self, statistic: Array, mask: Array) -> tuple[Box, Significance]:
        """Run all tests, and return the one with the smallest global p-value.

        Args:
            statistic: The pooled values, shape (n_rows,).
            mask: The rows to use, shape (n_rows,).

        Returns:
            The region, which is the empty box for the inclusive mean, and its significance. The trials factor covers
            all tests of this one statistic.
        """
        terms = compute_moment_terms(statistic, self._weights * mask)
        results = [self._test_box(box, terms) for box in [(), *self._search.boxes]]
        for index in range(len(self._conditions)):
            results.extend(self._test_slices(index, terms))
        box, significance = min(results, key=lambda result: result[1].log_p_bound)
        return box, significance.multiply_trials(TEST_FAMILY_COUNT)

    def _compute_sigmas(self, moment_sums: Array) -> Array:
        sigmas: Array = np.abs(compute_mean_pull(moment_sums)) / math.sqrt(self._variance_factor)
        return sigmas

    def _test_box(self, box: Box, terms: Array) -> tuple[Box, Significance]:
        sums = sum_by_sample_and_cell(compute_box_mask(box, self._conditions), terms, 2, self._first_count)
        axis_choices = (2 * len(self._conditions)) ** len(box)  # each condition, or its absolute value
        edge_trials = compute_box_trials_factor(interval.edge_count for interval in box)
        return box, Significance(float(self._compute_sigmas(sums[..., 1])), 2 * axis_choices * edge_trials)

    def _test_slices(self, index: int, terms: Array) -> Iterator[tuple[Box, Significance]]:
        """Yield the best tail, the best inner interval, and the trend with the more significant of those regions."""
        slices = self.slices[index]
        condition_count = len(self._conditions)
        sums = sum_by_sample_and_cell(self._slice_indices[index], terms, len(slices), self._first_count)
        sigmas = self._compute_sigmas(sum_intervals(sums))
        starts, stops = list_intervals(len(slices))
        edge_counts = count_interval_edges(len(slices))

        strongest_box: Box = ()
        max_sigma = 0.0
        for edge_count in (1, 2):
            candidates = np.flatnonzero(edge_counts == edge_count)
            if not len(candidates):
                continue
            best = candidates[np.argmax(sigmas[candidates])]
            box = (Interval(Axis(index), *slices.get_bounds(starts[best], stops[best])),)
            if sigmas[best] >= max_sigma:
                strongest_box, max_sigma = box, sigmas[best]
            # Two signs, and two kinds of interval.
            yield box, Significance(float(sigmas[best]), 2 * 2 * len(candidates) * condition_count)
        yield strongest_box, Significance(compute_trend_sigma(sums, self._variance_factor), condition_count)
