"""Training jet flows, their condition sampler, and their model file."""

import itertools
import logging
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support.helpers import compute_jet_masses, compute_ks_distance, get_jet_model, make_toy_jets, make_wide_jets
from support.paths import FROZEN

import flowmorph
from flowmorph import FlowmorphError, JetGenerator, JetModel, train_jets
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.model import quantile_tables
from flowmorph.jets.score.metrics.subjettiness import compute_subjettiness
from flowmorph.jets.train import flow_fit
from flowmorph.jets.train.calibration import calibrate_model
from flowmorph.jets.train.pipeline import add_check_jets
from flowmorph.jets.train.store import JetStore
from flowmorph.modelfile import file
from flowmorph.nn.train_step import TrainStep

SMALL_SIZES = {"hidden": 16, "blocks": 1, "bins": 4}


def create_fake_clock(step, interrupt_call=None):
    """Return a clock that advances by `step` seconds on each call, and raises on call number `interrupt_call`."""
    ticks = itertools.count()

    def clock():
        tick = next(ticks)
        if tick == interrupt_call:
            raise KeyboardInterrupt
        return tick * step

    return clock


@pytest.mark.slow
def test_sequential_flow_learns_two_prongs():
    def compute_leading_distance(jets):
        return np.hypot(*(jets[:, 0, :2] - jets[:, 1, :2]).T)

    generated = JetGenerator(get_jet_model("sequential")).generate(5000)
    reference = make_toy_jets(5000, seed=1)
    for quantity in (
        compute_leading_distance,
        compute_jet_masses,
        lambda jets: jets[:, 0, 2],
        lambda jets: jets[..., 3].sum(axis=1),
    ):
        assert compute_ks_distance(quantity(generated), quantity(reference)) < 0.06


@pytest.mark.slow
def test_mass_constraint_reduces_mass_error(monkeypatch):
    monkeypatch.setattr("flowmorph.jets.flows.coupling.flow.CONSTRAINT_WEIGHT", 2000)  # so that it shows in a few steps
    requested = compute_jet_masses(make_toy_jets(3000, seed=1))
    errors = {}
    for variant in ("cnf-m", "ccnf-m"):
        generator = JetGenerator(get_jet_model(variant, steps=250))
        generated = generator.generate(relative_constituent_mass=requested.clip(0.02, 0.14))
        errors[variant] = np.std(compute_jet_masses(generated) - requested)
    assert errors["ccnf-m"] < 0.9 * errors["cnf-m"]


@pytest.mark.parametrize("variant", ["sequential", "ccnf-mn"])
def test_interrupted_training_resumes_to_identical_weights(variant, tmp_path, caplog):
    jets = make_toy_jets(400)
    path = tmp_path / "m.safetensors"
    sizes = SMALL_SIZES if variant == "sequential" else SMALL_SIZES | {"couplings": 2}
    settings = {"variant": variant, "steps": 14, "sizes": sizes, "device": "cpu"}  # a GPU is not bit-reproducible
    with pytest.raises(KeyboardInterrupt):
        train_jets(jets, path, clock=create_fake_clock(1, interrupt_call=8), **settings)
    assert [entry.name for entry in tmp_path.iterdir()] == ["m.safetensors.checkpoint"]
    with pytest.raises(FlowmorphError, match="other jets or settings"):
        train_jets(jets[1:], path, **settings)
    with caplog.at_level(logging.INFO):
        resumed = train_jets(jets, path, **settings)
    assert "resuming after 8 steps" in caplog.text
    assert [entry.name for entry in tmp_path.iterdir()] == ["m.safetensors"]
    uninterrupted = train_jets(jets, **settings)
    assert all(np.array_equal(array, resumed.arrays[name]) for name, array in uninterrupted.arrays.items())


def test_crashed_training_resumes_with_remaining_time(tmp_path, monkeypatch):
    take_step = TrainStep.__call__

    def crash_at_step_8(train_step, step_index, learning_rate):
        if step_index == 8:
            raise ZeroDivisionError
        take_step(train_step, step_index, learning_rate)

    monkeypatch.setattr(TrainStep, "__call__", crash_at_step_8)
    with pytest.raises(ZeroDivisionError):
        train_jets(make_toy_jets(400), tmp_path / "m", minutes=2, sizes=SMALL_SIZES, clock=create_fake_clock(10))
    monkeypatch.undo()
    model = train_jets(make_toy_jets(400), tmp_path / "m", minutes=2, sizes=SMALL_SIZES, clock=create_fake_clock(20))
    assert (model.header.provenance["steps"], model.header.provenance["minutes"]) == (6 + 3, 2)


