"""Attach a friend file's branches to NanoEvents, as ROOT's `AddFriend` does for a tree."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import PurePath

import awkward as ak

from flowmorph.aliases import EVENT_IDENTIFIERS, StrPath
from flowmorph.correction.apply.systematic_hook import mark_corrected
from flowmorph.correction.batch.entry_checksums import compute_entry_checksums
from flowmorph.correction.batch.manifest import read_manifest
from flowmorph.correction.model.suffixes import ANY_SUFFIX
from flowmorph.errors import ConfigError, InputFileError, MissingColumnError, prefix_errors
from flowmorph.io import locations, nanoevents
from flowmorph.io.columns import ColumnPath, Columns, add_suffix
from flowmorph.io.ntuples import Ntuple, open_ntuple, read_output_metadata


def attach_friend(
    events: ak.Array, friend: StrPath, *, entry_start: int | None = None, tree: str | None = None
) -> ak.Array:
    """Return a copy of `events` with the `_corr` fields of a file that `apply --friend` wrote.

    Args:
        events: consecutive entries of the friend's input file, with the objects and values that the file has.
        friend: the friend file. Under coffea's `Runner` it may be the output directory.
        entry_start: the entry of the first event. By default that of the `Runner`'s chunk, or else 0.
        tree: the friend's tree. By default that of the `Runner`'s chunk, `Events`, or the only one.

    Returns:
        The events with the new fields. `events` is not modified.

    Raises:
        FlowmorphError: if the event identifiers or the checksums of the correction's inputs differ from the friend's,
            or the friend has no checksums.
    """
    metadata = nanoevents.get_metadata(events)
    location = locations.normalise_location(friend)
    if locations.get_file_type(location) == "directory":
        location = _find_friend_in_manifest(location, metadata.get("filename"))
    start = metadata.get("entrystart", 0) if entry_start is None else entry_start
    if start < 0:
        raise ConfigError(f"entry_start must be >= 0, not {start}.")
    columns = Columns(events)

    with (
        prefix_errors(locations.redact_url(location)),
        open_ntuple(locations.expand_patterns([location])[0], tree, default_tree=metadata.get("treename")) as ntuple,
    ):
        # The uncorrected field and the new field of the events, by the name of the friend's corrected branch.
        features: dict[str, ColumnPath] = {}
        targets: dict[str, ColumnPath] = {}
        for name in ntuple.branches:
            suffix = ANY_SUFFIX.search(name)
            if suffix is None:
                continue
            path = columns.find_branch(name[: suffix.start()])
            if path:
                features[name] = path
                targets[name] = add_suffix(path, suffix[0])
        if not features:
            raise InputFileError("has no corrected branch that belongs to these events.")
        if start + len(events) > ntuple.entries:
            raise InputFileError(
                f"has other events: {len(events):,} events from entry {start:,} on exceed its {ntuple.entries:,}."
            )
        groups = _read_checksum_groups(ntuple)
        _verify_entries(ntuple, start, columns, groups, set(features.values()))
        chunk = ntuple.read(features, start, start + len(events))

    new_columns = {}
    for name, values in chunk.items():
        # DelphesSchema unwraps the lists of a collection that has one object in each event.
        is_unwrapped = values.ndim > columns[features[name]].ndim
        new_columns[targets[name]] = ak.flatten(values) if is_unwrapped else values
    input_paths = set(_resolve_branches(columns, chain.from_iterable(groups.values())))
    attached = mark_corrected(columns.with_columns(new_columns), {path[:-1] for path in new_columns}, input_paths)
    if nanoevents.get_unfiltered_events(events) is None:
        return attached
    return nanoevents.attach_unfiltered_events(attached, attached)


def _resolve_branches(columns: Columns, branches: Iterable[str]) -> list[ColumnPath]:
    """Return the field path of each of `branches` that the events have."""
    return [path for path in map(columns.find_branch, branches) if path]


def _read_checksum_groups(ntuple: Ntuple) -> dict[str, list[str]]:
    """Return the input branches that each checksum branch of the friend covers."""
    checksums = (read_output_metadata(ntuple.location) or {}).get("checksums", {})
    if ntuple.friend_name not in checksums:
        raise InputFileError(
            "has no checksums to match it to these events: it is not a friend, or it was merged, or written by "
            "flowmorph 0.2.0 or older. Write it again with `flowmorph apply --friend`."
        )
    return dict(checksums[ntuple.friend_name])


def _verify_entries(
    ntuple: Ntuple, start: int, columns: Columns, groups: Mapping[str, list[str]], features: set[ColumnPath]
) -> None:
    """Compare the identifiers, and each checksum whose branches the events have. All `features` must be covered."""
    expected = {name: columns[(name,)] for name in EVENT_IDENTIFIERS if name in columns.fields & {*ntuple.branches}}
    for name, branches in groups.items():
        paths = _resolve_branches(columns, branches)
        if len(paths) == len(branches):
            expected[name] = compute_entry_checksums([columns[path] for path in paths])
        elif features.intersection(paths):
            missing = [branch for branch in branches if not columns.find_branch(branch)]
            raise MissingColumnError(f"cannot be matched to events that lack the uncorrected branches {missing}.")
    for name, stored in ntuple.read(expected, start, start + len(columns.events)).items():
        is_different = ak.to_numpy(ak.fill_none(stored != expected[name], value=True))
        if is_different.any():
            raise InputFileError(
                f"has other events or objects: {', '.join(groups.get(name, [name]))} differ in "
                f"{is_different.sum():,} of {len(stored):,} entries, first in entry {start + is_different.argmax():,}. "
                "Check the file, tree and entry_start, and attach the friend before selecting, sorting or changing "
                "any event or object."
            )


def _find_friend_in_manifest(directory: str, filename: str | None) -> str:
    """Return the location of the finished output that the manifest in `directory` lists for the input `filename`."""
    if filename is None:
        raise ConfigError(
            f"friend={locations.redact_url(directory)!r} is a directory, but the events have no 'filename' metadata "
            "to select a file in it. Pass the friend file itself."
        )
    canonical_input = locations.canonicalise_location(locations.normalise_location(filename))
    for name, entry in read_manifest(directory).items():
        if (
            entry["status"] != "failed"
            and PurePath(entry["input"]).name == PurePath(locations.redact_url(filename)).name
            and locations.canonicalise_location(entry["input"]) == canonical_input
        ):
            return locations.join(directory, name)
    raise InputFileError(
        f"the manifest in {locations.redact_url(directory)} lists no finished friend of "
        f"{locations.redact_url(filename)}."
    )
