"""The conditioner networks, which compute the parameters of each coordinate's distribution from its context.

The row is the last axis of every tensor. With c the context channels before a coordinate, and s = -1/2 for simulation
and +1/2 for data, its network is:

    h1     = relu(weight1 c + bias1 + s switch_bias1)
    h2     = relu(weight2 h1 + bias2)
    raw    = weight3 h2 + bias3 + s switch_bias3 + (direct + s switch_direct) c
    output = limit tanh(raw / limit)

`direct` is a linear skip connection to the shift, the log scale and the logits. It lets the indicator of a region with
few rows have its full effect, which the weight decay of the hidden layers would shrink.

`kernel.py` and `train/loss_kernel.py` implement the same network, and must change with it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Header

# For each parameter of `Networks`: an axis, and the arrays of a model file that are concatenated along it.
LAYERS = {
    "first": (2, ("bias1", "switch_bias1", "weight1")),
    "second": (2, ("bias2", "weight2")),
    "third": (2, ("bias3", "switch_bias3", "weight3")),
    "direct": (1, ("direct", "switch_direct")),
}


class DistributionParameters(NamedTuple):
    """The networks' outputs. In the continuum, spline((normal_score - shift) / exp(log_scale)) is standard normal.

    Attributes:
        shift: Shape (n_networks, n_rows).
        log_scale: Shape (n_networks, n_rows).
        spline: The logits of the bin widths, bin heights and inner slopes: (3 * n_bins - 1, n_networks, n_rows).
        logits: Those of the continuum and of each point-mass slot: (n_networks, n_components, n_rows).
    """

    shift: Tensor
    log_scale: Tensor
    spline: Tensor
    logits: Tensor


class Networks(nn.Module):
    """One network for each coordinate of each ensemble member, evaluated as a batch. The weights start at zero.

    Args:
        header: The model's header.
        fits: The ensemble size. There are n_networks = fits * n_coordinates networks, grouped by member.

    Attributes:
        first: The first layer, of shape (n_networks, n_hidden, 2 + n_context). Each layer starts with its biases.
        second: The second layer, of shape (n_networks, n_hidden, 1 + n_hidden).
        third: The output layer, of shape (n_networks, n_outputs, 2 + n_hidden).
        direct: The skip connection and then its switch term, of shape (n_networks, 2 * n_skip_outputs, n_context).
        prior: Fixed offsets to the components' logits, of shape (n_samples, n_networks, n_components).
        autoregressive_mask: The autoregressive mask of the context channels, of shape (n_networks, 1, n_context).
        is_flag: Whether a context channel is a region, a trend or a point-mass indicator, of shape (n_context,).
        limits: `Header.output_limits`, of shape (n_outputs, 1).
        sizes: `Header.context_sizes`, of shape (n_coordinates + 1,).
    """

    first: Tensor
    second: Tensor
    third: Tensor
    direct: Tensor

    def __init__(self, header: Header, fits: int = 1) -> None:
        super().__init__()
        self.hidden = header.hidden
        self.bins = header.bins
        self.fits = fits
        self.sizes = np.array(header.context_sizes)
        self._shapes = header.weight_shapes
        for layer, (axis, names) in LAYERS.items():
            zeros = torch.cat([torch.zeros(self._shapes[name]) for name in names], dim=axis)
            self.register_parameter(layer, nn.Parameter(zeros.repeat(fits, 1, 1)))

        *context_sizes, channel_count = header.context_sizes
        channel_indices = torch.arange(channel_count)
        is_flag = channel_indices >= len(header.conditions)
        is_flag[context_sizes] = False  # a coordinate's normal score follows the context of its network
        self.prior: Tensor = nn.Buffer(torch.zeros(self._shapes["prior"]).repeat(1, fits, 1))
        self.autoregressive_mask: Tensor = nn.Buffer(
            channel_indices < torch.tensor(context_sizes * fits)[:, None, None]
        )
        self.is_flag: Tensor = nn.Buffer(is_flag)
        self.limits: Tensor = nn.Buffer(torch.tensor(header.output_limits)[:, None])

    @classmethod
    def from_model(cls, model: Correction) -> Self:
        """Create float32 networks on the CPU, with a copy of the weights of `model`."""
        networks = cls(model.header)
        for name, weight in networks.get_weight_views().items():
            weight.copy_(torch.tensor(model.arrays[name]))
        return networks

    def get_weight_views(self) -> dict[str, Tensor]:
        """Return writable, detached views of the parameters and of `prior`, by their array names in a model file."""
        views = {"prior": self.prior}
        for layer, (axis, names) in LAYERS.items():
            split_sizes = [self._shapes[name][axis] for name in names]
            views |= zip(names, self.get_parameter(layer).detach().split(split_sizes, dim=axis), strict=True)
        return views

    def compute_raw_outputs(self, context: Tensor, selection: slice = slice(None)) -> Tensor:
        """Compute raw / limit, the argument of the final tanh.

        Args:
            context: As for `forward`.
            selection: The networks to evaluate.

        Returns:
            A tensor of shape (n_selected, n_outputs, n_rows).
        """
        channel_count = len(context) - 1
        # A constant input of 1 multiplies the biases. The switch is centred, so that both samples are symmetric.
        inputs = torch.cat([torch.ones_like(context[:1]), context[:1] - 0.5, context[1:]])
        mask = self.autoregressive_mask[selection, :, :channel_count]
        weight1 = self.first[selection, :, : len(inputs)] * nn.functional.pad(mask, (2, 0), value=True)
        weight2 = self.second[selection]
        weight3 = self.third[selection] / self.limits
        hidden = (weight1.flatten(0, 1) @ inputs).relu_().view(*weight1.shape[:2], -1)
        hidden = torch.baddbmm(weight2[..., :1], weight2[..., 1:], hidden).relu_()

        shared_skip, switch_skip = ((self.direct[selection, :, :channel_count] * mask) @ inputs[2:]).chunk(2, dim=1)
        skip = shared_skip + inputs[1] * switch_skip
        spline_zeros = skip.new_zeros(len(skip), 3 * self.bins - 1, skip.shape[2])
        skip = torch.cat([skip[:, :2], spline_zeros, skip[:, 2:]], dim=1) / self.limits
        return torch.baddbmm(weight3[..., :2] @ inputs[:2] + skip, weight3[..., 2:], hidden)

    def forward(self, context: Tensor, selection: slice = slice(None)) -> DistributionParameters:
        """Evaluate the networks.

        Args:
            context: The switch (0 for simulation, 1 for data) and then the channels of `Header.context_sizes`, of
                shape (1 + n_channels, n_rows). It may end after the last channel that the selected networks read.
            selection: The networks to evaluate.

        Returns:
            The parameters of each selected network's distribution.
        """
        outputs = self.limits * self.compute_raw_outputs(context, selection).tanh_()
        spline_size = 3 * self.bins - 1
        shift, log_scale, spline, logits = outputs.split([1, 1, spline_size, outputs.shape[1] - spline_size - 2], dim=1)
        prior = torch.lerp(self.prior[0, selection, :, None], self.prior[1, selection, :, None], context[0])
        logits = nn.functional.pad(logits, (0, 0, 1, 0)) + prior  # the continuum's logit is only its prior
        return DistributionParameters(shift[:, 0], log_scale[:, 0], spline.transpose(0, 1), logits)


def make_context_channels(
    point_masses: Sequence[float], context_score: Tensor, component_index: Tensor
) -> list[Tensor]:
    """Compute the channels that one coordinate adds to the context of the following networks.

    Args:
        point_masses: The coordinate's point masses.
        context_score: Its context score (see `EncodedCoordinate`), of shape (n_rows,).
        component_index: Its mixture component, of shape (n_rows,).

    Returns:
        The context score, and then an indicator for each point mass.
    """
    indicators = [(component_index == k + 1).to(context_score.dtype) for k in range(len(point_masses))]
    return [context_score, *indicators]
