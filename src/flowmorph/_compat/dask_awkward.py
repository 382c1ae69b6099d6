"""The private API of dask-awkward.

dask-awkward has no public way to read or set the typetracer of an array, to assign a field without making the
behavior read-only, or to create the placeholders that its column projection leaves for unread branches.
"""

from __future__ import annotations

from typing import Any

import awkward as ak

from flowmorph.errors import guard_private_api


@guard_private_api("dask_awkward")
def get_meta(array: Any) -> ak.Array:
    """Return the typetracer of the dask-awkward `array`, which has its form, behavior and attrs."""
    return array._meta


def set_meta(array: Any, meta: ak.Array) -> None:
    """Replace the typetracer of `array` in place. Call `get_meta` first, which raises if the attribute has moved."""
    array._meta = meta


@guard_private_api("dask_awkward")
def assign_in_place(target: Any, source: Any) -> None:
    """Give the dask-awkward array `target` the typetracer and the task graph of `source`."""
    target._meta = source._meta
    target._dask = source._dask
    target._name = source._name


@guard_private_api("dask_awkward")
def make_placeholder(form: Any, length: Any) -> Any:
    """Return a layout of `form` and `length` without data. Reading its values raises an error."""
    from dask_awkward.lib.unproject_layout import unproject_layout

    record_form = ak.forms.RecordForm([form], ["placeholder"])
    return unproject_layout(record_form, ak.contents.RecordArray([], [], length)).contents[0]
