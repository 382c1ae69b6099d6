"""Dense layers, splines and table interpolation on SIMD vectors.

A buffer is a flat float32 array of shape (n_channels, WIDTH): each channel is one vector, with one row in each lane.
Everything here also compiles for CUDA and translates to C++.
"""

from __future__ import annotations

from flowmorph.aliases import Array
from flowmorph.compiler.simd.special import clamp, exp, log
from flowmorph.compiler.simd.target import device_function, inline_function
from flowmorph.compiler.simd.vector_types import (
    WIDTH,
    FloatVector,
    gather,
    load,
    load_scalar,
    maximum,
    minimum,
    multiply_add,
    splat,
    sqrt,
    store,
    where,
)
from flowmorph.modelfile.constants import MIN_BIN, MIN_SLOPE, TAIL_BOUND, UNIT_SLOPE

COARSE_KNOTS = 32  # the maximum number of knots in the linear stage of `interpolate`'s search
BLOCK = 4  # the number of outputs that `dense` accumulates at once


@inline_function
def get(buffer: Array, channel: int) -> FloatVector:
    """Load the vector at index `channel` of `buffer`."""
    return load(buffer, channel * WIDTH)


@inline_function
def put(buffer: Array, channel: int, value: FloatVector) -> None:
    """Store the vector `value` at index `channel` of `buffer`."""
    store(buffer, channel * WIDTH, value)


@inline_function
def add_products(
    weights: Array,
    offset: int,
    inputs: Array,
    input_count: int,
    sum0: FloatVector,
    sum1: FloatVector,
    sum2: FloatVector,
    sum3: FloatVector,
) -> tuple[FloatVector, FloatVector, FloatVector, FloatVector]:
    """Return sum_k + Σ_i weights[offset + 4 i + k] inputs[i] for k = 0 to 3. The C++ header overloads this."""
    for channel in range(input_count):
        value = get(inputs, channel)
        index = offset + BLOCK * channel
        sum0 = multiply_add(value, load_scalar(weights, index), sum0)
        sum1 = multiply_add(value, load_scalar(weights, index + 1), sum1)
        sum2 = multiply_add(value, load_scalar(weights, index + 2), sum2)
        sum3 = multiply_add(value, load_scalar(weights, index + 3), sum3)
    return sum0, sum1, sum2, sum3


@device_function
def dense(
    weights: Array,
    offset: int,
    inputs: Array,
    input_count: int,
    outputs: Array,
    output_count: int,
    lower_bound: float,
    addend: Array | None = None,
) -> int:
    """Compute outputs = max(W inputs + b + addend, lower_bound). The gradient is `backward.dense_backward`.

    Args:
        weights: Flat array that holds the packed layer, of shape (n_blocks, 1 + input_count, BLOCK): for each block of
            outputs, the biases b and then the weights W of each input.
        offset: The index in `weights` at which the layer starts.
        inputs: The input buffer.
        input_count: The number of input channels.
        outputs: The output buffer. `output_count` is rounded up to a multiple of BLOCK when it is written.
        output_count: The number of output channels.
        lower_bound: 0 for a ReLU, or -inf for a linear layer.
        addend: An optional buffer to add before the activation.

    Returns:
        The index in `weights` after the end of the layer.
    """
    for channel in range(0, output_count, BLOCK):
        sum0 = splat(load_scalar(weights, offset))
        sum1 = splat(load_scalar(weights, offset + 1))
        sum2 = splat(load_scalar(weights, offset + 2))
        sum3 = splat(load_scalar(weights, offset + 3))
        if addend is not None:
            sum0 += get(addend, channel)
            sum1 += get(addend, channel + 1)
            sum2 += get(addend, channel + 2)
            sum3 += get(addend, channel + 3)
        sum0, sum1, sum2, sum3 = add_products(weights, offset + BLOCK, inputs, input_count, sum0, sum1, sum2, sum3)
        offset += BLOCK * (input_count + 1)
        put(outputs, channel, maximum(sum0, lower_bound))
        put(outputs, channel + 1, maximum(sum1, lower_bound))
        put(outputs, channel + 2, maximum(sum2, lower_bound))
        put(outputs, channel + 3, maximum(sum3, lower_bound))
    return offset


