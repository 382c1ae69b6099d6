"""Boxes: regions that are bounded along one or two conditions."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array


class Axis(NamedTuple):
    """The condition with the index `condition`, or its absolute value."""

    condition: int
    absolute: bool = False

    def get_values(self, conditions: Array) -> Array:
        """Return this axis' values from `conditions`, which has shape (n_conditions, n_rows)."""
        values: Array = conditions[self.condition]
        return np.abs(values) if self.absolute else values


class Interval(NamedTuple):
    """low < value <= high along `axis`. An open end is infinite."""

    axis: Axis
    low: float
    high: float

    @property
    def edge_count(self) -> int:
        """The number of finite ends."""
        return math.isfinite(self.low) + math.isfinite(self.high)


Box = tuple[Interval, ...]  # the intersection of these. The empty box contains every row.


def make_box(intervals: Iterable[Interval]) -> Box:
    """Return the box of those `intervals` that have a finite end."""
    return tuple(interval for interval in intervals if interval.edge_count)


def compute_box_mask(box: Box, conditions: Array) -> Array:
    """Return whether each row of `conditions`, shape (n_conditions, n_rows), is inside `box`."""
    mask = np.ones(conditions.shape[1], bool)
    for axis, low, high in box:
        values = axis.get_values(conditions)
        mask &= (values > low) & (values <= high)
    return mask


def find_split_indices(sorted_values: Array) -> Array:
    """Return the indices at which `sorted_values` can be split without separating ties, with 0 and their length."""
    changes = np.flatnonzero(sorted_values[1:] != sorted_values[:-1]) + 1
    return np.concatenate([[0], changes, [len(sorted_values)]])


def compute_threshold(sorted_values: Array, split_index: int) -> float:
    """Return a float32 threshold t with sorted_values[:split_index] <= t < sorted_values[split_index:]."""
    if split_index == 0:
        return -math.inf
    if split_index == len(sorted_values):
        return math.inf
    below, above = sorted_values[split_index - 1 : split_index + 1]
    midpoint = np.float32((float(below) + float(above)) / 2)
    return float(midpoint if midpoint < above else below)  # the midpoint of adjacent floats may round up
