"""Choose the coordinate in which the flow models one feature. `model/schema.py` defines the kinds of coordinate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints import inequalities, modes
from flowmorph.correction.constraints.columns import SUBSAMPLE_ROWS, Column, find_edges
from flowmorph.correction.constraints.inequalities import LOWER, UPPER, Limit
from flowmorph.correction.constraints.linear_constraints import LinearConstraint
from flowmorph.correction.constraints.regression import fit_standardization
from flowmorph.correction.constraints.rules import RuleFinder
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.correction.marginals.tables import compute_centered_scores
from flowmorph.correction.model import coordinates
from flowmorph.correction.model.schema import Coordinate, Feature, Sum, Term
from flowmorph.modelfile.limits import MAX_POINT_MASSES

MIN_RELATIVE_TOLERANCE = 2.0**-8  # a model may get inputs that are rounded more coarsely than its training rows
SENTINEL_SCALE = 1e30  # sentinels are mapped to multiples of this, beyond every other value of a coordinate


class CoordinateSelector:
    """The search for one feature's constraints and coordinates.

    Args:
        feature: The feature's univariate description.
        columns: All features and conditions, by name.
        parent_names: The columns that precede the feature, and that its constraints may involve.
        rule_finder: The search for rules on `columns`.
    """

    def __init__(
        self, feature: Feature, columns: Mapping[str, Column], parent_names: Sequence[str], rule_finder: RuleFinder
    ) -> None:
        self._feature = feature  # gains its constraints during the search
        self._column = columns[feature.name]
        self._columns = columns
        self._parents = {name: columns[name] for name in parent_names}
        self._rule_finder = rule_finder
        self._values = {name: column.values for name, column in columns.items()}

    def select_coordinates(
        self, linear_constraints: Sequence[LinearConstraint], preceding_names: Sequence[str]
    ) -> tuple[Feature, list[Coordinate]]:
        """Run the search.

        Args:
            linear_constraints: The linear constraints of all features.
            preceding_names: The conditions, and the features that precede this one in the flow's order.

        Returns:
            The feature with its constraints, and its coordinate, which for a multimodal feature follows its mode's.
        """
        name = self._feature.name
        constraints = [entry for entry in linear_constraints if name in (entry.target, *entry.simplex_features)]
        if constraints:
            selected = [self._apply_linear_constraint(constraints[-1], preceding_names)]
        else:
            selected = self._select_free_coordinates()
        return self._feature, [self._complete_coordinate(coordinate) for coordinate in selected]

    def _make_coordinate(self, **fields: Any) -> Coordinate:
        return Coordinate(name=self._feature.name, feature=self._feature.name, **fields)

    def _apply_linear_constraint(self, constraint: LinearConstraint, preceding_names: Sequence[str]) -> Coordinate:
        """Recompute the constraint's target, and model another simplex feature as a fraction of the remaining total."""
        name, factors = self._feature.name, constraint.factors
        remainder = constraint.solve_equation(name, [other for other in preceding_names if other in factors])
        self._feature = replace(self._feature, tolerance=self._compute_tolerance(factors, 1 / abs(factors[name])))
        if name == constraint.target:
            self._feature = replace(self._feature, equals=remainder)
            return self._make_coordinate(kind="fixed")
        remaining_names = [other for other in constraint.simplex_features if other not in preceding_names]
        total = Sum(tuple(Term(other, factors[other] / factors[name]) for other in remaining_names))
        return self._make_coordinate(kind="share", centre=remainder, total=total)

    def _select_free_coordinates(self) -> list[Coordinate]:
        """Use the first that applies: a tight limit, an often equal column, modes, a regression, a loose limit."""
        column, parents = self._column, list(self._parents.values())
        lower_limits = inequalities.find_limits(column, self._parents, LOWER)
        upper_limits = inequalities.find_limits(column, self._parents, UPPER)
        limits = lower_limits + upper_limits
        if limits:
            self._feature = replace(
                self._feature,
                at_least=tuple(limit.expression for limit in lower_limits),
                at_most=tuple(limit.expression for limit in upper_limits),
                tolerance=self._compute_tolerance(dict.fromkeys(self._list_involved_names(limits), 1.0), 1),
            )
        if any(_is_tight(limit, column) for limit in limits):
            return [self._select_limit_coordinate(lower_limits, upper_limits)]

        if equal_column := inequalities.find_equal_column(column, parents):
            terms = (Term(equal_column.name),)
            if equal_column.values[column.is_regular].min() > 0 and column.continuum[0] > 0:
                return [self._make_coordinate(kind="scaled", scale=terms)]
            return [self._make_coordinate(kind="scaled", centre=Sum(terms))]

        if not self._feature.step and (gaps := modes.find_gaps(column)):
            mode = Coordinate(name=f"mode of {column.name}", feature=column.name, kind="mode", gaps=gaps)
            self._values[mode.name] = self._compute_values(mode)
            centre, scale = modes.standardize_modes(column, mode.name, self._values[mode.name])
            return [mode, self._make_coordinate(kind="scaled", centre=centre, scale=scale)]

        if fit := fit_standardization(column, parents):
            return [self._make_coordinate(kind="scaled", centre=fit.centre, scale=fit.scale)]
        if limits:
            return [self._select_limit_coordinate(lower_limits, upper_limits)]
        return [self._make_coordinate()]

    def _select_limit_coordinate(self, lower_limits: list[Limit], upper_limits: list[Limit]) -> Coordinate:
        """Measure the feature from its limits: as a distance, as a ratio, or as the position between two."""
        column = self._column
        kind = "above" if lower_limits else "below"
        if self._feature.step:  # a distance stays on the grid, and a clamp enforces the other side
            return self._make_coordinate(kind=kind)

        limits = lower_limits + upper_limits
        rounding = 0.0
        if any(limit.has_rounding_violations for limit in limits):
            rounding = sum(self._columns[name].rounding.relative for name in self._list_involved_names(limits))
        self._add_bounds_as_limits(lower_limits, upper_limits)
        if self._feature.at_least and self._feature.at_most:
            return self._make_coordinate(kind="between", rounding=rounding)

        lower_values, upper_values = coordinates.compute_limits(self._feature, self._values)
        limit_values = lower_values if lower_limits else upper_values
        distances = np.where(column.is_regular, np.abs(column.values - limit_values), 0)
        distance_column = Column(column.name, distances, column.is_data, point_masses=(0.0,), is_integer=False)
        if fit := fit_standardization(distance_column, list(self._parents.values())):
            return self._make_coordinate(kind=kind, rounding=rounding, scale=fit.scale)
        if lower_limits and _prefers_ratio(column.values[column.is_regular], lower_values[column.is_regular]):
            kind = "ratio"
        return self._make_coordinate(kind=kind, rounding=rounding)

    def _add_bounds_as_limits(self, lower_limits: list[Limit], upper_limits: list[Limit]) -> None:
        """Add each bound that no limit implies. An upper bound counts only if the rows come within 1σ of it."""
        is_regular = self._column.is_regular
        low, high = self._feature.bounds
        if low is not None and not any((limit.values[is_regular] >= low).all() for limit in lower_limits):
            self._feature = replace(self._feature, at_least=(*self._feature.at_least, Sum(constant=low)))
        if high is None or high - self._column.values[is_regular].max() >= self._feature.sigma:
            return
        if not any((limit.values[is_regular] <= high).all() for limit in upper_limits):
            self._feature = replace(self._feature, at_most=(*self._feature.at_most, Sum(constant=high)))

    def _complete_coordinate(self, coordinate: Coordinate) -> Coordinate:
        """Add the coordinate's sentinels, point masses, edges and rules."""
        if coordinate.kind == "value":
            coordinate = replace(coordinate, masses=self._column.point_masses, edges=self._feature.bounds)
            values = self._column.values
        else:
            if self._column.special_values and coordinate.kind != "mode":
                coordinate = self._map_special_values(coordinate)
            values = self._compute_values(coordinate)
            coordinate = self._infer_point_masses_and_edges(coordinate, values)

        components = coordinates.get_component_index(values, coordinate.masses)
        if self._feature.step and coordinate.masses and (components == 0).any():
            # A counter's continuum must not extend to its point masses, which have separate rules.
            continuum = values[components == 0]
            minimum, maximum = float(continuum.min()), float(continuum.max())
            low = minimum if coordinate.masses[0] < minimum else coordinate.edges[0]
            high = maximum if coordinate.masses[-1] > maximum else coordinate.edges[1]
            coordinate = replace(coordinate, edges=(low, high))
        return replace(coordinate, rules=self._rule_finder.find_rules(components, list(self._parents)))

    def _map_special_values(self, coordinate: Coordinate) -> Coordinate:
        """Give each special value of the feature a point mass of the coordinate.

        That is its image, such as a ratio of 0, if the image is the same in all rows and satisfies the constraints.
        Otherwise the value is a sentinel, and is mapped to a multiple of SENTINEL_SCALE.
        """
        column = self._column
        values = self._compute_values(coordinate)
        is_violated = coordinates.violates_constraints(self._feature, coordinate, values, self._values)
        constant_images = set()
        sentinel_images = {}
        for index, special_value in enumerate(column.special_values):
            if coordinate.kind == "share" and special_value > 0:  # a result of rounding, which the other parts resolve
                continue
            has_value = column.values == np.float32(special_value)
            if has_value.any() and np.ptp(values[has_value]) == 0 and not np.any(is_violated & has_value):
                constant_images.add(float(values[has_value][0]))
            else:
                multiple = index - MAX_POINT_MASSES if special_value < np.median(column.continuum) else index + 1
                sentinel_images[special_value] = float(np.float32(multiple * SENTINEL_SCALE))
        point_masses = (*constant_images, *sentinel_images.values())
        return replace(coordinate, codes=tuple(sentinel_images.items()), masses=point_masses)

    def _infer_point_masses_and_edges(self, coordinate: Coordinate, values: Array) -> Coordinate:
        """Add the further point masses of the coordinate's `values`, and the edges of the remaining continuum."""
        is_data = self._column.is_data
        is_unassigned = ~np.isin(values, np.array(coordinate.masses, np.float32))
        sample_masks = [is_unassigned & is_data, is_unassigned & ~is_data]
        new_point_masses = find_point_masses(*(values.compress(mask) for mask in sample_masks if mask.any()))
        free_slot_count = MAX_POINT_MASSES - len(coordinate.masses)
        point_masses = tuple(sorted([*coordinate.masses, *new_point_masses[:free_slot_count]]))

        continuum = np.sort(values.compress(~np.isin(values, np.array(point_masses, np.float32))))
        is_centred_on_bound = not coordinate.centre.terms and coordinate.centre.constant == self._feature.bounds[0]
        default_edges = coordinates.COORDINATE_LIMITS.get(coordinate.kind, (0.0 if is_centred_on_bound else None, None))
        return replace(coordinate, masses=point_masses, edges=find_edges(continuum, default_edges))

    def _compute_values(self, coordinate: Coordinate) -> Array:
        values: Array = coordinates.to_coordinate(self._feature, coordinate, self._values)
        return values

    def _list_involved_names(self, limits: Sequence[Limit]) -> list[str]:
        """List the feature, and each column that `limits` read, once."""
        parent_names = [term.column for limit in limits for term in limit.expression.terms]
        return list(dict.fromkeys([self._feature.name, *parent_names]))

    def _compute_tolerance(self, factors: Mapping[str, float], scale: float) -> tuple[float, float]:
        """Return the relative and the absolute tolerance of scale × Σ factor × column, from the columns' rounding."""
        relative_errors, absolute_errors = np.transpose([self._columns[name].rounding for name in factors])
        relative_tolerance = max(2 * float(relative_errors.max()), MIN_RELATIVE_TOLERANCE)
        return relative_tolerance, float(absolute_errors @ np.abs(list(factors.values())) * scale)


def _is_tight(limit: Limit, column: Column) -> bool:
    """Return whether the smallest relative distance to the limit is at most 1/5 of the median one."""
    values = column.values.compress(column.is_regular).astype(np.float64)
    limit_values = limit.values.compress(column.is_regular).astype(np.float64)
    distances = np.abs(values - limit_values) / (np.abs(values) + np.abs(limit_values)).clip(1e-300)
    return bool(distances.min() <= np.median(distances) / 5)


def _prefers_ratio(values: Array, lower_limits: Array) -> bool:
    """Return whether the limit is positive, and less correlated with values / limit than with values - limit."""
    if not lower_limits.min() > 0:
        return False
    values, lower_limits = values[:SUBSAMPLE_ROWS], lower_limits[:SUBSAMPLE_ROWS]
    limit_scores = compute_centered_scores(lower_limits)
    ratio_covariance = limit_scores @ compute_centered_scores(values / lower_limits)
    difference_covariance = limit_scores @ compute_centered_scores(values - lower_limits)
    return bool(abs(ratio_covariance) < abs(difference_covariance))
