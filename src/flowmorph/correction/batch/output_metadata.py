"""The metadata in an output file that records its input, its models and its new branches."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from flowmorph.correction.batch.tasks import Task
from flowmorph.io import locations
from flowmorph.io.ntuples import open_ntuple, read_output_metadata
from flowmorph.io.ntuples.base import OutputMetadata

_COPY_BLOCK_BYTES = 16 << 20


def hash_location(location: str) -> str:
    """Return a hash of an input's path, which a shared output must not reveal."""
    return sha256(locations.canonicalise_location(location).encode()).hexdigest()


def describe_input(location: str) -> dict[str, Any]:
    """Return the values that identify an input file in the metadata of its output.

    Returns:
        "place", the hash of the location; "content", the file's fingerprint; and "modified", its modification time in
        nanoseconds, or None for a URL.
    """
    with locations.convert_storage_errors("read", location):
        return {
            "place": hash_location(location),
            "content": locations.compute_fingerprint(location),
            "modified": None if locations.is_url(location) else Path(location).stat().st_mtime_ns,
        }


def describe_stored_friends(task: Task, opened_files: Iterable[str]) -> list[dict[str, Any]]:
    """Return `describe_input` for each file besides the input that was opened with the input's trees."""
    return [describe_input(location) for location in sorted(set(opened_files) - {task.input})]


def load_metadata(task: Task, default_tree: str | None) -> OutputMetadata | None:
    """Read the metadata of the task's existing output, and migrate it to the current layout.

    Args:
        task: the task whose output is read.
        default_tree: the tree that the models correct unless the task names one.

    Returns:
        The metadata, whose "branches" is `{tree: new branch names}`; or None as for `read_raw_metadata`.
    """
    metadata = read_raw_metadata(task)
    if metadata is None or not isinstance(metadata["branches"], list):
        return metadata
    # flowmorph 0.1.0 corrected one tree, and stored its name only if the user had specified it.
    with open_ntuple(str(task.output), metadata["tree"], default_tree=default_tree) as ntuple:
        return {**metadata, "branches": {ntuple.name: metadata["branches"]}}


def read_raw_metadata(task: Task) -> OutputMetadata | None:
    """Return the metadata of the task's output as it is stored.

    Returns:
        None if the output is absent, damaged or not written by flowmorph.

    Raises:
        StorageError: if the storage fails.
    """
    output = str(task.output)
    replica, file_type = next(iter(locations.find_replicas(output).items()), (output, None))
    if file_type != "file":
        return None
    metadata = read_output_metadata(replica)
    if metadata is not None:
        return metadata
    # The readers raise the same errors for damaged bytes and for a failed read. A local copy separates the two.
    with (
        locations.convert_storage_errors("read", output),
        TemporaryDirectory(prefix="flowmorph-") as scratch_directory,
    ):
        local_file = Path(scratch_directory, "output")
        with locations.open_bytes(replica) as source, local_file.open("wb") as target:
            shutil.copyfileobj(source, target, _COPY_BLOCK_BYTES)
        return read_output_metadata(str(local_file))
