"""Fit the flow by maximum likelihood, with signed weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from flowmorph.aliases import Array
from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.samples.rows import compute_effective_size
from flowmorph.correction.train import fused_loss
from flowmorph.correction.train.loss import Batch, compute_losses
from flowmorph.correction.train.train_step import CorrectionObjective, build_train_step
from flowmorph.nn.loop import Progress, Schedule, ValidationResult, WeightAveraging, run_training, use_one_torch_thread
from flowmorph.runtime.threads import map_blocks

if TYPE_CHECKING:
    from flowmorph.correction.config import Config

BATCH_SIZE = 512
STEP_FACTOR, MIN_STEPS, MAX_STEPS = 4.5, 1000, 25_000
WARMUP_STEPS = 30
AVERAGING_EXPONENT = 8  # polynomial-decay averaging: the average spans about the last 1/8 of the steps so far
MIN_VALIDATION_ROUNDS, MAX_VALIDATION_ROUNDS = 8, 25
EARLY_STOPPING_ROUNDS = 8  # consecutive validations in which no network improves
MAX_VALIDATION_ROWS = 10_000  # per sample
VALIDATION_BLOCK_ROWS = 2048
SIGNIFICANCE_SIGMAS = 3.0
FINE_TUNING_STEPS, FINE_TUNING_BATCH_SIZE = 300, 2048
MIN_STEPS_FOR_FINE_TUNING = 100  # a shorter training asks for a quick, approximate model
TRIAL_STEPS = 300
# A spline can also shift and scale. The penalty removes this degeneracy, so that ensemble members can be averaged.
# It biases them too, so it falls as 1 / n_rows beyond FULL_PENALTY_ROWS.
SPLINE_L2_PENALTY, FULL_PENALTY_ROWS = 1.5e-3, 20_000


@dataclass(frozen=True)
class LossHistory:
    """The losses per ensemble member at each validation. The field names are keys of the model's provenance."""

    steps: list[int] = field(default_factory=list)
    training_loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)


