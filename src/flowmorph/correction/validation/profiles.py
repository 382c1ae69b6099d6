"""Profile plots along a condition, and the plot of each reported finding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flowmorph import plot
from flowmorph.aliases import Array
from flowmorph.correction.model.schema import Range, Region
from flowmorph.correction.samples.rows import compute_effective_size
from flowmorph.correction.validation import binning
from flowmorph.correction.validation.constraint_tests import Constraint
from flowmorph.correction.validation.findings import SHIFT, WIDTH, Finding
from flowmorph.correction.validation.formatting import format_with_region
from flowmorph.correction.validation.observables import Observable
from flowmorph.correction.validation.region_tests import compute_region_mask
from flowmorph.correction.validation.samples import Samples
from flowmorph.plot import COLOURS, STAGE_LABELS, Look, format_label
from flowmorph.report.histograms import AFTER, BEFORE, DATA
from flowmorph.stats.slices import Slices
from flowmorph.stats.two_sample import compute_weighted_mean

STAGES = DATA, BEFORE, AFTER
QUANTILES = 0.1, 0.5, 0.9
MIN_POINT_ROWS = 5  # effective
MAX_SCATTER_ROWS = 1500
_ERROR_SIGNS = np.array([0, -1, 1])  # for an estimate, and the lower and upper end of its error bar
_X_OFFSET_BY_STAGE = {BEFORE: 0.28, DATA: 0.5, AFTER: 0.72}  # within a slice of width 1


class _SortedRows(NamedTuple):
    """The rows of one stage that a profile shows, in ascending order of their values."""

    indices: Array
    values: Array
    weights: Array


class _SlicedCondition(NamedTuple):
    """The horizontal axis of a profile."""

    label: str
    slices: Slices
    slice_indices: dict[str, Array]  # of all rows of each stage


def slice_conditions(samples: Samples) -> list[_SlicedCondition]:
    """Slice each condition of `samples` at the data's quantiles, for use in all calls of `plot_profiles`."""
    conditions = []
    for name in samples.header.condition_names:
        slices = Slices(samples.data[name], samples.effective_sizes.min())
        slice_indices = {stage: slices.find_indices(samples.get_columns(stage)[name]) for stage in STAGES}
        conditions.append(_SlicedCondition(name, slices, slice_indices))
    return conditions


def plot_profiles(
    samples: Samples, conditions: Sequence[_SlicedCondition], observable: Observable, look: Look
) -> Figure:
    """Plot the QUANTILES of an observable's continuous part, or a discrete one's mean, along each condition.

    Args:
        samples: The rows to plot.
        conditions: The result of `slice_conditions` for `samples`.
        observable: The observable.
        look: The plot style.

    Returns:
        A figure with one panel for each condition.
    """
    rows_by_stage, quantiles = _select_rows(samples, observable)
    panel_count = len(conditions)
    min_panel_width = 2.7 if panel_count > 4 else 3.3
    with look.figure(panel_count, (max(6.4 / panel_count, min_panel_width), 3.0), 5) as (figure, cells):
        for cell, condition in zip(cells, conditions, strict=True):
            axes = figure.add_subplot(cell, sharey=figure.axes[0] if figure.axes else None)
            _draw_profile(axes, condition, rows_by_stage, quantiles)
            if cell.is_first_col():
                axes.set_ylabel(format_label(observable.name if quantiles else f"Mean {observable.name}"))
            else:
                axes.tick_params(labelleft=False)
        figure.axes[0].yaxis.set_major_locator(MaxNLocator(5))
    return figure


def plot_finding(samples: Samples, finding: Finding, max_bins: int, look: Look) -> Figure:
    """Plot a finding.

    Args:
        samples: The rows to plot.
        finding: A finding with an observable or a constraint.
        max_bins: The largest number of histogram bins.
        look: The plot style.

    Returns:
        The observable's distribution in the region with a profile across each of its ranges, or scatter plots of the
        objects that violate the constraint.
    """
    if finding.constraint:
        return _plot_violations(samples, finding.constraint, look)
    observable, region = finding.observable, finding.region
    assert observable is not None
    stages = {}
    for stage in STAGES:
        columns, weights = samples.get_columns(stage), samples.get_weights(stage)
        mask = compute_region_mask(region, columns, len(weights))
        stages[stage] = observable.compute(columns)[mask], weights[mask]
    effective_rows = min(compute_effective_size(weights) for _, weights in stages.values())
    bin_count = min(max_bins, binning.choose_bin_count(effective_rows))
    comparison = binning.fill_comparison(stages, observable.point_masses, bin_count)
    with look.figure(1 + len(region), (4.4, 3.6) if region else (6.4, 4.2)) as (figure, cells):
        plot.draw_comparison(
            cells[0], comparison, format_with_region(observable.name, region), plot.LegendLabels(STAGE_LABELS)
        )
        for cell, interval in zip(cells[1:], region, strict=True):
            _draw_region_profile(figure.add_subplot(cell), samples, finding, observable, interval)
    return figure


