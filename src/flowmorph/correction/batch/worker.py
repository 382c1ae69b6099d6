"""Correct one file: write it under a temporary name, verify it, and rename it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.apply.summary import Counts
from flowmorph.correction.batch import output_metadata, overwrite_policy
from flowmorph.correction.batch.file_copy import write_corrected_file
from flowmorph.correction.batch.tasks import Outcome, Task
from flowmorph.errors import FlowmorphError
from flowmorph.io import locations
from flowmorph.io.atomic_upload import PartialFileDeletedError, stage_output
from flowmorph.io.filesets import get_metadata_is_data

_MAX_RETRIES = 5


def correct_file(task: Task, correctors: Sequence[FlowCorrector]) -> Outcome:
    """Write the corrected copy or friend of one input, unless an up-to-date output exists.

    Args:
        task: the input, the output and the options.
        correctors: the correctors to apply, in one pass.

    Returns:
        The outcome. An error of the input or the storage is returned as a failed outcome, so that other tasks continue.
    """
    try:
        # Another job deletes this output's partial files when it ends. If it finished the output, the retry skips it.
        for _ in range(_MAX_RETRIES):
            with suppress(PartialFileDeletedError):
                return _run_task(task, correctors)
        return _run_task(task, correctors)
    except FlowmorphError as error:
        message = str(error)
    except OSError as error:
        message = f"cannot write {task.output}: {error.strerror or error}."
    return Outcome("failed", error=locations.redact_secrets(message, task.input, task.output_directory))


def _run_task(task: Task, correctors: Sequence[FlowCorrector]) -> Outcome:
    provenance: dict[str, Any] = {
        "version": version("flowmorph"),
        "models": [corrector.settings for corrector in correctors],
        "input": output_metadata.describe_input(task.input),
        "trees": sorted(task.trees),
        "friend": task.friend,
        "is_data": get_metadata_is_data(task.metadata) if task.is_data is None else task.is_data,
    }
    default_tree = correctors[0].specs[0].model.header.tree
    metadata = output_metadata.load_metadata(task, default_tree)
    if metadata and overwrite_policy.is_up_to_date(task, metadata, provenance, default_tree):
        return Outcome("skipped", metadata["entries"], Counts(**metadata["counts"]), metadata["uuid"])

    new_branches: dict[str, list[str]] = {}

    def check_replaceable() -> None:
        current_metadata = output_metadata.load_metadata(task, default_tree)
        if current_metadata:
            overwrite_policy.check_same_input(task, current_metadata)
            overwrite_policy.check_branches_preserved(task, current_metadata, new_branches)

    def prepare_write(branches_by_tree: Mapping[str, list[str]]) -> None:
        """Run once the input's trees and their stored friends are open, before `provenance` is copied to the output."""
        provenance["stored_friends"] = output_metadata.describe_stored_friends(task, opened_files)
        new_branches.update(branches_by_tree)
        check_replaceable()

    def is_output_damaged() -> bool:
        return output_metadata.read_raw_metadata(task) is None

    with (
        stage_output(str(task.output), may_overwrite_in_place=is_output_damaged) as local_file,
        locations.record_opened_files() as opened_files,
    ):
        result = write_corrected_file(
            task.input,
            task.trees,
            local_file,
            friend=task.friend,
            correctors=correctors,
            is_data=task.is_data,
            dataset=task.metadata,
            recipe=provenance,
            check=prepare_write,
        )
        check_replaceable()  # another job may have created the output during the write
    if isinstance(task.output, Path):
        _evict_from_page_cache(task.output)
    return Outcome("written", result.entries, result.counts, result.uuid)


def _evict_from_page_cache(path: Path) -> None:
    """Release the file's pages, so that the next output reuses them.

    A large run would otherwise fill all memory with files that it never reads again. In a virtual machine, copying
    into pages that have not been used before takes five times as long.
    """
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
