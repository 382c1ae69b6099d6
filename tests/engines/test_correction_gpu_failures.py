"""The correction beside a GPU that is unusable or failing. The GPU is a mock."""

import numpy as np
import pytest
import torch
from support.helpers import read_tree, write_tree
from support.mock_gpu import BUSY, NO_KERNELS, OUT_OF_MEMORY, mock_gpu

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, Summary, toy
from flowmorph.correction.apply import dispatch
from flowmorph.correction.validation import report

pytestmark = pytest.mark.gpu
MC, DATA = toy.photons(3000, 0, seed=5), toy.photons(3000, 2, seed=6)


def correct(model, device, _):
    summary = Summary()
    actual = FlowCorrector(model, device=device, variations=True).correct(MC, summary=summary)
    return np.stack(list(actual.values())), summary.counts.on_gpu > 0


def apply(model, device, directory):
    path = write_tree(directory / "plain.root", {f"Photon_{name}": MC[name] for name in model.header.inputs})
    output = directory / f"out{len(list(directory.iterdir()))}"
    flowmorph.apply(model, path, output, device=device, is_data=False, progress=False)
    return read_tree(output / "plain.root")["Photon_r9_corr"].to_numpy(), None


def train(_, device, __):
    config = {"features": ["r9"], "conditions": ["pt"], "steps": 20, "fits": 1, "replicas": 1}
    model = flowmorph.train(config, mc=MC, data=DATA, device=device, progress=False)
    return model.arrays["weight1"], model.header.provenance["device"] != "cpu"


def validate(model, device, _):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "Report", lambda study, _: study)  # the later stages use no device
        study = flowmorph.validate(model, mc=MC, data=DATA, device=device)
    return study.corrected["_corr"]["r9"], study.counts.on_gpu > 0


@pytest.mark.parametrize("job", [correct, apply, train, validate])
def test_correction_falls_back_on_auto_and_raises_on_cuda(job, model, tmp_path, caplog):
    expected, _ = job(model, "cpu", tmp_path)
    with mock_gpu() as healthy_gpu:
        actual, on_gpu = job(model, "auto", tmp_path)
    assert healthy_gpu.calls > 20  # so that a failure after half of them interrupts the job
    assert on_gpu in (None, True)
    assert "uses the CPU" not in caplog.text
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    for fails_at, error in ((1, NO_KERNELS), (healthy_gpu.calls // 2, OUT_OF_MEMORY)):
        caplog.clear()
        with mock_gpu(fails_at=fails_at, error=error) as gpu:
            actual, on_gpu = job(model, "auto", tmp_path)
        assert gpu.refusals == caplog.text.count("uses the CPU") == 1
        assert not on_gpu
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    with mock_gpu(fails_at=1, error=BUSY), pytest.raises(FlowmorphError, match=r"GPU cuda:0 failed.*busy") as raised:
        job(model, "cuda", tmp_path)
    assert "damaged" not in str(raised.value)


@pytest.mark.parametrize("gpu_options", [{"compiler": False}, {"gain": 1.2}])
def test_auto_uses_cpu_without_verified_fused_engine(gpu_options, model):
    with mock_gpu(**gpu_options):
        actual, on_gpu = correct(model, "auto", None)
    assert not on_gpu
    assert np.array_equal(actual, correct(model, "cpu", None)[0])


def test_auto_selects_cuda_for_gpu_tensors(model, monkeypatch):
    requested_devices, resolve = [], dispatch.resolve_device
    monkeypatch.setattr(dispatch, "resolve_device", lambda name: requested_devices.append(name) or resolve("cpu"))
    tensors = {name: torch.tensor(MC[name]) for name in model.header.inputs}
    monkeypatch.setattr(dispatch, "run_on_device", lambda name, work: work(resolve("cpu")))
    FlowCorrector(model).correct(tensors)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    FlowCorrector(model).correct(tensors)
    assert requested_devices == ["auto", "cuda"]
