"""The size of the correction in a report."""

import numpy as np
import pytest
from support.helpers import train_small_model

import flowmorph


def generate_sample(missing_fraction, seed):
    rng = np.random.default_rng(seed)
    jet_eta = np.where(rng.random(4000) < missing_fraction, -999, rng.normal(size=4000))
    return {"jet_eta": jet_eta, "pt": rng.uniform(20, 100, 4000)}


def test_displacement_excludes_sentinel_of_unbounded_feature():
    model = train_small_model(generate_sample(0.5, 1), generate_sample(0.3, 2), ["jet_eta"], ["pt"], steps=100)
    assert model.header.get_feature("jet_eta").bounds == (None, None)
    metrics = flowmorph.validate(model, mc=generate_sample(0.5, 3)).metrics["features"]["jet_eta"]
    assert metrics["share_leaving_a_mass"] == pytest.approx(0.2, abs=0.04)
    assert metrics["mean_move_sigma"] < 0.5
