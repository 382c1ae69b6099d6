"""Merge an ensemble of fits into one wider network, whose outputs are the mean of theirs.

Fits with the same likelihood can give different corrections, and their mean has a lower variance.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from scipy.linalg import block_diag

from flowmorph.aliases import Array

Weights = Mapping[str, Array]


def merge_ensemble(members: Sequence[Weights], compute_losses: Callable[[Weights], Array]) -> dict[str, Array]:
    """Merge an ensemble, using for each coordinate either the members' mean or the best member.

    Two members can describe one distribution with different splines, whose mean describes another distribution. So a
    coordinate gets its best member if the loss of the mean is higher than the mean of the members' losses.

    Args:
        members: Each member's weights, by their names in a model file.
        compute_losses: Returns the validation losses of a set of weights, of shape (n_coordinates,).

    Returns:
        The weights of the merged network.
    """
    member_count, coordinate_count = len(members), len(members[0]["bias1"])
    mean_network = merge_members(members, np.full((member_count, coordinate_count), 1 / member_count))
    if member_count == 1:
        return mean_network
    member_losses = np.stack([compute_losses(member) for member in members])
    is_best_member = np.arange(member_count)[:, None] == member_losses.argmin(axis=0)
    use_mean = compute_losses(mean_network) <= member_losses.mean(axis=0)
    return merge_members(members, np.where(use_mean, 1 / member_count, is_best_member))


def merge_members(members: Sequence[Weights], coefficients: Array) -> dict[str, Array]:
    """Concatenate the members' hidden units, and combine their outputs linearly.

    Args:
        members: Each member's weights, by their names in a model file.
        coefficients: The factor on each member's outputs, of shape (n_members, n_coordinates).

    Returns:
        The weights of the merged network.
    """
    stacked = {name: np.stack([member[name] for member in members]) for name in members[0]}
    coefficients = coefficients.astype(np.float32)[..., None, None]
    merged = {}
    for name in ("weight1", "bias1", "switch_bias1", "bias2"):
        merged[name] = np.concatenate(stacked[name], axis=1)
    merged["weight2"] = np.stack([block_diag(*matrices) for matrices in zip(*stacked["weight2"], strict=True)])
    merged["weight3"] = np.concatenate(stacked["weight3"] * coefficients, axis=2)
    merged["prior"] = (stacked["prior"] * coefficients.swapaxes(1, 2)).sum(axis=0)
    for name in ("bias3", "switch_bias3", "direct", "switch_direct"):
        merged[name] = (stacked[name] * coefficients).sum(axis=0)
    return merged
