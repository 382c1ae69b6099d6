"""Reduce the histograms of a correction's replicas to a few nuisance parameters for a fit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError
from flowmorph.report.alignment import align_contents, is_histogram
from flowmorph.report.histograms import replica_error

EXPLAINED_VARIANCE_FRACTION = 0.95
_TINY = 1e-300  # replaces a divisor of 0


class Template(NamedTuple):
    """The histograms with one nuisance parameter at +1 and at −1. They have the type of the nominal histogram."""

    up: Any
    down: Any


def nuisance_templates(nominal: Any, replicas: Iterable[Any], *, count: int | None = None) -> list[Template]:
    """Compute independent up and down templates from the principal components of the replicas.

    With D[r, b] = (replica r − nominal) / sqrt(n_replicas) in bin b, the covariance is DᵀD. The shifts are the leading
    right singular vectors of D / sqrt(abs(nominal)), which ranks them by their effect on a Poisson likelihood. Each
    bin is then rescaled so that its shifts, added in quadrature, equal its `replica_error`. A bin that is not negative
    in `nominal` is clipped at 0.

    Args:
        nominal: The histogram of the corrected values: a `hist.Hist`, or an array of any shape. Stack all channels and
            processes in one histogram, so that the templates preserve their correlations.
        replicas: The same histogram from each replica. Categories are aligned by label, and bin edges must be equal.
        count: The maximum number of templates. The default is the number that explains 95% of the variance.

    Returns:
        One (up, down) pair for each nuisance parameter, in descending order of variance.

    Raises:
        FlowmorphError: If `replicas` is empty or has other bins, if a bin is not finite, or if `count` is below 1.
    """
    nominal_contents, replica_contents = align_contents(nominal, replicas)
    if not np.isfinite([nominal_contents, *replica_contents]).all():
        raise ConfigError("nominal or one of the replicas has a bin that is not finite.")
    if count is not None and count < 1:
        raise ConfigError(f"count must be at least 1, not {count}.")
    lower_limits = np.where(nominal_contents < 0, -np.inf, 0)
    templates = []
    for shift in _compute_shifts(nominal_contents, replica_contents, count):
        up = np.maximum(nominal_contents + shift, lower_limits)
        down = np.maximum(nominal_contents - shift, lower_limits)
        templates.append(Template(_build_template(nominal, up), _build_template(nominal, down)))
    return templates


def _compute_shifts(nominal: Array, replicas: Array, count: int | None) -> Array:
    """Return the rescaled principal components, shape (n_templates, *bins)."""
    errors = replica_error(nominal, replicas).ravel()
    deviations = (replicas - nominal).reshape(len(replicas), -1) / np.sqrt(len(replicas))
    poisson_scales = np.sqrt(np.maximum(np.abs(nominal).ravel(), errors).clip(_TINY))
    _, singular_values, directions = np.linalg.svd(deviations / poisson_scales, full_matrices=False)
    variances = np.square(singular_values[singular_values > 1e-9 * singular_values[0]])
    if count is None:
        count = int(np.count_nonzero(np.cumsum(variances) < EXPLAINED_VARIANCE_FRACTION * variances.sum())) + 1
    shifts: Array = (singular_values[:, None] * directions * poisson_scales)[: min(count, len(variances))]
    # The sign of a singular vector is arbitrary. Choose it so that the bin with the largest shift increases.
    shifts *= np.sign([shift[np.abs(shift / poisson_scales).argmax()] for shift in shifts]).reshape(-1, 1)
    shifts *= errors / np.linalg.norm(shifts, axis=0).clip(_TINY)
    return shifts.reshape(len(shifts), *nominal.shape)


def _build_template(nominal: Any, contents: Array) -> Any:
    """Return `contents`, with the axes and variances of `nominal` if that is a histogram."""
    if not is_histogram(nominal):
        return contents
    template = nominal * 1.0  # a copy, with floating-point storage even if `nominal` has integers
    template.values(flow=True)[...] = contents
    return template
