"""Assign each input file a path in the output directory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os.path import normpath
from pathlib import PurePosixPath

from flowmorph.errors import StorageError
from flowmorph.io import locations
from flowmorph.io.locations import canonicalise_location, redact_url


def assign_output_names(inputs: Sequence[str], input_by_output: Mapping[str, str]) -> list[str]:
    """Return the path of each input's output, relative to the output directory.

    All files of one input directory map to one output subdirectory, which is the same in every run. That is the output
    directory itself, unless names would collide. Then each new input directory keeps its last `depth` path components,
    with the smallest `depth` that gives distinct names and distinct subdirectories.

    Args:
        inputs: absolute paths and URLs.
        input_by_output: the input of each output in the manifest. These assignments are preserved.

    Raises:
        StorageError: if two inputs have the same output name at every depth.
    """
    recorded_names = {canonicalise_location(location): name for name, location in input_by_output.items()}
    recorded_subdirectories = {
        _get_input_directory(location): PurePosixPath(name).parent for name, location in input_by_output.items()
    }
    canonical_inputs = [canonicalise_location(location) for location in inputs]
    directories = [_get_input_directory(location) for location in inputs]
    file_names = [locations.split(redact_url(location))[1] for location in inputs]
    components_by_directory = dict(zip(directories, map(_split_parent_components, inputs), strict=True))
    prefix_length = _count_common_components(components_by_directory.values())
    reused_subdirectories = {recorded_subdirectories[key] for key in recorded_subdirectories.keys() & directories}

    for depth in range(max(map(len, components_by_directory.values())) + 2):
        new_subdirectories = {
            directory: PurePosixPath(*components[max(prefix_length, len(components) - depth) :])
            for directory, components in components_by_directory.items()
            if directory not in recorded_subdirectories
        }
        subdirectories = recorded_subdirectories | new_subdirectories
        names = [
            str(PurePosixPath(recorded_names.get(location, subdirectories[directory] / file_name)))
            for location, directory, file_name in zip(canonical_inputs, directories, file_names, strict=True)
        ]
        colliding_indices = _find_first_collision(names)
        if depth == 0:  # a flat layout, unless this run also writes to a recorded subdirectory
            is_valid_layout = reused_subdirectories <= {PurePosixPath()}
        else:
            unused_subdirectories = set(new_subdirectories.values()) - reused_subdirectories
            is_valid_layout = len(unused_subdirectories) == len(new_subdirectories)
        if is_valid_layout and not colliding_indices:
            return names

    if colliding_indices:
        first, second = colliding_indices[:2]
        raise StorageError(
            f"{redact_url(inputs[first])} and {redact_url(inputs[second])} would both be written as {names[first]}. "
            "Choose another output directory."
        )
    return names


def _get_input_directory(location: str) -> str:
    return canonicalise_location(locations.split(location)[0])


def _split_parent_components(location: str) -> list[str]:
    """Return the names of the directories that contain a file, outermost first."""
    components = re.split(r"[/\\]", normpath(redact_url(location)))
    return [component for component in components if component not in ("", "..")][:-1]


def _count_common_components(paths: Iterable[Sequence[str]]) -> int:
    """Return the length of the longest common prefix of `paths`."""
    count = 0
    for components in zip(*paths, strict=False):
        if len(set(components)) > 1:
            break
        count += 1
    return count


def _find_first_collision(names: Sequence[str]) -> list[int]:
    """Return the indices of the first name that is repeated, ignoring case as some file systems do; or []."""
    folded_names = [name.casefold() for name in names]
    for repeated_name, count in Counter(folded_names).items():
        if count > 1:
            return [index for index, name in enumerate(folded_names) if name == repeated_name]
    return []
