"""The CUDA target: a value is one float32, and each thread of a launch is one lane.

Consecutive threads therefore access consecutive floats, and all read the same weight at the same time. The names are
those of `target.py`.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import extending, types

from flowmorph._compat.numba_cuda import import_array_support

__all__ = ["extending", "types"]

import_array_support()

THREADS = 128  # per block
WIDTH = 264 * THREADS  # two blocks per multiprocessor of an H100; launches on other streams use the remaining capacity
FLOAT_TYPE = ir.FloatType()
INT32_TYPE = ir.IntType(32)
INT64_TYPE = ir.IntType(64)
MASK_TYPE = ir.IntType(1)

device_function = cuda.jit(device=True)
inline_function = cuda.jit(device=True, forceinline=True)
kernel = cuda.jit


def get_intrinsic_name(name: str) -> str:
    """Return libdevice's name for the math function `name`."""
    return {"sqrt": "__nv_sqrtf", "fabs": "__nv_fabsf", "rint": "__nv_rintf", "fmuladd": "__nv_fmaf"}[name]


def emit_vector_pointer(builder: Any, pointer: Any) -> Any:
    """Emit `pointer + blockIdx.x * THREADS + threadIdx.x`, the address of this thread's lane."""

    def read_register(name: str) -> Any:
        intrinsic_name = f"llvm.nvvm.read.ptx.sreg.{name}.x"
        function = builder.module.globals.get(intrinsic_name)
        if function is None:
            function = ir.Function(builder.module, ir.FunctionType(INT32_TYPE, []), intrinsic_name)
        return builder.call(function, [])

    lane = builder.add(builder.mul(read_register("ctaid"), INT32_TYPE(THREADS)), read_register("tid"))
    return builder.gep(pointer, [lane])


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Return `scalar`, since a thread has one lane."""
    return scalar


def emit_extract_lanes(builder: Any, vector: Any) -> list[Any]:
    """Return this thread's only lane."""
    return [vector]


def emit_insert_lanes(builder: Any, scalars: list[Any]) -> Any:
    """Return this thread's only lane."""
    return scalars[0]
