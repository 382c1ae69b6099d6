"""The fused engine on a GPU."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from flowmorph.compiler.simd.cuda_target import THREADS, WIDTH
from flowmorph.compiler.simd.program import Program
from flowmorph.compiler.simd.target_loader import load_for_target

# numba warns of low occupancy for every small launch, such as that of the check rows.
warnings.filterwarnings("ignore", ".*Grid size", module="numba")


class CudaEngine:
    """Launches a program's kernel on torch tensors, in torch's current stream.

    Calls are thread-safe: torch allocates all memory, and orders its reuse by stream.
    """

    def __init__(self, program: Program, device: str) -> None:
        self._program = program
        self._device = torch.device(device)
        self._module = load_for_target(program.module, "cuda")
        self._plan_fields = [
            torch.tensor(field, device=device) if isinstance(field, np.ndarray) else field for field in program.plan
        ]
        # An upper bound: the scratch size stops growing at WIDTH rows.
        self.bytes_per_row = 4 * sum(program.scratch_sizes)

    def __call__(self, inputs: Tensor, noise: Tensor, /, **settings: int) -> Tensor:
        """Run the kernel as `Engine` describes. `settings` override fields of the program's plan."""
        row_count = inputs.shape[1]
        # The kernel checks no bounds, so every thread needs a row in every iteration of its grid-stride loop.
        padding = -row_count % (THREADS if row_count < WIDTH else WIDTH)
        inputs, noise = (torch.nn.functional.pad(matrix, (0, padding)).contiguous() for matrix in (inputs, noise))
        outputs = inputs.new_zeros(self._program.outputs, row_count + padding)
        scratch = [inputs.new_empty(channel_count * WIDTH) for channel_count in self._program.scratch_sizes]
        if row_count:
            block_count = min(row_count + padding, WIDTH) // THREADS
            with cuda.gpus[self._device.index]:
                stream = cuda.external_stream(torch.cuda.current_stream(self._device).cuda_stream)
                self._module.run[block_count, THREADS, stream](
                    self._module.Plan(*map(_as_numba_argument, self._plan_fields))._replace(**settings),
                    *map(_as_numba_argument, (inputs, noise, outputs)),
                    self._module.Scratch(*map(_as_numba_argument, scratch)),
                )
        return outputs[:, :row_count]


def _as_numba_argument(value: Any) -> Any:
    """Return a numba view of a tensor's memory, or any other value unchanged."""
    return cuda.as_cuda_array(value, sync=False) if isinstance(value, Tensor) else value
