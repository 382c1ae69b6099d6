"""Convert a jet model to the arguments of its sampling kernel."""

from __future__ import annotations

import numpy as np

from flowmorph.aliases import Array
from flowmorph.compiler.simd.layers import BLOCK
from flowmorph.compiler.simd.program import Program, pack_dense_weights
from flowmorph.jets.data.particle_types import PHOTON, get_particle_type_features
from flowmorph.jets.flows.coupling import kernel as coupling_kernel
from flowmorph.jets.flows.network_inputs import JET_SUM_COUNT, NEIGHBOR_SUM_COUNT, TYPE_SUM_COUNT
from flowmorph.jets.flows.sequential import kernel as sequential_kernel
from flowmorph.jets.model.header import COMPONENT_COUNT, RADIUS_INPUT_COUNT, TYPE_FEATURE_COUNT, JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.modelfile.constants import UNIT_SLOPE


def build_program(model: JetModel) -> Program:
    """Prepare a model for a compiled engine.

    Args:
        model: The jet model.

    Returns:
        The kernel's module name, its `Plan` with the packed weights, the channel count of each `Scratch` buffer, and
        the number of outputs per jet.
    """
    if model.header.is_sequential:
        return _build_sequential_program(model)
    return _build_coupling_program(model)


def _build_sequential_program(model: JetModel) -> Program:
    header, arrays = model.header, model.arrays
    layers = {name: pack_dense_weights(arrays[f"{name}.weight"], arrays[f"{name}.bias"]) for name in header.layers}
    plan = sequential_kernel.Plan(
        hidden_size=header.hidden,
        block_count=header.blocks,
        bin_count=header.bins,
        slot_count=header.particles,
        max_parents=header.parents,
        type_count=len(header.types),
        photon_index=header.types.index(PHOTON) if header.pion_mass else 0,
        context_count=len(header.context),
        jet_input_count=len(header.inputs["pt1"]),
        radius=header.radius,
        min_width=header.min_width,
        pion_angle=header.pion_angle,
        embedding_weight_count=len(layers["pair1"]),
        mixture_weight_count=sum(len(layers[name]) for name in ("pair2", *header.pair_heads)),
        weights=np.concatenate(list(layers.values())),
        warp=arrays["warp"].copy(),
        # The extra element is for models without types: a CUDA kernel cannot take an empty array.
        type_features=np.append(get_particle_type_features(header.types), np.float32(0)),
    )
    return Program(
        sequential_kernel.__name__, plan, _get_sequential_scratch_sizes(header), header.columns * header.particles
    )


def _get_sequential_scratch_sizes(header: JetHeader) -> list[int]:
    """Return the channel count of each field of `sequential_kernel.Scratch`."""
    pair_size = header.hidden // 4
    parent_count = min(header.particles, header.parents)
    components_per_parent = COMPONENT_COUNT + 1 if header.pion_mass else COMPONENT_COUNT
    max_layer_size = max(header.hidden, 3 * header.bins + 2, len(header.inputs["pair1"]), len(header.types))
    channel_counts = {
        "particles": 4 * header.particles,
        "jet_sums": JET_SUM_COUNT,
        "type_features": TYPE_FEATURE_COUNT * header.particles,
        "type_sums": TYPE_SUM_COUNT,
        "neighbor_sums": parent_count * NEIGHBOR_SUM_COUNT,
        "pairing_sums": parent_count,
        "embeddings": parent_count * (pair_size + BLOCK),
        "components": parent_count * components_per_parent * 4,
        "inputs": max(len(header.inputs["trunk"]), len(header.inputs["type1"])),
        "hidden": header.hidden + RADIUS_INPUT_COUNT,
        "query": pair_size,
        "buffer_a": max_layer_size,
        "buffer_b": max_layer_size,
    }
    return [channel_counts[name] for name in sequential_kernel.Scratch._fields]


def _build_coupling_program(model: JetModel) -> Program:
    header, arrays = model.header, model.arrays
    layers = []
    for coupling in reversed(range(header.couplings)):  # sampling inverts the flow
        for name in header.layers:
            if name.startswith(f"{coupling}."):
                layers.append(_pack_coupling_layer(model, name))
    plan = coupling_kernel.Plan(
        hidden_size=header.hidden,
        block_count=header.blocks,
        bin_count=header.bins,
        condition_count=header.conditions,
        tail_bound=header.tail_bound,
        min_pt=header.softest,
        weights=np.concatenate(layers, dtype=np.float32),
        feature_order=np.argsort(arrays["masks"][::-1], axis=1, kind="stable"),
        slot_moments=arrays["slot_moments"].copy(),
        condition_moments=arrays["condition_moments"].copy(),
    )
    feature_count = 3 * header.particles
    channel_count = max(feature_count, *(max(shape) for shape in header.layers.values()))
    return Program(
        coupling_kernel.__name__, plan, [channel_count] * len(coupling_kernel.Scratch._fields), feature_count
    )


def _pack_coupling_layer(model: JetModel, name: str) -> Array:
    """Pack a layer. An output layer also absorbs the conversion of the logits in `Coupling.apply_splines`."""
    header = model.header
    weight, bias = model.arrays[f"{name}.weight"], model.arrays[f"{name}.bias"]
    if name.endswith("final_layer"):
        is_slope = np.arange(len(bias)) % (3 * header.bins - 1) >= 2 * header.bins
        gain = np.where(is_slope, 1, header.hidden**-0.5)
        weight = weight * gain[:, None]
        bias = bias * gain - np.where(is_slope, UNIT_SLOPE, 0)
    return pack_dense_weights(weight, bias)
