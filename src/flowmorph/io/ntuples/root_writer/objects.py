"""Serialize objects inside a ROOT record, and relocate the pointers between them.

An object behind a pointer consists of a byte count, a class tag and its members. The first tag of a class declares
it by name, and later tags hold the address of that declaration. A second pointer to the same object is only the
object's address:

    address = offset in the record + size of the record's key + MAP_OFFSET

So an address changes when its target moves, and all addresses change when the key grows.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterable

import numpy as np

from flowmorph._compat.uproot import pack_string

# ROOT's kByteCountMask, kClassMask, kNewClassTag and kMapOffset.
BYTE_COUNT_MASK = 0x40000000
CLASS_MASK = 0x80000000
NEW_CLASS_TAG = 0xFFFFFFFF
MAP_OFFSET = 2

TOBJECT = struct.pack(">hII", 1, 0, 0x03000000)  # version, fUniqueID, fBits
# In an unnamed TObjArray or TList, the item count follows the byte count, the version, the TObject and the name.
ITEM_COUNT_OFFSET = 4 + 2 + len(TOBJECT) + 1
_CLASS_DECLARATION = re.compile(rb"\xff\xff\xff\xff([A-Za-z_][ -~]*)\0")


def pack_object(version: int, *members: bytes) -> bytes:
    """Serialize an object as its byte count, its class `version` and its `members`."""
    body = b"".join(members)
    return struct.pack(">Ih", BYTE_COUNT_MASK | (len(body) + 2), version) + body


def pack_pointer(class_name: str, body: bytes) -> bytes:
    """Serialize a pointer to the object `body`. It declares its class, so it is valid at any offset."""
    content = struct.pack(">I", NEW_CLASS_TAG) + class_name.encode() + b"\0" + body
    return struct.pack(">I", BYTE_COUNT_MASK | len(content)) + content


def pack_tnamed(name: str, title: str) -> bytes:
    """Serialize a TNamed."""
    return pack_object(1, TOBJECT, pack_string(name), pack_string(title))


def pack_object_array(*items: bytes) -> bytes:
    """Serialize an unnamed TObjArray of the serialized pointers `items`."""
    return pack_object(3, TOBJECT, pack_string(""), struct.pack(">ii", len(items), 0), *items)


def compute_class_checksum(terms: Iterable[int]) -> int:
    """Compute ROOT's class checksum, c = (3 c + term) mod 2^32, over the characters of class and member names."""
    checksum = 0
    for term in terms:
        checksum = (3 * checksum + term) % 2**32
    return checksum


def read_uint32(record: bytes | bytearray, offset: int) -> int:
    """Read the big-endian 32-bit integer at `offset`."""
    return int.from_bytes(record[offset : offset + 4])


def increment_field(record: bytearray, offset: int, amount: float, struct_format: str = ">I") -> None:
    """Add `amount` to the number at `offset`, in place."""
    (value,) = struct.unpack_from(struct_format, record, offset)
    struct.pack_into(struct_format, record, offset, value + amount)


def find_uint32_offsets(record: bytes, values: Iterable[int], start: int) -> list[int]:
    """Return the sorted offsets >= `start`, of any alignment, that hold one of the big-endian 32-bit `values`."""
    targets = np.fromiter(values, np.uint32)
    offsets = []
    for first_offset in range(start, min(start + 4, len(record))):
        words = np.frombuffer(record, ">u4", count=(len(record) - first_offset) // 4, offset=first_offset)
        offsets += (first_offset + 4 * np.flatnonzero(np.isin(words, targets))).tolist()
    return sorted(offsets)


def find_class_tags(record: bytes, key_size: int, start: int = 0) -> tuple[dict[int, str], list[int]]:
    """Find class declarations, and the tags that refer to them.

    The search is by byte pattern, so it also covers objects with a custom streamer. A tag must equal the address of
    a declaration, and must follow a byte count that ends inside the record.

    Args:
        record: The uncompressed record.
        key_size: The size of the record's key in bytes.
        start: The offset at which the search for tags begins.

    Returns:
        The class names of all declarations by offset, and the offsets of the tags.
    """

    def follows_byte_count(offset: int) -> bool:
        return offset >= 4 and 4 <= read_uint32(record, offset - 4) - BYTE_COUNT_MASK <= len(record) - offset

    declarations = {
        match.start(): match[1].decode()
        for match in _CLASS_DECLARATION.finditer(record)
        if follows_byte_count(match.start())
    }
    tags = (CLASS_MASK | (offset + key_size + MAP_OFFSET) for offset in declarations)
    return declarations, list(filter(follows_byte_count, find_uint32_offsets(record, tags, start)))


def relocate_pointers(
    record: bytes, key_size: int, pointer_offsets: Iterable[int], get_shift: Callable[[int], int]
) -> bytearray:
    """Return a copy of `record` with updated addresses.

    Args:
        record: The uncompressed record.
        key_size: The size of the record's old key in bytes.
        pointer_offsets: The offsets of the class tags and object pointers to update.
        get_shift: Maps the offset of a pointer's target to the number of bytes by which its address grows.
    """
    relocated = bytearray(record)
    for offset in pointer_offsets:
        target_offset = (read_uint32(record, offset) & ~CLASS_MASK) - key_size - MAP_OFFSET
        increment_field(relocated, offset, get_shift(target_offset))
    return relocated
