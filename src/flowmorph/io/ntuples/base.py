"""The interface that all ntuple formats implement."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import awkward as ak

from flowmorph.errors import FlowmorphError, InputFileError
from flowmorph.io.columns import make_ambiguity_error

CHUNK_ENTRIES = 25_000  # the minimum for a chunk of a TTree, other than the last
METADATA_KEY = "flowmorph"  # the name under which an output stores its `OutputMetadata`

Chunk: TypeAlias = dict[str, ak.Array]  # a range of entries, by branch name
OutputMetadata: TypeAlias = Mapping[str, Any]  # the provenance of an output as JSON, with a key "uuid"


@dataclass(frozen=True)
class NewBranch:
    """The description of a branch to add."""

    name: str
    sibling: str  # the existing branch with the same shape
    title: str
    empty: ak.Array  # an array without entries, of the branch's type


@dataclass(frozen=True)
class BranchAddition:
    """The `new` branches of `ntuple`, and their values as `chunks` with the entry ranges of `ntuple.chunks`."""

    ntuple: Any
    new: Sequence[NewBranch]
    chunks: Iterable[Chunk]


class Column(NamedTuple):
    """A readable branch, leaf or field."""

    name: str  # the full name
    aliases: Iterable[str]  # the full name of any column takes precedence over these
    source: Any  # the format's handle for reading it


@contextmanager
def convert_read_errors(
    message: str = "cannot be read", propagated_type: type[Exception] = FlowmorphError
) -> Iterator[None]:
    """Convert exceptions to `InputFileError`, since libraries raise almost any type for a damaged file.

    Args:
        message: The start of the error message, to which the original exception is appended.
        propagated_type: An exception class to leave unchanged, besides `FlowmorphError`.
    """
    try:
        yield
    except (FlowmorphError, propagated_type):
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0][:200]
        raise InputFileError(f"{message} ({type(error).__name__}: {detail}).") from error


class Ntuple(ABC):
    """A table of events in an open file.

    Attributes:
        location: The path or URL of the file.
        name: The tree's path in the file, with a cycle number unless it is the latest cycle.
        entries: The number of entries.
        branches: The full names and aliases of all columns. An ambiguous name raises an error only when it is read.
    """

    def __init__(self, location: str, name: str, entries: int, columns: Iterable[Column]) -> None:
        self.location = location
        self.name = name
        self.entries = entries
        self._sources_by_name: dict[str, list[Any]] = {}
        self._names_by_alias: dict[str, dict[str, None]] = {}  # the inner dict is an ordered set
        for column in columns:
            self._sources_by_name.setdefault(column.name, []).append(column.source)
            for alias in column.aliases:
                self._names_by_alias.setdefault(alias, {})[column.name] = None
        # Columns with the same full name are also available as `name#1`, `name#2` and so on.
        for full_name, sources in list(self._sources_by_name.items()):
            if len(sources) > 1:
                for number, source in enumerate(sources, 1):
                    self._sources_by_name[f"{full_name}#{number}"] = [source]
        self.branches = list(self._sources_by_name | self._names_by_alias)

    @property
    def friend_name(self) -> str:
        """The tree's path in a friend file, which has no cycle number."""
        return re.sub(r";\d+$", "", self.name)

    def read(self, names: Iterable[str], start: int, stop: int) -> Chunk:
        """Read a range of entries.

        Args:
            names: Items of `branches`.
            start: The index of the first entry.
            stop: The index after the last entry. Both indices are clipped to `entries`.

        Returns:
            The array of each name.

        Raises:
            ConfigError: If a name is an alias of several columns, or the full name of columns with different values.
            InputFileError: If a column cannot be read, or has too few entries.
        """
        full_names = {name: self._get_full_name(name) for name in names}
        sources = [source for full_name in full_names.values() for source in self._sources_by_name[full_name]]
        start = min(start, self.entries)
        stop = min(stop, self.entries)
        with convert_read_errors():
            arrays = iter(self._read_arrays(sources, start, stop))
        chunk = {}
        for name, full_name in full_names.items():
            source_count = len(self._sources_by_name[full_name])
            array, *duplicates = islice(arrays, source_count)
            if not all(ak.array_equal(array, duplicate, equal_nan=True) for duplicate in duplicates):
                raise make_ambiguity_error(name, [f"{full_name}#{index + 1}" for index in range(source_count)])
            if len(array) != max(stop - start, 0):
                raise InputFileError(f"{name!r} does not have the tree's {self.entries:,} entries.")
            chunk[name] = array
        return chunk

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        """Yield all entries of `names`, in chunks aligned with the baskets, clusters or row groups of `names[0]`."""
        if not names:
            return
        for start, stop in pairwise(self._get_chunk_edges(names[0])):
            yield self.read(names, start, stop)

    def get_corrected_name(self, branch: str, suffix: str) -> str:
        """Return the name of the corrected `branch`. It has no dots, which denote nesting in most formats."""
        return re.sub(r"[.#]", "_", self._get_full_name(branch)) + suffix

    @abstractmethod
    def write_copy(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Write a copy of this ntuple's file with new branches.

        Args:
            target: The output path.
            additions: The new branches of each ntuple in the file.
            metadata: The provenance. It is serialized after the last chunk, so the chunk iterators may update it.
        """

    @abstractmethod
    def write_friend(self, target: Path, additions: Sequence[BranchAddition], metadata: OutputMetadata) -> None:
        """Write a file of the same format with only the new branches. The arguments are those of `write_copy`."""

    @abstractmethod
    def check_copy(self, copies: Sequence[Self], originals: Sequence[Self]) -> None:
        """Verify that a copy has preserved the contents of this ntuple's file.

        Args:
            copies: The ntuples of the reopened copy.
            originals: The corresponding ntuples of this file.

        Raises:
            FlowmorphError: If the copy is inconsistent or incomplete.
        """

    def _get_full_name(self, name: str) -> str:
        if name in self._sources_by_name:
            return name
        full_names = list(self._names_by_alias[name])
        if len(full_names) > 1:
            raise make_ambiguity_error(name, full_names)
        return full_names[0]

    def _get_source(self, name: str) -> Any:
        return self._sources_by_name[self._get_full_name(name)][0]

    @abstractmethod
    def _read_arrays(self, sources: Sequence[Any], start: int, stop: int) -> list[ak.Array]:
        """Read the entries [start, stop) of each source."""

    @abstractmethod
    def _get_chunk_edges(self, name: str) -> list[int]:
        """Return increasing entry indices from 0 to `entries`, aligned with the storage of the column `name`."""


def merge_basket_edges(edges: Sequence[int]) -> list[int]:
    """Select from the sorted `edges` those that give chunks of at least `CHUNK_ENTRIES` entries, and the last."""
    chunk_edges = [0]
    for edge in edges:
        chunk_size = edge - chunk_edges[-1]
        if chunk_size >= CHUNK_ENTRIES or (chunk_size > 0 and edge == edges[-1]):
            chunk_edges.append(int(edge))
    return chunk_edges
