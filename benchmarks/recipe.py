"""The baseline: the correction as CMS HiggsDNA deploys it (arXiv:2403.18582), implemented with zuko."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import zuko

from flowmorph.aliases import Array

Sample = Mapping[str, Array]

LEARNING_RATE = 1e-3
BATCH_SIZE = 512
LOG_OFFSET = 1e-3


class Recipe:
    """A neural spline flow whose context is the conditions and a flag that is 0 in simulation and 1 in data.

    Each of `point_mass_features` is smoothed: its zeros are spread over [0, s], its other values are shifted up by s,
    and the logarithm is taken.
    """

    def __init__(
        self, mc: Sample, features: Sequence[str], conditions: Sequence[str], point_mass_features: Sequence[str]
    ) -> None:
        torch.manual_seed(0)
        self.features = features
        self.conditions = conditions
        self.flow = zuko.flows.NSF(
            len(features), len(conditions) + 1, bins=10, transforms=5, hidden_features=[256, 256], passes=2
        )
        # The paper sets s manually. Of six factors from 0.002 to 25 on the 10% quantile, 0.1 gives the best closure.
        self.smoothing_widths = {}  # s, by the feature's index
        for name in point_mass_features:
            positive_values = mc[name][mc[name] > 0]
            self.smoothing_widths[features.index(name)] = 0.1 * float(np.quantile(positive_values, 0.1))
        self.rng = np.random.default_rng(0)
        smoothed = self._smooth_point_masses(mc)
        self.mean = smoothed.mean(axis=0)
        self.std = smoothed.std(axis=0)

    def train(self, mc: Sample, data: Sample, mc_weights: Array, seconds: float) -> None:
        """Train for `seconds` of wall time, with a learning rate that decays linearly in the second half."""
        mc_features, mc_context = self._preprocess_sample(mc, is_data=False)
        data_features, data_context = self._preprocess_sample(data, is_data=True)
        features = torch.cat([mc_features, data_features])
        context = torch.cat([mc_context, data_context])
        weights = torch.cat([torch.tensor(mc_weights / mc_weights.mean()).float(), torch.ones(len(data_features))])
        optimiser = torch.optim.AdamW(self.flow.parameters(), LEARNING_RATE)
        start = time.perf_counter()
        while (progress := (time.perf_counter() - start) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - progress))
            indices = torch.randint(len(features), (BATCH_SIZE,))
            optimiser.zero_grad()
            log_prob = self.flow(context[indices]).log_prob(features[indices])
            loss = (-log_prob * weights[indices].abs()).mean()
            loss.backward()
            optimiser.step()

    @torch.inference_mode()
    def correct(self, mc: Sample, batch_size: int, device: str = "cpu") -> dict[str, Array]:
        """Map `mc` to the latent space with the flag at 0, and back with the flag at 1."""
        self.flow.to(device)
        features, mc_context = (tensor.to(device) for tensor in self._preprocess_sample(mc, is_data=False))
        data_context = torch.cat([mc_context[:, :-1], 1 - mc_context[:, -1:]], dim=1)
        batches = []
        for start in range(0, len(features), batch_size):
            rows = slice(start, start + batch_size)
            latent = self.flow(mc_context[rows]).transform(features[rows])
            batches.append(self.flow(data_context[rows]).transform.inv(latent))
        feature_count = len(self.features)
        values = torch.cat(batches).cpu().numpy() * self.std[:feature_count] + self.mean[:feature_count]
        for index, width in self.smoothing_widths.items():
            values[:, index] = np.maximum(np.exp(values[:, index]) - LOG_OFFSET - width, 0)
        return dict(zip(self.features, values.T, strict=True))

    def _smooth_point_masses(self, sample: Sample) -> Array:
        """Return the smoothed features and the conditions, shape (n_rows, n_features + n_conditions)."""
        values = np.stack([sample[name] for name in (*self.features, *self.conditions)], axis=1)
        for index, width in self.smoothing_widths.items():
            is_zero = values[:, index] == 0
            values[:, index] += width
            values[is_zero, index] = self.rng.triangular(0, 0, width, is_zero.sum())
            values[:, index] = np.log(values[:, index] + LOG_OFFSET)
        return values

    def _preprocess_sample(self, sample: Sample, *, is_data: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the standardised features, and the context."""
        standardised = torch.from_numpy((self._smooth_point_masses(sample) - self.mean) / self.std)
        features, conditions = standardised.split([len(self.features), len(self.conditions)], dim=1)
        return features, torch.nn.functional.pad(conditions, (0, 1), value=int(is_data))
