"""The backward pass of `layers.dense`, for the CPU's training kernels."""

from __future__ import annotations

import math
from typing import NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK, dense, get, put
from flowmorph.compiler.simd.target import device_function, inline_function
from flowmorph.compiler.simd.vector_types import (
    WIDTH,
    FloatVector,
    address,
    load_scalar,
    multiply_add,
    reduce_sum,
    splat,
    where,
)


class Buffers(NamedTuple):
    """A view of the same range of channels in consecutive buffers."""

    data: Array  # a pointer to the first channel of the first buffer
    stride: int  # the distance between two buffers, in floats
    channel_count: int


@inline_function
def view_buffers(array: Array, first_buffer: int, first_channel: int, channel_count: int) -> Buffers:
    """Return a view of `array[first_buffer:, first_channel : first_channel + channel_count]`.

    Args:
        array: Contiguous, of shape (n_buffers, n_channels × WIDTH).
        first_buffer: The index of the view's first buffer.
        first_channel: The index of the view's first channel.
        channel_count: The number of channels in the view.
    """
    stride = array.shape[1]
    return Buffers(address(array, first_buffer * stride + first_channel * WIDTH), stride, channel_count)


@inline_function
def _get_buffer(buffers: Buffers, index: int) -> Array:
    return address(buffers.data, index * buffers.stride)  # type: ignore[no-any-return]


@device_function
def pack_layer(
    matrix: Array, first_column: int, output_count: int, input_count: int, transpose: bool, packed: Array
) -> None:
    """Pack part of a matrix in the layout that `dense` reads, as `program.blocked` does outside a kernel.

    Args:
        matrix: Contiguous, of shape (n_rows, n_columns).
        first_column: The column at which the weights start. Without `transpose`, the column before it has the biases.
            If there is none, or with `transpose`, the biases are zero.
        output_count: The number of outputs of the packed layer.
        input_count: The number of inputs of the packed layer.
        transpose: Whether the outputs are the matrix's columns, as in the backward pass, instead of its rows.
        packed: Receives the layer, of shape (ceil(output_count / BLOCK), 1 + input_count, BLOCK), flattened. The last
            output is repeated to fill its block.
    """
    output_stride = 1 if transpose else matrix.shape[1]
    input_stride = matrix.shape[1] if transpose else 1
    has_bias = first_column > 0 and not transpose
    for block_start in range(0, output_count, BLOCK):
        for k in range(BLOCK):
            source = address(matrix, first_column + min(block_start + k, output_count - 1) * output_stride)
            target = address(packed, block_start * (1 + input_count) + k)
            target[0] = load_scalar(source, -1) if has_bias else 0.0
            for i in range(input_count):
                target[BLOCK * (1 + i)] = load_scalar(source, i * input_stride)


@device_function
def dense_backward(
    buffer_count: int,
    inputs: Buffers,
    output_gradients: Buffers,
    weight_gradient: Array,
    relu_outputs: Buffers | None = None,
    addend_gradient: Array | None = None,
    transposed_weights: Array | None = None,
    input_gradients: Buffers | None = None,
) -> None:
    """Backpropagate through y = W x + addend, and an optional ReLU, for several buffers x that share W and the addend.

    With g = dL/dy, the gradients are dL/dW = Σ g x^T, dL/d addend = Σ g and dL/dx = W^T g. An input channel of ones
    gives the gradient of the biases.

    Args:
        buffer_count: The number of buffers.
        inputs: x.
        output_gradients: The gradient with respect to the layer's outputs. It is overwritten with g.
        weight_gradient: Shape (n_outputs, n_inputs), or larger. dL/dW, summed over the lanes, is added to it.
        relu_outputs: The layer's outputs, if it has a ReLU.
        addend_gradient: A buffer to which dL/d addend is added.
        transposed_weights: W^T with zero biases, packed for `dense`. Required with `input_gradients`.
        input_gradients: Receives dL/dx, with the channel count rounded up to a multiple of BLOCK.
    """
    output_count = output_gradients.channel_count
    for index in range(buffer_count):
        gradient = _get_buffer(output_gradients, index)
        if relu_outputs is not None:
            outputs = _get_buffer(relu_outputs, index)
            for channel in range(output_count):
                put(gradient, channel, where(get(outputs, channel) > 0.0, get(gradient, channel), 0.0))
        if addend_gradient is not None:
            for channel in range(output_count):
                put(addend_gradient, channel, get(addend_gradient, channel) + get(gradient, channel))
        if input_gradients is not None:
            target = _get_buffer(input_gradients, index)
            dense(transposed_weights, 0, gradient, output_count, target, input_gradients.channel_count, -math.inf)  # type: ignore[arg-type]
    _add_outer_products(buffer_count, output_gradients, inputs, weight_gradient)


@device_function
def _add_outer_products(buffer_count: int, left: Buffers, right: Buffers, matrix: Array) -> None:
    """Add Σ left[row] right[column] over all buffers and lanes to `matrix[row, column]`.

    A tile of 3 rows by 2 columns fits into the registers. Beyond an edge it repeats the last channel, unstored.
    """
    row_count, column_count = left.channel_count, right.channel_count
    for row in range(0, row_count, 3):
        row1 = min(row + 1, row_count - 1)
        row2 = min(row + 2, row_count - 1)
        for column in range(0, column_count, 2):
            column1 = min(column + 1, column_count - 1)
            sum00 = sum01 = sum10 = sum11 = sum20 = sum21 = splat(0.0)
            for index in range(buffer_count):
                left_buffer, right_buffer = _get_buffer(left, index), _get_buffer(right, index)
                x0, x1 = get(right_buffer, column), get(right_buffer, column1)
                factor = get(left_buffer, row)
                sum00, sum01 = multiply_add(factor, x0, sum00), multiply_add(factor, x1, sum01)
                factor = get(left_buffer, row1)
                sum10, sum11 = multiply_add(factor, x0, sum10), multiply_add(factor, x1, sum11)
                factor = get(left_buffer, row2)
                sum20, sum21 = multiply_add(factor, x0, sum20), multiply_add(factor, x1, sum21)
            _add_tile_row(matrix, row, row_count, column, column_count, sum00, sum01)
            _add_tile_row(matrix, row + 1, row_count, column, column_count, sum10, sum11)
            _add_tile_row(matrix, row + 2, row_count, column, column_count, sum20, sum21)


@inline_function
def _add_tile_row(
    matrix: Array, row: int, row_count: int, column: int, column_count: int, sum0: FloatVector, sum1: FloatVector
) -> None:
    if row < row_count:
        target = address(matrix, row * matrix.shape[1] + column)
        target[0] += reduce_sum(sum0)
        if column + 1 < column_count:
            target[1] += reduce_sum(sum1)
