"""The number of engine calls on a GPU, where each call is one launch of the fused kernel."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import compute_jet_masses
from support.mock_gpu import mock_gpu

from flowmorph import FlowmorphError, JetGenerator, JetModel
from flowmorph.jets.flows.engine import get_engine
from flowmorph.runtime.devices import resolve_device
from flowmorph.runtime.torch_device import TorchDevice

pytestmark = pytest.mark.gpu


@functools.cache
def get_strict_model():
    """Return the bundled quark model, modified to also reject the jets that have a particle near the edge."""
    model = JetModel.from_file("quark")
    return JetModel.build(replace(model.header, widest=0.365), model.arrays)


def record_launches(model, block_size, monkeypatch, **arguments):
    """Generate jets on a mock GPU, and return them with the number of attempts in each launch."""
    with mock_gpu():
        monkeypatch.setattr(TorchDevice, "schedule", lambda *_, **__: (block_size, 1))
        engine = get_engine(model, resolve_device("cuda"))
        engine.reset_mock()  # discards the launch for the check jets
        jets = JetGenerator(model, device="cuda").generate(**arguments)
        return jets, [call.args[0].shape[1] for call in engine.call_args_list]


def test_each_block_is_one_launch_and_rejected_jets_are_pooled(monkeypatch):
    jets, launch_sizes = record_launches(JetModel.from_file("quark"), 2048, monkeypatch, n=4 * 2048)
    assert launch_sizes[:4] == [2048] * 4
    assert 5 <= len(launch_sizes) <= 6
    expected = JetGenerator.from_file("quark", device="cpu").generate(len(jets))
    assert (np.abs(jets - expected).max(axis=(1, 2)) < 2e-5).mean() > 0.995


def test_small_request_runs_its_retries_in_one_launch(monkeypatch):
    jets, launch_sizes = record_launches(
        get_strict_model(), 1 << 16, monkeypatch, n=200, relative_constituent_mass=0.05
    )
    assert launch_sizes == [200 * 20]
    np.testing.assert_allclose(compute_jet_masses(jets), 0.05, rtol=1e-4)
    bundled_jets = JetGenerator.from_file("quark", device="cpu").generate(200, relative_constituent_mass=0.05)
    retried_fraction = (np.abs(jets - bundled_jets).max(axis=(1, 2)) > 1e-3).mean()
    assert 0.02 < retried_fraction < 0.5


def test_impossible_request_fails_within_four_launches(monkeypatch):
    with mock_gpu():
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1e8, 1e8))
        generator = JetGenerator(get_strict_model(), device="cuda")
        with pytest.raises(FlowmorphError, match="none of 400 tries"):
            generator.generate(10, relative_constituent_mass=0.23, multiplicity=2)
        assert get_engine(generator.model, resolve_device("cuda")).call_count <= 4
