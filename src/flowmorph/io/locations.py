"""Files and directories, named by path, glob or URL.

A file is absent only if its storage reports that, and any other failure raises. `exists`, `isdir` and `glob` of fsspec
and of the standard library suppress errors, so this module does not rely on them.
"""

from __future__ import annotations

import glob
import hashlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote, urlsplit

import fsspec

from flowmorph.aliases import StrPath
from flowmorph.errors import FlowmorphError, InputFileError, StorageError, require_file
from flowmorph.io import xrootd

_FINGERPRINT_BYTES = 1 << 16  # hashed at each end of a file
_SECRET_PATTERN = r"(?<=://)[^/@]*@|\?.*"  # "user:password@", or the query
# Query parameters that authorise a request and never select a file: xrootd, OAuth, and signed S3 and Google URLs.
_CREDENTIAL_PARAMETER = re.compile(
    r"(authz|token|access_token|xrd\.[\w.]+|x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|signature|expires)=",
    re.IGNORECASE,
)
_opened_files: ContextVar[list[str] | None] = ContextVar("opened_files", default=None)


def is_url(location: str) -> bool:
    """Return whether `location` has a protocol prefix, such as `root://`."""
    return "://" in location


def normalise_location(location: StrPath) -> str:
    """Return a URL unchanged, and a local file, also one given as a file:// URL, as an absolute path."""
    location = os.fspath(location)
    if location.startswith("file://"):
        location = unquote(urlsplit(location).path)
    return location if is_url(location) else str(Path(location).expanduser().absolute())


def expand_patterns(patterns: Iterable[StrPath]) -> list[str]:
    """Expand paths, globs and URLs to a list of distinct files.

    Args:
        patterns: paths or URLs with optional wildcards. `**` matches any number of directories.

    Returns:
        Absolute paths and URLs, in the order of `patterns`. The matches of one pattern are sorted.

    Raises:
        InputFileError: if a local path does not exist, or a glob matches no file.
        StorageError: if a directory cannot be listed.
    """
    files: dict[str, str] = {}
    for pattern in map(normalise_location, patterns):
        matches = _expand_url(pattern) if is_url(pattern) else _expand_path(pattern)
        for location in matches:
            files.setdefault(get_file_key(location), location)
    return list(files.values())


def canonicalise_location(location: str) -> str:
    """Return the resolved path, or the URL without credentials and query. The result is safe to store."""
    return redact_url(location) if is_url(location) else str(Path(location).resolve())


def get_file_key(location: str) -> str:
    """Return a key that is equal for two locations only if they name the same file.

    Args:
        location: a path or URL.

    Returns:
        The canonical location followed by `get_selecting_query(location)`. That query may contain a secret, so the
        key must not be stored or printed.
    """
    return canonicalise_location(location) + get_selecting_query(location)


def get_selecting_query(location: str) -> str:
    """Return the part of a URL's query that may select the file, as in `download?file=a.root`, or ""."""
    if not is_url(location):
        return ""
    parameters = location.partition("?")[2].split("&")
    query = "&".join(text for text in parameters if text and not _CREDENTIAL_PARAMETER.match(text))
    return f"?{query}" if query else ""


def redact_url(location: str) -> str:
    """Return `location` without the password or query that a URL may carry."""
    return re.sub(_SECRET_PATTERN, "", location) if is_url(location) else location


def redact_secrets(text: str, *locations: str) -> str:
    """Return `text`, such as a library's error message, without the passwords and queries of these URLs."""
    for location in filter(is_url, locations):
        for secret in re.findall(_SECRET_PATTERN, location):
            text = text.replace(secret, "")
            if secret.startswith("?"):  # the message may have the query truncated, or with other percent-encoding
                text = re.sub(re.escape(secret.partition("=")[0]) + r"=[^\s'\")]*", "", text)
    return text


def split(location: str) -> tuple[str, str]:
    """Return the directory and the name. The directory keeps a URL's query."""
    if not is_url(location):
        return os.path.split(location)
    address, separator, query = location.partition("?")
    directory, _, name = address.rpartition("/")
    if directory.endswith("/"):  # the root directory
        directory += "/"
    return directory + separator + query, name


