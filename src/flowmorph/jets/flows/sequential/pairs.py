"""The sequential flow's computation on each pair of a step and a parent, in torch. `fused_pairs.py` compiles it.

Step i generates particle i, and its parents are the earlier particles. Tensors have the shape (n_steps, n_jets) or
(n_pairs, n_jets). The coordinates (along, across) are warped, and in their step's remainder frame.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from flowmorph.jets.flows.network_inputs import NEIGHBOR_SUM_COUNT, NeighborSums, Particle, Remainder, TypeFeatures
from flowmorph.jets.flows.spline_density import torch_formulas
from flowmorph.jets.model.header import COMPONENT_COUNT, JetHeader
from flowmorph.nn.splines import disable_autocast

_Fields = TypeVar("_Fields", Particle, Remainder, TypeFeatures)


class Steps(NamedTuple):
    """A batch of jets, and the state at each of their last n_steps steps."""

    particles: Particle  # each field is (n_slots, n_jets)
    type_features: TypeFeatures | None  # each field is (n_slots, n_jets)
    remainder: Remainder  # each field is (n_steps, n_jets)
    squared_pion_mass: Tensor  # (n_jets,)


class Components(NamedTuple):
    """Mixture components, each field of shape (n_components, n_pairs, n_jets).

    Each is a Student-t with 8 degrees of freedom. At the distance d from its center (along, across), its density is

        t(d) = 4 / (pi width^2) (1 + d^2 / width^2)^-5
    """

    weight: Tensor
    width: Tensor
    along: Tensor
    across: Tensor


class Rings(NamedTuple):
    """Mixture components that are logistic in the log distance from the parent, and uniform in the angle around it.

    Each field has the shape (n_pairs, n_jets).
    """

    weight: Tensor
    mean: Tensor  # of the log distance
    scale: Tensor


class Pairs:
    """The networks and the sums over each step's parents.

    Call `pool_embeddings` first. It and `compute_components` require only the pT of each step's particle, and the
    other methods also its position.

    Args:
        header: The model's header.
        layers: The flow's layers.
        steps: The jets.

    Attributes:
        parent_position: The (along, across) of each pair's parent.
    """

    def __init__(self, header: JetHeader, layers: nn.ModuleDict, steps: Steps) -> None:
        self._header = header
        self._layers = layers
        self._steps = steps
        pt = steps.particles.pt
        self._first_step = len(pt) - len(steps.remainder.pt)
        self._step_index, self._parent_index = _get_pair_indices(self._first_step, len(pt), header.parents, pt.device)
        self._parent = _select_rows(steps.particles, self._parent_index)
        self._parent_features = _select_rows(steps.type_features, self._parent_index) if steps.type_features else None
        self._remainder = _select_rows(steps.remainder, self._step_index)
        self._pt = pt[self._first_step + self._step_index]
        self.parent_position = torch_formulas.compute_frame_position(self._parent, self._remainder)

    def pool_embeddings(self, query: Tensor) -> Tensor:
        """Embed each pair, and pool the embeddings.

        Args:
            query: Added to the pre-activations of each step's pairs. Shape (n_steps, n_jets, n_units).

        Returns:
            The sum over each step's parents of pT × embedding, of the same shape.
        """
        sums = self._compute_neighbor_sums()
        neighbor_sums = NeighborSums(*sums[:NEIGHBOR_SUM_COUNT])
        previous = _select_rows(get_previous_particles(self._steps.particles, self._first_step), self._step_index)
        inputs = list(
            torch_formulas.compute_pair_inputs(self._remainder, self._pt, previous, self._parent, neighbor_sums)
        )
        if self._parent_features:
            inputs += self._parent_features
        inputs += sums[NEIGHBOR_SUM_COUNT:]  # the pairing sum, if the model has pions
        self._embeddings = self._apply_layer("pair1", stack_features(inputs), query)
        return self._sum_over_parents(self._embeddings * self._parent.pt[..., None].to(self._embeddings.dtype))

    def compute_components(self, query: Tensor) -> tuple[Components, Rings | None]:
        """Compute each pair's mixture components from its embedding.

        Args:
            query: Added to the second layer's pre-activations. Shape (n_steps, n_jets, n_units).

        Returns:
            The Student-t components, and the rings if the model has neutral pions.
        """
        head_layers = [self._layers[name] for name in self._header.pair_heads]
        outputs = apply_output_layers(self._apply_layer("pair2", self._embeddings, query), *head_layers)
        logit, log_width, along_offset, across_offset = outputs[: 4 * COMPONENT_COUNT].unflatten(
            0, (4, COMPONENT_COUNT)
        )
        weight, width = torch_formulas.decode_component(logit, log_width, self._header.min_width)
        along, across = self.parent_position
        components = Components(weight, width, along + width * along_offset, across + width * across_offset)
        if not (self._parent_features and self._header.pion_mass):
            return components, None
        pt_product = self._pt * self._parent.pt
        weight, mean, scale = torch_formulas.decode_ring(
            *outputs[4 * COMPONENT_COUNT :], pt_product, self._steps.squared_pion_mass
        )
        return components, Rings(weight * self._parent_features.is_photon, mean, scale)

    def evaluate_mixture(self, query: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Evaluate the unnormalized mixture at each step's particle.

        Args:
            query: As in `compute_components`.

        Returns:
            Σ weight × density of the Student-t components, the same of the rings, and Σ weight of both. Each has the
            shape (n_steps, n_jets).
        """
        components, rings = self.compute_components(query)
        along, across = torch_formulas.compute_frame_position(self._get_step_particles(), self._remainder)
        squared_width = components.width.square()
        denominator = squared_width + (along - components.along).square() + (across - components.across).square()
        inverse = denominator.reciprocal()
        terms = components.weight * (squared_width * inverse).square().square() * inverse
        density = self._sum_over_parents(terms.sum(dim=0)) * (4 / math.pi)
        weight = components.weight.sum(dim=0)
        if rings is None:
            return density, torch.zeros_like(density), self._sum_over_parents(weight)

        parent_along, parent_across = self.parent_position
        squared_distance = (along - parent_along).square() + (across - parent_across).square() + 1e-12
        tail = torch.sigmoid(-((0.5 * squared_distance.log() - rings.mean) / rings.scale).abs())
        ring_terms = rings.weight * tail * (1 - tail) / (rings.scale * (2 * math.pi * squared_distance))
        return density, self._sum_over_parents(ring_terms), self._sum_over_parents(weight + rings.weight)

    def sum_proximity_terms(self) -> Iterable[Tensor]:
        """Return each step's `ProximitySums`, followed by its pair mass inputs if the model has pions."""
        particle = self._get_step_particles()
        terms: tuple[Tensor, ...] = torch_formulas.compute_proximity_terms(
            particle, self._parent, self._parent_features
        )
        if self._header.pion_mass:
            terms += torch_formulas.compute_pair_mass_terms(
                particle, self._parent, self._parent_features, self._steps.squared_pion_mass
            )
        return [self._sum_over_parents(term) for term in terms]

    def _get_step_particles(self) -> Particle:
        """Return, for each pair, the particle that its step generates."""
        return _select_rows(self._steps.particles, self._first_step + self._step_index)

    def _sum_over_parents(self, terms: Tensor) -> Tensor:
        sums = terms.new_zeros(len(self._steps.remainder.pt), *terms.shape[1:])
        return sums.index_add(0, self._step_index, terms)

    def _compute_neighbor_sums(self) -> list[Tensor]:
        """Return each pair's `NeighborSums` over the particles before its step, followed by any pairing sum."""
        particles, type_features, _, squared_pion_mass = self._steps
        parents = Particle(*(field[: self._header.parents] for field in particles))
        neighbors = Particle(*(field[:, None] for field in particles))
        terms: tuple[Tensor, ...] = torch_formulas.compute_neighbor_terms(parents, neighbors)
        if type_features and self._header.pion_mass:
            both_photons = type_features.is_photon[: self._header.parents] * type_features.is_photon[:, None]
            terms += (torch_formulas.compute_pairing_term(parents, neighbors, both_photons, squared_pion_mass),)
        causal_mask = build_causal_mask(particles.pt, self._first_step)
        pair_index = self._step_index * len(parents.pt) + self._parent_index
        with disable_autocast():
            sums = [(causal_mask @ term.flatten(1)).view(-1, term.shape[2]) for term in terms]
        return [term_sums.index_select(0, pair_index) for term_sums in sums]

    def _apply_layer(self, name: str, inputs: Tensor, query: Tensor) -> Tensor:
        pre_activations: Tensor = self._layers[name](inputs) + query.index_select(0, self._step_index)
        return pre_activations.relu_()


