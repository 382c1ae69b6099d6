"""Jets that are conditioned on their pT, eta and class, and have particle types."""

import tracemalloc
from dataclasses import replace

import awkward as ak
import h5py
import numpy as np
import pytest
import torch
from support.helpers import (
    compute_jet_masses,
    compute_ks_distance,
    get_wide_model,
    make_toy_jets,
    make_wide_jets,
    read_tree,
)

from flowmorph import FlowmorphError, JetGenerator, JetModel, Jets, read_jets, train_jets
from flowmorph.cli import main
from flowmorph.jets.data.kinematics import ETA, PT
from flowmorph.jets.data.values import JetValues
from flowmorph.jets.flows.conditions import density, reference
from flowmorph.jets.flows.engine import get_engine
from flowmorph.jets.flows.reference import TorchJetEngine, load_flow
from flowmorph.jets.model.header import JET_ETA
from flowmorph.jets.train import pipeline
from flowmorph.jets.train.batches import Batches
from flowmorph.jets.train.store import JetStore

pytestmark = pytest.mark.slow  # nearly every test trains a model

SMALL_SIZES = {"hidden": 16, "blocks": 1, "bins": 4}


@pytest.fixture
def generator():
    return JetGenerator(get_wide_model(), device="cpu")


def sum_constituents(constituents):
    return ak.sum(ak.values_astype(constituents, np.float64), axis=-1)


def select_pt_range(jets, low, high):
    return jets[(jets.pt > low) & (jets.pt < high)]


@pytest.mark.parametrize(("label", "peak_mass"), [("w", 80.4), ("top", 172.5)])
def test_multiplicity_and_mass_peak_match_in_each_pt_range(generator, label, peak_mass):
    simulated = select_pt_range(make_wide_jets(6000, 5, peak_mass), 310, 2900)
    simulated = simulated[np.abs(simulated.eta) < 2]
    conditioned = generator.sample(label=label, pt=simulated.pt, eta=simulated.eta)
    unconditioned = generator.sample(6000, label=label)
    for generated in (conditioned, unconditioned):
        for low, high in ((310, 600), (600, 1400), (1400, 2900)):
            actual = select_pt_range(generated, low, high)
            expected = select_pt_range(simulated, low, high)
            assert actual.counts.mean() == pytest.approx(expected.counts.mean(), rel=0.04)
            assert compute_ks_distance(compute_jet_masses(actual.particles) * actual.pt, expected.mass) < 0.07


def test_omitted_pt_is_sampled_conditional_on_mass_or_multiplicity(generator):
    def get_median_pt(**conditions):
        return np.median(generator.sample(500, label="w", **conditions).pt)

    assert get_median_pt(relative_constituent_mass=0.08) == pytest.approx(1005, rel=0.05)
    assert get_median_pt(multiplicity=5) < 550
    assert get_median_pt(multiplicity=14) > 1600


def test_particle_types_depend_on_absolute_eta(generator):
    jets = generator.sample(4000, label="w")
    absolute_eta = np.abs(jets.particles[..., ETA] + jets.eta[:, None])
    is_particle = jets.particles[..., PT] > 0
    assert np.array_equal(jets.pdg_id != 0, is_particle)
    assert np.mean(jets.charge[is_particle & (absolute_eta < 0.8)] != 0) == pytest.approx(0.7, abs=0.04)
    assert np.mean(jets.charge[is_particle & (absolute_eta > 1.4)] != 0) < 0.02


