"""Strength variations, bootstrap replicas, and the uncertainties that are computed from them."""

import runpy

import awkward as ak
import hist
import numpy as np
import pytest
import torch
from support.helpers import arrays_equal, open_nanoevents, read_tree, train_small_model
from support.paths import REPOSITORY

import flowmorph
from flowmorph import Correction, FlowCorrector, FlowmorphError, replica_error, toy
from flowmorph.cli import main
from flowmorph.runtime.cluster import connect


def generate_rows(is_data, seed, row_count=30_000):
    rng = np.random.default_rng(seed)
    condition = rng.normal(size=row_count)
    return {
        "c": condition,
        "x": rng.normal(is_data * (1 + 0.5 * np.tanh(condition))),
        "iso": np.where(rng.random(row_count) < 0.6 - 0.3 * is_data, 0, 1 + rng.exponential(1 + is_data, row_count)),
        "mc_sentinel": np.where(rng.random(row_count) < 0.2 * (1 - is_data), -1, rng.random(row_count)),
        "count": rng.poisson(8 + 0.6 * is_data, row_count),
    }


@pytest.fixture(scope="module")
def mixed_model():
    return train_small_model(
        generate_rows(0, 1), generate_rows(1, 2), ["x", "iso", "mc_sentinel", "count"], ["c"], steps=600, fits=3
    )


@pytest.fixture(scope="module")
def replica_model():
    mc, data = toy.photons(3000, 0, 1), toy.photons(3000, 2, 2)
    return train_small_model(mc, data, ["r9", "hoe"], ["pt"], collection="Photon", steps=50, replicas=3)


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "strength"), [("_corrDown", 0.5), ("_corrUp", 1.5)])
def test_variations_scale_quantiles_and_point_masses(mixed_model, suffix, strength):
    mc = generate_rows(0, 3)
    varied = FlowCorrector(mixed_model, variations=True).correct(mc)
    for side in (mc["c"] > 0, mc["c"] < 0):
        expected = strength * (1 + 0.5 * np.tanh(mc["c"][side])).mean()
        assert (varied["x" + suffix] - mc["x"])[side].mean() == pytest.approx(expected, abs=0.08)
    iso = varied["iso" + suffix]
    assert np.mean(iso == 0) == pytest.approx(0.6 - 0.3 * strength, abs=0.02)
    assert iso[iso != 0].min() > 0.95, "nothing lies between the point mass and the continuum"
    assert iso[iso != 0].mean() == pytest.approx(2 + strength, abs=0.1)
    assert np.mean(varied["mc_sentinel" + suffix] == -1) == pytest.approx(max(0.2 * (1 - strength), 0), abs=0.02)
    assert varied["count" + suffix].dtype == mc["count"].dtype
    assert varied["count" + suffix].mean() - mc["count"].mean() == pytest.approx(0.6 * strength, abs=0.12)


@pytest.mark.slow
def test_strength_0_is_identity_and_strength_1_is_nominal(mixed_model):
    mc = generate_rows(0, 3, 2000)
    varied = FlowCorrector(mixed_model, variations=(0, 1)).correct(mc)
    for name in ("x", "iso", "mc_sentinel", "count"):
        assert np.mean(np.abs(varied[f"{name}_corrDown"] - mc[name]) > 0.02) < 0.01
        assert np.mean(np.abs(varied[f"{name}_corrUp"] - varied[name]) > 0.02) < 0.01


@pytest.mark.slow
def test_variations_and_replicas_are_optional_and_validated(replica_model, mixed_model):
    assert list(FlowCorrector(replica_model).correct(toy.photons(5, 0, 1))) == ["r9", "hoe"]
    with pytest.raises(FlowmorphError, match="has no replicas"):
        FlowCorrector(mixed_model, replicas=True)
    with pytest.raises(FlowmorphError, match="two increasing strengths"):
        FlowCorrector(mixed_model, variations=(1.5, 0.5))


@pytest.mark.slow
def test_replicas_have_spread_if_nominal_is_identity():
    model = train_small_model(generate_rows(0, 1, 2000), generate_rows(0, 2, 2000), ["x"], ["c"], steps=100, replicas=6)
    mc = generate_rows(0, 3, 2000)
    corrected = FlowCorrector(model, replicas=True).correct(mc)
    assert np.abs(corrected["x"] - mc["x"]).max() < 1e-4
    spread = np.std([corrected[f"x_corrReplica{i}"].mean() for i in range(6)], ddof=1)
    assert 0.3 < spread / np.sqrt(2 / 1800) < 3


