"""Compile a correction to the instruction tape and the flat arrays that `kernel.py` reads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from flowmorph.aliases import DATA, MC, Array
from flowmorph.compiler.simd.program import Program, pack_dense_weights
from flowmorph.compiler.tracing import Tape, Value
from flowmorph.correction.flow import kernel
from flowmorph.correction.model import transform
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import SPLINE, Header
from flowmorph.correction.model.object_keys import DIRECTION_COLUMNS
from flowmorph.modelfile.constants import MAX_ABS_VALUE
from flowmorph.runtime.randomness import make_multipliers


def build_program(model: Correction) -> Program:
    """Trace `transform.correct_objects` for a model, and pack its weights and tables.

    Args:
        model: A nominal model, a variation or a replica.

    Returns:
        The program, for the CPU engine, the CUDA engine or the C++ export. `kernel.Plan` describes its arrays.
    """
    header = model.header
    tape = _record_tape(model)
    code, constants, register_count = tape.assemble()

    # Indexed by context channel, so the entries of the conditions, regions and trends are unused.
    channel_count = header.context_sizes[-1]
    point_masses = np.zeros(channel_count, np.float32)
    point_mass_scores = np.zeros((channel_count, 2), np.float32)
    prior_logits = np.zeros((channel_count, 2), np.float32)
    for j, (start, stop) in enumerate(pairwise(header.context_sizes)):
        point_masses[start + 1 : stop] = header.coordinates[j].masses
        for sample in (MC, DATA):
            point_mass_scores[start + 1 : stop, sample] = model.compute_point_mass_scores(j, sample)
            prior_logits[start:stop, sample] = model.arrays["prior"][sample, j, : stop - start]

    member_size = _find_block_size(model.arrays["weight2"])
    weight_groups = []
    for j, weight1 in enumerate(model.arrays["weight1"]):
        weight_groups += [
            _pack_network(model, j, MC, member_size),
            _pack_network(model, j, DATA, member_size),
            pack_dense_weights(weight1[:, : header.context_sizes[0]], np.zeros(header.hidden, np.float32)),
        ]

    tables = [np.stack(table) for pair in model.tables.coordinates for table in pair] + tape.tables
    tail_slopes = [
        (mc_table.compute_tail_slopes(), coordinate.tail_slopes)
        for (mc_table, _), coordinate in zip(model.tables.coordinates, header.coordinates, strict=True)
    ]
    plan = kernel.Plan(
        labels=kernel.PRECOMPUTED_NOISE,
        multipliers=make_multipliers(len(header.inputs) + len(DIRECTION_COLUMNS)),
        salts=header.stream_salts.view(np.int64),
        coordinate_count=len(header.coordinates),
        instruction_count=len(code),
        code=code.ravel(),
        constants=constants,
        strength=float(model.strength),
        hidden_size=header.hidden,
        member_size=member_size,
        bin_count=header.bins,
        has_skip=bool(model.arrays["direct"].any()),
        context_sizes=np.array(header.context_sizes, np.int64),
        weights=np.concatenate(weight_groups),
        weight_offsets=np.cumsum([0, *map(len, weight_groups[:-1])]),
        has_rules=np.array([bool(coordinate.rules) for coordinate in header.coordinates], np.int64),
        output_limits=np.array(header.output_limits, np.float32),
        prior_logits=prior_logits.ravel(),
        point_masses=point_masses,
        point_mass_scores=point_mass_scores.ravel(),
        tail_slopes=np.array(tail_slopes).clip(max=MAX_ABS_VALUE).astype(np.float32).ravel(),
        knots=np.concatenate(tables, axis=None),
        table_starts=np.cumsum([0, *(table.shape[1] for table in tables)]),
        has_ties=np.array([(x[1:] == x[:-1]).any() for x, _ in tables], np.int64),
    )
    return Program(kernel.__name__, plan, _get_scratch_sizes(header, register_count), len(header.features) + 1)


def _record_tape(model: Correction) -> Tape:
    tape = Tape()
    inputs = [tape.record(kernel.LOAD_INPUT, 0.0, index) for index in range(len(model.header.inputs))]
    flow = _TracedFlow(tape)
    outputs = transform.correct_objects(model.header, model.tables, model.support, model.strength, inputs, flow)
    for index, output in enumerate(outputs):
        tape.record(kernel.STORE_OUTPUT, output, index)
    return tape


class _TracedFlow(transform.Flow):
    """A flow that records each call as instructions for the kernel."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def set_context(self, channels: Sequence[Value]) -> None:
        for index, channel in enumerate(channels):
            self._tape.record(kernel.SET_CONTEXT, channel, index)

    def transform_coordinate(
        self, j: int, u: Value, logit_offsets: Sequence[Value], corrected_logit_offsets: Sequence[Value]
    ) -> tuple[Value, Value]:
        for index, offset in enumerate([*logit_offsets, *corrected_logit_offsets]):
            self._tape.record(kernel.SET_LOGIT_OFFSET, offset, index)
        data_quantile = self._tape.record(kernel.TRANSFORM_COORDINATE, u, j)
        mc_quantile = self._tape.record(kernel.LOAD_MC_QUANTILE)
        return mc_quantile, data_quantile

    def update_context(self, j: int, u: Value, corrected_u: Value) -> None:
        self._tape.record(kernel.UPDATE_UNCORRECTED_CONTEXT, u, j)
        self._tape.record(kernel.UPDATE_CORRECTED_CONTEXT, corrected_u, j)

    def get_noise(self, j: int) -> Value:
        return self._tape.record(kernel.LOAD_NOISE, 0.0, j)


