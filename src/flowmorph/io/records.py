"""Set fields and parameters of nested records, without making dask-awkward read a branch that no result needs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import awkward as ak

from flowmorph._compat.dask_awkward import make_placeholder
from flowmorph.io import lazy
from flowmorph.io.columns import ColumnPath, Columns


def set_columns(events: Any, new_columns: Mapping[ColumnPath, Any]) -> Any:
    """Return a copy of `events` with further or replaced fields.

    Args:
        events: lazy or in-memory records, a dict or a data frame.
        new_columns: {path of a field: values}. The values have the list structure of the records that get them.
    """
    if lazy.is_lazy(events):
        return lazy.map_partitions(partial(_set_partition_columns, list(new_columns)), events, *new_columns.values())
    return Columns(events).with_columns(new_columns)


def update_parameters(events: Any, path: ColumnPath, update: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """Return a copy of `events` whose records at `path` have `update(parameters)` as their layout parameters."""
    if lazy.is_lazy(events):
        return lazy.map_partitions(partial(update_parameters, path=path, update=update), events)
    return _replace_records(events, path, lambda record: record.copy(parameters=update(record.parameters)))


def allow_unread_collections(events: Any) -> Any:
    """Return `events`, such that a task can select a field of a collection of which no branch is read.

    awkward raises an error for a field of records of unknown length, so those get length 0. Their list offsets stay
    placeholders, and any use of their values still raises an error. Events that are not lazy are returned as they are.
    """
    if not lazy.is_lazy(events):
        return events
    return lazy.map_partitions(_set_unread_lengths, events, meta=copy.copy(lazy.get_typetracer(events)))


def get_record_layout(layout: Any) -> Any:
    """Return the outermost `RecordArray` under the lists and masks of `layout`, or None. This reads no buffer."""
    while layout.is_list or layout.is_option or layout.is_indexed:
        layout = layout.content
    return layout if layout.is_record else None


def _set_unread_lengths(events: ak.Array) -> ak.Array:
    if ak.backend(events) == "typetracer":
        return events
    record = get_record_layout(events.layout)
    for field, content in zip(record.fields, record.contents, strict=True):
        collection = get_record_layout(content)
        if collection is not None and _get_length(collection) is ak.typetracer.unknown_length:
            events = _replace_records(events, (field,), lambda layout: layout.copy(length=0))
    return events


def _set_partition_columns(paths: Sequence[ColumnPath], events: ak.Array, *columns: ak.Array) -> ak.Array:
    """Set `columns` at `paths` in one partition. A column without data bypasses `ak.with_field`, which reads it."""
    loaded_columns = {}
    for path, column in zip(paths, columns, strict=True):
        if ak.backend(column) == "typetracer" or lazy.has_placeholder(column):
            events = _insert_unloaded_column(events, path, column.layout)
        else:
            loaded_columns[path] = column
    return Columns(events).with_columns(loaded_columns)


def _insert_unloaded_column(events: ak.Array, path: ColumnPath, content: Any) -> ak.Array:
    """Insert the layout `content` at `path` without reading any list offsets."""
    # The lists that `content` shares with the records' parents are already in the layout, so they are stripped.
    parent = events.layout
    content_depth = content.purelist_depth - parent.purelist_depth + 1
    for field in path[:-1]:
        record = get_record_layout(parent)
        parent = record.contents[record.field_to_index(field)]
        content_depth -= parent.purelist_depth - 1
    while content.purelist_depth > content_depth:
        content = content.to_RegularArray().content if content.is_numpy else content.content

    def insert_field(record: Any) -> Any:
        contents = dict(zip(record.fields, record.contents, strict=True))
        if ak.backend(content) == "typetracer" or _get_length(record) is ak.typetracer.unknown_length:
            contents[path[-1]] = content
        else:
            contents[path[-1]] = make_placeholder(content.form, _get_length(record))
        return record.copy(contents=list(contents.values()), fields=list(contents))

    return _replace_records(events, path[:-1], insert_field)


def _get_length(layout: Any) -> Any:
    """Return the length of `layout`, or `unknown_length` where `RecordArray.length` would raise for unread offsets."""
    while layout.is_record and layout.contents:
        layout = layout.contents[0]
    return layout.length


def _replace_records(events: ak.Array, path: ColumnPath, replace: Callable[[Any], Any]) -> ak.Array:
    """Return a copy of `events` with `replace(record)` instead of each `RecordArray` at `path`."""

    def visit_layout(layout: Any, remaining_path: ColumnPath) -> Any:
        if layout.is_union:
            return layout.copy(contents=[visit_layout(content, remaining_path) for content in layout.contents])
        if not layout.is_record:
            return layout.copy(content=visit_layout(layout.content, remaining_path))
        if not remaining_path:
            return replace(layout)
        contents = list(layout.contents)
        index = layout.field_to_index(remaining_path[0])
        contents[index] = visit_layout(contents[index], remaining_path[1:])
        return layout.copy(contents=contents)

    return ak.Array(visit_layout(events.layout, path), behavior=events.behavior, attrs=dict(events.attrs))
