"""If a library changes its private API, flowmorph raises an error with the release instead of giving wrong values."""

import coffea
import numba
import pytest
from coffea.nanoevents.methods import base
from numba.core.caching import Cache
from support.helpers import open_nanoevents

from flowmorph import FlowCorrector, FlowmorphError
from flowmorph._compat import coffea as coffea_compat
from flowmorph.compiler.simd.caching import enable_caching


@pytest.fixture
def run_step(model, toy_files):
    events = open_nanoevents(toy_files / "mc.root")
    coffea_compat.check_private_api.cache_clear()
    return lambda: FlowCorrector(model, replace=True)(events)


@pytest.mark.parametrize("name", ["_FACTORY_KEY", "_ORIGINAL_ARRAY_KEY", "SYSTEMATICS"])
def test_corrector_raises_if_coffea_renames_key(run_step, monkeypatch, name):
    monkeypatch.setattr(coffea_compat, name, "@another")
    with pytest.raises(FlowmorphError, match=f"cannot work with coffea {coffea.__version__}: it.* in another way"):
        run_step()


def test_corrector_raises_if_coffea_removes_events_method(run_step, monkeypatch):
    monkeypatch.delattr(base.NanoCollection, "_events")
    with pytest.raises(FlowmorphError, match=r"cannot work with coffea .*_events"):
        run_step()


def test_cached_function_raises_if_numba_removes_load_overload(monkeypatch):
    monkeypatch.delattr(Cache, "_load_overload")
    function = numba.njit(lambda: 1)
    enable_caching(function, "any")
    with pytest.raises(FlowmorphError, match=f"cannot work with numba {numba.__version__}: .*_load_overload"):
        function()
