"""The kinematics of a sum of massless constituents, for both NumPy arrays and torch tensors."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.runtime.arrays import AnyArray, get_array_namespace

ETA, PHI, PT, MASK = range(4)  # the columns of JetNet's `particle_features`


def wrap_phi(phi: AnyArray) -> AnyArray:
    """Map angles to [-pi, pi)."""
    return (phi + np.pi) % (2 * np.pi) - np.pi


def compute_squared_mass_and_pt(eta: AnyArray, phi: AnyArray, pt: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Compute m^2 and pT^2 of the sum of massless particles.

    E^2 - p^2 would lose the mass of a light jet to cancellation. The angles are therefore measured from the
    pT-weighted centroid, which changes neither result, and E - px is summed from its small terms:

        E - px = 2 sum(pT (sinh^2(eta / 2) + sin^2(phi / 2)))
        m^2 = (E - px) (E - px + 2 px) - py^2 - pz^2

    Args:
        eta: the pseudorapidities, with shape `(..., n_slots)`.
        phi: the azimuthal angles, with the same shape.
        pt: the transverse momenta, with the same shape and 0 for padding.

    Returns:
        The squared mass and the squared pT, each with shape `(...)`.
    """
    xp = get_array_namespace(pt)
    pt_sum = pt.sum(-1)
    weights = pt / (pt_sum[..., None] + 1e-30)
    eta = eta - (weights * eta).sum(-1)[..., None]
    phi = phi - (weights * phi).sum(-1)[..., None]
    pt_sum_minus_px = 2 * (pt * xp.sin(phi / 2) ** 2).sum(-1)
    energy_minus_px = 2 * (pt * xp.sinh(eta / 2) ** 2).sum(-1) + pt_sum_minus_px
    px = pt_sum - pt_sum_minus_px
    py = (pt * xp.sin(phi)).sum(-1)
    pz = (pt * xp.sinh(eta)).sum(-1)
    squared_mass = (energy_minus_px * (energy_minus_px + 2 * px) - py**2 - pz**2).clip(0)
    return squared_mass, px**2 + py**2


def compute_axis_offset(eta: AnyArray, phi: AnyArray, pt: AnyArray, jet_eta: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Compute the offsets to subtract from all particles so that their sum points along the jet axis.

    A shift in eta is a longitudinal boost, which shifts the rapidity y of the sum by the same amount. The sum is on
    the axis when sinh(y) = sinh(jet_eta) pT / mT.

    Args:
        eta: the pseudorapidities relative to the jet axis, with shape `(n_jets, n_slots)`.
        phi: the relative azimuthal angles, with the same shape.
        pt: the transverse momenta, with the same shape and 0 for padding.
        jet_eta: the pseudorapidity of the jet axis, with shape `(n_jets,)`.

    Returns:
        The offsets in eta and in phi, each with shape `(n_jets,)`.
    """
    xp = get_array_namespace(pt)
    # The light-cone components E ± pz, whose product is mT^2.
    p_plus = (pt * xp.exp(eta)).sum(-1)
    p_minus = (pt * xp.exp(-eta)).sum(-1)
    px = (pt * xp.cos(phi)).sum(-1)
    py = (pt * xp.sin(phi)).sum(-1)
    target_rapidity = xp.arcsinh(xp.sinh(jet_eta) * xp.sqrt((px * px + py * py) / (p_plus * p_minus))) - jet_eta
    return xp.log(p_plus / p_minus) / 2 - target_rapidity, xp.arctan2(py, px)


def compute_mass_and_pt(particles: Array) -> tuple[Array, Array]:
    """Compute the mass and the pT of the constituents' sum, relative to the jet pT.

    Args:
        particles: `(n_jets, n_slots, n_columns)`. The first three columns are (eta_rel, phi_rel, pt_rel).

    Returns:
        The relative mass and the relative pT, each with shape `(n_jets,)`.
    """
    columns = [np.ascontiguousarray(particles[..., column]) for column in (ETA, PHI, PT)]
    mass, pt = np.sqrt(compute_squared_mass_and_pt(*columns))
    return mass, pt
