"""Decide whether an existing output is up to date, and whether it may be overwritten."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from flowmorph.correction.batch import output_metadata
from flowmorph.correction.batch.tasks import Task
from flowmorph.errors import StorageError
from flowmorph.io import locations
from flowmorph.io.atomic_upload import is_interrupted_upload
from flowmorph.io.locations import redact_url
from flowmorph.io.ntuples import open_ntuples
from flowmorph.io.ntuples.base import OutputMetadata

_ROOT_HEADER_BYTES = 100
_MAX_BRANCHES_IN_MESSAGE = 3


def is_up_to_date(
    task: Task, metadata: OutputMetadata, provenance: Mapping[str, Any], default_tree: str | None
) -> bool:
    """Return whether writing the output again would give the same result.

    Args:
        task: the task whose output exists.
        metadata: the metadata of that output.
        provenance: the package version, models, input and options of the current run.
        default_tree: the tree that the models correct unless the task names one.
    """
    serialised = json.loads(json.dumps(provenance))  # in the types of `metadata`: lists instead of tuples
    if any(metadata.get(key) != value for key, value in serialised.items()):
        return False
    if not metadata.get("stored_friends"):  # the common case, which needs no parsing of the input
        return True
    with (
        locations.record_opened_files() as opened_files,
        open_ntuples(task.input, task.trees, default_tree=default_tree),
    ):
        pass
    return bool(output_metadata.describe_stored_friends(task, opened_files) == metadata["stored_friends"])


def check_output_origin(task: Task, manifest_entry: Mapping[str, Any]) -> None:
    """Check that the output is absent, or that flowmorph wrote it from the task's input.

    Args:
        task: the task whose output is checked.
        manifest_entry: the output's entry in the manifest, or an empty mapping.

    Raises:
        StorageError: if another file has the output's name, or the storage fails.
    """
    output = str(task.output)
    file_type = locations.get_file_type(output)
    if file_type is None:
        return
    metadata = output_metadata.read_raw_metadata(task)
    if metadata:
        check_same_input(task, metadata)
        return
    if is_interrupted_upload(output):
        return
    if file_type == "file" and manifest_entry.get("uuid") and manifest_entry["input"] == redact_url(task.input):
        # A truncated ROOT output has lost its metadata, but its header still has its UUID.
        with locations.convert_storage_errors("read", output), locations.open_bytes(output) as stream:
            if UUID(manifest_entry["uuid"]).bytes in stream.read(_ROOT_HEADER_BYTES):
                return
    raise StorageError(
        f"{redact_url(output)} exists and is not an intact file that flowmorph wrote. "
        "Move it, or choose another directory."
    )


def check_same_input(task: Task, metadata: OutputMetadata) -> None:
    """Check that an output's `metadata` refers to the task's input, which may have changed or moved, but not both.

    The metadata omits a URL's query, which may contain a secret. So if the query may select the file, only the content
    is compared.

    Raises:
        StorageError: if the output is from another input.
    """
    is_same_location = metadata["input"]["place"] == output_metadata.hash_location(task.input)
    if is_same_location and not locations.get_selecting_query(task.input):
        return
    if metadata["input"]["content"] != output_metadata.describe_input(task.input)["content"]:
        raise StorageError(
            f"{redact_url(str(task.output))} was made from another input than {redact_url(task.input)}. "
            "Give both inputs in one command, delete that file, or choose another directory."
        )


def check_branches_preserved(task: Task, metadata: OutputMetadata, new_branches: Mapping[str, list[str]]) -> None:
    """Check that the new output will have every branch of the existing one.

    Args:
        task: the task that would overwrite the output.
        metadata: the existing output's metadata, from `load_metadata`.
        new_branches: the names of the corrected branches that the task writes, by tree.

    Raises:
        StorageError: if a corrected branch would be dropped, or a friend would replace a full copy.
    """
    output = redact_url(str(task.output))
    if task.friend and not metadata["friend"]:
        raise StorageError(
            f"a friend would replace the full copy {output}. Delete that file, or choose another directory."
        )
    for tree, existing_names in metadata["branches"].items():
        dropped_names = [name for name in existing_names if name not in new_branches.get(tree, ())]
        if not dropped_names:
            continue
        examples = ", ".join(dropped_names[:_MAX_BRANCHES_IN_MESSAGE])
        if len(dropped_names) > _MAX_BRANCHES_IN_MESSAGE:
            examples += ", ..."
        raise StorageError(
            f"this run would drop {examples} from the tree {tree!r} of {output}. "
            "Give all trees, models and variations in one command, delete that file, or choose another directory."
        )
