"""The networks, the loss and its gradient in one kernel, for training on a CPU. `loss.py` is its reference.

A layer is a matrix (n_outputs, n_inputs) whose first columns are its biases. Activations are stored for CHUNK_ROWS
rows at a time, as one buffer of channels for each WIDTH rows. `grad_x` is the derivative of the loss with respect to x.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.backward import dense_backward, pack_layer, view_buffers
from flowmorph.compiler.simd.layers import dense, find_bin, get, prepare_spline, put, softmax
from flowmorph.compiler.simd.special import clamp, exp, log, tanh
from flowmorph.compiler.simd.target import device_function, inline_function, kernel
from flowmorph.compiler.simd.vector_types import (
    WIDTH,
    FloatVector,
    absolute,
    address,
    load,
    load_scalar,
    minimum,
    rint,
    splat,
    store,
    where,
)
from flowmorph.correction.model.header import LOG_SCALE, SHIFT, SPLINE
from flowmorph.modelfile.constants import FORBIDDEN_LOGIT, MIN_BIN, MIN_SLOPE, TAIL_BOUND

CHUNK_ROWS = 512

# The first axis of `Scratch.activations`. INPUTS, HIDDEN1 and HIDDEN2 have the channels that `Layers` lists as the
# inputs of the first, second and third layer. SKIP has the linear skip connection's outputs, and then their gradient.
INPUTS, HIDDEN1, HIDDEN2, SKIP, GRAD_HIDDEN1, GRAD_HIDDEN2, GRAD_OUTPUTS = range(7)
ACTIVATION_COUNT = GRAD_OUTPUTS + 1


class Layers(NamedTuple):
    """The weights or their gradients, each of shape (n_networks, n_outputs, n_inputs)."""

    first: Array  # inputs: 1, switch - 1/2, the context
    second: Array  # inputs: 1, the first layer's units
    third: Array  # inputs: 1, switch - 1/2, the second layer's units
    skip: Array  # inputs: the context. Outputs: the term that both samples share, then the term times the switch.


class Rows(NamedTuple):
    """A `Batch` in float32, padded to a multiple of WIDTH rows."""

    score: Array
    component_index: Array
    forbidden: Array
    context: Array
    weight: Array


class Settings(NamedTuple):
    """The sizes and constants of `Networks`."""

    bin_count: int
    context_sizes: Array  # (n_coordinates,): the number of context channels that each network reads, without the switch
    point_mass_counts: Array  # (n_coordinates,)
    log_priors: Array  # (2 samples, n_networks, n_components)
    output_limits: Array  # (n_outputs,)
    spline_l2_penalty: float


class Scratch(NamedTuple):
    """The working memory of one thread."""

    activations: Array  # (ACTIVATION_COUNT, CHUNK_ROWS / WIDTH, n_channels × WIDTH)
    packed_layers: Array  # (4, size): one network's layers in the layout of `dense`


@kernel
def run_networks(
    layers: Layers,
    rows: Rows,
    settings: Settings,
    network_indices: Array,
    losses: Array,
    gradients: Layers,
    scratch: Scratch,
) -> None:
    """Compute the losses of some networks, and optionally their gradients.

    Args:
        layers: The weights.
        rows: The batch.
        settings: The networks' sizes and constants.
        network_indices: The networks to compute.
        losses: Receives their unweighted losses. Shape (n_networks, n_rows).
        gradients: The gradient of Σ weight × loss is added to it. Empty arrays skip the backward pass.
        scratch: Working memory.
    """
    row_count = len(rows.weight)
    for first_row in range(0, row_count, CHUNK_ROWS):
        buffer_count = min(CHUNK_ROWS, row_count - first_row) // WIDTH
        _load_inputs(rows, first_row, buffer_count, scratch.activations)
        for network in network_indices:
            _forward(layers, rows, settings, network, first_row, buffer_count, losses, scratch)
            if len(gradients.first):
                _backward(layers, settings, network, buffer_count, gradients, scratch)


@inline_function
def _load_inputs(rows: Rows, first_row: int, buffer_count: int, activations: Array) -> None:
    """Write the channels that all networks share: the context, the switch, and the ones that multiply the biases."""
    row_count = len(rows.weight)
    for index in range(buffer_count):
        inputs = activations[INPUTS, index]
        for channel in range(len(rows.context)):
            put(inputs, 1 + channel, load(rows.context, channel * row_count + first_row + index * WIDTH))
        switch = get(inputs, 1) - 0.5
        put(inputs, 0, splat(1.0))
        put(inputs, 1, switch)
        put(activations[HIDDEN1, index], 0, splat(1.0))
        put(activations[HIDDEN2, index], 0, splat(1.0))
        put(activations[HIDDEN2, index], 1, switch)


@inline_function
def _get_sizes(settings: Settings, network: int) -> tuple[int, int, int]:
    """Return a network's context size, its number of outputs, and the number of those that have a skip term."""
    coordinate = network % len(settings.context_sizes)
    skip_count = SPLINE + settings.point_mass_counts[coordinate]
    return settings.context_sizes[coordinate], skip_count + 3 * settings.bin_count - 1, skip_count


