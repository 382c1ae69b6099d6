"""Connect jet models to the engine registry, `engines/registry.py`."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from flowmorph.engines import registry
from flowmorph.engines.registry import CheckRows, Engine, EngineBuilder
from flowmorph.jets.model.model import JetModel

if TYPE_CHECKING:
    from flowmorph.compiler.simd.program import Program

# Rounding can select another mixture component for a particle, which changes all later particles of that jet.
MAX_CHECK_MISMATCHES = 8


# The imports in the next two functions are deferred, so that an engine loads only numba or only torch.
def _build_program(model: JetModel) -> Program:
    from flowmorph.jets.flows.program import build_program

    return build_program(model)


def _build_reference_engine(model: JetModel, device: str) -> Engine:
    from flowmorph.jets.flows.reference import TorchJetEngine

    return TorchJetEngine(model, device)


def _get_check_rows(model: JetModel) -> CheckRows | None:
    """Return the model's check jets. Only a model that was built in memory can lack them."""
    if "check_noise" not in model.arrays:
        return None
    particles = model.arrays["check_outputs"]
    outputs = particles.reshape(len(particles), -1).T
    output_scale = np.array(0.1 * model.header.radius)  # the same for eta, phi and pT
    return CheckRows(
        model.arrays["check_conditions"], model.arrays["check_noise"], outputs, output_scale, MAX_CHECK_MISMATCHES
    )


get_engine = partial(registry.get_engine, EngineBuilder(_build_program, _build_reference_engine, _get_check_rows))
