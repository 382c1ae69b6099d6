"""The statistics package against direct NumPy and SciPy references, and its independence of the thread count."""

from itertools import combinations, product

import numpy as np
import pytest
from scipy.special import chdtrc, ndtr
from scipy.stats import rankdata, ttest_ind

from flowmorph import toy
from flowmorph.correction.constraints.inference import FeatureOverrides, infer_features
from flowmorph.correction.model.boxes import convert_box_to_region
from flowmorph.correction.model.coordinates import is_in_region
from flowmorph.correction.samples.reweighting import fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows
from flowmorph.stats.boxes import Axis, Interval, compute_box_mask
from flowmorph.stats.cells import MIN_EFFECTIVE_ROWS, sum_by_sample_and_cell
from flowmorph.stats.moments import compute_mean_pull, compute_moment_terms
from flowmorph.stats.ranks import compute_mid_ranks
from flowmorph.stats.region_tests import RegionTests
from flowmorph.stats.regions import RegionSearch
from flowmorph.stats.scans import AxisGrid, BoxScan, SortedAxis
from flowmorph.stats.significance import Significance
from flowmorph.stats.trends import run_score_tests


def test_mid_ranks_equal_scipy_average_ranks():
    values = np.random.default_rng(0).integers(30, size=200)
    np.testing.assert_allclose(compute_mid_ranks(values), (rankdata(values) - 0.5) / 200)


def test_mid_ranks_treat_integer_weights_as_repeats():
    rng = np.random.default_rng(0)
    values, counts = rng.integers(30, size=200), rng.integers(1, 4, size=200)
    expected = compute_mid_ranks(np.repeat(values, counts))
    np.testing.assert_allclose(np.repeat(compute_mid_ranks(values, counts), counts), expected)


def test_mid_ranks_are_monotone_with_negative_weights():
    ranks = compute_mid_ranks(np.arange(6), np.array([-1.0, 3, -2, 4, 2, -1]))
    assert (np.diff(ranks) >= 0).all()
    assert 0 <= ranks[0] < ranks[-1] <= 1


def test_mean_pull_equals_t_statistic_in_each_cell():
    rng = np.random.default_rng(0)
    values, cell_indices = rng.normal(size=6000), rng.integers(3, size=6000)
    values[2500:] += 0.1 * cell_indices[2500:]
    sums = sum_by_sample_and_cell(cell_indices, compute_moment_terms(values, np.ones(6000)), 4, 2500)
    first, second = np.split(values, [2500])
    expected = [ttest_ind(first[cell_indices[:2500] == k], second[cell_indices[2500:] == k])[0] for k in range(3)]
    assert compute_mean_pull(sums) == pytest.approx([*expected, 0], rel=0.02)


def test_global_p_value_includes_trials_factor():
    assert Significance(4, 10).multiply_trials(5).global_p_value == pytest.approx(50 * ndtr(-4))
    assert Significance(1, 100).global_p_value == 1
    assert Significance(60, 1e6).log_p_bound < Significance(50, 1).log_p_bound


def test_region_selects_same_rows_as_box():
    conditions = np.float32(np.random.default_rng(0).integers(-4, 5, size=(2, 500)))
    box = (Interval(Axis(1, absolute=True), 1.0, 3.0), Interval(Axis(0), -np.inf, 2.0))
    expected = np.isin(conditions[1], [-3, -2, 2, 3]) & (conditions[0] <= 2)
    assert np.array_equal(compute_box_mask(box, conditions), expected)
    columns = {"a": conditions[0], "b": conditions[1]}
    assert np.array_equal(is_in_region(convert_box_to_region(box, ["a", "b"]), columns), expected)


@pytest.mark.parametrize("axis_count", [1, 2])
def test_scan_equals_brute_force(axis_count):
    rng = np.random.default_rng(axis_count)
    conditions = np.float32(rng.integers(6, size=(axis_count, 600)))
    terms = rng.normal(size=(600, 2))
    grids = [AxisGrid(SortedAxis(Axis(index), conditions), 20) for index in range(axis_count)]
    results = BoxScan(grids, np.ones((600, 2)), 300).find_best_boxes(terms)

    masks = []
    for bounds in product(combinations(np.arange(7) - 0.5, 2), repeat=axis_count):
        lows, highs = np.transpose(bounds)
        mask = ((lows < conditions.T) & (highs >= conditions.T)).all(axis=1)
        if min(mask[:300].sum(), mask[300:].sum()) > MIN_EFFECTIVE_ROWS:
            masks.append(mask)
    for (box, value), column in zip(results, terms.T, strict=True):
        expected = [column[mask].sum() ** 2 / mask.sum() for mask in masks]
        assert value == pytest.approx(max(expected))
        assert np.array_equal(compute_box_mask(box, conditions), masks[np.argmax(expected)])


