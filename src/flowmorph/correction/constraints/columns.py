"""One column of the pooled training samples, with its univariate properties: sentinels, rounding and bounds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.schema import Interval
from flowmorph.correction.model.support import MIN_ROW_COUNT
from flowmorph.modelfile.limits import MAX_POINT_MASSES
from flowmorph.stats.boxes import find_split_indices

MIN_EVIDENCE_ROWS = 30  # a constraint is accepted only if this many violations are expected without it
MAX_VIOLATION_FRACTION = 1e-4  # of the rows: this many may violate any inequality or linear constraint
SUBSAMPLE_ROWS = 20_000  # for estimates, which need not use every row


class Rounding(NamedTuple):
    """The precision of a column: storing a value x changed it by at most `relative` × |x| + `absolute`."""

    relative: float
    absolute: float


@dataclass(frozen=True, eq=False)
class Column:
    """A feature or a condition, with the rows of both samples in random order.

    Attributes:
        name: The column's name.
        values: float32, of shape (n_rows,).
        is_data: Whether each row is from data, of shape (n_rows,).
        point_masses: The values that have a nonzero probability, in ascending order.
        is_integer: Whether all values are integers.
    """

    name: str
    values: Array
    is_data: Array
    point_masses: tuple[float, ...]
    is_integer: bool

    @cached_property
    def special_values(self) -> tuple[float, ...]:
        """The point masses that are not part of the continuum.

        An integer column's point mass is special only if it has no adjacent value, or is the only negative value.
        """
        if not self.is_integer:
            return self.point_masses
        distinct_values = np.unique(self.values)
        special_values = {
            value for value in self.point_masses if not np.isin([value - 1, value + 1], distinct_values).any()
        }
        negative_values = distinct_values[distinct_values < 0].tolist()
        if len(negative_values) == 1 and negative_values[0] in self.point_masses:
            special_values.add(negative_values[0])
        return tuple(sorted(special_values))

    @cached_property
    def is_regular(self) -> Array:
        """The mask of the rows that have none of the `special_values`."""
        return ~np.isin(self.values, np.array(self.special_values, np.float32))

    @cached_property
    def continuum(self) -> Array:
        """The sorted regular values without isolated outliers, or the point masses if no value is regular."""
        values = np.sort(self.values.compress(self.is_regular))
        if not len(values):
            return np.array(self.point_masses, np.float32)
        return values[_count_low_outliers(values) : len(values) - _count_low_outliers(-values[::-1])]

    @cached_property
    def is_quantitative(self) -> bool:
        """False for a flag or a set of categorical codes, which can have rules but no inequalities."""
        differences = np.diff(self.continuum)
        step_count = np.count_nonzero(differences)
        is_categorical = self.is_integer and step_count < len(self.point_masses) and differences.max(initial=0) > 1
        return bool(self.is_regular.any() and step_count > 1 and not is_categorical)

    @cached_property
    def rounding(self) -> Rounding:
        """The coarser of the two samples' precisions, inferred from the used mantissa bits and decimals."""
        relative, absolute = 2.0**-22, 0.0
        if self.is_integer:
            return Rounding(relative, absolute)
        for sample_mask in (self.is_data, ~self.is_data):
            values = np.unique(self.values[np.flatnonzero(sample_mask & self.is_regular)[:SUBSAMPLE_ROWS]])
            if len(values) >= MIN_EVIDENCE_ROWS:
                used_bits = int(np.bitwise_or.reduce(values.view(np.uint32)) | 1 << 23)
                lowest_bit = used_bits & -used_bits
                relative = max(relative, lowest_bit * 2.0**-23)
                absolute = max(absolute, _find_decimal_step(values))
        return Rounding(relative, absolute)

    def compute_rounding_errors(self, rows: Array | slice) -> Array:
        """Return the largest possible rounding error of each of the `rows`, in float64."""
        errors: Array = self.rounding.relative * np.abs(self.values[rows].astype(np.float64)) + self.rounding.absolute
        return errors

    @cached_property
    def natural_bounds(self) -> Interval:
        """Those of 0, ±1 and ±π that bound the continuum."""
        low, high = float(self.continuum[0]), float(self.continuum[-1])
        max_abs_value = max(-low, high)
        pi = float(np.float32(np.pi))
        abs_bound = None
        if max_abs_value <= 1:
            abs_bound = 1.0
        elif 0.9 * pi < max_abs_value <= pi and not self.is_integer:
            abs_bound = pi

        if low >= 0:
            return 0.0, abs_bound
        return _negate_bound(abs_bound), 0.0 if high <= 0 else abs_bound

    @cached_property
    def bounds(self) -> Interval:
        """The sharp edges of the continuum, or its natural bound on a side that has none."""
        return find_edges(self.continuum, self.natural_bounds)


