"""Checksums for the files of compiler caches.

Truncated or zeroed machine code can crash the process that loads it, so each file ends with the SHA-256 digest of the
preceding bytes. pickle and the dynamic loader ignore trailing bytes, and one rename publishes content and checksum.
"""

from __future__ import annotations

import hashlib
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def append_checksum(content: bytes) -> bytes:
    """Return `content` followed by its SHA-256 digest."""
    return content + hashlib.sha256(content).digest()


def has_valid_checksum(path: str | Path) -> bool:
    """Return whether the file `path` is readable and holds an unmodified result of `append_checksum`."""
    try:
        stored = Path(path).read_bytes()
    except OSError:
        return False
    return stored == append_checksum(stored[:-_DIGEST_SIZE])
