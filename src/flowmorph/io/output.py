"""Atomic writes of local files, and the location of the cache."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4


def get_cache_directory() -> Path:
    """Return `$XDG_CACHE_HOME/flowmorph`, by default `~/.cache/flowmorph`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flowmorph"


def make_hidden_name(name: str, suffix: str) -> str:
    """Return a unique name `.<name>.<8 hex digits>.<suffix>`, which no glob of finished files matches."""
    return f".{name}.{uuid4().hex[:8]}.{suffix}"


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace a file only if the block succeeds. A failure leaves no temporary file or new directory.

    Args:
        path: the final path.

    Yields:
        A hidden temporary path beside `path`, for the block to write to.
    """
    with write_group_atomically([path]) as (temporary_path,):
        yield temporary_path


@contextmanager
def write_group_atomically(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Replace several files, but only after all of them are on disk.

    If the block or a flush fails, the existing files stay, and the temporary files and new directories are removed.

    Args:
        paths: the final paths, in the order in which they are replaced.

    Yields:
        A hidden temporary path beside each of `paths`, for the block to write to.
    """
    new_directories = {directory for path in paths for directory in path.parents if not directory.exists()}
    temporary_paths = [path.with_name(make_hidden_name(path.name, "partial")) for path in paths]
    try:
        for temporary_path in temporary_paths:
            temporary_path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.touch()  # otherwise a concurrent writer that fails could remove the empty directory
        yield temporary_paths
        for temporary_path in temporary_paths:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())  # network file systems report a full disk only here
        for temporary_path, path in zip(temporary_paths, paths, strict=True):
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths:
            with suppress(OSError):  # renamed, or never created
                temporary_path.unlink()
        for directory in sorted(new_directories, reverse=True):
            with suppress(OSError):  # a directory that is not empty stays
                directory.rmdir()
