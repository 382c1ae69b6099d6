"""The SIMD kernel that samples the sequential flow. `flow.py` is the torch reference, and has the formulas.

A `FloatVector` holds one value for each of WIDTH jets. `offset` is the index in `Plan.weights` of the next layer.
The public functions are shared with `pairs_kernel.py`, whose plan and state also have the fields that they read. They
are defined here because the CUDA target recompiles only a kernel's module and those in `compiler/simd`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK, dense, get, interpolate, prepare_spline, put, softmax, spline
from flowmorph.compiler.simd.special import cos_and_sin, exp, log
from flowmorph.compiler.simd.target import device_function, inline_function, kernel
from flowmorph.compiler.simd.vector_types import (
    WIDTH,
    FloatVector,
    absolute,
    gather,
    load,
    maximum,
    multiply_add,
    reduce_max,
    splat,
    sqrt,
    store,
    where,
)
from flowmorph.jets.flows.network_inputs import (
    JET_SUM_COUNT,
    LEADING_PT_LIMIT,
    LOGIT_LIMIT,
    NEIGHBOR_SUM_COUNT,
    PROXIMITY_SUM_COUNT,
    TYPE_SUM_COUNT,
    Conditions,
    JetSums,
    NeighborSums,
    Particle,
    ProximitySums,
    Remainder,
    TypeFeatures,
    TypeSums,
    build_formulas,
)
from flowmorph.jets.model.header import (
    AXIS_INPUT_COUNT,
    CENTROID,
    COMPONENT_COUNT,
    CONSTITUENT_PT_FRACTION,
    CONTEXT_START,
    COUNT,
    JET_ETA,
    JET_INPUT_COUNT,
    MASS,
    MIN_PT,
    PAIR_INPUT_COUNT,
    PAIR_MASS_INPUT_COUNT,
    POSITION_INPUT_COUNT,
    PT_INPUT_COUNT,
    RADIUS_INPUT_COUNT,
    RING_OUTPUT_COUNT,
    TYPE_FEATURE_COUNT,
    TYPE_INPUT_COUNT,
    WARP_KNOT_COUNT,
)
from flowmorph.modelfile.constants import BASE_SCALE, TAIL_BOUND

# Compiled code calls each formula through a global name.
_formulas = build_formulas(decorator=inline_function, log=log, exp=exp, sqrt=sqrt, absolute=absolute, maximum=maximum)
soft_clip = _formulas.soft_clip
compute_jet_terms = _formulas.compute_jet_terms
compute_neighbor_terms = _formulas.compute_neighbor_terms
compute_type_terms = _formulas.compute_type_terms
compute_proximity_terms = _formulas.compute_proximity_terms
compute_remainder = _formulas.compute_remainder
compute_frame_position = _formulas.compute_frame_position
compute_jet_inputs = _formulas.compute_jet_inputs
compute_axis_inputs = _formulas.compute_axis_inputs
compute_type_inputs = _formulas.compute_type_inputs
compute_pt_inputs = _formulas.compute_pt_inputs
compute_pair_inputs = _formulas.compute_pair_inputs
compute_radius_inputs = _formulas.compute_radius_inputs
compute_position_inputs = _formulas.compute_position_inputs
compute_squared_pion_mass = _formulas.compute_squared_pion_mass
compute_pairing_term = _formulas.compute_pairing_term
compute_pair_mass_terms = _formulas.compute_pair_mass_terms
decode_affine = _formulas.decode_affine
decode_component = _formulas.decode_component
decode_ring = _formulas.decode_ring


class Plan(NamedTuple):
    """The model's sizes and arrays."""

    hidden_size: int
    block_count: int
    bin_count: int
    slot_count: int
    max_parents: int
    type_count: int
    photon_index: int  # in `JetHeader.types`
    context_count: int  # the number of conditions from CONTEXT_START on
    jet_input_count: int  # the number of inputs of the layer pt1
    radius: float
    min_width: float
    pion_angle: float  # 0 for a model without rings
    embedding_weight_count: int  # the packed size of the layer pair1
    mixture_weight_count: int  # that of pair2, pair3 and ring
    weights: Array  # the layers in the order of `JetHeader.layers`, packed for `dense`
    warp: Array  # (2, WARP_KNOT_COUNT): the radii and the warped radii
    type_features: Array  # (TYPE_FEATURE_COUNT, n_types), flattened


