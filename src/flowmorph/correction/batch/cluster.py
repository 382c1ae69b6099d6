"""Run file tasks on a dask cluster."""

from __future__ import annotations

import pickle
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any
from uuid import uuid4

from flowmorph.correction.apply.corrector import FlowCorrector
from flowmorph.correction.batch.tasks import Outcome, Task
from flowmorph.correction.batch.worker import correct_file
from flowmorph.io.locations import redact_secrets
from flowmorph.runtime.cluster import Cluster


def run_on_cluster(
    tasks: Sequence[Task], correctors: Sequence[tuple[FlowCorrector, ...]], cluster: Cluster
) -> Generator[tuple[int, Outcome], None, None]:
    """Run `correct_file` for each task. Closing the generator cancels the tasks, and stops a cluster that it started.

    Args:
        tasks: the tasks.
        correctors: the correctors of each task.
        cluster: the cluster to start or connect to.

    Yields:
        The index and the outcome of each task, in the order of completion.
    """
    with cluster.connect_client(len(tasks)) as client:
        # dask fails every task that was assigned to a dead worker. Retrying each alone isolates the one that killed it.
        retry_indices = []
        with closing(_run_batch(client, tasks, correctors, range(len(tasks)))) as results:
            for index, outcome, worker_died in results:
                if worker_died:
                    retry_indices.append(index)
                else:
                    yield index, outcome
        for index in retry_indices:
            ((_, outcome, _),) = _run_batch(client, tasks, correctors, [index])
            yield index, outcome


def _run_batch(
    client: Any, tasks: Sequence[Task], correctors: Sequence[tuple[FlowCorrector, ...]], indices: Sequence[int]
) -> Generator[tuple[int, Outcome, bool], None, None]:
    """Run the tasks at `indices` concurrently. Yield each index, its outcome, and whether a dead worker failed it."""
    from distributed import KilledWorker, as_completed

    # The correctors are task results, because the scheduler can recompute those if workers die, unlike scattered data.
    future_by_group = {
        group: client.submit(_unpickle_correctors, pickle.dumps(group), key=f"flowmorph-models-{uuid4()}")
        for group in {correctors[index] for index in indices}
    }
    corrector_futures = [future_by_group[correctors[index]] for index in indices]
    futures = client.map(correct_file, [tasks[index] for index in indices], corrector_futures, pure=False)
    index_by_key = {future.key: index for index, future in zip(indices, futures, strict=True)}
    try:
        for future in as_completed(futures, loop=client.loop):
            index = index_by_key[future.key]
            worker_died = False
            try:
                outcome = future.result()
            except Exception as error:  # noqa: BLE001 (any error fails only this file)
                worker_died = isinstance(error, KilledWorker)
                task = tasks[index]
                reason = redact_secrets(f"{type(error).__name__}: {error}", task.input, task.output_directory)
                outcome = Outcome("failed", error=f"its task failed on the cluster ({reason}).")
            yield index, outcome, worker_died
            future.release()  # otherwise the scheduler recomputes it if its worker dies
    finally:
        client.cancel(futures)


def _unpickle_correctors(pickled: bytes) -> tuple[FlowCorrector, ...]:
    correctors: tuple[FlowCorrector, ...] = pickle.loads(pickled)
    for corrector in correctors:
        corrector.threads = corrector.threads or 1  # dask already runs a task on each of a worker's threads
    return correctors
