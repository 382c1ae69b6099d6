"""A device whose arrays are torch tensors."""

from __future__ import annotations

import queue
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from flowmorph.aliases import Array
from flowmorph.runtime.host import Device
from flowmorph.runtime.threads import get_default_thread_count

if TYPE_CHECKING:
    from flowmorph.engines.registry import Engine

MAX_STREAMS = 8
MAX_MEMORY_FRACTION = 0.25  # of the free GPU memory, since other workers may use the same GPU
MAX_BLOCK_FACTOR = 32  # the maximum block size on a GPU, in multiples of the CPU's

# torch caches freed memory per stream, so streams are pooled for reuse. The key is the device name.
_idle_streams: defaultdict[str, queue.SimpleQueue[torch.cuda.Stream]] = defaultdict(queue.SimpleQueue)


class TorchDevice(Device):
    """A GPU, or the CPU with the torch engine.

    On a GPU each thread uses a separate CUDA stream, so one block's transfers overlap with another's computation.

    Args:
        name: torch's name for the device.
        engine: "fused" or "torch".
    """

    def __init__(self, name: str, engine: str) -> None:
        self.name = name
        self.engine = engine

    def put(self, array: Array) -> Tensor:
        """Copy `array` to the device, through pinned memory. Unsigned integers become int64 with the same bits."""
        dtype = np.int64 if array.dtype.kind == "u" else array.dtype.newbyteorder("=")
        host_tensor = torch.empty(array.shape, dtype=getattr(torch, np.dtype(dtype).name), pin_memory=self.is_gpu)
        np.copyto(host_tensor.numpy(), array, casting="unsafe")
        return host_tensor.to(self.name, non_blocking=True)

    def get(self, array: Tensor) -> Array:
        """Copy `array` to a new NumPy array, and wait for the transfer."""
        return torch.empty(array.shape, dtype=array.dtype, pin_memory=self.is_gpu).copy_(array).numpy()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Run the block on a CUDA stream that no other thread is using. On the CPU, do nothing."""
        if not self.is_gpu:
            yield
            return
        try:
            stream = _idle_streams[self.name].get_nowait()
        except queue.Empty:
            stream = torch.cuda.Stream(self.name)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            _idle_streams[self.name].put(stream)

    def schedule(self, engine: Engine, *, rows: int, row_bytes: int, threads: int | None) -> tuple[int, int]:
        """Choose the block size and the thread count so that all blocks fit in `MAX_MEMORY_FRACTION` of the GPU."""
        if not self.is_gpu:
            return max(rows // 4, 1), 1  # torch parallelises each operation itself
        threads = min(max(threads or get_default_thread_count(), 2), MAX_STREAMS)
        cached_bytes = torch.cuda.memory_reserved(self.name) - torch.cuda.memory_allocated(self.name)
        free_bytes = torch.cuda.mem_get_info(self.name)[0] + cached_bytes
        max_total_rows = MAX_MEMORY_FRACTION * free_bytes / (row_bytes + engine.bytes_per_row)
        max_block_rows = MAX_BLOCK_FACTOR * rows
        # If memory is short, the stream count is reduced first, and the block size only at one stream.
        threads = max(min(threads, int(max_total_rows // max_block_rows)), 1)
        return max(min(int(max_total_rows), max_block_rows), 1), threads
