"""Infer the constraints that hold in data, and count the simulated objects that violate them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import betainc, ndtri

from flowmorph.aliases import Array
from flowmorph.correction.constraints.inference import FeatureOverrides, infer_features
from flowmorph.correction.model import coordinates, formatting
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.schema import Coordinate, Feature, Sum
from flowmorph.correction.samples.rows import Rows
from flowmorph.correction.validation.findings import Finding
from flowmorph.correction.validation.formatting import format_percentage
from flowmorph.correction.validation.observables import Columns, add_mode_columns
from flowmorph.correction.validation.samples import Samples
from flowmorph.report.histograms import BEFORE, DATA
from flowmorph.stats.significance import Significance

INFERENCE_ROWS = 20_000  # of data
# The reference rows of an exact constraint count this many times. One violation then passes, and two fail.
EXACT_REFERENCE_FACTOR = 100
_FLOAT32_TOLERANCE = 2.0**-21, 0.0  # relative and absolute
_EXACT_BOUNDS = 0.0, 1.0, float(np.float32(np.pi))  # as absolute values
_UNDERFLOW_SIGMA = 38.5  # beyond this, a p-value underflows float64


@dataclass(frozen=True)
class Constraint:
    """An inequality, equality, rule or bound that holds in data.

    Attributes:
        feature: The name of the constrained feature.
        text: The constraint as a formula or a sentence.
        other_columns: The other inputs that it involves.
        find_violations: Maps columns to the mask of the rows that violate it.
        is_exact: Whether it has no threshold that was estimated from the rows.
    """

    feature: str
    text: str
    other_columns: tuple[str, ...]
    find_violations: Callable[[Columns], Array]
    is_exact: bool


@np.errstate(all="ignore")
def infer_data_header(samples: Samples) -> Header:
    """Return the model's header with features and coordinates that are inferred from the data of `samples` alone."""
    header = samples.header
    inputs = samples.truncate(INFERENCE_ROWS).stack_inputs(DATA)
    feature_count, row_count = len(header.features), inputs.shape[1]
    rows = Rows(inputs[:feature_count], inputs[feature_count:], inputs[:0], np.ones(row_count), np.arange(row_count))
    halves = [rows.take(indices) for indices in np.array_split(np.arange(row_count), 2)]
    feature_by_name, data_coordinates = infer_features(
        header.feature_names, header.condition_names, halves, FeatureOverrides()
    )
    features = tuple(feature_by_name[name] for name in header.feature_names)
    return replace(header, features=features, coordinates=tuple(data_coordinates), regions=(), replicas=())


def list_constraints(header: Header, samples: Samples) -> list[Constraint]:
    """List the constraints of `header` separately.

    Args:
        header: The result of `infer_data_header`.
        samples: The samples, whose rounding determines the tolerance of an inequality.

    Returns:
        For each coordinate, its rules together, and then each inequality, equality and bound of its feature.
    """
    constraints = []
    for coordinate in header.coordinates:
        feature = header.get_feature(coordinate.feature)
        if coordinate.rules:
            constraints.append(_build_rule_constraint(header, feature, coordinate))
        if coordinate.kind == "mode":
            continue
        limits = [(">=", limit) for limit in feature.at_least] + [("<=", limit) for limit in feature.at_most]
        if feature.equals:
            limits.append(("=", feature.equals))
        for operator, limit in limits:
            if limit.terms:
                constraints.append(_build_sum_constraint(header, samples, coordinate, operator, limit))
        for sign, bound in zip((-1, 1), feature.bounds, strict=True):
            if bound is not None:
                constraints.append(_build_bound_constraint(header, feature, sign, bound))
    return constraints


def _build_constraint(
    header: Header, name: str, text: str, columns: set[str], test: Callable[[Columns], Array], *, is_exact: bool
) -> Constraint:
    @np.errstate(all="ignore")
    def find_violations(values: Columns) -> Array:
        return np.broadcast_to(test(add_mode_columns(header, values)), len(values[name]))

    return Constraint(name, f"{name} {text}", tuple(sorted(columns & set(header.inputs))), find_violations, is_exact)


def _build_rule_constraint(header: Header, feature: Feature, coordinate: Coordinate) -> Constraint:
    isolated = [other if other is coordinate else replace(other, rules=()) for other in header.coordinates]
    sentences = formatting.format_constraints(replace(header, coordinates=tuple(isolated)), feature)
    text = ", and ".join(sentence for sentence in sentences if " where " in sentence)
    columns = {interval.column for rule in coordinate.rules for interval in rule.never}
    test = partial(_find_rule_violations, feature, coordinate)
    return _build_constraint(header, feature.name, text, columns, test, is_exact=False)


