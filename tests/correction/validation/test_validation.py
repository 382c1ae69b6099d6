"""The report, its classifier two-sample test, and its histograms over a fileset."""

import json
import shutil
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
import uproot
import xgboost
from coffea.nanoevents import NanoAODSchema
from coffea.processor import IterativeExecutor, Runner
from scipy.special import ndtr
from scipy.stats import mannwhitneyu
from support.helpers import train_small_model, write_tree

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.correction.validation import binning
from flowmorph.demo import write_toy_nanoaod
from flowmorph.processors import CorrectionHistograms
from flowmorph.stats.two_sample import compute_roc, round_mantissa, run_two_sample_test

MARKUP_NAME = "<b>$x_1^$/é"


def generate_sample(is_data, seed, row_count=10_000):
    rng = np.random.default_rng(seed)
    c = rng.normal(0.2 * is_data, 1, row_count)
    return {
        "c": c,
        MARKUP_NAME: rng.normal(0.4 * is_data + 0.5 * c),
        "iso": np.where(rng.random(row_count) < 0.5 - 0.2 * is_data, 0, rng.exponential(1, row_count)),
        "flag": rng.random(row_count) < 0.3,
        "other": rng.random(row_count),
    }


@pytest.fixture(scope="module")
def trained_model():
    return train_small_model(
        generate_sample(0, 1, 40_000),
        generate_sample(1, 2, 40_000),
        [MARKUP_NAME, "iso", "flag"],
        ["c"],
        steps=600,
        replicas=2,
    )


@pytest.fixture(scope="module")
def report_directory(trained_model, tmp_path_factory):
    report_directory = tmp_path_factory.mktemp("report")
    isolation = generate_sample(0, 1)["iso"]
    matrix = xgboost.DMatrix(isolation[:, None], isolation > 1, feature_names=["iso"])
    xgboost.train({"objective": "binary:logistic"}, matrix, 3).save_model(report_directory / "id.json")
    derived = {
        "<i>sum": {"expression": "iso + other", "cuts": 1},
        "id": {"classifier": report_directory / "id.json", "cuts": [0.5]},
        "custom": {"function": lambda columns: columns["iso"] + columns["other"], "inputs": ["other"], "cuts": [1]},
    }
    flowmorph.validate(
        trained_model,
        {"derived": derived},
        report_directory,
        mc=generate_sample(0, 3),
        data=generate_sample(1, 4),
        style="CMS",
        label="$_",
    )
    return report_directory


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_page_is_self_contained_and_escapes_names(report_directory):
    page = PageParser((report_directory / "index.html").read_text(encoding="utf-8"))
    assert MARKUP_NAME in page.text
    assert not {"b", "i", "script", "link"} & {tag for tag, _ in page.tags}
    images = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    links = [report_directory / attributes["href"] for tag, attributes in page.tags if tag == "a"]
    anchors = [link.name for link in links if link.name.startswith("#")]
    assert anchors == [f"#{attributes['id']}" for tag, attributes in page.tags if tag == "h2"]
    links = [link for link in links if link.name not in anchors]
    assert all(source.startswith("data:image/png") for source in images)
    assert len(links) == 2 * len(images) == 2 * 15
    assert sorted(links) == sorted((report_directory / "figures").iterdir())
    assert matplotlib.rcParams["xtick.direction"] == "out"


