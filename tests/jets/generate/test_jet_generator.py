"""`JetGenerator`, its coffea processor, and the bundled models."""

import pickle
import subprocess
import sys
from dataclasses import replace

import awkward as ak
import numpy as np
import pytest
from coffea.nanoevents import NanoAODSchema
from coffea.processor import DaskExecutor, IterativeExecutor, Runner
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    arrays_equal,
    compute_jet_masses,
    compute_ks_distance,
    get_jet_model,
    open_nanoevents,
    write_tree,
)

import flowmorph
from flowmorph import ConfigError, FlowmorphError, JetGenerator, JetModel
from flowmorph.jets.data.kinematics import ETA, MASK, PHI, PT
from flowmorph.jets.model.header import VARIANTS
from flowmorph.jets.model.model import BUNDLED, locate_model_file
from flowmorph.processors import GeneratedJets
from flowmorph.runtime.cluster import connect


@pytest.fixture
def generator():
    return JetGenerator(get_jet_model("sequential"), device="cpu")


@pytest.fixture(scope="module")
def events_path(tmp_path_factory):
    """A file of 600 events, of which the first 100 have no jets."""
    rng = np.random.default_rng(0)
    counts = np.r_[np.zeros(100, int), rng.integers(0, 3, 500)]
    ranges = {"pt": (700, 1190), "eta": (-2, 2), "phi": (-3, 3), "mass": (50, 100)}
    jets = ak.zip({name: rng.uniform(low, high, counts.sum()).astype("f4") for name, (low, high) in ranges.items()})
    branches = {
        "run": np.arange(600),
        "luminosityBlock": np.arange(600),
        "event": np.arange(600) + 2**54,  # beyond the precision of float64
        "FatJet": ak.unflatten(jets, counts),
    }
    return write_tree(tmp_path_factory.mktemp("jets") / "events.root", branches)


def assert_valid_padded_jets(jets):
    assert jets.dtype == np.float32
    assert np.isfinite(jets).all()
    assert np.array_equal(jets[..., MASK], jets[..., PT] > 0)
    assert not jets[jets[..., MASK] == 0].any()
    assert (np.diff(jets[..., PT], axis=1) <= 0).all()


def run_processor(processor, path, chunk_size, executor=None):
    """Return the processor's counters, and its constituents or None."""
    executor = executor or IterativeExecutor(status=False)
    runner = Runner(executor, schema=NanoAODSchema, chunksize=chunk_size, metadata_cache={})
    output = runner({"tt": {"files": {str(path): "Events"}}}, processor_instance=processor)["tt"]
    chunks = [chunk for _, chunk in sorted(output.pop("constituents").items())]
    return output, ak.concatenate(chunks) if chunks else None


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_generate_returns_valid_reproducible_jets(variant):
    generator = JetGenerator(get_jet_model(variant))
    jets = generator.generate(2000, seed=3)
    assert_valid_padded_jets(jets)
    assert len(np.unique(jets, axis=0)) == 2000
    assert np.array_equal(jets, pickle.loads(pickle.dumps(generator)).generate(2000, seed=3))
    assert not (jets == generator.generate(2000, seed=4)).all(axis=(1, 2)).any()
    assert generator.generate(0).shape == (0, 8, 4)
    if generator.model.header.conditions < 2:
        assert jets[jets[..., MASK] > 0, PT].min() >= np.float32(generator.model.header.softest)
    else:
        assert not generator.generate(200, multiplicity=5)[:, 5:].any()


@pytest.mark.slow
@given(st.sampled_from(["sequential", "cnf-mn"]), st.integers(1, 90), st.integers(0, 2**40))
def test_jets_are_independent_of_batch_size(variant, batch_size, start):
    generator = JetGenerator(get_jet_model(variant))
    expected = generator.generate(100, seed=1, start=start)
    assert np.array_equal(expected, np.concatenate(list(generator.stream(100, batch=batch_size, seed=1, start=start))))
    assert np.array_equal(expected[batch_size:], generator.generate(100 - batch_size, seed=1, start=start + batch_size))


