"""Histograms of a quantity in data and in simulation, before and after the correction."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import hist
import numpy as np
from scipy.special import chdtr, chdtrc, chndtrix

from flowmorph.aliases import Array
from flowmorph.errors import ConfigError
from flowmorph.report.alignment import align_contents, is_histogram

# The stages of a comparison. A replica's stage is REPLICA followed by its index.
DATA = "data"
BEFORE = "before"
AFTER = "after"
REPLICA = "replica"

MIN_BIN_ROWS = 10  # effective. The χ² test merges all bins with fewer.
_MAX_PULL = 5  # beyond this, the interval's opposite end contains a negligible probability


def replica_error(nominal: Any, replicas: Any) -> Array:
    """Compute the statistical uncertainty of a result from the correction's bootstrap replicas.

    The uncertainty e is the half-width of the interval around `nominal` that contains 68.3% of a normal distribution
    with the replicas' mean and standard deviation s. For an offset b = abs(mean − nominal), it solves
    Φ((e − b) / s) − Φ((−e − b) / s) = 0.683. So e = s for b = 0, and e tends to b + 0.48 s for a large b.

    The offset is included because the nominal model omits differences that are not significant, whereas the replicas
    fit them. The replicas' root mean square deviation would cover a large offset only half of the time.

    Args:
        nominal: The nominal result: a number, an array, a histogram or a pandas object.
        replicas: The same result from each replica, shape (n_replicas, ...). Histograms and pandas objects are aligned
            by label.

    Returns:
        The uncertainty, with the shape of `nominal`. For a histogram, it has no flow bins.

    Raises:
        FlowmorphError: If `replicas` is empty, or a replica has other bins than `nominal`.
    """
    if is_histogram(nominal) or hasattr(nominal, "reindex_like"):
        bins = [slice(None)] * len(nominal.axes)
        if is_histogram(nominal):
            bins = [slice(axis.traits.underflow, axis.traits.underflow + axis.size) for axis in nominal.axes]
        nominal, replicas = align_contents(nominal, replicas)
        nominal, replicas = nominal[*bins], replicas[:, *bins]
    deviations = np.asarray(replicas, np.float64) - nominal
    if not len(deviations):
        raise ConfigError("an uncertainty needs at least one replica, and replicas is empty.")
    offset = np.abs(deviations.mean(axis=0))
    standard_deviation = deviations.std(axis=0, ddof=1 if len(deviations) > 1 else 0)
    # (deviation / s)² has a noncentral χ² distribution with one degree of freedom and the noncentrality pull².
    pull = np.minimum(offset, _MAX_PULL * standard_deviation) / np.maximum(standard_deviation, 1e-300)
    coverage = chdtr(1, 1)
    error: Array = offset + standard_deviation * (np.sqrt(chndtrix(coverage, 1, pull**2)) - pull)
    return error


@dataclass(frozen=True)
class Comparison:
    """Weighted histograms of one quantity, with a category axis "stage". They can be added, as coffea requires.

    Attributes:
        continuum: The values that are on no point mass, with underflow and overflow bins.
        masses: One bin for each point mass, and a last bin for the sum of `continuum`.
        mass_values: The values of the point masses.
    """

    continuum: hist.Hist[Any]
    masses: hist.Hist[Any]
    mass_values: tuple[float, ...]

    @classmethod
    def empty(cls, axis: Any, mass_values: Sequence[float] = (), stages: Sequence[str] = (DATA, BEFORE, AFTER)) -> Self:
        """Create histograms without entries.

        Args:
            axis: The `hist` axis of the continuous part.
            mass_values: The values of the point masses.
            stages: The labels of the axis "stage".

        Returns:
            The comparison.
        """
        stage_axis = hist.axis.StrCategory(stages, name="stage")
        labels = [str(np.float32(value)) for value in mass_values]
        point_mass_axis = hist.axis.StrCategory([*labels, "other"], name="mass", overflow=False)
        return cls(
            continuum=hist.Hist(stage_axis, axis, storage=hist.storage.Weight()),
            masses=hist.Hist(stage_axis, point_mass_axis, storage=hist.storage.Weight()),
            mass_values=tuple(mass_values),
        )

    def __add__(self, other: Comparison) -> Comparison:
        return Comparison(self.continuum + other.continuum, self.masses + other.masses, self.mass_values)

    @property
    def stages(self) -> list[str]:
        """The labels of the axis "stage"."""
        return list(self.masses.axes["stage"])

    def fill(self, stage: str, values: Array, weight: Array) -> None:
        """Add entries to the histograms.

        Args:
            stage: One of `stages`.
            values: Shape (n_rows,). Values that are not finite are skipped.
            weight: Shape (n_rows,).
        """
        values = np.asarray(values, np.float32)
        continuum_index = len(self.mass_values)
        bin_indices = np.where(np.isfinite(values), continuum_index, -1)
        for index, point_mass in enumerate(self.mass_values):
            bin_indices[values == np.float32(point_mass)] = index
        is_continuous = bin_indices == continuum_index
        self.continuum.fill(stage, values[is_continuous], weight=weight[is_continuous])
        # `bincount` takes no negative index, so the skipped values go to an extra first bin.
        sums: Any = self.masses.view()[self.stages.index(stage)]
        sums.value += np.bincount(bin_indices + 1, weight, len(sums) + 1)[1:]
        sums.variance += np.bincount(bin_indices + 1, weight**2, len(sums) + 1)[1:]

    def compute_fractions(self, stage: str, *, include_replicas: bool = True) -> tuple[Array, Array]:
        """Normalise the histograms of one stage to a sum of 1.

        Args:
            stage: One of `stages`.
            include_replicas: Whether to add the square of `replica_error` to the variances of the stage AFTER.

        Returns:
            The fractions and their variances, each of shape (n_point_masses + n_bins,). The first and the last bin of
            the continuous part include the underflow and the overflow.
        """
        point_masses: Any = self.masses[{"stage": stage}]
        continuum: Any = self.continuum[{"stage": stage}]
        axis = continuum.axes[0]
        bin_starts = np.r_[0, np.arange(1, axis.size) + axis.traits.underflow]
        continuum_values = np.add.reduceat(continuum.values(flow=True), bin_starts)
        continuum_variances = np.add.reduceat(continuum.variances(flow=True), bin_starts)
        total = point_masses.values().sum() or 1.0
        fractions = np.r_[point_masses.values()[:-1], continuum_values] / total
        variances = np.r_[point_masses.variances()[:-1], continuum_variances] / total**2

        replica_stages = [name for name in self.stages if name.startswith(REPLICA)]
        if stage == AFTER and include_replicas and replica_stages:
            replica_fractions = [self.compute_fractions(name)[0] for name in replica_stages]
            variances += replica_error(fractions, replica_fractions) ** 2
        return fractions, variances

    def compute_chi_square(self, stage: str, variance_factor: float = 1.0) -> dict[str, float]:
        """Compare the shape of one stage with data: χ² = Σ (f − f_data)² / (var f + var f_data) over the bins.

        Args:
            stage: One of `stages`.
            variance_factor: The factor by which the true variances exceed the statistical ones.

        Returns:
            "chi2", "ndf", and the "p_value" of χ² / `variance_factor`.
        """
        mc_fractions, mc_variances = self.compute_fractions(stage, include_replicas=False)
        data_fractions, data_variances = self.compute_fractions(DATA)
        # The larger fraction sets a bin's row count, so that a bin that is empty in one sample is still tested.
        fraction_per_row = variance_factor * max(mc_variances.sum(), data_variances.sum())
        has_enough_rows = np.maximum(mc_fractions, data_fractions) > MIN_BIN_ROWS * fraction_per_row

        def merge_sparse_bins(values: Array) -> Array:
            return np.append(values[has_enough_rows], values[~has_enough_rows].sum())

        differences = merge_sparse_bins(mc_fractions - data_fractions)
        variances = merge_sparse_bins(mc_variances + data_variances)
        is_filled = variances > 0
        chi2 = float(np.sum(differences[is_filled] ** 2 / variances[is_filled]))
        ndf = max(int(is_filled.sum()) - 1, 1)
        return {"chi2": chi2, "ndf": ndf, "p_value": float(chdtrc(ndf, chi2 / variance_factor))}