@device_function
def softmax(buffer: Array, first_channel: int, channel_count: int, scale: float, min_value: float) -> None:
    """Replace logits by min_value + scale × softmax(logits).

    Args:
        buffer: Holds the logits, which must lie in [-80, 80].
        first_channel: The index of the first logit.
        channel_count: The number of logits.
        scale: The factor on the probabilities.
        min_value: The offset on the probabilities.
    """
    normalizer = splat(0.0)
    for channel in range(first_channel, first_channel + channel_count):
        weight = exp(get(buffer, channel))
        put(buffer, channel, weight)
        normalizer += weight
    factor = scale / normalizer
    for channel in range(first_channel, first_channel + channel_count):
        put(buffer, channel, multiply_add(get(buffer, channel), factor, min_value))


@inline_function
def prepare_spline(buffer: Array, first_channel: int, bin_count: int) -> None:
    """Replace the logits of a spline's bin widths and heights by the widths and heights.

    Args:
        buffer: Holds `bin_count` width logits, `bin_count` height logits and `bin_count - 1` slope logits.
        first_channel: The index of the first width logit.
        bin_count: The number of bins.
    """
    span = 2 * TAIL_BOUND
    softmax(buffer, first_channel, bin_count, span * (1 - MIN_BIN * bin_count), span * MIN_BIN)
    softmax(buffer, first_channel + bin_count, bin_count, span * (1 - MIN_BIN * bin_count), span * MIN_BIN)


@inline_function
def _compute_knot_slope(logit: FloatVector) -> FloatVector:
    return MIN_SLOPE + log(1.0 + exp(logit + UNIT_SLOPE))


@inline_function
def find_bin(
    buffer: Array, first_channel: int, bin_count: int, value: FloatVector, inverse: bool
) -> tuple[FloatVector, FloatVector, FloatVector, FloatVector, FloatVector, FloatVector]:
    """Find the spline bin that contains a value.

    Args:
        buffer: Holds the spline's parameters, after `prepare_spline`.
        first_channel: The index of the first bin width.
        bin_count: The number of bins.
        value: The spline's input, in [-TAIL_BOUND, TAIL_BOUND].
        inverse: Whether the input axis is y instead of x.

    Returns:
        The bin's lower edge on the input and output axes, its size on both, and the slopes at its two ends.
    """
    input_sizes = first_channel + bin_count if inverse else first_channel
    output_sizes = first_channel if inverse else first_channel + bin_count
    slope_logits = first_channel + 2 * bin_count
    input_edge = output_edge = input_start = output_start = splat(-TAIL_BOUND)
    input_size = get(buffer, input_sizes)
    output_size = get(buffer, output_sizes)
    left_logit = splat(0.0)
    right_logit = get(buffer, slope_logits)
    # A branch-free linear scan: every lane visits every bin, and selects the last one that starts below its value.
    for k in range(1, bin_count):
        input_edge += get(buffer, input_sizes + k - 1)
        output_edge += get(buffer, output_sizes + k - 1)
        is_above = value >= input_edge
        input_start = where(is_above, input_edge, input_start)
        output_start = where(is_above, output_edge, output_start)
        input_size = where(is_above, get(buffer, input_sizes + k), input_size)
        output_size = where(is_above, get(buffer, output_sizes + k), output_size)
        left_logit = where(is_above, right_logit, left_logit)
        right_logit = where(is_above, get(buffer, slope_logits + k) if k < bin_count - 1 else splat(0.0), right_logit)
    left_slope = _compute_knot_slope(left_logit)
    right_slope = _compute_knot_slope(right_logit)
    return input_start, output_start, input_size, output_size, left_slope, right_slope


