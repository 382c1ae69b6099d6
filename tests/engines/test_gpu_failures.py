"""`auto` and `cuda` beside a GPU that is missing, unusable or failing. The GPU is a mock."""

import gc
import itertools
import json
import logging
import multiprocessing
import weakref

import h5py
import numpy as np
import pytest
import torch
from support.helpers import get_jet_model, make_mixed_features, make_toy_jets, train_small_model
from support.mock_gpu import BUSY, NO_KERNELS, OUT_OF_MEMORY, mock_gpu

from flowmorph import FlowmorphError, JetGenerator, score_jets, train_jets
from flowmorph.jets.score.metrics import particlenet
from flowmorph.nn.cuda_graph import GraphedMethod
from flowmorph.nn.soap import Soap
from flowmorph.runtime import devices

pytestmark = pytest.mark.gpu
SMALL_SIZES = {"hidden": 16, "blocks": 1, "bins": 4}


def create_generator(device):
    return JetGenerator(get_jet_model("sequential"), device=device)


def generate(device, _):
    return create_generator(device).generate(1500), None


def stream(device, _):
    return np.concatenate(list(create_generator(device).stream(1500, batch=500))), None


def write(device, directory):
    create_generator(device).write(directory / "jets.h5", 1500)
    assert [path.name for path in directory.iterdir()] == ["jets.h5"]
    with h5py.File(directory / "jets.h5") as file:
        return file["particle_features"][:], json.loads(file.attrs["flowmorph_jets"])["device"]


def generate_constituents(device, _):
    return create_generator(device).constituents(np.full(1500, 1000.0), 0, 0)[:, 0].pt.to_numpy(), None


def compute_likelihood(device, _):
    return create_generator(device).log_likelihood(make_toy_jets(300)), None


def score(device, _):
    particlenet.load_weights.cache_clear()
    scores = score_jets(make_toy_jets(200), make_toy_jets(200, seed=1), metrics=[], jetnet="t", device=device)
    particlenet.load_weights.cache_clear()
    return np.array(scores["fpnd_jetnet"].value), scores.device


def train(device, _):
    model = train_jets(make_toy_jets(300), steps=12, sizes=SMALL_SIZES, device=device)
    return model.arrays["trunk.weight"], model.header.provenance["device"]


@pytest.fixture(autouse=True)
def _train_model_before_mocking():
    get_jet_model("sequential")


