"""Find inequalities between a feature and other columns: iso03 <= iso04, charged <= 1 - neutral, hoe >= 0.9 / pt."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.constraints.columns import (
    MAX_VIOLATION_FRACTION,
    MIN_EVIDENCE_ROWS,
    SUBSAMPLE_ROWS,
    Column,
    find_lower_edge,
    find_shortest_decimal,
)
from flowmorph.correction.model.coordinates import evaluate_sum, evaluate_term
from flowmorph.correction.model.schema import Sum, Term

LOWER, UPPER = -1, 1  # the side of a limit: side × (feature - limit) <= 0
MAX_OUTLIER_FRACTION = 0.005  # of the rows. They stay uncorrected, so this bounds the cost of a spurious inequality.
MIN_EQUAL_FRACTION = 0.01
KNOT_RATIO = 1.02  # of consecutive knots in the table of c / column, which then has a relative error of 1e-4
MAX_RECIPROCAL_KNOTS = 1000


@dataclass(frozen=True)
class Limit:
    """A lower or upper limit of a feature.

    Attributes:
        expression: The limit as a function of other columns.
        values: Its value in each row, of shape (n_rows,).
        has_rounding_violations: Whether some rows exceed it by no more than their rounding error.
    """

    expression: Sum
    values: Array
    has_rounding_violations: bool


def find_limits(feature: Column, columns: Mapping[str, Column], side: int) -> list[Limit]:
    """Find the limits that other columns set on one side of a feature.

    Args:
        feature: The feature.
        columns: The columns that a limit may read, by name.
        side: LOWER or UPPER.

    Returns:
        The limits that are sums of columns, each as tight as possible and none implied by another. If there are none,
        at most one limit of the form c × column or c / column.
    """
    initial_expressions = [Sum((Term(name),)) for name in columns]
    if side == UPPER:  # a constant total, from which other columns are subtracted
        upper_bounds = {feature.natural_bounds[1], feature.bounds[1]}
        initial_expressions += [Sum(constant=bound) for bound in upper_bounds if bound]

    limits: list[Limit] = []
    for expression in initial_expressions:
        limit = _find_tightest_limit(feature, expression, columns, side)
        if limit and not any(_implies_limit(other, limit, feature, side) for other in limits):
            limits = [other for other in limits if not _implies_limit(limit, other, feature, side)]
            limits.append(limit)
    if limits:
        return limits

    for term in _propose_threshold_terms(feature, columns, side):
        if limit := check_inequality(feature, Sum((term,)), columns, side):
            return [limit]
    return []


def check_inequality(feature: Column, expression: Sum, columns: Mapping[str, Column], side: int) -> Limit | None:
    """Test whether an expression limits a feature.

    The inequality must hold to within rounding, except in rows that `_are_violations_outliers` accepts. It must also
    pass a permutation test: with the last term permuted, at least 0.5% of the rows violate it, and MIN_EVIDENCE_ROWS
    times as many as without the permutation.

    Args:
        feature: The feature.
        expression: The candidate limit, with at least one term.
        columns: The columns that it reads, by name.
        side: LOWER or UPPER.

    Returns:
        The limit, or None if the inequality is rejected.
    """
    parents = [columns[term.column] for term in expression.terms]
    if not all(column.is_quantitative for column in (feature, *parents)):
        return None

    # Small subsamples reject most candidates cheaply. After the loop, the variables describe all rows.
    for rows in (slice(SUBSAMPLE_ROWS // 10), slice(2 * SUBSAMPLE_ROWS), slice(None)):
        parent_values = {parent.name: parent.values[rows] for parent in parents}
        limit_values = evaluate_sum(replace(expression, codes=()), parent_values)
        excess = side * (feature.values[rows].astype(np.float64) - limit_values)
        exceeding_rows = np.flatnonzero(feature.is_regular[rows] & (excess > 0))
        tolerance = feature.compute_rounding_errors(exceeding_rows)
        for term, parent in zip(expression.terms, parents, strict=True):
            tolerance = tolerance + _compute_term_errors(term, parent, exceeding_rows)
        is_violated = np.zeros(len(excess), bool)
        is_violated[exceeding_rows] = excess[exceeding_rows] > tolerance
        is_regular = np.logical_and.reduce([column.is_regular[rows] for column in (feature, *parents)])
        violation_count = int(np.count_nonzero(is_violated & is_regular))
        if violation_count > MAX_OUTLIER_FRACTION * len(excess) + MIN_EVIDENCE_ROWS:  # with a margin for subsamples
            return None

        last_term = evaluate_term(expression.terms[-1], parent_values).compress(is_regular).astype(np.float64)
        permuted_excess = excess.compress(is_regular) + side * (last_term - np.roll(last_term, 1))
        permuted_violation_count = np.count_nonzero(permuted_excess > 0)
        required_count = len(last_term) / 200
        # By the Chernoff bound, a subsample falls this far short with a probability below exp(-MIN_EVIDENCE_ROWS).
        if permuted_violation_count < required_count - np.sqrt(2 * MIN_EVIDENCE_ROWS * required_count):
            return None
    if permuted_violation_count < max(MIN_EVIDENCE_ROWS * (1 + violation_count), required_count):
        return None
    if not _are_violations_outliers(excess.compress(is_regular), excess[is_violated & is_regular], len(excess)):
        return None

    expression = _exempt_sentinels(feature, expression, parents, is_violated, side)
    has_rounding_violations = bool((is_regular & (excess > 0) & ~is_violated).any())
    return Limit(expression, evaluate_sum(expression, parent_values), has_rounding_violations)


def find_equal_column(feature: Column, columns: Sequence[Column]) -> Column | None:
    """Return the column that most often equals the feature, if it does in over MIN_EQUAL_FRACTION of the rows."""
    fractions = [_compute_equal_fraction(feature, column) for column in columns]
    if max(fractions, default=0) > MIN_EQUAL_FRACTION:
        return columns[int(np.argmax(fractions))]
    return None


def _are_violations_outliers(excess: Array, violations: Array, row_count: int) -> bool:
    """Return whether the violations of an inequality are negligible, or are rare outliers beyond an edge.

    The tail of a smooth distribution has about as many rows just inside a limit as just outside it. At an edge, the
    interval inside has at least MIN_EVIDENCE_ROWS times as many. Its width is the median violation.

    Args:
        excess: side × (feature - limit) for each regular row, of shape (n_regular_rows,).
        violations: The values of `excess` that are larger than the rounding error.
        row_count: The number of all rows.
    """
    if len(violations) <= MAX_VIOLATION_FRACTION * row_count:
        return True
    if len(violations) > MAX_OUTLIER_FRACTION * row_count:
        return False
    inside_count = np.count_nonzero((excess <= 0) & (excess >= -np.median(violations)))
    return bool(inside_count >= MIN_EVIDENCE_ROWS * len(violations))


def _compute_equal_fraction(first: Column, second: Column) -> float:
    """Return the fraction of regular rows with equal values, or 0 unless it is 20 times that of permuted rows."""
    is_regular = first.is_regular & second.is_regular
    equal_count = int(np.count_nonzero(is_regular & (first.values == second.values)))
    if equal_count <= MIN_EVIDENCE_ROWS:
        return 0.0
    first_values = first.values.compress(is_regular)
    coincidence_count = np.count_nonzero(first_values == np.roll(second.values.compress(is_regular), 1))
    if equal_count <= MIN_EVIDENCE_ROWS + 20 * coincidence_count:
        return 0.0
    return equal_count / len(first_values)


def _find_tightest_limit(feature: Column, expression: Sum, columns: Mapping[str, Column], side: int) -> Limit | None:
    """Tighten `expression` by each non-negative column with which the inequality still holds."""
    limit = None
    if expression.terms:
        limit = check_inequality(feature, expression, columns, side)
        if limit is None:
            return None
    for name, column in columns.items():
        current = limit.expression if limit else expression
        if column.continuum[0] >= 0 and all(term.column != name for term in current.terms):
            tighter = replace(current, terms=(*current.terms, Term(name, -side)))
            limit = check_inequality(feature, tighter, columns, side) or limit
    return limit


def _propose_threshold_terms(feature: Column, columns: Mapping[str, Column], side: int) -> Iterator[Term]:
    """Yield c × column where feature / column has a sharp edge at c, and c / column where feature × column has one.

    A threshold on an energy leaves such an edge in a relative isolation, and a cut on that leaves one in the energy.
    """
    if feature.is_integer or feature.continuum[0] <= 0:
        return
    regular_rows = np.flatnonzero(feature.is_regular)

    def compute_ratios(column: Column, power: int, rows: Array) -> Array:
        """Return feature / column^power, with the sign that makes the edge a lower one."""
        ratios: Array = -side * feature.values[rows] / column.values[rows].astype(np.float64) ** power
        return ratios

    for column, power in product(columns.values(), (1, -1)):
        if column.special_values or column.is_integer or column.continuum[0] <= 0:
            continue
        # In a subsample, the rows are too sparse for rounding to blur the edge.
        sorted_ratios = np.sort(compute_ratios(column, power, regular_rows[:SUBSAMPLE_ROWS]))
        if find_lower_edge(sorted_ratios, None) is None:
            continue
        minimum = float(compute_ratios(column, power, regular_rows).min())
        margin = (sorted_ratios[MIN_EVIDENCE_ROWS] - sorted_ratios[0]) / 3
        factor = -side * find_shortest_decimal(minimum - margin, minimum)
        if power == 1:
            yield Term(column.name, factor)
        elif term := _tabulate_reciprocal(column, factor, side):
            yield term


def _tabulate_reciprocal(column: Column, factor: float, side: int) -> Term | None:
    """Return factor / column as a table that extends a decade beyond each end, or None if it would be too long."""
    knot_count = np.log(100 * column.continuum[-1] / np.float64(column.continuum[0])) / np.log(KNOT_RATIO)
    if knot_count >= MAX_RECIPROCAL_KNOTS:
        return None
    x = (column.continuum[0] / 10 * KNOT_RATIO ** np.arange(knot_count)).astype(np.float32)
    if side == LOWER:  # the chords lie above the convex curve, and would exclude valid rows
        factor *= 1 - (KNOT_RATIO - 1) ** 2 / 4
    return Term(column.name, x=tuple(x.tolist()), y=tuple((factor / x).tolist()))


def _exempt_sentinels(
    feature: Column, expression: Sum, parents: Sequence[Column], is_violated: Array, side: int
) -> Sum:
    """Make the limit fall back to the feature's bound at the parents' sentinels.

    A sentinel is a special value at which the inequality fails, or a negative one far below the feature's range.
    """
    low, high = float(feature.continuum[0]), float(feature.continuum[-1])
    sentinels = []
    for parent in parents:
        for value in parent.special_values:
            has_value = feature.is_regular & (parent.values == np.float32(value))
            if not has_value.any():
                continue
            if is_violated[has_value].mean() > MAX_OUTLIER_FRACTION or value < min(0, 2 * low - high):
                sentinels.append((parent.name, value))
    if not sentinels:
        return replace(expression, codes=(), otherwise=0.0)
    bound, extreme = (feature.bounds[1], high) if side == UPPER else (feature.bounds[0], low)
    return replace(expression, codes=tuple(sentinels), otherwise=extreme if bound is None else bound)


def _compute_term_errors(term: Term, column: Column, rows: Array) -> Array:
    """Propagate the rounding errors of `column` to its `term`."""
    values = column.values[rows]
    slope = evaluate_term(term, {term.column: values}) / values if term.x else term.factor
    errors: Array = column.compute_rounding_errors(rows) * abs(slope)
    return errors


def _implies_limit(first: Limit, second: Limit, feature: Column, side: int) -> bool:
    """Return whether `first` is at least as tight as `second` in nearly all rows."""
    is_looser = side * (first.values - second.values).compress(feature.is_regular) > 0
    return bool(is_looser.mean() <= MAX_VIOLATION_FRACTION)
