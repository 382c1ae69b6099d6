"""Detect columns that the conversion to float32, in which the flow computes, reduces to a few distinct values."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array

MIN_DISTINCT_VALUES = 30
_SUBSAMPLE_ROWS = 2000
_SIGNIFICANT_BITS = 44  # the lower mantissa bits of a float64 are rounding noise, even in a constant


def loses_resolution(values: Array) -> bool:
    """Return whether the conversion to float32 removes over half of the distinct `values`."""
    mantissas, exponents = np.frexp(values[:_SUBSAMPLE_ROWS].astype(np.float64))
    rounded_values = np.ldexp(np.rint(np.ldexp(mantissas, _SIGNIFICANT_BITS)), exponents - _SIGNIFICANT_BITS)
    distinct_values = np.unique(rounded_values)
    return 2 * len(np.unique(distinct_values.astype(np.float32))) < len(distinct_values)


def is_coarse(values: Array) -> bool:
    """Return whether `values`, which must be in random order, have fewer than MIN_DISTINCT_VALUES distinct values."""
    return len(np.unique(values[:_SUBSAMPLE_ROWS])) < MIN_DISTINCT_VALUES
