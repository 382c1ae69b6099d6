"""Select the columns that identify an object, and whose hash seeds its random numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from flowmorph.aliases import Array
from flowmorph.runtime.arrays import AnyArray
from flowmorph.runtime.randomness import compute_row_keys, draw_uniforms, pack_seeds

EVENT_COLUMN = "event"  # the column with the event number
DIRECTION_COLUMNS = ("eta", "phi")  # the columns that distinguish the objects of one event


@dataclass(frozen=True)
class SeedColumns:
    """The names of the columns that are hashed to an object's key. `docs/model-file.md` specifies the hash.

    Attributes:
        labels: The columns that are hashed with all 64 bits, such as the event number.
        values: The columns that are hashed as float32.
    """

    labels: tuple[str, ...]
    values: tuple[str, ...]

    @classmethod
    def select(
        cls, features: Sequence[str], conditions: Sequence[str], ids: Sequence[str], has_column: Callable[[str], bool]
    ) -> Self:
        """Select the seed columns from those that the input has.

        The conditions have the lowest priority, so that a systematic variation of pT does not change the object's key.

        Args:
            features: The feature names, in `Header.hash_order`.
            conditions: The condition names.
            ids: The model's `id` columns. If there are any, only they are used.
            has_column: Returns whether the input has a column of that name.

        Returns:
            The selected columns.
        """
        if ids:
            return cls(labels=tuple(ids), values=())
        if has_column(EVENT_COLUMN):
            direction = tuple(name for name in DIRECTION_COLUMNS if has_column(name))
            if direction == DIRECTION_COLUMNS:
                return cls(labels=(EVENT_COLUMN,), values=DIRECTION_COLUMNS)
            return cls(labels=(EVENT_COLUMN,), values=(*features, *direction))
        if set(DIRECTION_COLUMNS) <= set(conditions):
            return cls(labels=(), values=(*features, *DIRECTION_COLUMNS))
        return cls(labels=(), values=(*features, *conditions))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of all seed columns."""
        return self.labels + self.values

    def keys(self, columns: Mapping[str, AnyArray]) -> AnyArray:
        """Hash the seed columns.

        Args:
            columns: An array of shape (n_rows,) for each of `names`.

        Returns:
            The 64-bit keys, of shape (n_rows,).
        """
        row_count = len(columns[self.names[0]])
        labels = [columns[name] for name in self.labels]
        values = [columns[name] for name in self.values]
        return compute_row_keys(labels, values, row_count)

    def seeds(self, columns: Mapping[str, AnyArray], salts: Array) -> tuple[AnyArray, dict[str, int]]:
        """Build the arguments from which an engine gets its random numbers.

        Args:
            columns: An array of shape (n_rows,) for each of `names`.
            salts: The salt of each coordinate. It is unused here, because the engine does the hashing.

        Returns:
            The packed seeds, of shape (2 * n_labels + n_values, n_rows), and the engine's keyword arguments.
        """
        seeds = pack_seeds([columns[name] for name in self.labels], [columns[name] for name in self.values])
        return seeds, {"labels": len(self.labels)}


class StoredSeedColumns(SeedColumns):
    """Seed columns whose only label holds keys that were computed earlier."""

    def keys(self, columns: Mapping[str, AnyArray]) -> AnyArray:
        """Return the stored keys, of shape (n_rows,)."""
        return columns[self.labels[0]]

    def seeds(self, columns: Mapping[str, AnyArray], salts: Array) -> tuple[AnyArray, dict[str, int]]:
        """Return the random numbers themselves, of shape (n_coordinates, n_rows), and no keyword arguments."""
        return draw_uniforms(self.keys(columns), salts), {}


def are_keys_distinct(keys: Array) -> bool:
    """Test whether the keys have few enough duplicates to seed the random numbers.

    Rows with equal keys get equal random numbers, and so would enter or leave a point mass together.

    Args:
        keys: The keys, of shape (n_rows,).

    Returns:
        Whether no key occurs more than max(10, n_rows / 1000) times, and there are at least n_rows / 3 distinct keys.
    """
    _, counts = np.unique(keys, return_counts=True)
    return bool(counts.max() <= max(10, len(keys) // 1000) and len(counts) >= len(keys) / 3)
