"""The jet metrics, against jetnet's implementations and against known answers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance
from support.helpers import make_toy_jets, make_wide_jets
from support.jet_peers import import_jetnet_metrics

from flowmorph import FlowmorphError, Jets, score_jets
from flowmorph.jets.data.kinematics import MASK, PT
from flowmorph.jets.score.metrics import coverage_mmd, distances
from flowmorph.jets.score.metrics.evaluation import Observables, SamplePair
from flowmorph.jets.score.metrics.polynomials import W1_COLUMNS, compute_energy_flow_polynomials
from flowmorph.jets.score.metrics.subjettiness import compute_subjettiness

# jetnet warns about samples of fewer than 50,000 jets, and its dependencies about deprecations.
pytestmark = pytest.mark.filterwarnings("ignore")


def make_observables(padded):
    return Observables(Jets.from_padded(padded))


@pytest.fixture(scope="module")
def jetnet():
    return import_jetnet_metrics()


@pytest.fixture(scope="module")
def pair():
    reference = make_toy_jets(300, seed=1, slots=30)
    generated = make_toy_jets(300, seed=2, slots=30)
    generated[..., :MASK] *= [1.3, 1.1, 0.9]
    return SamplePair(make_observables(reference), make_observables(generated), seed=7)


@pytest.fixture
def jetnet_inputs(pair, jetnet):
    """The reference and generated particles. jetnet's generator is reseeded so that it draws the same batches."""
    jetnet.rng = np.random.default_rng(pair.seed)
    return pair.reference.jets.particles.astype(np.float64), pair.generated.jets.particles.astype(np.float64)


@pytest.mark.slow
def test_w1m_matches_jetnet(jetnet, pair, jetnet_inputs):
    expected, _ = jetnet.w1m(*jetnet_inputs, num_eval_samples=10_000)
    assert pair.compute_w1m().value == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_w1_batch_reproduces_jetnet_default(jetnet, pair, jetnet_inputs):
    scores = score_jets(pair.generated.jets, pair.reference.jets, metrics=["w1m"], w1_batch=50_000, seed=pair.seed)
    expected, _ = jetnet.w1m(*jetnet_inputs)
    assert scores["w1m"].value == pytest.approx(expected, rel=1e-4)
    with pytest.raises(FlowmorphError, match="W1 batch must have at least 200 jets"):
        score_jets(pair.generated.jets, pair.reference.jets, w1_batch=0)


@pytest.mark.slow
def test_w1p_matches_jetnet(jetnet, pair, jetnet_inputs):
    expected, _ = jetnet.w1p(*jetnet_inputs, num_eval_samples=10_000)
    assert pair.compute_w1p().value == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.slow
def test_w1efp_matches_jetnet(jetnet, pair, jetnet_inputs):
    expected, _ = jetnet.w1efp(*jetnet_inputs, num_eval_samples=10_000, efp_jobs=1)
    assert pair.compute_w1efp().value == pytest.approx(expected.mean(), rel=1e-4)
    expected_polynomials = jetnet.utils.efps(jetnet_inputs[0][:9], efp_jobs=1)
    np.testing.assert_allclose(pair.reference.polynomials[:9, W1_COLUMNS], expected_polynomials)


@pytest.mark.slow
def test_fpd_and_kpd_match_jetnet(jetnet, pair, jetnet_inputs, monkeypatch):
    monkeypatch.setattr(distances, "FPD_BATCH_COUNT", 1)
    monkeypatch.setattr(distances, "KPD_BATCH_SIZE", 600)
    features = [jetnet.get_fpd_kpd_jet_features(jets, efp_jobs=1) for jets in jetnet_inputs]
    np.testing.assert_allclose(np.sort(pair.reference.polynomials), np.sort(features[0]))
    expected_fpd, _ = jetnet.fpd(*features, num_batches=1, seed=pair.seed)
    assert pair.compute_fpd().value == pytest.approx(expected_fpd, rel=1e-3)
    expected_kpd, _ = jetnet.kpd(*features, batch_size=600, seed=pair.seed)
    assert pair.compute_kpd().value == pytest.approx(expected_kpd, rel=1e-6)


