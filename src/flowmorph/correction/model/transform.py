"""The correction of one object: an autoregressive quantile map from simulation to data.

An object has features x and conditions c. Its features are corrected one at a time, in the order of
`Header.coordinates`. Below, the index j of the current coordinate is left out, a prime marks a corrected quantity, and
the switch s is 0 for simulation and 1 for data.

1. Change variables, so that the constraints between features become constant bounds (`coordinates.to_coordinate`):

       u = (x - origin) / unit                with origin and unit functions of c and the preceding features

2. Evaluate the coordinate's network twice. It gives a shift mu, a scale sigma, a rational-quadratic spline S, and the
   probabilities q_0 of the continuum and q_k of each point mass m_k:

       (mu,  sigma,  S,  q)  = network(s = 0, c, the preceding u)
       (mu', sigma', S', q') = network(s = 1, c, the preceding u')

3. Evaluate the simulation's conditional CDF. T_s is a sample's quantile table, which maps the continuum to a normal
   score, Phi is the normal CDF, and r is the object's uniform random number:

       z = S((T_0(u) - mu) / sigma)
       p = q_0 Phi(z) + sum(q_k for m_k < u) + r sum(q_k for m_k = u)

4. Invert the data's conditional CDF at p. If p falls within the step of a point mass, u' is that point mass. Otherwise:

       z' = Phi^-1((p - sum(q'_k for the steps below p)) / q'_0)        which is z if there are no point masses
       u' = T_1^-1(mu' + sigma' S'^-1(z'))

5. Extrapolate (`_extrapolate_tails`). Step 3 clamps u to the range of T_0. The distance that this removes is multiplied
   by `Coordinate.stretch` and added to u'. Near a bound, the tail is compressed so that u' stays inside.

6. Change variables back (`compute_feature`), and then round to the feature's step and clamp to its bounds:

       x' = origin' + unit' u'                with origin' and unit' from c and the preceding corrected features

A variation of strength a evaluates steps 4 and 5 for both samples, given the preceding varied coordinates. With the
results u'_0 and u'_1, it continues with u' = u'_0 + a (u'_1 - u'_0) (`_interpolate_variation`).

Steps 2 to 4 are `Flow.transform_coordinate`, which `flow/reference.py` implements in float64 and `flow/kernel.py` in
float32. The other steps are written only here and in `coordinates.py`. They are traceable (see `compiler/tracing.py`):
the reference calls `correct_objects` on tensors, and the kernel and the exported C++ interpret a recording of it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple, Protocol

from flowmorph.aliases import DATA, MC
from flowmorph.compiler.tracing import Value, and_not, look_up, minimum, reduce_any, rint, where
from flowmorph.correction.model import coordinates
from flowmorph.correction.model.coordinates import (
    DIRECTIONS,
    Columns,
    clamp,
    clamp_to_finite,
    compress_tail,
    equals_any,
    is_outside,
)
from flowmorph.correction.model.header import Header, Tables
from flowmorph.correction.model.schema import Coordinate, Feature
from flowmorph.correction.model.support import CoordinateSupport, Support, locate_inputs
from flowmorph.modelfile.constants import MAX_ABS_VALUE

# The status bits, which are the last output.
FAR_TAIL = 1  # a coordinate is beyond its quantile table, and was extrapolated
OUTSIDE_SUPPORT = 2  # a feature is unchanged; this clears FAR_TAIL
CONDITION_OUT_OF_RANGE = 4  # a condition is outside its training range
NON_FINITE = 8  # an input is NaN or infinite, and the object is unchanged; this clears all other bits


class Flow(Protocol):
    """Steps 2 to 4 for one batch of objects. The flow holds the context: the inputs of the networks so far."""

    def set_context(self, channels: Sequence[Value]) -> None:
        """Initialise the context with the result of `make_conditioning_inputs`."""

    def transform_coordinate(
        self, j: int, u: Value, logit_offsets: Sequence[Value], corrected_logit_offsets: Sequence[Value]
    ) -> tuple[Value, Value]:
        """Map a coordinate through the simulation's conditional CDF, and then through an inverse conditional CDF.

        At strength 1, this also adds the coordinate to the context, as `update_context` would.

        Args:
            j: The coordinate's index.
            u: Its uncorrected values. They are treated as if clamped to the simulation's quantile table.
            logit_offsets: The result of `compute_logit_offsets` for the uncorrected object.
            corrected_logit_offsets: The same for the corrected object.

        Returns:
            The quantiles u'_0 of simulation and u'_1 of data. The first is valid only in a variation.
        """

    def update_context(self, j: int, u: Value, corrected_u: Value) -> None:
        """Add the uncorrected and the corrected values of coordinate `j` to the context of the following networks."""

    def get_noise(self, j: int) -> Value:
        """Return each object's uniform random number r for coordinate `j`."""


class UncorrectedValues(NamedTuple):
    """The values of an object before the correction."""

    u: Value  # the current coordinate
    columns: Columns


