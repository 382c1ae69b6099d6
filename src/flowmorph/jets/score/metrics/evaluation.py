"""Evaluate each metric between two samples of jets, with its error and its value under the null hypothesis."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flowmorph.aliases import Array
from flowmorph.jets.data.kinematics import PT, compute_mass_and_pt
from flowmorph.jets.data.sample import Jets
from flowmorph.jets.score.metrics import distances, particle_classifier, particlenet
from flowmorph.jets.score.metrics.coverage_mmd import compute_coverage_and_mmd
from flowmorph.jets.score.metrics.distances import (
    Measurement,
    compute_frechet_distance,
    compute_moments,
    compute_wasserstein,
)
from flowmorph.jets.score.metrics.polynomials import W1_COLUMNS, compute_energy_flow_polynomials
from flowmorph.jets.score.metrics.subjettiness import compute_subjettiness
from flowmorph.runtime.devices import run_on_device
from flowmorph.stats.two_sample import run_two_sample_test

# As in Käch et al.
W1_BATCH_SIZE = 10_000
W1_BATCH_COUNT = 5

MATCHING_BATCH_SIZE = 100
MATCHING_BATCH_COUNT = 10
BOOTSTRAP_REPLICA_COUNT = 10

_RowPair = tuple[Array, Array]  # row indices into the reference sample and into the sample that it is compared with


class Observables:
    """A sample of jets, whose observables are computed on first use and cached.

    Args:
        jets: the sample.
        device: "auto", "cpu" or "cuda", for ParticleNet.
    """

    def __init__(self, jets: Jets, device: str = "cpu") -> None:
        self.jets = jets
        self.device = device

    def __len__(self) -> int:
        return len(self.jets)

    @cached_property
    def mass(self) -> Array:
        """The mass of the constituents' sum divided by the jet pT, with shape `(n_jets,)`."""
        mass: Array = compute_mass_and_pt(self.jets.particles)[0]
        return mass

    @cached_property
    def polynomials(self) -> Array:
        """The energy flow polynomials, with shape `(n_jets, 36)`."""
        return compute_energy_flow_polynomials(self.jets.particles)

    @cached_property
    def activations(self) -> Array:
        """The activations of ParticleNet, with shape `(n_jets, 256)`."""
        return run_on_device(
            self.device, lambda device: particlenet.compute_activations(self.jets, device.name), engine="torch"
        )

    @cached_property
    def substructure(self) -> Array:
        """The polynomials followed by the columns of `compute_subjettiness`, as float32 `(n_jets, 43)`."""
        return np.column_stack([self.polynomials, compute_subjettiness(self.jets.particles)]).astype(np.float32)

    def get_constituents(self, rows: Array | slice = slice(None)) -> Array:
        """Return (eta_rel, phi_rel, pt_rel) of the jets `rows`, with shape `(3, n_particles)` and without padding."""
        particles = self.jets.particles[rows].reshape(-1, 3)
        return particles.compress(particles[:, PT] > 0, axis=0).T


