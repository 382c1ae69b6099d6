"""The fused float32 kernel of a correction, for the CPU, for CUDA and for the C++ export.

`run` interprets the tape that `program.py` records from `model/transform.py`. That module states the map, and defines
the steps and the notation. The other functions implement steps 2 to 4, like `reference.py` does in float64.

A `FloatVector` holds one value for each of WIDTH rows, and a buffer holds one such vector in each channel. With n point
masses, the channels of a parameter buffer are:

    SHIFT, LOG_SCALE            mu and log(sigma)
    from SPLINE                 the 3 * bin_count - 1 parameters of S
    from `_get_first_logit`     n logits, which are then replaced by the probabilities of the point masses
    the next one                the same for the continuum
    the next 2 n                for each point mass, the continuum's CDF and survival function at its value

All code here must stay within the subset of Python that `compiler/cpp/transpiler.py` translates.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.hashing import compute_row_keys, draw_uniform
from flowmorph.compiler.simd.interpreter import apply_arithmetic, load_operand
from flowmorph.compiler.simd.layers import dense, get, interpolate, prepare_spline, put, softmax, spline
from flowmorph.compiler.simd.special import clamp, exp, normal_cdf, normal_quantile, tanh
from flowmorph.compiler.simd.target import device_function, inline_function, kernel
from flowmorph.compiler.simd.vector_types import (
    WIDTH,
    FloatVector,
    UInt64Vector,
    address,
    addresses,
    gather,
    load,
    load_scalar,
    maximum,
    multiply_add,
    splat,
    store,
    where,
)
from flowmorph.compiler.tracing import LOOK_UP, TAPE_OPERATIONS, WHERE
from flowmorph.correction.model.header import LOG_SCALE, SHIFT, SPLINE
from flowmorph.modelfile.constants import CDF_BOUND

MC, DATA = cast(list[int], np.arange(2))  # numba would compile a function anew for each literal int argument

# An instruction is (operation, result register, a, b, c). These opcodes follow the arithmetic ones of `tracing.py`.
INSTRUCTION_SIZE = 5
LOAD_INPUT = TAPE_OPERATIONS  # result = inputs[b]
LOAD_NOISE = LOAD_INPUT + 1  # result = the random number of coordinate b
STORE_OUTPUT = LOAD_INPUT + 2  # outputs[b] = a
SET_CONTEXT = LOAD_INPUT + 3  # channel b of every context = a
SET_LOGIT_OFFSET = LOAD_INPUT + 4  # Scratch.logit_offsets[b] = a
TRANSFORM_COORDINATE = LOAD_INPUT + 5  # result = the data's quantile for the value a of coordinate b
LOAD_MC_QUANTILE = LOAD_INPUT + 6  # result = the simulation's quantile from the last TRANSFORM_COORDINATE
UPDATE_UNCORRECTED_CONTEXT = LOAD_INPUT + 7  # add the uncorrected value a of coordinate b to its context
UPDATE_CORRECTED_CONTEXT = LOAD_INPUT + 8  # add the corrected value a of coordinate b to its contexts

PRECOMPUTED_NOISE = -1  # the value of `Plan.labels` for seeds that are the random numbers themselves

FloatArray: TypeAlias = Array  # float32
IntArray: TypeAlias = Array  # int64


class Plan(NamedTuple):
    """A model in the kernel's layout. The arrays are flat, and the comments give their shapes before flattening.

    The index of a mixture component is that of its context channel: context_sizes[j] for the continuum of coordinate j,
    and context_sizes[j] + 1 + k for its point mass k. The quantile table of coordinate j has the index 2 j + sample.
    The tape's lookup tables follow the quantile tables.
    """

    labels: int  # the number of labels in the packed seeds, or PRECOMPUTED_NOISE
    multipliers: IntArray  # the hash's factor for each value in the seeds
    salts: IntArray  # (n_coordinates,)
    coordinate_count: int
    instruction_count: int
    code: IntArray  # (n_instructions, INSTRUCTION_SIZE)
    constants: FloatArray  # the tape's constant operands
    strength: float
    hidden_size: int
    member_size: int  # the hidden units of one ensemble member, which is the block size of the second layer
    bin_count: int
    has_skip: bool  # whether the linear skip connection is nonzero
    context_sizes: IntArray  # (n_coordinates + 1,)
    weights: FloatArray  # the packed layers, in the order of evaluation
    weight_offsets: IntArray  # (n_coordinates, 3): the layers for simulation, for data, and for the shared channels
    has_rules: IntArray  # (n_coordinates,)
    output_limits: FloatArray  # (n_outputs,)
    prior_logits: FloatArray  # (n_context, n_samples), by component
    point_masses: FloatArray  # (n_context,), by component
    point_mass_scores: FloatArray  # (n_context, n_samples), by component
    tail_slopes: FloatArray  # (2 * n_coordinates, 2): below and above each quantile table
    knots: FloatArray  # for each table, all x and then all t
    table_starts: IntArray  # (n_tables + 1,): the number of knots in the preceding tables
    has_ties: IntArray  # (n_tables,)


class Scratch(NamedTuple):
    """The working buffers for one vector of rows."""

    registers: Array  # the tape's
    logit_offsets: Array  # one for each component of the uncorrected object, and then of the corrected object
    mc_context: Array  # the uncorrected object, encoded with the simulation's tables
    data_context: Array  # the corrected object, encoded with the data's tables
    varied_context: Array  # for variations: the corrected object, encoded with the simulation's tables
    hidden: Array
    shared_hidden: Array  # the first layer's sum over the conditions, regions and trends, which all contexts share
    mc_parameters: Array  # the network's outputs for each of the three contexts
    data_parameters: Array
    varied_parameters: Array


@inline_function
def _count_point_masses(plan: Plan, j: int) -> int:
    count: int = plan.context_sizes[j + 1] - plan.context_sizes[j] - 1
    return count


@inline_function
def _get_point_mass_index(plan: Plan, j: int, k: int) -> int:
    """Return the index in the plan's arrays of point mass `k` of coordinate `j`."""
    index: int = plan.context_sizes[j] + 1 + k
    return index


