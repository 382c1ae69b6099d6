"""Test, before the fit and on all rows, which coordinates differ between the samples, and in which regions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from flowmorph.aliases import Array
from flowmorph.correction.flow.encoding import EncodedCoordinate
from flowmorph.correction.model.boxes import convert_box_to_region
from flowmorph.correction.model.coordinates import is_in_region
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.schema import QUANTILE_SCORES, Range, Region, Term
from flowmorph.correction.samples.rows import Rows
from flowmorph.stats.moments import compute_shift_and_width
from flowmorph.stats.regions import RegionSearch

MAX_ROWS = 200_000  # of each sample
MAX_NOMINAL_REGIONS = 32  # replicas add further ones in the tails
MAX_TRENDS = 8
SIGNIFICANCE_LEVEL = 1e-3  # the probability of declaring that equal samples differ
REGION_SIGNIFICANCE_LEVEL = 0.1  # the probability of a spurious region, which the networks can ignore
MIN_TAIL_ROWS = 20  # effective, of each sample
TAIL_SCORES = 2.3, 1.65, 3.1  # the normal scores of the outer 1%, 5% and 0.1% of a condition


class Differences(NamedTuple):
    """The regions and trends that become inputs of the networks, and whether each coordinate differs."""

    regions: tuple[Region, ...]
    trends: tuple[Term, ...]
    differs: list[bool]


class _PooledCoordinate(NamedTuple):
    """One coordinate of both samples. Each array has shape (n_rows,)."""

    statistics: list[Array]  # for the shift, the width and each point mass' probability, unless constant
    covariate: Array  # what other coordinates may depend on
    test_count: int


def find_differences(
    header: Header, samples: Sequence[Rows], encoded: Sequence[Sequence[EncodedCoordinate]]
) -> Differences:
    """Test whether each coordinate's conditional distribution differs between the samples.

    Args:
        header: The model's conditions and coordinates.
        samples: Simulation and data. The first MAX_ROWS rows of each are used.
        encoded: The normal scores, indexed by coordinate and then by sample. Each sample has its own quantile tables,
            so they show no difference between the marginal distributions.

    Returns:
        At most MAX_NOMINAL_REGIONS regions and MAX_TRENDS trends, and the result of the test for each coordinate.
    """
    with threadpool_limits(1, "blas"):  # so that the sums do not depend on the number of threads
        return _search_differences(header, samples, [_pool_coordinate(*pair) for pair in encoded])


def _search_differences(header: Header, samples: Sequence[Rows], coordinates: list[_PooledCoordinate]) -> Differences:
    weights = _pool_rows([rows.weight for rows in samples])
    conditions = _pool_rows([rows.conditions for rows in samples])
    columns = dict(zip(header.condition_names, conditions, strict=True))
    rule_regions = _list_rule_regions(header)
    indicators = [is_in_region(region, columns) for region in rule_regions]
    search = RegionSearch(conditions, min(len(samples[0]), MAX_ROWS), weights, indicators)
    test_count = sum(coordinate.test_count for coordinate in coordinates)

    p_values = np.ones(len(coordinates))
    statistics, coordinate_indices, box_counts, trends = [], [], [], []
    for index, coordinate in enumerate(coordinates):
        for statistic in coordinate.statistics:
            max_count = MAX_NOMINAL_REGIONS - len(rule_regions) - len(search.boxes)
            boxes = search.find_boxes(statistic, REGION_SIGNIFICANCE_LEVEL / test_count, max_count)
            for significance in boxes.values():
                p_values[index] = min(p_values[index], significance.global_p_value)
            statistics.append(statistic)
            coordinate_indices.append(index)
            box_counts.append(len(search.boxes))
            if len(weights) < MAX_ROWS:  # with more rows, the networks learn a weak nonlinear trend without this input
                for condition, x, y in search.fit_nonlinear_trends(statistic, SIGNIFICANCE_LEVEL):
                    trends.append(Term(header.condition_names[condition], x=tuple(x.tolist()), y=tuple(y.tolist())))
    trends = trends[:MAX_TRENDS]

    covariates = [coordinate.covariate for coordinate in coordinates]
    if statistics:
        is_earlier = np.arange(len(coordinates)) < np.array(coordinate_indices)[:, None]
        np.minimum.at(p_values, coordinate_indices, search.test_trends(statistics, box_counts, covariates, is_earlier))
    differs = (p_values < SIGNIFICANCE_LEVEL / test_count).tolist()
    if not any(differs):
        differs = _test_full_conditionals(search, covariates)

    regions = rule_regions + [convert_box_to_region(box, header.condition_names) for box in search.boxes]
    # A trend is a polynomial in the condition's rank, which compresses a long tail into its last segment.
    trend_columns = {trend.column for trend in trends}
    regions += [tail for tail in find_long_tails(header, TAIL_SCORES[0]) if tail[0].column in trend_columns]
    return Differences(tuple(regions[:MAX_NOMINAL_REGIONS]), tuple(trends), differs)


def _test_full_conditionals(search: RegionSearch, covariates: list[Array]) -> list[bool]:
    """Mark the coordinate that differs most conditional on all others, if it does so significantly.

    A shift can be insignificant in each autoregressive conditional, and yet significant in this one.
    """
    count = len(covariates)
    p_values = search.test_trends(covariates, [len(search.boxes)] * count, covariates, ~np.eye(count, dtype=bool))
    return [p_value == min(p_values) and p_value < SIGNIFICANCE_LEVEL / count for p_value in p_values]


def find_long_tails(header: Header, score: float) -> Iterator[Region]:
    """Yield the long tails of the conditions.

    Args:
        header: The conditions' quantiles and the training's effective size.
        score: The normal score at which a tail starts, one of TAIL_SCORES.

    Yields:
        One half-line for each long tail. There are none if a tail has fewer than MIN_TAIL_ROWS effective rows.
    """
    if ndtr(-score) * header.effective_rows < MIN_TAIL_ROWS:
        return
    for condition, sign in product(header.conditions, (1, -1)):
        quantiles = dict(zip((sign * level for level in QUANTILE_SCORES), condition.quantiles, strict=True))
        # The ratio of the outer spacing to the inner one is 1 for a normal distribution, and about 1/3 at a sharp edge.
        outer_spacing = abs(quantiles[2.3] - quantiles[1.65])
        inner_spacing = abs(quantiles[1.65] - quantiles[1.0])
        if not outer_spacing > inner_spacing / 2 > 0:
            continue
        if sign > 0:
            yield (Range(condition.name, quantiles[score], None),)
        else:
            yield (Range(condition.name, None, quantiles[score]),)


def _list_rule_regions(header: Header) -> list[Region]:
    """List the ranges of conditions that rules name. The detector changes at their edges, and so may any feature."""
    regions: list[Region] = []
    for coordinate in header.coordinates:
        for rule in coordinate.rules:
            ranges = [interval for interval in rule.never if interval.column in header.condition_names]
            match sorted(ranges, key=lambda interval: interval.high is None):
                case [Range(column, None, low), Range(other_column, high, None)] if column == other_column:
                    ranges = [Range(column, low, high)]  # the complement of two tails
            regions += [(interval,) for interval in ranges]
    return list(dict.fromkeys(regions))[: MAX_NOMINAL_REGIONS // 2]


def _pool_coordinate(mc: EncodedCoordinate, data: EncodedCoordinate) -> _PooledCoordinate:
    components = _pool_rows([mc.category, data.category])
    is_continuous = components == 0
    statistics = list(compute_shift_and_width(_pool_rows([mc.score, data.score], np.float32), is_continuous))
    for component in range(1, int(components.max()) + 1):
        statistics.append((components == component).astype(np.float32))
    covariate = _pool_rows([mc.context_score, data.context_score], np.float32) + ~is_continuous
    varying_statistics = [statistic for statistic in statistics if statistic.min() < statistic.max()]
    return _PooledCoordinate(varying_statistics, covariate, len(statistics))


def _pool_rows(arrays: Sequence[Array], dtype: type | None = None) -> Array:
    return np.concatenate([array[..., :MAX_ROWS] for array in arrays], axis=-1, dtype=dtype)