def join(directory: str, name: str) -> str:
    """Return the location of `name` in `directory`, with the query of `directory` if it is a URL."""
    if not is_url(directory):
        return str(Path(directory, name))
    address, separator, query = directory.partition("?")
    if not address.endswith("/"):
        address += "/"
    return address + name + separator + query


def get_filesystem(location: str) -> tuple[Any, str]:
    """Return fsspec's file system for `location`, and the path in it."""
    if not is_url(location):
        return fsspec.filesystem("file"), location
    try:
        file_system, path = fsspec.url_to_fs(location)
    except ImportError as error:
        remedy = "Install flowmorph with its extra `xrootd`." if location.startswith("root") else error
        raise StorageError(f"{location.partition('://')[0]}:// needs another package. {remedy}") from None
    # An earlier listing misses what other jobs wrote since, and makes fsspec-xrootd fail on a path with a token.
    file_system.dircache.clear()
    return file_system, path


@contextmanager
def convert_storage_errors(verb: str, location: str) -> Iterator[None]:
    """Convert the errors of any storage library to a `StorageError` without the URL's secrets.

    Args:
        verb: the operation of the block, for the message "cannot <verb> <location>".
        location: the path or URL that the block accesses.
    """
    try:
        yield
    except FlowmorphError:
        raise
    except Exception as error:  # noqa: BLE001
        reason = redact_secrets(str(getattr(error, "strerror", None) or error).strip(), location)
        raise StorageError(f"cannot {verb} {redact_url(location)}: {reason or type(error).__name__}") from None


def get_file_type(location: str) -> str | None:
    """Return "file", "directory", or None if the storage reports that `location` does not exist."""
    return next(iter(find_replicas(location).values()), None)


def find_replicas(location: str) -> dict[str, str]:
    """Return {location: "file" or "directory"} for each copy of `location`, in a fixed order.

    Behind an xrootd redirector, there is one URL for each data server that has the path. Other storage has at most
    one copy, `location` itself.

    Raises:
        StorageError: if the storage fails to report whether `location` exists.
    """
    replicas = {}
    with convert_storage_errors("reach", location):
        get_filesystem(location)  # raises if the protocol's package is missing
        candidates = xrootd.resolve_servers(location) if _is_xrootd(location) else [location]
        for candidate in candidates:
            try:
                replicas[candidate] = _stat_file_type(candidate)
            except (FileNotFoundError, NotADirectoryError):
                continue
    return replicas


def list_directory(directory: str) -> dict[str, str | None]:
    """Return {name: type} for the entries of `directory` on all of its servers; empty if it is not a directory.

    The type is "file", "directory", or None if it takes a call of `get_file_type`.
    """
    entries: dict[str, str | None] = {}
    with convert_storage_errors("list", directory):
        for replica, file_type in find_replicas(directory).items():
            if file_type != "directory":
                continue
            if _is_xrootd(replica):
                entries |= xrootd.list_directory(replica)
            elif is_url(replica):
                file_system, path = get_filesystem(replica)
                for entry in file_system.ls(path, detail=True):
                    name = entry["name"].rstrip("/").rpartition("/")[2]
                    entries[name] = entry["type"] if entry["type"] in ("file", "directory") else None
            else:
                entries |= dict.fromkeys(path.name for path in Path(replica).iterdir())
    return entries


def rename_file(source: str, target: str) -> None:
    """Rename `source` to `target` on the same storage.

    Raises:
        NotImplementedError: if the storage reports that it cannot rename.
        FileExistsError: if the storage reports that it cannot rename onto an existing file.
    """
    file_system, source_path = get_filesystem(source)
    if _is_xrootd(source):
        xrootd.rename_file(source, target)
    else:
        file_system.mv(source_path, get_filesystem(target)[1])


