"""Find linear equality constraints, such as total = charged + neutral, or fractions that sum to 1."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import MAX_VIOLATION_FRACTION, MIN_EVIDENCE_ROWS, Column
from flowmorph.correction.model.schema import Sum, Term

_FIT_ROWS = 1000


@dataclass(frozen=True)
class LinearConstraint:
    """The equation constant + Σ factor × column = 0.

    Attributes:
        factors: The factor of each column, by name.
        constant: The constant.
        target: The feature that is recomputed from the other columns.
        simplex_features: The features, including `target`, if they are non-negative parts of a total. Otherwise empty.
    """

    factors: dict[str, float]
    constant: float
    target: str
    simplex_features: tuple[str, ...] = ()

    def solve_equation(self, name: str, column_names: Sequence[str]) -> Sum:
        """Solve for the column `name`, and return the constant and the terms of `column_names`."""
        divisor = -self.factors[name]
        terms = tuple(Term(column_name, self.factors[column_name] / divisor) for column_name in column_names)
        return Sum(terms, self.constant / divisor + 0.0)  # adding 0.0 turns -0.0 into 0.0


class _LinearFit(NamedTuple):
    """The equation target = constant + Σ factor × column."""

    factors: dict[str, float]
    constant: float


def find_linear_constraints(
    features: Sequence[Column], conditions: Sequence[Column], may_use: Callable[[str, str], bool]
) -> list[LinearConstraint]:
    """Find the linear constraints that involve a feature, and hold to within the columns' rounding.

    Args:
        features: The features.
        conditions: The conditions.
        may_use: `may_use(feature, column)` is whether a constraint on the feature may involve the column.

    Returns:
        The constraints. Each eliminates its target from the later ones, so they are linearly independent.
    """
    constraints = []
    columns = {column.name: column for column in (*conditions, *features)}
    free_names = [feature.name for feature in features]
    for feature in features:
        while feature.name in free_names:
            regressors = [
                column
                for name, column in columns.items()
                if name != feature.name and may_use(feature.name, name) and may_use(name, feature.name)
            ]
            fit = _fit_exact_equation(feature, regressors)
            if fit is None:
                break
            factors = {feature.name: -1.0, **fit.factors}
            free_features = {name: columns[name] for name in free_names if name in factors}
            constraint = _build_constraint(factors, fit.constant, free_features)
            constraints.append(constraint)
            free_names = [name for name in free_names if name not in (constraint.target, *constraint.simplex_features)]
            del columns[constraint.target]
    return constraints


def _build_constraint(factors: dict[str, float], constant: float, features: Mapping[str, Column]) -> LinearConstraint:
    """Choose a target among `features` that cannot get a wrong sign: a total, and not one of its parts."""
    signed_names = [name for name, column in features.items() if column.continuum[0] < 0 < column.continuum[-1]]
    term_signs = {name: float(np.sign(factors[name] * column.continuum.mean())) for name, column in features.items()}
    signs = list(term_signs.values())
    total_names = [name for name in features if name not in signed_names and signs.count(term_signs[name]) == 1]

    def compute_priority(name: str) -> tuple[bool, float, str]:
        """Prefer the largest real-valued term, to which the others' rounding errors matter least."""
        magnitude = abs(factors[name]) * float(np.abs(features[name].continuum).mean())
        return not features[name].is_integer, magnitude, name

    target = max(total_names or signed_names or features, key=compute_priority)
    are_non_negative_reals = all(column.continuum[0] >= 0 and not column.is_integer for column in features.values())
    is_simplex = are_non_negative_reals and not total_names and len(set(signs)) == 1
    return LinearConstraint(factors, constant, target, tuple(features) if is_simplex else ())


