"""The torch and CUDA engines. With a GPU, each end-to-end test also runs there with both engines."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    build_program,
    compute_jet_masses,
    get_jet_model,
    make_mixed_features,
    make_toy_jets,
    make_wide_jets,
    train_small_model,
)

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, JetGenerator, Jets, Summary
from flowmorph.compiler.simd.target_loader import load_for_target
from flowmorph.runtime import devices, randomness
from flowmorph.runtime.torch_device import TorchDevice

pytestmark = pytest.mark.gpu
HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
DEVICE_NAMES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
FEATURES = ["smooth", "three", "count", "flag", "rounded"]


@pytest.fixture(params=["cpu torch", *(pytest.param(f"cuda {e}", marks=needs_gpu) for e in devices.ENGINES)])
def device_context(request):
    """A context manager that selects the engine under test, and yields the device's name."""
    device, engine = request.param.split()

    @contextlib.contextmanager
    def select_engine():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(devices.ENGINE_VARIABLE, engine)
            yield device

    return select_engine


@pytest.fixture(scope="module")
def mixed_model():
    return train_small_model(
        make_mixed_features(8000, 0, 1), make_mixed_features(8000, 1, 2), FEATURES, ["c"], hidden=6, bins=4
    )


@pytest.fixture
def rows():
    """With a missing value, a far tail, a condition out of range, and event numbers beyond int64."""
    rows = make_mixed_features(20_000, 0, 3) | {"event": np.arange(20_000, dtype=np.uint64) + 2**63}
    rows["smooth"][:2], rows["c"][2] = (np.nan, 40), 9
    return rows


@pytest.mark.parametrize("device_name", DEVICE_NAMES)
@given(
    st.lists(st.integers(0, 2**64 - 1), min_size=3, max_size=3), st.lists(st.floats(width=32), min_size=3, max_size=3)
)
def test_random_numbers_are_device_independent(device_name, events, values):
    values = np.array(values)
    labels = [np.array(events, np.uint64), np.array([-1, 0, 7], np.int16), np.nan_to_num(values)]

    def draw_noise(device):
        keys = randomness.compute_row_keys(list(map(device.put, labels)), [device.put(np.nan_to_num(values))], 3)
        return device.get(randomness.draw_uniforms(keys, randomness.make_salts(1, "abcd")))

    assert np.array_equal(draw_noise(devices.HOST), draw_noise(TorchDevice(device_name, "torch")))


def test_correction_matches_cpu_engine(mixed_model, rows, device_context):
    summaries = Summary(), Summary()
    options = {"apply_to": "c > -2", "variations": True}
    expected = FlowCorrector(mixed_model, device="cpu", **options).correct(rows, summary=summaries[0])
    with device_context() as device:
        actual = FlowCorrector(mixed_model, device=device, **options).correct(rows, summary=summaries[1])
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        assert np.isclose(actual[name], values, rtol=1e-5, atol=1e-4, equal_nan=True).mean() > 0.998
    counts = summaries[0].counts
    assert min(counts.far_tail, counts.non_finite, counts.not_selected, counts.condition_out_of_range) > 0
    assert vars(summaries[1].counts) == vars(counts) | {"on_gpu": counts.corrected if device == "cuda" else 0}


def test_tensors_stay_on_their_device(mixed_model, rows, device_context):
    with device_context() as device:
        corrector = FlowCorrector(mixed_model, device=device, apply_to="c > -2")
        tensors = {
            name: torch.tensor(v.astype(int) if name == "event" else v, device=device) for name, v in rows.items()
        }
        before = tensors["smooth"].clone()
        actual, expected = corrector.correct(tensors), corrector.correct(rows)
        with pytest.raises(FlowmorphError, match="flat and equally long"):
            corrector.correct(tensors | {"c": tensors["c"][1:]})
    for name, values in expected.items():
        assert actual[name].device.type == device
        np.testing.assert_allclose(actual[name].cpu(), values, rtol=1e-6)
    torch.testing.assert_close(tensors["smooth"], before, equal_nan=True)


@pytest.mark.parametrize("variant", ["sequential", "ccnf-mn"])
def test_jets_match_cpu_engine(variant, device_context):
    settings = {"n": 3000, "seed": 1, "relative_constituent_mass": 0.1}
    expected = JetGenerator(get_jet_model(variant), device="cpu").generate(**settings)
    with device_context() as device:
        actual = JetGenerator(get_jet_model(variant), device=device).generate(**settings)
    assert (np.abs(actual - expected).max(axis=(1, 2)) < 2e-5).mean() > 0.99
    if variant == "sequential":
        np.testing.assert_allclose(compute_jet_masses(actual), 0.1, rtol=1e-4)


@needs_gpu
def test_gpu_training_matches_cpu_loss(rows):
    config = {"features": FEATURES, "conditions": ["c"], "steps": 300, "fits": 1}
    samples = {"mc": make_mixed_features(8000, 0, 1), "data": make_mixed_features(8000, 1, 2)}
    on_cpu, on_gpu = (flowmorph.train(config, **samples, device=d, progress=False) for d in ("cpu", "cuda"))
    losses = [model.header.provenance["fits"][0]["validation_loss"][-1] for model in (on_cpu, on_gpu)]
    assert losses[1] == pytest.approx(losses[0], abs=0.01)
    assert np.isfinite(FlowCorrector(on_gpu, device="cpu").correct(rows)["three"]).all()
    for variant in ("sequential", "ccnf-mn"):
        on_cpu, on_gpu = (
            flowmorph.train_jets(make_toy_jets(3000), variant=variant, steps=200, device=d) for d in ("cpu", "cuda")
        )
        losses = [model.header.provenance["validation_loss"] for model in (on_cpu, on_gpu)]
        assert losses[1] == pytest.approx(losses[0], abs=0.1)
        assert np.isfinite(JetGenerator(on_gpu, device="cpu").generate(100)).all()