@inline_function
def _get_first_logit(plan: Plan) -> int:
    """Return the channel of a parameter buffer that holds the logit, and later the probability, of point mass 0."""
    return SPLINE + 3 * plan.bin_count - 1


@inline_function
def _locate_table(plan: Plan, table_index: int) -> tuple[int, int, int]:
    """Return the offsets of a table's x and t in `plan.knots`, and its number of knots."""
    start = plan.table_starts[table_index]
    knot_count = plan.table_starts[table_index + 1] - start
    return 2 * start, 2 * start + knot_count, knot_count


@device_function
def _to_latent(plan: Plan, parameters: Array, normal_score: FloatVector) -> FloatVector:
    """Compute z = S((t - mu) / sigma)."""
    standardised = (normal_score - get(parameters, SHIFT)) * exp(0.0 - get(parameters, LOG_SCALE))
    return spline(parameters, SPLINE, plan.bin_count, standardised, False)


@inline_function
def _to_normal_score(plan: Plan, parameters: Array, latent: FloatVector) -> FloatVector:
    """Compute t = mu + sigma S^-1(z)."""
    standardised = spline(parameters, SPLINE, plan.bin_count, latent, True)
    return multiply_add(standardised, exp(get(parameters, LOG_SCALE)), get(parameters, SHIFT))