def _select_rows(
    samples: Samples, observable: Observable, region: Region = (), discrete_label: str | None = None
) -> tuple[dict[str, _SortedRows], tuple[float, ...]]:
    """Return each stage's rows in `region`, and the quantiles to draw, or () for the mean.

    With a `discrete_label`, a row's value is the indicator of that discrete value.
    """
    values_by_stage = {stage: observable.compute(samples.get_columns(stage)) for stage in STAGES}
    data_values = values_by_stage[DATA][np.isfinite(values_by_stage[DATA])]
    excluded_values = np.array(observable.point_masses, np.float32)
    is_discrete = (np.isin(data_values, excluded_values) | (data_values == np.rint(data_values))).all()
    if is_discrete:  # then point masses are ordinary values, except for sentinels such as -999
        excluded_values = excluded_values[(excluded_values < 0) & ~np.isin(excluded_values + 1, data_values)]

    rows_by_stage = {}
    for stage, values in values_by_stage.items():
        mask = compute_region_mask(region, samples.get_columns(stage), len(values))
        if discrete_label:
            values = dict(observable.compute_discrete_masks(values))[discrete_label]
        else:
            mask = mask & np.isfinite(values) & ~np.isin(values, excluded_values)
        indices = np.flatnonzero(mask)
        indices = indices[np.argsort(values[indices])]
        rows_by_stage[stage] = _SortedRows(
            indices, values[indices].astype(np.float64), samples.get_weights(stage)[indices]
        )
    if discrete_label or is_discrete:
        return rows_by_stage, ()
    return rows_by_stage, QUANTILES


def _draw_region_profile(
    axes: Axes, samples: Samples, finding: Finding, observable: Observable, interval: Range
) -> None:
    """Draw the profile across `interval`, which is shaded, for the rows in the other range of the finding's region."""
    discrete_label = None if finding.statistic_name in (SHIFT, WIDTH) else finding.statistic_name
    other_ranges = tuple(other for other in finding.region if other is not interval)
    rows_by_stage, quantiles = _select_rows(samples, observable, other_ranges, discrete_label)
    if discrete_label:
        y_label = f"Fraction with {observable.name} {discrete_label}"
    elif not quantiles:
        y_label = f"Mean {observable.name}"
    elif finding.statistic_name == SHIFT:
        y_label, quantiles = f"Median of {observable.name}", (0.5,)
    else:
        y_label = f"Quantiles of {observable.name}"

    name = interval.column
    conditions = {stage: samples.get_columns(stage)[name] for stage in STAGES}
    if interval.absolute:
        name = f"|{name}|"
        conditions = {stage: np.abs(values) for stage, values in conditions.items()}
    slices = Slices(conditions[DATA], min(compute_effective_size(rows.weights) for rows in rows_by_stage.values()))
    if slices.discrete_values is None:
        # The interval's ends replace the nearest edges, so that no very narrow slice remains.
        ends = np.array([end for end in (interval.low, interval.high) if end is not None], np.float32)
        if len(slices.edges):
            slices.edges = np.delete(slices.edges, np.abs(slices.edges - ends[:, None]).argmin(axis=1))
        slices.edges = np.union1d(slices.edges, ends)
    slice_indices = {stage: slices.find_indices(values) for stage, values in conditions.items()}
    condition = _SlicedCondition(format_with_region(name, other_ranges), slices, slice_indices)
    _draw_profile(axes, condition, rows_by_stage, quantiles)

    start, stop = 0, len(slices)
    if interval.low is not None:
        start = int(np.searchsorted(slices.edges, np.float32(interval.low), "right"))
    if interval.high is not None:
        stop = int(np.searchsorted(slices.edges, np.float32(interval.high), "right"))
    axes.axvspan(start, stop, color="#fff0c2", zorder=0)
    axes.set_ylabel(format_label(y_label))


