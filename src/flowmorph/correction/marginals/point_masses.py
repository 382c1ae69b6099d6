"""Find point masses: values of a feature that have a nonzero probability."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flowmorph.aliases import Array
from flowmorph.modelfile.limits import MAX_POINT_MASSES

MIN_SPIKE_FRACTION = 0.02  # a smaller spike inside the continuum becomes a tie in the quantile table
MIN_DOMINANT_FRACTION = 0.25
NEIGHBOUR_COUNT = 4  # distinct values on each side


def find_point_masses(*samples: Array) -> tuple[float, ...]:
    """Find the values that are point masses in any sample.

    If there are at most MAX_POINT_MASSES distinct values, all are point masses. Otherwise a point mass is a sentinel at
    either end of the range, a spike with MIN_SPIKE_FRACTION of the rows, or a value with MIN_DOMINANT_FRACTION.

    Args:
        *samples: Finite values, each of shape (n_rows,).

    Returns:
        At most MAX_POINT_MASSES values in ascending order. Sentinels have priority, and then the most frequent values.
    """
    histograms = [np.unique(values, return_counts=True) for values in samples if len(values)]
    if sum(len(values) for values, _ in histograms) <= len(samples) * MAX_POINT_MASSES:
        distinct_values = np.unique(np.concatenate(samples))
        if len(distinct_values) <= MAX_POINT_MASSES:
            return tuple(distinct_values.tolist())

    priorities: dict[float, float] = {}
    for values, counts in histograms:
        fractions = counts / counts.sum()
        is_spike = _find_spikes(counts)
        is_sentinel = _find_low_sentinels(values, counts, is_spike)
        is_sentinel |= _find_low_sentinels(-values[::-1], counts[::-1], is_spike[::-1])[::-1]
        is_frequent = (is_spike & (fractions >= MIN_SPIKE_FRACTION)) | (fractions >= MIN_DOMINANT_FRACTION)
        for index in np.flatnonzero(is_sentinel | is_frequent):
            value = float(values[index])
            priority = 1 + fractions[index] if is_sentinel[index] else fractions[index]
            priorities[value] = max(priorities.get(value, 0), priority)
    selected = sorted(priorities, key=priorities.__getitem__, reverse=True)[:MAX_POINT_MASSES]
    return tuple(sorted(selected))


def _find_spikes(counts: Array) -> Array:
    """Mark the counts of at least 5 m + 5 √m, where m is the local median, which exceeds 1 for rounded values."""
    is_spike = counts >= 10  # the threshold for m = 1
    windows = sliding_window_view(np.pad(counts, NEIGHBOUR_COUNT, "reflect"), 2 * NEIGHBOUR_COUNT + 1)
    medians = np.median(windows[is_spike], axis=1)
    is_spike[is_spike] = counts[is_spike] >= 5 * medians + 5 * np.sqrt(medians)
    return is_spike


def _find_low_sentinels(values: Array, counts: Array, is_spike: Array) -> Array:
    """Mark the lowest values if they are spikes, or repeat below a gap wider than the next 90% of the values."""
    is_sentinel = np.zeros(len(values), bool)
    for index in range(min(MAX_POINT_MASSES, len(values) - 2)):
        bulk_end_index = index + 1 + (len(values) - index - 1) * 9 // 10
        value, next_value, bulk_end = values[[index, index + 1, bulk_end_index]].tolist()
        if counts[index] > 1 and next_value - value > bulk_end - next_value:
            is_sentinel[: index + 1] = counts[: index + 1] > 1
        elif is_spike[index] and is_sentinel[:index].all():
            is_sentinel[index] = True
    return is_sentinel
