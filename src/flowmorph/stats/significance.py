"""The result of a hypothesis test, and its correction for the look-elsewhere effect."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from scipy.special import log_ndtr, ndtr

# The maximum over a scan's overlapping boxes is distributed about like that of this many independent tests.
MAX_INTERVAL_TRIALS = 5_000  # one condition
MAX_BOX_TRIALS = 100_000  # two conditions


@dataclass(frozen=True)
class Significance:
    """A local significance with its trials factor.

    Attributes:
        sigma: The one-sided local significance Z. The local p-value is Φ(−Z).
        trials_factor: The effective number N of independent tests of which this is the most significant. A two-sided
            test counts as two.
    """

    sigma: float
    trials_factor: float

    @property
    def p_bound(self) -> float:
        """The Bonferroni bound N Φ(−Z) on the global p-value, which may exceed 1."""
        return float(ndtr(-self.sigma)) * self.trials_factor

    @property
    def log_p_bound(self) -> float:
        """The logarithm of `p_bound`, which stays finite where that underflows."""
        return float(log_ndtr(-self.sigma)) + math.log(self.trials_factor)

    @property
    def global_p_value(self) -> float:
        """min(N Φ(−Z), 1)."""
        return min(self.p_bound, 1.0)

    def multiply_trials(self, test_count: float) -> Self:
        """Return this result as one of `test_count` tests that share a significance level equally."""
        return replace(self, trials_factor=self.trials_factor * test_count)


def compute_box_trials_factor(edge_counts: Iterable[int], interval_counts: Iterable[int] | None = None) -> float:
    """Compute the trials factor for the choice of a box's edges.

    N = min(Π_i min(n_i, MAX_INTERVAL_TRIALS)^(e_i / 2), MAX_BOX_TRIALS). A half-line has one free edge, and so the
    square root of an interval's trials. The choice of the axes and of the sign is not included.

    Args:
        edge_counts: The number e_i of finite edges along each axis of the box: 0, 1 or 2.
        interval_counts: The number n_i of distinct intervals along each of these axes. None means no limit.

    Returns:
        N, which is 1 for a box without edges.
    """
    edge_counts = list(edge_counts)
    if interval_counts is None:
        interval_counts = [MAX_INTERVAL_TRIALS] * len(edge_counts)
    trials_factor = 1.0
    for edge_count, interval_count in zip(edge_counts, interval_counts, strict=True):
        trials_factor *= min(interval_count, MAX_INTERVAL_TRIALS) ** (edge_count / 2)
    return min(trials_factor, MAX_BOX_TRIALS)


def convert_chi_square_to_sigma(chi_square: float, ndf: float) -> float:
    """Convert a chi-square with `ndf` degrees of freedom to a one-sided significance.

    This is the Wilson-Hilferty approximation, Z = ((χ² / ndf)^(1/3) − 1 + v) / √v with v = 2 / (9 ndf). It stays finite
    where the p-value underflows.
    """
    variance = 2 / (9 * ndf)
    return float(((chi_square / ndf) ** (1 / 3) - 1 + variance) / math.sqrt(variance))
