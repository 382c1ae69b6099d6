"""Generate constituents for nested awkward arrays of jets, such as the collections of NanoEvents."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import awkward as ak
import numpy as np

from flowmorph.aliases import EVENT_IDENTIFIERS
from flowmorph.errors import ConfigError, FlowmorphError, MissingColumnError, format_suggestions
from flowmorph.io.flat import FlatColumns
from flowmorph.jets.data.momenta import POLAR_FIELDS, to_four_momenta
from flowmorph.jets.data.sample import Jets, raise_if_any_jet
from flowmorph.jets.generate.request import JetRequest, check_conditions, compare_with_trained_ranges, get_label_indices
from flowmorph.jets.model.header import JetHeader
from flowmorph.runtime.randomness import compute_row_keys


def generate_nested_constituents(
    header: JetHeader,
    arguments: Mapping[str, Any],
    ids: Sequence[Any] | None,
    sample_jets: Callable[[JetRequest], Jets],
) -> ak.Array:
    """Implement `JetGenerator.constituents`.

    Args:
        header: the model's header.
        arguments: the jets' "pt", "eta", "phi", "label" and "jet_mass". The last two may be None.
        ids: the arrays that seed each jet together with its axis, or None to use its flat index.
        sample_jets: generates the jets of a request.

    Returns:
        The broadcast shape of the arguments, with a list of four-momenta or None for each jet.
    """
    id_arrays = {f"id {index}": values for index, values in enumerate(ids or ())}
    arrays = _broadcast_arguments(header, {**arguments, **id_arrays})
    flat = FlatColumns(arrays, ["pt"])
    axes = flat.to_matrix(POLAR_FIELDS)  # (3, n_jets)
    raise_if_any_jet(
        ~np.isfinite(axes.T) | (axes[:1].T < 0),
        "has a pT, eta or phi that is not finite, or a negative pT",
        values=axes.T,
        error_type=ConfigError,
    )
    condition_names = [name for name in arrays if name != "phi" and name not in id_arrays]
    conditions = dict(zip(condition_names, flat.to_matrix(condition_names), strict=True))
    check_conditions(header, conditions)
    is_inside = ~np.any([check.is_outside for check in compare_with_trained_ranges(header, conditions)], axis=0)

    jet_indices = np.arange(flat.rows)
    id_columns = [jet_indices] if ids is None else [flat.columns[name] for name in id_arrays]
    request = JetRequest(compute_row_keys(id_columns, list(axes), flat.rows), jet_indices, conditions)
    constituents = to_four_momenta(sample_jets(request[is_inside]), *axes[:, is_inside])

    # The index -1 is None, for a jet that is outside the trained ranges or that the sampler left empty.
    option_index = np.full(flat.rows, -1)
    option_index[is_inside] = np.where(ak.to_numpy(ak.num(constituents)) > 0, np.arange(len(constituents)), -1)
    optional_constituents = ak.contents.IndexedOptionArray(ak.index.Index64(option_index), constituents.layout)

    def replace_leaf(layout: Any, **_: Any) -> Any:
        return optional_constituents if layout.is_numpy else None

    return ak.transform(replace_leaf, ak.to_packed(arrays["pt"].layout))


def get_constituent_arguments(
    events: ak.Array,
    collection: str,
    class_names: Sequence[str],
    label: Any,
    label_map: Mapping[int, str] | None,
    mass: Any,
) -> dict[str, Any]:
    """Convert the arguments of `JetGenerator.for_events` to the keyword arguments of `JetGenerator.constituents`.

    `class_names` are the model's labels. `JetGenerator.for_events` documents the other arguments and the errors.
    """
    if collection not in events.fields:
        raise MissingColumnError(
            f"the events have no collection {collection!r}.{format_suggestions(collection, events.fields)}"
        )
    jets = events[collection]

    def get_field(name: str) -> ak.Array:
        if name not in jets.fields:
            raise MissingColumnError(
                f"the collection {collection!r} has no field {name!r}.{format_suggestions(name, jets.fields)}"
            )
        return jets[name]

    if isinstance(label, str) and class_names and label not in class_names:
        if label not in jets.fields:
            raise MissingColumnError(
                f"label={label!r} is neither a class of the model nor a field of the collection {collection!r}."
                f"{format_suggestions(label, [*class_names, *jets.fields])}"
            )
        label = jets[label]
    if label_map is not None:
        label = _apply_label_map(label, label_map, class_names)

    arguments = {name: get_field(name) for name in POLAR_FIELDS}
    if isinstance(mass, bool):
        mass = "mass" if mass else None
    if isinstance(mass, str):
        mass = get_field(mass)
    ids = [events[name] for name in EVENT_IDENTIFIERS if name in events.fields]
    return arguments | {"label": label, "mass": mass, "ids": ids}


def _apply_label_map(label: Any, label_map: Mapping[int, str], class_names: Sequence[str]) -> ak.Array:
    """Return the class index for each value in the array `label`, or None for a value that is not in `label_map`."""
    if label is None or np.isscalar(label):
        raise ConfigError(f"label_map requires label to be a field of the collection or an array, not {label!r}.")
    if not label_map or not set(label_map.values()) <= set(class_names):
        raise ConfigError(f"label_map must map values to the classes {list(class_names)}; got {dict(label_map)!r}.")
    label = ak.Array(label)
    indices: Any = -1
    for value, name in label_map.items():
        indices = np.where(label == value, class_names.index(name), indices)
    return ak.mask(indices, indices >= 0)


def _broadcast_arguments(header: JetHeader, arguments: Mapping[str, Any]) -> dict[str, ak.Array]:
    """Broadcast the arguments that are not None to one shape, with class indices under "label"."""
    try:
        arrays = {}
        for name, value in arguments.items():
            if value is not None:
                array = ak.Array(np.array([value]) if np.isscalar(value) else value)
                # Variable-length lists broadcast from the outermost axis, which a per-event value needs.
                arrays[name] = ak.from_regular(array, axis=None)
        arrays["label"] = get_label_indices(header, arrays.get("label"))
        return dict(zip(arrays, ak.broadcast_arrays(*arrays.values()), strict=True))
    except FlowmorphError:  # a subclass of ValueError
        raise
    except (ValueError, TypeError):
        raise ConfigError("pt, eta, phi, mass, label and the ids must be arrays that broadcast to one shape.") from None
