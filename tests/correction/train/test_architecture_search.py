"""The search for the network size."""

import numpy as np
import pytest

import flowmorph


def generate_rows(sample_index, frequency):
    rng = np.random.default_rng(sample_index)
    a, b = rng.normal(0.2 * sample_index, 1, (2, 10_000))
    return {"a": a, "b": b, "y": rng.normal(np.sin(frequency * a) * np.sin(frequency * b), 0.1)}


@pytest.mark.slow
@pytest.mark.parametrize(("frequency", "is_smallest"), [(0, True), (2, False)])
def test_network_size_grows_only_for_nonlinear_dependence(frequency, is_smallest):
    config = {"features": ["y"], "conditions": ["a", "b"], "fits": 1, "steps": 300}
    mc, data = generate_rows(0, frequency), generate_rows(1, frequency)
    header = flowmorph.train(config, mc=mc, data=data, progress=False).header
    assert ((header.hidden, header.bins) == (12, 4)) == is_smallest
