"""`FlowCorrector.define` in a real ROOT, compared with `flowmorph.apply` and with the coffea step."""

import awkward as ak
import numpy as np
import pytest
import uproot
from support.helpers import make_mixed_features
from support.rdataframe import assert_equal_to_apply, requires_pyroot, run_define_jobs

import flowmorph
from flowmorph import ConfigError, FlowCorrector


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    cache_home = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    return cache_home / "flowmorph"


def run_and_compare(directory, name, job):
    """Run one job in a new PyROOT process, compare it with `apply`, and return its snapshot."""
    new_columns = run_define_jobs(directory, {name: job})[name]
    return assert_equal_to_apply(directory, name, job, new_columns)


def write_flat_tree(path, is_data):
    """Write mixed feature types, a jagged branch, and the feature `smooth` under another name and unit."""
    shift = int(is_data)
    rows = make_mixed_features(3000, shift, shift)
    branches = {
        "id": np.arange(3000) + 5000 * shift,
        "w": ak.Array(np.random.default_rng(0).normal(size=(3000, 2)).tolist()),
        "Smooth": rows.pop("smooth") * 1000,
        "isData": np.full(3000, shift),
        **rows,
    }
    with uproot.recreate(path) as file:
        file.mktree("t", {name: ak.type(values).content for name, values in branches.items()}).extend(branches)
    return str(path)


def compute_variation_sums(model_file, path):
    """Return the sums of the corrected r9 that the coffea step gives, by RDataFrame's variation keys."""
    events = uproot.open(f"{path}:Events").arrays()
    corrector = FlowCorrector(model_file, variations=True)
    nominal = corrector(events)
    scaled = corrector(ak.with_field(events, events.Photon_pt * 1.25, "Photon_pt"))
    columns = {
        "nominal": nominal.Photon_r9_corr,
        "scale:up": scaled.Photon_r9_corr,
        "showers:down": nominal.Photon_r9_corrDown,
        "showers:up": nominal.Photon_r9_corrUp,
    }
    return {key: np.sum(ak.flatten(values).to_numpy(), dtype=float) for key, values in columns.items()}


@pytest.mark.root
@requires_pyroot
def test_define_equals_apply_on_real_nanoaod(model_file, ntuples, tmp_path):
    datasets = {
        "mc": ["nanoAOD_2015_CMS_Open_Data_ttbar.root"],
        "mixed": ["nano_dy.root", "nano_dy_empty.root"],
        "data": ["nano_dimuon.root"],
    }
    jobs = {}
    for threads in (0, 2):
        for name, file_names in datasets.items():
            jobs[f"{name}{threads}"] = {
                "model": model_file,
                "files": [ntuples / file_name for file_name in file_names],
                "threads": threads,
                "options": {"variations": True},
            }
    for name, new_columns in run_define_jobs(tmp_path, jobs).items():
        actual = assert_equal_to_apply(tmp_path, name, jobs[name], new_columns)
        assert ak.any(actual.Photon_r9_corrUp != actual.Photon_r9_corr) != name.startswith("data")


@pytest.mark.root
@requires_pyroot
def test_kernel_is_cached_and_interpreted_if_compiler_fails(
    model_file, toy_files, cache_directory, tmp_path, monkeypatch, capfd
):
    job = {"model": model_file, "files": [toy_files / "mc.root"]}
    run_define_jobs(tmp_path, {"compiled": job})
    (library,) = cache_directory.iterdir()
    modification_time = library.stat().st_mtime_ns
    compiled = run_and_compare(tmp_path, "cached", job)
    assert library.stat().st_mtime_ns == modification_time
    assert "interpreter" not in capfd.readouterr().err

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty_cache"))
    monkeypatch.setenv("DEPENDENCIES_OUTPUT", str(library / "dependencies"))  # GCC fails, since it cannot write that
    interpreted = run_and_compare(tmp_path, "interpreted", job)
    assert "runs in ROOT's interpreter" in capfd.readouterr().err
    assert ak.array_equal(compiled, interpreted)


@pytest.mark.root
@requires_pyroot
def test_define_with_flat_trees_categories_variations_and_threads(era_models, model_file, toy_files, tmp_path):
    flat_mc = write_flat_tree(tmp_path / "flat_mc.root", is_data=False)
    flat_data = write_flat_tree(tmp_path / "flat_data.root", is_data=True)
    name_map = {"smooth": "Smooth / 1000"}
    config = {
        "mc": {"files": [flat_mc], "name_map": name_map},
        "data": {"files": [flat_data], "name_map": name_map},
        "features": ["smooth", "three", "count", "flag"],
        "conditions": ["c", "w[1]"],
        "steps": 100,
        "tree": "t",
    }
    flowmorph.train(config, progress=False).save(tmp_path / "flat.safetensors")

    mc, data = toy_files / "mc.root", toy_files / "data.root"
    flat_job = {"model": tmp_path / "flat.safetensors", "tree": "t", "keep": ["id"]}
    jobs = {
        "simulated": flat_job | {"files": [flat_mc], "options": {"apply_to": "count % 3 != 0"}},
        "real": flat_job | {"files": [flat_data]},
        "both": flat_job | {"files": [flat_mc, flat_data]},
        "missing": flat_job | {"tree": "Events", "files": [mc]},
        "chain": {
            "model": str(era_models).format(era=2022),
            "files": [mc, data],
            "keep": ["run", "event"],
            "threads": 2,
        },
        "varied": {
            "model": model_file,
            "files": [mc],
            "options": {"systematic": "showers", "replace": True},
            "vary": "Photon_r9",
            "threads": 2,
        },
    }
    results = run_define_jobs(tmp_path, jobs)
    snapshots = {
        name: assert_equal_to_apply(tmp_path, name, jobs[name], results[name])
        for name in ("simulated", "real", "both", "chain")
    }
    for name, path, min_fraction in (("simulated", flat_mc, 0.6), ("real", flat_data, 0)):
        changed_fraction = np.mean(snapshots[name].Smooth_corr != uproot.open(f"{path}:t")["Smooth"].array())
        assert min_fraction <= changed_fraction <= 1.2 * min_fraction
    assert "no branch named" in results["missing"]
    assert results["varied"] == pytest.approx(compute_variation_sums(model_file, mc), rel=1e-8)
    assert len(set(results["varied"].values())) == 4


def test_define_raises_without_rdataframe(model):
    with pytest.raises(ConfigError, match="expected an RDataFrame"):
        FlowCorrector(model).define({"r9": [1.0]})
