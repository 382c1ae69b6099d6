"""Decode the leaves that uproot misreads or rejects: `Float16_t`, `Double32_t`, and the leaves of a leaf list."""

from __future__ import annotations

import math
import re
from itertools import pairwise
from typing import Any, NamedTuple

import awkward as ak
import numpy as np

from flowmorph.aliases import Array
from flowmorph.errors import InputFileError

# NumPy's type code for each class TLeaf<letter>.
_PRIMITIVE_DTYPES = {"O": "?", "B": "i1", "S": "i2", "I": "i4", "L": "i8", "G": "i8", "F": "f4", "D": "f8"}
_PACKED_LEAF_DTYPES = {"TLeafF16": np.float32, "TLeafD32": np.float64}
_PACKED_MEMBER_DTYPES = {19: np.float32, 9: np.float64}  # by ROOT's type code
_ARRAY_CODE_OFFSET = 20  # added to the type code for a fixed-size array
_POINTER_CODES = range(40, 60)  # a pointer to a counted array, which has a flag byte before its values
_MULTIPLES_OF_PI = {"2pi": 2, "2*pi": 2, "twopi": 2, "pi/2": 0.5, "pi/4": 0.25, "pi": 1}


class _Encoding(NamedTuple):
    """The stored representation of one number."""

    stored_dtype: str
    dtype: Any
    minimum: float = 0
    step: float = 0  # if nonzero, value = minimum + step * stored
    mantissa_bits: int = 0  # if nonzero, a float32 is stored as its exponent byte, then its sign and truncated mantissa

    @property
    def item_size(self) -> int:
        return np.dtype(self.stored_dtype).itemsize

    def decode(self, data: Array) -> Array:
        values = data.view(self.stored_dtype)
        if self.mantissa_bits:
            exponent = values["f0"].astype(np.uint32)
            signed_mantissa = values["f1"].astype(np.uint32)
            sign_bit = 2 << self.mantissa_bits
            mantissa = (signed_mantissa & (sign_bit - 1)) << (23 - self.mantissa_bits)
            magnitude = (exponent << 23 | mantissa).view(np.float32)
            values = np.where(signed_mantissa & sign_bit, -magnitude, magnitude)
        if self.step:
            values = self.minimum + self.step * values
        return values.astype(self.dtype)


class EntryBytes(NamedTuple):
    """The concatenated baskets of a branch, and the start and end offset of each requested entry in them."""

    data: Array
    starts: Array
    ends: Array


def read_leaf(branch: Any, leaf: Any, start: int, stop: int, cache: dict[int, EntryBytes]) -> ak.Array:
    """Read a range of entries of one leaf.

    Args:
        branch: uproot's branch.
        leaf: One of its leaves, or None to read the whole branch.
        start: The index of the first entry.
        stop: The index after the last entry.
        cache: The baskets of this entry range by `id(branch)`, shared between the leaves of a leaf list. It is updated.

    Returns:
        An array of length `stop - start`.

    Raises:
        InputFileError: If a leaf is not numeric, or the size of an entry differs from that of its leaves.
    """
    if leaf is None or (len(branch.member("fLeaves")) == 1 and not _get_packed_encoding(branch, leaf)):
        return branch.array(entry_start=start, entry_stop=stop)
    encoding = _get_encoding(branch, leaf)
    fixed_length = leaf.member("fLen")
    if id(branch) not in cache:
        cache[id(branch)] = _read_entry_bytes(branch, start, stop)
    data, offsets, entry_ends = cache[id(branch)]

    # Advance `offsets`, of shape (n_entries,), over the preceding leaves.
    offsets_by_leaf_id: dict[int, Array] = {}
    counts = np.ones(len(offsets), np.int64)
    for current_leaf in branch.member("fLeaves"):
        offsets_by_leaf_id[id(current_leaf)] = offsets
        if current_leaf.classname == "TLeafC":  # a length byte, or 255 and a 4-byte length, and then the string
            is_long = data[offsets] == 255
            sizes = data[offsets].astype(np.int64)
            sizes[is_long] = 4 + _gather_ranges(data, offsets[is_long] + 1, 4).view(">i4")
            offsets = offsets + 1 + sizes
            continue
        counter = current_leaf.member("fLeafCount")
        if counter is None:
            counts = np.ones(len(offsets), np.int64)
        elif current_leaf.classname == "TLeafElement":  # the array fills the entry
            if current_leaf.member("fType") in _POINTER_CODES:
                offsets = offsets + 1
            counts = (entry_ends - offsets) // (encoding.item_size * fixed_length)
        elif id(counter) in offsets_by_leaf_id:  # the counter is in the same leaf list
            counter_encoding = _get_encoding(branch, counter)
            counter_data = _gather_ranges(data, offsets_by_leaf_id[id(counter)], counter_encoding.item_size)
            counts = counter_encoding.decode(counter_data).astype(np.int64)
        else:
            counter_branch = _find_branch(branch.tree, counter)
            counts = ak.to_numpy(read_leaf(counter_branch, counter, start, stop, cache)).astype(np.int64)
        sizes = counts * current_leaf.member("fLen") * _get_encoding(branch, current_leaf).item_size
        if current_leaf is leaf:
            break
        offsets = offsets + sizes

    leaf_ends = offsets + sizes
    is_last_leaf = leaf is branch.member("fLeaves")[-1]
    if np.any(leaf_ends > entry_ends) or (is_last_leaf and np.any(leaf_ends < entry_ends)):
        raise InputFileError(f"the entries of {branch.name!r} do not have the size that its leaves declare.")
    shape = [int(size) for size in re.findall(r"\[(\d+)\]", leaf.member("fTitle"))]
    if math.prod(shape) != fixed_length:
        shape = [fixed_length]
    values = ak.from_numpy(encoding.decode(_gather_ranges(data, offsets, sizes)).reshape(-1, *shape), regulararray=True)
    return values if leaf.member("fLeafCount") is None else ak.unflatten(values, counts)


