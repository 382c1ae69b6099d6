"""The command line, the demo, and the scripts that users copy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import torch
import uproot
import xgboost
from support.helpers import arrays_equal, read_tree, write_tree
from support.paths import REPOSITORY

from flowmorph import FlowCorrector, FlowmorphError, read_jets, toy
from flowmorph.cli import main
from flowmorph.demo import run_demo

CONFIG = """mc: {files: [mc.root], weight: genWeight}
data: {files: [data.root]}
collection: Photon
features: [r9, hoe]
conditions: [pt, eta, Rho_fixedGridRhoFastjetAll]
steps: 30
"""


@pytest.fixture
def working_directory(toy_files, model_file, tmp_path, monkeypatch):
    shutil.copytree(toy_files, tmp_path, dirs_exist_ok=True)
    shutil.copy(model_file, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_script(name, *arguments):
    command = [sys.executable, REPOSITORY / name, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("working_directory")
def test_cli_trains_inspects_applies_and_validates(capsys):
    Path("c.yaml").write_text(CONFIG)
    assert main(["train", "c.yaml", "-o", "m.safetensors"]) == 0
    assert "effective rows" in capsys.readouterr().err
    assert main(["inspect", "m.safetensors"]) == 0
    assert main(["apply", "m.safetensors", "mc.root", "data.root", "-o", "out"]) == 0
    assert main(["validate", "m.safetensors", "c.yaml", "-o", "report"]) == 0
    assert {"auc_before", "auc_after"} <= set(json.loads(Path("report/metrics.json").read_text()))
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in ("point masses at 0", "corrected as simulation", "unchanged as real data"))
    assert arrays_equal(read_tree("out/mc.root"), FlowCorrector.from_file("m.safetensors")(read_tree("mc.root")))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mc.root", "mcc.root", "mcc.root'. Did you mean 'mc.root'"),
        ("mc.root", "dy/*.root", "no file matches"),
        ("steps: 30", "tree: Event", "no tree 'Event'. Did you mean 'Events'"),
        ("hoe]", "hoee]", "Photon has no field 'hoee'. Did you mean 'hoe'"),
        ("genWeight", "genweight", "Did you mean 'genWeight'"),
        ("steps", "step", "unknown key 'step'. Did you mean 'steps'"),
        ("steps: 30", "cut: pt < 0", "the selection is empty"),
    ],
)
@pytest.mark.usefixtures("working_directory")
def test_cli_train_reports_invalid_config(capsys, old, new, message):
    Path("c.yaml").write_text(CONFIG.replace(old, new))
    assert main(["train", "c.yaml", "-o", "m.safetensors"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("m.safetensors").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photon.safetensors mc.root", "Did you mean 'photons.safetensors'"),
        ("mc.root mc.root", "mc.root is damaged or not a model"),
        ("photons.safetensors mc.root dat.root", "Did you mean 'data.root'"),
        ("photons.safetensors mc.root --tree events", "Did you mean 'Events'"),
        ("photons.safetensors mc.root --name-map pt=ptt", "Did you mean 'pt'"),
        pytest.param(
            "photons.safetensors mc.root --device cuda",
            "'cuda' is not available",
            marks=pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU"),
        ),
    ],
)
@pytest.mark.usefixtures("working_directory")
def test_cli_apply_reports_invalid_argument(capsys, arguments, message):
    assert main(["apply", *arguments.split(), "-o", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


def test_cli_help_does_not_import_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "flowmorph", "--help"], capture_output=True, text=True, check=False
    )
    assert "inspect" in process.stdout
    assert "numpy" not in process.stderr


@pytest.mark.slow
def test_demo(tmp_path):
    report_path = run_demo(tmp_path, event_count=3000, progress=False)
    assert "ecalIso" in report_path.read_text(encoding="utf-8")
    assert len(read_jets(tmp_path / "top_jets.hdf5")) == 10_000
    assert (tmp_path / "before_after.png").read_bytes().startswith(b"\x89PNG")

    corrected = read_tree(tmp_path / "corrected" / "mc.root")
    expected = ak.mean(read_tree(tmp_path / "data.root").Photon_ecalIso == 0)
    before = ak.mean(corrected.Photon_ecalIso == 0)
    after = ak.mean(corrected.Photon_ecalIso_corr == 0)
    assert abs(after - expected) < abs(before - expected) / 2

    (tmp_path / "config.yaml").write_text("a user's file")
    with pytest.raises(FlowmorphError, match="not the demo's"):
        run_demo(tmp_path)


@pytest.mark.slow
def test_numpy_example_approaches_data():
    lines = run_script("examples/numpy_arrays.py").splitlines()
    simulation, corrected, data = (float(line.split()[-1]) for line in lines)
    assert abs(corrected - data) < abs(simulation - data) / 4


@pytest.mark.slow
def test_jet_example_prints_plausible_mass():
    assert 110 < float(run_script("examples/top_jets.py").split()[-2]) < 150


def write_z_events(path, is_data):
    """Write back-to-back electrons with the Z mass, and the same objects as photons."""
    event_count = 1500
    shape = (event_count, 2)
    photons = toy.photons(2 * event_count, 3 if is_data else 0, seed=int(is_data))
    objects = {name: values.reshape(shape) for name, values in photons.items()}
    rho = objects.pop("rho")[:, 0]
    objects["eta"][:, 1] = objects["eta"][:, 0]
    objects["phi"][:, 1] = objects["phi"][:, 0] + np.pi
    objects["pt"] = np.random.default_rng(int(is_data)).normal(45.6, 2, shape).astype("f4")
    electron_fields = {
        "mass": np.zeros(shape, "f4"),
        "charge": np.tile([1, -1], (event_count, 1)),
        "cutBased": np.full(shape, 4),
    }
    branches = {
        "run": np.full(event_count, 300_001 if is_data else 1),
        "luminosityBlock": np.ones(event_count, int),
        "event": np.arange(event_count),
        "Rho_fixedGridRhoFastjetAll": rho,
        "Electron": ak.from_regular(ak.zip(objects | electron_fields)),
        "Photon": ak.from_regular(ak.zip(objects)),
    }
    if not is_data:
        branches["genWeight"] = np.ones(event_count, "f4")
    write_tree(path, branches)


@pytest.mark.slow
def test_tag_and_probe_correction_improves_photon_id_efficiency(working_directory):
    write_z_events(working_directory / "z_mc.root", is_data=False)
    write_z_events(working_directory / "z_data.root", is_data=True)
    Path("z.json").write_text(json.dumps({name: {"files": {f"z_{name}.root": "Events"}} for name in ("mc", "data")}))
    run_script("processors/tag_and_probe.py", "z.json", "-o", "probes")
    assert 2900 < sum(len(read_tree(path)) for path in Path("probes/mc").iterdir()) <= 3000
    assert main(["train", "probes/config.yaml", "-o", "probes.safetensors", "-q"]) == 0

    photons = toy.photons(3000, 0, 1)
    matrix = xgboost.DMatrix(np.c_[photons["r9"], photons["pt"]], photons["r9"] > 0.945, feature_names=["r9", "pt"])
    xgboost.train({"objective": "binary:logistic"}, matrix, 5).save_model("id.json")
    run_script("processors/photon_id.py", "z.json", "probes.safetensors", "id.json", "-o", "id.root")
    with uproot.open("id.root") as file:
        passing = {
            key: file[key].values()[25:].sum()
            for key in ("mc/id_before", "mc/id_after", "data/id_before", "data/id_after")
        }
    assert passing["data/id_before"] == passing["data/id_after"]
    expected = passing["data/id_after"]
    assert abs(passing["mc/id_after"] - expected) < abs(passing["mc/id_before"] - expected) / 3


@pytest.mark.slow
@pytest.mark.dask
@pytest.mark.usefixtures("working_directory")
def test_site_run_writes_corrected_fileset():
    pytest.importorskip("distributed")
    fileset = {name: {"files": {f"{name}.root": "Events"}, "metadata": {"kind": "photons"}} for name in ("mc", "data")}
    Path("f.json").write_text(json.dumps(fileset))
    assert "2 files written" in run_script("processors/site_run.py", "f.json", "{kind}.safetensors", "-o", "out")
    (path,) = json.loads(Path("out/corrected_fileset.json").read_text())["mc"]["files"]
    assert "Photon_r9_corr" in read_tree(path).fields
