"""The report of a model with categories: an overview, followed by one chapter for each category."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from flowmorph import plot
from flowmorph.correction.validation.document import Document, FigureAdder
from flowmorph.correction.validation.sections import TONE_BY_OUTCOME
from flowmorph.correction.validation.verdict import CLOSES, FAILS, INCONCLUSIVE
from flowmorph.report.page import Page, make_slugs

_OUTCOMES_FROM_WORST = FAILS, INCONCLUSIVE, CLOSES


class CategoriesReport(Document):
    """The result of `validate` for a model with categories. Its verdict is the worst of theirs.

    Attributes:
        categories: The report of each category.
        metrics: The content of `metrics.json`, with each category's metrics under "categories".
    """

    TITLE = "Validation of a flowmorph correction in categories"

    def __init__(self, reports: Mapping[str, Document], cuts: Mapping[str, str | None], look: plot.Look) -> None:
        self.categories = dict(reports)
        self._cuts = cuts
        outcome = min((report.metrics["verdict"] for report in reports.values()), key=_OUTCOMES_FROM_WORST.index)
        metrics: dict[str, Any] = {"verdict": outcome, "closes": outcome == CLOSES}
        if all("share_outside_training" in report.metrics for report in reports.values()):
            fractions = [report.metrics["share_outside_training"] for report in reports.values()]
            row_counts = [report.metrics["samples"]["mc"]["used"] for report in reports.values()]
            metrics["share_outside_training"] = float(np.average(fractions, weights=row_counts))
        metrics["categories"] = {name: report.metrics for name, report in reports.items()}

        figure_factories = {}
        for name, report in reports.items():
            for figure_name in report.figure_names:
                figure_factories[f"{name} {figure_name}"] = partial(_plot_figure, report, figure_name)
        super().__init__(metrics, figure_factories, {}, look)

    @property
    def verdict(self) -> str:
        """The verdict of each category, one per line."""
        return "\n".join(f"{name}: {report.verdict}" for name, report in self.categories.items())

    def add_to_page(self, page: Page, prefix: str = "") -> dict[str, Any]:
        """Add the overview and the chapters to `page`, and return the histograms by their paths under `prefix`."""
        histograms = super().add_to_page(page, prefix)
        for name, slug in make_slugs(self.categories).items():
            page.add_chapter(f"{name}: {self._cuts[name]}")
            histograms |= self.categories[name].add_to_page(page, prefix + slug)
        return histograms

    def _add_sections(self, page: Page, add_figures: FigureAdder) -> None:
        for name, report in self.categories.items():
            page.add_verdict(f"{name}: {report.verdict}", TONE_BY_OUTCOME[report.metrics["verdict"]])


def _plot_figure(report: Document, name: str, look: plot.Look) -> Figure:
    """Plot the figure `name` of `report`, which already has the same `look`."""
    return report.figure(name)
