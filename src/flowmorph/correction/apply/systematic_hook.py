"""Intercept coffea's `add_systematic` on corrected records, so that no variation keeps the nominal correction.

awkward stores three kinds of metadata with an array, and each survives different operations:

- Layout parameters survive assignment to other events, selections and pickling. They name the correction's inputs and
  the steps that have corrected the records.
- `attrs` hold each step's callback, which corrects a new variation. Assignment and pickling drop them, and a
  systematic of one of the inputs then raises an error.
- The behavior gives the array its class, and stays with the events that a collection is assigned to. So the subclass
  with the hook is registered in the behavior that the input events share. It leaves unmarked records to coffea.
"""

from __future__ import annotations

import copyreg
from abc import ABCMeta
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial
from typing import Any

import awkward as ak

from flowmorph._compat.coffea import SYSTEMATICS, get_dask_getter, set_dask_getter
from flowmorph.correction.model.suffixes import ANY_SUFFIX, ORIGINAL
from flowmorph.errors import FlowmorphError
from flowmorph.io import lazy, nanoevents
from flowmorph.io.columns import ColumnPath, is_field
from flowmorph.io.records import get_record_layout, update_parameters

CALLBACK_PREFIX = "@flowmorph:"  # followed by a step's key, in attrs

# One parameter for each input, since ak.concatenate keeps only the parameters that are equal in all its arguments.
_FIELD_INPUT_PREFIX = "flowmorph:field:"  # a field of the corrected records
_EVENT_INPUT_PREFIX = "flowmorph:event:"  # a top-level field of the events that contain them
_STEPS_PARAMETER = "flowmorph:steps"  # the list of the steps' keys


def mark_corrected(
    events: Any,
    containers: Iterable[ColumnPath],
    input_paths: Collection[ColumnPath],
    step_key: str = "friend",
    variations: Iterable[ColumnPath] = (),
) -> Any:
    """Record in the layout of `events` that a correction has been computed from `input_paths`.

    Args:
        events: the corrected events. Anything without a behavior has no `add_systematic`, and is returned as it is.
        containers: the paths of the records that have corrected fields.
        input_paths: the paths of the correction's inputs.
        step_key: the key of the step's callback in `attrs`, without `CALLBACK_PREFIX`. A friend has no callback.
        variations: the paths of the records that have corrected fields within existing variations.

    Returns:
        A copy of `events` with the layout parameters. The hook is registered in their behavior.
    """
    typetracer = lazy.get_typetracer(events)
    if not (isinstance(typetracer, ak.Array) and typetracer.behavior):
        return events
    flags: dict[str, bool] = {}
    containers = set(containers)
    for path in input_paths:
        if path[:-1] in containers and is_field(path):
            flags[_FIELD_INPUT_PREFIX + path[-1]] = True
        if () in containers:  # the features are top-level fields
            flags[_FIELD_INPUT_PREFIX + path[0]] = True
        else:
            flags[_EVENT_INPUT_PREFIX + path[0]] = True
    for path in sorted({*containers, *variations}):
        events = update_parameters(events, path, partial(_add_step, flags, step_key))
    register_hook(events)
    return events


def register_hook(events: Any) -> None:
    """Register the hook in the behaviors of `events` and of their unfiltered events, for all classes that need it."""
    for array in map(lazy.get_typetracer, (events, nanoevents.get_unfiltered_events(events))):
        if isinstance(array, ak.Array) and isinstance(array.behavior, dict):
            for _, record in _iterate_records(array):
                key = ("*", record.parameter("__record__"))
                if hasattr(array.behavior.get(key), "add_systematic"):
                    array.behavior[key] = _get_hooked_class(array.behavior[key])


