"""Build engines, verify them on a model's check rows, and cache them in the process.

An engine runs one model on one device. Its matrices have the shape (n_channels, n_rows): a row is one object or jet,
and a channel is one quantity, such as a feature.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import DeviceError
from flowmorph.modelfile.base import Model
from flowmorph.runtime.arrays import AnyArray
from flowmorph.runtime.host import HOST, Device

if TYPE_CHECKING:
    from flowmorph.compiler.simd.program import Program

MAX_CACHED_ENGINES = 512  # enough for two models with all their replicas
CHECK_TOLERANCE = 1e-2  # in standard deviations: it detects a broken engine, and ignores rounding


class Engine(Protocol):
    """The interface of the fused engines and of the torch reference."""

    bytes_per_row: int

    def __call__(self, inputs: AnyArray, noise: AnyArray, /, *_: Any, **settings: Any) -> AnyArray:
        """Map inputs and uniform noise to outputs, all float32 of shape (n_channels, n_rows) on the engine's device.

        A correction takes the features and conditions, and returns the features and a status channel. With the
        setting `labels`, it takes the result of `pack_seeds` as `noise`. A jet flow takes finite conditions, and
        returns (eta, phi, pt) for each particle slot.
        """


class CheckRows(NamedTuple):
    """Stored inputs with the reference's outputs, each of shape (n_channels, n_rows)."""

    inputs: Array
    noise: Array
    outputs: Array
    sigma: Array  # the standard deviation of each output channel
    allowed_misses: int
    settings: Mapping[str, int] = MappingProxyType({})

    @property
    def tolerance(self) -> Array:
        """The maximum deviation of each output. A row with a larger one counts as a miss."""
        tolerance: Array = CHECK_TOLERANCE * self.sigma + 1e-4 * np.abs(self.outputs.astype(float))
        return tolerance


class EngineBuilder(NamedTuple):
    """The functions by which the correction or the jets turn a model into an engine."""

    program: Callable[[Any], Program]  # for the engine `fused`
    reference: Callable[[Any, str], Engine]  # the engine `torch`, on the named device
    check_rows: Callable[[Any], CheckRows | None]


_engines: OrderedDict[tuple[str, str, str], Engine] = OrderedDict()
_lock = threading.Lock()


def get_engine(builder: EngineBuilder, model: Model[Any], device: Device = HOST) -> Engine:
    """Return the engine of `model` on `device`, from the cache if possible.

    The cache key is the model's digest, since coffea unpickles a processor, and so its model, for each chunk.

    Raises:
        DeviceError: if the engine is not installed, or fails the model's check rows.
    """
    key = model.digest, device.name, device.engine
    with _lock:
        if key not in _engines:
            engine = _build_engine(builder, model, device)
            check_rows = builder.check_rows(model)
            if check_rows is not None:
                _verify_engine(engine, check_rows, device)
            _engines[key] = engine
            if len(_engines) > MAX_CACHED_ENGINES:
                _engines.popitem(last=False)
        _engines.move_to_end(key)
        return _engines[key]


def _build_engine(builder: EngineBuilder, model: Model[Any], device: Device) -> Engine:
    if device is HOST:
        from flowmorph.engines.cpu import CpuEngine

        return CpuEngine(builder.program(model))
    if device.engine == "fused":
        try:
            from flowmorph.engines.cuda import CudaEngine
        except ImportError:
            raise DeviceError("the fused GPU engine needs the extra `cuda`: pip install '.[cuda]'.") from None
        return CudaEngine(builder.program(model), device.name)
    return builder.reference(model, device.name)


def _verify_engine(engine: Engine, rows: CheckRows, device: Device) -> None:
    outputs = device.get(engine(device.put(rows.inputs), device.put(rows.noise), **rows.settings))
    deviations = np.abs(outputs[: len(rows.outputs)] - rows.outputs.astype(float))  # without a status channel
    miss_count = int((~(deviations <= rows.tolerance)).any(axis=0).sum())
    if miss_count > rows.allowed_misses:
        raise DeviceError(
            f"the {device.engine} engine gets {miss_count} of the model's {outputs.shape[1]} check rows wrong on "
            f"{device.name}, so it was not used."
        )