def _find_branch(tree: Any, leaf: Any) -> Any:
    return next(branch for branch in tree.itervalues() if any(item is leaf for item in branch.member("fLeaves")))


def _get_encoding(branch: Any, leaf: Any) -> _Encoding:
    packed_encoding = _get_packed_encoding(branch, leaf)
    if packed_encoding:
        return packed_encoding
    type_code = _PRIMITIVE_DTYPES.get(leaf.classname.removeprefix("TLeaf"))
    if type_code is None:
        raise InputFileError(f"the leaf {leaf.member('fName')!r} of {branch.name!r} does not hold plain numbers.")
    if leaf.member("fIsUnsigned"):
        type_code = type_code.replace("i", "u")
    return _Encoding(f">{type_code}", np.dtype(type_code))


def _get_packed_encoding(branch: Any, leaf: Any) -> _Encoding | None:
    """Return the encoding of a `Float16_t` or `Double32_t` leaf, or None for any other leaf."""
    if leaf.classname in _PACKED_LEAF_DTYPES:
        return _parse_packed_encoding(leaf.member("fTitle"), _PACKED_LEAF_DTYPES[leaf.classname])
    if leaf.classname != "TLeafElement":
        return None
    type_code = leaf.member("fType")
    dtype = _PACKED_MEMBER_DTYPES.get(type_code % _ARRAY_CODE_OFFSET)
    if dtype is None or not 0 <= type_code < _POINTER_CODES.stop:
        return None
    # The range of a class member is in the title of its streamer element.
    class_name = re.sub(r"(?<=>) ", "", str(branch.member("fClassName")))
    streamers_by_version = branch.file.streamers[class_name]
    streamer = streamers_by_version.get(branch.member("fClassVersion"))
    streamer = streamer or streamers_by_version[max(streamers_by_version)]
    return _parse_packed_encoding(streamer.elements[branch.member("fID")].member("fTitle"), dtype)


def _parse_packed_encoding(title: str, dtype: Any) -> _Encoding:
    """Parse the optional `[minimum, maximum, bits]` in `title`, by the rules of ROOT's TStreamerElement."""
    minimum = maximum = 0.0
    bit_count = 32
    match = re.search(r"\[([^][,]*),([^][,]*)(?:,([^][]*))?\]", title.lower().replace(" ", ""))
    if match:
        minimum = _parse_number(match[1])
        maximum = _parse_number(match[2])
        bit_count = int(_parse_number(match[3] or "32"))
        if not 2 <= bit_count <= 32:
            bit_count = 32
    if minimum < maximum:
        return _Encoding(">u4", dtype, minimum, step=(maximum - minimum) / min(2**bit_count, 2**32 - 1))
    mantissa_bits = bit_count if bit_count < 15 else int(minimum)
    if mantissa_bits or dtype is np.float32:
        return _Encoding("u1,>u2", dtype, mantissa_bits=mantissa_bits or 12)
    return _Encoding(">f4", dtype)


def _parse_number(text: str) -> float:
    for spelling, multiple in _MULTIPLES_OF_PI.items():
        if spelling in text:
            return multiple * (-math.pi if "-" in text else math.pi)
    match = re.match(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text)
    return float(match[0]) if match else 0.0


def _read_entry_bytes(branch: Any, start: int, stop: int) -> EntryBytes:
    buffers = [np.zeros(0, np.uint8)]
    starts = [np.zeros(0, np.int64)]
    ends = [np.zeros(0, np.int64)]
    total_size = 0
    for basket_index, (basket_start, basket_stop) in enumerate(pairwise(branch.entry_offsets)):
        if max(basket_start, start) >= min(basket_stop, stop):
            continue
        basket = branch.basket(basket_index)
        offsets = basket.byte_offsets
        if offsets is None:  # all entries have the same size
            entry_count = basket_stop - basket_start
            offsets = np.arange(entry_count + 1) * (len(basket.data) // entry_count)
        offsets = total_size + offsets[max(start - basket_start, 0) : stop - basket_start + 1].astype(np.int64)
        buffers.append(basket.data)
        starts.append(offsets[:-1])
        ends.append(offsets[1:])
        total_size += len(basket.data)
    return EntryBytes(np.concatenate(buffers), np.concatenate(starts), np.concatenate(ends))


def _gather_ranges(data: Array, starts: Array, sizes: Array | int) -> Array:
    """Concatenate `data[start : start + size]` for each start and size."""
    sizes = np.broadcast_to(sizes, starts.shape)
    output_starts = np.cumsum(sizes) - sizes
    return np.asarray(data[np.repeat(starts - output_starts, sizes) + np.arange(sizes.sum())])
