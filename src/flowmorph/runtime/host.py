"""The device interface, and its implementation for the CPU."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from flowmorph.aliases import Array
from flowmorph.runtime.arrays import AnyArray
from flowmorph.runtime.threads import get_default_thread_count

if TYPE_CHECKING:
    from flowmorph.engines.registry import Engine


class Device:
    """The CPU with NumPy arrays and the fused engine. The subclass `TorchDevice` covers all other combinations.

    Attributes:
        name: torch's name for the device, such as "cpu" or "cuda:0".
        engine: "fused" or "torch".
    """

    name = "cpu"
    engine = "fused"

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU."""
        return self.name != "cpu"

    def put(self, array: Array) -> AnyArray:
        """Transfer a NumPy array to this device. The result may share memory with `array`."""
        return array

    def get(self, array: AnyArray) -> Array:
        """Transfer an array of this device to NumPy. The result may share memory with `array`."""
        return array  # type: ignore[no-any-return]

    def use_stream(self) -> AbstractContextManager[object]:
        """Return the context in which one thread processes one block. On a GPU it selects a CUDA stream."""
        return nullcontext()

    def schedule(self, engine: Engine, *, rows: int, row_bytes: int, threads: int | None) -> tuple[int, int]:
        """Choose the block size and the thread count for running an engine.

        Args:
            engine: the engine that processes the blocks.
            rows: the number of rows per block that suits a CPU.
            row_bytes: the memory that the caller needs for each row, in addition to the engine's.
            threads: the requested thread count, or None for the default.

        Returns:
            The number of rows per block, and the number of threads.
        """
        return rows, threads or get_default_thread_count()


HOST = Device()
