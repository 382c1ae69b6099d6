"""Convert jets and their jet-level variables to the arrays that a flow takes."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.model.header import JetHeader


def make_flow_conditions(header: JetHeader, jets: JetValues) -> Array:
    """Build the conditions of a flow.

    The sequential flow tracks Σ pT r^2, and assumes that it ends at m^2 / f, for the relative mass m and the
    constituent pT fraction f. If the particles sum to their jet (`header.whole`), it ends at 2 D instead, where

        D = Σ pT (cosh eta_rel - cos phi_rel),    m^2 = D (D + 2 f) - (D tanh eta)^2

    Such a flow is therefore conditioned on the effective mass sqrt(2 D f), and on a centroid that is offset from the
    axis by eta_rel = -D tanh(eta) / f.

    Args:
        header: The model's header.
        jets: The jet-level variables.

    Returns:
        A float32 array of shape (header.condition_count, n_jets), indexed by the constants in `jets/model/header.py`.
    """
    mass, pt_fraction = jets.mass, jets.constituent_pt_fraction
    if not header.is_sequential:
        return np.array([mass, jets.count, pt_fraction], np.float32)

    centroid = np.zeros_like(mass)
    if header.whole:
        half_moment = mass**2 / (pt_fraction + np.hypot(pt_fraction, mass / np.cosh(jets.eta)))  # D
        mass = np.sqrt(2 * half_moment * pt_fraction)
        centroid = -half_moment * np.tanh(jets.eta) / pt_fraction
    conditions = [mass, jets.count, pt_fraction, centroid, header.threshold / jets.pt, jets.eta]
    if header.context:
        scaled_pt = jets.pt / header.pt_unit
        conditions += [
            1.5 * np.log(scaled_pt),
            np.abs(jets.eta) - 1,
            np.log(jets.mass * scaled_pt / header.radius + 0.02),
            2 * np.log(jets.count / header.particles) + 2,
        ]
        conditions += [jets.label == label for label in range(len(header.labels))]
    return np.array(conditions, np.float32)


def make_flow_particles(header: JetHeader, jets: Jets) -> Array:
    """Build the particles of a flow.

    Args:
        header: The model's header.
        jets: The jets. If the model has types, each particle's PDG ID must be in `header.types`.

    Returns:
        A float32 array of shape (n_jets, n_slots, header.columns): eta_rel, phi_rel, pt_rel and any type index.
    """
    if not header.types:
        return jets.particles
    type_indices = np.searchsorted(header.types, np.asarray(jets.pdg_id)).clip(max=len(header.types) - 1)
    return np.concatenate([jets.particles, type_indices[..., None]], axis=2, dtype=np.float32)