@device_function
def _encode_coordinate(
    plan: Plan, table_index: int, u: FloatVector, noise: FloatVector
) -> tuple[FloatVector, FloatVector, FloatVector]:
    """Compute t = T(u), and return `u` clamped to the table, t, and the context score.

    A tie spans [t_low, t_high]. Its context score is the midpoint, and with r the `noise`, its normal score is

        t = Phi^-1(Phi(t_low) + r (Phi(t_high) - Phi(t_low)))
    """
    x_offset, t_offset, knot_count = _locate_table(plan, table_index)
    max_u = load_scalar(plan.knots, x_offset + knot_count - 1)
    u = clamp(u, load_scalar(plan.knots, x_offset), max_u)
    score, interval = interpolate(plan.knots, x_offset, t_offset, knot_count, u)  # t_high for a tie
    if not plan.has_ties[table_index]:
        return u, score, score
    previous_knot = where(u == max_u, interval, maximum(interval - 1.0, 0.0))
    is_tie = gather(plan.knots, x_offset, previous_knot) == u
    low_score = gather(plan.knots, t_offset, previous_knot)
    low_cdf, low_survival = normal_cdf(low_score)
    high_cdf, high_survival = normal_cdf(score)
    dequantised = normal_quantile(
        low_cdf + noise * (high_cdf - low_cdf), high_survival + (1.0 - noise) * (low_survival - high_survival)
    )
    return u, where(is_tie & (low_score < score), dequantised, score), where(is_tie, 0.5 * (low_score + score), score)


@device_function
def _decode_coordinate(
    plan: Plan, j: int, sample: int, normal_score: FloatVector, component_index: FloatVector
) -> tuple[FloatVector, FloatVector]:
    """Compute the coordinate's value u, and return it with the continuum's context score.

    With t_c the `normal_score` t clamped to the table:

        u = T^-1(t_c) + tail_slope (t - t_c)     for component 0
        u = point mass k                         for component k + 1
    """
    table_index = 2 * j + sample
    x_offset, t_offset, knot_count = _locate_table(plan, table_index)
    clamped = clamp(normal_score, load_scalar(plan.knots, t_offset), load_scalar(plan.knots, t_offset + knot_count - 1))
    u, interval = interpolate(plan.knots, t_offset, x_offset, knot_count, clamped)
    tail_slope = where(normal_score < clamped, plan.tail_slopes[2 * table_index], plan.tail_slopes[2 * table_index + 1])
    u += (normal_score - clamped) * tail_slope
    for k in range(_count_point_masses(plan, j)):
        u = where(component_index == k + 1, plan.point_masses[_get_point_mass_index(plan, j, k)], u)
    if not plan.has_ties[table_index]:
        return u, clamped
    is_tie = gather(plan.knots, x_offset, interval) == gather(plan.knots, x_offset + 1, interval)
    midpoint = 0.5 * (gather(plan.knots, t_offset, interval) + gather(plan.knots, t_offset + 1, interval))
    return u, where(is_tie, midpoint, clamped)


