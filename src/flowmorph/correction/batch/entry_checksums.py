"""Per-entry checksums of a correction's inputs, which match a friend to any entry range of its input file.

A checksum is one byte, so a single wrong entry passes it with probability 1/256, and n wrong entries with 256**-n.
Friend files store these values: the formula is part of the file format.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np

from flowmorph.aliases import EVENT_IDENTIFIERS, Array
from flowmorph.correction.apply.binding import Binding
from flowmorph.runtime.randomness import mix


def group_input_branches(bindings: Sequence[Binding]) -> dict[str, list[str]]:
    """Return the name of each checksum branch, and the input branches that it covers.

    A binding's features have one checksum and its other inputs another, so that events which were read without a
    condition or without another binding's collection can still be verified.
    """
    groups: list[list[str]] = []
    for binding in bindings:
        features = sorted(path[0] for path in binding.originals)
        other_inputs = sorted({path[0] for path in binding.paths} - {*features, *EVENT_IDENTIFIERS})
        for group in (features, other_inputs):
            if group and group not in groups:
                groups.append(group)
    return {f"flowmorphChecksum{index}": group for index, group in enumerate(groups)}


def compute_entry_checksums(columns: Sequence[Any]) -> Array:
    """Hash the values of `columns` as float32, and their order, in each entry.

    Args:
        columns: arrays of numbers or of nested lists of numbers, each of length n_entries.

    Returns:
        uint8 of shape (n_entries,).
    """
    hashes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        hashes = mix(hashes + _hash_entries(ak.Array(column)))
    return hashes.astype(np.uint8)


def _hash_entries(column: ak.Array) -> Array:
    """Return int64 hashes. That of a list is sum((2 i + 1) * hash(element i)), and None counts as NaN or as []."""
    if column.ndim == 1:
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.ma.filled(ak.to_numpy(column).astype(np.float32), np.nan)
            # NaN has many bit patterns, and 0 has two.
            bits = np.where(np.isnan(values), np.float32("nan"), values + np.float32(0)).view(np.uint32)
        value_hashes: Array = mix(bits.astype(np.int64) + 1)
        return value_hashes
    counts = ak.to_numpy(ak.fill_none(ak.num(column, axis=1), 0)).astype(np.int64)
    stops = np.cumsum(counts)
    starts = stops - counts
    element_hashes = _hash_entries(ak.flatten(column, axis=1))
    local_indices = np.arange(len(element_hashes)) - np.repeat(starts, counts)
    cumulative_sums = np.concatenate([[0], np.cumsum(element_hashes * (2 * local_indices + 1))])
    list_hashes: Array = cumulative_sums[stops] - cumulative_sums[starts]
    return list_hashes
