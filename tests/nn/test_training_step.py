"""The training steps must be capturable as CUDA graphs. torch's meta device stands in for the GPU."""

from types import SimpleNamespace

import pytest
import torch
from support.helpers import get_jet_model, get_wide_model, make_mixed_features, train_small_model
from torch.utils._python_dispatch import TorchDispatchMode

from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.train.loss import Batch
from flowmorph.correction.train.train_step import CorrectionObjective, build_train_step
from flowmorph.jets.flows.reference import load_flow
from flowmorph.jets.train.flow_fit import JetObjective, build_optimizer
from flowmorph.nn.train_step import TrainStep

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

STEP_WITHOUT_BASIS_UPDATE = 1  # the eigendecomposition is never captured


class ForbidHostTensors(TorchDispatchMode):
    """Rejects transfers from the host, which a graph cannot contain. Meta tensors already reject transfers to it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_cpu and arg.ndim], function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("linear_only", [False, True])
def test_correction_step_has_no_host_transfers(linear_only):
    features = ["smooth", "three", "count", "flag", "rounded"]
    header = train_small_model(
        make_mixed_features(1000, 0, 1), make_mixed_features(1000, 1, 2), features, ["c"], bins=4, steps=1
    ).header
    with torch.device("meta"):
        zeros = torch.zeros(len(header.coordinates), 100, dtype=torch.int16)
        batch = Batch(zeros.float(), zeros, zeros, torch.zeros(1 + header.context_sizes[-1], 100), torch.zeros(100))
    networks = Networks(header).to("meta")
    objective = CorrectionObjective(networks, [batch, batch], 32, 1e-3)
    train_step = build_train_step(objective, 100, linear_only=linear_only)
    with ForbidHostTensors():
        train_step(STEP_WITHOUT_BASIS_UPDATE, 1e-3)
    assert all(weight.grad.is_meta for weight in networks.parameters())


@pytest.mark.parametrize("variant", ["sequential", "typed", "ccnf-mn"])
def test_jet_step_has_no_host_transfers(variant):
    model = get_wide_model() if variant == "typed" else get_jet_model(variant)
    flow = load_flow(model).requires_grad_().to("meta")
    batch = [torch.zeros(16, 8, model.header.columns), torch.zeros(model.header.condition_count, 16)]
    batch = [tensor.to("meta") for tensor in [*batch, *flow.sample_loss_noise(16, torch.Generator())]]
    compute_gradients = JetObjective(flow, None, reflect=False, seed=0).compute_gradients
    objective = SimpleNamespace(get_batch=lambda _: batch, compute_gradients=compute_gradients)
    train_step = TrainStep(objective, build_optimizer(flow))
    train_step(STEP_WITHOUT_BASIS_UPDATE, 1e-3)  # fills the caches, as the eager calls before a capture do
    with ForbidHostTensors():
        train_step(STEP_WITHOUT_BASIS_UPDATE, 1e-3)
    assert all(weight.grad.is_meta for weight in flow.parameters())
