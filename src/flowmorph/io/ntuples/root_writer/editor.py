"""Append records to a ROOT file, in the layout that ROOT's `io/doc/TFile` specifies.

No existing record is moved, freed or overwritten. Only the file header and the headers of modified directories are
updated in place, to point to new key lists.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import IO, Any, NamedTuple, Self
from uuid import UUID

import uproot

from flowmorph._compat.uproot import decompress_bytes, pack_string
from flowmorph.errors import InputFileError
from flowmorph.io.ntuples.root_writer.objects import TOBJECT, pack_object

# New data does not use the input's setting, which is often LZMA at 2 MB/s. Every ROOT release reads zlib.
COMPRESSION = uproot.ZLIB(1)

# Beyond this offset, ROOT stores offsets in 64 bits. It marks such a structure by adding a constant to its version.
_MAX_32BIT_OFFSET = 2_000_000_000
_VERSION_64BIT = 1000
_FILE_VERSION_64BIT = 1_000_000

# The key of each dict is `is_64bit`.
_HEADER_STRUCTS = {False: struct.Struct(">4siiiiiiiBiii"), True: struct.Struct(">4siiqqiiiBiqi")}
_KEY_STRUCTS = {False: struct.Struct(">ihiIhhii"), True: struct.Struct(">ihiIhhqq")}
_DIRECTORY_STRUCTS = {False: struct.Struct(">hIIiiiii"), True: struct.Struct(">hIIiiqqq")}
_FREE_SEGMENT_STRUCTS = {False: struct.Struct(">hii"), True: struct.Struct(">hqq")}

_KEY_VERSION = 4
_FREE_SEGMENT_VERSION = 1
_UUID_VERSION = b"\0\1"
_UUID_SIZE = 16


def compress(data: bytes, compression: Any = COMPRESSION) -> bytes:
    """Compress `data` into ROOT's compression blocks."""
    return bytes(uproot.compression.compress(data, compression))


def decompress(stored: bytes, size: int) -> bytes:
    """Return the `size` bytes that `stored` encodes. ROOT stores data uncompressed if it does not shrink."""
    if len(stored) >= size:
        return stored[:size]
    return decompress_bytes(stored, size)


class FileHeader(NamedTuple):
    """The header at the start of a ROOT file. Offsets and sizes are in bytes."""

    magic: bytes
    version: int
    begin: int  # the offset of the first record, which holds the top directory
    end: int
    free_list_offset: int
    free_list_size: int
    free_segment_count: int
    name_size: int  # from `begin` to the header of the top directory
    pointer_size: int
    compression: int
    streamers_offset: int
    streamers_size: int

    @classmethod
    def read(cls, stream: IO[bytes]) -> Self:
        """Read the header of the file `stream`."""
        data = _read_bytes(stream, 0, _HEADER_STRUCTS[True].size)
        version = int.from_bytes(data[4:8], signed=True)  # negative in some CMS files
        return cls(*_HEADER_STRUCTS[version >= _FILE_VERSION_64BIT].unpack_from(data))

    def pack(self) -> bytes:
        """Serialize the header up to the bytes of its UUID."""
        return _HEADER_STRUCTS[self.version >= _FILE_VERSION_64BIT].pack(*self) + _UUID_VERSION

    @property
    def uuid_size(self) -> int:
        """The number of UUID bytes that fit before the first record. Geant4 leaves 5 in a file over 2 GB."""
        return min(_UUID_SIZE, self.begin - len(self.pack()))


class _DirectoryHeader(NamedTuple):
    version: int
    creation_time: int
    modification_time: int
    key_list_size: int
    name_size: int
    record_offset: int
    parent_offset: int
    key_list_offset: int

    @classmethod
    def read(cls, stream: IO[bytes], offset: int) -> Self:
        data = _read_bytes(stream, offset, _DIRECTORY_STRUCTS[True].size)
        version = int.from_bytes(data[:2])
        return cls(*_DIRECTORY_STRUCTS[version > _VERSION_64BIT].unpack_from(data))


