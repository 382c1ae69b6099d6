"""Several models in one step: categories, eras, truth labels, names, units and collections."""

import json
import pickle

import awkward as ak
import numpy as np
import pandas as pd
import pytest
import uproot
from coffea.nanoevents import BaseSchema, NanoEventsFactory, PHYSLITESchema
from support.helpers import arrays_equal, open_nanoevents, read_tree, write_tree

import flowmorph
from flowmorph import Config, ConfigError, Correction, FlowCorrector, FlowmorphError, Summary
from flowmorph.cli import main
from flowmorph.processors import CorrectionHistograms

SHORT_TRAINING = {"steps": 20, "fits": 1}
REGION_CUTS = {"barrel": "abs(eta) < 1.44", "endcap": "abs(eta) > 1.57"}
NAME_MAP = {"x": "X / 4", "pt": "PT / 1024"}  # the inverse of `rename_columns`; powers of 2 are exact


def make_rows(seed, shift=0.0, row_count=4000):
    """Return rows whose x is shifted by `shift` in the barrel, and by `-shift` in the endcap."""
    rng = np.random.default_rng(seed)
    pt = rng.uniform(20, 100, row_count).astype("f4")
    eta = rng.uniform(-2.5, 2.5, row_count).astype("f4")
    x = rng.normal(np.where(abs(eta) < 1.5, shift, -shift) + pt / 100).astype("f4")
    return {"x": x, "pt": pt, "eta": eta, "flavour": rng.choice([0, 5], row_count)}


def drop_flavour(columns):
    return {name: values for name, values in columns.items() if name != "flavour"}


def rename_columns(columns):
    return {"X": columns["x"] * 4, "PT": columns["pt"] * 1024, "eta": columns["eta"]}


def train_model(mc_rows=None, data_rows=None, **settings):
    """Train x briefly, on `mc_rows` and `data_rows` or on the files in `settings`."""
    return flowmorph.train({"features": "x", **SHORT_TRAINING, **settings}, mc=mc_rows, data=data_rows, progress=False)


@pytest.fixture(scope="module")
def region_model():
    return train_model(make_rows(1), make_rows(2, 1), conditions="pt", categories=REGION_CUTS)


@pytest.fixture
def events(toy_files):
    return open_nanoevents(toy_files / "mc.root")


def test_categories_are_corrected_separately(region_model, tmp_path):
    path = tmp_path / "model.safetensors"
    region_model.save(path)
    mc = make_rows(3)
    summary = Summary()
    shifts = FlowCorrector.from_file(path).correct(mc, summary=summary)["x"] - mc["x"]
    is_barrel = abs(mc["eta"]) < 1.44
    is_endcap = abs(mc["eta"]) > 1.57
    assert [shifts[is_barrel].mean(), shifts[is_endcap].mean()] == pytest.approx([1, -1], abs=0.15)
    assert not shifts[~is_barrel & ~is_endcap].any()
    assert (summary.counts.corrected, summary.counts.total) == ((is_barrel | is_endcap).sum(), 4000)
    assert "category endcap: abs(eta) > 1.57" in flowmorph.inspect(path)
    assert list(Correction.from_file(path)) == list(REGION_CUTS)
    high_pt_shifts = FlowCorrector(region_model, apply_to="pt > 50").correct(mc)["x"] - mc["x"]
    assert np.array_equal(high_pt_shifts, np.where(mc["pt"] > 50, shifts, 0))


@pytest.mark.parametrize("options", [{}, {"replace": True, "variations": True}])
def test_model_list_and_consecutive_steps_equal_categories(region_model, options):
    mc = ak.Array(make_rows(3))
    options = options | {"is_data": False}
    expected = FlowCorrector(region_model, **options)(mc)
    assert arrays_equal(FlowCorrector([region_model["barrel"], region_model["endcap"]], **options)(mc), expected)

    barrel_step = FlowCorrector(region_model["barrel"], **options)
    endcap_step = FlowCorrector(region_model["endcap"], **options)
    assert arrays_equal(endcap_step(barrel_step(mc)), expected)
    is_barrel = abs(mc.eta) < 1.44
    assert arrays_equal(barrel_step(mc).x_corr[is_barrel], expected.x_corr[is_barrel])
    with pytest.raises(FlowmorphError, match="x has been corrected already in"):
        barrel_step(expected)


