"""The pair networks and their gradients, for training on a CPU. `pairs.py` is the torch reference.

Each kernel processes WIDTH jets. Its arrays have the shape (n_steps or n_pairs, n_channels × WIDTH), with the pairs
sorted by step and the channels padded to a multiple of BLOCK. `grad_x` is the derivative of the loss with respect to x.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.backward import dense_backward, view_buffers
from flowmorph.compiler.simd.layers import dense, get, put
from flowmorph.compiler.simd.special import exp, log
from flowmorph.compiler.simd.target import inline_function, kernel
from flowmorph.compiler.simd.vector_types import FloatVector, absolute, minimum, multiply_add, splat, sqrt, where
from flowmorph.jets.flows.network_inputs import (
    LOGIT_LIMIT,
    RING_MIN_SCALE,
    RING_SCALE_RANGE,
    RING_SHIFT_UNIT,
    Particle,
    Remainder,
)
from flowmorph.jets.flows.sequential.kernel import (
    add_to_channels,
    compute_frame_position,
    decode_component,
    decode_ring,
    get_10_channels,
    get_particle,
    get_type_features,
    put_channels,
    sum_proximity_terms,
    update_neighbor_sums,
    write_pair_inputs,
)
from flowmorph.jets.model.header import COMPONENT_COUNT, RING_OUTPUT_COUNT

DENSITY, RING_DENSITY, WEIGHT = range(3)  # the channels of a step's sums
FIRST_RING_OUTPUT = 4 * COMPONENT_COUNT
MAX_OUTPUTS = FIRST_RING_OUTPUT + RING_OUTPUT_COUNT
# A pair's Jacobian: d density / d output for each output, then d weight / d logit for each component and the ring.
JACOBIAN_SIZE = MAX_OUTPUTS + COMPONENT_COUNT + 1


class Plan(NamedTuple):
    """The model's sizes. The first three fields are those of `kernel.Plan`, whose functions read them."""

    max_parents: int
    type_count: int
    pion_angle: float
    min_width: float
    hidden_size: int  # of the pair layers
    output_count: int


class JetState(NamedTuple):
    """WIDTH jets. The first four fields are those of `kernel.Scratch`, whose functions read them."""

    particles: Array
    type_features: Array
    neighbor_sums: Array
    pairing_sums: Array
    remainders: Array  # for each step, the fields of Remainder and then the squared pion mass


class MixtureActivations(NamedTuple):
    """What `evaluate_mixture` saves for its backward pass, for each pair."""

    embeddings: Array
    hidden: Array
    jacobians: Array


class MixtureGradients(NamedTuple):
    """The results of `evaluate_mixture_backward`. It overwrites `embeddings`, and adds to the others."""

    embeddings: Array
    query: Array
    weight: Array  # (n_outputs, n_inputs) of pair2
    head_weight: Array  # (n_outputs, n_inputs)
    head_bias: Array  # one buffer, to be summed over its lanes


@inline_function
def _get_remainder(jets: JetState, step: int) -> tuple[Remainder, FloatVector]:
    """Return a step's remainder and the squared pion mass."""
    buffer = jets.remainders[step]
    return Remainder(*get_10_channels(buffer)), get(buffer, 10)


@kernel
def embed_pairs(
    plan: Plan,
    jets: JetState,
    weights: Array,
    query: Array,
    inputs: Array,
    embeddings: Array,
    pooled: Array,
    proximity_sums: Array,
) -> None:
    """Write each pair's `inputs` and `embeddings` and each step's `proximity_sums`, and add to `pooled`."""
    pair = 0
    zero = splat(0.0)
    previous = Particle(zero, zero, zero, zero)
    for step in range(len(query)):
        remainder, squared_pion_mass = _get_remainder(jets, step)
        particle = get_particle(jets, step)
        for parent in range(min(step, plan.max_parents)):
            input_count = write_pair_inputs(plan, jets, parent, remainder, particle.pt, previous, inputs[pair])
            embedding = embeddings[pair]
            dense(weights, 0, inputs[pair], input_count, embedding, plan.hidden_size, 0.0, query[step])
            parent_pt = get_particle(jets, parent).pt
            for channel in range(plan.hidden_size):
                add_to_channels(pooled[step], channel, (get(embedding, channel) * parent_pt,))
            pair += 1
        if plan.type_count:
            sum_proximity_terms(plan, jets, step, particle, squared_pion_mass, proximity_sums[step])
        update_neighbor_sums(plan, jets, step, squared_pion_mass)
        previous = particle


