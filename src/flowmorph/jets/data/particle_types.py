"""The charge and the type features of a particle, derived from its PDG id."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flowmorph.aliases import Array

PHOTON = 22
CHARGED_LEPTONS = (11, 13, 15)


def get_charges(pdg_ids: Array) -> Array:
    """Return the electric charges of leptons, mesons, baryons and nuclei in the PDG numbering scheme.

    Any other id is neutral, including CMS's ids 1 and 2 for candidates in the forward calorimeter.

    Args:
        pdg_ids: integers of any shape.

    Returns:
        int32 charges in units of e, with the same shape.
    """
    unique_ids, inverse_indices = np.unique_inverse(pdg_ids)
    absolute_ids = np.abs(unique_ids)
    # The PDG's digits n_q1, n_q2 and n_q3 are the quark flavours. n_q1 is 0 for a meson.
    quark1, quark2, quark3 = (absolute_ids // 10**digit % 10 for digit in (3, 2, 1))
    # In units of e / 3. Odd flavours are down-type.
    charge1, charge2, charge3 = (np.where(quark % 2, -1, 2) for quark in (quark1, quark2, quark3))
    # In a meson with a positive id, the heavier quark is an antiquark if it is down-type.
    meson_charge = np.where(quark2 % 2, charge3 - charge2, charge2 - charge3)
    hadron_charge = np.where(quark1 > 0, charge1 + charge2 + charge3, meson_charge) // 3
    nuclear_charge = absolute_ids // 10**4 % 1000  # ZZZ in 10LZZZAAAI

    is_nucleus = absolute_ids >= 10**9
    is_hadron = absolute_ids > 100
    is_charged_lepton = np.isin(absolute_ids, CHARGED_LEPTONS)
    charges: Array = np.sign(unique_ids) * np.select(
        [is_nucleus, is_hadron, is_charged_lepton], [nuclear_charge, hadron_charge, -1]
    )
    return charges.astype(np.int32)[inverse_indices]


def get_particle_type_features(types: Sequence[int]) -> Array:
    """Return the network inputs that describe each particle type.

    Args:
        types: PDG ids.

    Returns:
        float32 `(4, n_types)`: the charge, and indicators for a photon, another neutral particle and a charged lepton.
    """
    pdg_ids = np.array(types, np.int64)
    charges = get_charges(pdg_ids)
    is_photon = pdg_ids == PHOTON
    is_other_neutral = (charges == 0) & ~is_photon
    is_charged_lepton = np.isin(np.abs(pdg_ids), CHARGED_LEPTONS)
    return np.array([charges, is_photon, is_other_neutral, is_charged_lepton], np.float32)
