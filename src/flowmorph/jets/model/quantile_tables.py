"""The condition sampler of Käch et al.: inverse transform sampling from PCHIP-interpolated quantile tables."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import ndtr, ndtri

from flowmorph.aliases import Array
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.model.header import SLICE_COUNT, TABLE_QUANTILE_COUNT

NORMAL_SCORES = np.linspace(-4.0, 4.0, TABLE_QUANTILE_COUNT)  # a table holds the quantiles at Phi(NORMAL_SCORES)
MIN_JETS_PER_ROW = 100


def build_condition_tables(jets: JetValues, slot_count: int) -> dict[str, Array]:
    """Estimate the quantile tables of the jet-level variables.

    Args:
        jets: The variables of the training jets, in random order.
        slot_count: The number of particle slots of the model.

    Returns:
        The float32 arrays of `JetHeader.sampler_shapes`.
    """
    mass_edges, mass_slices = _assign_slices(jets.mass)
    pt_edges, pt_slices = _assign_slices(jets.pt)

    # Single particles are massless and all other jets are massive, so the two are never pooled.
    is_massive = jets.count > 1
    if not is_massive.any():
        is_massive = jets.count > 0
    mass_by_count = _compute_grouped_quantiles(jets.mass[is_massive], jets.count[is_massive] - 1, slot_count)
    mass_by_count[0] = 0

    frequencies = np.zeros((SLICE_COUNT, slot_count))
    np.add.at(frequencies, (mass_slices, jets.count.astype(int) - 1), 1)
    frequencies += 1e-9 * frequencies.sum(axis=0)  # so that an empty slice has the inclusive frequencies

    # Only a jet that fills every slot can have been truncated, so those jets get separate rows.
    pt_fraction_tables = []
    for is_in_group in (jets.count < slot_count, jets.count == slot_count):
        rows = is_in_group if is_in_group.any() else ~is_in_group
        pt_fraction_tables.append(
            _compute_grouped_quantiles(jets.constituent_pt_fraction[rows], mass_slices[rows], SLICE_COUNT)
        )

    arrays = {
        "mass": _compute_quantiles(jets.mass)[None],
        "mass_edges": mass_edges,
        "counts": frequencies,
        "mass_by_count": mass_by_count,
        "kept_by_mass": np.concatenate(pt_fraction_tables),
        "pt_edges": pt_edges,
        "mass_by_pt": _compute_grouped_quantiles(jets.mass, pt_slices, SLICE_COUNT),
        "pt_by_mass": _compute_grouped_quantiles(jets.pt, mass_slices, SLICE_COUNT),
        "eta": _compute_quantiles(jets.eta)[None],
        "mass_ratio_by_mass": _compute_grouped_quantiles(jets.mass_ratio, mass_slices, SLICE_COUNT),
    }
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _assign_slices(values: Array) -> tuple[Array, Array]:
    """Return slice edges that are evenly spaced in the normal score of `values`, and each value's slice index."""
    edges = np.quantile(values, ndtr(np.linspace(-2.75, 2.75, SLICE_COUNT - 1)))
    return edges, np.searchsorted(edges.astype(np.float32), values)


def _compute_quantiles(values: Array) -> Array:
    return np.asarray(np.quantile(values, ndtr(NORMAL_SCORES)))


def _compute_grouped_quantiles(values: Array, group_indices: Array, group_count: int) -> Array:
    """Return a table (group_count, n_quantiles). A group below MIN_JETS_PER_ROW is pooled with the nearest groups."""
    table = np.empty((group_count, TABLE_QUANTILE_COUNT))
    for group in range(group_count):
        distances = np.abs(group_indices - group)
        pool_size = max(MIN_JETS_PER_ROW, np.count_nonzero(distances == 0))
        table[group] = _compute_quantiles(values[np.argsort(distances, kind="stable")[:pool_size]])
    return table