def concatenate_layers(layers: Iterable[nn.Module]) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of one linear layer that has the outputs of all `layers`."""
    weights, biases = zip(*(layer.parameters() for layer in layers), strict=True)
    return torch.cat(weights), torch.cat(biases)


def apply_output_layers(inputs: Tensor, *layers: nn.Module) -> Tensor:
    """Apply output `layers` to `inputs` (n, n_jets, n_inputs), and return (n_outputs, n, n_jets) in full precision."""
    weight, bias = concatenate_layers(layers)
    outputs: Tensor = (weight @ inputs.flatten(0, 1).T).to(bias.dtype) + bias[:, None]
    return outputs.view(len(bias), *inputs.shape[:2])


def stack_features(features: Iterable[Tensor]) -> Tensor:
    """Broadcast and stack `features` as a network's inputs (n, n_jets, n_features), in the autocast's dtype."""
    columns = torch.broadcast_tensors(*features)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else columns[0].dtype
    matrix = torch.stack([column.to(dtype) for column in columns]).flatten(1).T.contiguous()
    return matrix.view(*columns[0].shape, len(columns))


def build_causal_mask(pt: Tensor, first_step: int) -> Tensor:
    """Return the causal mask (n_steps, n_slots) of the steps from `first_step` on: 1 at the earlier slots of `pt`."""
    return pt.new_ones(len(pt) - first_step, len(pt)).tril(first_step - 1)


def get_previous_particles(fields: _Fields, first_step: int) -> _Fields:
    """Return the `fields` of the preceding particle for each step from `first_step` on. Step 0 gets zeros."""
    return type(fields)(*(nn.functional.pad(field, (0, 0, 1, -1))[first_step:] for field in fields))


@cache
def _get_pair_indices(
    first_step: int, slot_count: int, max_parents: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return each pair's step, counted from `first_step`, and its parent's slot."""
    indices = torch.tril_indices(slot_count - first_step, min(slot_count, max_parents), first_step - 1).to(device)
    return indices[0], indices[1]


def _select_rows(fields: _Fields, index: Tensor) -> _Fields:
    """Index the first axis of each field. A field of shape (n_jets,) is the same for all steps, and is unchanged."""
    return type(fields)(*(field.index_select(0, index) if field.ndim == 2 else field for field in fields))