def require_complete_file(stream: IO[bytes]) -> None:
    """Raise `InputFileError` if the ROOT file `stream` is truncated or was never closed."""
    header = FileHeader.read(stream)
    file_size = stream.seek(0, os.SEEK_END)
    if file_size < header.end:
        raise InputFileError(f"is truncated: it has {file_size:,} of its {header.end:,} bytes.")
    if not _DirectoryHeader.read(stream, header.begin + header.name_size).key_list_offset:
        raise InputFileError(
            "was never closed: its writer is still running, or has crashed. ROOT's hadd can recover what was saved."
        )


@dataclass(frozen=True)
class Key:
    """A TKey, which precedes each record and is repeated in the key list of the record's directory."""

    total_size: int  # of the key and the compressed record
    version: int
    uncompressed_size: int
    timestamp: int
    key_size: int
    cycle: int
    offset: int
    directory_offset: int
    strings: bytes  # the serialized class name, name and title

    @classmethod
    def parse(cls, data: bytes, offset: int = 0) -> Self:
        """Deserialize the key at `offset` in `data`."""
        version = int.from_bytes(data[offset + 4 : offset + 6])
        key_struct = _KEY_STRUCTS[version > _VERSION_64BIT]
        strings_start = strings_end = offset + key_struct.size
        for _ in range(3):
            strings_end = _parse_string(data, strings_end)[1]
        return cls(*key_struct.unpack_from(data, offset), strings=data[strings_start:strings_end])  # type: ignore[misc]

    @cached_property
    def name(self) -> str:
        """The name of the object."""
        _, class_name_end = _parse_string(self.strings, 0)
        name, _ = _parse_string(self.strings, class_name_end)
        return name.decode(errors="surrogateescape")

    def pack(self) -> bytes:
        """Serialize the key."""
        numbers = self.total_size, self.version, self.uncompressed_size, self.timestamp, self.key_size, self.cycle
        key_struct = _KEY_STRUCTS[self.version > _VERSION_64BIT]
        return key_struct.pack(*numbers, self.offset, self.directory_offset) + self.strings


def get_key_size(key_tail: bytes) -> int:
    """Return the size of the key that `Editor.add_record` writes for `key_tail`."""
    return _KEY_STRUCTS[True].size + len(key_tail)


class _Directory:
    def __init__(self, stream: IO[bytes], header_offset: int) -> None:
        self.header_offset = header_offset
        self.header = _DirectoryHeader.read(stream, header_offset)
        # Some writers declare a size for the key list that is a few bytes too small.
        data = _read_bytes(stream, self.header.key_list_offset, self.header.key_list_size + 8)
        self.list_key = Key.parse(data)  # of the key list itself
        offset = len(self.list_key.pack())
        key_count = int.from_bytes(data[offset : offset + 4])
        offset += 4
        self.keys: list[Key] = []
        for _ in range(key_count):
            key = Key.parse(data, offset)
            self.keys.append(key)
            offset += len(key.pack())

    def find_key(self, name: str) -> Key:
        """Return the key `name;cycle`, or the latest cycle of `name`."""
        matches = (key for key in self.keys if name in (key.name, f"{key.name};{key.cycle}"))
        return max(matches, key=lambda key: abs(key.cycle))