@device_function
def _evaluate_network(
    plan: Plan, j: int, sample: int, context: Array, logit_offsets: Array, scratch: Scratch, parameters: Array
) -> None:
    """Fill the buffer `parameters` with the distribution of coordinate `j` in `sample`, given `context` (step 2).

    With c the context, and with the switch and the factor 1 / limit folded into the weights:

        h       = relu(W2 relu(W1 c + b1) + b2)
        outputs = limit tanh(W3 h + b3 + W_skip c)
        q       = softmax(logits + prior_logits + logit_offsets)
    """
    point_mass_count = _count_point_masses(plan, j)
    first_logit = _get_first_logit(plan)
    output_count = first_logit + point_mass_count
    hidden = scratch.hidden

    # The first layer is stored in `parameters`, until the third layer overwrites it.
    offset = plan.weight_offsets[3 * j + sample]
    preceding = address(context, plan.context_sizes[0] * WIDTH)  # the channels of the preceding coordinates
    preceding_count = plan.context_sizes[j] - plan.context_sizes[0]
    offset = dense(
        plan.weights, offset, preceding, preceding_count, parameters, plan.hidden_size, 0.0, scratch.shared_hidden
    )
    for start in range(0, plan.hidden_size * WIDTH, plan.member_size * WIDTH):
        member_inputs = address(parameters, start)
        member_outputs = address(hidden, start)
        offset = dense(plan.weights, offset, member_inputs, plan.member_size, member_outputs, plan.member_size, 0.0)
    offset = dense(plan.weights, offset, hidden, plan.hidden_size, parameters, output_count, -math.inf)
    if plan.has_skip:  # it has the shift, the log scale and the logits, and no spline parameters
        dense(plan.weights, offset, context, plan.context_sizes[j], hidden, SPLINE + point_mass_count, -math.inf)
        for k in range(SPLINE + point_mass_count):
            channel = k if k < SPLINE else first_logit + k - SPLINE
            put(parameters, channel, get(parameters, channel) + get(hidden, k))
    for channel in range(output_count):
        put(parameters, channel, tanh(get(parameters, channel)) * load_scalar(plan.output_limits, channel))
    prepare_spline(parameters, SPLINE, plan.bin_count)

    if point_mass_count:
        for k in range(point_mass_count):
            prior_logit = plan.prior_logits[2 * _get_point_mass_index(plan, j, k) + sample]
            put(parameters, first_logit + k, get(parameters, first_logit + k) + prior_logit)
        put(parameters, output_count, splat(plan.prior_logits[2 * plan.context_sizes[j] + sample]))
        if plan.has_rules[j]:
            for k in range(point_mass_count + 1):
                # The continuum is the first component in `logit_offsets`, and the last in `parameters`.
                logit_offset = get(logit_offsets, (k + 1) % (point_mass_count + 1))
                put(parameters, first_logit + k, get(parameters, first_logit + k) + logit_offset)
        softmax(parameters, first_logit, point_mass_count + 1, 1.0, 0.0)
    for k in range(point_mass_count):
        score = plan.point_mass_scores[2 * _get_point_mass_index(plan, j, k) + sample]
        cdf = splat(score > 0)
        survival = splat(score < 0)
        if not math.isinf(score):
            cdf, survival = normal_cdf(_to_latent(plan, parameters, splat(score)))
        put(parameters, output_count + 1 + 2 * k, cdf)
        put(parameters, output_count + 2 + 2 * k, survival)


@device_function
def _interpolate_probabilities(plan: Plan, j: int, start: Array, end: Array) -> None:
    """Replace each probability in the parameter buffer `end` by that of the variation with strength a.

        q = (1 - a) q_start + a q_end

    The components' probabilities are clamped and renormalised. The CDFs at the point masses are clamped to [0, 1].
    """
    point_mass_count = _count_point_masses(plan, j)
    first_channel = _get_first_logit(plan)
    continuum_channel = first_channel + point_mass_count
    for channel in range(first_channel, continuum_channel + 1 + 2 * point_mass_count):
        q = get(start, channel) * (1 - plan.strength) + get(end, channel) * plan.strength
        put(end, channel, maximum(q, 1e-30) if channel <= continuum_channel else clamp(q, 0.0, 1.0))
    normalizer = splat(0.0)
    for channel in range(first_channel, continuum_channel + 1):
        normalizer += get(end, channel)
    for channel in range(first_channel, continuum_channel + 1):
        put(end, channel, get(end, channel) / normalizer)


@inline_function
def _get_point_mass_cdf(plan: Plan, j: int, parameters: Array, k: int) -> tuple[FloatVector, FloatVector]:
    """Return the continuum's CDF and survival function at point mass `k`."""
    channel = _get_first_logit(plan) + _count_point_masses(plan, j) + 1 + 2 * k
    return get(parameters, channel), get(parameters, channel + 1)


