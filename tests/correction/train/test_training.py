"""Closure and robustness of training, for each kind of feature, weight and sample."""

import awkward as ak
import numpy as np
import pytest
from support.closure_auc import compute_auc
from support.helpers import compute_ks_distance, read_tree, train_small_model

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError, Summary, toy
from flowmorph.correction.marginals.point_masses import find_point_masses
from flowmorph.stats.two_sample import round_mantissa

ROW_COUNT = 10_000


def add_spike(rng, fraction, value, continuum):
    return np.where(rng.random(len(continuum)) < fraction, value, continuum)


FEATURES = {  # (rng, the number of rows, whether they are data) -> the feature's values
    "shifted": lambda rng, n, is_data: rng.normal(0.4 * is_data, 1 + 0.2 * is_data, n),
    "tiny": lambda rng, n, is_data: rng.normal(5 + is_data, 1, n) * 1e-9,
    "huge": lambda rng, n, is_data: rng.normal(5 + is_data, 1, n) * 1e30,
    "heavy tails": lambda rng, n, is_data: rng.standard_cauchy(n) * (1 + is_data),
    "cut off": lambda rng, n, is_data: 20 + rng.exponential(5 + 2 * is_data, n),
    "spike at 0": lambda rng, n, is_data: add_spike(rng, 0.6 - 0.3 * is_data, 0, rng.exponential(1, n)),
    "spike at 1": lambda rng, n, is_data: add_spike(rng, 0.2 + 0.2 * is_data, 1, rng.beta(3, 1, n)),
    "spike inside": lambda rng, n, is_data: add_spike(rng, 0.4 - 0.2 * is_data, 0, rng.normal(0.3 * is_data, 1, n)),
    "sentinels": lambda rng, n, is_data: add_spike(
        rng, 0.1 + 0.1 * is_data, -3000, add_spike(rng, 0.2, -0.999512, rng.random(n))
    ),
    "spike in simulation only": lambda rng, n, is_data: add_spike(rng, 0.3 * (1 - is_data), 0, rng.exponential(1, n)),
    "spike in data only": lambda rng, n, is_data: add_spike(rng, 0.3 * is_data, 0, rng.exponential(1, n)),
    "small spikes": lambda rng, n, is_data: add_spike(
        rng, 0.4, rng.integers(1, 40, n) * (0.11 + 0.02 * is_data), rng.gamma(2, 1, n)
    ),
    "constant in simulation": lambda rng, n, is_data: 3 + is_data * rng.normal(size=n),
    "integer": lambda rng, n, is_data: rng.poisson(3 + is_data, n),
    "wide integer": lambda rng, n, is_data: rng.poisson(900 + 20 * is_data, n).astype(np.int16),
    "boolean": lambda rng, n, is_data: rng.random(n) < 0.3 + 0.3 * is_data,
    "rounded": lambda rng, n, is_data: round_mantissa(rng.normal(10 + is_data, 1, n), 5),
    "modes with different fractions": lambda rng, n, is_data: (
        rng.normal(size=n) + 30 * (rng.random(n) < 0.3 + 0.2 * is_data)
    ),
}


def generate_sample(draw_feature, is_data, seed, row_count=ROW_COUNT):
    rng = np.random.default_rng(seed)
    return {"x": draw_feature(rng, row_count, is_data), "c": rng.normal(size=row_count)}


def train_corrector(draw_feature, row_count=ROW_COUNT, **settings):
    mc, data = generate_sample(draw_feature, 0, 1, row_count), generate_sample(draw_feature, 1, 2, row_count)
    return FlowCorrector(train_small_model(mc, data, ["x"], ["c"], **settings))


@pytest.mark.slow
@pytest.mark.parametrize("kind", FEATURES)
def test_correction_closes_for_each_kind_of_feature(kind):
    mc, data = (
        generate_sample(FEATURES[kind], 0, 3, 4 * ROW_COUNT),
        generate_sample(FEATURES[kind], 1, 4, 4 * ROW_COUNT),
    )
    corrected = train_corrector(FEATURES[kind]).correct(mc)["x"]
    assert corrected.dtype == mc["x"].dtype
    assert np.isfinite(corrected).all()
    before, after = (compute_ks_distance(np.float32(x), np.float32(data["x"])) for x in (mc["x"], corrected))
    assert after < 0.03 < before
    if data["x"].min() >= 0:
        assert corrected.min() >= 0
    if data["x"].max() <= 1:
        assert corrected.max() <= 1


def test_values_leave_point_mass_for_adjacent_continuum():
    mc = generate_sample(FEATURES["spike inside"], 0, 3)
    corrected = train_corrector(FEATURES["spike inside"]).correct(mc)["x"]
    assert 0.3 < np.mean(corrected[mc["x"] == 0] != 0) < 0.7
    assert np.abs(corrected[mc["x"] == 0]).max() < 1.2