@pytest.mark.parametrize("job", [generate, stream, write, generate_constituents, compute_likelihood, score, train])
def test_gpu_failure_falls_back_on_auto_and_raises_on_cuda(job, tmp_path, caplog):
    expected, _ = job("cpu", tmp_path)
    with mock_gpu() as healthy_gpu:
        actual, recorded_device = job("auto", tmp_path)
    assert healthy_gpu.calls > 100
    assert recorded_device in (None, "cuda:0")
    assert "uses the CPU" not in caplog.text
    assert np.isclose(actual, expected, rtol=1e-3, atol=1e-4).mean() > 0.99

    for fails_at, error in ((1, NO_KERNELS), (healthy_gpu.calls // 2, OUT_OF_MEMORY)):
        caplog.clear()
        with mock_gpu(fails_at=fails_at, error=error) as gpu:
            actual, recorded_device = job("auto", tmp_path)
        assert gpu.refusals == caplog.text.count("uses the CPU") == 1
        assert recorded_device in (None, "cpu")
        # A stream's earlier batches are still the GPU's.
        tolerances = {score: {"rtol": 1e-4}, stream: {"rtol": 0, "atol": 1e-5}}
        np.testing.assert_allclose(actual, expected, **tolerances.get(job, {"rtol": 0}))
    with mock_gpu(fails_at=1, error=BUSY), pytest.raises(FlowmorphError, match=r"^the GPU cuda:0 failed.*is/are busy"):
        job("cuda", tmp_path)


def test_failed_gpu_is_not_retried_by_same_engine():
    with mock_gpu(fails_at=1) as gpu:
        for _ in range(3):
            create_generator("auto").generate(10)
        assert gpu.refusals == 1
        assert (devices.resolve_device("auto").name, devices.get_torch_device_name("auto")) == ("cpu", "cuda:0")


def test_gpu_with_wrong_check_rows_is_not_used():
    with mock_gpu(gain=1.2):
        assert np.array_equal(create_generator("auto").generate(100), create_generator("cpu").generate(100))
        with pytest.raises(FlowmorphError, match="check rows wrong on cuda:0"):
            create_generator("cuda").generate(100)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_input_and_disk_errors_are_not_gpu_failures(device, tmp_path):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    with mock_gpu():
        with pytest.raises(FlowmorphError, match=r"^the output .* must end in"):
            create_generator(device).write(tmp_path / "jets.csv", 10)
        with pytest.raises(OSError, match="No space"):
            devices.run_on_device(device, raise_disk_full)
        assert devices.resolve_device("auto").is_gpu


def test_auto_selects_gpu_only_with_fused_engine():
    with mock_gpu():
        assert [vars(devices.resolve_device(name)) for name in ("auto", "cuda")] == [
            {"name": "cuda:0", "engine": "fused"}
        ] * 2
    with mock_gpu(compiler=False) as gpu:
        create_generator("auto").generate(10)
        assert gpu.calls == 0
        assert vars(devices.resolve_device("cuda")) == {"name": "cuda:0", "engine": "torch"}
        assert devices.get_torch_device_name("auto") == "cuda:0"


def test_cpu_resumes_from_checkpoint_of_failed_gpu(tmp_path, caplog):
    def train_with_checkpoint(name):
        clock = itertools.count(step=31).__next__
        return train_jets(make_toy_jets(300), tmp_path / name, steps=12, sizes=SMALL_SIZES, clock=clock)

    with mock_gpu() as healthy_gpu:
        uninterrupted = train_with_checkpoint("straight")
    with mock_gpu(fails_at=healthy_gpu.calls // 4), caplog.at_level(logging.INFO):
        resumed = train_with_checkpoint("resumed")
    assert "resuming after" in caplog.text
    np.testing.assert_equal(dict(resumed.arrays), dict(uninterrupted.arrays))


def test_gpu_detection_neither_initializes_cuda_nor_raises(monkeypatch):
    def fail_to_count():
        raise RuntimeError("CUDA driver initialization failed")

    monkeypatch.setattr(devices.ctypes, "CDLL", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("this poisons fork"))
    for device_count, expected in ((lambda: 2, 2), (fail_to_count, 0)):
        monkeypatch.setattr(torch.cuda, "device_count", device_count)
        assert devices._count_gpus.__wrapped__() == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_falls_back_to_cpu():
    with mock_gpu() as gpu:
        create_generator("auto").generate(10)
        assert gpu.calls
        with multiprocessing.get_context("fork").Pool(1) as pool:
            actual = pool.apply_async(create_generator("auto").generate, (100,)).get(60)
    assert np.array_equal(actual, create_generator("cpu").generate(100))


def test_cuda_graphs_are_freed_without_garbage_collector(monkeypatch):
    references = []
    initialize = GraphedMethod.__init__

    def record_instance(instance, *arguments):
        references.append(weakref.ref(instance))
        initialize(instance, *arguments)

    monkeypatch.setattr(GraphedMethod, "__init__", record_instance)
    gc.disable()
    try:
        train("cpu", None)
        train_small_model(make_mixed_features(2000, 0, 1), make_mixed_features(2000, 1, 2), ["smooth"], ["c"], steps=5)
        assert len(references) >= 4
        assert not any(reference() for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("failing_dtypes", [[torch.float32], [torch.float32, torch.float64]])
@pytest.mark.parametrize("failure_mode", ["error", "nan"])
def test_soap_converges_despite_eigensolver_failure(failing_dtypes, failure_mode, monkeypatch):
    solve = torch.linalg.eigh

    def eigh(matrices):
        actual = solve(matrices)
        if matrices.dtype in failing_dtypes and failure_mode == "error":
            raise torch.linalg.LinAlgError("linalg.eigh: The algorithm failed to converge")
        if matrices.dtype in failing_dtypes:
            actual.eigenvectors.fill_(torch.nan)
        return actual

    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    weight, target = torch.zeros(4, 3, requires_grad=True), torch.arange(12.0).view(4, 3) / 12
    optimizer = Soap([[weight]])
    for step in range(200):
        weight.grad = weight.detach() - target
        optimizer.load_gradients()
        optimizer.step(step, 0.05 * (1 - step / 200))
    torch.testing.assert_close(weight.detach(), target, atol=0.01, rtol=0)
    assert torch.equal(optimizer.state["0.basis1"][0], torch.eye(4)) == (torch.float64 in failing_dtypes)