@dataclass(frozen=True)
class SamplePair:
    """Two samples of jets, with a method `compute_<name>` for each metric.

    Attributes:
        reference: the reference sample.
        generated: the generated sample.
        seed: the random seed. Each metric restarts from it, so a result does not depend on the other metrics.
        under_null: whether to evaluate the metrics under the null hypothesis, which gives their floors. Both samples
            are then bootstrap replicas of the reference, at the sizes of the two samples. Such replicas differ as two
            independent samples from one distribution do.
        w1_batch: the number of jets in a batch of W1M, W1P and W1EFP.
    """

    reference: Observables
    generated: Observables
    seed: int
    under_null: bool = False
    w1_batch: int = W1_BATCH_SIZE

    def compute_w1m(self) -> Measurement:
        """Compute the 1-Wasserstein distance (W1) between the relative masses, in batches."""
        return self._compute_batched_w1(lambda sample, rows: sample.mass[None, rows])

    def compute_w1m_all(self) -> Measurement:
        """Compute W1 between the relative masses of all jets, without batches."""
        return self._bootstrap_metric(
            compute_wasserstein, self.reference.mass, self._candidate.mass, 2 * BOOTSTRAP_REPLICA_COUNT
        )

    def compute_w1p(self) -> Measurement:
        """Compute the mean W1 of the particles' relative eta, phi and pT."""
        return self._compute_batched_w1(Observables.get_constituents)

    def compute_w1efp(self) -> Measurement:
        """Compute the mean W1 of five energy flow polynomials."""
        return self._compute_batched_w1(lambda sample, rows: sample.polynomials[rows, W1_COLUMNS].T)

    def compute_fpnd(self) -> Measurement:
        """Compute the Fréchet ParticleNet distance, between Gaussians fitted to the activations of the two samples."""

        def compute_distance(first: Array, second: Array) -> float:
            return compute_frechet_distance(compute_moments(first), compute_moments(second))

        return self._bootstrap_metric(
            compute_distance, self.reference.activations, self._candidate.activations, BOOTSTRAP_REPLICA_COUNT
        )

    def compute_fpnd_jetnet(self, class_name: str) -> Measurement:
        """Compute the FPND against JetNet's class "g", "q" or "t". Its floor is that of the reference sample."""
        jetnet_moments = particlenet.load_jetnet_moments(class_name)
        activations = self._candidate.activations

        def compute_distance(sample: Array) -> float:
            return compute_frechet_distance(jetnet_moments, compute_moments(sample))

        rng = np.random.default_rng(self.seed)
        replica_rows = rng.integers(len(activations), size=(BOOTSTRAP_REPLICA_COUNT, len(activations)))
        replicas = Measurement.from_batches([compute_distance(activations[rows]) for rows in replica_rows])
        return Measurement(compute_distance(activations), replicas.error)

    def compute_cov_and_mmd(self) -> tuple[Measurement, Measurement]:
        """Compute the coverage and the minimum matching distance, in batches."""
        reference = self.reference.jets.particles
        candidate = self._candidate.jets.particles
        batches = self._draw_rows(MATCHING_BATCH_COUNT, MATCHING_BATCH_SIZE)
        coverages, mmds = np.transpose([compute_coverage_and_mmd(reference[i], candidate[j]) for i, j in batches])
        return Measurement.from_batches(coverages), Measurement.from_batches(mmds)

    def compute_fpd(self) -> Measurement:
        """Compute the Fréchet physics distance of the energy flow polynomials."""
        return self._compute_polynomial_metric(
            distances.compute_fpd, distances.compute_scaled_frechet_distance, BOOTSTRAP_REPLICA_COUNT
        )

    def compute_kpd(self) -> Measurement:
        """Compute the kernel physics distance of the energy flow polynomials."""

        def compute_single_batch(reference: Array, candidate: Array) -> float:
            return distances.compute_kpd(reference, candidate, self.seed, batch_count=1).value

        return self._compute_polynomial_metric(distances.compute_kpd, compute_single_batch, null_replica_count=1)

    def compute_auc(self) -> Measurement:
        """Compute the AUC of a classifier two-sample test on the polynomials and the N-subjettiness."""
        if self.under_null:  # the exact value, since a classifier would memorise the jets that two replicas share
            return Measurement(0.5, 0.0)
        generated = self.generated.substructure.T
        reference = self.reference.substructure.T
        test = run_two_sample_test(
            generated, reference, np.ones(len(self.generated)), np.ones(len(self.reference)), splits=1
        )
        return Measurement(test.auc, test.auc_error)

    def compute_particle_auc(self) -> Measurement:
        """Compute the AUC of a particle-level classifier. Its floor compares the reference's even and odd jets."""
        reference = self.reference.jets
        if self.under_null:
            return particle_classifier.compute_two_sample_auc(reference[::2], reference[1::2], self.seed)
        return particle_classifier.compute_two_sample_auc(reference, self.generated.jets, self.seed)

    @property
    def _candidate(self) -> Observables:
        """The sample that the reference is compared with."""
        return self.reference if self.under_null else self.generated

    def _draw_rows(self, count: int, batch_size: int | None = None, *, bootstrap: bool = False) -> Iterator[_RowPair]:
        """Yield `count` pairs of row indices.

        Args:
            count: the number of pairs.
            batch_size: the number of rows to draw with replacement from each sample. The default is all rows.
            bootstrap: whether each pair comes from new bootstrap replicas of the samples, so that it fluctuates as
                independent samples would. This always holds under the null hypothesis.
        """
        rng = np.random.default_rng(self.seed)
        for _ in range(count):
            if bootstrap or self.under_null:
                reference_rows = rng.integers(len(self.reference), size=len(self.reference))
                candidate_rows = rng.integers(len(self._candidate), size=len(self.generated))
            else:
                reference_rows = np.arange(len(self.reference))
                candidate_rows = np.arange(len(self.generated))
            if batch_size:
                reference_rows = rng.choice(reference_rows, batch_size)
                candidate_rows = rng.choice(candidate_rows, batch_size)
            yield reference_rows, candidate_rows

    def _compute_polynomial_metric(
        self,
        metric: Callable[[Array, Array, int], Measurement],
        fast_approximation: Callable[[Array, Array], float],
        null_replica_count: int,
    ) -> Measurement:
        """Evaluate a `metric` whose error covers only its batches, and add the sampling error in quadrature.

        The sampling error is the bootstrap error of `fast_approximation`. Under the null hypothesis, the result is
        the mean over `null_replica_count` replicas.
        """
        reference = self.reference.polynomials
        candidate = self._candidate.polynomials
        row_pairs = self._draw_rows(null_replica_count if self.under_null else 1)
        values, errors = np.transpose([metric(reference[i], candidate[j], self.seed) for i, j in row_pairs])
        replicas = self._evaluate_replicas(fast_approximation, reference, candidate, BOOTSTRAP_REPLICA_COUNT)
        return Measurement(float(values.mean()), float(np.hypot(replicas.error, errors.mean())))

    def _compute_batched_w1(self, get_features: Callable[[Observables, Array], Array]) -> Measurement:
        """Average W1 over features and batches. `get_features(sample, rows)` returns `(n_features, n_values)`.

        The error is the standard deviation of batches from bootstrap replicas. That of the plain batches would be too
        small for a small sample, because they all repeat the same jets.
        """

        def evaluate_batches(batches: Iterable[_RowPair]) -> Measurement:
            means = []
            for reference_rows, candidate_rows in batches:
                reference = get_features(self.reference, reference_rows)
                candidate = get_features(self._candidate, candidate_rows)
                means.append(float(np.mean(list(map(compute_wasserstein, reference, candidate)))))
            return Measurement.from_batches(means)

        batches = evaluate_batches(self._draw_rows(W1_BATCH_COUNT, self.w1_batch))
        replicas = evaluate_batches(self._draw_rows(2 * BOOTSTRAP_REPLICA_COUNT, self.w1_batch, bootstrap=True))
        return Measurement(batches.value, replicas.error)

    def _bootstrap_metric(
        self, metric: Callable[[Array, Array], float], reference: Array, candidate: Array, replica_count: int
    ) -> Measurement:
        """Evaluate `metric` on all rows, with its bootstrap error. Under the null hypothesis, average the replicas."""
        replicas = self._evaluate_replicas(metric, reference, candidate, replica_count)
        if self.under_null:
            return replicas
        return Measurement(metric(reference, candidate), replicas.error)

    def _evaluate_replicas(
        self, metric: Callable[[Array, Array], float], reference: Array, candidate: Array, replica_count: int
    ) -> Measurement:
        """Return the mean and the standard deviation of `metric` over bootstrap replicas of the two arrays."""
        row_pairs = self._draw_rows(replica_count, bootstrap=True)
        return Measurement.from_batches([metric(reference[i], candidate[j]) for i, j in row_pairs])
