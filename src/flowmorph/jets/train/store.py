"""The training jets in temporary files, so that memory does not grow with their number."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from hashlib import sha256
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import FlowmorphError, StorageError
from flowmorph.jets.data.kinematics import PT
from flowmorph.jets.data.sample import Jets, raise_if_any_jet
from flowmorph.jets.data.values import JetValues, compute_jet_values
from flowmorph.modelfile.limits import MAX_PARTICLES, MAX_TYPES

# A jet goes into the first bucket whose capacity is at least its multiplicity.
BUCKET_CAPACITIES = np.array([8, 12, 16, 19, 22, 26, 30, 34, 38, 43, 48, 54, 61, 69, 78, 90, 104, 124, MAX_PARTICLES])


class JetStore:
    """One file of fixed-size records for each multiplicity bucket. Jets are indexed bucket by bucket.

    Args:
        labels: The names of the classes, or nothing for a model without classes.

    Attributes:
        slot_count: The largest number of particle slots in the inputs.
        pdg_ids: The particle types that occur.
        ranges: The minimum and maximum of each variable that the header records.
        multiplicity_counts: The number of jets, indexed by [class, multiplicity - 1].
        bucket_sizes: The number of jets in each bucket.
        digest: A running hash of all records.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        self.slot_count = 1
        self.pdg_ids: set[int] = set()
        self.ranges: dict[str, tuple[float, float]] = {}
        self.multiplicity_counts = np.zeros((max(len(labels), 1), MAX_PARTICLES), np.int64)
        self.bucket_sizes = np.zeros(len(BUCKET_CAPACITIES), np.int64)
        self.digest = sha256()
        self._files: dict[int, IO[bytes]] = {}
        self._optional_fields: list[str] = []  # the optional fields of `Jets` that the inputs have

    def __len__(self) -> int:
        """Return the number of jets."""
        return int(self.bucket_sizes.sum())

    def close(self) -> None:
        """Close and so delete the temporary files."""
        for file in self._files.values():
            file.close()

    def extend(self, chunks: Iterable[Jets], label: int) -> None:
        """Append jets of one class.

        Args:
            chunks: The jets.
            label: The index of their class.

        Raises:
            FlowmorphError: If a jet is empty, the optional fields differ from those of earlier jets, or there are
                more than MAX_TYPES particle types.
            StorageError: If the temporary directory cannot be written.
        """
        first_index = 0
        for jets in filter(len, chunks):
            raise_if_any_jet(jets.counts == 0, "has no particles", first_index)
            first_index += len(jets)
            values = compute_jet_values(jets, label)
            self._update_statistics(jets, values)
            buckets = np.searchsorted(BUCKET_CAPACITIES, values.count)
            for bucket in np.unique(buckets).tolist():
                rows = buckets == bucket
                self._write_records(bucket, jets[rows].leading(BUCKET_CAPACITIES[bucket]), values.take(rows))

    def read_values(self, indices: Array) -> JetValues:
        """Read the jet-level variables of the jets at `indices`, stably sorted by bucket."""
        return _concatenate_values(self._read_records(indices, "values"))

    def read_jets(self, indices: Array, slot_count: int) -> tuple[Jets, JetValues]:
        """Read jets with their particles.

        Args:
            indices: The jets' indices.
            slot_count: The number of particle slots to pad or truncate to.

        Returns:
            The jets and their jet-level variables, stably sorted by bucket.
        """
        bucket_records = self._read_records(indices, "pdg_id")
        jets = Jets.joined(
            [Jets(records["particles"], pdg_id=records["pdg_id"]).leading(slot_count) for records in bucket_records]
        )
        values = _concatenate_values(bucket_records)
        fields = {"pt": values.pt, "eta": values.eta, "mass": values.jet_mass, "pdg_id": jets.pdg_id}
        return Jets(jets.particles, **{name: fields[name] for name in self._optional_fields}), values

    def _read_records(self, indices: Array, last_field: str) -> list[Array]:
        """Return a structured array for each bucket, with the fields up to and including `last_field`."""
        bucket_ends = np.cumsum(self.bucket_sizes)
        bucket_starts = bucket_ends - self.bucket_sizes
        buckets = np.searchsorted(bucket_ends, indices, side="right")
        bucket_records = []
        for bucket in np.unique(buckets).tolist():
            record_dtype = _get_record_dtype(bucket)
            field_count = (record_dtype.names or ()).index(last_field) + 1
            prefix_dtype = np.dtype(record_dtype.descr[:field_count])
            offsets = (indices[buckets == bucket] - bucket_starts[bucket]) * record_dtype.itemsize
            descriptor = self._files[bucket].fileno()
            data = b"".join(os.pread(descriptor, prefix_dtype.itemsize, offset) for offset in offsets.tolist())
            bucket_records.append(np.frombuffer(data, prefix_dtype))
        return bucket_records

    def _write_records(self, bucket: int, jets: Jets, values: JetValues) -> None:
        records = np.zeros(len(jets), _get_record_dtype(bucket))
        records["values"] = np.array(values).T
        records["particles"] = jets.particles
        if jets.pdg_id is not None:
            records["pdg_id"] = jets.pdg_id
        try:
            if bucket not in self._files:
                self._files[bucket] = TemporaryFile()  # noqa: SIM115 (see `close`)
            self._files[bucket].write(records.tobytes())
            self._files[bucket].flush()
        except OSError as error:
            raise StorageError(
                f"cannot write the training jets to {gettempdir()} ({error.strerror}). Set TMPDIR to another directory."
            ) from None
        self.digest.update(records.tobytes())
        self.bucket_sizes[bucket] += len(jets)

    def _update_statistics(self, jets: Jets, values: JetValues) -> None:
        """Add the jets to the ranges, the particle types and the multiplicity counts."""
        fields = [name for name in ("pt", "eta", "mass", "pdg_id") if getattr(jets, name) is not None]
        if len(self) and fields != self._optional_fields:
            differing = " and ".join(sorted(set(fields) ^ set(self._optional_fields))).replace("pdg_id", "pdgId")
            raise FlowmorphError(f"some of the jets come with their {differing}, and others without.")
        self._optional_fields = fields
        self.slot_count = max(self.slot_count, jets.particles.shape[1])
        np.add.at(self.multiplicity_counts, (values.label.astype(int), values.count.astype(int) - 1), 1)

        relative_pt = jets.particles[..., PT]
        is_particle = relative_pt > 0
        if jets.pdg_id is not None:
            self.pdg_ids.update(np.unique(jets.pdg_id[is_particle]).tolist())
        if len(self.pdg_ids) > MAX_TYPES:
            raise FlowmorphError(
                f"the particles have over {MAX_TYPES} values of pdgId ({len(self.pdg_ids)}). Merge the rare ones."
            )

        variables = {
            "mass": values.mass,
            "pt": values.pt,
            "eta": values.eta,
            "radius": jets.radii,
            "relative_pt": relative_pt[is_particle],
            "absolute_pt": (relative_pt * values.pt[:, None])[is_particle],
        }
        for name, variable in variables.items():
            low, high = self.ranges.get(name, (np.inf, -np.inf))
            self.ranges[name] = min(low, float(variable.min())), max(high, float(variable.max()))


def _get_record_dtype(bucket: int) -> np.dtype[np.void]:
    slot_count = int(BUCKET_CAPACITIES[bucket])
    return np.dtype(
        [("values", "f4", len(JetValues._fields)), ("particles", "f4", (slot_count, 3)), ("pdg_id", "i4", slot_count)]
    )


def _concatenate_values(bucket_records: Sequence[Array]) -> JetValues:
    return JetValues(*np.concatenate([records["values"] for records in bucket_records]).T.copy())
