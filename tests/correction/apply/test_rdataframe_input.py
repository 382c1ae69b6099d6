"""`FlowCorrector.define` takes the sample type from values, and resolves names as `apply` does."""

import subprocess
from pathlib import Path

import awkward as ak
import pytest
from support.exported import PYROOT
from support.helpers import read_tree, write_rntuple, write_tree
from support.paths import ROOT_SCRIPTS
from support.rdataframe import assert_equal_to_apply, requires_pyroot, run_define_jobs
from support.sample_types import NANOAOD_DATA, NANOAOD_SIMULATION, ROW_COUNT, RUN_DEPENDENT_SIMULATION, make_branches

pytestmark = [pytest.mark.root, requires_pyroot]


def test_define_detects_sample_type_of_each_file(shift_model, tmp_path, monkeypatch):
    inputs = {"mc": NANOAOD_SIMULATION, "data": NANOAOD_DATA, "run_dependent": RUN_DEPENDENT_SIMULATION}
    for seed, (name, constants) in enumerate(inputs.items()):
        write_tree(tmp_path / f"{name}.root", make_branches(seed, **constants))
        write_rntuple(tmp_path / f"{name}_rntuple.root", make_branches(seed, **constants))
    monkeypatch.setenv("INPUT_DIRECTORY", str(tmp_path))
    chain = ["mc.root", "data.root"]
    jobs = {
        "variable": {"files": [f"$INPUT_DIRECTORY/{name}" for name in chain]},
        "query": {"files": [f"{name}?authz=x" for name in chain]},
        "after_loop": {"files": chain, "before": [["Sum", "r9"]]},
        "placeholder": {"files": ["data.root"], "before": [["Define", "genWeight", "1.f"]]},
        "rntuples": {"files": ["mc_rntuple.root", "mc_rntuple.root"]},
        "one_rntuple": {"files": ["run_dependent_rntuple.root"]},
        "mixed_rntuples": {"files": ["mc_rntuple.root", "data_rntuple.root"]},
        "missing_weight": {"files": chain, "keep": ["genWeight"]},
    }
    results = run_define_jobs(
        tmp_path, {name: {"model": shift_model, "keep": ["r9"]} | job for name, job in jobs.items()}
    )
    assert "is_data=" in results.pop("mixed_rntuples")
    assert "a file lacks genWeight" in results.pop("missing_weight")
    actual = {}  # the unchanged fraction of each input file
    for name, new_columns in results.items():
        assert new_columns == ["r9_corr"], name
        events = read_tree(tmp_path / f"{name}.root")
        actual[name] = ak.mean(ak.unflatten(events.r9_corr == events.r9, ROW_COUNT), axis=1).tolist()
    expected = {"placeholder": [1], "rntuples": [0, 0], "one_rntuple": [0]}
    assert actual == expected | {name: [0, 1] for name in ("variable", "query", "after_loop")}


def test_define_resolves_names_as_apply(shift_model, tmp_path):
    script = ROOT_SCRIPTS / "names.C"
    subprocess.run([Path(PYROOT).with_name("root"), "-l", "-b", "-q", script], cwd=tmp_path, check=True)
    leaf_list = {"name_map": {"r9": "Photon.shape", "pt": "Photon.energy"}}
    options = {
        "friend": {},
        "leaf_list": leaf_list,
        "leaf": {"name_map": {"pt": "energy"}},
        "ambiguous": {"name_map": {"pt": "fCoordinates.fPt"}},
        "replace_dotted": leaf_list | {"replace": True},
        "replace_varied": {"replace": True},
    }
    common = {"model": shift_model, "files": [tmp_path / "names.root"]}
    jobs = {name: common | {"options": {"is_data": False} | values} for name, values in options.items()}
    jobs["replace_varied"]["before"] = [["Vary", "r9", "ROOT::RVecF{r9 * 1.1f}", ["up"]]]
    results = run_define_jobs(tmp_path, jobs)
    for name in ("friend", "leaf_list"):
        assert_equal_to_apply(tmp_path, name, jobs[name], results[name])
    assert "no branch named 'energy'" in results["leaf"]
    assert "'lead.fCoordinates.fPt' or 'second.fCoordinates.fPt'" in results["ambiguous"]
    assert "replace=True cannot redefine 'Photon.shape'" in results["replace_dotted"]
    assert "replace=True cannot redefine 'r9'" in results["replace_varied"]
