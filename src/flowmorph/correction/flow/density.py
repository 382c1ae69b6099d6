"""The density p(features | conditions, switch) as a normflows model. `model/transform.py` has the notation."""

from __future__ import annotations

import math
from collections.abc import Iterator

import normflows
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from flowmorph.aliases import DATA, MC
from flowmorph.correction.flow.conditional import ConditionalDistribution
from flowmorph.correction.flow.encoding import decode_coordinate, encode_coordinate
from flowmorph.correction.flow.networks import Networks, make_context_channels
from flowmorph.correction.model import coordinates, transform
from flowmorph.correction.model.correction import Correction
from flowmorph.errors import ConfigError, ModelFileError
from flowmorph.runtime.arrays import as_array_like

_MIN_LOG_ARGUMENT = 1e-300
_MIN_TAIL_SLOPE = 1e-30


def build_normflows_model(model: Correction) -> normflows.ConditionalNormalizingFlow:
    """Build the result of `Correction.to_normflows`.

    Args:
        model: The correction.

    Returns:
        A flow with a standard normal base distribution and one `CorrectionLayer`.

    Raises:
        ModelFileError: If a region depends on a feature, as in a model of format 1 whose features have modes.
    """
    region_columns = {interval.column for region in model.header.regions for interval in region}
    multimodal_features = sorted(region_columns & set(model.header.feature_names))
    if multimodal_features:
        raise ModelFileError(
            f"this model is conditioned on the modes of the features {multimodal_features}, and has no probabilities "
            "for them, so it defines no density. Train it again with this release."
        )
    base = normflows.distributions.DiagGaussian(len(model.header.coordinates), trainable=False)
    return normflows.ConditionalNormalizingFlow(base, [CorrectionLayer(model)])


