"""A model's arrays and buffer sizes, in the layout that its kernel reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK


class Program(NamedTuple):
    """The arguments of a kernel `run(plan, inputs, noise, outputs, scratch)` that depend only on the model."""

    module: str  # the full name of the module that defines `run`, `Plan` and `Scratch`
    plan: Any  # that module's `Plan`. Its arrays are writable, since read-only ones would need another compilation.
    scratch: list[int]  # the channel count of each field of `Scratch`
    outputs: int  # the channel count of the output matrix

    @property
    def scratch_sizes(self) -> list[int]:
        """The channel counts with padding, since a dense layer writes BLOCK outputs at a time."""
        return [channel_count + BLOCK for channel_count in self.scratch]


def pack_dense_weights(weight: Array, bias: Array) -> Array:
    """Arrange a dense layer's parameters in the order in which `dense` reads them.

    Args:
        weight: of shape (n_outputs, n_inputs).
        bias: of shape (n_outputs,).

    Returns:
        The flattened array of shape (n_blocks, 1 + n_inputs, BLOCK), with the bias first and zeros as padding.
    """
    layer = np.pad(np.column_stack([bias, weight]), ((0, -len(weight) % BLOCK), (0, 0)))
    return layer.reshape(-1, BLOCK, layer.shape[1]).transpose(0, 2, 1).ravel()