def make_conditioning_inputs(header: Header, tables: Tables, columns: Columns) -> list[Value]:
    """Compute the context channels that all networks share.

    Args:
        header: The model's header.
        tables: Its quantile tables.
        columns: Values of shape (n_rows,) for the conditions, and for any feature that a region uses.

    Returns:
        The normal score of each condition, the indicator of each region, and the value of each trend.
    """
    normal_scores = [
        look_up(columns[name], *table) for name, table in zip(header.condition_names, tables.conditions, strict=True)
    ]
    indicators = [where(coordinates.is_in_region(region, columns), 1.0, 0.0) for region in header.regions]
    trends = [coordinates.evaluate_term(trend, columns) for trend in header.trends]
    return normal_scores + indicators + trends


def correct_objects(
    header: Header, tables: Tables, support: Support, strength: float, inputs: Sequence[Value], flow: Flow
) -> list[Value]:
    """Apply steps 1 to 6 to each coordinate.

    An object with a non-finite input stays unchanged. So does a value outside `support`, and the other features are
    then corrected as if it were the nearest supported value.

    Args:
        header: The model's header.
        tables: Its quantile tables.
        support: The nominal model's support, also for a variation or a replica.
        strength: 1 for the nominal correction, and otherwise the variation's strength a.
        inputs: float32 values of shape (n_rows,), for each name in `header.inputs`.
        flow: The engine's implementation of steps 2 to 4.

    Returns:
        The corrected values of each feature, and then the status bits, each of shape (n_rows,).
    """
    is_finite = reduce(mul, inputs[1:], inputs[0] * 0.0) == 0  # 0 * NaN and 0 * inf are NaN
    columns = {name: where(is_finite, values, 0.0) for name, values in zip(header.inputs, inputs, strict=True)}
    located = locate_inputs(header, support, columns)  # step 1, for all coordinates
    uncorrected = located.columns
    corrected = {name: columns[name] for name in header.condition_names}
    flow.set_context(make_conditioning_inputs(header, tables, uncorrected))

    far_tail_masks = []
    for j, coordinate in enumerate(header.coordinates):
        feature = header.get_feature(coordinate.feature)
        coordinate_support = support[coordinate.name]
        u = coordinate_support.snap_discrete(located.coordinates[j])
        if coordinate_support.continuum is not None:
            far_tail_masks.append(and_not(is_outside(u, tables.get_range(j, MC)), equals_any(u, coordinate.masses)))

        corrected_u = u
        if coordinate.moves:
            logit_offsets = coordinates.compute_logit_offsets(coordinate, uncorrected)
            corrected_logit_offsets = coordinates.compute_logit_offsets(coordinate, corrected)
            mc_quantile, data_quantile = flow.transform_coordinate(j, u, logit_offsets, corrected_logit_offsets)
            corrected_u = _extrapolate_tails(coordinate, tables, j, DATA, u, data_quantile)
            if strength != 1:
                mc_u = _extrapolate_tails(coordinate, tables, j, MC, u, mc_quantile)
                corrected_u = _interpolate_variation(
                    feature, coordinate, coordinate_support, mc_u, corrected_u, strength, flow.get_noise(j)
                )
        if strength != 1 or not coordinate.moves:
            flow.update_context(j, u, corrected_u)

        x = compute_feature(feature, coordinate, corrected_u, corrected, UncorrectedValues(u, uncorrected))
        corrected[coordinate.name] = where(located.unchanged[feature.name], uncorrected[coordinate.name], x)

    out_of_range_masks = [is_outside(uncorrected[condition.name], condition.range) for condition in header.conditions]
    zeros = where(is_finite, 0.0, 0.0)  # gives the status one value per row, even if each mask is the constant False
    status = zeros + where(reduce_any(far_tail_masks), float(FAR_TAIL), 0.0)
    status = where(reduce_any(list(located.unchanged.values())), float(OUTSIDE_SUPPORT), status)
    status = status + where(reduce_any(out_of_range_masks), float(CONDITION_OUT_OF_RANGE), 0.0)
    features = [where(is_finite, corrected[name], inputs[i]) for i, name in enumerate(header.feature_names)]
    return [*features, where(is_finite, status, float(NON_FINITE))]


