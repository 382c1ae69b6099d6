"""Trace formulas, so that one definition runs on NumPy arrays, on torch tensors and inside a kernel.

A formula uses Python's operators and the functions of this module. On arrays it is evaluated directly. On `Traced`
values it is recorded on a `Tape`, whose instructions a kernel interprets for each row. All values are float32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from flowmorph.aliases import Array
from flowmorph.runtime.arrays import as_array_like, cast, get_array_namespace, interpolate, is_tensor

Value = Any  # an array, a tensor, a `Traced` or a number. In a kernel, true is 1 and false is 0.

ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, EQUAL, WHERE, RINT, ABS, LOOK_UP = range(12)
TAPE_OPERATIONS = 12  # the first custom opcode. The kernel defines those, and they may have side effects.
_RIGHT_IDENTITY = {ADD: 0, SUBTRACT: 0, MULTIPLY: 1, DIVIDE: 1}


class Tape:
    """A list of instructions (opcode, operands), with up to three operands each.

    An operand is a `Traced` value, a float constant, or an int that the kernel receives as an immediate.
    """

    def __init__(self) -> None:
        self.instructions: list[tuple[int, tuple[Any, ...]]] = []
        self.tables: list[Array] = []  # the knots of each LOOK_UP table, of shape (2, n_knots)
        self._table_indices: dict[bytes, int] = {}
        self._results: dict[Any, Traced] = {}

    def record(self, operation: int, *operands: Traced | float) -> Traced:
        """Append an instruction and return its result. Arithmetic reuses an identical earlier instruction."""
        key = operation, *((operand.index,) if isinstance(operand, Traced) else operand for operand in operands)
        if operation >= TAPE_OPERATIONS or key not in self._results:
            self._results[key] = Traced(self, len(self.instructions))
            self.instructions.append((operation, operands))
        return self._results[key]

    def add_table(self, table: Array) -> int:
        """Return the index of `table` in `tables`, to which it is appended if it is new."""
        index = self._table_indices.setdefault(table.tobytes(), len(self.tables))
        if index == len(self.tables):
            self.tables.append(table)
        return index

    def assemble(self) -> tuple[Array, Array, int]:
        """Eliminate dead code and allocate registers.

        Returns:
            The int64 code of shape (n_instructions, 5), the float32 constants, and the register count. An instruction
            is (opcode, result register, a, b, c). An operand i >= 0 is a register or an immediate, and i < 0 is the
            constant at index -1 - i.
        """
        last_use = self._find_last_uses()
        code = []
        constants = [0.0]  # for unused operands
        register_by_index: dict[int, int] = {}
        free_registers: list[int] = []
        register_count = 0
        for index in sorted(last_use):
            operation, operands = self.instructions[index]
            encoded_operands = [-1, -1, -1]
            live_values = {index}
            for position, operand in enumerate(operands):
                if isinstance(operand, Traced):
                    encoded_operands[position] = register_by_index[operand.index]
                    live_values.add(operand.index)
                elif isinstance(operand, float):
                    constants.append(operand)
                    encoded_operands[position] = -len(constants)
                else:
                    encoded_operands[position] = operand
            if not free_registers:
                free_registers.append(register_count)
                register_count += 1
            register_by_index[index] = free_registers.pop()
            free_registers += [register_by_index[value] for value in sorted(live_values) if last_use[value] == index]
            code.append([operation, register_by_index[index], *encoded_operands])
        with np.errstate(over="ignore"):
            return np.array(code, np.int64), np.array(constants, np.float32), register_count

    def _find_last_uses(self) -> dict[int, int]:
        """Map each instruction that a custom opcode depends on to the index of the last one that reads it."""
        last_use: dict[int, int] = {}
        for index, (operation, operands) in reversed(list(enumerate(self.instructions))):
            if operation >= TAPE_OPERATIONS or index in last_use:
                last_use.setdefault(index, index)
                for operand in operands:
                    if isinstance(operand, Traced):
                        last_use.setdefault(operand.index, index)
        return last_use


def _record_arithmetic(operation: int, *operands: Value) -> Traced:
    identity = _RIGHT_IDENTITY.get(operation)
    if identity is not None and not isinstance(operands[1], Traced) and operands[1] == identity:
        return operands[0]  # type: ignore[no-any-return]
    tape = next(operand.tape for operand in operands if isinstance(operand, Traced))
    return tape.record(operation, *(operand if isinstance(operand, Traced) else float(operand) for operand in operands))


def _make_operator_pair(operation: int) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    """Return a binary operator's method and its reflected method."""
    return lambda a, b: _record_arithmetic(operation, a, b), lambda a, b: _record_arithmetic(operation, b, a)


