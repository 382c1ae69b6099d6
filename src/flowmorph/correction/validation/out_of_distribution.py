"""Detect objects outside the training distribution, from the model alone."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from scipy.spatial import KDTree
from scipy.special import chdtri, ndtr, ndtri

from flowmorph.aliases import MC, Array
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.validation.formatting import format_number
from flowmorph.io.expression import Expression
from flowmorph.modelfile.limits import CHECK_ROWS
from flowmorph.runtime.threads import split_into_blocks

FALSE_POSITIVE_RATE = 1e-3  # of each of the two tests in the latent space, on the training distribution
NEIGHBOUR_DISTANCE_FACTOR = 1.5  # times the largest nearest-neighbour distance among the model's check rows
_BLOCK_ROWS = 8192


def find_outliers(model: Correction, columns: Mapping[str, Array]) -> dict[str, Array]:
    """Find the simulated objects that lie outside the training distribution.

    Args:
        model: The correction.
        columns: The model's inputs, each of shape (n_rows,).

    Returns:
        For each reason, as a clause of a sentence, the mask of the rows to which it applies.
    """
    header = model.header
    mask_by_reason = {}
    for condition, (knots, _) in zip(header.conditions, model.tables.conditions, strict=True):
        # The outermost cells of a table hold about a dozen rows, too few to count as trained.
        inner_knots = knots[1:-1].tolist()
        low = min([*inner_knots, condition.quantiles[0]])
        high = max([*inner_knots, condition.quantiles[-1]])
        values = columns[condition.name]
        reason = f"{condition.name} is beyond the trained {format_number(low, 4)} to {format_number(high, 4)}"
        mask_by_reason[reason] = (values < low) | (values > high)
    if len(header.conditions) > 1:
        mask_by_reason["the conditions did not occur together"] = _find_distant_conditions(model, columns)
    if header.within:
        row_count = len(columns[header.inputs[0]])
        mask_by_reason[f"they fail {header.within}"] = ~Expression(header.within).evaluate_cut(columns, row_count)

    latent, has_zero_density = _transform_to_latent(model, columns)
    dimension = len(header.coordinates)
    has_large_component = np.abs(latent).max(axis=0) > -ndtri(FALSE_POSITIVE_RATE / 2 / dimension)
    has_large_norm = np.square(latent).sum(axis=0) > chdtri(dimension, FALSE_POSITIVE_RATE)
    is_outlier = has_large_component | has_large_norm
    largest_components = np.abs(latent).argmax(axis=0)
    for name in header.feature_names:
        is_feature_component = np.array([coordinate.feature == name for coordinate in header.coordinates])
        reason = f"{name} is unlike the training's, given the other inputs"
        mask_by_reason[reason] = is_outlier & is_feature_component[largest_components]
    mask_by_reason["they break a relation or a bound of the training"] = has_zero_density
    return mask_by_reason


def _transform_to_latent(model: Correction, columns: Mapping[str, Array]) -> tuple[Array, Array]:
    """Return the flow's latent z, shape (n_coordinates, n_rows), and the mask of the rows with a density of 0.

    z is standard normal for the training's simulation.
    """
    import torch

    from flowmorph.correction.flow.density import CorrectionLayer

    layer = CorrectionLayer(model)
    feature_count = len(model.header.features)
    input_columns = [columns[name] for name in model.header.inputs]
    inputs = torch.from_numpy(np.stack([*input_columns, np.full_like(input_columns[0], MC)], axis=1))
    latent_blocks, log_determinant_blocks = [], []
    with torch.no_grad():
        for rows in split_into_blocks(len(inputs), _BLOCK_ROWS):
            latent, log_determinant = layer.inverse(inputs[rows, :feature_count], inputs[rows, feature_count:])
            latent_blocks.append(latent.numpy())
            log_determinant_blocks.append(log_determinant.numpy())
    return np.concatenate(latent_blocks).T, ~np.isfinite(np.concatenate(log_determinant_blocks))


def _find_distant_conditions(model: Correction, columns: Mapping[str, Array]) -> Array:
    """Return the mask of the rows whose conditions are far from those of every check row of `model`.

    The last three quarters of the check rows are a random sample of the training. The distance is the Mahalanobis
    distance between the conditions' ranks, so that a row with the opposite correlation is far.
    """
    header = model.header

    def compute_ranks(conditions: Array) -> Array:
        pairs = zip(conditions, model.tables.conditions, strict=True)
        return np.stack([ndtr(np.interp(values, *table)) for values, table in pairs], axis=1)

    training_ranks = compute_ranks(model.arrays["check_inputs"][len(header.features) :, CHECK_ROWS // 4 :])
    # The ridge term keeps the scale finite for a condition that is constant in these few rows.
    covariance = np.cov(training_ranks.T) + 2e-3 * np.eye(len(header.conditions))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    tree = KDTree(training_ranks @ whitening)
    neighbour_distances, _ = tree.query(tree.data, 2)
    max_distance = NEIGHBOUR_DISTANCE_FACTOR * max(neighbour_distances.max(), 0.5)
    distances, _ = tree.query(compute_ranks(np.stack([columns[name] for name in header.condition_names])) @ whitening)
    is_distant: Array = distances > max_distance
    return is_distant
