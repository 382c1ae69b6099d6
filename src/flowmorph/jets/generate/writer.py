"""Write generated jets in batches: to HDF5 in JetNet's layout, or to ROOT with absolute four-momenta."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from tqdm import tqdm

from flowmorph.errors import ConfigError, StorageError
from flowmorph.io.output import write_atomically
from flowmorph.jets.data.sample import Jets, append_mask
from flowmorph.jets.generate.sampling import JetKinematics
from flowmorph.jets.model.header import JetHeader
from flowmorph.jets.model.model import JetModel

METADATA_KEY = "flowmorph_jets"  # the HDF5 attribute or ROOT key whose JSON names the model and the seed

_AppendBatch = Callable[[Jets, JetKinematics], None]


def write_jets(
    path: Path,
    batches: Iterable[tuple[Jets, JetKinematics]],
    jet_count: int,
    model: JetModel,
    provenance: Mapping[str, Any],
    *,
    progress: bool,
) -> None:
    """Write batches of jets to a file, atomically.

    An existing file of generated jets is replaced. Any other file is preserved, since it may be the training sample.

    Args:
        path: the output file, with the suffix .hdf5, .h5 or .root.
        batches: the particles and the four-momenta of the jets.
        jet_count: the total number of jets in `batches`.
        model: the model that generates them.
        provenance: further entries for the JSON under `METADATA_KEY`.
        progress: whether to show a progress bar on a terminal.

    Raises:
        ConfigError: if the suffix is unsupported.
        StorageError: if `path` exists, and is neither empty nor a file of generated jets.
    """
    suffix = path.suffix.lower()
    if suffix not in (".hdf5", ".h5", ".root"):
        raise ConfigError(f"the output {path} must end in .hdf5, .h5 or .root.")
    if path.exists() and not _is_replaceable(path):
        raise StorageError(f"{path} exists and does not hold generated jets. Move it, or choose another name.")
    metadata = json.dumps({"model": model.digest, "variant": model.header.variant, **provenance})
    with write_atomically(path) as temporary_path:
        if suffix == ".root":
            writer = _open_root_writer(temporary_path, model.header, metadata)
        else:
            writer = _open_hdf5_writer(temporary_path, jet_count, model.header, metadata)
        with (
            writer as append_batch,
            tqdm(total=jet_count, unit="jet", unit_scale=True, disable=None if progress else True) as progress_bar,
        ):
            for jets, kinematics in batches:
                append_batch(jets, kinematics)
                progress_bar.update(len(jets))


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is an empty file, or one that has `METADATA_KEY`."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return METADATA_KEY in file.attrs
        import uproot

        with path.open("rb") as stream, uproot.open(stream) as file:
            return METADATA_KEY in file
    except Exception:  # noqa: BLE001 (a file that cannot be read must be preserved)
        return False


@contextmanager
def _open_hdf5_writer(path: Path, jet_count: int, header: JetHeader, metadata: str) -> Iterator[_AppendBatch]:
    with h5py.File(path, "w") as file:
        file.attrs[METADATA_KEY] = metadata
        particle_features = file.create_dataset("particle_features", (jet_count, header.particles, 4), np.float32)
        jet_features = file.create_dataset("jet_features", (jet_count, 4), np.float32)
        if header.types:
            pdg_id = file.create_dataset("pdgId", (jet_count, header.particles), np.int32)
            charge = file.create_dataset("charge", (jet_count, header.particles), np.int32)
        written_count = 0

        def append_batch(jets: Jets, kinematics: JetKinematics) -> None:
            nonlocal written_count
            rows = slice(written_count, written_count + len(jets))
            particle_features[rows] = append_mask(jets.particles)
            jet_features[rows] = np.column_stack([kinematics.pt, kinematics.eta, kinematics.mass, jets.counts])
            if header.types:
                pdg_id[rows] = jets.pdg_id
                charge[rows] = jets.charge
            written_count = rows.stop

        yield append_batch


@contextmanager
def _open_root_writer(path: Path, header: JetHeader, metadata: str) -> Iterator[_AppendBatch]:
    import awkward as ak
    import uproot

    from flowmorph.jets.data.momenta import to_four_momenta

    def make_branches(jets: Jets, kinematics: JetKinematics) -> dict[str, Any]:
        branches = {f"Jet_{name}": values for name, values in kinematics._asdict().items()}
        constituents = to_four_momenta(jets, kinematics.pt, kinematics.eta, kinematics.phi)
        return branches | {"Constituent": ak.without_parameters(constituents)}

    empty_jets = Jets(np.zeros((0, 1, 3), np.float32), pdg_id=np.zeros((0, 1), np.int32) if header.types else None)
    empty_branches = make_branches(empty_jets, JetKinematics(*np.zeros((4, 0), np.float32)))
    branch_types = {name: ak.type(values).content for name, values in empty_branches.items()}
    # LZ4, because the values barely compress, and zlib would take longer than generating them.
    with path.open("w+b") as stream, uproot.recreate(stream, compression=uproot.LZ4(1)) as file:
        file[METADATA_KEY] = metadata
        tree = file.mktree("Events", branch_types)
        yield lambda jets, kinematics: tree.extend(make_branches(jets, kinematics))
