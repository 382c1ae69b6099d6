"""Saving, loading, migrating and validating the file of a correction."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file
from support.paths import FROZEN

import flowmorph
from flowmorph import Correction, FlowCorrector, FlowmorphError, JetModel
from flowmorph.modelfile import file


def test_save_and_load_round_trip(model, model_file, tmp_path):
    loaded = Correction.from_file(model_file)
    assert (loaded.header, loaded.digest) == (model.header, model.digest)
    loaded.save(tmp_path / "resaved")
    assert (tmp_path / "resaved").read_bytes() == model_file.read_bytes()


# For each feature, the index of the row of correction_format1_twins_gaps.npz whose value is outside the support.
# The values are 90, 90, 1.0, 80 and 0.2.
UNSUPPORTED_ROWS = {"iso": 1, "same": 1, "score": 7, "hits": 12, "width": 14}


@pytest.mark.parametrize("stem", ["correction_format1", "correction_format1_twins_gaps", "correction_format2"])
def test_frozen_model_gives_stored_values_inside_support(stem):
    with np.load(FROZEN / f"{stem}.npz") as stored:
        corrector = FlowCorrector.from_file(FROZEN / f"{stem}.safetensors", replicas=True, is_data=False)
        corrected = corrector({name: values for name, values in stored.items() if "_corr" not in name})
        assert sorted(corrected) == sorted(name for name in stored if not name.endswith(("_corrDown", "_corrUp")))
        for name, values in corrected.items():
            expected = stored[name]
            feature = name.partition("_corr")[0]
            if stem.endswith("twins_gaps") and feature in UNSUPPORTED_ROWS:
                expected[UNSUPPORTED_ROWS[feature]] = stored[feature][UNSUPPORTED_ROWS[feature]]
            np.testing.assert_allclose(np.float64(values), expected, rtol=1e-5, atol=2e-5)


def test_inspect_lists_inputs_and_provenance(model, model_file):
    text = flowmorph.inspect(model_file)
    for expected in (model.digest, "Photon", "hoe", "point masses at 0", "effective rows"):
        assert expected in text


def test_inspect_lists_constraints_and_architecture():
    model = Correction.from_file(FROZEN / "correction_format2.safetensors")
    lines = [line.strip() for line in flowmorph.inspect(model).splitlines()]
    assert f"autoregressive order: {', '.join(coordinate.name for coordinate in model.header.coordinates)}" in lines
    for expected in (
        "is a fraction of 1 - neEm",
        "equals 1 - neEm - neHad - muon",
        "at most lead",
        "is 1 except where mass > 0.6",
        "is standardised, conditional on eta, pt",
        "1.3501 < |eta| <= 1.6405",
        "bootstrap replicas: 1",
    ):
        assert expected in lines


@given(st.data())
def test_load_rejects_truncated_or_corrupted_file(model, model_file, tmp_path_factory, data):
    content = bytearray(model_file.read_bytes())
    offset = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[offset:]
    else:
        content[offset] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(content)
    with pytest.raises(FlowmorphError, match=r"damaged\.safetensors"):
        Correction.from_file(path)


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"hidden": 10**9}, {}, "hidden"),
        ({"bins": 9}, {}, "'weight3' has shape"),
        ({}, {"table_starts": np.arange(9, dtype=np.int32) * 10**6}, "table_starts"),
        ({}, {"knots": np.full((2, 5), np.nan, np.float32)}, "not finite"),
    ],
)
def test_load_rejects_inconsistent_header_or_arrays(model, tmp_path, header, arrays, message):
    file.write_model_file(tmp_path / "m", "correction", model.header.as_json() | header, {**model.arrays, **arrays})
    with pytest.raises(FlowmorphError, match=message):
        Correction.from_file(tmp_path / "m")


@pytest.mark.parametrize("name", sorted(path.stem for path in FROZEN.glob("*.safetensors")))
def test_frozen_model_is_saved_losslessly_in_current_format(name, tmp_path):
    model_class = JetModel if name.startswith("jets") else Correction
    old = model_class.from_file(FROZEN / f"{name}.safetensors")
    old.save(tmp_path / "m")
    new = model_class.from_file(tmp_path / "m")
    assert f"format{old.format}" in name
    assert new.format == file.FORMAT_VERSION
    assert new.header == old.header
    np.testing.assert_equal(dict(new.arrays), dict(old.arrays))


def test_migration_copies_cut_and_effective_rows_from_provenance():
    header = Correction.from_file(FROZEN / "correction_format1_twins_gaps.safetensors").header
    assert (header.cut, header.effective_rows) == ("pt > 26", 4743)


def test_load_names_unknown_key_or_array_of_newer_release(model, tmp_path, monkeypatch):
    header = model.header.as_json()
    first_feature, *other_features = header["features"]
    for fields, arrays, message in (
        (header | {"units": "MeV"}, model.arrays, "key 'units'"),
        (
            header | {"features": [first_feature | {"period": 6}, *other_features]},
            model.arrays,
            "key 'features.0.period'",
        ),
        (header, model.arrays | {"weight4": np.zeros(1)}, "array 'weight4'"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(file, "FORMAT_RELEASE", "0.9")
            file.write_model_file(tmp_path / "m", "correction", fields, arrays)
        with pytest.raises(FlowmorphError, match=f"{message}.* needs flowmorph 0.9 or later"):
            Correction.from_file(tmp_path / "m")
    file.write_model_file(tmp_path / "m", "correction", header | {"provenance": {"anything": 1}}, model.arrays)
    assert Correction.from_file(tmp_path / "m").header.provenance == {"anything": 1}


def test_load_rejects_newer_format_and_foreign_files(model, model_file, tmp_path):
    envelope = json.loads(safe_open(model_file, "numpy").metadata()["flowmorph"])
    for metadata, message in (
        (
            {"flowmorph": json.dumps(envelope | {"format": 3, "needs": "0.9"})},
            "Upgrade flowmorph: it needs flowmorph 0.9",
        ),
        ({"flowmorph": json.dumps(envelope | {"units": "MeV"})}, "the key 'units'"),
        ({"flowmorph": json.dumps(envelope | {"task": "other"})}, "is a model for 'other'"),
        (None, "not a flowmorph model"),
    ):
        save_file(dict(model.arrays), tmp_path / "m", metadata)
        with pytest.raises(FlowmorphError, match=message):
            Correction.from_file(tmp_path / "m")


def test_save_does_not_overwrite_non_model_file(model, tmp_path):
    (tmp_path / "config.yaml").write_text("features: [r9]")
    with pytest.raises(FlowmorphError, match="is not a model"):
        model.save(tmp_path / "config.yaml")
    assert (tmp_path / "config.yaml").read_text() == "features: [r9]"