def _find_block_size(weight: Array) -> int:
    """Return the smallest block size for which all matrices in `weight`, of shape (n, m, m), are block-diagonal."""
    rows, columns = np.nonzero(weight.any(axis=0))
    unit_count = weight.shape[1]
    divisors = (size for size in range(1, unit_count + 1) if unit_count % size == 0)
    return next(size for size in divisors if (rows // size == columns // size).all())


def _pack_network(model: Correction, j: int, sample: int, member_size: int) -> Array:
    """Pack the layers of coordinate `j` in the order of evaluation, with the switch and the output limits folded in."""
    header = model.header
    arrays = {name: model.arrays[name][j].astype(np.float64) for name in header.weight_shapes if name != "prior"}
    switch = sample - 0.5
    context_size = header.context_sizes[j]
    point_mass_count = len(header.coordinates[j].masses)
    limits = np.array(header.output_limits)[:, None]
    first_logit = SPLINE + 3 * header.bins - 1

    # The channels that all networks share are packed separately, because their product is the same for both samples.
    bias1 = arrays["bias1"] + switch * arrays["switch_bias1"]
    layers = [pack_dense_weights(arrays["weight1"][:, header.context_sizes[0] : context_size], bias1)]

    for start in range(0, header.hidden, member_size):
        units = slice(start, start + member_size)
        layers.append(pack_dense_weights(arrays["weight2"][units, units], arrays["bias2"][units]))

    output_count = first_logit + point_mass_count
    bias3 = arrays["bias3"] + switch * arrays["switch_bias3"]
    layers.append(pack_dense_weights((arrays["weight3"] / limits)[:output_count], (bias3 / limits)[:output_count]))

    skip_limits = np.delete(limits, np.s_[SPLINE:first_logit], axis=0)
    skip_weight = (arrays["direct"] + switch * arrays["switch_direct"]) / skip_limits
    skip_weight = skip_weight[: SPLINE + point_mass_count, :context_size]
    layers.append(pack_dense_weights(skip_weight, np.zeros(len(skip_weight))))
    return np.concatenate(layers, dtype=np.float32)


def _get_scratch_sizes(header: Header, register_count: int) -> list[int]:
    """Return the number of channels in each field of `kernel.Scratch`."""
    context_size = header.context_sizes[-1]
    # A parameter buffer also holds the first hidden layer, and the skip connection's outputs are written to `hidden`.
    buffer_size = max(header.hidden, len(header.output_limits) + 1 + 2 * header.point_mass_slot_count)
    sizes = {
        "registers": register_count,
        "logit_offsets": 2 * (1 + header.point_mass_slot_count),
        "mc_context": context_size,
        "data_context": context_size,
        "varied_context": context_size,
        "hidden": buffer_size,
        "shared_hidden": buffer_size,
        "mc_parameters": buffer_size,
        "data_parameters": buffer_size,
        "varied_parameters": buffer_size,
    }
    return [sizes[name] for name in kernel.Scratch._fields]
