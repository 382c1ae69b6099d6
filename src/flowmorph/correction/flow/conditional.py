"""The conditional distribution of one coordinate, on the spline of normflows. `model/transform.py` has the notation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from normflows.utils.splines import unconstrained_rational_quadratic_spline
from torch import Tensor
from torch.special import ndtr

from flowmorph.compiler.tracing import Value
from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.model.correction import Correction
from flowmorph.modelfile.constants import CDF_BOUND, MIN_BIN, MIN_SLOPE, TAIL_BOUND, UNIT_SLOPE


class ConditionalDistribution:
    """A mixture of point masses and a continuum, in which z = S((t - mu) / sigma) is standard normal.

    Args:
        model: The correction.
        networks: Its networks.
        j: The coordinate's index.
        sample: MC or DATA.
        context: The `model.header.context_sizes[j]` context channels, each of shape (n_rows,).
        logit_offsets: The result of `compute_logit_offsets`.
        template: Any tensor of shape (n_rows,) on the networks' device.

    Attributes:
        probabilities: q, of shape (1 + n_point_masses, n_rows), with the continuum's first.
        point_mass_cdfs: The continuum's CDF at each point mass, of shape (n_point_masses, n_rows).
    """

    def __init__(
        self,
        model: Correction,
        networks: Networks,
        j: int,
        sample: int,
        context: Sequence[Tensor],
        logit_offsets: Sequence[Value],
        template: Tensor,
    ) -> None:
        switch = torch.full_like(template, sample, dtype=networks.first.dtype)
        outputs = networks(torch.stack([switch, *(channel.to(switch.dtype) for channel in context)]), slice(j, j + 1))
        self._shift = outputs.shift[0]
        self._log_scale = outputs.log_scale[0]
        self._spline_parameters = outputs.spline[:, 0].T  # (n_rows, 3 * n_bins - 1)

        point_mass_scores = model.compute_point_mass_scores(j, sample).tolist()
        logits = outputs.logits[0, : 1 + len(point_mass_scores)]
        if logit_offsets:
            logits = torch.stack([logit + offset for logit, offset in zip(logits, logit_offsets, strict=True)])
        self.probabilities = logits.softmax(dim=0)

        cdfs = []
        for score in point_mass_scores:
            if np.isinf(score):
                cdfs.append(torch.full_like(switch, score > 0))
            else:
                latent, _ = self.to_latent(torch.full_like(switch, score))
                cdfs.append(ndtr(latent.clamp(-CDF_BOUND, CDF_BOUND)))
        self.point_mass_cdfs = torch.stack(cdfs) if cdfs else switch.new_zeros(0, len(switch))

    def to_latent(self, normal_score: Tensor) -> tuple[Tensor, Tensor]:
        """Return z = S((t - mu) / sigma) and log(dz/dt), for normal scores t of shape (n_rows,)."""
        standardised = (normal_score - self._shift) * torch.exp(-self._log_scale)
        latent, log_slope = self._evaluate_spline(standardised, inverse=False)
        return latent, log_slope - self._log_scale

    def to_normal_score(self, latent: Tensor) -> Tensor:
        """Return t = mu + sigma S^-1(z), for latent values z of shape (n_rows,)."""
        standardised, _ = self._evaluate_spline(latent, inverse=True)
        normal_score: Tensor = self._shift + standardised * torch.exp(self._log_scale)
        return normal_score

    def invert_mixture_cdf(self, discrete_part: Tensor, continuous_part: Tensor) -> tuple[Tensor, Tensor]:
        """Find where the mixture's CDF equals p = discrete_part + continuous_part.

        The summands are separate, so that point masses of equal probability in both samples cancel exactly.

        Args:
            discrete_part: The point masses' contribution to p, of shape (n_rows,).
            continuous_part: The continuum's contribution to p, of shape (n_rows,).

        Returns:
            The component index, and the value Phi(z) of the continuum's CDF, each of shape (n_rows,).
        """
        q_continuum = self.probabilities[0]
        q_point_masses = self.probabilities[1:]
        # The distance of p from the start of each point mass's step, of shape (n_point_masses, n_rows).
        q_preceding = q_point_masses.cumsum(0) - q_point_masses
        offsets = discrete_part - q_preceding + (continuous_part - q_continuum * self.point_mass_cdfs)
        is_in_step = (offsets >= 0) & (offsets < q_point_masses)
        is_candidate = torch.cat([torch.ones_like(q_continuum[None], dtype=torch.bool), is_in_step])
        indices = torch.arange(len(self.probabilities), device=discrete_part.device)[:, None]
        component_index = (is_candidate * indices).amax(0)

        q_below = (q_point_masses * (offsets >= q_point_masses)).sum(0)
        continuum_cdf = (discrete_part - q_below + continuous_part) / q_continuum
        min_cdf = ndtr(torch.tensor(-CDF_BOUND, dtype=torch.float64)).item()
        return component_index, continuum_cdf.clamp(min_cdf, 1 - min_cdf)

    def _evaluate_spline(self, value: Tensor, *, inverse: bool) -> tuple[Tensor, Tensor]:
        """Return S(value) or its inverse, and the logarithm of that function's slope."""
        bin_count = (self._spline_parameters.shape[1] + 1) // 3
        widths, heights, slopes = self._spline_parameters.split(bin_count, dim=1)
        # normflows fails if no value lies inside the spline's interval, so append a row of zeros.
        arguments = (value, widths, heights, slopes + UNIT_SLOPE)
        padded_arguments = [torch.cat([argument, torch.zeros_like(argument[:1])]) for argument in arguments]
        result, log_slope = unconstrained_rational_quadratic_spline(
            *padded_arguments,
            inverse,
            tail_bound=TAIL_BOUND,
            min_bin_width=MIN_BIN,
            min_bin_height=MIN_BIN,
            min_derivative=MIN_SLOPE,
        )
        return result[:-1], log_slope[:-1]
