"""`FlowCorrector` with one model, on each kind of input."""

import gc
import logging
import pickle
import weakref

import awkward as ak
import hist
import numpy as np
import pytest
import torch
from coffea.nanoevents import NanoAODSchema
from coffea.processor import FuturesExecutor, IterativeExecutor, Runner
from support.helpers import arrays_equal, open_nanoevents, read_tree, train_small_model

from flowmorph import FlowCorrector, FlowmorphError, Summary, toy
from flowmorph.processors import CorrectionHistograms

FEATURES = ["r9", "sieie", "hoe"]
requires_no_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
RHO = "Rho_fixedGridRhoFastjetAll"


@pytest.fixture
def corrector(model):
    return FlowCorrector(model)


@pytest.fixture(scope="module")
def rho_corrector():
    """A corrector with an event-level condition."""
    model = train_small_model(toy.photons(4000, 0, 1), toy.photons(4000, 2, 2), ["r9", "hoe"], ["pt", "rho"], steps=100)
    return FlowCorrector(model, collection="Photon", name_map={"rho": RHO})


@pytest.fixture(params=["virtual", "eager"])
def events(request, toy_files):
    return open_nanoevents(toy_files / "mc.root", request.param)


@pytest.fixture
def ttbar_events(ntuples):
    return open_nanoevents(ntuples / "nano_tt_v15.root")


def test_results_are_bit_identical_for_all_input_types(rho_corrector, events, toy_files):
    corrected = rho_corrector(events).Photon
    branches = read_tree(toy_files / "mc.root")
    assert arrays_equal(rho_corrector(branches).Photon_hoe_corr, corrected.hoe_corr)
    counts = ak.num(events.Photon)
    arrays = {name: ak.to_numpy(ak.flatten(events.Photon[name])) for name in events.Photon.fields}
    arrays |= {name: np.repeat(ak.to_numpy(branches[name]), counts) for name in (RHO, "event")}
    arrays["unused"] = "anything"
    assert arrays_equal(rho_corrector.correct(arrays)["hoe"], ak.flatten(corrected.hoe_corr))
    assert arrays_equal(rho_corrector(arrays, is_data=False)["r9_corr"], ak.flatten(corrected.r9_corr))
    assert ak.mean(corrected.r9_corr) < ak.mean(corrected.r9) - 0.01


def test_input_is_not_modified(model, events):
    original_r9 = ak.copy(ak.materialize(events.Photon.r9))
    FlowCorrector(model, replace=True)(events)
    assert arrays_equal(events.Photon.r9, original_r9)
    assert "r9_corr" not in events.Photon.fields


def test_replace_sets_field_and_keeps_original(model, corrector, events):
    replaced = FlowCorrector(model, replace=True)(events).Photon
    assert arrays_equal(replaced.r9, corrector(events).Photon.r9_corr)
    assert arrays_equal(replaced.r9_orig, events.Photon.r9)


@pytest.mark.parametrize("replace", [False, True])
def test_call_raises_if_field_is_already_corrected(model, corrector, events, replace):
    with pytest.raises(FlowmorphError, match="Photon_r9 has been corrected already"):
        corrector(FlowCorrector(model, replace=replace)(events)[:10])


RESHAPE_FUNCTIONS = {
    "cut": lambda photons: photons[photons.pt > 40],
    "reversed": lambda photons: photons[:, ::-1],
    "padded": lambda photons: ak.pad_none(photons, 3),
    "clipped": lambda photons: ak.pad_none(photons, 2, clip=True),
    "masked objects": lambda photons: ak.mask(photons, photons.pt > 40),
    "masked events": lambda photons: ak.mask(photons, ak.num(photons) > 1),
    "firsts": lambda photons: ak.firsts(photons[photons.pt > 40]),
    "pairs": lambda photons: ak.combinations(photons, 2)["1"],
    "nested": lambda photons: ak.cartesian([photons, photons], nested=True)["1"],
    "none left": lambda photons: photons[photons.pt < 0],
}


@pytest.mark.parametrize("shape", RESHAPE_FUNCTIONS)
def test_correction_commutes_with_reshaping(rho_corrector, events, shape):
    reshape = RESHAPE_FUNCTIONS[shape]
    expected = reshape(rho_corrector(events).Photon)[100:]
    summary = Summary()
    actual = rho_corrector(ak.with_field(events, reshape(events.Photon), "Photon")[100:], summary=summary).Photon
    assert actual.hoe_corr.tolist() == expected.hoe_corr.tolist()
    assert actual.px.tolist() == expected.px.tolist()
    assert summary.counts.total == summary.counts.corrected == ak.count(expected.hoe)


