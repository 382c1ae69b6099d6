"""Fit `jets/flows/conditions/density.py`: the jet-level variables, conditional on any subset that a user may set."""

from __future__ import annotations

import itertools
import math

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor

from flowmorph.aliases import Array
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.flows import spline_density
from flowmorph.jets.flows.conditions.density import (
    INPUT_DEPENDENCIES,
    SCORE_GRID,
    DensityTables,
    compute_score,
    compute_table_value,
    iterate_sampling_order,
)
from flowmorph.jets.flows.conditions.reference import WEIGHT_NAMES, compute_spline_parameters
from flowmorph.jets.model.header import SAMPLED_VARIABLES, JetHeader
from flowmorph.modelfile.constants import BASE_SCALE
from flowmorph.nn.loop import Schedule, WeightAveraging, run_training
from flowmorph.nn.soap import Soap
from flowmorph.nn.train_step import TrainStep

BATCH_SIZE = 512
LEARNING_RATE, WARMUP_STEPS = 6e-3, 20
WEIGHT_DECAY = 0.05
EPOCHS, MAX_STEPS = 15, 4000
# The final fraction of the steps over which the weights are averaged. Those of a single step would shift the
# variables' means by 1% of their widths.
AVERAGING_FRACTION = 0.3
# The sets of variables that a user may provide. Repeating None makes a mass or a multiplicity less frequent.
_REQUESTS = [
    {name for name in names if name}
    for names in itertools.product(("pt", None), ("eta", None), (None, None, "mass", "jet_mass"), (None, None, "count"))
]


def fit_density(header: JetHeader, jets: JetValues, multiplicity_counts: Array, seed: int) -> dict[str, Array]:
    """Fit a quantile table for each variable and class, and a conditional spline on the resulting scores.

    Args:
        header: The model's header.
        jets: The variables of a sample of the training jets.
        multiplicity_counts: The number of all training jets, indexed by [class, multiplicity - 1].
        seed: Seeds the tie-breaking, the initial weights and the batches.

    Returns:
        The arrays of `header.sampler_shapes`.
    """
    rng = np.random.default_rng(seed)
    if header.whole:
        jets = jets._replace(jet_mass=jets.mass * jets.pt)
    variables = jets._asdict() | {"kept": jets.constituent_pt_fraction, "mass_ratio": jets.mass_ratio}
    labels = jets.label.astype(int)
    is_defined = np.ones((len(SAMPLED_VARIABLES), len(labels)), bool)
    is_defined[SAMPLED_VARIABLES.index("mass")] = jets.count > 1  # a single particle has no mass to sample

    scores = np.zeros(is_defined.shape, np.float32)
    quantiles = np.zeros((len(SAMPLED_VARIABLES), header.classes, len(SCORE_GRID)), np.float32)
    for index, name in enumerate(SAMPLED_VARIABLES):
        for label in range(header.classes):
            rows = is_defined[index] & (labels == label)
            values = compute_table_value(name, variables)[rows]
            if len(values):
                quantiles[index, label] = np.quantile(values, expit(SCORE_GRID / BASE_SCALE))
                ranks = np.lexsort((rng.random(len(values)), values)).argsort()  # ties are broken at random
                scores[index, rows] = compute_score((ranks + 0.5) / len(values))

    arrays = {
        "counts": multiplicity_counts[:, : header.particles].astype(np.float32),
        "density.quantiles": quantiles[:-1],
    }
    tables = DensityTables(header, arrays)
    raw_inputs = np.array(
        [tables.compute_raw_input(name, variables, labels) for name in INPUT_DEPENDENCIES], np.float64
    )
    moments = [raw_inputs.mean(axis=1), np.hypot(raw_inputs.std(axis=1), 0.01)]
    arrays["density.moments"] = np.array(moments, np.float32)
    inputs = DensityTables(header, arrays).build_inputs(variables, labels)
    objective = _DensityObjective(
        header, torch.tensor(inputs.T.copy()), torch.tensor(scores), torch.tensor(is_defined), seed
    )
    return arrays | _fit_networks(objective, min(math.ceil(EPOCHS * len(labels) / BATCH_SIZE), MAX_STEPS))


