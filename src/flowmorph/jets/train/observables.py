"""The observables whose means the calibration matches."""

from __future__ import annotations

import numpy as np
import torch

from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import ETA, PHI, PT
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.score.metrics.subjettiness import compute_taus_and_axes
from flowmorph.runtime.threads import split_into_blocks

# In units of the model's `radius`. Finer scales would resolve a calorimeter's cells.
CORRELATION_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
PAIRS_PER_BLOCK = 1 << 17  # fits into the CPU's cache


def compute_observables(header: JetHeader, particles: Array, values: JetValues) -> Array:
    """Compute the shape variables, their pairwise products, and the fractions of each particle type.

    Args:
        header: Provides the units and the particle types.
        particles: Shape (n_jets, n_slots, n_columns).
        values: The jet-level variables.

    Returns:
        An array of shape (n_jets, n_observables).
    """
    shapes = _compute_shape_variables(header, particles, values)
    row_indices, column_indices = np.triu_indices(shapes.shape[1])
    pt = particles[..., PT]
    type_fractions = []
    for type_index in range(1, len(header.types)):
        has_type = particles[..., -1] == type_index
        for weight in (np.sign(pt), pt):  # by number and by pT
            type_fractions.append((has_type * weight).sum(axis=1) / weight.sum(axis=1))
    return np.column_stack([shapes, shapes[:, row_indices] * shapes[:, column_indices], *type_fractions])


def _compute_shape_variables(header: JetHeader, particles: Array, values: JetValues) -> Array:
    """Return variables of shape (n_jets, n_variables), each shifted and scaled to be of order 1."""
    pt = particles[..., PT]
    radius = np.hypot(particles[..., ETA], particles[..., PHI]) / header.radius
    taus, prongs = compute_taus_and_axes(particles)
    next_prongs = np.roll(prongs, 1, axis=1)
    prong_distances = np.linalg.norm((prongs - next_prongs)[..., :PT], axis=2) / header.radius
    prong_pair_masses = prong_distances * np.sqrt((prongs * next_prongs)[..., PT])
    log_pt = np.log(np.where(pt == 0, 1, pt))  # 0 for padding
    variables = [
        values.mass / header.radius,
        10 * values.constituent_pt_fraction - 9,
        np.log(values.pt / header.pt_unit),
        np.log(taus / header.radius + 0.02) + 1,  # N-subjettiness, tau1 to tau4
        _compute_energy_correlations(particles, header.radius),
        np.sort(prong_pair_masses),
        np.sort(prong_distances),
        np.sort(prongs[..., PT])[:, :2],
        np.log(pt[:, 0]) + 1.5,
        10 * np.square(pt).sum(axis=1) - 1,
        radius.sum(axis=1) / values.count - 1,
        log_pt.sum(axis=1) / values.count + 4,
    ]
    return np.column_stack(variables).astype(np.float32)


def _compute_energy_correlations(particles: Array, radius: float) -> Array:
    """Return log Σ_ab pT_a pT_b (1 + d_ab^2 / scale^2)^-2, of shape (n_jets, n_scales)."""
    correlations = []
    for rows in split_into_blocks(len(particles), PAIRS_PER_BLOCK // particles.shape[1] ** 2):
        eta, phi, pt = torch.tensor(particles[rows, None, :, : PT + 1]).unbind(3)
        squared_distances = (eta - eta.mT).square_().add_((phi - phi.mT).square_()).div_(radius**2)
        terms = []
        for scale in CORRELATION_SCALES:
            terms.append(pt @ (squared_distances + scale**2).square_().reciprocal_() * pt * scale**4)
        correlations.append(torch.cat(terms, dim=1).sum(dim=2).log())
    return torch.cat(correlations).numpy()