@pytest.mark.slow
def test_fpd_matches_jetnet_for_identical_distributions(jetnet, monkeypatch):
    """In this case the result depends on where the fit stops."""
    monkeypatch.setattr(distances, "FPD_BATCH_COUNT", 2)
    reference, generated = np.random.default_rng(0).random((2, 20_000, 5))
    expected = jetnet.fpd(reference, generated, num_batches=2, seed=1)
    assert distances.compute_fpd(reference, generated, 1) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_fpnd_matches_jetnet(jetnet, pair, jetnet_inputs):
    expected = jetnet.fpnd(jetnet_inputs[1].astype(np.float32), "q", device="cpu", use_tqdm=False)
    assert pair.compute_fpnd_jetnet("q").value == pytest.approx(expected, rel=1e-4)

    reference = pair.reference.activations
    generated = pair.generated.activations
    expected = jetnet._calculate_frechet_distance(
        reference.mean(axis=0), np.cov(reference, rowvar=False), generated.mean(axis=0), np.cov(generated, rowvar=False)
    )
    assert pair.compute_fpnd().value == pytest.approx(expected, rel=1e-3)


def test_fpnd_is_near_floor_only_for_identical_distributions(pair):
    independent = make_observables(make_toy_jets(300, seed=3, slots=30))
    floor = SamplePair(pair.reference, independent, 0, under_null=True).compute_fpnd().value
    assert 0.3 * floor < SamplePair(pair.reference, independent, 0).compute_fpnd().value < 3 * floor
    assert pair.compute_fpnd().value > 10 * floor


@pytest.mark.slow
def test_cov_and_mmd_match_jetnet(jetnet, pair, jetnet_inputs, monkeypatch):
    monkeypatch.setattr("flowmorph.jets.score.metrics.evaluation.MATCHING_BATCH_SIZE", 25)
    expected = jetnet.cov_mmd(*jetnet_inputs, num_eval_samples=25, use_tqdm=False)
    assert [measurement.value for measurement in pair.compute_cov_and_mmd()] == pytest.approx(expected, rel=1e-6)


@given(st.integers(0, 10**6))
def test_emd_lower_bound_is_valid_and_tight(seed):
    first_jets, second_jets = make_toy_jets(8, seed)[..., :MASK].reshape(2, 4, 8, 3)
    second_jets[..., PT] *= np.random.default_rng(seed).uniform(0.8, 1.2, (4, 1))
    exact = np.array([[coverage_mmd.compute_emd(first, second) for second in second_jets] for first in first_jets])
    bounds = coverage_mmd.compute_emd_lower_bounds(first_jets, second_jets)
    assert (bounds <= exact + 1e-7).all()
    assert bounds.mean() > 0.5 * exact.mean()


SAMPLES_WITH_TIES = st.lists(st.integers(-5, 5) | st.floats(-9, 9), min_size=1)


@given(SAMPLES_WITH_TIES, SAMPLES_WITH_TIES)
def test_wasserstein_matches_scipy(first, second):
    actual = distances.compute_wasserstein(np.array(first, float), np.array(second, float))
    assert actual == pytest.approx(wasserstein_distance(first, second), abs=1e-9)


def test_polynomials_of_two_particles():
    jet = np.array([[[0.3, 0, 0.6], [0, 0.4, 0.2], [0, 0, 0]]])
    pt_sum = 0.6 + 0.2
    one_edge = 2 * 0.6 * 0.2 * 0.5
    two_edges = 2 * 0.6 * 0.2 * 0.5**2
    actual = compute_energy_flow_polynomials(jet)[0]
    np.testing.assert_allclose(actual[[0, 1, 2, 21]], [pt_sum, one_edge, two_edges, one_edge**2])


def test_subjettiness_of_two_prongs():
    jet = np.array([[[0.1, 0.01, 0.3], [0.1, -0.01, 0.3], [-0.15, 0, 0.2], [-0.15, 0, 0.2], [0, 0, 0]]], np.float32)
    tau1 = 0.6 * np.hypot(0.1, 0.01) + 0.4 * 0.15
    tau2 = 0.006
    np.testing.assert_allclose(compute_subjettiness(jet)[0, :5], [tau1, tau2, 0, 0, tau2 / tau1], atol=1e-7)