class TableSampler:
    """Maps uniform noise to jet-level variables. Each jet's result is independent of the other jets in a call.

    Args:
        arrays: The tables of `build_condition_tables`.
    """

    NOISE_LINES = 3  # uniform random numbers per jet

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        @cache
        def get_coefficients(table_name: str) -> Array:
            """Return the cubic coefficients of a table's interpolant, of shape (4, n_intervals, n_rows)."""
            return np.asarray(PchipInterpolator(NORMAL_SCORES, arrays[table_name].astype(np.float64), axis=1).c)

        self._arrays = arrays
        self._get_coefficients = get_coefficients

    def conditions(
        self, noise: Array, *, by_count: bool, mass: Array | None, count: Array | None, pt: Array | None
    ) -> Array:
        """Sample the flow's conditions, conditional on those that are provided.

        Args:
            noise: Uniform random numbers, of shape (3, n_jets).
            by_count: Whether to sample the multiplicity before the mass if nothing is provided, as the paper does.
            mass: The relative masses (n_jets,), or None to sample them.
            count: The multiplicities (n_jets,), or None to sample them.
            pt: The jets' pT (n_jets,), or None. It is used only if `mass` and `count` are None.

        Returns:
            The mass, the multiplicity and the constituent pT fraction, as float32 of shape (3, n_jets).
        """
        mass_noise, count_noise, pt_fraction_noise = noise
        frequencies = self._arrays["counts"].astype(np.float64)
        first_row = np.zeros(noise.shape[1], int)
        if mass is None and count is None:
            if pt is not None:
                mass = self._sample_table("mass_by_pt", np.searchsorted(self._arrays["pt_edges"], pt), mass_noise)
            elif not by_count:
                mass = self._sample_table("mass", first_row, mass_noise)

        if mass is None:
            if count is None:
                count = _sample_multiplicity(frequencies.sum(axis=0, keepdims=True), first_row, count_noise)
            mass = self._sample_table("mass_by_count", count.astype(int) - 1, mass_noise)
        elif count is None:
            frequencies[:, 0] = 1e-30  # a massive jet has at least two particles
            count = np.where(mass > 0, _sample_multiplicity(frequencies, self._get_mass_slices(mass), count_noise), 1)

        first_rows = np.where(count == frequencies.shape[1], SLICE_COUNT, 0)  # the second half is for full jets
        pt_fraction = self._sample_table("kept_by_mass", first_rows + self._get_mass_slices(mass), pt_fraction_noise)
        return np.stack([mass, count, pt_fraction]).astype(np.float32)

    def axes(self, mass: Array, noise: Array) -> tuple[Array, Array, Array]:
        """Sample the jets' kinematics, conditional on their relative mass.

        Args:
            mass: The relative masses, of shape (n_jets,).
            noise: Uniform random numbers, of shape (3 or more, n_jets).

        Returns:
            The pT, the eta and the `JetValues.mass_ratio`, each of shape (n_jets,).
        """
        mass_slices = self._get_mass_slices(mass)
        pt = self._sample_table("pt_by_mass", mass_slices, noise[0])
        eta = self._sample_table("eta", np.zeros(len(mass), int), noise[1])
        mass_ratio = self._sample_table("mass_ratio_by_mass", mass_slices, noise[2])
        return pt, eta, mass_ratio

    def _get_mass_slices(self, mass: Array) -> Array:
        return np.searchsorted(self._arrays["mass_edges"], mass)

    def _sample_table(self, table_name: str, rows: Array, uniform: Array) -> Array:
        """Interpolate each jet's row of a table at the normal score Phi^-1(uniform)."""
        normal_score = np.clip(ndtri(uniform.astype(np.float64)), NORMAL_SCORES[0], NORMAL_SCORES[-1])
        interval = np.minimum(np.searchsorted(NORMAL_SCORES, normal_score, side="right") - 1, TABLE_QUANTILE_COUNT - 2)
        a, b, c, d = self._get_coefficients(table_name)[:, interval, rows]
        x = normal_score - NORMAL_SCORES[interval]
        return np.asarray(((a * x + b) * x + c) * x + d, np.float32)


def _sample_multiplicity(frequencies: Array, rows: Array, uniform: Array) -> Array:
    """Sample a multiplicity for each jet from its row of `frequencies`, whose column k is the multiplicity k + 1."""
    row_count, slot_count = frequencies.shape
    cumulative_sums = np.cumsum(frequencies, axis=1)
    # Adding the row index to each CDF makes the flattened table sorted, so that one search serves all rows.
    offset_cdfs = cumulative_sums / cumulative_sums[:, -1:] + np.arange(row_count)[:, None]
    flat_indices = np.searchsorted(offset_cdfs.ravel(), rows + uniform.astype(np.float64))
    return np.asarray(flat_indices - rows * slot_count + 1)