@inline_function
def _evaluate_mixture_cdf(
    plan: Plan,
    j: int,
    parameters: Array,
    u: FloatVector,
    clamped_u: FloatVector,
    latent: FloatVector,
    noise: FloatVector,
) -> tuple[FloatVector, FloatVector, FloatVector, FloatVector, FloatVector]:
    """Compute the simulation's CDF p at `u`, for a coordinate with point masses (step 3).

        p     = discrete_below + continuous_below = (sum(q_k for m_k < u) + r sum(q_k for m_k = u)) + q_0 Phi(z)
        1 - p = discrete_above + continuous_above

    Both p and 1 - p are needed, because float32 resolves only the smaller one. Their summands stay separate, so that
    point masses of equal probability in both samples cancel exactly.

    Returns:
        discrete_below, discrete_above, continuous_below, continuous_above, and the excess of `latent` over CDF_BOUND,
        which Phi does not resolve.
    """
    point_mass_count = _count_point_masses(plan, j)
    first_channel = _get_first_logit(plan)
    clamped_latent = clamp(latent, -CDF_BOUND, CDF_BOUND)
    latent_excess = latent - clamped_latent
    cdf, survival = normal_cdf(clamped_latent)
    discrete_below = discrete_above = component_index = splat(0.0)
    for k in range(point_mass_count):
        component_index = where(u == plan.point_masses[_get_point_mass_index(plan, j, k)], k + 1, component_index)
    for k in range(point_mass_count):
        index = _get_point_mass_index(plan, j, k)
        point_mass = plan.point_masses[index]
        score = plan.point_mass_scores[2 * index + MC]
        is_on = component_index == k + 1
        # The fraction of q_k below the row. The whole continuum is on one side of a point mass outside the table.
        fraction = splat(score < 0) if math.isinf(score) else where(clamped_u > point_mass, 1.0, 0.0)
        fraction = where(component_index > 0.0, where(u > point_mass, 1.0, 0.0), fraction)
        fraction = where(is_on, noise, fraction)
        discrete_below += get(parameters, first_channel + k) * fraction
        discrete_above += get(parameters, first_channel + k) * (1.0 - fraction)
        point_mass_cdf, point_mass_survival = _get_point_mass_cdf(plan, j, parameters, k)
        cdf = where(is_on, point_mass_cdf, cdf)
        survival = where(is_on, point_mass_survival, survival)
        latent_excess = where(is_on, 0.0, latent_excess)
    q_continuum = get(parameters, first_channel + point_mass_count)
    return discrete_below, discrete_above, cdf * q_continuum, survival * q_continuum, latent_excess


@device_function
def _transport_mixture(
    plan: Plan,
    j: int,
    source: Array,
    target: Array,
    u: FloatVector,
    clamped_u: FloatVector,
    latent: FloatVector,
    noise: FloatVector,
) -> tuple[FloatVector, FloatVector]:
    """Return the latent value z' and the component at which the CDF of `target` equals the CDF p of `source` (step 4).

    With F' the CDF of the target's continuum, point mass k is selected if p falls within its step:

        0 <= p - sum(q'_i for i < k) - q'_0 F'(m_k) < q'_k

    Otherwise z' = Phi^-1((p - sum(q'_k for the steps below p)) / q'_0).
    """
    point_mass_count = _count_point_masses(plan, j)
    first_channel = _get_first_logit(plan)
    discrete_below, discrete_above, continuous_below, continuous_above, latent_excess = _evaluate_mixture_cdf(
        plan, j, source, u, clamped_u, latent, noise
    )
    is_lower_half = discrete_below + continuous_below < 0.5

    q_continuum = get(target, first_channel + point_mass_count)
    component_index = q_preceding = steps_below = steps_above = splat(0.0)
    for k in range(point_mass_count):
        q = get(target, first_channel + k)
        q_following = splat(0.0)
        for i in range(k + 1, point_mass_count):
            q_following += get(target, first_channel + i)
        cdf, survival = _get_point_mass_cdf(plan, j, target, k)
        residual_below = continuous_below - q_continuum * cdf
        residual_above = continuous_above - q_continuum * survival
        # p minus the start and minus the end of this step, computed from the smaller of p and 1 - p.
        from_start = where(
            is_lower_half,
            (discrete_below - q_preceding) + residual_below,
            ((q_following + q) - discrete_above) - residual_above,
        )
        from_end = where(
            is_lower_half,
            (discrete_below - (q_preceding + q)) + residual_below,
            (q_following - discrete_above) - residual_above,
        )
        component_index = where((from_start >= 0.0) & (from_end < 0.0), k + 1, component_index)
        steps_below += where(from_end >= 0.0, q, 0.0)
        steps_above += where(from_end >= 0.0, 0.0, q)
        q_preceding += q
    continuous_below = (discrete_below - steps_below) + continuous_below
    continuous_above = (discrete_above - steps_above) + continuous_above
    target_latent = normal_quantile(continuous_below / q_continuum, continuous_above / q_continuum)
    return target_latent + latent_excess, component_index


