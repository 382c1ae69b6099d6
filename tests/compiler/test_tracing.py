"""A tape gives the values of the formula that it recorded."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from flowmorph.compiler import tracing
from flowmorph.compiler.tracing import TAPE_OPERATIONS, Tape

INPUT, OUTPUT = TAPE_OPERATIONS, TAPE_OPERATIONS + 1
REFERENCE_OPERATIONS = {
    tracing.ADD: lambda a, b, _: a + b,
    tracing.SUBTRACT: lambda a, b, _: a - b,
    tracing.MULTIPLY: lambda a, b, _: a * b,
    tracing.DIVIDE: lambda a, b, _: a / b,
    tracing.MINIMUM: lambda a, b, _: np.minimum(a, b),
    tracing.MAXIMUM: lambda a, b, _: np.maximum(a, b),
    tracing.LESS: lambda a, b, _: np.float32(a < b),
    tracing.EQUAL: lambda a, b, _: np.float32(a == b),
    tracing.WHERE: lambda a, b, c: np.where(a > 0, b, c),
    tracing.RINT: lambda a, *_: np.rint(a),
    tracing.ABS: lambda a, *_: np.abs(a),
}
FORMULAS = [
    lambda a, b: a + b,
    lambda a, b: 1.5 - a,
    lambda a, b: a * 0.5 - b * 1.0,
    lambda a, b: a / (abs(b) + 1.0),
    lambda a, b: tracing.rint(a),
    lambda a, b: tracing.where((a < b) | (a == b), a, b + 0.0),
    lambda a, b: tracing.where(tracing.and_not(a > 0.0, b > 0.0), 2.0, b),
    tracing.minimum,
    tracing.maximum,
]


def execute_tape(tape, inputs):
    code, constants, register_count = tape.assemble()
    registers = [None] * register_count
    outputs = []
    for operation, result, *operands in code.tolist():
        if operation == INPUT:
            registers[result] = inputs[operands[1]]
            continue
        values = [registers[index] if index >= 0 else constants[-1 - index] for index in operands]
        if operation == OUTPUT:
            outputs.append(values[0])
        else:
            registers[result] = REFERENCE_OPERATIONS[operation](*values)
    return outputs


@given(st.lists(st.tuples(st.sampled_from(FORMULAS), st.integers(0, 99), st.integers(0, 99)), min_size=3, max_size=40))
def test_assembled_tape_equals_direct_evaluation(steps):
    def evaluate_steps(values):
        for formula, left, right in steps:
            values.append(formula(values[left % len(values)], values[right % len(values)]))
        return values[-3:]

    inputs = np.random.default_rng(0).normal(size=(2, 20)).astype(np.float32)
    tape = Tape()
    for result in evaluate_steps([tape.record(INPUT, 0.0, index) for index in range(2)]):
        tape.record(OUTPUT, result)
    np.testing.assert_array_equal(execute_tape(tape, inputs), evaluate_steps(list(inputs)))


def test_assemble_removes_dead_and_repeated_code_and_reuses_registers():
    tape = Tape()
    value = tape.record(INPUT, 0.0, 0)
    abs(value)
    for _ in range(50):
        value = (value + 1.0) * (value + 1.0)
    tape.record(OUTPUT, value)
    code, _, register_count = tape.assemble()
    assert len(code) == 2 + 2 * 50
    assert register_count == 2


def test_look_up_stores_equal_tables_once():
    tape = Tape()
    value = tape.record(INPUT, 0.0, 0)
    for y in ([0, 1], [0, 2], [0, 1]):
        tracing.look_up(value + 1.0, [0, 1], y)
    assert [table[1].tolist() for table in tape.tables] == [[0, 1], [0, 2]]
