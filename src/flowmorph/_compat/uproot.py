"""The undocumented parts of uproot that reading and extending ROOT records needs.

uproot's documented API reads and writes whole objects. `io.ntuples.root_writer` edits the bytes of single records.
"""

from __future__ import annotations

from typing import Any

import uproot


def pack_string(text: str) -> bytes:
    """Serialize `text` as a TString. uproot has no documented serializer for the members of an object."""
    return bytes(uproot.serialization.string(text))


def read_object_pointer(*arguments: Any) -> Any:
    """Deserialize the object behind a pointer. uproot's TTree model skips members such as `fUserInfo`.

    Args:
        *arguments: The arguments of `uproot.Model.read`: chunk, cursor, context, file, selffile and parent.

    Returns:
        The object, or None for a null pointer.
    """
    return uproot.deserialization.read_object_any(*arguments)


def get_objects_by_address(tree: Any) -> dict[int, Any]:
    """Return the objects and classes that uproot has read from the record of `tree`, by their address in it.

    A new leaf refers to its counter by this address, which uproot's leaf models do not expose.
    """
    objects: dict[int, Any] = tree.member("fLeaves").cursor.refs
    return objects


def decompress_bytes(compressed: bytes, size: int) -> bytes:
    """Decompress ROOT's compression blocks to `size` bytes. `uproot.compression.decompress` accepts only a `Chunk`."""
    chunk = uproot.source.chunk.Chunk.wrap(None, compressed)
    return bytes(uproot.compression.decompress(chunk, uproot.Cursor(0), {}, len(compressed), size).raw_data)


def get_rntuple_column_type(name: str) -> tuple[int, int]:
    """Return the code and the bit width of an RNTuple column type, such as "real32". uproot has no lookup function."""
    code = uproot.const.rntuple_col_type_to_num_dict[name]
    return code, uproot.const.rntuple_col_num_to_size_dict[code]
