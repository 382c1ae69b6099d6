"""Estimate the header, the flow's tables and the reflection symmetry from the training jets, before the fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, FlowmorphError
from flowmorph.jets.data.kinematics import ETA, PHI, PT, compute_axis_offset
from flowmorph.jets.data.particle_types import PHOTON
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.flows.coupling.flow import PADDING_NOISE
from flowmorph.jets.model.header import CONSTITUENT_PT_FRACTION, JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.jets.train.store import JetStore
from flowmorph.modelfile import limits

SEQUENTIAL_SIZES = {"hidden": 128, "blocks": 2, "bins": 12, "couplings": 0, "tail_bound": 4.0}
# The small end of the paper's ranges, which does best in minutes of training on a CPU.
COUPLING_SIZES = {"hidden": 128, "blocks": 3, "bins": 5, "couplings": 10, "tail_bound": 6.0}
MIN_COMPONENT_WIDTH = 0.005  # particles in one calorimeter cell coincide, so the likelihood would be unbounded at 0
MAX_PARENTS = 80
NEUTRAL_PION_MASS_GEV = 0.13498
LHC_ENERGY_GEV = 14_000  # a median pT above it must be in MeV
# The ratio of the 95th to the 5th percentile of the jets' pT, above which a flow must be conditioned on the pT.
MAX_PT_RATIO = 2.0
COMPLETENESS_TOLERANCE = 2e-3  # on the 99th percentile of the difference between a jet and the sum of its particles


def build_header(
    store: JetStore, jets: Jets, variant: str, sizes: Mapping[str, float], source_header: JetHeader | None
) -> JetHeader:
    """Build and validate the header of a new model.

    Args:
        store: All training jets, which provide the ranges.
        jets: A random sample of them, which provides the quantiles.
        variant: The kind of flow.
        sizes: Overrides of the variant's default sizes.
        source_header: The header of a model to warm-start from, whose sizes and units are reused.

    Returns:
        The header, without provenance.

    Raises:
        FlowmorphError: If all particles lie on their jet's axis, or a size is invalid.
        ConfigError: If `sizes` gives too many weights.
    """
    is_sequential = variant == "sequential"
    radii = jets.radii
    if not radii.any():
        raise FlowmorphError("every particle lies on its jet's axis: eta_rel and phi_rel are all 0.")
    jet_pt = np.ones(len(jets)) if jets.pt is None else jets.pt

    default_sizes = SEQUENTIAL_SIZES if is_sequential else COUPLING_SIZES
    radius_unit = float(np.median(radii[radii > 0]))
    pt_unit = float(np.median(jet_pt))
    if source_header:
        default_sizes = {name: getattr(source_header, name) for name in default_sizes}
        radius_unit = source_header.radius
        if source_header.context and source_header.pt_range:
            pt_unit = source_header.pt_unit

    min_eta, max_eta = store.ranges["eta"]
    if is_symmetric(jets):
        max_eta = max(abs(min_eta), abs(max_eta))
        min_eta = -max_eta

    pion_mass = 0.0
    if is_sequential and PHOTON in store.pdg_ids and jets.pt is not None:
        is_mev = np.median(jet_pt) > LHC_ENERGY_GEV
        pion_mass = NEUTRAL_PION_MASS_GEV * 1000 if is_mev else NEUTRAL_PION_MASS_GEV

    fields = {
        "variant": variant,
        "particles": store.slot_count,
        **default_sizes,
        **sizes,
        "radius": radius_unit,
        "pt_unit": pt_unit,
        "widest": store.ranges["radius"][1],
        "softest": store.ranges["relative_pt"][0],
        "mass_range": store.ranges["mass"],
        "pt_range": None if jets.pt is None else _round_outwards(*store.ranges["pt"], digits=3),
        "eta_range": None if jets.eta is None else _round_outwards(min_eta, max_eta, digits=2),
        "takes_pt": is_sequential or bool(np.quantile(jet_pt, 0.95) <= MAX_PT_RATIO * np.quantile(jet_pt, 0.05)),
        "sampler": "density" if is_sequential else "tables",
        "labels": store.labels,
        "types": sorted(store.pdg_ids) if is_sequential else [],
        "threshold": _estimate_pt_threshold(jets, jet_pt, store.ranges["absolute_pt"][0]),
        "edge": float(np.quantile(radii[radii > 0], 0.999)),
        "min_width": MIN_COMPONENT_WIDTH,
        "parents": MAX_PARENTS,
        "pion_mass": pion_mass,
        "whole": is_sequential and _has_all_constituents(jets),
    }
    header = JetHeader.from_json(fields, "cannot train this flow")
    weight_count = sum(math.prod(shape) for shape in header.weight_shapes.values())
    if weight_count > limits.MAX_JET_WEIGHTS:
        raise ConfigError(
            f"sizes={dict(sizes)} gives {weight_count:,} weights, and the limit is {limits.MAX_JET_WEIGHTS:,}."
        )
    return header


def _estimate_pt_threshold(jets: Jets, jet_pt: Array, min_particle_pt: float) -> float:
    """Estimate the particles' pT threshold, by reflecting their 0.1% quantile about their minimum.

    At a true threshold the two nearly coincide. In a sparse tail they do not, and another sample has softer particles.
    """
    relative_pt = jets.particles[..., PT]
    particle_pt = (relative_pt * jet_pt[:, None])[relative_pt > 0]
    return float(np.clip(2 * min_particle_pt - np.quantile(particle_pt, 1e-3), 0, 0.998 * min_particle_pt))


def _round_outwards(low: float, high: float, *, digits: int) -> tuple[float, float]:
    """Round a range outwards to significant `digits`, so that a sample cut at 200 GeV includes 200 GeV."""
    rounded_low = Context(digits, ROUND_FLOOR).create_decimal(f"{low:.6g}")
    rounded_high = Context(digits, ROUND_CEILING).create_decimal(f"{high:.6g}")
    return float(rounded_low), float(rounded_high)


def _has_all_constituents(jets: Jets) -> bool:
    """Return whether the particles sum to their jet's pT and axis."""
    eta, phi, pt = np.moveaxis(jets.particles, 2, 0)
    axis_offsets = compute_axis_offset(eta, phi, pt, np.zeros(1) if jets.eta is None else jets.eta)
    deviations = np.abs([*axis_offsets, jets.conditions()[CONSTITUENT_PT_FRACTION] - 1]).max(axis=0)
    return bool(np.quantile(deviations, 0.99) < COMPLETENESS_TOLERANCE)