@inline_function
def _write_context(plan: Plan, j: int, u: FloatVector, context_score: FloatVector, context: Array) -> None:
    """Write the channels of coordinate `j`: its context score, or 0 on a point mass, and the indicators u == m_k."""
    channel = plan.context_sizes[j]
    for k in range(_count_point_masses(plan, j)):
        is_on = u == plan.point_masses[_get_point_mass_index(plan, j, k)]
        context_score = where(is_on, 0.0, context_score)
        put(context, channel + 1 + k, where(is_on, 1.0, 0.0))
    put(context, channel, context_score)


@device_function
def _update_context(plan: Plan, j: int, sample: int, u: FloatVector, context: Array) -> None:
    """Write the channels of coordinate `j`, with the context score T(u) from the table of `sample`."""
    context_score = _encode_coordinate(plan, 2 * j + sample, u, splat(0.5))[2]
    _write_context(plan, j, u, context_score, context)


@device_function
def _transform_coordinate(
    plan: Plan, j: int, u: FloatVector, noise: FloatVector, scratch: Scratch
) -> tuple[FloatVector, FloatVector]:
    """Implement `Flow.transform_coordinate`, and return mc_quantile and data_quantile.

    With F_s the conditional CDF of sample s:

        p             = F_0(u | mc_context)
        mc_quantile   = F_0^-1(p | varied_context), which is computed only for a variation
        data_quantile = F_1^-1(p | data_context)
    """
    point_mass_count = _count_point_masses(plan, j)
    source = scratch.mc_parameters
    target = scratch.data_parameters
    varied = scratch.varied_parameters

    # Step 2: the conditional distributions.
    offset = plan.weight_offsets[3 * j + 2]
    shared_count = plan.context_sizes[0]
    dense(plan.weights, offset, scratch.mc_context, shared_count, scratch.shared_hidden, plan.hidden_size, -math.inf)
    corrected_logit_offsets = address(scratch.logit_offsets, (point_mass_count + 1) * WIDTH)
    _evaluate_network(plan, j, MC, scratch.mc_context, scratch.logit_offsets, scratch, source)
    _evaluate_network(plan, j, DATA, scratch.data_context, corrected_logit_offsets, scratch, target)
    if plan.strength != 1:
        _evaluate_network(plan, j, MC, scratch.varied_context, corrected_logit_offsets, scratch, varied)
        if point_mass_count:
            _interpolate_probabilities(plan, j, varied, target)

    # Steps 3 and 4. Without point masses, Phi and its inverse cancel.
    clamped_u, normal_score, context_score = _encode_coordinate(plan, 2 * j + MC, u, noise)
    latent = _to_latent(plan, source, normal_score)
    component_index = splat(0.0)
    if point_mass_count:
        latent, component_index = _transport_mixture(plan, j, source, target, u, clamped_u, latent, noise)
    data_score = _to_normal_score(plan, target, latent)
    data_quantile, data_context_score = _decode_coordinate(plan, j, DATA, data_score, component_index)
    if plan.strength != 1:
        mc_quantile = _decode_coordinate(plan, j, MC, _to_normal_score(plan, varied, latent), component_index)[0]
        return mc_quantile, data_quantile
    _write_context(plan, j, u, context_score, scratch.mc_context)
    _write_context(plan, j, data_quantile, data_context_score, scratch.data_context)
    return u, data_quantile


