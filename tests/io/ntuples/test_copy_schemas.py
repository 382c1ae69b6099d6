"""A copy opens under the coffea schema that opened its input, with the new values in their collection."""

import json

import awkward as ak
import numpy as np
import pytest
import uproot
from coffea import nanoevents
from support.helpers import arrays_equal, read_tree, train_small_model
from support.paths import ROOT_SCRIPTS
from support.root_programs import run_root

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.io.ntuples import ttree

pytestmark = pytest.mark.filterwarnings("ignore:::coffea")

# {file: (tree, schema, {feature: (new branch, its field path under the schema)})}
LAYOUTS = {
    "delphes.root": (
        "Delphes",
        nanoevents.DelphesSchema,
        {
            "Jet.PT": ("Jet/Jet.PT_corr", ("Jet", "PT_corr")),
            "Jet.Tau": ("Jet/Jet.Tau_corr", ("Jet", "Tau_corr")),
            "MissingET.MET": ("MissingET/MissingET.MET_corr", ("MissingET", "MET_corr")),
        },
    ),
    "edm4hep.root": (
        "events",
        nanoevents.EDM4HEPSchema,
        {
            "Hits.time": ("Hits/Hits.time_corr", ("Hits", "time_corr")),
            "Hits.energyError": ("Hits/Hits.energyError_corr", ("Hits", "energyError_corr")),
        },
    ),
    "treemaker.root": (
        "PreSelection",
        nanoevents.TreeMakerSchema,
        {
            "Jets_ptD": ("Jets_ptDCorr", ("Jets", "ptDCorr")),
            "Jets.fCoordinates.fPt": ("Jets_fPtCorr", ("Jets", "fPtCorr")),
            "JetsAK8_subjets_ptD": ("JetsAK8_subjets_ptDCorr", ("JetsAK8", "subjets", "ptDCorr")),
            "MET": ("METCorr", ("METCorr",)),
        },
    ),
    "PHYSLITE_example.root": (
        "CollectionTree",
        nanoevents.PHYSLITESchema,
        {"AnalysisJetsAuxDyn.pt": ("AnalysisJetsAuxDyn.pt_corr", ("Jets", "pt_corr"))},
    ),
    "nano_dy.root": ("Events", nanoevents.NanoAODSchema, {"Jet_pt": ("Jet_pt_corr", ("Jet", "pt_corr"))}),
}


@pytest.fixture(scope="module")
def scale_model():
    """A model whose support covers the values of every feature in LAYOUTS."""
    values = np.exp(np.random.default_rng(0).normal(2, 5, 4000))
    return train_small_model({"x": values}, {"x": 2 * values}, ["x"], steps=30)


@pytest.fixture(scope="module")
def generated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("layouts")
    run_root("root", "-l", "-b", "-q", ROOT_SCRIPTS / "layouts.C", cwd=directory)
    return directory


@pytest.fixture
def source(request, name):
    return request.getfixturevalue("generated_directory" if name == "edm4hep.root" else "ntuples") / name


def write_output(model, source, output_directory, features, **options):
    correctors = [FlowCorrector(model, name_map={"x": feature}) for feature in features]
    return flowmorph.apply(correctors, source, output_directory, is_data=False, progress=False, **options).outputs[0]


def open_events(path, tree, schema):
    return nanoevents.NanoEventsFactory.from_root({str(path): tree}, schemaclass=schema).events()


def flatten_values(values):
    return ak.to_numpy(ak.ravel(values))


def mark_generated_files(names):
    """Return the parameters `names`, with the marker `root` on the file that ROOT must write."""
    return [pytest.param(name, marks=pytest.mark.root) if name == "edm4hep.root" else name for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("name", mark_generated_files(LAYOUTS))
def test_copy_opens_under_input_schema(scale_model, source, tmp_path, name):
    tree, schema, features = LAYOUTS[name]
    output = write_output(scale_model, source, tmp_path, features, tree=tree)
    old_events = open_events(source, tree, schema)
    events = open_events(output, tree, schema)
    assert set(events.fields) == set(old_events.fields) | {path[0] for _, path in features.values()}
    with uproot.open(output) as file:
        for feature, (branch, path) in features.items():
            original = file[tree]["Jet.Tau[5]" if feature == "Jet.Tau" else feature].array()
            expected = FlowCorrector(scale_model).correct({"x": original})["x"]
            assert not np.array_equal(flatten_values(expected), flatten_values(original))
            assert file[tree][branch].array().tolist() == expected.tolist()
            assert np.array_equal(flatten_values(events[path]), flatten_values(expected))
    with pytest.raises(FlowmorphError, match="corrected already"):
        write_output(scale_model, output, tmp_path / "again", list(features)[:1], tree=tree)


@pytest.mark.root
@pytest.mark.parametrize("name", ["delphes.root", "edm4hep.root", "treemaker.root"])
def test_root_reads_renamed_branches(scale_model, source, tmp_path, name):
    tree, _, features = LAYOUTS[name]
    branch, _ = next(iter(features.values()))
    output = write_output(scale_model, source, tmp_path, features, tree=tree)
    with uproot.open(output) as file:
        expected = file[tree][branch].array().tolist()
    values = json.loads(run_root("python", ROOT_SCRIPTS / "read_merged.py", output, tree, branch, cwd=tmp_path))
    assert values == 2 * expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delphes.root", "treemaker.root"])
def test_friend_attaches_under_input_schema(scale_model, source, tmp_path, name):
    tree, schema, features = LAYOUTS[name]
    feature, (branch, (collection, _)) = next(iter(features.items()))
    friend = write_output(scale_model, source, tmp_path / "friend", [feature], tree=tree, friend=True)
    attached = flowmorph.attach_friend(open_events(source, tree, schema), friend)
    with uproot.open(write_output(scale_model, source, tmp_path / "copy", [feature], tree=tree)) as file:
        expected = file[tree][branch].array()
    assert attached[collection, feature[len(collection) + 1 :] + "_corr"].tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["delphes.root", "treemaker.root"])
