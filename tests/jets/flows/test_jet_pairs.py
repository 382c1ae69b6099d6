"""The pair networks of the sequential flow: the compiled gradients, and the ring components for neutral pions."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.helpers import get_jet_model, get_wide_model, make_toy_jets, make_wide_jets

from flowmorph import FlowmorphError, JetGenerator, JetModel, Jets, train_jets
from flowmorph.jets.data.values import compute_jet_values
from flowmorph.jets.flows.conditions.layout import make_flow_conditions, make_flow_particles
from flowmorph.jets.flows.reference import create_flow

pytestmark = pytest.mark.slow

PION_MASS = 0.135


def generate_pion_jets(jet_count, seed=0, unit=1):
    """Return jets of two tracks and the two photons of a neutral pion. `unit` is 1 for GeV, and 1000 for MeV."""
    rng = np.random.default_rng(seed)
    pt = rng.uniform(40, 120, jet_count)
    pt_fractions = np.sort(rng.uniform([0.4, 0.2, 0.06, 0.06], [0.5, 0.3, 0.15, 0.15], (jet_count, 4)))[:, ::-1]
    positions = rng.normal(0, 0.04, (jet_count, 4, 2))
    angle = rng.uniform(0, 2 * np.pi, jet_count)
    separation = PION_MASS * rng.lognormal(0, 0.03, jet_count) / (pt * np.sqrt(pt_fractions[:, 2] * pt_fractions[:, 3]))
    positions[:, 3] = positions[:, 2] + separation[:, None] * np.column_stack([np.cos(angle), np.sin(angle)])
    pdg_ids = np.tile([211, -211, 22, 22], (jet_count, 1))
    return Jets.from_padded(np.dstack([positions, pt_fractions]), pt=unit * pt, eta=0 * pt, pdg_id=pdg_ids)


@functools.cache
def train_pion_model(unit=1):
    return train_jets(generate_pion_jets(3000, unit=unit), steps=400, sizes={"hidden": 32, "blocks": 1, "bins": 4})


@pytest.mark.parametrize(("has_types", "hidden", "parents"), [(False, 16, 80), (True, 32, 80), (True, 30, 5)])
def test_pairs_kernel_gradients_match_autograd(has_types, hidden, parents):
    """On a CPU, float32 uses the kernel and float64 uses torch. 70 jets leave the last SIMD vector partly empty."""
    if has_types:
        model, jets = get_wide_model(), make_wide_jets(70)
    else:
        model, jets = get_jet_model("sequential"), Jets.from_padded(make_toy_jets(70))
    header = replace(model.header, hidden=hidden, parents=parents)
    torch.manual_seed(0)
    flow = create_flow(header, model.arrays)
    for weight in flow.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    if has_types:  # so that the rings pass through the particles
        flow.header = header = replace(header, pion_mass=15.0)
        flow.layers["ring"].bias.data[:] = torch.tensor([1.0, 0.5, -1.0])
    batch = make_flow_particles(header, jets), make_flow_conditions(header, compute_jet_values(jets, 0))
    results = {}
    for dtype in (torch.float32, torch.float64):
        flow_copy = copy.deepcopy(flow).to(dtype)
        log_prob = flow_copy.log_prob(*(torch.tensor(array, dtype=dtype) for array in batch))
        (log_prob * torch.linspace(-1, 2, 70)).sum().backward()
        gradients = {name: weight.grad for name, weight in flow_copy.named_parameters()}
        results[dtype] = {"log_prob": log_prob.detach()} | gradients
    for name, expected in results[torch.float64].items():
        assert (results[torch.float32][name] - expected).norm() < 2e-3 * expected.norm(), name


@pytest.mark.parametrize("unit", [1, 1000])
def test_generated_photon_pairs_have_pion_mass(unit):
    generated = JetGenerator(train_pion_model(unit)).sample(4000)
    first, second = generated.particles[:, 2], generated.particles[:, 3]
    mass = np.hypot(*(first - second)[:, :2].T) * np.sqrt(first[:, 2] * second[:, 2]) * generated.pt / unit
    assert (generated.pdg_id[:, 2:] == 22).mean() > 0.98
    assert (np.abs(np.log(mass / PION_MASS)) < 0.15).mean() > 0.85


def test_density_with_rings_is_normalized():
    """Sum the last particle's density over its types, and over circles around the first photon."""
    model, jet = train_pion_model(), generate_pion_jets(1, seed=1)
    flow = create_flow(model.header, model.arrays).requires_grad_(False)
    conditions = torch.tensor(make_flow_conditions(model.header, compute_jet_values(jet, 0)))
    first_particles = torch.tensor(make_flow_particles(model.header, jet))[:, :3]
    axes = torch.linspace(-8, -0.5, 400), torch.arange(32) * np.pi / 16, torch.arange(3.0)
    log_distance, angle, type_index = torch.cartesian_prod(*axes).T
    offsets = log_distance.exp()[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
    last = torch.column_stack(
        [first_particles[0, 2, :2] + offsets, torch.full_like(angle, jet.particles[0, 3, 2]), type_index]
    )
    jets = torch.cat([first_particles.expand(len(last), -1, -1), last[:, None]], dim=1)
    densities = []
    for logit in (2.0, -100.0):  # both have the same density of the pT
        flow.layers["ring"].bias[0] = logit
        log_density = flow.log_prob(jets, conditions.expand(-1, len(jets))) - flow.log_prob(first_particles, conditions)
        densities.append(torch.exp(log_density + 2 * log_distance))
    with_ring, without_ring = densities
    assert float(with_ring.sum() / without_ring.sum()) == pytest.approx(1, abs=0.02)
    # The comparison is sensitive only if the ring carries much of the probability.
    assert (with_ring - without_ring).clamp_min(0).sum() > 0.3 * with_ring.sum()


def test_model_with_rings_and_no_photons_is_rejected(tmp_path):
    model = train_pion_model()
    JetModel.build(replace(model.header, types=(-211, 130, 211)), model.arrays).save(tmp_path / "m")
    with pytest.raises(FlowmorphError, match="without photons"):
        JetModel.from_file(tmp_path / "m")