@kernel
def embed_pairs_backward(
    plan: Plan,
    jets: JetState,
    inputs: Array,
    embeddings: Array,
    grad_pooled: Array,
    grad_embeddings: Array,
    grad_query: Array,
    grad_weight: Array,
) -> None:
    """Add to `grad_query` and `grad_weight` (n_outputs, n_inputs). `grad_embeddings` is overwritten."""
    first_pair = 0
    for step in range(len(grad_query)):
        parent_count = min(step, plan.max_parents)
        for parent in range(parent_count):
            gradient = grad_embeddings[first_pair + parent]
            parent_pt = get_particle(jets, parent).pt
            for channel in range(plan.hidden_size):
                put(gradient, channel, multiply_add(get(grad_pooled[step], channel), parent_pt, get(gradient, channel)))
        dense_backward(
            parent_count,
            view_buffers(inputs, first_pair, 0, grad_weight.shape[1]),
            view_buffers(grad_embeddings, first_pair, 0, plan.hidden_size),
            grad_weight,
            relu_outputs=view_buffers(embeddings, first_pair, 0, plan.hidden_size),
            addend_gradient=grad_query[step],
        )
        first_pair += parent_count


@kernel
def evaluate_mixture(
    plan: Plan, jets: JetState, weights: Array, query: Array, activations: MixtureActivations, sums: Array
) -> None:
    """Add to each step's `sums`, and write each pair's `hidden` and `jacobians`. `weights` has pair2, then the head."""
    embeddings, hidden, jacobians = activations
    pair = 0
    for step in range(len(query)):
        remainder, squared_pion_mass = _get_remainder(jets, step)
        particle = get_particle(jets, step)
        along, across = compute_frame_position(particle, remainder)
        for slot in range(min(step, plan.max_parents)):
            outputs = jacobians[pair]
            offset = dense(
                weights, 0, embeddings[pair], plan.hidden_size, hidden[pair], plan.hidden_size, 0.0, query[step]
            )
            dense(weights, offset, hidden[pair], plan.hidden_size, outputs, plan.output_count, -math.inf)
            parent = get_particle(jets, slot)
            parent_along, parent_across = compute_frame_position(parent, remainder)
            x, y = along - parent_along, across - parent_across
            for k in range(COMPONENT_COUNT):
                _add_student_t(outputs, k, x, y, plan.min_width, sums[step])
            if plan.pion_angle:
                squared_distance = x * x + y * y + 1e-12
                is_photon = get_type_features(jets, slot).is_photon
                _add_ring(outputs, squared_distance, particle.pt * parent.pt, squared_pion_mass, is_photon, sums[step])
            pair += 1


@kernel
def evaluate_mixture_backward(
    plan: Plan,
    transposed_weight: Array,
    transposed_head_weight: Array,
    activations: MixtureActivations,
    grad_sums: Array,
    grad_outputs: Array,
    grad_hidden: Array,
    gradients: MixtureGradients,
) -> None:
    """Backpropagate `grad_sums` to `gradients`. `grad_outputs` and `grad_hidden` are scratch, a buffer per parent."""
    first_pair = 0
    for step in range(len(grad_sums)):
        parent_count = min(step, plan.max_parents)
        grad_step = grad_sums[step]
        for parent in range(parent_count):
            jacobian = activations.jacobians[first_pair + parent]
            for channel in range(plan.output_count):
                sum_channel = DENSITY if channel < FIRST_RING_OUTPUT else RING_DENSITY
                gradient = get(jacobian, channel) * get(grad_step, sum_channel)
                is_logit = channel < COMPONENT_COUNT or channel == FIRST_RING_OUTPUT
                if is_logit:
                    gradient += get(jacobian, MAX_OUTPUTS + min(channel, COMPONENT_COUNT)) * get(grad_step, WEIGHT)
                put(grad_outputs[parent], channel, gradient)
        hidden = view_buffers(activations.hidden, first_pair, 0, plan.hidden_size)
        hidden_gradients = view_buffers(grad_hidden, 0, 0, plan.hidden_size)
        dense_backward(
            parent_count,
            hidden,
            view_buffers(grad_outputs, 0, 0, plan.output_count),
            gradients.head_weight,
            addend_gradient=gradients.head_bias,
            transposed_weights=transposed_head_weight,
            input_gradients=hidden_gradients,
        )
        dense_backward(
            parent_count,
            view_buffers(activations.embeddings, first_pair, 0, plan.hidden_size),
            hidden_gradients,
            gradients.weight,
            relu_outputs=hidden,
            addend_gradient=gradients.query[step],
            transposed_weights=transposed_weight,
            input_gradients=view_buffers(gradients.embeddings, first_pair, 0, plan.hidden_size),
        )
        first_pair += parent_count