def test_point_masses_include_rare_sentinel_but_not_rounding():
    values = round_mantissa(np.random.default_rng(0).normal(0.01, 0.0005, 200_000))
    assert find_point_masses(values) == ()
    values[:3] = -999
    assert find_point_masses(values) == (-999,)


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [3000, 50_000])
@pytest.mark.parametrize("centre", [0, 100])
def test_far_tails_extrapolate_constant_shift(row_count, centre):
    corrector = train_corrector(lambda rng, n, is_data: rng.normal(centre + 2 * is_data, 1, n), row_count)
    x = centre + np.linspace(-9, 9, 361)
    corrected = corrector.correct({"x": x, "c": 0.0})["x"]
    assert np.abs(corrected - x - 2).max() < 1
    assert 0 < np.diff(corrected).min() <= np.diff(corrected).max() < 0.2


@pytest.mark.slow
def test_selection_edge_is_inferred_bound_and_configured_bounds_clamp():
    rows = {"x": np.array([10.0, 22, 60]), "c": 0.0}
    model = train_small_model(
        generate_sample(FEATURES["cut off"], 0, 1), generate_sample(FEATURES["cut off"], 1, 2), ["x"], ["c"]
    )
    assert model.header.get_feature("x").bounds == (20, None)
    assert FlowCorrector(model).correct(rows)["x"][0] == 10
    bounded = train_corrector(FEATURES["cut off"], bounds={"x": [15, 50]}).correct(rows)["x"]
    assert bounded[[0, 2]].tolist() == [10, 50]  # 10 is outside the support, and 60 in the extrapolated tail


def test_unseen_sentinel_is_unchanged():
    summary = Summary()
    corrector = train_corrector(lambda rng, n, is_data: rng.exponential(1 + is_data, n))
    assert corrector.correct({"x": np.array([-1.0, -999]), "c": 0.0}, summary=summary)["x"].tolist() == [-1, -999]
    assert summary.counts.unphysical == 2


def test_values_do_not_cross_gap_determined_by_condition(model):
    photons = toy.photons(50_000, 0, seed=3)
    corrected = FlowCorrector(model).correct(photons)["sieie"]
    assert np.mean((corrected > 0.017) != (photons["sieie"] > 0.017)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [3000, 20_000])
def test_correction_is_negligible_if_samples_agree(row_count):
    features = ["r9", "sieie", "hoe", "ecalIso"]
    mc, data = toy.photons(row_count, 0, 1), toy.photons(row_count, 0, 2)
    model = train_small_model(mc, data, features, toy.CONDITIONS)
    photons = toy.photons(ROW_COUNT, 0, 3)
    for name, corrected in FlowCorrector(model).correct(photons).items():
        assert np.abs(corrected - photons[name]).mean() < 0.01 * photons[name].std()


@pytest.mark.slow
def test_correction_closes_if_only_correlation_differs():
    def generate_rows(correlation, seed):
        a, b = (
            np.random.default_rng(seed).multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], ROW_COUNT).T
        )
        return {"a": a, "b": b}

    model = train_small_model(generate_rows(0, 1), generate_rows(0.5, 2), ["a", "b"], steps=600)
    corrected = FlowCorrector(model).correct(generate_rows(0, 3))
    assert np.corrcoef(corrected["a"], corrected["b"])[0, 1] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_difference_in_conditions_is_not_corrected():
    def generate_rows(centre, seed):
        condition, noise = np.random.default_rng(seed).normal(centre, 1, (2, 3 * ROW_COUNT))
        return {"c": condition, "x": condition + noise - centre}

    model = train_small_model(generate_rows(0, 1), generate_rows(0.5, 2), ["x"], ["c"], steps=1000)
    mc = generate_rows(0, 3)
    assert np.abs(FlowCorrector(model).correct(mc)["x"] - mc["x"]).mean() < 0.04
    effective_rows = model.header.provenance["reweighting"]["effective_rows"]
    assert effective_rows == pytest.approx(0.9 * 3 * ROW_COUNT * np.exp(-0.25), rel=0.1)


@pytest.mark.slow
def test_constant_and_duplicate_features_are_preserved():
    def generate_rows(is_data, seed):
        x = np.random.default_rng(seed).normal(is_data, 1, ROW_COUNT).astype(np.float32)
        return {"x": x, "twin": x, "fixed": np.full(ROW_COUNT, 2.5), "c": np.ones(ROW_COUNT)}

    corrector = FlowCorrector(
        train_small_model(generate_rows(0, 1), generate_rows(1, 2), ["x", "twin", "fixed"], ["c"])
    )
    corrected = corrector.correct(generate_rows(0, 3))
    assert corrected["x"].mean() == pytest.approx(1, abs=0.05)
    assert np.array_equal(corrected["x"], corrected["twin"])
    assert (corrected["fixed"] == 2.5).all()