@pytest.mark.slow
def test_jets_are_independent_of_thread_count():
    model = get_jet_model("sequential")
    expected = JetGenerator(model, threads=1).generate(20_000)
    assert np.array_equal(JetGenerator(model, threads=3).generate(20_000), expected)


@pytest.mark.slow
def test_generate_matches_requested_mass_and_multiplicity(generator):
    rng = np.random.default_rng(0)
    mass = rng.uniform(0.03, 0.13, 3000)
    multiplicity = rng.integers(3, 9, 3000)
    original_mass = mass.copy()
    jets = generator.generate(relative_constituent_mass=mass, multiplicity=multiplicity)
    assert_valid_padded_jets(jets)
    np.testing.assert_allclose(compute_jet_masses(jets), mass, rtol=1e-4)
    assert np.array_equal(jets[..., MASK].sum(axis=1), multiplicity)
    assert np.array_equal(mass, original_mass)
    # The documented limit is 0.05 on the logarithm of the radius, plus float32 rounding.
    max_radius = np.hypot(jets[..., ETA], jets[..., PHI]).max()
    assert np.log(max_radius / generator.model.header.widest) <= 0.05 + 1e-6

    scalar_mass_jets = generator.generate(50, relative_constituent_mass=0.1)
    np.testing.assert_allclose(compute_jet_masses(scalar_mass_jets), 0.1, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"relative_constituent_mass": [0.1, 172.0]}, "jet 1 asks for a mass outside the trained range"),
        ({"relative_constituent_mass": [np.nan]}, "jet 0 asks for a mass outside"),
        ({"multiplicity": [3, 4, 31]}, "jet 2 asks for a multiplicity"),
        ({"multiplicity": [2.5]}, "whole number"),
        ({"multiplicity": 1, "relative_constituent_mass": 0.1, "n": 2}, "one particle has no mass"),
        ({"multiplicity": [3, 4], "n": 3}, r"multiplicity must be a scalar or have the shape \(3,\), not \(2,\)"),
        ({"multiplicity": [[3, 4]]}, r"multiplicity must be a scalar or have the shape \(1,\), not \(1, 2\)"),
        ({"multiplicity": "many", "n": 1}, "multiplicity must be numbers"),
        ({}, "give the number of jets"),
        ({"n": -1}, "whole number"),
        ({"n": 1.5}, "whole number"),
        ({"n": 1, "seed": None}, "the seed"),
    ],
)
def test_generate_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ConfigError, match=message):
        JetGenerator.from_file("top").generate(**arguments)


@pytest.mark.slow
def test_generate_raises_if_all_attempts_are_rejected():
    model = get_jet_model("sequential")
    widened_model = JetModel.build(replace(model.header, mass_range=(0.0, 5.0)), model.arrays)
    with pytest.raises(FlowmorphError, match=r"jet 1 cannot be made.* mass of 3 with 4 particles"):
        JetGenerator(widened_model).generate(relative_constituent_mass=[0.1, 3.0], multiplicity=4)


@pytest.mark.slow
def test_generate_rejects_condition_that_variant_lacks():
    with pytest.raises(FlowmorphError, match="vnf is not conditioned on the mass"):
        JetGenerator(get_jet_model("vnf")).generate(relative_constituent_mass=[0.1])
    with pytest.raises(FlowmorphError, match="cnf-m is not conditioned on the multiplicity"):
        JetGenerator(get_jet_model("cnf-m")).generate(multiplicity=[4])


