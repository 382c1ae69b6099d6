"""Read an RNTuple, and add fields to a byte copy of its file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import awkward as ak
import xxhash

from flowmorph.errors import InputFileError
from flowmorph.io.ntuples.base import BranchAddition, Column, convert_read_errors
from flowmorph.io.ntuples.root_file import RootNtuple
from flowmorph.io.ntuples.root_writer.editor import Editor
from flowmorph.io.ntuples.root_writer.rntuple_records import SchemaExtension, check_feature_flags, check_footer


class RNTuple(RootNtuple):
    """An RNTuple. The arguments are those of `RootNtuple`."""

    def __init__(self, location: str, name: str, file: Any, open_friend_file: Callable[[str], Any] | None) -> None:
        check_feature_flags(file[name])
        check_footer(file[name])
        super().__init__(location, name, file, open_friend_file)

    def get_corrected_name(self, branch: str, suffix: str) -> str:
        """Return the name of the corrected field `branch`."""
        # ATLAS's static store, such as `JetsAux:`, is a fixed record, so the new field goes into the dynamic store.
        store, separator, member = self._get_full_name(branch).partition("Aux:.")
        if separator:
            return f"{store}AuxDyn:{member.replace('.', '_')}{suffix}"
        return super().get_corrected_name(branch, suffix)

    def _iter_columns(self, open_friend_file: Callable[[str], Any] | None) -> Iterator[Column]:
        return (Column(name, (), field) for name, field in self._tree.items())

    def _list_contents(self) -> list[Any]:
        return [(name, field.typename) for name, field in self._tree.items()]

    def _read_arrays(self, sources: Sequence[Any], start: int, stop: int) -> list[ak.Array]:
        return [field.array(entry_start=start, entry_stop=stop) for field in sources]

    def _get_chunk_edges(self, name: str) -> list[int]:
        with convert_read_errors():
            return [*(cluster.num_first_entry for cluster in self._tree.cluster_summaries), self.entries]

    def _append_branches(self, editor: Editor, addition: BranchAddition) -> None:
        extension = SchemaExtension(self._tree, editor)
        for branch in addition.new:
            extension.add_field(branch, self._get_source(branch.sibling).typename)
        for chunk in addition.chunks:
            extension.add_cluster(chunk)
        old_anchor, _ = self._file.key(self.name).get_uncompressed_chunk_cursor()
        anchor = extension.finish(bytes(old_anchor.raw_data))
        editor.replace_record(self.name, anchor, len(anchor))

    def _write_friend_tree(self, file: Any, addition: BranchAddition) -> None:
        empty = ak.Array({branch.name: branch.empty for branch in addition.new})
        ntuple = file.mkrntuple(self.friend_name, ak.forms.from_type(empty.type.content))
        for chunk in addition.chunks:
            ntuple.extend(ak.Array(chunk))

    def _check_storage(self, copy_path: Path) -> None:
        """Verify each page that has a checksum."""
        with convert_read_errors(), copy_path.open("rb") as stream:
            for locator in self._iter_checksummed_pages():
                stream.seek(locator.offset)
                checksum = xxhash.xxh3_64_intdigest(stream.read(locator.num_bytes))
                if checksum != int.from_bytes(stream.read(8), "little"):
                    raise InputFileError(f"is damaged: the page at byte {locator.offset:,} fails its checksum.")

    def _iter_checksummed_pages(self) -> Iterator[Any]:
        """Yield the locator of each page that is followed by a checksum."""
        for cluster in self._tree.page_link_list:
            for column in cluster:
                yield from (page.locator for page in column.pages if page.has_checksum)
