"""The splines, densities and sampling kernels of the jet flows."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from normflows.utils.splines import unconstrained_rational_quadratic_spline
from support.helpers import compute_jet_masses, get_jet_model, make_toy_jets
from support.jet_peers import NormflowsReference
from support.paths import FROZEN

from flowmorph import FlowmorphError, JetGenerator, JetModel, Jets
from flowmorph.jets.data.kinematics import PT, compute_mass_and_pt
from flowmorph.jets.data.values import JetValues, compute_jet_values
from flowmorph.jets.flows.conditions.layout import make_flow_conditions
from flowmorph.jets.flows.engine import get_engine
from flowmorph.jets.flows.reference import TorchJetEngine, load_flow
from flowmorph.jets.model.header import VARIANTS
from flowmorph.modelfile.constants import TAIL_BOUND, UNIT_SLOPE
from flowmorph.nn.splines import evaluate_spline


def reshape_outputs(outputs):
    """Convert an engine's outputs to the shape (n_jets, n_slots, 3)."""
    return outputs.T.reshape(outputs.shape[1], -1, 3)


def run_kernel(model, conditions, noise):
    return reshape_outputs(get_engine(model)(conditions, noise))


def make_engine_inputs(model, jet_count):
    """Return the conditions of toy jets, and uniform noise."""
    particles = make_toy_jets(jet_count, 5, model.header.particles)
    jets = Jets.from_padded(particles, pt=np.linspace(800, 1200, jet_count))
    conditions = make_flow_conditions(model.header, compute_jet_values(jets, 0))
    noise = np.random.default_rng(1).uniform(1e-4, 1 - 1e-4, (model.header.noise_count, jet_count))
    return conditions, noise.astype(np.float32)


@given(st.integers(0, 10**6), st.integers(2, 16), st.booleans())
def test_spline_matches_normflows(seed, bin_count, inverse):
    generator = torch.Generator().manual_seed(seed)
    value = 2 * torch.randn(200, generator=generator).double()
    parameters = 2 * torch.randn(3 * bin_count - 1, 200, generator=generator).double()
    widths, heights, slopes = parameters.T.split(bin_count, dim=1)
    expected = unconstrained_rational_quadratic_spline(
        value, widths, heights, slopes + UNIT_SLOPE, inverse, tail_bound=TAIL_BOUND
    )
    torch.testing.assert_close(evaluate_spline(value, parameters, inverse=inverse), expected, atol=1e-6, rtol=1e-6)


def test_spline_gradients_are_finite_at_bounds_and_with_extreme_bins():
    parameters = (30 * torch.randn(14, 4000, generator=torch.Generator().manual_seed(0))).requires_grad_()
    value = torch.cat([torch.linspace(-5, 5, 3996), torch.tensor([-TAIL_BOUND, TAIL_BOUND, 1e20, -1e20])])
    for inverse in (False, True):
        output, log_slope = evaluate_spline(value, parameters, inverse=inverse)
        (output.sum() + log_slope.sum()).backward()
        assert parameters.grad.isfinite().all()


def test_mass_of_light_jets_is_accurate_in_float32():
    jets = make_toy_jets(500)
    jets[..., :2] = 0.01 * jets[..., :2] + 0.1 * jets[..., 3:]
    mass, _ = compute_mass_and_pt(jets)
    np.testing.assert_allclose(mass, compute_jet_masses(jets), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "slot_count", "steps"),
    [*((variant, 8, None) for variant in VARIANTS), ("cnf-mn", 7, 15), ("sequential", 45, 15)],
)
def test_kernel_matches_reference(variant, slot_count, steps):
    model = get_jet_model(variant, slot_count, steps)
    conditions, noise = make_engine_inputs(model, 100)
    actual = run_kernel(model, conditions, noise)
    expected = reshape_outputs(TorchJetEngine(model)(torch.tensor(conditions), torch.tensor(noise)).numpy())
    assert actual[..., PT].any(axis=1).all()
    assert (np.abs(actual - expected).max(axis=(1, 2)) < 2e-5).mean() >= 0.98


