"""Select a model file through a path template, in which `{key}` stands for a key of the dataset's metadata."""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flowmorph.errors import ConfigError, ModelFileError, format_suggestions

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PATH_COMPONENT = re.compile(r"[^/\\]*[^/\\.][^/\\]*")  # no separator, and not only dots


def is_path_template(path: str) -> bool:
    """Return whether `path` is a template: it has a `{key}`, and no file has that literal name."""
    return bool(_PLACEHOLDER.search(path)) and not Path(path).exists()


def glob_model_files(path_template: str) -> list[str]:
    """Return the sorted paths of all files that `path_template` matches for some metadata.

    Raises:
        ModelFileError: if no file matches.
    """
    literal_segments = _PLACEHOLDER.split(path_template)[::2]
    glob_pattern = "*".join(map(glob.escape, literal_segments))
    paths = sorted(glob.glob(glob_pattern))  # noqa: PTH207 (`Path.glob` takes no absolute pattern)
    if not paths:
        raise ModelFileError(f"no model file matches {path_template!r}.")
    return paths


def select_model_file(path_template: str, metadata: Mapping[str, Any], candidate_paths: list[str]) -> str:
    """Return the model file of a dataset.

    Args:
        path_template: a path with `{key}` placeholders.
        metadata: the dataset's metadata.
        candidate_paths: the result of `glob_model_files`.

    Returns:
        The item of `candidate_paths` that equals the filled template.

    Raises:
        ConfigError: if `metadata` lacks a key, or if its value cannot be part of a file name.
        ModelFileError: if no candidate matches.
    """
    expected_path = _fill_template(path_template, metadata)
    for path in candidate_paths:
        if Path(path) == Path(expected_path):
            return path
    keys = dict.fromkeys(_PLACEHOLDER.findall(path_template))
    values = " and ".join(f"{key} {str(metadata[key])!r}" for key in keys)
    raise ModelFileError(
        f"{_describe_dataset(metadata)} has {values}, for which there is no model file {expected_path!r}. "
        f"Available: {', '.join(candidate_paths)}."
    )


def _fill_template(path_template: str, metadata: Mapping[str, Any]) -> str:
    def get_value(match: re.Match[str]) -> str:
        key = match[1]
        if key not in metadata:
            raise ConfigError(
                f"{path_template}: {_describe_dataset(metadata)} has no metadata {key!r}."
                f"{format_suggestions(key, metadata)}"
            )
        value = str(metadata[key])
        if not _PATH_COMPONENT.fullmatch(value):
            raise ConfigError(
                f"{path_template}: the metadata {key!r} is {value!r}, which cannot be part of a file name."
            )
        return value

    return _PLACEHOLDER.sub(get_value, path_template)


def _describe_dataset(metadata: Mapping[str, Any]) -> str:
    return f"the dataset {metadata['dataset']!r}" if "dataset" in metadata else "an input outside a fileset"
