"""The networks of `density.py` in torch, for training and for the likelihood."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from flowmorph.aliases import Array
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.flows import spline_density
from flowmorph.jets.flows.conditions.density import SCORE_GRID, DensityTables, compute_score, compute_table_value
from flowmorph.jets.model.header import SAMPLED_VARIABLES
from flowmorph.jets.model.model import JetModel

WEIGHT_NAMES = (
    "density.weight1",
    "density.bias1",
    "density.weight2",
    "density.bias2",
    "density.weight3",
    "density.bias3",
)
MIN_COUNT_PROBABILITY = 1e-9  # for a multiplicity that no training jet had
MIN_QUANTILE_SLOPE = 1e-3  # a lower bound on d log(value) / d score, which keeps the density of a point mass finite


def compute_spline_parameters(weights: Mapping[str, Tensor], inputs: Tensor) -> Tensor:
    """Evaluate a batch of three-layer ReLU networks.

    Args:
        weights: The tensors of WEIGHT_NAMES, whose first axis is the network.
        inputs: Shape (n_networks, n_inputs, n_jets).

    Returns:
        The parameters for `spline_density`, of shape (n_parameters, n_networks, n_jets).
    """
    hidden = torch.baddbmm(weights["density.bias1"], weights["density.weight1"], inputs).relu()
    hidden = torch.baddbmm(weights["density.bias2"], weights["density.weight2"], hidden).relu()
    outputs = torch.baddbmm(weights["density.bias3"], weights["density.weight3"], hidden)
    return outputs.transpose(0, 1).contiguous()


def compute_log_density(model: JetModel, jets: JetValues) -> Array:
    """Evaluate the density of the flow's conditions, conditional on the jet's pT, eta and class.

    Args:
        model: A model with the sampler "density".
        jets: The jet-level variables.

    Returns:
        log P(multiplicity) + log p(relative mass) + log p(constituent pT fraction), of shape (n_jets,). The second
        term is omitted for a jet of one particle, and the third if `model.header.whole`.
    """
    tables = DensityTables(model.header, model.arrays)
    labels = jets.label.astype(int)
    variables = {"pt": jets.pt, "eta": jets.eta}
    targets = {"count": jets.count, "mass": jets.mass}
    if not model.header.whole:
        targets["kept"] = jets.constituent_pt_fraction

    log_density = np.zeros(len(labels))
    for name, values in targets.items():
        parameters = _evaluate_network(model, name, tables.build_inputs(variables, labels))
        variables[name] = values
        if name == "count":
            log_density += _compute_count_log_probability(tables, values.astype(int), labels, parameters)
        else:
            log_density += _compute_variable_log_density(tables, name, variables, labels, parameters)
    return log_density


def _evaluate_network(model: JetModel, name: str, inputs: Array) -> Tensor:
    """Return the float64 outputs (n_parameters, n_jets) of the network for the variable `name`."""
    index = SAMPLED_VARIABLES.index(name)
    weights = {key: torch.tensor(model.arrays[key][index, None]).double() for key in WEIGHT_NAMES}
    return compute_spline_parameters(weights, torch.tensor(inputs[None]).double())[:, 0]


def _compute_count_log_probability(tables: DensityTables, counts: Array, labels: Array, parameters: Tensor) -> Array:
    """Return the log probability of the interval of scores that maps to each multiplicity."""

    def compute_cdf(max_counts: Array) -> Tensor:
        scores = compute_score(tables.count_cdf[labels, max_counts]).clip(-1e3, 1e3)
        logit, _ = spline_density.compute_cdf_logit(torch.tensor(scores), parameters)
        return logit.sigmoid()

    probability = compute_cdf(counts) - compute_cdf(counts - 1)
    return np.asarray(np.log(probability.numpy() + MIN_COUNT_PROBABILITY))


def _compute_variable_log_density(
    tables: DensityTables, name: str, variables: Mapping[str, Array], labels: Array, parameters: Tensor
) -> Array:
    """Return log p(score) - log(d value / d score) for a variable with a logarithmic table, or 0 where it is 0."""
    values = variables[name]
    scores = tables.encode_values(name, compute_table_value(name, variables), labels)
    interval = np.searchsorted(SCORE_GRID[1:-1], scores)
    slope = np.diff(tables.quantiles[name])[labels, interval] / (SCORE_GRID[1] - SCORE_GRID[0])
    log_jacobian = np.log(np.maximum(slope, MIN_QUANTILE_SLOPE) * values + 1e-30)
    score_log_density = spline_density.compute_log_density(torch.tensor(scores), parameters).numpy()
    return np.where(values > 0, score_log_density - log_jacobian, 0)
