"""The key of a kernel in numba's disk cache: a hash of its sources, the CPU and numba's version."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

import numba

from flowmorph._compat.numba import attach_disk_cache

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(rb"^from flowmorph\.([\w.]+) import (.*)", re.MULTILINE)


def enable_caching(dispatcher: Any, processor: object) -> None:
    """Cache a jitted function on disk. Without a writable cache directory, each process compiles it.

    Args:
        dispatcher: the result of `numba.njit`.
        processor: a description of the target CPU, whose `repr` becomes part of the cache key.
    """
    # With numba's own key, a change in an imported module would load stale code, and different CPUs or numba versions
    # that share the directory could load each other's.
    sources: dict[Path, bytes] = {}
    _collect_sources(Path(dispatcher.py_func.__code__.co_filename), sources)
    target = repr((processor, numba.__version__)).encode()
    attach_disk_cache(dispatcher, hashlib.sha256(target.join(sources.values())).hexdigest()[:16])


def _collect_sources(path: Path, sources: dict[Path, bytes]) -> None:
    """Add the module at `path`, and the flowmorph modules that it imports transitively, to `sources`."""
    if path in sources or not path.is_file():
        return
    sources[path] = path.read_bytes()
    for module, names in _IMPORT.findall(sources[path]):
        stem = _PACKAGE / module.decode().replace(".", "/")
        if stem.is_dir():
            for name in names.decode().split(", "):
                _collect_sources((stem / name).with_suffix(".py"), sources)
        else:
            _collect_sources(stem.with_suffix(".py"), sources)
