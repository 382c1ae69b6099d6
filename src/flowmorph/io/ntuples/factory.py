"""Detect the format of a file, and open its ntuples."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import cache
from io import BytesIO
from typing import Any
from uuid import UUID

import uproot

from flowmorph.errors import ConfigError, FlowmorphError, InputFileError, format_suggestions
from flowmorph.io.locations import is_url, open_bytes
from flowmorph.io.ntuples.base import METADATA_KEY, Ntuple, OutputMetadata, convert_read_errors
from flowmorph.io.ntuples.rntuple import RNTuple
from flowmorph.io.ntuples.root_writer.editor import FileHeader, require_complete_file
from flowmorph.io.ntuples.ttree import TTree

_NTUPLE_CLASSES: dict[str, type[TTree | RNTuple]] = {  # by ROOT's class name
    "TTree": TTree,
    "TNtuple": TTree,
    "TNtupleD": TTree,
    "ROOT::RNTuple": RNTuple,
}


@contextmanager
def open_ntuples(
    location: str, trees: Sequence[str], *, default_tree: str | None = None, friends: bool = True
) -> Iterator[list[Ntuple]]:
    """Open the ntuples of a ROOT or parquet file.

    Args:
        location: The path or URL of the file.
        trees: Tree names or glob patterns, with optional cycle numbers. They are ignored for a parquet file.
        default_tree: The name or pattern to use if `trees` is empty. If it matches nothing, the default is `Events`,
            or else the file's only tree.
        friends: Whether a TTree includes the branches of its stored friends.

    Yields:
        Each matching ntuple once. A parquet file is one ntuple.

    Raises:
        InputFileError: If the file is damaged, has another format, or lacks a requested tree.
        ConfigError: If `trees` is empty, and none of the file's trees is the default.
    """
    with ExitStack() as stack:
        file = stack.enter_context(_open_file(location))
        if isinstance(file, Ntuple):
            yield [file]
            return

        @cache
        def open_friend_file(friend_location: str) -> Any:
            return stack.enter_context(_open_file(friend_location))

        with convert_read_errors():
            tree_names = list(file.classnames(cycle=False, filter_classname=lambda name: name in _NTUPLE_CLASSES))
            selected_names = [name for tree in trees for name in _select_trees(tree_names, tree, file)]
            ntuples: list[Ntuple] = []
            for name in dict.fromkeys(selected_names or _select_default_trees(tree_names, default_tree)):
                ntuple_class = _NTUPLE_CLASSES[file.classname_of(name)]
                ntuples.append(ntuple_class(location, name, file, open_friend_file if friends else None))
        yield ntuples


@contextmanager
def open_ntuple(location: str, tree: str | None = None, *, default_tree: str | None = None) -> Iterator[Ntuple]:
    """Open exactly one ntuple.

    Args:
        location: The path or URL of the file.
        tree: A tree name or glob pattern.
        default_tree: The default for `tree`, as in `open_ntuples`.

    Raises:
        ConfigError: If several trees match.
    """
    with open_ntuples(location, [] if tree is None else [tree], default_tree=default_tree) as ntuples:
        if len(ntuples) > 1:
            raise ConfigError(f"{tree!r} matches several trees: {', '.join(ntuple.name for ntuple in ntuples)}.")
        yield ntuples[0]


def read_output_metadata(location: str) -> OutputMetadata | None:
    """Read the provenance that flowmorph stores in its outputs.

    Args:
        location: The path or URL of the file.

    Returns:
        The metadata, or None if flowmorph did not write the file, or if it cannot be read.
    """
    try:
        with _open_file(location) as file, convert_read_errors():
            if isinstance(file, Ntuple):
                return file.output_metadata  # type: ignore[attr-defined, no-any-return]
            metadata: OutputMetadata = json.loads(file[METADATA_KEY])
            # hadd and rootcp copy the metadata into other files, which have another UUID.
            uuid_size = FileHeader.read(BytesIO(file.file.chunk(0, file.file.fBEGIN).raw_data)).uuid_size
            if UUID(metadata["uuid"]).bytes[:uuid_size] != file.file.uuid.bytes[:uuid_size]:
                return None
            return metadata
    except FlowmorphError:
        return None


@contextmanager
def _open_file(location: str) -> Iterator[Any]:
    """Open a parquet file as an `Ntuple`, or a ROOT file as uproot's top directory."""
    with ExitStack() as stack:
        with convert_read_errors():
            stream = stack.enter_context(open_bytes(location))
            magic = stream.read(4)
            if magic == b"PAR1":
                from flowmorph.io.ntuples.parquet import Parquet

                file = Parquet(location, stream)
            elif magic == b"root":
                require_complete_file(stream)
                # uproot's remote source requests many baskets at once. The dict stops it splitting the URL at a colon.
                source = {location: None} if is_url(location) else stream
                file = stack.enter_context(uproot.open(source, array_cache=None, use_threads=False))
            else:
                raise InputFileError("is neither a ROOT nor a parquet file." if magic else "is empty.")
        yield file


def _select_trees(tree_names: list[str], requested: str, top_directory: Any) -> list[str]:
    """Return the trees that match `requested`. A name keeps its cycle number unless it is the latest."""
    pattern, cycle = re.fullmatch(r"(?s)(.*?)(;\d+)?", requested.strip("/")).groups("")  # type: ignore[union-attr]
    names = _match_names(tree_names, pattern)
    if cycle:
        keys = set(top_directory.keys())
        names = [name for name in names if name + cycle in keys]
        names = [name if cycle == f";{top_directory.key(name).fCycle}" else name + cycle for name in names]
    if not names:
        raise InputFileError(f"there is no tree {requested!r}.{format_suggestions(requested, tree_names)}")
    return names


def _match_names(tree_names: list[str], pattern: str) -> list[str]:
    if pattern in tree_names:
        return [pattern]
    return [name for name in tree_names if fnmatchcase(name, pattern)]


def _select_default_trees(tree_names: list[str], default_pattern: str | None) -> list[str]:
    names = _match_names(tree_names, (default_pattern or "").strip("/")) or _match_names(tree_names, "Events")
    if names:
        return names
    if not tree_names:
        raise InputFileError("there is no tree in the file.")
    if len(tree_names) > 1:
        raise ConfigError(f"there is no tree 'Events'. Choose `tree` from {', '.join(map(repr, tree_names))}.")
    return tree_names
