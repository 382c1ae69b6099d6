"""Correct coffea's systematics. Each variation is a copy of a collection, or of the events, with some fields changed.

A variation is corrected at its varied inputs, with the random numbers of the nominal object. The step corrects the
variations that exist, and leaves a callback for those that `add_systematic` creates later.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, TypeAlias

import awkward as ak
import numpy as np
import xxhash

from flowmorph._compat.coffea import SYSTEMATICS
from flowmorph.correction.apply.binding import Binding
from flowmorph.correction.apply.systematic_hook import CALLBACK_PREFIX, mark_corrected, register_hook
from flowmorph.correction.model.object_keys import DIRECTION_COLUMNS, SeedColumns
from flowmorph.correction.model.suffixes import CORRECTED, DOWN, ORIGINAL, UP
from flowmorph.errors import ConfigError, FlowmorphError, MissingColumnError
from flowmorph.io import lazy, nanoevents
from flowmorph.io.columns import ColumnPath, Columns, add_suffix, is_field, list_fields
from flowmorph.io.flat import FlatColumns
from flowmorph.io.names import ColumnReader, map_paths
from flowmorph.io.records import set_columns
from flowmorph.io.schema_fields import compute_dependent_fields
from flowmorph.runtime.randomness import compute_row_keys

_NOMINAL = "#nominal"  # prefixes the names and paths that refer to the nominal value within a variation

# Computes the new columns from a binding and its input columns.
CorrectFunction: TypeAlias = Callable[[Binding, ColumnReader], dict[ColumnPath, Any]]


def correct_variations(
    binding: Binding, columns: Columns, nominal: Mapping[ColumnPath, Any], correct: CorrectFunction
) -> dict[ColumnPath, Any]:
    """Correct the variations that the events already have.

    Args:
        binding: the models and their columns.
        columns: the uncorrected events.
        nominal: the new columns of the nominal objects. A variation with identical inputs reuses them.
        correct: computes the new columns of a variation.

    Returns:
        The new columns of all variations, by their paths in the events.
    """
    typetracer = Columns(lazy.get_typetracer(columns.events))
    new_columns: dict[ColumnPath, Any] = {}
    for container in dict.fromkeys([(), *_get_containers(binding)]):
        records = typetracer[container]
        for variation in (*_find_variations(records, container), *_find_jet_variations(records, container, binding)):
            inputs = _read_local_inputs(binding, container, Columns(columns[variation]))
            if not lazy.is_lazy(columns.events) and all(_are_equal(inputs[path], columns[path]) for path in inputs):
                results = nominal
            else:
                results = _correct_variation(binding, inputs, columns.__getitem__, correct)
            new_columns |= {(*variation, *path[len(container) :]): values for path, values in results.items()}
    return new_columns


def add_results(events: Any, binding: Binding, new_columns: Mapping[ColumnPath, Any]) -> Any:
    """Return `events` with a step's `new_columns`, marked as corrected by `binding`."""
    register_hook(events)
    parents = {path[:-1] for path in new_columns}
    corrected = _set_results(events, new_columns)
    return mark_corrected(corrected, _get_containers(binding), binding.paths, _compute_step_key(binding), parents)


def add_model_systematic(events: Any, binding: Binding, name: str, *, replace_fields: bool) -> Any:
    """Return `events` with the model's variations as a coffea systematic.

    Args:
        events: the corrected events, with the fields `<field>_corrUp` and `<field>_corrDown`.
        binding: the models and their columns.
        name: the name of the systematic. An existing one of that name is extended.
        replace_fields: whether the variations also replace the features themselves.

    Raises:
        ConfigError: if `events` are not awkward records.
    """
    columns = Columns(events)
    container = _get_containers(binding)[0]
    records = columns[container]
    if not isinstance(lazy.get_typetracer(records), ak.Array):
        raise ConfigError(f"systematic={name!r} needs NanoEvents or awkward records; got {type(records).__name__}.")
    zip_records = partial(ak.zip, depth_limit=records.ndim)
    if SYSTEMATICS not in records.fields:
        sides = zip_records({"up": records, "down": records}, with_name=f"{name}Systematics")
        events = set_columns(events, {(*container, SYSTEMATICS): zip_records({name: sides})})
    elif name not in list_fields(records[SYSTEMATICS]):
        nominal = ak.without_field(records, SYSTEMATICS)
        sides = zip_records({"up": nominal, "down": nominal}, with_name=f"{name}Systematics")
        events = set_columns(events, {(*container, SYSTEMATICS, name): sides})
    new_columns = {}
    for path, (side, suffix) in product(binding.originals, [("up", UP), ("down", DOWN)]):
        feature = (*container, SYSTEMATICS, name, side, path[-1])
        new_columns[add_suffix(feature, CORRECTED)] = columns[add_suffix(path, suffix)]
        if replace_fields:
            new_columns[feature] = columns[add_suffix(path, suffix)]
    return _set_results(events, new_columns)


