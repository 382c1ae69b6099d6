"""The base class of TTree and RNTuple, which copies and verifies their ROOT file."""

from __future__ import annotations

import json
import shutil
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import uproot

from flowmorph.errors import InputFileError
from flowmorph.io.locations import is_url, open_bytes
from flowmorph.io.ntuples.base import METADATA_KEY, BranchAddition, Column, Ntuple, OutputMetadata, convert_read_errors
from flowmorph.io.ntuples.root_writer.editor import COMPRESSION, Editor


class RootNtuple(Ntuple):
    """An ntuple in a ROOT file.

    Args:
        location: The path or URL of the file.
        name: The ntuple's path in the file.
        file: uproot's top directory.
        open_friend_file: Returns the top directory of a friend's file. If it is None, stored friends are ignored.
    """

    def __init__(self, location: str, name: str, file: Any, open_friend_file: Callable[[str], Any] | None) -> None:
        self.location = location
        self._file = file
        self._tree = file[name]
        super().__init__(location, name, int(self._tree.num_entries), self._iter_columns(open_friend_file))

    def write_copy(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Copy the file byte for byte, and append the new branches and `metadata`."""
        if is_url(self.location):
            with open_bytes(self.location) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, 16 << 20)
        else:
            shutil.copyfile(self.location, target)
        with target.open("r+b") as stream:
            editor = Editor(stream)
            for addition in additions:
                addition.ntuple._check_storage(target)
                if addition.new:
                    addition.ntuple._append_branches(editor, addition)
            editor.add_string(METADATA_KEY, json.dumps(metadata))
            editor.finish(UUID(metadata["uuid"]))

    def write_friend(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Write a new ROOT file with only the new branches and `metadata`."""
        options = {"compression": COMPRESSION, "uuid_function": lambda: UUID(metadata["uuid"])}
        with target.open("w+b") as stream, uproot.recreate(stream, **options) as file:
            for addition in additions:
                if addition.new:
                    addition.ntuple._write_friend_tree(file, addition)
            file[METADATA_KEY] = json.dumps(metadata)

    def check_copy(self, copies: Sequence[Self], originals: Sequence[Self]) -> None:
        """Verify the structure of the copy, and that it has the streamers, objects and branches of this file."""
        with convert_read_errors(), open_bytes(copies[0].location) as stream:
            Editor(stream).check_structure(copy.name.rpartition("/")[0] for copy in copies)
            copied_file = copies[0]._file
            # uproot reads most trees with cached classes, so reading the copy does not test its streamers.
            if not _describe_streamers(self._file) <= _describe_streamers(copied_file):
                raise InputFileError("streamers are missing.")
            if not self._file.classnames().items() <= copied_file.classnames().items():
                raise InputFileError("objects are missing.")
            for original, copy in zip(originals, copies, strict=True):
                if not set(original._list_contents()) <= set(copy._list_contents()):
                    raise InputFileError(f"{copy.name!r} has lost some of its contents.")

    @abstractmethod
    def _iter_columns(self, open_friend_file: Callable[[str], Any] | None) -> Iterable[Column]:
        """Yield the readable columns."""

    @abstractmethod
    def _list_contents(self) -> list[Any]:
        """Return hashable descriptions of the contents, all of which a copy must have."""

    @abstractmethod
    def _check_storage(self, copy_path: Path) -> None:
        """Raise `InputFileError` for damage in the byte copy that is detectable without decompression."""

    @abstractmethod
    def _append_branches(self, editor: Editor, addition: BranchAddition) -> None:
        """Add the new branches to this ntuple in the copy that `editor` modifies."""

    @abstractmethod
    def _write_friend_tree(self, file: Any, addition: BranchAddition) -> None:
        """Write the new branches as a new ntuple in uproot's writable `file`."""


def _describe_streamers(top_directory: Any) -> set[tuple[Any, ...]]:
    return {
        (name, version, *(element.name for element in streamer.elements))
        for name, versions in top_directory.file.streamers.items()
        for version, streamer in versions.items()
    }
