"""Compare the multiplicity, the mass and the particle composition of two samples, in ranges of the jet pT."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.stats import ks_2samp, kstwobign

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.score.metrics.distances import Measurement
from flowmorph.jets.score.metrics.evaluation import Observables

DEFAULT_RANGE_COUNT = 3
MIN_JETS_PER_RANGE = 20


class MeasurementPair(NamedTuple):
    """One quantity, measured in both samples."""

    generated: Measurement
    reference: Measurement


class PtRange(NamedTuple):
    """The comparison in one range of the jet pT. The errors treat jets, not particles, as independent.

    The field names are the keys of `by_pt` in metrics.json.

    Attributes:
        pt: the lower and upper edge, or None for the inclusive sample.
        jets: the number of generated jets and of reference jets.
        multiplicity: the mean number of particles in a jet.
        mass_distance: the Kolmogorov-Smirnov statistic of the constituent mass. Its error is its standard deviation
            under the null hypothesis.
        mass_distance_floor: its mean under the null hypothesis.
        shares: the fraction of all particles that has each PDG id. It is empty unless both samples have types.
    """

    pt: tuple[float, float] | None
    jets: tuple[int, int]
    multiplicity: MeasurementPair
    mass_distance: Measurement
    mass_distance_floor: float
    shares: dict[int, MeasurementPair]


class _Sample(NamedTuple):
    jets: Jets
    mass: Array  # of the constituents' sum: absolute if both samples have a jet pT, and otherwise relative

    def select_pt_range(self, low: float, high: float) -> _Sample:
        pt = np.asarray(self.jets.pt)
        is_selected = (pt >= low) & (pt < high)
        return _Sample(self.jets[is_selected], self.mass[is_selected])


def check_pt_edges(pt_edges: Sequence[float] | None) -> None:
    """Raise a `ConfigError` unless `pt_edges` is None, or has at least two strictly increasing values."""
    if pt_edges is not None and not (len(pt_edges) > 1 and (np.diff(pt_edges) > 0).all()):
        raise ConfigError(f"pt_edges must have at least two edges in increasing order, not {list(pt_edges)}.")


def compare_by_pt(
    reference: Observables, generated: Observables, pt_edges: Sequence[float] | None = None
) -> list[PtRange]:
    """Compare two samples inclusively, and in ranges of the jet pT.

    Args:
        reference: the reference sample.
        generated: the generated sample.
        pt_edges: the edges of the ranges. The default is the tertiles of the reference.

    Returns:
        The inclusive comparison, followed by each range in which both samples have `MIN_JETS_PER_RANGE` jets. There
        are no ranges unless both samples have a jet pT.

    Raises:
        ConfigError: if `pt_edges` is set, and a sample has no jet pT.
    """
    reference_pt = _get_jet_pt(reference.jets)
    generated_pt = _get_jet_pt(generated.jets)
    if reference_pt is None or generated_pt is None:
        if pt_edges is not None:
            raise ConfigError(f"pt_edges={list(pt_edges)} needs the jets' pT in both samples.")
        return [
            _compare_samples(None, _Sample(reference.jets, reference.mass), _Sample(generated.jets, generated.mass))
        ]

    reference_sample = _Sample(reference.jets, reference.mass * reference_pt)
    generated_sample = _Sample(generated.jets, generated.mass * generated_pt)
    edges = np.quantile(reference_pt, np.linspace(0, 1, DEFAULT_RANGE_COUNT + 1)) if pt_edges is None else pt_edges
    comparisons = [_compare_samples(None, reference_sample, generated_sample)]
    for low, high in pairwise(edges):
        reference_range = reference_sample.select_pt_range(low, high)
        generated_range = generated_sample.select_pt_range(low, high)
        if min(len(reference_range.jets), len(generated_range.jets)) >= MIN_JETS_PER_RANGE:
            comparisons.append(_compare_samples((float(low), float(high)), reference_range, generated_range))
    return comparisons


def _get_jet_pt(jets: Jets) -> Array | None:
    """Return the jet pT, or None if it is missing or is the placeholder 1 of a generated file."""
    if jets.pt is None or (jets.pt == 1).all():
        return None
    return jets.pt


def _compare_samples(pt_range: tuple[float, float] | None, reference: _Sample, generated: _Sample) -> PtRange:
    reference_count = len(reference.jets)
    generated_count = len(generated.jets)
    # Under the null hypothesis, the KS statistic divided by this scale follows the Kolmogorov distribution.
    ks_scale = np.sqrt(1 / generated_count + 1 / reference_count)
    ks_statistic = ks_2samp(generated.mass, reference.mass, method="asymp").statistic
    return PtRange(
        pt=pt_range,
        jets=(generated_count, reference_count),
        multiplicity=MeasurementPair(
            generated=_estimate_ratio(generated.jets.counts, np.ones(generated_count)),
            reference=_estimate_ratio(reference.jets.counts, np.ones(reference_count)),
        ),
        mass_distance=Measurement(float(ks_statistic), float(kstwobign.std() * ks_scale)),
        mass_distance_floor=float(kstwobign.mean() * ks_scale),
        shares=_compare_type_fractions(reference.jets, generated.jets),
    )


def _compare_type_fractions(reference: Jets, generated: Jets) -> dict[int, MeasurementPair]:
    if reference.pdg_id is None or generated.pdg_id is None:
        return {}
    reference_counts = reference.counts
    generated_counts = generated.counts
    pdg_ids = np.union1d(np.unique(reference.pdg_id), np.unique(generated.pdg_id))
    return {
        pdg_id: MeasurementPair(
            generated=_estimate_ratio((generated.pdg_id == pdg_id).sum(axis=1), generated_counts),
            reference=_estimate_ratio((reference.pdg_id == pdg_id).sum(axis=1), reference_counts),
        )
        for pdg_id in pdg_ids[pdg_ids != 0].tolist()
    }


def _estimate_ratio(numerators: Array, denominators: Array) -> Measurement:
    """Return r = sum(a) / sum(b) over the jets, with the delta-method error ||a - r b|| / sum(b)."""
    total = max(denominators.sum(), 1)
    ratio = numerators.sum() / total
    return Measurement(float(ratio), float(np.linalg.norm(numerators - ratio * denominators) / total))
