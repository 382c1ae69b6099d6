"""A hard sample to correct: sums over a jet's particles, which nearly determine each other, rounded as in NanoAOD."""

from __future__ import annotations

from pathlib import Path

import h5py
import numpy as np

from flowmorph.aliases import Array
from flowmorph.stats.two_sample import round_mantissa

JET_COUNT, TEST_COUNT = 80_000, 20_000  # per sample


def load_jet_shapes(directory: Path, training_count: int) -> list[list[dict[str, Array]]]:
    """Return (training, test), each as (simulation, data). The gluon fraction is 10% in simulation and 50% in data."""
    samples = []
    for start, gluons in ((0, JET_COUNT // 10), (JET_COUNT, JET_COUNT // 2)):
        parts = []
        for name, count in (("q", JET_COUNT - gluons), ("g", gluons)):
            with h5py.File(directory / "jets" / f"{name}.hdf5") as file:
                parts.append(file["particle_features"][start : start + count])
        eta, phi, pt, mask = np.random.default_rng(start).permutation(np.concatenate(parts)).transpose(2, 0, 1)
        moments = {f"moment{power}": (pt * np.hypot(eta, phi) ** power).sum(axis=1) for power in (1, 0.5, 2)}
        shapes = {"count": mask.sum(axis=1), "ptd": np.linalg.norm(pt, axis=1), **moments}
        samples.append({name: round_mantissa(values, 8) for name, values in shapes.items()})
    return _split_samples(samples, slice(training_count), slice(-TEST_COUNT, None))


def _split_samples(samples: list[dict[str, Array]], *splits: slice) -> list[list[dict[str, Array]]]:
    def select_rows(sample: dict[str, Array], rows: slice) -> dict[str, Array]:
        return {name: values[rows] for name, values in sample.items()}

    return [[select_rows(sample, rows) for sample in samples] for rows in splits]
