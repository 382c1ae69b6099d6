"""Warm-start a flow from another model's weights."""

from __future__ import annotations

import numpy as np
import torch

from flowmorph.errors import ConfigError
from flowmorph.jets.flows.reference import JetFlow
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.jets.train.preprocessing import COUPLING_SIZES


def check_warm_start(header: JetHeader, source_header: JetHeader) -> None:
    """Check that two flows have the same architecture. Only a sequential flow can change its number of particles.

    Args:
        header: The header of the flow to train.
        source_header: The header of the model to start from.

    Raises:
        ConfigError: If the variant or a size differs.
    """
    names = ["variant", *COUPLING_SIZES]
    if not header.is_sequential:
        names.append("particles")
    for name in names:
        value, source_value = getattr(header, name), getattr(source_header, name)
        if value != source_value:
            raise ConfigError(
                f"the model to start from has {name} = {source_value}, but the new model has {name} = {value}."
            )


@torch.no_grad()
def copy_weights(source: JetModel, flow: JetFlow) -> None:
    """Copy a model's weights into a flow, matching inputs by name and particle types by PDG ID.

    Args:
        source: The model to start from.
        flow: The flow to train. An input or a type that `source` lacks gets zero weights.
    """
    source_header, header = source.header, flow.header
    for name, weight in flow.layers.named_parameters():
        if name not in source.arrays:
            continue
        layer, _, parameter_kind = name.rpartition(".")
        values = source.arrays[name]
        if parameter_kind == "weight" and layer in header.inputs:
            columns = dict(zip(source_header.inputs[layer], values.T, strict=True))
            zeros = np.zeros(len(values))
            values = np.transpose([columns.get(input_name, zeros) for input_name in header.inputs[layer]])
        if layer == "type2":
            rows = dict(zip(source_header.types, values, strict=True))
            values = np.array([rows.get(pdg_id, np.zeros_like(values[0])) for pdg_id in header.types])
        weight.copy_(torch.tensor(values))
