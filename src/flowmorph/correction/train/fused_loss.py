"""Run `loss_kernel.py` on torch's CPU tensors."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK
from flowmorph.compiler.simd.target import WIDTH
from flowmorph.correction.flow.networks import LAYERS, Networks
from flowmorph.correction.train import loss_kernel
from flowmorph.correction.train.loss import Batch
from flowmorph.correction.train.loss_kernel import CHUNK_ROWS, Layers, Rows, Scratch, Settings
from flowmorph.engines.cpu import allocate_scratch, pad_to_vector_width
from flowmorph.runtime.threads import get_default_thread_count, map_in_threads

MAX_THREADS = 8
GRAIN_SIZE = 5_000_000  # the minimum weights × rows for each thread: less work does not repay starting it

_NO_GRADIENTS = Layers(*[np.zeros((0, 0, 0), np.float32)] * len(LAYERS))


def compute_losses(networks: Networks, batch: Batch) -> Tensor:
    """Compute the same values as `loss.compute_losses`, of shape (n_networks, n_rows), without a penalty."""
    return _run_kernel(networks, batch, 0, _NO_GRADIENTS)


def compute_losses_and_gradients(
    networks: Networks, batch: Batch, spline_l2_penalty: float
) -> tuple[Tensor, list[Tensor]]:
    """Compute `loss.compute_losses`, and the gradient of Σ weight × loss / n_rows.

    Each network is computed by one thread, so the results do not depend on the thread count.

    Args:
        networks: The networks, on the CPU.
        batch: The rows, on the CPU.
        spline_l2_penalty: As in `loss.compute_losses`.

    Returns:
        The losses, of shape (n_networks, n_rows), and the gradient of each of `networks.parameters()`.
    """
    gradients = Layers(*map(np.zeros_like, _get_layers(networks)))
    losses = _run_kernel(networks, batch, spline_l2_penalty, gradients)
    return losses, [torch.from_numpy(gradient) for gradient in gradients]


def _get_layers(networks: Networks) -> Layers:
    return Layers(*(getattr(networks, name).detach().numpy() for name in LAYERS))


def _run_kernel(networks: Networks, batch: Batch, spline_l2_penalty: float, gradients: Layers) -> Tensor:
    layers = _get_layers(networks)
    rows = Rows(*(pad_to_vector_width(tensor.numpy()) for tensor in batch))
    rows = rows._replace(weight=rows.weight / batch.row_count)
    settings = Settings(
        bin_count=networks.bins,
        context_sizes=networks.sizes[:-1],
        point_mass_counts=np.diff(networks.sizes) - 1,
        log_priors=networks.prior.numpy(),
        output_limits=networks.limits.numpy()[:, 0],
        spline_l2_penalty=float(spline_l2_penalty),
    )
    network_count = len(layers.first)
    losses = np.empty((network_count, len(rows.weight)), np.float32)

    def run_task(network_indices: Array) -> None:
        loss_kernel.run_networks(layers, rows, settings, network_indices, losses, gradients, _allocate_scratch(layers))

    grain_count = max(sum(layer.size for layer in layers) * batch.row_count // GRAIN_SIZE, 1)
    thread_count = min(get_default_thread_count(), MAX_THREADS, network_count, grain_count)
    # Later networks have more inputs, so interleaving them balances the threads.
    map_in_threads(run_task, [np.arange(first, network_count, thread_count) for first in range(thread_count)])
    return torch.from_numpy(losses[:, : batch.row_count])


def _allocate_scratch(layers: Layers) -> Scratch:
    """Allocate working memory in which every buffer and every packed layer has room for the largest layer."""
    channel_count = max(max(layer.shape[1:]) for layer in layers) + BLOCK
    buffer_count = CHUNK_ROWS // WIDTH
    activations = allocate_scratch(loss_kernel.ACTIVATION_COUNT * buffer_count * channel_count)
    return Scratch(
        activations=activations.reshape(loss_kernel.ACTIVATION_COUNT, buffer_count, -1),
        packed_layers=np.empty((len(layers), channel_count**2), np.float32),
    )
