"""Read a parquet file, and rewrite it with additional columns, one row group at a time."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate, count, pairwise, zip_longest
from operator import getitem
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import awkward as ak
import pyarrow as pa
import pyarrow.parquet as pq

from flowmorph.errors import InputFileError
from flowmorph.io.ntuples.base import (
    METADATA_KEY,
    BranchAddition,
    Chunk,
    Column,
    NewBranch,
    Ntuple,
    OutputMetadata,
    convert_read_errors,
)
from flowmorph.io.ntuples.parquet_metadata import SPARK_KEY, extend_metadata, parse_multiindex_label
from flowmorph.io.ntuples.parquet_settings import get_sorting_columns, get_writer_options

_MAGIC = b"PAR1"
_REGENERATED_KEYS = (b"ARROW:schema", METADATA_KEY.encode())


class _ColumnSource(NamedTuple):
    path: tuple[str, ...]  # the name of a top-level column, and then those of its nested fields
    duplicate_index: int  # among the top-level columns with that name
    leaf_index: int  # among the file's leaf columns


class Parquet(Ntuple):
    """A parquet file, as one ntuple named `Events`.

    Args:
        location: The path or URL of the file.
        stream: The open file.
    """

    def __init__(self, location: str, stream: IO[bytes]) -> None:
        stream.seek(-len(_MAGIC), os.SEEK_END)
        if stream.read() != _MAGIC:
            raise InputFileError("is truncated or was never closed: it lacks the footer of a parquet file.")
        self._stream = stream
        self._footer = pq.read_metadata(stream)
        # Spark's INT96 timestamps are in microseconds, and those after the year 2262 overflow in nanoseconds.
        int96_unit = "us" if SPARK_KEY in (self._footer.metadata or {}) else "ns"
        self._file = pq.ParquetFile(
            stream, metadata=self._footer, page_checksum_verification=True, coerce_int96_timestamp_unit=int96_unit
        )
        self._schema = self._file.schema_arrow
        super().__init__(location, "Events", self._footer.num_rows, self._iter_columns())
        row_counts = (self._footer.row_group(index).num_rows for index in range(self._footer.num_row_groups))
        self._row_group_edges = list(accumulate(row_counts, initial=0))

    @property
    def output_metadata(self) -> OutputMetadata | None:
        """The provenance that flowmorph stored in the file, if any."""
        text = (self._footer.metadata or {}).get(METADATA_KEY.encode())
        return json.loads(text) if text else None

    def get_corrected_name(self, branch: str, suffix: str) -> str:
        """Return the name of the corrected `branch`. In a pandas MultiIndex, the last level gets the suffix."""
        levels = parse_multiindex_label(self._schema, self._get_source(branch).path[0])
        if levels:
            return repr((*levels[:-1], f"{levels[-1]}{suffix}"))
        return super().get_corrected_name(branch, suffix)

    def write_copy(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Rewrite the file with the new columns, preserving its row groups, metadata and storage settings."""
        (addition,) = additions
        # `ak.to_parquet` stores lists of records as one unnamed column. New fields belong in those records.
        is_nested = self._schema.names == [""]
        fields = [*self._schema, *_make_schema(addition.new)]
        if is_nested:
            empty_table = _to_arrow({branch.name: branch.empty for branch in addition.new})
            empty_records = _add_struct_fields(pa.nulls(0, fields[0].type), _get_arrays(empty_table))
            fields = [fields[0].with_type(empty_records.type)]

        schema_metadata = _drop_regenerated_keys(self._schema.metadata)
        schema = pa.schema(fields, extend_metadata(schema_metadata, addition.new, is_nested=is_nested))
        # The footer may have items that the schema lacks.
        footer_metadata = _drop_regenerated_keys(self._footer.metadata)
        footer_metadata = {key: value for key, value in footer_metadata.items() if schema_metadata.get(key) != value}
        footer_metadata = extend_metadata(footer_metadata, addition.new, is_nested=is_nested)

        source_indices = [*range(self._footer.num_columns), *self._get_sibling_indices(addition.new)]
        options = get_writer_options(self._stream, self._footer, schema, source_indices)
        options["sorting_columns"] = get_sorting_columns(self._footer)
        row_groups = self._iter_extended_row_groups(addition.chunks, is_nested=is_nested)
        self._write_file(target, schema, row_groups, options, footer_metadata, metadata)

    def write_friend(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Write a parquet file with only the new columns, each stored like its sibling."""
        (addition,) = additions
        schema = _make_schema(addition.new)
        options = get_writer_options(self._stream, self._footer, schema, self._get_sibling_indices(addition.new))
        row_groups = (_to_arrow(chunk).columns for chunk in addition.chunks)
        self._write_file(target, schema, row_groups, options, {}, metadata)

    def check_copy(self, copies: Sequence[Self], originals: Sequence[Self]) -> None:
        """Verify that the copy has all columns and metadata keys of this file."""
        copy = copies[0]
        has_all_keys = set(self._footer.metadata or ()) <= set(copy._footer.metadata or ())
        if not (has_all_keys and set(self.branches) <= set(copy.branches)):
            raise InputFileError("columns or metadata are missing.")

    def _iter_columns(self) -> Iterator[Column]:
        schema = self._schema
        leaf_indices = count()
        for field_index, field in enumerate(schema):
            levels = parse_multiindex_label(schema, field.name) if field.name.startswith("(") else None
            aliases = [".".join(filter(None, map(str, levels)))] if levels else []
            duplicate_index = schema.get_all_field_indices(field.name).index(field_index)
            for path in _iter_leaf_paths(field):
                source = _ColumnSource(path, duplicate_index, next(leaf_indices))
                yield Column(".".join(filter(None, path)), aliases, source)

    def _read_arrays(self, sources: Sequence[_ColumnSource], start: int, stop: int) -> list[ak.Array]:
        group_indices = [
            index
            for index, (group_start, group_stop) in enumerate(pairwise(self._row_group_edges))
            if group_start < stop and start < group_stop
        ]
        names = list(dict.fromkeys(source.path[0] for source in sources))
        table = self._file.read_row_groups(group_indices, names, use_threads=False)
        if group_indices:
            table = table.slice(start - self._row_group_edges[group_indices[0]], stop - start)
        indices = [table.schema.get_all_field_indices(source.path[0])[source.duplicate_index] for source in sources]
        columns = {index: _to_awkward(table, index) for index in set(indices)}
        return [
            reduce(getitem, source.path[1:], columns[index]) for source, index in zip(sources, indices, strict=True)
        ]

    def _get_chunk_edges(self, name: str) -> list[int]:
        return sorted(set(self._row_group_edges))

    def _get_sibling_indices(self, new_branches: Sequence[NewBranch]) -> list[int]:
        return [self._get_source(branch.sibling).leaf_index for branch in new_branches]

    def _iter_extended_row_groups(self, chunks: Iterable[Chunk], *, is_nested: bool) -> Iterator[list[Any]]:
        """Yield the Arrow columns of each nonempty row group, extended by its chunk."""
        group_indices = (index for index, (start, stop) in enumerate(pairwise(self._row_group_edges)) if start < stop)
        for chunk, group_index in zip_longest(chunks, group_indices):
            with convert_read_errors():
                columns = self._file.read_row_group(group_index, use_threads=False).columns
            new_table = _to_arrow(chunk)
            if is_nested:
                yield [_add_struct_fields(columns[0].combine_chunks(), _get_arrays(new_table))]
            else:
                yield columns + new_table.columns

    def _write_file(
        self,
        target: Path,
        schema: Any,
        row_groups: Iterable[list[Any]],
        options: Mapping[str, Any],
        footer_metadata: Mapping[bytes, bytes],
        metadata: OutputMetadata,
    ) -> None:
        with target.open("wb") as stream, pq.ParquetWriter(stream, schema, **options) as writer:
            for columns in row_groups:
                writer.write_table(pa.Table.from_arrays(columns, schema=schema), row_group_size=len(columns[0]))
            if not self.entries:  # awkward cannot open a file without a row group
                writer.write_table(pa.Table.from_batches([], schema))
            writer.add_key_value_metadata({**footer_metadata, METADATA_KEY.encode(): json.dumps(metadata).encode()})


def _drop_regenerated_keys(metadata: Mapping[bytes, bytes] | None) -> dict[bytes, bytes]:
    return {key: value for key, value in (metadata or {}).items() if key not in _REGENERATED_KEYS}


def _iter_leaf_paths(field: Any) -> Iterator[tuple[str, ...]]:
    """Yield the field names that lead to each leaf column of `field`, through lists and extension types."""
    arrow_type = getattr(field.type, "storage_type", field.type)
    while hasattr(arrow_type, "value_field"):
        arrow_type = getattr(arrow_type.value_type, "storage_type", arrow_type.value_type)
    if not pa.types.is_struct(arrow_type):
        yield (field.name,)
        return
    for member in arrow_type:
        for path in _iter_leaf_paths(member):
            yield (field.name, *path)


def _add_struct_fields(array: Any, new_fields: Mapping[str, Any]) -> Any:
    """Add fields to the structs in the nested Arrow lists `array`. Each new array has the same list lengths."""
    mask = array.is_null() if array.null_count else None
    if pa.types.is_struct(array.type):
        fields = [*array.type, *(pa.field(name, values.type) for name, values in new_fields.items())]
        members = [*map(array.field, range(array.type.num_fields)), *new_fields.values()]
        return pa.StructArray.from_arrays(members, fields=fields, mask=mask)
    content = _add_struct_fields(array.values, {name: lists.values for name, lists in new_fields.items()})
    item_field = array.type.value_field.with_type(content.type)
    if pa.types.is_fixed_size_list(array.type):
        return pa.FixedSizeListArray.from_arrays(content, type=pa.list_(item_field, array.type.list_size), mask=mask)
    list_type = pa.large_list(item_field) if pa.types.is_large_list(array.type) else pa.list_(item_field)
    return type(array).from_arrays(array.offsets, content, type=list_type, mask=mask)


def _to_awkward(table: Any, column_index: int) -> ak.Array:
    # The column's name may be empty or duplicated, so it is converted alone under another name.
    schema = pa.schema([table.field(column_index).with_name("x")])
    return ak.from_arrow(pa.table([table[column_index]], schema=schema))["x"]


def _to_arrow(chunk: Chunk) -> Any:
    return ak.to_arrow_table(ak.Array(chunk), extensionarray=False) if chunk else pa.table({})


def _get_arrays(table: Any) -> dict[str, Any]:
    return {name: table[name].combine_chunks() for name in table.column_names}


def _make_schema(new_branches: Sequence[NewBranch]) -> Any:
    table = _to_arrow({branch.name: branch.empty for branch in new_branches})
    return pa.schema(
        [field.with_metadata({"title": branch.title}) for field, branch in zip(table.schema, new_branches, strict=True)]
    )
