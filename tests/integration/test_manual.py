"""The tutorials run as written and give the results that they state, and the API reference is complete."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from coffea.nanoevents import NanoAODSchema
from support.paths import REPOSITORY

import flowmorph
from flowmorph import cli, processors

DOCS = REPOSITORY / "docs"
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def run_tutorial(tmp_path, monkeypatch):
    """A function that runs a page's code blocks in an empty directory, and returns its Python variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(NanoAODSchema, "warn_missing_crossrefs", True)  # a tutorial changes it, and this restores it

    def run_page(page):
        variables = {}
        for language, text in CODE_BLOCK.findall((DOCS / page).read_text("utf-8")):
            if language == "python":
                exec(compile(text, page, "exec"), variables)  # noqa: S102
            elif language == "yaml":
                Path("config.yaml").write_text(text)
            else:
                for program, *arguments in map(shlex.split, text.splitlines()):
                    assert (program, cli.main(arguments)) == ("flowmorph", 0)
        return variables

    return run_page


@pytest.mark.slow
def test_correction_tutorial_gives_documented_results(run_tutorial):
    variables = run_tutorial("tutorial-correcting.md")
    header = flowmorph.Correction.from_file("photons.safetensors").header
    assert header.get_feature("ecalIso").masses == (0,)
    assert [coordinate.feature for coordinate in header.coordinates if coordinate.kind == "mode"] == ["sieie"]
    assert '"verdict": "closes"' in Path("report/metrics.json").read_text()
    assert variables["data"].r9_corr.tolist() == variables["data"].r9.tolist()
    assert abs(variables["after"] - variables["target"]) < abs(variables["before"] - variables["target"]) / 2
    assert variables["written"].Photon_r9_corr.tolist() == variables["mc"].r9_corr.tolist()
    assert {"Photon_r9_corrUp", "Photon_r9_corrDown"} < set(variables["written"].fields)


@pytest.mark.slow
def test_jet_tutorial_gives_documented_results(run_tutorial):
    variables = run_tutorial("tutorial-jets.md")
    np.testing.assert_allclose(variables["total"].pt, [400, 800, 1600], rtol=1e-4)
    np.testing.assert_allclose(variables["total"].mass, 172.5, rtol=1e-3)
    for metric in ("w1m_all", "auc"):
        before, after = (variables[name].values[metric].value for name in ("before", "after"))
        ideal = 0.5 if metric == "auc" else variables["after"].floors[metric].value
        assert after - ideal < (before - ideal) / 2
    assert Path("scores/index.html").exists()


def test_api_reference_lists_all_public_names():
    pages = "".join(path.read_text("utf-8") for path in (DOCS / "api").glob("*.md"))
    documented_names = re.findall(r"^\.\. auto\w+:: (?:\w+\.)*(\w+)", pages, re.MULTILINE)
    assert {*flowmorph.__all__, *processors.__all__} <= set(documented_names)
