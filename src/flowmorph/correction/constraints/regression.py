"""Find features that other columns nearly determine, such as an energy at a fixed pT and eta.

The regression is an additive model, log x = Σ f_i(column_i) or x = Σ f_i(column_i), in which each f_i is a natural
cubic spline. Both samples share it, so it corrects nothing: it only leaves the flow a residual that is easy to model.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import SUBSAMPLE_ROWS, Column
from flowmorph.correction.model.coordinates import is_outside
from flowmorph.correction.model.schema import Sum, Term

MAX_RESIDUAL_FRACTION = 0.3  # a fit is used if its residuals have less than this fraction of the feature's spread
MAX_VARIANCE_RATIO = 0.9  # a further column must reduce the residual variance by at least this factor
MAX_OUT_OF_BOUNDS_FRACTION = 2e-3
MAX_PARENTS = 5
TABLE_KNOTS = 64


class Standardization(NamedTuple):
    """The coordinate (x - centre) / scale, where the scale is the product of its terms."""

    centre: Sum
    scale: tuple[Term, ...]


class _SplineBasis:
    """Natural cubic splines in a column, or in its logarithm if it is positive, with linear extrapolation."""

    def __init__(self, name: str, values: Array, knot_count: int) -> None:
        self.name = name
        self.values = values
        self._is_logarithmic = bool(values.min() > 0)
        levels = np.linspace(0, 1, knot_count).clip(20 / len(values), 1 - 20 / len(values))
        self.knots = np.unique(self._transform_values(np.quantile(np.sort(values), levels, method="nearest")))

    def build_design_matrix(self, values: Array) -> Array:
        """Evaluate the basis functions at `values`. The result has shape (n_rows, n_knots)."""
        spline = CubicSpline(self.knots, np.eye(len(self.knots)), bc_type="natural")
        x = self._transform_values(values)
        clipped = x.clip(self.knots[0], self.knots[-1])
        design: Array = spline(clipped)
        outside_rows = np.flatnonzero(x != clipped)
        design[outside_rows] += spline(clipped[outside_rows], 1) * (x - clipped)[outside_rows, None]
        return design

    def choose_table_knots(self) -> Array:
        """Return the union of quantiles and a uniform grid that extends half the range beyond each end."""
        low, high = self._transform_values(np.array([self.values.min(), self.values.max()]))
        margins = (high - low) * np.arange(1, 9) / 16
        grid = np.r_[low - margins, np.linspace(low, high, TABLE_KNOTS), high + margins]
        if self._is_logarithmic:
            grid = np.exp(grid)
        quantiles = np.quantile(self.values, np.linspace(0, 1, TABLE_KNOTS), method="nearest")
        return np.unique(np.r_[quantiles, grid].clip(-3e38, 3e38).astype(np.float32))

    def _transform_values(self, values: Array) -> Array:
        return np.log(values, dtype=np.float64) if self._is_logarithmic else values.astype(np.float64)


class _AdditiveFit(NamedTuple):
    bases: list[_SplineBasis]
    coefficients: list[Array]  # for each basis, of shape (n_knots,)
    residuals: Array


def fit_standardization(feature: Column, columns: Sequence[Column]) -> Standardization | None:
    """Regress a feature on other columns.

    Args:
        feature: The feature x. If it is positive, log x is fitted. If it has both signs and the columns do not
            determine x, then log |x| is tried.
        columns: The candidate regressors, of which at most MAX_PARENTS are used.

    Returns:
        The fit as the centre, or as the scale if it is logarithmic. None if it explains too little of the feature, or
        if the new coordinate would allow values outside the feature's bounds.
    """
    rows = np.flatnonzero(feature.is_regular)[: SUBSAMPLE_ROWS // 2]
    knot_count = int(np.clip(np.cbrt(len(rows)) / 1.5, 3, 16))
    if feature.is_integer or len(rows) < 50 * knot_count:
        return None
    designs = {}
    for column in columns:
        values = column.values[rows]
        if values.min() < min(column.continuum[0], 0):  # a sentinel such as -999 does not lie on a smooth curve
            continue
        basis = _SplineBasis(column.name, values, knot_count)
        if len(basis.knots) > 1:
            designs[basis] = basis.build_design_matrix(values)

    x = feature.values[rows].astype(np.float64)
    is_logarithmic = bool(x.min() > 0)
    y = np.log(x) if is_logarithmic else x
    fit = _fit_forward_selection(y, designs, feature.is_data[rows])
    if _compute_spread(fit.residuals) >= MAX_RESIDUAL_FRACTION * _compute_spread(y):
        if not x.min() < 0 < x.max():
            return None
        is_logarithmic = True
        y = np.log(np.abs(x).clip(np.quantile(np.abs(x), 0.01), None) + 1e-38)
        fit = _fit_forward_selection(y, designs, feature.is_data[rows])
        if _compute_spread(y - fit.residuals) < np.log(2):
            return None

    # The new coordinate does not enforce the feature's bounds, so a permutation of the residuals must respect them.
    resampled = y - fit.residuals + np.roll(fit.residuals, 1)
    if is_logarithmic:
        resampled = np.sign(x) * np.exp(resampled)
    if not fit.bases or np.mean(is_outside(resampled, feature.bounds)) > MAX_OUT_OF_BOUNDS_FRACTION:
        return None

    terms: list[Term] = []
    for basis, coefficients in zip(fit.bases, fit.coefficients, strict=True):
        knots = basis.choose_table_knots()
        curve = basis.build_design_matrix(knots) @ coefficients - np.median(designs[basis] @ coefficients)
        if not terms:  # the first term includes the intercept
            curve += np.median(y)
        if is_logarithmic:
            curve = np.exp(curve.clip(-80, 80))
        terms.append(Term(basis.name, x=tuple(knots.tolist()), y=tuple(curve.astype(np.float32).tolist())))
    if is_logarithmic:
        return Standardization(Sum(), tuple(terms))
    return Standardization(Sum(tuple(terms)), ())


def _fit_forward_selection(y: Array, designs: dict[_SplineBasis, Array], is_data: Array) -> _AdditiveFit:
    """Add the basis that most reduces the residual variance, until none does so by MAX_VARIANCE_RATIO."""
    intercepts = np.column_stack([is_data, ~is_data]).astype(np.float64)  # one for each sample
    blocks = [*designs.values(), intercepts]
    block_indices = {basis: index for index, basis in enumerate(designs)}
    projections = [y @ block for block in blocks]

    @cache
    def multiply_blocks(first: int, second: int) -> Array:
        product: Array = blocks[first].T @ blocks[second]
        return product

    def get_gram_block(row: int, column: int) -> Array:
        return multiply_blocks(row, column) if row <= column else multiply_blocks(column, row).T

    def fit_bases(bases: list[_SplineBasis]) -> _AdditiveFit:
        indices = [*(block_indices[basis] for basis in bases), len(blocks) - 1]
        gram = np.block([[get_gram_block(row, column) for column in indices] for row in indices])
        right_hand_side = np.concatenate([projections[index] for index in indices])
        solution = np.linalg.solve(gram + 1e-6 * np.eye(len(gram)), right_hand_side)
        coefficients = np.split(solution, np.cumsum([len(basis.knots) for basis in bases], dtype=int))
        prediction = sum(blocks[index] @ vector for index, vector in zip(indices, coefficients, strict=True))
        return _AdditiveFit(bases, coefficients[:-1], y - prediction)

    fit = fit_bases([])
    while len(fit.bases) < min(MAX_PARENTS, len(designs)):
        candidates = (fit_bases([*fit.bases, basis]) for basis in designs if basis not in fit.bases)
        best_fit = min(candidates, key=lambda candidate: candidate.residuals.var())
        if best_fit.residuals.var() >= MAX_VARIANCE_RATIO * fit.residuals.var():
            break
        fit = best_fit
    return fit


def _compute_spread(values: Array) -> float:
    """Return the mean absolute deviation from the median."""
    return float(np.abs(values - np.median(values)).mean())
