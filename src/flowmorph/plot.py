"""Plot simulation against data. The functions return their figure, and do not change matplotlib's global style."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpecFromSubplotSpec, SubplotSpec
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, ScalarFormatter
from matplotlib.transforms import ScaledTranslation

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, format_suggestions
from flowmorph.report.fonts import add_fallback_fonts
from flowmorph.report.histograms import AFTER, BEFORE, DATA, Comparison

# From M. A. Petroff's accessible colour sequences (arXiv:2107.02270).
COLOURS = {DATA: "black", BEFORE: "#e42536", AFTER: "#5790fc"}
STAGE_LABELS = {DATA: "Data", BEFORE: "Simulation", AFTER: "Corrected"}

_MPLHEP_STYLE_BY_EXPERIMENT = {"ALICE": "ALICE", "ATLAS": "ATLAS", "CMS": "CMS", "DUNE": "DUNE", "LHCb": "LHCb2"}
_MAX_LINE_WIDTH = 36  # in Latin characters; an East Asian one counts twice
_LINE_HEIGHT = 0.18  # of a label, in inches
_TICK_STEPS = 1, 2, 5, 10
_RC_PARAMS = {
    **dict.fromkeys(("font.size", "axes.labelsize", "axes.titlesize", "legend.fontsize"), 11),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), 10),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 5),
    **dict.fromkeys(("xtick.minor.size", "ytick.minor.size"), 2.5),
    **dict.fromkeys(("xtick.direction", "ytick.direction"), "in"),
    **dict.fromkeys(("xtick.top", "ytick.right"), True),
    "axes.linewidth": 1,
    "axes.titley": 1.0,  # an automatic position would measure every label in each rendering
    "axes.formatter.limits": (-4, 5),
    "lines.linewidth": 1.5,
    "text.usetex": False,
    "figure.autolayout": False,
}


def format_label(text: str) -> str:
    """Wrap `text` to the width of a panel, and escape it so that matplotlib does not parse it as mathtext."""
    lines = [""]
    line_width = 0
    for character in text:
        character_width = 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
        if line_width + character_width > _MAX_LINE_WIDTH:
            lines.append("")
            line_width = 0
        lines[-1] += character
        line_width += character_width
    return "\n".join(lines).replace("$", r"\$")


@dataclass(frozen=True)
class Look:
    """The style of a plot.

    Args:
        style: An experiment whose mplhep style and name are used: "ALICE", "ATLAS", "CMS", "DUNE" or "LHCb".
        label: The text beside the experiment's name, such as "Preliminary".

    Raises:
        ConfigError: If `style` is none of these.
    """

    style: str | None = None
    label: str | None = None

    def __post_init__(self) -> None:
        if self.style is not None and self.style not in _MPLHEP_STYLE_BY_EXPERIMENT:
            suggestions = format_suggestions(self.style, _MPLHEP_STYLE_BY_EXPERIMENT)
            raise ConfigError(f"unknown style {self.style!r}.{suggestions}")

    @contextmanager
    def apply_style(self) -> Iterator[None]:
        """Set matplotlib's rcParams to this style for the duration of a `with` block."""
        styles: list[Any] = ["default"]
        if self.style is not None:
            styles.append(getattr(import_module("mplhep").style, _MPLHEP_STYLE_BY_EXPERIMENT[self.style]))
        with matplotlib.style.context([*styles, _RC_PARAMS]):
            yield

    @contextmanager
    def figure(
        self, panel_count: int, panel_size: tuple[float, float], max_columns: int = 4, *, measured: bool = False
    ) -> Iterator[tuple[Figure, list[SubplotSpec]]]:
        """Create a figure in this style. After the `with` block, add its legend, title and margins.

        The legend is that of the first axes with labelled artists.

        Args:
            panel_count: The number of panels.
            panel_size: The width and height of each, in inches.
            max_columns: The maximum number of panels in a row.
            measured: Whether to use matplotlib's constrained layout, which fits any tick labels and renders about 50%
                slower. Otherwise the margins are fixed, and fit numeric tick labels.

        Yields:
            The figure, and a grid cell for each panel.
        """
        row_count = math.ceil(panel_count / max_columns)
        column_count = math.ceil(panel_count / row_count)
        width, height = panel_size
        with self.apply_style():
            figure = Figure(
                (width * column_count, height * row_count + 0.4), layout="constrained" if measured else None
            )
            grid = figure.add_gridspec(row_count, column_count)
            yield figure, [grid[index] for index in range(panel_count)]
            _add_legend(figure)
            title = " ".join(filter(None, (self.style, self.label)))
            if title:
                figure.axes[0].set_title(format_label(title), loc="left", fontweight="bold", fontsize=13, pad=14)
            if not measured:
                _set_margins(figure, row_count, column_count, title)
            add_fallback_fonts(figure)


