"""One optimization step: fetch a batch, compute the gradients, and update the weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from flowmorph.nn.cuda_graph import GraphedMethod
from flowmorph.nn.soap import Soap


class Objective(Protocol):
    """What a job minimizes."""

    def get_batch(self, step_index: int) -> Sequence[Tensor]:
        """Return the arguments of `compute_gradients` for the step `step_index`, on the weights' device."""

    def compute_gradients(self, *batch: Tensor) -> None:
        """Set the `grad` of every optimized weight. The restrictions of `GraphedMethod` apply."""


class TrainStep:
    """A SOAP step on an objective. On a GPU it is replayed from CUDA graphs.

    Args:
        objective: Provides the batches and the gradients.
        optimizer: Updates the weights.
        frozen_masks: Pairs of an optimized weight and a boolean mask of its elements that must keep their values.
    """

    def __init__(
        self, objective: Objective, optimizer: Soap, frozen_masks: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> None:
        self.optimizer = optimizer
        self._objective = objective
        self._frozen_weights = [(weight, mask, weight.detach().clone()) for weight, mask in frozen_masks]
        self._graphs: dict[tuple[torch.Size, ...], GraphedMethod] = {}  # by the shapes of the batch

    def __call__(self, step_index: int, learning_rate: float) -> None:
        """Take the step `step_index`, counted from 0, at `learning_rate`."""
        batch = self._objective.get_batch(step_index)
        shapes = tuple(tensor.shape for tensor in batch)
        if shapes not in self._graphs:
            self._graphs[shapes] = GraphedMethod(self._compute_gradients, self.optimizer.device)
        self._graphs[shapes](*batch)
        self.optimizer.step(step_index, learning_rate)
        for weight, mask, initial_values in self._frozen_weights:
            weight.detach().copy_(torch.where(mask, initial_values, weight.detach()))

    def _compute_gradients(self, *batch: Tensor) -> None:
        self._objective.compute_gradients(*batch)
        # SOAP mixes the elements of a matrix, so a frozen element's gradient would move the other elements.
        for weight, mask, _ in self._frozen_weights:
            weight.grad = torch.where(mask, 0, cast(Tensor, weight.grad))
        self.optimizer.load_gradients()
