"""Choose the autoregressive order of the features. It depends on the rows, and not on the order in the config."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import SUBSAMPLE_ROWS, Column
from flowmorph.correction.constraints.inequalities import LOWER, UPPER, check_inequality
from flowmorph.correction.constraints.linear_constraints import LinearConstraint
from flowmorph.correction.constraints.modes import find_gaps
from flowmorph.correction.constraints.rules import RuleFinder
from flowmorph.correction.marginals.tables import compute_centered_scores
from flowmorph.correction.model.coordinates import find_forbidden_components, get_component_index
from flowmorph.correction.model.schema import Coordinate, Sum, Term
from flowmorph.runtime.threads import map_in_threads


class _RuleSummary(NamedTuple):
    parents: set[str]  # the columns that a feature's rules read
    determined_fraction: float  # of the rows, in which the rules allow only one point mass


def choose_feature_order(
    features: Sequence[Column],
    conditions: Sequence[Column],
    linear_constraints: Sequence[LinearConstraint],
    differing_names: Collection[str],
    may_use: Callable[[str, str], bool],
) -> list[str]:
    """Order the features greedily.

    A feature follows the features that determine or limit it. Among the rest, those on which the samples agree come
    first, so that they can stay unchanged. Ties go to features without point masses, then to multimodal ones, and then
    to the one with the largest sum of squared partial correlations with the others.

    Args:
        features: The features to order.
        conditions: The conditions, which precede all features.
        linear_constraints: The linear constraints among the columns.
        differing_names: The features whose marginal distributions differ between the samples.
        may_use: `may_use(feature, column)` is whether a constraint on the feature may involve the column.

    Returns:
        The names of the features, in the flow's order.
    """
    columns = {column.name: column for column in (*conditions, *features)}
    required_parents = _find_required_parents(linear_constraints)
    rule_summaries = _summarize_rules(features, columns, may_use)
    # Rules and inequalities can form cycles, so their parents are only preferred.
    preferred_parents = {name: set(summary.parents) for name, summary in rule_summaries.items()}
    free_features = [feature for feature in features if feature.name not in required_parents]
    for pairs in map_in_threads(lambda pair: _find_precedence(*pair, columns), combinations(free_features, 2)):
        for parent, child in pairs:
            if may_use(child, parent):
                preferred_parents[child].add(parent)

    column_indices = {name: index for index, name in enumerate(columns)}
    covariance = _compute_score_covariance(list(columns.values()))
    for condition in conditions:
        covariance = _condition_covariance(covariance, column_indices[condition.name])
    multimodal_names = {feature.name for feature in features if not feature.is_integer and find_gaps(feature)}
    remaining_names = [feature.name for feature in features]

    def compute_sort_key(name: str) -> tuple[float, ...]:
        index = column_indices[name]
        has_unordered_parent = not preferred_parents[name].isdisjoint(remaining_names)
        correlations = covariance[index] / np.sqrt(covariance[index, index] * covariance.diagonal())
        return (
            has_unordered_parent,
            round(rule_summaries[name].determined_fraction, 3) if has_unordered_parent else 0,
            name in differing_names,
            bool(columns[name].special_values),
            name not in multimodal_names,
            -np.square(correlations).sum(),
        )

    ordered_names = []
    while remaining_names:
        candidates = [name for name in remaining_names if required_parents.get(name, set()).isdisjoint(remaining_names)]
        next_name = min(candidates, key=compute_sort_key)
        ordered_names.append(next_name)
        remaining_names.remove(next_name)
        covariance = _condition_covariance(covariance, column_indices[next_name])
    return ordered_names


def _find_required_parents(linear_constraints: Sequence[LinearConstraint]) -> dict[str, set[str]]:
    """Return the columns that must precede each feature that is computed from a linear constraint."""
    parents = {constraint.target: set(constraint.factors) - {constraint.target} for constraint in linear_constraints}
    for constraint in linear_constraints:
        for name in constraint.simplex_features:
            parents.setdefault(name, set(constraint.factors) - set(constraint.simplex_features))
    return parents


def _summarize_rules(
    features: Sequence[Column], columns: Mapping[str, Column], may_use: Callable[[str, str], bool]
) -> dict[str, _RuleSummary]:
    """Find each feature's rules on a subsample, with all other columns as possible parents."""
    subsample = {name: column.values[: 2 * SUBSAMPLE_ROWS] for name, column in columns.items()}
    rule_finder = RuleFinder(subsample)

    def summarize_feature(feature: Column) -> tuple[str, _RuleSummary]:
        name = feature.name
        components = get_component_index(subsample[name], feature.point_masses)
        parent_names = [other for other in columns if other != name and may_use(name, other)]
        rules = rule_finder.find_rules(components, parent_names)
        coordinate = Coordinate(name=name, feature=name, masses=feature.point_masses, rules=rules)
        is_forbidden = find_forbidden_components(coordinate, subsample)
        allowed_counts = np.zeros(len(components), int)
        for component in np.unique(components):
            allowed_counts += np.logical_not(is_forbidden[component])
        return name, _RuleSummary(coordinate.parents, float(np.mean((allowed_counts == 1) & (components > 0))))

    return dict(map_in_threads(summarize_feature, features))


def _find_precedence(first: Column, second: Column, columns: Mapping[str, Column]) -> list[tuple[str, str]]:
    """Return (parent, child) for each inequality between two features.

    If a <= b, then a is the parent where b is a plus an increment, as with counts and nested cones. Otherwise b is the
    parent, and a is a fraction of it.
    """
    pairs = []
    for side, smaller, larger in ((UPPER, first, second), (LOWER, second, first)):
        if check_inequality(first, Sum((Term(second.name),)), columns, side):
            is_additive = smaller.is_integer or smaller.continuum[0] <= 0 or 0 in smaller.point_masses
            pairs.append((smaller.name, larger.name) if is_additive else (larger.name, smaller.name))
    return pairs


def _compute_score_covariance(columns: Sequence[Column]) -> Array:
    """Return the covariance of the columns' normal scores, with a ridge term that keeps it positive definite."""
    scores = np.stack([compute_centered_scores(column.values[:SUBSAMPLE_ROWS]) for column in columns])
    covariance: Array = np.atleast_2d(np.cov(scores)) + 1e-3 * np.eye(len(columns))
    return covariance


def _condition_covariance(covariance: Array, index: int) -> Array:
    """Return the covariance of a multivariate normal conditional on the column `index` (the Schur complement)."""
    conditional: Array = covariance - np.outer(covariance[index], covariance[index]) / covariance[index, index]
    conditional[index, index] = 1  # avoids 0 / 0 in the correlations
    return conditional