def test_constant_with_rounding_noise_stays_constant():
    corrector = train_corrector(lambda rng, n, is_data: 0.3 + 1e-16 * rng.normal(size=n), steps=10)
    assert corrector.correct({"x": np.array([0.3]), "c": 0.0})["x"] == 0.3


@pytest.mark.slow
def test_correction_closes_for_forty_features():
    def generate_rows(is_data, seed):
        return {f"x{j}": x for j, x in enumerate(np.random.default_rng(seed).normal(0.3 * is_data, 1, (40, 3000)))}

    mc = generate_rows(0, 1)
    model = train_small_model(mc, generate_rows(1, 2), list(mc), steps=150)
    corrected = FlowCorrector(model).correct(generate_rows(0, 3))
    assert np.abs(np.mean(list(corrected.values()), axis=1) - 0.3).max() < 0.12


@pytest.mark.slow
@pytest.mark.parametrize(("mc_row_count", "data_row_count"), [(200, 200), (30_000, 300), (300, 30_000)])
def test_correction_closes_for_small_and_unequal_samples(mc_row_count, data_row_count):
    def draw_feature(rng, row_count, is_data):
        return rng.normal(is_data, 1, row_count)

    mc, data = generate_sample(draw_feature, 0, 1, mc_row_count), generate_sample(draw_feature, 1, 2, data_row_count)
    model = train_small_model(mc, data, ["x"], ["c"], steps=None)
    corrected = FlowCorrector(model).correct(generate_sample(draw_feature, 0, 3))["x"]
    assert compute_ks_distance(corrected, generate_sample(draw_feature, 1, 4)["x"]) < 0.13


@pytest.mark.slow
def test_training_stops_early_if_it_overfits():
    model = train_small_model(toy.photons(300, 0, 1), toy.photons(300, 1, 2), toy.SMOOTH, toy.CONDITIONS, steps=2500)
    assert model.header.provenance["fits"][0]["steps"][-1] <= 1500


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_negative_weights_subtract_at_any_scale(scale):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(0, 1, 4 * ROW_COUNT), rng.normal(2, 0.5, 2 * ROW_COUNT)])
    mc = {"x": x, "c": rng.normal(size=6 * ROW_COUNT), "w": np.repeat([scale, -scale], [5 * ROW_COUNT, ROW_COUNT])}
    data = generate_sample(lambda rng, n, is_data: rng.normal(0.5, 1, n), 1, 1, 4 * ROW_COUNT)
    corrector = FlowCorrector(train_small_model(mc, data, ["x"], ["c"], mc={"weight": "w"}))
    x = np.linspace(-2, 2, 9)
    np.testing.assert_allclose(corrector.correct({"x": x, "c": 0.0})["x"], x + 0.5, atol=0.15)


@pytest.mark.slow
def test_correction_closes_with_negative_weight_sum_in_region():
    mc, data = generate_sample(FEATURES["shifted"], 0, 1), generate_sample(FEATURES["shifted"], 1, 2)
    mc["w"] = np.where((mc["x"] > 2) | (mc["c"] > 2), -1.0, 1.0)
    model = train_small_model(mc, data, ["x"], ["c"], mc={"weight": "w"}, steps=1500)
    assert compute_ks_distance(FlowCorrector(model).correct(mc)["x"], data["x"], mc["w"]) < 0.06


def test_model_depends_on_seed_but_not_on_row_order():
    mc, data = generate_sample(FEATURES["spike at 0"], 0, 1, 2000), generate_sample(FEATURES["spike at 0"], 1, 2, 2000)
    reversed_mc = {name: values[::-1] for name, values in mc.items()}
    models = [
        train_small_model(rows, data, ["x"], ["c"], steps=60, seed=seed)
        for rows, seed in ((mc, 0), (reversed_mc, 0), (mc, 1))
    ]
    assert models[0].digest == models[1].digest != models[2].digest


