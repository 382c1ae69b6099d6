"""Fit a jet flow with the loop in `nn/loop.py`."""

from __future__ import annotations

import logging
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from flowmorph._compat.torch import has_native_bfloat16
from flowmorph.errors import FlowmorphError
from flowmorph.jets.data.kinematics import ETA, PHI, PT
from flowmorph.jets.flows.reference import JetFlow
from flowmorph.jets.model.header import CENTROID, JET_ETA
from flowmorph.jets.train.batches import Batch, Batches
from flowmorph.jets.train.checkpoint import Checkpoint
from flowmorph.nn.loop import Progress, Schedule, ValidationResult, run_training
from flowmorph.nn.soap import Soap
from flowmorph.nn.train_step import TrainStep

log = logging.getLogger(__name__)

WEIGHT_DECAY = 0.01
MAX_GRADIENT_NORM = 1.0
TRAINING_JETS_PER_VALIDATION_JET = 25  # sets the interval between two validations
MIN_VALIDATION_INTERVAL = 10  # steps


def fit_flow(
    flow: JetFlow, batches: Batches, schedule: Schedule, checkpoint: Checkpoint | None, *, reflect: bool, seed: int
) -> Progress:
    """Minimize `flow.compute_loss`, and leave the flow with the weights that had the lowest validation loss.

    Args:
        flow: The flow, on the device on which to train.
        batches: The training and validation jets.
        schedule: The length of the training and the learning rate.
        checkpoint: The file to resume from and to save to, if any.
        reflect: Whether to augment the jets with random reflections in eta and phi.
        seed: Seeds the reflections and the loss's noise.

    Returns:
        The loop's final counters.

    Raises:
        FlowmorphError: If no validation loss was finite.
    """
    progress = run_training(
        TrainStep(JetObjective(flow, batches, reflect=reflect, seed=seed), build_optimizer(flow)),
        dict(flow.layers.named_parameters()),
        schedule,
        validator=_FlowValidator(flow, batches, seed),
        checkpoint=checkpoint,
    )
    if progress.best_loss == Progress.best_loss:
        raise FlowmorphError(f"the validation loss was never finite in {progress.steps} steps, so there is no model.")
    return progress


def build_optimizer(flow: JetFlow) -> Soap:
    """Build the optimizer of `flow`, with one group for each shape of weight."""
    weights_by_shape = defaultdict(list)
    for weight in flow.layers.parameters():
        weights_by_shape[weight.shape].append(weight)
    return Soap(weights_by_shape.values(), [(WEIGHT_DECAY, flow.layers.parameters())])


class JetObjective:
    """The loss of a jet flow, for `TrainStep`. Its arguments are those of `fit_flow`.

    A step's jets and noise depend only on the seed and the step index, so that a training can resume exactly.
    """

    def __init__(self, flow: JetFlow, batches: Batches, *, reflect: bool, seed: int) -> None:
        self._flow = flow
        self._batches = batches
        self._reflect = reflect
        self._seed = seed

    def get_batch(self, step_index: int) -> list[Tensor]:
        """Return the arguments of `flow.compute_loss`: the particles, the conditions and the noise."""
        device = _get_device(self._flow)
        particles, conditions = _to_tensors(self._batches.training(step_index), device)
        generator = _create_generator(self._seed, step_index + 1, device)
        if self._reflect:
            signs = torch.randint(2, (len(particles), 1, 2), generator=generator, device=device) * 2 - 1
            particles[..., ETA : PHI + 1] *= signs
            if self._flow.header.is_sequential:
                conditions[CENTROID] *= signs[:, 0, ETA]
                conditions[JET_ETA] *= signs[:, 0, ETA]
        return [particles, conditions, *self._flow.sample_loss_noise(len(particles), generator)]

    def compute_gradients(self, *batch: Tensor) -> None:
        """Set the gradients of `flow.compute_loss(*batch)`, clipped to MAX_GRADIENT_NORM."""
        self._flow.zero_grad()
        with autocast_bfloat16(batch[0].device):
            loss = self._flow.compute_loss(*batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._flow.parameters(), MAX_GRADIENT_NORM)


class _FlowValidator:
    """Accepts the weights with the lowest loss. Step 0 counts, as a warm-started flow may be at its best there."""

    def __init__(self, flow: JetFlow, batches: Batches, seed: int) -> None:
        self._flow = flow
        self._batches = batches
        self._seed = seed
        interval = TRAINING_JETS_PER_VALIDATION_JET * batches.validation_jet_count // batches.mean_batch_size
        self._interval = max(interval, MIN_VALIDATION_INTERVAL)

    def is_due(self, step_count: int) -> bool:
        """Return whether `step_count` is a multiple of the validation interval."""
        return step_count % self._interval == 0

    def validate(self, progress: Progress) -> ValidationResult:
        """Log the validation loss, and compare it with the lowest so far."""
        loss = _compute_validation_loss(self._flow, self._batches, self._seed)
        log.info("step %d, %.1f minutes: validation loss %.4f", progress.steps, progress.seconds / 60, loss)
        is_best = loss < progress.best_loss
        return ValidationResult(loss, is_best, torch.tensor(is_best, device=_get_device(self._flow)))


@torch.no_grad()
def _compute_validation_loss(flow: JetFlow, batches: Batches, seed: int) -> float:
    """Return the mean loss per dimension, with the same noise in every call."""
    device = _get_device(flow)
    generator = _create_generator(seed, 0, device)
    losses, slot_counts = [], []
    for batch in batches.validation:
        noise = flow.sample_loss_noise(len(batch.particles), generator)
        losses.append(flow.compute_loss(*_to_tensors(batch, device), *noise))
        slot_counts.append(batch.particles[..., PT].size)
    return float(np.average(torch.stack(losses).cpu().numpy(), weights=slot_counts))


def _get_device(flow: JetFlow) -> torch.device:
    return next(flow.parameters()).device


def _to_tensors(batch: Batch, device: torch.device) -> list[Tensor]:
    return [torch.tensor(array, device=device) for array in batch]


def _create_generator(seed: int, stream: int, device: torch.device) -> torch.Generator:
    """Return an independent generator for each `stream`: 0 for validation, and 1 + the step index for training."""
    return torch.Generator(device).manual_seed(int(np.random.SeedSequence([seed, stream]).generate_state(1)[0]))


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    """Return an autocast to bfloat16, enabled only if `device` is a CPU that supports it: emulation is slower."""
    is_supported = device.type == "cpu" and has_native_bfloat16()
    return torch.autocast("cpu", torch.bfloat16, enabled=is_supported)
