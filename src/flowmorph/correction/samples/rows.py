"""A weighted sample in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from flowmorph.aliases import Array


@dataclass(frozen=True)
class Rows:
    """The selected rows of a sample. The row is the last axis of each array.

    The loader sorts the rows by key, which shuffles them, and makes their order independent of the input's.

    Attributes:
        features: float32, of shape (n_features, n_rows).
        conditions: float32, of shape (n_conditions, n_rows).
        extras: Further columns for validation. float32, of shape (n_extras, n_rows).
        weight: The signed weights. float64, of shape (n_rows,).
        keys: A hash of the columns that identify each row. uint64, of shape (n_rows,).
    """

    features: Array
    conditions: Array
    extras: Array
    weight: Array
    keys: Array

    def __len__(self) -> int:
        return len(self.weight)

    @classmethod
    def merge_chunks(cls, chunks: list[Self], max_rows: int) -> Self:
        """Return the `max_rows` rows with the lowest keys, sorted by key. This empties `chunks` to free memory."""
        arrays_by_field = zip(*(chunk._arrays for chunk in chunks), strict=True)
        merged = cls(*(np.concatenate(arrays, axis=-1) for arrays in arrays_by_field))
        chunks.clear()
        return merged.take(np.argsort(merged.keys, kind="stable")[:max_rows])

    @property
    def _arrays(self) -> tuple[Array, ...]:
        return self.features, self.conditions, self.extras, self.weight, self.keys

    def take(self, indices: Array) -> Self:
        """Return the rows at `indices`, which may also be a boolean mask."""
        if indices.dtype == bool:
            if indices.all():
                return self
            indices = np.flatnonzero(indices)
        return type(self)(*(array.take(indices, axis=-1) for array in self._arrays))

    def scale_weights(self, factors: Array | float = 1.0) -> Self:
        """Return the rows with their weights multiplied by `factors`, and then normalised to a mean of 1."""
        weights = self.weight / np.abs(self.weight).max() * factors
        return replace(self, weight=weights / weights.mean())


def compute_effective_size(weights: Array) -> float:
    """Compute Kish's effective sample size.

    Args:
        weights: Signed weights at any scale, of shape (n_rows,).

    Returns:
        (Σw)² / Σw², or 0 unless Σw > 0.
    """
    max_abs_weight = np.abs(weights).max(initial=0)
    if not max_abs_weight:
        return 0.0
    weights = weights / max_abs_weight  # so that the squares neither overflow nor underflow
    return float(max(weights.sum(), 0) ** 2 / np.square(weights).sum())


def fractions_differ(fractions: Array, effective_sizes: Array) -> bool:
    """Run a two-proportion z-test on each component.

    Args:
        fractions: Shape (2 samples, n_components).
        effective_sizes: Shape (2 samples,).

    Returns:
        Whether the fractions of any component differ by more than 3.5σ.
    """
    pooled = (effective_sizes @ fractions / effective_sizes.sum()).clip(1e-9, 1 - 1e-9)
    errors = np.sqrt(pooled * (1 - pooled) * (1 / effective_sizes).sum())
    return bool((abs(fractions[0] - fractions[1]) > 3.5 * errors).any())
