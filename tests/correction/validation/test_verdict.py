"""The three verdicts, the regions that a report names, and the transfer check."""

import json
import re

import awkward as ak
import numpy as np
import pytest
from support.helpers import train_small_model

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.report.page import Page
from flowmorph.stats.two_sample import round_mantissa

ROW_COUNT = 10_000


def generate_sample(is_data, seed, row_count=ROW_COUNT):
    rng = np.random.default_rng([seed, is_data])
    pt = 25 * rng.random(row_count) ** (-1 / 3)
    eta = rng.uniform(-2.5, 2.5, row_count)
    era = rng.choice(4, row_count, p=[0.5, 0.02, 0.28, 0.2])
    x, y = rng.normal([[0.3 * is_data], [0]], 1, (2, row_count))
    return {"pt": pt, "eta": eta, "era": era, "x": x, "y": y + np.log(pt / 25), "other": rng.normal(size=row_count)}


@pytest.fixture(scope="module")
def model():
    return train_small_model(generate_sample(0, 1), generate_sample(1, 1), ["x", "y"], ["pt", "eta", "era"], replicas=2)


def get_finding_texts(report):
    return [finding["text"] for finding in report.metrics["worst_places"]]


@pytest.mark.parametrize("row_count", [ROW_COUNT, pytest.param(15 * ROW_COUNT, marks=pytest.mark.slow)])
def test_correct_model_closes_at_any_sample_size(model, row_count):
    metrics = flowmorph.validate(
        model, mc=generate_sample(0, 2, row_count), data=generate_sample(1, 2, row_count)
    ).metrics
    assert (metrics["verdict"], metrics["closes"], metrics["worst_places"]) == ("closes", True, [])
    assert metrics["training_noise_factor"] == pytest.approx(1 + row_count / (0.9 * ROW_COUNT), rel=0.05)
    assert 0.05 < metrics["smallest_visible_shift_sigma"] < 0.09, (
        "the training's statistical error limits the sensitivity"
    )


@pytest.mark.parametrize(
    ("select", "change", "pattern"),
    [
        (
            lambda columns: abs(abs(columns["eta"]) - 1.5) < 0.06,
            lambda x: x - 1.4,
            r"1\.[345] sigma high for 1.44 < \|eta\| <= 1.56",
        ),
        (lambda columns: columns["pt"] > 120, lambda x: x + 1.5, r"1(\.\d)? sigma low for pt > 1[12]\d"),
        (lambda columns: columns["era"] == 1, lambda x: x + 1, r"\S+ sigma low for era = 1$"),
        (
            lambda columns: (columns["pt"] > 50) & (columns["eta"] > 1.5),
            lambda x: x + 1,
            r"\S+ sigma low for pt > (49|50).* eta > 1\.[456]",
        ),
        (lambda columns: columns["eta"] < -2, lambda x: 2 * x - 0.3, r"\d\d% too narrow for eta <= -(1\.9|2)"),
    ],
)
def test_mismodelled_region_is_named_and_plotted(model, select, change, pattern):
    data = generate_sample(1, 2)
    data["x"] = np.where(select(data), change(data["x"]), data["x"])
    report = flowmorph.validate(model, mc=generate_sample(0, 2), data=data)
    assert report.metrics["verdict"] == "does not close"
    assert re.match(f"x is {pattern}", get_finding_texts(report)[0])
    assert get_finding_texts(report)[0] in report.verdict
    assert not any(text.startswith("y") for text in get_finding_texts(report))
    assert report.figure("place 1").axes[-1].get_ylabel() in ("Median of x", "Quantiles of x")


@pytest.mark.slow
def test_mismodelled_derived_quantity_fails(model):
    """`other` is no input of the model, so only the derived quantity shows its correlation with x in data."""
    mc, data = generate_sample(0, 2), generate_sample(1, 2)
    data["other"] = 0.5 * (data["x"] - 0.3) + np.sqrt(0.75) * data["other"]
    report = flowmorph.validate(model, {"derived": {"mass": {"expression": "x - other"}}}, mc=mc, data=data)
    assert report.metrics["verdict"] == "does not close"
    assert {finding["quantity"] for finding in report.metrics["worst_places"]} == {"mass"}