@pytest.mark.slow
def test_metrics_of_correct_model(report_directory):
    metrics = json.loads((report_directory / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert metrics["closes"]
    assert metrics["auc_before"] > 0.6
    assert metrics["auc_after"] == pytest.approx(0.5, abs=0.02)
    assert metrics["features"]["iso"]["share_leaving_a_mass"] == pytest.approx(0.2, abs=0.02)
    assert metrics["conditions"]["c"]["before"]["p_value"] < 1e-6 < metrics["conditions"]["c"]["after"]["p_value"]
    assert metrics["derived"]["custom"]["efficiencies"] == metrics["derived"]["<i>sum"]["efficiencies"]
    (efficiency,) = metrics["derived"]["id"]["efficiencies"]
    for stage, fraction in {"before": 0.5, "down": 0.6, "after": 0.7, "data": 0.7, "up": 0.8}.items():
        assert efficiency[stage]["value"] == pytest.approx(fraction * np.exp(-1), abs=0.02)
    assert 0 < efficiency["replica_error"] < 0.02


@pytest.mark.slow
def test_histograms_file_has_all_stages(report_directory):
    with uproot.open(report_directory / "histograms.root") as file:
        zero_count, continuous_count = file["feature/iso/data_masses"].values()
        assert zero_count == pytest.approx(3000, abs=150)
        assert file["feature/iso/data"].values(flow=True).sum() == pytest.approx(continuous_count)
        assert {"feature/iso/up", "feature/iso/replica1", "condition/c/after"} <= set(file.keys(cycle=False))


@pytest.mark.slow
def test_wrong_correction_fails_and_names_feature(trained_model):
    data = generate_sample(1, 4)
    report = flowmorph.validate(trained_model, mc=generate_sample(0, 3), data=data | {"iso": data["iso"] * 1.4})
    assert "does not close" in report.verdict
    assert report.metrics["worst_features"][0] == "iso"
    assert report.metrics["features"]["iso"]["feature_significance"] > 3
    assert report.figure("feature iso").axes[-1].get_xlabel() == "iso"


@pytest.mark.slow
def test_cutflow_counts_training_rows_of_renamed_or_cut_file(tmp_path):
    files = {
        name: write_tree(tmp_path / f"{name}.root", {"c": columns["c"], "iso": columns["iso"]})
        for name, columns in (("mc", generate_sample(0, 1)), ("data", generate_sample(1, 2)))
    }
    model = flowmorph.train(files | {"features": "iso", "conditions": "c", "steps": 20}, progress=False)
    held_out_count = model.header.provenance["samples"]["mc"]["other_part"]
    assert held_out_count == pytest.approx(1000, abs=100)

    def count_held_out_rows(mc, **settings):
        cutflow = flowmorph.validate(model, files | {"mc": mc} | settings).metrics["samples"]["mc"]
        return cutflow["selected"] - cutflow["other_part"]

    new_file = write_tree(tmp_path / "fresh.root", {name: generate_sample(0, 3)[name] for name in ("c", "iso")})
    renamed_file = shutil.copy(files["mc"], tmp_path / "renamed.root")
    assert count_held_out_rows([renamed_file, new_file]) == held_out_count + 10_000
    assert count_held_out_rows(files["mc"], cut="c > 0") == pytest.approx(held_out_count / 2, abs=60)
    with pytest.raises(FlowmorphError, match="the config's features are"):
        count_held_out_rows(new_file, features=["c"], conditions=[])


@pytest.mark.slow
def test_training_file_is_recognised_if_cut_removes_hashed_rows(monkeypatch):
    monkeypatch.setattr("flowmorph.correction.samples.holdout.MAX_HASHES_PER_FILE", 1)
    mc, data = generate_sample(0, 1), generate_sample(1, 2)
    model = train_small_model(mc, data, ["iso"], ["c"], steps=20)
    for cut in ("other < 0.5", "other >= 0.5"):
        cutflow = flowmorph.validate(model, {"cut": cut}, mc=mc, data=data).metrics["samples"]["mc"]
        assert cutflow["other_part"] > 0.85 * cutflow["selected"]


@pytest.mark.slow
def test_report_overwrites_only_report_files(trained_model, report_directory, tmp_path):
    (tmp_path / "metrics.json").write_text("a user's file")
    with pytest.raises(FlowmorphError, match="no part of a flowmorph report"):
        flowmorph.validate(trained_model, None, tmp_path, mc=generate_sample(0, 3), data=generate_sample(1, 4))
    copied_directory = shutil.copytree(report_directory, tmp_path / "again")
    (copied_directory / "figures" / "custom.png").touch()
    flowmorph.validate(
        trained_model, None, copied_directory, mc=generate_sample(0, 3, 300), data=generate_sample(1, 4, 300)
    )
    assert [path.name for path in (copied_directory / "figures").glob("*custom*")] == ["custom.png"]


def test_auc_equals_mann_whitney_and_weights_cancel():
    rng = np.random.default_rng(0)
    score, is_data = rng.integers(0, 20, 500) + np.arange(500) // 200, np.arange(500) >= 200
    expected = mannwhitneyu(score[is_data], score[~is_data]).statistic / (200 * 300)
    assert compute_roc(score, is_data, np.ones(500))[0] == pytest.approx(expected)
    padded = np.r_[score, 50, 50], np.r_[is_data, False, False], np.r_[np.ones(500), 7, -7]
    assert compute_roc(*padded)[0] == pytest.approx(expected)


@pytest.mark.parametrize("bits", [6, 10])
def test_classifier_ignores_rounding_and_negative_weights(bits):
    p_values = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        mc, data = rng.normal(10, 0.2, (2, 2, 4000)).astype(np.float32)
        p_values.append(
            run_two_sample_test(
                mc, round_mantissa(data, bits), rng.choice([-1e5, 1e5], 4000, p=[0.2, 0.8]), np.ones(4000)
            ).p_value
        )
    assert min(p_values) > 0.01


def test_classifier_detects_correlation():
    mc, data = np.random.default_rng(0).normal(size=(2, 2, 10_000))
    data[1] = 0.3 * data[0] + np.sqrt(1 - 0.3**2) * data[1]
    assert run_two_sample_test(mc, data, np.ones(10_000), np.ones(10_000)).p_value < 1e-6


@pytest.mark.parametrize(
    ("values", "logarithmic", "limits"),
    [
        (np.random.default_rng(0).lognormal(0, 1.5, 50_000), True, (0.005, 200)),
        (np.random.default_rng(0).standard_cauchy(50_000), False, (-20, 20)),
    ],
)
def test_axis_truncates_heavy_tails(values, logarithmic, limits):
    axis = binning.build_axis(np.quantile(values, ndtr(binning.SCORES))[None], 40)
    assert (axis.transform is not None) == logarithmic
    assert limits[0] < axis.edges[0] < np.quantile(values, 0.1) < np.quantile(values, 0.9) < axis.edges[-1] < limits[1]


@pytest.mark.slow
def test_processor_histograms_match_report(tmp_path):
    files = {name: tmp_path / f"{name}.root" for name in ("mc", "data", "mc2", "data2")}
    for seed, (name, path) in enumerate(files.items()):
        write_toy_nanoaod(path, 20_000, data=name.startswith("data"), seed=seed)
    rho = "Rho_fixedGridRhoFastjetAll"
    config = {
        "collection": "Photon",
        "features": ["ecalIso"],
        "conditions": ["pt", rho],
        "cut": "abs(eta) < 2",
        "steps": 400,
    }
    model = flowmorph.train(config | {"mc": files["mc"], "data": files["data"]}, progress=False)
    report = flowmorph.validate(model, config | {"mc": files["mc2"], "data": files["data2"]})

    fileset = {name: {"files": {str(files[name]): "Events"}} for name in ("mc2", "data2")}
    runner = Runner(IterativeExecutor(status=False), schema=NanoAODSchema, chunksize=7000)
    processor = CorrectionHistograms(FlowCorrector(model, variations=True))
    actual = runner(fileset, processor_instance=processor)["histograms"]
    for name, expected in report.comparisons.items():
        assert actual[name].continuum.axes == expected.continuum.axes
        for stage in expected.stages:
            np.testing.assert_allclose(
                actual[name].compute_fractions(stage)[0],
                expected.compute_fractions(stage)[0],
                atol=0.001 if stage == "data" else 0.01,
            )
        assert actual[name].compute_chi_square("after")["chi2"] < actual[name].compute_chi_square("before")["chi2"] / 2
