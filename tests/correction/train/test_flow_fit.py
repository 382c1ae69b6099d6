"""The stages of training a correction: the quantile tables, the ensemble size, and the merging of an ensemble."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr
from support.closure_auc import compute_auc
from support.helpers import train_small_model
from support.jet_shapes import load_jet_shapes

import flowmorph
from flowmorph import Correction, FlowCorrector
from flowmorph.correction.flow.networks import Networks
from flowmorph.correction.marginals import tables
from flowmorph.correction.marginals.transport import fit_paired_tables
from flowmorph.correction.train.ensemble import merge_ensemble, merge_members
from flowmorph.stats.two_sample import round_mantissa


def build_paired_tables(*samples):
    mc, data = (tables.EmpiricalDistribution(np.float32(values), np.ones(len(values))) for values in samples)
    return fit_paired_tables(mc, data)


def apply_tables(x, mc, data):
    return np.interp(np.interp(x, *mc), data.t, data.x)


def test_paired_tables_are_smoother_than_independent_tables():
    def compute_roughness(seed, build_tables):
        mc, data = np.random.default_rng(seed).normal([[0], [0.03]], [[1], [1.02]], (2, 3000))
        x = np.linspace(-1.5, 1.5, 61)
        error = apply_tables(x, *build_tables(mc, data)) - (0.03 + 1.02 * x)
        assert abs(error).max() < 0.2
        return np.diff(error).std()

    def build_independent_tables(*samples):
        return [
            tables.build_quantile_table(tables.EmpiricalDistribution(np.float32(x), np.ones(len(x)))) for x in samples
        ]

    paired = np.mean([compute_roughness(seed, build_paired_tables) for seed in range(10)])
    unpaired = np.mean([compute_roughness(seed, build_independent_tables) for seed in range(10)])
    assert paired < 0.75 * unpaired


@pytest.mark.parametrize("spike_sample", [0, 1])
def test_paired_tables_preserve_spike_in_one_sample(spike_sample):
    samples = np.random.default_rng(0).normal([[0], [0.2]], 1, (2, 50_000))
    samples[spike_sample, :150] = 0.5
    pair = build_paired_tables(*samples)
    fractions = [np.ptp(ndtr(t[x == 0.5])) if (x == 0.5).any() else 0 for x, t in pair]
    assert fractions[spike_sample] == pytest.approx(0.003, rel=0.1)
    assert fractions[1 - spike_sample] == 0


@given(st.integers(0, 999), st.sampled_from([20, 300, 5000]), st.floats(-4, 4), st.floats(0.1, 3), st.integers(0, 4))
def test_paired_tables_are_monotonic_and_match_empirical_cdf(seed, row_count, shift, scale, digits):
    rng = np.random.default_rng(seed)
    samples = [rng.gamma(3, 1, 3000).round(digits), (shift + rng.gamma(3, scale, row_count)).round(digits)]
    for (x, t), values in zip(build_paired_tables(*samples), map(np.float32, samples), strict=True):
        assert np.diff(x).min(initial=0) >= 0
        assert np.diff(t).min(initial=0) >= 0
        cdf_left, cdf_right = (np.searchsorted(np.sort(values), x, side) / len(values) for side in ("left", "right"))
        assert np.maximum(cdf_left - ndtr(t), ndtr(t) - cdf_right).max() < 1.5 / len(values) ** 0.5


GRIDS = {
    "7 bits": lambda x: round_mantissa(x, 7),
    "integers": lambda x: np.rint(1000 * x).astype(np.int32),
    "3 decimals": lambda x: x.round(3),
}


@pytest.mark.slow
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
@pytest.mark.parametrize("shift", [0, 0.15])
def test_correction_of_rounded_values_has_no_spikes(grid, shift):
    def generate_rows(shift, seed, row_count):
        values = np.random.default_rng(seed).gamma(6, 0.03 * (1 + shift), row_count)
        return {"x": grid(values), "event": np.arange(row_count)}

    mc, data = generate_rows(0, 3, 400_000), generate_rows(shift, 4, 400_000)
    model = train_small_model(generate_rows(0, 1, 6000), generate_rows(shift, 2, 6000), ["x"], steps=50)
    corrected = FlowCorrector(model).correct(mc)["x"]
    values, expected = np.unique(np.float32(data["x"]), return_counts=True)
    actual = np.bincount(np.searchsorted((values[1:] + values[:-1]) / 2, corrected), minlength=len(values))
    ratio = (actual / expected)[expected > 600]
    assert len(ratio) > 200
    assert np.diff(ratio).std() < 0.2, "counting noise gives 0.06"
    if shift == 0:
        assert np.isclose(corrected, mc["x"], rtol=1e-3).mean() > 0.9999


@pytest.mark.parametrize(
    ("features", "settings", "units"), [(2, {}, 96), (6, {}, 64), (9, {}, 12), (2, {"hidden": 200}, 200)]
)
def test_ensemble_size_falls_with_feature_count(features, settings, units):
    rows = {f"x{j}": x for j, x in enumerate(np.random.default_rng(0).normal(size=(features, 500)))}
    assert train_small_model(rows, rows, list(rows), steps=1, fits=None, **settings).header.hidden == units


@pytest.fixture
def two_members(model):
    first = {name: model.arrays[name] for name in model.header.weight_shapes}
    return first, {name: np.flip(array, 0) if name != "prior" else array for name, array in first.items()}


def compute_raw_outputs(model, arrays):
    header = replace(model.header, hidden=arrays["bias1"].shape[1])
    context = torch.rand(1 + header.context_sizes[-1], 50, generator=torch.Generator().manual_seed(0))
    networks = Networks.from_model(Correction.build(header, arrays)).double()
    return networks.compute_raw_outputs(context.double()).detach().numpy()


def test_merge_members_averages_outputs(model, two_members):
    first, second = (compute_raw_outputs(model, member) for member in two_members)
    actual = compute_raw_outputs(model, merge_members(two_members, np.full((2, len(first)), 0.5)))
    np.testing.assert_allclose(actual, (first + second) / 2, atol=1e-5)


def test_merge_ensemble_selects_best_member_if_mean_is_worse(model, two_members):
    first, second = (compute_raw_outputs(model, member) for member in two_members)
    losses = {id(two_members[0]): [1, 1, 1, 1], id(two_members[1]): [0, 0, 2, 2]}
    losses_of_mean = [0.4, 0.6, 9, 9]
    merged = merge_ensemble(two_members, lambda weights: np.array(losses.get(id(weights), losses_of_mean)))
    actual = compute_raw_outputs(model, merged)
    np.testing.assert_allclose(actual, [(first[0] + second[0]) / 2, second[1], *first[2:]], atol=1e-5)


@pytest.mark.slow
def test_ensemble_closes_for_strongly_correlated_features(samples):
    (mc, data), test = load_jet_shapes(samples, 8000)
    model = flowmorph.train({"features": list(mc), "fits": 2}, mc=mc, data=data, progress=False)
    assert compute_auc(*test, list(mc), [], splits=1) > 0.6
    assert compute_auc(FlowCorrector(model).correct(test[0]), test[1], list(mc), [], splits=1) < 0.55
