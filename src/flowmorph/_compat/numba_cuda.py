"""A workaround for numba-cuda 0.30, whose compiler imports `np.row_stack`. NumPy 2.5 has removed that name."""

from __future__ import annotations

from importlib import import_module

import numpy as np


def import_array_support() -> None:
    """Import the module of numba-cuda that needs `np.row_stack`, with that name defined during the import only."""
    if "row_stack" in vars(np):
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]