class _LinearRegression:
    """Least-squares fits of `target` on the rows `fit_rows`. A coefficient vector ends with the constant."""

    def __init__(self, target: Column, fit_rows: Array) -> None:
        self._target = target
        self._fit_rows = fit_rows
        self._y = target.values[fit_rows].astype(np.float64)
        self._weights = 1 / (np.abs(self._y) + np.abs(self._y).mean())  # rounding errors grow with the value
        self.max_residual = np.abs(self._y - np.median(self._y)).mean() / 10

    def fit_coefficients(self, regressors: Sequence[Column]) -> Array:
        """Fit twice, the second time without the 1% of the rows that have the largest residuals."""
        design = _build_design_matrix(regressors, self._fit_rows) * self._weights[:, None]
        y = self._y * self._weights
        norms = np.linalg.norm(design, axis=0).clip(1e-300)
        is_inlier = self._weights > 0
        for _ in range(2):
            coefficients: Array = np.linalg.lstsq(design[is_inlier] / norms, y[is_inlier], rcond=1e-9)[0] / norms
            residuals = np.abs(design @ coefficients - y)
            is_inlier = residuals <= np.quantile(residuals, 0.99)
        return coefficients

    def compute_abs_residuals(self, regressors: Sequence[Column], coefficients: Array, rows: Array) -> Array:
        """Return |prediction - target| in each of the `rows`."""
        residuals: Array = np.abs(_build_design_matrix(regressors, rows) @ coefficients - self._target.values[rows])
        return residuals

    def is_exact(
        self, regressors: Sequence[Column], coefficients: Array, rows: Array, max_violation_fraction: float = 0.01
    ) -> bool:
        """Return whether the rounding errors explain the residuals, and are small compared with the target's spread."""
        errors = self._target.compute_rounding_errors(rows)
        for coefficient, column in zip(coefficients[:-1], regressors, strict=True):
            errors = errors + abs(coefficient) * column.compute_rounding_errors(rows)
        violation_fraction = np.mean(self.compute_abs_residuals(regressors, coefficients, rows) > errors)
        return bool(np.median(errors) < self.max_residual and violation_fraction <= max_violation_fraction)


def _fit_exact_equation(target: Column, candidates: Sequence[Column]) -> _LinearFit | None:
    """Find the equation with the fewest terms and digits that gives `target` to within rounding, if there is one."""
    regular_rows = np.flatnonzero(target.is_regular)
    fit_rows = regular_rows[:_FIT_ROWS]
    if len(fit_rows) < MIN_EVIDENCE_ROWS + 2 * len(candidates) or target.continuum[0] == target.continuum[-1]:
        return None

    regression = _LinearRegression(target, fit_rows)
    regressors = list(candidates)
    coefficients = regression.fit_coefficients(regressors)
    if np.median(regression.compute_abs_residuals(regressors, coefficients, fit_rows)) > regression.max_residual:
        return None

    # Backward elimination, starting with the smallest term.
    magnitudes = np.abs(_build_design_matrix(regressors, fit_rows) * coefficients).mean(axis=0)
    for index in np.argsort(magnitudes[:-1], kind="stable"):
        subset = [column for column in regressors if column is not candidates[index]]
        subset_coefficients = regression.fit_coefficients(subset)
        residuals = regression.compute_abs_residuals(subset, subset_coefficients, fit_rows)
        if np.quantile(residuals, 0.9) < regression.max_residual and (
            regression.is_exact(subset, subset_coefficients, fit_rows)
            or not regression.is_exact(regressors, coefficients, fit_rows)
        ):
            regressors, coefficients = subset, subset_coefficients
    if not regressors:
        return None

    for digit_count in (1, 2, 3, 4, 8):
        factors = [float(f"{coefficient:.{digit_count}g}") for coefficient in coefficients[:-1]]
        for constant in (0.0, float(f"{coefficients[-1]:.{digit_count}g}")):
            rounded = np.array([*factors, constant])
            if not regression.is_exact(regressors, rounded, fit_rows):
                continue
            if regression.is_exact(regressors, rounded, regular_rows, MAX_VIOLATION_FRACTION):
                names = [column.name for column in regressors]
                return _LinearFit(dict(zip(names, factors, strict=True)), constant)
    return None


def _build_design_matrix(regressors: Sequence[Column], rows: Array) -> Array:
    """Return the regressors and a column of ones, in float64 and of shape (n_rows, n_regressors + 1)."""
    return np.stack([*(column.values[rows] for column in regressors), np.ones(len(rows))], axis=1)
