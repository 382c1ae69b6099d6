"""The support of a model: the input values that it corrects. Every other value stays unchanged.

The support is derived from fields that every model file has. `locate_inputs` is traceable (see
`compiler/tracing.py`), so the kernel, the reference and the exported C++ all evaluate the same code.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import MC, Array
from flowmorph.compiler.tracing import Value, and_not, look_up, reduce_any, where
from flowmorph.correction.model.coordinates import (
    ADDITIVE_KINDS,
    Columns,
    equals_any,
    is_outside,
    step_inwards,
    to_coordinate,
    violates_constraints,
)
from flowmorph.correction.model.header import ABSENT_COMPONENT_PROBABILITY, MAX_SCORE, Header, Table, Tables
from flowmorph.correction.model.schema import Coordinate, Feature, Interval, get_column_names
from flowmorph.modelfile.constants import MAX_ABS_VALUE

MIN_ROW_COUNT = 3  # a point mass, a code or the end of a table needs this many effective training rows
MAX_TAIL_WIDTHS = 10  # how far a continuous tail is extrapolated, in units of its quantile table's outermost sigma
_NORMAL = NormalDist()


class CoordinateSupport(NamedTuple):
    """The supported values of one coordinate."""

    point_masses: tuple[float, ...]
    rare_point_masses: tuple[float, ...]  # unsupported, even inside `continuum`
    continuum: tuple[float, float] | None  # closed; None if the coordinate is discrete
    gaps: tuple[tuple[float, float], ...]  # open intervals between integer codes, inside `continuum`

    def is_in_gap(self, u: Value) -> Value:
        """Return the mask of the values `u` that lie in one of `gaps`, or False if there are none."""
        if not self.gaps:
            return False
        # One table lookup, which is 1 inside the gaps, replaces two comparisons for each gap.
        knots = [knot for low, high in self.gaps for knot in (low, low + 0.5, high - 0.5, high)]
        return look_up(u, knots, [0.0, 1.0, 1.0, 0.0] * len(self.gaps)) > 0.5

    def excludes(self, u: Value) -> Value:
        """Return the mask of the values `u` that are outside the support."""
        if self.continuum is None:
            return ~equals_any(u, self.point_masses)
        excluded = reduce_any([is_outside(u, self.continuum), self.is_in_gap(u), equals_any(u, self.rare_point_masses)])
        return and_not(excluded, equals_any(u, self.point_masses))

    def snap_discrete(self, u: Value) -> Value:
        """Return the nearest supported value of a discrete coordinate. The flow itself clamps a continuous one."""
        if self.continuum is not None:
            return u
        nearest = u * 0.0 + self.point_masses[0]
        for lower, upper in pairwise(self.point_masses):
            nearest = where(u > (lower + upper) / 2, upper, nearest)
        return nearest


Support = Mapping[str, CoordinateSupport]  # by coordinate name


class LocatedInputs(NamedTuple):
    """The result of `locate_inputs`. Each value has shape (n_rows,), and a mask may be the constant False."""

    columns: dict[str, Value]  # the inputs and the mode coordinates
    coordinates: list[Value]  # in the flow's order
    unchanged: dict[str, Value]  # by feature: it, or a feature that is related to it, is outside the support
    unphysical: Value  # a feature violates a relation or an inferred bound


def locate_inputs(header: Header, support: Support, inputs: Columns) -> LocatedInputs:
    """Compute the coordinates of finite `inputs`, and the masks of the values that must stay unchanged.

    Features that share a relation stay unchanged together, since correcting only some of them would violate it.

    Args:
        header: The model's header.
        support: The result of `derive_support`.
        inputs: float32 values of shape (n_rows,), for each name in `header.inputs`.

    Returns:
        The coordinates and the masks.
    """
    columns = dict(inputs)
    coordinates = []
    unphysical_masks = []
    unsupported_masks: dict[str, list[Value]] = {name: [] for name in header.feature_names}
    for coordinate in header.coordinates:
        feature = header.get_feature(coordinate.feature)
        x = columns[feature.name]
        u = to_coordinate(feature, coordinate, columns)
        coordinates.append(u)
        columns.setdefault(coordinate.name, u)
        is_violated = violates_constraints(feature, coordinate, u, columns)
        is_point_mass = equals_any(x, feature.masses)
        unsupported_masks[feature.name] += [is_violated, support[coordinate.name].excludes(u)]
        if coordinate.kind != "value":  # otherwise the coordinate's continuum includes these limits
            unsupported_masks[feature.name].append(and_not(is_outside(x, _get_feature_limits(feature)), is_point_mass))
        unphysical_masks += [is_violated, and_not(is_outside(x, _get_inferred_bounds(feature)), is_point_mass)]
    unchanged: dict[str, Value] = {}
    for group in _group_related_features(header):
        is_unsupported = reduce_any([mask for name in group for mask in unsupported_masks[name]])
        unchanged |= dict.fromkeys(group, is_unsupported)
    return LocatedInputs(columns, coordinates, unchanged, reduce_any(unphysical_masks))


@np.errstate(all="ignore")
def find_unchanged_values(header: Header, support: Support, inputs: Array) -> tuple[Array, Array]:
    """Evaluate the masks of `locate_inputs` on a matrix.

    Args:
        header: The model's header.
        support: The result of `derive_support`.
        inputs: Finite float32 values of shape (n_features + n_conditions, n_rows).

    Returns:
        The mask `unchanged`, of shape (n_features, n_rows), and the mask `unphysical`, of shape (n_rows,).
    """
    located = locate_inputs(header, support, dict(zip(header.inputs, inputs, strict=True)))
    unchanged = np.stack([located.unchanged[name] for name in header.feature_names])
    return unchanged, np.broadcast_to(located.unphysical, inputs.shape[1])


def derive_support(header: Header, tables: Tables, prior: Array) -> Support:
    """Derive each coordinate's support from the simulation's quantile table and component probabilities.

    Args:
        header: The model's header.
        tables: Its quantile tables.
        prior: Logits of shape (n_samples, n_coordinates, 1 + n_point_masses), with the continuum's first.

    Returns:
        The support of each coordinate.
    """
    support = {}
    row_count = max(header.effective_rows, 1.0)
    for j, coordinate in enumerate(header.coordinates):
        logits = prior[MC, j, : 1 + len(coordinate.masses)].astype(np.float64)
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        if coordinate.rules:
            # The prior omits the rows whose component a rule determines, so test only for occurrence.
            is_supported = probabilities > 100 * ABSENT_COMPONENT_PROBABILITY
            continuum_row_count = row_count
        else:
            is_supported = probabilities >= min(MIN_ROW_COUNT / row_count, probabilities.max())
            continuum_row_count = row_count * probabilities[0]
        point_masses = tuple(value for k, value in enumerate(coordinate.masses, 1) if is_supported[k])
        rare_point_masses = tuple(value for value in coordinate.masses if value not in point_masses)
        continuum = None
        gaps: tuple[tuple[float, float], ...] = ()
        if is_supported[0]:
            feature = header.get_feature(coordinate.feature)
            table = tables.coordinates[j][MC]
            min_probability = min(MIN_ROW_COUNT / continuum_row_count, 0.1)
            continuum = _derive_continuum(feature, coordinate, table, min_probability)
            if feature.integer and coordinate.kind == "value":
                gaps = _find_code_gaps(table, min_probability)
        support[coordinate.name] = CoordinateSupport(point_masses, rare_point_masses, continuum, gaps)
    return support


def _derive_continuum(
    feature: Feature, coordinate: Coordinate, table: Table, min_probability: float
) -> tuple[float, float]:
    """Return the range of `table` plus the extrapolated tails, clamped to the inferred bounds."""
    x, t = (knots.astype(np.float64) for knots in table)
    is_value = coordinate.kind == "value"
    is_counter = feature.integer and coordinate.kind in ADDITIVE_KINDS
    limits = []
    for side, direction in ((0, -1), (-1, 1)):
        # An outermost knot can be a single outlier, so the table counts only as far as `min_probability`.
        score = direction * min(direction * t[side], -_NORMAL.inv_cdf(min_probability))
        end, inner = np.interp([score, score - direction], t, x)
        candidates: list[float | None] = [end + (end - inner) * MAX_TAIL_WIDTHS, direction * MAX_ABS_VALUE]
        if is_counter and abs(t[side]) >= MAX_SCORE:  # only a tie at the sample's extreme value reaches that score
            candidates.append(x[side])
        elif is_counter and None in feature.domain:  # a file without the trained range: estimate it
            estimates = [np.rint(2 * end - inner), feature.quantiles[MC][side] if is_value else end]
            candidates.append(max(estimates) if direction > 0 else min(estimates))
        if not is_value or feature.bounds_inferred or coordinate.edges[side] != feature.bounds[side]:
            candidates.append(coordinate.edges[side])
        if is_value:
            candidates.append(_get_feature_limits(feature)[side])
            bound = _get_inferred_bounds(feature)[side]
            if bound is not None and not feature.step and (bound - x[side]) * direction > 0:
                # A value exactly on a bound that the table never reaches, such as r9 = 0, is a sentinel.
                candidates.append(step_inwards(bound, direction))
        tightest = direction * min(direction * candidate for candidate in candidates if candidate is not None)
        limits.append(float(np.float32(tightest)))
    return limits[0], limits[1]


def _find_code_gaps(table: Table, min_probability: float) -> tuple[tuple[float, float], ...]:
    """Return the intervals between consecutive ties whose integers are rare, also compared with those ties."""
    cdf = [_NORMAL.cdf(score) for score in table.t.tolist()]
    gaps = []
    for lower, upper in pairwise(np.flatnonzero(table.x[1:] == table.x[:-1]).tolist()):
        tie_probability = min(cdf[lower + 1] - cdf[lower], cdf[upper + 1] - cdf[upper])
        is_rare = cdf[upper] - cdf[lower + 1] < min(min_probability, tie_probability / 4)
        if is_rare and table.x[upper] - table.x[lower] > 1:
            gaps.append((float(table.x[lower]), float(table.x[upper])))
    return tuple(gaps)


def _get_inferred_bounds(feature: Feature) -> Interval:
    """Return the bounds that training inferred. Bounds from the config clamp results, and do not limit the support."""
    return feature.bounds if feature.bounds_inferred else (None, None)


def _get_feature_limits(feature: Feature) -> Interval:
    """Return the intersection of the feature's domain and its inferred bounds."""
    lows, highs = zip(feature.domain, _get_inferred_bounds(feature), strict=True)
    return (
        max((low for low in lows if low is not None), default=None),
        min((high for high in highs if high is not None), default=None),
    )


def _group_related_features(header: Header) -> list[list[str]]:
    """Return the connected components of the graph of relations between features."""
    groups = {name: {name} for name in header.feature_names}
    for coordinate in header.coordinates:
        related = (
            coordinate.parents | header.get_feature(coordinate.feature).parents | get_column_names(coordinate.total)
        )
        merged = groups[coordinate.feature].union(*(groups[name] for name in related if name in groups))
        groups |= dict.fromkeys(merged, merged)
    return [sorted(group) for name, group in groups.items() if name == min(group)]