def test_score_tests_match_formula():
    rng, row_count = np.random.default_rng(0), 10_000
    regressors = np.vstack([np.ones(row_count), rng.normal(size=(3, row_count))])
    weights = rng.uniform(0.5, 1.5, row_count) / row_count
    signs = np.where(np.arange(row_count) < row_count // 2, -1, 1)
    statistics = rng.normal(size=(2, row_count)) + regressors[3] + 0.04 * signs * regressors[[1, 3]]
    is_used = np.array([[True, True, True, False], [True] * 4])
    groups = [[0], [1, 2], [3]]

    expected = []
    for statistic, mask in zip(statistics, is_used, strict=True):
        design = regressors[mask]
        residuals = statistic - np.linalg.solve(design * weights @ design.T, design * weights @ statistic) @ design
        p_values = []
        for group in groups:
            if mask[group].all():
                terms = regressors[group] * signs * weights * residuals
                score = terms.sum(axis=1)
                p_values.append(chdtrc(len(group), score @ np.linalg.solve(terms @ terms.T, score)))
        expected.append(len(p_values) * min(p_values))
    assert max(expected) < 0.5
    actual = run_score_tests(statistics, regressors, is_used, groups, signs * weights, weights)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_search_locates_step_with_negative_weights():
    rng = np.random.default_rng(0)
    conditions = np.float32(rng.random((2, 8000)))
    weights = rng.uniform(0.3, 2, 8000) * rng.choice([-1, 1], 8000, p=[0.1, 0.9])
    statistic = np.float32(rng.normal(size=8000) + 2 * (np.arange(8000) >= 3000) * (conditions[0] > 0.7))
    [(interval,)] = RegionSearch(conditions, 3000, weights).find_boxes(statistic, 1e-3, 5)
    edge = pytest.approx(0.7, abs=0.01)
    assert interval in [(Axis(0), edge, np.inf), (Axis(0), -np.inf, edge)], "a half-line equals its complement here"


def test_region_tests_control_false_positive_rate():
    rng = np.random.default_rng(0)
    conditions = np.float32(rng.normal(size=(2, 4000)))
    tests = RegionTests(conditions, 2000, np.ones(4000), 2000, 1.0)

    def compute_p_value(statistic):
        return tests.select_best_region(statistic, np.ones(4000, bool))[1].global_p_value

    null_p_values = np.array([compute_p_value(rng.normal(size=4000)) for _ in range(200)])
    assert np.mean(null_p_values < 0.1) <= 0.1
    assert compute_p_value(rng.normal(size=4000) + (np.arange(4000) >= 2000) * (conditions[0] > 1.3)) < 1e-6


@pytest.mark.slow
def test_results_are_independent_of_thread_count(monkeypatch):
    row_count, samples = 6000, []
    for mismodelling in (0, 1):
        columns = toy.photons(row_count, mismodelling, seed=mismodelling)
        features = np.stack([columns[name] for name in toy.FEATURES])
        conditions = np.stack([columns[name] for name in toy.CONDITIONS])
        samples.append(Rows(features, conditions, np.empty((0, row_count)), np.ones(row_count), np.arange(row_count)))
    pooled_conditions = np.concatenate([sample.conditions for sample in samples], axis=1)
    statistics = np.random.default_rng(0).normal(size=(6, 2 * row_count)).astype(np.float32)
    data_values = samples[1].conditions[2]
    for index, (low, high) in ((1, (0.3, 0.8)), (2, (-2.0, -1.6)), (5, (2.0, 2.3))):
        statistics[index, row_count:] += (data_values > low) & (data_values < high)

    def compute_results(thread_count):
        monkeypatch.setenv("OMP_NUM_THREADS", str(thread_count))
        search = RegionSearch(pooled_conditions, row_count, np.ones(2 * row_count))
        boxes = [search.find_boxes(statistic, 1e-3, 10) for statistic in statistics]
        with np.errstate(all="ignore"):
            description = infer_features(toy.FEATURES, toy.CONDITIONS, samples, FeatureOverrides())
        return boxes, description, fit_reweighting_factors(*samples, seed=0).tolist()

    expected = compute_results(1)
    assert [len(boxes) for boxes in expected[0]] == [0, 1, 1, 0, 0, 1]
    assert compute_results(4) == expected