def find_edges(sorted_values: Array, defaults: Interval) -> Interval:
    """Apply `find_lower_edge` to both ends of `sorted_values`, with a default for each."""
    lower_edge = find_lower_edge(sorted_values, defaults[0])
    mirrored_upper_edge = find_lower_edge(-sorted_values[::-1], _negate_bound(defaults[1]))
    return lower_edge, _negate_bound(mirrored_upper_edge)


def find_lower_edge(sorted_values: Array, default: float | None) -> float | None:
    """Find the sharp lower edge of a distribution, at which the density drops to 0 without a tail.

    At such an edge, the lowest n rows span 1/4 of the range of the next 4n rows. In a tail they span more than those.

    Args:
        sorted_values: Shape (n_rows,), in ascending order.
        default: The result if there is no sharp edge, or if the edge is compatible with this value.

    Returns:
        The edge, rounded to as few digits as the rows allow, or `default`.
    """
    if len(sorted_values) < 10 * MIN_EVIDENCE_ROWS or sorted_values[0] == sorted_values[-1]:
        return default
    minimum, near, far = (float(sorted_values[index]) for index in (0, MIN_EVIDENCE_ROWS, 5 * MIN_EVIDENCE_ROWS))
    if near - minimum > (far - near) / 2:
        return default
    lowest_edge = minimum - (near - minimum) / 3  # with the edge here, 10 rows would be expected below the minimum
    if default is not None and default >= lowest_edge:
        return default
    return find_shortest_decimal(lowest_edge, minimum)


def find_shortest_decimal(low: float, high: float) -> float:
    """Return the float32 in [low, high] with the fewest significant digits, since thresholds are round numbers."""
    if low <= 0 <= high:
        return 0.0
    for digit_count in range(9):
        candidate = float(np.float32(f"{(low + high) / 2:.{digit_count}e}"))
        if low <= candidate <= high:
            return candidate
    return float(np.float32(high))


def _negate_bound(bound: float | None) -> float | None:
    """Return -bound. None stays None, and 0.0 does not become -0.0."""
    return -bound if bound else bound


def _find_decimal_step(values: Array) -> float:
    """Return 10^-d for the smallest d from 1 to 6 such that all values have d decimals, and otherwise 0."""
    for decimal_count in range(1, 7):
        if (values.astype(np.float64).round(decimal_count).astype(np.float32) == values).all():
            return 10.0**-decimal_count
    return 0.0


def _count_low_outliers(sorted_values: Array) -> int:
    """Count the lowest rows, fewer than MIN_ROW_COUNT, that lie below a gap twice as wide as the next distinct values.

    A sentinel that occurs once is no point mass, and would otherwise hide the feature's bound and inflate its width.
    """
    first_indices = find_split_indices(sorted_values)[:-1][: MIN_EVIDENCE_ROWS + MIN_ROW_COUNT]
    distinct_values = sorted_values[first_indices].astype(np.float64)
    for index in range(min(MIN_ROW_COUNT - 1, len(distinct_values) - MAX_POINT_MASSES), 0, -1):
        row_count = int(first_indices[index])
        gap = distinct_values[index] - distinct_values[index - 1]
        if row_count < MIN_ROW_COUNT and gap > 2 * (distinct_values[-1] - distinct_values[index]):
            return row_count
    return 0
