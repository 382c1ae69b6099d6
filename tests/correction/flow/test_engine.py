"""The fused kernel: agreement with the reference, determinism, special functions and the compilation cache."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import compute_engine_errors, make_mixed_features, train_small_model

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, toy
from flowmorph.compiler.simd import caching, special
from flowmorph.compiler.simd.target import kernel
from flowmorph.compiler.simd.vector_types import WIDTH, load, store
from flowmorph.correction.flow import conditional
from flowmorph.runtime import randomness


@pytest.fixture(
    scope="module", params=[{}, {"hidden": 7, "bins": 3, "fits": 3, "steps": 100}], ids=["default", "odd sizes"]
)
def mixed_model(request):
    features = ["smooth", "three", "count", "flag", "rounded"]
    mc = make_mixed_features(8000, 0, 1)
    data = make_mixed_features(8000, 1, 2)
    return train_small_model(mc, data, features, ["c"], **request.param)


@pytest.mark.slow
@pytest.mark.parametrize("strength", [1, 0.5, 1.5])
def test_kernel_matches_reference(mixed_model, strength):
    assert mixed_model.header.features[1].masses == (-99, 0, 9)
    errors, displacements = compute_engine_errors(mixed_model.scaled(strength), make_mixed_features(20_000, 0, 3))
    assert displacements.mean(axis=1).min() > 0.05 * strength
    # Rounding can put a row at the end of the step of a point mass or tie on either side of it.
    assert np.count_nonzero(errors.max(axis=0) > 1e-4) <= 4


@pytest.mark.parametrize("strength", [1, 0.5, 1.5])
def test_kernel_matches_reference_for_photon_model(model, strength):
    errors, displacements = compute_engine_errors(model.scaled(strength), toy.photons(2000, 0, seed=3))
    assert displacements.mean(axis=1).max() > 0.05 * strength
    assert np.count_nonzero(errors.max(axis=0) > 1e-3) <= 1


@pytest.mark.slow
def test_reference_uses_normflows_spline(mixed_model, monkeypatch):
    monkeypatch.setattr(conditional, "unconstrained_rational_quadratic_spline", lambda x, *_, **__: (x, 0 * x))
    errors, _ = compute_engine_errors(mixed_model, make_mixed_features(500, 0, 3))
    assert np.median(errors.max(axis=0)) > 1e-3


@given(st.integers(0, 2**32 - 1), st.integers(1, 300), st.integers(1, 3))
def test_results_are_bitwise_independent_of_order_chunks_and_threads(model, seed, row_count, thread_count):
    photons = toy.photons(20_000, 0, seed=5)
    expected = FlowCorrector(model, threads=thread_count).correct(photons)
    indices = np.random.default_rng(seed).choice(20_000, row_count)
    actual = FlowCorrector(model, threads=1).correct({name: values[indices] for name, values in photons.items()})
    assert all(actual[name].tobytes() == expected[name][indices].tobytes() for name in expected)


@given(st.floats(25, 120), st.floats(-2.4, 2.4))
def test_first_feature_is_monotonic_inside_support(model, pt, eta):
    r9 = np.linspace(*model.support["r9"].continuum, 500)
    corrected = FlowCorrector(model).correct({"r9": r9, "sieie": 0 * r9 + 0.01, "hoe": 0 * r9, "pt": pt, "eta": eta})
    assert np.diff(corrected["r9"]).min() >= 0
    assert np.ptp(corrected["r9"]) > 1


@kernel
def _evaluate_special_functions(x, outputs):
    for offset in range(0, len(x), WIDTH):
        value = load(x, offset)
        cdf, survival = special.normal_cdf(value)
        store(outputs, offset, special.exp(value))
        store(outputs, len(x) + offset, special.tanh(value))
        store(outputs, 2 * len(x) + offset, special.log(value * value))
        store(outputs, 3 * len(x) + offset, cdf)
        store(outputs, 4 * len(x) + offset, special.normal_quantile(cdf, survival))


def test_special_functions_match_float64():
    x = np.linspace(-6, 6, 4096, dtype=np.float32)
    outputs = np.empty((5, len(x)), np.float32)
    _evaluate_special_functions(x, outputs)
    x64 = x.astype(np.float64)
    np.testing.assert_allclose(outputs[[0, 1]], [np.exp(x64), np.tanh(x64)], rtol=5e-7)
    np.testing.assert_allclose(outputs[2], np.log(x64**2), rtol=5e-7, atol=2e-7)
    np.testing.assert_allclose(outputs[3], scipy.special.ndtr(x64), rtol=3e-6)
    np.testing.assert_allclose(outputs[4], x64, atol=3e-6)


def test_random_numbers_are_uniform_and_independent():
    keys = randomness.compute_row_keys([np.arange(100_000) + 2**60], [np.zeros(100_000)], 100_000)
    noise = randomness.draw_uniforms(keys, randomness.make_salts(0, ["a", "b"]))
    assert len(np.unique(keys)) == len(keys)
    two_streams = (noise[0], noise[1])
    consecutive_events = (noise[0, 1:], noise[0, :-1])
    for x, y in (two_streams, consecutive_events):
        counts, _, _ = np.histogram2d(x, y, bins=10, range=[(0, 1), (0, 1)])
        assert np.abs(counts - 1000).max() < 150


def test_engine_raises_if_check_rows_differ(model):
    tampered = replace(model, arrays={**model.arrays, "bias3": model.arrays["bias3"] + 1}, digest="tampered")
    with pytest.raises(FlowmorphError, match="check rows"):
        FlowCorrector(tampered).correct(toy.photons(10, 0, 1))


CORRECTION_SCRIPT = """
import sys, numpy, flowmorph, flowmorph.toy as toy
corrected = flowmorph.FlowCorrector.from_file(sys.argv[1]).correct(toy.photons(999, 0, 1))
assert not {"torch", "matplotlib", "xgboost"} & set(sys.modules)
if "numba.np.linalg" in sys.modules or "vector" in sys.modules:
    print("compiler initialised")
