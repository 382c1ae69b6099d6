"""The report's figures, other than the histograms of `flowmorph.plot`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from flowmorph import aliases
from flowmorph.aliases import Array
from flowmorph.correction.flow.encoding import encode_coordinate
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.correction.model.coordinates import to_coordinate
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import MAX_SCORE
from flowmorph.correction.validation import binning
from flowmorph.correction.validation.samples import Samples
from flowmorph.plot import COLOURS, STAGE_LABELS, Look, format_label, set_x_scale
from flowmorph.report.histograms import AFTER, BEFORE, DATA
from flowmorph.stats.two_sample import ROC_GRID, TwoSampleTest


def _get_panel_size(panel_count: int) -> tuple[float, float]:
    return (3.4, 2.6) if panel_count > 1 else (6, 4)


def plot_classifier_tests(tests: Mapping[str, TwoSampleTest], input_names: Sequence[str], look: Look) -> Figure:
    """Plot the ROC curves of the `tests` at BEFORE and AFTER, and the significance of each input's contribution."""
    input_count = len(input_names)
    with look.figure(2, (5.4, max(4.2, 0.24 * input_count + 1)), measured=True) as (figure, cells):
        roc_axes, bar_axes = map(figure.add_subplot, cells)
        roc_axes.plot([0, 1], [0, 1], color="0.6", linestyle=":")
        for stage, bar_offset in ((BEFORE, -0.2), (AFTER, 0.2)):
            test = tests[stage]
            label = f"{STAGE_LABELS[stage]}: AUC {test.auc:.3f} ± {test.auc_error:.3f}"
            roc_axes.plot(ROC_GRID, test.roc, color=COLOURS[stage], label=label)
            bar_axes.barh(np.arange(input_count) + bar_offset, test.feature_significance, 0.4, color=COLOURS[stage])
        roc_axes.set(
            xlabel="False positive rate (simulation)", ylabel="True positive rate (data)", xlim=(0, 1), ylim=(0, 1)
        )
        bar_axes.axvline(3, color="0.4", linestyle=":")
        bar_axes.axvline(0, color="black", linewidth=0.8)
        bar_axes.set_yticks(range(input_count), [format_label(name) for name in input_names])
        bar_axes.yaxis.minorticks_off()
        bar_axes.set(xlabel="Significance of the contribution to the score (σ)", ylim=(input_count - 0.4, -0.6))
    return figure


def plot_correlation_differences(differences: Mapping[str, Array], input_names: Sequence[str], look: Look) -> Figure:
    """Plot each stage's matrix of `differences`, shape (n_inputs, n_inputs), on a common colour scale."""
    labels = [format_label(name) for name in input_names]
    height = 3.6 + 0.16 * len(labels)
    colour_limit = max(*(np.abs(matrix).max() for matrix in differences.values()), 0.01)
    with look.figure(2, (height + 0.6, height), measured=True) as (figure, cells):
        for cell, (stage, matrix) in zip(cells, differences.items(), strict=True):
            axes = figure.add_subplot(cell)
            image = axes.imshow(matrix, cmap="RdBu_r", vmin=-colour_limit, vmax=colour_limit, aspect="auto")
            axes.set_xticks(range(len(labels)), labels, rotation=90)
            axes.set_yticks(range(len(labels)), labels if stage == BEFORE else [""] * len(labels))
            axes.set_title(f"{STAGE_LABELS[stage]} − data", loc="right")
            axes.tick_params(which="both", length=0)
        figure.colorbar(image, ax=figure.axes, label="Difference in Spearman correlation")
    return figure