class _DensityObjective:
    """The negative log-likelihood of the scores, with the inputs masked as for a random request.

    Args:
        header: The model's header.
        inputs: The networks' inputs, of shape (n_jets, n_inputs).
        scores: The targets, of shape (n_networks, n_jets).
        is_defined: Which targets enter the loss, of shape (n_networks, n_jets).
        seed: Seeds the initial weights and the batches.
    """

    def __init__(self, header: JetHeader, inputs: Tensor, scores: Tensor, is_defined: Tensor, seed: int) -> None:
        self._inputs = inputs
        self._scores = scores
        self._is_defined = is_defined
        self._input_masks = _build_input_masks(header)
        self._generator = torch.Generator().manual_seed(seed)
        self.weights = {name: torch.zeros(header.sampler_shapes[name]) for name in WEIGHT_NAMES}
        for name in ("density.weight1", "density.weight2"):
            self.weights[name].normal_(std=self.weights[name].shape[2] ** -0.5, generator=self._generator)
        for weight in self.weights.values():
            weight.requires_grad_()

    def get_batch(self, step_index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Sample the next masked inputs, scores and `is_defined`. This fit never resumes, so it needs no index."""
        rows = torch.randint(len(self._inputs), (BATCH_SIZE,), generator=self._generator)
        row_masks = []
        for masks in self._input_masks:
            row_masks.append(masks[torch.randint(len(masks), rows.shape, generator=self._generator)])
        return (torch.stack(row_masks) * self._inputs[rows]).mT, self._scores[:, rows], self._is_defined[:, rows]

    def compute_gradients(self, *batch: Tensor) -> None:
        """Set the gradients of the mean loss of a batch."""
        inputs, scores, is_defined = batch
        for weight in self.weights.values():
            weight.grad = None
        log_densities = spline_density.compute_log_density(scores, compute_spline_parameters(self.weights, inputs))
        loss = -(log_densities * is_defined).sum() / BATCH_SIZE
        loss.backward()


def _build_input_masks(header: JetHeader) -> list[Tensor]:
    """Return for each network a mask (n_cases, n_inputs) of the inputs that are available to it in each request."""
    masks: dict[str, list[list[bool]]] = {name: [] for name in SAMPLED_VARIABLES}
    for request in _REQUESTS:
        for name, available_names in iterate_sampling_order(request):
            if header.whole:
                available_names -= {"kept"}
            is_available = [required_names <= available_names for required_names in INPUT_DEPENDENCIES.values()]
            # The inputs are the variables, a flag for each, and the one-hot class.
            masks[name].append(is_available + is_available + [True] * header.classes)
    return [torch.tensor(network_masks, dtype=torch.float32) for network_masks in masks.values()]


def _fit_networks(objective: _DensityObjective, steps: int) -> dict[str, Array]:
    """Return the mean of the weights over the last AVERAGING_FRACTION of `steps`."""
    tensors = list(objective.weights.values())
    matrices, biases = tensors[::2], tensors[1::2]
    optimizer = Soap(zip(matrices, biases, strict=True), [(WEIGHT_DECAY, matrices)], concatenate=True)
    averages = {name: torch.zeros_like(weight) for name, weight in objective.weights.items()}
    first_averaged_step = int((1 - AVERAGING_FRACTION) * steps)
    run_training(
        TrainStep(objective, optimizer),
        objective.weights,
        Schedule(peak_learning_rate=LEARNING_RATE, warmup_steps=WARMUP_STEPS, steps=steps),
        averaging=WeightAveraging(averages, lambda step_index: 1 / max(step_index - first_averaged_step + 1, 1)),
    )
    return {name: average.numpy() for name, average in averages.items()}
