"""The five flows of Käch et al., built from the spline coupling layers of normflows.

A jet is one vector x of 3 n_slots standardized features. Each coupling layer transforms half of them with
rational-quadratic splines, whose parameters a residual network computes from the other half and the conditions c.
With f the composition of all layers,

    log p(x | c) = log N(f(x, c); 0, 1) + log |det df/dx|
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import torch
from normflows.nets.resnet import ResidualNet
from torch import Tensor, nn

from flowmorph._compat.normflows import CustomSplineCoupling
from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import PT, compute_squared_mass_and_pt
from flowmorph.jets.model.header import COUNT, MASS, JetHeader
from flowmorph.modelfile.constants import TAIL_BOUND, UNIT_SLOPE
from flowmorph.nn.splines import evaluate_spline

PADDING_NOISE = 1e-7  # the standard deviation of the features of an empty slot
CONSTRAINT_WEIGHT = 59.0  # the authors' lambda for top jets
CONSTRAINT_BATCH_DIVISOR = 4  # the mass constraint generates one jet for this many training jets
CONSTRAINT_FEATURE_LIMIT = 5.0  # the constraint clips the features, so that an outlier cannot overflow the mass


class Coupling(CustomSplineCoupling):
    """A coupling layer with normflows' weights and `evaluate_spline`. `forward` maps towards the latent space.

    It is initialized to the identity.

    Args:
        header: The model's header.
        mask: Which features the layer transforms, of shape (3 n_slots,).
    """

    def __init__(self, header: JetHeader, mask: Array) -> None:
        create_network = partial(
            ResidualNet,
            hidden_features=header.hidden,
            context_features=header.conditions or None,
            num_blocks=header.blocks,
        )
        super().__init__(torch.tensor(mask), create_network, header.bins, tails="linear", tail_bound=header.tail_bound)
        # normflows divides the logits of the widths and heights by sqrt(hidden), and has a slope of 1 at UNIT_SLOPE.
        is_slope = (torch.arange(3 * header.bins - 1) >= 2 * header.bins)[:, None, None]
        self.register_buffer("gain", torch.where(is_slope, 1.0, header.hidden**-0.5), persistent=False)
        self.register_buffer("offset", torch.where(is_slope, UNIT_SLOPE, 0.0), persistent=False)
        output_layer = self.transform_net.final_layer
        nn.init.zeros_(output_layer.weight)
        output_layer.bias.data = self.offset.flatten().repeat(self.num_transform_features)

    def apply_splines(self, inputs: Tensor, parameters: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
        """Convert normflows' `parameters` to the layout, logits and range of `evaluate_spline`, and evaluate it."""
        parameters = parameters.flatten(0, 1).T.contiguous().view(-1, *inputs.shape)
        scale = TAIL_BOUND / self.tail_bound
        outputs, log_slope = evaluate_spline(
            inputs * scale, torch.addcmul(-self.offset, parameters, self.gain), inverse=inverse
        )
        return outputs / scale, log_slope


