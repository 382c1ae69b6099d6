"""`FlowCorrector` on dask-awkward events. dask-awkward needs an older dask, so .ci/lowest runs these tests."""

import runpy

import awkward as ak
import numpy as np
import pytest
from coffea.nanoevents import BaseSchema, NanoAODSchema, NanoEventsFactory
from support.helpers import add_scale, arrays_equal, open_nanoevents, read_tree, write_tree
from support.paths import REPOSITORY

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, Summary, toy
from flowmorph.correction.apply.block_executor import BlockExecutor
from flowmorph.runtime.cluster import connect

dak = pytest.importorskip("dask_awkward")
dask = pytest.importorskip("dask")
pytestmark = [
    pytest.mark.dask,
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:You have set steps_per_file"),
]


def open_lazy_events(path, schema=NanoAODSchema, **options):
    files = {str(path): "Events"}
    return NanoEventsFactory.from_root(files, mode="dask", schemaclass=schema, steps_per_file=3, **options).events()


@pytest.fixture
def corrector(era_models):
    return FlowCorrector.from_file(str(era_models).format(era=2022), replace=True)


def test_photon_analysis_on_cluster_equals_eager_result(era_models, era_fileset):
    script = REPOSITORY / "processors" / "photon_analysis.py"
    analysis = runpy.run_path(script)["PhotonAnalysis"](era_models)
    lazy_results = []
    expected = []
    for name, dataset in era_fileset.items():
        metadata = {"dataset": name, **dataset["metadata"]}
        lazy_results.append(analysis.process(open_lazy_events(*dataset["files"], metadata=metadata)))
        expected.append(analysis.process(open_nanoevents(*dataset["files"], metadata=metadata)))
    with connect(2, None) as client:
        assert list(dask.compute(*lazy_results, scheduler=client)) == expected


def test_correction_is_deferred_and_reads_only_required_branches(corrector, toy_files, monkeypatch):
    row_counts = []
    original_call = BlockExecutor.__call__

    def record_call(executor, columns, seed_columns, selected, threads):
        row_counts.append(len(selected))
        return original_call(executor, columns, seed_columns, selected, threads)

    monkeypatch.setattr(BlockExecutor, "__call__", record_call)
    r9 = corrector(open_lazy_events(toy_files / "mc.root")).Photon.r9
    (branches,) = dak.necessary_columns(r9).values()
    photon_branches = {f"Photon_{name}" for name in ("r9", "hoe", "pt", "eta", "phi")}
    assert branches == {"nPhoton", "event", "genWeight", "Rho_fixedGridRhoFastjetAll", *photon_branches}
    assert not any(row_counts)
    actual = r9.compute(scheduler="sync")
    assert np.count_nonzero(row_counts) == 3 * 2  # partitions and categories
    assert arrays_equal(actual, corrector(open_nanoevents(toy_files / "mc.root")).Photon.r9)


def test_systematic_after_step_and_selection_equals_eager_result(corrector, toy_files):
    corrector = FlowCorrector(corrector.model, replace=True, systematic="showers")

    def get_varied_r9(events):
        photons = corrector(events[events.event % 3 > 0]).Photon
        return add_scale(add_scale(photons[photons.pt > 35], "eta", "turn")).systematics.scale.up.r9

    actual = get_varied_r9(open_lazy_events(toy_files / "mc.root")).compute(scheduler="sync")
    assert arrays_equal(actual, get_varied_r9(open_nanoevents(toy_files / "mc.root")))


def test_cross_references_equal_eager_result(model, ntuples):
    def get_matched_columns(events):
        electrons = FlowCorrector(model)(events[events.event % 2 == 0]).Electron
        return electrons.matched_photon.r9_corr, electrons.matched_jet.pt

    path = ntuples / "nano_tt_v15.root"
    for actual, expected in zip(
        get_matched_columns(open_lazy_events(path)), get_matched_columns(open_nanoevents(path)), strict=True
    ):
        assert actual.compute(scheduler="sync").tolist() == expected.tolist()


def test_truth_label_is_required_only_in_lazy_simulation(model, toy_files):
    corrector = FlowCorrector(model, apply_to="genPartFlav == 1")
    summary = Summary()
    photons = corrector(open_lazy_events(toy_files / "data.root"), summary=summary).Photon
    original, corrected, summary = dask.compute(photons.r9, photons.r9_corr, summary, scheduler="sync")
    assert arrays_equal(original, corrected)
    assert summary.counts.real_data == ak.count(original)
    with pytest.raises(FlowmorphError, match="genPartFlav"):
        corrector(open_lazy_events(toy_files / "mc.root"))


def test_flag_branch_selects_simulation_in_flat_files(tmp_path):
    files = {}
    for name, mismodelling, seed in (("mc", 0, 0), ("data", 3, 1)):
        columns = toy.photons(3000, mismodelling, seed=seed)
        columns["lists"] = ak.from_regular(np.c_[columns["pt"], columns["eta"]])
        columns["isData"] = np.full(3000, name == "data")
        files[name] = write_tree(tmp_path / f"{name}.root", columns)
    config = {"features": "r9", "conditions": "log(lists[0])", "steps": 20, "fits": 1}
    corrector = FlowCorrector(flowmorph.train(files | config, progress=False))
    for name, path in files.items():
        actual = corrector(open_lazy_events(path, BaseSchema)).r9_corr.compute(scheduler="sync")
        assert arrays_equal(actual, corrector(read_tree(path)).r9_corr)
        assert arrays_equal(actual, read_tree(path).r9) == (name == "data")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("options", "is_selected", "collection", "field"),
    [({}, False, "Muon", "pt"), ({"replace": True}, True, "Muon", "pt"), ({}, True, "Photon", "phi")],
)
def test_unused_correction_reads_no_branch(model, ntuples, options, is_selected, collection, field):
    def get_column(events, step):
        events = step(events[events.event % 2 == 0] if is_selected else events)
        return (events[events.run > 0] if is_selected else events)[collection][field]

    path = ntuples / "nano_dy.root"
    actual = get_column(open_lazy_events(path), FlowCorrector(model, **options))
    expected = get_column(open_lazy_events(path), lambda events: events)
    assert list(dak.necessary_columns(actual).values()) == list(dak.necessary_columns(expected).values())
    assert arrays_equal(*dask.compute(actual, scheduler="sync"), *dask.compute(expected, scheduler="sync"))


@pytest.mark.parametrize(
    "compute_column",
    [
        lambda photons: ak.zeros_like(photons.r9_corr),
        lambda photons: photons[photons.pt > 35].r9_orig,
        lambda photons: photons[ak.argsort(photons.r9)].phi,
        lambda photons: ak.fill_none(ak.firsts(photons).r9, -1),
        lambda photons: ak.fill_none(ak.pad_none(photons, 2)[:, 1].phi, 0),
    ],
)
def test_projected_column_equals_eager_result(corrector, toy_files, compute_column):
    actual = compute_column(corrector(open_lazy_events(toy_files / "mc.root")).Photon).compute(scheduler="sync")
    assert arrays_equal(actual, compute_column(corrector(open_nanoevents(toy_files / "mc.root")).Photon))


def test_systematic_of_assigned_collection_is_corrected(corrector, toy_files):
    events = open_lazy_events(toy_files / "mc.root")
    expected = add_scale(corrector(open_nanoevents(toy_files / "mc.root")).Photon).systematics.scale.up.r9
    events["Photon"] = corrector(events).Photon
    assert arrays_equal(add_scale(events.Photon).systematics.scale.up.r9.compute(scheduler="sync"), expected)
