"""Add the TStreamerInfo of new leaf classes to a file, for readers that have no built-in class definitions."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from flowmorph._compat.uproot import pack_string
from flowmorph.io.ntuples.root_writer.editor import Editor
from flowmorph.io.ntuples.root_writer.objects import (
    ITEM_COUNT_OFFSET,
    compute_class_checksum,
    find_class_tags,
    increment_field,
    pack_object,
    pack_object_array,
    pack_pointer,
    pack_tnamed,
    relocate_pointers,
)

_TLEAF_CHECKSUM = 0x6D1E8152
_TLEAF_VERSION = 2
_VALUE_TYPES = {  # the type of fMinimum and fMaximum: (C++ name, ROOT's type code, size in bytes)
    "TLeafO": ("bool", 18, 1),
    "TLeafB": ("char", 1, 1),
    "TLeafS": ("short", 2, 2),
    "TLeafI": ("int", 3, 4),
    "TLeafL": ("Long64_t", 16, 8),
    "TLeafF": ("float", 5, 4),
    "TLeafD": ("double", 8, 8),
}


def add_leaf_streamers(editor: Editor, class_names: Iterable[str]) -> None:
    """Rewrite the file's streamer list with the leaf classes `class_names`, if it lacks any of them."""
    key, old_record = editor.read_streamers()
    # The list contains a leaf class's name only if it describes the class, as itself or as the base of another.
    missing_names = [
        name for name in sorted(class_names) if name in _VALUE_TYPES and pack_string(name) not in old_record
    ]
    if not missing_names:
        return
    # Each item of a TList is followed by an option string.
    items = [pack_pointer("TStreamerInfo", _pack_streamer_info(name)) + pack_string("") for name in missing_names]
    key_growth = editor.get_key_growth(key)
    _, tag_offsets = find_class_tags(old_record, key.key_size)
    record = relocate_pointers(old_record, key.key_size, tag_offsets, lambda _: key_growth) + b"".join(items)
    increment_field(record, 0, len(record) - len(old_record))  # the byte count
    increment_field(record, ITEM_COUNT_OFFSET, len(items))
    editor.replace_streamers(key, bytes(record))


def _pack_streamer_info(class_name: str) -> bytes:
    type_name, type_code, size = _VALUE_TYPES[class_name]
    base_element = _pack_streamer_element("TLeaf", "BASE", 0, 0, _TLEAF_CHECKSUM)
    elements = [pack_pointer("TStreamerBase", pack_object(3, base_element, struct.pack(">i", _TLEAF_VERSION)))]
    for member_name in ("fMinimum", "fMaximum"):
        element = _pack_streamer_element(member_name, type_name, type_code, size)
        elements.append(pack_pointer("TStreamerBasicType", pack_object(2, element)))
    checksum = compute_class_checksum(
        [*f"{class_name}TLeaf".encode(), _TLEAF_CHECKSUM, *f"fMinimum{type_name}fMaximum{type_name}".encode()]
    )
    return pack_object(
        9,
        pack_tnamed(class_name, ""),
        struct.pack(">Ii", checksum, 1),  # fCheckSum, fClassVersion
        pack_pointer("TObjArray", pack_object_array(*elements)),
    )


def _pack_streamer_element(name: str, type_name: str, type_code: int, size: int, base_checksum: int = 0) -> bytes:
    # fType, fSize, fArrayLength, fArrayDim and fMaxIndex[5]. A base class stores its checksum in fMaxIndex[1].
    numbers = struct.pack(">5iI3i", type_code, size, 0, 0, 0, base_checksum, 0, 0, 0)
    return pack_object(4, pack_tnamed(name, ""), numbers, pack_string(type_name))
