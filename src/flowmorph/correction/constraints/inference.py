"""Infer each feature's description and constraints, and the flow's coordinates, from the rows of both samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtr
from threadpoolctl import threadpool_limits

from flowmorph.correction.constraints.columns import Column
from flowmorph.correction.constraints.coordinate_selection import CoordinateSelector
from flowmorph.correction.constraints.feature_order import choose_feature_order
from flowmorph.correction.constraints.linear_constraints import find_linear_constraints
from flowmorph.correction.constraints.rules import RuleFinder
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.correction.marginals.tables import WEAK_AD_THRESHOLD, EmpiricalDistribution, distributions_differ
from flowmorph.correction.model.schema import QUANTILE_SCORES, Coordinate, Feature, Interval
from flowmorph.correction.samples.rows import Rows
from flowmorph.runtime.threads import map_in_threads

MAX_ROWS = 500_000  # of each sample


@dataclass(frozen=True)
class FeatureOverrides:
    """The config's keys of the same names, which take precedence over what is inferred."""

    bounds: Mapping[str, Interval] = field(default_factory=dict)
    point_masses: Mapping[str, Sequence[float]] = field(default_factory=dict)
    grid: Mapping[str, float] = field(default_factory=dict)
    relations: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def may_use(self, feature: str, column: str) -> bool:
        """Return whether a constraint on `feature` may involve `column`."""
        return feature not in self.relations or column in self.relations[feature]


def infer_features(
    feature_names: Sequence[str], condition_names: Sequence[str], samples: Sequence[Rows], overrides: FeatureOverrides
) -> tuple[dict[str, Feature], list[Coordinate]]:
    """Describe the features, and choose the coordinates in which the flow models them.

    Args:
        feature_names: The names along the first axis of `Rows.features`.
        condition_names: The names along the first axis of `Rows.conditions`.
        samples: Simulation and data. The search for constraints uses the first MAX_ROWS rows of each.
        overrides: What the config prescribes.

    Returns:
        The features by name, and the coordinates in autoregressive order. `fit_marginal` later completes the
        coordinates with the fields that depend on the quantile tables.
    """
    # Each column has one thread, so that the sums do not depend on the number of threads.
    with threadpool_limits(1, "blas"):
        columns = _pool_columns([*feature_names, *condition_names], samples, overrides)
        feature_columns = [columns[name] for name in feature_names]
        condition_columns = [columns[name] for name in condition_names]
        linear_constraints = find_linear_constraints(feature_columns, condition_columns, overrides.may_use)

        def describe_marginal(index: int) -> tuple[Feature, bool]:
            mc, data = (EmpiricalDistribution(sample.features[index], sample.weight) for sample in samples)
            feature = _describe_feature(feature_columns[index], mc, data, overrides)
            return feature, distributions_differ(mc, data, WEAK_AD_THRESHOLD)

        marginals = map_in_threads(describe_marginal, range(len(feature_names)))
        unconstrained_features = {feature.name: feature for feature, _ in marginals}
        differing_names = {feature.name for feature, differs in marginals if differs}
        ordered_names = choose_feature_order(
            feature_columns, condition_columns, linear_constraints, differing_names, overrides.may_use
        )
        rule_finder = RuleFinder({name: column.values for name, column in columns.items()})

        def select_coordinates(position: int) -> tuple[Feature, list[Coordinate]]:
            feature = unconstrained_features[ordered_names[position]]
            preceding_names = [*condition_names, *ordered_names[:position]]
            parent_names = [name for name in preceding_names if overrides.may_use(feature.name, name)]
            selector = CoordinateSelector(feature, columns, parent_names, rule_finder)
            return selector.select_coordinates(linear_constraints, preceding_names)

        selections = map_in_threads(select_coordinates, range(len(ordered_names)))

    features = {}
    coordinates = []
    for feature, feature_coordinates in selections:
        features[feature.name] = feature
        coordinates += feature_coordinates
    return features, coordinates


def _pool_columns(names: Sequence[str], samples: Sequence[Rows], overrides: FeatureOverrides) -> dict[str, Column]:
    """Concatenate and shuffle both samples' rows. `names` lists the features and then the conditions."""
    mc_row_count, data_row_count = (min(len(sample), MAX_ROWS) for sample in samples)
    permutation = np.random.default_rng(0).permutation(mc_row_count + data_row_count)
    is_data = permutation >= mc_row_count
    arrays_by_sample = [[*sample.features, *sample.conditions] for sample in samples]

    def pool_column(index: int) -> Column:
        name = names[index]
        sample_values = [arrays[index][:MAX_ROWS] for arrays in arrays_by_sample]
        values = np.concatenate(sample_values).take(permutation)
        if name in overrides.point_masses:
            point_masses = tuple(np.unique(np.array(overrides.point_masses[name], np.float32)).tolist())
        else:
            point_masses = find_point_masses(*sample_values)
        # From 2^24 on, every float32 is an integer.
        is_integer = (values == np.rint(values)).all() and abs(values).max() < 2**24 and overrides.grid.get(name) != 0
        return Column(name, values, is_data, point_masses, bool(is_integer))

    return {column.name: column for column in map_in_threads(pool_column, range(len(names)))}


def _describe_feature(
    column: Column, mc: EmpiricalDistribution, data: EmpiricalDistribution, overrides: FeatureOverrides
) -> Feature:
    """Return a feature's univariate description, without its constraints."""
    continuum = column.continuum
    configured_bounds = overrides.bounds.get(column.name)
    return Feature(
        name=column.name,
        masses=column.point_masses,
        step=float(overrides.grid.get(column.name, column.is_integer)),
        bounds=configured_bounds or column.bounds,
        bounds_inferred=configured_bounds is None,
        domain=(float(continuum[0]), float(continuum[-1])) if column.is_integer else (None, None),
        sigma=float(continuum.std(dtype=np.float64)) or float(abs(continuum[0])) or 1.0,
        quantiles=(_compute_continuum_quantiles(column, mc), _compute_continuum_quantiles(column, data)),
    )


def _compute_continuum_quantiles(column: Column, sample: EmpiricalDistribution) -> tuple[float, ...]:
    """Return the quantiles at QUANTILE_SCORES of a sample's continuum, or of the pooled one if it has none."""
    is_point_mass = np.isin(sample.values, np.array(column.point_masses, np.float32))
    probabilities = np.where(is_point_mass, 0, sample.cdf_right - sample.cdf_left)
    if probabilities.any():
        values, cumulative = sample.values, probabilities.cumsum()
    else:
        values, cumulative = column.continuum, 1.0 + np.arange(len(column.continuum))
    return tuple(values[np.searchsorted(cumulative / cumulative[-1], ndtr(QUANTILE_SCORES))].tolist())