def compute_feature(
    feature: Feature, coordinate: Coordinate, u: Value, columns: Columns, uncorrected: UncorrectedValues | None = None
) -> Value:
    """Compute a feature from its coordinate (step 6), with its rounding, bounds, limits and sentinel values.

    Args:
        feature: The feature.
        coordinate: Its coordinate.
        u: The coordinate's corrected or sampled values, of shape (n_rows,).
        columns: The conditions, and the corrected or sampled values of the preceding features.
        uncorrected: The object before the correction, or None when sampling.

    Returns:
        The feature's values, or `u` for a coordinate of the kind "mode".
    """
    if coordinate.kind == "mode":
        return u
    if coordinate.kind == "fixed" and feature.equals:
        x = clamp_to_finite(coordinates.evaluate_sum(feature.equals, columns))
    else:
        x = coordinates.from_coordinate(feature, coordinate, u, columns)
    if feature.step:
        x = rint(x) if feature.step == 1 else rint(x / feature.step) * feature.step
    x = clamp(x, feature.bounds)
    x = clamp(x, coordinates.compute_limits(feature, columns))
    for sentinel, point_mass in coordinates.get_sentinel_pairs(coordinate):
        x = where(u == point_mass, sentinel, x)
    if uncorrected is None:
        return x

    if coordinate.kind != "value":
        # The round trip x -> u -> x changes the last digits, so return the input if neither u nor a parent changed.
        change_masks = [~(u == uncorrected.u)]
        for name in sorted(coordinate.parents | feature.parents):
            change_masks.append(~(columns[name] == uncorrected.columns[name]))
        return where(reduce_any(change_masks), x, uncorrected.columns[feature.name])
    if feature.equals:
        # Preserve the equality in the objects that satisfy it. The flow's result is used only for the others.
        is_violated = coordinates.violates_equality(feature, uncorrected.columns)
        return where(is_violated, x, coordinates.evaluate_sum(feature.equals, columns))
    return x


def _extrapolate_tails(coordinate: Coordinate, tables: Tables, j: int, sample: int, u: Value, quantile: Value) -> Value:
    """Add the distance of the uncorrected `u` from the simulation's table to its `quantile` in `sample` (step 5)."""
    stretch = min(coordinate.stretch, MAX_ABS_VALUE) if sample == DATA else 1.0
    low, high = mc_range = tables.get_range(j, MC)
    lower_edge, upper_edge = coordinate.edges
    is_point_mass = equals_any(u, coordinate.masses)
    continuum_u = where(is_point_mass, sum(mc_range) / 2, u)  # a point mass is never in a tail
    distance_below = coordinates.compute_tail_distance(continuum_u, low, lower_edge, -1)
    distance_above = coordinates.compute_tail_distance(continuum_u, high, upper_edge, 1)
    result = clamp_to_finite(quantile + (distance_above - distance_below) * stretch)
    result = compress_tails(coordinate, tables.get_range(j, sample), result)
    result = where(equals_any(quantile, coordinate.masses), quantile, result)

    # The map is the identity beyond an edge, and also on an edge that the table does not reach.
    identity_masks = []
    for edge, table_end, direction in zip(coordinate.edges, mc_range, DIRECTIONS, strict=True):
        if edge is not None:
            table_reaches_edge = (edge - table_end) * direction <= 0
            limit = edge if table_reaches_edge else coordinates.step_inwards(edge, direction)
            identity_masks.append(u > limit if direction > 0 else u < limit)
    return where(and_not(reduce_any(identity_masks), is_point_mass), u, result)


def compress_tails(coordinate: Coordinate, table_range: tuple[float, float], u: Value) -> Value:
    """Apply `compress_tail` on each side on which a coordinate has an edge.

    Args:
        coordinate: The coordinate.
        table_range: The first and the last value of its quantile table, where the tails start.
        u: Its values, of shape (n_rows,).

    Returns:
        Values within `coordinate.edges`. Where the table reaches an edge, they are clamped to it.
    """
    for edge, table_end, direction in zip(coordinate.edges, table_range, DIRECTIONS, strict=True):
        if edge is not None:
            start = table_end if (edge - table_end) * direction > 0 else edge
            u = compress_tail(u, start, edge, direction)
    return u


def _interpolate_variation(
    feature: Feature,
    coordinate: Coordinate,
    support: CoordinateSupport,
    mc_u: Value,
    data_u: Value,
    strength: float,
    noise: Value,
) -> Value:
    """Return mc_u + strength * (data_u - mc_u), compressed beyond the midpoint between `data_u` and an edge."""
    u = clamp_to_finite(mc_u + (data_u - mc_u) * strength)
    for edge, direction in zip(coordinate.edges, DIRECTIONS, strict=True):
        if edge is not None and strength > 1:
            is_beyond_edge = coordinates.compute_signed_distance(data_u, edge, direction) > 0
            u = where(is_beyond_edge, u, compress_tail(u, (data_u + edge) * 0.5, edge, direction))
    if feature.step and coordinate.kind in coordinates.ADDITIVE_KINDS:
        # Stochastic rounding, so that strength 0.5 changes half as many objects. The flow has used the high bits of
        # `noise`, so take the low bits. The factors keep a multiple of the step from being rounded to another one.
        scaled_noise = noise * 2048.0
        u = rint(u / feature.step + minimum(scaled_noise - rint(scaled_noise), 0.499) * 0.999) * feature.step
        if support.gaps:  # a value between two valid codes need not be one, so choose one of the two at random
            is_invalid = support.excludes(u)
            selects_data = scaled_noise - rint(scaled_noise) + 0.5 < strength
            u = where(is_invalid, where(selects_data, data_u, mc_u), u)
    if coordinate.masses:
        u = where(equals_any(data_u, coordinate.masses) & (mc_u == data_u), data_u, u)
    return u
