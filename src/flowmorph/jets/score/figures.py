"""Histograms and figures of generated and reference jets, after figures 1 and 2 of Käch et al."""

from __future__ import annotations

from collections.abc import Mapping

import hist
import numpy as np
from matplotlib.figure import Figure

from flowmorph import plot
from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import ETA, PHI, PT
from flowmorph.jets.score.metrics.evaluation import Observables
from flowmorph.report.histograms import AFTER, DATA, Comparison

BIN_COUNT = 40
TAIL_FRACTION = 2e-4  # of the reference that lies beyond each end of an axis
_LEGEND_LABELS = plot.LegendLabels({DATA: "Reference", AFTER: "Generated"}, ratio="Gen. / ref.")


def make_inclusive_histograms(reference: Observables, generated: Observables) -> dict[str, Comparison]:
    """Histogram the relative eta, phi and pT of all particles, and the relative jet mass, as in figure 1."""
    reference_particles = reference.get_constituents()
    generated_particles = generated.get_constituents()
    return {
        "eta_rel": _make_comparison(reference_particles[ETA], generated_particles[ETA]),
        "phi_rel": _make_comparison(reference_particles[PHI], generated_particles[PHI]),
        "pt_rel": _make_comparison(reference_particles[PT], generated_particles[PT], logarithmic=True),
        "mass_rel": _make_comparison(reference.mass, generated.mass),
    }


def make_substructure_histograms(reference: Observables, generated: Observables) -> dict[str, Comparison]:
    """Histogram the multiplicity, and the N-subjettiness ratios tau2 / tau1 and tau3 / tau2."""
    slot_count = reference.jets.particles.shape[1]
    multiplicity_axis = hist.axis.Regular(slot_count, 0.5, slot_count + 0.5, name="value")
    reference_tau21, reference_tau32, _ = reference.substructure[:, -3:].T
    generated_tau21, generated_tau32, _ = generated.substructure[:, -3:].T
    return {
        "multiplicity": _fill_comparison(multiplicity_axis, reference.jets.counts, generated.jets.counts),
        "tau21": _make_comparison(reference_tau21, generated_tau21),
        "tau32": _make_comparison(reference_tau32, generated_tau32),
    }


def draw_comparisons(
    comparisons: Mapping[str, Comparison], *, columns: int = 2, look: plot.Look = plot.DEFAULT_LOOK
) -> Figure:
    """Draw one panel for each named comparison, in a grid of `columns` columns and in the style `look`."""
    return plot.comparisons(comparisons, words=_LEGEND_LABELS, columns=columns, look=look)


def draw_mass_panels(
    reference: Observables, generated: Mapping[str, Observables], *, look: plot.Look = plot.DEFAULT_LOOK
) -> Figure:
    """Draw the relative mass of each named sample in `generated` against that of `reference`, as in figure 2."""
    comparisons = {
        f"mass_rel, {name}": _make_comparison(reference.mass, sample.mass) for name, sample in generated.items()
    }
    return draw_comparisons(comparisons, columns=3, look=look)


def _make_comparison(reference: Array, generated: Array, *, logarithmic: bool = False) -> Comparison:
    low, high = np.quantile(reference, [TAIL_FRACTION, 1 - TAIL_FRACTION]).tolist()
    transform = hist.axis.transform.log if logarithmic else None
    axis = hist.axis.Regular(BIN_COUNT, low, max(high, low + 1e-6), name="value", transform=transform)
    return _fill_comparison(axis, reference, generated)


def _fill_comparison(axis: hist.axis.Regular, reference: Array, generated: Array) -> Comparison:
    comparison = Comparison.empty(axis, stages=(DATA, AFTER))
    comparison.fill(DATA, reference, np.ones(len(reference)))
    comparison.fill(AFTER, generated, np.ones(len(generated)))
    return comparison