def plot_normal_scores(model: Correction, samples: Samples, look: Look) -> Figure:
    """Plot the flow's inputs: the normal scores of each coordinate's continuous part, from each sample's table."""
    rng = np.random.default_rng(0)
    edges = np.arange(-MAX_SCORE, MAX_SCORE + 0.1, 0.25)
    coordinates = model.header.coordinates
    columns_by_stage = {stage: dict(samples.get_columns(stage)) for stage in (DATA, BEFORE)}
    with look.figure(len(coordinates), _get_panel_size(len(coordinates))) as (figure, cells):
        for cell, coordinate, tables in zip(cells, coordinates, model.tables.coordinates, strict=True):
            axes = figure.add_subplot(cell)
            for stage, table in ((DATA, tables[aliases.DATA]), (BEFORE, tables[aliases.MC])):
                columns, weights = columns_by_stage[stage], samples.get_weights(stage)
                with np.errstate(all="ignore"):
                    values = to_coordinate(model.header.get_feature(coordinate.feature), coordinate, columns)
                columns.setdefault(coordinate.name, values)  # later coordinates depend on a mode index
                scores, _, components = encode_coordinate(table, coordinate.masses, values, rng.random(len(values)))
                continuum_weights = np.where(components == 0, weights, 0)
                fractions, _ = np.histogram(scores, edges, weights=continuum_weights / weights.sum())
                axes.stairs(fractions, edges, color=COLOURS[stage], label=STAGE_LABELS[stage])
            label = coordinate.name
            if coordinate.kind not in ("value", "mode"):
                label += f" ({coordinate.kind})"
            axes.set(xlabel=format_label(label), xlim=(-MAX_SCORE, MAX_SCORE))
            axes.locator_params(nbins=3)
            if not fractions.any():
                axes.set(ylim=(0, 1), yticks=[])
                axes.text(0, 0.5, "only point masses", ha="center")
        figure.supylabel("Fraction of objects", fontsize=11)
    return figure


def plot_displacements(displacements: Mapping[str, Array], look: Look) -> Figure:
    """Plot a histogram of each feature's `displacements`, from `metrics.compute_displacements`."""
    with look.figure(len(displacements), _get_panel_size(len(displacements))) as (figure, cells):
        for cell, (name, values) in zip(cells, displacements.items(), strict=True):
            limit = max(1.2 * float(np.quantile(np.abs(values), 0.995)), 0.01)
            counts, edges = np.histogram(values.clip(-limit, limit), 41, (-limit, limit))
            axes = figure.add_subplot(cell)
            axes.stairs(counts, edges, color=COLOURS[AFTER], fill=True)
            axes.set(
                xlabel=f"Shift of {format_label(name)} (σ)",
                yscale="log",
                ylim=(0.5, 2 * counts.max()),
                xlim=(-limit, limit),
            )
            axes.xaxis.set_major_locator(MaxNLocator(4, symmetric=True))
            axes.yaxis.minorticks_off()
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        figure.supylabel("Objects", fontsize=11)
    return figure


def plot_outliers(
    columns: Mapping[str, Array], is_outlier: Array, weights: Array, bin_count: int, look: Look
) -> Figure:
    """Plot each input's distribution, for all objects and for those outside the training distribution.

    Args:
        columns: The inputs, each of shape (n_rows,).
        is_outlier: Shape (n_rows,).
        weights: Shape (n_rows,).
        bin_count: The number of bins.
        look: The plot style.

    Returns:
        A figure with one panel for each input.
    """
    row_fractions = weights / weights.sum()
    with look.figure(len(columns), _get_panel_size(len(columns))) as (figure, cells):
        for cell, (name, values) in zip(cells, columns.items(), strict=True):
            axis = binning.build_axis_from_values(values, find_point_masses(values), bin_count)
            bin_indices = axis.index(values).clip(0, axis.size - 1)
            all_fractions = np.bincount(bin_indices, row_fractions, axis.size)
            outlier_fractions = np.bincount(bin_indices[is_outlier], row_fractions[is_outlier], axis.size)
            axes = figure.add_subplot(cell)
            axes.stairs(all_fractions, axis.edges, color=COLOURS[DATA], label="All objects")
            axes.stairs(outlier_fractions, axis.edges, color=COLOURS[BEFORE], fill=True, label="Out of distribution")
            set_x_scale(axes, logarithmic=axis.transform is not None)
            axes.set(xlabel=format_label(name), xlim=axis.edges[[0, -1]])
        figure.supylabel("Fraction of objects", fontsize=11)
    return figure


def plot_loss_curves(histories: Sequence[Mapping[str, Any]], look: Look) -> Figure:
    """Plot the training and validation loss of each fit in `histories`, which is a model's provenance["fits"]."""
    curves = ("training_loss", "Training", "0.5"), ("validation_loss", "Validation", COLOURS[AFTER])
    with look.figure(1, (6.4, 3.8)) as (figure, cells):
        axes = figure.add_subplot(cells[0])
        for index, history in enumerate(histories):
            start = min(2, len(history["steps"]) - 1)  # the high losses of the first steps would compress the axis
            for key, name, colour in curves:
                label = name if index == 0 else ""
                axes.plot(history["steps"][start:], history[key][start:], color=colour, marker=".", label=label)
        axes.set(xlabel="Training step", ylabel="Loss per object")
    return figure
