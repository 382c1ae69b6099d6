"""CUDA graph capture. A training step has hundreds of small operations, which a graph launches at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor

WARMUP_CALLS = 3  # run eagerly before the capture, so that torch and its libraries can initialise


class GraphedMethod:
    """A bound method that is captured as a CUDA graph and replayed on a GPU, and called directly on other devices.

    The method must not transfer data between host and device, and must write all its results in place. Its arguments
    must have the same shapes in every call.

    The reference to the method is weak. Its object usually owns this one, and a reference cycle would leave the graph
    to the garbage collector, which may free it during another capture and so abort that capture.

    Args:
        method: The bound method, which takes tensors and returns nothing.
        device: The device on which it computes.
    """

    def __init__(self, method: Callable[..., None], device: torch.device) -> None:
        self._get_method: Callable[[], Any] = WeakMethod(method)
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._eager_call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._static_arguments: list[Tensor] = []

    def __call__(self, *arguments: Tensor) -> None:
        """Run the method on `arguments`."""
        method = self._get_method()
        if self._stream is None:
            method(*arguments)
            return
        with torch.cuda.device(self._device):
            if self._eager_call_count < WARMUP_CALLS:
                self._eager_call_count += 1
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    method(*arguments)
                torch.cuda.current_stream().wait_stream(self._stream)
                return
            if self._graph is None:
                self._static_arguments = [argument.clone() for argument in arguments]
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph, stream=self._stream):  # records the operations without running them
                    method(*self._static_arguments)
            for static_argument, argument in zip(self._static_arguments, arguments, strict=True):
                static_argument.copy_(argument)
            self._graph.replay()
