"""Categorical integer codes, such as particle IDs, that are too many for each to be a point mass.

A smooth quantile table would give results between the codes, so their table consists of one tie for each code.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from flowmorph.aliases import Array
from flowmorph.correction.marginals.tables import TAIL_ROWS, EmpiricalDistribution
from flowmorph.correction.model.header import MAX_SCORE, Table
from flowmorph.correction.model.support import MIN_ROW_COUNT

MAX_CODE_COUNT = 256


def is_code_set(continuum: Array, point_masses: Sequence[float]) -> bool:
    """Return whether the values are few integers, with a missing integer between two frequent ones."""
    if not len(continuum) or (continuum != np.rint(continuum)).any():
        return False
    # A point mass counts as a frequent value, so that it leaves no gap.
    values, counts = np.unique(np.r_[continuum, np.repeat(point_masses, TAIL_ROWS)], return_counts=True)
    is_frequent = counts >= TAIL_ROWS
    has_gap = (np.diff(values) > 1) & is_frequent[:-1] & is_frequent[1:]
    # The gaps beside a counter's sentinels, such as -999 and 999, do not count.
    is_inner = (values[:-1] >= continuum.min()) & (values[1:] <= continuum.max())
    return len(values) <= MAX_CODE_COUNT and bool((has_gap & is_inner).any())


def build_code_table(sample: EmpiricalDistribution) -> Table:
    """Return the table with a tie for each code that has MIN_ROW_COUNT rows."""
    probabilities = sample.cdf_right - sample.cdf_left
    is_included = (sample.counts >= MIN_ROW_COUNT) & (probabilities > 0)
    if not is_included.any():
        is_included = probabilities > 0
    cdf = np.cumsum(np.r_[0, probabilities[is_included]])
    scores = ndtri(cdf / cdf[-1]).clip(-MAX_SCORE, MAX_SCORE).astype(np.float32)
    return Table(np.repeat(sample.values[is_included], 2), np.repeat(scores, 2)[1:-1])
