"""One coordinate's marginal distribution in each sample: the quantile table, and the components' probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from flowmorph.aliases import DATA, MC, Array
from flowmorph.correction.marginals.codes import build_code_table, is_code_set
from flowmorph.correction.marginals.rounding import Grid
from flowmorph.correction.marginals.tables import (
    WEAK_AD_THRESHOLD,
    EmpiricalDistribution,
    build_quantile_table,
    distributions_differ,
)
from flowmorph.correction.marginals.transport import fit_paired_tables
from flowmorph.correction.model.coordinates import get_component_index
from flowmorph.correction.model.header import ABSENT_COMPONENT_PROBABILITY, Table
from flowmorph.correction.model.schema import Coordinate, Interval
from flowmorph.correction.samples.rows import compute_effective_size, fractions_differ

MIN_TABLE_ROWS = 10  # if a sample's continuum has fewer effective rows, both samples use one table


@dataclass(frozen=True)
class Marginal:
    """The marginal distributions of one coordinate.

    Attributes:
        coordinate: The coordinate, with its final `edges`, `stretch` and `tail_slopes`.
        tables: The quantile tables of simulation and data.
        probabilities: Of the continuum and then of each point mass, of shape (2 samples, n_components).
        is_deterministic: Whether there is no continuum, and the rules determine each row's point mass.
        is_weakly_significant: Whether the continua differ at the 5% level.
        differs: Whether the samples count as different.
    """

    coordinate: Coordinate
    tables: tuple[Table, Table]
    probabilities: Array
    is_deterministic: bool
    is_weakly_significant: bool
    differs: bool


class _ContinuumFit(NamedTuple):
    tables: tuple[Table, Table]
    width_ratio: float  # data over simulation
    is_weakly_significant: bool
    differs: bool


def fit_marginal(
    coordinate: Coordinate,
    values: Sequence[Array],
    weights: Sequence[Array],
    undetermined_masks: Sequence[Array],
    *,
    differs: bool,
) -> Marginal:
    """Estimate a coordinate's marginal distributions, and test whether they differ between the samples.

    Args:
        coordinate: The coordinate, with its point masses and rules.
        values: Its values in simulation and in data, each of shape (n_rows,).
        weights: The weights of those rows.
        undetermined_masks: The rows whose component no rule determines. Only they enter the probabilities.
        differs: Whether to treat the samples as different even if these tests find no significant difference.

    Returns:
        The marginal distributions.
    """
    components = [get_component_index(sample_values, coordinate.masses) for sample_values in values]
    continuum_fit = _fit_continuum(
        [values[sample].compress(components[sample] == 0) for sample in (MC, DATA)],
        [weights[sample].compress(components[sample] == 0) for sample in (MC, DATA)],
        coordinate.masses,
        differs=differs,
    )

    component_count = 1 + len(coordinate.masses)
    probabilities = np.empty((2, component_count))
    effective_sizes = np.empty(2)
    for sample, mask in enumerate(undetermined_masks):
        probabilities[sample] = _estimate_probabilities(components[sample], weights[sample], mask, component_count)
        effective_sizes[sample] = compute_effective_size(weights[sample].compress(mask))
    probabilities_differ = (
        component_count > 1 and effective_sizes.min() > 0 and fractions_differ(probabilities, effective_sizes)
    )

    return Marginal(
        coordinate=replace(
            coordinate,
            edges=_drop_distant_edges(coordinate.edges, continuum_fit.tables),
            stretch=continuum_fit.width_ratio,
            tail_slopes=continuum_fit.tables[DATA].compute_tail_slopes(),
        ),
        tables=continuum_fit.tables,
        probabilities=probabilities,
        is_deterministic=all(
            components[sample].all() and not undetermined_masks[sample].any() for sample in (MC, DATA)
        ),
        is_weakly_significant=continuum_fit.is_weakly_significant,
        differs=bool(differs or continuum_fit.differs or probabilities_differ),
    )


def _fit_continuum(
    values: Sequence[Array], weights: Sequence[Array], point_masses: Sequence[float], *, differs: bool
) -> _ContinuumFit:
    """Build the quantile tables from each sample's rows in the continuum."""
    pooled_values, pooled_weights = np.concatenate(values), np.concatenate(weights)
    has_codes = is_code_set(pooled_values, point_masses)
    if compute_effective_size(pooled_weights) < MIN_TABLE_ROWS:  # nearly all rows are point masses: any table suffices
        if not len(pooled_values):
            pooled_values = np.array(point_masses, np.float32)
        pooled_weights = np.ones(len(pooled_values))
    grid = None if has_codes else Grid.from_sample(pooled_values)
    if grid:
        pooled_values = grid.dequantize_values(pooled_values)
        values = np.split(pooled_values, [len(values[MC])])

    is_weakly_significant = continua_differ = False
    if all(compute_effective_size(sample_weights) >= MIN_TABLE_ROWS for sample_weights in weights):
        mc, data = (EmpiricalDistribution(values[sample], weights[sample]) for sample in (MC, DATA))
        is_weakly_significant = distributions_differ(mc, data, WEAK_AD_THRESHOLD)
        continua_differ = differs or distributions_differ(mc, data)

    width_ratio = 1.0
    if continua_differ:
        tables = (build_code_table(mc), build_code_table(data)) if has_codes else fit_paired_tables(mc, data)
        mc_width, data_width = _compute_width(mc), _compute_width(data)
        if mc_width > 0 and data_width > 0:
            width_ratio = data_width / mc_width
    else:  # one table for both, so that statistical fluctuations change no value
        pooled = EmpiricalDistribution(pooled_values, pooled_weights)
        table = build_code_table(pooled) if has_codes else build_quantile_table(pooled)
        tables = table, table
    if grid:
        tables = grid.insert_ties(tables[MC]), grid.insert_ties(tables[DATA])
    return _ContinuumFit(tables, width_ratio, is_weakly_significant, continua_differ)


def _compute_width(sample: EmpiricalDistribution) -> float:
    """Return the distance between the quantiles at the normal scores -2 and 2."""
    return float(np.ptp(sample.values[sample.find_quantile_indices(ndtr([-2, 2]))].astype(np.float64)))


def _estimate_probabilities(components: Array, weights: Array, row_mask: Array, component_count: int) -> Array:
    """Return the weighted fraction of each component. One that occurs counts as at least half a row."""
    totals = np.bincount(components, np.where(row_mask, weights, 0), component_count).clip(0.5)
    totals[np.bincount(components, minlength=component_count) == 0] = 0
    probabilities: Array = (totals / totals.sum()).clip(ABSENT_COMPONENT_PROBABILITY)
    return probabilities


def _drop_distant_edges(edges: Interval, tables: Sequence[Table]) -> Interval:
    """Drop an edge that is further from the tables than their range. The feature's bounds still enforce it."""
    low = float(min(table.x[0] for table in tables))
    high = float(max(table.x[-1] for table in tables))

    def filter_edge(edge: float | None) -> float | None:
        return edge if edge is not None and 2 * low - high <= edge <= 2 * high - low else None

    return filter_edge(edges[0]), filter_edge(edges[1])