@pytest.mark.slow
def test_training_restores_best_weights_after_overfitting(monkeypatch):
    weights_by_loss = {}
    compute_loss = flow_fit._compute_validation_loss

    def record_weights(flow, *arguments):
        loss = compute_loss(flow, *arguments)
        weights_by_loss[loss] = {
            name: weight.numpy(force=True).copy() for name, weight in flow.layers.named_parameters()
        }
        return loss

    monkeypatch.setattr(flow_fit, "_compute_validation_loss", record_weights)
    model = train_jets(make_toy_jets(200), variant="cnf-m", steps=220, sizes={"couplings": 2})
    best_loss, last_loss = min(weights_by_loss), list(weights_by_loss)[-1]
    assert model.header.provenance["validation_loss"] == best_loss < last_loss - 0.1
    for name, weight in weights_by_loss[best_loss].items():
        assert np.array_equal(model.arrays[name], weight)


@pytest.mark.slow
def test_calibration_reduces_bias_of_observables():
    model = get_jet_model("sequential", 12)
    pair_bias = model.arrays["pair3.bias"].copy()
    pair_bias[2:4] -= 0.15  # the log widths
    pt_bias = model.arrays["pt3.bias"].copy()
    pt_bias[0] += 0.1  # the shift
    arrays = {name: array for name, array in model.arrays.items() if not name.startswith("check")}
    shifted = JetModel.build(model.header, arrays | {"pair3.bias": pair_bias, "pt3.bias": pt_bias})
    jets = JetGenerator(shifted).sample(15_000)
    with closing(JetStore([])) as store:
        store.extend([jets], 0)
        adjusted = add_check_jets(calibrate_model(model, store, np.arange(len(jets))))
    before, after = (JetGenerator(source).sample(15_000) for source in (model, adjusted))
    for quantity in (
        lambda particles: compute_subjettiness(particles)[:, 2:4].mean(),
        lambda particles: particles[:, 0, 2].mean(),
    ):
        expected = quantity(jets.particles)
        assert abs(quantity(after.particles) - expected) < 0.5 * abs(quantity(before.particles) - expected)


@pytest.mark.slow
def test_reflection_applies_only_to_symmetric_jets():
    aligned = make_toy_jets(3000)
    aligned[..., 0] *= np.sign(aligned[:, :1, 0])
    model = train_jets(aligned, steps=300, sizes=SMALL_SIZES)
    assert get_jet_model("sequential").header.provenance["reflected"]
    assert (JetGenerator(model).generate(500)[:, 0, 0] > 0).mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("slots", [30, 150])
def test_undertrained_model_warns_and_generates_exact_masses(slots, caplog):
    model = train_jets(make_toy_jets(200, slots=slots), steps=1, sizes=SMALL_SIZES)
    assert "too short" in caplog.text
    jets = JetGenerator(model).generate(200, relative_constituent_mass=0.1, multiplicity=slots)
    assert (jets[..., 2] > 0).all()
    np.testing.assert_allclose(compute_jet_masses(jets), 0.1, rtol=1e-4)


@pytest.mark.parametrize("variant", ["sequential", "vnf"])
def test_batch_scale_multiplies_batch_size(variant):
    batch_sizes = {}
    for scale in (1, 3):
        model = train_jets(make_toy_jets(300), variant=variant, steps=2, sizes=SMALL_SIZES, batch_scale=scale)
        batch_sizes[scale] = model.header.provenance["batch"]
    assert batch_sizes[3] == 3 * batch_sizes[1]
    with pytest.raises(FlowmorphError, match="batch_scale must be between 1 and 64, not 65"):
        train_jets(make_toy_jets(300), variant=variant, batch_scale=65)


@pytest.mark.slow
def test_training_accepts_single_particle_jets():
    generated = JetGenerator(train_jets(make_toy_jets(500), particles=1, steps=200, sizes=SMALL_SIZES)).generate(100)
    assert generated.shape == (100, 1, 4)
    assert generated[..., 2].min() > 0


