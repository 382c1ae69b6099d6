"""`replace=True` also updates the fields that a coffea schema copies or computes from a feature."""

import awkward as ak
import numpy as np
import pytest
from coffea.nanoevents import DelphesSchema, NanoEventsFactory
from coffea.nanoevents.methods import physlite
from support.helpers import arrays_equal, open_nanoevents, train_small_model, write_tree

from flowmorph import FlowCorrector

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def make_step():
    rng = np.random.default_rng(0)
    model = train_small_model({"x": rng.normal(0, 100, 4000)}, {"x": rng.normal(30, 100, 4000)}, ["x"], steps=20)
    return lambda collection, field: FlowCorrector(
        model, collection=collection, name_map={"x": field}, replace=True, is_data=False
    )


@pytest.fixture(scope="module")
def delphes_events(ntuples):
    return NanoEventsFactory.from_root({str(ntuples / "delphes.root"): "Delphes"}, schemaclass=DelphesSchema).events()


@pytest.mark.parametrize(("feature", "alias"), [("Mass", "mass"), ("PT", "pt"), ("pt", "PT")])
def test_replace_updates_delphes_alias(make_step, delphes_events, feature, alias):
    jets = make_step("Jet", feature)(delphes_events).Jet
    assert not arrays_equal(jets[feature], delphes_events.Jet[feature])
    assert arrays_equal(jets[alias], jets[feature])
    assert arrays_equal(jets[f"{alias}_orig"], delphes_events.Jet[alias])


def test_replace_keeps_alias_that_analysis_changed(make_step, delphes_events):
    events = ak.with_field(delphes_events, delphes_events.Jet.pt * 2, ("Jet", "pt"))
    assert arrays_equal(make_step("Jet", "PT")(events).Jet.pt, events.Jet.pt)


def test_replace_updates_delphes_missing_momentum(make_step, delphes_events):
    met = make_step("MissingET", "MET")(delphes_events).MissingET
    assert not arrays_equal(met.MET, delphes_events.MissingET.MET)
    assert arrays_equal(met.rho, met.MET * np.cosh(met.Eta))


def test_replace_updates_nanoaod_alias(make_step, tmp_path):
    values = ak.unflatten(np.linspace(20, 60, 20, dtype=np.float32), 2)
    jets = ak.zip(dict.fromkeys(["rawPt", "eta", "phi"], ak.from_regular(values)))
    identifiers = dict.fromkeys(["run", "luminosityBlock", "event"], np.ones(10, np.uint32))
    events = open_nanoevents(write_tree(tmp_path / "nano.root", identifiers | {"CorrT1METJet": jets}))
    corrected = make_step("CorrT1METJet", "rawPt")(events).CorrT1METJet
    assert not arrays_equal(corrected.rawPt, jets.rawPt)
    assert arrays_equal(corrected.pt, corrected.rawPt)


def test_replace_updates_physlite_track_momentum(make_step):
    q_over_p, theta = ak.Array([[0.5, -0.25], []]), ak.Array([[1.0, 2.0], []])
    fields = {"qOverP": q_over_p, "theta": theta, "p": 1.0 / abs(q_over_p), "pt": np.sin(theta) / abs(q_over_p)}
    fields |= {"phi": theta, "tau": theta}
    tracks = make_step(None, "qOverP")(ak.zip(fields, with_name="TrackParticle", behavior=physlite.behavior))
    assert not arrays_equal(tracks.qOverP, q_over_p)
    assert arrays_equal(tracks["p"], 1 / abs(tracks.qOverP))
    assert arrays_equal(tracks.pt, np.sin(theta) / abs(tracks.qOverP))