def test_apply_with_categories_or_models_of_same_field(region_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in region_model:
        region_model[name].save(f"{name}.safetensors")
    write_tree("in.root", make_rows(3))
    arguments = ["barrel.safetensors", "in.root", "--model", "endcap.safetensors", "-o", "two_models", "--simulation"]
    assert main(["apply", *arguments]) == 0
    flowmorph.apply(region_model, "in.root", "one_model", is_data=False)
    expected = FlowCorrector(region_model).correct(make_rows(3))["x"]
    for directory in ("one_model", "two_models"):
        assert arrays_equal(read_tree(f"{directory}/in.root").x_corr, expected)


@pytest.mark.parametrize(
    ("categories", "message"),
    [
        (REGION_CUTS | {"crack": "1.44 < abs(eta) < 1.45"}, "category 'crack': mc: 100 rows are needed"),
        (REGION_CUTS | {"hard": "pt > 90"}, "'barrel' and 'hard' overlap"),
        ({"b": "flavour == 5"}, "data: there is no branch named 'flavour'.* give each data sample its value"),
        ({"high": "x > 0"}, "category 'high' names the feature 'x'"),
    ],
)
def test_train_raises_for_invalid_categories(categories, message):
    with pytest.raises(FlowmorphError, match=message):
        train_model(make_rows(1), drop_flavour(make_rows(2)), conditions="pt", categories=categories)


@pytest.mark.slow
def test_validate_reports_each_category(tmp_path):
    """The data have other names, lack the truth label, and are shifted in the endcap after the training."""
    model = train_model(
        make_rows(1),
        rename_columns(make_rows(2, 1)),
        categories=REGION_CUTS,
        conditions="log(pt)",
        apply_to="flavour >= 0",
        data={"name_map": NAME_MAP},
    )
    data = make_rows(4, 1)
    data["x"][abs(data["eta"]) > 1.5] += 1
    report = flowmorph.validate(model, output=tmp_path, mc=make_rows(3), data=rename_columns(data))
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["verdict"] == "does not close"
    assert [category["verdict"] for category in metrics["categories"].values()] == ["closes", "does not close"]
    assert "endcap: The correction does not close" in report.verdict
    assert "endcap: abs(eta) &gt; 1.57" in (tmp_path / "index.html").read_text(encoding="utf-8")
    with uproot.open(tmp_path / "histograms.root") as file:
        assert file["barrel/feature/x/after"].values().sum() > file["endcap/feature/x/after"].values().sum()

    high_pt_mc = rename_columns(make_rows(5) | {"pt": make_rows(5)["pt"] + 40}) | {"flavour": 0}
    transfer_report = flowmorph.validate(FlowCorrector(model, name_map=NAME_MAP), mc=high_pt_mc)
    assert transfer_report.metrics["share_outside_training"] == pytest.approx(0.5, abs=0.06)


def test_correct_raises_if_two_models_select_one_object(region_model):
    with pytest.raises(ConfigError, match=r"belong to two models.*'barrel' of model 1.*model 2"):
        FlowCorrector([region_model, region_model["barrel"]]).correct(make_rows(3))
    with pytest.raises(ConfigError, match="two models correct x"):
        FlowCorrector([region_model["barrel"], region_model["endcap"]], apply_to="").correct(make_rows(3))


@pytest.mark.slow
def test_path_template_selects_model_by_metadata(era_models, toy_files, tmp_path):
    for path in era_models.parent.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    pickled = pickle.dumps(FlowCorrector.from_file(tmp_path / era_models.name))
    for path in tmp_path.iterdir():  # a worker does not have the files
        path.unlink()
    corrector = pickle.loads(pickled)

    expected = {}
    for era in (2022, 2023):
        events = open_nanoevents(toy_files / "mc.root", metadata={"dataset": "dy", "era": era})
        expected[era] = FlowCorrector.from_file(str(era_models).format(era=era))(events).Photon.r9_corr
        assert arrays_equal(corrector(events).Photon.r9_corr, expected[era])
        assert arrays_equal(corrector(events[["Photon", "Rho", "event"]][:5]).Photon.r9_corr, expected[era][:5])
    assert not arrays_equal(expected[2022], expected[2023])

    fileset = {"dy": {"files": {str(toy_files / "mc.root"): "Events"}, "metadata": {"era": 2023}}}
    (output,) = flowmorph.apply(corrector, fileset, tmp_path).outputs
    assert arrays_equal(read_tree(output).Photon_r9_corr, expected[2023])
    for metadata, message in (({"era": 2024}, "'dy' has era '2024', for which"), ({}, "'dy' has no metadata 'era'")):
        with pytest.raises(FlowmorphError, match=message):
            corrector(open_nanoevents(toy_files / "mc.root", metadata={"dataset": "dy", **metadata}))


@pytest.mark.slow
def test_histograms_are_split_by_category(era_models, events):
    corrector = FlowCorrector.from_file(str(era_models).format(era=2022))
    histograms = CorrectionHistograms(corrector, reweight=False).process(events)["histograms"]
    for name, mask in (("barrel", abs(events.Photon.eta) < 1.44), ("endcap", abs(events.Photon.eta) > 1.57)):
        assert histograms[name]["r9"].continuum["after", :].sum(flow=True).value == ak.sum(mask)


@pytest.mark.parametrize("constants", [{"run": 380_000, "luminosityBlock": 1}, {"isData": True}])
def test_truth_label_is_required_only_in_simulation(tmp_path, constants):
    mc_path = write_tree(tmp_path / "mc.root", make_rows(1) | {"isData": np.zeros(4000, bool)})
    data_path = write_tree(tmp_path / "data.root", drop_flavour(make_rows(2, 1)) | {"isData": np.ones(4000, bool)})
    model = train_model(mc={"files": mc_path, "cut": "flavour == 5"}, data=data_path, apply_to="flavour == 5")

    other_data = drop_flavour(make_rows(4, 1)) | {name: np.full(4000, value) for name, value in constants.items()}
    inputs = [mc_path, data_path, write_tree(tmp_path / "other.root", other_data)]
    mc, *data_outputs = map(read_tree, flowmorph.apply(model, inputs, tmp_path / "out", progress=False).outputs)
    assert arrays_equal(mc.x_corr != mc.x, mc.flavour == 5)
    for data in (*data_outputs, FlowCorrector(model)(ak.Array(other_data))):
        assert arrays_equal(data.x_corr, data.x)
    with pytest.raises(FlowmorphError, match="no branch named 'flavour'"):
        FlowCorrector(model)(other_data | {"isData": np.zeros(4000, bool)})


def test_train_subtracts_sample_with_negative_weight(tmp_path):
    signal = make_rows(2, row_count=8000)
    signal["x"] += 0.5
    background = make_rows(3)
    background["x"] -= 2
    background_estimate = make_rows(5, row_count=8000)
    background_estimate["x"] -= 2
    mixture = {name: np.concatenate([signal[name], background[name]]) for name in ("x", "pt")}
    data_samples = [
        {"files": write_tree(tmp_path / "data.root", mixture)},
        {"files": write_tree(tmp_path / "estimate.root", background_estimate), "weight": -0.5},
    ]
    model = train_model(mc=write_tree(tmp_path / "mc.root", make_rows(1)), data=data_samples)
    mc = make_rows(6)
    assert np.median(FlowCorrector(model).correct(mc)["x"] - mc["x"]) == pytest.approx(0.5, abs=0.12)


def test_results_are_bit_identical_with_expressions_names_and_units(tmp_path):
    def precompute_inputs(rows):
        return {"x": rows["x"], "log(pt)": np.log(rows["pt"]), "abs(eta)": abs(rows["eta"]), "pt": rows["pt"]}

    settings = {"conditions": ["log(pt)", "abs(eta)"], "cut": "pt > 25"}
    reference_model = train_model(precompute_inputs(make_rows(1)), precompute_inputs(make_rows(2, 1)), **settings)
    mc_path = write_tree(tmp_path / "mc.root", make_rows(1) | {"weights": ak.Array([[1.0, -9.0]] * 4000)})
    data = rename_columns(make_rows(2, 1))
    data_path = write_tree(tmp_path / "data.root", data)
    model = train_model(
        mc={"files": mc_path, "weight": "weights[0]"}, data={"files": data_path, "name_map": NAME_MAP}, **settings
    )

    mc = make_rows(3)
    expected = FlowCorrector(reference_model).correct(precompute_inputs(mc))["x"]
    assert not np.array_equal(expected, mc["x"])
    assert np.array_equal(FlowCorrector(model).correct(mc)["x"], expected)
    renamed_results = FlowCorrector(reference_model, name_map=NAME_MAP).correct(rename_columns(mc))
    assert np.array_equal(renamed_results["X"], expected * 4)

    manifest = flowmorph.apply(model, data_path, tmp_path / "out", is_data=True, progress=False)
    assert arrays_equal(read_tree(manifest.outputs[0]).X_corr, data["X"])


def test_correct_uses_units_of_training_simulation():
    def scale_pt(rows):
        return rows | {"pt": rows["pt"] * 1024}

    model = train_model(scale_pt(make_rows(1)), make_rows(2, 1), mc={"name_map": {"pt": "pt / 1024"}}, conditions="pt")
    summary = Summary()
    actual = FlowCorrector(model).correct(scale_pt(make_rows(3)), summary=summary)["x"]
    assert summary.counts.condition_out_of_range < 20
    assert np.array_equal(actual, FlowCorrector(model, name_map={"pt": "pt"}).correct(make_rows(3))["x"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"name_map": {"ptt": "pt"}}, "conditions": "pt"}, "does not use 'ptt'. Did you mean 'pt'"),
        ({"data": {"name_map": {"x": "x + 1"}}}, "'x' must be a column, or a column times"),
        ({"data": {"name_map": {"x": "X"}, "cut": "X > 0"}}, "names the feature 'X'"),
        ({"data": {"name_map": {"ok": "x > 0"}}, "cut": "ok"}, "names the feature 'ok'"),
        ({"conditions": "x / pt"}, "would change with the feature 'x'"),
        ({"conditions": "ln(pt)"}, "no function 'ln'"),
        ({"conditions": "log(ptt)"}, "'ptt'. Did you mean 'pt'"),
        ({"conditions": "pt[0]"}, "'pt' holds no lists"),
    ],
)
def test_train_raises_for_invalid_names(settings, message):
    with pytest.raises(FlowmorphError, match=message):
        train_model(make_rows(1), make_rows(2), **settings)


