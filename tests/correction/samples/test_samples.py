"""Closure of the correction for different kinds of condition and weight."""

import numpy as np
import pytest
from support.helpers import compute_ks_distance, train_small_model, write_tree

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.correction.samples.reweighting import fit_reweighting_factors
from flowmorph.correction.samples.rows import Rows

ROW_COUNT = 10_000

CONDITIONS = {  # (the condition's generator, the shift of data as a function of the condition)
    "integer": (lambda rng, is_data: rng.poisson(2 + is_data, ROW_COUNT), lambda c: 0.8 * (c > 2)),
    "integer codes": (lambda rng, is_data: rng.choice([0, 1, 2, 10, 11], ROW_COUNT), lambda c: 0.8 * (c % 2)),
    "boolean": (lambda rng, is_data: rng.random(ROW_COUNT) < 0.3 + 0.3 * is_data, lambda c: 0.8 * c),
    "periodic": (lambda rng, is_data: rng.uniform(-np.pi, np.pi, ROW_COUNT), lambda c: 0.8 * np.cos(c)),
    "different ranges": (lambda rng, is_data: rng.uniform(is_data, 3 + is_data, ROW_COUNT), lambda c: 0.4 * c),
}


def generate_shifted_rows(is_data, seed, row_count=ROW_COUNT):
    """Return rows whose feature `x` is larger by 1 in data, with the condition `c` and the weight `w`."""
    rng = np.random.default_rng(seed)
    condition = rng.normal(size=row_count)
    return {"x": rng.normal(is_data + condition), "c": condition, "w": np.ones(row_count)}


def compute_shift_error(model, max_condition=np.inf):
    mc = generate_shifted_rows(0, 3)
    return np.abs(FlowCorrector(model).correct(mc)["x"] - mc["x"] - 1)[mc["c"] < max_condition].mean()


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONDITIONS)
def test_shift_depends_on_each_kind_of_condition(kind):
    draw_condition, compute_shift = CONDITIONS[kind]

    def generate_rows(is_data, seed):
        rng = np.random.default_rng(seed)
        condition = draw_condition(rng, is_data)
        return {"x": rng.normal(is_data * compute_shift(condition)), "c": condition}

    model = train_small_model(generate_rows(0, 1), generate_rows(1, 2), ["x"], ["c"], steps=None)
    mc = generate_rows(0, 3)
    errors = FlowCorrector(model).correct(mc)["x"] - mc["x"] - compute_shift(mc["c"])
    low, high = model.header.conditions[0].range
    assert np.abs(errors[(mc["c"] >= low) & (mc["c"] <= high)]).mean() < 0.08


@pytest.mark.slow
def test_feature_stays_constant_in_region_where_it_is_constant():
    def generate_rows(is_data, seed):
        rng = np.random.default_rng(seed)
        condition = rng.uniform(-1, 1, ROW_COUNT)
        return {"x": np.where(condition < 0, 7.0, rng.normal(1 + is_data, 1, ROW_COUNT)), "c": condition}

    model = train_small_model(generate_rows(0, 1), generate_rows(1, 2), ["x"], ["c"])
    mc = generate_rows(0, 3)
    corrected = FlowCorrector(model).correct(mc)["x"]
    assert np.mean(corrected[mc["c"] < -0.02] == 7) > 0.998
    assert np.median((corrected - mc["x"])[mc["c"] > 0]) == pytest.approx(1, abs=0.06)


def test_sweights_subtract_background_from_data():
    rng = np.random.default_rng(0)
    signal, background = rng.normal(0.5, 1, 2 * ROW_COUNT), rng.normal(-1, 1, ROW_COUNT)
    # Half of the background is in the signal region. The other half is from the sidebands, with a weight of -1.
    data = {"x": np.r_[signal, background], "w": np.r_[np.ones(5 * ROW_COUNT // 2), -np.ones(ROW_COUNT // 2)]}
    model = train_small_model({"x": rng.normal(size=2 * ROW_COUNT)}, data, ["x"], data={"weight": "w"})
    corrected = FlowCorrector(model).correct({"x": rng.normal(size=ROW_COUNT)})["x"]
    assert compute_ks_distance(corrected, rng.normal(0.5, 1, 4 * ROW_COUNT)) < 0.025


@pytest.mark.slow
def test_simulated_samples_keep_relative_weights(tmp_path):
    def write_sample(name, values):
        return {"files": [str(write_tree(tmp_path / f"{name}.root", {"x": values}))]}

    rng = np.random.default_rng(0)
    mixture = rng.normal(np.where(rng.random(4 * ROW_COUNT) < 0.8, 0, 2))
    config = {
        "mc": [
            write_sample("a", rng.normal(0, 1, ROW_COUNT)) | {"weight": "4"},
            write_sample("b", rng.normal(2, 1, ROW_COUNT)) | {"weight": "1"},
        ],
        "data": write_sample("data", mixture[: 2 * ROW_COUNT] + 0.3),
        "features": ["x"],
        "steps": 300,
    }
    corrected = FlowCorrector(flowmorph.train(config, progress=False)).correct({"x": mixture})["x"]
    assert np.abs(corrected - mixture - 0.3).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mc", "data"])
def test_conditions_with_negative_weight_sum_are_dropped(name, caplog):
    samples = {"mc": generate_shifted_rows(0, 1), "data": generate_shifted_rows(1, 2)}
    samples[name]["w"][samples[name]["c"] > 1] = -1
    model = train_small_model(*samples.values(), ["x"], ["c"], **{name: {"weight": "w"}})
    assert compute_shift_error(model, max_condition=1) < 0.06
    assert model.header.conditions[0].range[1] == pytest.approx(1, abs=0.05)
    assert "a sum of weights near or below 0" in caplog.text


def test_reweighting_corrects_varying_fraction_of_negative_weights():
    row_count = 6 * ROW_COUNT
    mc, data = generate_shifted_rows(0, 1, row_count), generate_shifted_rows(1, 2, row_count)
    mc["d"], data["d"] = np.random.default_rng(4).normal(size=(2, row_count))
    is_in_region = mc["c"] * mc["d"] > 0  # which is invisible in the marginal of either condition
    mc["w"][(np.arange(row_count) % 3 == 0) & is_in_region] = -1

    def build_rows(columns):
        conditions = np.stack([columns["c"], columns["d"]])
        rows = Rows(columns["x"][None], conditions, np.empty((0, row_count)), columns["w"], np.arange(row_count))
        return rows.scale_weights()

    mc_rows = build_rows(mc)
    weights = mc_rows.scale_weights(fit_reweighting_factors(mc_rows, build_rows(data), seed=0)).weight
    assert np.average(is_in_region, weights=weights) == pytest.approx(0.5, abs=0.02)


def test_outlying_weight_is_capped(caplog):
    mc = generate_shifted_rows(0, 1)
    mc["w"][0] = 1000
    model = train_small_model(mc, generate_shifted_rows(1, 2), ["x"], ["c"], mc={"weight": "w"}, test_fraction=0)
    assert compute_shift_error(model) < 0.06
    assert "1 weight(s) would outweigh all others" in caplog.text


def test_train_error_names_dominant_weight():
    rng = np.random.default_rng(0)
    mc = {"x": rng.normal(size=ROW_COUNT), "w": np.r_[np.ones(ROW_COUNT - 3), [1e9] * 3]}
    with pytest.raises(FlowmorphError, match=r"The largest weight is 1e\+09"):
        train_small_model(mc, {"x": rng.normal(size=ROW_COUNT)}, ["x"], mc={"weight": "w"})