class CorrectionLayer(normflows.flows.Flow):  # type: ignore[misc]
    """The autoregressive map z_j = Phi^-1(F_j(x_j | conditions, switch, the preceding x)).

    F_j is the conditional CDF, including the steps of point masses. A discrete value (a point mass, an integer or a
    tie) covers an interval of z_j, and `inverse` returns the middle of its step. The log-determinant is defined as
    log p(x) - log N(z), so that the `log_prob` of normflows is a density in the continuum, and a probability for a
    discrete value.

    Args:
        model: The correction.
    """

    def __init__(self, model: Correction) -> None:
        super().__init__()
        self.model = model
        self.networks = Networks.from_model(model).double()

    def forward(self, z: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map standard normal values to features.

        Args:
            z: The values, of shape (n_rows, n_coordinates).
            context: The conditions and then the switch, of shape (n_rows, n_conditions + 1), or one such row.

        Returns:
            The features x, of shape (n_rows, n_features), and log N(z) - log p(x), of shape (n_rows,).

        Raises:
            ConfigError: If `context` has the wrong shape, or a switch other than 0 and 1.
        """
        context = self._broadcast_context(context, len(z))
        x = z.new_zeros(len(z), len(self.model.header.features))
        for sample, mask in _split_by_sample(context):
            x[mask] = self._generate_features(sample, z[mask].double(), context[mask]).to(x.dtype)
        _, log_prob = self._evaluate_density(x, context)
        return x, _compute_normal_log_prob(z).sum(dim=1) - log_prob.to(z.dtype)

    def inverse(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map features to standard normal values.

        Args:
            x: The features, of shape (n_rows, n_features).
            context: The conditions and then the switch, of shape (n_rows, n_conditions + 1), or one such row.

        Returns:
            z, of shape (n_rows, n_coordinates), and log p(x) - log N(z), of shape (n_rows,).

        Raises:
            ConfigError: If `x` or `context` has the wrong shape, or a switch is neither 0 nor 1.
        """
        names = self.model.header.feature_names
        if x.ndim != 2 or x.shape[1] != len(names):
            raise ConfigError(f"x must have shape [n_rows, {len(names)}], with {names}; got {list(x.shape)}.")
        z, log_prob = self._evaluate_density(x, self._broadcast_context(context, len(x)))
        return z.to(x.dtype), (log_prob - _compute_normal_log_prob(z).sum(dim=1)).to(x.dtype)

    def _broadcast_context(self, context: Tensor | None, row_count: int) -> Tensor:
        """Validate `context`, and expand it to `row_count` rows."""
        names = [*self.model.header.condition_names, "the switch"]
        if context is None or context.shape not in ((1, len(names)), (row_count, len(names))):
            shape = None if context is None else list(context.shape)
            raise ConfigError(
                f"context must have shape [{row_count}, {len(names)}], with {', '.join(names)}; got {shape}."
            )
        switch = context[:, -1]
        is_invalid = (switch != MC) & (switch != DATA)
        if is_invalid.any():
            raise ConfigError(
                "context[:, -1] is the switch, and must be 0 for simulation or 1 for data; "
                f"got {switch[is_invalid][0].item():g}."
            )
        return context.expand(row_count, -1)

    def _evaluate_density(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and log p(x), in float64."""
        z = x.new_zeros(len(x), len(self.model.header.coordinates), dtype=torch.float64)
        log_prob = torch.zeros_like(z[:, 0])
        for sample, mask in _split_by_sample(context):
            z[mask], log_prob[mask] = self._evaluate_sample_density(sample, x[mask], context[mask])
        return z, log_prob

    def _evaluate_sample_density(self, sample: int, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return z and log p(x), for rows whose switch is `sample`."""
        header, tables = self.model.header, self.model.tables
        columns = dict(zip(header.inputs, [*x.float().T, *context.float().T[:-1]], strict=True))
        channels = transform.make_conditioning_inputs(header, tables, columns)
        z_columns = []
        log_prob = x.new_zeros(len(x), dtype=torch.float64)
        for j, coordinate in enumerate(header.coordinates):
            feature = header.get_feature(coordinate.feature)
            u = coordinates.to_coordinate(feature, coordinate, columns)
            columns.setdefault(coordinate.name, u)
            logit_offsets = coordinates.compute_logit_offsets(coordinate, columns)
            distribution = ConditionalDistribution(self.model, self.networks, j, sample, channels, logit_offsets, u)
            _, context_score, component_index = encode_coordinate(
                tables.coordinates[j][sample], coordinate.masses, u.detach(), torch.full_like(u, 0.5)
            )
            channels += make_context_channels(coordinate.masses, context_score, component_index)

            # p_j = q_k on point mass k, and q_0 p(x_j | continuum) elsewhere.
            continuum_log_prob, continuum_cdf = self._evaluate_continuum(j, sample, distribution, u, columns)
            gather_index = component_index[None].long()
            q = distribution.probabilities
            is_continuous = component_index == 0
            log_prob = log_prob + q.gather(0, gather_index)[0].log() + torch.where(is_continuous, continuum_log_prob, 0)
            is_violated = coordinates.violates_constraints(feature, coordinate, u, columns)
            is_out_of_bounds = coordinates.is_outside(u, coordinate.edges) & is_continuous
            log_prob = log_prob.masked_fill(is_out_of_bounds | is_violated, -math.inf)

            # F_j = sum(q_k for m_k < u) + sum(q_k for m_k = u) / 2 + q_0 F(u | continuum)
            point_masses = as_array_like(u, coordinate.masses, "float32")[:, None]
            continuum_cdf = torch.cat([continuum_cdf[None], distribution.point_mass_cdfs]).gather(0, gather_index)[0]
            cdf = (q[1:] * ((u > point_masses) + (u == point_masses) / 2)).sum(0) + q[0] * continuum_cdf
            z_columns.append(ndtri(cdf.clamp(1e-15, 1 - 1e-15)))
        return torch.stack(z_columns, dim=1), log_prob

    def _evaluate_continuum(
        self, j: int, sample: int, distribution: ConditionalDistribution, u: Tensor, columns: coordinates.Columns
    ) -> tuple[Tensor, Tensor]:
        """Return log p(x_j | continuum) and the continuum's CDF, at the values `u` of coordinate `j`.

        p is the density N(z) dz/dt dt/du du/dx, or Phi(z_high) - Phi(z_low) for an integer or a tie.
        """
        coordinate = self.model.header.coordinates[j]
        low_score, high_score, log_table_slope = self._compute_score_interval(j, sample, u.double())
        low_latent, log_flow_slope = distribution.to_latent(low_score)
        high_latent, _ = distribution.to_latent(high_score)

        unit = 1.0
        if coordinate.kind not in ("value", "mode"):
            feature = self.model.header.get_feature(coordinate.feature)
            _, unit = coordinates.compute_origin_and_unit(feature, coordinate, columns)
        log_unit = _compute_clamped_log(unit + 0 * low_score)  # the sum broadcasts `unit` to a float64 tensor
        log_density = _compute_normal_log_prob(low_latent) + log_flow_slope + log_table_slope - log_unit
        # In the upper tail, subtract the survival functions, which avoids cancellation.
        probability = torch.where(
            low_latent > 0, ndtr(-low_latent) - ndtr(-high_latent), ndtr(high_latent) - ndtr(low_latent)
        )
        log_prob = torch.where(high_score > low_score, _compute_clamped_log(probability), log_density)
        return log_prob, (ndtr(low_latent) + ndtr(high_latent)) / 2

    def _compute_score_interval(self, j: int, sample: int, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lowest and the highest normal score of `u`, which differ for a discrete value, and log(dt/du)."""
        coordinate = self.model.header.coordinates[j]
        step = 0.0
        if coordinate.kind in coordinates.ADDITIVE_KINDS:
            step = self.model.header.get_feature(coordinate.feature).step
        low_score, slope = self._evaluate_table(j, sample, u - step / 2, side="left")
        high_score, _ = self._evaluate_table(j, sample, u + step / 2, side="right")
        if not step:
            knots = as_array_like(u, self.model.tables.coordinates[j][sample].x, "float64")
            values = u.detach().contiguous()
            is_tie = torch.searchsorted(knots, values, side="right") > torch.searchsorted(knots, values) + 1
            high_score = torch.where(is_tie, high_score, low_score)
        return low_score, high_score, _compute_clamped_log(slope)

    def _evaluate_table(self, j: int, sample: int, u: Tensor, side: str) -> tuple[Tensor, Tensor]:
        """Return t = T(u) and dt/du, with extrapolated tails. At a tie, take the limit from the "left" or "right"."""
        table = self.model.tables.coordinates[j][sample]
        x = as_array_like(u, table.x, "float64")
        t = as_array_like(u, table.t, "float64")
        clamped = u.clamp(x[0], x[-1])
        right = torch.searchsorted(x, clamped.detach().contiguous(), side=side).clamp(min(len(x) - 1, 1), len(x) - 1)
        left = (right - 1).clamp(min=0)
        slope = ((t[right] - t[left]) / (x[right] - x[left])).nan_to_num(0, 0)
        score = t[left] + (clamped - x[left]) * slope if side == "left" else t[right] - (x[right] - clamped) * slope

        edges = self.model.header.coordinates[j].edges
        tails = zip(edges, self.model.tables.get_range(j, sample), table.compute_tail_slopes(), (-1, 1), strict=True)
        for edge, table_end, tail_slope, direction in tails:
            tail_slope = max(tail_slope, _MIN_TAIL_SLOPE)
            distance = coordinates.compute_tail_distance(u, table_end, edge, direction).clamp(max=1e30)
            distance_slope = 1.0  # |d distance / du|
            if edge is not None and (edge - table_end) * direction > 0:
                distance_slope = (1 + distance / abs(edge - table_end)) ** 2
            score = score + direction * (distance / tail_slope).clamp(max=1e6)
            slope = torch.where(distance > 0, distance_slope / tail_slope, slope)
        return score, slope

    def _generate_features(self, sample: int, z: Tensor, context: Tensor) -> Tensor:
        """Return x_j = F_j^-1(Phi(z_j)), of shape (n_rows, n_features), for rows whose switch is `sample`."""
        header, tables = self.model.header, self.model.tables
        columns = dict(zip(header.condition_names, context.float().T[:-1], strict=True))
        channels = transform.make_conditioning_inputs(header, tables, columns)
        for j, (coordinate, z_j) in enumerate(zip(header.coordinates, z.T, strict=True)):
            table = tables.coordinates[j][sample]
            logit_offsets = coordinates.compute_logit_offsets(coordinate, columns)
            distribution = ConditionalDistribution(self.model, self.networks, j, sample, channels, logit_offsets, z_j)
            component_index, continuum_cdf = distribution.invert_mixture_cdf(ndtr(z_j), torch.zeros_like(z_j))
            normal_score = distribution.to_normal_score(ndtri(continuum_cdf))
            u, context_score = decode_coordinate(table, table.compute_tail_slopes(), normal_score)
            u = transform.compress_tails(coordinate, tables.get_range(j, sample), u).float()
            for k, point_mass in enumerate(coordinate.masses):
                u = u.masked_fill(component_index == k + 1, point_mass)
            context_score = context_score * (component_index == 0)
            channels += make_context_channels(coordinate.masses, context_score, component_index)
            feature = header.get_feature(coordinate.feature)
            columns[coordinate.name] = transform.compute_feature(feature, coordinate, u, columns)
        return torch.stack([columns[name] for name in header.feature_names], dim=1)


def _split_by_sample(context: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each value of the switch that occurs in `context`, with the mask of its rows."""
    for sample in (MC, DATA):
        mask = context[:, -1] == sample
        if mask.any():
            yield sample, mask


def _compute_normal_log_prob(z: Tensor) -> Tensor:
    return -(z**2 + math.log(2 * math.pi)) / 2


def _compute_clamped_log(value: Tensor) -> Tensor:
    return value.clamp(min=_MIN_LOG_ARGUMENT).log()