@pytest.mark.slow
def test_variations_and_replicas_agree_between_corrector_and_apply(replica_model, toy_files, tmp_path):
    replica_model.save(tmp_path / "m")
    corrector = FlowCorrector(Correction.from_file(tmp_path / "m"), variations=True, replicas=True)
    events = open_nanoevents(toy_files / "mc.root")
    expected = corrector(events).Photon
    arguments = ["apply", str(tmp_path / "m"), str(toy_files / "mc.root"), str(toy_files / "data.root")]
    assert main([*arguments, "-o", str(tmp_path)]) == 0
    assert "Photon_r9_corrUp" not in read_tree(tmp_path / "mc.root").fields

    friend_directory = tmp_path / "friends"
    assert main([*arguments, "-o", str(friend_directory), "--variations", "--replicas", "--friend"]) == 0
    attached = flowmorph.attach_friend(events, friend_directory / "mc.root").Photon
    data_friend = read_tree(friend_directory / "data.root")
    for field in ("r9_corrUp", "hoe_corrDown", "r9_corrReplica0", "hoe_corrReplica2"):
        nominal_field = field.partition("_")[0] + "_corr"
        assert arrays_equal(attached[field], expected[field])
        assert ak.any(expected[field] != expected[nominal_field])
        assert arrays_equal(data_friend[f"Photon_{field}"], data_friend[f"Photon_{nominal_field}"])


@pytest.mark.slow
def test_replica_error_includes_insignificant_shift():
    mc, data = generate_rows(0, 1, 3000), generate_rows(0, 2, 3000)
    data["x"] += 0.06 - (data["x"].mean() - mc["x"].mean())
    model = train_small_model(mc, data, ["x"], steps=100, replicas=24)
    assert model.header.is_identity
    report = flowmorph.validate(model, {"derived": {"y": {"expression": "x", "cuts": 0}}}, mc=generate_rows(0, 3))
    (efficiency,) = report.metrics["derived"]["y"]["efficiencies"]
    assert efficiency["change"]["value"] == 0
    # The same interval from a parametric bootstrap of the two efficiencies, for 2,700 training rows each.
    mc_counts = np.random.default_rng(0).binomial(2700, np.mean(mc["x"] > 0), 4000)
    data_counts = np.random.default_rng(1).binomial(2700, np.mean(data["x"] > 0), 4000)
    expected = np.quantile(np.abs(data_counts - mc_counts), 0.68) / 2700
    assert 0.7 < efficiency["replica_error"] / expected < 1.4


def test_replicas_get_regions_only_in_long_tails():
    def generate_sample(is_data):
        rng = np.random.default_rng(is_data)
        pt = 25 * rng.random(5000) ** (-1 / 3)
        return {"pt": pt, "eta": rng.uniform(-2, 2, 5000), "x": rng.normal(is_data, 1, 5000)}

    model = train_small_model(generate_sample(0), generate_sample(1), ["x"], ["pt", "eta"], steps=10, replicas=1)
    tails = [interval for (interval,) in model.replicas[0].header.regions[len(model.header.regions) :]]
    assert [(interval.column, interval.high) for interval in tails] == [("pt", None)] * 2
    assert [np.mean(generate_sample(0)["pt"] > interval.low) for interval in tails] == pytest.approx(
        [0.011, 0.05], rel=0.3
    )


@pytest.mark.slow
@pytest.mark.dask
def test_replicas_on_workers_equal_serial_replicas(monkeypatch):
    arguments = {"config": {"features": "x, iso", "conditions": "c", "steps": 30, "fits": 1, "replicas": 3}}
    arguments |= {"mc": generate_rows(0, 1, 12_000), "data": generate_rows(1, 2, 12_000), "progress": False}
    thread_count = torch.get_num_threads()
    serial_model = flowmorph.train(**arguments)
    assert torch.get_num_threads() == thread_count
    monkeypatch.setattr("flowmorph.correction.train.replicas.fit_model", None)  # in this process only
    assert flowmorph.train(**arguments, workers=2).digest == serial_model.digest
    assert len({replica.arrays["weight1"].tobytes() for replica in serial_model.replicas}) == 3
    with pytest.raises(FlowmorphError, match="workers must be at least 1"):
        flowmorph.train(**arguments, workers=0)


