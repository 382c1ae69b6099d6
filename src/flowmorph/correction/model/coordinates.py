"""The change of variables between a feature x and its coordinate u. `schema.Coordinate` defines each kind of u.

A constraint between features, such as x1 <= x2, is a constant bound on u, so the flow cannot violate it.

Unless stated otherwise, the functions are traceable (see `compiler/tracing.py`), so that training, the reference and
the kernel evaluate the same code. A `Value` is a float32 array or tensor of shape (n_rows,), a traced value, or a
scalar. A mask may be the constant False. A `direction` is -1 for the lower side and +1 for the upper side.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import and_, mul
from typing import TypeAlias

import numpy as np

from flowmorph.compiler.tracing import Value, and_not, look_up, maximum, minimum, reduce_any, where
from flowmorph.correction.model.schema import Coordinate, Feature, Interval, Range, Region, Sum, Term
from flowmorph.modelfile.constants import FORBIDDEN_LOGIT, MAX_ABS_VALUE
from flowmorph.runtime.arrays import get_array_namespace

Columns: TypeAlias = Mapping[str, Value]  # by column name

DIRECTIONS = (-1, 1)  # of the two ends of an interval
# For each kind of coordinate, its values where the feature equals its lower limit and its upper limit.
COORDINATE_LIMITS: dict[str, Interval] = {
    "above": (0.0, None),
    "below": (None, 0.0),
    "ratio": (1.0, None),
    "between": (0.0, 1.0),
    "share": (0.0, 1.0),
}
ADDITIVE_KINDS = ("value", "above", "below")  # for a feature with a `step`, these coordinates have that step too


def evaluate_term(term: Term, columns: Columns) -> Value:
    """Evaluate factor * f(column).

    Args:
        term: The factor, the column's name, and the knots of f.
        columns: Must contain `term.column`.

    Returns:
        The term's value in each row.
    """
    value = columns[term.column]
    if term.x:
        value = look_up(value, term.x, term.y)
    return value if term.factor == 1 else value * term.factor


def evaluate_sum(total: Sum, columns: Columns) -> Value:
    """Evaluate constant + the sum of the terms.

    Args:
        total: The sum.
        columns: Must contain every column in `total`.

    Returns:
        The sum in each row, or `total.otherwise` where a column has a sentinel value. A scalar for a constant sum.
    """
    summands = [evaluate_term(term, columns) for term in total.terms]
    if total.constant != 0 or not summands:
        summands.insert(0, total.constant)
    has_sentinel = reduce_any([columns[column] == sentinel for column, sentinel in total.codes])
    return where(has_sentinel, total.otherwise, sum(summands[1:], summands[0]))


def is_in_range(interval: Range, columns: Columns) -> Value:
    """Test low < column <= high.

    Args:
        interval: The range.
        columns: Must contain `interval.column`.

    Returns:
        The mask of the rows in the range. It is false for NaN.
    """
    value = columns[interval.column]
    if interval.absolute:
        value = abs(value)
    # `value == value` is an all-true mask in the array type of `value`.
    is_above_low = value == value if interval.low is None else value > interval.low  # noqa: PLR0124
    if interval.high is None:
        return is_above_low
    return is_above_low & ~(value > interval.high)


def is_in_region(region: Region, columns: Columns) -> Value:
    """Test membership in the intersection of some ranges.

    Args:
        region: At least one range.
        columns: Must contain the column of each range.

    Returns:
        The mask of the rows that are in all ranges.
    """
    return reduce(and_, (is_in_range(interval, columns) for interval in region))


def is_outside(value: Value, interval: Interval) -> Value:
    """Test value < low or value > high.

    Args:
        value: The values to test.
        interval: (low, high), with None for an unbounded side.

    Returns:
        The mask, or False if both sides are unbounded.
    """
    low, high = interval
    return reduce_any([low is not None and value < low, high is not None and value > high])


def equals_any(value: Value, options: Sequence[float]) -> Value:
    """Return the mask of the rows in which `value` equals one of `options`, or False if there are none."""
    return reduce_any([value == option for option in options])


def clamp(value: Value, interval: tuple[Value, Value]) -> Value:
    """Clamp `value` to (low, high), of which either may be None."""
    low, high = interval
    if low is not None:
        value = maximum(value, low)
    if high is not None:
        value = minimum(value, high)
    return value


def clamp_to_finite(value: Value) -> Value:
    """Clamp `value` to the finite range of float32."""
    return clamp(value, (-MAX_ABS_VALUE, MAX_ABS_VALUE))


def get_component_index(u: Value, point_masses: Sequence[float]) -> Value:
    """Return the mixture component of each value. This function is not traceable.

    Args:
        u: An array or a tensor of coordinate values.
        point_masses: The coordinate's point masses.

    Returns:
        int8 values in the shape of `u`: 0 in the continuum, and k + 1 on point mass k.
    """
    xp = get_array_namespace(u)
    component_index = xp.zeros_like(u, dtype=xp.int8)
    for k, point_mass in enumerate(point_masses):
        component_index[u == point_mass] = k + 1
    return component_index


def compute_limits(feature: Feature, columns: Columns) -> tuple[Value, Value]:
    """Compute the tightest limits that a feature's inequalities set.

    Args:
        feature: The feature.
        columns: Must contain `feature.parents`.

    Returns:
        L = max(at_least) and U = min(at_most) in each row, with None for a side that has no inequality.
    """
    lower_limits = [evaluate_sum(limit, columns) for limit in feature.at_least]
    upper_limits = [evaluate_sum(limit, columns) for limit in feature.at_most]
    low = reduce(maximum, lower_limits) if lower_limits else None
    high = reduce(minimum, upper_limits) if upper_limits else None
    return low, high


def compute_origin_and_unit(feature: Feature, coordinate: Coordinate, columns: Columns) -> tuple[Value, Value]:
    """Compute the coefficients of the affine map x = origin + unit * u.

    Args:
        feature: The feature x.
        coordinate: Its coordinate u, of a kind other than "mode" and "fixed".
        columns: Must contain the parents of both.

    Returns:
        The origin and the unit in each row.
    """
    low, high = compute_limits(feature, columns)
    scale = 1.0
    if coordinate.scale:
        scale = reduce(mul, [evaluate_term(term, columns) for term in coordinate.scale])
    match coordinate.kind:
        case "above":
            return low, scale
        case "below":
            return high, scale
        case "ratio":
            return 0.0, low
        case "between":
            return low, high - low
        case "share":
            return 0.0, maximum(evaluate_sum(coordinate.centre, columns), 0.0)
    return evaluate_sum(coordinate.centre, columns), scale


def to_coordinate(feature: Feature, coordinate: Coordinate, columns: Columns) -> Value:
    """Compute the coordinate u = (x - origin) / unit of a feature x.

    Args:
        feature: The feature x.
        coordinate: Its coordinate.
        columns: Must contain the feature, the parents of both, and the columns in `coordinate.total`.

    Returns:
        u in each row, clamped to the `COORDINATE_LIMITS` of its kind. A sentinel value of x maps to its point mass.
    """
    x = columns[feature.name]
    if coordinate.kind == "value":
        return x
    if coordinate.kind == "mode":
        return sum(where(x > gap, 1.0, 0.0) for gap in coordinate.gaps)
    u = x * 0.0
    if coordinate.kind != "fixed":
        origin, unit = compute_origin_and_unit(feature, coordinate, columns)
        if coordinate.kind == "share":
            # `total` equals the remainder `centre`, but lacks the rounding errors of the preceding fractions.
            unit = evaluate_sum(coordinate.total, columns)
        coordinate_limits = COORDINATE_LIMITS.get(coordinate.kind, (None, None))
        u = clamp(clamp_to_finite(where(unit > 0, (x - origin) / unit, 0.0)), coordinate_limits)
        if coordinate.rounding:
            for x_limit, u_limit in zip(compute_limits(feature, columns), coordinate_limits, strict=True):
                if x_limit is not None and u_limit is not None:
                    u = where(abs(x - x_limit) < coordinate.rounding * abs(x), u_limit, u)
    for sentinel, point_mass in coordinate.codes:
        u = where(x == sentinel, point_mass, u)
    return u


def from_coordinate(feature: Feature, coordinate: Coordinate, u: Value, columns: Columns) -> Value:
    """Compute the feature x = origin + unit * u. `transform.compute_feature` adds rounding, bounds and sentinels.

    Args:
        feature: The feature x.
        coordinate: Its coordinate, of a kind other than "fixed".
        u: The coordinate's values.
        columns: Must contain the parents of both.

    Returns:
        x in each row.
    """
    if coordinate.kind in ("value", "mode"):
        return u
    origin, unit = compute_origin_and_unit(feature, coordinate, columns)
    x = clamp_to_finite(origin + unit * u)
    if coordinate.kind == "between":  # L + (U - L) need not round to U
        return where(u == 1.0, compute_limits(feature, columns)[1], x)
    return x


def _exceeds_tolerance(feature: Feature, violation: Value, constraint: Sum, columns: Columns) -> Value:
    """Test whether the `violation` of a `constraint` on `feature` is larger than rounding errors explain."""
    relative_tolerance, absolute_tolerance = feature.tolerance
    magnitude = sum((abs(evaluate_term(term, columns)) for term in constraint.terms), abs(columns[feature.name]))
    return violation > relative_tolerance * magnitude + absolute_tolerance


def violates_equality(feature: Feature, columns: Columns) -> Value:
    """Return the mask of the rows in which a feature differs from `feature.equals` by more than its tolerance."""
    if feature.equals is None:
        return False
    violation = abs(columns[feature.name] - evaluate_sum(feature.equals, columns))
    return _exceeds_tolerance(feature, violation, feature.equals, columns)


def violates_constraints(feature: Feature, coordinate: Coordinate, u: Value, columns: Columns) -> Value:
    """Test whether a feature violates a constraint, so that its coordinate cannot represent it.

    Args:
        feature: The feature.
        coordinate: Its coordinate.
        u: The result of `to_coordinate`.
        columns: As for `to_coordinate`.

    Returns:
        The mask of the rows that violate an inequality, a linear constraint or a rule. Only rules apply to sentinels.
    """
    x = columns[feature.name]
    violations = []
    if coordinate.kind != "mode":
        for limit in feature.at_least:
            violations.append(_exceeds_tolerance(feature, evaluate_sum(limit, columns) - x, limit, columns))
        for limit in feature.at_most:
            violations.append(_exceeds_tolerance(feature, x - evaluate_sum(limit, columns), limit, columns))
    if coordinate.kind == "fixed":
        violations.append(violates_equality(feature, columns))
    if coordinate.kind == "share":
        remainder = evaluate_sum(coordinate.centre, columns)
        total = evaluate_sum(coordinate.total, columns)
        all_terms = Sum(coordinate.centre.terms + coordinate.total.terms)
        violations += [_exceeds_tolerance(feature, abs(remainder - total), all_terms, columns), x < 0]
    sentinels = [sentinel for sentinel, _ in get_sentinel_pairs(coordinate)]
    violations = [and_not(reduce_any(violations), equals_any(x, sentinels))]

    for component_index, is_forbidden in enumerate(find_forbidden_components(coordinate, columns)):
        if is_forbidden is False:
            continue
        if component_index == 0:
            violations.append(and_not(is_forbidden, equals_any(u, coordinate.masses)))
        else:
            violations.append(is_forbidden & (u == coordinate.masses[component_index - 1]))
    return reduce_any(violations)


def get_sentinel_pairs(coordinate: Coordinate) -> Sequence[tuple[float, float]]:
    """Return the pairs (x, u) of a feature's sentinel value and the coordinate's point mass that represents it."""
    if coordinate.kind == "value":
        return [(point_mass, point_mass) for point_mass in coordinate.masses]
    return coordinate.codes


def find_forbidden_components(coordinate: Coordinate, columns: Columns) -> list[Value]:
    """Evaluate a coordinate's rules.

    Args:
        coordinate: The coordinate.
        columns: Must contain the columns in its rules.

    Returns:
        For the continuum and then each point mass, the mask of the rows in which its probability is 0.
    """
    forbidden: list[Value] = [False] * (1 + len(coordinate.masses))
    is_determined: Value = False  # by an earlier rule with `always`
    for rule in coordinate.rules:
        is_excluded = reduce_any([is_in_range(interval, columns) for interval in rule.never])
        forbidden[rule.category] = reduce_any([forbidden[rule.category], and_not(is_excluded, is_determined)])
        if rule.always and is_excluded is not False:
            is_certain = and_not(~is_excluded, is_determined)
            for component_index, is_forbidden in enumerate(forbidden):
                if component_index != rule.category:
                    forbidden[component_index] = reduce_any([is_forbidden, is_certain])
            is_determined = reduce_any([is_determined, is_certain])
    return forbidden


def compute_logit_offsets(coordinate: Coordinate, columns: Columns) -> list[Value]:
    """Express a coordinate's rules as offsets to the logits of its components.

    Args:
        coordinate: The coordinate.
        columns: Must contain the columns in its rules.

    Returns:
        For the continuum and then each point mass, FORBIDDEN_LOGIT where it is forbidden and 0 elsewhere. The list is
        empty if there are no rules.
    """
    if not coordinate.rules:
        return []
    return [where(mask, FORBIDDEN_LOGIT, 0.0) for mask in find_forbidden_components(coordinate, columns)]


def compute_signed_distance(u: Value, start: Value, direction: int) -> Value:
    """Return direction * (u - start), which is positive if `u` lies beyond `start` in that direction."""
    return u - start if direction > 0 else start - u


def step_inwards(edge: float, direction: int) -> float:
    """Return the nearest normal float32 inside the bound `edge` on the side `direction`."""
    if edge == 0:
        return -direction * float(np.finfo(np.float32).tiny)
    return float(np.nextafter(np.float32(edge), np.float32(-direction * np.inf)))


def compress_tail(u: Value, start: Value, edge: float, direction: int) -> Value:
    """Map the half-line beyond `start` onto the interval between `start` and `edge`.

    A distance d from `start` becomes R d / (R + d), with R = |edge - start|. The slope at `start` is 1.

    Args:
        u: The values.
        start: The start of the tail. Values that are not beyond it are unchanged.
        edge: The bound that the results approach.
        direction: The side of the tail.

    Returns:
        The compressed values.
    """
    width = compute_signed_distance(edge, start, direction)
    distance = compute_signed_distance(u, start, direction)
    return where(distance > 0, edge - (edge - start) * (width / (width + distance)), u)


def compute_tail_distance(u: Value, start: float, edge: float | None, direction: int) -> Value:
    """Invert `compress_tail`: a distance d from `start` becomes R d / (R - d), with R = |edge - start|.

    Args:
        u: The values.
        start: The start of the tail.
        edge: The bound on that side. If it is None or not beyond `start`, the result is d.
        direction: The side of the tail.

    Returns:
        The uncompressed distance, which is 0 for a value that is not beyond `start`, and MAX_ABS_VALUE at `edge`.
    """
    distance = maximum(compute_signed_distance(u, start, direction), 0.0)
    if edge is not None:
        width = compute_signed_distance(edge, start, direction)
        if 0 < width < MAX_ABS_VALUE:
            distance = distance * (width / maximum(compute_signed_distance(edge, u, direction), 0.0))
    return minimum(distance, MAX_ABS_VALUE)