DEFAULT_LOOK = Look()


def _add_legend(figure: Figure) -> None:
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        if handles:
            figure.legend(handles, labels, loc="outside upper right", ncols=len(handles), frameon=False)
            return


def _set_margins(figure: Figure, row_count: int, column_count: int, title: str) -> None:
    """Lay out `figure` without measuring its texts. All lengths are in inches."""

    def compute_wrapping_height(labels: Iterable[str]) -> float:
        return _LINE_HEIGHT * max(label.count("\n") for label in labels)

    has_rotated_ticks = any(axes.xaxis.get_tick_params().get("labelrotation") for axes in figure.axes)
    rotation_height = 0.3 if has_rotated_ticks else 0
    title_height = 0.15 if title else 0
    left = 0.95 + compute_wrapping_height(axes.get_ylabel() for axes in figure.axes)
    bottom = 0.52 + compute_wrapping_height(axes.get_xlabel() for axes in figure.axes) + rotation_height
    top = 0.48 + title_height + compute_wrapping_height([format_label(title)])
    right = 0.15

    inner_axes = [axes for axes in figure.axes if not _is_in_first_column(axes)]
    if not any(axes.yaxis.get_tick_params()["labelleft"] for axes in inner_axes):
        column_gap = 0.15  # the panels share their y axis
    elif any(axes.get_ylabel() for axes in inner_axes):
        column_gap = left
    else:
        column_gap = 0.65  # for tick labels only
    row_gap = bottom + 0.15

    # An axis label with an automatic position would measure every tick label in each rendering.
    x_label_offset = ScaledTranslation(0, -0.26 - rotation_height, figure.dpi_scale_trans)
    y_label_offset = ScaledTranslation(-0.64, 0, figure.dpi_scale_trans)
    for axes in figure.axes:
        axes.xaxis.set_label_coords(axes.xaxis.label.get_position()[0], 0, axes.transAxes + x_label_offset)
        axes.yaxis.set_label_coords(0, axes.yaxis.label.get_position()[1], axes.transAxes + y_label_offset)
    width, height = figure.get_size_inches()
    figure.subplots_adjust(
        left=left / width,
        bottom=bottom / height,
        right=1 - right / width,
        top=1 - top / height,
        wspace=column_gap * column_count / (width - left - right - column_gap * (column_count - 1)),
        hspace=row_gap * row_count / (height - top - bottom - row_gap * (row_count - 1)),
    )


def _is_in_first_column(axes: Axes) -> bool:
    cell = axes.get_subplotspec()
    return cell is None or cell.get_topmost_subplotspec().is_first_col()


@dataclass(frozen=True)
class LegendLabels:
    """The stages to draw, and their labels.

    Attributes:
        stages: {stage: legend label}. The first stage is drawn as data, and is the denominator of the ratio.
        ratio: The y label of the ratio panel.
    """

    stages: Mapping[str, str]
    ratio: str = "Sim. / data"


class _BinFractions(NamedTuple):
    """One stage's normalised bin contents in a panel, each of shape (n_bins,)."""

    values: Array
    errors: Array


def comparison(
    found: Comparison,
    name: str,
    *,
    after: str = STAGE_LABELS[AFTER],
    look: Look = DEFAULT_LOOK,
    words: LegendLabels | None = None,
) -> Figure:
    """Plot data and simulation, before and after the correction, with a ratio panel.

    Point masses are drawn in a separate panel.

    Args:
        found: The histograms of one quantity, from `CorrectionHistograms` or `Report.comparisons`.
        name: The label of the x axis.
        after: The legend label of the corrected simulation.
        look: The plot style.
        words: The stages and labels to use instead of these three.

    Returns:
        The figure.
    """
    return comparisons({name: found}, after=after, look=look, size=(6.4, 4.8), words=words)


