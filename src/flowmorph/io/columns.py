"""Look up columns by name in NanoEvents, awkward records, data frames, dicts, or the branch list of a file."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import partial, reduce
from operator import getitem
from typing import Any

import awkward as ak
import numpy as np

from flowmorph.errors import ConfigError, MissingColumnError, format_suggestions
from flowmorph.io import lazy

# The keys that lead to a column, such as ("Photon", "r9") or ("Photon_r9",). The last key may also be an index into
# the column's innermost lists, such as "[0]", or `_COUNT_KEY` for the number of objects in each event.
ColumnPath = tuple[str, ...]

_COUNT_KEY = "#count"
# Between a collection and its field: the generic separators, ATLAS's in a TTree, and ATLAS's in an RNTuple.
_SEPARATORS = ("_", ".", "AuxDyn.", "Aux.", "AuxDyn:", "Aux:.")


class Columns:
    """The columns of `events`, relative to one collection. A field of the collection shadows an event branch.

    Args:
        events: NanoEvents, awkward records, a structured array, a data frame or a dict of arrays.
        collection: The name of the collection, or None for event branches only.
        *anchors: Field names. If `events` lacks `collection` but has one of these, it is itself the collection.

    Attributes:
        fields: The top-level names of `events`.
        members: The candidate paths of each field of the collection.

    Raises:
        MissingColumnError: If `collection` does not exist, or `events` is an empty mapping.
        ConfigError: If `events` has no named columns.
    """

    def __init__(self, events: Any, collection: str | None = None, *anchors: str) -> None:
        self.events = events
        self.fields = set(list_fields(events))
        if not self.fields and isinstance(events, Mapping):
            raise MissingColumnError("there are no branches.")
        if not self.fields:
            actual_type = events.type if isinstance(events, ak.Array) else type(events).__name__
            raise ConfigError(f"expected NanoEvents, awkward records or a dict of arrays, and got {actual_type}.")
        self._members_cache: dict[str, dict[str, list[ColumnPath]]] = {}
        self.collection = collection
        self.members = {} if collection is None else self._get_members(collection)
        if collection is None or self.members:
            return
        if self.fields.intersection(anchors):
            self.collection = None
        elif collection in self.fields:
            raise MissingColumnError(f"{collection!r} is no collection: it has no fields that can be read.")
        else:
            prefixes = {re.split(r"Aux(?:Dyn)?[.:]|[_.]", name)[0] for name in self.fields}
            raise MissingColumnError(
                f"there is no collection {collection!r}.{format_suggestions(collection, prefixes)}"
            )

    def find(self, name: str, *, member_only: bool = False) -> ColumnPath | None:
        """Return the path of a column, or None if it does not exist.

        Args:
            name: A field of the collection, or an event branch.
            member_only: Whether to accept only columns of the collection, if there is one.

        Raises:
            ConfigError: If `name` is ambiguous.
        """
        if name in self.members:
            return _get_unique_path(name, self.members[name])
        path = self.find_branch(name)
        if member_only and self.collection and not any(path in paths for paths in self.members.values()):
            return None
        return path

    def require(self, name: str, *, member_only: bool = False) -> ColumnPath:
        """Return the path of a column, like `find`.

        Raises:
            MissingColumnError: If it does not exist. The message suggests similar names.
        """
        path = self.find(name, member_only=member_only)
        if path:
            return path
        if member_only and self.collection:
            suggestions = format_suggestions(name, self.members)
            raise MissingColumnError(f"{self.collection} has no field {name!r}.{suggestions}")
        searched = f"field of {self.collection} and no branch" if self.collection else "branch"
        suggestions = format_suggestions(name, [*self.members, *self._list_branch_names()])
        raise MissingColumnError(f"there is no {searched} named {name!r}.{suggestions}")

    def find_branch(self, name: str) -> ColumnPath | None:
        """Return the path of the column that a file stores as the branch `name`, or None.

        coffea's schemas nest `Rho_all` as `Rho.all`, and drop counters such as `nJet`. This method resolves both.
        """
        if name in self.fields:
            return (name,)
        for separator in re.finditer(r"[_.]|:\.?", name):
            members = self._get_members(name[: separator.start()])
            member_name = name[separator.end() :]
            if member_name in members:
                return _get_unique_path(name, members[member_name])
        if name.startswith("n") and name[1:] in self.fields and getattr(self.events[name[1:]], "ndim", 1) > 1:
            return (name[1:], _COUNT_KEY)
        event_info_paths = self._get_members("EventInfo").get(name)  # ATLAS's event variables
        return event_info_paths[0] if event_info_paths else None

    def __getitem__(self, path: ColumnPath) -> Any:
        if is_field(path):
            return reduce(getitem, path, self.events)
        if path[-1] == _COUNT_KEY:
            return ak.num(self.events[path[0]], axis=1)
        index = int(path[-1][1:-1])
        return lazy.map_columns(partial(_select_element, index), {path: self[path[:-1]]})[path]

    def with_columns(self, new_columns: Mapping[ColumnPath, Any]) -> Any:
        """Return a shallow copy of the events with `new_columns` added or replaced."""
        return _set_columns(self.events, list(new_columns.items()))

    def _get_members(self, collection: str) -> dict[str, list[ColumnPath]]:
        # coffea's name for ATLAS's `AnalysisElectronsAuxDyn` is `Electrons`, and either name resolves to the other.
        if collection not in self._members_cache:
            short_name = re.sub(r"^Analysis|Aux(Dyn)?$", "", collection)
            for name in dict.fromkeys([collection, short_name, f"Analysis{short_name}"]):
                members = self._find_members(name)
                if members:
                    break
            self._members_cache[collection] = members
        return self._members_cache[collection]

    def _find_members(self, collection: str) -> dict[str, list[ColumnPath]]:
        if collection in self.fields:
            nested_names = list_fields(self.events[collection])
            if nested_names:
                return {name: [(collection, name)] for name in nested_names}
        members: dict[str, list[ColumnPath]] = {}
        candidates = sorted(name for name in self.fields if name.startswith(collection))
        for separator in _SEPARATORS:
            prefix = collection + separator
            for name in candidates:
                if name.startswith(prefix) and name != prefix:
                    members.setdefault(name.removeprefix(prefix), []).append((name,))
        # uproot's `arrays()` returns ATLAS's static store in an RNTuple as one record.
        static_store = f"{collection}Aux:"
        if static_store in self.fields:
            for name in list_fields(self.events[static_store]):
                members.setdefault(name, []).append((static_store, name))
        return members

    def _list_branch_names(self) -> list[str]:
        branch_names = []
        for name in self.fields:
            branch_names += [f"{name}_{field}" for field in list_fields(self.events[name])] or [name]
        return branch_names


def list_fields(container: Any) -> list[str]:
    """Return the string keys of records, a structured array, a data frame or a mapping, or [] for any other object."""
    if _is_awkward(container):
        return list(container.fields)
    if isinstance(container, np.ndarray):
        return list(container.dtype.names or ())
    if hasattr(container, "keys"):
        return [key for key in container.keys() if isinstance(key, str)]  # noqa: SIM118
    return []


def is_field(path: ColumnPath) -> bool:
    """Return whether `path` denotes a stored column, rather than a count or a list element."""
    return len(path) < 2 or not re.fullmatch(rf"{_COUNT_KEY}|\[-?\d+\]", path[-1])


def add_suffix(path: ColumnPath, suffix: str) -> ColumnPath:
    """Return `path` with `suffix` appended to its last key."""
    return (*path[:-1], path[-1] + suffix)


def make_table_like(template: Any, columns: Mapping[str, Any]) -> Any:
    """Return `columns` as a data frame with the index of `template` if that is a data frame, and else unchanged."""
    if _is_data_frame(template):
        return _set_columns(template[[]], [((name,), column) for name, column in columns.items()])
    return columns


def make_ambiguity_error(name: str, alternatives: Iterable[str]) -> ConfigError:
    """Return the error for a `name` that matches several columns, whose unambiguous names are `alternatives`."""
    return ConfigError(f"the name {name!r} is ambiguous. Write {' or '.join(map(repr, alternatives))}.")


def _get_unique_path(name: str, paths: Sequence[ColumnPath]) -> ColumnPath:
    if len(paths) > 1:
        raise make_ambiguity_error(name, (path[-1] for path in paths))
    return paths[0]


def _select_element(index: int, columns: Mapping[ColumnPath, Any]) -> dict[ColumnPath, Any]:
    """Index the innermost lists of the single item of `columns`. A list that is too short gives NaN."""
    ((path, column),) = columns.items()
    if not (isinstance(column, ak.Array) or getattr(column, "ndim", 1) > 1):
        column = list(column)  # such as an object array of lists
    lists = ak.Array(column)
    if lists.ndim < 2:
        raise ConfigError(f"{'_'.join(path[:-1])!r} holds no lists, so it has no element {path[-1]}.")
    stop = None if index == -1 else index + 1
    elements = ak.firsts(lists[..., index:stop], axis=-1)
    if ak.any(ak.is_none(elements, axis=-1)):
        return {path: ak.fill_none(elements, np.float32("nan"), axis=-1)}
    return {path: ak.drop_none(elements, axis=-1)}


def _is_awkward(container: Any) -> bool:
    return isinstance(lazy.get_typetracer(container), ak.Array)


def _is_data_frame(container: Any) -> bool:
    # pandas is optional, and a data frame can exist only if it has been imported.
    return isinstance(container, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def _set_columns(container: Any, new_columns: Sequence[tuple[ColumnPath, Any]]) -> Any:
    """Return a copy of `container` with each column set at its path."""
    updates = {}
    for key in dict.fromkeys(path[0] for path, _ in new_columns):
        children = [(path[1:], column) for path, column in new_columns if path[0] == key]
        subpath, column = children[0]
        updates[key] = _set_columns(container[key], children) if subpath else column
    if _is_awkward(container):
        for key, column in updates.items():
            container = ak.with_field(container, column, key)
        return container
    if _is_data_frame(container):
        frame = container.copy()
        for key, column in updates.items():
            frame[key] = column.tolist() if isinstance(column, ak.Array) else column
        return frame
    return {name: container[name] for name in list_fields(container)} | updates
