"""The manifest of an output directory, which lists each input with its counts or its error."""

from __future__ import annotations

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flowmorph.correction.apply.summary import Summary
from flowmorph.correction.batch.output_metadata import read_raw_metadata
from flowmorph.correction.batch.tasks import Outcome, Task
from flowmorph.errors import FlowmorphError, StorageError
from flowmorph.io import locations
from flowmorph.io.atomic_upload import list_partial_files, lock_location, remove_partial_files, stage_output
from flowmorph.io.locations import redact_url

MANIFEST_NAME = "manifest.json"
_FORMAT_KEY = "flowmorph_manifest"
_MAX_FILES_IN_SUMMARY = 20


@dataclass(frozen=True)
class Manifest:
    """The result of `apply`. Its string form has the object counts and the number of files with each status.

    Attributes:
        files: the task and the outcome of each input, in the order of the inputs.
    """

    files: list[tuple[Task, Outcome]]

    @property
    def outputs(self) -> list[Path | str]:
        """The finished files in the order of their inputs: a `Path` for a local file, and a string for a URL."""
        return [task.output for task, outcome in self.files if outcome.status != "failed"]

    @property
    def failures(self) -> list[str]:
        """The location and the error message of each input that failed."""
        return [
            f"{redact_url(task.input)}: {outcome.error}" for task, outcome in self.files if outcome.status == "failed"
        ]

    @property
    def summary(self) -> Summary:
        """The object counts by dataset. Other inputs are counted by file, or by sample type if there are over 20."""
        summary = Summary()
        for task, outcome in self.files:
            if outcome.status == "failed":
                continue
            if "dataset" in task.metadata:
                label = str(task.metadata["dataset"])
            elif len(self.files) <= _MAX_FILES_IN_SUMMARY:
                label = task.name
            else:
                label = "real data" if outcome.counts.real_data else "simulation"
            summary.record(label, outcome.counts)
        return summary

    def __str__(self) -> str:
        status_counts = Counter(outcome.status for _, outcome in self.files)
        entry_count = sum(outcome.entries or 0 for _, outcome in self.files)
        noun = "file" if status_counts["written"] == 1 else "files"
        totals = (
            f"{status_counts['written']} {noun} written, {status_counts['skipped']} already finished, "
            f"{status_counts['failed']} failed; {entry_count:,} entries"
        )
        return f"{self.summary}\n{totals}".strip()

    def save(self, directory: str) -> None:
        """Merge the outcomes into `manifest.json`, preserving the entries of other jobs and of earlier runs.

        Args:
            directory: the absolute path or URL of the output directory.

        Raises:
            StorageError: if the storage fails, or an existing `manifest.json` is not a flowmorph manifest.
        """
        location = locations.join(directory, MANIFEST_NAME)
        with lock_location(location):
            entries = _read_entries(location)
            for task, outcome in self.files:
                entry = {"input": redact_url(task.input), "dataset": task.metadata.get("dataset"), **vars(outcome)}
                entry["counts"] = vars(outcome.counts)
                # A rerun that fails leaves the earlier output unchanged, so its entry stays valid.
                if outcome.error and entries.get(task.name, {}).get("uuid") and not _is_output_lost(task):
                    entry = entries[task.name] | {"error": outcome.error}
                entries[task.name] = entry
            # After a failed upload in place, `_read_entries` recovers the entries from the partial file.
            with stage_output(location, may_overwrite_in_place=lambda: True) as local_file:
                local_file.write_text(json.dumps({_FORMAT_KEY: 1, "files": entries}, indent=1))
            remove_partial_files([location])


class FilesFailed(FlowmorphError):
    """At least one input failed. All other inputs are finished.

    Attributes:
        manifest: the outcomes of all inputs.
    """

    def __init__(self, manifest: Manifest) -> None:
        super().__init__("\n".join(manifest.failures))
        self.manifest = manifest


def read_manifest(directory: str) -> dict[str, Any]:
    """Return the entries of the manifest in `directory` by output name; empty if there is no manifest.

    Raises:
        StorageError: if the storage fails, or the file is not a flowmorph manifest.
    """
    location = locations.join(directory, MANIFEST_NAME)
    try:
        return _read_entries(location)
    except StorageError:
        return _read_entries(location)  # another job may have replaced a file between the listing and the read


def _is_output_lost(task: Task) -> bool:
    """Return whether the output is certainly absent or damaged. After a storage error, return False."""
    try:
        return read_raw_metadata(task) is None
    except StorageError:
        return False


def _read_entries(location: str) -> dict[str, Any]:
    """Merge the replicas of the manifest, or else the complete partial files that an interrupted upload left."""
    manifests = [_parse_manifest(replica) for replica in locations.find_replicas(location)]
    if locations.is_url(location) and (not manifests or None in manifests):
        backups = [_parse_manifest(partial) for partial in list_partial_files(location)]
        manifests = [backup for backup in backups if backup is not None] or manifests
    merged: dict[str, Any] = {}
    for entries in manifests:
        if entries is None:
            raise StorageError(
                f"{redact_url(location)} exists and flowmorph did not write it. Move it, or choose another directory."
            )
        merged = entries | merged
    return merged


def _parse_manifest(location: str) -> dict[str, Any] | None:
    """Return the entries of the file `location`, or None if it is not a complete manifest."""
    with locations.convert_storage_errors("read", location), locations.open_bytes(location) as stream:
        text = stream.read()
    with suppress(ValueError, KeyError, TypeError):
        content = json.loads(text)
        entries = dict(content["files"])
        if content[_FORMAT_KEY] and all(_is_valid_entry(name, entry) for name, entry in entries.items()):
            return entries
    return None


def _is_valid_entry(name: str, entry: Any) -> bool:
    """Return whether `entry` has an input, and `name`, to which reruns write, is inside the output directory."""
    return isinstance(entry["input"], str) and not {"", ".."} & set(name.split("/"))
