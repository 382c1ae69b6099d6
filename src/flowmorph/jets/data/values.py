"""`JetValues`: the jet-level quantities, which are sampled before the particles."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.data.sample import Jets


class JetValues(NamedTuple):
    """The jet-level quantities of a sample. Each field is float32 with shape `(n_jets,)`."""

    mass: Array  # the mass of the constituents' sum, divided by the jet pT
    count: Array  # type: ignore[assignment]  # the multiplicity
    constituent_pt_fraction: Array  # the pT of the constituents' sum, divided by the jet pT
    pt: Array  # the jet pT, or 1 if it is unknown
    eta: Array  # the eta of the jet axis, or 0 if it is unknown
    jet_mass: Array  # the mass of the whole jet, in the unit of `pt`
    label: Array  # the class index

    @property
    def mass_ratio(self) -> Array:
        """The mass of the whole jet divided by that of the constituents' sum, or 1 if the sum is massless."""
        return np.where(self.mass > 0, self.jet_mass / np.maximum(self.mass * self.pt, 1e-30), 1)

    def take(self, rows: slice | Array) -> JetValues:
        """Return the values of the jets that `rows` selects."""
        return JetValues(*(field[rows] for field in self))


def compute_jet_values(jets: Jets, label: int | Array) -> JetValues:
    """Compute the jet-level quantities of a sample.

    Args:
        jets: the sample. If the mass of a whole jet is missing or not positive, that of its constituents is used.
        label: the class index, as a scalar or with shape `(n_jets,)`.
    """
    mass, count, pt_fraction = jets.conditions()
    pt = np.ones_like(mass) if jets.pt is None else jets.pt
    eta = np.zeros_like(mass) if jets.eta is None else jets.eta
    jet_mass = mass * pt if jets.mass is None else np.where(jets.mass > 0, jets.mass, mass * pt)
    labels = np.broadcast_to(label, len(mass)).astype(np.float32)
    return JetValues(mass, count, pt_fraction, pt, eta, jet_mass, labels)
