"""Execute the arithmetic instructions of a tape from `compiler/tracing.py` on SIMD vectors."""

from __future__ import annotations

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import get
from flowmorph.compiler.simd.target import inline_function
from flowmorph.compiler.simd.vector_types import (
    FloatVector,
    absolute,
    load_scalar,
    maximum,
    minimum,
    rint,
    splat,
    where,
)
from flowmorph.compiler.tracing import ABS, ADD, DIVIDE, EQUAL, LESS, MAXIMUM, MINIMUM, MULTIPLY, SUBTRACT, WHERE


@inline_function
def load_operand(registers: Array, constants: Array, index: int) -> FloatVector:
    """Load register `index`, or for a negative one the constant `-1 - index`."""
    return get(registers, index) if index >= 0 else splat(load_scalar(constants, -1 - index))


@inline_function
def apply_arithmetic(operation: int, a: FloatVector, b: FloatVector, c: FloatVector) -> FloatVector:
    """Apply an opcode below LOOK_UP to its operands. A comparison gives 1 or 0."""
    if operation == WHERE:
        return where(a > 0.0, b, c)
    if operation == ADD:
        return a + b
    if operation == SUBTRACT:
        return a - b
    if operation == MULTIPLY:
        return a * b
    if operation == DIVIDE:
        return a / b
    if operation == MINIMUM:
        return minimum(a, b)
    if operation == MAXIMUM:
        return maximum(a, b)
    if operation == LESS:
        return where(a < b, 1.0, 0.0)
    if operation == EQUAL:
        return where(a == b, 1.0, 0.0)
    return absolute(a) if operation == ABS else rint(a)
