"""Training checks the config's `derived` quantities before it fits, and its rows do not depend on them."""

import awkward as ak
import numpy as np
import pytest
import xgboost

import flowmorph
from flowmorph import Config, FlowmorphError
from flowmorph.correction.train import pipeline
from flowmorph.correction.train.input_rows import read_training_rows

CONFIG = {"features": ["x"], "conditions": ["pt"]}


def make_columns(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=1000) for name in ("x", "pt", "isolation")}


@pytest.fixture(autouse=True)
def forbid_fit(monkeypatch):
    monkeypatch.setattr(pipeline, "fit_model", lambda *args, **kwargs: pytest.fail("the fit was started"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expression": "x + isolaton"}, "isolaton.*Did you mean 'isolation'"),
        ({"function": lambda columns: columns["x"], "inputs": ["isolaton"]}, "isolaton.*Did you mean 'isolation'"),
        ({"function": lambda columns: columns["isolation"]}, "reads 'isolation'"),
        ({"function": lambda columns: 1.0}, "one number for each row"),
        ({"classifier": "absent.json"}, "no classifier file"),
    ],
)
def test_train_raises_before_fit_if_derived_is_invalid(settings, message):
    with pytest.raises(FlowmorphError, match=message):
        flowmorph.train(CONFIG | {"derived": {"score": settings}}, mc=make_columns(0), data=make_columns(1))


def test_train_raises_before_fit_if_data_lack_classifier_input(tmp_path):
    matrix = xgboost.DMatrix(np.eye(2), label=[0, 1], feature_names=["x", "isolation"])
    xgboost.train({}, matrix, 1).save_model(tmp_path / "id.json")
    data = make_columns(1)
    del data["isolation"]
    config = CONFIG | {"derived": {"score": {"classifier": tmp_path / "id.json"}}}
    with pytest.raises(FlowmorphError, match=r"data: .*'isolation'"):
        flowmorph.train(config, mc=make_columns(0), data=data)


@pytest.mark.parametrize("has_missing_values", [False, True])
def test_training_rows_do_not_depend_on_derived(has_missing_values):
    mc, data = ak.Array(make_columns(0)), ak.Array(make_columns(1))
    if has_missing_values:
        mc["isolation"] = ak.mask(mc.isolation, mc.x > 0)

    def mutate_columns(columns):
        columns["x"] += columns["isolation"]
        return columns["x"]

    derived = {"score": {"function": mutate_columns, "inputs": ["isolation"]}}
    expected, expected_cutflows, _ = read_training_rows(Config.load(CONFIG), mc, data)
    actual, actual_cutflows, _ = read_training_rows(Config.load(CONFIG | {"derived": derived}), mc, data)
    assert actual_cutflows == expected_cutflows
    np.testing.assert_equal([vars(rows) for rows in actual], [vars(rows) for rows in expected])