def test_kernel_and_likelihood_match_reference_with_types():
    model = get_wide_model()
    sample_count = 4000
    conditions = np.repeat(model.arrays["check_conditions"], 2, axis=1)
    noise = np.random.default_rng(0).uniform(1e-4, 1 - 1e-4, (model.header.noise_count, sample_count)).astype("f4")
    expected = TorchJetEngine(model)(torch.tensor(conditions), torch.tensor(noise[:, :128])).numpy()
    actual = get_engine(model)(conditions, noise[:, :128])
    assert (np.abs(actual - expected).max(axis=0) < 2e-5).mean() >= 0.97

    # Fix all noise except that of the third particle's type, whose frequencies must then match the likelihood.
    central_conditions = conditions[:, [np.abs(conditions[JET_ETA]).argmin()]]
    noise[np.arange(len(noise)) != 4 * model.header.particles + 2] = 0.4
    outputs = get_engine(model)(np.repeat(central_conditions, sample_count, axis=1), noise)
    jets = outputs.T.reshape(sample_count, -1, 4)[:, :3]
    _, first_indices, type_counts = np.unique(jets[:, 2, 3], return_index=True, return_counts=True)
    log_probs = load_flow(model).log_prob(
        torch.tensor(jets[first_indices]), torch.tensor(central_conditions).expand(-1, 3)
    )
    np.testing.assert_allclose(log_probs.softmax(dim=0), type_counts / sample_count, atol=0.025)


def test_condition_density_is_normalised_and_matches_sampler():
    model = get_wide_model()
    masses = np.linspace(0.075, 0.086, 400)
    mass_grid, count_grid = np.meshgrid(masses, np.arange(1, 17))
    grid = JetValues(*np.float32(np.broadcast_arrays(mass_grid.ravel(), count_grid.ravel(), 1, 1000, 0.5, 0, 0)))
    probabilities = np.exp(reference.compute_log_density(model, grid)).reshape(16, -1) * (masses[1] - masses[0])
    assert probabilities.sum() == pytest.approx(1, abs=0.02)

    sample_count = 20_000
    conditions = {"pt": np.full(sample_count, 1000, "f4"), "eta": np.full(sample_count, 0.5, "f4")}
    noise = np.random.default_rng(0).uniform(1e-6, 1 - 1e-6, (6, sample_count)).astype("f4")
    sampled = density.get_sampler(model).draw(conditions, np.zeros(sample_count), noise)
    count_frequencies = np.bincount(sampled["count"].astype(int), minlength=17)[1:] / sample_count
    np.testing.assert_allclose(count_frequencies, probabilities.sum(axis=1), atol=0.01)
    mass_cdf = (sampled["mass"][:, None] < masses).mean(axis=0)
    np.testing.assert_allclose(mass_cdf, probabilities.sum(axis=0).cumsum(), atol=0.025)


def test_joint_likelihood_separates_classes_by_mass(generator):
    jets = generator.sample(300, label="w")
    w_log_likelihood = generator.log_likelihood(jets, label="w", joint=True)
    top_log_likelihood = generator.log_likelihood(jets, label="top", joint=True)
    assert np.isfinite(w_log_likelihood).all()
    assert (w_log_likelihood > top_log_likelihood).mean() > 0.98
    with pytest.raises(FlowmorphError, match="need a pdgId"):
        generator.log_likelihood(replace(jets, pdg_id=None), label="w")
    with pytest.raises(FlowmorphError, match="need a pT"):
        generator.log_likelihood(replace(jets, pt=None), label="w")


def test_constituents_match_requested_four_momentum_and_class(generator):
    pt = ak.Array([[500.0, 900.0], [], [2000.0, 1000.0, 1000.0]])
    eta = ak.Array([[1.5, -1.0], [], [0.0, 4.7, 0.0]])
    label = ak.Array([["w", "top"], [], ["top", "w", "w"]])
    mass = ak.Array([[80.0, 173.0], [], [172.0, 80.0, 900.0]])
    constituents = generator.constituents(pt, eta, 3.1, label=label, mass=mass)
    assert ak.to_list(ak.is_none(constituents, axis=1)) == [[False, False], [], [False, True, True]]
    constituents = ak.flatten(ak.drop_none(constituents))
    total = sum_constituents(constituents)
    for name, expected in {"pt": pt, "eta": eta, "mass": mass, "phi": ak.full_like(pt, 3.1)}.items():
        np.testing.assert_allclose(getattr(total, name), ak.flatten(expected)[:3], rtol=1e-4, atol=1e-5)
    assert ak.all(constituents.charge == ak.where(abs(constituents.pdgId) == 211, np.sign(constituents.pdgId), 0))

    with_sampled_mass = ak.flatten(ak.drop_none(generator.constituents(pt, 0.0, 0.0, label=label)))
    np.testing.assert_allclose(sum_constituents(with_sampled_mass).mass, [80, 172, 172, 80, 80], atol=5)