@pytest.mark.slow
def test_constraint_is_inferred_from_data_alone():
    def generate_nested_cones(is_data, seed):
        columns = generate_sample(is_data, seed)
        inner, ring = np.random.default_rng([seed, is_data, 1]).exponential(
            [[1 + 0.3 * is_data], [0.3]], (2, ROW_COUNT)
        )
        return columns | {"x": inner, "y": inner + ring}

    unconstrained_model = train_small_model(
        generate_nested_cones(0, 1), generate_nested_cones(1, 1), ["x", "y"], ["pt"], relations={"x": [], "y": []}
    )
    report = flowmorph.validate(unconstrained_model, mc=generate_nested_cones(0, 1), data=generate_nested_cones(1, 1))
    assert re.search(
        "% of objects violate a constraint that holds in data: (x <= y|y >= x)", get_finding_texts(report)[0]
    )
    assert {report.figure("place 1").axes[0].get_xlabel(), report.figure("place 1").axes[0].get_ylabel()} == {"x", "y"}


@pytest.mark.slow
def test_training_rows_can_fail_but_not_confirm_closure():
    def generate_with_crack(is_data):
        columns = generate_sample(is_data, 1)
        return columns | {"x": columns["x"] - 1.5 * is_data * (abs(columns["eta"] - 1) < 0.04)}

    mc, data = generate_with_crack(0), generate_with_crack(1)
    untrained_model = train_small_model(mc, data, ["x"], ["eta"], steps=1, test_fraction=0.02)
    report = flowmorph.validate(untrained_model, mc=mc, data=data)
    assert report.metrics["samples"]["data"]["used"] < 300
    assert re.search(r"high for 0\.9\d* < eta <= 1\.0", get_finding_texts(report)[0])

    mc, data = generate_sample(0, 1), generate_sample(1, 1)
    correct_model = train_small_model(mc, data, ["x"], ["eta"], test_fraction=0)
    metrics = flowmorph.validate(correct_model, mc=mc, data=data).metrics
    assert (metrics["verdict"], metrics["rows_are_unseen"]) == ("inconclusive", False)


def test_verdict_is_inconclusive_without_power(model):
    report = flowmorph.validate(model, mc=generate_sample(0, 2, 150), data=generate_sample(1, 2, 150))
    assert (report.metrics["verdict"], report.metrics["closes"]) == ("inconclusive", False)
    assert report.metrics["smallest_visible_shift_sigma"] > 0.3
    assert "uncorrected simulation passes" in report.verdict


@pytest.mark.parametrize("outlier_count", [0, 3])
@pytest.mark.slow
def test_verdict_is_inconclusive_if_excluded_fraction_is_large(model, outlier_count):
    """A few outliers in data widen the common range, but allow no comparison there."""
    mc, data = generate_sample(0, 2, 3 * ROW_COUNT), generate_sample(1, 2)
    mc["pt"][: int(2.4 * ROW_COUNT)] += 5000
    data["pt"][:outlier_count] = 9000
    report = flowmorph.validate(model, mc=mc, data=data)
    assert report.metrics["verdict"] == "inconclusive"
    assert re.search("(79|80)% of the simulation could not be compared", report.verdict)


@pytest.mark.slow
def test_model_closes_with_rounded_data_and_negative_weights(model):
    mc, data = generate_sample(0, 2, 2 * ROW_COUNT), generate_sample(1, 2)
    mc["w"] = np.where(mc["other"] > 1, -3e4, 3e4)
    data |= {name: round_mantissa(data[name], 7) for name in ("x", "y")}
    assert flowmorph.validate(model, {"mc": {"weight": "w"}}, mc=mc, data=data).metrics["closes"]


@pytest.mark.slow
def test_two_reports_share_a_page(model, tmp_path):
    report, page, histograms = flowmorph.validate(model, mc=generate_sample(0, 2, 500)), Page("Both"), {}
    for name in ("barrel", "endcap"):
        page.add_chapter(name)
        histograms |= report.add_to_page(page, name)
    page.write(tmp_path, {}, histograms)
    assert {"barrel/feature/x/after", "endcap/feature/x/after"} <= histograms.keys()
    assert len(list(tmp_path.glob("figures/*.png"))) == 2 * len(report.figure_names)
    text = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert re.findall('href="#(.*?)"', text) == re.findall('<h2 id="(.*?)"', text)


