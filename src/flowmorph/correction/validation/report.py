"""`validate`: test the closure of a correction against data, and build the report."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from flowmorph import plot
from flowmorph.aliases import Array, StrPath
from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.model.correction import Categories, Correction
from flowmorph.correction.validation import binning, figures, profiles, sections
from flowmorph.correction.validation.categories import CategoriesReport
from flowmorph.correction.validation.document import Document, FigureAdder, FigureFactory
from flowmorph.correction.validation.metrics import (
    collect_metrics,
    collect_verdict_metrics,
    compute_correlation_differences,
    compute_displacements,
    fill_input_histograms,
    measure_derived_quantity,
    run_classifier_tests,
)
from flowmorph.correction.validation.reader import ConfigLike, Reader
from flowmorph.correction.validation.samples import ValidationSamples
from flowmorph.correction.validation.transfer import TransferReport
from flowmorph.correction.validation.verdict import Verdict
from flowmorph.errors import prefix_errors
from flowmorph.report.histograms import Comparison
from flowmorph.report.page import Page, check_output_directory
from flowmorph.runtime.devices import resolve_device
from flowmorph.stats.two_sample import TwoSampleTest


def validate(
    model: Correction | Categories | FlowCorrector | StrPath,
    config: ConfigLike | None = None,
    output: StrPath | None = None,
    *,
    mc: Any = None,
    data: Any = None,
    style: str | None = None,
    label: str | None = None,
    device: str = "auto",
) -> Report | TransferReport | CategoriesReport:
    """Test whether the corrected simulation agrees with data.

    Without any data, run the transfer check instead, which measures the correction's effect on the simulation.

    Args:
        model: A model, its file, or a `FlowCorrector`, whose collection, names, `apply_to` and variations are used.
        config: A config or its file, as for `train`. A dict may omit the features, conditions and collection.
        output: The directory to write the report to. By default, nothing is written.
        mc: Simulation in memory, as for `train`. It replaces the config's files.
        data: Data in memory, likewise.
        style: An experiment's plot style, such as "CMS".
        label: The text beside the experiment's name, such as "Preliminary".
        device: "auto", "cpu" or "cuda".

    Returns:
        The report. For a model with categories, its attribute `categories` has the report of each.

    Raises:
        ConfigError: If the config's features or conditions are not the model's, or `style` is unknown.
        StorageError: If the report would overwrite a file in `output` that is not part of an earlier report.
        FlowmorphError: If the model, a sample or the device cannot be used.
    """
    resolve_device(device)  # raises for a missing GPU before the files are read
    look = plot.Look(style, label)
    if output is not None:
        check_output_directory(Path(output))
    corrector = model if isinstance(model, FlowCorrector) else FlowCorrector(model)

    def build_report(single_corrector: FlowCorrector) -> Report | TransferReport:
        reader = Reader.from_corrector(single_corrector, config or {}, device)
        if data is None and not any(sample.files for sample in reader.config.data):
            return TransferReport.load(reader, mc, look)
        return Report(ValidationSamples.read(reader, mc, data), look)

    report: Report | TransferReport | CategoriesReport
    corrector_by_category = corrector.split_by_category()
    if corrector_by_category:
        reports, cuts = {}, {}
        for name, category_corrector in corrector_by_category.items():
            with prefix_errors(f"category {name!r}"):
                reports[name] = build_report(category_corrector)
            cuts[name] = category_corrector.specs[0].category
        report = CategoriesReport(reports, cuts, look)
    else:
        report = build_report(corrector)
    if output is not None:
        report.write(output)
    return report


class Report(Document):
    """The result of `validate`.

    Attributes:
        metrics: The content of `metrics.json`.
        comparisons: The histograms of each feature and condition.
        derived: The histograms of each derived quantity.
    """

    TITLE = "Validation of a flowmorph correction"

    def __init__(self, validation: ValidationSamples, look: plot.Look) -> None:
        header = validation.model.header
        self.comparisons = fill_input_histograms(validation)
        derived = {quantity.name: measure_derived_quantity(validation, quantity) for quantity in validation.quantities}
        self.derived = {name: comparison for name, (comparison, _) in derived.items()}
        tests = run_classifier_tests(validation.tested)
        correlations = compute_correlation_differences(validation.tested)
        groups = {
            "feature": {name: self.comparisons[name] for name in header.feature_names},
            "condition": {name: self.comparisons[name] for name in header.condition_names},
            "derived": self.derived,
        }
        verdict = Verdict.from_samples(validation, [*groups["feature"].values(), *self.derived.values()], tests)

        metrics = collect_verdict_metrics(validation, verdict)
        metrics |= collect_metrics(validation, self.comparisons, derived, tests, correlations)
        figure_factories = _build_figure_factories(validation, verdict, groups, tests, correlations)
        super().__init__(metrics, figure_factories, groups, look)

    @property
    def verdict(self) -> str:
        """The result in a few sentences."""
        return sections.format_verdict(self.metrics)

    def _add_sections(self, page: Page, add_figures: FigureAdder) -> None:
        sections.add_sections(page, self.metrics, add_figures)


def _build_figure_factories(
    validation: ValidationSamples,
    verdict: Verdict,
    comparison_groups: Mapping[str, Mapping[str, Comparison]],
    tests: Mapping[str, TwoSampleTest],
    correlations: Mapping[str, Array],
) -> dict[str, FigureFactory]:
    model, tested, searched = validation.model, validation.tested, validation.searched
    header = model.header
    factories: dict[str, FigureFactory] = {}
    bin_count = binning.get_model_bin_count(model)
    for number, finding in enumerate(verdict.reported_findings, 1):  # numbered as in metrics["worst_places"]
        if finding.observable or finding.constraint:
            factories[f"place {number}"] = partial(profiles.plot_finding, searched, finding, bin_count)
    for group, comparisons in comparison_groups.items():
        after_label = "Reweighted" if group == "condition" else "Corrected"
        for name, comparison in comparisons.items():
            factories[f"{group} {name}"] = partial(plot.comparison, comparison, name, after=after_label)

    factories["classifier"] = partial(figures.plot_classifier_tests, tests, header.inputs)
    displacements = compute_displacements(header, tested.mc, tested.corrected)
    factories["movement"] = partial(figures.plot_displacements, displacements)
    factories["smoothed inputs"] = partial(figures.plot_normal_scores, model, tested)
    if len(header.inputs) > 1:
        factories["correlations"] = partial(figures.plot_correlation_differences, correlations, header.inputs)
    if header.conditions:
        conditions = profiles.slice_conditions(searched)
        for observable in verdict.observables[: len(header.features)]:
            factories[f"profile {observable.name}"] = partial(profiles.plot_profiles, searched, conditions, observable)
    if "fits" in header.provenance:
        factories["losses"] = partial(figures.plot_loss_curves, header.provenance["fits"])
    return factories
