"""Build a jet model's torch flow, and run it as the float64 reference for the compiled engines."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from flowmorph.aliases import Array
from flowmorph.jets.flows.coupling.flow import CouplingFlow
from flowmorph.jets.flows.sequential.flow import SequentialFlow
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.model.model import JetModel

JetFlow = CouplingFlow | SequentialFlow


def create_flow(header: JetHeader, tables: Mapping[str, Array]) -> JetFlow:
    """Create an untrained flow, with initial weights from torch's global random generator.

    Args:
        header: The model's header.
        tables: Contains the arrays of `header.table_shapes`.

    Returns:
        The flow, in float32 on the CPU.
    """
    if header.is_sequential:
        return SequentialFlow(header, tables)
    return CouplingFlow(header, tables)


def load_flow(model: JetModel) -> JetFlow:
    """Create the flow of a trained model, without advancing torch's global random generator.

    Args:
        model: The jet model.

    Returns:
        The flow, in float32 on the CPU and with gradients disabled.
    """
    with torch.random.fork_rng(devices=[]):
        flow = create_flow(model.header, model.arrays).requires_grad_(False)
    for name, weight in flow.layers.named_parameters():
        weight.copy_(torch.tensor(model.arrays[name]))
    return flow


class TorchJetEngine:
    """Runs a jet model in torch. In float64 it is the reference that every other engine must reproduce.

    Args:
        model: The jet model.
        device: The name of a torch device.
        dtype: The precision of the computation.

    Attributes:
        bytes_per_row: An estimate of the working memory per jet.
    """

    def __init__(self, model: JetModel, device: str = "cpu", dtype: torch.dtype = torch.float64) -> None:
        header = model.header
        self._flow = load_flow(model).to(device, dtype)
        self._dtype = dtype
        values_per_particle = 20 * min(header.particles, header.parents) + 6 * header.hidden
        self.bytes_per_row = dtype.itemsize * header.particles * values_per_particle

    def __call__(self, conditions: Tensor, noise: Tensor) -> Tensor:
        """Generate jets.

        Args:
            conditions: The result of `make_flow_conditions`, of shape (n_conditions, n_jets).
            noise: Uniform random numbers, of shape (header.noise_count, n_jets).

        Returns:
            The particles as float32, of shape (n_slots × n_columns, n_jets).
        """
        return self._flow.sample(conditions.to(self._dtype), noise.to(self._dtype)).flatten(1).T.float()

    def log_prob(self, particles: Tensor, conditions: Tensor) -> Tensor:
        """Evaluate the flow's density.

        Args:
            particles: The result of `make_flow_particles`, of shape (n_jets, n_slots, n_columns).
            conditions: The result of `make_flow_conditions`, of shape (n_conditions, n_jets).

        Returns:
            log p(particles | conditions), of shape (n_jets,).
        """
        return self._flow.log_prob(particles.to(self._dtype), conditions.to(self._dtype))
