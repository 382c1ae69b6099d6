"""One rule distinguishes real data from simulation at every entry point, and raises if the input is ambiguous."""

import json

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import uproot
from coffea.nanoevents import BaseSchema, NanoEventsFactory
from coffea.processor import IterativeExecutor, Runner
from support.helpers import arrays_equal, open_nanoevents, read_tree, write_tree
from support.rdataframe import requires_pyroot, run_define_jobs
from support.sample_types import (
    NANOAOD_DATA,
    NANOAOD_SIMULATION,
    ROW_COUNT,
    RUN_DEPENDENT_SIMULATION,
    make_branches,
    make_training_branches,
)

import flowmorph
from flowmorph import ConfigError, FlowCorrector, FlowmorphError, SampleTypeError, Summary
from flowmorph.cli import main
from flowmorph.processors import CorrectionHistograms


def get_unchanged_fraction(events):
    return float(ak.mean(events.r9_corr == events.r9))


# Each entry point maps (model, files of one job, output directory) to the unchanged fraction of each file.


def run_step(model, files, _):
    def process(events):
        try:
            return {events.metadata["filename"]: [get_unchanged_fraction(FlowCorrector(model)(events))]}
        except FlowmorphError as error:  # coffea would retry the chunk, and wrap the error
            return {"errors": [error]}

    runner = Runner(IterativeExecutor(status=False), schema=BaseSchema, chunksize=100, metadata_cache={})
    results = runner({"sample": {"files": dict.fromkeys(map(str, files), "Events")}}, processor_instance=process)
    if "errors" in results:
        raise results["errors"][0]
    return [np.mean(results[str(file)]) for file in files]


def run_correct(model, files, _):
    all_events = [open_nanoevents(file, schemaclass=BaseSchema) for file in files]
    return [float(ak.mean(FlowCorrector(model).correct(events)["r9"] == events.r9)) for events in all_events]


def correct_lazily(model, files):
    factory = NanoEventsFactory.from_root(dict.fromkeys(map(str, files), "Events"), mode="dask", schemaclass=BaseSchema)
    return FlowCorrector(model)(factory.events())[["r9", "r9_corr"]]


def run_dask_awkward(model, files, _):
    """dask-awkward takes the branch list from a dataset's first file, so each file is one dataset."""
    dask = pytest.importorskip("dask")
    pytest.importorskip("dask_awkward")
    corrected = [correct_lazily(model, [file]) for file in files]
    return [get_unchanged_fraction(events) for events in dask.compute(*corrected, scheduler="sync")]


def run_apply(model, files, output_directory):
    manifest = flowmorph.apply(model, files, output_directory, progress=False)
    return [get_unchanged_fraction(read_tree(output)) for output in manifest.outputs]


def run_jobs(entry_point, model, jobs, directory):
    """Return each job's unchanged fractions, or its error message."""
    results = {}
    for name, files in jobs.items():
        try:
            results[name] = entry_point(model, files, directory / name)
        except FlowmorphError as error:
            results[name] = str(error)
    return results


