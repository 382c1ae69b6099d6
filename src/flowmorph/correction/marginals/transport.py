"""Estimate both samples' quantile tables jointly, as one table and a monotone transport map.

If the tables are estimated independently, the statistical fluctuations of both propagate to every corrected value. The
map x_data = T(x_mc) is usually much smoother than either distribution. So the larger sample provides one table, and the
other is its image under T. The table's fluctuations then cancel, and only those of the few knots of T remain.
"""

from __future__ import annotations

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr

from flowmorph.aliases import Array
from flowmorph.correction.marginals.tables import EmpiricalDistribution, build_quantile_table
from flowmorph.correction.model.header import Table

KS_THRESHOLD = 1.36  # T gets a further knot at this Kolmogorov-Smirnov statistic (p = 5%)


def fit_paired_tables(mc: EmpiricalDistribution, data: EmpiricalDistribution) -> tuple[Table, Table]:
    """Return the quantile tables of simulation and data. They are independent if either has a tie."""
    if mc.effective_size >= data.effective_size:
        return _fit_tables(mc, data)
    data_table, mc_table = _fit_tables(data, mc)
    return mc_table, data_table


def _fit_tables(source: EmpiricalDistribution, target: EmpiricalDistribution) -> tuple[Table, Table]:
    """Return the table of `source`, the larger sample, and that of `target`."""
    source_table, target_table = build_quantile_table(source), build_quantile_table(target)
    # A tie has no unique image. Repeated values are also few enough for each one's count to be the best estimate.
    if any(len(table.x) < 3 or (table.x[1:] == table.x[:-1]).any() for table in (source_table, target_table)):
        return source_table, target_table

    low = max(source_table.t[0], target_table.t[0])
    high = min(source_table.t[-1], target_table.t[-1])
    scores = np.unique(np.r_[source_table.t, target_table.t[::3]].clip(low, high))
    x, first_indices = np.unique(
        np.interp(scores, source_table.t, source_table.x).astype(np.float32), return_index=True
    )
    if len(x) <= 2:
        return source_table, target_table
    source_table = Table(x, scores[first_indices].astype(np.float32))
    return source_table, Table(_transport_knots(source_table, source, target), source_table.t)


def _transport_knots(table: Table, source: EmpiricalDistribution, target: EmpiricalDistribution) -> Array:
    """Return T(table.x), where T is a monotone cubic through as few pairs of quantiles as pass the test."""
    x = table.x.astype(np.float64)
    levels = source.evaluate_cdf(table.x)
    target_quantiles = target.values[target.find_quantile_indices(levels)].astype(np.float64)
    median_index = np.searchsorted(ndtr(table.t), 0.5).clip(max=len(x) - 1)
    knots = np.unique([0, median_index, len(x) - 1])
    while True:
        transported: Array = PchipInterpolator(x[knots], target_quantiles[knots])(x).astype(np.float32)
        distances = np.abs(target.evaluate_cdf(transported) - levels)
        distances[knots] = 0
        variances = source.compute_cell_variances(x[knots]) + target.compute_cell_variances(transported[knots])
        errors = np.sqrt(variances.clip(4 / target.effective_size**2))
        statistics = np.maximum.reduceat(distances, knots[:-1]) / errors
        worst_cell = statistics.argmax()
        if statistics[worst_cell] < KS_THRESHOLD:
            return np.maximum.accumulate(transported)
        start, stop = knots[worst_cell : worst_cell + 2]
        knots = np.union1d(knots, [start + distances[start:stop].argmax()])
