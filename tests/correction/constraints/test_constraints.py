"""Constraints, regions and bounds: their inference, their preservation, and the config's overrides."""

from dataclasses import replace

import numpy as np
import pytest
from support import further_cases, hard_cases
from support.helpers import compute_engine_errors, train_small_model

import flowmorph
from flowmorph import Correction, FlowCorrector, FlowmorphError, Summary
from flowmorph.correction.train import pipeline

CASE_NAMES = [name for name in further_cases.ALL_CASES if not name.endswith(("_2k", "_last"))]


def draw_case(name, is_data, seed, row_count=6000):
    return hard_cases.draw_sample(further_cases.ALL_CASES[name].draw, row_count, is_data, seed)


def train_case(name, **settings):
    case = further_cases.ALL_CASES[name]
    settings = {"features": case.features, "conditions": case.conditions, "steps": 150} | settings
    return train_small_model(draw_case(name, 0, 1), draw_case(name, 1, 1), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASE_NAMES)
def test_hard_case_passes_with_fewer_rows(name, monkeypatch):
    monkeypatch.setattr(hard_cases, "TEST_ROWS", 100_000)
    monkeypatch.setattr(hard_cases, "AUC_ROWS", 4000)
    case = further_cases.ALL_CASES[name]
    row_counts = tuple(min(row_count, 60_000) for row_count in case.rows)
    assert hard_cases.train_and_evaluate(replace(case, rows=row_counts, auc=case.auc + 0.025), 0) == []


@pytest.mark.slow
def test_noisy_spot_variance_does_not_regress():
    """In the spot, the variance is 1 in simulation and 4 in data. With this seed, the correction reaches 2.96."""
    model = flowmorph.train(
        **hard_cases.make_training_arguments(further_cases.ALL_CASES["noisy_spot"], 0), progress=False
    )
    mc = draw_case("noisy_spot", 0, 100, 100_000)
    corrected = FlowCorrector(model).correct(mc)["x"]
    is_in_spot = further_cases.is_in_hot_spot(mc)
    assert 2.8 < np.mean(corrected[is_in_spot] ** 2) < 4.5
    assert np.mean(corrected[~is_in_spot] ** 2) == pytest.approx(1, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["rounded_fractions", "tracks_in_a_jet", "decay_modes", "rounded_energy", "cut_based_id"]
)
def test_engine_matches_reference_after_save_and_load(name, tmp_path):
    train_case(name).save(tmp_path / "model")
    model = Correction.from_file(tmp_path / "model")
    for strength in (1, 1.5):
        errors, displacements = compute_engine_errors(model.scaled(strength), draw_case(name, 0, 2))
        assert np.count_nonzero(errors.max(axis=0) > 1e-4) <= 3
        assert displacements.mean() > 1e-3


@pytest.mark.slow
def test_correction_does_not_depend_on_feature_order_in_config():
    mc, data, test_mc = draw_case("sentinels", 0, 0), draw_case("sentinels", 1, 1), draw_case("sentinels", 0, 2)
    del mc["event"], data["event"], test_mc["event"]  # the features then seed the random numbers
    first, second = (
        FlowCorrector(train_small_model(mc, data, features, ["pt", "eta"], steps=60)).correct(test_mc)
        for features in (["es", "svMass"], ["svMass", "es"])
    )
    assert list(second) == ["svMass", "es"]
    for name in first:
        assert first[name].tobytes() == second[name].tobytes() != test_mc[name].tobytes()


@pytest.fixture(scope="module")
def sum_model():
    return train_case("exact_sum")


def test_feature_that_violates_constraint_is_unchanged_and_counted(sum_model):
    rows = draw_case("exact_sum", 0, 2, 50)
    rows["total"][:3] += 5
    summary = Summary()
    corrected = FlowCorrector(sum_model).correct(rows, summary=summary)
    assert (corrected["total"] == rows["total"]).tolist() == [True] * 3 + [False] * 47
    assert summary.counts.unphysical == 3


def test_linear_constraint_is_preserved_for_rounded_inputs(sum_model):
    rows = draw_case("exact_sum", 0, 2)
    rows |= further_cases.round_columns({name: rows[name] for name in ("chg", "neu", "total")}, 8)
    corrected = FlowCorrector(sum_model).correct(rows)
    np.testing.assert_allclose(corrected["total"], corrected["chg"] + corrected["neu"], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("exact_sum", "equals "), ("tracks_in_a_jet", "at most pt"), ("sentinels", "-1.65 < eta <= 1.65")],
)
def test_inspect_lists_inferred_constraints(name, expected):
    assert expected in flowmorph.inspect(train_case(name, steps=1))


@pytest.mark.slow
def test_config_overrides_relations_and_point_masses():
    model = train_case("exact_sum", steps=1000, relations={"total": []}, point_masses={"neu": [7]})
    assert not any(feature.equals for feature in model.header.features)
    assert model.header.get_feature("neu").masses == (7,)
    with pytest.raises(FlowmorphError, match=r"relations: 'nue' is neither.*'neu'"):
        train_case("exact_sum", relations={"total": ["nue"]})


def test_config_grid_rounds_corrected_values():
    mc, data = (
        {"x": np.round(4 * draw_case("exact_sum", is_data, 1)["chg"]) / 4, "event": np.arange(6000)}
        for is_data in (0, 1)
    )
    corrected = FlowCorrector(train_small_model(mc, data, ["x"], grid={"x": 0.25})).correct(mc)["x"]
    assert not (corrected % 0.25).any()