def _draw_profile(
    axes: Axes, condition: _SlicedCondition, rows_by_stage: Mapping[str, _SortedRows], quantiles: Sequence[float]
) -> None:
    """Draw the `quantiles`, or the mean if there are none. All slices are equally wide, which magnifies the tails."""
    slices = condition.slices
    for stage, rows in rows_by_stage.items():
        slice_indices = condition.slice_indices[stage].take(rows.indices)
        filled_slices, estimates = _estimate_profile(rows, slice_indices, quantiles)
        x = np.repeat(filled_slices + _X_OFFSET_BY_STAGE[stage], estimates.shape[1])
        y, low, high = estimates.reshape(-1, 3).T
        plot.draw_points(axes, x, y, low, high, stage, STAGE_LABELS[stage])
        if stage != DATA and slices.discrete_values is None:
            axes.plot(x.reshape(estimates.shape[:2]), estimates[..., 0], color=COLOURS[stage], linewidth=0.6)

    if slices.discrete_values is None:
        tick_values, tick_offset, max_ticks = slices.edges, 1.0, 5
    else:
        tick_values, tick_offset, max_ticks = slices.discrete_values, 0.5, 8
    tick_indices = np.linspace(0, len(tick_values) - 1, min(max_ticks, len(tick_values))).round().astype(int)
    labels = [f"{value:.9g}".replace("-", "−") for value in plot.round_to_few_digits(tick_values[tick_indices])]
    axes.set_xticks(tick_indices + tick_offset, labels)
    axes.xaxis.minorticks_off()
    axes.set(xlabel=format_label(condition.label), xlim=(0, len(slices)))


def _estimate_profile(rows: _SortedRows, slice_indices: Array, quantiles: Sequence[float]) -> tuple[Array, Array]:
    """Estimate the `quantiles`, or the mean if there are none, in each slice with MIN_POINT_ROWS effective rows.

    The error bar of the quantile p spans the quantiles p ± √(p (1 − p) / n) for n effective rows.

    Returns:
        The indices of these slices, and (estimate, lower end, upper end) with shape (n_slices, n_estimates, 3).
    """
    probabilities = np.array(quantiles)[:, None]
    order = np.argsort(slice_indices, kind="stable")  # keeps the values sorted within each slice
    filled_slices, estimates = [], []
    for slice_index, members in enumerate(np.split(order, np.cumsum(np.bincount(slice_indices))[:-1])):
        values, weights = rows.values[members], rows.weights[members]
        effective_rows = compute_effective_size(weights)
        if effective_rows < MIN_POINT_ROWS * (1 - 1e-9):
            continue
        filled_slices.append(slice_index)
        if quantiles:
            levels = probabilities + np.sqrt(probabilities * (1 - probabilities) / effective_rows) * _ERROR_SIGNS
            cumulative = np.cumsum(weights)  # `np.quantile` rejects negative weights
            ranks = np.searchsorted(np.maximum.accumulate(cumulative), levels * cumulative[-1])
            estimates.append(values.take(ranks, mode="clip"))
        else:
            mean, variance = compute_weighted_mean(values, weights)
            estimates.append(mean + np.sqrt(variance) * _ERROR_SIGNS)
    return np.array(filled_slices), np.reshape(estimates, (len(filled_slices), len(quantiles) or 1, 3))


def _plot_violations(samples: Samples, constraint: Constraint, look: Look) -> Figure:
    """Plot the feature against the columns of `constraint`, for data and the corrected objects that violate it."""
    corrected = samples.get_columns(AFTER)
    name = constraint.feature
    x_names = list(constraint.other_columns[:3])
    if not x_names:
        x_names = [other for other in samples.header.inputs if other != name][-1:] or [name]
    violations = np.flatnonzero(constraint.find_violations(corrected))[: MAX_SCATTER_ROWS // 5]
    with look.figure(len(x_names), (max(4.4, 6.4 / len(x_names)), 3.8)) as (figure, cells):
        for cell, x_name in zip(cells, x_names, strict=True):
            axes = figure.add_subplot(cell)
            x, y = samples.data[x_name][:MAX_SCATTER_ROWS], samples.data[name][:MAX_SCATTER_ROWS]
            axes.plot(x, y, ".", color="0.55", markersize=3, label=STAGE_LABELS[DATA])
            x, y = corrected[x_name][violations], corrected[name][violations]
            axes.plot(x, y, "x", color=COLOURS[BEFORE], markersize=4, label="Corrected, violating the constraint")
            axes.set(xlabel=format_label(x_name), ylabel=format_label(name))
    return figure
