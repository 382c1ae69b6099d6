"""Build the engines of a correction through `engines/registry.py`, and provide the check rows that test them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from flowmorph.aliases import Array
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.header import Header
from flowmorph.correction.model.support import find_unchanged_values
from flowmorph.engines import registry
from flowmorph.engines.registry import CheckRows, Engine, EngineBuilder
from flowmorph.errors import DeviceError
from flowmorph.modelfile.constants import MAX_ABS_VALUE
from flowmorph.runtime import randomness
from flowmorph.runtime.host import HOST, Device

if TYPE_CHECKING:
    from flowmorph.compiler.simd.program import Program

MAX_CHECK_MISMATCHES = 3  # rounding can put a row at the end of a point mass's step on either side of it
_FIRST_CHECK_EVENT = 2**60


def get_engine(model: Correction, device: Device = HOST) -> Engine:
    """Return the cached engine of a model, and build and test it on first use.

    Args:
        model: A nominal model, a variation or a replica.
        device: The device, and the kind of engine on it.

    Returns:
        A callable that maps inputs of shape (n_features + n_conditions, n_rows) and their seeds to the corrected
        features and the status bits, of shape (n_features + 1, n_rows).

    Raises:
        DeviceError: If the engine is unavailable, or does not reproduce the model's check rows.
    """
    return registry.get_engine(EngineBuilder(_build_program, _build_reference_engine, get_check_rows), model, device)


def _build_program(model: Correction) -> Program:
    from flowmorph.correction.flow.program import build_program  # imports numba

    return build_program(model)


def _build_reference_engine(model: Correction, device: str) -> Engine:
    from flowmorph.correction.flow.reference import ReferenceEngine  # imports torch

    return ReferenceEngine(model, device)


def _pack_check_seeds(inputs: Array) -> Array:
    """Return the seeds of the check rows: consecutive event numbers as the label, and all `inputs` as the values."""
    seeds: Array = randomness.pack_seeds([np.arange(inputs.shape[1]) + _FIRST_CHECK_EVENT], list(inputs))
    return seeds


def compute_check_noise(header: Header, inputs: Array) -> Array:
    """Compute the random numbers of a model's check rows.

    Args:
        header: The model's header.
        inputs: The check rows' inputs, of shape (n_features + n_conditions, n_rows).

    Returns:
        Uniform float32 values of shape (n_coordinates, n_rows).
    """
    keys = randomness.hash_packed_seeds(_pack_check_seeds(inputs), 1)
    noise: Array = randomness.draw_uniforms(keys, header.stream_salts)
    return noise


def get_check_rows(model: Correction) -> CheckRows | None:
    """Return the stored inputs and outputs that an engine must reproduce before it is used.

    Args:
        model: The correction.

    Returns:
        The check rows, or None for a variation or a replica. Those run beside their nominal model, which is tested.

    Raises:
        DeviceError: If this installation's random numbers differ from the stored ones.
    """
    if "check_noise" not in model.arrays:
        return None
    inputs = model.arrays["check_inputs"]
    noise = model.arrays["check_noise"]
    outputs = model.arrays["check_outputs"]
    # Files of earlier releases have corrected values outside the support. In such a row, expect the input for those
    # values, and accept any finite result for the other features.
    is_unchanged, _ = find_unchanged_values(model.header, model.support, inputs)
    outputs = np.where(is_unchanged, inputs[: len(outputs)], outputs)
    is_unconstrained = is_unchanged.any(axis=0) & ~is_unchanged
    sigma = np.where(is_unconstrained, MAX_ABS_VALUE, [[feature.sigma] for feature in model.header.features])
    if not model.header.check_noise_is_hashed:
        return CheckRows(inputs, noise, outputs, sigma, MAX_CHECK_MISMATCHES)
    if not np.array_equal(noise, compute_check_noise(model.header, inputs)):
        raise DeviceError(
            f"this installation does not reproduce the random numbers of the check rows of model {model.digest[:12]}."
        )
    return CheckRows(inputs, _pack_check_seeds(inputs), outputs, sigma, MAX_CHECK_MISMATCHES, {"labels": 1})
