"""Download and cache the files of the JetNet data set."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

from flowmorph._compat.jetnet import import_datasets
from flowmorph.errors import InputFileError
from flowmorph.io.output import get_cache_directory

# The class names that users may pass, and JetNet's `jet_type` for each.
JETNET_CLASSES = {"g": "g", "q": "q", "t": "t", "w": "w", "z": "z", "gluon": "g", "quark": "q", "top": "t"}


def fetch_jetnet_file(class_name: str, particle_count: int) -> Path:
    """Return the cached HDF5 file of a JetNet class, and download it if it is missing.

    jetnet queries Zenodo even for a file that it already has, so it is called only on a cache miss.

    Args:
        class_name: a key of `JETNET_CLASSES`.
        particle_count: the number of particles per jet. More than 30 selects the 150-particle file.

    Raises:
        InputFileError: if the download fails.
    """
    cache_directory = get_cache_directory() / "jetnet"
    suffix = "150" if particle_count > 30 else ""
    path = cache_directory / f"{JETNET_CLASSES[class_name]}{suffix}.hdf5"
    if not path.is_file():
        cache_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache_directory) as download_directory:
            _download_file(class_name, particle_count, download_directory)
            Path(download_directory, path.name).replace(path)
    return path


def _download_file(class_name: str, particle_count: int, directory: str) -> None:
    datasets = import_datasets()
    try:
        datasets.JetNet.getData(JETNET_CLASSES[class_name], directory, num_particles=particle_count, download=True)
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise InputFileError(
            f"there is no file {class_name!r}, and JetNet's class of that name cannot be downloaded "
            f"({type(error).__name__}). Pass the path of an HDF5 file instead."
        ) from error
