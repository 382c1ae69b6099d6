"""Find rules: ranges of other columns that exclude a flag, code or point mass, such as -999 exactly where njets < 2."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import MIN_EVIDENCE_ROWS, find_shortest_decimal
from flowmorph.correction.model.coordinates import is_in_range
from flowmorph.correction.model.schema import Range, Rule
from flowmorph.runtime.threads import map_in_threads

MAX_RANGES = 8  # for one component
MIN_NEIGHBOURS, MAX_NEIGHBOURS = 10, 40  # the occurrences beside a range from which the rate at its edge is estimated
MIN_EDGE_RATE = 0.02  # a component whose rate falls smoothly to 0 has no rule


class _EmptyRange(NamedTuple):
    """A range in which a component never occurs."""

    interval: Range
    expected_count: float  # of occurrences in the range, at the rate just outside it


class RuleFinder:
    """The search for rules, which sorts each column only once.

    Args:
        columns: Arrays of shape (n_rows,), by name. The rows must be in random order, so that ties sort randomly.
    """

    def __init__(self, columns: Mapping[str, Array]) -> None:
        self._columns = columns
        sort_orders = map_in_threads(partial(np.argsort, kind="stable"), columns.values())
        self._sort_orders = dict(zip(columns, sort_orders, strict=True))

    def find_rules(self, components: Array, parent_names: list[str]) -> tuple[Rule, ...]:
        """Find the rules of one coordinate.

        Args:
            components: Each row's component: 0 for the continuum, and k + 1 for point mass k. Shape (n_rows,).
            parent_names: The columns that a rule may read.

        Returns:
            The rules that determine a component, in order of precedence, followed by those that only exclude one.
        """
        determining_rules: list[Rule] = []
        is_undetermined = np.ones(len(components), bool)
        while True:
            remaining_components = np.flatnonzero(np.bincount(components.compress(is_undetermined))).tolist()
            if len(remaining_components) < 2:
                return tuple(determining_rules)
            excluding_rules = []
            for component in remaining_components:
                has_component = components == component
                ranges, is_allowed = self._find_empty_ranges(has_component, is_undetermined, parent_names)
                if not ranges:
                    continue
                if np.any(is_allowed & ~has_component):
                    excluding_rules.append(Rule(component, ranges))
                else:  # this determines some rows, so the search restarts on the others
                    determining_rules.append(Rule(component, ranges, always=True))
                    is_undetermined &= ~is_allowed
                    break
            else:
                return *determining_rules, *excluding_rules

    def _find_empty_ranges(
        self, has_component: Array, row_mask: Array, parent_names: list[str]
    ) -> tuple[tuple[Range, ...], Array]:
        """Greedily remove the most significant empty ranges from `row_mask`, and return them and the remaining mask."""
        ranges: list[Range] = []
        while len(ranges) < MAX_RANGES:
            candidates = [self._find_empty_range(name, has_component, row_mask) for name in parent_names]
            best = max(filter(None, candidates), key=lambda candidate: candidate.expected_count, default=None)
            if best is None or best.expected_count < MIN_EVIDENCE_ROWS:
                break
            ranges.append(best.interval)
            row_mask = row_mask & ~is_in_range(best.interval, self._columns)
        return tuple(ranges), row_mask

    def _find_empty_range(self, name: str, has_component: Array, row_mask: Array) -> _EmptyRange | None:
        """Return the empty range of the column `name` with the highest expected count, among the rows in `row_mask`."""
        values, order = self._columns[name], self._sort_orders[name]
        if not row_mask.all():
            order = order.compress(row_mask.take(order))
        # The positions of the occurrences in the sorted column, between the end markers -1 and len(order).
        positions = np.flatnonzero(np.concatenate([[True], has_component.take(order), [True]])) - 1
        gap_lengths = np.diff(positions)
        long_gaps = np.flatnonzero(gap_lengths > MIN_EVIDENCE_ROWS)

        best_range = None
        best_count = 0.0
        for gap in long_gaps[np.argsort(-gap_lengths[long_gaps], kind="stable")[:MAX_RANGES]].tolist():
            rate_below = _estimate_rate(positions[max(gap - MAX_NEIGHBOURS, 1) : gap + 1])
            rate_above = _estimate_rate(positions[gap + 1 : -1][: MAX_NEIGHBOURS + 1])
            rate = max(rate_below, rate_above)
            if rate < MIN_EDGE_RATE or gap_lengths[gap] * rate <= best_count:
                continue
            start, stop = positions[gap], positions[gap + 1]
            inner_values = values[order[start + 1 : stop]]
            # A value that is tied with an adjacent occurrence cannot be in the range.
            if start >= 0:
                inner_values = inner_values[inner_values > values[order[start]]]
            if stop < len(order):
                inner_values = inner_values[inner_values < values[order[stop]]]
            if len(inner_values) * rate > best_count:
                best_count = len(inner_values) * rate
                low = _choose_threshold(values[order[start]], inner_values.min()) if start >= 0 else None
                high = _choose_threshold(inner_values.max(), values[order[stop]]) if stop < len(order) else None
                best_range = _EmptyRange(Range(name, low, high), best_count)
        return best_range


def _estimate_rate(positions: Array) -> float:
    """Return the occurrences per row between the first and the last of `positions`, or 0 if there are too few."""
    if len(positions) <= MIN_NEIGHBOURS:
        return 0.0
    return (len(positions) - 1) / float(positions[-1] - positions[0])


def _choose_threshold(low: np.float32, high: np.float32) -> float:
    """Return the threshold t with low <= t < high that has the fewest digits."""
    return find_shortest_decimal(float(low), float(np.nextafter(high, np.float32(-np.inf))))