class Scratch(NamedTuple):
    """Working memory. Each field is a buffer of vectors, whose channels have the commented shape."""

    particles: Array  # (n_slots, 4): the fields of Particle
    jet_sums: Array  # (JET_SUM_COUNT,)
    type_features: Array  # (n_slots, TYPE_FEATURE_COUNT)
    type_sums: Array  # (TYPE_SUM_COUNT,)
    neighbor_sums: Array  # (n_parents, NEIGHBOR_SUM_COUNT)
    pairing_sums: Array  # (n_parents,)
    embeddings: Array  # (n_parents, hidden_size // 4 + BLOCK)
    # (n_parents, n_components, 4): the cumulative weight, the width, along and across. A ring is its parent's last
    # component, and has minus its sampled radius as its width.
    components: Array
    inputs: Array  # those of the jet and the new pT, followed by the pooled embeddings or by the position inputs
    hidden: Array  # the trunk's activations, followed by the radius inputs
    query: Array  # the step's contribution to the pre-activations of a pair layer
    buffer_a: Array  # the layers read and write these two alternately
    buffer_b: Array


@inline_function
def put_channels(buffer: Array, first_channel: int, values: tuple[FloatVector, ...]) -> None:
    """Store `values` in consecutive channels of `buffer`."""
    for k in range(len(values)):
        put(buffer, first_channel + k, values[k])


@inline_function
def add_to_channels(buffer: Array, first_channel: int, values: tuple[FloatVector, ...]) -> None:
    """Add `values` to consecutive channels of `buffer`."""
    for k in range(len(values)):
        put(buffer, first_channel + k, get(buffer, first_channel + k) + values[k])


@inline_function
def _clear_channels(buffer: Array, first_channel: int, channel_count: int) -> None:
    for channel in range(first_channel, first_channel + channel_count):
        put(buffer, channel, splat(0.0))


@inline_function
def get_4_channels(buffer: Array, start: int) -> tuple[FloatVector, FloatVector, FloatVector, FloatVector]:
    """Load four consecutive channels. A compiled tuple has a fixed length, so that cannot be an argument."""
    return get(buffer, start), get(buffer, start + 1), get(buffer, start + 2), get(buffer, start + 3)


@inline_function
def get_8_channels(buffer: Array, start: int) -> tuple[FloatVector, ...]:
    """Load eight consecutive channels."""
    return get_4_channels(buffer, start) + get_4_channels(buffer, start + 4)


@inline_function
def get_10_channels(buffer: Array) -> tuple[FloatVector, ...]:
    """Load the first ten channels."""
    last_channels = get(buffer, 8), get(buffer, 9)
    return get_8_channels(buffer, 0) + last_channels


@inline_function
def get_particle(state: Any, slot: int) -> Particle:
    """Load the particle in `slot`."""
    return Particle(*get_4_channels(state.particles, 4 * slot))


@inline_function
def get_type_features(state: Any, slot: int) -> TypeFeatures:
    """Load the type features of the particle in `slot`."""
    return TypeFeatures(*get_4_channels(state.type_features, TYPE_FEATURE_COUNT * slot))


@inline_function
def write_pair_inputs(
    plan: Any, state: Any, parent_slot: int, remainder: Remainder, pt: FloatVector, previous: Particle, inputs: Array
) -> int:
    """Write the `inputs` of the layer pair1 for one parent, and return their number."""
    parent = get_particle(state, parent_slot)
    neighbor_sums = NeighborSums(*get_8_channels(state.neighbor_sums, parent_slot * NEIGHBOR_SUM_COUNT))
    put_channels(inputs, 0, compute_pair_inputs(remainder, pt, previous, parent, neighbor_sums))
    if not plan.type_count:
        return PAIR_INPUT_COUNT
    put_channels(inputs, PAIR_INPUT_COUNT, get_type_features(state, parent_slot))
    if not plan.pion_angle:
        return PAIR_INPUT_COUNT + TYPE_FEATURE_COUNT
    put(inputs, PAIR_INPUT_COUNT + TYPE_FEATURE_COUNT, get(state.pairing_sums, parent_slot))
    return PAIR_INPUT_COUNT + TYPE_FEATURE_COUNT + 1