@inline_function
def _get_skip_channel(skip_index: int, bin_count: int) -> int:
    """Return the output to which a skip term is added. The spline's parameters have none."""
    return skip_index if skip_index < SPLINE else skip_index + 3 * bin_count - 1


@inline_function
def _forward(
    layers: Layers,
    rows: Rows,
    settings: Settings,
    network: int,
    first_row: int,
    buffer_count: int,
    losses: Array,
    scratch: Scratch,
) -> None:
    """Compute one network's activations, losses and GRAD_OUTPUTS for one chunk of rows."""
    activations, packed = scratch
    context_size, output_count, skip_count = _get_sizes(settings, network)
    hidden_size, skip_size = layers.first.shape[1], layers.skip.shape[1]
    pack_layer(layers.first[network], 1, hidden_size, 1 + context_size, False, packed[0])
    pack_layer(layers.second[network], 1, hidden_size, hidden_size, False, packed[1])
    pack_layer(layers.third[network], 1, output_count, 1 + hidden_size, False, packed[2])
    pack_layer(layers.skip[network], 0, skip_size, context_size, False, packed[3])
    for index in range(buffer_count):
        inputs, skip = activations[INPUTS, index], address(activations[SKIP, index], 0)
        hidden1, hidden2 = activations[HIDDEN1, index], activations[HIDDEN2, index]
        # These two buffers are free until the backward pass.
        outputs, tanh_outputs = address(activations[GRAD_HIDDEN1], 0), address(activations[GRAD_HIDDEN2], 0)
        dense(packed[0], 0, address(inputs, WIDTH), 1 + context_size, address(hidden1, WIDTH), hidden_size, 0.0)
        dense(packed[1], 0, address(hidden1, WIDTH), hidden_size, address(hidden2, 2 * WIDTH), hidden_size, 0.0)
        dense(packed[2], 0, address(hidden2, WIDTH), 1 + hidden_size, outputs, output_count, -math.inf)
        dense(packed[3], 0, address(inputs, 2 * WIDTH), context_size, skip, skip_size, -math.inf)
        switch = get(inputs, 1)
        for k in range(skip_count):
            channel = _get_skip_channel(k, settings.bin_count)
            put(outputs, channel, get(outputs, channel) + get(skip, k) + switch * get(skip, skip_size // 2 + k))
        row = first_row + index * WIDTH
        loss = _compute_loss(settings, rows, network, row, outputs, tanh_outputs, activations[GRAD_OUTPUTS, index])
        store(losses, network * len(rows.weight) + row, loss)


@inline_function
def _backward(
    layers: Layers, settings: Settings, network: int, buffer_count: int, gradients: Layers, scratch: Scratch
) -> None:
    """Backpropagate GRAD_OUTPUTS through one network, and add to its `gradients`."""
    activations, packed = scratch
    context_size, output_count, skip_count = _get_sizes(settings, network)
    hidden_size, skip_size = layers.first.shape[1], layers.skip.shape[1]

    for index in range(buffer_count):
        switch = get(activations[INPUTS, index], 1)
        for k in range(skip_size // 2):
            grad_term = splat(0.0)
            if k < skip_count:
                grad_term = get(activations[GRAD_OUTPUTS, index], _get_skip_channel(k, settings.bin_count))
            put(activations[SKIP, index], k, grad_term)
            put(activations[SKIP, index], skip_size // 2 + k, grad_term * switch)
    context = view_buffers(activations[INPUTS], 0, 2, context_size)
    dense_backward(buffer_count, context, view_buffers(activations[SKIP], 0, 0, skip_size), gradients.skip[network])

    grad_hidden1 = view_buffers(activations[GRAD_HIDDEN1], 0, 0, hidden_size)
    grad_hidden2 = view_buffers(activations[GRAD_HIDDEN2], 0, 0, hidden_size)
    pack_layer(layers.third[network], 2, hidden_size, output_count, True, packed[2])
    dense_backward(
        buffer_count,
        view_buffers(activations[HIDDEN2], 0, 0, 2 + hidden_size),
        view_buffers(activations[GRAD_OUTPUTS], 0, 0, output_count),
        gradients.third[network],
        transposed_weights=packed[2],
        input_gradients=grad_hidden2,
    )
    pack_layer(layers.second[network], 1, hidden_size, hidden_size, True, packed[1])
    dense_backward(
        buffer_count,
        view_buffers(activations[HIDDEN1], 0, 0, 1 + hidden_size),
        grad_hidden2,
        gradients.second[network],
        relu_outputs=view_buffers(activations[HIDDEN2], 0, 2, hidden_size),
        transposed_weights=packed[1],
        input_gradients=grad_hidden1,
    )
    dense_backward(
        buffer_count,
        view_buffers(activations[INPUTS], 0, 0, 2 + context_size),
        grad_hidden1,
        gradients.first[network],
        relu_outputs=view_buffers(activations[HIDDEN1], 0, 1, hidden_size),
    )


@device_function
def _compute_loss(
    settings: Settings, rows: Rows, network: int, row: int, outputs: Array, tanh_outputs: Array, grad_outputs: Array
) -> FloatVector:
    """Return the loss of WIDTH rows, and write the gradient of the weighted loss to `grad_outputs`.

    `outputs` holds the last layer before its tanh bound. It and `tanh_outputs` are overwritten.
    """
    coordinate = network % len(settings.point_mass_counts)
    offset = coordinate * len(rows.weight) + row
    point_mass_count = settings.point_mass_counts[coordinate]
    first_logit = SPLINE + 3 * settings.bin_count - 1
    for channel in range(first_logit + point_mass_count):
        limit = load_scalar(settings.output_limits, channel)
        put(tanh_outputs, channel, tanh(get(outputs, channel) * (1 / limit)))
        put(outputs, channel, get(tanh_outputs, channel) * limit)

    component_index = load(rows.component_index, offset)
    loss = _compute_continuum_loss(outputs, settings.bin_count, load(rows.score, offset), grad_outputs)
    if settings.spline_l2_penalty:
        for channel in range(SPLINE, first_logit):
            logit = get(tanh_outputs, channel) * load_scalar(settings.output_limits, channel)
            loss += settings.spline_l2_penalty * logit * logit
            put(grad_outputs, channel, get(grad_outputs, channel) + 2 * settings.spline_l2_penalty * logit)
    loss = where(component_index == 0.0, loss, 0.0)

    if point_mass_count:
        is_data = load(rows.context, row) > 0.5
        forbidden_bits = load(rows.forbidden, offset)
        continuum_channel = first_logit + point_mass_count  # its logit is fixed at 0, and follows the point masses'
        put(outputs, continuum_channel, splat(0.0))
        for k in range(point_mass_count + 1):
            channel = first_logit + k - 1 if k else continuum_channel
            higher_bits = rint(0.5 * forbidden_bits - 0.25)  # forbidden_bits >> 1, in floating point
            log_prior = where(is_data, settings.log_priors[1, network, k], settings.log_priors[0, network, k])
            lowest_bit = forbidden_bits - 2.0 * higher_bits
            put(outputs, channel, get(outputs, channel) + log_prior + FORBIDDEN_LOGIT * lowest_bit)
            forbidden_bits = higher_bits
        softmax(outputs, first_logit, point_mass_count + 1, 1.0, 1e-37)
        probability = get(outputs, continuum_channel)
        for k in range(point_mass_count):
            is_observed = component_index == k + 1
            probability = where(is_observed, get(outputs, first_logit + k), probability)
            put(grad_outputs, first_logit + k, get(outputs, first_logit + k) - where(is_observed, 1.0, 0.0))
        loss -= log(probability)

    weight = load(rows.weight, row)
    continuum_weight = where(component_index == 0.0, weight, 0.0)
    for channel in range(first_logit + point_mass_count):
        tanh_slope = 1.0 - get(tanh_outputs, channel) * get(tanh_outputs, channel)
        channel_weight = continuum_weight if channel < first_logit else weight
        put(grad_outputs, channel, get(grad_outputs, channel) * tanh_slope * channel_weight)
    return loss


@device_function
def _compute_continuum_loss(outputs: Array, bin_count: int, score: FloatVector, grad_outputs: Array) -> FloatVector:
    """Return the continuum's loss, and write its gradient with respect to `outputs` to `grad_outputs`.

    The spline is that of `nn/splines.py`, at x = (score - shift) / exp(log_scale). With q = 1 - r,

        numerator = r (s r + d0 q),  denominator = s + (d0 + d1 - 2 s) r q,  n = d1 r^2 + 2 s r q + d0 q^2,

    the latent value is y = y0 + height numerator / denominator, and the loss is
    y^2 / 2 - log(n s^2 / denominator^2) + log_scale + log(2 pi) / 2.
    """
    prepare_spline(outputs, SPLINE, bin_count)
    log_scale = get(outputs, LOG_SCALE)
    inverse_scale = exp(0.0 - log_scale)
    x = (score - get(outputs, SHIFT)) * inverse_scale
    clamped = clamp(x, -TAIL_BOUND, TAIL_BOUND)
    is_inside = where(absolute(x) < TAIL_BOUND, 1.0, 0.0)
    x0, y0, width, height, d0, d1 = find_bin(outputs, SPLINE, bin_count, clamped, False)
    s = height / width
    r = minimum((clamped - x0) / width, 1.0)
    q = 1.0 - r
    rq = r * q
    curvature = d0 + d1 - 2.0 * s
    inverse_denominator = 1.0 / (s + curvature * rq)
    n = d1 * r * r + q * (2.0 * s * r + d0 * q)
    fraction = r * (s * r + d0 * q) * inverse_denominator
    y = y0 + height * fraction
    tail_argument = 1.0 + absolute(x - clamped)
    spline_loss = 0.5 * y * y - log(n * s * s * inverse_denominator * inverse_denominator)
    tail_loss = TAIL_BOUND * (TAIL_BOUND / 2 + log(tail_argument))
    loss = where(is_inside > 0.0, spline_loss, tail_loss)

    grad_y0 = y * is_inside
    grad_numerator = grad_y0 * height * inverse_denominator
    grad_denominator = 2.0 * is_inside * inverse_denominator - grad_numerator * fraction
    grad_n = (0.0 - is_inside) / n
    grad_s = grad_numerator * r * r + grad_denominator * (1.0 - 2.0 * rq) + 2.0 * (grad_n * rq - is_inside / s)
    grad_rq = grad_numerator * d0 + grad_denominator * curvature + 2.0 * grad_n * s
    grad_r = grad_rq * (q - r) + 2.0 * (grad_numerator * s * r + grad_n * (d1 * r - d0 * q))
    grad_x = grad_r / width + (1.0 - is_inside) * clamped / tail_argument
    put(grad_outputs, SHIFT, 0.0 - grad_x * inverse_scale)
    put(grad_outputs, LOG_SCALE, 1.0 - grad_x * x)

    grad_x0 = (0.0 - grad_r) / width
    grad_width = (0.0 - grad_s * s - grad_r * r) / width
    grad_height = grad_y0 * fraction + grad_s / width
    _backpropagate_bin_sizes(outputs, SPLINE, bin_count, x0, grad_x0, grad_width, grad_outputs)
    _backpropagate_bin_sizes(outputs, SPLINE + bin_count, bin_count, y0, grad_y0, grad_height, grad_outputs)

    # The derivative of softplus is 1 - exp(-softplus).
    grad_left_logit = ((grad_numerator + grad_denominator) * rq + grad_n * q * q) * (1.0 - exp(MIN_SLOPE - d0))
    grad_right_logit = (grad_denominator * rq + grad_n * r * r) * (1.0 - exp(MIN_SLOPE - d1))
    edge = splat(-TAIL_BOUND)
    for k in range(bin_count - 1):
        next_edge = edge + get(outputs, SPLINE + k)
        grad_logit = where(edge == x0, grad_right_logit, where(next_edge == x0, grad_left_logit, 0.0))
        put(grad_outputs, SPLINE + 2 * bin_count + k, grad_logit)
        edge = next_edge
    return loss + log_scale + math.log(2 * math.pi) / 2


@device_function
def _backpropagate_bin_sizes(
    outputs: Array,
    first_channel: int,
    bin_count: int,
    bin_start: FloatVector,
    grad_start: FloatVector,
    grad_size: FloatVector,
    grad_outputs: Array,
) -> None:
    """Turn the gradients of the start and size of each row's bin into those of the softmax logits of all bin sizes."""
    min_size = 2 * TAIL_BOUND * MIN_BIN
    edge = splat(-TAIL_BOUND)
    mean_gradient = splat(0.0)
    for channel in range(first_channel, first_channel + bin_count):
        gradient = where(edge < bin_start, grad_start, where(edge == bin_start, grad_size, 0.0))
        put(grad_outputs, channel, gradient)
        mean_gradient += gradient * (get(outputs, channel) - min_size)
        edge += get(outputs, channel)
    mean_gradient *= 1 / (2 * TAIL_BOUND - min_size * bin_count)
    for channel in range(first_channel, first_channel + bin_count):
        put(grad_outputs, channel, (get(grad_outputs, channel) - mean_gradient) * (get(outputs, channel) - min_size))
