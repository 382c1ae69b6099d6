"""The base class of all reports: named figures, histograms, and the files that they are written to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from matplotlib.figure import Figure

from flowmorph.aliases import StrPath
from flowmorph.errors import ConfigError, format_suggestions
from flowmorph.plot import Look
from flowmorph.report.histograms import Comparison
from flowmorph.report.page import Page, make_slugs

FigureFactory = Callable[..., Figure]  # takes the keyword argument `look`
FigureAdder = Callable[[str], None]  # adds to a page the figure of that name, and those whose names start with the word


class Document(ABC):
    """A report, whose figures are plotted on demand.

    Args:
        metrics: The content of `metrics.json`.
        figure_factories: The function that plots each figure, by the figure's name.
        comparison_groups: {group: {quantity: histograms}}, the content of `histograms.root`.
        look: The plot style.
    """

    TITLE: ClassVar[str]

    def __init__(
        self,
        metrics: dict[str, Any],
        figure_factories: Mapping[str, FigureFactory],
        comparison_groups: Mapping[str, Mapping[str, Comparison]],
        look: Look,
    ) -> None:
        self.metrics = metrics
        self._figure_factories = figure_factories
        self._comparison_groups = comparison_groups
        self._look = look

    @property
    @abstractmethod
    def verdict(self) -> str:
        """The result in a few sentences."""

    @abstractmethod
    def _add_sections(self, page: Page, add_figures: FigureAdder) -> None:
        """Add the report's text, tables and figures to `page`."""

    @property
    def figure_names(self) -> list[str]:
        """The valid arguments of `figure`."""
        return list(self._figure_factories)

    def figure(self, name: str) -> Figure:
        """Plot one of the report's figures.

        Args:
            name: One of `figure_names`, such as "feature r9" or "classifier".

        Returns:
            A new matplotlib figure.

        Raises:
            ConfigError: If `name` is not in `figure_names`.
        """
        if name not in self._figure_factories:
            raise ConfigError(f"the report has no figure {name!r}.{format_suggestions(name, self._figure_factories)}")
        return self._figure_factories[name](look=self._look)

    def write(self, output: StrPath) -> None:
        """Write index.html, metrics.json, histograms.root and figures/.

        Args:
            output: The output directory. An earlier report in it is replaced.

        Raises:
            StorageError: If a file that is not part of a report would be overwritten.
        """
        page = Page(self.TITLE)
        histograms = self.add_to_page(page)
        page.write(Path(output), self.metrics, histograms)

    def add_to_page(self, page: Page, prefix: str = "") -> dict[str, Any]:
        """Add the report to a page.

        Args:
            page: The page.
            prefix: Distinguishes the figures and histograms of several reports on one page. It must be valid in a path.

        Returns:
            The report's histograms, by their paths in `histograms.root`.
        """
        slug_by_name = make_slugs(self._figure_factories)

        def add_figures(group: str) -> None:
            for name, slug in slug_by_name.items():
                if name == group or name.startswith(f"{group} "):
                    file_stem = f"{prefix}_{slug}" if prefix else slug
                    with self._look.apply_style():  # matplotlib creates the ticks while rendering
                        page.add_figure(file_stem, name.removeprefix(f"{group} "), self.figure(name))

        self._add_sections(page, add_figures)
        return self._collect_histograms(prefix)

    def _collect_histograms(self, prefix: str) -> dict[str, Any]:
        histograms = {}
        for group, comparisons in self._comparison_groups.items():
            directory = f"{prefix}/{group}" if prefix else group
            for name, slug in make_slugs(comparisons).items():
                comparison = comparisons[name]
                for stage in comparison.stages:
                    histograms[f"{directory}/{slug}/{stage}"] = comparison.continuum[{"stage": stage}]
                    if comparison.mass_values:
                        histograms[f"{directory}/{slug}/{stage}_masses"] = comparison.masses[{"stage": stage}]
        return histograms