def _build_sum_constraint(
    header: Header, samples: Samples, coordinate: Coordinate, operator: str, limit: Sum
) -> Constraint:
    """Build `feature operator limit`. An inequality has float32's tolerance, unless a sample's rounding needs more."""
    feature = replace(
        header.get_feature(coordinate.feature),
        at_least=(limit,) if operator == ">=" else (),
        at_most=(limit,) if operator == "<=" else (),
    )
    coordinate = replace(coordinate, rules=(), kind="fixed" if operator == "=" else "above")
    text = f"{operator} {formatting.format_sum(limit)}"
    columns = {term.column for term in limit.terms}

    def build_variant(variant: Feature) -> Constraint:
        test = partial(_find_limit_violations, variant, coordinate)
        return _build_constraint(header, feature.name, text, columns, test, is_exact=True)

    loose = build_variant(feature)
    if operator == "=":
        return loose
    tight = build_variant(replace(feature, tolerance=_FLOAT32_TOLERANCE))
    for sample in (samples.data, samples.mc):
        if (tight.find_violations(sample) & ~loose.find_violations(sample)).any():
            return loose
    return tight


def _build_bound_constraint(header: Header, feature: Feature, sign: int, bound: float) -> Constraint:
    """Build an upper bound for `sign` = 1, or a lower one for −1. Point masses beyond it are sentinel values."""
    text = f"{'<=' if sign > 0 else '>='} {bound:.6g}"
    sentinels = [f"{point_mass:.6g}" for point_mass in feature.masses if sign * (point_mass - bound) > 0]
    if sentinels:
        text += f", or is {' or '.join(sentinels)}"
    test = partial(_find_bound_violations, feature, sign, bound)
    return _build_constraint(header, feature.name, text, set(), test, is_exact=abs(bound) in _EXACT_BOUNDS)


def _find_limit_violations(feature: Feature, coordinate: Coordinate, columns: Columns) -> Array:
    mask: Array = coordinates.violates_constraints(feature, coordinate, columns[feature.name], columns)
    return mask


def _find_rule_violations(feature: Feature, coordinate: Coordinate, columns: Columns) -> Array:
    values = coordinates.to_coordinate(feature, coordinate, columns)
    unlimited = replace(feature, at_least=(), at_most=())
    mask: Array = coordinates.violates_constraints(unlimited, replace(coordinate, kind="value"), values, columns)
    return mask


def _find_bound_violations(feature: Feature, sign: int, bound: float, columns: Columns) -> Array:
    values = columns[feature.name]
    mask: Array = (sign * (values - np.float32(bound)) > 0) & ~np.isin(values, np.array(feature.masses, np.float32))
    return mask


def run_constraint_tests(samples: Samples, stage: str, constraints: list[Constraint]) -> Iterator[Finding]:
    """Test whether simulation violates each constraint more often than a reference sample does.

    If b of n simulated rows and d of m reference rows violate it, p = P(Binomial(b + d, n / (n + m)) >= b).

    The reference is data, together with the uncorrected simulation if that satisfies the constraint too. Otherwise the
    constraint may be a random gap in these data, and the trials factor is the number of data rows.

    A sample's size is limited to its size in training, which limits how well a model can know a threshold. The
    exception is an exact constraint that neither sample violates, which is assumed to hold for any number of rows.

    Args:
        samples: The rows to test.
        stage: Simulation's stage, BEFORE or AFTER.
        constraints: The result of `list_constraints`.

    Yields:
        One finding for each constraint.
    """
    for constraint in constraints:
        fraction = _compute_violating_fraction(constraint, samples, stage)
        uncorrected_fraction = _compute_violating_fraction(constraint, samples, BEFORE)
        data_fraction = _compute_violating_fraction(constraint, samples, DATA)
        holds_exactly = constraint.is_exact and uncorrected_fraction == data_fraction == 0
        sizes = samples.effective_sizes
        if not holds_exactly:
            sizes = np.minimum(sizes, samples.training_sizes)
        mc_size, data_size = sizes

        reference_violations = data_fraction * data_size
        reference_size = trials_factor = data_size
        if stage != BEFORE and uncorrected_fraction <= fraction / 10:
            reference_violations += uncorrected_fraction * mc_size
            reference_size += mc_size
            if holds_exactly:
                reference_size *= EXACT_REFERENCE_FACTOR
            trials_factor = 1
        sigma = _compute_binomial_sigma(fraction * mc_size, reference_violations, mc_size / (mc_size + reference_size))
        text = f"{format_percentage(fraction)} of objects violate a constraint that holds in data: {constraint.text}"
        significance = Significance(sigma, float(trials_factor * len(constraints)))
        yield Finding("relation", constraint.feature, text, significance, constraint=constraint)


def _compute_violating_fraction(constraint: Constraint, samples: Samples, stage: str) -> float:
    return float(
        np.average(constraint.find_violations(samples.get_columns(stage)), weights=np.abs(samples.get_weights(stage)))
    )


def _compute_binomial_sigma(count: float, reference_count: float, probability: float) -> float:
    """Return the significance, at least 0, of P(Binomial(count + reference_count, probability) >= count)."""
    if not count:
        return 0.0
    p_value = betainc(count, reference_count + 1, probability)
    if not p_value:
        return max(_UNDERFLOW_SIGMA, float(np.sqrt(count)))  # the count still orders such findings
    return -float(ndtri(min(p_value, 0.5)))
