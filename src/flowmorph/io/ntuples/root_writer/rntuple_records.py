"""Add fields to an RNTuple as a schema extension, following ROOT's RNTuple binary format specification 1.0.

The header and the existing pages are not modified. The page lists, the footer and the anchor are rewritten.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import awkward as ak
import numpy as np
import uproot
import xxhash

from flowmorph._compat.uproot import get_rntuple_column_type, pack_string
from flowmorph.aliases import Array
from flowmorph.errors import InputFileError
from flowmorph.io.ntuples.base import Chunk, NewBranch
from flowmorph.io.ntuples.root_writer.editor import COMPRESSION, Editor, compress, decompress

_MAX_PAGE_ELEMENTS = 1 << 17
_FOOTER_ENVELOPE = 2
_PAGE_LIST_ENVELOPE = 3
_LEAF_ROLE = 0
_COLLECTION_ROLE = 1
_REPETITIVE_FIELD_FLAG = 1
# Four version numbers; the offset, stored size and uncompressed size of the header and of the footer; fMaxKeySize.
_ANCHOR = struct.Struct(">4H7Q")
_ANCHOR_FOOTER_LINK = slice(7, 10)
_BLOB_KEY_STRINGS = pack_string("RBlob") + pack_string("") + pack_string("")
# For the other primitives, the C++ type is `std::<primitive>_t`, and the column type has the primitive's name.
_CPP_TYPES = {"float32": "float", "float64": "double", "bool": "bool"}
_COLUMN_TYPES = {"float32": "real32", "float64": "real64", "bool": "bit"}


def check_feature_flags(ntuple: Any) -> None:
    """Verify the checksums and the feature flags of the header and the footer.

    The specification requires a reader to refuse unknown feature flags. uproot implements none and ignores them.

    Args:
        ntuple: uproot's RNTuple.

    Raises:
        InputFileError: If an envelope is damaged or has a feature flag set.
    """
    for envelope_name in ("Header", "Footer"):
        link = (ntuple.member(prefix + envelope_name) for prefix in ("fSeek", "fNBytes", "fLen"))
        payload = _read_envelope(ntuple, *link)
        flags = int.from_bytes(payload[:8], "little")
        if flags:
            raise InputFileError(
                f"has an RNTuple with unsupported feature flags ({flags:#x} in its {envelope_name.lower()}), "
                "so its values could be misread."
            )


def check_footer(ntuple: Any) -> None:
    """Raise `InputFileError` if the installed uproot is too old to parse the footer of its RNTuple `ntuple`."""
    try:
        _ = ntuple.footer
    except AssertionError:  # later format versions have a longer footer, which an older uproot mistakes for damage
        version = ".".join(str(ntuple.member(f"fVersion{part}")) for part in ("Epoch", "Major", "Minor", "Patch"))
        raise InputFileError(
            f"has an RNTuple of format {version}, which uproot {uproot.__version__} cannot read. Upgrade uproot."
        ) from None


class SchemaExtension:
    """The writer of new fields. Call `add_field` for each field, `add_cluster` for each cluster, and then `finish`.

    Args:
        ntuple: uproot's RNTuple in the input file.
        editor: The copy of that file.
    """

    def __init__(self, ntuple: Any, editor: Editor) -> None:
        self._ntuple = ntuple
        self._editor = editor
        # Use the existing setting: hadd gives all columns the same one, and fails if it must recompress packed floats.
        settings = (
            column.compression_settings for cluster in ntuple.page_link_list for column in cluster if column.pages
        )
        self._compression_code = next(settings, COMPRESSION.code)
        self._field_types: dict[str, Any] = {}
        self._field_frames: list[bytes] = []
        self._column_frames: list[bytes] = []
        self._element_counts: Counter[int] = Counter()  # written so far, by column index
        self._page_frames_by_cluster: list[list[bytes]] = []

    def add_field(self, branch: NewBranch, sibling_type_name: str) -> None:
        """Declare `branch` as a top-level field. Its lists are RVecs if the C++ type `sibling_type_name` has one."""
        field_type = branch.empty.type.content
        self._field_types[branch.name] = field_type
        vector_class = "ROOT::VecOps::RVec" if "RVec" in sibling_type_name else "std::vector"
        self._add_field_frames(branch.name, branch.title, field_type, vector_class, parent_id=None)

    def add_cluster(self, chunk: Chunk) -> None:
        """Write the pages of the next cluster. `chunk` has the values of each new field."""
        page_frames: list[bytes] = []
        for name, field_type in self._field_types.items():
            for values in _iter_column_values(chunk[name], field_type):
                page_frames.append(self._write_pages(len(page_frames), values))
        self._page_frames_by_cluster.append(page_frames)

    def finish(self, anchor: bytes) -> bytes:
        """Write the page lists and the footer, and return the record `anchor` with a link to the new footer."""
        members_offset = len(anchor) - _ANCHOR.size - 8  # a checksum follows the members
        members = list(_ANCHOR.unpack_from(anchor, members_offset))
        footer = _read_envelope(self._ntuple, *members[_ANCHOR_FOOTER_LINK])
        footer_head = footer[:16]  # the feature flags and the header's checksum
        (schema, _), footer_tail = _split_frames(footer[16:], 2)
        (fields, columns), schema_tail = _split_frames(schema[8:], 2)
        fields = _pack_list_frame(_unpack_list_frame(fields) + self._field_frames)
        columns = _pack_list_frame(_unpack_list_frame(columns) + self._column_frames)
        schema = _pack_record_frame(fields + columns + schema_tail)
        groups = [self._write_cluster_group(group) for group in self._ntuple.footer.cluster_group_records]
        footer = footer_head + schema + _pack_list_frame(groups) + footer_tail
        members[_ANCHOR_FOOTER_LINK] = self._write_envelope(_FOOTER_ENVELOPE, footer)
        packed_members = _ANCHOR.pack(*members)
        return anchor[:members_offset] + packed_members + struct.pack(">Q", xxhash.xxh3_64_intdigest(packed_members))

    def _add_field_frames(
        self, name: str, title: str, field_type: Any, vector_class: str, parent_id: int | None
    ) -> None:
        """Describe a field of the awkward type `field_type`, its column, and recursively its subfield."""
        field_id = len(self._ntuple.field_records) + len(self._field_frames)
        is_fixed_size = isinstance(field_type, ak.types.RegularType)
        is_primitive = isinstance(field_type, ak.types.NumpyType)
        role = _LEAF_ROLE if is_fixed_size or is_primitive else _COLLECTION_ROLE
        flags = _REPETITIVE_FIELD_FLAG if is_fixed_size else 0
        # A top-level field is its own parent.
        field = struct.pack("<IIIHH", 0, 0, field_id if parent_id is None else parent_id, role, flags)
        field += b"".join(map(_pack_text, (name, _format_cpp_type(field_type, vector_class), "", title)))
        if is_fixed_size:
            field += struct.pack("<Q", field_type.size)
        else:
            primitive = field_type.primitive if is_primitive else "index64"
            type_code, bit_width = get_rntuple_column_type(_COLUMN_TYPES.get(primitive, primitive))
            self._column_frames.append(_pack_record_frame(struct.pack("<HHIHH", type_code, bit_width, field_id, 0, 0)))
        self._field_frames.append(_pack_record_frame(field))
        if not is_primitive:
            self._add_field_frames("_0", "", field_type.content, vector_class, field_id)

    def _write_pages(self, column_index: int, values: Array) -> bytes:
        """Write a column's `values` in one cluster, and return the frame that lists the pages."""
        page_descriptions = []
        for start in range(0, len(values), _MAX_PAGE_ELEMENTS):
            page = values[start : start + _MAX_PAGE_ELEMENTS]
            data = np.packbits(page, bitorder="little") if page.dtype.kind == "b" else page
            offset, size = self._write_blob(data.tobytes(), with_checksum=True)
            # A negative element count means that a checksum follows the page.
            page_descriptions.append(struct.pack("<iiQ", -len(page), size, offset))
        first_element = self._element_counts[column_index]
        self._element_counts[column_index] += len(values)
        return _pack_list_frame(page_descriptions, struct.pack("<qI", first_element, self._compression_code))

    def _write_cluster_group(self, group: Any) -> bytes:
        """Write the page list of `group` with the new columns, and return the group's frame for the footer."""
        link = group.page_list_link
        page_list = _read_envelope(self._ntuple, link.locator.offset, link.locator.num_bytes, link.env_uncomp_size)
        (summaries, clusters), tail = _split_frames(page_list[8:], 2)  # after the header's checksum
        columns_by_cluster = [_unpack_list_frame(cluster) for cluster in _unpack_list_frame(clusters)]
        # Listing such columns as empty gives a copy that ROOT reads, but merges into a file that it cannot read.
        if any(len(columns) != len(self._ntuple.column_records) for columns in columns_by_cluster):
            raise InputFileError("some clusters of this RNTuple lack columns that came later. Write a friend instead.")
        clusters = _pack_list_frame(
            [_pack_list_frame(columns + self._page_frames_by_cluster.pop(0)) for columns in columns_by_cluster]
        )
        page_list = page_list[:8] + summaries + clusters + tail
        offset, stored_size, uncompressed_size = self._write_envelope(_PAGE_LIST_ENVELOPE, page_list)
        extent = group.min_entry_num, group.entry_span, group.num_clusters
        return _pack_record_frame(struct.pack("<QQIQiQ", *extent, uncompressed_size, stored_size, offset))

    def _write_envelope(self, envelope_type: int, payload: bytes) -> tuple[int, int, int]:
        """Write an envelope, and return its offset, stored size and uncompressed size."""
        size = len(payload) + 16  # with the preamble and the checksum
        body = struct.pack("<Q", size << 16 | envelope_type) + payload
        offset, stored_size = self._write_blob(body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body)))
        return offset, stored_size, size

    def _write_blob(self, data: bytes, *, with_checksum: bool = False) -> tuple[int, int]:
        """Compress and write `data`, and return its offset and stored size, without the checksum."""
        algorithm, level = divmod(self._compression_code, 100)
        # Decompression does not depend on the level, so the fastest suffices.
        stored = compress(data, uproot.compression.Compression.from_code_pair(algorithm, min(level, 1)))
        checksum = struct.pack("<Q", xxhash.xxh3_64_intdigest(stored)) if with_checksum else b""
        key = self._editor.add_record(_BLOB_KEY_STRINGS, stored + checksum, len(data) + len(checksum))
        return key.offset + key.key_size, len(stored)


