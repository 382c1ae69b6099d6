"""Apply code that is written for awkward arrays to dask-awkward ("lazy") arrays too.

dask-awkward is optional. This module imports it only after the caller has created such an array.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

import awkward as ak

from flowmorph._compat import dask_awkward as dask_awkward_compat

_InputKey = TypeVar("_InputKey")
_OutputKey = TypeVar("_OutputKey")


def is_lazy(array: Any) -> bool:
    """Return whether `array` is a dask-awkward array."""
    return isinstance(array, getattr(sys.modules.get("dask_awkward"), "Array", ()))


def get_typetracer(array: Any) -> Any:
    """Return the typetracer of a lazy `array`: an awkward array with its fields, parameters and attrs, but no data.

    Any other value is returned as it is.
    """
    return dask_awkward_compat.get_meta(array) if is_lazy(array) else array


def compute_if_lazy(value: Any) -> Any:
    """Return the computed `value` if it is a dask collection, and otherwise `value` itself."""
    return value.compute() if hasattr(value, "__dask_graph__") else value


def replace_behavior(array: Any, behavior: Any, attrs: Mapping[str, Any]) -> Any:
    """Return `array` with `behavior` and `attrs`. A lazy array is modified in place, as coffea does."""
    replaced = ak.Array(get_typetracer(array).layout, behavior=behavior, attrs=dict(attrs))
    if not is_lazy(array):
        return replaced
    dask_awkward_compat.set_meta(array, replaced)
    return array


def set_field(records: Any, name: str, values: Any) -> None:
    """Set the field `name` of `records` to `values`, in place.

    dask-awkward's `__setitem__` makes the behavior read-only, and coffea's `add_systematic` writes to it.
    """
    if is_lazy(records):
        dask_awkward_compat.assign_in_place(records, ak.with_field(records, values, name))
    else:
        records[name] = values


def map_partitions(function: Callable[..., ak.Array], first: Any, *others: Any, meta: ak.Array | None = None) -> Any:
    """Apply `function` to each partition of lazy arrays.

    Args:
        function: takes one partition of each array, and returns an array with as many entries.
        first: the first lazy array.
        *others: further lazy arrays with the same partitions.
        meta: the typetracer of the result. By default `function` is called on the typetracers to get it.

    Returns:
        The lazy result.
    """
    if meta is None:
        meta = function(*map(get_typetracer, (first, *others)))
    return first.map_partitions(function, *others, label="flowmorph", token=uuid4().hex, meta=meta, output_divisions=1)


def map_columns(
    function: Callable[[dict[_InputKey, Any]], Mapping[_OutputKey, Any]], columns: Mapping[_InputKey, Any]
) -> dict[_OutputKey, Any]:
    """Return `function(columns)`, evaluated for each partition if the columns are lazy.

    Args:
        function: maps input columns to output columns, each with as many entries as the first input. It is also
            called on empty columns, to determine the output types.
        columns: the inputs, either all lazy or all in memory.

    Returns:
        The output columns. Lazy inputs are read only by a computation that uses the values of an output.
    """
    first, *others = columns.values()
    if not is_lazy(first):
        return dict(function(dict(columns)))
    empty_results = function({key: _make_empty_column(get_typetracer(column)) for key, column in columns.items()})
    form = _zip_columns(empty_results).layout.form
    task = partial(_run_partition, function, list(columns), form)
    results = map_partitions(task, first, *others, meta=ak.typetracer.typetracer_from_form(form))
    return {key: results[f"column{index}"] for index, key in enumerate(empty_results)}


def has_placeholder(column: ak.Array) -> bool:
    """Return whether dask-awkward's column projection has left a buffer of this partition's `column` unread."""
    return any(isinstance(buffer, ak.typetracer.PlaceholderArray) for buffer in _iterate_buffers(column.layout))


def _run_partition(function: Callable[..., Any], keys: Sequence[Any], form: Any, *columns: ak.Array) -> ak.Array:
    """Return the outputs of `function` for one partition, as records of `form`."""
    if ak.backend(*columns) == "typetracer":  # dask-awkward is determining which branches to read
        results = ak.typetracer.typetracer_from_form(form)
        report = _ForwardingReport(columns)
        for buffer in _iterate_buffers(results.layout):
            buffer.report = report
        return results
    if any(map(has_placeholder, columns)):  # no later task uses the outputs
        return ak.Array(dask_awkward_compat.make_placeholder(form, columns[0].layout.length))
    return _zip_columns(function(dict(zip(keys, columns, strict=True))))


class _ForwardingReport(ak.typetracer.TypeTracerReport):  # type: ignore[misc]
    """Marks all of a task's input columns as needed when a later task uses the data of one of its results."""

    def __init__(self, columns: Sequence[ak.Array]) -> None:
        super().__init__()
        self._untouched_columns = list(columns)

    def touch_data(self, label: str) -> None:
        while self._untouched_columns:
            ak.typetracer.touch_data(self._untouched_columns.pop())


def _iterate_buffers(layout: Any) -> Iterator[Any]:
    """Yield the buffers of `layout` without touching them, which `ak.to_buffers` would."""
    if layout.is_numpy:
        yield layout.data
    names = ("offsets",) if hasattr(layout, "offsets") else ("starts", "stops", "index", "mask", "tags")
    if not layout.is_regular:
        yield from (getattr(layout, name).data for name in names if hasattr(layout, name))
    if layout.is_record or layout.is_union:
        for content in layout.contents:
            yield from _iterate_buffers(content)
    elif not layout.is_leaf and not layout.is_numpy:
        yield from _iterate_buffers(layout.content)


def _make_empty_column(column: ak.Array) -> ak.Array:
    return ak.Array(column.layout.form.length_zero_array())


def _zip_columns(columns: Mapping[Any, Any]) -> ak.Array:
    return ak.zip({f"column{index}": column for index, column in enumerate(columns.values())}, depth_limit=1)