@device_function
def sum_proximity_terms(
    plan: Any, state: Any, slot: int, particle: Particle, squared_pion_mass: FloatVector, sums: Array
) -> None:
    """Write to `sums` the `ProximitySums` of the new `particle`, followed by its pair mass inputs."""
    _clear_channels(sums, 0, PROXIMITY_SUM_COUNT + PAIR_MASS_INPUT_COUNT)
    for parent_slot in range(min(slot, plan.max_parents)):
        parent = get_particle(state, parent_slot)
        parent_features = get_type_features(state, parent_slot)
        add_to_channels(sums, 0, compute_proximity_terms(particle, parent, parent_features))
        if plan.pion_angle:
            pair_mass_terms = compute_pair_mass_terms(particle, parent, parent_features, squared_pion_mass)
            add_to_channels(sums, PROXIMITY_SUM_COUNT, pair_mass_terms)


@device_function
def update_neighbor_sums(plan: Any, state: Any, slot: int, squared_pion_mass: FloatVector) -> None:
    """Add the particle in `slot` to each parent's neighbor and pairing sums. If it is a parent, initialize its sums."""
    particle = get_particle(state, slot)
    is_parent = slot < plan.max_parents
    if is_parent:
        _clear_channels(state.neighbor_sums, slot * NEIGHBOR_SUM_COUNT, NEIGHBOR_SUM_COUNT)
        _clear_channels(state.pairing_sums, slot, 1)
    for parent_slot in range(min(slot + 1, plan.max_parents)):  # a parent is also its own neighbor, once
        parent = get_particle(state, parent_slot)
        if parent_slot < slot:
            terms = compute_neighbor_terms(parent, particle)
            add_to_channels(state.neighbor_sums, parent_slot * NEIGHBOR_SUM_COUNT, terms)
        if is_parent:
            add_to_channels(state.neighbor_sums, slot * NEIGHBOR_SUM_COUNT, compute_neighbor_terms(particle, parent))
        if plan.pion_angle:
            both_photons = get_type_features(state, parent_slot).is_photon * get_type_features(state, slot).is_photon
            pairing_term = compute_pairing_term(parent, particle, both_photons, squared_pion_mass)
            add_to_channels(state.pairing_sums, parent_slot, (pairing_term,))
            if is_parent and parent_slot < slot:
                add_to_channels(state.pairing_sums, slot, (pairing_term,))


@device_function
def compute_quantile(bin_count: int, parameters: Array, first_channel: int, probability: FloatVector) -> FloatVector:
    """Evaluate `spline_density.compute_quantile` with the `parameters` from `first_channel` on, and overwrite them."""
    shift, log_scale = decode_affine(get(parameters, first_channel), get(parameters, first_channel + 1))
    prepare_spline(parameters, first_channel + 2, bin_count)
    latent = BASE_SCALE * log(probability / (1.0 - probability))
    standardized = spline(parameters, first_channel + 2, bin_count, latent, True)
    return multiply_add(standardized, exp(log_scale), shift)