def test_config_parses_unquoted_function_of_two_arguments(tmp_path):
    (tmp_path / "config.yaml").write_text("features: x\nconditions: [min(pt, 80), abs(eta)]")
    assert Config.from_file(tmp_path / "config.yaml").conditions == ("min(pt, 80)", "abs(eta)")


@pytest.mark.parametrize(
    ("cut", "expected"),
    [("jets[0] > 15", [1, 0, 0, 1]), ("not jets[1] > 30", [1, 1, 1, 0]), ("jets[-1] < 30", [1, 0, 1, 0])],
)
def test_comparison_is_false_for_missing_list_element(region_model, cut, expected):
    columns = {name: values[:4] for name, values in make_rows(3).items()}
    columns["jets"] = ak.Array([[50.0, 20.0], [], [10.0], [20.0, 60.0]])
    is_changed = FlowCorrector(region_model["barrel"], apply_to=cut).correct(columns)["x"] != columns["x"]
    assert is_changed.tolist() == expected


def test_several_collections_equal_separate_correctors(tmp_path):
    def make_tracks(seed, shift=0):
        branches = {}
        for offset, track in enumerate(("K", "pi")):
            branches |= {f"{track}_{name}": values for name, values in make_rows(seed + offset, shift).items()}
        return branches

    model = train_model(
        make_tracks(1), make_tracks(3, 1), conditions="pt", collection=["K", "pi"], cut="abs(eta) < 1.44"
    )
    assert model.header.provenance["samples"]["mc"]["read"] == 8000
    model.save(tmp_path / "model.safetensors")
    mc = make_tracks(5)
    command = ["apply", str(tmp_path / "model.safetensors"), str(write_tree(tmp_path / "in.root", mc))]
    assert main([*command, "-o", str(tmp_path / "out"), "--collection", "pi", "--collection", "K", "--simulation"]) == 0
    for track in ("K", "pi"):
        expected = FlowCorrector(model, collection=track).correct(mc)["x"]
        assert np.mean(expected - mc[f"{track}_x"]) == pytest.approx(1, abs=0.1)
        assert arrays_equal(read_tree(tmp_path / "out" / "in.root")[f"{track}_x_corr"], expected)
        assert arrays_equal(FlowCorrector(model).correct(mc)[f"{track}_x"], expected)


