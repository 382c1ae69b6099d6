"""The SIMD kernel that samples the coupling flows. `flow.py` is the torch reference, and has the formulas.

Each vector holds one value for each of WIDTH jets. `offset` is the index in `Plan.weights` of the next layer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import dense, get, prepare_spline, put, spline
from flowmorph.compiler.simd.special import clamp, exp, normal_quantile
from flowmorph.compiler.simd.target import device_function, kernel
from flowmorph.compiler.simd.vector_types import WIDTH, load, maximum, multiply_add, store, where
from flowmorph.jets.model.header import COUNT
from flowmorph.modelfile.constants import TAIL_BOUND


class Plan(NamedTuple):
    """The model's sizes and arrays. The couplings are in the order of sampling, which reverses the flow's."""

    hidden_size: int
    block_count: int
    bin_count: int
    condition_count: int  # `JetHeader.conditions`
    tail_bound: float
    min_pt: float  # `JetHeader.softest`
    weights: Array  # all layers, packed for `dense`
    feature_order: Array  # (n_couplings, n_features): the indices of the network's inputs, then of the transformed half
    slot_moments: Array  # (2, n_features): means and standard deviations
    condition_moments: Array  # (2, 2)


class Scratch(NamedTuple):
    """Working memory. Each field is a buffer of shape (n_channels, WIDTH)."""

    features: Array  # transformed in place, from the latent vector to the particles
    context: Array  # the standardized conditions
    hidden: Array
    buffer_a: Array  # the layers read and write these two alternately
    buffer_b: Array


@device_function
def _evaluate_network(plan: Plan, offset: int, input_count: int, output_count: int, scratch: Scratch) -> int:
    """Evaluate normflows' `ResidualNet` from `buffer_a` into `buffer_b`, and return the next offset.

    Each block computes h += W2 relu(W1 relu(h)) sigmoid(Wc context), with a bias in each layer.
    """
    weights, hidden_size = plan.weights, plan.hidden_size
    hidden, buffer_a, buffer_b = scratch.hidden, scratch.buffer_a, scratch.buffer_b
    offset = dense(weights, offset, buffer_a, input_count, hidden, hidden_size, -math.inf)
    for _ in range(plan.block_count):
        for channel in range(hidden_size):
            put(buffer_a, channel, maximum(get(hidden, channel), 0.0))
        offset = dense(weights, offset, buffer_a, hidden_size, buffer_b, hidden_size, 0.0)
        offset = dense(weights, offset, buffer_b, hidden_size, buffer_a, hidden_size, -math.inf)
        if plan.condition_count:
            offset = dense(weights, offset, scratch.context, plan.condition_count, buffer_b, hidden_size, -math.inf)
        for channel in range(hidden_size):
            residual = get(buffer_a, channel)
            if plan.condition_count:
                residual = residual / (1.0 + exp(0.0 - get(buffer_b, channel)))
            put(hidden, channel, get(hidden, channel) + residual)
    return dense(weights, offset, hidden, hidden_size, buffer_b, output_count, -math.inf)


@device_function
def _subtract_maximum(buffer: Array, first_channel: int, channel_count: int) -> None:
    """Shift unbounded logits into [-60, 0], because the SIMD `softmax` requires bounded ones."""
    max_logit = get(buffer, first_channel)
    for channel in range(first_channel + 1, first_channel + channel_count):
        max_logit = maximum(get(buffer, channel), max_logit)
    for channel in range(first_channel, first_channel + channel_count):
        put(buffer, channel, clamp(get(buffer, channel) - max_logit, -60.0, 0.0))


@device_function
def _invert_coupling(plan: Plan, offset: int, coupling: int, scratch: Scratch) -> int:
    """Apply the inverse of one coupling layer to `scratch.features`, and return the next offset."""
    feature_count = plan.feature_order.shape[1]
    identity_count = feature_count // 2
    transformed_count = feature_count - identity_count
    spline_size = 3 * plan.bin_count - 1
    for k in range(identity_count):
        put(scratch.buffer_a, k, get(scratch.features, plan.feature_order[coupling, k]))
    for k in range(plan.condition_count):
        put(scratch.buffer_a, identity_count + k, get(scratch.context, k))
    input_count = identity_count + plan.condition_count
    offset = _evaluate_network(plan, offset, input_count, transformed_count * spline_size, scratch)

    parameters = scratch.buffer_b
    scale = TAIL_BOUND / plan.tail_bound
    for k in range(transformed_count):
        first_channel = k * spline_size
        _subtract_maximum(parameters, first_channel, plan.bin_count)
        _subtract_maximum(parameters, first_channel + plan.bin_count, plan.bin_count)
        prepare_spline(parameters, first_channel, plan.bin_count)
        feature = plan.feature_order[coupling, identity_count + k]
        value = spline(parameters, first_channel, plan.bin_count, get(scratch.features, feature) * scale, True)
        put(scratch.features, feature, value * (1 / scale))
    return offset


@kernel
def run(plan: Plan, conditions: Array, noise: Array, outputs: Array, scratch: Scratch) -> None:
    """Generate jets.

    Args:
        plan: The model.
        conditions: Shape (3, n_jets). n_jets is a multiple of WIDTH.
        noise: Uniform random numbers, of shape (3 n_slots, n_jets).
        outputs: Receives each slot's eta_rel, phi_rel and pt_rel. Shape (3 n_slots, n_jets).
        scratch: Working memory.
    """
    feature_count, jet_count = outputs.shape
    features = scratch.features
    for jet in range(0, jet_count, WIDTH):
        for k in range(plan.condition_count):
            condition = load(conditions, k * jet_count + jet)
            put(scratch.context, k, (condition - plan.condition_moments[0, k]) / plan.condition_moments[1, k])
        for feature in range(feature_count):
            uniform = load(noise, feature * jet_count + jet)
            put(features, feature, normal_quantile(uniform, 1.0 - uniform))

        offset = 0
        for coupling in range(len(plan.feature_order)):
            offset = _invert_coupling(plan, offset, coupling, scratch)

        for feature in range(feature_count):
            mean, std = plan.slot_moments[0, feature], plan.slot_moments[1, feature]
            put(features, feature, multiply_add(get(features, feature), std, mean))
        for feature in range(feature_count):
            slot = feature // 3
            pt = get(features, 3 * slot + 2)
            if plan.condition_count > COUNT:
                is_particle = (pt > 0.0) & (load(conditions, COUNT * jet_count + jet) > slot)
            else:
                is_particle = pt >= plan.min_pt
            store(outputs, feature * jet_count + jet, where(is_particle, get(features, feature), 0.0))