@inline_function
def _get_embedding_start(plan: Plan, parent_slot: int) -> int:
    return parent_slot * (plan.hidden_size // 4 + BLOCK) * WIDTH


@device_function
def _write_jet_inputs(plan: Plan, scratch: Scratch, conditions: Conditions, slot: int, previous: Particle) -> Remainder:
    """Write the jet's inputs for the step `slot`, except the constant context, and return the remainder."""
    step = splat(slot)
    sums = JetSums(*get_10_channels(scratch.jet_sums))
    max_pt = previous.pt if slot else LEADING_PT_LIMIT * conditions.pt_fraction
    remainder = compute_remainder(conditions, step, sums, max_pt)
    jet_inputs = compute_jet_inputs(conditions, step, float(plan.slot_count), sums, previous, remainder)
    put_channels(scratch.inputs, 0, jet_inputs)
    if plan.context_count:
        put_channels(scratch.inputs, JET_INPUT_COUNT, compute_axis_inputs(conditions, remainder))
    if plan.type_count:
        type_sums = TypeSums(*get_8_channels(scratch.type_sums, 0))
        type_inputs = compute_type_inputs(step, type_sums, get_type_features(scratch, max(slot - 1, 0)))
        put_channels(scratch.inputs, plan.jet_input_count - TYPE_INPUT_COUNT, type_inputs)
    return remainder


@device_function
def _sample_pt(
    plan: Plan, scratch: Scratch, min_pt: FloatVector, remainder: Remainder, noise: FloatVector
) -> tuple[int, FloatVector]:
    """Return the next offset, and the new particle's pT = min_pt + (max_pt - min_pt) sigmoid(logit)."""
    head_size = plan.hidden_size // 2
    buffer_a, buffer_b = scratch.buffer_a, scratch.buffer_b
    offset = dense(plan.weights, 0, scratch.inputs, plan.jet_input_count, buffer_a, head_size, 0.0)
    offset = dense(plan.weights, offset, buffer_a, head_size, buffer_b, head_size, 0.0)
    offset = dense(plan.weights, offset, buffer_b, head_size, buffer_a, 3 * plan.bin_count + 1, -math.inf)
    logit = compute_quantile(plan.bin_count, buffer_a, 0, noise)
    return offset, min_pt + (remainder.max_pt - min_pt) / (1.0 + exp(0.0 - logit))


@device_function
def _evaluate_trunk(
    plan: Plan,
    offset: int,
    scratch: Scratch,
    parent_count: int,
    remainder: Remainder,
    pt: FloatVector,
    previous: Particle,
) -> int:
    """Fill `scratch.embeddings`, pool them, evaluate the trunk into `scratch.hidden`, and return the next offset."""
    weights, hidden_size = plan.weights, plan.hidden_size
    pair_size = hidden_size // 4
    input_count = plan.jet_input_count + PT_INPUT_COUNT
    put_channels(scratch.inputs, plan.jet_input_count, compute_pt_inputs(remainder, pt))
    offset = dense(weights, offset, scratch.inputs, input_count, scratch.query, pair_size, -math.inf)

    _clear_channels(scratch.inputs, input_count, pair_size)
    for parent_slot in range(parent_count):
        parent_pt = get_particle(scratch, parent_slot).pt
        embedding = scratch.embeddings[_get_embedding_start(plan, parent_slot) :]
        pair_input_count = write_pair_inputs(plan, scratch, parent_slot, remainder, pt, previous, scratch.buffer_a)
        dense(weights, offset, scratch.buffer_a, pair_input_count, embedding, pair_size, 0.0, scratch.query)
        for unit in range(pair_size):
            channel = input_count + unit
            put(scratch.inputs, channel, multiply_add(get(embedding, unit), parent_pt, get(scratch.inputs, channel)))
    offset += plan.embedding_weight_count

    offset = dense(weights, offset, scratch.inputs, input_count + pair_size, scratch.hidden, hidden_size, 0.0)
    for _ in range(plan.block_count):
        offset = dense(weights, offset, scratch.hidden, hidden_size, scratch.buffer_a, hidden_size, 0.0)
        for channel in range(hidden_size):
            put(scratch.hidden, channel, get(scratch.hidden, channel) + get(scratch.buffer_a, channel))
    return offset


@device_function
def _write_components(
    plan: Plan,
    offset: int,
    scratch: Scratch,
    parent_count: int,
    remainder: Remainder,
    pt: FloatVector,
    squared_pion_mass: FloatVector,
    distance_noise: FloatVector,
) -> tuple[int, FloatVector]:
    """Fill `scratch.components`, and return the next offset and the sum of the components' weights."""
    weights = plan.weights
    pair_size = plan.hidden_size // 4
    hidden, outputs = scratch.buffer_a, scratch.buffer_b
    logistic_noise = log(distance_noise / (1.0 - distance_noise))
    offset = dense(weights, offset, scratch.hidden, plan.hidden_size, scratch.query, pair_size, -math.inf)
    weight_sum = splat(0.0)
    channel = 0
    for parent_slot in range(parent_count):
        embedding = scratch.embeddings[_get_embedding_start(plan, parent_slot) :]
        head_offset = dense(weights, offset, embedding, pair_size, hidden, pair_size, 0.0, scratch.query)
        ring_offset = dense(weights, head_offset, hidden, pair_size, outputs, 4 * COMPONENT_COUNT, -math.inf)
        parent = get_particle(scratch, parent_slot)
        parent_along, parent_across = compute_frame_position(parent, remainder)
        for k in range(COMPONENT_COUNT):
            weight, width = decode_component(get(outputs, k), get(outputs, COMPONENT_COUNT + k), plan.min_width)
            weight_sum += weight
            along = parent_along + width * get(outputs, 2 * COMPONENT_COUNT + k)
            across = parent_across + width * get(outputs, 3 * COMPONENT_COUNT + k)
            put_channels(scratch.components, channel, (weight_sum, width, along, across))
            channel += 4
        if plan.pion_angle:
            dense(weights, ring_offset, hidden, pair_size, outputs, RING_OUTPUT_COUNT, -math.inf)
            logit, shift, log_scale = get(outputs, 0), get(outputs, 1), get(outputs, 2)
            weight, mean, scale = decode_ring(logit, shift, log_scale, pt * parent.pt, squared_pion_mass)
            weight_sum += weight * get_type_features(scratch, parent_slot).is_photon
            ring_radius = exp(mean + scale * logistic_noise)
            put_channels(scratch.components, channel, (weight_sum, 0.0 - ring_radius, parent_along, parent_across))
            channel += 4
    return offset + plan.mixture_weight_count, weight_sum


@inline_function
def _select_component(
    plan: Plan, scratch: Scratch, parent_count: int, threshold: FloatVector
) -> tuple[FloatVector, FloatVector, FloatVector]:
    """Return (width, along, across) of the component whose interval of cumulative weight contains `threshold`.

    A negative `threshold` selects the free component, for which all three are 0.
    """
    components_per_parent = COMPONENT_COUNT + 1 if plan.pion_angle else COMPONENT_COUNT
    cumulative_weight = width = along = across = splat(0.0)
    for index in range(parent_count * components_per_parent):
        is_reached = cumulative_weight <= threshold
        cumulative_weight, next_width, next_along, next_across = get_4_channels(scratch.components, 4 * index)
        width = where(is_reached, next_width, width)
        along = where(is_reached, next_along, along)
        across = where(is_reached, next_across, across)
    return width, along, across


@inline_function
def _invert_frame_position(
    plan: Plan, along: FloatVector, across: FloatVector, remainder: Remainder, pt: FloatVector
) -> Particle:
    """Return the particle at the warped position (along, across)."""
    warped_radius = maximum(sqrt(along * along + across * across), 1e-6)
    radius, _ = interpolate(plan.warp, WARP_KNOT_COUNT, 0, WARP_KNOT_COUNT, warped_radius)
    warp_factor = warped_radius / radius
    x = (along * remainder.cos - across * remainder.sin) / warp_factor
    y = (along * remainder.sin + across * remainder.cos) / warp_factor
    return Particle(x, y, pt, warp_factor)


@device_function
def _sample_position(
    plan: Plan,
    offset: int,
    scratch: Scratch,
    parent_count: int,
    remainder: Remainder,
    pt: FloatVector,
    squared_pion_mass: FloatVector,
    noise: tuple[FloatVector, FloatVector, FloatVector],
) -> tuple[int, Particle, FloatVector]:
    """Sample from the mixture. Return the next offset, the particle, and its component's width (< 0 for a ring)."""
    weights, hidden_size, bin_count = plan.weights, plan.hidden_size, plan.bin_count
    buffer_a, buffer_b = scratch.buffer_a, scratch.buffer_b
    component_noise, distance_noise, angle_noise = noise
    offset, weight_sum = _write_components(
        plan, offset, scratch, parent_count, remainder, pt, squared_pion_mass, distance_noise
    )

    offset = dense(weights, offset, scratch.hidden, hidden_size, buffer_a, 3 * bin_count + 2, -math.inf)
    free_weight = exp(soft_clip(get(buffer_a, 0), LOGIT_LIMIT))
    free_radius = exp(compute_quantile(bin_count, buffer_a, 1, distance_noise))
    put_channels(scratch.hidden, hidden_size, compute_radius_inputs(remainder, pt, free_radius))
    offset = dense(weights, offset, scratch.hidden, hidden_size + RADIUS_INPUT_COUNT, buffer_a, hidden_size // 2, 0.0)
    offset = dense(weights, offset, buffer_a, hidden_size // 2, buffer_b, 3 * bin_count - 1, -math.inf)
    prepare_spline(buffer_b, 0, bin_count)
    uniform_angle = (2.0 * angle_noise - 1.0) * TAIL_BOUND  # angles are scaled to the spline's range
    free_angle = spline(buffer_b, 0, bin_count, uniform_angle, True)

    threshold = component_noise * (free_weight + weight_sum) - free_weight  # the free component comes first
    width, along, across = _select_component(plan, scratch, parent_count, threshold)
    # A Student-t component's distance is width sqrt((1 - u)^(-1/4) - 1). This form avoids the cancellation.
    root = sqrt(sqrt(1.0 - distance_noise))
    student_distance = width * sqrt(distance_noise / (root * (1.0 + root) * (1.0 + root * root)))
    distance = where(width > 0.0, student_distance, free_radius)
    distance = where(width < 0.0, 0.0 - width, distance)
    cos, sin = cos_and_sin(where(width == 0.0, free_angle, uniform_angle) * (math.pi / TAIL_BOUND))
    particle = _invert_frame_position(plan, along + distance * cos, across + distance * sin, remainder, pt)
    return offset, particle, width


@device_function
def _sample_type(
    plan: Plan,
    offset: int,
    scratch: Scratch,
    slot: int,
    conditions: Conditions,
    particle: Particle,
    component_width: FloatVector,
    noise: FloatVector,
) -> FloatVector:
    """Sample and return the type index of the new `particle`. Store its type features, and update the type sums."""
    inputs, buffer_a, buffer_b = scratch.inputs, scratch.buffer_a, scratch.buffer_b
    sum_proximity_terms(plan, scratch, slot, particle, conditions.squared_pion_mass, buffer_a)
    proximity_sums = ProximitySums(*get_8_channels(buffer_a, 0))
    detector_eta = conditions.eta + particle.x * plan.radius
    input_count = plan.jet_input_count + PT_INPUT_COUNT
    put_channels(inputs, input_count, compute_position_inputs(particle, detector_eta, proximity_sums))
    input_count += POSITION_INPUT_COUNT
    if plan.pion_angle:
        for k in range(PAIR_MASS_INPUT_COUNT):
            put(inputs, input_count + k, get(buffer_a, PROXIMITY_SUM_COUNT + k))
        input_count += PAIR_MASS_INPUT_COUNT

    head_size = plan.hidden_size // 2
    offset = dense(plan.weights, offset, inputs, input_count, buffer_a, head_size, 0.0)
    dense(plan.weights, offset, buffer_a, head_size, buffer_b, plan.type_count, -math.inf)
    for k in range(plan.type_count):
        put(buffer_b, k, soft_clip(get(buffer_b, k), LOGIT_LIMIT))
    softmax(buffer_b, 0, plan.type_count, 1.0, 0.0)
    cumulative_probability = type_index = splat(0.0)
    for k in range(plan.type_count - 1):
        cumulative_probability += get(buffer_b, k)
        type_index = where(cumulative_probability <= noise, type_index + 1.0, type_index)
    is_from_ring = component_width < 0.0
    type_index = where(is_from_ring, plan.photon_index, type_index)

    for k in range(TYPE_FEATURE_COUNT):
        feature = gather(plan.type_features, k * plan.type_count, type_index)
        put(scratch.type_features, TYPE_FEATURE_COUNT * slot + k, feature)
    add_to_channels(scratch.type_sums, 0, compute_type_terms(particle.pt, get_type_features(scratch, slot)))
    return type_index


@device_function
def _append_particle(
    plan: Plan, scratch: Scratch, slot: int, particle: Particle, squared_pion_mass: FloatVector
) -> None:
    """Store `particle`, and add it to the jet sums and the neighbor sums."""
    put_channels(scratch.particles, 4 * slot, particle)
    add_to_channels(scratch.jet_sums, 0, compute_jet_terms(particle, plan.radius))
    update_neighbor_sums(plan, scratch, slot, squared_pion_mass)


@inline_function
def _load_feature(matrix: Array, feature: int, jet: int) -> FloatVector:
    """Load matrix[feature, jet : jet + WIDTH]."""
    return load(matrix, feature * matrix.shape[1] + jet)


@inline_function
def _store_feature(matrix: Array, feature: int, jet: int, value: FloatVector) -> None:
    """Store `value` in matrix[feature, jet : jet + WIDTH]."""
    store(matrix, feature * matrix.shape[1] + jet, value)


@inline_function
def _load_conditions(plan: Plan, raw_conditions: Array, jet: int) -> Conditions:
    """Load the conditions of WIDTH jets, in the flow's units."""
    squared_pion_mass = splat(0.0)
    if plan.pion_angle:
        squared_pion_mass = compute_squared_pion_mass(
            plan.pion_angle, _load_feature(raw_conditions, CONTEXT_START, jet)
        )
    return Conditions(
        mass=_load_feature(raw_conditions, MASS, jet) / plan.radius,
        multiplicity=_load_feature(raw_conditions, COUNT, jet),
        pt_fraction=_load_feature(raw_conditions, CONSTITUENT_PT_FRACTION, jet),
        centroid_x=_load_feature(raw_conditions, CENTROID, jet) / plan.radius,
        centroid_y=splat(0.0),
        min_pt=_load_feature(raw_conditions, MIN_PT, jet),
        eta=_load_feature(raw_conditions, JET_ETA, jet),
        squared_pion_mass=squared_pion_mass,
    )


@kernel
def run(plan: Plan, raw_conditions: Array, noise: Array, outputs: Array, scratch: Scratch) -> None:
    """Generate jets.

    Args:
        plan: The model.
        raw_conditions: The result of `make_flow_conditions`, of shape (n_conditions, n_jets). n_jets is a multiple of
            WIDTH.
        noise: Uniform random numbers, in the layout of `SequentialFlow.sample`.
        outputs: Zeros of shape (n_slots × n_columns, n_jets), which receive the particles.
        scratch: Working memory.
    """
    column_count = len(outputs) // plan.slot_count
    zero = splat(0.0)
    for jet in range(0, outputs.shape[1], WIDTH):
        conditions = _load_conditions(plan, raw_conditions, jet)
        squared_pion_mass = conditions.squared_pion_mass
        for k in range(plan.context_count):
            context_input = _load_feature(raw_conditions, CONTEXT_START + k, jet)
            put(scratch.inputs, JET_INPUT_COUNT + AXIS_INPUT_COUNT + k, context_input)
        _clear_channels(scratch.jet_sums, 0, JET_SUM_COUNT)
        _clear_channels(scratch.type_sums, 0, TYPE_SUM_COUNT)
        _clear_channels(scratch.type_features, 0, TYPE_FEATURE_COUNT)  # step 0 reads slot 0 as its previous particle
        previous = Particle(zero, zero, zero, zero)

        for slot in range(min(int(reduce_max(conditions.multiplicity)), plan.slot_count)):
            parent_count = min(slot, plan.max_parents)
            remainder = _write_jet_inputs(plan, scratch, conditions, slot, previous)
            offset, pt = _sample_pt(plan, scratch, conditions.min_pt, remainder, _load_feature(noise, 4 * slot, jet))
            offset = _evaluate_trunk(plan, offset, scratch, parent_count, remainder, pt, previous)
            position_noise = (
                _load_feature(noise, 4 * slot + 1, jet),
                _load_feature(noise, 4 * slot + 2, jet),
                _load_feature(noise, 4 * slot + 3, jet),
            )
            offset, particle, component_width = _sample_position(
                plan, offset, scratch, parent_count, remainder, pt, squared_pion_mass, position_noise
            )

            is_particle = conditions.multiplicity > slot
            first_output = column_count * slot
            _store_feature(outputs, first_output, jet, where(is_particle, particle.x * plan.radius, 0.0))
            _store_feature(outputs, first_output + 1, jet, where(is_particle, particle.y * plan.radius, 0.0))
            _store_feature(outputs, first_output + 2, jet, where(is_particle, pt, 0.0))
            if plan.type_count:
                type_noise = _load_feature(noise, 4 * plan.slot_count + slot, jet)
                type_index = _sample_type(
                    plan, offset, scratch, slot, conditions, particle, component_width, type_noise
                )
                _store_feature(outputs, first_output + 3, jet, where(is_particle, type_index, 0.0))
            _append_particle(plan, scratch, slot, particle, squared_pion_mass)
            previous = particle
