"""The text and the tables of a correction's report."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.validation.document import FigureAdder
from flowmorph.correction.validation.findings import FAMILYWISE_ERROR_RATE, TITLE_BY_KIND
from flowmorph.correction.validation.formatting import format_p_value
from flowmorph.correction.validation.verdict import CLOSES, FAILS, INCONCLUSIVE
from flowmorph.report.page import Page

Metrics = Mapping[str, Any]
TONE_BY_OUTCOME = {CLOSES: "good", FAILS: "bad", INCONCLUSIVE: "unsure"}
MIN_REPORTED_FRACTION = 0.05  # of the rows that are excluded, or outside the training distribution
_SAMPLE_NAMES = {"mc": "simulation", "data": "data"}
_CUTFLOW_TITLES = {
    "read": "Read",
    "selected": "Selected",
    "non_finite": "Not finite",
    "other_part": "Training rows",
    "over_max_rows": "Over max_rows",
    "outside_common_range": "Outside the common range",
    "used": "Held out",
    "effective_rows": "Effective",
}


def format_verdict(metrics: Metrics) -> str:
    """Summarise a report's `metrics` in a few sentences."""
    if metrics["verdict"] == FAILS:
        sentences = [f"The correction does not close. {metrics['worst_places'][0]['text']}."]
    elif metrics["verdict"] == INCONCLUSIVE:
        sentences = [f"The verdict is inconclusive: no test fails, but {metrics['inconclusive_because']}."]
    else:
        sentences = ["The correction closes: no test shows a significant difference from data."]
    for sample, fraction in metrics["share_left_out"].items():
        if fraction > MIN_REPORTED_FRACTION:
            sentences.append(
                f"{fraction:.0%} of the {_SAMPLE_NAMES[sample]} could not be compared, because the other sample does "
                "not cover its conditions or an input is missing."
            )
    sentences.append(
        f"The classifier's AUC goes from {metrics['auc_before']:.3f} to {metrics['auc_after']:.3f} ± "
        f"{metrics['auc_after_error']:.3f}. The smallest inclusive shift of a feature that these rows could detect is "
        f"{metrics['smallest_visible_shift_sigma']:.2g} sigma."
    )
    return " ".join(sentences)


