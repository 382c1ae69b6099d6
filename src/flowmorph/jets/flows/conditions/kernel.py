"""The SIMD kernel that samples one variable's score for `density.py`. The torch reference is `reference.py`."""

from __future__ import annotations

import math
from typing import NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import dense, put
from flowmorph.compiler.simd.target import kernel
from flowmorph.compiler.simd.vector_types import WIDTH, load, store
from flowmorph.jets.flows.sequential.kernel import compute_quantile
from flowmorph.jets.model.header import DENSITY_BIN_COUNT, DENSITY_HIDDEN_SIZE


class Plan(NamedTuple):
    """The network of one variable."""

    weights: Array  # its three layers, packed for `dense`


class Scratch(NamedTuple):
    """Two buffers, which the layers read and write alternately."""

    buffer_a: Array
    buffer_b: Array


@kernel
def run(plan: Plan, inputs: Array, noise: Array, scores: Array, scratch: Scratch) -> None:
    """Sample a score for each jet.

    Args:
        plan: The network.
        inputs: The network's inputs, of shape (n_inputs, n_jets). n_jets is a multiple of WIDTH.
        noise: Uniform random numbers, of shape (1, n_jets).
        scores: The output, of shape (1, n_jets).
        scratch: Working memory.
    """
    input_count, jet_count = inputs.shape
    buffer_a, buffer_b = scratch
    for jet in range(0, jet_count, WIDTH):
        for channel in range(input_count):
            put(buffer_a, channel, load(inputs, channel * jet_count + jet))
        offset = dense(plan.weights, 0, buffer_a, input_count, buffer_b, DENSITY_HIDDEN_SIZE, 0.0)
        offset = dense(plan.weights, offset, buffer_b, DENSITY_HIDDEN_SIZE, buffer_a, DENSITY_HIDDEN_SIZE, 0.0)
        dense(plan.weights, offset, buffer_a, DENSITY_HIDDEN_SIZE, buffer_b, 3 * DENSITY_BIN_COUNT + 1, -math.inf)
        store(scores, jet, compute_quantile(DENSITY_BIN_COUNT, buffer_b, 0, load(noise, jet)))