def open_bytes(location: str) -> IO[bytes]:
    """Open a file for binary reading.

    Args:
        location: a path or URL.

    Returns:
        A seekable stream, which the caller closes.
    """
    opened_files = _opened_files.get()
    if opened_files is not None:
        opened_files.append(location)
    if not is_url(location):
        return Path(location).open("rb")
    file_system, path = get_filesystem(location)
    stream: IO[bytes] = file_system.open(path, "rb")
    return stream


@contextmanager
def record_opened_files() -> Iterator[list[str]]:
    """Yield a list that records each location that this thread passes to `open_bytes` within the block."""
    opened_files: list[str] = []
    token = _opened_files.set(opened_files)
    try:
        yield opened_files
    finally:
        _opened_files.reset(token)


def compute_fingerprint(location: str) -> str:
    """Hash a file's size and its first and last 64 KiB, where ROOT and parquet store identifiers and indices."""
    with open_bytes(location) as stream:
        digest = hashlib.sha256(stream.read(_FINGERPRINT_BYTES))
        size = stream.seek(0, os.SEEK_END)
        stream.seek(max(size - _FINGERPRINT_BYTES, 0))
        digest.update(stream.read() + str(size).encode())
    return digest.hexdigest()


def _is_xrootd(location: str) -> bool:
    return location.startswith("root://")


def _stat_file_type(location: str) -> str:
    if not is_url(location):
        return "directory" if stat.S_ISDIR(Path(location).stat().st_mode) else "file"
    if _is_xrootd(location):
        return xrootd.get_file_type(location)
    file_system, path = get_filesystem(location)
    if not location.startswith(("http://", "https://")):
        return "directory" if file_system.info(path)["type"] == "directory" else "file"
    try:
        file_system.info(path)
    except FileNotFoundError as error:  # fsspec raises this for every HTTP failure, with the real one as its cause
        cause = error.__cause__
        if cause is not None and getattr(cause, "status", None) != 404:
            raise cause from None
        raise
    return "directory" if file_system.isdir(path) else "file"  # a page with links is a directory


def _expand_path(pattern: str) -> list[str]:
    path = Path(pattern)
    # The name of an existing directory is never a pattern.
    base = next(parent for parent in (path, *path.parents) if get_file_type(str(parent)) is not None)
    relative_path = path.relative_to(base)
    if not glob.has_magic(str(relative_path)):
        require_file(path, "input")
        return [pattern]
    return _require_matches(pattern, str(base), relative_path.parts)


def _expand_url(url: str) -> list[str]:
    if "*" not in redact_url(url):
        return [url]
    base = url
    components: list[str] = []
    # Brackets in the host are an IPv6 address.
    while re.search(r"\*|://[^/]*/.*\[", redact_url(base)):
        base, name = split(base)
        components.insert(0, name)
    return _require_matches(url, base, components)


def _require_matches(pattern: str, base: str, components: Sequence[str]) -> list[str]:
    """Return the sorted files below `base` that match `components`, the remainder of `pattern`. Raise if none do."""
    if components[-1] == "**":
        components = [*components, "*"]
    matches = sorted(set(_match_components(base, components, frozenset())))
    if not matches:
        raise InputFileError(f"no file matches {redact_url(pattern)!r}.")
    return matches


def _match_components(directory: str, components: Sequence[str], ancestors: frozenset[str]) -> Iterator[str]:
    """Yield the files below `directory` that match. `ancestors` are the directories that `**` has descended from."""
    component, *remaining = components
    if component == "**":
        if canonicalise_location(directory) in ancestors:  # a cycle of symbolic links
            return
        yield from _match_components(directory, remaining, frozenset())
        remaining = list(components)  # `**` applies again in each subdirectory
        ancestors |= {canonicalise_location(directory)}
    for name, file_type in list_directory(directory).items():
        if name.startswith(".") != component.startswith("."):  # as in a shell, `*` does not match hidden names
            continue
        if name != component and not fnmatchcase(name, component):
            continue
        location = join(directory, name)
        is_directory = (file_type or get_file_type(location)) == "directory"
        if is_directory and remaining:
            yield from _match_components(location, remaining, ancestors)
        elif not is_directory and not remaining:
            yield location