def add_callback(
    events: Any, binding: Binding, new_paths: Collection[ColumnPath], correct: CorrectFunction, *, replace_fields: bool
) -> Any:
    """Return `events` with the callback that corrects the variations of a later `add_systematic`.

    Args:
        events: the corrected events. Anything without a behavior has no `add_systematic`, and is returned as it is.
        binding: the models and their columns.
        new_paths: the paths of the columns that this step has set.
        correct: computes the new columns of a variation.
        replace_fields: whether this step has replaced the features.
    """
    typetracer = lazy.get_typetracer(events)
    if not (isinstance(typetracer, ak.Array) and typetracer.behavior):
        return events
    columns = Columns(events)
    attrs = dict(typetracer.attrs)
    for key, callback in typetracer.attrs.items():
        # An earlier step finds objects by their values, so it needs those that this step has changed.
        if isinstance(callback, _SystematicCallback) and not {*callback.new_paths, *callback.binding.paths}.isdisjoint(
            new_paths
        ):
            attrs[key] = replace(callback, corrected=columns)
    callback = _SystematicCallback(binding, columns, frozenset(new_paths), correct, replace_fields)
    attrs[CALLBACK_PREFIX + _compute_step_key(binding)] = callback
    return lazy.replace_behavior(events, typetracer.behavior, attrs)


def _set_results(events: Any, new_columns: Mapping[ColumnPath, Any]) -> Any:
    """Set `new_columns`, and update the schema's aliases of the fields that they replace."""
    dependent = compute_dependent_fields(events, new_columns)
    columns = Columns(events)
    typetracer = Columns(lazy.get_typetracer(events))
    for path in list(dependent):
        if path[-1] + ORIGINAL not in list_fields(typetracer[path[:-1]]):
            dependent[add_suffix(path, ORIGINAL)] = columns[path]
    return set_columns(events, {**new_columns, **dependent})


def _compute_step_key(binding: Binding) -> str:
    """Return a digest of what determines the results. It is equal in all chunks, so it survives `ak.concatenate`."""
    members = [(member.spec.model.digest, member.sources, member.cut) for member in binding.members]
    return xxhash.xxh3_64_hexdigest(repr((members, binding.suffixes)).encode())


def _get_containers(binding: Binding) -> list[ColumnPath]:
    """Return the paths of the records that have the features: a collection, or the events themselves."""
    return list(dict.fromkeys(path[:-1] for path in binding.originals))


def _find_variations(records: Any, container: ColumnPath, only_name: str | None = None) -> Iterator[ColumnPath]:
    """Yield the path of each variation of `records`, for all systematics or for the one named `only_name`."""
    if SYSTEMATICS not in list_fields(records):
        return
    for name in list_fields(records[SYSTEMATICS]):
        if not name.startswith("__") and only_name in (None, name):
            yield from ((*container, SYSTEMATICS, name, side) for side in list_fields(records[SYSTEMATICS][name]))


def _find_jet_variations(records: Any, container: ColumnPath, binding: Binding) -> Iterator[ColumnPath]:
    """Yield the paths of the copies that `CorrectedJetsFactory` stores in ordinary fields, such as `JES_jes.up`."""
    features = {path[len(container)] for path in binding.originals}
    branch_names = nanoevents.list_branch_names(records, list_fields(records))
    for name, side in product(list_fields(records), ("up", "down")):
        if (
            f"{name}_{side}" in branch_names
            and side in list_fields(records[name])
            and features <= {*list_fields(records[name][side])}
        ):
            yield (*container, name, side)


def _is_inside(path: ColumnPath, container: ColumnPath) -> bool:
    return not container or (path[:-1] == container and is_field(path))


def _read_local_inputs(binding: Binding, container: ColumnPath, records: Columns) -> dict[ColumnPath, Any]:
    """Return the binding's inputs that are fields of `records`, a copy of the records at `container`."""
    depth = len(container)
    paths = [path for path in binding.paths if _is_inside(path, container) and path[depth] in records.fields]
    return {path: records[path[depth:]] for path in paths}


def _correct_variation(
    binding: Binding, varied: Mapping[ColumnPath, Any], read_nominal: ColumnReader, correct: CorrectFunction
) -> dict[ColumnPath, Any]:
    """Correct at the `varied` inputs, with random numbers that are seeded by the nominal values."""
    members = []
    for member in binding.members:
        seeds = member.seed_columns
        seed_sources = {
            _NOMINAL + name: map_paths(member.sources[name], lambda path: (_NOMINAL, *path)) for name in seeds.names
        }
        nominal_seeds = SeedColumns(
            tuple(_NOMINAL + name for name in seeds.labels), tuple(_NOMINAL + name for name in seeds.values)
        )
        members.append(replace(member, sources=member.sources | seed_sources, seed_columns=nominal_seeds))

    def read_column(path: ColumnPath) -> Any:
        if path[0] == _NOMINAL:
            return read_nominal(path[1:])
        return varied[path] if path in varied else read_nominal(path)

    return correct(replace(binding, members=tuple(members)), read_column)


