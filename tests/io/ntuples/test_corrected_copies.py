"""A corrected copy equals its input plus the new branches, in every format."""

import json
import shutil
import subprocess
from functools import cache

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot
from coffea.nanoevents import BaseSchema, NanoEventsFactory
from hypothesis import given
from hypothesis import strategies as st
from support.helpers import (
    OLD_UPROOT,
    arrays_equal,
    open_nanoevents,
    read_tree,
    train_small_model,
    write_parquet,
    write_rntuple,
    write_tree,
)
from support.paths import ROOT_SCRIPTS
from support.root_programs import run_root

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, toy
from flowmorph.io.ntuples import base

NANOAOD = ["nano_dy", "nano_dy_empty", "nano_dimuon", "nano_tt_v15", "nanoAOD_2015_CMS_Open_Data_ttbar"]
TREES = {  # {file: (tree, the FlowCorrector options that map the photon model onto it)}
    **{f"{name}.root": ("Events", {}) for name in NANOAOD},
    "uproot-HZZ.root": (
        "events",
        {
            "collection": "Muon",
            "name_map": {"r9": "Iso", "sieie": "E", "hoe": "Pz", "pt": "Px", "eta": "MET_px"},
            "is_data": False,
        },
    ),
    "treemaker.root": (
        "PreSelection",
        {
            "collection": "Jets",
            "is_data": False,
            "name_map": {
                "r9": "ptD",
                "sieie": "axisminor",
                "hoe": "fCoordinates.fE",
                "pt": "fCoordinates.fPt",
                "eta": "MET",
            },
        },
    ),
}


def write_output(corrector, source, directory, **options):
    (output,) = flowmorph.apply(corrector, source, directory, progress=False, **options).outputs
    return output


@pytest.fixture(scope="module")
def get_output(model, ntuples, tmp_path_factory):
    """A function that corrects a sample file once, and returns the output's path."""

    @cache
    def write(name, friend=False):
        _, options = TREES.get(name, (None, {}))
        corrector = FlowCorrector(model, **options)
        return write_output(corrector, ntuples / name, tmp_path_factory.mktemp("out"), friend=friend)

    return write


def list_new_branches(tree):
    def is_new(name):
        # A TreeMaker input has branches such as METCorr already. The fields of an RNTuple have no title in uproot 5.6.
        return name.endswith("_corr") or (name.endswith("Corr") and "flowmorph" in getattr(tree[name], "title", ""))

    return list(filter(is_new, tree.keys()))


def get_leaf_name(branch):
    return branch.member("fLeaves")[0].member("fName")


def read_baskets(branch):
    baskets = map(branch.basket, range(branch.num_baskets))
    return [(basket.data.tobytes(), np.asarray(basket.byte_offsets).tolist()) for basket in baskets]