@inline_function
def _evaluate_bin(r: FloatVector, s: FloatVector, d0: FloatVector, d1: FloatVector) -> FloatVector:
    """Return (y - y0) / h in the formula of `spline`."""
    numerator = r * (s * r + d0 * (1.0 - r))
    return numerator / (numerator + (1.0 - r) * (s * (1.0 - r) + d1 * r))


@inline_function
def _invert_bin(r: FloatVector, s: FloatVector, d0: FloatVector, d1: FloatVector) -> FloatVector:
    """Solve `_evaluate_bin(x) = r` for x. The equation is quadratic in x / (1 - x); this root avoids cancellation."""
    b = d0 * (1.0 - r) - d1 * r
    root = sqrt(b * b + 4.0 * s * s * r * (1.0 - r))
    numerator = where(b > 0.0, 2.0 * s * r, root - b)
    return numerator / (numerator + where(b > 0.0, root + b, 2.0 * s * (1.0 - r)))


@device_function
def spline(buffer: Array, first_channel: int, bin_count: int, value: FloatVector, inverse: bool) -> FloatVector:
    """Evaluate the rational-quadratic spline of Durkan et al. (arXiv:1906.04032).

    In a bin of width w and height h, with s = h / w, slopes d0 and d1 at its ends, and r = (x - x0) / w:

        y - y0 = h (s r^2 + d0 r (1 - r)) / (s + (d0 + d1 - 2 s) r (1 - r))

    Args:
        buffer: Holds the spline's parameters, after `prepare_spline`.
        first_channel: The index of the first bin width.
        bin_count: The number of bins.
        value: x, or y if `inverse`.
        inverse: Whether to evaluate the inverse function.

    Returns:
        y, or x if `inverse`. Outside [-TAIL_BOUND, TAIL_BOUND] this is `value`.
    """
    clamped = clamp(value, -TAIL_BOUND, TAIL_BOUND)
    input_start, output_start, input_size, output_size, d0, d1 = find_bin(
        buffer, first_channel, bin_count, clamped, inverse
    )
    r = minimum((clamped - input_start) / input_size, 1.0)
    fraction = (
        _invert_bin(r, input_size / output_size, d0, d1)
        if inverse
        else _evaluate_bin(r, output_size / input_size, d0, d1)
    )
    return where(value == clamped, multiply_add(fraction, output_size, output_start), value)


@device_function
def interpolate(
    knots: Array, x_offset: int, y_offset: int, knot_count: int, value: FloatVector
) -> tuple[FloatVector, FloatVector]:
    """Interpolate linearly in a table, like `np.interp`.

    Args:
        knots: Flat array that holds the table's two columns.
        x_offset: The index in `knots` of the sorted x column.
        y_offset: The index in `knots` of the y column.
        knot_count: The length of each column.
        value: The x at which to interpolate. It is clamped to the table's range.

    Returns:
        The interpolated y, and the index of the interval that contains `value`.
    """
    value = clamp(value, load_scalar(knots, x_offset), load_scalar(knots, x_offset + knot_count - 1))
    # A broadcast load is ten times cheaper than a gather, so scan a coarse grid first, and then bisect.
    interval = splat(0.0)
    stride = 1
    while stride * COARSE_KNOTS < knot_count:
        stride *= 2
    for knot in range(stride, knot_count - 1, stride):
        interval += where(value >= load_scalar(knots, x_offset + knot), stride, 0.0)
    while stride > 1:
        stride //= 2
        midpoint = minimum(interval + stride, knot_count - 2)
        interval = where(gather(knots, x_offset, midpoint) <= value, midpoint, interval)
    next_knot = min(knot_count - 1, 1)
    x0, x1 = gather(knots, x_offset, interval), gather(knots, x_offset + next_knot, interval)
    y0, y1 = gather(knots, y_offset, interval), gather(knots, y_offset + next_knot, interval)
    return where(value >= x1, y1, multiply_add((value - x0) / (x1 - x0), y1 - y0, y0)), interval