def fit_networks(
    networks: Networks,
    samples: list[Batch],
    config: Config,
    seed: int,
    *,
    differs: list[bool],
    progress: bool,
) -> tuple[LossHistory, list[bool]]:
    """Initialise and train the networks in place, on the samples' device.

    Args:
        networks: The networks, with their priors set.
        samples: The simulation's and the data's rows, in random order. The first rows are held out for validation.
        config: Provides the steps, batch size, learning rate and validation fraction.
        seed: Seeds the initial weights.
        differs: For each coordinate, whether an earlier test found that the samples differ in it.
        progress: Whether to show a progress bar.

    Returns:
        The loss history, and for each coordinate whether it keeps its dependence on the switch.
    """
    training_samples, validation_samples = _split_samples(samples, config)
    row_count = sum(sample.row_count for sample in training_samples)
    batch_scale = int(np.clip(row_count // 100_000, 1, 4))  # large samples take fewer, larger steps
    default_steps = np.sqrt(STEP_FACTOR * networks.hidden * row_count / batch_scale)
    steps = config.steps or int(np.clip(default_steps, MIN_STEPS, MAX_STEPS))
    batch_size = config.batch_size or BATCH_SIZE * batch_scale
    validation_row_count = sum(sample.row_count for sample in validation_samples)
    rounds = int(np.clip(steps * batch_size / (4 * validation_row_count), MIN_VALIDATION_ROUNDS, MAX_VALIDATION_ROUNDS))
    effective_rows = _compute_effective_rows(training_samples)
    penalty = SPLINE_L2_PENALTY * min(FULL_PENALTY_ROWS / row_count, 1) if networks.fits > 1 else 0.0

    _initialize_weights(networks, seed)
    networks.to(samples[0].weight.device)
    objective = CorrectionObjective(copy.deepcopy(networks), training_samples, batch_size, penalty)
    with tqdm(total=steps, desc="training", unit="step", disable=not progress, mininterval=1) as progress_bar:
        validator = _NetworkValidator(
            networks,
            objective,
            validation_samples,
            validation_steps=range(steps, 0, -max(steps // rounds, 1)),
            tolerance_sigmas=SIGNIFICANCE_SIGMAS if batch_scale > 1 else 1,
            progress_bar=progress_bar,
        )
        _optimize(networks, objective, effective_rows, config.learning_rate, steps, validator=validator)

    uses_switch = _select_switches(networks, validation_samples, differs)
    # Early stopping leaves the few linear terms unconverged, although they cannot overfit, so fine-tune them on all
    # rows. With very many rows they have converged, and these few steps would only add noise.
    if batch_scale == 1 and steps >= MIN_STEPS_FOR_FINE_TUNING:
        objective = CorrectionObjective(copy.deepcopy(networks), samples, FINE_TUNING_BATCH_SIZE, penalty)
        _optimize(networks, objective, effective_rows, 3 * config.learning_rate, FINE_TUNING_STEPS, linear_only=True)
    _remove_switches(networks, uses_switch)
    return validator.history, uses_switch


def compute_trial_losses(networks: Networks, samples: list[Batch], config: Config, seed: int) -> Array:
    """Train for at most TRIAL_STEPS, to compare network sizes.

    Args:
        networks: The networks, which are initialised and trained in place.
        samples: As in `fit_networks`.
        config: As in `fit_networks`.
        seed: Seeds the initial weights.

    Returns:
        The validation losses, of shape (n_networks,).
    """
    training_samples, _ = _split_samples(samples, config)
    _initialize_weights(networks, seed)
    networks.to(samples[0].weight.device)
    objective = CorrectionObjective(copy.deepcopy(networks), training_samples, BATCH_SIZE, 0)
    steps = min(config.steps or TRIAL_STEPS, TRIAL_STEPS)
    _optimize(networks, objective, _compute_effective_rows(training_samples), config.learning_rate, steps)
    return compute_validation_losses(networks, samples, config)


def compute_validation_losses(networks: Networks, samples: list[Batch], config: Config) -> Array:
    """Compute each network's mean loss on the rows that `fit_networks` holds out.

    Args:
        networks: The networks, which are moved to the samples' device.
        samples: As in `fit_networks`.
        config: Provides the validation fraction.

    Returns:
        The losses, of shape (n_networks,).
    """
    _, validation_samples = _split_samples(samples, config)
    networks.to(samples[0].weight.device)
    row_losses = [_compute_row_losses(networks, sample) for sample in validation_samples]
    losses, _ = _compute_mean_and_error(row_losses, validation_samples)
    return losses.cpu().numpy()


class _NetworkValidator:
    """Early stopping for each network separately, since each has its own term in the loss.

    It accepts the latest weights whose loss is within `tolerance_sigmas` standard errors of the best. The very best
    weights are those that happen to suit the validation rows, which are too few to resolve a small, real difference.
    """

    def __init__(
        self,
        networks: Networks,
        objective: CorrectionObjective,
        samples: list[Batch],
        *,
        validation_steps: range,
        tolerance_sigmas: float,
        progress_bar: tqdm,
    ) -> None:
        self.history = LossHistory()
        self._networks = networks
        self._objective = objective
        self._samples = samples
        self._validation_steps = validation_steps
        self._tolerance_sigmas = tolerance_sigmas
        self._progress_bar = progress_bar
        self._best_row_losses = [_compute_row_losses(networks, sample) for sample in samples]

    def is_due(self, step_count: int) -> bool:
        """Return whether `step_count` is one of the validation steps."""
        return step_count in self._validation_steps

    def validate(self, progress: Progress) -> ValidationResult:
        """Compare each network with its best state, row by row, and record the losses."""
        row_losses = [_compute_row_losses(self._networks, sample) for sample in self._samples]
        differences = [current - best for current, best in zip(row_losses, self._best_row_losses, strict=True)]
        increase, error = _compute_mean_and_error(differences, self._samples)
        is_improved = increase < 0
        for current, best in zip(row_losses, self._best_row_losses, strict=True):
            best[is_improved] = current[is_improved]

        network_losses, _ = _compute_mean_and_error(row_losses, self._samples)
        loss = float(network_losses.sum()) / self._networks.fits
        self._record_losses(progress.steps, loss)
        return ValidationResult(loss, bool(is_improved.any()), increase < self._tolerance_sigmas * error)

    def _record_losses(self, step_count: int, validation_loss: float) -> None:
        previous_step_count = self.history.steps[-1] if self.history.steps else 0
        interval = step_count - previous_step_count
        self.history.steps.append(step_count)
        self.history.training_loss.append(self._objective.pop_loss_sum() / interval / self._networks.fits)
        self.history.validation_loss.append(validation_loss)
        self._progress_bar.set_postfix(loss=f"{validation_loss:.4f}", refresh=False)
        self._progress_bar.update(interval)


def _optimize(
    averaged_networks: Networks,
    objective: CorrectionObjective,
    effective_rows: float,
    peak_learning_rate: float,
    steps: int,
    *,
    validator: _NetworkValidator | None = None,
    linear_only: bool = False,
) -> None:
    """Optimize `objective.networks`, and leave their running average, which is less noisy, in `averaged_networks`."""
    averaging = WeightAveraging(
        dict(averaged_networks.named_parameters()),
        lambda step_index: AVERAGING_EXPONENT / (step_index + AVERAGING_EXPONENT),
    )
    with use_one_torch_thread():
        run_training(
            build_train_step(objective, effective_rows, linear_only=linear_only),
            dict(objective.networks.named_parameters()),
            Schedule(peak_learning_rate=peak_learning_rate, warmup_steps=WARMUP_STEPS, steps=steps),
            averaging=averaging,
            validator=validator,
            early_stopping_rounds=EARLY_STOPPING_ROUNDS,
        )


def _split_samples(samples: list[Batch], config: Config) -> tuple[list[Batch], list[Batch]]:
    """Return the training rows and the validation rows of each sample."""
    training_samples, validation_samples = [], []
    for sample in samples:
        split_index = int(np.clip(config.validation_fraction * sample.row_count, 10, MAX_VALIDATION_ROWS))
        validation_samples.append(sample.slice_rows(0, split_index))
        training_samples.append(sample.slice_rows(split_index, sample.row_count))
    return training_samples, validation_samples


def _compute_effective_rows(samples: list[Batch]) -> float:
    return min(compute_effective_size(sample.weight.cpu().numpy()) for sample in samples)


def _initialize_weights(networks: Networks, seed: int) -> None:
    """Randomize the hidden layers. The last layer and the switch stay at 0, so the flow starts as the identity."""
    weights = networks.get_weight_views()
    fan_in = networks.autoregressive_mask.sum(dim=2, keepdim=True).clamp(min=1)
    standard_deviations = {
        "weight1": networks.autoregressive_mask / fan_in.sqrt(),
        "bias1": 0.5,
        "weight2": networks.hidden**-0.5,
    }
    generator = torch.Generator().manual_seed(seed)
    for name, standard_deviation in standard_deviations.items():
        weights[name].copy_(torch.randn(weights[name].shape, generator=generator) * standard_deviation)


def _compute_row_losses(networks: Networks, sample: Batch, switch: float | None = None) -> Tensor:
    """Return the float64 losses (n_networks, n_rows). `switch`, if set, replaces the rows' switch."""
    is_cpu = sample.weight.is_cpu

    @torch.no_grad()
    def compute_block(rows: slice) -> Tensor:
        batch = sample.slice_rows(rows.start, rows.stop)
        if switch is not None:
            context = torch.cat([torch.full_like(batch.context[:1], switch), batch.context[1:]])
            batch = batch._replace(context=context)
        if is_cpu:
            return fused_loss.compute_losses(networks, batch)
        return compute_losses(networks, batch)

    block_losses = map_blocks(compute_block, sample.row_count, VALIDATION_BLOCK_ROWS, None if is_cpu else 1)
    return torch.cat(block_losses, dim=1).double()


def _compute_mean_and_error(values: list[Tensor], samples: list[Batch]) -> tuple[Tensor, Tensor]:
    """Return the average of the two samples' weighted means over the last axis, and its standard error."""
    means, variances = [], []
    for sample_values, sample in zip(values, samples, strict=True):
        terms = sample_values * sample.weight
        means.append(terms.mean(-1))
        variances.append(terms.var(-1) / sample.row_count)
    return (means[0] + means[1]) / 2, (variances[0] + variances[1]).sqrt() / 2


def _select_switches(networks: Networks, validation_samples: list[Batch], differs: list[bool]) -> list[bool]:
    """Return False for each coordinate whose switch has fitted only noise, and would change values needlessly.

    The validation rows may show a difference that the tests before the fit do not cover. The test statistic is the mean
    of tanh(loss with the wrong switch - loss with the right one), which is bounded so that no single row dominates.
    """
    row_statistics = []
    for switch, sample in enumerate(validation_samples):
        log_ratios = _compute_row_losses(networks, sample, 1 - switch) - _compute_row_losses(networks, sample, switch)
        log_ratios = log_ratios.view(networks.fits, len(differs), -1).mean(dim=0)
        joint_log_ratio = log_ratios.sum(dim=0, keepdim=True)
        row_statistics.append(torch.cat([log_ratios, joint_log_ratio]).tanh())
    statistic, error = _compute_mean_and_error(row_statistics, validation_samples)
    samples_differ = any(differs) or bool(statistic[-1] > SIGNIFICANCE_SIGMAS * error[-1])
    if not samples_differ:
        return [False] * len(differs)
    is_significant = (statistic > 2 * error)[:-1]
    return (torch.tensor(differs, device=error.device) | is_significant).tolist()


def _remove_switches(networks: Networks, uses_switch: list[bool]) -> None:
    """Make the networks of the coordinates that do not use the switch identical for both samples."""
    is_unused = ~torch.tensor(uses_switch * networks.fits, device=networks.prior.device)
    for name, weight in networks.get_weight_views().items():
        if name.startswith("switch"):
            weight[is_unused] = 0
    networks.prior[:, is_unused] = networks.prior[:, is_unused].logsumexp(0)