@pytest.mark.slow
def test_variations_scale_each_displacement():
    rows = draw_case("dead_region", 0, 2)
    varied = FlowCorrector(train_case("dead_region", features=["x"]), variations=True).correct(rows)
    for suffix, strength in (("_corrDown", 0.5), ("_corrUp", 1.5)):
        np.testing.assert_allclose(varied["x" + suffix] - rows["x"], strength * (varied["x"] - rows["x"]), atol=1e-3)


def test_model_is_identity_and_warns_if_samples_agree(caplog):
    mc, data, test_mc = (draw_case("simplex", 0, seed) for seed in (1, 2, 3))
    model = train_small_model(mc, data, ["pb", "pc", "pl"], ["pt", "eta"], steps=100)
    for name, values in FlowCorrector(model, variations=True).correct(test_mc).items():
        assert np.array_equal(values, test_mc[name.partition("_")[0]])
    assert "changes nothing" in caplog.text
    assert "changes nothing" in flowmorph.inspect(model)


@pytest.mark.parametrize(
    "settings", [{"cut": "iso < 2"}, {"cut": "Muon_iso < 2", "collection": "Muon"}, {"data": {"cut": "iso < 2"}}]
)
def test_train_raises_if_cut_reads_feature(settings):
    with pytest.raises(FlowmorphError, match=r"names the feature '(Muon_)?iso'.*`within`"):
        train_case("sweights", **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("within", "evaluate_cut"),
    [
        ("iso < 2", lambda rows: rows["iso"] < 2),
        (
            "iso + 10 * width < 12.5 and pt > 26",
            lambda rows: (rows["iso"] + 10 * rows["width"] < 12.5) & (rows["pt"] > 26),
        ),
    ],
)
def test_within_preserves_outside_rows_and_prevents_crossing(within, evaluate_cut):
    def draw_photons(is_data, seed):
        return hard_cases.draw_sample(hard_cases.draw_signal_photons, 20_000, is_data, seed)

    model = train_small_model(draw_photons(0, 1), draw_photons(1, 1), ["iso", "width"], ["pt"], within=within)
    mc, data = draw_photons(0, 2), draw_photons(1, 2)
    is_inside = evaluate_cut(mc)
    summary = Summary()
    varied = FlowCorrector(model, variations=True).correct(mc, summary=summary)
    for suffix in ("", "_corrUp"):
        corrected = mc | {name: varied[name + suffix] for name in ("iso", "width")}
        assert np.array_equal(evaluate_cut(corrected), is_inside)
        assert np.array_equal(corrected["width"][~is_inside], mc["width"][~is_inside])
    assert varied["width"][is_inside].mean() == pytest.approx(data["width"][evaluate_cut(data)].mean(), abs=0.004)

    counts = summary.counts
    assert (counts.outside_within, counts.not_selected) == (np.count_nonzero(~is_inside), 0)
    assert (counts.crossing_within > 0) == (within != "iso < 2")  # a cut on one feature becomes its bound
    assert counts.corrected + counts.outside_support == np.count_nonzero(varied["width"] != mc["width"])


@pytest.mark.slow
def test_train_raises_if_correction_increases_auc(monkeypatch):
    fit_model = pipeline.fit_model

    def fit_biased_model(*args, **kwargs):
        model, provenance = fit_model(*args, **kwargs)
        index = [coordinate.name for coordinate in model.header.coordinates].index("a")
        model.arrays["switch_bias3"][index, 0] += 1
        return model, provenance

    monkeypatch.setattr(pipeline, "fit_model", fit_biased_model)
    with pytest.raises(FlowmorphError, match=r"worse than none.*the feature 'a'"):
        train_case("bystanders")


def draw_cones(scale, seed, outlier_fraction):
    rng = np.random.default_rng(seed)
    narrow = rng.gamma(3, scale, 20_000)
    is_outlier = rng.random(20_000) < outlier_fraction
    wide = narrow * (1 + rng.exponential(0.1, 20_000)) * np.where(is_outlier, rng.uniform(0.2, 0.8, 20_000), 1)
    return {"narrow": narrow.astype("f4"), "wide": wide.astype("f4"), "pt": rng.uniform(20, 100, 20_000)}


@pytest.mark.parametrize("outlier_fraction", [5e-4, 3e-3])
def test_inequality_with_rare_outliers_gains_no_violations(outlier_fraction):
    mc, data, signal = (draw_cones(scale, seed, outlier_fraction) for seed, scale in enumerate((1, 1.2, 1)))
    model = train_small_model(mc, data, ["narrow", "wide"], ["pt"], steps=30)
    corrected = FlowCorrector(model).correct(signal)
    assert np.array_equal(corrected["narrow"] > corrected["wide"], signal["narrow"] > signal["wide"])
    assert corrected["narrow"].mean() / signal["narrow"].mean() == pytest.approx(1.2, abs=0.03)


def test_smooth_tail_is_no_inequality():
    """0.1% of a Gaussian difference lies below 0."""

    def draw_sample(seed):
        rng = np.random.default_rng(seed)
        narrow = rng.normal(20, 3, 20_000)
        return {"narrow": narrow, "wide": narrow + rng.normal(3.1, 1, 20_000)}

    model = train_small_model(draw_sample(1), draw_sample(2), ["narrow", "wide"], steps=5)
    assert not any(feature.at_least or feature.at_most for feature in model.header.features)