def comparisons(
    found: Mapping[str, Comparison],
    *,
    after: str = STAGE_LABELS[AFTER],
    look: Look = DEFAULT_LOOK,
    size: tuple[float, float] = (5.2, 4.0),
    columns: int = 3,
    words: LegendLabels | None = None,
) -> Figure:
    """Plot several quantities in one figure, each as in `comparison`.

    Args:
        found: The histograms of each quantity, by the label of its x axis.
        after: The legend label of the corrected simulation.
        look: The plot style.
        size: The width and height of each panel, in inches.
        columns: The maximum number of panels in a row.
        words: The stages and labels to use instead of data, simulation and corrected simulation.

    Returns:
        The figure.
    """
    labels = words or LegendLabels(STAGE_LABELS | {AFTER: after})
    with look.figure(len(found), size, columns) as (figure, cells):
        for cell, (name, histograms) in zip(cells, found.items(), strict=True):
            draw_comparison(cell, histograms, name, labels)
    return figure


def draw_comparison(cell: SubplotSpec, histograms: Comparison, name: str, labels: LegendLabels) -> None:
    """Draw the point masses and the continuous part of a quantity side by side, each above its ratio panel.

    Args:
        cell: A grid cell from `Look.figure`.
        histograms: The quantity's histograms.
        name: The label of the x axis.
        labels: The stages to draw.
    """
    point_mass_count = len(histograms.mass_values)
    point_masses, continuum = {}, {}
    for stage in labels.stages:
        fractions, variances = histograms.compute_fractions(stage)
        errors = np.sqrt(variances)
        point_masses[stage] = _BinFractions(fractions[:point_mass_count], errors[:point_mass_count])
        continuum[stage] = _BinFractions(fractions[point_mass_count:], errors[point_mass_count:])
    has_continuum = not point_mass_count or any(bins.values.any() for bins in continuum.values())

    widths = [1.0]
    if point_mass_count and has_continuum:
        widths = [min(0.08 + 0.1 * point_mass_count, 0.8), 1.0]
    grid = cell.subgridspec(2, len(widths), height_ratios=(3, 1.1), width_ratios=widths, hspace=0.08, wspace=0.3)
    if point_mass_count:
        main_axes, ratio_axes = _add_panel(grid, 0, labels)
        _draw_fractions(main_axes, ratio_axes, np.arange(point_mass_count + 1.0), point_masses, labels)
        _label_point_masses(ratio_axes, histograms.mass_values)
        main_axes.set_ylim(0, None)
    if has_continuum:
        axis = histograms.continuum.axes[1]
        main_axes, ratio_axes = _add_panel(grid, len(widths) - 1, labels)
        _draw_fractions(main_axes, ratio_axes, axis.edges, continuum, labels)
        set_x_scale(ratio_axes, logarithmic=getattr(axis, "transform", None) is not None)
        _set_y_scale(main_axes, next(iter(continuum.values())).values)
    ratio_axes.set_xlabel(format_label(name))


def _add_panel(grid: GridSpecFromSubplotSpec, column: int, labels: LegendLabels) -> tuple[Axes, Axes]:
    """Add the main axes and the ratio axes of one `column` of `grid`."""
    figure: Any = grid.figure
    main_axes = figure.add_subplot(grid[0, column])
    ratio_axes = figure.add_subplot(grid[1, column], sharex=main_axes)
    if column == 0:
        main_axes.set_ylabel("Fraction of objects")
        ratio_axes.set_ylabel(labels.ratio)
    return main_axes, ratio_axes


def _label_point_masses(axes: Axes, point_masses: tuple[float, ...]) -> None:
    labels = [f"{value:.4g}" for value in point_masses]
    would_overlap = len(labels) > 1 and max(map(len, labels)) > 2
    axes.set_xticks(np.arange(len(labels)) + 0.5, labels)
    axes.tick_params("x", labelrotation=60 if would_overlap else 0)
    axes.xaxis.minorticks_off()


