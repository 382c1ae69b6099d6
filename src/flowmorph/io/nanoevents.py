"""Read the metadata, branch names and cross-reference targets of coffea's NanoEvents."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import awkward as ak

from flowmorph._compat import coffea as coffea_compat
from flowmorph.io import lazy


def get_metadata(events: Any) -> Mapping[str, Any]:
    """Return the dataset metadata of `events`, which is empty unless they are NanoEvents."""
    typetracer = lazy.get_typetracer(events)
    if not isinstance(typetracer, ak.Array):
        return {}
    metadata = typetracer.layout.purelist_parameter("metadata")
    return metadata if isinstance(metadata, Mapping) else {}


def list_metadata(events: Any) -> list[Mapping[str, Any]]:
    """Return the metadata of `events` and of their unfiltered events, in order of precedence.

    A collection or a selection of fields has no metadata itself, but still refers to the events that it came from.
    """
    return [get_metadata(events), get_metadata(get_unfiltered_events(events))]


def get_dataset_name(events: Any) -> str:
    """Return the `dataset` key of the metadata of `events`, or "input" if there is none."""
    return str(get_metadata(events).get("dataset", "input"))


def list_branch_names(events: Any, fields: Iterable[str]) -> set[str]:
    """Return the flat branch names of `events` without reading any branch.

    Args:
        events: awkward records, or any other table.
        fields: the top-level fields of `events`. They are the result unless `events` are awkward records.

    Returns:
        The names as a NanoAOD file has them: `Photon_pt` for the field `pt` of the collection `Photon`.
    """
    if not isinstance(events, ak.Array):
        return set(fields)
    record = events.layout
    while not record.is_record:
        if record.is_union:
            return set(fields)
        record = record.content
    branch_names = set()
    for name, content in zip(record.fields, record.contents, strict=True):
        branch_names.update([f"{name}_{field}" for field in content.fields] or [name])
    return branch_names


def get_unfiltered_events(events: Any) -> Any:
    """Return the events that cross references such as `matched_photon` resolve to, or None unless NanoEvents."""
    typetracer = lazy.get_typetracer(events)
    if not isinstance(typetracer, ak.Array):
        return None
    if typetracer.behavior and "coffea.nanoevents" in sys.modules:
        coffea_compat.check_private_api()
    return coffea_compat.get_reference_target(events.attrs)


def attach_unfiltered_events(events: ak.Array, target: ak.Array) -> ak.Array:
    """Redirect the cross references of `events`.

    Args:
        events: NanoEvents, or a selection of them.
        target: the unfiltered events that the references resolve to. It may be `events` itself.

    Returns:
        `events` with the new references. dask-awkward arrays are modified in place.
    """
    if lazy.is_lazy(events):
        for array in (target, events):
            attrs = coffea_compat.make_lazy_attrs(array.attrs, target)
            lazy.replace_behavior(array, lazy.get_typetracer(array).behavior, attrs)
        return events
    factory = coffea_compat.EventsFactory(target)
    if events is target:
        return factory.events()
    return factory.make_array(events.layout, events.behavior, events.attrs)
