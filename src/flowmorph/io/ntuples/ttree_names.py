"""List the columns of a TTree and of its stored friends, with their full names and aliases."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from flowmorph.errors import FlowmorphError, InputFileError
from flowmorph.io.locations import is_url, redact_url
from flowmorph.io.ntuples.base import METADATA_KEY, Column
from flowmorph.io.ntuples.root_writer.ttree_pointers import TreeRecord

logger = logging.getLogger("flowmorph")


class LeafSource(NamedTuple):
    """uproot's objects for one column."""

    branch: Any
    leaf: Any  # None for a branch that only holds sub-branches
    error_message: str | None = None  # raised if the column is read


def strip_dimensions(name: str) -> str:
    """Remove the trailing array dimensions of a branch name, as in `Jet.Tau[5]`."""
    return re.sub(r"(\[\d+\])+$", "", name) if name.endswith("]") else name


def iter_local_columns(tree: Any) -> Iterator[Column]:
    """Yield the columns of `tree` itself.

    The full name of a member begins with the name of its top-level branch. A leaf in a leaf list is `branch.leaf`.
    """
    for top_branch in tree.branches:
        prefix = top_branch.name.removesuffix(".") + "."
        branches = [("", top_branch)]
        if top_branch.branches:
            branches.extend(top_branch.iteritems())
        for path, branch in branches:
            name = strip_dimensions(branch.name)
            full_name = name if branch is top_branch or name.startswith(prefix) else prefix + name
            leaves = branch.member("fLeaves")
            if len(leaves) > 1:
                for leaf in leaves:
                    yield Column(f"{full_name}.{leaf.member('fName')}", (), LeafSource(branch, leaf))
                continue
            aliases = [branch.name, name]
            if full_name != name:  # ROOT's name for this member omits its top-level branch, and uproot's path has it
                aliases.append(f"{top_branch.name}/{path}")
            if METADATA_KEY in branch.title and len(leaves):  # a corrected branch, which `get_branch_name` may rename
                aliases.append(leaves[0].member("fName"))
            leaf = leaves[0] if len(leaves) and not branch.branches else None
            yield Column(full_name, aliases, LeafSource(branch, leaf))


def iter_friend_columns(location: str, tree: Any, open_file: Callable[[str], Any]) -> Iterator[Column]:
    """Yield the columns of the stored friends of `tree`, and of their friends, breadth first.

    As in ROOT, the full name of `pt` in the friend `Kinematics` is `Kinematics.pt`. A friend that cannot be opened is
    skipped with a warning.

    Args:
        location: The path or URL of the file of `tree`.
        tree: uproot's TTree.
        open_file: Returns the top directory of the ROOT file at a path.
    """
    queue = [(location, tree)]
    visited = {(location, tree.object_path)}
    for parent_location, parent in queue:
        for alias, tree_name, file_name in TreeRecord(parent).friends:
            try:
                friend_location = _find_friend_file(parent_location, file_name) if file_name else parent_location
                is_same_file = friend_location == parent_location
                top_directory = parent.file.root_directory if is_same_file else open_file(friend_location)
                if tree_name not in top_directory:  # look in the parent's directory
                    tree_name = str(PurePosixPath(parent.object_path).with_name(tree_name))
                friend = top_directory[tree_name]
                record = TreeRecord(friend)
            except (FlowmorphError, KeyError, AttributeError):
                logger.warning(
                    "%s: the stored friend %r is left out, as it cannot be opened.", redact_url(parent_location), alias
                )
                continue
            if (friend_location, friend.object_path) in visited:
                continue
            visited.add((friend_location, friend.object_path))
            message = None
            if record.has_index:
                message = f"the friend {alias!r} is matched by an index, and only friends in entry order can be read."
            else:
                queue.append((friend_location, friend))
            for full_name, aliases, source in iter_local_columns(friend):
                yield Column(f"{alias}.{full_name}", (full_name, *aliases), source._replace(error_message=message))


def _find_friend_file(parent_location: str, file_name: str) -> str:
    # A name stored in a file must not cause a network request, and a remote file must not cause a local read.
    if not (is_url(parent_location) or is_url(file_name)):
        for path in (Path(parent_location).parent / file_name, Path(file_name)):
            if path.is_file():
                return str(path.absolute())
    raise InputFileError(f"there is no local file {file_name!r}.")
