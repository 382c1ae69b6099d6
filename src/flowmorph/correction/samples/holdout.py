"""The split into training and held-out rows, and the row hashes by which validation recognises training files."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from flowmorph.aliases import DATA, MC, Array
from flowmorph.correction.model.correction import Correction
from flowmorph.correction.model.object_keys import are_keys_distinct
from flowmorph.correction.samples.rows import Rows
from flowmorph.errors import ConfigError
from flowmorph.runtime.randomness import compute_row_keys

# Both samples store the same number of row hashes. These limits apply to the sample that has more files.
MIN_HASHES_PER_FILE, MAX_HASHES_PER_FILE = 16, 256
HASHES_PER_SAMPLE = 8192  # unless that violates a limit for each file


def is_in_test_split(rows: Rows, fraction: float) -> Array:
    """Return the mask of a `fraction` of the rows. It uses the keys' low bits, since the high bits order the rows."""
    mask: Array = (rows.keys & 0xFFFF) < fraction * 0x10000
    return mask


class Split(Protocol):
    """The choice of rows from each file, which differs between training and validation."""

    def contains_training_rows(self, rows: Rows) -> bool:
        """Return whether `rows`, before any cut, show that their file was trained on."""

    def __call__(self, rows: Rows, sample_index: int, *, is_training_file: bool) -> Rows:
        """Return the rows to use, from the selected rows of one tree or set of arrays of the sample MC or DATA."""


class TrainingSplit:
    """The split that selects each file's training rows, and stores the hashes of a few.

    Validation recognises a training file by those, also after it is renamed, merged, corrected or skimmed.

    Args:
        test_fraction: The fraction of the rows that is held out.
    """

    def __init__(self, test_fraction: float) -> None:
        self.test_fraction = test_fraction
        self._file_hashes: dict[int, list[Array]] = {MC: [], DATA: []}

    def contains_training_rows(self, rows: Rows) -> bool:
        """Return False, since there is no earlier training."""
        return False

    def __call__(self, rows: Rows, sample_index: int, *, is_training_file: bool) -> Rows:
        """Return the training rows, and raise `ConfigError` if the rows' keys are not distinct."""
        if not are_keys_distinct(rows.keys):
            raise ConfigError(
                f"rows cannot be told apart: {len(rows):,} rows have only {len(np.unique(rows.keys)):,} distinct keys. "
                "Set `id` to the branches that identify a row, such as `id: [run, event, index]`."
            )
        training_rows = rows.take(~is_in_test_split(rows, self.test_fraction))
        file_hashes = self._file_hashes[sample_index]
        max_count = max(8 * HASHES_PER_SAMPLE // (len(file_hashes) + 1), MIN_HASHES_PER_FILE)  # bounds the memory
        file_hashes.append(_hash_rows(training_rows.take(np.arange(min(len(training_rows), max_count)))))
        return training_rows

    @property
    def model_arrays(self) -> dict[str, Array]:
        """The model's array `row_hashes`, of shape (2, n_hashes): each hash and its sample index."""
        file_count = max(map(len, self._file_hashes.values()))
        hash_count = min(max(HASHES_PER_SAMPLE, MIN_HASHES_PER_FILE * file_count), MAX_HASHES_PER_FILE * file_count)
        pairs = []
        for sample_index, file_hashes in self._file_hashes.items():
            hashes = np.concatenate([hashes[: hash_count // len(file_hashes)] for hashes in file_hashes])
            pairs.append(np.stack([hashes, np.full_like(hashes, sample_index)]))
        return {"row_hashes": np.ascontiguousarray(np.unique(np.concatenate(pairs, axis=1), axis=1))}


@dataclass(frozen=True)
class MarkedSplit:
    """The split that selects every row, and appends an extra column that marks the training rows.

    Attributes:
        test_fraction: The training's test fraction. A training file's other rows were trained on.
        training_hashes: The hashes that `TrainingSplit` stored.
    """

    test_fraction: float
    training_hashes: Array

    @classmethod
    def from_model(cls, model: Correction) -> Self:
        """Create the split from the hashes that `model` stores."""
        hashes, kinds = model.arrays["row_hashes"]
        return cls(model.header.test_fraction, hashes[kinds <= DATA])  # other kinds are not hashes of rows

    def contains_training_rows(self, rows: Rows) -> bool:
        """Return whether any of the `rows` has a stored hash."""
        return bool(np.isin(self.training_hashes, _hash_rows(rows)).any())

    def __call__(self, rows: Rows, sample_index: int, *, is_training_file: bool) -> Rows:
        """Return `rows` with the mask of the training rows as the last of their `extras`."""
        training_mask = is_training_file & ~is_in_test_split(rows, self.test_fraction)
        return replace(rows, extras=np.concatenate([rows.extras, training_mask[None]], dtype=np.float32))


def get_training_mask(rows: Rows) -> Array:
    """Return the mask of the training rows, of shape (n_rows,), from `rows` that a `MarkedSplit` selected."""
    mask: Array = rows.extras[-1] > 0
    return mask


def _hash_rows(rows: Rows) -> Array:
    """Return int64 hashes of shape (n_rows,), from each row's key, features and conditions."""
    hashes: Array = compute_row_keys([rows.keys], [*rows.features, *rows.conditions], len(rows))
    return hashes.view(np.int64)