@pytest.mark.slow
def test_several_collections_keep_cross_references(model, ntuples):
    events = open_nanoevents(ntuples / "nano_tt_v15.root")
    mask = events.event % 2 == 0
    actual = FlowCorrector(model, collection=["Photon", "Electron"])(events[mask])
    expected = FlowCorrector(model, collection="Electron")(FlowCorrector(model)(events))[mask]
    assert actual.Electron.matched_photon.r9_corr.tolist() == expected.Electron.matched_photon.r9_corr.tolist()
    assert actual.Photon.matched_electron.r9_corr.tolist() == expected.Photon.matched_electron.r9_corr.tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_physlite_names_resolve_equally_in_coffea_and_apply(region_model, ntuples, tmp_path):
    path = ntuples / "PHYSLITE_example.root"
    branch_prefixes = ("AnalysisElectronsAuxDyn.", "EventInfoAuxDyn.")
    events = NanoEventsFactory.from_root(
        {str(path): "CollectionTree"},
        schemaclass=PHYSLITESchema,
        iteritems_options={"filter_name": lambda name: name.startswith(branch_prefixes)},
    ).events()
    name_map = {"x": "topoetcone20 / 1000", "pt": "pt / 1000"}
    is_in_crack = (abs(events.Electrons.eta) >= 1.44) & (abs(events.Electrons.eta) <= 1.57)
    is_selected = ~is_in_crack & (events.EventInfo.mcEventWeights[:, 0] > 0)
    for collection, weights in (("Electrons", "mcEventWeights"), ("AnalysisElectrons", "EventInfo.mcEventWeights")):
        corrector = FlowCorrector(region_model, collection=collection, apply_to=f"{weights}[0] > 0", name_map=name_map)
        expected = corrector(events).Electrons.topoetcone20_corr
        assert arrays_equal(expected != events.Electrons.topoetcone20, is_selected)
        (output,) = flowmorph.apply(corrector, path, tmp_path / collection, tree="CollectionTree", friend=True).outputs
        actual = read_tree(output, "CollectionTree")["AnalysisElectronsAuxDyn.topoetcone20_corr"]
        assert arrays_equal(actual, expected)


