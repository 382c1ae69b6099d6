"""Convert between coordinate values and normal scores with a quantile table, in float64, for arrays and tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowmorph.correction.model.coordinates import get_component_index
from flowmorph.correction.model.header import Table
from flowmorph.runtime.arrays import (
    AnyArray,
    as_array_like,
    cast,
    get_array_namespace,
    get_special_functions,
    interpolate,
)


class EncodedCoordinate(NamedTuple):
    """The flow's representation of one coordinate. Each field has shape (n_rows,).

    Attributes:
        score: The normal score. A tied value is dequantised: its score is random within the tie's interval.
        context_score: The input of the following networks. It is the normal score, except that a
            tie has the midpoint of its interval, and a point mass has 0.
        category: The component index: 0 in the continuum, and k + 1 on point mass k.
    """

    score: AnyArray
    context_score: AnyArray
    category: AnyArray


def encode_coordinate(
    table: Table, point_masses: Sequence[float], values: AnyArray, noise: AnyArray
) -> EncodedCoordinate:
    """Compute the normal scores t = T(u).

    For a tie that spans [t_low, t_high], t = Phi^-1(Phi(t_low) + noise * (Phi(t_high) - Phi(t_low))).

    Args:
        table: The quantile table T.
        point_masses: The coordinate's point masses.
        values: The coordinate's values u, of shape (n_rows,). They are clamped to the table's range.
        noise: Uniform random numbers in (0, 1), of shape (n_rows,).

    Returns:
        The normal scores, the context scores and the component indices.
    """
    xp = get_array_namespace(values)
    special = get_special_functions(values)
    x, t = _convert_knots(table, values)
    clamped = cast(values, "float64").clip(x[0], x[-1])
    normal_score = interpolate(clamped, x, t)
    context_score = xp.empty_like(clamped)
    context_score[:] = normal_score
    if (table.x[1:] == table.x[:-1]).any():
        knot_index = xp.searchsorted(x, clamped, side="right") - 1
        is_tie = (knot_index > 0) & (x[knot_index - 1] == clamped)
        low = t[knot_index[is_tie] - 1]
        high = t[knot_index[is_tie]]
        low_cdf = special.ndtr(low)
        normal_score[is_tie] = special.ndtri(low_cdf + noise[is_tie] * (special.ndtr(high) - low_cdf))
        context_score[is_tie] = (low + high) / 2
    component_index = get_component_index(values, point_masses)
    return EncodedCoordinate(normal_score, xp.where(component_index == 0, context_score, 0), component_index)


def decode_coordinate(
    table: Table, tail_slopes: tuple[float, float], normal_score: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Compute the values u = T^-1(t) of the continuum.

    Args:
        table: The quantile table T.
        tail_slopes: du/dt for the linear extrapolation below and above the table.
        normal_score: The normal scores t, of shape (n_rows,).

    Returns:
        The values, and their context scores as in `EncodedCoordinate`, each of shape (n_rows,).
    """
    xp = get_array_namespace(normal_score)
    x, t = _convert_knots(table, normal_score)
    clamped = normal_score.clip(t[0], t[-1])
    excess = normal_score - clamped
    values = interpolate(clamped, t, x) + xp.where(excess < 0, excess * tail_slopes[0], excess * tail_slopes[1])
    left = (xp.searchsorted(t, clamped, side="right") - 1).clip(0, max(len(t) - 2, 0))
    right = (left + 1).clip(0, len(t) - 1)
    return values, xp.where(x[left] == x[right], (t[left] + t[right]) / 2, clamped)


def _convert_knots(table: Table, template: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return the table's x and t as float64, in the array library and on the device of `template`."""
    return as_array_like(template, table.x, "float64"), as_array_like(template, table.t, "float64")
