"""Start a local dask cluster, or connect to an existing one."""

from __future__ import annotations

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing import resource_tracker
from typing import TYPE_CHECKING, Any

from flowmorph.errors import ConfigError

if TYPE_CHECKING:
    from distributed import Client

_LOCAL_DASK_CONFIG = {
    # Tasks with a common dependency are all assigned to the worker that has it, until an idle worker steals them.
    "distributed.scheduler.work-stealing-interval": "100ms",
    # These monitors poll continuously in every process, and serve only the dashboard, which is disabled.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}


@dataclass(frozen=True)
class Cluster:
    """The choice of where tasks run. At most one attribute is set; with none, tasks run serially in this process.

    Attributes:
        workers: the number of processes of a new local cluster.
        scheduler: the address of a dask scheduler.
        client: the user's dask `Client`.
    """

    workers: int | None = None
    scheduler: str | None = None
    client: Any = None

    def __post_init__(self) -> None:
        names = [name for name in ("workers", "scheduler", "client") if getattr(self, name) is not None]
        if len(names) > 1:
            raise ConfigError(f"give only one of workers, scheduler and client; got {' and '.join(names)}.")
        if self.workers is not None and self.workers < 1:
            raise ConfigError(f"workers must be at least 1, not {self.workers}.")

    @property
    def is_local(self) -> bool:
        """Whether the tasks run on this machine, serially or on a new local cluster."""
        return self.scheduler is None and self.client is None

    @property
    def is_serial(self) -> bool:
        """Whether the tasks run in this process, without dask."""
        return self.is_local and self.workers is None

    def connect_client(self, task_count: int) -> AbstractContextManager[Client]:
        """Open a client of the cluster.

        Args:
            task_count: the number of tasks, which limits the worker count of a new local cluster.

        Returns:
            A context manager that yields the client. It does not close a client that the user supplied.
        """
        if self.client is not None:
            return nullcontext(self.client)
        worker_count = None if self.workers is None else min(self.workers, task_count)
        return connect(worker_count, self.scheduler)


@contextmanager
def connect(workers: int | None, scheduler: str | None) -> Iterator[Client]:
    """Connect to a scheduler, or start a local cluster of single-threaded processes that listen on loopback only.

    Args:
        workers: the number of processes to start, or None to connect to `scheduler`.
        scheduler: the address of a dask scheduler.

    Yields:
        The client. It is closed on exit, together with a cluster that was started.

    Raises:
        ConfigError: if dask is not installed, or the connection fails.
    """
    try:
        import dask
        import distributed
    except ImportError:
        raise ConfigError("workers and schedulers need dask: install flowmorph with its extra `dask`.") from None

    with ExitStack() as stack:
        target: Any = scheduler
        if workers is not None:
            stack.enter_context(_restore_environment())
            stack.enter_context(dask.config.set(_LOCAL_DASK_CONFIG))
            with _block_interrupts():
                target = stack.enter_context(
                    distributed.LocalCluster(
                        n_workers=workers,
                        threads_per_worker=1,
                        host="127.0.0.1",
                        dashboard_address=None,
                        # The scheduler serves HTTP even without a dashboard, by default on every interface.
                        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                        worker_dashboard_address="127.0.0.1:0",
                        silence_logs=logging.CRITICAL,
                    )
                )
        try:
            client = stack.enter_context(distributed.Client(target, set_as_default=False))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot join the scheduler {scheduler!r}: {error}") from None
        yield client


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Restore `os.environ` on exit. dask sets OMP_NUM_THREADS and others in the process that starts its workers."""
    saved_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - saved_environment.keys():
            del os.environ[name]
        os.environ.update(saved_environment)


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Block SIGINT, so that the processes started in the block inherit that signal mask.

    A terminal sends Ctrl-C to the whole process group. Only the parent should handle it, and stop its workers.
    """
    if os.name != "posix":
        yield
        return
    # Otherwise the first worker would start the resource tracker, and starting it unblocks SIGINT.
    resource_tracker.ensure_running()
    saved_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, saved_mask)