def test_for_events_takes_mass_and_class_from_fields(generator):
    jets = {"pt": 1000.0, "eta": 0.0, "phi": 1.0, "mass": [[81.0, 171.0], [80.0]], "flavour": [[4, 5], [0]]}
    events = ak.Array({"event": [1, 2], "FatJet": ak.zip(jets)})
    for mass, tolerance in (("mass", 0.01), (None, 5)):
        constituents = generator.for_events(events, label="flavour", label_map={4: "w", 5: "top"}, mass=mass)
        assert ak.to_list(ak.is_none(constituents, axis=1)) == [[False, False], [True]]
        np.testing.assert_allclose(sum_constituents(ak.drop_none(constituents)[0]).mass, [81, 171], atol=tolerance)
    with pytest.raises(FlowmorphError, match="has a label that is none of 0 for w, 1 for top"):
        generator.for_events(events, label="flavour")
    with pytest.raises(FlowmorphError, match="Did you mean 'top'"):
        generator.for_events(events, label="tops")


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"label": None}, "the labels are w, top"),
        ({"label": ["w", "z"]}, "no class 'z'"),
        ({"pt": [500, 100]}, r"jet 1 asks for a pT outside.*\(got 100\)"),
        ({"eta": 4.7}, "an eta outside"),
        ({"mass": 900, "pt": 1000}, "a mass outside"),
        ({"mass": np.nan}, "not finite"),
        ({"mass": 80, "relative_constituent_mass": 0.1}, "not both"),
        ({"masses": 80}, "Did you mean 'mass'"),
    ],
)
def test_generate_rejects_unsupported_conditions(generator, conditions, message):
    with pytest.raises(FlowmorphError, match=message):
        generator.generate(2, **({"label": "w"} | conditions))


def test_long_jets_are_independent_of_batch_size():
    ak8 = JetGenerator.from_file("ak8")
    conditions = {"label": np.arange(120) % 4, "pt": np.linspace(200, 2000, 120)}
    assert np.array_equal(ak8.generate(**conditions), np.concatenate(list(ak8.stream(batch=7, **conditions))))


