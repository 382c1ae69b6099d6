"""A copy keeps its input's clusters and storage settings, and unsupported storage is refused."""

import datetime
import decimal
import json
import struct

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
import xxhash
from support.helpers import arrays_equal, read_tree, train_small_model, write_tree

import flowmorph
from flowmorph import FlowCorrector, FlowmorphError
from flowmorph.io.ntuples import base

ROW_COUNT = 6000
X = np.random.default_rng(0).normal(size=ROW_COUNT).astype("f4")
JAGGED_X = ak.unflatten(X, np.tile([0, 1, 2], ROW_COUNT // 3))
SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"


@pytest.fixture(scope="module")
def shift_model():
    return train_small_model({"x": X}, {"x": X + 0.3}, ["x"], steps=20)


def write_copy(model, source, feature="x", friend=False):
    corrector = FlowCorrector(model, name_map={"x": feature})
    result = flowmorph.apply(corrector, source, source.parent / "out", is_data=False, friend=friend, progress=False)
    return result.outputs[0]


def correct_values(model, values):
    return FlowCorrector(model).correct({"x": values})["x"]


def test_root_header_with_negative_version(shift_model, tmp_path):
    source = write_tree(tmp_path / "in.root", {"x": X})
    content = bytearray(source.read_bytes())
    struct.pack_into(">i", content, 4, 61_800 - 1_000_000)
    source.write_bytes(content)
    output = write_copy(shift_model, source)
    assert arrays_equal(read_tree(output).x_corr, correct_values(shift_model, X))
    assert output.read_bytes()[4:8] == content[4:8]


@pytest.mark.parametrize("values", [X, JAGGED_X], ids=["flat", "jagged"])
@pytest.mark.parametrize("chunk_entries", [700, 25_000])
def test_ttree_copy_keeps_basket_edges(shift_model, tmp_path, monkeypatch, values, chunk_entries):
    monkeypatch.setattr(base, "CHUNK_ENTRIES", chunk_entries)
    edges = [0, 1, 2, 300, 1000, 1001, 3500, ROW_COUNT]
    with uproot.recreate(tmp_path / "in.root") as file:
        tree = file.mktree("Events", {"x": ak.type(values).content})
        for part in np.split(np.arange(ROW_COUNT), edges[1:-1]):
            tree.extend({"x": values[part]})
    with uproot.open(write_copy(shift_model, tmp_path / "in.root")) as file:
        assert file["Events"].common_entry_offsets() == edges
        assert arrays_equal(file["Events/x_corr"].array(), correct_values(shift_model, values))


def test_rntuple_copy_keeps_clusters(shift_model, tmp_path):
    with uproot.recreate(tmp_path / "in.root") as file:
        ntuple = file.mkrntuple("Events", {"x": JAGGED_X[:1]})
        ntuple.extend({"x": JAGGED_X[1:700]})
        ntuple.extend({"x": JAGGED_X[700:]})
    with uproot.open(write_copy(shift_model, tmp_path / "in.root")) as file:
        assert [cluster.num_first_entry for cluster in file["Events"].cluster_summaries] == [0, 1, 700]
        assert arrays_equal(file["Events"]["x_corr"].array(), correct_values(shift_model, JAGGED_X))


@pytest.mark.parametrize("friend", [False, True])
@pytest.mark.parametrize("envelope", ["Header", "Footer"])
@pytest.mark.parametrize("flags", [1 << 7, 1 << 63])
def test_rntuple_with_unknown_feature_flag(shift_model, tmp_path, envelope, flags, friend):
    source = tmp_path / "in.root"
    with uproot.recreate(source) as file:  # uproot does not compress envelopes
        file.mkrntuple("Events", {"x": X})
    with uproot.open(source) as file:
        start, size = (file["Events"].member(f"f{prefix}{envelope}") for prefix in ("Seek", "Len"))
    content = bytearray(source.read_bytes())
    struct.pack_into("<Q", content, start + 8, flags)
    checksum_offset = start + size - 8
    struct.pack_into("<Q", content, checksum_offset, xxhash.xxh3_64_intdigest(bytes(content[start:checksum_offset])))
    source.write_bytes(content)
    with pytest.raises(FlowmorphError, match=rf"unsupported feature flags \({flags:#x} in its {envelope.lower()}\)"):
        write_copy(shift_model, source, friend=friend)
    assert not (tmp_path / "out" / "in.root").exists()


def make_table():
    return pa.table(
        {
            "event": np.arange(ROW_COUNT),
            "x": X,
            "label": np.tile(["barrel", "endcap"], ROW_COUNT // 2),
            "Photon": pa.array(ak.zip({"x": JAGGED_X, "charge": ak.ones_like(JAGGED_X, dtype="i4")}).tolist()),
            "price": pa.array([decimal.Decimal("1.25")] * ROW_COUNT),
        }
    )


def read_column_chunks(path):
    """Return the stored bytes of each column chunk, by row group."""
    content = path.read_bytes()
    metadata = pq.read_metadata(path)
    row_groups = []
    for row_group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = {}
        for chunk in map(row_group.column, range(row_group.num_columns)):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            chunks[chunk.path_in_schema] = content[start : start + chunk.total_compressed_size]
        row_groups.append(chunks)
    return row_groups


def get_settings(chunk):
    has_bloom_filter = bool(getattr(chunk, "bloom_filter_offset", None))
    return chunk.compression, set(chunk.encodings), chunk.is_stats_set, chunk.has_offset_index, has_bloom_filter


PARQUET_OPTIONS = {
    "defaults": {},
    "no_dictionary": {"use_dictionary": False},
    "some_dictionaries": {"use_dictionary": ["label", "Photon.list.element.charge"]},
    "page_checksums": {"write_page_checksum": True},
    "page_index": {"write_page_index": True},
    "page_version_1": {"data_page_version": "1.0", "write_page_checksum": True},
    "page_version_2": {"data_page_version": "2.0"},
    "sorting_columns": {"sorting_columns": [pq.SortingColumn(0), pq.SortingColumn(1, descending=True)]},
    "codecs": {"compression": {"event": "gzip", "x": "zstd", "label": "lz4", "price": "brotli"}},
    "some_statistics": {"write_statistics": ["event"]},
    "integer_decimals": {"store_decimal_as_integer": True},
    "encodings": {
        "use_dictionary": False,
        "column_encoding": {"event": "DELTA_BINARY_PACKED", "x": "BYTE_STREAM_SPLIT", "label": "DELTA_BYTE_ARRAY"},
    },
}
if hasattr(pq.ColumnChunkMetaData, "bloom_filter_offset"):
    PARQUET_OPTIONS["bloom_filter"] = {"bloom_filter_options": {"event": {"ndv": 2500}}}


@pytest.mark.parametrize("name", PARQUET_OPTIONS)
def test_parquet_copy_keeps_storage_settings(shift_model, tmp_path, name):
    source = tmp_path / "in.parquet"
    pq.write_table(make_table(), source, row_group_size=2500, **PARQUET_OPTIONS[name])
    output = write_copy(shift_model, source)
    for old_chunks, new_chunks in zip(read_column_chunks(source), read_column_chunks(output), strict=True):
        assert [path for path in old_chunks if old_chunks[path] != new_chunks[path]] == []
    old, new = (pq.read_metadata(path).row_group(2) for path in (source, output))
    assert new.sorting_columns == old.sorting_columns
    expected = [get_settings(old.column(index)) for index in (*range(old.num_columns), 1)]  # `x_corr` follows `x`
    assert [get_settings(new.column(index)) for index in range(new.num_columns)] == expected
    assert arrays_equal(pq.read_table(output)["x_corr"].to_numpy(), correct_values(shift_model, X))


@pytest.mark.parametrize("friend", [False, True])
def test_parquet_page_checksum_covers_new_column(shift_model, tmp_path, friend):
    pq.write_table(make_table(), tmp_path / "in.parquet", write_page_checksum=True, compression="none")
    output = write_copy(shift_model, tmp_path / "in.parquet", friend=friend)
    content = bytearray(output.read_bytes())
    chunk = read_column_chunks(output)[0]["x_corr"]
    content[content.index(chunk) + 1000] ^= 1
    with pytest.raises(OSError, match="CRC checksum"):
        pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(["x_corr"])


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(
    ("values", "spark_type"),
    [
        (pa.array(X), "float"),
        (pa.array(JAGGED_X.tolist()), {"type": "array", "elementType": "double", "containsNull": True}),
    ],
    ids=["flat", "jagged"],
)
def test_parquet_copy_updates_spark_schema(shift_model, tmp_path, values, spark_type, store_schema):
    max_timestamp = datetime.datetime(9999, 12, 31)
    table = pa.table({"x": values, "valid_until": [max_timestamp] * ROW_COUNT})
    fields = [
        {"name": "x", "type": spark_type, "nullable": True, "metadata": {}},
        {"name": "valid_until", "type": "timestamp", "nullable": True, "metadata": {"comment": "UTC"}},
    ]
    options = {"store_schema": store_schema, "use_deprecated_int96_timestamps": True}
    with pq.ParquetWriter(tmp_path / "in.parquet", table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({SPARK_KEY: json.dumps({"type": "struct", "fields": fields})})
    output = pq.ParquetFile(write_copy(shift_model, tmp_path / "in.parquet"), coerce_int96_timestamp_unit="us")
    assert json.loads(output.metadata.metadata[SPARK_KEY])["fields"] == [*fields, fields[0] | {"name": "x_corr"}]
    assert output.schema.column(1).physical_type == "INT96"
    assert output.read()["valid_until"][0].as_py() == max_timestamp
