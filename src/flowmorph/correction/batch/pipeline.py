"""`apply`, which writes corrected copies or friends of many files."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

from tqdm.auto import tqdm

from flowmorph.aliases import StrPath
from flowmorph.correction.apply.sample_type import validate_is_data
from flowmorph.correction.batch.cluster import run_on_cluster
from flowmorph.correction.batch.manifest import MANIFEST_NAME, FilesFailed, Manifest
from flowmorph.correction.batch.planner import ModelSource, plan_tasks, select_correctors
from flowmorph.correction.batch.tasks import Outcome
from flowmorph.correction.batch.worker import correct_file
from flowmorph.errors import ConfigError, FlowmorphError, StorageError
from flowmorph.io import locations
from flowmorph.io.atomic_upload import remove_partial_files
from flowmorph.io.filesets import Fileset
from flowmorph.runtime.cluster import Cluster
from flowmorph.runtime.devices import get_torch_device_name

logger = logging.getLogger("flowmorph")


def apply(
    models: ModelSource | Sequence[ModelSource],
    inputs: StrPath | Fileset | Iterable[StrPath | Fileset],
    output: StrPath,
    *,
    friend: bool = False,
    tree: str | Sequence[str] | None = None,
    is_data: bool | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: Any = None,
    progress: bool = True,
    **options: Any,
) -> Manifest:
    """Write `output/<name>` for each input, with a branch `<branch>_corr` for each feature of each model.

    Outputs that are up to date are skipped. The files are processed serially, unless one of `workers`, `scheduler`
    and `client` is set.

    Args:
        models: model files, models or `FlowCorrector` objects. `{key}` in a path is replaced by that key of the
            dataset's metadata.
        inputs: paths, globs, URLs, and coffea filesets as dicts or JSON files.
        output: a directory, or any URL that fsspec can write to.
        friend: write only the new branches, the event identifiers and checksums, instead of a full copy.
        tree: one or more tree names or patterns, which override those in `inputs`.
        is_data: true if all inputs are real data, and false if all are simulation. By default the metadata or
            the branches of each input must determine its sample type.
        workers: the number of processes of a new local dask cluster.
        scheduler: the address of a dask scheduler.
        client: a dask `Client`, which is left open.
        progress: show a progress bar if there are several files.
        **options: keyword arguments of `FlowCorrector`, for the `models` that are not correctors.

    Returns:
        The outcome of each input, which is also saved in `output/manifest.json`.

    Raises:
        FilesFailed: after all other files are finished, if any input failed.
        FlowmorphError: before any file is written, if an argument is invalid or an output may not be overwritten.
    """
    cluster = Cluster(workers, scheduler, client)
    output_directory = locations.normalise_location(output)
    if locations.get_file_type(output_directory) == "file":
        raise StorageError(f"the output {locations.redact_url(output_directory)} is a file, not a directory.")
    if isinstance(inputs, str | os.PathLike | Mapping):
        inputs = [inputs]
    if isinstance(models, str) or not isinstance(models, Sequence):
        models = [models]
    trees = [tree] if isinstance(tree, str) else tree or []

    tasks = plan_tasks(inputs, output_directory, trees=trees, friend=friend, is_data=validate_is_data(is_data))
    correctors_by_task = select_correctors(models, tasks, options)
    correctors = list(chain.from_iterable(correctors_by_task))
    if any(corrector.replace for corrector in correctors):
        raise ConfigError("`replace` works in memory only: a written file keeps every existing branch unchanged.")
    if cluster.is_local:
        for device in {corrector.device for corrector in correctors} - {"auto"}:
            get_torch_device_name(device)  # raises if this machine lacks the device

    if cluster.is_serial:
        results = ((index, correct_file(task, correctors_by_task[index])) for index, task in enumerate(tasks))
    else:
        results = run_on_cluster(tasks, correctors_by_task, cluster)
    outcomes: dict[int, Outcome] = {}
    try:
        with closing(results):
            hide_progress = not progress or len(tasks) == 1
            outcomes.update(tqdm(results, "correcting", len(tasks), unit="file", disable=hide_progress))
    finally:  # an interrupted run also records its finished files
        remove_partial_files(str(task.output) for task in tasks)  # left by killed jobs and workers
        manifest = Manifest([(tasks[index], outcome) for index, outcome in sorted(outcomes.items())])
        _save_manifest(manifest, output_directory)
    if manifest.failures:
        raise FilesFailed(manifest)
    return manifest


def _save_manifest(manifest: Manifest, output_directory: str) -> None:
    """Save `manifest` if there is a finished output, or an existing manifest to update."""
    try:
        if manifest.outputs or locations.get_file_type(locations.join(output_directory, MANIFEST_NAME)):
            manifest.save(output_directory)
    except (OSError, FlowmorphError) as error:
        if not manifest.failures:
            raise
        logger.warning("cannot write the manifest: %s", error)  # raising would hide the errors of the failed inputs
