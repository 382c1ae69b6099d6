"""A damaged file in numba's cache or in the C++ cache is detected and compiled again."""

import json
import shutil

import numba
import numpy as np
import pytest
from support.exported import PYROOT, run_pyroot
from support.paths import ROOT_SCRIPTS

from flowmorph.compiler.simd.caching import enable_caching

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "last_byte_missing": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "partly_zeroed": lambda content: content[:100] + bytes(len(content) - 200) + content[-100:],
    "one_bit": lambda content: content[:150] + bytes([content[150] ^ 1]) + content[151:],
}


@pytest.fixture
def numba_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def run_new_dispatcher(argument):
    """Return the result, and whether the machine code came from the disk cache."""

    def double(value):
        return 2 * value

    dispatcher = numba.njit(double)
    enable_caching(dispatcher, "any")
    return dispatcher(argument), bool(dispatcher.stats.cache_hits)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_numba_cache_is_rebuilt_if_damaged(numba_cache, suffix, corruption):
    assert run_new_dispatcher(2) == (4, False)
    (path,) = numba_cache.rglob(f"*.{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert run_new_dispatcher(2) == (4, False)
    assert run_new_dispatcher(2) == (4, True)


def test_numba_cache_is_bypassed_if_damaged_file_cannot_be_replaced(numba_cache):
    run_new_dispatcher(2)
    (path,) = numba_cache.rglob("*.nbc")
    path.unlink()
    path.mkdir()  # unlike a permission bit, this also stops the superuser
    assert run_new_dispatcher(2) == (4, False)


def test_numba_cache_misses_if_concurrent_writer_reused_file_number(numba_cache):
    run_new_dispatcher(2)
    run_new_dispatcher(np.float32(0.25))
    integer_path, float_path = sorted(numba_cache.rglob("*.nbc"))
    shutil.copy(float_path, integer_path)
    assert run_new_dispatcher(2**40 + 1) == (2**41 + 2, False)


@pytest.mark.root
@pytest.mark.skipif(not PYROOT, reason="there is no PyROOT for this Python")
def test_cpp_cache_is_rebuilt_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script_path = ROOT_SCRIPTS / "damaged_cache.py"
    results = json.loads(run_pyroot(tmp_path, script_path))
    assert results == {
        "intact": {"value": 0, "is_valid": True, "was_replaced": False},
        "truncated": {"value": 1, "is_valid": True, "was_replaced": True},
        "zeroed": {"value": 2, "is_valid": True, "was_replaced": True},
        "partly_zeroed": {"value": 3, "is_valid": True, "was_replaced": True},
        "read_only": {"value": 4, "is_valid": False, "was_replaced": False},
    }