def _add_step(flags: dict[str, bool], step_key: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {**parameters, **flags, _STEPS_PARAMETER: [*parameters.get(_STEPS_PARAMETER, []), step_key]}


def _iterate_records(array: ak.Array) -> Iterator[tuple[ColumnPath, Any]]:
    """Yield the path and `RecordArray` of `array` itself, and of each collection in it."""
    record = get_record_layout(array.layout)
    if record is not None:
        yield (), record
        for field, content in zip(record.fields, record.contents, strict=True):
            collection = get_record_layout(content)
            if collection is not None:
                yield (field,), collection


def _find_callbacks(records: Any, name: str, varied_fields: Collection[str]) -> list[Callable[[], None]]:
    """Return the callbacks of the steps that depend on `varied_fields`, or raise an error if one is missing."""
    typetracer = lazy.get_typetracer(records)
    callbacks: list[Callable[[], None]] = []
    for path, record in _iterate_records(typetracer):
        prefix = _EVENT_INPUT_PREFIX if path else _FIELD_INPUT_PREFIX
        inputs = [field for field in varied_fields if record.parameter(prefix + field)]
        if not inputs or not any(ANY_SUFFIX.search(field) or field.endswith(ORIGINAL) for field in record.fields):
            continue
        for step_key in record.parameter(_STEPS_PARAMETER) or [""]:
            callback = typetracer.attrs.get(CALLBACK_PREFIX + step_key)
            if callback is None or (path and path not in callback.containers):
                raise FlowmorphError(
                    f"the systematic {name!r} varies {inputs[0]!r}, an input of the correction, which cannot be "
                    "repeated for these objects: they have been assigned to other events or another field, pickled, "
                    "or corrected by a friend. Add the systematic before calling the FlowCorrector, or to the events "
                    "that it returns: `events = flow(events)`."
                )
            callbacks.append(partial(callback, records, name, varied_fields, is_collection=not path))
    return callbacks


class _PartitionFunction(partial[Any]):
    """A varying function whose systematic is corrected in the dask graph, and so not again in each partition."""


def _add_systematic(
    records: Any, add_uncorrected: Callable[..., None], name: str, kind: str, what: Any, varying_function: Any
) -> None:
    """Call coffea's method `add_uncorrected` with the remaining arguments, and correct the new variations."""
    callbacks = []
    if not isinstance(varying_function, _PartitionFunction):
        callbacks = _find_callbacks(records, name, [what] if isinstance(what, str) else list(what))
    if lazy.is_lazy(records):
        varying_function = _PartitionFunction(varying_function)
    if SYSTEMATICS in records.fields and _is_marked(records):
        # coffea fails on objects that were selected after they got a systematic, until one of their fields is set.
        lazy.set_field(records, SYSTEMATICS, records[SYSTEMATICS])
    add_uncorrected(name, kind, what, varying_function)
    for callback in callbacks:
        callback()


def _is_marked(records: Any) -> bool:
    return any(record.parameter(_STEPS_PARAMETER) for _, record in _iterate_records(lazy.get_typetracer(records)))


def _make_behavior_writable(records: Any) -> None:
    """Copy the read-only behavior that dask-awkward's `__setitem__` leaves, as `add_systematic` writes to it."""
    if not isinstance(records.behavior, dict):
        records.behavior = dict(records.behavior)


class _HookMixin:
    """A mixin that precedes coffea's array classes in the method resolution order."""

    def add_systematic(self, name: str, kind: str, what: str | Iterable[str], varying_function: Any) -> None:
        _make_behavior_writable(self)
        _add_systematic(self, super().add_systematic, name, kind, what, varying_function)  # type: ignore[misc]


def _bind_dask_method(meta: ak.Array, array_class: type, records: Any) -> Callable[..., None]:
    """Return `add_systematic` for the dask-awkward array `records`."""
    base = next(
        cls for cls in array_class.__mro__ if not issubclass(cls, _HookMixin) and hasattr(cls, "add_systematic")
    )
    add_uncorrected = get_dask_getter(base, "add_systematic")(meta, array_class, records)
    return partial(_add_systematic, records, add_uncorrected)


set_dask_getter(_HookMixin.add_systematic, _bind_dask_method)


class _HookMeta(ABCMeta):
    """The metaclass of the hooked subclasses. They cannot be imported by name, so unpickling creates them again."""


@cache
def _get_hooked_class(base: type) -> Any:
    return base if issubclass(base, _HookMixin) else _HookMeta(base.__name__, (_HookMixin, base), {})


copyreg.pickle(_HookMeta, lambda cls: (_get_hooked_class, cls.__bases__[1:]))
