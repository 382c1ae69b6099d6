"""Split the stored jets into a validation set and random training batches."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import PT
from flowmorph.jets.flows.conditions.layout import make_flow_conditions, make_flow_particles
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.train.store import BUCKET_CAPACITIES, JetStore

VALIDATION_FRACTION, MAX_VALIDATION_JETS = 0.1, 4000
SEQUENTIAL_BATCH_SLOTS = 3840  # jets × particle slots
MAX_SEQUENTIAL_BATCH_SIZE, COUPLING_BATCH_SIZE = 256, 512  # jets
BATCH_SIZE_MULTIPLE = 32  # the largest SIMD width
PT_JITTER = 5e-4  # the relative rounding error of a 10-bit mantissa
_GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


class Batch(NamedTuple):
    """The first two arguments of a flow's `compute_loss`."""

    particles: Array  # (n_jets, n_slots, n_columns)
    conditions: Array  # (n_conditions, n_jets)


class Batches:
    """Samples training jets uniformly. A step's batch depends only on the seed and the step index.

    A batch of the sequential flow comes from one bucket of the store, so that little of it is padding. The bucket
    follows the golden-ratio low-discrepancy sequence, so that any few steps represent all buckets in proportion.

    Args:
        store: The jets.
        header: The model's header.
        seed: Seeds the split and the batches.
        batch_scale: A factor on the batch size.

    Attributes:
        validation: The held-out jets, in batches.
        validation_jet_count: The number of held-out jets.
        mean_batch_size: The mean number of jets in a training batch.
    """

    def __init__(self, store: JetStore, header: JetHeader, seed: int, batch_scale: int = 1) -> None:
        self._store = store
        self._header = header
        self._seed = seed
        rng = np.random.default_rng(seed)
        self.validation_jet_count = min(int(VALIDATION_FRACTION * len(store)), MAX_VALIDATION_JETS)
        self._validation_indices = np.sort(rng.choice(len(store), self.validation_jet_count, replace=False))

        if header.is_sequential:
            bucket_edges = np.cumsum([0, *store.bucket_sizes])
            self._slot_counts = np.minimum(BUCKET_CAPACITIES, header.particles)
            multiples = np.rint(SEQUENTIAL_BATCH_SLOTS / BATCH_SIZE_MULTIPLE / self._slot_counts).astype(int)
            batch_sizes = np.clip(BATCH_SIZE_MULTIPLE * multiples, BATCH_SIZE_MULTIPLE, MAX_SEQUENTIAL_BATCH_SIZE)
        else:  # a coupling flow has a fixed number of slots, so all jets form one bucket
            bucket_edges = np.array([0, len(store)])
            self._slot_counts = np.array([header.particles])
            batch_sizes = np.array([COUPLING_BATCH_SIZE])
        self._batch_sizes = batch_sizes * batch_scale

        validation_edges = np.searchsorted(self._validation_indices, bucket_edges)
        self._training_edges = bucket_edges - validation_edges  # in a numbering of the training jets alone
        self._cumulative_batch_counts = np.cumsum(np.diff(self._training_edges) / self._batch_sizes)  # in an epoch
        self.mean_batch_size = round(self._training_edges[-1] / self._cumulative_batch_counts[-1])

        self.validation: list[Batch] = []
        for bucket, indices in enumerate(np.split(self._validation_indices, validation_edges[1:-1])):
            if len(indices):
                for batch_indices in np.array_split(indices, math.ceil(len(indices) / self._batch_sizes[bucket])):
                    self.validation.append(self._read_batch(batch_indices, self._slot_counts[bucket], rng))

    def training(self, step_index: int) -> Batch:
        """Return the training batch of the step `step_index`."""
        position = step_index * _GOLDEN_RATIO_CONJUGATE % 1 * self._cumulative_batch_counts[-1]
        bucket = np.searchsorted(self._cumulative_batch_counts, position, side="right")
        start, stop = self._training_edges[bucket : bucket + 2]
        rng = np.random.default_rng([self._seed, step_index])
        training_indices = rng.integers(start, stop, self._batch_sizes[bucket])
        # An index in the store also counts the validation jets before it.
        preceding_training_counts = self._validation_indices - np.arange(self.validation_jet_count)
        store_indices = training_indices + np.searchsorted(preceding_training_counts, training_indices, side="right")
        return self._read_batch(store_indices, self._slot_counts[bucket], rng)

    def _read_batch(self, indices: Array, slot_count: int, rng: np.random.Generator) -> Batch:
        jets, values = self._store.read_jets(indices, slot_count)
        # The store sorts the jets by bucket, and the mass constraint uses only a batch's first jets, so shuffle them.
        order = np.argsort(np.arange(len(jets)) * _GOLDEN_RATIO_CONJUGATE % 1)
        particles = make_flow_particles(self._header, jets)[order]
        if self._header.is_sequential:
            # Rounded pTs have ties, which the flow would fit with a spike whose gradients dominate all others.
            particles[..., PT] *= 1 + PT_JITTER * rng.uniform(-1, 1, particles.shape[:2])
            particles = np.take_along_axis(particles, np.argsort(-particles[..., PT, None], axis=1), axis=1)
        return Batch(particles, make_flow_conditions(self._header, values)[:, order])