@inline_function
def _get_noise(plan: Plan, j: int, keys: UInt64Vector, seeds: Array, row_count: int) -> FloatVector:
    """Return the random number r = uniform(hash(key + salt)) of coordinate `j`, or the precomputed one."""
    if plan.labels == PRECOMPUTED_NOISE:
        return load(seeds, j * row_count)
    return draw_uniform(keys, plan.salts[j])


@kernel
def run(model: Plan, inputs: Array, seeds: Array, outputs: Array, memory: Scratch) -> None:
    """Interpret the tape once for each vector of WIDTH rows.

    Args:
        model: The model's plan.
        inputs: The features and conditions, of shape (n_features + n_conditions, n_rows).
        seeds: The result of `pack_seeds`, or with PRECOMPUTED_NOISE, random numbers of shape (n_coordinates, n_rows).
        outputs: Receives the corrected features and then the status bits, of shape (n_features + 1, n_rows). n_rows
            must be a multiple of WIDTH.
        memory: The working buffers.
    """
    plan = addresses(model)
    scratch = addresses(memory)
    code = plan.code
    constants = plan.constants
    registers = scratch.registers
    row_count = outputs.shape[1]
    for row in range(0, row_count, WIDTH):
        mc_quantile = splat(0.0)
        row_seeds = address(seeds, row)
        seed_count = 0 if plan.labels == PRECOMPUTED_NOISE else len(seeds)
        keys = compute_row_keys(row_seeds, seed_count, row_count, max(plan.labels, 0), plan.multipliers)
        for offset in range(0, INSTRUCTION_SIZE * plan.instruction_count, INSTRUCTION_SIZE):
            operation = load_scalar(code, offset)
            b = load_scalar(code, offset + 3)
            c = load_scalar(code, offset + 4)
            value = load_operand(registers, constants, load_scalar(code, offset + 2))  # operand a, and then the result
            if operation < LOOK_UP:
                b_value = load_operand(registers, constants, b)
                c_value = load_operand(registers, constants, c) if operation == WHERE else b_value
                value = apply_arithmetic(operation, value, b_value, c_value)
            elif operation == LOOK_UP:
                x_offset, y_offset, knot_count = _locate_table(plan, 2 * plan.coordinate_count + b)
                value = interpolate(plan.knots, x_offset, y_offset, knot_count, value)[0]
            elif operation == LOAD_INPUT:
                value = load(inputs, b * row_count + row)
            elif operation == LOAD_NOISE:
                value = _get_noise(plan, b, keys, row_seeds, row_count)
            elif operation == STORE_OUTPUT:
                store(outputs, b * row_count + row, value)
            elif operation == SET_CONTEXT:
                put(scratch.mc_context, b, value)
                put(scratch.data_context, b, value)
                put(scratch.varied_context, b, value)
            elif operation == SET_LOGIT_OFFSET:
                put(scratch.logit_offsets, b, value)
            elif operation == TRANSFORM_COORDINATE:
                needs_noise = _count_point_masses(plan, b) + plan.has_ties[2 * b + MC] > 0
                noise = _get_noise(plan, b, keys, row_seeds, row_count) if needs_noise else splat(0.5)
                mc_quantile, value = _transform_coordinate(plan, b, value, noise, scratch)
            elif operation == LOAD_MC_QUANTILE:
                value = mc_quantile
            elif operation == UPDATE_UNCORRECTED_CONTEXT:
                _update_context(plan, b, MC, value, scratch.mc_context)
            elif operation == UPDATE_CORRECTED_CONTEXT:
                _update_context(plan, b, DATA, value, scratch.data_context)
                if plan.strength != 1:
                    _update_context(plan, b, MC, value, scratch.varied_context)
            put(registers, load_scalar(code, offset + 1), value)
