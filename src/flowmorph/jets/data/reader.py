"""`read_jets`: read jets from arrays, from HDF5, ROOT and parquet files, and from the JetNet data set."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import awkward as ak
import h5py
import numpy as np

from flowmorph.aliases import StrPath
from flowmorph.errors import ConfigError, InputFileError, MissingColumnError, format_suggestions, prefix_errors
from flowmorph.io.locations import expand_patterns, open_bytes, redact_url
from flowmorph.io.ntuples import open_ntuple
from flowmorph.io.ntuples.base import convert_read_errors
from flowmorph.jets.data.jetnet_files import JETNET_CLASSES, fetch_jetnet_file
from flowmorph.jets.data.momenta import from_constituents
from flowmorph.jets.data.ntuples import read_ntuple
from flowmorph.jets.data.sample import Jets
from flowmorph.modelfile.limits import MAX_PARTICLES

_HDF5_MAGIC = b"\x89HDF"
_ROOT_MAGIC = b"root"
_PARQUET_MAGIC = b"PAR1"
_JETS_PER_CHUNK = 10_000


def read_jets(
    source: Any,
    *,
    particles: int | None = None,
    rows: slice = slice(None),
    collection: str | None = None,
    tree: str | None = None,
) -> Jets:
    """Read and validate jets.

    Args:
        source: a padded array `(n_jets, n_slots, 3 or 4)` with the columns (eta_rel, phi_rel, pt_rel[, mask]);
            awkward lists of constituents; a `Jets`; a path or glob of HDF5 files in JetNet's layout, or of ROOT or
            parquet files with one jet per entry or with NanoAOD's association tables; or the name of a JetNet class,
            such as "t", which is downloaded once.
        particles: the number of leading particles to keep in each jet. The default is all, up to 150.
        rows: the range of jets, or of entries in each file, to read.
        collection: the branch prefix or the association table of the constituents, if a file has several.
        tree: the name of the tree, if a file has several.

    Returns:
        The jets, zero-padded and with their particles in descending pT.

    Raises:
        FlowmorphError: if an argument is invalid, a file cannot be read, or a jet has invalid values.
    """
    return Jets.joined(list(iter_jet_chunks(source, particles=particles, rows=rows, collection=collection, tree=tree)))


def iter_jet_chunks(
    source: Any, *, particles: int | None, rows: slice, collection: str | None, tree: str | None
) -> Iterator[Jets]:
    """Yield the jets of `read_jets`, which has the same arguments, in chunks of at most 10,000 jets or entries."""
    if particles is not None and not 1 <= particles <= MAX_PARTICLES:
        raise ConfigError(f"particles must be None or from 1 to {MAX_PARTICLES}, not {particles}.")
    if rows.step not in (None, 1):
        raise ConfigError(f"rows must be a range without a step, not {rows}.")
    slot_count = particles or MAX_PARTICLES
    if isinstance(source, str | os.PathLike):
        if source in JETNET_CLASSES and not Path(source).is_file():
            source = fetch_jetnet_file(str(source), particles or 30)
        chunks = _read_files(source, rows, slot_count, collection, tree)
    else:
        chunks = _read_array(source, rows, slot_count)
    for chunk in chunks:
        yield chunk.leading(min(chunk.particles.shape[1], slot_count))


def _read_array(source: Any, rows: slice, slot_count: int) -> Iterator[Jets]:
    """Yield at least one chunk, even if there are no jets."""
    if isinstance(source, Jets):
        jets = source[rows]
    elif isinstance(source, ak.Array) and source.fields:
        jets = from_constituents(source[rows], slot_count=slot_count)
    else:
        jets = Jets.from_padded(source)[rows]
    for start in range(0, max(len(jets), 1), _JETS_PER_CHUNK):
        yield jets[start : start + _JETS_PER_CHUNK]


def _read_files(
    pattern: StrPath, rows: slice, slot_count: int, collection: str | None, tree: str | None
) -> Iterator[Jets]:
    for location in expand_patterns([pattern]):
        with prefix_errors(redact_url(location)), convert_read_errors(), open_bytes(location) as stream:
            magic = stream.read(len(_HDF5_MAGIC))
            if magic == _HDF5_MAGIC:
                with h5py.File(stream) as file:
                    yield from _read_hdf5(file, rows)
            elif magic in (_ROOT_MAGIC, _PARQUET_MAGIC):
                with open_ntuple(location, tree) as ntuple:
                    yield from read_ntuple(ntuple, _split_rows(rows, ntuple.entries), slot_count, collection)
            else:
                raise InputFileError("is not an HDF5, ROOT or parquet file.")


def _read_hdf5(file: h5py.File, rows: slice) -> Iterator[Jets]:
    if "particle_features" not in file:
        raise MissingColumnError(
            f"there is no data set 'particle_features'.{format_suggestions('particle_features', file)}"
        )
    particle_features = file["particle_features"]
    jet_features = file.get("jet_features")
    jet_count = len(particle_features)
    if jet_features is not None and jet_features.shape != (jet_count, 4):
        raise InputFileError(
            f"'jet_features' must be [{jet_count} jets, (pt, eta, mass, particles)], not {jet_features.shape}."
        )
    for chunk in _split_rows(rows, jet_count):
        jet_columns = {}
        if jet_features is not None:
            pt, eta, mass = jet_features[chunk, :3].T
            if pt.any():  # all zeros are a placeholder that only completes JetNet's layout
                jet_columns = {"pt": pt, "eta": eta, "mass": mass}
        pdg_id = file["pdgId"][chunk] if "pdgId" in file else None
        yield Jets.from_padded(particle_features[chunk], **jet_columns, pdg_id=pdg_id, first=chunk.start)


def _split_rows(rows: slice, entry_count: int) -> list[slice]:
    """Split the selected entries of a file into equal slices of at most `_JETS_PER_CHUNK`."""
    if entry_count == 0:
        raise InputFileError("has no jets.")
    start, stop, _ = rows.indices(entry_count)
    if start >= stop:
        raise ConfigError(f"none of its {entry_count:,} jets is in rows={rows}.")
    edges = np.linspace(start, stop, math.ceil((stop - start) / _JETS_PER_CHUNK) + 1).round().astype(int)
    return [slice(*bounds) for bounds in pairwise(edges.tolist())]
