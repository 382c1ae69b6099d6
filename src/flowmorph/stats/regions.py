"""Search the conditions for regions in which the mean of a statistic differs between two weighted samples.

Each sample's mean is regressed on a smooth basis of the conditions and on the indicators of the boxes found so far. A
new box is accepted if its coefficient differs between the samples with a small global p-value. A smooth difference is
absorbed by the basis, so that only a discontinuity gets an edge.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from flowmorph.aliases import Array
from flowmorph.runtime.threads import map_in_threads
from flowmorph.stats.boxes import (
    Axis,
    Box,
    Interval,
    compute_box_mask,
    compute_threshold,
    find_split_indices,
    make_box,
)
from flowmorph.stats.cells import MIN_EFFECTIVE_ROWS
from flowmorph.stats.regression import MAX_DEGREE, SampleRegression, build_smooth_basis, invert_gram
from flowmorph.stats.scans import AxisGrid, BoxScan, SortedAxis
from flowmorph.stats.significance import MAX_BOX_TRIALS, MAX_INTERVAL_TRIALS, Significance, compute_box_trials_factor
from flowmorph.stats.trends import run_score_tests

FINE_CELL_COUNT = 200  # along the axis of a one-dimensional scan
COARSE_CELL_COUNT = 20  # along each axis of a two-dimensional scan
CURVE_POINT_COUNT = 60
SEED_P_FACTOR = 100  # a scan's box is tested if its p-value is within this factor of the threshold
MAX_EXPECTED_FALSE_BOXES = 100  # a box is refined if its `p_bound` is below this
MIN_INDEPENDENT_FRACTION = 1e-2  # of a box indicator's norm, which the other regressors must leave unexplained


class RegionSearch:
    """A greedy search for boxes, whose results accumulate over the statistics that it is given.

    A detector is nearly symmetric, so a condition that takes both signs is also searched by its absolute value.

    Args:
        conditions: The pooled conditions in float32, shape (n_conditions, n_rows).
        first_count: The number of rows of the first sample.
        weights: The pooled weights, shape (n_rows,). Each sample's are normalised to a sum of 1.
        extra_regressors: Further regressors, such as the indicators of known regions, each of shape (n_rows,).

    Attributes:
        boxes: The boxes that `find_boxes` has accepted, in order.
    """

    def __init__(
        self, conditions: Array, first_count: int, weights: Array, extra_regressors: Sequence[Array] = ()
    ) -> None:
        self.conditions = conditions
        self.boxes: list[Box] = []

        sample_slices = slice(first_count), slice(first_count, None)
        first_weights, second_weights = (weights[rows] / weights[rows].sum() for rows in sample_slices)
        self.weights = np.concatenate([first_weights, second_weights])
        self.signed_weights = np.concatenate([-first_weights, second_weights])
        effective_rows = 1 / max(np.square(first_weights).sum(), np.square(second_weights).sum())

        axes = [Axis(index) for index in range(len(conditions))]
        for index, values in enumerate(conditions):
            if 0.25 < np.mean(values < 0) < 0.75:
                axes.append(Axis(index, absolute=True))
        self.sorted_axes = {axis: SortedAxis(axis, conditions) for axis in axes}

        design, self._groups = self._build_design(effective_rows, extra_regressors)
        self.regression = SampleRegression(design, self.weights, sample_slices)

        weight_terms = np.column_stack([self.weights, self.weights**2])
        self._interval_scans = {
            axis: BoxScan([AxisGrid(sorted_axis, FINE_CELL_COUNT)], weight_terms, first_count)
            for axis, sorted_axis in self.sorted_axes.items()
        }
        self.scans = list(self._interval_scans.values())
        coarse_grids = [AxisGrid(sorted_axis, COARSE_CELL_COUNT) for sorted_axis in self.sorted_axes.values()]
        for first, second in combinations(coarse_grids, 2):
            if first.axis.condition != second.axis.condition:
                self.scans.append(BoxScan([first, second], weight_terms, first_count))

    def _build_design(self, effective_rows: float, extra_regressors: Sequence[Array]) -> tuple[Array, list[range]]:
        """Return the design matrix, and the indices of each group of regressors that are tested together.

        The groups are the intercept, each condition's smooth basis, each product of two ranks, and each extra one.
        """
        bases = []
        for index, values in enumerate(self.conditions):
            distinct_count = len(find_split_indices(self.sorted_axes[Axis(index)].values)) - 1
            bases.append(build_smooth_basis(values, distinct_count, effective_rows))
        ranks = [basis[0] for basis in bases if len(basis) > 2]
        groups = [[np.ones(len(self.weights), np.float32)], *bases]
        groups += [[first * second] for first, second in combinations(ranks, 2)]
        groups += [[regressor] for regressor in extra_regressors]

        regressors: list[Array] = []
        group_indices = []
        for group in groups:
            group_indices.append(range(len(regressors), len(regressors) + len(group)))
            regressors += group
        return np.stack(regressors, dtype=np.float32), group_indices

    def find_boxes(self, statistic: Array, max_p_value: float, max_count: int) -> dict[Box, Significance]:
        """Find the boxes in which the mean of `statistic` differs, and add them to `boxes` and to the regression.

        Args:
            statistic: The pooled values, shape (n_rows,).
            max_p_value: The largest global p-value of an accepted box.
            max_count: The largest number of new boxes.

        Returns:
            The new boxes with their significances.
        """
        results: dict[Box, Significance] = {}
        for _ in range(max_count):
            best = _BoxOptimiser(self, statistic).find_best_box(max_p_value)
            if best is None:
                break
            results[best.box] = best.significance
            self.boxes.append(best.box)
            self.regression = self.regression.add_regressor(compute_box_mask(best.box, self.conditions))
        return results

    def compute_trials_factor(self, box: Box) -> float:
        """Return the trials factor of `box`, for the choice of its sign, its scan and its edges."""
        edge_counts = [interval.edge_count for interval in box]
        interval_counts = [self._interval_scans[interval.axis].box_count for interval in box]
        return 2 * len(self.scans) * compute_box_trials_factor(edge_counts, interval_counts)

    def test_trends(
        self, statistics: Sequence[Array], box_counts: Sequence[int], covariates: Sequence[Array], uses_covariate: Array
    ) -> list[float]:
        """Test whether the samples' means differ overall, smoothly along a condition, or along a covariate.

        Args:
            statistics: The pooled values, each of shape (n_rows,).
            box_counts: For each statistic, how many of the first `boxes` its fit includes.
            covariates: Further regressors, each of shape (n_rows,).
            uses_covariate: Whether a statistic is fitted and tested along each, shape (n_statistics, n_covariates).

        Returns:
            Each statistic's global p-value from `run_score_tests`.
        """
        design = self.regression.design
        regressors = [*design, *covariates]
        regressor_counts = len(design) - len(self.boxes) + np.array(box_counts)
        is_used = np.hstack([np.arange(len(design)) < regressor_counts[:, None], uses_covariate])
        groups: list[Sequence[int]] = [group for group in self._groups if group]
        groups += [[index] for index in range(len(design), len(regressors))]
        return run_score_tests(statistics, regressors, is_used, groups, self.signed_weights, self.weights)

    def fit_nonlinear_trends(self, statistic: Array, max_p_value: float) -> Iterator[tuple[int, Array, Array]]:
        """Fit the difference between the samples along each condition in whose rank it is significantly nonlinear.

        Args:
            statistic: The pooled values, shape (n_rows,).
            max_p_value: The threshold of the score test of the polynomials above the first degree.

        Yields:
            The condition's index, up to CURVE_POINT_COUNT of its values, and the fitted difference at these, scaled to
            a standard deviation of 1.
        """
        coefficients = self.regression.fit_coefficients(statistic)
        terms = self.signed_weights * self.regression.compute_pooled_residuals(statistic, coefficients)
        for index, values in enumerate(self.conditions):
            group = self._groups[1 + index]
            if len(group) < 2:
                continue
            polynomials = self.regression.design[group[:MAX_DEGREE]].astype(np.float64)
            score = polynomials @ terms
            covariance = (polynomials * terms**2) @ polynomials.T
            linear_chi_square = score[0] ** 2 / max(covariance[0, 0], 1e-300)
            nonlinear_chi_square = score @ invert_gram(covariance) @ score - linear_chi_square
            if chdtrc(len(polynomials) - 1, nonlinear_chi_square) < max_p_value:
                curve = invert_gram((polynomials * np.abs(self.weights)) @ polynomials.T) @ score @ polynomials
                ranks = np.linspace(0, len(terms) - 1, CURVE_POINT_COUNT).astype(int)
                rows = self.sorted_axes[Axis(index)].order[ranks]
                knots, first_indices = np.unique(values[rows], return_index=True)
                yield index, knots, curve[rows[first_indices]] / curve.std()


class _BoxFit(NamedTuple):
    """The fit of each sample with the indicator of `box` as one more regressor."""

    box: Box
    significance: Significance
    step: float  # the indicator's coefficient in the second sample minus that in the first
    residuals: Array  # shape (n_rows,)

    @property
    def chi_square(self) -> float:
        return self.significance.sigma**2

    @property
    def p_bound(self) -> float:
        return self.significance.p_bound


class _BoxOptimiser:
    """The search for the next box of one statistic: seeds from the scans, and then local optimisation of the edges."""

    def __init__(self, search: RegionSearch, statistic: Array) -> None:
        self.search = search
        coefficients = search.regression.fit_coefficients(statistic)
        self.residuals = search.regression.compute_residuals(statistic, coefficients)
        self.pooled_residuals = search.regression.compute_pooled_residuals(statistic, coefficients)
        abs_weights = np.abs(search.weights)
        self.variance = float(abs_weights @ np.square(self.residuals, dtype=float) / abs_weights.sum()) + 1e-12
        self._fit_cache: dict[Box, _BoxFit] = {}

    def find_best_box(self, max_p_value: float) -> _BoxFit | None:
        """Return the most significant box, or None if its global p-value is above `max_p_value`."""
        fits = [self._refine_box(seed) for seed in self._find_seeds(SEED_P_FACTOR * max_p_value)]
        accepted = [fit for fit in fits if fit.p_bound <= max_p_value]
        return min(accepted, key=lambda fit: (fit.p_bound, -fit.chi_square), default=None)

    def _find_seeds(self, max_p_value: float) -> list[Box]:
        """Return the best box of all scans for each kind of residuals, if it passes `max_p_value`.

        The smooth basis absorbs a wide box in the per-sample residuals, and a trend masks a narrow box in the pooled.
        """
        scans, signed_weights = self.search.scans, self.search.signed_weights
        terms = np.column_stack([signed_weights * self.residuals, signed_weights * self.pooled_residuals])
        trials_factors = [
            min(scan.box_count, MAX_INTERVAL_TRIALS if len(scan.grids) == 1 else MAX_BOX_TRIALS) for scan in scans
        ]
        seeds = []
        for candidates in zip(*map_in_threads(lambda scan: scan.find_best_boxes(terms), scans), strict=True):
            boxes, values = zip(*candidates, strict=True)
            chi_squares = np.array(values) / self.variance
            # Above 1000 the values are compressed, so that the p-values keep their order and do not underflow.
            p_values = chdtrc(1, np.minimum(chi_squares, 1000 + np.log1p(chi_squares))) * trials_factors
            best_box = boxes[p_values.argmin()]
            if p_values.min() < max_p_value and best_box not in seeds:
                seeds.append(best_box)
        return seeds

    def _refine_box(self, box: Box) -> _BoxFit:
        """Alternately move the edges of `box` and drop one, until the significance converges."""
        best = self._get_fit(box)
        if best.p_bound >= MAX_EXPECTED_FALSE_BOXES:
            return best
        for _ in range(2 * len(box) + 1):
            previous = best
            moved = self._get_fit(self._move_edges(best))
            if moved.chi_square >= best.chi_square:
                best = moved
            min_chi_square = best.chi_square - math.log(MAX_INTERVAL_TRIALS)  # the cost of one edge in trials
            for wider_box in _drop_each_edge(best.box):
                wider = self._get_fit(wider_box)
                if wider.chi_square > min_chi_square and wider.p_bound <= best.p_bound:
                    best = wider
                    break
            if best.p_bound > previous.p_bound / 2 and best.chi_square < previous.chi_square + 1:
                break
        return best

    def _get_fit(self, box: Box) -> _BoxFit:
        if box not in self._fit_cache:
            self._fit_cache[box] = self._fit_box(box)
        return self._fit_cache[box]

    def _fit_box(self, box: Box) -> _BoxFit:
        """Fit the residuals r to the part x of the box's indicator that is orthogonal to the design.

        Each sample's coefficient is Σ w x r / Σ w x². Its variance is the larger of the sandwich estimate and the
        homoscedastic one. A box that has too few rows, or that the design already spans, gets an infinite `p_bound`.
        """
        regression = self.search.regression
        indicator = compute_box_mask(box, self.search.conditions).astype(np.float32)
        orthogonal = regression.compute_residuals(indicator, regression.fit_coefficients(indicator))
        residuals = np.empty_like(indicator)
        coefficients = []
        step_variance = 0.0
        for rows in regression.sample_slices:
            leverage = regression.weights[rows] * orthogonal[rows]
            norm = float(leverage @ orthogonal[rows])
            box_weights = regression.weights[rows] * indicator[rows]
            weight_sum = float(box_weights.sum())
            has_too_few_rows = weight_sum <= np.sqrt(MIN_EFFECTIVE_ROWS * (box_weights @ box_weights))
            if has_too_few_rows or norm < MIN_INDEPENDENT_FRACTION * weight_sum:
                return _BoxFit(box, Significance(0.0, math.inf), 0.0, self.residuals)
            coefficient = float(leverage @ self.residuals[rows]) / norm
            coefficients.append(coefficient)
            residuals[rows] = self.residuals[rows] - coefficient * orthogonal[rows]
            sandwich = float(np.square(leverage * residuals[rows]).sum())
            step_variance += max(sandwich, self.variance * float(leverage @ leverage)) / norm**2
        step = coefficients[1] - coefficients[0]
        significance = Significance(abs(step) / math.sqrt(step_variance), self.search.compute_trials_factor(box))
        return _BoxFit(box, significance, step, residuals)

    def _move_edges(self, fit: _BoxFit) -> Box:
        """Move each finite edge in turn to the maximum of (Σ s w r)² / Σ w² over the box, where r includes the step."""
        search = self.search
        mask = compute_box_mask(fit.box, search.conditions)
        terms = search.signed_weights * fit.residuals + search.weights * mask * (fit.step / 2)
        intervals = list(fit.box)
        for index, interval in enumerate(fit.box):
            sorted_axis = search.sorted_axes[interval.axis]
            other_intervals = (*intervals[:index], *intervals[index + 1 :])
            selected = np.flatnonzero(compute_box_mask(other_intervals, search.conditions).take(sorted_axis.order))
            rows = sorted_axis.order[selected]
            intervals[index] = _optimise_interval(
                interval, sorted_axis.values[selected], terms[rows], search.weights[rows]
            )
        return make_box(intervals)


def _optimise_interval(interval: Interval, sorted_values: Array, terms: Array, weights: Array) -> Interval:
    """Maximise (Σ terms)² / Σ weights² over the lower and then the upper end. An infinite end stays."""
    cumulative_terms = np.cumulative_sum(terms, include_initial=True)
    cumulative_variance = np.cumulative_sum(weights**2, include_initial=True)
    splits = find_split_indices(sorted_values)

    def select_split(candidates: Array, fixed: int) -> int:
        sums = cumulative_terms[candidates] - cumulative_terms[fixed]
        variances = np.abs(cumulative_variance[candidates] - cumulative_variance[fixed]) + 1e-300
        return int(candidates[np.argmax(sums**2 / variances)])

    start, stop = np.searchsorted(sorted_values, np.array([interval.low, interval.high], np.float32), "right")
    if math.isfinite(interval.low) and stop > 0:
        start = select_split(splits[splits < stop], stop)
    if math.isfinite(interval.high) and start < len(sorted_values):
        stop = select_split(splits[splits > start], start)
    return Interval(interval.axis, compute_threshold(sorted_values, start), compute_threshold(sorted_values, stop))


def _drop_each_edge(box: Box) -> Iterator[Box]:
    """Yield `box` without each of its finite edges in turn, unless none would remain."""
    for index, interval in enumerate(box):
        for half_line in (interval._replace(low=-math.inf), interval._replace(high=math.inf)):
            wider_box = make_box([*box[:index], half_line, *box[index + 1 :]])
            if wider_box and wider_box != box:
                yield wider_box
