"""`Jets`, the container for validated jets: zero-padded, with the particles in descending pT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import FlowmorphError
from flowmorph.jets.data.kinematics import ETA, MASK, PHI, PT, compute_mass_and_pt, wrap_phi
from flowmorph.jets.data.particle_types import get_charges

# Relative coordinates are far below these bounds. Larger values are absolute coordinates, or swapped columns.
MAX_ETA_REL = 10.0
MAX_PHI_REL = 2 * np.pi
MAX_PT_REL = 10.0


class _Limits(NamedTuple):
    """The upper limits on a jet observable."""

    median_jet: float
    any_jet: float


PT_SUM_LIMITS = _Limits(1.5, 4.0)  # of sum(pt_rel)
CENTROID_LIMITS = _Limits(0.3, 1.5)  # of the distance of the pT-weighted centroid from the axis
GIRTH_LIMITS = _Limits(1.0, 2.5)  # of the pT-weighted mean distance from the axis


@dataclass(frozen=True, eq=False)
class Jets:
    """A sample of jets, as `read_jets` returns it. Indexing selects jets.

    The particles of each jet are in descending pT, and unused slots are exactly zero.

    Attributes:
        particles: float32 `(n_jets, n_slots, 3)`, with the columns (eta_rel, phi_rel, pt_rel).
        pt: float32 `(n_jets,)`, the pT of the whole jet, or None if it is unknown.
        eta: float32 `(n_jets,)`, the eta of the jet axis, or None.
        mass: float32 `(n_jets,)`, the mass of the whole jet in the unit of `pt`, or None.
        pdg_id: int32 `(n_jets, n_slots)` with 0 for padding, or None if the particles have no types.
    """

    particles: Array
    pt: Array | None = None
    eta: Array | None = None
    mass: Array | None = None
    pdg_id: Array | None = None

    @classmethod
    def from_padded(
        cls, padded: Any, *, pt: Any = None, eta: Any = None, mass: Any = None, pdg_id: Any = None, first: int = 0
    ) -> Self:
        """Validate a padded array, and sort the particles of each jet by descending pT.

        Args:
            padded: `(n_jets, n_slots, 3)` with the columns (eta_rel, phi_rel, pt_rel). An optional fourth column is
                a mask that is 1 for a particle and 0 for padding. The array is not modified.
            pt: `(n_jets,)`, the pT of each whole jet.
            eta: `(n_jets,)`, the eta of each jet axis.
            mass: `(n_jets,)`, the mass of each whole jet.
            pdg_id: `(n_jets, n_slots)`, the PDG id of each particle.
            first: the index that error messages report for the first jet.

        Raises:
            FlowmorphError: if a shape or a value is invalid. The message names the first invalid jet.
        """
        particles = _convert_padded_array(_to_numeric_array(padded), first)
        columns = {}
        for name, values in (("pT", pt), ("eta", eta), ("mass", mass)):
            if values is not None:
                columns[name] = _to_numeric_array(values)
                _check_jet_column(columns[name], name, len(particles), first)
        if "pT" in columns:
            raise_if_any_jet(columns["pT"] <= 0, "has a jet pT that is not positive", first, values=columns["pT"])
        if pdg_id is not None:
            pdg_id = _convert_pdg_ids(_to_numeric_array(pdg_id, np.float64), particles, first)
        return cls(sort_by_descending_pt(particles), columns.get("pT"), columns.get("eta"), columns.get("mass"), pdg_id)

    @classmethod
    def joined(cls, parts: Sequence[Jets]) -> Self:
        """Concatenate samples, padded to the largest number of slots.

        Args:
            parts: the samples. The result has `pt`, `eta`, `mass` or `pdg_id` only if every part has it.
        """
        slot_count = max(part.particles.shape[1] for part in parts)
        padded_parts = [part.leading(slot_count) for part in parts]
        optional_fields = {}
        for name in ("pt", "eta", "mass", "pdg_id"):
            arrays = [getattr(part, name) for part in padded_parts]
            if all(array is not None for array in arrays):
                optional_fields[name] = np.concatenate(arrays)
        return cls(np.concatenate([part.particles for part in padded_parts]), **optional_fields)

    def __len__(self) -> int:
        return len(self.particles)

    def __getitem__(self, rows: slice | Array) -> Self:
        optional_fields = (self.pt, self.eta, self.mass, self.pdg_id)
        return type(self)(self.particles[rows], *(None if field is None else field[rows] for field in optional_fields))

    def leading(self, slots: int) -> Self:
        """Return the jets truncated to their leading particles, or padded with zeros.

        Args:
            slots: the number of slots in the result.
        """
        if slots == self.particles.shape[1]:
            return self
        padding = (0, 0), (0, max(slots - self.particles.shape[1], 0))
        pdg_id = None if self.pdg_id is None else np.pad(self.pdg_id[:, :slots], padding)
        return replace(self, particles=np.pad(self.particles[:, :slots], (*padding, (0, 0))), pdg_id=pdg_id)

    @property
    def charge(self) -> Array | None:
        """The electric charges as int32 `(n_jets, n_slots)`, or None if the particles have no types."""
        return None if self.pdg_id is None else get_charges(self.pdg_id)

    @property
    def counts(self) -> Array:
        """The multiplicity of each jet, with shape `(n_jets,)`."""
        counts: Array = np.count_nonzero(self.particles[..., PT], axis=1)
        return counts

    @property
    def radii(self) -> Array:
        """The distance ΔR of each particle from its jet axis, with shape `(n_particles,)`. Padding is excluded."""
        radii: Array = np.hypot(self.particles[..., ETA], self.particles[..., PHI])[self.particles[..., PT] > 0]
        return radii

    def conditions(self) -> Array:
        """Compute the quantities that a jet flow is conditioned on.

        Returns:
            float32 `(3, n_jets)`. The rows are the relative mass, the multiplicity and the constituent pT fraction.
            The first and the last are the mass and the pT of the constituents' sum, divided by the jet pT.
        """
        mass, pt_fraction = compute_mass_and_pt(self.particles)
        counts = self.counts
        return np.stack([np.where(counts > 1, mass, 0), counts, pt_fraction]).astype(np.float32)


def raise_if_any_jet(
    is_invalid: Array,
    problem: str,
    first_index: int = 0,
    *,
    values: Array | None = None,
    hint: str = "",
    error_type: type[FlowmorphError] = FlowmorphError,
) -> None:
    """Raise an error that names the first invalid jet, if there is one.

    Args:
        is_invalid: boolean `(n_jets, ...)`. A jet is invalid if any of its entries is true.
        problem: the text that follows "jet <index>" in the message, such as "has no particles".
        first_index: the index to report for the first jet of the array.
        values: an array with the shape of `is_invalid`, whose first invalid entry the message quotes.
        hint: a sentence to append to the message.
        error_type: the class to raise.
    """
    if not is_invalid.any():
        return
    position = np.unravel_index(np.argmax(is_invalid), is_invalid.shape)
    message = f"jet {first_index + position[0]} {problem}"
    if values is not None:
        message += f" (got {values[position]:g})"
    raise error_type(f"{message}. {hint}".rstrip())


def sort_by_descending_pt(particles: Array) -> Array:
    """Sort the particles of each jet in place.

    Args:
        particles: `(n_jets, n_slots, n_columns)`.

    Returns:
        The same array.
    """
    is_unsorted = (np.diff(particles[..., PT], axis=1) > 0).any(axis=1)
    order = np.argsort(-particles[is_unsorted, :, PT], axis=1, kind="stable")
    particles[is_unsorted] = np.take_along_axis(particles[is_unsorted], order[..., None], axis=1)
    return particles


def append_mask(particles: Array) -> Array:
    """Convert particles to the layout of JetNet's `particle_features`.

    Args:
        particles: `(n_jets, n_slots, 3)`.

    Returns:
        float32 `(n_jets, n_slots, 4)`. The last column is 1 for a particle and 0 for padding.
    """
    return np.concatenate([particles, particles[..., PT:] > 0], axis=2, dtype=np.float32)


def _convert_padded_array(padded: Array, first_index: int) -> Array:
    """Return a validated `(n_jets, n_slots, 3)` copy, with zeros for padding and phi within ±pi."""
    if padded.ndim != 3 or padded.shape[2] not in (3, 4) or not padded.shape[1]:
        raise FlowmorphError(
            f"jets must have the shape [jet, particle, (eta_rel, phi_rel, pt_rel[, mask])], not {padded.shape}."
        )
    particles = padded[..., :MASK]
    if padded.shape[2] > MASK:
        mask = padded[..., MASK:]
        is_invalid = (mask != 0) & (mask != 1)
        raise_if_any_jet(is_invalid, "has a fourth column that is not a mask of 0 and 1", first_index, values=mask)
        particles = np.where(mask == 1, particles, 0)
    raise_if_any_jet(~np.isfinite(particles), "has a value that is not finite", first_index, values=particles)
    pt = particles[..., PT]
    raise_if_any_jet(
        pt < 0, "has a particle with negative pT", first_index, values=pt, hint="Is pt_rel the third column?"
    )
    particles = np.where(particles[..., PT:] > 0, particles, 0)
    is_too_large = np.abs(particles) > np.array([MAX_ETA_REL, MAX_PHI_REL, MAX_PT_REL], np.float32)
    raise_if_any_jet(
        is_too_large, "has an eta, phi or pT too large to be relative to the jet's", first_index, values=particles
    )
    phi = particles[..., PHI]
    needs_wrapping = np.abs(phi) > np.pi
    if needs_wrapping.any():
        phi[needs_wrapping] = wrap_phi(phi[needs_wrapping])
    _check_jet_observables(particles, first_index)
    return particles


def _check_jet_observables(particles: Array, first_index: int) -> None:
    """Raise if the pT sum, the centroid or the girth shows that the particles are not one jet around its axis."""

    def check_limits(observable: Array, limits: _Limits, problem: str, hint: str) -> None:
        is_median_too_large = (observable > limits.median_jet).sum() > len(observable) / 2
        limit = limits.median_jet if is_median_too_large else limits.any_jet
        raise_if_any_jet(observable > limit, problem, first_index, values=observable, hint=hint)

    eta, phi, pt = np.moveaxis(particles, 2, 0)
    pt_sum = pt.sum(axis=1)

    def compute_weighted_mean(values: Array) -> Array:
        mean: Array = (pt * values).sum(axis=1) / (pt_sum + 1e-30)
        return mean

    check_limits(
        pt_sum,
        PT_SUM_LIMITS,
        "has far more pT in its particles than the jet has: sum(pt_rel) is too large",
        "Is pt_rel relative, and is it one jet?",
    )
    check_limits(
        np.hypot(compute_weighted_mean(eta), compute_weighted_mean(phi)),
        CENTROID_LIMITS,
        "has its particles far off its axis: the distance of their centroid is too large",
        "Are eta and phi relative to the jet's?",
    )
    check_limits(
        compute_weighted_mean(np.sqrt(eta * eta + phi * phi)),
        GIRTH_LIMITS,
        "has its particles spread too widely for one jet: their mean distance from the axis is too large",
        "Is it a whole event?",
    )


def _check_jet_column(column: Array, name: str, jet_count: int, first_index: int) -> None:
    if column.shape != (jet_count,):
        raise FlowmorphError(f"there are {jet_count} jets, but their {name} has shape {column.shape}.")
    raise_if_any_jet(~np.isfinite(column), f"has a jet {name} that is not finite", first_index, values=column)


def _convert_pdg_ids(pdg_id: Array, particles: Array, first_index: int) -> Array:
    """Return validated int32 ids with 0 for padding, in the order that `particles` will have once sorted."""
    is_particle = particles[..., PT] > 0
    if pdg_id.shape != is_particle.shape:
        raise FlowmorphError(f"the particles have the shape {is_particle.shape}, but their pdgId has {pdg_id.shape}.")
    is_valid = (pdg_id == np.rint(pdg_id)) & (pdg_id != 0) & (np.abs(pdg_id) < 2**31)
    raise_if_any_jet(is_particle & ~is_valid, "has a pdgId that is 0 or not an int32", first_index, values=pdg_id)
    order = np.argsort(-particles[..., PT], axis=1, kind="stable")
    return np.take_along_axis(np.where(is_particle, pdg_id, 0).astype(np.int32), order, axis=1)


def _to_numeric_array(values: Any, dtype: type = np.float32) -> Array:
    """Convert `values` to `dtype`, with 0 for masked entries."""
    try:
        with np.errstate(over="ignore"):
            return np.ma.filled(np.ma.asarray(values, dtype), 0)  # type: ignore[no-any-return, unused-ignore]
    except (TypeError, ValueError) as error:
        raise FlowmorphError(f"jets must be a rectangular array of numbers ({error}).") from None