def test_data_frame_input_returns_data_frame(region_model):
    frame = pd.DataFrame(make_rows(3), index=np.arange(4000)[::-1] * 2).assign(note="text")
    expected = FlowCorrector(region_model).correct(make_rows(3))["x"]
    corrector = FlowCorrector(region_model, is_data=False)
    pd.testing.assert_frame_equal(corrector(frame), frame.assign(x_corr=expected))
    pd.testing.assert_frame_equal(corrector.correct(frame), frame[[]].assign(x=expected))
    assert "x_corr" not in frame


def test_apply_reuses_tree_pattern_of_training(tmp_path):
    for shift, name in enumerate(("mc", "data")):
        with uproot.recreate(tmp_path / f"{name}.root") as file:
            for index in (1, 2):
                file.mkrntuple(f"DF_{index}/t", ak.Array(make_rows(2 * shift + index, shift)))
    model = train_model(mc=tmp_path / "mc.root", data=tmp_path / "data.root", tree="DF_*/t")
    manifest = flowmorph.apply(model, tmp_path / "mc.root", tmp_path / "out", is_data=False)
    assert manifest.summary.counts.corrected == 8000


def test_corrected_column_survives_pickling(model, toy_files):
    corrected = FlowCorrector(model)(open_nanoevents(toy_files / "mc.root", "eager", schemaclass=BaseSchema))
    assert arrays_equal(pickle.loads(pickle.dumps(corrected.Photon_r9_corr)), corrected.Photon_r9_corr)
