"""The fused engine on a CPU."""

from __future__ import annotations

from importlib import import_module

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.program import Program
from flowmorph.compiler.simd.target import WIDTH

_CACHE_LINE_BYTES = 64


class CpuEngine:
    """Runs a program's kernel on NumPy arrays. Calls are thread-safe."""

    bytes_per_row = 0  # the memory of a call, apart from its arguments and its result

    def __init__(self, program: Program) -> None:
        self._program = program
        self._module = import_module(program.module)

    def __call__(self, inputs: Array, noise: Array, /, **settings: int) -> Array:
        """Run the kernel as `Engine` describes. `settings` override fields of the program's plan."""
        row_count = inputs.shape[1]
        inputs = pad_to_vector_width(inputs)
        outputs = np.zeros((self._program.outputs, inputs.shape[1]), np.float32)
        scratch = self._module.Scratch(*map(allocate_scratch, self._program.scratch_sizes))
        self._module.run(self._program.plan._replace(**settings), inputs, pad_to_vector_width(noise), outputs, scratch)
        return outputs[:, :row_count]


def pad_to_vector_width(matrix: Array) -> Array:
    """Return `matrix` as contiguous, writable float32, with its last axis zero-padded to a multiple of WIDTH."""
    padding = -matrix.shape[-1] % WIDTH
    if padding:
        matrix = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, padding)])
    return np.require(matrix, np.float32, ["C", "A", "W"])


def allocate_scratch(channel_count: int) -> Array:
    """Return a zeroed flat buffer of shape (channel_count × WIDTH,), aligned to a cache line."""
    memory = np.zeros(channel_count * WIDTH + _CACHE_LINE_BYTES, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // memory.itemsize
    return memory[start : start + channel_count * WIDTH]