def _draw_fractions(
    main_axes: Axes, ratio_axes: Axes, edges: Array, fractions: Mapping[str, _BinFractions], labels: LegendLabels
) -> None:
    """Draw the first stage of `fractions` as points with an uncertainty band, and the others as step histograms."""
    reference_stage, *other_stages = fractions
    reference, reference_errors = fractions[reference_stage]
    reference = np.where(reference > 0, reference, np.nan)  # an empty bin has no point and no ratio
    relative_errors = reference_errors / reference
    ratio_axes.stairs(1 + relative_errors, edges, baseline=1 - relative_errors, fill=True, color="0.85")
    ratio_axes.axhline(1, color="0.4", linewidth=0.8)
    centres = (edges[:-1] + edges[1:]) / 2
    low, high = reference - reference_errors, reference + reference_errors
    draw_points(main_axes, centres, reference, low, high, DATA, labels.stages[reference_stage])

    ratios = np.array([fractions[stage].values for stage in other_stages]) / reference
    deviations = np.abs(ratios - 1) + relative_errors
    half_range = 1.0
    if np.isfinite(deviations).any():
        half_range = np.clip(1.4 * np.nanquantile(deviations, 0.85), 0.05, 1)
    bin_offsets = (0.4, 0.6) if len(other_stages) > 1 else (0.5,)
    for stage, ratio, bin_offset in zip(other_stages, ratios, bin_offsets, strict=True):
        values, errors = fractions[stage]
        main_axes.stairs(values, edges, label=labels.stages[stage], color=COLOURS[stage], linewidth=1.5)
        x = edges[:-1] + bin_offset * np.diff(edges)
        draw_points(ratio_axes, x, ratio, (values - errors) / reference, (values + errors) / reference, stage)
        for sign, arrow in ((1, "^"), (-1, "v")):
            out_of_range_x = x[sign * (ratio - 1) > half_range]
            if len(out_of_range_x):
                y = np.full(len(out_of_range_x), 1 + 0.9 * sign * half_range)
                ratio_axes.plot(out_of_range_x, y, arrow, color=COLOURS[stage], markersize=4)

    ratio_axes.set(ylim=(1 - half_range, 1 + half_range), xlim=(edges[0], edges[-1]))
    ratio_axes.yaxis.set_major_locator(MaxNLocator(4, prune="upper", steps=_TICK_STEPS))
    main_axes.tick_params(labelbottom=False, which="both")
    main_axes.margins(y=0.1)
    main_axes.yaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))


def draw_points(axes: Axes, x: Array, y: Array, low: Array, high: Array, stage: str, label: str = "") -> None:
    """Draw points with error bars. All bars form one line with NaN breaks, which renders faster than `errorbar`.

    Args:
        axes: The axes.
        x: Shape (n_points,), like the next three.
        y: The central values.
        low: The lower ends of the bars.
        high: Their upper ends.
        stage: The key of the colour in COLOURS.
        label: The legend label.
    """
    colour = COLOURS[stage]
    z_order = 3 if stage == DATA else 2
    bar_vertices = np.column_stack([low, high, np.full(len(low), np.nan)]).ravel()
    axes.plot(np.repeat(x, 3), bar_vertices, color=colour, linewidth=1, zorder=z_order)
    axes.plot(x, y, "o", color=colour, markersize=3, label=label, zorder=z_order)


def round_to_few_digits(sorted_values: Array) -> list[float]:
    """Round each of `sorted_values` by at most a tenth of the distance to its nearest neighbour."""
    values = np.asarray(sorted_values, np.float64)
    gaps = np.diff(values) if len(values) > 1 else np.abs(values) / 10 + 1e-30
    neighbour_distances = np.minimum(np.r_[gaps[:1], gaps], np.r_[gaps, gaps[-1:]])
    rounded = []
    for value, distance in zip(values, neighbour_distances, strict=False):
        decimals = -math.floor(math.log10(distance / 5))
        rounded.append(round(float(value), decimals) + 0.0)  # adding 0.0 converts -0.0 to 0.0
    return rounded


def set_x_scale(axes: Axes, *, logarithmic: bool) -> None:
    """Make the x axis of `axes` linear or `logarithmic`, with few enough tick labels that they do not overlap."""
    if not logarithmic:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS))
        axes.xaxis.set_major_formatter(ScalarFormatter())
        return
    axes.set_xscale("log")
    axes.xaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_xlim()
    if high < 100 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")


def _set_y_scale(axes: Axes, data_fractions: Array) -> None:
    # On a linear axis, a high peak would hide the tails, where analyses cut.
    positive = data_fractions[data_fractions > 0]
    if len(positive) > 2 and positive.max() > 12 * np.median(positive):
        axes.set_yscale("log")
        axes.set_ylim(max(positive.min() / 3, positive.max() / 1e5), 3 * positive.max())
    else:
        axes.set_ylim(bottom=0)