def run_jobs_in_rdataframe(model, jobs, directory):
    """Return what `run_jobs` does for `FlowCorrector.define`, from one PyROOT process."""
    specs = {name: {"model": model, "files": files, "keep": ["event", "r9"]} for name, files in jobs.items()}
    results = run_define_jobs(directory, specs)
    for name, files in jobs.items():
        if not isinstance(results[name], str):
            events = read_tree(directory / f"{name}.root")
            results[name] = list(map(get_unchanged_fraction, ak.unflatten(events, len(events) // len(files))))
    return results


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    "entry_point",
    [
        pytest.param(run_step, marks=pytest.mark.slow),
        run_correct,
        pytest.param(run_dask_awkward, marks=pytest.mark.dask),
        run_apply,
        pytest.param("define", marks=[pytest.mark.root, requires_pyroot]),
    ],
)
def test_entry_points_make_the_same_decision(entry_point, shift_model, tmp_path):
    inputs = {
        "simulation": NANOAOD_SIMULATION,
        "data": NANOAOD_DATA,
        "run_dependent": RUN_DEPENDENT_SIMULATION,
        "flagged": {"isData": np.arange(ROW_COUNT) % 4 == 0, "weight": 1.0},
        "atlas_simulation": {"mcChannelNumber": 410_470},
        "atlas_data": {"mcChannelNumber": 0, "weight": 1.0},
        "unmarked": {"weight": 1.0},
        "contradictory": {"isData": True, "isMC": True},
    }
    files = {
        name: write_tree(tmp_path / f"in_{name}.root", make_branches(seed, **constants))
        for seed, (name, constants) in enumerate(inputs.items())
    }
    expected = {
        "simulation": [0],
        "data": [1],
        "simulation-data": [0, 1],
        "data-simulation": [1, 0],
        "run_dependent": [0],
        "run_dependent-data-simulation": [0, 1, 0],
        "flagged": [0.25],
        "atlas_simulation-atlas_data": [0, 1],
    }
    jobs = {job: [files[name] for name in job.split("-")] for job in (*expected, "unmarked", "contradictory")}
    if entry_point == "define":
        actual = run_jobs_in_rdataframe(shift_model, jobs, tmp_path)
    else:
        actual = run_jobs(entry_point, shift_model, jobs, tmp_path)
    for job, cause in (("unmarked", "cannot tell real data from simulation"), ("contradictory", "isData and isMC")):
        message = actual.pop(job)
        assert all(text in message for text in (cause, "--simulation", "--data", "is_data=")), message
    assert actual == expected


@pytest.mark.dask
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_dask_awkward_never_corrects_data_in_a_mixed_dataset(shift_model, tmp_path):
    pytest.importorskip("dask_awkward")
    mc = write_tree(tmp_path / "mc.root", make_branches(1, **NANOAOD_SIMULATION))
    data = write_tree(tmp_path / "data.root", make_branches(2, **NANOAOD_DATA))

    def correct_dataset(*files):
        return correct_lazily(shift_model, files).compute(scheduler="sync")

    assert list(map(get_unchanged_fraction, ak.unflatten(correct_dataset(data, mc), ROW_COUNT))) == [1, 0]
    with pytest.raises(KeyError, match="genWeight"):
        correct_dataset(mc, data)


def correct_file(model, branches, directory, *, metadata=None, **options):
    """Return whether the file is unchanged, and the summary. `apply` and coffea must agree on both."""
    path = write_tree(directory / "in.root", branches)
    fileset = {"sample": {"files": {str(path): "Events"}, "metadata": metadata or {}}}
    manifest = flowmorph.apply(model, fileset, directory / "out", **options)
    written = read_tree(manifest.outputs[0])

    def process(events):
        summary = Summary()
        corrected = FlowCorrector(model, **options)(events, summary=summary)
        return {"summary": summary, "values": {events.metadata["entrystart"]: corrected.r9_corr.tolist()}}

    runner = Runner(IterativeExecutor(status=False), schema=BaseSchema, chunksize=100, metadata_cache={})
    result = runner(fileset, processor_instance=process)
    chunks = [values for _, values in sorted(result["values"].items())]
    assert np.concatenate(chunks).tolist() == written.r9_corr.tolist()
    assert str(result["summary"]) == str(manifest.summary)
    is_unchanged = arrays_equal(written.r9_corr, written.r9)
    assert manifest.summary.counts.real_data == (len(written) if is_unchanged else 0)
    return is_unchanged, str(manifest.summary)


CONVENTIONS = {
    "NanoAOD data": (NANOAOD_DATA, True, "the run number"),
    "similar names": (
        NANOAOD_DATA | {"GeneralTrack_pt": 1.0, "PileupJetId": 1, "Pileup_sf": 1},
        True,
        "the run number",
    ),
    "without luminosityBlock": ({"run": 380_000, "Muon_pt": 9.0}, True, "the run number"),
    "run-dependent simulation": (NANOAOD_DATA | {"Generator_weight": 1.0}, False, "generator branches"),
    "a skim of run-dependent simulation": (NANOAOD_DATA | {"Muon_genPartFlav": 1}, False, "generator branches"),
    "a skim with run 1": (NANOAOD_DATA | {"run": 1}, False, "the run number"),
    "ATLAS data": ({"runNumber": 358_031, "mcChannelNumber": 0, "GenFiltHT": 0.0}, True, "mcChannelNumber"),
    "ATLAS data with a sentinel": ({"mcChannelNumber": -999}, True, "mcChannelNumber"),
    "ATLAS simulation": ({"runNumber": 310_000, "mcChannelNumber": 410_470}, False, "mcChannelNumber"),
    "PHYSLITE data": ({"EventInfoAuxDyn.eventTypeBitmask": 0}, True, "eventTypeBitmask"),
    "a flag with a placeholder weight": ({"isData": True, "genWeight": 1.0}, True, "the branch isData"),
    "a flag with the training simulation's branches": ({"isData": 1, "weight": 1.0}, True, "the branch isData"),
    "the opposite flag": (NANOAOD_DATA | {"is_mc": 1}, False, "the branch is_mc"),
    "two flags": ({"isData": 0, "mcChannelNumber": 7}, False, "the branches isData and mcChannelNumber"),
}


@pytest.mark.parametrize("case", CONVENTIONS)
def test_sample_type_follows_branch_conventions(shift_model, tmp_path, case):
    constants, is_data, reason = CONVENTIONS[case]
    is_unchanged, summary = correct_file(shift_model, make_branches(3, **constants), tmp_path)
    assert is_unchanged == is_data
    assert reason in summary


@pytest.mark.parametrize(
    "branches",
    [
        make_training_branches(is_data=False),
        make_training_branches(is_data=True),
        make_branches(3, run=194_533),
        make_branches(3, GenFiltHT=0.0),
        make_branches(3, isMC=-1),
        make_branches(3, isData=np.nan),
        make_branches(3, isData=0, isMC=0),
        make_branches(3, run=0, luminosityBlock=0),
    ],
)
def test_undecidable_input_raises_and_writes_nothing(shift_model, tmp_path, branches, capsys):
    path = write_tree(tmp_path / "in.root", branches)
    assert main(["apply", str(shift_model), str(path), "-o", str(tmp_path / "out")]) == 1
    assert "--simulation or --data" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
    for events in (branches, ak.Array(branches), pd.DataFrame(branches)):
        with pytest.raises(SampleTypeError, match="is_data="):
            FlowCorrector(shift_model)(events)


@pytest.mark.parametrize(
    ("constants", "settings", "is_data", "reason"),
    [
        (NANOAOD_DATA, {"metadata": {"isMC": True}}, False, "metadata"),
        ({"isData": 1}, {"metadata": {"isData": np.False_}}, False, "metadata"),
        ({"genWeight": 1.0}, {"metadata": {"is_mc": "false"}}, True, "metadata"),
        ({}, {"is_data": True, "metadata": {"isMC": True}}, True, "the user"),
        ({}, {"is_data": False, "metadata": {"isData": True}}, False, "the user"),
    ],
)
def test_user_and_metadata_take_precedence(shift_model, tmp_path, constants, settings, is_data, reason):
    is_unchanged, summary = correct_file(shift_model, make_branches(3, **constants), tmp_path, **settings)
    assert is_unchanged == is_data
    assert reason in summary


def test_invalid_settings_raise(shift_model, tmp_path):
    with pytest.raises(FlowmorphError, match="'isData' and 'isMC' contradict"):
        correct_file(shift_model, make_branches(3), tmp_path, metadata={"isData": True, "isMC": True})
    with pytest.raises(ConfigError, match="is_data must be"):
        FlowCorrector(shift_model, is_data="false")


def test_cli_options_override_branches_in_reruns(shift_model, tmp_path, capsys):
    path = write_tree(tmp_path / "in.root", make_branches(3, **NANOAOD_DATA))
    for option in ("--simulation", "--data", "--data"):
        assert main(["apply", str(shift_model), str(path), "-o", str(tmp_path / "out"), option]) == 0
        assert get_unchanged_fraction(read_tree(tmp_path / "out" / "in.root")) == (option == "--data")
        assert "(decided by the user)" in capsys.readouterr().out
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["files"]["in.root"]["status"] == "skipped"
    manifest = flowmorph.apply(FlowCorrector(shift_model), path, tmp_path / "out", is_data=False)
    assert manifest.summary.counts.corrected == ROW_COUNT


@pytest.mark.parametrize("container", [dict, pd.DataFrame, ak.Array])
def test_correct_treats_bare_arrays_as_simulation_unless_flagged(shift_model, container):
    corrector = FlowCorrector(shift_model)
    branches = make_branches(3)
    is_data = np.arange(ROW_COUNT) % 2 == 0

    def get_unchanged_mask(extra_branches, **options):
        return np.asarray(corrector.correct(container(branches | extra_branches), **options)["r9"]) == branches["r9"]

    assert not get_unchanged_mask({}).any()
    assert get_unchanged_mask({}, is_data=True).all()
    assert np.array_equal(get_unchanged_mask({"isData": is_data}), is_data)
    assert not get_unchanged_mask({"isData": is_data}, is_data=False).any()


def test_histograms_separate_mixed_events(shift_model):
    events = ak.Array(make_branches(3, isData=np.arange(ROW_COUNT) % 4 == 0))
    processor = CorrectionHistograms(FlowCorrector(shift_model), reweight=False)
    histogram = processor.process(events)["histograms"]["r9"].continuum
    assert [histogram[{"stage": stage}].sum(flow=True).value for stage in ("data", "before")] == [50, 150]


def test_apply_reads_flag_of_physlite_rntuple(shift_model, tmp_path):
    photons = {name: ak.unflatten(make_branches(3)[name], 2) for name in ("r9", "pt")}
    branches = {f"AnalysisPhotonsAuxDyn:{name}": ak.from_regular(values) for name, values in photons.items()}
    with uproot.recreate(tmp_path / "in.root") as file:
        file.mkrntuple("EventData", ak.Array(branches | {"EventInfoAuxDyn:mcChannelNumber": np.arange(100) % 2}))
    manifest = flowmorph.apply(shift_model, tmp_path / "in.root", tmp_path / "out", collection="AnalysisPhotons")
    counts = manifest.summary.counts
    assert (counts.real_data, counts.corrected) == (100, 100)


def read_toy_photons(toy_files):
    events = read_tree(toy_files / "data.root")
    photon_branches = [name for name in events.fields if name.startswith("Photon_")]
    photons = ak.zip({name.removeprefix("Photon_"): events[name] for name in photon_branches})
    return {name: events[name] for name in ("run", "luminosityBlock", "event")}, photons


@pytest.mark.parametrize("is_data", [False, True])
def test_collection_takes_the_sample_type_of_its_events(model, toy_files, tmp_path, is_data):
    branches, photons = read_toy_photons(toy_files)
    if not is_data:
        photons["genPartFlav"] = photons.pt > 0
    path = write_tree(tmp_path / "in.root", branches | {"Photon": photons})
    summary = Summary()
    FlowCorrector(model)(open_nanoevents(path).Photon[:, :], summary=summary)
    expected = flowmorph.apply(model, path, tmp_path / "out").summary.counts
    assert (summary.counts.real_data > 0, summary.counts.evidence) == (is_data, expected.evidence)


def test_collection_of_mixed_events_raises(model, toy_files, tmp_path):
    branches, photons = read_toy_photons(toy_files)
    path = write_tree(tmp_path / "in.root", branches | {"Photon": photons, "isData": branches["event"] % 2})
    with pytest.raises(SampleTypeError, match="mix real data and simulation"):
        FlowCorrector(model)(open_nanoevents(path).Photon)


@pytest.mark.parametrize("name", ["cms_tau/data_test.root", "cms_tau/mc_test.root", "opal/hadrons_data_test.root"])
def test_apply_raises_for_flat_ntuple_without_flag(shift_model, samples, tmp_path, name):
    """The simulation of these samples has real run numbers, and the same branches as the data."""
    feature, condition = ("pt_met", "pt_1") if name.startswith("cms") else ("E_ecal", "Pcharged")
    with pytest.raises(FlowmorphError, match="--simulation"):
        flowmorph.apply(shift_model, samples / name, tmp_path, name_map={"r9": feature, "pt": condition})
