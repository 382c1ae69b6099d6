"""A GPU for machines without one. It computes on the CPU, and fails on request as a real one does."""

import contextlib
import os
import sys
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.overrides import TorchFunctionMode

from flowmorph.engines import registry
from flowmorph.engines.cpu import CpuEngine
from flowmorph.runtime import devices, torch_device

NO_KERNELS = RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with ...")
BUSY = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class MockGpu(TorchFunctionMode):
    """Sends what is meant for "cuda:0" to the CPU, and counts torch's calls from the first of those on.

    From call number `fails_at` on, `error` is raised by each call that names the GPU, and by the first `torch.cat`,
    which stands for arithmetic there. The fused engine's results are multiplied by `gain`.
    """

    def __init__(self, fails_at=None, error=NO_KERNELS, gain=1):
        super().__init__()
        self.fails_at = fails_at
        self.error = error
        self.gain = gain
        self.calls = 0
        self.refusals = 0
        self.pid = os.getpid()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        targets_gpu = any(map(_is_gpu, [*args, *kwargs.values()]))
        if targets_gpu and os.getpid() != self.pid:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if targets_gpu or self.calls > 0:
            self.calls += 1
        is_failing = self.fails_at is not None and self.calls >= self.fails_at
        if is_failing and (targets_gpu or (function is torch.cat and not self.refusals)):
            self.refusals += 1
            raise type(self.error)(*self.error.args)
        return function(
            *map(_redirect_to_cpu, args), **{name: _redirect_to_cpu(value) for name, value in kwargs.items()}
        )

    def create_fused_engine(self, program, device):
        cpu_engine = CpuEngine(program)
        torch.zeros(1, device=device)
        engine = MagicMock(bytes_per_row=0)
        engine.side_effect = lambda *tensors, **settings: (
            self.gain * torch.tensor(cpu_engine(*(a.numpy() for a in tensors), **settings), device=device)
        )
        return engine


def _is_gpu(value):
    return isinstance(value, str) and value == "cuda:0"


def _redirect_to_cpu(value):
    return "cpu" if _is_gpu(value) else value


@contextlib.contextmanager
def mock_gpu(*, compiler=True, **failure_options):
    """Simulate a process with one unused `MockGpu`, which takes `failure_options`."""
    gpu = MockGpu(**failure_options)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(devices.ENGINE_VARIABLE, raising=False)
        patch.setattr(devices, "_count_gpus", lambda: 1)
        patch.setattr(devices, "_has_gpu_compiler", lambda: compiler)
        patch.setattr(devices, "_failed_engines", set())
        patch.setattr(registry, "_engines", OrderedDict())
        patch.setattr(torch_device, "_idle_streams", defaultdict(torch_device._idle_streams.default_factory))
        patch.setitem(sys.modules, "flowmorph.engines.cuda", SimpleNamespace(CudaEngine=gpu.create_fused_engine))
        for name in ("Stream", "stream"):
            patch.setattr(torch.cuda, name, lambda _: contextlib.nullcontext())
        for name in ("memory_reserved", "memory_allocated"):
            patch.setattr(torch.cuda, name, lambda _: 0)
        # So little memory gives several blocks and one thread, which is needed because the mock is thread-local.
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (2e6, 2e6))
        with gpu:
            yield gpu
