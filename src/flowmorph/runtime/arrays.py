"""Array functions that accept both NumPy arrays and torch tensors on any device. This module never imports torch."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from flowmorph.aliases import Array

AnyArray = Any  # a NumPy array or a torch tensor


def get_array_namespace(array: AnyArray) -> Any:
    """Return the module `torch` if `array` is a tensor, and otherwise `numpy`. Callers name it `xp`."""
    return sys.modules["torch"] if is_tensor(array) else np


def is_tensor(array: Any) -> bool:
    """Return whether `array` is a torch tensor."""
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def as_array_like(array: AnyArray, values: Any, dtype: str | None = None) -> AnyArray:
    """Convert `values` to the library and the device of `array`.

    Args:
        array: determines the library and the device, but not the dtype or the shape.
        values: anything that `np.asarray` accepts.
        dtype: the name of the result's dtype. By default NumPy infers it from `values`.

    Returns:
        A NumPy array, which may share memory with `values`, or a tensor, which is always a copy.
    """
    values = np.asarray(values, dtype)
    if is_tensor(array):
        return get_array_namespace(array).tensor(values, device=array.device)
    return values


def cast(array: AnyArray, dtype: str) -> AnyArray:
    """Return `array` with the dtype named `dtype`, such as "float32". It is copied only if its dtype differs."""
    if is_tensor(array):
        return array.to(getattr(get_array_namespace(array), dtype))
    return array.astype(dtype, copy=False)


def make_contiguous(array: AnyArray) -> AnyArray:
    """Return `array` in C order, copying it only if necessary."""
    return array.contiguous() if is_tensor(array) else np.ascontiguousarray(array)


def get_special_functions(array: AnyArray) -> Any:
    """Return `torch.special` if `array` is a tensor, and otherwise `scipy.special`. Both have `ndtr` and `ndtri`."""
    if is_tensor(array):
        return get_array_namespace(array).special
    import scipy.special

    return scipy.special


def compute_quadratic_terms(variables: Sequence[Array], row_count: int) -> Iterator[Array]:
    """Compute the monomials of degree 0 to 2, the regressors of a quadratic fit.

    Args:
        variables: the variables x_1 to x_n, each of shape (row_count,).
        row_count: the number of rows.

    Returns:
        An iterator over 1, then each x_i, then x_i * x_j for i <= j, each of shape (row_count,).
    """
    factors = [np.ones(row_count), *variables]
    return (first * second for first, second in combinations_with_replacement(factors, 2))


def interpolate(values: AnyArray, x: AnyArray, y: AnyArray) -> AnyArray:
    """Evaluate a piecewise-linear function, as `np.interp` does. It is constant outside the knots.

    Args:
        values: the points to evaluate, of any shape.
        x: the knots' non-decreasing abscissae, of shape (n_knots,). Of several equal ones, the last applies.
        y: the knots' ordinates, of shape (n_knots,).

    Returns:
        The function's values, in the shape of `values`.
    """
    if not is_tensor(values):
        return np.interp(values, x, y)
    values = values.to(x.dtype).clamp(x[0], x[-1])
    left = get_array_namespace(x).searchsorted(x, values.contiguous(), side="right") - 1
    right = (left + 1).clamp(max=len(x) - 1)
    fraction = ((values - x[left]) / (x[right] - x[left])).nan_to_num(0)  # 0 / 0 at the last knot
    return y[left] + fraction * (y[right] - y[left])