class CouplingFlow(nn.Module):
    """A stack of coupling layers. `particles` have the shape (n_jets, n_slots, 3), and `conditions` (3, n_jets).

    Args:
        header: The model's header.
        tables: Contains the arrays of `header.table_shapes`.
    """

    slot_moments: Tensor  # (2, 3 n_slots): the mean and standard deviation of each feature
    condition_moments: Tensor  # (2, 2): those of the mass and the multiplicity

    def __init__(self, header: JetHeader, tables: Mapping[str, Array]) -> None:
        super().__init__()
        self.header = header
        self.layers = nn.ModuleList(Coupling(header, mask) for mask in tables["masks"])
        self.register_buffer("slot_moments", torch.tensor(tables["slot_moments"]))
        self.register_buffer("condition_moments", torch.tensor(tables["condition_moments"]))

    def sample_loss_noise(self, jet_count: int, generator: torch.Generator) -> list[Tensor]:
        """Sample the last arguments of `compute_loss` for a batch of `jet_count` jets, on the `generator`'s device."""
        shapes: list[tuple[int, ...]] = [(jet_count, self.header.particles, 3)]
        if self.header.variant.startswith("ccnf"):
            shapes.append((math.ceil(jet_count / CONSTRAINT_BATCH_DIVISOR), 3 * self.header.particles))
        return [torch.randn(shape, generator=generator, device=generator.device) for shape in shapes]

    def compute_loss(
        self, particles: Tensor, conditions: Tensor, padding_noise: Tensor, latent: Tensor | None = None
    ) -> Tensor:
        """Compute the training loss.

        Args:
            particles: The training jets.
            conditions: Their conditions.
            padding_noise: Standard normal noise of the shape of `particles`, which fills the empty slots.
            latent: For the constrained variants, standard normal vectors (n, 3 n_slots) for the first n jets.

        Returns:
            The scalar -mean(log p) / (3 n_slots) + CONSTRAINT_WEIGHT × `compute_mass_error`.
        """
        padded = torch.where(particles[..., PT:] > 0, particles, PADDING_NOISE * padding_noise)
        loss = -self.log_prob(padded, conditions).mean() / particles[0].numel()
        if latent is not None:
            loss = loss + CONSTRAINT_WEIGHT * self.compute_mass_error(conditions[:, : len(latent)], latent)
        return loss

    def compute_mass_error(self, conditions: Tensor, latent: Tensor) -> Tensor:
        """Return the mean squared difference between the mass generated from `latent` and that in `conditions`."""
        particles = self._decode_latent(conditions, latent).clamp(-CONSTRAINT_FEATURE_LIMIT, CONSTRAINT_FEATURE_LIMIT)
        eta, phi, pt = particles.unbind(dim=2)
        squared_mass, _ = compute_squared_mass_and_pt(eta, phi, pt)
        return (torch.sqrt(squared_mass + 1e-12) - conditions[MASS]).square().mean()

    def log_prob(self, particles: Tensor, conditions: Tensor) -> Tensor:
        """Return log p(particles | conditions), of shape (n_jets,). The density includes the empty slots."""
        mean, std = self.slot_moments
        x = (particles.flatten(1) - mean) / std
        context = self._standardize_conditions(conditions)
        total = -torch.log(std * math.sqrt(2 * math.pi)).sum()
        for layer in self.layers:
            x, log_determinant = layer(x, context)
            total = total + log_determinant
        log_prob: Tensor = total - x.square().sum(dim=1) / 2
        return log_prob

    def sample(self, conditions: Tensor, noise: Tensor) -> Tensor:
        """Generate particles from uniform `noise` of shape (3 n_slots, n_jets)."""
        return self._decode_latent(conditions, torch.special.ndtri(noise).T)

    def _decode_latent(self, conditions: Tensor, latent: Tensor) -> Tensor:
        """Invert the flow at `latent` (n_jets, 3 n_slots), and zero the slots that are too soft or in excess."""
        context = self._standardize_conditions(conditions)
        x = latent
        for layer in reversed(self.layers):
            x, _ = layer.inverse(x, context)  # type: ignore[operator]
        mean, std = self.slot_moments
        particles: Tensor = (x * std + mean).unflatten(1, (-1, 3))
        if self.header.conditions > COUNT:
            is_requested = torch.arange(self.header.particles, device=x.device) < conditions[COUNT, :, None]
            is_particle = is_requested & (particles[..., PT] > 0)
        else:
            is_particle = particles[..., PT] >= self.header.softest
        return particles * is_particle[..., None]

    def _standardize_conditions(self, conditions: Tensor) -> Tensor | None:
        """Return the networks' context, of shape (n_jets, header.conditions), or None for the unconditional flow."""
        if not self.header.conditions:
            return None
        mean, std = self.condition_moments
        standardized: Tensor = (conditions[:2].T - mean) / std
        return standardized[:, : self.header.conditions]