def _pack_record_frame(payload: bytes) -> bytes:
    return struct.pack("<q", len(payload) + 8) + payload


def _pack_list_frame(items: Sequence[bytes], tail: bytes = b"") -> bytes:
    body = b"".join(items) + tail
    return struct.pack("<qI", -(len(body) + 12), len(items)) + body  # a negative size marks a list frame


def _split_frames(data: bytes, frame_count: int) -> tuple[list[bytes], bytes]:
    """Return the first `frame_count` frames of `data`, and the remaining bytes."""
    frames = []
    offset = 0
    for _ in range(frame_count):
        size = abs(struct.unpack_from("<q", data, offset)[0])
        frames.append(data[offset : offset + size])
        offset += size
    return frames, data[offset:]


def _unpack_list_frame(frame: bytes) -> list[bytes]:
    (item_count,) = struct.unpack_from("<I", frame, 8)
    return _split_frames(frame[12:], item_count)[0]


def _pack_text(text: str) -> bytes:
    return struct.pack("<I", len(text.encode())) + text.encode()


def _format_cpp_type(field_type: Any, vector_class: str) -> str:
    if isinstance(field_type, ak.types.NumpyType):
        return _CPP_TYPES.get(field_type.primitive, f"std::{field_type.primitive}_t")
    item_type = _format_cpp_type(field_type.content, vector_class)
    if isinstance(field_type, ak.types.RegularType):
        return f"std::array<{item_type},{field_type.size}>"
    if isinstance(field_type, ak.types.OptionType):
        return f"std::optional<{item_type}>"
    return f"{vector_class}<{item_type}>"


def _iter_column_values(values: ak.Array, field_type: Any) -> Iterator[Array]:
    """Yield the columns of a field: the end offsets of each list level, outermost first, and then the numbers."""
    while not isinstance(field_type, ak.types.NumpyType):
        if isinstance(field_type, ak.types.OptionType):  # stored as a list of length 0 or 1
            values = ak.singletons(values)
        if not isinstance(field_type, ak.types.RegularType):
            yield np.cumsum(ak.to_numpy(ak.num(values)), dtype=np.int64)
        values = ak.flatten(values)
        field_type = field_type.content
    yield ak.to_numpy(values)


def _read_envelope(ntuple: Any, offset: int, stored_size: int, uncompressed_size: int) -> bytes:
    """Verify the checksum of an envelope, and return its payload."""
    stored = bytes(ntuple.file.source.chunk(offset, offset + stored_size).raw_data)
    envelope = decompress(stored, uncompressed_size)
    if xxhash.xxh3_64_intdigest(envelope[:-8]) != int.from_bytes(envelope[-8:], "little"):
        raise InputFileError(f"is damaged: the RNTuple's record at byte {offset:,} fails its checksum.")
    return envelope[8:-8]
