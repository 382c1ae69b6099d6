"""`pairs.Pairs` for all steps of float32 jets on a CPU, through `pairs_kernel.py` and with gradients.

The kernels' arrays have the shape (n_blocks, n_steps or n_pairs, n_channels × WIDTH), where a block is WIDTH jets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK
from flowmorph.compiler.simd.program import pack_dense_weights
from flowmorph.compiler.simd.target import WIDTH
from flowmorph.jets.flows.network_inputs import NEIGHBOR_SUM_COUNT, PROXIMITY_SUM_COUNT
from flowmorph.jets.flows.sequential import pairs_kernel
from flowmorph.jets.flows.sequential.pairs import Steps, concatenate_layers
from flowmorph.jets.flows.sequential.pairs_kernel import (
    JACOBIAN_SIZE,
    JetState,
    MixtureActivations,
    MixtureGradients,
    Plan,
)
from flowmorph.jets.model.header import PAIR_MASS_INPUT_COUNT, JetHeader
from flowmorph.runtime.threads import map_in_threads

# A forward pass returns its outputs and its vector-Jacobian product, which maps their gradients to those of the inputs.
_ForwardResult = tuple[tuple[Tensor, ...], Callable[..., tuple[Tensor, ...]]]


class FusedPairs:
    """The methods of `pairs.Pairs` that the likelihood uses, compiled. It takes the same arguments."""

    def __init__(self, header: JetHeader, layers: nn.ModuleDict, steps: Steps) -> None:
        self._header = header
        self._layers = layers
        self._step_count, self._jet_count = steps.particles.pt.shape
        self._block_count = math.ceil(self._jet_count / WIDTH)
        self._pair_count = sum(min(step, header.parents) for step in range(self._step_count))
        self._plan = Plan(
            max_parents=header.parents,
            type_count=len(header.types),
            pion_angle=header.pion_angle,
            min_width=header.min_width,
            hidden_size=header.hidden // 4,
            output_count=sum(header.layers[name][0] for name in header.pair_heads),
        )
        particles = self._pack_fields(steps.particles)
        type_features = self._pack_fields(steps.type_features) if steps.type_features else particles  # or a placeholder
        remainders = self._pack_fields([*steps.remainder, steps.squared_pion_mass])
        neighbor_sums = self._allocate(header.parents, NEIGHBOR_SUM_COUNT)
        pairing_sums = self._allocate(header.parents, 1)
        self._jets = []
        for block in range(self._block_count):
            flat_arrays = [array[block].ravel() for array in (particles, type_features, neighbor_sums, pairing_sums)]
            self._jets.append(JetState._make([*flat_arrays, remainders[block]]))
        self._proximity_sums = self._allocate(self._step_count, PROXIMITY_SUM_COUNT + PAIR_MASS_INPUT_COUNT)

    def pool_embeddings(self, query: Tensor) -> Tensor:
        """Compute `Pairs.pool_embeddings`."""
        weight, bias = self._layers["pair1"].parameters()
        pooled, self._embeddings = _apply_with_gradient(self._run_embedding_kernel, query + bias, weight)
        return pooled.to(query.dtype)

    def evaluate_mixture(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Compute `Pairs.evaluate_mixture`."""
        weight, bias = self._layers["pair2"].parameters()
        head_weight, head_bias = concatenate_layers(self._layers[name] for name in self._header.pair_heads)
        density, ring_density, weight_sum = _apply_with_gradient(
            self._run_mixture_kernel, self._embeddings, query + bias, weight, head_weight, head_bias
        )
        return density, ring_density, weight_sum

    def sum_proximity_terms(self) -> Iterable[Tensor]:
        """Return `Pairs.sum_proximity_terms`, which `pool_embeddings` has computed."""
        channel_count = PROXIMITY_SUM_COUNT + PAIR_MASS_INPUT_COUNT if self._header.pion_mass else PROXIMITY_SUM_COUNT
        return self._unpack(self._proximity_sums, channel_count).unbind(2)

    def _run_embedding_kernel(self, query: Tensor, weight: Tensor) -> _ForwardResult:
        plan, jets = self._plan, self._jets
        inputs = self._allocate(self._pair_count, weight.shape[1])
        embeddings = self._allocate(self._pair_count, plan.hidden_size)
        pooled = self._allocate_zeros(self._step_count, plan.hidden_size)
        packed_weight, packed_query = _pack_layer(weight), self._pack(query)

        def run_block(block: int) -> None:
            pairs_kernel.embed_pairs(
                plan,
                jets[block],
                packed_weight,
                packed_query[block],
                inputs[block],
                embeddings[block],
                pooled[block],
                self._proximity_sums[block],
            )

        def backward(grad_pooled: Tensor, grad_embeddings: Tensor) -> tuple[Tensor, ...]:
            grad_query = self._allocate_zeros(self._step_count, plan.hidden_size)
            grad_weight = self._allocate_weight_gradient(weight)
            arrays = inputs, embeddings, self._pack(grad_pooled), grad_embeddings.numpy(), grad_query, grad_weight

            def run_backward_block(block: int) -> None:
                pairs_kernel.embed_pairs_backward(plan, jets[block], *(array[block] for array in arrays))

            self._map_blocks(run_backward_block)
            return self._unpack(grad_query, plan.hidden_size), torch.from_numpy(grad_weight.sum(axis=0))

        self._map_blocks(run_block)
        return (self._unpack(pooled, plan.hidden_size), torch.from_numpy(embeddings)), backward

    def _run_mixture_kernel(
        self, embeddings: Tensor, query: Tensor, weight: Tensor, head_weight: Tensor, head_bias: Tensor
    ) -> _ForwardResult:
        plan, jets = self._plan, self._jets
        hidden = self._allocate(self._pair_count, plan.hidden_size)
        jacobians = self._allocate(self._pair_count, JACOBIAN_SIZE)
        activations = [
            MixtureActivations(*arrays) for arrays in zip(embeddings.numpy(), hidden, jacobians, strict=True)
        ]
        sums = self._allocate_zeros(self._step_count, 3)
        weights = np.concatenate([_pack_layer(weight), _pack_layer(head_weight, head_bias)])
        packed_query = self._pack(query)

        def run_block(block: int) -> None:
            pairs_kernel.evaluate_mixture(
                plan, jets[block], weights, packed_query[block], activations[block], sums[block]
            )

        def backward(*grad_sums: Tensor) -> tuple[Tensor, ...]:
            gradients = MixtureGradients(
                embeddings=self._allocate(self._pair_count, plan.hidden_size),
                query=self._allocate_zeros(self._step_count, plan.hidden_size),
                weight=self._allocate_weight_gradient(weight),
                head_weight=self._allocate_weight_gradient(head_weight),
                head_bias=self._allocate_zeros(1, plan.output_count)[:, 0],
            )
            transposed_weight, transposed_head_weight = _pack_layer(weight.T), _pack_layer(head_weight.T)
            packed_grad_sums = self._pack(torch.stack(grad_sums, dim=2))
            grad_outputs = self._allocate(plan.max_parents, plan.output_count)
            grad_hidden = self._allocate(plan.max_parents, plan.hidden_size)

            def run_backward_block(block: int) -> None:
                pairs_kernel.evaluate_mixture_backward(
                    plan,
                    transposed_weight,
                    transposed_head_weight,
                    activations[block],
                    packed_grad_sums[block],
                    grad_outputs[block],
                    grad_hidden[block],
                    MixtureGradients(*(array[block] for array in gradients)),
                )

            self._map_blocks(run_backward_block)
            grad_head_bias = gradients.head_bias.reshape(self._block_count, -1, WIDTH).sum(axis=(0, 2))
            return (
                torch.from_numpy(gradients.embeddings),
                self._unpack(gradients.query, plan.hidden_size),
                torch.from_numpy(gradients.weight.sum(axis=0)),
                torch.from_numpy(gradients.head_weight.sum(axis=0)),
                torch.from_numpy(grad_head_bias[: plan.output_count]),
            )

        self._map_blocks(run_block)
        return self._unpack(sums, 3).unbind(2), backward

    def _map_blocks(self, run_block: Callable[[int], None]) -> None:
        map_in_threads(run_block, range(self._block_count), torch.get_num_threads())

    def _allocate(self, buffer_count: int, channel_count: int) -> Array:
        """Return an uninitialized kernel array. Unlike NumPy, torch aligns it to cache lines."""
        padded_channel_count = channel_count + -channel_count % BLOCK
        return torch.empty(self._block_count, buffer_count, padded_channel_count * WIDTH).numpy()

    def _allocate_zeros(self, buffer_count: int, channel_count: int) -> Array:
        array = self._allocate(buffer_count, channel_count)
        array.fill(0)
        return array

    def _allocate_weight_gradient(self, weight: Tensor) -> Array:
        """Return zeros with a matrix for each block, so that the sum does not depend on the thread count."""
        return np.zeros((self._block_count, *weight.shape), np.float32)

    def _pack_fields(self, fields: Iterable[Tensor]) -> Array:
        """Pack tensors (n_steps, n_jets) as channels. Padding lanes repeat the last jet, so that they stay finite."""
        jet_indices = torch.arange(self._block_count * WIDTH).clamp_max(self._jet_count - 1)
        return self._pack(torch.stack(torch.broadcast_tensors(*fields), dim=2)[:, jet_indices])

    def _pack(self, values: Tensor) -> Array:
        """Convert `values` (n_steps, n_jets, n_channels) to a kernel array, padded with zeros."""
        values = nn.functional.pad(values, (0, -values.shape[2] % BLOCK, 0, -values.shape[1] % WIDTH))
        return torch.unflatten(values, 1, (-1, WIDTH)).permute(1, 0, 3, 2).contiguous().flatten(2).numpy()

    def _unpack(self, array: Array, channel_count: int) -> Tensor:
        """Convert a kernel array to the shape (n_steps, n_jets, channel_count)."""
        values = torch.from_numpy(array).view(*array.shape[:2], -1, WIDTH).permute(1, 0, 3, 2)
        return values.flatten(1, 2)[:, : self._jet_count, :channel_count]


class _CustomGradient(torch.autograd.Function):
    """Connects a function that returns a `_ForwardResult` to autograd."""

    @staticmethod
    def forward(context: Any, function: Callable[..., _ForwardResult], *inputs: Tensor) -> Any:
        outputs, context.vector_jacobian_product = function(*(tensor.detach() for tensor in inputs))
        return outputs

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> Any:
        grad_inputs = context.vector_jacobian_product(*grad_outputs)
        del context.vector_jacobian_product  # frees the saved activations at once
        return None, *grad_inputs


_apply_with_gradient: Callable[..., tuple[Tensor, ...]] = _CustomGradient.apply


def _pack_layer(weight: Tensor, bias: Tensor | None = None) -> Array:
    """Return a layer in the layout that `dense` reads. The bias defaults to zeros."""
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return pack_dense_weights(weight.numpy(), bias.numpy())