def _are_equal(first: Any, second: Any) -> bool:
    return bool(ak.array_equal(first, second, equal_nan=True, check_parameters=False, same_content_types=False))


@dataclass(frozen=True)
class _SystematicCallback:
    """Corrects a new systematic of records that may have been selected or reordered since the step."""

    binding: Binding
    corrected: Columns  # the events that the step returned
    new_paths: frozenset[ColumnPath]
    correct: CorrectFunction
    replace_fields: bool

    @property
    def containers(self) -> list[ColumnPath]:
        """The paths of the records that the step has corrected."""
        return _get_containers(self.binding)

    def __call__(self, records: Any, name: str, varied_fields: Collection[str], *, is_collection: bool) -> None:
        """Correct the systematic `name` in place. `records` are the corrected collection, or else the events."""
        container = self.containers[0] if is_collection else ()
        depth = len(container)
        typetracer = lazy.get_typetracer(records)
        binding = self.binding.redirect_to_originals() if self.replace_fields else self.binding
        # The output fields now include this step's results, so they are no longer unchanged in its objects.
        previous_results = {(path, suffix): add_suffix(path, suffix) for path, suffix in binding.previous_results}
        binding = replace(binding, previous_results=previous_results, check_previous_results=False)
        local_inputs = {path[depth] for path in binding.paths if _is_inside(path, container)}
        if local_inputs.isdisjoint(varied_fields):
            return
        required_fields = local_inputs | {path[depth] for path in self.new_paths}
        if missing := required_fields - set(typetracer.fields):
            raise MissingColumnError(f"the systematic {name!r} cannot be corrected without the field {min(missing)!r}.")
        columns = Columns(records)
        nominal = _read_local_inputs(binding, container, columns)
        if event_paths := [path for path in binding.paths if path not in nominal]:
            nominal |= self._look_up_event_inputs(event_paths, container, columns, nominal.keys())
        new_columns: dict[ColumnPath, Any] = {}
        for variation in _find_variations(typetracer, (), name):
            inputs = _read_local_inputs(binding, container, Columns(columns[variation]))
            for path, values in _correct_variation(binding, inputs, nominal.__getitem__, self.correct).items():
                # A replaced feature that is itself varied keeps the user's value.
                if len(path) > depth + 1 or path[depth] not in varied_fields:
                    new_columns[*variation, *path[depth:]] = values
        lazy.set_field(records, SYSTEMATICS, _set_results(records, new_columns)[SYSTEMATICS])

    def _look_up_event_inputs(
        self, paths: Sequence[ColumnPath], container: ColumnPath, objects: Columns, local_inputs: Collection[ColumnPath]
    ) -> dict[ColumnPath, Any]:
        """Return the events' columns at `paths` for each of `objects`, joined on its inputs, direction and results."""
        direction = [(*container, name) for name in DIRECTION_COLUMNS if name in list_fields(self.corrected[container])]
        results = [path for path in self.new_paths if path[-1].endswith(CORRECTED)]
        key_paths = sorted(path for path in {*direction, *results, *local_inputs} if path[-1] in objects.fields)
        columns = {("query", path): objects[path[-1:]] for path in key_paths}
        columns |= {("key", path): self.corrected[path] for path in key_paths}
        columns |= {("value", path): self.corrected[path] for path in paths}
        return lazy.map_columns(_join_rows, columns)


def _join_rows(columns: Mapping[tuple[str, ColumnPath], Any]) -> dict[ColumnPath, Any]:
    """Return the "value" columns of the rows whose "key" columns equal the "query" columns, in the query's shape."""

    def select_columns(*roles: str) -> dict[str, Any]:
        return {".".join(path): column for (role, path), column in columns.items() if role in roles}

    key_names = list(select_columns("key"))
    query = FlatColumns(select_columns("query"), key_names)
    table = FlatColumns(select_columns("key", "value"), key_names)
    query_keys = compute_row_keys([], [query.columns[name] for name in key_names], query.rows)
    keys = compute_row_keys([], [table.columns[name] for name in key_names], table.rows)
    if not np.isin(query_keys, keys).all():
        raise FlowmorphError(
            f"these objects are not those that the step corrected, or one of {', '.join(key_names)} has changed. "
            "Add the systematic before the step."
        )
    order = np.argsort(keys)
    indices = order[np.searchsorted(keys, query_keys, sorter=order)]
    return {
        path: query.restore(key_names[0], table.columns[".".join(path)][indices])
        for role, path in columns
        if role == "value"
    }
