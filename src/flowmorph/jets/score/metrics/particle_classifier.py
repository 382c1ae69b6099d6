"""A small particle-level classifier, which detects differences between samples that jet observables miss.

Each particle averages a pair network over its `NEIGHBOUR_COUNT` nearest neighbours. A particle network follows, and
its unweighted and pT-weighted sums over the jet give the logits. The particle types, and the jet pT and eta, are
inputs if all samples have them.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import PT
from flowmorph.jets.data.particle_types import get_particle_type_features
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.score.metrics.distances import Measurement
from flowmorph.runtime.threads import split_into_blocks
from flowmorph.stats.two_sample import compute_roc, round_mantissa

NEIGHBOUR_COUNT = 3
HIDDEN_WIDTH = 48
PAIR_WIDTH = 24
MANTISSA_BITS = 10  # all inputs are rounded to this, so that the precision of a file format cannot identify a sample

BATCH_SIZE = 128
LEARNING_RATE = 6e-3
EPOCH_COUNT = 16
MIN_STEPS = 60
MAX_STEPS = 3000
VALIDATION_COUNT = 4
TRAINING_FRACTION = 0.6
VALIDATION_FRACTION = 0.1  # the remaining jets are the test set, which gives the AUC

# The kinematic inputs of a particle. They are followed by any type features, and then by any jet eta and jet pT.
KINEMATIC_INPUT_COUNT = 6
ETA_INPUT, PHI_INPUT, RADIUS_INPUT, LOG_RADIUS_INPUT, LOG_PT_INPUT, PT_INPUT = range(KINEMATIC_INPUT_COUNT)
# These factors, and the offsets of the logarithms, bring the inputs to order 1.
ANGLE_SCALE = 8
PT_SCALE = 10
SEPARATION_INPUT_COUNT = 3  # of a pair: the logarithms of ΔR, |Δeta| and |Δphi|
PAIRS_PER_BLOCK = 1 << 18  # in the neighbour search


class ParticleBatch(NamedTuple):
    """The network inputs for a batch of jets."""

    inputs: Tensor  # (n_particles, n_inputs)
    pair_inputs: Tensor  # (NEIGHBOUR_COUNT, n_particles, n_pair_inputs)
    jet_index: Tensor  # (n_particles,), the index of each particle's jet in the batch


class ParticleDataset:
    """The network inputs of all particles, stored without padding.

    Args:
        samples: the samples, whose jets are concatenated and indexed in this order.

    Attributes:
        counts: `(n_jets,)`, the multiplicity of each jet.
        offsets: `(n_jets,)`, the index of each jet's first particle.
        inputs: `(n_particles, n_inputs)`.
        pair_columns: the inputs that the pair network takes from both particles.
        eta_odd_columns: the inputs that change sign under a reflection in eta.
        neighbours: `(n_particles, NEIGHBOUR_COUNT)`, as indices within the particle's jet.
    """

    def __init__(self, samples: Sequence[Jets]) -> None:
        jets = Jets.joined(samples)
        is_particle = jets.particles[..., PT] > 0
        self.counts = torch.from_numpy(is_particle.sum(axis=1))
        self.offsets = self.counts.cumsum(dim=0) - self.counts
        eta, phi, pt = torch.from_numpy(round_mantissa(jets.particles[is_particle], MANTISSA_BITS)).T
        radius = torch.hypot(eta, phi)
        columns = [
            ANGLE_SCALE * eta,
            ANGLE_SCALE * phi,
            ANGLE_SCALE * radius,
            (radius + 1e-4).log() + 3,
            (pt + 1e-6).log() + 4,
            PT_SCALE * pt,
        ]
        if jets.pdg_id is not None:
            pdg_ids, type_index = np.unique_inverse(jets.pdg_id[is_particle])
            columns.extend(torch.from_numpy(get_particle_type_features(pdg_ids.tolist())[:, type_index]))
        self.pair_columns = [LOG_PT_INPUT, *range(KINEMATIC_INPUT_COUNT, len(columns))]
        self.eta_odd_columns = [ETA_INPUT]
        if jets.pt is not None and jets.eta is not None:
            self.eta_odd_columns.append(len(columns))
            for jet_values in (jets.eta, 2 * np.log(jets.pt / np.median(jets.pt))):
                rounded = torch.from_numpy(round_mantissa(jet_values, MANTISSA_BITS))
                columns.append(rounded.repeat_interleave(self.counts))
        self.inputs = torch.stack(columns, dim=1)
        self.neighbours = self._find_neighbours(eta, phi)

    def get_batch(self, jet_indices: Tensor) -> ParticleBatch:
        """Gather the inputs of the jets `jet_indices` into new tensors."""
        counts = self.counts[jet_indices]
        jet_index = torch.repeat_interleave(counts)
        batch_offsets = (counts.cumsum(dim=0) - counts)[jet_index]
        rows = self.offsets[jet_indices][jet_index] + torch.arange(len(jet_index)) - batch_offsets
        inputs = self.inputs[rows]
        neighbours = self.neighbours[rows].T + batch_offsets

        delta_eta = (inputs[:, ETA_INPUT][neighbours] - inputs[:, ETA_INPUT]) / ANGLE_SCALE
        delta_phi = (inputs[:, PHI_INPUT][neighbours] - inputs[:, PHI_INPUT]) / ANGLE_SCALE
        separations = [
            (torch.hypot(delta_eta, delta_phi) + 1e-5).log() + 4.5,
            (delta_eta.abs() + 1e-4).log() + 5,
            (delta_phi.abs() + 1e-4).log() + 5,
        ]
        features = inputs[:, self.pair_columns]
        pair_inputs = torch.cat(
            [torch.stack(separations, dim=2), features[neighbours], features.expand(NEIGHBOUR_COUNT, -1, -1)], dim=2
        )
        return ParticleBatch(inputs, pair_inputs, jet_index)

    def _find_neighbours(self, eta: Tensor, phi: Tensor) -> Tensor:
        """Find the nearest neighbours in ΔR. In a jet with too few particles, a particle is its own neighbour."""
        neighbours = torch.empty(len(eta), NEIGHBOUR_COUNT, dtype=torch.uint8)
        for count in set(self.counts.tolist()) - {0}:
            ranks = torch.arange(NEIGHBOUR_COUNT).clamp(max=count - 1)
            for offsets in self.offsets[self.counts == count].split(PAIRS_PER_BLOCK // count**2):
                rows = offsets[:, None] + torch.arange(count)
                delta_eta = eta[rows][:, :, None] - eta[rows][:, None]
                delta_phi = phi[rows][:, :, None] - phi[rows][:, None]
                # The diagonal term ranks each particle after all others.
                squared_distances = delta_eta.square() + delta_phi.square() + 1e3 * torch.eye(count)
                nearest = squared_distances.topk(min(NEIGHBOUR_COUNT, count), largest=False).indices
                neighbours[rows] = nearest[..., ranks].to(torch.uint8)
        return neighbours


class ParticleClassifier(nn.Module):
    """The network that the module's docstring describes.

    Args:
        dataset: determines the number of inputs, and the mean multiplicity that normalises the unweighted sum.
        class_count: the number of classes.
    """

    def __init__(self, dataset: ParticleDataset, class_count: int) -> None:
        super().__init__()
        self.pair_network = _make_mlp(SEPARATION_INPUT_COUNT + 2 * len(dataset.pair_columns), PAIR_WIDTH, PAIR_WIDTH)
        self.particle_network = _make_mlp(dataset.inputs.shape[1] + PAIR_WIDTH, HIDDEN_WIDTH, HIDDEN_WIDTH)
        pooled_width = 2 * HIDDEN_WIDTH
        self.jet_network = nn.Sequential(_make_mlp(pooled_width, pooled_width), nn.Linear(pooled_width, class_count))
        self._mean_multiplicity = float(dataset.counts.float().mean())

    def forward(self, dataset: ParticleDataset, jet_indices: Tensor, *, augment: bool = False) -> Tensor:
        """Return the logits `(n_jets, n_classes)`. `augment` reflects each jet in eta and in phi at random."""
        inputs, pair_inputs, jet_index = dataset.get_batch(jet_indices)
        jet_count = len(jet_indices)
        if augment:
            signs = (torch.randint(2, (jet_count, 2)) * 2 - 1)[jet_index]
            inputs[:, dataset.eta_odd_columns] *= signs[:, :1]
            inputs[:, PHI_INPUT] *= signs[:, 1]
        hidden = self.particle_network(torch.cat([inputs, self.pair_network(pair_inputs).mean(dim=0)], dim=1))
        pooled = [
            hidden.new_zeros(jet_count, HIDDEN_WIDTH).index_add(0, jet_index, hidden * weight)
            for weight in (1 / self._mean_multiplicity, inputs[:, PT_INPUT, None] / PT_SCALE)
        ]
        logits: Tensor = self.jet_network(torch.cat(pooled, dim=1))
        return logits

    @torch.no_grad()
    def predict_logits(self, dataset: ParticleDataset, jet_indices: Tensor) -> Tensor:
        """Evaluate `forward` in batches, without gradients."""
        blocks = split_into_blocks(len(jet_indices), 2 * BATCH_SIZE)
        return torch.cat([self(dataset, jet_indices[block]) for block in blocks])


@torch.enable_grad()  # type: ignore[no-untyped-call, unused-ignore]
def fit_classifier(
    dataset: ParticleDataset, labels: Tensor, training_indices: Tensor, validation_indices: Tensor, seed: int
) -> ParticleClassifier:
    """Train a classifier with AdamW and a one-cycle schedule.

    Args:
        dataset: the inputs of all jets.
        labels: `(n_jets,)`, the class index of each jet.
        training_indices: the jets to train on.
        validation_indices: the held-out jets that select the checkpoint.
        seed: the random seed. torch's global random state is not changed.

    Returns:
        The checkpoint with the lowest validation loss.
    """
    step_count = min(max(EPOCH_COUNT * len(training_indices) // BATCH_SIZE, MIN_STEPS), MAX_STEPS)
    validation_interval = math.ceil(step_count / VALIDATION_COUNT)
    checkpoints = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = ParticleClassifier(dataset, int(labels.max()) + 1)
        optimizer = torch.optim.AdamW(network.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=step_count, pct_start=0.1)
        for remaining_steps in reversed(range(step_count)):
            batch = training_indices[torch.randint(len(training_indices), (BATCH_SIZE,))]
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(dataset, batch, augment=True), labels[batch]).backward()
            optimizer.step()
            schedule.step()
            if remaining_steps % validation_interval == 0:
                logits = network.predict_logits(dataset, validation_indices)
                validation_loss = float(nn.functional.cross_entropy(logits, labels[validation_indices]))
                checkpoints.append((validation_loss, copy.deepcopy(network)))
    _, best_network = min(checkpoints, key=lambda checkpoint: checkpoint[0])
    return best_network


def compute_two_sample_auc(first: Jets, second: Jets, seed: int) -> Measurement:
    """Run a classifier two-sample test on equally many jets from the end of each sample.

    Jets with the same index are in the same split, because a jet that was generated at the pT and eta of a reference
    jet shares those inputs with it.

    Args:
        first: one sample.
        second: the other sample.
        seed: the random seed of the splits and the training.

    Returns:
        The AUC on the test split, with DeLong's error.
    """
    jet_count = min(len(first), len(second))
    dataset = ParticleDataset([first[-jet_count:], second[-jet_count:]])
    labels = torch.arange(2 * jet_count) // jet_count
    order = torch.from_numpy(np.random.default_rng(seed).permutation(jet_count))
    boundaries = [int(TRAINING_FRACTION * jet_count), int((TRAINING_FRACTION + VALIDATION_FRACTION) * jet_count)]
    training, validation, test = (torch.cat([split, split + jet_count]) for split in order.tensor_split(boundaries))
    logits = fit_classifier(dataset, labels, training, validation, seed).predict_logits(dataset, test)
    return compute_auc((logits[:, 1] - logits[:, 0]).numpy(), labels[test].numpy() > 0)


def compute_auc(scores: Array, is_positive: Array) -> Measurement:
    """Compute the AUC of unweighted classifier `scores` for the boolean labels `is_positive`, with DeLong's error."""
    auc, error, _ = compute_roc(scores, is_positive, np.ones(len(scores)))
    return Measurement(auc, error)


def _make_mlp(*widths: int) -> nn.Sequential:
    """Return linear layers of these widths, each followed by a ReLU."""
    network = nn.Sequential()
    for input_width, output_width in pairwise(widths):
        network.append(nn.Linear(input_width, output_width))
        network.append(nn.ReLU(inplace=True))
    return network
