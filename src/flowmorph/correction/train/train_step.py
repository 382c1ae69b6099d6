"""The correction's objective and optimizer, for the loop in `nn/loop.py`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.model.header import SPLINE
from flowmorph.correction.train import fused_loss
from flowmorph.correction.train.loss import Batch, compute_losses
from flowmorph.nn.soap import Soap
from flowmorph.nn.train_step import TrainStep

FULL_REGULARIZATION_ROWS = 4000  # effective rows of both samples, beyond which weight decay and damping fall as 1 / n
SHARED_WEIGHT_DECAY = 0.1  # relative to the switch's: sharp relations that both samples share need large weights
MAX_GRADIENT_NORM = 2.0


class CorrectionObjective:
    """The weighted negative log-likelihood of both samples, summed over the networks.

    Args:
        networks: The networks to optimize.
        samples: The simulation's and the data's rows, in random order.
        batch_size: The rows in a step. Each sample provides half, so that the smaller one has the same influence.
        spline_l2_penalty: As in `loss.compute_losses`.

    Attributes:
        output_biases: A view of the third layer's bias and switch bias, which receives a `grad` too.
    """

    def __init__(self, networks: Networks, samples: Sequence[Batch], batch_size: int, spline_l2_penalty: float) -> None:
        self.networks = networks
        self.output_biases = networks.third.detach()[..., :2]
        self._layers = list(networks.parameters())
        self._samples = samples
        self._rows_per_sample = batch_size // 2
        self._spline_l2_penalty = spline_l2_penalty
        self._loss_sum = networks.prior.new_zeros((), dtype=torch.float64)

    def get_batch(self, step_index: int) -> Batch:
        """Return the next rows of both samples."""
        start = (step_index + 1) * self._rows_per_sample
        parts: list[Batch] = []
        for sample in self._samples:
            parts += _slice_cyclically(sample, start, self._rows_per_sample)
        return Batch(*(torch.cat(tensors, dim=-1) for tensors in zip(*parts, strict=True)))

    def compute_gradients(self, *tensors: Tensor) -> None:
        """Set the gradients for a `Batch`. Each network is clipped separately, so a hard feature slows no other."""
        batch = Batch(*tensors)
        gradients: Sequence[Tensor]
        if batch.weight.is_cpu:
            losses, gradients = fused_loss.compute_losses_and_gradients(self.networks, batch, self._spline_l2_penalty)
            loss = (losses @ batch.weight).sum() / batch.row_count
        else:
            losses = compute_losses(self.networks, batch, self._spline_l2_penalty)
            loss = (losses @ batch.weight).sum() / batch.row_count
            gradients = torch.autograd.grad(loss, self._layers)
        self._loss_sum += loss.detach()

        norms = torch.cat([gradient.flatten(1) for gradient in gradients], dim=1).norm(dim=1)
        clip_factors = (MAX_GRADIENT_NORM / norms).clamp(max=1)[:, None, None]
        for layer, gradient in zip(self._layers, gradients, strict=True):
            layer.grad = gradient * clip_factors
            if layer is self.networks.third:
                self.output_biases.grad = layer.grad[..., :2]

    def pop_loss_sum(self) -> float:
        """Return the sum of the training losses since the last call, and reset it."""
        loss_sum = self._loss_sum.item()
        self._loss_sum.zero_()
        return loss_sum


def build_train_step(objective: CorrectionObjective, effective_rows: float, *, linear_only: bool = False) -> TrainStep:
    """Build the optimizer and its step.

    Args:
        objective: The loss, with the networks to optimize.
        effective_rows: The smaller of the two samples' effective sizes, (Σw)² / Σw².
        linear_only: Whether to optimize only the linear skip connection and the biases of the outputs that have one.

    Returns:
        The step.
    """
    networks, biases = objective.networks, objective.output_biases
    frozen_masks = []
    if effective_rows <= FULL_REGULARIZATION_ROWS:
        # A slope for every input would overfit so few rows, so the skip connection reads only the flags.
        frozen_masks.append((networks.direct, ~networks.is_flag))

    if linear_only:
        output_index = torch.arange(biases.shape[1], device=biases.device)[:, None]
        is_spline_output = (output_index >= SPLINE) & (output_index <= 3 * networks.bins)
        frozen_masks.append((biases, is_spline_output))
        return TrainStep(objective, Soap([[biases], [networks.direct]], concatenate=True), frozen_masks)

    # Weight decay and damping act as a prior, so they weaken as the samples grow. The shared biases do not decay.
    strength = min(FULL_REGULARIZATION_ROWS / (2 * effective_rows), 1)
    weights = networks.get_weight_views()
    weight_decays = [
        (strength, [weights["switch_bias1"]]),
        (strength * SHARED_WEIGHT_DECAY, [weights["weight1"], weights["weight2"], weights["weight3"]]),
    ]
    groups = [[networks.first], [networks.second], [networks.third], [networks.direct]]
    optimizer = Soap(groups, weight_decays, concatenate=True, damping=(strength, strength, strength, 0))
    return TrainStep(objective, optimizer, frozen_masks)


def _slice_cyclically(sample: Batch, start: int, row_count: int) -> Iterator[Batch]:
    """Yield slices with `row_count` rows in total, which begin at `start` and wrap around at the sample's end."""
    while row_count:
        start %= sample.row_count
        part = sample.slice_rows(start, start + row_count)
        yield part
        start += part.row_count
        row_count -= part.row_count
