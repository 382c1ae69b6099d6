"""The sequential jet flow in torch, for training and as the reference for `kernel.py`.

The model is autoregressive over the particles in order of descending pT. With the conditions c,

    p(jet | c) = Π_i p(pT_i | earlier, c) p(position_i | pT_i, earlier, c) p(type_i | pT_i, position_i, earlier, c)

- The pT has a spline flow on logit((pT_i - threshold) / (pT_(i-1) - threshold)).
- The position has a mixture density. Each of the leading earlier particles, the "parents", carries Student-t
  components. One "free" component is centered on the axis, with spline flows on the log radius and on the angle. The
  mixture is defined on warped positions: large radii are stretched, so that little probability lies outside the jet.
- The type has a softmax. It is sampled last because a mixture cannot represent excluded regions, whereas a softmax
  easily learns that two photons are never adjacent, or that no track lies outside the tracker's acceptance.

Most photons come in pairs from neutral pions, whose mass fixes their distance. A parent that is a photon therefore
also carries a ring-shaped component at that distance, and a particle from a ring is a photon.

Step i generates particle i. Internal tensors have the shape (n_steps, n_jets) unless noted. The computation on each
pair of a step and a parent is in `pairs.py`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flowmorph.aliases import Array
from flowmorph.jets.data.particle_types import PHOTON, get_particle_type_features
from flowmorph.jets.flows import spline_density
from flowmorph.jets.flows.network_inputs import (
    CENTROID_NOISE,
    LEADING_PT_LIMIT,
    LOGIT_LIMIT,
    MASS_NOISE,
    PROXIMITY_SUM_COUNT,
    PT_FRACTION_NOISE,
    Conditions,
    JetSums,
    Particle,
    ProximitySums,
    Remainder,
    TypeFeatures,
    TypeSums,
)
from flowmorph.jets.flows.sequential.fused_pairs import FusedPairs
from flowmorph.jets.flows.sequential.pairs import (
    Pairs,
    Steps,
    apply_output_layers,
    build_causal_mask,
    get_previous_particles,
    stack_features,
)
from flowmorph.jets.flows.spline_density import torch_formulas
from flowmorph.jets.model.header import COMPONENT_COUNT, CONTEXT_START, JetHeader
from flowmorph.modelfile.constants import TAIL_BOUND
from flowmorph.nn.splines import disable_autocast, evaluate_spline

MAX_PT_RATIO = 1 - 1e-4  # of consecutive particles. Rounded pTs have ties, at which the logit would be infinite.
CONDITION_NOISE_COUNT = 4  # for the mass, the constituent pT fraction, and the centroid's x and y


class _Trunk(NamedTuple):
    """The outputs of the main network, which follows the choice of the pT.

    With the parents' components k, the density of a warped position with the radius r and the angle a is

        (free_weight p(log r) p(a | r) / r^2 + Σ_k weight_k p_k(position)) / (free_weight + Σ_k weight_k)
    """

    inputs: Tensor  # (n_steps, n_jets, n_inputs): those of the jet and of the new particle's pT
    hidden: Tensor  # (n_steps, n_jets, n_units): the input for the angle and for the parents' components
    free_weight: Tensor
    radius_parameters: Tensor  # (3 n_bins + 1, n_steps, n_jets): the `spline_density` of the free component's log r


class _Candidates(NamedTuple):
    """Each mixture component's weight, its sampled distance from its center, and that center."""

    weight: Tensor
    distance: Tensor
    along: Tensor
    across: Tensor


