"""Assign each input its output and its models, before any file is written."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any, TypeAlias

from flowmorph.aliases import StrPath
from flowmorph.correction.apply import model_paths
from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.batch.manifest import read_manifest
from flowmorph.correction.batch.output_paths import assign_output_names
from flowmorph.correction.batch.overwrite_policy import check_output_origin
from flowmorph.correction.batch.tasks import Task
from flowmorph.correction.model.correction import Categories, Correction
from flowmorph.errors import ConfigError, StorageError
from flowmorph.io.filesets import Fileset, InputFile, expand_input_files
from flowmorph.io.locations import canonicalise_location, get_selecting_query, redact_url

ModelSource: TypeAlias = FlowCorrector | Correction | Categories | StrPath


def plan_tasks(
    inputs: Iterable[StrPath | Fileset],
    output_directory: str,
    *,
    trees: Sequence[str],
    friend: bool,
    is_data: bool | None,
) -> list[Task]:
    """Create one task for each distinct input file, and check that every output may be written.

    Args:
        inputs: paths, globs, URLs and filesets.
        output_directory: an absolute path or a URL.
        trees: tree names or patterns, which override those in `inputs`. May be empty.
        friend: whether to write friends instead of full copies.
        is_data: the sample type of all inputs, or None to infer it for each.

    Returns:
        The tasks, in the order of `inputs`. A file that is listed with several trees has one task for all of them.

    Raises:
        ConfigError: if there are no input files, or one is listed with conflicting queries or metadata.
        StorageError: if an output would overwrite an input, a foreign file or the output of another input.
    """
    files: dict[str, InputFile] = {}  # by canonical location
    trees_by_file: dict[str, list[str]] = {}
    for file in chain.from_iterable(map(expand_input_files, inputs)):
        key = canonicalise_location(file.location)
        _check_consistent_listing(files.setdefault(key, file), file)
        file_trees = trees_by_file.setdefault(key, list(trees))
        if file.tree and not trees:
            file_trees.append(file.tree)
    if not files:
        raise ConfigError("there are no input files.")

    manifest_entries = read_manifest(output_directory)
    input_by_output = {name: entry["input"] for name, entry in manifest_entries.items()}
    names = assign_output_names([file.location for file in files.values()], input_by_output)
    tasks = []
    for (key, file), name in zip(files.items(), names, strict=True):
        distinct_trees = tuple(dict.fromkeys(trees_by_file[key]))
        task = Task(file.location, output_directory, name, distinct_trees, friend, is_data, file.metadata)
        output = str(task.output)
        if canonicalise_location(output) in files:
            raise StorageError(f"the output {redact_url(output)} is one of the inputs. Choose another directory.")
        tasks.append(task)
    for task in tasks:
        check_output_origin(task, manifest_entries.get(task.name, {}))
    return tasks


def select_correctors(
    models: Sequence[ModelSource], tasks: Sequence[Task], options: Mapping[str, Any]
) -> list[tuple[FlowCorrector, ...]]:
    """Select the correctors of each task, loading each model once.

    Args:
        models: correctors, models or paths. `{key}` in a path is replaced by that key of the task's metadata.
        tasks: the tasks.
        options: keyword arguments of `FlowCorrector`, for the `models` that are not correctors.

    Returns:
        For each task, one corrector for each of `models`.

    Raises:
        FlowmorphError: if `models` is empty, or a model cannot be selected or loaded.
    """
    if not models:
        raise ConfigError("there is no model to apply: `models` is empty.")
    corrector_cache: dict[Any, FlowCorrector] = {}
    glob_model_files = cache(model_paths.glob_model_files)

    def get_corrector(model: ModelSource, metadata: Mapping[str, Any]) -> FlowCorrector:
        if isinstance(model, FlowCorrector):
            corrector = model.for_dataset(metadata)
            return corrector_cache.setdefault(tuple(corrector.specs), corrector)
        if isinstance(model, str | os.PathLike):
            path = os.fspath(model)
            if model_paths.is_path_template(path):
                model = model_paths.select_model_file(path, metadata, glob_model_files(path))
        if model not in corrector_cache:
            corrector_cache[model] = FlowCorrector(model, **options)
        return corrector_cache[model]

    return [tuple(get_corrector(model, task.metadata) for model in models) for task in tasks]


def _check_consistent_listing(first: InputFile, repeated: InputFile) -> None:
    """Raise unless two listings of one canonical location can share a task."""
    if get_selecting_query(first.location) != get_selecting_query(repeated.location):
        raise ConfigError(
            f"{redact_url(repeated.location)} is listed with different queries, which may select different "
            "files, and both would have the same output name. Give each of these URLs its own output directory."
        )
    if first.metadata != repeated.metadata:
        raise ConfigError(
            f"{redact_url(repeated.location)} is listed twice, with different datasets or metadata: "
            f"{first.metadata.get('dataset')!r} and {repeated.metadata.get('dataset')!r}."
        )
