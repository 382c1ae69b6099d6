"""Run the GPU engine's launch and kernels in numba's CUDA simulator. A script, since that is a process-wide mode.

The simulator runs Python, not LLVM's code, so `vector_types.py` is replaced by its scalar equivalent.
Usage: python -m support.cuda_simulator MODEL OUTPUT.npy
"""

import contextlib
import os
import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"

import torch
from numba import cuda

from flowmorph import Correction, JetModel
from flowmorph.modelfile.file import has_task

THREADS, WIDTH, ROWS = 4, 8, 13  # two blocks, two rounds, and padding
float32 = np.float32


def get_lane():
    thread = threading.current_thread()
    return thread.blockIdx.x * THREADS + thread.threadIdx.x


def store(array, start, value):
    array.flat[start + get_lane()] = value


def identity(function):
    return function


target = SimpleNamespace(
    THREADS=THREADS, WIDTH=WIDTH, device_function=identity, inline_function=identity, kernel=cuda.jit
)
vector_types = SimpleNamespace(
    WIDTH=WIDTH,
    FloatVector=float32,
    splat=float32,
    sqrt=np.sqrt,
    absolute=abs,
    rint=np.rint,
    multiply_add=lambda a, b, c: float32(a * b + c),
    where=lambda condition, a, b: float32(a if condition else b),
    minimum=lambda a, b: float32(a if a < b else b),  # noqa: FURB136 (b for a NaN)
    maximum=lambda a, b: float32(a if a > b else b),  # noqa: FURB136
    power_of_two=lambda n: np.ldexp(float32(1), int(n)),
    exponent=lambda a: float32(np.frexp(a)[1] - 1),
    load=lambda array, start: array.flat[start + get_lane()],
    store=store,
    load_scalar=lambda array, index: array.flat[index],
    gather=lambda array, start, index: array.flat[start + int(index)],
    reduce_max=identity,
    address=lambda array, start: array.reshape(-1)[start:],
    addresses=identity,
    UInt64Vector=np.int64,
    to_bits=lambda a: np.int64(float32(a).view(np.uint32)),
    to_float=float32,
)
sys.modules |= {
    "flowmorph.compiler.simd.cuda_target": target,
    "flowmorph.compiler.simd.cuda_vector_types": vector_types,
}

from flowmorph.engines import cuda as engine  # noqa: E402
from support.helpers import build_program  # noqa: E402

engine.cuda = SimpleNamespace(
    gpus={None: contextlib.nullcontext()},
    external_stream=lambda _: cuda.stream(),
    as_cuda_array=lambda tensor, sync: tensor.numpy(),
)
torch.cuda.current_stream = MagicMock()
sys.setswitchinterval(1)

path, output = sys.argv[1:]
model = (JetModel if has_task(path, "jets") else Correction).from_file(path)
names = ("check_conditions" if isinstance(model, JetModel) else "check_inputs", "check_noise")
outputs = engine.CudaEngine(build_program(model), "cpu")(
    *(torch.tensor(model.arrays[name][:, :ROWS]) for name in names)
)
np.save(output, outputs.numpy())