@pytest.mark.slow
def test_constituents_sum_to_jet_in_any_nesting(generator):
    pt = ak.Array([[900.0, 50.0], [], None, [None, 1100.0]])
    constituents = generator.constituents(pt, [1.0, 0.0, 0.0, -2.0], 3.14, seed=1)
    assert ak.to_list(ak.is_none(constituents, axis=1)) == [[False, True], [], None, [True, False]]
    jets = ak.flatten(ak.drop_none(constituents))
    total = ak.sum(jets, axis=1)
    np.testing.assert_allclose(total.pt, [900, 1100], rtol=0.02)
    np.testing.assert_allclose(total.eta, [1, -2], atol=0.05)
    assert ak.all(np.cos(jets.phi - 3.14) > 0.9)
    assert ak.all(abs(jets.phi) <= np.float32(np.pi))

    leading_pts = generator.constituents(np.full(50, 900.0), 0, 0)[:, 0].pt
    assert len(set(leading_pts.tolist())) == 50
    assert ak.num(generator.constituents(np.full((3, 2), 900.0), [0, 1, 2], 0)).tolist() == [2, 2, 2]
    assert ak.to_list(generator.constituents(ak.Array([[], []]), 0, 0)) == [[], []]
    with pytest.raises(FlowmorphError, match="jet 1 has a pT, eta or phi that is not finite"):
        generator.constituents([900, 900], [0, np.nan], 0)


@pytest.mark.slow
@pytest.mark.dask
def test_processor_gives_same_jets_on_dask_and_in_files(generator, events_path, tmp_path):
    is_in_range = open_nanoevents(events_path).FatJet.pt >= generator.model.header.pt_range[0]
    processor = GeneratedJets(generator, seed=2)
    counters, constituents = run_processor(processor, events_path, 1000)
    assert counters == {"generated": ak.sum(is_in_range), "outside_pt_range": ak.sum(~is_in_range), "on_gpu": 0}
    assert arrays_equal(ak.is_none(constituents, axis=1), ~is_in_range)

    with connect(2, None) as client:
        executor = DaskExecutor(client=client, status=False)
        dask_counters, dask_constituents = run_processor(processor, events_path, 100, executor)
    assert dask_counters == counters
    assert ak.to_list(dask_constituents.pt) == ak.to_list(constituents.pt)

    assert run_processor(GeneratedJets(generator, seed=2, folder=tmp_path), events_path, 100) == (counters, None)
    written = flowmorph.read_jets(tmp_path / "tt" / "*.root")
    expected = ak.flatten(ak.drop_none(constituents))[:, 0].pt
    np.testing.assert_allclose(np.sort(written.particles[:, 0, PT] * written.pt), np.sort(expected), rtol=1e-5)


def test_processor_writes_masses_and_types(events_path, tmp_path):
    processor = GeneratedJets(JetGenerator.from_file("ak8"), label="w", mass="mass", folder=tmp_path)
    counters, _ = run_processor(processor, events_path, 300)
    written = flowmorph.read_jets(tmp_path / "tt" / "*.root")
    expected_masses = ak.flatten(open_nanoevents(events_path).FatJet.mass)
    assert counters["generated"] == len(expected_masses)
    assert sorted(written.mass) == sorted(expected_masses)
    np.testing.assert_allclose(written.conditions()[0] * written.pt, written.mass, rtol=1e-4)
    assert {22, 130, 211, -211} < set(written.pdg_id.ravel())


@pytest.mark.slow
def test_for_events_is_independent_of_slicing_in_nanoaod(ntuples):
    model = get_jet_model("sequential")
    header = replace(model.header, pt_range=(30.0, 1200.0), eta_range=(-2.5, 2.5))
    generator = JetGenerator(JetModel.build(header, model.arrays))
    events = open_nanoevents(ntuples / "nano_tt_v15.root")
    constituents = generator.for_events(events, "Jet")
    assert arrays_equal(ak.is_none(constituents, axis=1), (events.Jet.pt < 30) | (abs(events.Jet.eta) > 2.5))
    assert ak.to_list(generator.for_events(events[5:], "Jet").eta) == ak.to_list(constituents[5:].eta)
    with pytest.raises(FlowmorphError, match="Did you mean 'FatJet'"):
        generator.for_events(events, "Fatjets")


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_model_is_small_documented_and_valid(name):
    assert locate_model_file(name).stat().st_size < 2_000_000
    assert "not on JetNet" in flowmorph.inspect(name)
    label = "w" if name == "ak8" else None
    assert_valid_padded_jets(JetGenerator.from_file(name).generate(1000, label=label))
    # A missing file with the same stem must not resolve to the bundled model.
    with pytest.raises(FlowmorphError, match=f"Did you mean '{name}'"):
        JetGenerator.from_file(f"{name}.safetensors")


