"""The density and the samples of `Correction.to_normflows`."""

import normflows
import numpy as np
import pytest
import torch
from scipy import stats
from support import hard_cases
from support.helpers import train_small_model

from flowmorph import FlowmorphError


def draw_gaussian_sample(switch, seed, row_count=30_000):
    rng = np.random.default_rng(seed)
    c = rng.uniform(-1, 1, row_count)
    a = rng.normal(50 + 5 * c + 3 * switch, 4)
    return {"c": c, "a": a, "b": rng.normal(1e-3 * (a - 50) - 0.004 * switch, 0.005)}


def draw_discrete_sample(switch, seed):
    rng = np.random.default_rng(seed)
    iso = np.where(rng.random(20_000) < 0.4 - 0.1 * switch, 0, rng.exponential(2, 20_000))
    return {"iso": iso, "hits": rng.poisson(20 + switch, 20_000), "event": np.arange(20_000)}


def make_tensors(columns, features, conditions, switch):
    """Return x, of shape (n_rows, n_features), and the context, of shape (n_rows, n_conditions + 1)."""
    x = np.column_stack([columns[name] for name in features])
    context = np.column_stack([*(columns[name] for name in conditions), np.full(len(x), switch)])
    return torch.tensor(x).float(), torch.tensor(context).float()


@pytest.fixture(scope="module")
def gaussian_flow():
    mc = draw_gaussian_sample(0, 1)
    data = draw_gaussian_sample(1, 2)
    return train_small_model(mc, data, ["b", "a"], ["c"], steps=800).to_normflows()


@pytest.mark.parametrize("switch", [0, 1])
@torch.no_grad()
def test_log_prob_and_samples_match_true_density(gaussian_flow, switch):
    assert type(gaussian_flow) is normflows.ConditionalNormalizingFlow
    columns = draw_gaussian_sample(switch, 3)
    x, context = make_tensors(columns, ["b", "a"], ["c"], switch)
    expected = stats.norm.logpdf(columns["a"], 50 + 5 * columns["c"] + 3 * switch, 4)
    expected += stats.norm.logpdf(columns["b"], 1e-3 * (columns["a"] - 50) - 0.004 * switch, 0.005)
    assert np.median(np.abs(gaussian_flow.log_prob(x, context).numpy() - expected)) < 0.1

    torch.manual_seed(0)
    sampled, log_prob = gaussian_flow.sample(len(x), context)
    assert ((sampled - x).mean(0).abs() < 0.03 * x.std(0)).all()
    torch.testing.assert_close(log_prob, gaussian_flow.log_prob(sampled, context), atol=1e-3, rtol=0)

    reconstructed = gaussian_flow(gaussian_flow.inverse(x, context), context)
    assert ((reconstructed - x).abs() / x.std(0)).quantile(0.999) < 1e-3


def test_forward_kld_has_finite_nonzero_gradients(gaussian_flow):
    x, context = make_tensors(draw_gaussian_sample(1, 3, 500), ["b", "a"], ["c"], 1)
    gaussian_flow.forward_kld(x, context).backward()
    trainable = [parameter for parameter in gaussian_flow.parameters() if parameter.requires_grad]
    gradients = torch.cat([parameter.grad.flatten() for parameter in trainable])
    assert gradients.isfinite().all()
    assert gradients.abs().max() > 0


@pytest.mark.slow
def test_point_mass_and_density_are_normalised():
    flow = train_small_model(draw_discrete_sample(0, 1), draw_discrete_sample(1, 2), ["iso"]).to_normflows()
    context = torch.ones(1, 1)
    with torch.no_grad():
        grid = torch.linspace(0, 40, 40_001)[:, None]
        probabilities = flow.log_prob(grid, context).exp()
        point_mass_probability = probabilities[0].item()
        continuum_probability = probabilities[1:].sum().item() / 1000  # the grid has 1000 points per unit
        assert (point_mass_probability, continuum_probability) == pytest.approx((0.3, 0.7), abs=0.015)
        assert point_mass_probability + continuum_probability == pytest.approx(1, abs=0.002)
        assert flow.log_prob(torch.tensor([[-1.0]]), context) == -np.inf
        sampled, _ = flow.sample(20_000, context)
        assert (sampled == 0).float().mean() == pytest.approx(0.3, abs=0.02)


@pytest.mark.slow
def test_integer_probabilities_match_poisson():
    flow = train_small_model(draw_discrete_sample(0, 1), draw_discrete_sample(1, 2), ["hits"]).to_normflows()
    with torch.no_grad():
        probabilities = flow.log_prob(torch.arange(80.0)[:, None], torch.ones(1, 1)).exp()
    assert probabilities.sum() == pytest.approx(1, abs=0.002)
    np.testing.assert_allclose(probabilities, stats.poisson.pmf(np.arange(80), 21), atol=0.007)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nested_cones", "simplex", "rare_endcap", "sentinels"])
def test_samples_satisfy_constraints(name):
    case = hard_cases.CASES[name]
    mc = hard_cases.draw_sample(case.draw, 6000, 0, 1)
    data = hard_cases.draw_sample(case.draw, 6000, 1, 1)
    flow = train_small_model(mc, data, case.features, case.conditions, steps=150).to_normflows()
    x, context = make_tensors(data, case.features, case.conditions, 1)
    with torch.no_grad():
        sampled, log_prob = flow.sample(len(x), context)
        assert log_prob.isfinite().float().mean() > 0.999
        assert flow.log_prob(x, context).isfinite().float().mean() > 0.999
    columns = data | dict(zip(case.features, sampled.numpy().T, strict=True))
    for find_violations in case.rules.values():
        assert find_violations(columns).sum() <= 2


@pytest.mark.parametrize(
    ("context", "message"),
    [(torch.zeros(3, 1), r"\[3, 2\], with c, the switch"), (torch.full((3, 2), 0.5), "0 for simulation")],
    ids=["shape", "switch"],
)
def test_log_prob_rejects_invalid_context(gaussian_flow, context, message):
    with pytest.raises(FlowmorphError, match=message):
        gaussian_flow.log_prob(torch.zeros(3, 2), context)
