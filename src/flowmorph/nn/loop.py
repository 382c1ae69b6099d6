"""The training loop: learning rate schedule, weight averaging, validation, early stopping and checkpoints."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flowmorph.nn.train_step import TrainStep

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 60.0


@dataclass
class Progress:
    """The loop's counters. The field names are keys of a checkpoint file."""

    steps: int = 0
    seconds: float = 0.0
    best_step: int = 0  # the step of the last validation that was an improvement
    best_loss: float = 1e30  # the loss of that validation
    rounds_without_improvement: int = 0


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The length of a training, and a learning rate with linear warm-up and linear decay.

    Attributes:
        peak_learning_rate: The learning rate between the warm-up and the decay.
        warmup_steps: The number of steps over which the learning rate rises.
        decay_fraction: The final fraction of the training over which the learning rate falls to 0.
        steps: The number of steps, or None to train for `seconds`.
        seconds: The training time on `clock`. It applies only if `steps` is None.
        clock: Returns the time in seconds.
    """

    peak_learning_rate: float
    warmup_steps: int
    decay_fraction: float = 1.0
    steps: int | None
    seconds: float = math.inf
    clock: Callable[[], float] = time.monotonic

    def get_completed_fraction(self, progress: Progress) -> float:
        """Return the fraction of the steps, or of the time, that `progress` has used."""
        if self.steps is None:
            return progress.seconds / self.seconds
        return progress.steps / self.steps

    def get_learning_rate(self, progress: Progress) -> float:
        """Return the learning rate of the step that follows `progress`."""
        warmup_factor = (progress.steps + 1) / self.warmup_steps
        decay_factor = (1 - self.get_completed_fraction(progress)) / self.decay_fraction
        return self.peak_learning_rate * min(warmup_factor, 1, decay_factor)


class WeightAveraging(NamedTuple):
    """A running average of the weights: after each step, average += get_coefficient(step_index) (weight - average)."""

    averages: Mapping[str, Tensor]  # with the keys and shapes of the weights
    get_coefficient: Callable[[int], float]


class ValidationResult(NamedTuple):
    """The outcome of one validation round."""

    loss: float
    is_improvement: bool
    # Which current weights replace the best ones: a boolean scalar, or a mask over the first axis of every weight.
    is_accepted: Tensor


class Validator(Protocol):
    """Evaluates the model on held-out data."""

    def is_due(self, step_count: int) -> bool:
        """Return whether to validate after `step_count` steps, which may be 0. The last step is always validated."""

    def validate(self, progress: Progress) -> ValidationResult:
        """Evaluate the current weights, or their averages."""


class CheckpointFile(Protocol):
    """Stores the state of an unfinished training."""

    @property
    def path(self) -> Path:
        """The file's path."""

    def save(self, progress: Progress, tensors: Mapping[str, Tensor]) -> None:
        """Write `progress` and `tensors`."""

    def restore(self, tensors: Mapping[str, Tensor]) -> Progress:
        """Overwrite `tensors` in place and return the progress, if the file exists. Otherwise return `Progress()`."""


def run_training(
    train_step: TrainStep,
    weights: Mapping[str, Tensor],
    schedule: Schedule,
    *,
    averaging: WeightAveraging | None = None,
    validator: Validator | None = None,
    early_stopping_rounds: float = math.inf,
    checkpoint: CheckpointFile | None = None,
) -> Progress:
    """Train until the schedule ends or the validation loss stops improving.

    The result is left in `averaging.averages` if there is averaging, and otherwise in `weights`. With a validator it
    is the last accepted state of those tensors, and without one their final state.

    Args:
        train_step: Takes one optimization step.
        weights: The tensors that `train_step` updates, by name.
        schedule: The length of the training and the learning rate.
        averaging: An optional running average of `weights`.
        validator: Selects the final weights.
        early_stopping_rounds: The number of consecutive validations without improvement that ends the training.
        checkpoint: The file to resume from. It is saved every CHECKPOINT_INTERVAL_SECONDS and on KeyboardInterrupt.

    Returns:
        The final counters.
    """
    weights = {name: weight.detach() for name, weight in weights.items()}
    results = weights
    state = weights | train_step.optimizer.state
    if averaging:
        results = {name: average.detach() for name, average in averaging.averages.items()}
        state |= {f"average.{name}": average for name, average in results.items()}
    best_results = {name: tensor.clone() for name, tensor in results.items()}
    state |= {f"best.{name}": tensor for name, tensor in best_results.items()}

    progress = checkpoint.restore(state) if checkpoint else Progress()
    if progress.steps:
        log.info("resuming after %d steps and %.1f minutes", progress.steps, progress.seconds / 60)
    start_time = schedule.clock() - progress.seconds
    last_save_seconds = progress.seconds

    try:
        if validator and progress.steps == 0 and validator.is_due(0):
            _validate(validator, progress, results, best_results)
        while (
            schedule.get_completed_fraction(progress) < 1
            and progress.rounds_without_improvement < early_stopping_rounds
        ):
            train_step(progress.steps, schedule.get_learning_rate(progress))
            if averaging:
                coefficient = averaging.get_coefficient(progress.steps)
                for name, average in results.items():
                    average.lerp_(weights[name], coefficient)
            progress.steps += 1
            if validator and validator.is_due(progress.steps):
                _validate(validator, progress, results, best_results)
            progress.seconds = schedule.clock() - start_time
            if checkpoint and progress.seconds - last_save_seconds >= CHECKPOINT_INTERVAL_SECONDS:
                checkpoint.save(progress, state)
                last_save_seconds = progress.seconds
    except KeyboardInterrupt:
        if checkpoint:
            checkpoint.save(progress, state)
            log.warning("interrupted: the same command resumes from %s", checkpoint.path)
        raise

    if validator:
        if not validator.is_due(progress.steps):
            _validate(validator, progress, results, best_results)
        for name, tensor in results.items():
            tensor.copy_(best_results[name])
    return progress


def _validate(
    validator: Validator, progress: Progress, weights: Mapping[str, Tensor], best_weights: Mapping[str, Tensor]
) -> None:
    """Run one validation round, and update `progress` and `best_weights` in place."""
    result = validator.validate(progress)
    if result.is_improvement:
        progress.best_step = progress.steps
        progress.best_loss = result.loss
        progress.rounds_without_improvement = 0
    else:
        progress.rounds_without_improvement += 1
    for name, weight in weights.items():
        best_weights[name][result.is_accepted] = weight[result.is_accepted]


@contextmanager
def use_one_torch_thread() -> Iterator[None]:
    """Run torch's CPU operations on one thread, so that the order of their sums is independent of the thread count."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
