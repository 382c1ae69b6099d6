"""Evaluate the log density of jets under a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError, MissingColumnError
from flowmorph.jets.data.kinematics import PT
from flowmorph.jets.data.sample import Jets, raise_if_any_jet
from flowmorph.jets.data.values import compute_jet_values
from flowmorph.jets.flows.conditions import reference
from flowmorph.jets.flows.conditions.layout import make_flow_conditions, make_flow_particles
from flowmorph.jets.flows.reference import TorchJetEngine
from flowmorph.jets.generate.request import parse_conditions
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.model.model import JetModel
from flowmorph.runtime.devices import run_on_device
from flowmorph.runtime.host import Device
from flowmorph.runtime.threads import split_into_blocks

SLOTS_PER_BLOCK = 4096  # on a CPU
GPU_BLOCK_FACTOR = 16
JETS_PER_DENSITY_BLOCK = 1 << 16

# An independent sample of the same jets has a few just beyond the trained ranges.
PT_RANGE_MARGIN = 1.25  # a factor
ETA_RANGE_MARGIN = 0.25  # a difference
MAX_NARROW_PT_RATIO = 3.0  # if the trained pT range spans at most this factor, the jets need no pT


def compute_log_likelihood(model: JetModel, jets: Jets, label: Any, *, joint: bool, device: str) -> Array:
    """Implement `JetGenerator.log_likelihood`, which documents the arguments and the result."""
    header = model.header
    if joint and header.sampler != "density":
        raise ConfigError(
            "joint=True needs the density of the conditions, which this model lacks. "
            "A newly trained sequential flow has one."
        )
    counts = jets.counts
    raise_if_any_jet(
        counts > header.particles, f"has more than the model's {header.particles} particles", values=counts
    )
    raise_if_any_jet(counts == 0, "has no particles")
    jets = jets.leading(header.particles)
    if header.types:
        if jets.pdg_id is None:
            raise MissingColumnError(
                "this model has particle types, so the jets need a pdgId. `JetGenerator.sample` returns such jets."
            )
        is_unknown_type = ~np.isin(jets.pdg_id, (0, *header.types))
        raise_if_any_jet(is_unknown_type, "has a pdgId that no training particle had", values=jets.pdg_id)
    jets = replace(jets, pt=_get_conditioning_pt(header, jets), eta=_get_conditioning_eta(header, jets))
    _, label_columns = parse_conditions(header, len(jets), {"label": label})
    values = compute_jet_values(jets, label_columns["label"])
    particles = make_flow_particles(header, jets)
    conditions = make_flow_conditions(header, values)
    order = np.argsort(values.count, kind="stable")  # so that a block needs little padding

    def evaluate_flow(resolved_device: Device) -> Array:
        engine = TorchJetEngine(model, resolved_device.name, torch.float32)
        block_size = SLOTS_PER_BLOCK // min(header.particles, 64)
        if resolved_device.is_gpu:
            block_size *= GPU_BLOCK_FACTOR
        log_density = np.empty(len(jets), np.float32)
        for block in split_into_blocks(len(jets), block_size):
            rows = order[block]
            slot_count = int(values.count[rows[-1]]) if header.is_sequential else None
            block_particles = torch.tensor(particles[rows, :slot_count], device=resolved_device.name)
            block_conditions = torch.tensor(conditions[:, rows], device=resolved_device.name)
            log_density[rows] = engine.log_prob(block_particles, block_conditions).cpu().numpy()
        return log_density

    log_likelihood = run_on_device(device, evaluate_flow, engine="torch")
    if joint:
        for block in split_into_blocks(len(jets), JETS_PER_DENSITY_BLOCK):
            log_likelihood[block] += reference.compute_log_density(model, values.take(block))
    return log_likelihood


def _get_conditioning_pt(header: JetHeader, jets: Jets) -> Array | None:
    """Return the validated jet pT, a substitute if the jets have none, or None if the flow does not use it."""
    if not (header.context and header.pt_range):
        return None
    low, high = header.pt_range
    if jets.pt is not None:
        is_outside = (jets.pt < low / PT_RANGE_MARGIN) | (jets.pt > high * PT_RANGE_MARGIN)
        raise_if_any_jet(is_outside, f"has a pT outside the trained range, {low:g} to {high:g}", values=jets.pt)
        return jets.pt
    if high > MAX_NARROW_PT_RATIO * low:
        raise MissingColumnError(
            f"this model is conditioned on the jet pT, from {low:g} to {high:g}, so the jets need a pT. "
            "Use `JetGenerator.sample`, or `Jets.from_padded(pt=)`."
        )
    # The typical pT, raised where necessary to keep the softest particle above the training threshold.
    min_pt_rel = np.where(jets.particles[..., PT] > 0, jets.particles[..., PT], 1).min(axis=1)
    pt: Array = np.clip(1.01 * header.threshold / min_pt_rel, header.pt_unit, high * PT_RANGE_MARGIN)
    return pt


def _get_conditioning_eta(header: JetHeader, jets: Jets) -> Array | None:
    """Return the validated jet eta, or None if the jets have none or the flow does not use it."""
    if not (header.context and header.eta_range) or jets.eta is None:
        return None
    low, high = header.eta_range
    is_outside = (jets.eta < low - ETA_RANGE_MARGIN) | (jets.eta > high + ETA_RANGE_MARGIN)
    raise_if_any_jet(is_outside, f"has an eta outside the trained range, {low:g} to {high:g}", values=jets.eta)
    return jets.eta