def test_table_sampler_preserves_mass_conditional_on_multiplicity():
    rng = np.random.default_rng(0)
    count = np.r_[rng.choice([4, 8], 20_000, p=[0.3, 0.7]), 5, 1]
    mass = np.where(count > 1, rng.normal(0.02 * count, 0.004), 0)
    pt = 100 / (mass + 0.01)
    values = JetValues(*np.float32([mass, count, 1 - mass, pt, 0 * pt, mass * pt, 0 * pt]))
    sampler = quantile_tables.TableSampler(quantile_tables.build_condition_tables(values, 8))
    noise = rng.uniform(1e-6, 1 - 1e-6, (3, 20_000))

    def sample_conditions(by_count=True, **constants):
        requested = dict.fromkeys(["mass", "count", "pt"])
        requested |= {name: np.full(20_000, value) for name, value in constants.items()}
        return sampler.conditions(noise, by_count=by_count, **requested)

    for sampled in (sample_conditions(), sample_conditions(by_count=False)):
        assert compute_ks_distance(sampled[0], mass) < 0.015
        assert np.mean(sampled[1] == 4) == pytest.approx(0.3, abs=0.015)
        assert compute_ks_distance(sampled[0][sampled[1] == 8], mass[count == 8]) < 0.03
        assert np.corrcoef(sampled[0], sampled[2])[0, 1] < -0.95
    assert np.mean(sample_conditions(mass=0.16)[1] == 8) > 0.99
    assert np.median(sample_conditions(pt=100 / 0.09)[0]) == pytest.approx(0.08, abs=0.003)
    assert not sample_conditions(count=1)[0].any()
    # One jet has 5 particles and none has 3: both are pooled with the nearest multiplicities.
    for rare_count in (3, 5):
        assert 0.07 < np.median(sample_conditions(count=rare_count)[0]) < 0.09
        assert sample_conditions(count=rare_count)[0].std() > 0.002


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"variant": "ccnf"}, "Did you mean"),
        ({"minutes": 0}, "minutes must be positive and finite, not 0"),
        ({"minutes": float("nan")}, "must be positive"),
        ({"steps": 0}, "steps must be positive, not 0"),
        ({"particles": 151}, "1 to 150"),
        ({"sizes": {"hiden": 8}}, "Did you mean 'hidden'"),
        ({"sizes": {"bins": 1}}, "bins"),
        ({"sizes": {"couplings": 4}}, "has no couplings"),
        ({"variant": "vnf", "sizes": {"hidden": 512, "couplings": 32}}, "the limit is 15,000,000"),
        ({"jets": {"a": make_toy_jets(300), "b": make_toy_jets(50)}}, "class b: training needs at least 200 jets"),
        (
            {"jets": {"a": make_toy_jets(300), "b": make_wide_jets(300)}},
            "come with their eta and mass and pdgId and pt",
        ),
        ({"jets": {"a": make_toy_jets(300)}, "variant": "vnf"}, "has no classes"),
        ({"start_from": "top", "sizes": {"hidden": 8}}, "to start from has hidden = 128"),
        ({"jets": make_toy_jets(50)}, "at least 200 jets"),
        ({"jets": make_toy_jets(300) * (np.arange(300) != 7)[:, None, None]}, "jet 7 has no particles"),
    ],
)
def test_train_jets_rejects_invalid_settings(settings, message):
    with pytest.raises(FlowmorphError, match=message):
        train_jets(**{"jets": make_toy_jets(300), "steps": 1} | settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "header", "arrays", "message"),
    [
        ("sequential", {"hidden": 64}, {}, "the header implies"),
        ("sequential", {"particles": 10**9}, {}, "particles"),
        ("sequential", {"couplings": 2}, {}, "cannot have 2 couplings"),
        ("sequential", {}, {"warp": np.zeros((2, 8), "f4")}, "not strictly increasing"),
        ("sequential", {}, {"counts": np.zeros((1, 8), "f4")}, "frequencies"),
        ("vnf", {"types": (22,)}, {}, "the header implies"),
        ("vnf", {}, {"eta": np.full((1, 129), np.nan, "f4")}, "not finite"),
        ("vnf", {}, {"masks": np.ones((3, 24), bool)}, "half of the features"),
    ],
)
def test_inconsistent_model_file_is_rejected(variant, header, arrays, message, tmp_path):
    model = get_jet_model(variant)
    JetModel.build(replace(model.header, **header), {**model.arrays, **arrays}).save(tmp_path / "m")
    with pytest.raises(FlowmorphError, match=message):
        JetModel.from_file(tmp_path / "m")


def test_format_1_leeway_migrates_to_tolerance_factor(tmp_path, monkeypatch):
    header, arrays, *_ = file.read_model_file(FROZEN / "jets_format1_sequential.safetensors", "jets")
    with monkeypatch.context() as patch:
        patch.setattr(file, "FORMAT_VERSION", 1)
        file.write_model_file(tmp_path / "m", "jets", header | {"leeway": 3.0}, arrays)
    assert JetModel.from_file(tmp_path / "m").header.tolerance_factor == 3


def test_model_file_of_other_task_is_rejected(model_file):
    with pytest.raises(FlowmorphError, match="for 'correction', not for 'jets'"):
        JetGenerator.from_file(model_file)
    with pytest.raises(FlowmorphError, match="for 'jets', not for 'correction'"):
        flowmorph.FlowCorrector.from_file(FROZEN / "jets_format1_sequential.safetensors")


@pytest.mark.parametrize("variant", ["sequential", "ccnf-mn"])
def test_frozen_format_1_model_reproduces_jets(variant):
    actual = JetGenerator.from_file(FROZEN / f"jets_format1_{variant}.safetensors").generate(100, seed=1)
    with np.load(FROZEN / "jets_format1.npz") as expected:
        assert (np.abs(actual - expected[variant]).max(axis=(1, 2)) < 1e-4).mean() >= 0.97


def test_frozen_format_2_model_reproduces_jets():
    generator = JetGenerator.from_file(FROZEN / "jets_format2_types.safetensors")
    jets = generator.sample(100, label=np.arange(100) % 2, seed=1)
    with np.load(FROZEN / "jets_format2.npz") as expected:
        for name, values in expected.items():
            is_close = np.isclose(getattr(jets, name), values, rtol=1e-4, atol=1e-4)
            assert is_close.reshape(100, -1).all(axis=1).mean() >= 0.97