class SequentialFlow(nn.Module):
    """The autoregressive flow.

    `particles` have the shape (n_jets, n_slots, n_columns) of `make_flow_particles`, and `conditions` the shape
    (n_conditions, n_jets) of `make_flow_conditions`.

    Args:
        header: The model's header.
        tables: Contains the arrays of `header.table_shapes`.
    """

    warp: Tensor  # (2, n_knots): the radii and the warped radii of a piecewise-linear map
    type_features: Tensor  # (n_features, n_types)

    def __init__(self, header: JetHeader, tables: Mapping[str, Array]) -> None:
        super().__init__()
        self.header = header
        self.layers = nn.ModuleDict()
        for name, (output_count, input_count) in header.layers.items():
            self.layers[name] = nn.Linear(input_count, output_count)
        self.register_buffer("warp", torch.tensor(tables["warp"]))
        self.register_buffer("type_features", torch.tensor(get_particle_type_features(header.types)))

        # The output layers start as constants: these leading biases, and zeros.
        initial_biases = {
            "pt3": [2.0, 0.7],  # the shift and the log scale
            "radius": [],
            "angle2": [],
            "pair3": [-1.0] * COMPONENT_COUNT + [-1.5, 0.0],  # the logits and the log widths
        }
        if header.pion_mass:
            initial_biases["ring"] = [-2.0, 0.0, 2.0]
        for name, leading_biases in initial_biases.items():
            weight, bias = self.layers[name].parameters()
            nn.init.zeros_(weight)
            nn.init.zeros_(bias)
            bias.data[: len(leading_biases)] = torch.tensor(leading_biases)

    def sample_loss_noise(self, jet_count: int, generator: torch.Generator) -> list[Tensor]:
        """Sample the last argument of `compute_loss` for a batch of `jet_count` jets, on the `generator`'s device."""
        return [torch.randn((CONDITION_NOISE_COUNT, jet_count), generator=generator, device=generator.device)]

    def compute_loss(self, particles: Tensor, conditions: Tensor, condition_noise: Tensor) -> Tensor:
        """Compute the training loss, with smeared conditions.

        Exact conditions determine the last particle. Its density would dominate the likelihood, and give worse jets.

        Args:
            particles: The training jets.
            conditions: Their conditions.
            condition_noise: Standard normal noise, of shape (CONDITION_NOISE_COUNT, n_jets).

        Returns:
            The scalar -mean(log p) / (3 n_slots).
        """
        return -self._compute_log_prob(particles, conditions, condition_noise).mean() / (3 * particles.shape[1])

    def log_prob(self, particles: Tensor, conditions: Tensor) -> Tensor:
        """Return log p(particles | conditions), of shape (n_jets,), as a density in (eta_rel, phi_rel, pt_rel)."""
        return self._compute_log_prob(
            particles, conditions, conditions.new_zeros(CONDITION_NOISE_COUNT, len(particles))
        )

    def _compute_log_prob(self, padded_particles: Tensor, raw_conditions: Tensor, condition_noise: Tensor) -> Tensor:
        """Evaluate all steps in parallel, each conditional on the true earlier particles. Empty slots add nothing."""
        header = self.header
        conditions = self._convert_conditions(raw_conditions, condition_noise)
        columns = padded_particles.permute(2, 1, 0).contiguous()
        eta, phi, pt = columns[:3]
        type_features = self._get_type_features(columns[3]) if header.types else None
        x, y = eta / header.radius, phi / header.radius
        radius = torch.hypot(x, y).clamp_min(1e-6)
        warped_radius, warp_slope = _interpolate(radius, *self.warp)
        particles = Particle(x, y, pt, warped_radius / radius)
        context = raw_conditions[CONTEXT_START:]
        remainder, jet_inputs = self._compute_jet_inputs(conditions, context, particles, type_features, 0)
        pt_log_prob = self._compute_pt_log_prob(conditions, remainder, jet_inputs, pt)

        pairs_type = FusedPairs if pt.is_cpu and pt.dtype == torch.float32 else Pairs
        pairs = pairs_type(
            header, self.layers, Steps(particles, type_features, remainder, conditions.squared_pion_mass)
        )
        trunk = self._evaluate_trunk(pairs, remainder, jet_inputs, pt)
        along, across = torch_formulas.compute_frame_position(particles, remainder)
        scaled_angle = torch.atan2(across, along) * (TAIL_BOUND / math.pi)
        _, log_slope = evaluate_spline(
            scaled_angle, self._compute_angle_parameters(trunk, remainder, pt, warped_radius)
        )
        angle_log_prob = log_slope - math.log(2 * math.pi)
        radius_log_prob = spline_density.compute_log_density(warped_radius.log(), trunk.radius_parameters)
        density, ring_density, weight_sum = pairs.evaluate_mixture(self.layers["query2"](trunk.hidden))
        free_term = trunk.free_weight * torch.exp(radius_log_prob + angle_log_prob) / (warped_radius * warped_radius)
        density = density + free_term
        if type_features:
            type_probabilities = self._compute_type_logits(conditions, pairs, trunk, particles).softmax(dim=0)
            type_probability = type_probabilities.gather(0, columns[3].long()[None])[0]
            density = density * type_probability + type_features.is_photon * ring_density
        position_log_prob = torch.log(density / (trunk.free_weight + weight_sum) + 1e-30)

        log_jacobian = torch.log(warp_slope * particles.warp_factor / header.radius**2)
        return torch.where(pt > 0, pt_log_prob + position_log_prob + log_jacobian, 0).sum(dim=0)

    def _compute_pt_log_prob(
        self, conditions: Conditions, remainder: Remainder, jet_inputs: Tensor, pt: Tensor
    ) -> Tensor:
        """Return log p(pT_i | earlier, c), which is -inf at and below the threshold."""
        pt_interval = (remainder.max_pt - conditions.min_pt).clamp_min(1e-12)
        ratio = ((pt - conditions.min_pt) / pt_interval).clamp(1e-12, MAX_PT_RATIO)
        logit_log_prob = spline_density.compute_log_density(torch.logit(ratio), self._compute_pt_parameters(jet_inputs))
        log_jacobian = torch.log(pt_interval * ratio * (1 - ratio))
        return torch.where(pt > conditions.min_pt, logit_log_prob - log_jacobian, -math.inf)

    def sample(self, raw_conditions: Tensor, noise: Tensor) -> Tensor:
        """Generate jets, without the mass constraint.

        Args:
            raw_conditions: The result of `make_flow_conditions`.
            noise: Uniform random numbers, of shape (header.noise_count, n_jets). Each step uses four consecutive ones:
                for the pT, the component, the distance from its center, and the angle. Those for the types follow.

        Returns:
            The particles, of shape (n_jets, n_slots, n_columns).
        """
        header = self.header
        slot_count, jet_count = header.particles, noise.shape[1]
        conditions = self._convert_conditions(raw_conditions, noise.new_zeros(CONDITION_NOISE_COUNT, jet_count))
        context = raw_conditions[CONTEXT_START:]
        kinematic_noise = noise[: 4 * slot_count].view(slot_count, 4, 1, jet_count)
        type_noise = noise[4 * slot_count :]
        generated = noise.new_zeros(len(Particle._fields), slot_count, jet_count)
        type_indices = noise.new_zeros(slot_count, jet_count)

        for step, (pt_noise, *position_noise) in enumerate(kinematic_noise):
            particles = Particle(*generated[:, : step + 1])
            type_features = self._get_type_features(type_indices[: step + 1]) if header.types else None
            remainder, jet_inputs = self._compute_jet_inputs(conditions, context, particles, type_features, step)
            ratio = torch.sigmoid(spline_density.compute_quantile(pt_noise, self._compute_pt_parameters(jet_inputs)))
            pt = conditions.min_pt + (remainder.max_pt - conditions.min_pt) * ratio
            particles.pt[step:] = pt

            pairs = Pairs(header, self.layers, Steps(particles, type_features, remainder, conditions.squared_pion_mass))
            trunk = self._evaluate_trunk(pairs, remainder, jet_inputs, pt)
            along, across, is_from_ring = self._sample_position(pairs, trunk, remainder, pt, *position_noise)
            particle = self._invert_frame_position(along, across, remainder, pt)
            is_particle = step < conditions.multiplicity
            generated[:, step] = torch.cat(particle) * is_particle

            if header.types:
                probabilities = self._compute_type_logits(conditions, pairs, trunk, particle)[:, 0].softmax(dim=0)
                type_index = (probabilities.cumsum(dim=0)[:-1] <= type_noise[step]).sum(dim=0)
                if header.pion_mass:
                    type_index = torch.where(is_from_ring[0], header.types.index(PHOTON), type_index)
                type_indices[step] = torch.where(is_particle, type_index, 0)

        x, y, pt, _ = generated
        columns = torch.stack([x * header.radius, y * header.radius, pt, type_indices])
        return columns[: header.columns].permute(2, 1, 0)

    def _sample_position(
        self,
        pairs: Pairs,
        trunk: _Trunk,
        remainder: Remainder,
        pt: Tensor,
        component_noise: Tensor,
        distance_noise: Tensor,
        angle_noise: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return one step's warped (along, across) and whether it is from a ring, each of shape (1, n_jets)."""
        free_radius = torch.exp(spline_density.compute_quantile(distance_noise, trunk.radius_parameters))
        uniform_angle = (2 * angle_noise - 1) * TAIL_BOUND  # angles are scaled to the spline's range
        angle_parameters = self._compute_angle_parameters(trunk, remainder, pt, free_radius)
        free_angle, _ = evaluate_spline(uniform_angle, angle_parameters, inverse=True)
        origin = torch.zeros_like(free_radius)
        free_candidate = _Candidates(trunk.free_weight, free_radius, origin, origin)
        parent_candidates = self._sample_parent_candidates(pairs, trunk, distance_noise)

        # The free component has the index 0, and the components of each parent are consecutive.
        fields = []
        for free_field, parent_field in zip(free_candidate, parent_candidates, strict=True):
            fields.append(torch.cat([free_field, parent_field.transpose(0, 1).flatten(0, 1)]))
        candidates = _Candidates(*fields)
        threshold = component_noise * candidates.weight.sum(dim=0)
        component_index = (candidates.weight.cumsum(dim=0)[:-1] <= threshold).sum(dim=0, keepdim=True)
        selected = _Candidates(*(field.gather(0, component_index) for field in candidates))

        angle = torch.where(component_index == 0, free_angle, uniform_angle) * (math.pi / TAIL_BOUND)
        components_per_parent = len(parent_candidates.weight)
        is_from_ring = (component_index > 0) & ((component_index - 1) % components_per_parent == COMPONENT_COUNT)
        along = selected.along + selected.distance * angle.cos()
        across = selected.across + selected.distance * angle.sin()
        return along, across, is_from_ring

    def _sample_parent_candidates(self, pairs: Pairs, trunk: _Trunk, distance_noise: Tensor) -> _Candidates:
        """Return fields of shape (n_components, n_parents, n_jets). A ring is its parent's last component."""
        components, rings = pairs.compute_components(self.layers["query2"](trunk.hidden))
        # The quantile function of a Student-t component's distance is width sqrt((1 - u)^(-1/4) - 1).
        distance = components.width * torch.sqrt(torch.expm1(torch.log1p(-distance_noise) / -4))
        candidates = _Candidates(components.weight, distance, components.along, components.across)
        if rings is None:
            return candidates
        ring_radius = torch.exp(rings.mean + rings.scale * torch.logit(distance_noise))
        ring_candidates = _Candidates(rings.weight, ring_radius, *pairs.parent_position)
        field_pairs = zip(candidates, ring_candidates, strict=True)
        return _Candidates(*(torch.cat([field, ring_field[None]]) for field, ring_field in field_pairs))

    def _invert_frame_position(self, along: Tensor, across: Tensor, remainder: Remainder, pt: Tensor) -> Particle:
        """Return the particle at the warped position (along, across)."""
        knots, warped_knots = self.warp
        warped_radius = torch.hypot(along, across).clamp_min(1e-6)
        radius, _ = _interpolate(warped_radius.clamp_max(warped_knots[-1]), warped_knots, knots)
        warp_factor = warped_radius / radius
        x = (along * remainder.cos - across * remainder.sin) / warp_factor
        y = (along * remainder.sin + across * remainder.cos) / warp_factor
        return Particle(x, y, pt, warp_factor)

    def _convert_conditions(self, raw_conditions: Tensor, condition_noise: Tensor) -> Conditions:
        """Convert the conditions to the flow's units, and smear them. `condition_noise` is zero outside training."""
        header = self.header
        mass, multiplicity, pt_fraction, centroid, min_pt, eta = raw_conditions[:CONTEXT_START]
        mass_noise, pt_fraction_noise, x_noise, y_noise = condition_noise
        if header.pion_mass:
            jet_pt_input = raw_conditions[CONTEXT_START]
            squared_pion_mass = torch_formulas.compute_squared_pion_mass(header.pion_angle, jet_pt_input)
        else:
            squared_pion_mass = torch.zeros_like(mass)
        return Conditions(
            mass=mass * torch.exp(MASS_NOISE * mass_noise) / header.radius,
            multiplicity=multiplicity,
            pt_fraction=pt_fraction * torch.exp(PT_FRACTION_NOISE * pt_fraction_noise),
            centroid_x=CENTROID_NOISE * x_noise + centroid / header.radius,
            centroid_y=CENTROID_NOISE * y_noise,
            min_pt=min_pt,
            eta=eta,
            squared_pion_mass=squared_pion_mass,
        )

    def _get_type_features(self, type_indices: Tensor) -> TypeFeatures:
        return TypeFeatures(*self.type_features[:, type_indices.long()])

    def _compute_jet_inputs(
        self,
        conditions: Conditions,
        context: Tensor,
        particles: Particle,
        type_features: TypeFeatures | None,
        first_step: int,
    ) -> tuple[Remainder, Tensor]:
        """Return the remainder and the inputs (n_steps, n_jets, n_inputs) of the steps from `first_step` on."""
        causal_mask = build_causal_mask(particles.pt, first_step)
        step = causal_mask.sum(dim=1, keepdim=True)
        jet_terms = torch_formulas.compute_jet_terms(particles, self.header.radius)
        jet_sums = JetSums(*_sum_earlier_terms(causal_mask, jet_terms))
        previous = get_previous_particles(particles, first_step)
        max_pt = torch.where(step == 0, LEADING_PT_LIMIT * conditions.pt_fraction, previous.pt)
        remainder = torch_formulas.compute_remainder(conditions, step, jet_sums, max_pt)
        inputs = torch_formulas.compute_jet_inputs(
            conditions, step, self.header.particles, jet_sums, previous, remainder
        )
        if len(context):
            inputs += (*torch_formulas.compute_axis_inputs(conditions, remainder), *context)
        if type_features:
            type_terms = torch_formulas.compute_type_terms(particles.pt, type_features)
            type_sums = TypeSums(*_sum_earlier_terms(causal_mask, type_terms))
            previous_features = get_previous_particles(type_features, first_step)
            inputs += torch_formulas.compute_type_inputs(step, type_sums, previous_features)
        return remainder, stack_features(inputs)

    def _compute_pt_parameters(self, jet_inputs: Tensor) -> Tensor:
        """Return the `spline_density` parameters (3 n_bins + 1, n_steps, n_jets) of the logit of the pT ratio."""
        hidden = self.layers["pt1"](jet_inputs).relu_()
        hidden = self.layers["pt2"](hidden).relu_()
        return apply_output_layers(hidden, self.layers["pt3"])

    def _evaluate_trunk(
        self, pairs: Pairs | FusedPairs, remainder: Remainder, jet_inputs: Tensor, pt: Tensor
    ) -> _Trunk:
        """Evaluate the residual network on the jet, the new particle's `pt`, and the pooled pair embeddings."""
        inputs = torch.cat([jet_inputs, stack_features(torch_formulas.compute_pt_inputs(remainder, pt))], dim=2)
        pooled_embeddings = pairs.pool_embeddings(self.layers["query1"](inputs))
        hidden = self.layers["trunk"](torch.cat([inputs, pooled_embeddings], dim=2)).relu_()
        for block in range(self.header.blocks):
            hidden = hidden + self.layers[f"block{block}"](hidden).relu_()
        free_logit, radius_parameters = apply_output_layers(hidden, self.layers["radius"]).tensor_split([1])
        free_weight = torch.exp(torch_formulas.soft_clip(free_logit[0], LOGIT_LIMIT))
        return _Trunk(inputs, hidden, free_weight, radius_parameters)

    def _compute_angle_parameters(
        self, trunk: _Trunk, remainder: Remainder, pt: Tensor, warped_radius: Tensor
    ) -> Tensor:
        """Return the spline parameters (3 n_bins - 1, n_steps, n_jets) of the free component's angle."""
        radius_inputs = stack_features(torch_formulas.compute_radius_inputs(remainder, pt, warped_radius))
        hidden = self.layers["angle1"](torch.cat([trunk.hidden, radius_inputs], dim=2)).relu_()
        return apply_output_layers(hidden, self.layers["angle2"])

    def _compute_type_logits(
        self, conditions: Conditions, pairs: Pairs | FusedPairs, trunk: _Trunk, particle: Particle
    ) -> Tensor:
        """Return the logits (n_types, n_steps, n_jets) of the type of each step's `particle`."""
        sums = list(pairs.sum_proximity_terms())
        proximity_sums = ProximitySums(*sums[:PROXIMITY_SUM_COUNT])
        pair_mass_inputs = sums[PROXIMITY_SUM_COUNT:]
        detector_eta = conditions.eta + particle.x * self.header.radius
        position_inputs = torch_formulas.compute_position_inputs(particle, detector_eta, proximity_sums)
        inputs = torch.cat([trunk.inputs, stack_features([*position_inputs, *pair_mass_inputs])], dim=2)
        hidden = self.layers["type1"](inputs).relu_()
        logits: Tensor = torch_formulas.soft_clip(apply_output_layers(hidden, self.layers["type2"]), LOGIT_LIMIT)
        return logits


def _sum_earlier_terms(causal_mask: Tensor, terms: tuple[Tensor, ...]) -> Tensor:
    """Sum each of `terms` (n_slots, n_jets) over each step's earlier particles, in full precision."""
    with disable_autocast():
        return causal_mask @ torch.stack(terms)


def _interpolate(value: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the piecewise-linear function through the knots (x, y) at `value`, and its slope there."""
    interval = torch.bucketize(value, x[1:-1])
    slope = (y.diff() / x.diff())[interval]
    return y[interval] + (value - x[interval]) * slope, slope
