"""Serialize new TBranch, TLeaf and TBasket records, in the layout that ROOT's `io/doc/TFile` specifies."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import awkward as ak
import numpy as np

from flowmorph._compat.uproot import pack_string
from flowmorph.aliases import Array
from flowmorph.io.flat import get_leaf_dtype, get_list_sizes
from flowmorph.io.ntuples.root_writer.editor import COMPRESSION, Editor, compress, get_key_size
from flowmorph.io.ntuples.root_writer.objects import (
    BYTE_COUNT_MASK,
    ITEM_COUNT_OFFSET,
    compute_class_checksum,
    increment_field,
    pack_object,
    pack_object_array,
    pack_pointer,
    pack_tnamed,
    relocate_pointers,
)
from flowmorph.io.ntuples.root_writer.ttree_pointers import TreeRecord

_IO_FEATURES = bytes.fromhex("40000007 0000 1aa12f10 00")  # a TIOFeatures: its class checksum, and no feature bit
_BASKET_HEADER = struct.Struct(">hiiiib")  # version, fBufferSize, fNevBufSize, fNevBuf, fLast, flag
_BASKET_SIZE = 32000
_VECTOR_VERSION = 9
_NULL_POINTER = bytes(4)
_LEAF_TYPES = {  # NumPy's type code: (leaf class, C++ type)
    "b1": ("TLeafO", "bool"),
    "i1": ("TLeafB", "char"),
    "u1": ("TLeafB", "unsigned char"),
    "i2": ("TLeafS", "short"),
    "u2": ("TLeafS", "unsigned short"),
    "i4": ("TLeafI", "int"),
    "u4": ("TLeafI", "unsigned int"),
    "i8": ("TLeafL", "Long64_t"),
    "u8": ("TLeafL", "ULong64_t"),
    "f4": ("TLeafF", "float"),
    "f8": ("TLeafD", "double"),
}


class BranchWriter:
    """The writer of one new branch: a scalar, a fixed-size array, an array with a counter, or a `std::vector`.

    Args:
        leaf_name: The name of the TLeaf.
        branch_name: The name of the TBranch.
        title: The title of the TBranch.
        empty: An array without entries, of the branch's type.
        template: An existing branch. The new record uses its class versions, which the file's streamers describe.
        counter: The existing leaf, or the `BranchWriter` of the new branch, that holds the array's length.
        is_vector: Whether to store the values as a `std::vector`.
    """

    def __init__(
        self,
        leaf_name: str,
        branch_name: str,
        title: str,
        empty: ak.Array,
        template: Any,
        *,
        counter: Any = None,
        is_vector: bool = False,
    ) -> None:
        self.leaf_name = leaf_name
        self.branch_name = branch_name
        self.counter = counter
        self._title = title
        self._template = template
        self._is_vector = is_vector
        self._is_jagged = is_vector or counter is not None
        self._dtype = get_leaf_dtype(empty).newbyteorder(">")
        leaf_class, self._cpp_type = _LEAF_TYPES[self._dtype.str[1:]]
        self.leaf_class = "TLeafElement" if is_vector else leaf_class
        self._list_depth = empty.ndim - 1
        self._fixed_shape = [] if is_vector else [size for size in get_list_sizes(empty) if size is not None]
        self._max_count: int | None = None  # set only if this branch is a counter
        self._basket_offsets: list[int] = []
        self._basket_sizes: list[int] = []
        self._entry_edges = [0]
        self.uncompressed_size = 0

    @property
    def compressed_size(self) -> int:
        """The number of bytes that the baskets occupy in the file."""
        return sum(self._basket_sizes)

    def add_baskets(self, editor: Editor, values: ak.Array, edges: Sequence[int]) -> None:
        """Write `values` as one basket for each pair of consecutive `edges`.

        Args:
            editor: The copy to append the baskets to.
            values: The next entries of the branch.
            edges: Increasing indices into `values`, from 0 to `len(values)`.
        """
        strings = pack_string("TBasket") + pack_string(self.branch_name) + pack_string(self._template.tree.name)
        key_size = get_key_size(strings + bytes(_BASKET_HEADER.size))
        data = ak.to_numpy(ak.ravel(values)).astype(self._dtype).view(np.uint8)
        element_size = math.prod(self._fixed_shape) * self._dtype.itemsize
        if self._is_jagged:
            counts = ak.to_numpy(ak.num(values, axis=1))
            if self._is_vector:
                data, entry_sizes = _insert_vector_headers(values, data, element_size)
            else:
                entry_sizes = counts * element_size
            byte_offsets = np.concatenate([[0], np.cumsum(entry_sizes)])
            if isinstance(self.counter, BranchWriter):
                self.counter.add_baskets(editor, ak.Array(counts), edges)
                self.counter._max_count = max(self.counter._max_count or 0, int(counts.max()))
        for start, stop in pairwise(edges):
            entry_count = stop - start
            if self._is_jagged:
                content = data[byte_offsets[start] : byte_offsets[stop]]
                entry_offsets = byte_offsets[start:stop] - byte_offsets[start] + key_size
                entry_size = entry_count + 1  # for a jagged branch, this field is the length of the offset table
                offset_table = struct.pack(">i", entry_size) + entry_offsets.astype(">i4").tobytes() + bytes(4)
            else:
                content = data[start * element_size : stop * element_size]
                entry_size = element_size
                offset_table = b""
            record = content.tobytes() + offset_table
            header = _BASKET_HEADER.pack(3, _BASKET_SIZE, entry_size, entry_count, key_size + len(content), 0)
            key = editor.add_record(strings + header, compress(record), len(record))
            self._basket_offsets.append(key.offset)
            self._basket_sizes.append(key.total_size)
            self._entry_edges.append(self._entry_edges[-1] + entry_count)
            self.uncompressed_size += key_size + len(record)

    def pack_record(self, counter_address: int) -> tuple[bytes, int]:
        """Serialize the branch.

        Args:
            counter_address: The address of the counter's leaf in the tree's record, or 0 if there is no counter.

        Returns:
            The branch as an item of `fBranches`, and the offset of its leaf in those bytes.
        """
        leaf = self._pack_leaf(counter_address)
        branch = self._pack_branch(leaf)
        if self._is_vector:
            record = pack_pointer("TBranchElement", self._pack_branch_element(branch))
        else:
            record = pack_pointer("TBranch", branch)
        return record, record.index(leaf)

    def _pack_branch_element(self, branch: bytes) -> bytes:
        class_name = self._cpp_type
        for _ in range(self._list_depth):
            class_name = f"vector<{class_name} >" if class_name.endswith(">") else f"vector<{class_name}>"
        version = self._template.class_version
        element_type = struct.pack(">iii", -1, 0, -1)  # fID, fType and fStreamerType of an unsplit object
        if version == 1:  # as Geant4 writes it
            members = [struct.pack(">i", 0), element_type]  # fClassVersion comes first
        else:
            checksum = compute_class_checksum(class_name.encode())
            members = [
                pack_string(""),  # fParentName
                pack_string(""),  # fClonesName
                struct.pack(">Ih" if version >= 10 else ">Ii", checksum, 6),  # fCheckSum, fClassVersion
                element_type,
                bytes(12),  # fMaximum, fBranchCount, fBranchCount2
            ]
        return pack_object(version, branch, pack_string(class_name), *members)

    def _pack_branch(self, leaf: bytes) -> bytes:
        template = self._template if self._template.classname == "TBranch" else self._template.bases[0]
        version = template.class_version
        max_baskets = max(len(self._entry_edges), 10)
        entry_count = self._entry_edges[-1]
        # Up to version 9, which Geant4 still writes, entry numbers have 32 bits and totals are doubles.
        is_legacy = version < 10
        entry_format, total_format = ("i", "d") if is_legacy else ("q", "q")
        has_64bit_offsets = max(self._basket_offsets, default=0) >= 2**31

        def pack_basket_array(values: list[int], item_format: str, flag: int = 1) -> bytes:
            padding = [0] * (max_baskets - len(values))
            return struct.pack(f">b{max_baskets}{item_format}", flag, *values, *padding)

        members = [pack_tnamed(self.branch_name, self._title)]
        if version >= 8:
            members.append(pack_object(template.bases[-1].instance_version, struct.pack(">hh", 0, 1001)))  # TAttFill
        # fCompress, fBasketSize, fEntryOffsetLen, fWriteBasket, fEntryNumber
        offset_table_length = 1000 if self._is_jagged else 0
        settings = COMPRESSION.code, _BASKET_SIZE, offset_table_length, len(self._basket_offsets), entry_count
        members.append(struct.pack(f">iiii{entry_format}", *settings))
        if version >= 13:
            members.append(_IO_FEATURES)
        members.append(struct.pack(">iIi", 0, max_baskets, 0))  # fOffset, fMaxBaskets, fSplitLevel
        totals = [entry_count, self.uncompressed_size, self.compressed_size]  # fEntries, fTotBytes, fZipBytes
        if version >= 11:
            totals.insert(1, 0)  # fFirstEntry
        embedded_baskets = [_NULL_POINTER] * max_baskets if is_legacy else []
        offset_format = "q" if has_64bit_offsets else entry_format
        offset_flag = 2 if has_64bit_offsets and is_legacy else 1
        members += [
            struct.pack(f">{len(totals)}{total_format}", *totals),
            pack_object_array(),  # fBranches
            pack_object_array(leaf),  # fLeaves
            pack_object_array(*embedded_baskets),  # fBaskets
            pack_basket_array(self._basket_sizes, "i"),  # fBasketBytes
            pack_basket_array(self._entry_edges, entry_format),  # fBasketEntry
            pack_basket_array(self._basket_offsets, offset_format, offset_flag),  # fBasketSeek
            pack_string(""),  # fFileName
        ]
        return pack_object(version, *members)

    def _pack_leaf(self, counter_address: int) -> bytes:
        dimensions = [str(size) for size in self._fixed_shape]
        if isinstance(self.counter, BranchWriter):
            dimensions.insert(0, self.counter.leaf_name)
        elif self.counter is not None:
            dimensions.insert(0, self.counter.member("fName"))
        title = self.leaf_name + "".join(f"[{dimension}]" for dimension in dimensions)
        if self._is_vector:
            item_size = 0
            is_unsigned = False
            subclass_members = struct.pack(">ii", -1, -1)  # fID, fType
        else:
            item_size = self._dtype.itemsize
            is_unsigned = self._dtype.kind == "u"
            subclass_members = np.array([0, self._max_count or 0], self._dtype).tobytes()  # fMinimum, fMaximum
        is_counter = self._max_count is not None
        # fLen, fLenType, fOffset, fIsRange, fIsUnsigned, fLeafCount
        members = math.prod(self._fixed_shape), item_size, 0, is_counter, is_unsigned, counter_address
        leaf = pack_object(2, pack_tnamed(self.leaf_name, title), struct.pack(">iii??I", *members))
        return pack_pointer(self.leaf_class, pack_object(1, leaf, subclass_members))


def _insert_vector_headers(values: ak.Array, data: Array, item_size: int) -> tuple[Array, Array]:
    """Return the bytes `data` of `values` with the header of each `std::vector`, and the size of each entry.

    Each vector begins with its length. The outermost has a byte count and a version before that.
    """
    sizes = np.full(len(data) // item_size, item_size)
    for axis in range(values.ndim - 1, 0, -1):
        counts = ak.to_numpy(ak.ravel(ak.num(values, axis=axis)))
        item_offsets = np.concatenate([[0], np.cumsum(sizes)])
        vector_offsets = item_offsets[np.concatenate([[0], np.cumsum(counts)])]
        sizes = np.diff(vector_offsets)
        headers = np.empty(len(counts), [("byte_count", ">u4"), ("version", ">i2"), ("length", ">i4")])
        headers["byte_count"] = BYTE_COUNT_MASK | (sizes + 6)  # includes the version and the length
        headers["version"] = _VECTOR_VERSION
        headers["length"] = counts
        if axis > 1:
            headers = headers["length"].copy()
        data = np.insert(data, np.repeat(vector_offsets[:-1], headers.itemsize), headers.view(np.uint8))
        sizes = sizes + headers.itemsize
    return data, sizes


def extend_tree_record(tree_record: TreeRecord, writers: Sequence[BranchWriter], key_growth: int) -> bytes:
    """Return a tree's record with new items at the ends of `fBranches` and `fLeaves`.

    Args:
        tree_record: The existing record.
        writers: The new branches, after their last baskets. A counter must precede its array.
        key_growth: The number of bytes by which the record's key grows.
    """
    branches = tree_record.get_byte_range("fBranches")
    leaves = tree_record.get_byte_range("fLeaves")
    new_branches = b""
    leaf_addresses: dict[BranchWriter, int] = {}
    for writer in writers:
        if writer.counter is None:
            counter_address = 0
        elif isinstance(writer.counter, BranchWriter):
            counter_address = leaf_addresses[writer.counter]
        else:
            counter_address = tree_record.get_leaf_address(writer.counter) + key_growth
        branch, leaf_offset = writer.pack_record(counter_address)
        leaf_addresses[writer] = tree_record.get_address(branches.stop + len(new_branches) + leaf_offset) + key_growth
        new_branches += branch
    new_leaves = struct.pack(f">{len(writers)}I", *leaf_addresses.values())

    def get_shift(offset: int) -> int:
        shift = key_growth
        if offset >= branches.stop:
            shift += len(new_branches)
        if offset >= leaves.stop:
            shift += len(new_leaves)
        return shift

    pointer_offsets = tree_record.find_pointers("fBranches" if key_growth else "fLeaves")
    record = relocate_pointers(tree_record.data, tree_record.key_size, pointer_offsets, get_shift)

    # Update the byte counts and item counts of both arrays, and the byte counts of the tree and its TTree base.
    for byte_range, new_items in ((branches, new_branches), (leaves, new_leaves)):
        increment_field(record, byte_range.start, len(new_items))
        increment_field(record, byte_range.start + ITEM_COUNT_OFFSET, len(writers))
    for offset in {0, tree_record.ttree_base.cursor.index}:
        increment_field(record, offset, len(new_branches) + len(new_leaves))

    # fEntries, fTotBytes and fZipBytes follow the last base class, with 8 bytes each.
    last_base = tree_record.ttree_base.bases[-1]
    totals_offset = last_base.cursor.index + last_base.num_bytes + 8
    total_format = ">d" if isinstance(tree_record.tree.member("fTotBytes"), float) else ">q"
    increment_field(record, totals_offset, sum(writer.uncompressed_size for writer in writers), total_format)
    increment_field(record, totals_offset + 8, sum(writer.compressed_size for writer in writers), total_format)
    return b"".join(
        [record[: branches.stop], new_branches, record[branches.stop : leaves.stop], new_leaves, record[leaves.stop :]]
    )