@inline_function
def _differentiate_soft_clip(x: FloatVector) -> FloatVector:
    """Return the derivative of soft_clip(x, LOGIT_LIMIT)."""
    base = 1.0 + x * x * (1.0 / LOGIT_LIMIT**2)
    return 1.0 / (base * sqrt(base))


@inline_function
def _add_student_t(outputs: Array, k: int, x: FloatVector, y: FloatVector, min_width: float, sums: Array) -> None:
    """Add the component `k`, at (x, y) from its parent, to `sums`, and replace its `outputs` by their Jacobian.

    With (u, v) = (x, y) / width - offset and q = 1 / (1 + u^2 + v^2), its density is 4 weight q^5 / (pi width^2).
    """
    logit, log_width = get(outputs, k), get(outputs, COMPONENT_COUNT + k)
    weight, width = decode_component(logit, log_width, min_width)
    inverse_width = 1.0 / width
    x, y = x * inverse_width, y * inverse_width
    u, v = x - get(outputs, 2 * COMPONENT_COUNT + k), y - get(outputs, 3 * COMPONENT_COUNT + k)
    q = 1.0 / (1.0 + u * u + v * v)
    density = (4 / math.pi) * weight * (q * q * inverse_width) * (q * q * inverse_width) * q
    add_to_channels(sums, DENSITY, (density,))
    add_to_channels(sums, WEIGHT, (weight,))

    offset_factor = 10.0 * q * density  # d density / d offset = offset_factor (u, v)
    logit_slope = _differentiate_soft_clip(logit)
    width_derivative = (offset_factor * (u * x + v * y) - 2.0 * density) * inverse_width
    put(outputs, k, density * logit_slope)
    put(outputs, COMPONENT_COUNT + k, width_derivative * (width - min_width) * _differentiate_soft_clip(log_width))
    put(outputs, 2 * COMPONENT_COUNT + k, offset_factor * u)
    put(outputs, 3 * COMPONENT_COUNT + k, offset_factor * v)
    put(outputs, MAX_OUTPUTS + k, weight * logit_slope)


@inline_function
def _add_ring(
    outputs: Array,
    squared_distance: FloatVector,
    pt_product: FloatVector,
    squared_pion_mass: FloatVector,
    is_photon: FloatVector,
    sums: Array,
) -> None:
    """Add the ring to `sums`, and replace its `outputs` by their Jacobian.

    With z = (log d - mean) / scale and e = exp(-|z|), its density is weight e / ((1 + e)^2 scale 2 pi d^2).
    """
    logit = get(outputs, FIRST_RING_OUTPUT)
    shift = get(outputs, FIRST_RING_OUTPUT + 1)
    log_scale = get(outputs, FIRST_RING_OUTPUT + 2)
    weight, mean, scale = decode_ring(logit, shift, log_scale, pt_product, squared_pion_mass)
    weight = weight * is_photon
    z = (0.5 * log(squared_distance) - mean) / scale
    e = exp(0.0 - minimum(absolute(z), 50.0))
    density = weight * e / ((1.0 + e) * (1.0 + e) * scale * squared_distance * (2 * math.pi))
    add_to_channels(sums, RING_DENSITY, (density,))
    add_to_channels(sums, WEIGHT, (weight,))

    tanh_half_z = where(z > 0.0, 1.0 - e, e - 1.0) / (1.0 + e)  # -d log density / dz
    logit_slope = _differentiate_soft_clip(logit)
    softsign_denominator = 1.0 + 0.5 * absolute(shift)
    shift_derivative = density * tanh_half_z * RING_SHIFT_UNIT / (scale * softsign_denominator * softsign_denominator)
    excess_scale = scale - RING_MIN_SCALE
    scale_derivative = density * (z * tanh_half_z - 1.0) / scale
    scale_slope = excess_scale * (excess_scale / RING_SCALE_RANGE - 1.0) * _differentiate_soft_clip(log_scale)
    put_channels(outputs, FIRST_RING_OUTPUT, (density * logit_slope, shift_derivative, scale_derivative * scale_slope))
    put(outputs, MAX_OUTPUTS + COMPONENT_COUNT, weight * logit_slope)
