"""Values outside the training's support stay unchanged, and are counted."""

import json
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import uproot
from support import exported
from support.helpers import train_small_model
from support.paths import FROZEN

import flowmorph
from flowmorph import Correction, FlowCorrector, Summary
from flowmorph.correction.apply.summary import Counts

PARTICLE_IDS = np.array([-211, -13, -11, 1, 2, 11, 13, 22, 130, 211, 310, 321, 2212])


def draw_codes(codes, rng, row_count, shift):
    weights = np.linspace(1, 1 + 2 * shift, len(codes))
    return rng.choice(codes, row_count, p=weights / weights.sum())


def set_first_row(values, first_value):
    values[0] = first_value
    return values


class FeatureType(NamedTuple):
    draw: Callable  # (rng, row_count, shift) -> values, with shift 0 for simulation and 1 for data
    unsupported_values: list
    is_valid: Callable  # corrected values -> mask


FEATURE_TYPES = {
    "constant": FeatureType(lambda rng, n, shift: np.zeros(n), [0.02, 1, -999], lambda x: x == 0),
    "flag": FeatureType(
        lambda rng, n, shift: draw_codes([0, 1], rng, n, shift), [-1, 0.5, 2], lambda x: np.isin(x, [0, 1])
    ),
    "codes": FeatureType(
        lambda rng, n, shift: draw_codes([0, 1, 10, 11], rng, n, shift),
        [-1, 2, 5, 6, 15],
        lambda x: np.isin(x, [0, 1, 10, 11]),
    ),
    "codes_and_one_sentinel": FeatureType(
        lambda rng, n, shift: set_first_row(draw_codes([1, 2, 3], rng, n, shift), 2 if shift else -999),
        [-999, 0, 4],
        lambda x: np.isin(x, [1, 2, 3]),
    ),
    "many_codes": FeatureType(
        lambda rng, n, shift: draw_codes(PARTICLE_IDS, rng, n, shift),
        [-321, -12, 0, 3, 12, 15, 111, 2112, 3122],
        lambda x: np.isin(x, PARTICLE_IDS),
    ),
    "short_counter": FeatureType(
        lambda rng, n, shift: rng.binomial(6, 0.55 - 0.1 * shift, n),
        [-1, 7, 8, 15],
        lambda x: np.isin(x, np.arange(7)),
    ),
    "long_counter": FeatureType(
        lambda rng, n, shift: rng.poisson(9 - 2 * shift, n).clip(max=19),
        [-1, 20, 21, 30, 255],
        lambda x: (x >= 0) & (x == np.rint(x)),
    ),
    "normal": FeatureType(
        lambda rng, n, shift: rng.normal(shift, 1 + shift / 3, n), [-999, -99, 99, 3e38], np.isfinite
    ),
    "rounded": FeatureType(lambda rng, n, shift: rng.normal(shift, 1, n).round(1), [-999, 999], np.isfinite),
    "fraction": FeatureType(
        lambda rng, n, shift: rng.beta(9 + 4 * shift, 3, n), [-1, 0, 1.5, 999], lambda x: (x > 0) & (x <= 1)
    ),
    "heavy_tail": FeatureType(
        lambda rng, n, shift: rng.lognormal(shift / 2, 1, n), [-999, -1, 999, 9999], lambda x: x >= 0
    ),
    "isolation": FeatureType(
        lambda rng, n, shift: rng.exponential(1 + shift, n) * (rng.random(n) < 0.6 + 0.2 * shift),
        [-999, -1, 999],
        lambda x: x >= 0,
    ),
    "isolation_and_one_sentinel": FeatureType(
        lambda rng, n, shift: set_first_row(rng.gamma(2, 1 + shift, n), 1 if shift else -1),
        [-999, -1, 999],
        lambda x: x >= 0,
    ),
    "frequent_sentinel": FeatureType(
        lambda rng, n, shift: np.where(rng.random(n) < 0.2 + 0.1 * shift, -999, 30 + rng.exponential(9 + shift, n)),
        [-1000, -99, -1, 0, 29, 9999],
        lambda x: (x == -999) | (x >= 30),
    ),
    "preselected": FeatureType(
        lambda rng, n, shift: 0.8 + rng.beta(1, 3 - shift, n) / 5, [0.3, 0.79], lambda x: x >= 0.8
    ),
}


def draw_sample(names, row_count, shift, seed):
    rng = np.random.default_rng(seed)
    columns = {name: FEATURE_TYPES[name].draw(rng, row_count, shift).astype("f4") for name in names}
    return columns | {"pt": rng.uniform(20, 100, row_count).astype("f4"), "event": np.arange(row_count)}


def correct_and_count(model, columns, **options):
    summary = Summary()
    results = FlowCorrector(model, is_data=False, **options).correct(columns, summary=summary)
    return results, summary.counts


@pytest.fixture(scope="module")
def preselected_model():
    names = ["preselected", "normal"]
    return train_small_model(draw_sample(names, 4000, 0, 1), draw_sample(names, 4000, 1, 2), names, ["pt"], steps=50)


