"""Convert between padded relative coordinates and jagged absolute four-momenta."""

from __future__ import annotations

from collections.abc import Sequence

import awkward as ak
import numpy as np
import vector

from flowmorph.aliases import Array
from flowmorph.errors import MissingColumnError
from flowmorph.jets.data.kinematics import ETA, PHI, PT, wrap_phi
from flowmorph.jets.data.particle_types import get_charges
from flowmorph.jets.data.sample import Jets, raise_if_any_jet
from flowmorph.modelfile.limits import MAX_PARTICLES

# The behaviours are registered globally, because an array that carries them cannot be pickled to leave a worker.
vector.register_awkward()

# The supported coordinate systems of constituents.
RELATIVE_FIELDS = ("eta_rel", "phi_rel", "pt_rel"), ("etarel", "phirel", "ptrel")
POLAR_FIELDS = ("pt", "eta", "phi")
CARTESIAN_FIELDS = ("px", "py", "pz")

JET_FIELDS = ("pt", "eta", "phi", "mass")
_MOMENTUM_NAMES = {"rho": "pt", "x": "px", "y": "py", "z": "pz"}  # `vector` stores momenta under geometric names


def to_four_momenta(jets: Jets, pt: Array, eta: Array, phi: Array) -> ak.Array:
    """Convert relative coordinates to absolute, massless four-momenta.

    Args:
        jets: the particles, relative to their jets.
        pt: the pT of each jet, with shape `(n_jets,)`.
        eta: the eta of each jet axis.
        phi: the phi of each jet axis.

    Returns:
        `n_jets * var * Momentum4D` in float32, with the fields `pdgId` and `charge` if the particles have types.
    """
    is_particle = jets.particles[..., PT] > 0
    jet_index = np.nonzero(is_particle)[0]
    particles = jets.particles[is_particle]
    fields = {
        "pt": particles[:, PT] * pt[jet_index],
        "eta": particles[:, ETA] + eta[jet_index],
        "phi": wrap_phi(particles[:, PHI].astype(np.float64) + phi[jet_index]),
        "mass": np.zeros(len(particles)),
    }
    fields = {name: values.astype(np.float32) for name, values in fields.items()}
    if jets.pdg_id is not None:
        fields["pdgId"] = jets.pdg_id[is_particle]
        fields["charge"] = get_charges(fields["pdgId"])
    return ak.unflatten(ak.zip(fields, with_name="Momentum4D"), is_particle.sum(axis=1))


def from_constituents(
    constituents: ak.Array,
    jet_columns: Sequence[ak.Array] = (),
    *,
    slot_count: int = MAX_PARTICLES,
    first_index: int = 0,
) -> Jets:
    """Convert lists of constituents to padded relative coordinates.

    Args:
        constituents: records of type `... * n_jets * var`, with relative, polar or Cartesian coordinates and an
            optional `pdgId`. All outer axes are flattened.
        jet_columns: the pT, eta, phi and optionally the mass of each jet. With absolute coordinates, the default is
            the sum of the constituents.
        slot_count: the maximum number of leading particles to keep in each jet.
        first_index: the index that error messages report for the first jet.

    Raises:
        MissingColumnError: if the records have none of the supported coordinate systems.
        FlowmorphError: if a jet has invalid values.
    """
    coordinate_names, stored_fields = _select_fields(constituents)
    jets = ak.drop_none(constituents[stored_fields])
    while jets.ndim > 2:
        jets = ak.flatten(jets)
    counts = ak.to_numpy(ak.num(jets))
    jet_index = np.repeat(np.arange(len(jets)), counts)
    columns = [ak.to_numpy(ak.flatten(jets[field])).astype(np.float64) for field in stored_fields]
    coordinates, type_columns = columns[:3], columns[3:]
    jet_values = {
        name: ak.to_numpy(ak.flatten(column, axis=None)).astype(np.float64)
        for name, column in zip(JET_FIELDS, jet_columns, strict=False)
    }

    def raise_if_any_particle(is_invalid: Array, problem: str) -> None:
        raise_if_any_jet(np.bincount(jet_index, is_invalid, len(jets)) > 0, problem, first_index)

    raise_if_any_particle(~np.isfinite(sum(coordinates)), "has a value that is not finite")
    if coordinate_names in RELATIVE_FIELDS:
        eta_rel, phi_rel, pt_rel = coordinates
    else:
        pt, eta, phi = coordinates if coordinate_names == POLAR_FIELDS else _to_polar(*coordinates)
        raise_if_any_particle(pt < 0, "has a particle with negative pT")
        if not jet_values:
            jet_values = _sum_four_momenta(pt, eta, phi, jet_index, len(jets))
        jet_pt = jet_values["pt"]
        raise_if_any_jet(
            ~(jet_pt > 0), "has no particles, or a jet pT that is not positive", first_index, values=jet_pt
        )
        eta_rel = eta - jet_values["eta"][jet_index]
        phi_rel = wrap_phi(phi - jet_values["phi"][jet_index])
        pt_rel = pt / jet_pt[jet_index]
    raise_if_any_particle(pt_rel < 0, "has a particle with negative pT")

    particles = np.column_stack([eta_rel, phi_rel, pt_rel, *type_columns])
    padded = _pad_particles(particles, jet_index, counts, slot_count)
    return Jets.from_padded(
        padded[..., :3],
        pt=jet_values.get("pt"),
        eta=jet_values.get("eta"),
        mass=jet_values.get("mass"),
        pdg_id=padded[..., 3] if type_columns else None,
        first=first_index,
    )


