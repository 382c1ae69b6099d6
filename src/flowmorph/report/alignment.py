"""Align the bins of users' histograms before their contents are combined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import hist
import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, prefix_errors


def is_histogram(value: Any) -> bool:
    """Return whether `value` is a histogram of hist or boost-histogram."""
    return hasattr(value, "storage_type") and hasattr(value, "axes")


def align_contents(nominal: Any, replicas: Iterable[Any]) -> tuple[Array, Array]:
    """Return the contents of `nominal` and of `replicas` in the same bin order.

    Category axes and pandas indexes are aligned by label. A label that is absent from a replica's growing axis was
    never filled, and has content 0. Arrays have no labels, and are matched by position.

    Args:
        nominal: A histogram, a pandas object, an array or a number.
        replicas: The same quantity from each replica.

    Returns:
        float64 arrays of shapes (*bins) and (n_replicas, *bins). The bins of a histogram include its flow bins.

    Raises:
        ConfigError: If there is no replica, or a replica has other bins than `nominal`.
    """
    nominal_contents = _get_contents(nominal)
    replica_contents = []
    for index, replica in enumerate(replicas):
        with prefix_errors(f"replicas[{index}] is not a histogram with the nominal one's bins"):
            contents = _align_replica(nominal, replica)
            if contents.shape != nominal_contents.shape:
                raise ConfigError(f"its shape is {contents.shape}, not {nominal_contents.shape}.")
        replica_contents.append(contents)
    if not replica_contents:
        raise ConfigError("an uncertainty needs at least one replica, and replicas is empty.")
    return nominal_contents, np.array(replica_contents)


def _get_contents(value: Any) -> Array:
    return np.asarray(value.values(flow=True) if is_histogram(value) else value, np.float64)


def _align_replica(nominal: Any, replica: Any) -> Array:
    if hasattr(nominal, "reindex_like") and hasattr(replica, "reindex_like"):
        if list(map(set, replica.axes)) != list(map(set, nominal.axes)):
            raise ConfigError(f"its labels are {replica.axes}, not {nominal.axes}.")
        return _get_contents(replica.reindex_like(nominal))
    contents = _get_contents(replica)
    if not is_histogram(replica):
        return contents
    if not is_histogram(nominal):
        raise ConfigError("it is a histogram, and nominal has no axes to compare it with.")
    # hist.Hist gives the axes of a boost-histogram their names.
    nominal_axes, replica_axes = hist.Hist(nominal).axes, hist.Hist(replica).axes
    if replica_axes.name != nominal_axes.name:
        raise ConfigError(f"its axes are named {replica_axes.name}, not {nominal_axes.name}.")
    for dimension, (expected, actual) in enumerate(zip(nominal_axes, replica_axes, strict=True)):
        if _is_category(expected) and _is_category(actual):
            contents = _align_categories(contents, dimension, expected, actual)
        elif not _have_equal_edges(expected, actual):
            raise ConfigError(f"its axis {dimension} is {actual!r}, not {expected!r}.")
    return contents


def _is_category(axis: Any) -> bool:
    return not axis.traits.ordered


def _have_equal_edges(first: Any, second: Any) -> bool:
    if _is_category(first) or _is_category(second) or first.size != second.size:
        return False
    if (first.traits.underflow, first.traits.overflow) != (second.traits.underflow, second.traits.overflow):
        return False
    # A Regular and a Variable axis with the same edges differ by rounding.
    scale = np.abs(first.edges[np.isfinite(first.edges)]).max(initial=0)
    tolerance = min(1e-9 * first.widths.min(), 1e-12 * scale)
    return bool(np.allclose(first.edges, second.edges, rtol=0, atol=tolerance))


def _align_categories(contents: Array, dimension: int, expected: Any, actual: Any) -> Array:
    """Reorder `contents` along `dimension` from the labels of `actual` to those of `expected`."""
    index_by_label = {label: index for index, label in enumerate(actual)}
    # On an axis that cannot grow, the entries of an absent label are lost or in the overflow bin.
    is_incomplete = actual.size < expected.size and not actual.traits.growth
    if index_by_label.keys() - set(expected) or is_incomplete or actual.traits.overflow > expected.traits.overflow:
        raise ConfigError(
            f"its axis {dimension} is {actual!r}, not {expected!r}. Declare the same categories in all histograms."
        )
    padding = [(0, 0)] * contents.ndim
    padding[dimension] = (0, 1)
    zero_index = actual.extent
    indices = [index_by_label.get(label, zero_index) for label in expected]
    if expected.traits.overflow:
        indices.append(actual.size)
    return np.take(np.pad(contents, padding), np.array(indices, np.intp), axis=dimension)
