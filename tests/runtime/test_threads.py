"""`map_in_threads` and `map_blocks`. No test depends on timing: the timeouts only end a deadlock."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flowmorph.runtime.threads import map_blocks, map_in_threads

TIMEOUT_SECONDS = 60


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_in_threads_nested_call_starts_no_threads(thread_count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    barrier = threading.Barrier(thread_count, timeout=TIMEOUT_SECONDS)
    thread_ids = set()

    def record_thread(item):
        thread_ids.add(threading.get_ident())
        return item

    def map_ten_items(index):
        barrier.wait()  # passes only if thread_count outer items run concurrently
        return map_in_threads(record_thread, range(10 * index, 10 * index + 10))

    results = map_in_threads(map_ten_items, range(6), thread_count)
    assert np.ravel(results).tolist() == list(range(60))
    assert len(thread_ids) == thread_count


def test_map_in_threads_single_item_passes_its_threads_to_nested_call():
    barrier = threading.Barrier(3, timeout=TIMEOUT_SECONDS)

    def map_three_items(_):
        return threading.get_ident(), map_in_threads(lambda _: barrier.wait(), range(3), 3)

    ((thread_id, arrival_indices),) = map_in_threads(map_three_items, [0], 3)
    assert thread_id == threading.get_ident()
    assert sorted(arrival_indices) == [0, 1, 2]


def test_map_blocks_raises_first_error_and_cancels_pending_blocks(monkeypatch):
    second_block_failed, pool_is_closing = threading.Event(), threading.Event()
    started_rows = []
    shutdown = ThreadPoolExecutor.shutdown

    def signal_shutdown(pool, **options):
        pool_is_closing.set()
        shutdown(pool, **options)

    def raise_block_index(rows):
        started_rows.append(rows.start)
        if rows.start == 0:
            assert second_block_failed.wait(TIMEOUT_SECONDS)
        elif rows.start == 1:
            second_block_failed.set()
        else:
            assert pool_is_closing.wait(TIMEOUT_SECONDS)
        raise ValueError(rows.start)

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", signal_shutdown)
    with pytest.raises(ValueError, match=r"^0$"):
        map_blocks(raise_block_index, 100, 1, 3)
    assert len(started_rows) <= 2 + 3  # the two that failed, and one for each thread


def test_map_in_threads_inherits_errstate():
    with np.errstate(divide="ignore"):
        assert map_in_threads(lambda x: np.float64(1) / x, [0] * 8, 4) == [np.inf] * 8
