"""The library that wrote a parquet file reads its corrected copy with the same structure and metadata."""

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.helpers import arrays_equal, train_small_model

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError

X = np.random.default_rng(0).normal(size=(2, 300))


@pytest.fixture(scope="module")
def shift_model():
    return train_small_model({"x": np.tile(X[0], 9) + np.arange(2700) / 1e4}, {"x": X.ravel() + 0.3}, ["x"], steps=20)


def write_copy(model, source, feature="x", **options):
    corrector = FlowCorrector(model, name_map={"x": feature}, **options)
    (output,) = flowmorph.apply(corrector, source, source.parent / "out", is_data=False, progress=False).outputs
    return output


def test_copy_keeps_footer_metadata(shift_model, tmp_path):
    table = pa.table({"x": X[0]}).replace_schema_metadata({"era": "B"})
    with pq.ParquetWriter(tmp_path / "in", table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"sum_genw": "12.5"})
    actual = pq.read_metadata(write_copy(shift_model, tmp_path / "in")).metadata
    assert (actual[b"sum_genw"], actual[b"era"]) == (b"12.5", b"B")


@pytest.mark.parametrize(
    ("labels", "feature", "new_label"),
    [
        ([0, 1], "0", "0_corr"),
        (["x", "y"], "x", "x_corr"),
        (pd.MultiIndex.from_tuples([("Photon", "r9"), ("Photon", "pt")]), "Photon.r9", ("Photon", "r9_corr")),
        (pd.MultiIndex.from_tuples([("r9", ""), ("pt", "mean")]), "r9", ("r9", "_corr")),
        (pd.MultiIndex.from_tuples([("r9", 0), ("r9", 1)]), "('r9', '0')", ("r9", "0_corr")),
    ],
)
def test_copy_keeps_pandas_labels_and_index(shift_model, tmp_path, labels, feature, new_label):
    frame = pd.DataFrame(X.T, columns=labels, index=pd.Index(np.arange(300) ** 2, name="row"))
    frame.to_parquet(tmp_path / "in")
    actual = pd.read_parquet(write_copy(shift_model, tmp_path / "in", feature))
    assert list(actual.columns) == [*frame.columns, new_label]
    assert actual.index.equals(frame.index)
    assert np.array_equal(actual.to_numpy().T, [*X, FlowCorrector(shift_model).correct({"x": X[0]})["x"]])


@pytest.mark.parametrize(
    "transform",
    [
        lambda photons: photons,
        lambda photons: ak.pad_none(photons, 2, clip=True),
        lambda photons: photons.mask[ak.num(photons) > 1],
    ],
    ids=["jagged", "padded", "masked"],
)
def test_copy_adds_field_to_lists_of_records(shift_model, tmp_path, transform):
    photons = transform(ak.unflatten(ak.zip({"x": X[0], "y": X[1]}, with_name="Photon"), [0, 1, 2, 3] * 50))
    ak.to_parquet(photons, tmp_path / "in", row_group_size=70)
    actual = ak.from_parquet(write_copy(shift_model, tmp_path / "in"))
    assert actual.fields == ["x", "y", "x_corr"]
    assert actual.layout.purelist_parameter("__record__") == "Photon"
    assert actual.tolist() == FlowCorrector(shift_model, is_data=False)(photons).tolist()


def test_ambiguous_column_name_raises(shift_model, tmp_path):
    pq.write_table(pa.table({"Photon_x": X[0], "Photon.x": X[1]}), tmp_path / "in")
    with pytest.raises(FlowmorphError, match=r"Write 'Photon_x' or 'Photon.x'"):
        write_copy(shift_model, tmp_path / "in", collection="Photon")
    pq.write_table(pa.table([*X], names=["x", "x"]), tmp_path / "in")
    with pytest.raises(FlowmorphError, match="Write 'x#1' or 'x#2'"):
        write_copy(shift_model, tmp_path / "in")
    actual = pq.ParquetFile(write_copy(shift_model, tmp_path / "in", "x#2")).read()["x_2_corr"].to_numpy()
    assert arrays_equal(actual, FlowCorrector(shift_model).correct({"x": X[1]})["x"])


def test_missing_footer_raises(shift_model, tmp_path):
    pq.write_table(pa.table({"x": X[0]}), tmp_path / "in")
    (tmp_path / "in").write_bytes((tmp_path / "in").read_bytes()[:-300])
    with pytest.raises(FlowmorphError, match="never closed"):
        write_copy(shift_model, tmp_path / "in")