@needs_gpu
def test_particlenet_matches_cpu():
    from flowmorph.jets.score.metrics.particlenet import compute_activations

    jets = Jets.from_padded(make_toy_jets(500, slots=30))
    assert np.isclose(compute_activations(jets, "cuda"), compute_activations(jets), atol=1e-3).all(axis=1).mean() > 0.98


@pytest.fixture(params=["correction", "sequential", "ccnf-mn"])
def any_model(request):
    if request.param == "sequential":
        return flowmorph.train_jets(
            make_wide_jets(300), particles=4, steps=20, sizes={"hidden": 30, "blocks": 1, "bins": 5}
        )
    return (
        request.getfixturevalue("mixed_model") if request.param == "correction" else get_jet_model(request.param, 4, 20)
    )


def test_cuda_kernels_match_reference_in_simulator(any_model, tmp_path):
    any_model.save(tmp_path / "m")
    subprocess.run(
        [sys.executable, "-m", "support.cuda_simulator", "m", "out.npy"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    actual, expected = np.load(tmp_path / "out.npy"), any_model.arrays["check_outputs"]
    expected = expected.reshape(len(expected), -1).T if expected.ndim == 3 else expected
    np.testing.assert_allclose(actual[: len(expected)], expected[:, : actual.shape[1]], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="the tests install NVIDIA's compiler on Linux only")
def test_cuda_kernels_compile(any_model, monkeypatch):
    from numba import cuda, typeof

    # numba asks the GPU what to compile device functions for, although the target is given.
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: SimpleNamespace(compute_capability=(8, 0)))
    program = build_program(any_model)
    module = load_for_target(program.module, "cuda")
    matrix, scratch = np.zeros((2, 2), np.float32), module.Scratch(*[np.zeros(2, np.float32)] * len(program.scratch))
    signature = tuple(map(typeof, (module.Plan(*program.plan), matrix, matrix, matrix, scratch)))
    for capability in ((8, 0), (9, 0)):
        ptx, _ = cuda.compile_ptx(module.run.py_func, signature, cc=capability)
        assert f".target sm_{capability[0]}0" in ptx
        assert ptx.count("fma.rn.f32") > 20 * ptx.count("fma.rn.f64")


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cuda_without_gpu_raises_on_first_use():
    generator = JetGenerator(get_jet_model("vnf"), device="cuda")
    for job in (lambda: generator.generate(1), lambda: flowmorph.train_jets(make_toy_jets(300), device="cuda")):
        with pytest.raises(FlowmorphError, match="'cuda' is not available"):
            job()
    assert devices.resolve_device("auto") is devices.HOST


def test_workers_are_assigned_gpus_round_robin(monkeypatch):
    monkeypatch.setattr(devices, "_count_gpus", lambda: 2)
    monkeypatch.setattr(devices, "_failed_engines", set())
    for name, expected in (
        (2, "cuda:0"),
        (3, "cuda:1"),
        ("SLURMCluster-0-1", "cuda:1"),
        ("tcp://127.0.0.1:9", "cuda:0"),
    ):
        monkeypatch.setitem(
            sys.modules, "distributed", SimpleNamespace(get_worker=lambda n=name: SimpleNamespace(name=n))
        )
        assert devices.get_torch_device_name("auto") == expected


def test_blocks_fit_in_free_memory(monkeypatch):
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda _: 0)
    blocks = []
    for free in (1e7, 2e9, 8e10):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        engine = SimpleNamespace(bytes_per_row=4000)
        rows, threads = TorchDevice("cuda:0", "torch").schedule(engine, rows=8192, row_bytes=1000, threads=16)
        assert rows * threads * 5000 <= free / 4
        blocks.append(rows * threads)
    assert blocks[0] < blocks[1] < blocks[2]


def test_engines_and_training_loops_import_only_core_libraries():
    """Imports inside functions count too. pydantic only reads and writes headers, so it must not be imported early."""
    code = (
        "import sys; sys.modules['pydantic'] = None;"
        "import flowmorph.correction.train.flow_fit, flowmorph.jets.train.flow_fit, flowmorph.jets.generate.sampling;"
        "import flowmorph.jets.flows.reference, flowmorph.correction.flow.reference, flowmorph.correction.flow.program;"
        "import flowmorph.jets.flows.program;import flowmorph.engines.cpu, flowmorph.runtime.torch_device;"
        "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('flowmorph')), sep='\\n')"
    )
    library_names = set()
    for path in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines():
        library_names.update(
            re.findall(
                r"^ *(?:import (?=[\w.]+(?: as \w+)?$)|from (?=\S+ import))(\w+)", Path(path).read_text(), re.MULTILINE
            )
        )
    expected = {"torch", "normflows", "numba", "llvmlite", "numpy", "scipy", "safetensors", "tqdm", "pydantic"}
    assert library_names - sys.stdlib_module_names - {"flowmorph"} == expected
