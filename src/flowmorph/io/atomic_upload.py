"""Atomic outputs in a directory that several jobs may share, on a disk or at any fsspec URL."""

from __future__ import annotations

import logging
import os
import random
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from flowmorph.errors import StorageError
from flowmorph.io import locations
from flowmorph.io.output import make_hidden_name, write_atomically

LOCK_TIMEOUT_SECONDS = 60.0  # an older lock is stale: a running job needs it only to write one small file
_BLOCK_BYTES = 16 << 20

logger = logging.getLogger("flowmorph")


class PartialFileDeletedError(StorageError):
    """Another job's `remove_partial_files` deleted the file that was being written. The write can be repeated."""


@contextmanager
def stage_output(location: str, *, may_overwrite_in_place: Callable[[], bool]) -> Iterator[Path]:
    """Yield a local path to write. If the block succeeds, that file becomes `location`.

    Args:
        location: the final path or URL.
        may_overwrite_in_place: called if `location` exists on storage that cannot rename. It returns whether the
            existing file may be lost to a failed upload.

    Raises:
        PartialFileDeletedError: if another job deleted the partial file.
        StorageError: if the upload or the rename fails. An existing file is then unchanged, unless
            `may_overwrite_in_place` returned True.
    """
    if not locations.is_url(location):
        # The deletion can also come between the end of the block and the rename.
        try:
            with write_atomically(Path(location)) as partial, _detect_deletion(str(partial), location):
                yield partial
        except FileNotFoundError as error:
            raise PartialFileDeletedError(f"cannot write {location}: {error}.") from None
        return
    with TemporaryDirectory(prefix="flowmorph-") as scratch_directory:
        local_file = Path(scratch_directory, "output")
        yield local_file
        with locations.convert_storage_errors("write", location):
            # A rename stays within one data server, so the upload must go to the server that has the old file.
            # Readers take the first replica, so that one is replaced last.
            replicas = list(locations.find_replicas(location)) or [location]
            for replica in reversed(replicas):
                if len(replicas) > 1 and _has_same_content(local_file, replica):
                    continue  # the servers share one file system
                _publish_file(local_file, replica, may_overwrite_in_place)


def remove_partial_files(outputs: Iterable[str]) -> None:
    """Delete the partial files of `outputs`, and each output that is an interrupted upload of one.

    A killed writer cannot be distinguished from a running one, which gets a `PartialFileDeletedError`. A storage error
    is logged and not raised, since a remaining partial file is harmless.

    Args:
        outputs: the final paths or URLs.
    """
    names_by_directory = defaultdict(set)
    for directory, name in map(locations.split, outputs):
        names_by_directory[directory].add(name)
    for directory, names in names_by_directory.items():
        try:
            for partial, name in _list_hidden_files(directory, "partial").items():
                if name not in names:
                    continue
                output = locations.join(directory, name)
                if _is_truncated_copy(output, partial):
                    _delete_file(output)
                _delete_file(partial)
        except StorageError as error:
            logger.warning("partial files may remain in %s: %s", locations.redact_url(directory), error)


def list_partial_files(location: str) -> list[str]:
    """Return the partial files of all writers of `location`, running or killed."""
    directory, name = locations.split(location)
    return [partial for partial, target in _list_hidden_files(directory, "partial").items() if target == name]


def is_interrupted_upload(location: str) -> bool:
    """Return whether `location` is the truncated result of an upload to storage that cannot rename."""
    return any(_is_truncated_copy(location, partial) for partial in list_partial_files(location))


@contextmanager
def lock_location(location: str) -> Iterator[None]:
    """Run the block under a lock on `location` that excludes other jobs, also on other machines.

    Remote storage has no file locks, and those of a batch system's shared disks often do not work across machines.
    So each job creates a lock file beside `location`, and proceeds only if the directory then has no other.
    Otherwise it deletes its lock file, and retries with randomised exponential back-off.

    Args:
        location: the path or URL to lock. It need not exist.

    Raises:
        StorageError: if a lock file cannot be created or listed, or a stale one cannot be deleted.
    """
    directory, name = locations.split(location)
    first_listed_times: dict[str, float] = {}
    max_delay = 0.02
    while True:
        lock_file = locations.join(directory, make_hidden_name(name, "lock"))
        start_time = time.monotonic()
        try:
            with locations.convert_storage_errors("write", location), _create_file(lock_file):
                pass
            lock_files = {file for file, target in _list_hidden_files(directory, "lock").items() if target == name}
            if lock_file not in lock_files:
                raise StorageError(
                    f"cannot lock {locations.redact_url(location)}: the listing of its directory lacks a file that was "
                    "just created there."
                )
            if len(lock_files) == 1:
                yield
                return
        finally:
            with suppress(StorageError):  # the next job deletes it after LOCK_TIMEOUT_SECONDS
                _delete_file(lock_file)
        for other_lock in lock_files - {lock_file}:
            first_listed_time = first_listed_times.setdefault(other_lock, time.monotonic())
            if time.monotonic() - first_listed_time > LOCK_TIMEOUT_SECONDS:
                _delete_file(other_lock)  # its job was killed
        # The back-off must exceed the duration of an attempt, which is seconds behind a redirector.
        max_delay = min(2 * max(max_delay, time.monotonic() - start_time), LOCK_TIMEOUT_SECONDS / 4)
        time.sleep(random.SystemRandom().uniform(0, max_delay))


