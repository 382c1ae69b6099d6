"""`JetScores`: the metrics of a comparison, as a text table and as an HTML report."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flowmorph import plot
from flowmorph.aliases import StrPath
from flowmorph.jets.score import figures
from flowmorph.jets.score.breakdown import MeasurementPair, PtRange
from flowmorph.jets.score.metrics.distances import Measurement
from flowmorph.jets.score.metrics.evaluation import Observables
from flowmorph.report import page


class MetricFormat(NamedTuple):
    """The heading of a metric in a table, and the unit in which the literature quotes it."""

    heading: str
    unit: float = 1.0


METRIC_FORMATS = {
    "w1m": MetricFormat("W1M", 1e-3),
    "w1m_all": MetricFormat("W1M, all jets at once", 1e-3),
    "w1p": MetricFormat("W1P", 1e-3),
    "w1efp": MetricFormat("W1EFP", 1e-5),
    "fpnd": MetricFormat("FPND"),
    "fpnd_jetnet": MetricFormat("FPND against JetNet"),
    "cov": MetricFormat("COV"),
    "mmd": MetricFormat("MMD"),
    "fpd": MetricFormat("FPD", 1e-3),
    "kpd": MetricFormat("KPD", 1e-6),
    "auc": MetricFormat("AUC"),
    "particle_auc": MetricFormat("AUC on particles"),
}

_Row = tuple[str, str, str]
_METRIC_TABLE_HEADER = ("metric", "generated", "floor")
_PT_TABLE_HEADER = ("", "generated", "reference")


@dataclass(frozen=True, repr=False)
class JetScores:
    """The result of `score_jets`. Printing it gives a table, and `scores[metric]` is `scores.values[metric]`.

    Attributes:
        values: the `value` and `error` of each metric, by name.
        floors: the same under the null hypothesis, which is what a perfect generator would score.
        real: the reference sample, whose `jets` are those that were compared.
        generated: the generated sample.
        device: the name of the torch device that ran ParticleNet.
        by_pt: the multiplicity, the mass and the particle composition of both samples: first inclusively, and then in
            ranges of the jet pT.
    """

    values: Mapping[str, Measurement]
    floors: Mapping[str, Measurement]
    real: Observables
    generated: Observables
    device: str
    by_pt: Sequence[PtRange]

    def __getitem__(self, metric: str) -> Measurement:
        return self.values[metric]

    def __repr__(self) -> str:
        metric_table = _format_table([_METRIC_TABLE_HEADER, *self._make_metric_rows()])
        pt_table = _format_table([_PT_TABLE_HEADER, *self._make_pt_rows()])
        return f"{self._format_caption()}\n{metric_table}\n\n{pt_table}"

    def write(self, output: StrPath, look: plot.Look = plot.DEFAULT_LOOK) -> None:
        """Write index.html, metrics.json, histograms.root and figures/.

        Args:
            output: the output directory.
            look: the plot style.
        """
        document = page.Page("Scores of generated jets")
        document.add_paragraph(self._format_caption())
        document.add_table(_METRIC_TABLE_HEADER, self._make_metric_rows())
        document.add_section(
            "By pT and type",
            "For the KS distance of the mass, the last column is its expected value under the null hypothesis.",
        )
        document.add_table(_PT_TABLE_HEADER, self._make_pt_rows())

        inclusive = figures.make_inclusive_histograms(self.real, self.generated)
        substructure = figures.make_substructure_histograms(self.real, self.generated)
        figure_by_name = {
            "inclusive": figures.draw_comparisons(inclusive, look=look),
            "mass": figures.draw_mass_panels(self.real, {"generated": self.generated}, look=look),
            "substructure": figures.draw_comparisons(substructure, columns=3, look=look),
        }
        document.add_section(
            "Distributions",
            "Particle-level and jet-level distributions. The first and last bins include the underflow and overflow.",
        )
        for name, figure in figure_by_name.items():
            with look.apply_style():  # matplotlib creates the ticks while it saves the figure
                document.add_figure(name, name, figure)

        histograms = {
            f"{name}/{stage}": comparison.continuum[{"stage": stage}]
            for name, comparison in (inclusive | substructure).items()
            for stage in comparison.stages
        }
        document.write(Path(output), self._make_metrics_json(), histograms)

    def _format_caption(self) -> str:
        return (
            f"{len(self.generated):,} jets against {len(self.real):,} reference jets, of up to "
            f"{self.real.jets.particles.shape[1]} particles. The floor is the reference's score against itself."
        )

    def _make_metrics_json(self) -> dict[str, Any]:
        metrics: dict[str, Any] = {"jets": len(self.generated), "reference_jets": len(self.real), "device": self.device}
        for name, (value, error) in self.values.items():
            floor = self.floors[name]
            metrics[name] = {"value": value, "error": error, "floor": floor.value, "floor_error": floor.error}
        metrics["by_pt"] = [_to_json(pt_range) for pt_range in self.by_pt]
        return metrics

    def _make_metric_rows(self) -> list[_Row]:
        rows = []
        for name, measurement in self.values.items():
            heading, unit = METRIC_FORMATS[name]
            if unit != 1:
                heading += f" / 1e{math.log10(unit):.0f}"
            rows.append((heading, format_metric(name, measurement), format_metric(name, self.floors[name])))
        return rows

    def _make_pt_rows(self) -> list[_Row]:
        rows = []
        for pt_range in self.by_pt:
            heading = "pT {:.4g} to {:.4g}".format(*pt_range.pt) if pt_range.pt else "all jets"
            generated_count, reference_count = pt_range.jets
            rows.append((heading, f"{generated_count:,}", f"{reference_count:,}"))
            rows.append(_make_pair_row("  multiplicity", pt_range.multiplicity))
            mass_distance = _format_with_error(*pt_range.mass_distance)
            rows.append(("  KS distance of the mass", mass_distance, f"{pt_range.mass_distance_floor:.4f}"))
            for pdg_id, fractions in pt_range.shares.items():
                rows.append(_make_pair_row(f"  share of pdgId {pdg_id}", fractions))
        return rows


def format_metric(metric: str, measurement: Measurement) -> str:
    """Format `measurement` as "value ± error", in the unit that `METRIC_FORMATS` has for `metric`."""
    unit = METRIC_FORMATS[metric].unit
    return _format_with_error(measurement.value / unit, measurement.error / unit)


def _format_with_error(value: float, error: float) -> str:
    """Round to two significant digits of the error, with at most four decimals."""
    decimals = min(max(1 - math.floor(math.log10(error or 1)), 0), 4)
    return f"{value:.{decimals}f} ± {error:.{decimals}f}"


def _make_pair_row(heading: str, pair: MeasurementPair) -> _Row:
    return heading, _format_with_error(*pair.generated), _format_with_error(*pair.reference)


def _format_table(rows: Sequence[_Row]) -> str:
    return "\n".join(f"{heading:<28}{left:>18}{right:>18}" for heading, left, right in rows)


def _to_json(value: Any) -> Any:
    """Convert named tuples and dicts to dicts with string keys, recursively."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    return value