def test_floor_equals_score_of_independent_samples():
    reference = make_observables(make_toy_jets(4000))
    independent_samples = [make_observables(make_toy_jets(1000, seed)) for seed in range(1, 31)]
    floor = SamplePair(reference, independent_samples[0], 0, under_null=True).compute_w1m_all()
    expected = np.mean([distances.compute_wasserstein(reference.mass, sample.mass) for sample in independent_samples])
    assert floor.value == pytest.approx(expected, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["w1m", "w1p", "kpd"])
@pytest.mark.parametrize("eta_scale", [1, 1.1])
def test_error_covers_scatter_of_small_samples(metric, eta_scale, monkeypatch):
    monkeypatch.setattr(distances, "KPD_BATCH_SIZE", 400)
    measurements = []
    for seed in range(0, 30, 2):
        reference = make_observables(make_toy_jets(200, seed))
        generated = make_observables(make_toy_jets(200, seed + 1) * [eta_scale, 1, 1, 1])
        pair = SamplePair(reference, generated, seed, w1_batch=2000)
        measurements.append(getattr(pair, f"compute_{metric}")())
    values, errors = np.transpose(measurements)
    assert 0.8 * values.std() < np.median(errors) < 3.5 * values.std()


@pytest.mark.slow
def test_particle_classifier_detects_grid_that_w1m_misses():
    reference = make_toy_jets(1500, 1)
    gridded = make_toy_jets(1500, 2)
    gridded[..., :PT] = np.round(gridded[..., :PT] / 0.01) * 0.01
    scores = score_jets(gridded, reference, metrics=["w1m", "particle_auc"])
    assert scores["w1m"].value < 2 * scores.floors["w1m"].value
    assert scores["particle_auc"].value > 0.7
    assert scores.floors["particle_auc"].value == pytest.approx(0.5, abs=0.08)


@pytest.mark.slow
def test_by_pt_detects_jets_that_ignore_their_pt(tmp_path):
    reference = make_wide_jets(3000, 1)
    independent = make_wide_jets(3000, 2)
    shuffled = replace(independent, pt=independent.pt[::-1])
    inclusive, low, _, high = score_jets(shuffled, reference, tmp_path, metrics=[]).by_pt
    assert inclusive.multiplicity.generated.value == pytest.approx(inclusive.multiplicity.reference.value, rel=0.03)
    assert low.multiplicity.generated.value > 1.15 * low.multiplicity.reference.value
    assert high.mass_distance.value > 5 * high.mass_distance_floor
    assert "share of pdgId -211" in (tmp_path / "index.html").read_text()


def test_by_pt_agrees_within_errors_for_identical_distributions():
    scores = score_jets(make_wide_jets(3000, 2), make_wide_jets(3000, 1), metrics=[], pt_edges=[0, 700, 5000])
    assert [pt_range.pt for pt_range in scores.by_pt] == [None, (0, 700), (700, 5000)]
    for pt_range in scores.by_pt:
        assert pt_range.mass_distance.value < pt_range.mass_distance_floor + 3 * pt_range.mass_distance.error
        assert set(pt_range.shares) == {-211, 22, 211}
        for generated, reference in pt_range.shares.values():
            assert abs(generated.value - reference.value) < 3.5 * np.hypot(generated.error, reference.error)


@pytest.mark.slow
def test_scores_are_reproducible_and_detect_wider_jets(pair):
    def compute_scores(jets, seed):
        return score_jets(jets, pair.reference.jets, metrics=["w1m", "w1p", "auc"], seed=seed)

    wider_jets = pair.generated.jets.particles * [1.2, 1.2, 1]
    scores = compute_scores(wider_jets, 1)
    assert scores.values == compute_scores(wider_jets, 1).values
    assert scores.values != compute_scores(wider_jets, 2).values
    for name, floor in scores.floors.items():
        assert scores[name].value > floor.value + 3 * floor.error
    assert scores["auc"].value > 0.9
    assert compute_scores(make_toy_jets(300, seed=3, slots=30), 1)["auc"].value < 0.65
    with pytest.raises(FlowmorphError, match="at least 200 generated jets"):
        compute_scores(make_toy_jets(20), 1)