def add_sections(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    """Add all sections of a report to a page.

    Args:
        page: The page.
        metrics: The content of `metrics.json`.
        add_figures: Adds the figures of a group to `page`.
    """
    page.add_verdict(format_verdict(metrics), TONE_BY_OUTCOME[metrics["verdict"]])
    page.add_navigation()
    if metrics["worst_places"]:
        _add_findings_section(page, metrics, add_figures)
    _add_tests_section(page, metrics)
    _add_features_section(page, metrics, add_figures)
    if metrics["derived"]:
        _add_derived_section(page, metrics, add_figures)
    _add_classifier_section(page, metrics, add_figures)
    if len(metrics["features"]) + len(metrics["conditions"]) > 1:
        _add_correlations_section(page, metrics, add_figures)
    if metrics["conditions"]:
        _add_condition_sections(page, metrics, add_figures)
    add_displacement_section(page, metrics, add_figures)
    _add_training_section(page, add_figures)
    _add_cutflow_section(page, metrics)


def _add_findings_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    page.add_section(
        "Significant differences",
        "Each statement compares the corrected simulation with data. A shift is in units of the observable's standard "
        "deviation (sigma). The plots include training rows, and the region is shaded.",
    )
    for number, finding in enumerate(metrics["worst_places"], 1):
        page.add_subheading(finding["text"], f"global p {format_p_value(finding['p_value'], '= ')}")
        add_figures(f"place {number}")


def _add_tests_section(page: Page, metrics: Metrics) -> None:
    min_shift = metrics["smallest_visible_shift_sigma"]
    page.add_section(
        "Tests",
        f"The correction fails if any global p-value is below {FAMILYWISE_ERROR_RATE}. To correct for the "
        "look-elsewhere effect, each local p-value is multiplied by a trials factor that covers all tests together. "
        "The local significances include the statistical uncertainty of the training. Training rows can reveal a "
        "failure, but only held-out rows confirm closure. These would detect a shift of "
        f"{min_shift:.2g} sigma in all objects, and one of about {12 * min_shift:.2g} sigma in 1% of them.",
    )
    rows = [
        [
            TITLE_BY_KIND[kind],
            finding["text"],
            f"{finding['sigma']:.1f}",
            f"{finding['trials_factor']:.2g}",
            format_p_value(finding["p_value"]),
        ]
        for kind, finding in metrics["tests"].items()
    ]
    titles = ["Test", "Most significant difference", "Local significance (σ)", "Trials factor", "Global p-value"]
    page.add_table(titles, rows, text_columns=2)
    if metrics["relations"]:
        page.add_paragraph(f"These constraints hold in data: {'; '.join(metrics['relations'])}.")


def _add_features_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    text = (
        "Simulation is reweighted to the data's conditions, before and after the correction. Point masses are in the "
        "narrow panels, and the end bins include the overflow. Arrows mark ratios outside the panel. The grey band is "
        "the data's statistical uncertainty, and the error bars are the simulation's."
    )
    if metrics["replicas"]:
        text += " After the correction, they include the uncertainty from the bootstrap replicas."
    page.add_section("Features", text)
    add_figures("feature")
    _add_chi_square_table(page, "Feature", metrics["features"])
    page.add_paragraph(
        "On these rows, the statistical uncertainty of the training increases the expected χ² of a correct model by a "
        f"factor of {metrics['training_noise_factor']:.1f}. The p-values include this factor."
    )


def _add_derived_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    page.add_section(
        "Derived quantities",
        "Each is recomputed from the corrected features. Down and Up are the systematic variations of the correction.",
    )
    add_figures("derived")
    _add_chi_square_table(page, "Quantity", metrics["derived"])
    add_efficiency_table(page, metrics["derived"], {"data": "Data", "before": "Simulation", "after": "Corrected"})


def _add_classifier_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    page.add_section(
        "Classifier two-sample test",
        "A boosted decision tree is trained on all features and conditions to separate data from simulation, and is "
        "evaluated on held-out rows. An input whose contribution to the score is beyond the dotted line at 3σ is "
        "mismodelled. These p-values are local, and do not include the statistical uncertainty of the training.",
    )
    rows = []
    for key, title in {"before": "Before", "after": "After", "conditions": "Conditions only"}.items():
        if f"auc_{key}" in metrics:
            auc = f"{metrics[f'auc_{key}']:.4f} ± {metrics[f'auc_{key}_error']:.4f}"
            rows.append([title, auc, format_p_value(metrics[f"p_value_{key}"])])
    page.add_table(["", "AUC", "Local p-value"], rows)
    add_figures("classifier")


def _add_correlations_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    largest = metrics["largest_correlation_difference"]
    page.add_section(
        "Correlations",
        "The largest difference between the Spearman rank correlations of simulation and data goes from "
        f"{largest['before']:.3f} to {largest['after']:.3f}.",
    )
    add_figures("correlations")


def _add_condition_sections(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    page.add_section(
        "Profiles",
        "The 10%, 50% and 90% quantiles of each feature's continuous part, or a discrete feature's mean, with their "
        "statistical uncertainties. Each condition is binned in deciles, with finer bins in its tails, and all bins "
        "are drawn equally wide. The profiles include training rows.",
    )
    add_figures("profile")
    page.add_section(
        "Conditions",
        f"After reweighting, the simulation's effective sample size is {metrics['reweighted_effective_rows']:,.0f}. "
        "These weights are used only in this report.",
    )
    add_figures("condition")


def add_displacement_section(page: Page, metrics: Metrics, add_figures: FigureAdder) -> None:
    """Add the section on the size of the correction. The arguments are those of `add_sections`."""
    page.add_section(
        "Size of the correction",
        f"{Counts(**metrics['objects'])}. σ is the width of a feature's continuous part. A change to or from a "
        "sentinel value, such as -999, counts only in the last two columns of the table.",
    )
    add_figures("movement")
    rows = [
        [
            name,
            f"{feature['mean_move_sigma']:.3f}",
            f"{feature['share_leaving_a_mass']:.2%}",
            f"{feature['share_entering_a_mass']:.2%}",
        ]
        for name, feature in metrics["features"].items()
    ]
    page.add_table(["Feature", "Mean |shift| (σ)", "Leaving a point mass", "Entering a point mass"], rows)


def _add_training_section(page: Page, add_figures: FigureAdder) -> None:
    page.add_section(
        "Training",
        "The flow's inputs are the normal scores of each feature's continuous part, from a quantile table for each "
        "sample. Point masses are modelled as discrete components, and are not drawn.",
    )
    add_figures("smoothed inputs")
    add_figures("losses")


def _add_cutflow_section(page: Page, metrics: Metrics) -> None:
    if metrics["rows_are_unseen"]:
        usage = "Training rows are used only to search for differences, and in the profiles."
    else:
        usage = "Training rows are used throughout, because there are too few held-out rows."
    page.add_section("Cutflow", f"{usage} The model's digest is {metrics['model']}.")
    rows = [
        [_SAMPLE_NAMES[sample].capitalize(), *(f"{cutflow[key]:,.0f}" for key in _CUTFLOW_TITLES)]
        for sample, cutflow in metrics["samples"].items()
    ]
    page.add_table(["", *_CUTFLOW_TITLES.values()], rows)


def add_efficiency_table(page: Page, quantities: Metrics, title_by_stage: Mapping[str, str]) -> None:
    """Add a table with one row for each cut, if there is any.

    Args:
        page: The page.
        quantities: The metrics of each quantity, with their "efficiencies".
        title_by_stage: The stages to show with their statistical uncertainties, and their column titles.
    """
    rows = []
    for name, quantity in quantities.items():
        for efficiency in quantity["efficiencies"]:
            row = [f"{name} > {efficiency['cut']:g}"]
            row += [f"{efficiency[stage]['value']:.2%} ± {efficiency[stage]['error']:.2%}" for stage in title_by_stage]
            row += [f"{efficiency[stage]['value']:.2%}" for stage in ("down", "up")]
            replica_error = efficiency["replica_error"]
            row.append("no replicas" if replica_error is None else f"± {replica_error:.2%}")
            rows.append(row)
    if rows:
        page.add_table(["Efficiency", *title_by_stage.values(), "Down", "Up", "Replicas"], rows)


def _add_chi_square_table(page: Page, title: str, quantities: Metrics) -> None:
    rows = []
    for name, quantity in quantities.items():
        chi_squares = [f"{quantity[stage]['chi2']:,.0f} / {quantity[stage]['ndf']}" for stage in ("before", "after")]
        rows.append([name, *chi_squares, format_p_value(quantity["after"]["p_value"])])
    page.add_table([title, "χ²/ndf before", "χ²/ndf after", "Local p-value after"], rows)