numpy.save(sys.argv[2], corrected["r9"])
"""


def correct_in_subprocess(model_file, tmp_path, **environment):
    """Check the results of a new process with these environment variables, and return its standard output."""
    command = [sys.executable, "-c", CORRECTION_SCRIPT, model_file, tmp_path / "r9.npy"]
    log = subprocess.run(command, env=os.environ | environment, check=True, capture_output=True, text=True).stdout
    expected = FlowCorrector.from_file(model_file).correct(toy.photons(999, 0, 1))["r9"]
    np.testing.assert_allclose(np.load(tmp_path / "r9.npy"), expected, atol=2e-5)
    return log


@pytest.mark.slow
def test_kernel_is_cached_for_generic_cpu(model_file, tmp_path):
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "NUMBA_CPU_NAME": "generic"}
    cold_log = correct_in_subprocess(model_file, tmp_path, **environment)
    warm_log = correct_in_subprocess(model_file, tmp_path, **environment)
    assert "data loaded" in warm_log
    for message in ("data saved", "compiler initialised"):
        assert message in cold_log
        assert message not in warm_log


@pytest.mark.slow
def test_cache_key_depends_on_cpu_and_on_each_imported_source(tmp_path, monkeypatch):
    shutil.copytree(caching._PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(caching, "_PACKAGE", tmp_path / "copy")

    source = tmp_path / "copy" / "jets" / "flows" / "sequential" / "kernel.py"

    def get_index_path(processor):
        dispatcher = numba.njit(FunctionType((lambda: None).__code__.replace(co_filename=str(source)), globals()))
        caching.enable_caching(dispatcher, processor)
        return dispatcher._cache._cache_file._index_path

    index_paths = [get_index_path("old"), get_index_path("new")]
    assert get_index_path("new") == index_paths[1]
    code = (
        "import sys, flowmorph.jets.flows.sequential.kernel;"
        "print(*(m.__file__ for n, m in sys.modules.items() if 'flowmorph' in n and not hasattr(m, '__path__')))"
    )
    for path in subprocess.check_output([sys.executable, "-c", code], text=True).split():
        copy = tmp_path / "copy" / Path(path).relative_to(Path(flowmorph.__file__).parent)
        copy.write_text(copy.read_text() + "\n")
        index_paths.append(get_index_path("new"))
    assert len(set(index_paths)) == len(index_paths) > 12


@pytest.mark.slow
@pytest.mark.skipif(
    numba.version_info.short < (0, 62), reason="numba < 0.62 cannot be restricted to one cache directory"
)
def test_engine_runs_without_writable_cache(model_file, tmp_path):
    (tmp_path / "file").touch()
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_DEBUG_CACHE": "1",
    }
    assert "[cache]" not in correct_in_subprocess(model_file, tmp_path, **environment)
