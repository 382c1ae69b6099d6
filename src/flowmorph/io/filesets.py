"""Input files with their trees and metadata: paths, globs, URLs, and every form of coffea's filesets.

Neither of coffea's parsers accepts all forms: `Runner` rejects a `DataGroupSpec`, which in turn rejects a `treename`,
and a list of files without their trees.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from pydantic import BaseModel, ValidationError

from flowmorph.aliases import StrPath
from flowmorph.errors import ConfigError, SampleTypeError, StorageError, format_validation_error, prefix_errors
from flowmorph.io import locations

Fileset: TypeAlias = Mapping[str, Any]

_BOOLEAN_BY_TEXT = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class InputFile(NamedTuple):
    """One input file.

    Attributes:
        location: an absolute path or a URL.
        tree: the tree's name or pattern, or None for the default tree.
        metadata: the dataset's metadata, with its name under "dataset". Empty for a file outside a fileset.
    """

    location: str
    tree: str | None
    metadata: Mapping[str, Any]


class _FileEntry(BaseModel):
    object_path: str | None = None


class _Dataset(BaseModel):
    files: list[str] | dict[str, str | _FileEntry | None]
    treename: str | None = None
    metadata: dict[Any, Any] | None = None


def expand_input_files(item: StrPath | Fileset) -> Iterator[InputFile]:
    """Expand one input argument to files.

    Args:
        item: a path, glob or URL with an optional `:tree` suffix, a fileset, or the JSON file of a fileset.

    Yields:
        Each file, with its tree and the metadata of its dataset.

    Raises:
        ConfigError: if a fileset is malformed.
        InputFileError: if a glob matches no file, or a local path outside a fileset does not exist.
        StorageError: if a directory cannot be listed, or a JSON file cannot be read.
    """
    if not isinstance(item, str | os.PathLike):
        yield from _iter_fileset_files(normalise_fileset(item, Path()))
        return
    pattern, tree = _split_tree_suffix(os.fspath(item))
    for location in locations.expand_patterns([pattern]):
        if locations.redact_url(location).lower().endswith(".json"):
            yield from _read_json_fileset(location)
        else:
            yield InputFile(location, tree, {})


def normalise_fileset(fileset: Any, base_directory: Path) -> dict[str, Any]:
    """Convert any form of coffea fileset to one standard form.

    Args:
        fileset: a mapping from dataset names to their files, or a `DataGroupSpec`.
        base_directory: the base of relative paths that do not exist in the working directory. This is the directory
            of the fileset's file, so that it can be moved together with its inputs.

    Returns:
        `{dataset: {"files": {absolute path or URL: tree or None}, "metadata": {...}}}`.

    Raises:
        ConfigError: if `fileset` is malformed.
    """
    fileset = _convert_to_builtins(fileset)
    if not isinstance(fileset, dict):
        raise ConfigError(f"not a coffea fileset: expected {{dataset: files}}, and got {type(fileset).__name__}.")
    return {name: _normalise_dataset(name, entry, base_directory) for name, entry in fileset.items()}


def get_metadata_is_data(metadata: Mapping[str, Any]) -> bool | None:
    """Read the sample type from the keys `isData`, `isRealData` and `isMC`, ignoring their case and underscores.

    Args:
        metadata: a dataset's metadata.

    Returns:
        True for real data, False for simulation, and None if none of these keys has a value.

    Raises:
        SampleTypeError: if a value is not a boolean, or two keys contradict each other.
    """
    key_by_is_data = {}
    for key, value in metadata.items():
        normalised_key = str(key).lower().replace("_", "")
        if normalised_key not in ("isdata", "isrealdata", "ismc") or value is None:
            continue
        flag = _BOOLEAN_BY_TEXT.get(str(value).lower())
        if flag is None:
            raise SampleTypeError(f"the metadata {key!r} must be true or false, not {value!r}.")
        is_data = not flag if normalised_key == "ismc" else flag
        key_by_is_data[is_data] = key
    if len(key_by_is_data) > 1:
        raise SampleTypeError(
            f"the metadata {key_by_is_data[True]!r} and {key_by_is_data[False]!r} contradict each other."
        )
    return next(iter(key_by_is_data), None)


def _read_json_fileset(location: str) -> Iterator[InputFile]:
    with locations.convert_storage_errors("read", location), locations.open_bytes(location) as stream:
        content = stream.read()
    with prefix_errors(locations.redact_url(location)):
        try:
            fileset = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"is not a valid JSON fileset: {error}") from None
        base_directory = Path() if locations.is_url(location) else Path(location).parent
        yield from _iter_fileset_files(normalise_fileset(fileset, base_directory))


def _normalise_dataset(name: str, entry: Any, base_directory: Path) -> dict[str, Any]:
    if not (isinstance(entry, dict) and "files" in entry):
        entry = {"files": entry}
    try:
        dataset = _Dataset.model_validate(entry)
    except ValidationError as error:
        raise ConfigError(f"not a coffea fileset: {name}.{format_validation_error(error)}.") from None

    file_entries: Iterable[tuple[str, str | _FileEntry | None]]
    file_entries = dataset.files.items() if isinstance(dataset.files, dict) else map(_split_tree_suffix, dataset.files)
    tree_by_location = {}
    for location, file_entry in file_entries:
        # The working directory takes precedence, as in coffea.
        if not locations.is_url(location) and not _may_exist(locations.normalise_location(location)):
            location = str(base_directory / Path(location).expanduser())
        tree = file_entry.object_path if isinstance(file_entry, _FileEntry) else file_entry
        tree_by_location[locations.normalise_location(location)] = tree or dataset.treename
    return {"files": tree_by_location, "metadata": dataset.metadata or {}}


def _iter_fileset_files(normalised_fileset: Fileset) -> Iterator[InputFile]:
    for name, dataset in normalised_fileset.items():
        for pattern, tree in dataset["files"].items():
            # Only globs are checked here, so that a missing file fails when it is read and does not abort the run.
            matches = locations.expand_patterns([pattern]) if "*" in pattern else [pattern]
            for location in matches:
                yield InputFile(location, tree, {"dataset": name, **dataset["metadata"]})


def _may_exist(path: str) -> bool:
    """Return whether `path` exists. An unreachable path counts as existing, and fails when it is read."""
    try:
        return locations.get_file_type(path) is not None
    except StorageError:
        return True


def _split_tree_suffix(text: str) -> tuple[str, str | None]:
    """Split `nano.root:Events`, the notation of uproot and coffea, unless a file has that whole name."""
    match = re.fullmatch(r"(.+\.root(?:\.\d+)?(?:\?[^:]*)?):([^:].*)", text, re.IGNORECASE)
    if match is None or os.path.exists(text):  # noqa: PTH110 (unlike `Path.exists`, it never raises)
        return text, None
    return match[1], match[2]


def _convert_to_builtins(value: Any) -> Any:
    """Recursively convert pydantic models, sets, tuples, paths and NumPy scalars to JSON-like built-in types."""
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {_convert_path(key): _convert_to_builtins(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_convert_to_builtins(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return _convert_path(value)


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} is repeated.")
    return dict(pairs)