def test_correction_commutes_with_event_selection(rho_corrector, events):
    unfiltered = rho_corrector(events)
    for selection in (events.event % 3 == 0, np.arange(3000)[::-1], events.event < 0, slice(0, 0)):
        assert (
            rho_corrector(events[selection]).Photon.hoe_corr.tolist() == unfiltered[selection].Photon.hoe_corr.tolist()
        )


def test_random_numbers_do_not_depend_on_pt(corrector, events):
    varied = ak.with_field(events, events.Photon.pt * 1.0001, ("Photon", "pt"))
    nominal = ak.flatten(corrector(events).Photon.hoe_corr)
    shifted = ak.flatten(corrector(varied).Photon.hoe_corr)
    assert ak.sum((ak.flatten(events.Photon.hoe) == 0) & (nominal > 0)) > 100
    assert ak.mean((nominal == 0) != (shifted == 0)) < 1e-3


def test_missing_and_non_finite_rows_are_unchanged_and_counted(corrector):
    photons = {name: values.astype(np.float64) + 1e-12 for name, values in toy.photons(6, 0, 1).items()}
    photons["event"] = np.arange(6)
    expected = corrector.correct(photons)
    photons["pt"][0] = np.nan
    photons["sieie"][1] = np.inf
    photons["eta"] = np.ma.masked_array(photons["eta"], np.arange(6) == 2)
    summary = Summary()
    corrected = corrector.correct(photons, summary=summary)
    for name in FEATURES:
        assert corrected[name].tolist() == [*photons[name][:3], *expected[name][3:]]
    counts = summary.counts  # hoe = 1e-12 is neither its point mass nor above its threshold
    assert (counts.non_finite, counts.corrected, counts.unchanged_by_feature) == (3, 2, {"hoe": 1})


def test_non_finite_rows_are_logged_without_summary(corrector, caplog):
    corrector.correct(toy.photons(5, 0, 1) | {"pt": np.nan})
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "5 unchanged" in record.message


def test_condition_is_clipped_to_trained_range(model, corrector):
    photons = toy.photons(50, 0, 1) | {"eta": 0.0, "event": np.arange(50)}
    _, max_pt = model.header.conditions[0].range
    summary = Summary()
    out_of_range = corrector.correct(photons | {"pt": 1e6}, summary=summary)
    clipped = corrector.correct(photons | {"pt": max_pt})
    assert all(np.array_equal(out_of_range[name], clipped[name]) for name in ("r9", "sieie"))
    # hoe has a threshold c / pt, and a relation uses the unclipped condition.
    assert model.header.get_feature("hoe").at_least
    assert np.array_equal(out_of_range["hoe"] == 0, clipped["hoe"] == 0)
    assert summary.counts.condition_out_of_range == 50


def test_apply_to_leaves_other_objects_unchanged(model, corrector, events):
    summary = Summary()
    photons = FlowCorrector(model, apply_to="abs(eta) < 1.44")(events, summary=summary).Photon
    is_barrel = abs(photons.eta) < 1.44
    assert arrays_equal(photons.r9_corr, ak.where(is_barrel, corrector(events).Photon.r9_corr, photons.r9))
    assert summary.counts.not_selected == ak.sum(~is_barrel)


