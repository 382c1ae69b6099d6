"""Write one ROOT file for each chunk that a coffea processor receives."""

from __future__ import annotations

import re
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import awkward as ak
import uproot

from flowmorph.io import locations
from flowmorph.io.output import write_atomically


def write_chunk(output_directory: Path, metadata: Mapping[str, Any], branches: Mapping[str, Any]) -> None:
    """Write the tree `Events` to `<output_directory>/<dataset>/<hash of the input file>_<first entry>.root`.

    Args:
        output_directory: the parent of the dataset directories.
        metadata: the chunk's coffea metadata, with the keys `dataset`, `filename` and `entrystart`.
        branches: arrays of equal length, by branch name.
    """
    dataset = re.sub(r"[^\w-]", "_", metadata["dataset"])
    filename = str(metadata["filename"])
    if locations.is_url(filename):  # a rerun with a renewed token must replace the same files
        filename = locations.get_file_key(filename)
    source_hash = sha256(f"{metadata['dataset']} {filename}".encode()).hexdigest()[:16]
    path = output_directory / dataset / f"{source_hash}_{metadata['entrystart']}.root"
    branch_types = {name: ak.type(values).content for name, values in branches.items()}
    with write_atomically(path) as partial, partial.open("w+b") as stream, uproot.recreate(stream) as file:
        file.mktree("Events", branch_types).extend(branches)