@pytest.mark.parametrize("name", ["format1_sequential", "format1_ccnf-mn", "format2_types"])
def test_reference_reproduces_check_jets_of_frozen_model(name):
    model = JetModel.from_file(FROZEN / f"jets_{name}.safetensors")
    conditions, noise = torch.tensor(model.arrays["check_conditions"]), torch.tensor(model.arrays["check_noise"])
    expected = model.arrays["check_outputs"]
    actual = TorchJetEngine(model)(conditions, noise).T.reshape(expected.shape)
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["vnf", "ccnf-mn"])
def test_coupling_kernel_matches_unmodified_normflows(variant):
    model = get_jet_model(variant)
    conditions, noise = make_engine_inputs(model, 200)
    actual = run_kernel(model, conditions, noise)
    expected = NormflowsReference(model).sample(conditions, torch.special.ndtri(torch.tensor(noise.T)))
    is_particle = actual[..., PT] > 0
    assert is_particle.mean() > 0.5
    np.testing.assert_allclose(actual[is_particle], expected[is_particle], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["ccnf-m", "ccnf-mn"])
@pytest.mark.parametrize("outlier", [50.0, 1e4, -1e9])
def test_mass_error_gradients_are_finite_with_latent_outlier(variant, outlier):
    model = get_jet_model(variant)
    flow = load_flow(model).requires_grad_()
    conditions, _ = make_engine_inputs(model, 24)
    latent = torch.randn(24, 24, generator=torch.Generator().manual_seed(0)).fill_diagonal_(outlier)
    flow.compute_mass_error(torch.tensor(conditions), latent).backward()
    gradients = torch.cat([weight.grad.flatten() for weight in flow.parameters()])
    assert gradients.isfinite().all()
    assert gradients.any()


@pytest.mark.slow
@pytest.mark.parametrize("slot", [0, 2])
def test_sequential_density_is_normalized_and_matches_samples(slot):
    """Fix the particles before `slot`, and integrate the density of the particle in `slot` over a grid."""
    sample_count, cells_per_axis = 20_000, 48
    model = get_jet_model("sequential")
    flow = load_flow(model)
    values = JetValues(*np.float32([[0.1, 5, 1, 900, 0, 90, 0]]).T)
    conditions = torch.tensor(make_flow_conditions(model.header, values))
    noise = torch.rand(32, sample_count, generator=torch.Generator().manual_seed(0)).clamp_min(1e-7)
    noise[: 4 * slot] = 0.4
    samples = torch.tensor(run_kernel(model, conditions.expand(-1, sample_count).numpy(), noise.numpy()))
    earlier_particles = samples[:1, :slot]
    max_pt = float(samples[0, slot - 1, PT]) if slot else 1.1

    centers = (torch.arange(cells_per_axis) + 0.5) / cells_per_axis
    grid = torch.cartesian_prod(0.8 * centers - 0.4, 0.8 * centers - 0.4, max_pt * centers)
    cell_volume = 0.8**2 * max_pt / len(grid)
    jets = torch.cat([earlier_particles.expand(len(grid), -1, -1), grid[:, None]], dim=1)
    log_density = flow.log_prob(jets, conditions.expand(-1, len(grid)))
    if slot:
        log_density -= flow.log_prob(earlier_particles, conditions)
    cell_probabilities = torch.exp(log_density) * cell_volume
    assert float(cell_probabilities.sum()) == pytest.approx(1, abs=0.02)

    edges = [np.linspace(-0.4, 0.4, 13), np.linspace(-0.4, 0.4, 13), np.linspace(0, max_pt, 4)]
    expected, _ = np.histogramdd(grid.numpy(), edges, weights=cell_probabilities.numpy())
    counts, _ = np.histogramdd(samples[:, slot].numpy(), edges)
    assert np.abs(counts / sample_count - expected).sum() < 0.08


@pytest.mark.slow
def test_log_likelihood_ranks_distorted_jets_lower_and_ignores_particle_order():
    generator = JetGenerator(get_jet_model("sequential"))
    jets = make_toy_jets(500, seed=9)
    distorted_jets = jets.copy()
    distorted_jets[:, 1, :2] *= -1
    log_likelihood = generator.log_likelihood(jets)
    assert np.isfinite(log_likelihood).all()
    assert (log_likelihood > generator.log_likelihood(distorted_jets)).mean() > 0.75
    np.testing.assert_allclose(generator.log_likelihood(jets[:50, ::-1]), log_likelihood[:50], rtol=1e-4, atol=1e-3)
    with pytest.raises(FlowmorphError, match="has more than the model's 8 particles"):
        generator.log_likelihood(make_toy_jets(50, slots=20))


@pytest.mark.slow
def test_generate_raises_if_engine_fails_check_jets():
    model = get_jet_model("sequential")
    corrupted = JetModel.build(model.header, {**model.arrays, "check_outputs": 1.1 * model.arrays["check_outputs"]})
    with pytest.raises(FlowmorphError, match="check rows wrong"):
        JetGenerator(corrupted).generate(10)
