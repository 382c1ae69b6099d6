"""`apply` and training accept every form of coffea fileset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import uproot
from coffea.dataset_tools import DataGroupSpec
from pyarrow import parquet

import flowmorph
from flowmorph import Config, FlowmorphError, toy
from flowmorph.correction.samples.holdout import TrainingSplit
from flowmorph.correction.samples.loader import read_samples

SETTINGS = {"collection": "Photon", "features": "r9"}


@pytest.fixture(scope="module")
def files(toy_files, tmp_path_factory):
    """A directory with `data.root`, and `mc.root` with four trees of 200 to 203 entries."""
    directory = tmp_path_factory.mktemp("filesets")
    shutil.copy(toy_files / "data.root", directory)
    with uproot.recreate(directory / "mc.root") as file:
        for seed, name in enumerate(("Events", "picked", "DF_1/t", "DF_2/t")):
            branches = {"Photon_" + key: values for key, values in toy.photons(200 + seed, 0, seed).items()}
            file.mktree(name, {key: values.dtype for key, values in branches.items()}).extend(branches)
    return directory


def write_json_fileset(path):
    fileset_path = Path(path).with_name("fileset.JSON")
    fileset_path.write_text(json.dumps({"dy": {"mc.root": "picked"}}))
    return fileset_path


FORMS = {
    "DataGroupSpec": lambda path: DataGroupSpec({"dy": {"files": {path: "picked"}, "metadata": {"era": 1}}}),
    "DatasetSpecs": lambda path: dict(DataGroupSpec({"dy": {"files": {path: "picked"}}})),
    "no key files": lambda path: {"dy": {path: "picked"}},
    "path:tree": lambda path: {"dy": [f"{path}:picked"]},
    "path:tree alone": lambda path: f"{path}:picked",
    "cycle": lambda path: {"dy": {"files": {Path(path): "picked;1"}}},
    "NumPy": lambda path: {"dy": {"files": {path: "picked"}, "metadata": {"xs": np.float32(1), "n": np.arange(2)}}},
    "preload": lambda path: {"dy": {"files": [path], "treename": "picked", "preload": {"Photon_r9"}}},
    "steps": lambda path: {"dy": {"files": {path: {"object_path": "picked", "steps": np.array([[0, 201]])}}}},
    "JSON": write_json_fileset,
}


def count_read_rows(**config):
    cutflows = read_samples(Config.load(SETTINGS | config), None, None, TrainingSplit(0))[1]
    return cutflows["mc"].read, cutflows["data"].read


@pytest.mark.parametrize("form", FORMS)
def test_fileset_form_is_accepted_by_apply_and_training(model, files, tmp_path, form):
    fileset = FORMS[form](str(files / "mc.root"))
    assert flowmorph.apply(model, fileset, tmp_path, is_data=False).summary.counts.corrected == 201
    assert count_read_rows(mc={"files": fileset}, data=files / "data.root")[0] == 201


def test_config_accepts_filesets_and_tree_patterns(files):
    (files / "c.yaml").write_text("{mc: {files: {mc.root: picked}}, data: data.root, collection: Photon, features: r9}")
    assert read_samples(Config.load(files / "c.yaml"), None, None, TrainingSplit(0))[1]["mc"].read == 201
    data = {"files": files / "data.root", "tree": "Events"}
    assert count_read_rows(mc=FORMS["DataGroupSpec"](str(files / "mc.root")), data=data)[0] == 201
    assert count_read_rows(mc=files / "mc.root", data=data, tree="DF_*/t")[0] == 202 + 203


@pytest.mark.parametrize("metadata", [({"isMC": True}, {"isMC": False}), ({}, {"isData": True}), ({"isMC": 1}, {})])
def test_shared_fileset_is_split_by_sample_type(files, metadata):
    mc, data = (
        {"files": [str(files / name)], "metadata": dataset_metadata}
        for name, dataset_metadata in zip(("mc.root", "data.root"), metadata, strict=True)
    )
    both = {"dy": mc, "egamma": data}
    assert count_read_rows(mc=both, data=both) == count_read_rows(mc=files / "mc.root", data=files / "data.root")


@pytest.mark.parametrize("file_format", ["parquet", "root"])
def test_training_file_without_branches_has_no_rows(files, tmp_path, request, file_format):
    empty = tmp_path / "no_columns.parquet"
    parquet.write_table(pyarrow.table({}), empty)
    if file_format == "root":  # uproot cannot write one
        empty = request.getfixturevalue("samples") / "odd_files" / "no_branches.root"
    assert count_read_rows(mc=[empty, files / "mc.root"], data=files / "data.root")[0] == 200
    with pytest.raises(FlowmorphError, match="mc: there are no rows"):
        count_read_rows(mc=empty, data=files / "data.root")


@pytest.mark.parametrize(
    ("text", "message"),
    [("[1]", "got list"), ('{"dy": 3}', "not a coffea fileset: dy.files"), ('{"a": [], "a": []}', "'a' is repeated")],
)
def test_invalid_json_fileset_raises(model, tmp_path, text, message):
    (tmp_path / "f.json").write_text(text)
    with pytest.raises(FlowmorphError, match=message):
        flowmorph.apply(model, tmp_path / "f.json", tmp_path / "out")