def build_flow_tables(jets: Jets, header: JetHeader, seed: int, source: JetModel | None) -> dict[str, Array]:
    """Build the flow's arrays that are not trained.

    Args:
        jets: A random sample of the training jets.
        header: The model's header.
        seed: Seeds a coupling flow's masks.
        source: A model to warm-start from. A coupling flow reuses its tables, because its weights depend on them.

    Returns:
        The arrays of `header.table_shapes`.
    """
    if header.is_sequential:
        return {"warp": _build_radial_warp(jets, header)}
    if source:
        return {name: source.arrays[name] for name in header.table_shapes}
    return _build_coupling_tables(jets, header, seed)


def _build_radial_warp(jets: Jets, header: JetHeader) -> Array:
    """Return the radii and warped radii (2, n_knots) of a piecewise-linear map, in units of `header.radius`.

    It is the identity for the inner 95% of the particles, and stretches the rest to a survival function of r^-6.
    """
    tail_fractions = np.array([0.05, 0.02, 0.01, 0.003, 0.001, 0.0001])
    separations = 1e-3 * np.arange(1, len(tail_fractions) + 1)  # keep equal quantiles apart
    knots = np.quantile(jets.radii, 1 - tail_fractions) / header.radius + separations
    target_knots = knots[0] * (tail_fractions / tail_fractions[0]) ** (-1 / 6)
    slopes = np.clip(np.diff(target_knots) / np.diff(knots), 1, 30)
    intervals = np.diff(knots, prepend=0, append=100 * knots[-1])
    warped_knots = np.cumsum(intervals * [1, *slopes, max(slopes[-1], 10)])
    return np.pad([np.cumsum(intervals), warped_knots], ((0, 0), (1, 0))).astype(np.float32)


def _build_coupling_tables(jets: Jets, header: JetHeader, seed: int) -> dict[str, Array]:
    """Return the moments that standardize the inputs, and random half-masks in complementary pairs."""
    dimension_count = 3 * header.particles
    rng = np.random.default_rng(seed)
    ranks = [rng.permutation(dimension_count) for _ in range(header.couplings)]
    for index in range(1, header.couplings, 2):
        ranks[index] = dimension_count - 1 - ranks[index - 1]
    return {
        "slot_moments": _compute_moments(jets.particles.reshape(len(jets), dimension_count), PADDING_NOISE),
        "condition_moments": _compute_moments(jets.conditions()[:2].T, np.array([1e-6, 1.0])),
        "masks": np.array(ranks) >= dimension_count // 2,
    }


def _compute_moments(values: Array, min_std: Array | float) -> Array:
    """Return each column's mean and standard deviation, with `min_std` added to the latter in quadrature."""
    mean = values.mean(axis=0, dtype=np.float64)
    std = np.hypot(values.std(axis=0, dtype=np.float64), min_std)
    return np.array([mean, std], np.float32)


def is_symmetric(jets: Jets) -> bool:
    """Return whether the distribution of `jets` is invariant under reflections in eta and phi, unlike aligned jets.

    This is a sign test at 5 sigma on quantities that a reflection negates: eta, phi and eta × phi of the five leading
    particles, and the first and third pT-weighted moments.
    """
    leading_eta, leading_phi = jets.particles[:, :5, ETA], jets.particles[:, :5, PHI]
    quantities = [leading_eta, leading_phi, leading_eta * leading_phi]
    for axis in (ETA, PHI):
        for power in (1, 3):
            quantities.append((jets.particles[..., PT] * jets.particles[..., axis] ** power).sum(axis=1))
    sign_sums = np.sign(np.column_stack(quantities)).sum(axis=0)
    return bool((np.abs(sign_sums) < 5 * np.sqrt(len(jets))).all())
