"""Energy flow polynomials (Komiske, Metodiev and Thaler, arXiv:1712.07124) up to degree 4.

Each polynomial corresponds to a multigraph. It is the sum, over all assignments of particles to the nodes, of the
product of the nodes' pTs and the edges' distances ΔR. Its degree is the number of edges. As in jetnet, the measure is
the hadronic one with beta = 1, and the pTs are not normalised.
"""

from __future__ import annotations

from itertools import combinations_with_replacement

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import ETA, PHI, PT
from flowmorph.runtime.threads import map_in_threads, split_into_blocks

PAIRS_PER_BLOCK = 1 << 15  # of particles
MAX_DEGREE = 4
CONNECTED_GRAPH_COUNT = 21
W1_COLUMNS = slice(13, 18)  # the five connected graphs with 4 nodes and 4 edges, in energyflow's order

# The degree of each connected graph that is a factor of a disconnected one, by column.
_DEGREE_BY_COLUMN = {1: 1, 2: 2, 3: 2, 4: 3, 5: 3, 6: 3, 7: 3, 8: 3}
# The columns whose product is each disconnected graph.
_DISCONNECTED_GRAPHS = [
    columns
    for factor_count in range(2, MAX_DEGREE + 1)
    for columns in combinations_with_replacement(_DEGREE_BY_COLUMN, factor_count)
    if sum(_DEGREE_BY_COLUMN[column] for column in columns) <= MAX_DEGREE
]


def compute_energy_flow_polynomials(particles: Array) -> Array:
    """Compute all energy flow polynomials up to degree 4.

    Args:
        particles: `(n_jets, n_slots, 3)`, with the columns (eta_rel, phi_rel, pt_rel).

    Returns:
        float64 `(n_jets, 36)`: the 21 connected graphs, followed by the 15 disconnected ones.
    """
    # The cost is cubic in the number of slots, so jets of equal length are processed together, without their padding.
    slot_numbers = np.arange(1, particles.shape[1] + 1)
    lengths = np.where(particles[..., PT] != 0, slot_numbers, 0).max(axis=1, initial=1)
    blocks = []
    for length in np.unique(lengths).tolist():
        rows = np.flatnonzero(lengths == length)
        blocks += [rows[block] for block in split_into_blocks(len(rows), max(PAIRS_PER_BLOCK // length**2, 1))]
    connected = np.empty((len(particles), CONNECTED_GRAPH_COUNT))

    def fill_block(rows: Array) -> None:
        connected[rows] = _compute_connected_graphs(particles[rows, : lengths[rows[0]]])

    map_in_threads(fill_block, blocks)
    disconnected = [connected[:, columns].prod(axis=1) for columns in _DISCONNECTED_GRAPHS]
    return np.column_stack([connected, *disconnected])


def _compute_connected_graphs(particles: Array) -> Array:
    """Return `(n_jets, 21)`, by variable elimination: the nodes of a graph are summed out one at a time.

    In the paper's notation, z_i is the pT and theta_ij the distance. v<n> is sum_j z_j theta_ij^n.
    """
    eta, phi, z = (particles[..., column].astype(np.float64) for column in (ETA, PHI, PT))
    delta_phi = np.abs(phi[:, :, None] - phi[:, None])
    theta2 = (eta[:, :, None] - eta[:, None]) ** 2 + np.minimum(delta_phi, 2 * np.pi - delta_phi) ** 2
    theta = np.sqrt(theta2)  # (n_jets, n_slots, n_slots)
    two_edge_path = (theta * z[:, None]) @ theta  # sum_k theta_ik z_k theta_kj

    def contract(edges: Array, node_factor: Array | float = 1.0) -> Array:
        """Return sum_j edges_ij z_j node_factor_j, with shape `(n_jets, n_slots)`."""
        contracted: Array = (edges @ (z * node_factor)[..., None])[..., 0]
        return contracted

    v1, v2, v3, v4 = (contract(edges) for edges in (theta, theta2, theta2 * theta, theta2 * theta2))
    chain = contract(two_edge_path)
    triangle = contract(two_edge_path * theta)
    # Each graph as a function of its last node, in energyflow's order.
    graphs: list[Array | float] = [1.0, v1, v2, v1**2]  # degrees 0 to 2
    graphs += [v3, v1 * v2, triangle, v1**2 * v1, v1 * chain]  # degree 3
    graphs += [v4, v3 * v1, v2**2, contract(two_edge_path * theta2)]  # degree 4, with 2 or 3 nodes
    graphs += [v2 * v1**2, v2 * chain, v1 * contract(theta2, v1), triangle * v1, contract(two_edge_path**2)]  # 4 nodes
    graphs += [(v1**2) ** 2, chain**2, v1**2 * chain]  # 5 nodes
    return np.column_stack([(z * graph).sum(axis=1) for graph in graphs])
