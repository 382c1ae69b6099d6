"""The reference engine, which every other engine must reproduce: the flow in float64, on the spline of normflows.

`model/transform.py` states the map, and defines the steps and the notation.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from flowmorph.aliases import DATA, MC
from flowmorph.compiler.tracing import Value
from flowmorph.correction.flow.conditional import ConditionalDistribution
from flowmorph.correction.flow.encoding import decode_coordinate, encode_coordinate
from flowmorph.correction.flow.networks import Networks, make_context_channels
from flowmorph.correction.model import transform
from flowmorph.correction.model.correction import Correction
from flowmorph.modelfile.constants import CDF_BOUND, MAX_ABS_VALUE
from flowmorph.runtime.arrays import as_array_like
from flowmorph.runtime.randomness import draw_uniforms, hash_packed_seeds


class ReferenceEngine:
    """An engine that evaluates `transform.correct_objects` on tensors.

    Args:
        model: A nominal model, a variation or a replica.
        device: The name of a torch device.

    Attributes:
        bytes_per_row: An estimate of the working memory that a call needs for each row.
    """

    def __init__(self, model: Correction, device: str = "cpu") -> None:
        self.model = model
        self.networks = Networks.from_model(model).to(device, torch.float64).requires_grad_(False)
        self.bytes_per_row = 8 * (10 * len(model.header.inputs) + 3 * model.header.hidden + 60 * model.header.bins)

    def __call__(self, inputs: Tensor, noise: Tensor, /, **settings: int) -> Tensor:
        """Correct a batch of objects.

        Args:
            inputs: float32 values of shape (n_features + n_conditions, n_rows).
            noise: Uniform random numbers of shape (n_coordinates, n_rows), or the result of `pack_seeds`.
            **settings: `labels`, the number of labels in `noise`, if that holds packed seeds.

        Returns:
            The corrected features and then the status bits, of shape (n_features + 1, n_rows).
        """
        model = self.model
        if inputs.shape[1] == 0:
            return inputs.new_zeros(len(model.header.features) + 1, 0)
        if "labels" in settings:
            noise = draw_uniforms(hash_packed_seeds(noise, settings["labels"]), model.header.stream_salts)
        flow = _ReferenceFlow(model, self.networks, noise)
        return torch.stack(
            transform.correct_objects(model.header, model.tables, model.support, model.strength, list(inputs), flow)
        )


class _ReferenceFlow(transform.Flow):
    """Steps 2 to 4 for one batch of objects."""

    def __init__(self, model: Correction, networks: Networks, noise: Tensor) -> None:
        self._model = model
        self._networks = networks
        self._noise = noise
        self._mc_context: list[Tensor] = []  # the uncorrected object, encoded with the simulation's tables
        self._data_context: list[Tensor] = []  # the corrected object, encoded with the data's tables
        self._varied_context: list[Tensor] = []  # for variations: the corrected object, with the simulation's tables

    def set_context(self, channels: Sequence[Tensor]) -> None:
        self._mc_context = list(channels)
        self._data_context = list(channels)
        self._varied_context = list(channels)

    def get_noise(self, j: int) -> Tensor:
        return self._noise[j]

    def update_context(self, j: int, u: Tensor, corrected_u: Tensor) -> None:
        self._mc_context += self._encode_context(j, MC, u)
        self._data_context += self._encode_context(j, DATA, corrected_u)
        self._varied_context += self._encode_context(j, MC, corrected_u)

    def transform_coordinate(
        self, j: int, u: Tensor, logit_offsets: Sequence[Value], corrected_logit_offsets: Sequence[Value]
    ) -> tuple[Tensor, Tensor]:
        model, networks = self._model, self._networks
        point_masses = model.header.coordinates[j].masses

        # Step 2: the conditional distributions.
        source = ConditionalDistribution(model, networks, j, MC, self._mc_context, logit_offsets, u)
        target = ConditionalDistribution(model, networks, j, DATA, self._data_context, corrected_logit_offsets, u)
        if model.strength != 1:
            varied = ConditionalDistribution(model, networks, j, MC, self._varied_context, corrected_logit_offsets, u)
            _interpolate_probabilities(varied, target, model.strength)

        # Step 3: the simulation's CDF.
        normal_score, context_score, component_index = encode_coordinate(
            model.tables.coordinates[j][MC], point_masses, u, self.get_noise(j)
        )
        latent, _ = source.to_latent(normal_score)

        # Step 4: the data's inverse CDF.
        corrected_index = component_index
        if point_masses:
            latent, corrected_index = self._transport_mixture(j, source, target, u, latent, component_index)
        data_quantile, data_context_score = self._decode(j, DATA, target.to_normal_score(latent), corrected_index)
        if model.strength != 1:
            mc_quantile, _ = self._decode(j, MC, varied.to_normal_score(latent), corrected_index)
            return mc_quantile, data_quantile
        self._mc_context += make_context_channels(point_masses, context_score, component_index)
        self._data_context += make_context_channels(point_masses, data_context_score, corrected_index)
        return u, data_quantile

    def _encode_context(self, j: int, sample: int, u: Tensor) -> list[Tensor]:
        """Return the context channels of the values `u` of coordinate `j`, encoded with the table of `sample`."""
        point_masses = self._model.header.coordinates[j].masses
        table = self._model.tables.coordinates[j][sample]
        _, context_score, component_index = encode_coordinate(table, point_masses, u, self.get_noise(j))
        return make_context_channels(point_masses, context_score, component_index)

    def _decode(self, j: int, sample: int, normal_score: Tensor, component_index: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float32 values of coordinate `j` in `sample`, and their context scores."""
        coordinate = self._model.header.coordinates[j]
        table = self._model.tables.coordinates[j][sample]
        tail_slopes = coordinate.tail_slopes if sample == DATA else table.compute_tail_slopes()
        u, context_score = decode_coordinate(table, tail_slopes, normal_score)
        for k, point_mass in enumerate(coordinate.masses):
            u = u.masked_fill(component_index == k + 1, point_mass)
        return u.clamp(-MAX_ABS_VALUE, MAX_ABS_VALUE).float(), context_score * (component_index == 0)

    def _transport_mixture(
        self,
        j: int,
        source: ConditionalDistribution,
        target: ConditionalDistribution,
        u: Tensor,
        latent: Tensor,
        component_index: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the latent value z' and the component at which the CDF of `target` equals that of `source` at `u`."""
        point_masses = as_array_like(u, self._model.header.coordinates[j].masses, "float32")[:, None]
        point_mass_scores = as_array_like(u, self._model.compute_point_mass_scores(j, MC))[:, None]
        is_continuous = component_index == 0
        # Phi saturates beyond CDF_BOUND, so the excess over that bound is added to the result instead.
        clamped_latent = torch.where(is_continuous, latent.clamp(-CDF_BOUND, CDF_BOUND), latent)

        # Masks of shape (n_point_masses, n_rows). The whole continuum is on one side of a point mass outside the table.
        is_on = component_index == torch.arange(1, len(point_masses) + 1, device=u.device)[:, None]
        clamped_u = u.clamp(*self._model.tables.get_range(j, MC))
        is_continuum_above = torch.where(point_mass_scores.isinf(), point_mass_scores < 0, clamped_u > point_masses)
        is_above = torch.where(is_continuous, is_continuum_above, u > point_masses)

        # p = sum(q_k for m_k < u) + r sum(q_k for m_k = u) + q_0 Phi(z)
        q = source.probabilities
        discrete_part = (q[1:] * (is_above + is_on * self.get_noise(j).double())).sum(0)
        continuum_cdf = torch.where(is_continuous, ndtr(clamped_latent), (is_on * source.point_mass_cdfs).sum(0))
        target_index, target_cdf = target.invert_mixture_cdf(discrete_part, q[0] * continuum_cdf)
        return ndtri(target_cdf) + latent - clamped_latent, target_index


def _interpolate_probabilities(start: ConditionalDistribution, end: ConditionalDistribution, strength: float) -> None:
    """Replace each probability of `end` by start + strength * (end - start), clamped and renormalised."""
    probabilities = torch.lerp(start.probabilities, end.probabilities, strength).clamp(min=1e-30)
    end.probabilities = probabilities / probabilities.sum(dim=0)
    end.point_mass_cdfs = torch.lerp(start.point_mass_cdfs, end.point_mass_cdfs, strength).clamp(0, 1)
