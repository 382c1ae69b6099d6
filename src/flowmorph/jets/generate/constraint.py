"""Rescale the sequential flow's jets so that they have exactly the mass and the pT that they were conditioned on."""

from __future__ import annotations

import numpy as np

from flowmorph.jets.data.kinematics import ETA, PHI, PT, compute_axis_offset, compute_squared_mass_and_pt
from flowmorph.jets.model.header import JetHeader
from flowmorph.runtime.arrays import AnyArray, get_array_namespace, make_contiguous

# Tolerances on logarithms. The first two are ten times the smearing of the conditions in training.
ANGLE_SCALE_TOLERANCE = 0.1
PT_SCALE_TOLERANCE = 0.02
MAX_RADIUS_TOLERANCE = 0.05  # of a jet's largest radius over the largest in the training sample
MIN_PT_TOLERANCE = 0.7  # of the lowest pT in the training sample over a jet's lowest

MASS_RELATIVE_TOLERANCE = 2e-5
ITERATION_COUNT = 3  # each iteration gains two to three digits of the mass


@np.errstate(all="ignore")
def constrain_jets(particles: AnyArray, values: AnyArray, header: JetHeader) -> AnyArray:
    """Scale the angles and the pTs of the particles in place, to match the mass and the constituent pT fraction.

    The ratio mass / pT is independent of the pT scale and nearly proportional to the angular scale. The angular scale
    is therefore found first, by fixed-point iteration, and the pT scale is then the target pT over the current pT.
    Neither moves a particle across a limit of the training sample: the pTs are scaled about their threshold, and the
    angular scaling fades out towards the jet's edge. If `header.whole`, the jet is finally shifted onto its axis.

    Args:
        particles: `(n_jets, n_slots, n_columns)`. The first three columns are (eta_rel, phi_rel, pt_rel).
        values: the targets, with shape `(n_fields, n_jets)` and the rows in the order of `JetValues`.
        header: the model's header, which has the limits of the training sample.

    Returns:
        The distortion of each jet, with shape `(n_jets,)`. It is the maximum of

            |log(angular scale)| / ANGLE_SCALE_TOLERANCE
            |log(pT scale)| / PT_SCALE_TOLERANCE
            log(largest radius / header.widest) / MAX_RADIUS_TOLERANCE
            log(header.softest / lowest pT) / MIN_PT_TOLERANCE

        or infinity if the mass or the multiplicity is missed, or a particle is outside the jet. The sampler rejects a
        jet whose distortion exceeds `header.tolerance_factor`.
    """
    xp = get_array_namespace(particles)
    target_mass, multiplicity, target_pt, jet_pt, jet_eta = values[:5]
    eta, phi, pt = (make_contiguous(particles[..., column]) for column in (ETA, PHI, PT))
    if header.threshold:
        # After this offset, multiplying by the scale s maps the original pT to threshold + s (pT - threshold).
        threshold = header.threshold / jet_pt
        inverse_scale = ((pt * xp.cos(phi)).sum(1) - multiplicity * threshold) / (target_pt - multiplicity * threshold)
        pt = pt + xp.where(pt > 0, (threshold * (inverse_scale - 1))[:, None], 0.0)

    # `damping` is the fraction of an angular step that a particle takes, and `mass_gain` is the resulting
    # d log(mass) / d step.
    damping = 1.0
    mass_gain = 1.0
    if header.edge is not None:
        squared_radius = eta * eta + phi * phi
        damping = (1 - xp.square(xp.square(squared_radius / header.edge**2))).clip(0)
        mass_gain = ((pt * squared_radius * damping).sum(1) + 1e-30) / ((pt * squared_radius).sum(1) + 1e-30)

    def measure_jets(scales: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return the target mass / pT over the current one, and the current pT, with the angles times `scales`."""
        current_mass, current_pt = map(xp.sqrt, compute_squared_mass_and_pt(eta * scales, phi * scales, pt))
        return xp.where(multiplicity > 1, target_mass / target_pt * current_pt / current_mass, 1.0), current_pt

    angle_scale = xp.ones_like(target_mass)
    particle_scales = xp.ones_like(pt[:, :1])
    for iteration in range(ITERATION_COUNT):
        if iteration == ITERATION_COUNT - 1:  # the last step is too small to matter at the edge
            damping = 1.0
            mass_gain = 1.0
        mass_ratio, _ = measure_jets(particle_scales)
        step = (mass_ratio - 1) / mass_gain
        angle_scale = angle_scale * (1 + step)
        particle_scales = particle_scales * (1 + step[:, None] * damping)
    mass_ratio, current_pt = measure_jets(particle_scales)
    pt_scale = target_pt / current_pt

    eta = eta * particle_scales
    phi = phi * particle_scales
    pt = pt * pt_scale[:, None]
    if header.whole:
        eta_offset, phi_offset = compute_axis_offset(eta, phi, pt, jet_eta)
        eta = xp.where(pt > 0, eta - eta_offset[:, None], 0.0)
        phi = xp.where(pt > 0, phi - phi_offset[:, None], 0.0)
    particles[..., ETA], particles[..., PHI], particles[..., PT] = eta, phi, pt

    max_radius = xp.sqrt(xp.amax(eta * eta + phi * phi, 1))
    min_pt = xp.amin(xp.where(pt > 0, pt, 1.0), 1)
    distortions = [
        xp.abs(xp.log(angle_scale)) / ANGLE_SCALE_TOLERANCE,
        xp.abs(xp.log(pt_scale)) / PT_SCALE_TOLERANCE,
        xp.log(max_radius / header.widest) / MAX_RADIUS_TOLERANCE,
        xp.log(header.softest / min_pt) / MIN_PT_TOLERANCE,
    ]
    is_valid = (
        (xp.abs(mass_ratio - 1) <= MASS_RELATIVE_TOLERANCE)
        & ((pt > 1e-30).sum(1) == multiplicity)
        & (max_radius < _get_radius_limit(header))
    )
    return xp.where(is_valid, xp.amax(xp.stack(distortions), 0), np.inf)


def _get_radius_limit(header: JetHeader) -> float:
    """Return the radius beyond which a particle is outside the jet, whatever `header.tolerance_factor` is."""
    if header.edge is None:  # a tighter limit would change the jets of stored models that have no edge
        return max(np.pi, header.widest)
    return header.widest * float(np.exp(MAX_RADIUS_TOLERANCE))