class Editor:
    """An editor that appends records to a ROOT file. Readers see the changes only after `finish`.

    Args:
        stream: The file. Every method that modifies it needs mode "r+b".
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._header = FileHeader.read(stream)
        self._file_size = stream.seek(0, os.SEEK_END)
        self._top_directory = _Directory(stream, self._header.begin + self._header.name_size)
        self._directories = {"": self._top_directory}
        self._timestamp = _encode_tdatime(datetime.now())

    def add_record(self, key_tail: bytes, payload: bytes, uncompressed_size: int) -> Key:
        """Append a record that no directory lists, such as a basket.

        Args:
            key_tail: The serialized class name, name and title, and any further members of the key.
            payload: The record as it is stored.
            uncompressed_size: The size of `payload` after decompression.

        Returns:
            The record's key, with its offset and size.
        """
        template = _make_key(key_tail, self._header.begin, is_64bit=True, cycle=0)
        return self._append_record(template, payload, uncompressed_size)

    def get_key(self, path: str) -> Key:
        """Return the key of the object at `path`, such as "directory/Events;1"."""
        directory_path, _, name = path.rpartition("/")
        return self._get_directory(directory_path).find_key(name)

    def read_streamers(self) -> tuple[Key, bytes]:
        """Return the key and the uncompressed record of the streamer list."""
        data = _read_bytes(self._stream, self._header.streamers_offset, self._header.streamers_size)
        key = Key.parse(data)
        return key, decompress(data[key.key_size : key.total_size], key.uncompressed_size)

    def get_key_growth(self, key: Key) -> int:
        """Return the number of bytes by which `key` grows if its record is appended next."""
        return len(self._widen_key(key).pack()) - key.key_size

    def replace_record(self, path: str, payload: bytes, uncompressed_size: int) -> None:
        """Append `payload` as the new record of the object at `path`."""
        keys = self._get_directory(path.rpartition("/")[0]).keys
        old_key = self.get_key(path)
        keys[keys.index(old_key)] = self._append_record(old_key, payload, uncompressed_size)

    def replace_streamers(self, old_key: Key, record: bytes) -> None:
        """Append the uncompressed `record` as the new streamer list."""
        key = self._append_record(old_key, compress(record), len(record))
        self._header = self._header._replace(streamers_offset=key.offset, streamers_size=key.total_size)

    def add_string(self, name: str, text: str) -> None:
        """Add `text` to the top directory, as the next cycle of the TObjString `name`."""
        keys = self._top_directory.keys
        cycle_indices = [index for index, key in enumerate(keys) if key.name == name]
        cycle = 1 + max((abs(keys[index].cycle) for index in cycle_indices), default=0)
        strings = pack_string("TObjString") + pack_string(name) + pack_string("Collectable string class")
        record = pack_object(1, TOBJECT, pack_string(text))
        key = self._append_record(_make_key(strings, self._header.begin, cycle=cycle), compress(record), len(record))
        # ROOT lists the cycles of a name in descending order.
        keys.insert(min(cycle_indices, default=len(keys)), key)

    def finish(self, uuid: UUID) -> None:
        """Write the key lists, the free list and the file header.

        Args:
            uuid: The file's new UUID. It must differ from the input's, since coffea identifies a file by it.
        """
        for directory in self._directories.values():
            self._write_key_list(directory, uuid if directory is self._top_directory else None)

        # The old free segments are dropped: nothing validates them, and a damaged one lets ROOT overwrite records.
        template = _make_key(self._top_directory.list_key.strings, self._header.begin)
        is_64bit = self._file_size + len(template.pack()) + _FREE_SEGMENT_STRUCTS[False].size > _MAX_32BIT_OFFSET
        segment_struct = _FREE_SEGMENT_STRUCTS[is_64bit]
        end = self._file_size + len(self._widen_key(template).pack()) + segment_struct.size
        if is_64bit:
            free_list = segment_struct.pack(_FREE_SEGMENT_VERSION + _VERSION_64BIT, end, end + _MAX_32BIT_OFFSET)
        else:
            free_list = segment_struct.pack(_FREE_SEGMENT_VERSION, end, _MAX_32BIT_OFFSET)
        key = self._append_record(template, free_list, len(free_list))

        header = self._header._replace(
            end=end, free_list_offset=key.offset, free_list_size=key.total_size, free_segment_count=1
        )
        if is_64bit:
            header = header._replace(version=header.version % _FILE_VERSION_64BIT + _FILE_VERSION_64BIT, pointer_size=8)
        self._write_bytes(0, header.pack() + uuid.bytes[: header.uuid_size])

    def check_structure(self, directory_paths: Iterable[str]) -> None:
        """Verify the file size, and the keys of the top directory and of `directory_paths`.

        Raises:
            InputFileError: If the file does not end at its declared size, or a listed record is not at its offset.
        """
        header = self._header
        segment_struct = _FREE_SEGMENT_STRUCTS[header.end > _MAX_32BIT_OFFSET]
        last_segment_offset = header.free_list_offset + header.free_list_size - segment_struct.size
        _, free_start, _ = segment_struct.unpack(_read_bytes(self._stream, last_segment_offset, segment_struct.size))
        if not free_start == header.end == self._file_size:
            raise InputFileError(
                f"it has {self._file_size:,} bytes, but its header declares {header.end:,}, "
                f"and its last free segment starts at {free_start:,}."
            )
        key_struct = _KEY_STRUCTS[False]  # the sizes have the same layout in a 64-bit key
        for directory_path in {"", *directory_paths}:
            for key in self._get_directory(directory_path).keys:
                data = _read_bytes(self._stream, key.offset, key_struct.size)
                total_size, _, uncompressed_size, _, key_size, *_ = key_struct.unpack(data)
                if (total_size, uncompressed_size, key_size) != (key.total_size, key.uncompressed_size, key.key_size):
                    raise InputFileError(f"the record of {key.name!r} is not at byte {key.offset:,}.")

    def _get_directory(self, path: str) -> _Directory:
        if path not in self._directories:
            key = self.get_key(path)
            self._directories[path] = _Directory(self._stream, key.offset + key.key_size)
        return self._directories[path]

    def _write_key_list(self, directory: _Directory, uuid: UUID | None) -> None:
        """Append the key list of `directory`, and update its header. If `uuid` is None, it keeps its UUID."""
        key_list = struct.pack(">i", len(directory.keys)) + b"".join(key.pack() for key in directory.keys)
        list_key = self._append_record(directory.list_key, key_list, len(key_list))
        old_header = directory.header
        class_version = old_header.version % _VERSION_64BIT
        was_64bit = old_header.version > _VERSION_64BIT
        is_64bit = was_64bit or list_key.offset > _MAX_32BIT_OFFSET
        header = old_header._replace(
            version=class_version + _VERSION_64BIT if is_64bit else class_version,
            modification_time=self._timestamp,
            key_list_size=list_key.total_size,
            key_list_offset=list_key.offset,
        )
        data = _DIRECTORY_STRUCTS[is_64bit].pack(*header)
        if class_version > 1:  # a UUID follows, and then padding that leaves room for 64-bit offsets
            if uuid:
                data += _UUID_VERSION + uuid.bytes
            else:
                uuid_offset = directory.header_offset + _DIRECTORY_STRUCTS[was_64bit].size
                data += _read_bytes(self._stream, uuid_offset, len(_UUID_VERSION) + _UUID_SIZE)
        record_size = int.from_bytes(_read_bytes(self._stream, old_header.record_offset, 4))
        if directory.header_offset + len(data) > old_header.record_offset + record_size:
            raise InputFileError("a directory's header has no room for its list of keys. Write a friend instead.")
        self._write_bytes(directory.header_offset, data)

    def _widen_key(self, key: Key) -> Key:
        """Return `key` with 64-bit offsets if the end of the file requires them."""
        if self._file_size > _MAX_32BIT_OFFSET:
            return replace(key, version=key.version % _VERSION_64BIT + _VERSION_64BIT)
        return key

    def _append_record(self, template: Key, payload: bytes, uncompressed_size: int) -> Key:
        """Append `payload` under a key with the strings, cycle and directory of `template`."""
        key = self._widen_key(template)
        key_size = len(key.pack())
        key = replace(
            key,
            total_size=key_size + len(payload),
            uncompressed_size=uncompressed_size,
            timestamp=self._timestamp,
            key_size=key_size,
            offset=self._file_size,
        )
        self._write_bytes(key.offset, key.pack() + payload)
        self._file_size += key.total_size
        return key

    def _write_bytes(self, offset: int, data: bytes) -> None:
        self._stream.seek(offset)
        self._stream.write(data)


def _read_bytes(stream: IO[bytes], offset: int, size: int) -> bytes:
    stream.seek(offset)
    return stream.read(size)


def _parse_string(data: bytes, offset: int) -> tuple[bytes, int]:
    """Return the TString at `offset`, and the offset of its end."""
    start = offset + 1
    size = data[offset]
    if size == 255:  # the length follows in 4 bytes
        size = int.from_bytes(data[start : start + 4])
        start += 4
    return data[start : start + size], start + size


def _make_key(strings: bytes, directory_offset: int, *, is_64bit: bool = False, cycle: int = 1) -> Key:
    """Return a key template, whose sizes, timestamp and offset `Editor._append_record` sets."""
    version = _KEY_VERSION + _VERSION_64BIT if is_64bit else _KEY_VERSION
    return Key(0, version, 0, 0, 0, cycle, 0, directory_offset, strings)


def _encode_tdatime(time: datetime) -> int:
    date = (time.year - 1995) << 9 | time.month << 5 | time.day
    return date << 17 | time.hour << 12 | time.minute << 6 | time.second
