"""The transfer check: the effect of a correction on a sample that has no data, such as a signal."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from operator import itemgetter
from typing import Any, Self

import numpy as np

from flowmorph import plot
from flowmorph.aliases import Array
from flowmorph.correction.model.suffixes import CORRECTED
from flowmorph.correction.samples.holdout import MarkedSplit
from flowmorph.correction.samples.loader import read_samples
from flowmorph.correction.samples.rows import Rows, compute_effective_size
from flowmorph.correction.samples.selection import Cutflow
from flowmorph.correction.validation import binning, figures, sections
from flowmorph.correction.validation.document import Document, FigureAdder, FigureFactory
from flowmorph.correction.validation.formatting import format_percentage
from flowmorph.correction.validation.metrics import (
    compute_displacements,
    compute_efficiency,
    evaluate_simulated_stages,
    fill_histograms,
    serialise_counts,
    summarise_displacements,
)
from flowmorph.correction.validation.out_of_distribution import find_outliers
from flowmorph.correction.validation.reader import Reader
from flowmorph.correction.validation.verdict import INCONCLUSIVE
from flowmorph.errors import ConfigError, FlowmorphError
from flowmorph.report.histograms import AFTER, BEFORE, Comparison
from flowmorph.report.page import Page

MAX_OUTLIER_TEST_ROWS = 50_000
CUT_QUANTILES = 0.1, 0.5, 0.9  # of each feature, at which efficiencies are computed
_LEGEND_LABELS = plot.LegendLabels(
    {BEFORE: plot.STAGE_LABELS[BEFORE], AFTER: plot.STAGE_LABELS[AFTER]}, "After / before"
)


class TransferReport(Document):
    """The result of `validate` without data.

    Attributes:
        metrics: The content of `metrics.json`.
        comparisons: The histograms of each feature, before and after the correction.
        derived: Those of each derived quantity.
    """

    TITLE = "Transfer check of a flowmorph correction"

    @classmethod
    def load(cls, reader: Reader, mc: Any, look: plot.Look) -> Self:
        """Read and correct the simulation, and compute the report.

        Args:
            reader: The model and the config.
            mc: Simulation, as for `validate`. None means the config's files.
            look: The plot style.

        Returns:
            The report.

        Raises:
            FlowmorphError: If the sum of the weights is not positive, or if no object passes `apply_to`.
        """
        # Objects outside `within` stay unchanged, but they are part of the sample and of every efficiency.
        reader = replace(reader, config=reader.config.model_copy(update={"within": None}))
        (rows,), cutflows = read_samples(
            reader.config, mc, None, MarkedSplit.from_model(reader.model), reader.extra_names, mc_only=True
        )
        cutflows["mc"].effective_rows = compute_effective_size(rows.weight)
        if not cutflows["mc"].effective_rows:
            raise FlowmorphError(f"mc: the weights must have a positive sum; got {rows.weight.sum():g}.")
        return cls(reader, rows.scale_weights(), cutflows["mc"], look)

    def __init__(self, reader: Reader, rows: Rows, cutflow: Cutflow, look: plot.Look) -> None:
        model, header = reader.model, reader.model.header
        columns = reader.get_columns(rows)
        [(nominal, counts)], variations = reader.correct_rows([rows], rows)
        corrected = {CORRECTED: nominal} | variations
        bin_count = binning.choose_bin_count(cutflow.effective_rows)

        def measure_quantity(
            compute: Callable[[Mapping[str, Array]], Array], cuts: Sequence[float]
        ) -> tuple[Comparison, dict[str, Any]]:
            stages = evaluate_simulated_stages(compute, columns, corrected, rows.weight)
            efficiencies = [compute_efficiency(stages, cut) for cut in cuts]
            return fill_histograms(stages, bin_count), {"efficiencies": efficiencies}

        self.comparisons: dict[str, Comparison] = {}
        feature_metrics = summarise_displacements(header, columns, nominal)
        for name in header.feature_names:
            self.comparisons[name], efficiencies = measure_quantity(itemgetter(name), _choose_cuts(columns[name]))
            feature_metrics[name] |= efficiencies
        self.derived: dict[str, Comparison] = {}
        derived_metrics = {}
        for quantity in reader.quantities:
            self.derived[quantity.name], derived_metrics[quantity.name] = measure_quantity(
                quantity.compute_values, quantity.cuts
            )

        indices = np.flatnonzero(reader.compute_selection_mask(rows))[:MAX_OUTLIER_TEST_ROWS]
        if not len(indices):
            raise ConfigError(
                f"mc: no object passes `apply_to` ({reader.config.apply_to!r}), so the model corrects nothing in this "
                "sample."
            )
        inputs = {name: columns[name][indices] for name in header.inputs}
        abs_weights = np.abs(rows.weight[indices])
        mask_by_reason = find_outliers(model, inputs)
        is_outlier = np.logical_or.reduce(list(mask_by_reason.values()))
        fraction_by_reason = {
            reason: float(np.average(mask, weights=abs_weights))
            for reason, mask in mask_by_reason.items()
            if mask.any()
        }

        metrics = {
            "verdict": INCONCLUSIVE,
            "closes": False,
            "inconclusive_because": "there are no data",
            "share_outside_training": float(np.average(is_outlier, weights=abs_weights)),
            "outside_because": dict(sorted(fraction_by_reason.items(), key=itemgetter(1), reverse=True)),
            "features": feature_metrics,
            "derived": derived_metrics,
            "objects": serialise_counts(counts),
            "samples": {"mc": asdict(cutflow)},
            "model": model.digest,
            "replicas": len(header.replicas),
        }
        figure_factories: dict[str, FigureFactory] = {
            "outside": partial(figures.plot_outliers, inputs, is_outlier, abs_weights, bin_count),
            "movement": partial(figures.plot_displacements, compute_displacements(header, columns, nominal)),
        }
        groups = {"feature": self.comparisons, "derived": self.derived}
        for group, comparisons in groups.items():
            for name, comparison in comparisons.items():
                figure_factories[f"{group} {name}"] = partial(plot.comparison, comparison, name, words=_LEGEND_LABELS)
        super().__init__(metrics, figure_factories, groups, look)

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        shifts = {name: feature["mean_move_sigma"] for name, feature in self.metrics["features"].items()}
        name, max_shift = max(shifts.items(), key=itemgetter(1))
        reason = ""
        if self._has_many_outliers:
            reason = f", most often because {next(iter(self.metrics['outside_because']))}"
        return (
            "There are no data, so this is a transfer check and does not test closure. "
            f"{format_percentage(self.metrics['share_outside_training'])} of the objects to correct lie outside the "
            f"training distribution{reason}. The feature with the largest correction is {name}, with a mean shift of "
            f"{max_shift:.2g} sigma."
        )

    @property
    def _has_many_outliers(self) -> bool:
        return bool(self.metrics["share_outside_training"] > sections.MIN_REPORTED_FRACTION)

    def _add_sections(self, page: Page, add_figures: FigureAdder) -> None:
        metrics = self.metrics
        page.add_verdict(self.verdict, "unsure" if self._has_many_outliers else "neutral")
        page.add_navigation()
        page.add_section(
            "Outside the training distribution",
            "For these objects the correction is an extrapolation, which neither the replicas nor the variations "
            "cover. An object can have several reasons. In a sample from the training distribution, up to a few "
            "percent count as outside.",
        )
        rows = [[reason, f"{fraction:.2%}"] for reason, fraction in metrics["outside_because"].items()]
        page.add_table(["Reason", "Fraction of objects"], rows)
        add_figures("outside")
        page.add_section(
            "Efficiencies",
            "The configured cuts on derived quantities, and cuts near each feature's 10%, 50% and 90% quantiles. The "
            "errors are this sample's statistical uncertainties. Down and Up are the systematic variations, and the "
            "bootstrap replicas give the statistical uncertainty of the training.",
        )
        title_by_stage = {BEFORE: "Simulation", AFTER: "Corrected", "change": "Change"}
        sections.add_efficiency_table(page, metrics["derived"], title_by_stage)
        sections.add_efficiency_table(page, metrics["features"], title_by_stage)
        page.add_section("Distributions", "Before and after the correction, with the sample's original weights.")
        add_figures("derived")
        add_figures("feature")
        sections.add_displacement_section(page, metrics, add_figures)
        page.add_paragraph(f"The model's digest is {metrics['model']}.")


def _choose_cuts(values: Array) -> list[float]:
    """Return round numbers near the CUT_QUANTILES of `values` that have objects on both sides."""
    quantiles = np.unique(np.quantile(values, CUT_QUANTILES, method="lower"))
    return [cut for cut in plot.round_to_few_digits(quantiles) if values.min() <= cut < values.max()]
