"""The private API of coffea's NanoEvents.

coffea has no public way to replace the events that cross references such as `matched_photon` resolve to, to edit the
variations of a systematic, or to override a method for dask-awkward arrays. `check_private_api` verifies the first two
on a small array, because a change in either would leave values uncorrected without any error.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from inspect import getattr_static
from typing import Any

import awkward as ak

from flowmorph.errors import guard_private_api, make_version_error

SYSTEMATICS = "__systematics__"  # the field that holds the variations of a record

# The keys in `attrs` through which cross references find the unfiltered events.
_FACTORY_KEY = "@events_factory"  # eager and virtual arrays
_ORIGINAL_ARRAY_KEY = "@original_array"  # dask-awkward arrays


def get_reference_target(attrs: Mapping[str, Any]) -> Any:
    """Return the events that the cross references of an array with `attrs` resolve to, or None if it has none."""
    if _ORIGINAL_ARRAY_KEY in attrs:
        return attrs[_ORIGINAL_ARRAY_KEY]
    if _FACTORY_KEY in attrs:
        return attrs[_FACTORY_KEY].events()
    return None


def make_lazy_attrs(attrs: Mapping[str, Any], target: Any) -> dict[str, Any]:
    """Return the `attrs` of a dask-awkward array, changed so that its cross references resolve to `target`."""
    return {**attrs, _ORIGINAL_ARRAY_KEY: target}


class EventsFactory:
    """A substitute for `NanoEventsFactory`, from which cross references get the unfiltered events.

    Like coffea's factory, it has only a weak reference to the events and can rebuild them. A reference cycle would
    keep each chunk in memory until the garbage collector runs.

    Args:
        target: the events that cross references resolve to.
    """

    def __init__(self, target: ak.Array) -> None:
        self._layout = target.layout
        self._behavior = target.behavior
        self._attrs = dict(target.attrs)
        self._events: weakref.ref[ak.Array] | None = None

    def events(self) -> ak.Array:
        """Return the target events. coffea calls this method by name."""
        events = self._events() if self._events else None
        if events is None:
            events = self.make_array(self._layout, self._behavior, self._attrs)
            self._events = weakref.ref(events)
        return events

    def make_array(self, layout: Any, behavior: Any, attrs: Mapping[str, Any]) -> ak.Array:
        """Return an array of `layout`, `behavior` and `attrs` whose cross references use this factory."""
        other_attrs = {key: value for key, value in attrs.items() if key != _ORIGINAL_ARRAY_KEY}
        return ak.Array(layout, behavior=behavior, attrs=other_attrs | {_FACTORY_KEY: self})


@guard_private_api("coffea")
def get_dask_getter(array_class: type, method_name: str) -> Callable[..., Any]:
    """Return the function that binds the method `method_name` of `array_class` to a dask-awkward array.

    Its arguments are the typetracer, the typetracer's class and the dask-awkward array.
    """
    getter: Callable[..., Any] = getattr_static(array_class, method_name)._dask_get
    return getter


def set_dask_getter(method: Any, getter: Callable[..., Any]) -> None:
    """Make dask-awkward bind `method` through `getter`, which has the signature that `get_dask_getter` describes."""
    method._dask_get = getter


@cache
@guard_private_api("coffea")
def check_private_api() -> None:
    """Verify that the installed coffea stores cross references and systematics as this module assumes.

    Raises:
        FlowmorphError: if it does not. The message names the release.
    """
    from coffea.nanoevents.methods.base import behavior

    def make_records(name: str, attrs: Mapping[str, Any] | None = None) -> ak.Array:
        return ak.Array([{"value": 1.0}], with_name=name, behavior=dict(behavior), attrs=attrs)

    events = make_records("NanoEvents")
    factory = EventsFactory(events)
    target = factory.events()
    for attrs in ({_FACTORY_KEY: factory}, {_ORIGINAL_ARRAY_KEY: target}):
        with suppress(KeyError):
            if make_records("NanoCollection", attrs)._events() is target:
                continue
        raise make_version_error("coffea", "its cross references find their events in another way")

    events.add_systematic("trial", "UpDownSystematic", "value", lambda _: ak.Array([[2.0, 3.0]]))
    with suppress(ak.errors.FieldNotFoundError):
        if events[SYSTEMATICS, "trial", "up", "value"].tolist() == [2.0]:
            return
    raise make_version_error("coffea", "it stores systematics in another way")
