"""Read from a parquet file the `ParquetWriter` options that store a copy's columns as the file stores its own."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

# The codecs that the metadata and the writer name differently.
_WRITER_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}
_DICTIONARY_ENCODINGS = {"PLAIN_DICTIONARY", "RLE_DICTIONARY"}
_VALUE_ENCODINGS = {"BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"}

# pyarrow does not expose page headers. In Thrift's compact protocol, a PageHeader begins with the i32 fields `type`,
# `uncompressed_page_size`, `compressed_page_size` and optionally `crc`, each as the byte 0x15 and a zigzag varint.
_PAGE_HEADER = re.compile(rb"\x15(?P<type>[\x00-\x7f])(?:\x15[\x80-\xff]*[\x00-\x7f]){2}(?P<crc>\x15)?")
_MAX_PAGE_HEADER_PREFIX = 16
_DATA_PAGE_V2 = b"\x06"


def get_writer_options(stream: IO[bytes], metadata: Any, schema: Any, source_indices: Sequence[int]) -> dict[str, Any]:
    """Get the options that store each leaf column of `schema` like a leaf column of the input.

    A file does not record its compression level or page size, so those stay at pyarrow's defaults.

    Args:
        stream: The input file.
        metadata: The input's `FileMetaData`.
        schema: The output's Arrow schema.
        source_indices: For each leaf column of the output, the index of the input's leaf column to follow.

    Returns:
        Keyword arguments of `pyarrow.parquet.ParquetWriter`.
    """
    source_types = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    options: dict[str, Any] = {
        "use_compliant_nested_type": False,  # keeps the names of list items
        "use_deprecated_int96_timestamps": any(column.physical_type == "INT96" for column in source_types),
        "store_decimal_as_integer": any(
            column.logical_type.type == "DECIMAL" and column.physical_type in ("INT32", "INT64")
            for column in source_types
        ),
    }
    row_groups = _get_nonempty_row_groups(metadata)
    if not (row_groups and source_indices):
        return options
    # One writer has one setting for each column, so the largest row group stands for all.
    row_group = max(row_groups, key=lambda group: group.num_rows)
    chunks = [row_group.column(index) for index in source_indices]
    options |= _get_column_options(_get_leaf_columns(schema, options), chunks)
    return options | _get_page_options(stream, chunks)


def get_sorting_columns(metadata: Any) -> tuple[Any, ...] | None:
    """Get the sort order that all row groups with rows declare.

    Args:
        metadata: The input's `FileMetaData`.

    Returns:
        The `SortingColumn`s, or None if there are none or the row groups disagree.
    """
    orders = [tuple(group.sorting_columns) for group in _get_nonempty_row_groups(metadata)]
    if orders and orders[0] and all(order == orders[0] for order in orders):
        return orders[0]
    return None


def _get_nonempty_row_groups(metadata: Any) -> list[Any]:
    return [group for group in map(metadata.row_group, range(metadata.num_row_groups)) if group.num_rows]


def _get_leaf_columns(schema: Any, options: dict[str, Any]) -> list[Any]:
    """Get the leaf columns that the writer makes of `schema`. Its options refer to them by their paths."""
    buffer = pa.BufferOutputStream()
    pq.ParquetWriter(buffer, schema, store_schema=False, **options).close()
    metadata = pq.read_metadata(pa.BufferReader(buffer.getvalue()))
    return [metadata.schema.column(index) for index in range(metadata.num_columns)]


def _get_column_options(columns: Sequence[Any], chunks: Sequence[Any]) -> dict[str, Any]:
    codecs = {}
    encodings = {}
    bloom_filters = {}
    dictionary_paths = []
    statistics_paths = []
    types_by_path: dict[str, set[str]] = {}  # columns with the same path share their options
    for column in columns:
        types_by_path.setdefault(column.path, set()).add(column.physical_type)
    for column, chunk in zip(columns, chunks, strict=True):
        codecs[column.path] = _WRITER_CODECS.get(chunk.compression, chunk.compression)
        if chunk.is_stats_set:
            statistics_paths.append(column.path)
        if _DICTIONARY_ENCODINGS.intersection(chunk.encodings):
            dictionary_paths.append(column.path)
        elif types_by_path[column.path] == {chunk.physical_type}:
            for encoding in _VALUE_ENCODINGS.intersection(chunk.encodings):
                encodings[column.path] = encoding
        # Older versions of pyarrow neither report nor write Bloom filters.
        if getattr(chunk, "bloom_filter_offset", None):
            # At the default false-positive rate, a filter needs just under one byte for each distinct value.
            bloom_filters[column.path] = {"ndv": chunk.bloom_filter_length or max(chunk.num_values, 1)}
    options = {
        "compression": codecs,
        "use_dictionary": dictionary_paths,
        "column_encoding": encodings,
        "write_statistics": statistics_paths,
    }
    if bloom_filters:
        options["bloom_filter_options"] = bloom_filters
    return options


def _get_page_options(stream: IO[bytes], chunks: Sequence[Any]) -> dict[str, Any]:
    """Get the options that apply to all columns. A writer gives all pages the same version and checksum setting."""
    stream.seek(chunks[0].data_page_offset)
    header = _PAGE_HEADER.match(stream.read(_MAX_PAGE_HEADER_PREFIX))
    return {
        "write_page_index": any(chunk.has_offset_index for chunk in chunks),
        "write_page_checksum": bool(header and header["crc"]),
        "data_page_version": "2.0" if header and header["type"] == _DATA_PAGE_V2 else "1.0",
    }