@pytest.mark.slow
@pytest.mark.dask
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_replicas_train_on_external_client_or_scheduler(monkeypatch):
    arguments = {"config": {"features": "x, iso", "conditions": "c", "steps": 30, "fits": 1, "replicas": 2}}
    arguments |= {"mc": generate_rows(0, 1, 2000), "data": generate_rows(1, 2, 2000), "progress": False}
    expected = flowmorph.train(**arguments).digest
    monkeypatch.setattr("flowmorph.correction.train.replicas.fit_model", None)  # in this process only
    with connect(1, None) as client:
        assert flowmorph.train(**arguments, client=client).digest == expected
        assert flowmorph.train(**arguments, scheduler=client.scheduler.address).digest == expected
        assert client.submit(abs, -1).result() == 1  # the user's cluster stays open
        with pytest.raises(FlowmorphError, match="only one of workers, scheduler and client"):
            flowmorph.train(**arguments, client=client, workers=1)


@pytest.mark.parametrize("offset", [0, -1, 3, 1e4])
def test_replica_error_covers_68_percent_of_replicas(offset):
    replicas = np.random.default_rng(0).normal(7 + offset, 1, 100_000)
    assert np.mean(abs(replicas - 7) < replica_error(7, replicas)) == pytest.approx(0.683, abs=0.005)
    assert replica_error(7, [7, 7]) == 0
    assert replica_error(7, [9]) == 2


def test_templates_reproduce_replica_covariance():
    rng = np.random.default_rng(0)
    nominal, slope = np.array([4000.0, 2000, 500, 40, 0]), np.linspace(-0.5, 3.5, 5)
    replicas = nominal * (1 + 0.05 * rng.normal(size=(30, 1)) * slope + rng.normal(0.02, 0.02, (30, 1)))
    templates = flowmorph.nuisance_templates(nominal, replicas)
    shifts = np.array([up - nominal for up, _ in templates])
    assert len(templates) == 2

    def compute_correlations(deviations):
        normalized = deviations[:, :4] / np.linalg.norm(deviations[:, :4], axis=0)  # the last bin is empty
        return normalized.T @ normalized

    np.testing.assert_allclose(compute_correlations(shifts), compute_correlations(replicas - nominal), atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(shifts, axis=0), replica_error(nominal, replicas))
    ((up, down),) = flowmorph.nuisance_templates(nominal, replicas, count=1)
    np.testing.assert_allclose(abs(up - down) / 2, replica_error(nominal, replicas))
    assert flowmorph.nuisance_templates(nominal, [nominal] * 3) == []
    with pytest.raises(FlowmorphError, match="with the nominal one's bins"):
        flowmorph.nuisance_templates(nominal, replicas[:, :3])


@pytest.mark.parametrize("storage", [hist.storage.Weight, hist.storage.Int64])
def test_templates_keep_histogram_axes_and_are_non_negative(storage):
    def fill_histogram(*values):
        return hist.Hist(hist.axis.Regular(2, 0, 2), storage=storage()).fill(values)

    nominal = fill_histogram(0.5, 0.5, 1.5)
    ((up, down),) = flowmorph.nuisance_templates(nominal, [fill_histogram(0.5, 0.5, 1.5, 1.5, 1.5, 1.5), nominal])
    assert up.axes == nominal.axes
    np.testing.assert_allclose([up.values(), down.values()], [[2, 1 + replica_error(1, [4, 1])], [2, 0]])
    assert nominal.values().tolist() == [2, 1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver is deprecated")
def test_pyhf_example_fits_true_yield():
    pytest.importorskip("pyhf")
    namespace = runpy.run_path(str(REPOSITORY / "examples" / "pyhf_fit.py"))
    assert 1 <= len(namespace["templates"]) <= 4
    assert namespace["fitted"][namespace["model"].config.poi_index] == pytest.approx(1, abs=0.05)
    assert 0.05 < np.abs(np.delete(namespace["fitted"], namespace["model"].config.poi_index)).max() < 3
