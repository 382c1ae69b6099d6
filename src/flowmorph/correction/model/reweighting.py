"""The reweighting of the conditions that a model stores, for histograms of whole filesets.

It is a compact approximation to the boosted trees that training uses. With t the normal scores of the conditions c:

    factor = min(exp(quadratic(t)) * product over i of f_i(c_i), MAX_FACTOR)

Each f_i is constant within slices of one condition.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Table
from flowmorph.runtime.arrays import compute_quadratic_terms

MAX_FACTOR = 20.0


def compute_stored_factors(model: Correction, conditions: Array) -> Array:
    """Evaluate a model's estimate of the density ratio p_data(c) / p_simulation(c) of its training samples.

    Args:
        model: The nominal model.
        conditions: The conditions c, of shape (n_conditions, n_rows).

    Returns:
        The weight factors, of shape (n_rows,).
    """
    smooth_factors = compute_smooth_factors(model.arrays["reweighting_terms"], model.tables.conditions, conditions)
    slice_factors = compute_slice_factors(model.arrays["reweighting_slices"], conditions)
    factors: Array = np.minimum(smooth_factors * slice_factors, MAX_FACTOR)
    return factors


def compute_condition_terms(tables: Sequence[Table], conditions: Array) -> Iterator[Array]:
    """Compute the monomials of degree 0 to 2 in the conditions' normal scores.

    Args:
        tables: The quantile table of each condition.
        conditions: The conditions, of shape (n_conditions, n_rows).

    Returns:
        An iterator over (n_conditions + 1) (n_conditions + 2) / 2 arrays of shape (n_rows,).
    """
    normal_scores = [np.interp(values, *table) for values, table in zip(conditions, tables, strict=True)]
    return compute_quadratic_terms(normal_scores, conditions.shape[1])


def compute_smooth_factors(coefficients: Array, tables: Sequence[Table], conditions: Array) -> Array:
    """Compute min(exp(quadratic(t)), MAX_FACTOR).

    Args:
        coefficients: The coefficient of each term of `compute_condition_terms`.
        tables: The quantile table of each condition.
        conditions: The conditions, of shape (n_conditions, n_rows).

    Returns:
        The factors, of shape (n_rows,).
    """
    terms = compute_condition_terms(tables, conditions)
    exponent = sum(coefficient * term for coefficient, term in zip(coefficients, terms, strict=True))
    factors: Array = np.exp(np.minimum(exponent, np.log(MAX_FACTOR)))
    return factors


def compute_slice_factors(slices: Array, conditions: Array) -> Array:
    """Compute the product of the piecewise-constant factors f_i(c_i).

    Args:
        slices: The slices' lower edges and their factors, stacked to the shape (2, n_conditions, n_slices).
        conditions: The conditions, of shape (n_conditions, n_rows).

    Returns:
        The product, of shape (n_rows,).
    """
    product = np.ones(conditions.shape[1])
    for lower_edges, factors, values in zip(*slices, conditions, strict=True):
        product *= factors[np.searchsorted(lower_edges[1:], values)]
    return product
