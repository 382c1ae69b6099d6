"""Inference with jetnet's pretrained ParticleNet, whose activations the FPND compares."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flowmorph._compat.jetnet import get_fpnd_directory
from flowmorph.aliases import Array
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.score.metrics.distances import Moments

SLOT_COUNT = 30
NEIGHBOUR_COUNT = 16
EDGE_CONVOLUTION_COUNT = 3
CPU_JETS_PER_BLOCK = 8  # so that their edge features fit in the cache
GPU_JETS_PER_BLOCK = 256

# jetnet's normalisation of (eta_rel, phi_rel, pt_rel) for this network.
_INPUT_SCALE = (1.6211985349655151, 0.520724892616272, 0.8934717178344727)
_INPUT_SHIFT = (0.0, 0.0, -0.5)


class _Linear(NamedTuple):
    weight: Tensor  # (n_outputs, n_inputs)
    bias: Tensor


def load_jetnet_moments(class_name: str) -> Moments:
    """Load the mean and the covariance of the activations on JetNet's class "g", "q" or "t"."""
    directory = get_fpnd_directory()
    return Moments(np.loadtxt(directory / f"{class_name}_mu.txt"), np.loadtxt(directory / f"{class_name}_sigma.txt"))


@torch.inference_mode()
def compute_activations(jets: Jets, device: str = "cpu") -> Array:
    """Run ParticleNet on the 30 leading particles of each jet. As in jetnet, padding is treated as particles.

    Args:
        jets: the sample.
        device: the name of a torch device.

    Returns:
        The outputs of the first fully connected layer, as float32 `(n_jets, 256)`.
    """
    edge_networks, output_layer = load_weights(device)
    particles = torch.from_numpy(jets.leading(SLOT_COUNT).particles)
    inputs = (particles / torch.tensor(_INPUT_SCALE) + torch.tensor(_INPUT_SHIFT)).to(device)
    block_size = CPU_JETS_PER_BLOCK if device == "cpu" else GPU_JETS_PER_BLOCK
    # Preallocated, because small results that outlive each block's large temporaries fragment the heap by gigabytes.
    pooled = torch.empty(len(inputs), output_layer.weight.shape[1], device=device)
    for features, pooled_block in zip(inputs.split(block_size), pooled.split(block_size), strict=True):
        coordinates = features[..., :2]  # the first neighbours are found in (eta, phi), and later ones in all features
        for layers in edge_networks:
            features = torch.cat([_apply_edge_convolution(features, coordinates, layers), features], dim=2)
            coordinates = features
        pooled_block.copy_(features.mean(dim=1))
    return functional.linear(pooled, *output_layer).cpu().numpy()


def _apply_edge_convolution(features: Tensor, coordinates: Tensor, layers: list[_Linear]) -> Tensor:
    """Average a network of (x_i, x_j - x_i) over the nearest neighbours j of each particle i.

    The `features` x, the `coordinates` and the result have the shape `(n_jets, SLOT_COUNT, n_channels)`.
    """
    jet_count = len(features)
    # |b|^2 - 2 a · b ranks the neighbours b of a. In float32, rounding would misorder the close ones.
    coordinates = coordinates.double()
    distances = torch.baddbmm(coordinates.square().sum(dim=2)[:, None], coordinates, coordinates.mT, alpha=-2)
    distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
    neighbours = distances.topk(NEIGHBOUR_COUNT, largest=False, sorted=False).indices
    neighbours += SLOT_COUNT * torch.arange(jet_count, device=features.device)[:, None, None]
    # The first layer is linear in both ends of an edge, so it runs on the particles, which are 16 times fewer.
    centre_terms, neighbour_terms = _apply_linear(features.flatten(0, 1), layers[0]).chunk(2, dim=1)
    edges = neighbour_terms.contiguous().index_select(0, neighbours.flatten())
    edges = edges.view(len(centre_terms), NEIGHBOUR_COUNT, -1).add_(centre_terms[:, None]).relu_().flatten(0, 1)
    for layer in layers[1:]:
        edges = _apply_linear(edges, layer).relu_()
    return edges.view(jet_count, SLOT_COUNT, NEIGHBOUR_COUNT, -1).mean(dim=2)


def _apply_linear(inputs: Tensor, layer: _Linear) -> Tensor:
    """Apply a linear layer to `(n_rows, n_inputs)`.

    On a CPU this is a 1x1 convolution, for which torch uses oneDNN. Its matrix product, from MKL, is half as fast on
    AMD processors. On a GPU, a convolution would round to TF32.
    """
    if not inputs.is_cpu:
        return functional.linear(inputs, layer.weight, layer.bias)
    # With fewer than 16 images, torch would fall back to the matrix product.
    images = inputs.view(SLOT_COUNT, -1, 1, inputs.shape[1]).permute(0, 3, 1, 2)
    return functional.conv2d(images, layer.weight[..., None, None], layer.bias).permute(0, 2, 3, 1).flatten(0, 2)


@cache
def load_weights(device: str) -> tuple[list[list[_Linear]], _Linear]:
    """Load the three layers of each edge convolution, and the output layer."""
    state = torch.load(get_fpnd_directory() / "pnet_state_dict.pt", map_location="cpu", weights_only=True)
    state = {name: tensor.to(device) for name, tensor in state.items()}
    edge_networks = []
    for network_index in range(EDGE_CONVOLUTION_COUNT):
        # Each network is a Sequential of three times (Linear, BatchNorm1d, ReLU).
        prefix = f"edge_nets.{network_index}.model"
        first, *others = (_fold_batch_norm(state, f"{prefix}.{index}", f"{prefix}.{index + 1}") for index in (0, 3, 6))
        # A x_i + B (x_j - x_i) = (A - B) x_i + B x_j. The two terms become the two halves of the output.
        centre_weight, difference_weight = first.weight.chunk(2, dim=1)
        split_layer = _Linear(
            torch.cat([centre_weight - difference_weight, difference_weight]),
            functional.pad(first.bias, (0, len(centre_weight))),
        )
        edge_networks.append([split_layer, *others])
    return edge_networks, _Linear(state["fc1.0.weight"], state["fc1.0.bias"])


def _fold_batch_norm(state: dict[str, Tensor], linear: str, norm: str) -> _Linear:
    """Combine the linear layer and the batch normalisation that have these prefixes in `state`."""
    gain = state[f"{norm}.weight"] / torch.sqrt(state[f"{norm}.running_var"] + 1e-5)
    bias = (state[f"{linear}.bias"] - state[f"{norm}.running_mean"]) * gain + state[f"{norm}.bias"]
    return _Linear(state[f"{linear}.weight"] * gain[:, None], bias)
