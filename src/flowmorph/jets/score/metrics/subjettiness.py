"""N-subjettiness with beta = 1 and exclusive kT axes."""

from __future__ import annotations

import math

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.target import kernel
from flowmorph.jets.data.kinematics import ETA, PHI, PT

MAX_AXIS_COUNT = 4
PRONG_COUNT = 3  # the number of axes that `compute_taus_and_axes` returns
MAX_CLUSTERED_PARTICLES = 30  # only these leading particles determine the axes


def compute_subjettiness(particles: Array) -> Array:
    """Compute tau_N = sum_i pT_i min_a ΔR(i, axis a) / sum_i pT_i, and its ratios.

    Args:
        particles: `(n_jets, n_slots, 3)`, with the columns (eta_rel, phi_rel, pt_rel), in descending pT.

    Returns:
        `(n_jets, 7)`, with the columns tau1, tau2, tau3, tau4, tau21, tau32 and tau43.
    """
    taus, _ = compute_taus_and_axes(particles)
    return np.column_stack([taus, taus[:, 1:] / np.maximum(taus[:, :-1], 1e-12)])


def compute_taus_and_axes(particles: Array) -> tuple[Array, Array]:
    """Compute tau1 to tau4, and the axes of tau3.

    Args:
        particles: as in `compute_subjettiness`.

    Returns:
        The taus, with shape `(n_jets, 4)`, and the axes, with shape `(n_jets, 3, 3)` and the columns (eta, phi, pT).
        In a jet with fewer than three particles, the missing axes are zero.
    """
    taus = np.zeros((len(particles), MAX_AXIS_COUNT))
    prongs = np.zeros((len(particles), PRONG_COUNT, 3))
    scratch = np.zeros((3, MAX_CLUSTERED_PARTICLES))
    _cluster_jets(np.require(particles, np.float32, ["C", "W"]), taus, prongs, scratch)
    return taus, prongs


@kernel
def _cluster_jets(particles: Array, taus: Array, prongs: Array, axes: Array) -> None:
    """Cluster each jet with the kT distance min(pT_a, pT_b)^2 ΔR_ab^2, and evaluate tau_N when N axes remain.

    `taus` and `prongs` are outputs, and `axes` is scratch memory with shape `(3, MAX_CLUSTERED_PARTICLES)`.
    """
    max_count = min(MAX_CLUSTERED_PARTICLES, particles.shape[1])
    for jet in range(len(particles)):
        particle_count = 0
        while particle_count < max_count and particles[jet, particle_count, PT] > 0:
            for column in range(3):
                axes[column, particle_count] = particles[jet, particle_count, column]
            particle_count += 1

        for axis_count in range(particle_count, 0, -1):
            if axis_count == min(particle_count, PRONG_COUNT):
                for axis in range(axis_count):
                    for column in range(3):
                        prongs[jet, axis, column] = axes[column, axis]

            if axis_count <= MAX_AXIS_COUNT:
                weighted_distance = 0.0
                total_pt = 0.0
                for slot in range(particles.shape[1]):
                    min_squared_distance = math.inf
                    for axis in range(axis_count):
                        delta_eta = particles[jet, slot, ETA] - axes[ETA, axis]
                        delta_phi = particles[jet, slot, PHI] - axes[PHI, axis]
                        min_squared_distance = min(min_squared_distance, delta_eta**2 + delta_phi**2)
                    weighted_distance += particles[jet, slot, PT] * math.sqrt(min_squared_distance)
                    total_pt += particles[jet, slot, PT]
                taus[jet, axis_count - 1] = weighted_distance / total_pt

            # Find the pair with the smallest kT distance.
            min_kt_distance = math.inf
            first = 0
            second = 0
            for b in range(1, axis_count):
                for a in range(b):
                    squared_distance = (axes[ETA, a] - axes[ETA, b]) ** 2 + (axes[PHI, a] - axes[PHI, b]) ** 2
                    kt_distance = min(axes[PT, a], axes[PT, b]) ** 2 * squared_distance
                    if kt_distance < min_kt_distance:
                        min_kt_distance = kt_distance
                        first = a
                        second = b

            # Merge it at its pT-weighted mean, and move the last axis into the free column.
            merged_pt = axes[PT, first] + axes[PT, second]
            for column in (ETA, PHI):
                axes[column, first] += (axes[column, second] - axes[column, first]) * axes[PT, second] / merged_pt
            axes[PT, first] = merged_pt
            for column in range(3):
                axes[column, second] = axes[column, axis_count - 1]