def draw_unselected_sample(row_count=1000):
    """Draw a sample in which the first 29% of the rows fail the training's preselection."""
    columns = draw_sample(["preselected", "normal"], row_count, 0, 3)
    columns["preselected"][: row_count * 29 // 100] = np.linspace(0.3, 0.79, row_count * 29 // 100)
    return columns


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_unseen_values_are_unchanged_for_random_feature_types(seed):
    # Three consecutive seeds share a permutation, and so cover every type.
    names = np.random.default_rng(seed // 3).permutation(list(FEATURE_TYPES))[seed % 3 :: 3].tolist()
    rng = np.random.default_rng(seed)
    mc, data = (draw_sample(names, int(rng.integers(2000, 6000)), shift, 10 * seed + shift) for shift in (0, 1))
    replica_count = 2 if seed % 2 else 0
    model = train_small_model(mc, data, names, ["pt"], steps=40, test_fraction=0, replicas=replica_count)

    # Training rows that are inside the support, of which each feature gets 10% of unseen values.
    inputs = {name: values[1:].copy() for name, values in mc.items()}
    row_count = len(inputs["pt"])
    _, baseline = correct_and_count(model, inputs)
    assert baseline.outside_support < 0.003 * row_count
    is_unseen = {}
    for name in names:
        is_unseen[name] = rng.random(row_count) < 0.1
        inputs[name][is_unseen[name]] = rng.choice(FEATURE_TYPES[name].unsupported_values, is_unseen[name].sum())
    results, counts = correct_and_count(model, inputs, variations=True, replicas=replica_count > 0)

    assert len(results) == len(names) * (3 + replica_count)
    for key, values in results.items():
        name = key.partition("_corr")[0]
        is_unchanged = values.view("u4") == inputs[name].view("u4")
        assert is_unchanged[is_unseen[name]].all(), key
        assert (is_unchanged | FEATURE_TYPES[name].is_valid(values)).all(), key
        assert name == "constant" or not is_unchanged.all(), key
        unchanged_count = counts.unchanged_by_feature[name]
        unseen_count = is_unseen[name].sum()
        assert unseen_count <= unchanged_count <= min(is_unchanged.sum(), unseen_count + baseline.outside_support), key
    unseen_object_count = np.any(list(is_unseen.values()), axis=0).sum()
    assert 0 <= counts.outside_support - unseen_object_count <= baseline.outside_support
    assert counts.corrected + counts.outside_support == counts.total == row_count


@pytest.mark.slow
@pytest.mark.parametrize("sentinel", [-999, 999])
def test_sentinel_seen_once_is_unchanged(sentinel):
    mc, data = (draw_sample(["heavy_tail"], 3000, shift, shift) for shift in (0, 1))
    mc["heavy_tail"][0] = sentinel
    model = train_small_model(mc, data, ["heavy_tail"], steps=20, test_fraction=0)
    results, counts = correct_and_count(model, {"heavy_tail": np.array([sentinel, 1.0, 50.0])})
    assert (results["heavy_tail"] == [sentinel, 1, 50]).tolist() == [True, False, False]
    assert (counts.corrected, counts.far_tail, counts.unchanged_by_feature) == (2, 1, {"heavy_tail": 1})
    assert model.header.features[0].bounds == (0, None)
    assert "support: 0 to " in flowmorph.inspect(model)


def test_zero_on_unreached_bound_is_unchanged(model):
    photons = flowmorph.toy.photons(100, 0, seed=3) | {"r9": np.zeros(100, "f4")}
    results, counts = correct_and_count(model, photons, variations=True)
    assert not any(results[key].any() for key in ("r9", "r9_corrDown", "r9_corrUp"))
    assert counts.unchanged_by_feature["r9"] == 100


@pytest.mark.slow
def test_other_features_use_nearest_supported_code():
    names = ["constant", "codes", "normal"]
    model = train_small_model(draw_sample(names, 3000, 0, 1), draw_sample(names, 3000, 1, 2), names, ["pt"], steps=50)
    seen = draw_sample(names, 200, 0, 3) | {"codes": np.full(200, 10, "f4")}
    seen |= {"eta": np.zeros(200), "phi": np.zeros(200)}  # so that the random numbers do not depend on the features
    unseen = seen | {"codes": np.full(200, 8, "f4"), "constant": np.full(200, 0.05, "f4")}
    assert np.array_equal(correct_and_count(model, unseen)[0]["normal"], correct_and_count(model, seen)[0]["normal"])


def test_related_features_stay_unchanged_together():
    model = Correction.from_file(FROZEN / "correction_format2.safetensors")
    with np.load(FROZEN / "correction_format2.npz") as stored:
        inputs = {name: values for name, values in stored.items() if "_corr" not in name}
    inputs["prongs"] = np.full_like(inputs["prongs"], 5)
    results, counts = correct_and_count(model, inputs)
    unchanged = {name for name, values in results.items() if np.array_equal(values, inputs[name], equal_nan=True)}
    assert {"prongs", "mass"} <= unchanged
    assert "x" not in unchanged
    assert counts.unchanged_by_feature["mass"] == counts.outside_support


@pytest.mark.parametrize(
    ("name", "unseen"),
    [
        ("correction_format1", {"smooth": 999, "three": -999, "count": 40, "flag": 2}),
        ("correction_format1_twins_gaps", {"iso": 999, "hits": 60, "score": 0}),
        ("correction_format2", {"x": -999, "hits": 30, "prongs": 2, "energy": 1e6}),
    ],
)
def test_stored_model_leaves_unseen_values_unchanged(name, unseen):
    with np.load(FROZEN / f"{name}.npz") as stored:
        inputs = {key: values[20:40] for key, values in stored.items() if "_corr" not in key}
    for feature, value in unseen.items():
        columns = inputs | {feature: np.full(20, value, "f4")}
        results, counts = correct_and_count(FROZEN / f"{name}.safetensors", columns, variations=True, replicas=True)
        for suffix in ("", "_corrDown", "_corrUp", "_corrReplica0"):
            assert (results[feature + suffix] == value).all()
        assert (counts.corrected, counts.unchanged_by_feature[feature]) == (0, counts.outside_support)


@pytest.mark.parametrize("summary", [None, Summary()])
def test_preselection_logs_warning(preselected_model, summary, caplog):
    corrector = FlowCorrector(preselected_model, is_data=False)
    columns = draw_unselected_sample()
    with caplog.at_level(logging.WARNING, "flowmorph"):
        corrector({name: values[290:] for name, values in columns.items()}, summary=summary)
        assert not caplog.records
        corrector(columns, summary=summary)
    assert "(preselected: 290)" in caplog.text


def test_apply_warns_and_stores_feature_counts(preselected_model, tmp_path, caplog):
    columns = draw_unselected_sample()
    with uproot.recreate(tmp_path / "signal.root") as file:
        file.mktree("Events", {name: values.dtype for name, values in columns.items()}).extend(columns)
    for _ in range(2):  # the second run reads the counts from the finished output
        manifest = flowmorph.apply(preselected_model, tmp_path / "signal.root", tmp_path / "out", is_data=False)
        counts = manifest.summary.counts
        assert counts.corrected == 710
        assert counts.outside_support == 290
        assert counts.unchanged_by_feature == {"preselected": 290}
    assert any(record.levelno == logging.WARNING and "preselected: 290" in record.message for record in caplog.records)


def test_feature_counts_add_up_over_chunks_and_json(preselected_model):
    columns = draw_unselected_sample()
    chunks = [{name: values[start : start + 200] for name, values in columns.items()} for start in range(0, 1000, 200)]
    stored = [json.dumps(vars(correct_and_count(preselected_model, chunk)[1])) for chunk in chunks]
    _, expected = correct_and_count(preselected_model, columns)
    assert sum((Counts(**json.loads(text)) for text in stored), Counts()) == expected
    assert Counts(corrected=5, unphysical=1).total == 5  # as an earlier release stored them


def test_feature_counts_with_tensors(preselected_model):
    columns = draw_unselected_sample()
    tensors = {name: torch.from_numpy(values) for name, values in columns.items()}
    assert correct_and_count(preselected_model, tensors)[1] == correct_and_count(preselected_model, columns)[1]


@pytest.mark.dask
def test_feature_counts_with_dask_awkward(preselected_model):
    dak, dask, ak = (pytest.importorskip(name) for name in ("dask_awkward", "dask", "awkward"))
    columns = draw_unselected_sample()
    summary = Summary()
    FlowCorrector(preselected_model, is_data=False)(dak.from_awkward(ak.Array(columns), 5), summary=summary)
    (computed,) = dask.compute(summary, scheduler="synchronous")
    assert computed.counts == correct_and_count(preselected_model, columns)[1]


@pytest.mark.slow
def test_exported_header_leaves_unseen_values_unchanged(tmp_path):
    compiler = exported.find_compiler("g++")
    if not compiler:
        pytest.skip("g++ is not installed")
    names = ["many_codes", "codes", "fraction"]
    model = train_small_model(draw_sample(names, 3000, 0, 1), draw_sample(names, 3000, 1, 2), names, ["pt"], steps=20)
    inputs = draw_sample(names, 200, 0, 3) | {"eta": np.zeros(200, "f4"), "phi": np.zeros(200, "f4")}
    for name in names:
        inputs[name][:100] = np.resize(FEATURE_TYPES[name].unsupported_values, 100)
    flowmorph.export(model, tmp_path / "photons.hpp")
    program = exported.build_program(compiler, [tmp_path / "photons.hpp"], [])
    results, _ = exported.run_program(
        program, "photons", FlowCorrector(model), inputs
    )  # (n_variants, n_features, n_rows)
    is_unchanged = results == np.stack([inputs[name] for name in names])
    assert is_unchanged[..., :100].all()
    assert not is_unchanged[..., 100:].all(axis=-1).any()