@pytest.mark.slow
@pytest.mark.parametrize("name", TREES)
def test_ttree_copy_preserves_input(model, get_output, ntuples, name):
    tree, options = TREES[name]
    with uproot.open(ntuples / name) as old, uproot.open(get_output(name)) as new:
        assert new.classnames() == old.classnames() | {"flowmorph;1": "TObjString"}
        assert new.file.uuid != old.file.uuid
        metadata = json.loads(new["flowmorph"])
        assert (metadata["models"][0]["digest"], metadata["version"]) == (model.digest, flowmorph.__version__)
        for key in old:
            assert new[key].num_entries == old[key].num_entries
            for before, after in zip(old[key].values(), new[key].values(), strict=False):
                assert (after.name, after.title, after.typename) == (before.name, before.title, before.typename)
                assert getattr(after.count_branch, "name", None) == getattr(before.count_branch, "name", None)
                assert read_baskets(after) == read_baskets(before)
        assert new[tree].keys() == old[tree].keys() + list_new_branches(new[tree])

        corrector = FlowCorrector(model, **options)
        prefixes = (corrector.collection + "_", "Jets.f", "MET", "gen")
        input_names = [branch.name for branch in old[tree].values() if branch.name.startswith(prefixes)]
        input_names += [name for name in ("run", "luminosityBlock", "event") if name in old[tree]]
        expected = corrector({name: old[tree][name].array() for name in input_names})
        assert len(list_new_branches(new[tree])) == 3
        for branch in (new[tree][name] for name in list_new_branches(new[tree])):
            sibling = new[tree][get_leaf_name(branch).removesuffix("_corr")]
            assert arrays_equal(branch.array(), expected[get_leaf_name(branch)])
            assert model.digest[:12] in branch.title
            assert branch.count_leaf is sibling.count_leaf or sibling.classname == "TBranchElement"
        leaf_names = [get_leaf_name(new[tree][name]) for name in list_new_branches(new[tree])]
        is_unchanged = all(arrays_equal(expected[name], expected[name.removesuffix("_corr")]) for name in leaf_names)
        assert is_unchanged == (name in ("nano_dimuon.root", "nano_dy_empty.root"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TREES)
def test_coffea_reads_new_branches(get_output, name):
    tree = TREES[name][0]
    if tree == "Events":
        branch = "Photon_r9_corr"
        actual = open_nanoevents(get_output(name)).Photon.r9_corr
    else:
        branch = {"events": "Muon_Iso_corr", "PreSelection": "Jets_ptDCorr"}[tree]
        actual = NanoEventsFactory.from_root({str(get_output(name)): tree}, schemaclass=BaseSchema).events()[branch]
    assert arrays_equal(actual, read_tree(get_output(name), tree, [branch])[branch])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_rntuple_and_parquet_copies_preserve_input_and_match_ttree(get_output, ntuples):
    expected = read_tree(get_output("nano_dy.root"), branches=["Photon_r9_corr"]).Photon_r9_corr
    with uproot.open(ntuples / "nano_dy_rntuple.root") as old, uproot.open(get_output("nano_dy_rntuple.root")) as new:
        assert new.classname_of("Events") == "ROOT::RNTuple"
        assert new.file.uuid != old.file.uuid
        before, after = old["Events"].arrays(), new["Events"].arrays()
        assert all(arrays_equal(before[name], after[name]) for name in before.fields)
        assert all(new["Events"][field.name].typename == field.typename for field in old["Events"].fields)
    assert arrays_equal(open_nanoevents(get_output("nano_dy_rntuple.root")).Photon.r9_corr, expected)

    before, after = pq.read_table(ntuples / "nano_dy.parquet"), pq.read_table(get_output("nano_dy.parquet"))
    assert after.select(before.column_names).schema.equals(before.schema)
    assert before.schema.metadata.items() <= after.schema.metadata.items()
    before, after = ak.from_parquet(ntuples / "nano_dy.parquet"), ak.from_parquet(get_output("nano_dy.parquet"))
    assert all(arrays_equal(before[name], after[name]) for name in before.fields)
    assert arrays_equal(
        NanoEventsFactory.from_parquet(str(get_output("nano_dy.parquet"))).events().Photon.r9_corr, expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nano_dy.root", "nano_dy_rntuple.root", "nano_dy.parquet"])
def test_attach_friend_in_each_format(get_output, ntuples, name):
    events = open_nanoevents(ntuples / "nano_dy.root", entry_start=10)
    friend = get_output(name, friend=True)
    attached = flowmorph.attach_friend(events, friend, entry_start=10)
    assert arrays_equal(attached.Photon.r9_corr, open_nanoevents(get_output("nano_dy.root")).Photon.r9_corr[10:])
    assert "r9_corr" in attached.Electron.matched_photon.fields
    with pytest.raises(FlowmorphError, match="has other events"):
        flowmorph.attach_friend(events, friend)


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_tree, write_rntuple, write_parquet])
@pytest.mark.parametrize("nested", [False, True])
def test_train_and_chunked_apply_in_each_format(model, toy_files, tmp_path, write, nested):
    config = {"collection": "Photon", "features": ["r9"], "conditions": ["pt"], "steps": 10}
    files = {name: tmp_path / name for name in ("mc", "data")}
    for name, path in files.items():
        rows = read_tree(toy_files / f"{name}.root")
        branches = {field: rows[field] for field in rows.fields if field != "nPhoton"}
        if nested:
            photon_fields = [field for field in rows.fields if field.startswith("Photon_")]
            branches["Photon"] = ak.zip({field.removeprefix("Photon_"): branches.pop(field) for field in photon_fields})
        write(path, branches)
    original = {name: toy_files / f"{name}.root" for name in files}
    actual, expected = (flowmorph.train(config | source, progress=False) for source in (files, original))
    assert np.array_equal(actual.arrays["weight3"], expected.arrays["weight3"])

    output = write_output(model, files["mc"], tmp_path / "out")
    rows = ak.from_parquet(output) if write is write_parquet else read_tree(output)
    assert rows.Photon_hoe_corr.tolist() == FlowCorrector(model)(read_tree(original["mc"])).Photon_hoe_corr.tolist()


@pytest.fixture(scope="module")
def integer_model():
    mc = {"x": np.random.default_rng(0).poisson(5, 2000), "event": np.arange(2000)}
    data = {"x": np.random.default_rng(1).poisson(8, 2000), "event": np.arange(2000)}
    return train_small_model(mc, data, ["x"], steps=20)


