"""numba's private API: the target CPU, options for allocation-free kernels, and the disk cache.

The public `cache=True` ignores changes in imported modules, loads damaged files, and initialises the compiler even
for cached code, which takes about a second in each process.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flowmorph.checksums import append_checksum, has_valid_checksum
from flowmorph.errors import guard_private_api

with guard_private_api("numba"):
    from numba.core.caching import FunctionCache, IndexDataCacheFile
    from numba.core.registry import cpu_target

# Kernels allocate nothing, and reference counting of their arrays would cost more than their arithmetic.
KERNEL_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
DEVICE_FUNCTION_OPTIONS = KERNEL_OPTIONS | {"no_cpython_wrapper": True}


@guard_private_api("numba")
def describe_target_cpu() -> tuple[str, str, str]:
    """Return LLVM's target triple, CPU name and CPU feature string."""
    description: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()
    return description


def attach_disk_cache(dispatcher: Any, cache_key: str) -> None:
    """Give a jitted function a disk cache with checksums. Without a writable directory, it has no cache.

    Args:
        dispatcher: the result of `numba.njit`.
        cache_key: a hash of everything that the machine code depends on.
    """
    dispatcher.py_func.__qualname__ += f"_{cache_key}"  # numba names the cache files after this
    with suppress(RuntimeError):  # no writable directory
        dispatcher._cache = _KernelCache(dispatcher.py_func)
    # This hook imports every installed numba extension, even for cached code. A compilation imports them itself.
    dispatcher._compilation_chain_init_hook = lambda: None


class _KernelCache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        with guard_private_api("numba"):
            source_stamp = self._impl.locator.get_source_stamp()
            self._cache_file = _VerifiedCacheFile(self.cache_path, self._impl.filename_base, source_stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load without initialising the compiler, which takes a second. Kernels do not use its runtime."""
        with guard_private_api("numba"), suppress(OSError):  # another user's file
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(signature, compiled)


class _VerifiedCacheFile(IndexDataCacheFile):  # type: ignore[misc]
    """An index or data file with a wrong checksum is a cache miss, so numba compiles again and overwrites it."""

    def save(self, key: Any, data: Any) -> None:
        # Concurrent writers, or one that starts a new index, can give the same file number to different signatures.
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        stored_key, data = super().load(key) or (None, None)
        return data if stored_key == key else None

    def _load_index(self) -> Any:
        return super()._load_index() if has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if has_valid_checksum(self._data_path(name)) else None

    @contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        buffer = io.BytesIO()
        yield buffer
        with super()._open_for_write(path) as file:
            file.write(append_checksum(buffer.getvalue()))
