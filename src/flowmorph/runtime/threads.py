"""Map a function over items, or over blocks of rows, on a thread pool."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

from flowmorph.errors import ConfigError

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_thread_limit: ContextVar[int] = ContextVar("thread_limit")  # set by the enclosing `map_in_threads`


def get_default_thread_count() -> int:
    """Return OMP_NUM_THREADS, which dask and batch systems set, or else the number of usable cores."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdigit():
        return max(int(limit), 1)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def check_threads(threads: int | None) -> None:
    """Validate a thread count.

    Args:
        threads: The requested thread count, or None for the default.

    Raises:
        ConfigError: If `threads` is less than 1.
    """
    if threads is not None and threads < 1:
        raise ConfigError(f"threads must be at least 1, not {threads}.")


def split_into_blocks(row_count: int, block_size: int) -> Iterator[slice]:
    """Split a range of rows into blocks.

    Args:
        row_count: The number of rows.
        block_size: The maximum number of rows in a block.

    Yields:
        Consecutive slices that cover `range(row_count)`.
    """
    for start in range(0, row_count, block_size):
        yield slice(start, min(start + block_size, row_count))


def map_blocks(
    function: Callable[[slice], _Result], row_count: int, block_size: int, threads: int | None = None
) -> list[_Result]:
    """Apply `map_in_threads` to consecutive blocks of rows.

    Args:
        function: Called with the slice of each block.
        row_count: The number of rows.
        block_size: The maximum number of rows in a block.
        threads: The maximum thread count. Defaults to `get_default_thread_count()`.

    Returns:
        The results, in the order of the blocks.
    """
    return map_in_threads(function, split_into_blocks(row_count, block_size), threads)


def map_in_threads(
    function: Callable[[_Item], _Result], items: Iterable[_Item], threads: int | None = None
) -> list[_Result]:
    """Apply a function to each item, in a copy of the caller's context (which includes `np.errstate`).

    A single item or thread runs in the calling thread. A call from inside a pool runs serially, so nested calls never
    exceed the outermost `threads`. The exception of the first failing item is raised, and cancels the pending items.

    Args:
        function: Called with each item.
        items: The arguments.
        threads: The maximum thread count. Defaults to `get_default_thread_count()`.

    Returns:
        The results, in the order of `items`.
    """
    items = list(items)
    thread_count = threads or get_default_thread_count()
    thread_count = min(thread_count, _thread_limit.get(thread_count))
    context = copy_context()
    if thread_count == 1 or len(items) <= 1:
        context.run(_thread_limit.set, thread_count)
        return [context.run(function, item) for item in items]

    context.run(_thread_limit.set, 1)
    # A pool per call leaves no threads behind that a later fork would break.
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda item: context.copy().run(function, item), items))