@given(
    st.sampled_from(["f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "bool"]),
    st.sampled_from(["flat", "jagged", "fixed"]),
    st.lists(st.integers(1, 40), max_size=4),
    st.booleans(),
)
def test_ttree_output_for_any_dtype_shape_and_basket_layout(
    integer_model, tmp_path_factory, dtype, shape, basket_sizes, friend
):
    rng = np.random.default_rng(len(basket_sizes))
    entries = sum(basket_sizes)
    counts = rng.poisson(1, entries)
    counts[: sum(basket_sizes[:1])] = 0  # the first basket has no objects
    size = {"flat": entries, "jagged": counts.sum(), "fixed": (entries, 3)}[shape]
    x = rng.poisson(5, size).astype(dtype)
    rows = ak.Array({"x": ak.unflatten(x, counts) if shape == "jagged" else x, "event": np.arange(entries) + 2**62})
    directory = tmp_path_factory.mktemp("layout")
    with uproot.recreate(directory / "in.root") as file:
        tree = file.mktree("directory/tree", {name: rows[name].type.content for name in rows.fields})
        for stop, length in zip(np.cumsum(basket_sizes), basket_sizes, strict=True):
            tree.extend({name: rows[name][stop - length : stop] for name in rows.fields})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base, "CHUNK_ENTRIES", 20)
        output = write_output(integer_model, directory / "in.root", directory / "out", friend=friend, is_data=False)
    actual = read_tree(output, "directory/tree")
    assert actual.x_corr.type == rows.x.type
    assert actual.x_corr.tolist() == FlowCorrector(integer_model, is_data=False)(rows).x_corr.tolist()
    assert actual.event.tolist() == rows.event.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("collection", ["AnalysisElectrons", "AnalysisElectronsAuxDyn"])
def test_physlite_copy_has_corrected_branch(model, ntuples, tmp_path, collection):
    names = {"r9": "f1", "sieie": "topoetcone20", "hoe": "neflowisol20"}
    output = write_output(
        FlowCorrector(model, collection=collection, name_map=names), ntuples / "PHYSLITE_example.root", tmp_path
    )
    with uproot.open(output) as file:
        tree = file["CollectionTree"]
        rows = {
            name: tree[f"AnalysisElectronsAuxDyn.{names.get(name, name)}"].array()
            for name in (*model.header.inputs, "phi")
        }
        actual = tree["AnalysisElectronsAuxDyn.f1_corr"].array()
    assert arrays_equal(ak.num(actual), ak.num(rows["r9"]))
    assert not arrays_equal(actual, rows["r9"])


@pytest.mark.parametrize("end", [2_000_000_000, 5_000_000_000], ids=["crossing 2 GB", "5 GB"])
def test_copy_of_uproot_file_beyond_2gb(model, tmp_path, end, monkeypatch):
    """The input and its copy are sparse files, so they use little disk space."""
    if OLD_UPROOT and end > 3e9:
        pytest.skip("this uproot damages the streamers that it writes beyond 2 GB")
    photons = toy.photons(50_000, 0, 1)
    with uproot.recreate(tmp_path / "big.root") as file:
        file.file._cascading.freesegments.allocate(end - 1_050_000)
        columns = {name: photons[name] for name in model.header.inputs}
        file.mktree("Events", dict.fromkeys(columns, "f4")).extend(columns)
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: subprocess.run(["cp", source, target], check=True))
    output = write_output(model, tmp_path / "big.root", tmp_path / "out", is_data=False)
    assert (tmp_path / "big.root").stat().st_size < end < output.stat().st_size
    assert arrays_equal(read_tree(output).hoe_corr, FlowCorrector(model).correct(photons)["hoe"])


def read_with_root(path, tree, branches, friend=""):
    return json.loads(run_root("python", ROOT_SCRIPTS / "read.py", path, tree, friend, *branches))


@pytest.mark.root
@pytest.mark.parametrize("name", [*TREES, "nano_dy_rntuple.root"])
def test_root_and_uproot_read_same_values(get_output, ntuples, tmp_path, name):
    tree = TREES.get(name, ["Events"])[0]
    with uproot.open(get_output(name)) as file:
        expected = {branch: file[tree][branch].array().tolist() for branch in list_new_branches(file[tree])}
    assert len(expected) == 3
    assert read_with_root(get_output(name), tree, expected) == expected
    run_root("hadd", "-v", "0", "-fk", tmp_path / "twice.root", get_output(name), get_output(name))
    assert read_with_root(tmp_path / "twice.root", tree, expected) == {
        key: 2 * value for key, value in expected.items()
    }
    if name in TREES:
        with uproot.open(get_output(name)) as file:  # a friend's branches have the names of the copy's leaves
            expected = {get_leaf_name(file[tree][branch]): values for branch, values in expected.items()}
        assert read_with_root(ntuples / name, tree, expected, get_output(name, friend=True)) == expected