def test_files_and_jagged_arrays_give_same_model(toy_files):
    config = {
        "mc": {"files": toy_files / "mc*.root", "weight": "genWeight"},
        "data": toy_files / "data.root",
        "collection": "Photon",
        "features": ["r9", "hoe"],
        "conditions": ["pt", "Rho_fixedGridRhoFastjetAll"],
        "cut": "abs(eta) < 1.4 && Photon_pt > 30",
        "steps": 40,
        "max_rows": 1000,
    }
    mc, data = (read_tree(toy_files / f"{name}.root") for name in ("mc", "data"))
    from_files = flowmorph.train(config, progress=False)
    from_arrays = flowmorph.train(config, mc=mc, data=data, progress=False)
    assert all(np.array_equal(array, from_arrays.arrays[name]) for name, array in from_files.arrays.items())
    cutflow = from_files.header.provenance["samples"]["mc"]
    assert cutflow["selected"] == ak.sum((abs(mc.Photon_eta) < 1.4) & (mc.Photon_pt > 30))
    assert cutflow["used"] + cutflow["other_part"] + cutflow["outside_common_range"] == 1000
    assert cutflow["over_max_rows"] == cutflow["selected"] - 1000
    assert str(toy_files) not in str(from_files.header.as_json())


def test_indistinguishable_rows_require_id():
    mc, data = (
        {"x": generate_sample(FEATURES["spike at 0"], is_data, is_data)["x"], "row": np.arange(ROW_COUNT) + 2**60}
        for is_data in (0, 1)
    )
    with pytest.raises(FlowmorphError, match=r"cannot be told apart.*`id`"):
        train_small_model(mc, data, ["x"])
    corrected = FlowCorrector(train_small_model(mc, data, ["x"], id="row")).correct(mc)["x"]
    assert np.mean(corrected == 0) == pytest.approx(0.3, abs=0.03)
    model = train_small_model(mc | {"event": mc["row"]}, data | {"event": data["row"]}, ["x"], steps=10)
    with pytest.raises(FlowmorphError, match="needs the column 'event'"):
        FlowCorrector(model).correct(mc)


@pytest.mark.parametrize(
    ("mc_columns", "settings", "message"),
    [
        ({}, {"cut": "c > 100"}, "selection is empty.*c > 100"),
        ({}, {"cut": "c > 3"}, "100 rows are needed"),
        ({}, {"apply_to": "cc > 0"}, "no branch named 'cc'. Did you mean 'c'"),
        ({"c": np.full(ROW_COUNT, 50.0)}, {}, "do not overlap in the condition 'c'"),
        ({"c": np.zeros(ROW_COUNT)}, {}, "do not overlap in the condition 'c'"),
        ({"x": np.full(ROW_COUNT, np.nan)}, {}, "'x' is missing, non-finite"),
        ({"x": np.full(ROW_COUNT, 1e300)}, {}, "'x' is .* beyond float32"),
        ({"x": 1e9 + np.linspace(0, 1, ROW_COUNT)}, {}, "'x', near 1e\\+09, are too close together"),
        ({"x": 1e-50 * np.arange(ROW_COUNT)}, {}, "'x', near 0, are too close together"),
        ({"c": 2**40 + np.arange(ROW_COUNT) % 9}, {}, "'c', near .* are too close together"),
        ({"c": np.zeros(5)}, {}, "'c' has shape"),
        ({"c": np.full(ROW_COUNT, "a")}, {}, "'c' does not hold plain numbers"),
        ({"w": -np.ones(ROW_COUNT)}, {"mc": {"weight": "w"}}, "positive sum"),
        ({"w": np.r_[1e9, np.ones(ROW_COUNT - 1)]}, {"mc": {"weight": "w"}}, "largest weight is 1e\\+09"),
        ({"w": np.r_[np.nan, np.ones(ROW_COUNT - 1)]}, {"mc": {"weight": "w"}}, "'w' is not finite in 1 "),
    ],
)
def test_train_raises_for_unusable_sample(mc_columns, settings, message):
    mc, data = generate_sample(FEATURES["shifted"], 0, 1) | mc_columns, generate_sample(FEATURES["shifted"], 1, 2)
    with pytest.raises(FlowmorphError, match=message):
        train_small_model(mc, data, ["x"], ["c"], **settings)


@pytest.mark.slow
def test_correction_closes_on_opal_data(samples):
    features, conditions = ["Pcharged", "E_ecal", "E_hcal"], ["cos_thru", "Ncharged"]
    files = {name: samples / "opal" / f"hadrons_{name}_train.root" for name in ("mc", "data")}
    model = flowmorph.train(files | {"features": features, "conditions": conditions}, progress=False)
    test_trees = (read_tree(samples / "opal" / f"hadrons_{name}_test.root", "myTTree") for name in files)
    mc, data = ({name: ak.to_numpy(rows[name]) for name in rows.fields} for rows in test_trees)
    assert compute_auc(mc, data, features, conditions, splits=1) > 0.6
    assert compute_auc(mc | FlowCorrector(model).correct(mc), data, features, conditions, splits=1) < 0.515
