"""The task of correcting one input file, and its outcome."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from flowmorph.correction.apply.summary import Counts
from flowmorph.io import locations


@dataclass(frozen=True)
class Task:
    """One input file, and the options for correcting it.

    Attributes:
        input: the input's absolute path or URL.
        output_directory: an absolute path or a URL.
        name: the output's path relative to `output_directory`, and its key in the manifest.
        trees: tree names or patterns. Empty selects the default tree.
        friend: whether to write a friend instead of a full copy.
        is_data: the sample type that the caller specified, or None to infer it.
        metadata: the metadata of the input's dataset. Empty for a file outside a fileset.
    """

    input: str
    output_directory: str
    name: str
    trees: tuple[str, ...]
    friend: bool
    is_data: bool | None
    metadata: Mapping[str, Any]

    @property
    def output(self) -> Path | str:
        """The output's location: a `Path` for a local file, and a string for a URL."""
        location = locations.join(self.output_directory, self.name)
        return location if locations.is_url(location) else Path(location)

    @property
    def tree(self) -> str | None:
        """The first requested tree, or None for the default tree."""
        return self.trees[0] if self.trees else None


@dataclass(frozen=True)
class Outcome:
    """The result of one `Task`. The field names are keys of `manifest.json`.

    Attributes:
        status: "skipped" if an up-to-date output already existed.
        entries: the total number of entries in the corrected trees.
        counts: the numbers of corrected and unchanged objects.
        uuid: the UUID of the output file.
        error: the error message, if the task failed.
    """

    status: Literal["written", "skipped", "failed"]
    entries: int | None = None
    counts: Counts = field(default_factory=Counts)
    uuid: str | None = None
    error: str | None = None