def _publish_file(local_file: Path, location: str, may_overwrite_in_place: Callable[[], bool]) -> None:
    """Upload `local_file` under a hidden name and rename it to `location`, or else upload it there directly."""
    directory, name = locations.split(location)
    partial = locations.join(directory, make_hidden_name(name, "partial"))
    files_to_delete = [partial]
    try:
        stream = _create_file(partial)
        with _detect_deletion(partial, location):
            _upload_file(local_file, stream, partial)
            try:
                locations.rename_file(partial, location)
                files_to_delete = []
                return
            except (NotImplementedError, FileExistsError):
                pass
        # The storage cannot rename. Until the second upload is complete, `partial` marks `location` as unfinished.
        exists = locations.get_file_type(location) is not None
        if exists and not may_overwrite_in_place():
            raise StorageError(
                f"cannot replace {locations.redact_url(location)}: its storage cannot rename, so a failed upload would "
                "destroy it. Delete that file, or choose another output directory."
            )
        files_to_delete = []
        stream = _create_file(location)
        if not exists:
            files_to_delete = [location, partial]
        with _detect_deletion(partial, location):
            _upload_file(local_file, stream, location)
        files_to_delete = [partial]
    finally:
        with suppress(StorageError):  # it must not replace the error that is being raised
            for file in files_to_delete:
                _delete_file(file)


@contextmanager
def _detect_deletion(partial: str, location: str) -> Iterator[None]:
    """Raise `PartialFileDeletedError` if the block fails and the file `partial` no longer exists."""
    try:
        yield
    except Exception as error:
        if locations.get_file_type(partial) is not None:
            raise
        reason = locations.redact_secrets(str(error), location)
        raise PartialFileDeletedError(
            f"cannot write {locations.redact_url(location)}: its partial file was deleted ({reason})."
        ) from None


def _create_file(location: str) -> IO[bytes]:
    file_system, directory = locations.get_filesystem(locations.split(location)[0])
    file_system.makedirs(directory, exist_ok=True)
    stream: IO[bytes] = file_system.open(locations.get_filesystem(location)[1], "wb")
    return stream


def _upload_file(local_file: Path, stream: IO[bytes], location: str) -> None:
    """Copy `local_file` to `stream`, which is open on `location`, close it, and verify the result."""
    with stream as target, local_file.open("rb") as source:
        shutil.copyfileobj(source, target, _BLOCK_BYTES)
    if not _has_same_content(local_file, location):
        raise OSError("the uploaded file differs from the local file in its size or content")


def _has_same_content(local_file: Path, location: str) -> bool:
    return locations.compute_fingerprint(location) == locations.compute_fingerprint(str(local_file))


def _delete_file(location: str) -> None:
    """Delete every replica of `location`. An absent file is not an error."""
    with locations.convert_storage_errors("delete", location):
        for replica in locations.find_replicas(location):
            file_system, path = locations.get_filesystem(replica)
            try:
                file_system.rm_file(path)
            except OSError:
                if locations.get_file_type(replica) is not None:
                    raise


def _list_hidden_files(directory: str, suffix: str) -> dict[str, str]:
    """Return {location: name} for each file in `directory` whose name is from `make_hidden_name(name, suffix)`."""
    files = {}
    for entry in locations.list_directory(directory):
        match = re.fullmatch(rf"(?s)\.(.+)\.[0-9a-f]{{8}}\.{suffix}", entry)
        if match:
            files[locations.join(directory, entry)] = match[1]
    return files


def _is_truncated_copy(output: str, partial: str) -> bool:
    """Return whether the remote file `output` is a proper prefix of `partial`, comparing only its last block."""
    if not locations.is_url(output) or locations.get_file_type(output) != "file":
        return False
    with (
        locations.convert_storage_errors("read", output),
        locations.open_bytes(output) as output_stream,
        locations.open_bytes(partial) as partial_stream,
    ):
        size = output_stream.seek(0, os.SEEK_END)
        if size >= partial_stream.seek(0, os.SEEK_END):
            return False
        offset = max(size - _BLOCK_BYTES, 0)
        output_stream.seek(offset)
        partial_stream.seek(offset)
        return output_stream.read(size - offset) == partial_stream.read(size - offset)