def test_transfer_check_reports_shifts_and_efficiencies(model, tmp_path):
    derived = {"id": {"expression": "x", "cuts": [0]}}
    flowmorph.validate(model, {"derived": derived}, tmp_path, mc=generate_sample(0, 2))
    metrics = json.loads((tmp_path / "metrics.json").read_text(), parse_constant=pytest.fail)
    assert not metrics["closes"]
    assert metrics["share_outside_training"] < 0.02
    assert metrics["features"]["x"]["mean_move_sigma"] == pytest.approx(0.3, abs=0.04)
    assert len(metrics["features"]["x"]["efficiencies"]) == 3
    (efficiency,) = metrics["derived"]["id"]["efficiencies"]
    assert efficiency["change"]["value"] == pytest.approx(0.118, abs=0.02)
    assert efficiency["change"]["error"] == pytest.approx(np.sqrt(0.118 * 0.882 / ROW_COUNT), rel=0.15)
    assert efficiency["down"]["value"] < efficiency["after"]["value"] < efficiency["up"]["value"]
    assert 0 < efficiency["replica_error"] < 0.03


@pytest.mark.slow
def test_transfer_check_detects_reversed_correlation():
    def generate_correlated(is_data, seed, b_sign=1, y_sign=1):
        a, b, y = np.random.default_rng([seed, is_data]).normal(size=(3, ROW_COUNT))
        return {"a": a, "b": b_sign * 0.95 * a + 0.31 * b, "y": y_sign * 0.95 * a + 0.31 * y + 0.1 * is_data}

    model = train_small_model(generate_correlated(0, 1), generate_correlated(1, 1), ["y"], ["a", "b"])
    for signs, reason in (((-1, 1), "the conditions did not occur together"), ((1, -1), "y is unlike")):
        report = flowmorph.validate(model, mc=generate_correlated(0, 2, *signs))
        assert report.metrics["share_outside_training"] > 0.4
        assert f"because {reason}" in report.verdict
    assert flowmorph.validate(model, mc=generate_correlated(0, 2)).metrics["share_outside_training"] < 0.02
    shifted = generate_correlated(0, 2) | {"w": np.where(np.arange(ROW_COUNT) < ROW_COUNT / 2, 4, 1)}
    shifted["a"][: ROW_COUNT // 2] += 100
    fraction = flowmorph.validate(model, {"mc": {"weight": "w"}}, mc=shifted).metrics["share_outside_training"]
    assert fraction == pytest.approx(0.8, abs=0.01)


@pytest.mark.slow
def test_validate_uses_collection_names_and_cut_of_corrector(model):
    def build_events(columns):
        renamed = {{"x": "X", "pt": "PT"}.get(name, name): values for name, values in columns.items()}
        return ak.Array({"Electron": ak.unflatten(ak.zip(renamed), 2)})

    mc, data = generate_sample(0, 2), generate_sample(1, 2)
    settings = {"collection": "Electron", "name_map": {"x": "X", "pt": "PT"}}
    report = flowmorph.validate(FlowCorrector(model, **settings), mc=build_events(mc), data=build_events(data))
    assert report.metrics == flowmorph.validate(model, mc=mc, data=data).metrics
    half_corrected = flowmorph.validate(
        FlowCorrector(model, apply_to="eta > 0", **settings), mc=build_events(mc), data=build_events(data)
    )
    assert re.match(r"x is 0\.\d+ sigma low for eta <= ", get_finding_texts(half_corrected)[0])
    with pytest.raises(FlowmorphError, match="no object passes `apply_to`"):
        flowmorph.validate(FlowCorrector(model, apply_to="eta > 9"), mc=mc)


@pytest.mark.slow
def test_model_closes_if_reweighting_is_capped():
    def generate_with_pileup(is_data, seed):
        npv, noise = np.random.default_rng([seed, is_data]).normal(size=(2, 3 * ROW_COUNT))
        return {"npv": npv + 1.6 * is_data, "iso": 2 * (npv + 1.6 * is_data) + noise + 0.5 * is_data}

    model = train_small_model(generate_with_pileup(0, 1), generate_with_pileup(1, 1), ["iso"], ["npv"], steps=None)
    metrics = flowmorph.validate(model, mc=generate_with_pileup(0, 2), data=generate_with_pileup(1, 2)).metrics
    assert metrics["closes"]
    assert 0.03 < metrics["share_left_out"]["data"] < 0.2


@pytest.mark.slow
def test_verdict_fails_if_correction_makes_quantity_undefined(model):
    mc, data = generate_sample(0, 2), generate_sample(1, 2)
    mc["limit"], data["limit"] = mc["x"] + mc["other"] ** 2, data["x"] + data["other"] ** 2
    report = flowmorph.validate(model, {"derived": {"root": {"expression": "sqrt(limit - x)"}}}, mc=mc, data=data)
    assert re.match(
        r"\d\d% of objects have root undefined( overall)?, against 0% in data", get_finding_texts(report)[0]
    )
    assert report.figure("place 1").axes
