"""The fused loss and its gradient, against torch's autograd."""

import copy

import pytest
import torch
from support.helpers import make_mixed_features, train_small_model

from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.train import fused_loss
from flowmorph.correction.train.loss import Batch, compute_losses


@pytest.mark.parametrize(
    ("hidden", "bins", "fits", "row_count", "spline_l2_penalty"), [(32, 8, 1, 1100, 0), (7, 3, 2, 45, 0.01)]
)
def test_loss_kernel_matches_autograd_for_any_thread_count(
    hidden, bins, fits, row_count, spline_l2_penalty, monkeypatch
):
    features = ["smooth", "three", "count", "flag"]
    samples = make_mixed_features(1000, 0, 1), make_mixed_features(1000, 1, 2)
    header = train_small_model(*samples, features, ["c"], hidden=hidden, bins=bins, steps=1).header
    torch.manual_seed(0)
    networks = Networks(header, fits)
    for parameter in networks.parameters():
        parameter.data.normal_(std=0.25)
    networks.prior.normal_(std=0.25)
    networks.get_weight_views()["weight1"].mul_(networks.autoregressive_mask)
    component_counts = torch.tensor([1 + len(coordinate.masses) for coordinate in header.coordinates])[:, None]
    networks.prior.data[:, (torch.arange(1 + header.point_mass_slot_count) >= component_counts).repeat(fits, 1)] = -1e4
    component_index = (torch.rand(4, row_count) ** 2 * component_counts).to(torch.int8)
    forbidden = (torch.randint(16, (4, row_count)) & ~(1 << component_index.long())).short()
    context = torch.cat([torch.randint(2, (1, row_count)), torch.randn(header.context_sizes[-1], row_count)])
    batch = Batch(3 * torch.randn(4, row_count), component_index, forbidden, context, torch.randn(row_count) + 1)

    reference = copy.deepcopy(networks).double()
    expected = compute_losses(
        reference, Batch(*(t.double() if t.is_floating_point() else t for t in batch)), spline_l2_penalty
    )
    ((expected @ batch.weight.double()).sum() / row_count).backward()
    monkeypatch.setattr(fused_loss, "GRAIN_SIZE", 1)
    results = []
    for thread_count in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        results.append(fused_loss.compute_losses_and_gradients(networks, batch, spline_l2_penalty))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    actual, gradients = results[0]
    torch.testing.assert_close(actual.double(), expected.detach(), rtol=1e-3, atol=1e-3)
    for gradient, (name, parameter) in zip(gradients, reference.named_parameters(), strict=True):
        assert (gradient - parameter.grad).norm() < 1e-3 * parameter.grad.norm(), name