class Traced:
    """The result of instruction `index` of `tape`. Its operators record further instructions."""

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape = tape
        self.index = index

    __add__, __radd__ = _make_operator_pair(ADD)
    __sub__, __rsub__ = _make_operator_pair(SUBTRACT)
    __mul__, __rmul__ = _make_operator_pair(MULTIPLY)
    __truediv__, __rtruediv__ = _make_operator_pair(DIVIDE)
    __and__, __rand__ = _make_operator_pair(MULTIPLY)
    __or__, __ror__ = _make_operator_pair(MAXIMUM)
    __lt__, __gt__ = _make_operator_pair(LESS)

    def __eq__(self, other: object) -> Any:
        return _record_arithmetic(EQUAL, self, other)

    def __invert__(self) -> Traced:
        return _record_arithmetic(SUBTRACT, 1, self)

    def __abs__(self) -> Traced:
        return _record_arithmetic(ABS, self)


def _is_traced(*values: Value) -> bool:
    return any(isinstance(value, Traced) for value in values)


def where(condition: Value, a: Value, b: Value) -> Value:
    """Return `a` where `condition` holds, and `b` elsewhere. A Python bool is resolved at trace time."""
    if isinstance(condition, bool):
        return a if condition else b
    if _is_traced(condition):
        return _record_arithmetic(WHERE, condition, a, b)
    if isinstance(a, float) and isinstance(b, float):
        a = as_array_like(condition, a, "float32")
    return get_array_namespace(condition).where(condition, a, b)


def minimum(a: Value, b: Value) -> Value:
    """Return the elementwise minimum, or `b` if either is NaN, as the kernel does."""
    return _record_arithmetic(MINIMUM, a, b) if _is_traced(a, b) else where(a < b, a, b)


def maximum(a: Value, b: Value) -> Value:
    """Return the elementwise maximum, or `b` if either is NaN, as the kernel does."""
    return _record_arithmetic(MAXIMUM, a, b) if _is_traced(a, b) else where(a > b, a, b)


def rint(a: Value) -> Value:
    """Round to the nearest integer, with ties to even."""
    return _record_arithmetic(RINT, a) if _is_traced(a) else get_array_namespace(a).round(a)


def look_up(value: Value, x: Sequence[float] | Array, y: Sequence[float] | Array) -> Value:
    """Interpolate linearly between the knots (x, y), like `np.interp`. Beyond them the result is constant."""
    table = np.array([x, y], np.float32)
    if isinstance(value, Traced):
        return value.tape.record(LOOK_UP, value, value.tape.add_table(table))
    result = interpolate(value, *as_array_like(value, table, "float64"))
    return result.to(value.dtype) if is_tensor(value) else cast(result, "float32")


def reduce_any(conditions: Sequence[Value]) -> Value:
    """Return the elementwise OR of `conditions`, or the constant False if all are that constant."""
    masks = [condition for condition in conditions if condition is not False]
    return reduce(operator.or_, masks) if masks else False


def and_not(condition: Value, exception: Value) -> Value:
    """Return `condition & ~exception`. Either may be the constant False."""
    return condition if condition is False or exception is False else condition & ~exception