def test_label_map_accepts_list_and_rejects_scalar():
    ak8 = JetGenerator.from_file("ak8")
    events = ak.Array({"event": [1, 2], "FatJet": ak.zip({"pt": [[900.0, 500.0], [700.0]], "eta": 0.0, "phi": 1.0})})
    actual = ak8.for_events(events, label=[[4, 4], [0]], label_map={4: "w"})
    assert ak.to_list(actual.pt) == [ak.to_list(ak8.for_events(events, label="w").pt[0]), [None]]
    with pytest.raises(ConfigError, match=r"label_map requires label to be .*, not 4"):
        ak8.for_events(events, label=4, label_map={4: "w"})


def test_joint_log_likelihood_prefers_generating_class():
    ak8 = JetGenerator.from_file("ak8")
    jets = ak8.sample(30, label="top")
    top_log_likelihood = ak8.log_likelihood(jets, label="top", joint=True)
    assert np.isfinite(top_log_likelihood).all()
    assert np.mean(top_log_likelihood - ak8.log_likelihood(jets, label="quark", joint=True)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gluon", "quark", "top"])
def test_bundled_model_matches_held_out_jets(name, samples):
    jets = JetGenerator.from_file(name).generate(10_000)
    scores = flowmorph.score_jets(jets, samples / "jets" / f"{name[0]}.hdf5", metrics=["w1m", "w1p"], most=10_000)
    for metric in ("w1m", "w1p"):
        assert scores[metric].value < 2.5 * scores.floors[metric].value
    assert compute_ks_distance(scores.generated.jets.counts, scores.real.jets.counts) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("label", ["gluon", "quark", "w", "top"])
def test_ak8_matches_held_out_jets_in_each_pt_range(label, samples):
    reference = flowmorph.read_jets(samples / "fat_jets" / f"{label}.parquet", rows=slice(-20_000, None))
    generated = JetGenerator.from_file("ak8").sample(label=label, pt=reference.pt, eta=reference.eta)
    for pt_range in flowmorph.score_jets(generated, reference, metrics=[]).by_pt:
        assert pt_range.multiplicity.generated.value == pytest.approx(pt_range.multiplicity.reference.value, rel=0.03)
        assert pt_range.mass_distance.value < 0.04
        for fractions in pt_range.shares.values():
            assert abs(fractions.generated.value - fractions.reference.value) < 0.01


def test_ak8_constituents_sum_to_nanoaod_fat_jets(ntuples):
    events = open_nanoevents(ntuples / "nano_tt_v15.root")
    constituents = JetGenerator.from_file("ak8").for_events(events, label="top", mass="mass")
    jets = events.FatJet[~ak.is_none(constituents, axis=1)]
    assert ak.count(jets.pt) == ak.sum((events.FatJet.pt >= 200) & (abs(events.FatJet.eta) <= 2.4)) > 10
    total = ak.sum(ak.values_astype(ak.flatten(ak.drop_none(constituents)), np.float64), axis=1)
    for name in ("pt", "eta", "phi", "mass"):
        np.testing.assert_allclose(getattr(total, name), ak.flatten(jets[name]), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_generation_imports_no_training_or_plotting_library(tmp_path):
    code = (
        "import sys, flowmorph; flowmorph.JetGenerator.from_file('top', device='cpu').write('jets.hdf5', 10); "
        "assert not {'torch', 'matplotlib', 'xgboost'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
