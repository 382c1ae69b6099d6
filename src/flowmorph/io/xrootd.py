"""Namespace operations on xrootd storage, through the XRootD client.

fsspec-xrootd lists only one server of a redirector, and discards the error number of a reply, which is what
distinguishes an absent file from a failure. A redirector also reports a file as absent if its server is slow or
offline. These functions therefore address the data servers directly.
"""

from __future__ import annotations

import re
from importlib import import_module
from typing import Any

# Constants of the xrootd protocol (XProtocol.hh).
_NOT_FOUND = 3011
_UNSUPPORTED = 3013
_ALREADY_EXISTS = 3018
_IS_MANAGER = 0x2
_PREFER_HOST_NAMES = 0x100  # TLS certificates name hosts, not IP addresses
_ERROR_TYPES = {_NOT_FOUND: FileNotFoundError, _UNSUPPORTED: NotImplementedError, _ALREADY_EXISTS: FileExistsError}


def resolve_servers(url: str) -> list[str]:
    """Return the URL of the same path on each data server, sorted; `[url]` if its host is not a redirector.

    Raises:
        OSError: if the redirector fails, or reports a server as offline.
    """
    from XRootD.client.flags import LocationType

    host, path = _connect(url)
    if not _get_response(host.protocol()).hostinfo & _IS_MANAGER:
        return [url]
    # With the prefix "*", the reply has every server that exports the path, whether or not the file exists.
    status, servers = host.deeplocate("*" + path, _PREFER_HOST_NAMES)
    if not status.ok or status.code:  # a successful status with a code is a partial result
        raise OSError(f"the redirector did not list all of its data servers: {status.message.strip()}")
    user, separator, _ = host.url.hostid.rpartition("@")
    urls = set()
    for server in servers:
        if server.type != LocationType.SERVER_ONLINE:
            raise OSError(f"the data server {server.address} is offline")
        # xrootd writes an IPv4 address as [::a.b.c.d], which does not survive fsspec-xrootd's parsing.
        address = re.sub(r"\[::(?:ffff:)?(\d+(?:\.\d+){3})\]", r"\1", server.address)
        urls.add(f"root://{user}{separator}{address}/{path}")
    return sorted(urls)


def get_file_type(url: str) -> str:
    """Return "file" or "directory" for a path on one data server.

    Raises:
        FileNotFoundError: if the server replies that the path does not exist.
        OSError: on any other error.
    """
    host, path = _connect(url)
    return _decode_file_type(_get_response(host.stat(path)))


def list_directory(url: str) -> dict[str, str]:
    """Return {name: "file" or "directory"} for a directory on one data server."""
    from XRootD.client.flags import DirListFlags

    host, path = _connect(url)
    entries = _get_response(host.dirlist(path, DirListFlags.STAT))
    return {entry.name: _decode_file_type(entry.statinfo) for entry in entries}


def rename_file(source_url: str, target_url: str) -> None:
    """Rename a file within the server that holds it.

    Raises:
        NotImplementedError: if the server replies that it does not support renaming.
        FileExistsError: if the server replies that it does not rename onto an existing file.
        OSError: on any other error.
    """
    host, source_path = _connect(source_url)
    _get_response(host.mv(source_path, _connect(target_url)[1]))


def _connect(url: str) -> tuple[Any, str]:
    """Return the client of the URL's host, and the path with its query. The library pools the connections."""
    client = import_module("XRootD.client")  # an optional dependency, without type annotations
    parsed = client.URL(url)
    return client.FileSystem(f"root://{parsed.hostid}"), parsed.path_with_params


def _get_response(reply: tuple[Any, Any]) -> Any:
    status, response = reply
    if not status.ok:
        raise _ERROR_TYPES.get(status.errno, OSError)(status.message.strip())
    return response


def _decode_file_type(stat_info: Any) -> str:
    from XRootD.client.flags import StatInfoFlags

    return "directory" if stat_info.flags & StatInfoFlags.IS_DIR else "file"