def _select_fields(constituents: ak.Array) -> tuple[tuple[str, ...], list[str]]:
    """Return the names of the three coordinates, and the fields that store them, followed by any `pdgId`."""
    field_by_name = {_MOMENTUM_NAMES.get(field, field): field for field in constituents.fields}
    field_by_name |= {field: field for field in constituents.fields}
    for coordinate_names in (*RELATIVE_FIELDS, POLAR_FIELDS, CARTESIAN_FIELDS):
        if constituents.ndim >= 2 and set(coordinate_names) <= set(field_by_name):
            names = (*coordinate_names, "pdgId")
            return coordinate_names, [field_by_name[name] for name in names if name in field_by_name]
    choices = ", or ".join(" ".join(names) for names in (POLAR_FIELDS, CARTESIAN_FIELDS, RELATIVE_FIELDS[0]))
    raise MissingColumnError(
        f"constituents must be lists of records with the fields {choices}, not {constituents.type}."
    )


def _sum_four_momenta(pt: Array, eta: Array, phi: Array, jet_index: Array, jet_count: int) -> dict[str, Array]:
    """Return the `JET_FIELDS` of the sum of each jet's massless particles."""
    px, py, pz, energy = (
        np.bincount(jet_index, pt * factor, jet_count)
        for factor in (np.cos(phi), np.sin(phi), np.sinh(eta), np.cosh(eta))
    )
    mass = np.sqrt((energy**2 - px**2 - py**2 - pz**2).clip(0))
    return dict(zip(JET_FIELDS, (*_to_polar(px, py, pz), mass), strict=True))


def _pad_particles(particles: Array, jet_index: Array, counts: Array, slot_count: int) -> Array:
    """Convert `(n_particles, n_columns)` to `(n_jets, n_slots, n_columns)`, keeping each jet's leading particles."""
    order = np.lexsort((-particles[:, PT], jet_index))
    slot_index = np.arange(len(jet_index)) - np.repeat(np.cumsum(counts) - counts, counts)
    is_selected = slot_index < slot_count
    padded = np.zeros((len(counts), min(counts.max(initial=1), slot_count), particles.shape[1]))
    padded[jet_index[is_selected], slot_index[is_selected]] = particles[order[is_selected]]
    return padded


def _to_polar(px: Array, py: Array, pz: Array) -> tuple[Array, Array, Array]:
    """Convert Cartesian momenta to (pT, eta, phi)."""
    pt = np.hypot(px, py)
    return pt, np.arcsinh(pz / np.where(pt > 0, pt, 1)), np.arctan2(py, px)
