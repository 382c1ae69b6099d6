"""The analyses of docs/recipes.md."""

import json
import runpy
import sys

import pytest
import uproot
from coffea.nanoevents import NanoAODSchema
from coffea.processor import DaskExecutor, Runner, accumulate
from support.helpers import open_nanoevents
from support.paths import REPOSITORY

from flowmorph.runtime.cluster import connect


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pid_calibration", "b_tagger", "physlite"])
def test_example_approaches_truth(name, capsys):
    runpy.run_path(REPOSITORY / "examples" / f"{name}.py")
    *first_lines, simulation, corrected, truth = capsys.readouterr().out.splitlines()
    simulation, corrected, truth = (float(line.split()[-1]) for line in (simulation, corrected, truth))
    assert abs(corrected - truth) < abs(simulation - truth) / 4
    if name == "b_tagger":
        assert float(first_lines[0].split()[-1]) < 1e-5
    if name == "physlite":
        assert first_lines[0].endswith("True")


@pytest.mark.slow
@pytest.mark.dask
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_photon_analysis_is_equal_in_all_modes(era_models, era_fileset, tmp_path, monkeypatch):
    script = REPOSITORY / "processors" / "photon_analysis.py"
    analysis = runpy.run_path(script)["PhotonAnalysis"](era_models)

    def process_fileset(mode):
        outputs = []
        for name, dataset in era_fileset.items():
            events = open_nanoevents(*dataset["files"], mode, metadata={"dataset": name, **dataset["metadata"]})
            outputs.append(analysis.process(events))
        return accumulate(outputs)

    virtual, eager = process_fileset("virtual"), process_fileset("eager")
    with connect(1, None) as client:
        runner = Runner(DaskExecutor(client=client, status=False), schema=NanoAODSchema, chunksize=1000)
        assert runner(era_fileset, processor_instance=analysis) == virtual == eager

    histograms = virtual["histograms"]
    distinct_contents = {tuple(histogram.values()) for name, histogram in histograms.items() if name.startswith("dy")}
    assert len(distinct_contents) == 10  # 2 eras × 5 variations
    assert histograms["data/r9_showers_up"] == histograms["data/r9_nominal"]

    (tmp_path / "f.json").write_text(json.dumps(era_fileset))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "f.json"), str(era_models), "-o", str(tmp_path / "h.root")])
    runpy.run_path(script, run_name="__main__")
    with uproot.open(tmp_path / "h.root") as file:
        assert all(
            file[name].values().tolist() == histogram.values().tolist() for name, histogram in histograms.items()
        )
