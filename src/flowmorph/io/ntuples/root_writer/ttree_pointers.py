"""Parse the members that follow the branches in a TTree record (friends, index, user info), and find its pointers."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import uproot

from flowmorph._compat.uproot import get_objects_by_address, read_object_pointer
from flowmorph.errors import InputFileError
from flowmorph.io.ntuples.root_writer.objects import (
    BYTE_COUNT_MASK,
    CLASS_MASK,
    MAP_OFFSET,
    find_class_tags,
    find_uint32_offsets,
    read_uint32,
)

# The last members of a TTree in their stored order, each with its class, or with None if it is a pointer.
_MEMBER_CLASSES = {
    "fBranches": "TObjArray",
    "fLeaves": "TObjArray",
    "fAliases": None,
    "fIndexValues": "TArrayD",
    "fIndex": "TArrayI",
    "fTreeIndex": None,
    "fFriends": None,
    "fUserInfo": None,
    "fBranchRef": None,
}
_MIN_VERSION_WITH_ALIASES = 9
_CLASSES_WITHOUT_POINTERS = ("TTreeIndex",)
_UINT32 = struct.Struct(">I")


class FriendElement(NamedTuple):
    """A friend that is stored with a tree."""

    alias: str
    tree_name: str
    file_name: str  # empty for a friend in the same file


class TreeRecord:
    """The serialized form of a TTree.

    Attributes:
        tree: uproot's model of the tree.
        data: The uncompressed record.
        key_size: The size of the record's key in bytes.
        ttree_base: `tree`, or its TTree base class if it is a TNtuple.
    """

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self.data = bytes(tree.chunk.raw_data)
        self.key_size = tree.cursor.displacement()
        self.ttree_base = tree if tree.classname == "TTree" else tree.bases[0]

    def get_byte_range(self, member_name: str) -> range:
        """Return the offsets that the member "fBranches" or "fLeaves" occupies."""
        array = self.tree.member(member_name)
        return range(array.cursor.index, array.cursor.index + array.num_bytes)

    def get_address(self, offset: int) -> int:
        """Return the value of a pointer to `offset`."""
        return int(offset + self.key_size + MAP_OFFSET)

    def get_leaf_address(self, leaf: Any) -> int:
        """Return the value of a pointer to `leaf`."""
        objects = get_objects_by_address(self.tree)
        return int(next(address for address, target in objects.items() if target is leaf))

    @property
    def friends(self) -> list[FriendElement]:
        """The friends that are stored with the tree."""
        return [
            FriendElement(str(friend.member("fName")), str(friend.member("fTreeName")), str(friend.member("fTitle")))
            for friend in self._read_pointer_member("fFriends", "TFriendElement") or ()
        ]

    @property
    def has_index(self) -> bool:
        """Whether the tree has an index, by which ROOT matches its entries when it is a friend."""
        return self._read_pointer_member("fTreeIndex", "Index") is not None

    def list_trailing_classes(self) -> list[str]:
        """Return the class name of each object after `fLeaves` whose tag resolves to a declaration."""
        start = self.get_byte_range("fLeaves").stop
        declarations, tag_offsets = find_class_tags(self.data, self.key_size, start)
        class_names = dict(declarations)
        for offset in tag_offsets:
            address = read_uint32(self.data, offset) & ~CLASS_MASK
            class_names[offset] = declarations[address - self.get_address(0)]
        return [name for offset, name in sorted(class_names.items()) if offset >= start]

    def find_pointers(self, first_member: str) -> list[int]:
        """Return the offsets of the class tags and object pointers whose target is in or after `first_member`.

        Raises:
            InputFileError: If an object of a class without a streamer may contain such an object pointer.
        """
        start = self.get_byte_range(first_member).start
        declarations, tag_offsets = find_class_tags(self.data, self.key_size, start)
        # An object begins with its byte count, 4 bytes before its tag.
        addresses = (self.get_address(offset - 4) for offset in (*declarations, *tag_offsets) if offset >= start)
        candidates = find_uint32_offsets(self.data, addresses, start)
        if not candidates:
            return tag_offsets
        # Only deserializing the record distinguishes an object pointer from a number with the same value.
        reader = _MemberReader(self)
        list(reader.iter_members(first_member))
        for class_name, byte_range in reader.skipped_objects:
            if class_name not in _CLASSES_WITHOUT_POINTERS and any(offset in byte_range for offset in candidates):
                raise InputFileError(
                    f"the tree holds a {class_name}, which cannot be moved safely. Write a friend instead."
                )
        return [*tag_offsets, *reader.pointer_offsets.intersection(candidates)]

    def _read_pointer_member(self, member_name: str, class_name_suffix: str) -> Any:
        # Most trees declare no such class, and need no deserialization.
        if class_name_suffix.encode() + b"\0" not in self.data[self.get_byte_range("fLeaves").stop :]:
            return None
        members = _MemberReader(self).iter_members("fLeaves")
        return next((value for name, value in members if name == member_name), None)


class _MemberReader:
    """A proxy for uproot's file, which deserializes a tree's members and records the offsets of their pointers."""

    def __init__(self, record: TreeRecord) -> None:
        self._record = record
        self.pointer_offsets: set[int] = set()
        self.skipped_objects: list[tuple[str, range]] = []  # the class name and offsets of those without a streamer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._record.tree.file, name)

    def class_named(self, name: str, version: int | None = None) -> Any:
        """Return the model of a class. uproot calls this method of its file."""
        if name == "TMap":
            return SimpleNamespace(read=self._read_tmap)
        model = self._record.tree.file.class_named(name, version)
        if issubclass(model, uproot.model.UnknownClass):
            return SimpleNamespace(read=partial(self._skip_object, name))
        return model

    def iter_members(self, first_member: str) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of `first_member`, and of each member after it."""
        record = self._record
        tree = record.tree
        pointer_offsets = self.pointer_offsets

        class RecordingDict(dict[int, Any]):
            # uproot tests for an address directly after it has read the 4 bytes of the pointer.
            def __contains__(self, address: object) -> bool:
                pointer_offsets.add(cursor.index - 4)
                return super().__contains__(address)

        objects = RecordingDict(get_objects_by_address(tree))
        # uproot would miss the classes that are declared inside skipped objects.
        declarations, _ = find_class_tags(record.data, record.key_size, len(record.data))
        for offset, name in declarations.items():
            objects[record.get_address(offset)] = self.class_named(name)
        cursor = uproot.Cursor(record.get_byte_range(first_member).start, origin=-record.key_size, refs=objects)

        member_names = list(_MEMBER_CLASSES)
        if record.ttree_base.class_version < _MIN_VERSION_WITH_ALIASES:
            member_names.remove("fAliases")
        arguments = tree.chunk, cursor, {"breadcrumbs": ()}, self, tree.file, tree
        record_end = record.ttree_base.cursor.index + record.ttree_base.num_bytes
        for name in member_names[member_names.index(first_member) :]:
            if cursor.index >= record_end:  # older versions of TTree have fewer members
                break
            class_name = _MEMBER_CLASSES[name]
            read_member = self.class_named(class_name).read if class_name else read_object_pointer
            yield name, read_member(*arguments)

    def _read_tmap(self, chunk: Any, cursor: Any, context: Any, *arguments: Any, **_: Any) -> list[Any]:
        cursor.skip(6)  # the byte count and the version
        self.class_named("TObject").read(chunk, cursor, context, *arguments)
        cursor.string(chunk, context)  # fName
        pair_count = cursor.field(chunk, _UINT32, context)
        return [read_object_pointer(chunk, cursor, context, *arguments) for _ in range(2 * pair_count)]

    def _skip_object(self, class_name: str, chunk: Any, cursor: Any, context: Any, *_: Any, **__: Any) -> str:
        size = cursor.field(chunk, _UINT32, context) & ~BYTE_COUNT_MASK
        self.skipped_objects.append((class_name, range(cursor.index, cursor.index + size)))
        cursor.skip(size)
        return class_name