@pytest.mark.parametrize(
    ("sample", "metadata", "is_data"),
    [
        ("data", {}, True),
        ("data", {"isMC": True}, False),
        ("mc", {"isMC": False}, True),
        ("mc", {"is_data": "True"}, True),
        ("mc", {"isMC": True}, False),
        ("mc", {}, False),
    ],
)
def test_real_data_are_unchanged(corrector, toy_files, sample, metadata, is_data):
    events = open_nanoevents(toy_files / f"{sample}.root", metadata={"dataset": "d", **metadata})
    summary = Summary()
    for photons in (
        corrector(events, summary=summary).Photon,
        corrector(events.Photon),
        corrector(events[["Photon"]]).Photon,
    ):
        assert arrays_equal(photons.r9_corr, photons.r9) == is_data
    assert ("real data" if is_data else "as simulation") in str(summary)
    assert list(summary.datasets) == ["d"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collection": "Photons"}, "no collection 'Photons'. Did you mean 'Photon'"),
        ({"name_map": {"r9": "R9"}}, "Photon has no field 'R9'. Did you mean 'r9'"),
        ({"name_map": {"pt": "Rho_fixedGridRhoFastjet"}}, f"Did you mean '{RHO}'"),
        ({"name_map": {"r99": "r9"}}, "no input 'r99'. Did you mean 'r9'"),
        ({"name_map": {"r9": "hoe"}}, "two features"),
        pytest.param({"device": "cuda"}, "'cuda' is not available", marks=requires_no_gpu),
    ],
)
def test_corrector_raises_for_invalid_options(model, events, options, message):
    with pytest.raises(FlowmorphError, match=message):
        FlowCorrector(model, **options)(events)


def test_corrected_events_have_no_reference_cycle(corrector, events):
    gc.disable()
    try:
        corrected = corrector(events)
        references = weakref.ref(corrected), weakref.ref(corrected.attrs["@events_factory"])
        del corrected
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.slow
def test_call_reads_only_required_branches(rho_corrector, ntuples):
    access_log = []
    events = open_nanoevents(ntuples / "nano_tt_v15.root", access_log=access_log)
    rho_corrector(events[events.event % 2 == 0])
    expected = {"nPhoton", "event", RHO, *(f"Photon_{name}" for name in ("r9", "hoe", "pt", "eta", "phi"))}
    assert {access.branch for access in access_log} == expected


@pytest.mark.slow
@pytest.mark.parametrize("is_filtered", [False, True])
def test_cross_references_resolve_to_corrected_objects(model, ttbar_events, is_filtered):
    photon_step = FlowCorrector(model, replace=True)
    electron_step = FlowCorrector(model, collection="Electron")
    events = electron_step(photon_step(ttbar_events[ttbar_events.event % 2 == 0] if is_filtered else ttbar_events))
    index = ak.mask(events.Electron.photonIdx, events.Electron.photonIdx >= 0)
    matched = events.Electron.matched_photon
    assert ak.count(matched.r9) > 20
    assert matched.r9.tolist() == events.Photon.r9[index].tolist() != matched.r9_orig.tolist()
    electrons = matched.matched_electron
    assert ak.all((electrons.r9_corr != electrons.r9)[(electrons.r9 > 0.5) & (electrons.r9 < 1)])
    assert ak.all(matched.delta_r(events.Electron) < 0.5)
    assert "r9_corr" not in ttbar_events.Electron.matched_photon.fields


@pytest.mark.slow
def test_call_raises_for_jagged_condition_of_other_collection(model, ttbar_events):
    with pytest.raises(FlowmorphError, match="'pt' has neither one value per event"):
        FlowCorrector(model, name_map={"pt": "Jet_pt"})(ttbar_events)
    assert "r9_corr" in FlowCorrector(model, name_map={"pt": "nJet"})(ttbar_events).Photon.fields


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::ResourceWarning")
def test_runner_results_do_not_depend_on_executor_or_chunk_size(corrector, ntuples):
    names = ["nano_dy", "nano_dimuon", "nano_tt_v15", "nanoAOD_2015_CMS_Open_Data_ttbar", "nano_dy_empty"]
    fileset = {name: {"files": {str(ntuples / f"{name}.root"): "Events"}} for name in names}
    processor = CorrectionHistograms(
        pickle.loads(pickle.dumps(corrector)), axes={"r9": hist.axis.Regular(1000, 0, 1.2)}, reweight=False
    )
    serial_runner = Runner(IterativeExecutor(status=False), schema=NanoAODSchema, chunksize=1000)
    parallel_runner = Runner(FuturesExecutor(workers=2, status=False), schema=NanoAODSchema, chunksize=70)
    serial = serial_runner(fileset, processor_instance=processor)
    assert parallel_runner(fileset, processor_instance=processor) == serial
    datasets = serial["summary"].datasets
    assert [datasets[name].corrected + datasets[name].outside_support for name in names[:4]] == [28, 0, 261, 79]
    assert datasets["nano_dimuon"].real_data == 15
    r9 = serial["histograms"]["r9"].continuum
    assert not np.array_equal(r9["before", :].values(), r9["after", :].values())
