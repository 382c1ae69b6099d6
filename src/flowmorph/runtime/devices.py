"""Select the device and the engine. A name such as "auto" is resolved in the process that runs the computation."""

from __future__ import annotations

import ctypes
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

from flowmorph.errors import DeviceError, FlowmorphError, format_suggestions
from flowmorph.runtime.host import HOST, Device

DEVICES = ("auto", "cpu", "cuda")
ENGINES = ("fused", "torch")
ENGINE_VARIABLE = "FLOWMORPH_ENGINE"

logger = logging.getLogger("flowmorph")
_Result = TypeVar("_Result")
_failed_engines: set[str] = set()  # engines that failed on this process's GPU, where "auto" does not retry them


def run_on_device(device: str, function: Callable[[Device], _Result], *, engine: str | None = None) -> _Result:
    """Call `function` with the resolved device, and handle GPU failures. Every GPU computation goes through here.

    A GPU failure can raise any exception type, so with "auto" the call is repeated on the CPU. If that fails too, the
    GPU was not the cause, and the CPU's exception propagates. Otherwise the process uses the CPU from then on.

    Args:
        device: "auto", "cpu" or "cuda".
        function: the computation. It must be safe to repeat, and must not return a lazy or asynchronous result.
        engine: as in `resolve_device`. Training and scoring, which use torch directly, pass "torch" and read the
            device's `name`.

    Returns:
        The result of `function`.

    Raises:
        DeviceError: if `device` or `engine` is unknown, or `device` is "cuda" and the GPU is absent or fails.
    """
    resolved_device = resolve_device(device, engine)
    if not resolved_device.is_gpu:
        return function(resolved_device)
    try:
        return function(resolved_device)
    except Exception as error:
        detail = str(error).strip().partition("\n")[0]
        failure = (
            f"the GPU {resolved_device.name} failed with the {resolved_device.engine} engine "
            f"({type(error).__name__}: {detail})"
        )
        if device == "cuda":
            if isinstance(error, FlowmorphError) or getattr(error, "errno", None):  # bad input, or a full disk
                raise
            raise DeviceError(f"{failure}. Use the device 'auto' or 'cpu'.") from error
    # Outside the `except` block, the traceback and the GPU tensors that it references have been released.
    result = function(resolve_device("cpu", engine))
    _failed_engines.add(resolved_device.engine)
    logger.warning("%s, so this process uses the CPU instead.", failure)
    return result


def check_device(device: str) -> None:
    """Validate a device name, but not its availability: the submitting machine may lack the workers' GPUs.

    Args:
        device: the name to validate.

    Raises:
        DeviceError: if `device` is not in `DEVICES`.
    """
    if device not in DEVICES:
        raise DeviceError(f"unknown device {device!r}.{format_suggestions(device, DEVICES)}")


def resolve_device(device: str, engine: str | None = None) -> Device:
    """Return the device on which this process would start a computation now.

    Without the GPU compiler, numba-cuda, "cuda" defaults to the torch engine. "auto" then selects the CPU, because the
    torch engine launches thousands of small operations in each call.

    Args:
        device: "auto", "cpu" or "cuda".
        engine: "fused" or "torch". Defaults to the environment variable FLOWMORPH_ENGINE, and then to "fused".

    Returns:
        `HOST` for the fused engine on the CPU, and otherwise a `TorchDevice`.

    Raises:
        DeviceError: if `device` or `engine` is unknown, or `device` is "cuda" and there is no GPU.
    """
    engine = engine or os.environ.get(ENGINE_VARIABLE)
    if engine and engine not in ENGINES:
        raise DeviceError(
            f"{ENGINE_VARIABLE} names the unknown engine {engine!r}.{format_suggestions(engine, ENGINES)}"
        )
    if not engine:
        engine = "torch" if device == "cuda" and not _has_gpu_compiler() else "fused"
    name = get_torch_device_name(device, engine)
    if (name, engine) == (HOST.name, HOST.engine):
        return HOST
    from flowmorph.runtime.torch_device import TorchDevice

    return TorchDevice(name, engine)


def get_torch_device_name(device: str, engine: str = "torch") -> str:
    """Return torch's name for the device on which this process would run `engine` now.

    Args:
        device: "auto", "cpu" or "cuda".
        engine: "fused" or "torch".

    Returns:
        "cpu" or "cuda:<index>". dask workers are assigned to the visible GPUs round-robin.

    Raises:
        DeviceError: if `device` is unknown, or is "cuda" and there is no GPU.
    """
    check_device(device)
    is_engine_unusable = engine in _failed_engines or (engine == "fused" and not _has_gpu_compiler())
    if device == "cpu" or (device == "auto" and is_engine_unusable):
        return "cpu"
    gpu_count = _count_gpus()
    if gpu_count:
        return f"cuda:{_get_worker_index() % gpu_count}"
    if device == "cuda":
        raise DeviceError("device 'cuda' is not available: torch finds no GPU on this machine. Use 'auto' or 'cpu'.")
    return "cpu"


@cache
def _has_gpu_compiler() -> bool:
    return find_spec("numba_cuda") is not None


@cache
def _count_gpus() -> int:
    try:
        # Without the driver, there is no need to import torch.
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        import torch

        # This queries NVML. `is_available` would initialise CUDA, which no forked child could then use.
        return torch.cuda.device_count()
    except (OSError, ImportError, RuntimeError):
        return 0


def _get_worker_index() -> int:
    """Return the index of this dask worker, or 0 outside a worker."""
    try:
        name = sys.modules["distributed"].get_worker().name
    except (KeyError, ValueError):
        return 0
    suffix = str(name).rpartition("-")[2]
    if suffix.isdecimal():
        return int(suffix)
    return _get_sibling_index(os.getpid())  # `dask worker` without `--name` names each worker after its address


@cache
def _get_sibling_index(pid: int) -> int:
    """Return the position of the process `pid` among its parent's children, or 0 if no nanny started it.

    `dask worker --nworkers N` starts its workers together, so their positions are consecutive.
    """
    if multiprocessing.parent_process() is None:
        return 0
    import psutil  # type: ignore[import-untyped]  # a dependency of distributed

    sibling_pids: list[int] = sorted(child.pid for child in psutil.Process(os.getppid()).children())
    return sibling_pids.index(pid)
