"""Coverage and minimum matching distance (Achlioptas et al., arXiv:1707.02392) under the energy mover's distance.

Both need only each jet's nearest neighbour in the other sample. A cheap lower bound prunes most pairs, and POT solves
the optimal transport problem for the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from flowmorph._compat.jetnet import MISSING_EXTRA_MESSAGE
from flowmorph.aliases import Array
from flowmorph.errors import FlowmorphError
from flowmorph.jets.data.kinematics import ETA, PHI, PT

try:
    import ot
except ImportError:
    raise FlowmorphError(f"scoring jets {MISSING_EXTRA_MESSAGE}") from None

# The lower bound projects the particles onto this many directions, and bins each projection.
DIRECTION_COUNT = 6
BIN_COUNT = 48


class _Neighbour(NamedTuple):
    distance: float
    jet_index: int


def compute_coverage_and_mmd(reference: Array, generated: Array) -> tuple[float, float]:
    """Match each jet to its nearest neighbour in the other sample.

    Args:
        reference: `(n_reference_jets, n_slots, 3)`.
        generated: `(n_generated_jets, n_slots, 3)`.

    Returns:
        The coverage, which is the fraction of reference jets that are the nearest neighbour of some generated jet, and
        the minimum matching distance, which is the mean distance from a reference jet to its nearest generated jet.
    """
    lower_bounds = compute_emd_lower_bounds(reference, generated)

    @cache
    def get_distance(reference_index: int, generated_index: int) -> float:
        return compute_emd(reference[reference_index], generated[generated_index])

    def find_nearest_reference(generated_index: int) -> _Neighbour:
        return _find_nearest(lower_bounds[:, generated_index], lambda index: get_distance(index, generated_index))

    def find_nearest_generated(reference_index: int) -> _Neighbour:
        return _find_nearest(lower_bounds[reference_index], partial(get_distance, reference_index))

    covered_indices = {find_nearest_reference(index).jet_index for index in range(len(generated))}
    matching_distances = [find_nearest_generated(index).distance for index in range(len(reference))]
    return len(covered_indices) / len(reference), float(np.mean(matching_distances))


def compute_emd(first: Array, second: Array) -> float:
    """Compute the energy mover's distance (EMD) between two jets, with R = 1 (arXiv:1902.02346).

    EMD = min over flows f of sum(f_ij ΔR_ij) + |sum(pT) - sum(pT')|, where f_ij is the pT that moves from particle i
    of one jet to particle j of the other.

    Args:
        first: `(n_slots, 3)`, with the columns (eta_rel, phi_rel, pt_rel).
        second: the other jet, likewise.
    """
    first = first[first[:, PT] > 0].astype(np.float64)
    second = second[second[:, PT] > 0].astype(np.float64)
    if len(first) == len(second) == 0:
        return 0.0
    # An extra particle in each jet, at unit distance from all others, takes up the difference in total pT.
    cost = np.ones((len(first) + 1, len(second) + 1))
    cost[:-1, :-1] = np.hypot(first[:, None, ETA] - second[:, ETA], first[:, None, PHI] - second[:, PHI])
    pt_difference = first[:, PT].sum() - second[:, PT].sum()
    first_weights = np.append(first[:, PT], max(-pt_difference, 0))
    second_weights = np.append(second[:, PT], max(pt_difference, 0))
    return float(ot.emd2(first_weights, second_weights, cost, check_marginals=False, center_dual=False))


def compute_emd_lower_bounds(first: Array, second: Array) -> Array:
    """Compute a sliced-Wasserstein lower bound on `compute_emd` for all pairs of jets.

    If the jet with less total pT has more pT than the other on one side of a line, that excess must cross the line.
    The integral over parallel lines bounds the transport along one direction. The projections of a displacement onto
    D evenly spaced directions sum to at most its length divided by sin(pi / 2D), which bounds the whole transport.

    Args:
        first: `(n_first_jets, n_slots, 3)`.
        second: `(n_second_jets, n_slots, 3)`.

    Returns:
        `(n_first_jets, n_second_jets)`.
    """
    jets = np.concatenate([first, second]).astype(np.float64)
    cumulative_pt, bin_width = _compute_cumulative_projections(jets)
    first_cumulative, second_cumulative = np.split(cumulative_pt, [len(first)])
    first_totals, second_totals = np.split(jets[..., PT].sum(axis=1), [len(first)])
    bounds = np.empty((len(first), len(second)))
    for index in range(len(first)):
        pt_difference = first_totals[index] - second_totals
        half_difference = pt_difference[:, None] / 2
        crossing_pt = np.abs(first_cumulative[index] - second_cumulative - half_difference) - np.abs(half_difference)
        transport = crossing_pt.clip(0).sum(axis=1) * bin_width * np.sin(np.pi / (2 * DIRECTION_COUNT))
        bounds[index] = np.abs(pt_difference) + transport
    return bounds


def _compute_cumulative_projections(jets: Array) -> tuple[Array, float]:
    """Return the pT below a line, averaged over the lines in each bin, and the bin width.

    The first has the shape `(n_jets, DIRECTION_COUNT * BIN_COUNT)`.
    """
    is_particle = jets[..., PT] > 0
    jet_index = np.nonzero(is_particle)[0]
    eta, phi, pt = jets[is_particle].T[..., None]
    angles = np.arange(DIRECTION_COUNT) * np.pi / DIRECTION_COUNT
    projections = eta * np.cos(angles) + phi * np.sin(angles)  # (n_particles, n_directions)
    half_range = np.quantile(np.append(np.abs(projections), 0), 0.99) + 1e-9
    bin_width = 2 * half_range / BIN_COUNT
    # A particle contributes partly to the bin that contains it, and fully to all later bins.
    position_in_bin, bin_index = np.modf(np.clip((projections + half_range) / bin_width, 0, BIN_COUNT))
    increments = np.zeros((len(jets), DIRECTION_COUNT, BIN_COUNT + 2))
    for offset, weight in enumerate((1 - position_in_bin, position_in_bin)):
        indices = (jet_index[:, None], np.arange(DIRECTION_COUNT), bin_index.astype(int) + offset)
        np.add.at(increments, indices, pt * weight)
    return increments[..., :BIN_COUNT].cumsum(axis=2).reshape(len(jets), -1), bin_width


def _find_nearest(lower_bounds: Array, get_distance: Callable[[int], float]) -> _Neighbour:
    """Evaluate candidates in the order of their bounds, until no other can be nearer. A tie goes to the first index."""
    nearest = _Neighbour(np.inf, 0)
    for index in np.argsort(lower_bounds).tolist():
        if lower_bounds[index] > nearest.distance:
            break
        nearest = min(nearest, _Neighbour(get_distance(index), index))
    return nearest
