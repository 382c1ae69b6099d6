"""The CPU target: a value is an LLVM vector with one row in each lane.

`cuda_target.py` defines the same names for a GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types

from flowmorph._compat.numba import DEVICE_FUNCTION_OPTIONS, KERNEL_OPTIONS, describe_target_cpu
from flowmorph.compiler.simd.caching import enable_caching

__all__ = ["extending", "types"]  # numba-cuda has separate versions of these modules

_CPU = describe_target_cpu()
# A vector spans two registers, so that the four accumulators of a dense layer hide the latency of a multiply-add.
WIDTH = 32 if "+avx512f" in _CPU[2] else 16
_INT32 = ir.IntType(32)
FLOAT_TYPE = ir.VectorType(ir.FloatType(), WIDTH)
INT32_TYPE = ir.VectorType(_INT32, WIDTH)
INT64_TYPE = ir.VectorType(ir.IntType(64), WIDTH)
MASK_TYPE = ir.VectorType(ir.IntType(1), WIDTH)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def get_intrinsic_name(name: str) -> str:
    """Return LLVM's name for the vector form of the math function `name`."""
    return f"llvm.{name}.v{WIDTH}f32"


def emit_vector_pointer(builder: Any, pointer: Any) -> Any:
    """Emit the address from which a value is loaded, for WIDTH consecutive floats at `pointer`."""
    return builder.bitcast(pointer, FLOAT_TYPE.as_pointer())


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    """Emit a vector with `scalar` in every lane."""
    vector = builder.insert_element(ir.VectorType(scalar.type, WIDTH)(None), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, INT32_TYPE(None))


def emit_extract_lanes(builder: Any, vector: Any) -> list[Any]:
    """Emit one scalar for each lane of `vector`."""
    return [builder.extract_element(vector, _INT32(lane)) for lane in range(WIDTH)]


def emit_insert_lanes(builder: Any, scalars: list[Any]) -> Any:
    """Emit a float vector from one scalar for each lane."""
    vector = FLOAT_TYPE(None)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _INT32(lane))
    return vector


def device_function(function: _Function) -> _Function:
    """Compile a function that only compiled code can call."""
    return cast(_Function, numba.njit(error_model="numpy", **DEVICE_FUNCTION_OPTIONS)(function))


def inline_function(function: _Function) -> _Function:
    """Compile a device function that is always inlined."""
    return cast(_Function, numba.njit(error_model="numpy", forceinline=True, **DEVICE_FUNCTION_OPTIONS)(function))


def kernel(function: _Function) -> _Function:
    """Compile an entry point that releases the GIL, and cache its machine code on disk."""
    dispatcher = numba.njit(error_model="numpy", nogil=True, **KERNEL_OPTIONS)(function)
    enable_caching(dispatcher, _CPU)
    return cast(_Function, dispatcher)
