"""Edge cases of events, and samples larger than memory, from the training to the output file."""

import tracemalloc

import awkward as ak
import numpy as np
import pytest
from support.helpers import arrays_equal, read_tree, write_parquet, write_rntuple, write_tree

import flowmorph
from flowmorph import Config, FlowCorrector, FlowmorphError
from flowmorph.correction.samples.holdout import TrainingSplit
from flowmorph.correction.samples.loader import read_samples
from flowmorph.io.ntuples import base

CONFIG = {"collection": "Photon", "features": ["r9", "hoe"], "conditions": ["pt"], "steps": 10, "fits": 1}


def map_photon_branches(branches, function):
    return {name: function(values) if name.startswith("Photon") else values for name, values in branches.items()}


def clear_first_events(values):
    """Remove all objects of the first 1500 events, which is more than one chunk."""
    return values[(ak.local_index(values) >= 0) & (np.arange(len(values)) >= 1500)]


EDGE_CASES = {
    "no events": lambda branches: {name: values[:0] for name, values in branches.items()},
    "no objects": lambda branches: map_photon_branches(branches, lambda values: values[:, :0]),
    "empty first chunk": lambda branches: map_photon_branches(branches, clear_first_events),
    "float64": lambda branches: map_photon_branches(branches, lambda values: ak.values_astype(values, np.float64)),
    "large event numbers": lambda branches: branches | {"event": branches["event"] + np.uint64(2**64 - 3000)},
}


@pytest.fixture(scope="module")
def branches(toy_files):
    names = ["event", *(f"Photon_{name}" for name in ("r9", "sieie", "hoe", "pt", "eta", "phi"))]
    events = read_tree(toy_files / "mc.root", branches=names)
    return {name: events[name] for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("write", [write_tree, write_rntuple, write_parquet])
@pytest.mark.parametrize("case", EDGE_CASES)
def test_train_and_apply_with_edge_case_events(model, branches, toy_files, tmp_path, monkeypatch, case, write):
    monkeypatch.setattr(base, "CHUNK_ENTRIES", 1000)
    inputs = EDGE_CASES[case](branches)
    write(tmp_path / "in", inputs)
    flowmorph.apply(model, tmp_path / "in", tmp_path / "out", is_data=False, progress=False)
    read = ak.from_parquet if write is write_parquet else read_tree
    written = read(tmp_path / "out" / "in")
    assert written.Photon_hoe_corr.tolist() == FlowCorrector(model, is_data=False)(inputs)["Photon_hoe_corr"].tolist()
    assert written.event.tolist() == inputs["event"].tolist()

    config = CONFIG | {"mc": tmp_path / "in", "data": toy_files / "data.root"}
    object_count = ak.count(inputs["Photon_pt"])
    if object_count:
        assert flowmorph.train(config, progress=False).header.provenance["samples"]["mc"]["selected"] == object_count
    else:
        with pytest.raises(FlowmorphError, match="mc: there are no rows"):
            flowmorph.train(config, progress=False)


def test_event_numbers_beyond_float64_precision_stay_distinct(model):
    event = np.arange(2000, dtype=np.uint64) + np.uint64(2**63)
    identical_photons = {
        "r9": np.full(2000, 0.9),
        "sieie": np.full(2000, 0.009),
        "hoe": np.zeros(2000),
        "pt": 40.0,
        "eta": 0.5,
    }
    hoe = FlowCorrector(model, apply_to="event % 2 == 1").correct(identical_photons | {"event": event})["hoe"]
    assert not hoe[::2].any()
    assert len(np.unique(hoe[1::2])) > 20  # in float64 there would be only two distinct event numbers


def test_missing_values_in_file_are_unchanged_and_counted(model, branches, toy_files, tmp_path):
    is_missing = branches["Photon_pt"] < 30
    write_parquet(tmp_path / "in", branches | {"Photon_pt": ak.mask(branches["Photon_pt"], ~is_missing)})
    flowmorph.apply(model, tmp_path / "in", tmp_path / "out", is_data=False, progress=False)
    expected = ak.where(
        is_missing, branches["Photon_r9"], FlowCorrector(model, is_data=False)(branches)["Photon_r9_corr"]
    )
    assert arrays_equal(ak.from_parquet(tmp_path / "out" / "in").Photon_r9_corr, expected)
    trained = flowmorph.train(CONFIG | {"mc": tmp_path / "in", "data": toy_files / "data.root"}, progress=False)
    assert trained.header.provenance["samples"]["mc"]["non_finite"] == ak.sum(is_missing)


def test_read_samples_memory_is_bounded_by_max_rows(tmp_path):
    rng = np.random.default_rng(0)
    write_tree(tmp_path / "data.root", {"x": rng.normal(1, 1, 5000)})
    large_sample = ak.Array({"x": rng.normal(size=2_000_000)})
    ak.to_parquet(large_sample, tmp_path / "mc", row_group_size=20_000, compression=None)
    config = Config(mc=tmp_path / "mc", data=tmp_path / "data.root", features="x", max_rows=5000)
    tracemalloc.start()
    (mc, _), cutflows = read_samples(config, None, None, TrainingSplit(0))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(mc), cutflows["mc"].read) == (5000, 2_000_000)
    assert mc.features.std() == pytest.approx(1, abs=0.05)
    assert peak_bytes < (tmp_path / "mc").stat().st_size / 2


@pytest.mark.parametrize(("feature_count", "expected"), [(3, 5_000_000), (100, 1_000_000)])
def test_default_row_limit_decreases_with_feature_count(feature_count, expected):
    assert Config(features=[f"x{index}" for index in range(feature_count)]).row_limit == expected
