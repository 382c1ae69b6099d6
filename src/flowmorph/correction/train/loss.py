"""The training loss in torch. It runs on a GPU, and is the reference for `loss_kernel.py`."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from flowmorph.correction.flow.networks import Networks
from flowmorph.modelfile.constants import FORBIDDEN_LOGIT, TAIL_BOUND
from flowmorph.nn.splines import evaluate_spline


class Batch(NamedTuple):
    """Encoded rows. The row is the last axis of each tensor."""

    score: Tensor  # (n_coordinates, n_rows): the normal score
    component_index: Tensor  # (n_coordinates, n_rows): 0 for the continuum and k + 1 for point mass k
    forbidden: Tensor  # (n_coordinates, n_rows): bit k is set where the rules exclude component k
    context: Tensor  # (1 + n_context, n_rows): the switch, and the networks' other inputs
    weight: Tensor  # (n_rows,)

    @property
    def row_count(self) -> int:
        """The number of rows."""
        return len(self.weight)

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return a view of the rows from `start` up to `stop`."""
        return type(self)(*(tensor[..., start:stop] for tensor in self))


def _compute_logit_masks(forbidden: Tensor, component_count: int) -> Tensor:
    """Return FORBIDDEN_LOGIT for each excluded component, and else 0, as (n_networks, n_components, n_rows)."""
    bit_indices = torch.arange(component_count, device=forbidden.device, dtype=forbidden.dtype)[:, None]
    return FORBIDDEN_LOGIT * (forbidden[:, None] >> bit_indices & 1)


def compute_losses(networks: Networks, batch: Batch, spline_l2_penalty: float = 0) -> Tensor:
    """Compute the negative log-likelihood of each row under each network.

    It is -log p(component), plus -log N(latent) - log(d latent / d score) for a row in the continuum.

    Args:
        networks: One network for each coordinate of each ensemble member.
        batch: The rows.
        spline_l2_penalty: The coefficient of the spline's squared logits, a regulariser towards the identity.

    Returns:
        The unweighted losses, of shape (n_networks, n_rows).
    """
    score = batch.score.repeat(networks.fits, 1)
    component_index = batch.component_index.repeat(networks.fits, 1)
    forbidden = batch.forbidden.repeat(networks.fits, 1)
    outputs = networks(batch.context)
    latent, log_slope = evaluate_spline((score - outputs.shift) * torch.exp(-outputs.log_scale), outputs.spline)
    # Beyond TAIL_BOUND, z^2 / 2 continues logarithmically. Otherwise one outlier would dominate a batch, and a row
    # of negative weight would make the loss unbounded below.
    clamped = latent.clamp(-TAIL_BOUND, TAIL_BOUND)
    continuum_loss = clamped**2 / 2 + TAIL_BOUND * torch.log1p((latent - clamped).abs()) + math.log(2 * math.pi) / 2
    continuum_loss = continuum_loss - log_slope + outputs.log_scale
    if spline_l2_penalty:
        continuum_loss = continuum_loss + spline_l2_penalty * outputs.spline.square().sum(0)
    logits = outputs.logits + _compute_logit_masks(forbidden, outputs.logits.shape[1])
    log_probability: Tensor = logits.log_softmax(dim=1).gather(1, component_index[:, None].long())[:, 0]
    return torch.where(component_index == 0, continuum_loss, 0) - log_probability