def test_commands_preserve_classes_and_types(generator, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    generator.model.save("first")
    expected = generator.sample(300, label="top", mass=172, seed=2)
    for name in ("top.hdf5", "top.root"):
        assert main(f"jets generate first -n 300 --label top --mass 172 --seed 2 -o {name}".split()) == 0
        actual = read_jets(name)
        assert np.array_equal(actual.leading(16).pdg_id, expected.pdg_id)
        assert (actual.mass == 172).all()
    with h5py.File("top.hdf5") as file:
        assert np.array_equal(file["charge"], expected.charge)
    assert np.array_equal(ak.flatten(read_tree("top.root").Constituent_charge), expected.charge[expected.pdg_id != 0])

    generator.write("w.root", 300, label="w")
    train = ["jets", "train", "top=top.hdf5"]
    assert main([*train, "w=w.root", "--start-from", "first", "--steps", "1", "-o", "second"]) == 0
    assert JetGenerator.from_file("second").labels == ("top", "w")
    assert main([*train, "w.root", "-o", "third"]) == 1
    assert "LABEL=FILE once for each class" in capsys.readouterr().err


def test_warm_start_preserves_existing_classes(generator, monkeypatch):
    """Classes are matched by name, and adding one does not change the others."""
    monkeypatch.setattr(pipeline, "calibrate_model", lambda model, *_: model)
    classes = {"z": make_wide_jets(1500, 2, 91), "top": make_wide_jets(1500, 3, 172.5), "w": make_wide_jets(1500, 4)}
    extended = JetGenerator(train_jets(classes, start_from=generator.model, steps=1))
    jets = classes["top"][:300]
    expected = np.median(generator.log_likelihood(jets, label="top"))
    assert np.median(extended.log_likelihood(jets, label="top")) == pytest.approx(expected, abs=0.5)

    def get_label_weights(model, label):
        return model.arrays["trunk.weight"][:, model.header.inputs["trunk"].index(f"label {label}")]

    for label in ("w", "top"):
        np.testing.assert_allclose(
            get_label_weights(extended.model, label), get_label_weights(generator.model, label), atol=0.01
        )


@pytest.mark.parametrize(
    ("variant", "sizes"), [("sequential", SMALL_SIZES), ("cnf-mn", SMALL_SIZES | {"couplings": 2})]
)
def test_written_mass_is_that_of_whole_jet(variant, sizes, tmp_path):
    particles = make_toy_jets(2000)
    pt = np.linspace(900, 1100, 2000)
    jets = Jets.from_padded(particles, pt=pt, eta=np.zeros(2000), mass=compute_jet_masses(particles) * pt)
    model = train_jets(jets, variant=variant, particles=3, steps=60, sizes=sizes)
    JetGenerator(model).write(tmp_path / "jets.h5", 2000)

    def compute_median_mass_ratio(sample):
        return np.median(sample.mass / sample.pt / compute_jet_masses(sample.particles))

    expected = compute_median_mass_ratio(jets.leading(3))
    assert compute_median_mass_ratio(read_jets(tmp_path / "jets.h5")) == pytest.approx(expected, rel=0.06)
    assert expected > 1.2


def test_coupling_flow_rejects_pt_after_training_on_wide_range(caplog, tmp_path):
    train_jets(make_wide_jets(300), tmp_path / "model", variant="cnf-mn", steps=2, sizes=SMALL_SIZES | {"couplings": 2})
    generator = JetGenerator(JetModel.from_file(tmp_path / "model"))
    assert "does not see the jets' pT" in caplog.text
    assert generator.sample(5).pt is None
    with pytest.raises(FlowmorphError, match="does not see a jet's pT"):
        generator.constituents([1000.0], 0, 0)


def test_constraint_respects_pt_threshold_and_jet_edge():
    jets = JetGenerator.from_file("ak8").sample(1000, label="quark")
    absolute_pt = jets.particles[..., PT] * jets.pt[:, None]
    assert 0.99 < absolute_pt[jets.pdg_id != 0].min() < 1.01
    assert (JetGenerator.from_file("quark").sample(20_000).radii > 0.4).mean() < 2.3e-4


def test_batches_sample_training_jets_uniformly_and_exclude_held_out_jets():
    """A jet is identified by its eta."""
    jets = make_wide_jets(400)
    store = JetStore([])
    store.extend([jets[:150], jets[150:]], 0)
    batches = Batches(store, get_wide_model().header, 0)
    training_etas = np.concatenate([batches.training(step).conditions[JET_ETA] for step in range(300)])
    store.close()
    held_out_etas = np.concatenate([batch.conditions[JET_ETA] for batch in batches.validation])
    unique_etas, draw_counts = np.unique(training_etas, return_counts=True)
    assert len(held_out_etas) == 40
    assert sorted([*unique_etas, *held_out_etas]) == sorted(jets.eta)
    assert draw_counts.std() < 1.2 * np.sqrt(draw_counts.mean())


def test_training_memory_is_independent_of_jet_count(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_SAMPLE_SLOTS", 30_000)
    monkeypatch.setattr(pipeline, "MAX_SAMPLE_JETS", 1000)
    monkeypatch.setattr("flowmorph.jets.train.batches.MAX_VALIDATION_JETS", 100)
    monkeypatch.setattr("flowmorph.jets.data.reader._JETS_PER_CHUNK", 1000)
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        file["particle_features"] = np.tile(make_toy_jets(1000, slots=30), (120, 1, 1))
    train_jets(make_toy_jets(200), steps=1, sizes=SMALL_SIZES)  # so that the measurements exclude lazy imports
    peak_bytes = []
    for jet_count in (2000, 120_000):
        tracemalloc.start()
        train_jets(tmp_path / "jets.h5", rows=slice(jet_count), steps=1, sizes=SMALL_SIZES)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 2e6  # the particles alone take 43 MB