def test_copy_with_previous_branch_names(scale_model, source, tmp_path, monkeypatch, name):
    tree, _, features = LAYOUTS[name]
    first, second = list(features)[:2]
    with monkeypatch.context() as patch:
        patch.setattr(ttree, "get_branch_name", lambda tree, leaf_name, sibling=None: leaf_name)
        output = write_output(scale_model, source, tmp_path, [first], tree=tree)
    with pytest.raises(FlowmorphError, match="corrected already"):
        write_output(scale_model, output, tmp_path / "again", [first], tree=tree)
    with uproot.open(write_output(scale_model, output, tmp_path / "second", [second], tree=tree)) as file:
        assert {f"{first}_corr", features[second][0]} <= set(file[tree].keys())


def test_treemaker_name_collision(scale_model, tmp_path):
    columns = dict.fromkeys(["RunNum", "LumiBlockNum", "EvtNum", "MET", "METCorr"], np.arange(1.0, 11.0))
    with uproot.recreate(tmp_path / "in.root") as file:
        file.mktree("Events", dict.fromkeys(columns, "f8")).extend(columns)
    with pytest.raises(FlowmorphError, match="a branch named 'METCorr' exists"):
        write_output(scale_model, tmp_path / "in.root", tmp_path / "out", ["MET"])


@pytest.mark.root
def test_ttree_copy_with_baskets_smaller_than_clusters(scale_model, generated_directory, tmp_path):
    source = generated_directory / "clusters.root"
    with uproot.open(source) as old, uproot.open(write_output(scale_model, source, tmp_path, ["x", "v"])) as new:
        edges = old["Events"].common_entry_offsets()
        assert set(edges) >= set(range(0, 60_001, 3000))
        assert old["Events/v"].num_baskets > 2 * len(edges)
        assert new["Events"].common_entry_offsets() == edges
        expected = FlowCorrector(scale_model).correct({"x": old["Events/v"].array()})["x"]
        assert arrays_equal(new["Events/v_corr"].array(), expected)


def write_physlite_rntuple(path, shift, channel, is_static):
    rng = np.random.default_rng(channel)
    counts = rng.poisson(2, 1500)
    f1, pt = (ak.unflatten(rng.normal(mean, 1, counts.sum()).astype("f4"), counts) for mean in (shift, 50))
    fields = {
        "AnalysisPhotonsAuxDyn:pt": pt,
        "EventInfoAuxDyn:mcChannelNumber": np.full(len(counts), channel, "u4"),
        "EventInfoAuxDyn:mcEventWeights": ak.unflatten(np.ones(2 * len(counts), "f4"), np.full(len(counts), 2)),
    }
    if is_static:
        fields["AnalysisPhotonsAux:"] = ak.zip({"f1": f1}, depth_limit=1)
    else:
        fields["AnalysisPhotonsAuxDyn:f1"] = f1
    with uproot.recreate(path) as file:
        file.mkrntuple("EventData", fields)
    return f1


@pytest.mark.slow
@pytest.mark.parametrize(("collection", "is_static"), [("AnalysisPhotons", False), ("Photons", True)])
def test_physlite_rntuple_trains_and_applies(tmp_path, collection, is_static):
    f1 = write_physlite_rntuple(tmp_path / "mc.root", 0, 410470, is_static)
    data_f1 = write_physlite_rntuple(tmp_path / "data.root", 0.5, 0, is_static)
    config = {
        "mc": {"files": str(tmp_path / "mc.root"), "weight": "EventInfoAuxDyn:mcEventWeights[0]"},
        "data": str(tmp_path / "data.root"),
        "collection": collection,
        "features": ["f1"],
        "conditions": ["AnalysisPhotonsAuxDyn:pt / 1000"],
    }
    model = flowmorph.train(config | {"steps": 100, "fits": 1, "hidden": 12, "bins": 4}, progress=False)
    flowmorph.apply(model, [tmp_path / "mc.root", tmp_path / "data.root"], tmp_path / "out", progress=False)
    new_name = "AnalysisPhotonsAuxDyn:f1_corr"
    mc, data = (read_tree(tmp_path / "out" / name, "EventData")[new_name] for name in ("mc.root", "data.root"))
    assert ak.mean(mc - f1) == pytest.approx(0.5, abs=0.15)
    assert arrays_equal(data, data_f1)
    events = FlowCorrector(model)(read_tree(tmp_path / "mc.root", "EventData"))
    assert arrays_equal(events["AnalysisPhotonsAux:", "f1_corr"] if is_static else events[new_name], mc)
