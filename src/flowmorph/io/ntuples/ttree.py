"""Read a TTree, and add branches to a byte copy of its file."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from flowmorph.errors import InputFileError
from flowmorph.io.flat import get_list_sizes
from flowmorph.io.ntuples.base import BranchAddition, Chunk, Column, NewBranch, convert_read_errors, merge_basket_edges
from flowmorph.io.ntuples.root_file import RootNtuple
from flowmorph.io.ntuples.root_writer.editor import Editor, compress
from flowmorph.io.ntuples.root_writer.leaf_streamers import add_leaf_streamers
from flowmorph.io.ntuples.root_writer.ttree_pointers import TreeRecord
from flowmorph.io.ntuples.root_writer.ttree_records import BranchWriter, extend_tree_record
from flowmorph.io.ntuples.ttree_leaves import EntryBytes, read_leaf
from flowmorph.io.ntuples.ttree_names import LeafSource, iter_friend_columns, iter_local_columns, strip_dimensions
from flowmorph.io.ntuples.ttree_schemas import get_branch_name

_KEY_PREFIX = struct.Struct(">ih")  # the size of a record, and the version of its key


class TTree(RootNtuple):
    """A TTree, TNtuple or TNtupleD."""

    def get_corrected_name(self, branch: str, suffix: str) -> str:
        """Return the name of the corrected `branch`. A stored name keeps its dots, by which coffea's schemas group."""
        stored_name = self._get_source(branch).branch.name
        stem = strip_dimensions(stored_name)
        if branch in (stored_name, stem):
            return stem + suffix
        return super().get_corrected_name(branch, suffix)

    def _iter_columns(self, open_friend_file: Callable[[str], Any] | None) -> Iterator[Column]:
        yield from iter_local_columns(self._tree)
        if open_friend_file:
            yield from iter_friend_columns(self.location, self._tree, open_friend_file)

    def _read_arrays(self, sources: Sequence[LeafSource], start: int, stop: int) -> list[ak.Array]:
        for source in sources:
            if source.error_message:
                raise InputFileError(source.error_message)
        cache: dict[int, EntryBytes] = {}
        return [read_leaf(source.branch, source.leaf, start, stop, cache) for source in sources]

    def _get_chunk_edges(self, name: str) -> list[int]:
        with convert_read_errors():
            basket_edges = self._get_source(name).branch.entry_offsets
        return merge_basket_edges([*(edge for edge in basket_edges if edge < self.entries), self.entries])

    def _append_branches(self, editor: Editor, addition: BranchAddition) -> None:
        value_writers = [self._make_writer(branch) for branch in addition.new]
        counter_writers = [writer.counter for writer in value_writers if isinstance(writer.counter, BranchWriter)]
        writers = counter_writers + value_writers
        existing_names = {branch.name for branch in self._tree.branches}
        for writer in writers:
            if writer.branch_name in existing_names:
                raise InputFileError(f"cannot add {writer.leaf_name!r}: a branch named {writer.branch_name!r} exists.")

        common_edges = self._get_common_edges()
        start = 0
        for chunk in addition.chunks:
            stop = start + len(chunk[value_writers[0].leaf_name])
            inner_edges = common_edges[bisect_right(common_edges, start) : bisect_left(common_edges, stop)]
            edges = [edge - start for edge in (start, *inner_edges, stop)]
            for writer in value_writers:  # each also writes the baskets of its new counter
                writer.add_baskets(editor, chunk[writer.leaf_name], edges)
            start = stop

        key_growth = editor.get_key_growth(editor.get_key(self.name))
        record = extend_tree_record(TreeRecord(self._tree), writers, key_growth)
        editor.replace_record(self.name, compress(record), len(record))
        add_leaf_streamers(editor, {writer.leaf_class for writer in writers})

    def _get_common_edges(self) -> list[int]:
        """Return the sorted entry indices at which every branch with written baskets begins one, as at a cluster."""
        common_edges: set[int] | None = None
        for branch in self._tree.itervalues():
            basket_count = branch.member("fWriteBasket")
            if basket_count:
                edges = branch.member("fBasketEntry")[: basket_count + 1].tolist()
                common_edges = set(edges) if common_edges is None else common_edges.intersection(edges)
        return sorted(common_edges or ())

    def _make_writer(self, branch: NewBranch) -> BranchWriter:
        """Return a writer that stores `branch` like its sibling, as far as a top-level branch allows."""
        sibling = self._get_source(branch.sibling).branch
        is_local = sibling.tree is self._tree  # and not in a friend
        template = sibling if is_local else self._tree.branches[0]
        branch_name = get_branch_name(self._tree, branch.name, sibling)
        list_sizes = get_list_sizes(branch.empty)
        has_jagged_inner_lists = None in list_sizes[1:]
        if is_local and sibling.classname == "TBranchElement" and (len(list_sizes) == 1 or has_jagged_inner_lists):
            return BranchWriter(branch.name, branch_name, branch.title, branch.empty, template, is_vector=True)
        if has_jagged_inner_lists:
            raise InputFileError(f"{branch.sibling!r} has lists of lists. Correct the tree that holds it.")
        counter = None
        if None in list_sizes:
            # Use the sibling's counter. One guessed from the name can differ, and ROOT then misreads the array.
            if is_local:
                counter = self._find_counter_leaf(branch.sibling)
            if counter is None:
                counter_name = _make_counter_name(branch.name)
                empty_counts = ak.Array(np.zeros(0, np.int32))
                counter_branch_name = get_branch_name(self._tree, counter_name)
                counter = BranchWriter(counter_name, counter_branch_name, "", empty_counts, template)
        return BranchWriter(branch.name, branch_name, branch.title, branch.empty, template, counter=counter)

    def _find_counter_leaf(self, name: str) -> Any:
        """Return the counter of the array `name` if it is the only leaf of a top-level TBranch, and otherwise None."""
        branch, leaf, _ = self._get_source(name)
        if branch.classname != "TBranch":
            return None
        counter = leaf.member("fLeafCount")
        leaf_lists = (other.member("fLeaves") for other in branch.tree.branches if other.classname == "TBranch")
        return counter if any(len(leaves) == 1 and leaves[0] is counter for leaves in leaf_lists) else None

    def _write_friend_tree(self, file: Any, addition: BranchAddition) -> None:
        names_by_counter: dict[str, list[str]] = {}
        for branch in addition.new:
            list_sizes = get_list_sizes(branch.empty)
            if None not in list_sizes:
                continue
            if len(list_sizes) > 1:
                raise InputFileError(
                    f"{branch.sibling!r} has lists of lists, which a friend cannot hold. Write a copy."
                )
            counter = self._find_counter_leaf(branch.sibling)
            counter_name = _make_counter_name(branch.name) if counter is None else str(counter.member("fName"))
            names_by_counter.setdefault(counter_name, []).append(branch.name)

        def zip_by_counter(chunk: Chunk) -> Chunk:
            # In every uproot release, arrays share a counter if they are the fields of one list of records.
            groups = {}
            for counter_name, names in names_by_counter.items():
                groups[f"#{counter_name}"] = ak.zip({name: chunk[name] for name in names})
            return groups | {name: values for name, values in chunk.items() if None not in get_list_sizes(values)}

        empty_chunk = zip_by_counter({branch.name: branch.empty for branch in addition.new})
        tree = file.mktree(
            self.friend_name,
            {name: values.type.content for name, values in empty_chunk.items()},
            title=self._tree.title,
            counter_name=lambda group_name: group_name.removeprefix("#"),
            field_name=lambda _, name: name,
        )
        for chunk in addition.chunks:
            tree.extend(zip_by_counter(chunk))

    def _check_storage(self, copy_path: Path) -> None:
        """Verify that each basket's key has a plausible version, and the size that its branch declares."""
        with copy_path.open("rb", buffering=0) as stream:
            for branch in self._tree.itervalues():
                offsets = branch.member("fBasketSeek").tolist()[: branch.member("fWriteBasket")]
                for offset, expected_size in zip(offsets, branch.member("fBasketBytes").tolist(), strict=False):
                    stream.seek(offset)
                    size, version = _KEY_PREFIX.unpack(stream.read(_KEY_PREFIX.size).ljust(_KEY_PREFIX.size))
                    if offset and (size != expected_size or version % 1000 > 10):
                        raise InputFileError(f"is damaged: a basket of {branch.name!r} is not at byte {offset:,}.")

    def _list_contents(self) -> list[Any]:
        trailing_classes = tuple(TreeRecord(self._tree).list_trailing_classes())
        return [*((branch.name, branch.num_entries) for branch in self._tree.itervalues()), trailing_classes]


def _make_counter_name(array_name: str) -> str:
    return f"n{array_name}"
